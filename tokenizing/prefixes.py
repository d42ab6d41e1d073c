"""Rows that begin alike, such as chats with one system prompt: which of them go together, and their common layout.

A causal model's state at a token depends only on the tokens up to it. So rows with one prefix can share its forward,
and their gradients add up in it. Sorted by their tokens, such rows are neighbours, and no tree has to be built.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from system.shares import divide
from tokenizing.rows import Rows, texts_of

WORTH_IT = 1.05  # tokens over distinct tokens; below this, copying the keys and values takes what sharing saves
REPEAT = 1 / 8  # of a token's memory: a repeated one still has its key and value copied
SORTED_AT_ONCE = 1024  # rows; the validation data may be large


def by_rank(rows: Rows, numbers: Sequence[int], weights: Sequence[float]) -> list[list[int]]:
    """Divide a global batch between the ranks, and keep rows that begin alike on one rank where that is faster."""
    overlaps = Overlaps(rows, numbers)
    return overlaps.numbered(overlaps.by_rank(weights))


def by_micro_batch(rows: Rows, numbers: Sequence[int], size: int, tokens: int) -> Iterator[list[int]]:
    """Yield the rows of each micro-batch, with those that begin alike together."""
    for at in range(0, len(numbers), SORTED_AT_ONCE):
        overlaps = Overlaps(rows, numbers[at : at + SORTED_AT_ONCE])
        yield from overlaps.numbered(overlaps.by_micro_batch(tokens, size))


def _common(a: np.ndarray, b: np.ndarray) -> int:
    """Count the tokens of the prefix that both have."""
    length = min(len(a), len(b))
    differing = np.flatnonzero(a[:length] != b[:length])
    return int(differing[0]) if len(differing) else length


def _sorted(texts: Sequence[np.ndarray]) -> tuple[list[int], list[int]]:
    """Sort the texts. Return their order, and how many tokens each has in common with the one before it."""
    order = sorted(range(len(texts)), key=lambda number: texts[number].astype("<u4").tobytes())
    return order, [0, *(_common(texts[a], texts[b]) for a, b in pairwise(order))][: len(texts)]


class Overlaps:
    """What some rows have in common. A row's place is its position among them, once they are sorted."""

    def __init__(self, rows: Rows, numbers: Sequence[int]) -> None:
        inputs = [[ids[:-1] for ids, _ in texts_of(rows, number)] for number in numbers]
        order, self.common = _sorted([texts[0] for texts in inputs])
        self.numbers = [int(numbers[at]) for at in order]
        self.whole = [sum(map(len, inputs[at])) for at in order]
        # The two answers of a pair always go together, so their prompt counts once.
        self.alone = [whole - sum(_sorted(inputs[at])[1]) for whole, at in zip(self.whole, order, strict=True)]
        self.targets = rows.targets[self.numbers].tolist()

    def distinct(self, places: Sequence[int]) -> int:
        """Count the tokens that the model computes if these rows go together."""
        shared = sum(min(self.common[a + 1 : b + 1]) for a, b in pairwise(sorted(places)))
        return sum(self.alone[place] for place in places) - shared

    def room(self, places: Sequence[int]) -> float:
        """Estimate the memory that these rows take together, counted in tokens."""
        distinct = self.distinct(places)
        repeated = sum(self.whole[place] for place in places) - distinct
        return max(distinct + REPEAT * repeated, sum(self.targets[place] for place in places))

    def by_rank(self, weights: Sequence[float]) -> list[list[int]]:
        """Give each rank its places: runs of neighbours, which share most, or by length if that balances better."""
        everyone = min(self.common[1:], default=0)
        dealt = divide([length - everyone for length in self.alone], weights)

        def covers_all(most: int) -> bool:
            return sum(map(len, self._runs(weights, most))) == len(self.alone)

        def time(parts: list[list[int]]) -> float:
            return max((self.distinct(part) / w for part, w in zip(parts, weights, strict=True) if part), default=0)

        least = bisect_left(range(sum(self.alone) + 1), True, key=covers_all)
        return min(dealt, self._runs(weights, least), key=time)

    def _runs(self, weights: Sequence[float], most: int) -> list[list[int]]:
        """Give each rank consecutive rows: `most` distinct tokens for the fastest, and fewer for the others."""
        runs: list[list[int]] = [[] for _ in weights]
        place = 0
        for run, weight in zip(runs, weights, strict=True):
            left = most * (weight / max(weights))
            while weight and place < len(self.alone):
                left -= self.alone[place] - (self.common[place] if run else 0)
                if left < 0:
                    break
                run.append(place)
                place += 1
        return runs

    def by_micro_batch(self, tokens: int, rows: int) -> list[list[int]]:
        """Group the places into micro-batches of so many tokens or, if that is 0, of so many rows."""
        places = range(len(self.alone))
        if not tokens:
            return [list(places[at : at + rows]) for at in places[::rows]]
        groups: list[list[int]] = []
        used, targets, shared = np.zeros((3, len(places)))  # by group; `shared` is with the row whose turn it is
        for place in places:
            shared = np.minimum(shared, self.common[place])
            new = self.alone[place] - shared
            needed = used + new + REPEAT * (self.whole[place] - new)
            fitting = np.flatnonzero((np.maximum(needed, targets + self.targets[place]) <= tokens)[: len(groups)])
            chosen = fitting[shared[fitting].argmax()] if len(fitting) else len(groups)
            if chosen == len(groups):
                groups.append([])
            groups[chosen].append(place)
            used[chosen], shared[chosen] = needed[chosen], np.inf
            targets[chosen] += self.targets[place]
        return groups

    def numbered(self, parts: list[list[int]]) -> list[list[int]]:
        """Turn places into the rows' own numbers."""
        return [[self.numbers[place] for place in part] for part in parts]


