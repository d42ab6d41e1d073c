"""Secrets, which a model would learn by heart and tell to anybody.

Keys are masked in all data. Contacts, card numbers and passwords are masked in personal data: chat logs and mail.
A conversation gets a mask in the secret's place, which is never a target. All of a plain text is a target, so there the
secret leaves nothing behind. Every pattern is bounded, so the time is linear.
"""

import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from reading import passwords
from reading.fields import Chat, Document

Secret = tuple[int, int, str]  # its start, its end and its kind
KINDS = {"key": "keys", "password": "passwords", "card": "card numbers"}
KINDS |= {"email": "e-mail addresses", "phone": "phone numbers"}
COUNTED = "masked "  # begins the names of the counts
MASK = re.compile(rf"\[masked (?:{'|'.join(KINDS)})\]")  # not [key] or [email], which code and forms have too
REACH = 2**15  # characters; no secret is longer, with the words that give it away

# Keys are looked for only in long stretches of their letters, which are found several times as fast.
KEY_LETTERS = bytes(ord("k" if re.match(rb"[\w./+=-]", bytes([code])) else " ") for code in range(256))
LONG_STRETCH = re.compile(b"k" * 13 + b"+")
KEY = re.compile(
    r"(?:sk-|sk_(?:live|test)_|sk_(?=[^\W_]{20})|rk_live_|gh[pousr]_|github_pat_|glpat-|xox[abeprs]-|xapp-|xai-|gsk_|pplx-|whsec_|ya29\.|GOCSPX-)"
    r"(?=[\w-]{10})(?=(?:[A-Za-z_-]{0,40}\d){3}|[\w-]{0,20}[^\W_]{20})[\w-]{1,400}"  # unlike sk-learn-tutorial
    r"|hf_[^\W_]{30,99}|npm_[^\W_]{36}|r8_[^\W_]{37}|pypi-AgE[\w-]{50,999}|AKIA[A-Z\d]{12,20}|ASIA[A-Z\d]{16}\b"
    r"|AIza[\w-]{30,40}|SG\.[\w-]{22}\.[\w-]{43}|eyJ[\w-]{10,500}\.eyJ[\w-]{10,4000}\.[\w-]{10,999}"
    r"|hooks\.slack\.com/services/[\w/]{20,99}|discord\.com/api/webhooks/[\w/-]{20,200}",
    re.ASCII,
)
NAMED_KEY = re.compile(
    r"(?i)(?:key|token|secret|bearer|キー|トークン)[\"']?(?: is | ?[:=：は] ?| )[\"'「]?"
    r"((?=[a-z_+/-]{0,40}[0-9])[a-z0-9_+/-]{16,400}={0,2})(?![a-z0-9_(]|\.[a-z])"
)
OF_A_SECRET = re.compile(
    r"(?i)(?:api|secret|access|auth|bot|private|アクセス|シークレット)[ _-]?(?:key|token|キー|トークン)|secret|bearer"
)
BREAK, BASE64 = r"(?:[\s>\"']|\\[nr])", "[A-Za-z0-9+/=]"  # a key may be quoted in a mail, or be a string in JSON
PRIVATE_KEY = re.compile(
    r"-----BEGIN [A-Z0-9 ]{0,20}PRIVATE KEY(?: BLOCK)?-----"
    rf"(?:{BREAK}{{0,20}}(?:{BASE64}{{16,80}}|(?:Proc-Type|DEK-Info|Version|Comment): [^\n\\]{{0,80}})){{0,300}}"
    rf"(?:{BASE64}{{0,15}}(?:{BREAK}{{1,20}}[A-Za-z0-9+/=.]{{1,15}}){{0,2}}"
    rf"{BREAK}{{0,20}}-----END [A-Z0-9 ]{{11,40}}-----)?"
)

