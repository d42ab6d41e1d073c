"""The rows of several sources as one list, and the order in which an epoch draws from them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.utils.data import Dataset


class MixedRows(Dataset[tuple[np.ndarray, np.ndarray]]):
    """The rows of all `parts`. A source has one part, or two if it has both text and conversations.

    An epoch has as many rows as all the sources together, of which each source supplies its quota.
    """

    are_even = False

    def __init__(
        self, parts: Sequence[Any], sources: Sequence[int], names: Sequence[str], weights: Sequence[float] = ()
    ) -> None:
        self.parts, self.sources, self.names = parts, sources, names
        self.starts = np.cumsum([0, *map(len, parts)])
        self.lengths = np.concatenate([part.lengths for part in parts])
        self.targets = np.concatenate([part.targets for part in parts])
        self.sizes = np.bincount(sources, list(map(len, parts))).astype(np.int64)  # by source, in rows
        self.quotas = quotas(weights, len(self)) if weights else self.sizes

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        part, number = self.find(index)
        ids, wanted = part[number]
        return ids, wanted

    def find(self, index: int) -> tuple[Any, int]:
        place = int(np.searchsorted(self.starts, index, "right")) - 1
        return self.parts[place], index - int(self.starts[place])

    def source(self, number: int) -> "MixedRows":
        parts = [part for part, source in zip(self.parts, self.sources, strict=True) if source == number]
        return MixedRows(parts, [0] * len(parts), [self.names[number]])

    def turns(self) -> np.ndarray:
        """Order an epoch's draws, which are numbered source by source, so that each source is spread evenly."""
        return evenly(self.quotas.tolist())

    def order(self, seed: int, epoch: int) -> np.ndarray:
        """Shuffle an epoch. A source goes on where the last epoch left it, and repeats no row until all are used."""
        drawn, first = [], 0
        for source, (size, quota) in enumerate(zip(self.sizes.tolist(), self.quotas.tolist(), strict=True)):
            done, skipped = divmod(epoch * quota, size)
            random = np.random.RandomState()
            passes = []
            for number in range(done, done + (skipped + quota) // size + 1):
                random.seed([seed, number, source])
                passes.append(random.permutation(size))
            drawn.append(first + np.concatenate(passes)[skipped : skipped + quota])
            first += size
        return np.concatenate(drawn)[self.turns()]

    def passes(self, steps: int, batch_size: int) -> list[float]:
        """Count how many times each source is gone through in so many steps."""
        epochs, more = divmod(steps, -(-len(self) // batch_size))
        sources = np.repeat(np.arange(len(self.sizes)), self.quotas)[self.turns()[: more * batch_size]]
        return list((epochs * self.quotas + np.bincount(sources, minlength=len(self.sizes))) / self.sizes)


class JoinedRows(MixedRows):
    """The training rows and then the held-out ones, which go into micro-batches as the training rows do."""

    def __init__(self, train: Any, val: Any) -> None:
        parts = [part for rows in (train, val) for part in getattr(rows, "parts", [rows])]
        super().__init__(parts, [0] * len(parts), [""])
        self.are_even = train.are_even


def evenly(counts: Sequence[int]) -> np.ndarray:
    """Interleave groups of these sizes, whose members are numbered one group after another."""
    return np.argsort(np.concatenate([(np.arange(count) + 0.5) / count for count in counts]), kind="stable")


def quotas(weights: Sequence[float], rows: int) -> np.ndarray:
    """Divide `rows` into whole numbers in those proportions."""
    running = np.cumsum(np.array(weights) / max(weights))
    return np.diff(np.round(running / running[-1] * rows).astype(np.int64), prepend=0)