@dataclass(frozen=True)
class Merged:
    """A line of texts with each prefix in it once. A segment is what one text adds to those before it."""

    kept: np.ndarray  # for each token of the new line, where it was in the old one
    moved: np.ndarray  # for each token of the old line, where it is in the new one
    bounds: tuple[int, ...]  # 0, and where each segment ends in the new line
    keys: np.ndarray  # segment after segment, where the tokens of its whole text are in the new line
    key_bounds: tuple[int, ...]  # 0, and where each text ends in `keys`

    @property
    def repeated(self) -> int:
        """The number of tokens that need not be computed."""
        return len(self.moved) - len(self.kept)


def merge(line: np.ndarray, bounds: Sequence[int]) -> Merged:
    """Lay a line of texts out with each prefix in it once. `bounds` are 0 and the end of each text in `line`."""
    spans = [np.arange(start, end) for start, end in pairwise(bounds)]
    moved, kept, keys = np.zeros(len(line), dtype=np.int64), [], []
    path, ends = moved[:0], [0]
    for number, common in zip(*_sorted([line[span] for span in spans]), strict=True):
        own = spans[number][common:]
        moved[spans[number]] = path = np.concatenate([path[:common], ends[-1] + np.arange(len(own))])
        if len(own):  # a copy of another text adds nothing but its targets
            kept.append(own)
            keys.append(path)
            ends.append(ends[-1] + len(own))
    key_ends = np.cumsum([0, *map(len, keys)]).tolist()
    return Merged(np.concatenate(kept), moved, tuple(ends), np.concatenate(keys), tuple(key_ends))


def without_repeats(micro: Any, always: bool) -> Any:
    """Rewrite a packed data.MicroBatch so that it has each prefix once, if that is worth it or `always` is set.

    The targets keep their order, and several may then be predicted from one place.
    """
    merged = merge(micro.inputs[0].numpy(), micro.bounds)
    if micro.positions is None or not (always or len(merged.moved) >= WORTH_IT * len(merged.kept)):
        return micro
    inputs, positions = micro.inputs[:, merged.kept], micro.positions[:, merged.kept]
    where = torch.from_numpy(merged.moved)[micro.where]
    return replace(micro, inputs=inputs, positions=positions, where=where, bounds=merged.bounds, shared=merged)
