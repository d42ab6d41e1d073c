"""Notes as passages that are short enough to ask about, and whether a passage supports an answer."""

import re
import unicodedata
from collections.abc import Iterator

MOST_BYTES = 1000  # in UTF-8, so that an English passage and a Japanese one say about as much
SUPPORTED = 0.6  # the share of an answer's own words that the passage must have
BETWEEN_SENTENCES = r"(?<=[。！？\n])|(?<=[.!?] )"
KANA, KANJI, NUMERALS = "ぁ-ヿ", "一-鿿々", "〇一二三四五六七八九十百千万億兆"
# Japanese has no spaces, so its words are taken to be runs of one script. A numeral keeps its counter, as in 三日.
KANJI_RUN = f"(?:(?![{NUMERALS}])[{KANJI}])+"
WORD = re.compile(rf"\d+(?:[.,]\d+)*|[ァ-ヺー]+|[{NUMERALS}]+[{KANJI}]?|{KANJI_RUN}|[^\W\d_{KANA}{KANJI}{NUMERALS}]+")
# Hiragana is mostly grammar. It is a value where it is quoted, or stands as a noun does: 名前はたまです.
HIRAGANA_VALUE = re.compile(
    r"(?:^|(?<=[はの、「『\"]))[ぁ-ゖー]{2,}?(?=[」』\"]|です|でした|だ。|と(?:い[いう]|言|呼)|さん|ちゃん|くん)"
    r"|^[ぁ-ゖー]{2,}?(?=[がは]|。?$)"
)
GRAMMAR = re.compile(
    "an?|the|is|are|was|were|be|it|its|of|in|on|at|to|for|by|and|s|he|she|they|you|has|have|that"
    "|[こそあ]れ|そう|ため|こと|もの|とき|ところ"
)
# Any other word that opens an answer may be a name, since its capital does not tell.
OPENERS = re.compile(
    "yes|there|this|these|those|his|her|their|your|my|our|we|i|about|around|every|each|because|from|with|only"
    "|when|if|as|according|use|using|just"
)
NUMBER = re.compile(
    rf"[\d{NUMERALS}].*|zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|twent(y|ieth)"
    "|(thir|four|for|fif|six|seven|eigh|nine)(teen|teenth|ty|tieth)|(hundred|thousand|[mb]illion|dozen)s?|half|once"
    "|twice|first|second|third|(four|fif|six|seven|eigh|nin|ten|eleven|twelf)th"
)


def cut(text: str) -> Iterator[str]:
    """Cut text into passages of whole paragraphs where they fit, and else of whole sentences."""
    passage = ""
    for piece in _pieces(text, [r"(?<=\n\n)", BETWEEN_SENTENCES, r"(?<= )", r"(?<=.)"]):
        if passage.strip() and len((passage + piece).encode()) > MOST_BYTES:
            yield passage.strip()
            passage = ""
        passage += piece
    if passage.strip():
        yield passage.strip()


def sentences(text: str) -> list[str]:
    return [piece.strip() for piece in re.split(BETWEEN_SENTENCES, text) if any(map(str.isalnum, piece))]


def _pieces(text: str, boundaries: list[str]) -> Iterator[str]:
    for piece in re.split(boundaries[0], text):
        yield from [piece] if len(piece.encode()) <= MOST_BYTES else _pieces(piece, boundaries[1:])


def is_japanese(text: str) -> bool:
    return len(re.findall(f"[{KANA}]", text)) > len(text) / 20


def words(text: str) -> list[str]:
    return WORD.findall(unicodedata.normalize("NFKC", text))


def _stem(word: str) -> str:
    return word.replace(",", "") if word[0].isdigit() else re.sub("(?<=...)(ing|ed|es|e|s)$", "", word.casefold())


def _found_in(text: str, wanted: list[str]) -> set[str]:
    stems = set(map(_stem, words(text)))

    def is_found(word: str) -> bool:
        if not re.fullmatch(f"{KANJI_RUN}|[ぁ-ゖ][ぁ-ゖー]+", word):
            return _stem(word) in stems
        halves = [(word[:at], word[at:]) for at in range(2, len(word) - 1) if re.match(KANJI_RUN, word)]
        return word in text or any(head in text and tail in text for head, tail in halves)  # 毎週月曜日 is two words

    return set(filter(is_found, wanted))


def supports(passage: str, question: str, answer: str) -> bool:
    """Tell whether the passage has what the answer adds to the question: most words, and every name and number."""
    passage, question, answer = (unicodedata.normalize("NFKC", text).strip() for text in (passage, question, answer))
    every = words(answer) + HIRAGANA_VALUE.findall(answer)
    said = [word for word in every if not GRAMMAR.fullmatch(word.casefold())]
    known, asked = _found_in(passage, said), _found_in(question, said)

    def must_be_known(word: str) -> bool:
        if NUMBER.fullmatch(word.casefold()) or re.match(f"[{KANA}]", word):
            return True
        if word[0].isupper():
            return word in every[1:] or not (word in asked or OPENERS.fullmatch(word.casefold()))
        # Japanese has no capitals, so any compound may be a name.
        return bool(re.match(f"[{KANJI}]{{2}}", word)) and word not in asked

    added = [word in known for word in said if word not in asked]
    invented = [word for word in said if word not in known and must_be_known(word)]
    return bool(added) and sum(added) >= SUPPORTED * len(added) and not invented
