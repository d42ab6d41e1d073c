"""Hashes of a conversation's questions and replies, by which copies of it are known even after small edits."""

import hashlib
import json
from collections.abc import Iterator

import numpy as np

from reading.fields import Chat, Message
from tokenizing.chat import ChatEncoder, sides_of
from tokenizing.passages import PASSAGE_BYTES

# `row` is one of the conversation's rows. An exchange is `telling` if it is long, or half of its conversation.
EXCHANGE = np.dtype([("row", "<i8"), ("key", "<u8"), ("telling", "?")])


def hash64(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "little")


def _wording(message: Message) -> bytes:
    calls = [json.dumps(call["function"], sort_keys=True, default=str) for call in message.get("tool_calls") or []]
    return " ".join([*message["content"].casefold().split(), *calls]).encode()


def _exchanges(chat: Chat) -> Iterator[tuple[bytes, bytes]]:
    question = b""
    for message in chat.messages:
        if message["role"] == "user":
            question = _wording(message)
        elif ChatEncoder.is_taught(message):
            yield question, _wording(message)


def records(chat: Chat, row: int) -> bytes:
    """Hash each question with its reply's start, and again with its end, so that one edit leaves one hash the same."""
    found = [exchange for side in sides_of(chat) for exchange in _exchanges(side)]
    long_enough = min(PASSAGE_BYTES, sum(len(question + reply) for question, reply in found) / 2)
    keys = []
    for question, reply in found:
        is_telling = len(question + reply) >= long_enough
        for part in dict.fromkeys([reply[:PASSAGE_BYTES], reply[-PASSAGE_BYTES:]]):
            keys.append((row, hash64(question + b"\0" + part), is_telling))
    return np.array(keys, EXCHANGE).tobytes()