LETTER = "A-Za-z0-9Ａ-Ｚａ-ｚ０-９"
GAP, ZERO = "[-－‐‑–−ー.． 　]", "[0０]"
ODD_SPACES = re.compile("[\u00a0\u2002-\u200a\u202f]")  # with which phones paste a number
EMAIL = re.compile(
    rf"(?<![{LETTER}._%+-])[{LETTER}._%+-]{{1,64}}[@＠](?:[{LETTER}-]{{1,63}}[.．]){{1,8}}[{LETTER}]{{2,24}}"
)
CARD = re.compile(
    rf"(?!(?:19|20)\d\d{GAP}(?:19|20)|\d\d00{GAP}\d\d00{GAP}\d\d00)"  # but not a row of years or of prices
    rf"\d(?<![\d.]\d)\d{{3}}(?:(?:{GAP}\d{{4}}){{3}}(?: \d{{3}}\b)?|{GAP}\d{{6}}{GAP}\d{{4,5}}|\d{{10,12}})(?!\d)"
)
PHONES = (
    rf"[+＋]\d(?:{GAP}?[(（]?\d[)）]?){{8,14}}",  # with a country code
    rf"[(（]?{ZERO}(?!{ZERO})\d{{1,4}}(?:{GAP}|[(（]|[)）] ?)\d{{1,4}}(?:{GAP}|[)）])\d{{3,4}}",  # as in Japan
    rf"{ZERO}(?!{ZERO})\d{{9,10}}|{ZERO}[7７]\d{{3}} \d{{6}}",
    r"(?:1[-. ])?(?:\([2-9]\d\d\) ?|[2-9]\d\d[-.])\d{3}[-.]\d{4}",  # as in North America
)
LOOSE_PHONES = (
    r"(?:1 )?\(?\d{3}\)?[-. ]?\d{3,4}[-. ]?\d{4}",
    r"0\d(?:[-. ]\d\d){4}",
    r"0\d{2,4}[- ]\d{6,8}|\d{5} \d{5}",
)


class Personal(list[str]):
    """A text from a chat log or from mail, which has other people's data too."""


def phone_pattern(shapes: Sequence[str]) -> str:
    """Match a phone number, or a list of them. Right after digits, or letters other than TEL, it is part of a code."""
    phone = f"(?:{'|'.join(shapes)})"
    start = rf"(?:(?<=(?i:tel|fax|ｔｅｌ|ｆａｘ))|(?<=(?i:phone))|(?<![{LETTER}])(?<!\d[-.,/]))"
    return rf"(?=[\d+＋(（]){start}{phone}(?:[,/]{phone}){{0,9}}(?![-.,/]?\d)"


PHONE = re.compile(phone_pattern(PHONES + LOOSE_PHONES) + "(?![a-f]{2})")  # nor is it the start of a hash


def keys(text: str) -> Iterator[Secret]:
    yield from ((*found.span(), "key") for found in PRIVATE_KEY.finditer(text))
    for stretch in LONG_STRETCH.finditer(text.encode("ascii", "replace").translate(KEY_LETTERS)):
        start, end = stretch.span()
        for found in KEY.finditer(text, start, end):
            before = text[max(0, found.start() - 2) : found.start()]
            if not re.search(r"(?<!\\)[A-Za-z0-9]\Z", before):  # the sk- in task-1234567890 begins no key
                yield *found.span(), "key"
        for found in NAMED_KEY.finditer(text, max(0, start - 12), end + 1):
            is_a_name = re.fullmatch(r"[a-z]+(?:[_-](?:[a-z]+|\d{1,4})){3,}", found[1])  # chapter_12_final_version
            is_called_secret = OF_A_SECRET.search(text, max(0, found.start() - 9), found.start(1))
            if found.end() <= end and is_called_secret and not is_a_name:
                yield *found.span(1), "key"


def contacts(text: str, phone: re.Pattern[str] = PHONE) -> Iterator[Secret]:
    for found in EMAIL.finditer(text) if "@" in text or "＠" in text else ():
        yield *found.span(), "email"
    for found in phone.finditer(text):
        numbers = list(re.compile("[^,/]+").finditer(text, *found.span()))
        if all(sum(map(str.isdigit, each[0])) >= 9 for each in numbers):  # 01-02-2026 has the shape, but fewer digits
            yield from ((*each.span(), "phone") for each in numbers)


