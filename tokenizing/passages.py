"""Find where the passages of a little text stand in a lot of text, with a rolling hash of the tokens.

A passage is any run of so many tokens in a document, or the whole of a document that is shorter than that.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache

import numpy as np

from tokenizing.spans import Spans, Stream, merged, spans_of

PASSAGE_BYTES = 50  # about nine English words or 17 Japanese characters, which seldom recur by chance
SLICE = 2**16  # tokens that are hashed at once, so that the work stays in the CPU's cache
MOST_PASSAGES = 2**21  # the most that are looked for; a longer text is sampled
BASE = 0x9E3779B97F4A7C15  # it is odd, so it has an inverse modulo 2**64


def passage_length(tokens: int, size: int) -> int:
    """Count the tokens of a passage, in a text that has so many tokens in so many bytes."""
    return min(PASSAGE_BYTES, max(8, round(PASSAGE_BYTES * tokens / max(1, size))))


@cache
def _powers(exponent: int) -> np.ndarray:
    return np.cumprod(np.full(2 * SLICE, pow(BASE, exponent, 2**64), np.uint64))


def _hashed(stream: Stream, length: int, end: int) -> Iterator[tuple[np.ndarray, np.ndarray, int | np.ndarray]]:
    """Yield the hashes of all passages, with their starts and their sizes. `end` is the token that ends a document."""
    for first in range(0, len(stream), SLICE):
        ids = stream[first : first + SLICE + length - 1]
        sums = np.append(np.uint64(0), np.cumsum((ids + np.uint64(1)) * _powers(1)[: len(ids)]))
        scales = _powers(-1)  # they make a hash the same at any place
        count, is_end = max(0, len(ids) - length + 1), ids == end
        ended = np.append(0, np.cumsum(is_end, dtype=np.int32))
        starts = np.flatnonzero(ended[length - 1 :][:count] == ended[:count])  # of those within one document
        yield ((sums[length:] - sums[:count]) * scales[:count])[starts], first + starts, length
        edges = np.flatnonzero(is_end) + 1
        edges = np.append(0, edges) if not first or stream[first - 1 : first][0] == end else edges
        is_short = (np.diff(edges) < length) & (edges[:-1] < SLICE)
        starts, stops = edges[:-1][is_short], edges[1:][is_short]
        yield (sums[stops] - sums[starts]) * scales[starts], first + starts, stops - starts


class Passages:
    """The distinct passages of some texts, numbered. Whatever is counted for them is an array in that order."""

    def __init__(self, texts: Sequence[Stream], length: int, end: int) -> None:
        self.length, self.end = length, end
        self.stride = 1 + sum(map(len, texts)) // MOST_PASSAGES
        every = (hashes for text in texts for hashes, _, _ in _hashed(text, length, end))
        # The hash decides which are in the sample, so a copy has the same ones.
        sample = [hashes[(hashes >> np.uint64(16)) % np.uint64(self.stride) == 0] for hashes in every]
        self.hashes = np.unique(np.concatenate([np.empty(0, np.uint64), *sample]))
        # A table of the hashes' first bits rules most passages out, many times faster than a search would.
        bits = len(self.hashes).bit_length() + 5
        self.shift, self.table = np.uint64(64 - bits), np.zeros(2**bits, dtype=bool)
        self.table[self.hashes >> self.shift] = True

    def find(self, stream: Stream) -> Iterator[tuple[np.ndarray, Spans]]:
        """Yield the numbers of the passages that stand in the stream, and where they stand, a slice at a time."""
        for hashes, starts, size in _hashed(stream, self.length, self.end) if len(self.hashes) else ():
            likely = np.flatnonzero(self.table[(hashes >> self.shift).view(np.int64)])
            numbers = np.searchsorted(self.hashes, hashes[likely]).clip(max=len(self.hashes) - 1)
            found = likely[is_same := self.hashes[numbers] == hashes[likely]]
            yield numbers[is_same], spans_of(starts[found], starts[found] + np.broadcast_to(size, len(starts))[found])

    def count(self, streams: Iterable[Stream]) -> np.ndarray:
        counts = np.zeros(len(self.hashes), dtype=np.int64)
        for stream in streams:
            for numbers, _ in self.find(stream):
                np.add.at(counts, numbers, 1)
        return counts

    def covered(self, stream: Stream, wanted: np.ndarray) -> Spans:
        """Find what the `wanted` passages cover of the stream. Those of a sample stand for their neighbours too."""
        margin = np.array([-4, 4]) * (self.stride - 1)
        found = self.find(stream) if wanted.any() else ()
        slices = [merged(spans[wanted[numbers]] + margin, len(stream)) for numbers, spans in found]
        return merged(np.concatenate([spans_of(), *slices]), len(stream))
