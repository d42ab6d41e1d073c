"""What is dropped after reading: replies that only gave a secret, and repeated documents with --clean duplicates."""

import hashlib
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from reading.chat_logs import Log
from reading.decoding import BLOCK
from reading.fields import Chat, Document, Documents, Message, as_json
from reading.masking import MASK

FEW_WORDS = 40  # characters
ONLY_SECRETS = "replies that only give a secret"


def without_replies_of_secrets(documents: Documents, notes: Counter[str]) -> Documents:
    """Do not train on a log's replies like "call me on [masked phone]", or the model would learn to invent numbers."""

    def gives_a_secret(turn: Message) -> bool:
        rest, masks = MASK.subn("", turn["content"])
        return turn["role"] == "assistant" and masks > 0 and len(rest) < FEW_WORDS

    for place, document in documents:
        if isinstance(document, Log) and (count := sum(map(gives_a_secret, document.messages))):
            notes[ONLY_SECRETS] += count
            turns = [turn | {"weight": 0} if gives_a_secret(turn) else turn for turn in document.messages]
            while turns and turns[-1].get("weight") == 0:
                del turns[-2:]  # with its question
            if not turns:
                continue
            document = Log(turns)
        yield place, document


def without_repeats(documents: Documents, seen: set[bytes], notes: Counter[str]) -> Documents:
    for place, document, digest in _with_hashes(documents):
        if digest in seen:
            notes["repeated documents"] += 1
        else:
            seen.add(digest)
            yield place, document


def _with_hashes(documents: Documents) -> Iterator[tuple[str, Document, bytes]]:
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
    """Drop only the spaces at the ends of lines. The others may be what a reply or a pair teaches, as in code."""
    lines = (map(str.rstrip, message["content"].strip().split("\n")) for message in chat.messages)
    messages = [message | {"content": "\n".join(own)} for message, own in zip(chat.messages, lines, strict=True)]
    return replace(chat, messages=messages, rejected=chat.rejected and _without_spaces(chat.rejected))
