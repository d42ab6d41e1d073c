"""Preference pairs as rows of the cache: the chosen conversation's tokens, and then the rejected one's."""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tokenizing.cache import Info

# As a conversation's record, but `hash` is of the prompt, so that its pairs are held out together.
# `cut` is where the rejected conversation begins, and `key` tells this pair from any other.
PAIR = np.dtype(
    [("start", "<i8"), ("size", "<i4"), ("targets", "<i4"), ("hash", "<u8"), ("cut", "<i4"), ("key", "<i8")]
)


def short_hash(*arrays: np.ndarray) -> int:
    """Hash the arrays to 63 bits, which fit a signed integer."""
    digest = hashlib.sha256(b"".join(array.astype("<u4").tobytes() for array in arrays))
    return int.from_bytes(digest.digest()[:8], "little") >> 1


def record_pairs(sides: Iterable[tuple[np.ndarray, np.ndarray, bool]], folder: Path, info: Info) -> Iterator[Any]:
    """`sides` are encoded conversations: a chosen one, its rejected one, and so on."""
    start = info["truncated"] = info["without_target"] = 0
    sides = iter(sides)
    with open(folder / "is_target.bin", "wb") as targets, open(folder / "chats.bin", "wb") as pairs:
        for (chosen, wanted, cut), (rejected, unwanted, also_cut) in zip(sides, sides, strict=True):
            if not len(chosen) or not len(rejected) or np.array_equal(chosen, rejected):
                info["without_target"] += 1
                continue
            ids, is_target = np.concatenate([chosen, rejected]), np.concatenate([wanted, unwanted])
            prompt = chosen[: wanted.argmax()]
            record = start, len(ids), is_target.sum(), short_hash(prompt), len(chosen), short_hash(ids, is_target)
            pairs.write(np.array(record, PAIR).tobytes())
            targets.write(is_target.tobytes())
            start += len(ids)
            info["documents"] += 1
            info["truncated"] += cut or also_cut
            yield ids
