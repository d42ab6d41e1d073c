"""Passwords have no shape of their own, so they are known by the words around them, in English and Japanese.

the wifi password is plum-4471        a line that names one
wifi password again? / it's plum      an answer to a line that asks for one
try plum-4471 again                   a repeat of one that is known from elsewhere
"""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice

Span = tuple[int, int]
NAMES = re.compile(  # in lower case
    r"pass(?:word|phrase|code|wd)(?![a-z])|pass(?=\s?[:=：は]| (?:is )?\S{0,20}(?:[a-z]\d|\d[a-z]))"
    r"|wi-?fi (?:pass|key|code)(?![a-z])"
    r"|p(?<![a-z]p)(?:wd?(?![a-z])|in(?= ?[:=：は?]| (?:is|was|code|number|for|\d{4})))|cv[vc](?![a-z])"
    r"|(?:door|gate|alarm|security|access|verification) code|code for the (?:door|gate|alarm)|login(?= is|:)"
    r"|api[ _-]?(?:key|キー)"
    r"|パス(?:ワード|ワ|コード|フレーズ|(?=[は：:]))|ｐｗ|暗証番号|合言葉|暗号化キー|認証コード|セキュリティー?コード"
)
TOKEN = re.compile(r"[!-~！-～]+")
PIN = re.compile(r"\d{4,8}(?![-/.:]?\d|[A-Za-z年])")
AROUND = "\"'`.,:;=()<>[]{}*?！？（）：．，＝"  # marks that may stand beside a password, and are no part of it
UNLIKE_A_WORD = re.compile(r"\d|[a-z][A-Z]|\w[!@#$%&+]+\w|\w-\w+-\w")
NO_PASSWORD = re.compile(  # a time, a date or a year, a link, code
    r"\d\d?([:.]\d\d){0,2}([ap]m|st|nd|rd|th)?|(19|20)\d\d|\d{1,4}([-/.]\d\d?){2}\d{0,2}|[\d.]+ghz|.*://.*"
    r"|[\w.]+[(\[].*",
    re.I,
)
# A password of plain words is all the rest of a clause, or stands in quotes.
PLAIN = re.compile(
    r"[\"'`“‘「『](?P<quoted>[^\n\"'`”’」』,?]{3,40})[\"'`”’」』]"
    r"|(?P<words>[A-Za-z]{3}[A-Za-z_-]{0,40}(?: [A-Za-z]{1,20}){0,4}?)(?= ?(?:[.,!;](?!\w)|[^ -~]|$))"
    r"|(?P<kana>[ぁ-んァ-ヶー]{3,20}?)(?:です|だよ|だ|ね|よ){0,2}(?:[。！!、\s]|$)"
)
FIRST_WORD = re.compile(r"(?P<word>[A-Za-z]{4,40}) ")  # of a clause that is too long to be the password
IS = re.compile(
    r"[\"']?(?: (?:for|to|of|on|at) [\w' -]{1,30}?)?(?: (?:is|was)(?: now| still)?:? |\s?[:=：＝は]、?\s*|'s | [-–→] )"
    r"|(?<=ド)[を、→ 　](?=[A-Za-z])"
)
CHANGED = re.compile(r"(?i)\b(?:chang|(?:re)?set|updat)\w* (?:\w+ ){1,2}$")  # the password to ...
TO = re.compile(" to ")
IT_IS = re.compile(r"(?i)(?:(?:it['’]?s|it is|try|use)(?: still| just)? )?")
SPEAKER = re.compile(r"(?:[^:\n]{1,40}: )?")  # as a log that is read as text has it
USUAL_WORDS = re.compile(  # with which a sentence about a password goes on, if it does not give it
    r"(?i)(the|not|too|very|still|same|your?|our|his|her|their|that|this|there|here|what|which|where|why|how|who|for"
    r"|under|behind|being|also|just|only|now|never|always|all|ask|yes|yeah|nope|sure|okay|sorry|thanks?|dunno|wait|hang"
    r"|hold|let|one sec|found|check|wrong|incorrect|invalid|weak|strong|secure|different|written|case"
    r"|str|string|none|null|password|stolen|forgotten|lost|sent|reset|given|kept"
    r"|long|short|again|please|changed|expired|required|missing|\w{3,}(ed|ing|ly) \w+)\b"
    r"|リセット|なに|なん|どこ|どれ|いつも|これ|それ|あとで|わから|しらな|ちょっと|ありがと|ごめん"
)
LINE = re.compile(r"\S[^\n]*")
NEAR, SHORT = 60, 160  # characters: from a name to its password, and of a line that may ask or answer
REPLIES = 3  # lines after a question, any of which may answer it
WORD = re.compile(r"[A-Za-z0-9]+")
RARE = 20  # a word that the data has more often is taken for a word, wherever it is not named as a password