@dataclass
class Masker:
    notes: Counter[str]  # gains the counts
    personal: bool = False
    known: passwords.Known | None = None

    def find(self, text: str) -> Iterator[Secret]:
        yield from keys(text)
        if self.personal:
            text = ODD_SPACES.sub(" ", text).replace("\u2011", "-")
            yield from ((*found.span(), "card") for found in CARD.finditer(text))
            yield from contacts(text)
            repeats = self.known.repeats(text) if self.known else ()
            yield from ((*span, "password") for span in chain(passwords.named(text), repeats))

    def mask(self, kind: str, in_a_chat: bool) -> str:
        return f"[masked {kind}]" if in_a_chat else ""

    def secrets(self, text: str) -> deque[Secret]:
        """List the secrets in order. Those that overlap are one."""
        merged: deque[Secret] = deque()
        for start, end, kind in sorted(self.find(text), key=lambda secret: secret[0]):
            if merged and start < merged[-1][1]:
                start, earlier_end, kind = merged.pop()
                end = max(end, earlier_end)
            merged.append((start, end, kind))
        return merged

    def _take(self, text: str, secrets: deque[Secret], start: int, end: int, in_a_chat: bool) -> str:
        """Mask text[start:end], and use up the secrets that end in it. One that began earlier has had its mask."""
        pieces = []
        while secrets and secrets[0][0] < end:
            first, last, kind = secrets[0]
            if first >= start:
                pieces += [text[start:first], self.mask(kind, in_a_chat)]
                self.notes[COUNTED + KINDS[kind]] += 1
            start = max(start, last)
            if last > end:
                break
            secrets.popleft()
        return "".join([*pieces, text[start:end]])

    def masked(self, document: Document) -> Document:
        return self.chat(document) if isinstance(document, Chat) else self.blocks(document)

    def blocks(self, blocks: Iterable[str]) -> Iterator[str]:
        """Mask a streamed text. Each stretch is searched together with what stands on both its sides."""
        text, start = "", 0
        for block in blocks:
            text += block
            if (end := len(text) - REACH) > start + REACH:
                yield self._take(text, self.secrets(text), start, end, in_a_chat=False)
                text, start = text[end - REACH :], REACH
        yield self._take(text, self.secrets(text), start, len(text), in_a_chat=False)

    def chat(self, chat: Chat) -> Chat:
        """Mask every string of a conversation. They are searched as one text, since an answer may need its question."""
        if chat.rejected:  # the prompt that both sides have counts once
            sides = [replace(self, notes=Counter()) for _ in range(2)]
            chat = replace(sides[0].chat(replace(chat, rejected=None)), rejected=sides[1].chat(chat.rejected))
            self.notes.update(sides[0].notes | sides[1].notes)
            return chat
        text, start = as_text(chat), 0
        if not (secrets := self.secrets(text)):
            return chat

        def masked(string: str) -> str:
            nonlocal start
            start += len(string) + 1
            return self._take(text, secrets, start - len(string) - 1, start - 1, in_a_chat=True)

        return replace(chat, **_mapped(masked, vars(chat)))


def as_text(chat: Chat) -> str:
    strings: list[str] = []
    _mapped(strings.append, vars(chat))
    return "\n".join(strings)


def _mapped(change: Callable[[str], Any], value: Any, key: Any = None) -> Any:
    """Apply `change` to each string but the roles. It sees a key such as "password" too, which stays as it is."""
    if isinstance(value, dict):
        return {name: _mapped(change, part, name) for name, part in value.items()}
    if isinstance(value, list):
        return [_mapped(change, part) for part in value]
    if not isinstance(value, str) or key == "role":
        return value
    if key != "content" and passwords.NAMES.search(str(key).lower()):
        change(f"{key}:")
    return change(value)
