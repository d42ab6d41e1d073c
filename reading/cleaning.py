"""--clean contacts and --clean duplicates.

The first masks phone numbers and e-mail addresses, which a model would learn by heart and tell to anybody.
The second drops a document that differs from an earlier one in nothing but white space.
"""

import hashlib
import re
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from reading.decoding import BLOCK
from reading.fields import Chat, as_json

Documents = Iterator[tuple[str, Iterable[str] | Chat]]
LETTER = "A-Za-z0-9Ａ-Ｚａ-ｚ０-９"
GAP, ZERO = "[-－‐‑–−ー.． 　]", "[0０]"
EMAIL = rf"(?<![{LETTER}._%+-])[{LETTER}._%+-]{{1,64}}[@＠](?:[{LETTER}-]{{1,63}}[.．]){{1,8}}[{LETTER}]{{2,24}}"
PHONES = (
    rf"[+＋]\d(?:{GAP}?[(（]?\d[)）]?){{8,14}}",  # with a country code
    rf"[(（]?{ZERO}(?!{ZERO})\d{{1,4}}(?:{GAP}|[(（]|[)）] ?)\d{{1,4}}(?:{GAP}|[)）])\d{{3,4}}",  # as in Japan
    rf"{ZERO}(?!{ZERO})\d{{9,10}}|{ZERO}[7７]\d{{3}} \d{{6}}",
    r"(?:1[-. ])?(?:\([2-9]\d\d\) ?|[2-9]\d\d[-.])\d{3}[-.]\d{4}",  # as in North America
)
PHONE = f"(?:{'|'.join(PHONES)})"
# After digits, or letters that are no label, it is a part of a code. A list of them may have no spaces.
START = rf"(?:(?i:tel|fax|phone|ｔｅｌ|ｆａｘ)|(?<![{LETTER}])(?<!\d[-.,/]))"
CONTACT = re.compile(rf"(?P<email>{EMAIL})|{START}(?P<phones>{PHONE}(?:[,/]{PHONE}){{0,9}})(?![-.,/]?\d)")
LONGEST = 1000  # characters; a block's end waits for the next block, in case a contact lies across the two


def _is_contact(found: re.Match[str]) -> bool:
    """Tell a contact from a date such as 01-02-2026, which has the shape of a phone number but fewer digits."""
    return bool(found["email"]) or all(sum(map(str.isdigit, each)) >= 9 for each in re.split("[,/]", found[0]))


def has_contacts(document: str | Chat) -> bool:
    texts = [document] if isinstance(document, str) else [message["content"] for message in document.messages]
    return any(_is_contact(found) for text in texts for found in CONTACT.finditer(text))


def masked(value: Any, notes: Counter[str]) -> Any:
    """Mask the contacts in a text, or in a conversation with its reasoning and its tool calls."""

    def mask(found: re.Match[str]) -> str:
        if not _is_contact(found):
            return found[0]
        if found["email"]:
            notes["e-mail addresses, now [email]"] += 1
            return "[email]"
        phones, count = re.subn("[^,/]+", "[phone]", found["phones"])
        notes["phone numbers, now [phone]"] += count
        return found[0].removesuffix(found["phones"]) + phones

    if isinstance(value, Chat):
        return replace(value, **{name: masked(part, notes) for name, part in vars(value).items()})
    if isinstance(value, dict):
        return {key: masked(part, notes) for key, part in value.items()}
    if isinstance(value, list):
        return [masked(part, notes) for part in value]
    return CONTACT.sub(mask, value) if isinstance(value, str) else value


def masked_blocks(blocks: Iterable[str], notes: Counter[str]) -> Iterator[str]:
    rest = ""
    for block in blocks:
        text = rest + block
        cut = max(0, len(text) - LONGEST)
        cut = text.rfind("\n", max(0, cut - LONGEST), cut) + 1 or cut
        for found in CONTACT.finditer(text, max(0, cut - LONGEST)):
            cut = found.start() if found.start() < cut <= found.end() else cut
        yield masked(text[:cut], notes)
        rest = text[cut:]
    yield masked(rest, notes)


def without_repeats(documents: Documents, seen: set[bytes], notes: Counter[str]) -> Documents:
    for place, document, digest in _with_hashes(documents):
        if digest in seen:
            notes["repeated documents"] += 1
        else:
            seen.add(digest)
            yield place, document


def _with_hashes(documents: Documents) -> Iterator[tuple[str, Iterable[str] | Chat, bytes]]:
    """Yield each document with its hash. A text must be read to its end for that, so a long one waits on the disk."""
    for place, document in documents:
        if isinstance(document, Chat):
            yield place, document, hashlib.sha256(as_json(_without_spaces(document), sort_keys=True)).digest()
            continue
        digest = hashlib.sha256()
        with tempfile.SpooledTemporaryFile(16 * BLOCK, "w+", encoding="utf-8", newline="") as kept:
            for block in document:
                kept.write(block)
                digest.update("".join(block.split()).encode())
            kept.seek(0)
            yield place, iter(lambda: kept.read(BLOCK), ""), digest.digest()  # noqa: B023


def _without_spaces(chat: Chat) -> Chat:
    messages = [message | {"content": "".join(message["content"].split())} for message in chat.messages]
    return replace(chat, messages=messages, rejected=chat.rejected and _without_spaces(chat.rejected))