def named(text: str) -> Iterator[Span]:
    """Find the passwords that the text names as such, or gives to somebody who asks."""
    for name in NAMES.finditer(text.replace("İ", "I").lower()):  # that letter alone grows in lower case
        first = max(0, name.start() - SHORT)
        start = max(first, text.rfind("\n", first, name.start()) + 1)
        line = text[start : name.end() + SHORT].partition("\n")[0]
        end, said = start + len(line), _after(SPEAKER, text, start, name.start())
        found = [*_odd_tokens(text, name.end(), end, name.end() + NEAR)]
        has_changed = CHANGED.search(text, start, name.start())
        if verb := IS.match(text, name.end(), end) or (has_changed and TO.match(text, name.end(), end)):
            found += [pin.span()] if (pin := PIN.match(text, verb.end(), end)) else []  # even if it is like a year
            found += _plain(text, verb.end(), end) or _plain(text, verb.end(), end, FIRST_WORD)
        elif re.search(r"(?i)wi-?fi $", text[start : name.start()]):
            found += _plain(text, name.end() + 1, end)
        if not found and re.search(r"( is (the|my|our) [\w -]{0,20}|が[^、。]{0,10})$", text[said : name.start()]):
            found = [*_odd_tokens(text, said, name.start())]
        yield from found or (_answers(text, end, line) if end < name.end() + SHORT else [])


def _answers(text: str, after: int, question: str) -> Iterator[Span]:
    asks = re.search(r"(?i)[?？]|[:：は]\s*$|\b(what|send|tell|need|please|pls)|教えて|何|なに|なん", question)
    for line in islice(LINE.finditer(text, after, after + REPLIES * SHORT), REPLIES):
        start, end = _after(SPEAKER, text, *line.span()), line.end()
        if end - start >= SHORT or NAMES.search(line[0].lower()):
            return
        if found := list(_odd_tokens(text, start, end)):
            yield from found
            return
        if asks and (found := _plain(text, _after(IT_IS, text, start, end), end)):
            yield from found
            asks = None  # but it may have been "coming", with the password still to follow


def _after(pattern: re.Pattern[str], text: str, start: int, end: int) -> int:
    return found.end() if (found := pattern.match(text, start, end)) else start


def _odd_tokens(text: str, start: int, end: int, latest: int | None = None) -> Iterator[Span]:
    """Find what is no word and no time, such as plum-4471. It must begin before `latest`."""
    is_code = text[start - 3 : start].lower() in ("cvv", "cvc", "コード")  # a card's has only three digits
    for token in TOKEN.finditer(text, start, end):
        bare = token[0].strip(AROUND)
        is_odd = len(bare) >= 4 - is_code and UNLIKE_A_WORD.search(bare) and not NO_PASSWORD.fullmatch(bare)
        is_pin = bare.isdigit() and len(bare) >= 4 and len(text[start:end]) < len(bare) + 8  # even if it is a year
        if (is_odd or is_pin) and token.start() < (latest or end):
            first = token.start() + token[0].index(bare)
            yield first, first + len(bare)


def _plain(text: str, start: int, end: int, pattern: re.Pattern[str] = PLAIN) -> list[Span]:
    found = pattern.match(text, start, end)
    if not found or (found.lastgroup != "quoted" and USUAL_WORDS.match(text, start, end)):
        return []
    return [found.span(str(found.lastgroup))]


class Known:
    """The passwords that some text has named, to find them again where nothing names them."""

    def __init__(self) -> None:
        self.by_word: dict[str, set[str]] = {}  # by the longest word in each, so that one pass finds them all
        self.words: Counter[str] = Counter()

    def learn(self, text: str) -> "Known":
        self.words.update(WORD.findall(text))
        found = {text[start:end].rstrip("!") for start, end in named(text)}
        for password in found | {each.partition(" ")[0] for each in found}:  # "swordfish btw" is one word
            if len(password) >= (6 if password.isalpha() else 4) and (words := WORD.findall(password)):
                self.by_word.setdefault(max(words, key=len), set()).add(password)
        return self

    def repeats(self, text: str) -> Iterator[Span]:
        for word in WORD.finditer(text) if self.by_word else ():
            for password in self.by_word.get(word[0], ()):
                start = word.start() - password.index(word[0])
                is_a_word = password.replace(" ", "").isalpha() and self.words[word[0]] > RARE
                if start >= 0 and text.startswith(password, start) and not is_a_word:
                    yield start, start + len(password)
