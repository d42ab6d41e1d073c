"""--clean duplicates drops a document that differs from an earlier one in nothing but white space."""

import hashlib
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

from reading.decoding import BLOCK
from reading.fields import Chat, as_json

Documents = Iterator[tuple[str, Iterable[str] | Chat]]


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
