"""What the token cache keeps about each conversation, pair or prompt: where it is, its targets and its hashes."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from corpus import Corpus
from reading.fields import Chat
from reading.prompt_records import Asked
from tokenizing import exchanges
from tokenizing.cache import Info
from tokenizing.chat import Encoded

OF_ROWS = "is_target.bin", "chats.bin", "exchanges.bin", "columns.bin"
CHAT = np.dtype([("start", "<i8"), ("size", "<i4"), ("targets", "<i4"), ("hash", "<u8")])
# As a conversation's record, but `hash` is of the prompt, so that its pairs are held out together.
# `cut` is where the rejected conversation begins, and `key` tells this pair from any other.
PAIR = np.dtype(
    [("start", "<i8"), ("size", "<i4"), ("targets", "<i4"), ("hash", "<u8"), ("cut", "<i4"), ("key", "<i8")]
)
# Here `cut` is where the teacher's conversation begins, if there is one. The last two are a span of columns.bin.
PROMPT = np.dtype([*PAIR.descr[:-1], ("columns_start", "<i8"), ("columns_end", "<i8")])

Entry = tuple[list[Encoded], Chat | None]  # one document's rows, and the conversation that they were made from
Recorded = tuple[np.ndarray, np.ndarray, tuple[int, ...]]  # a row's tokens, its targets, and its record from `hash` on


def kind_of_record(corpus: Corpus) -> np.dtype:
    return PAIR if corpus.preferences else PROMPT if corpus.prompts else CHAT


def record_rows(entries: Iterable[Entry], folder: Path, info: Info, kind: np.dtype) -> Iterator[Any]:
    """Yield each row's tokens, and write all else about it to the files of OF_ROWS."""
    start = number = info["truncated"] = info["without_target"] = 0
    with ExitStack() as files:
        targets, chats, hashes, columns = (files.enter_context(open(folder / name, "wb")) for name in OF_ROWS)
        for rows, chat in entries:
            if isinstance(chat, Asked):
                recorded = as_prompt(rows, columns.tell(), columns.write(chat.stored()))
            else:
                recorded = as_pair(rows) if kind == PAIR else as_conversation(rows)
            info["documents" if recorded else "without_target"] += 1
            info["truncated"] += bool(recorded) and any(cut for _, _, cut in rows)
            hashes.write(exchanges.records(chat, number) if chat and recorded else b"")
            for ids, is_target, fields in recorded:
                chats.write(np.array((start, len(ids), is_target.sum(), *fields), kind).tobytes())
                targets.write(is_target.tobytes())
                start, number = start + len(ids), number + 1
                yield ids


def as_conversation(rows: list[Encoded]) -> list[Recorded]:
    """Give all of a conversation's rows one hash, so that they are held out together: each repeats earlier replies."""
    content = exchanges.hash64(rows[-1][0].astype("<u4").tobytes())
    return [(ids, is_target, (content,)) for ids, is_target, _ in rows if len(ids)]


def short_hash(*arrays: np.ndarray) -> int:
    """Hash the arrays to 63 bits, which fit a signed integer."""
    return exchanges.hash64(b"".join(array.astype("<u4").tobytes() for array in arrays)) >> 1


def as_pair(sides: list[Encoded]) -> list[Recorded]:
    (chosen, wanted, _), (rejected, unwanted, _) = sides
    if not len(chosen) or not len(rejected) or np.array_equal(chosen, rejected):
        return []
    ids, is_target = np.concatenate([chosen, rejected]), np.concatenate([wanted, unwanted])
    return [(ids, is_target, (short_hash(chosen[: wanted.argmax()]), len(chosen), short_hash(ids, is_target)))]


def as_prompt(sides: list[Encoded], columns_start: int, columns_size: int) -> list[Recorded]:
    (own, wanted, _), span = sides[0], (columns_start, columns_start + columns_size)
    ids, is_target = (np.concatenate([side[part] for side in sides]) for part in (0, 1))
    return [(ids, is_target, (short_hash(own[: wanted.argmax()]), len(own), *span))]
