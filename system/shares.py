"""Who takes which rows of a global batch. This decides the speed of a step, never its result."""

import math
from collections.abc import Sequence
from statistics import median

from errors import UserError

WINDOW_STEPS, WINDOW_SECONDS = 3, 0.5  # the least that one measurement spans
WORTH_IT = 1.15  # change a split only if it takes this much longer than the best, twice running
WORTH_REFINING = 1.03  # once the cards are known to differ, smaller gains are no longer noise


def fixed_shares(text: str) -> list[float] | None:
    """Parse the numbers in `--shares 3,1`. Return None for auto and equal."""
    if text in ("auto", "equal"):
        return None
    try:
        shares = [float(part) for part in text.split(",")]
    except ValueError:
        shares = []
    if not any(shares) or not all(0 <= share < math.inf for share in shares):
        raise UserError(f"--shares needs auto, equal or a number for each rank such as 3,1, not {text!r}")
    return shares


def divide(lengths: Sequence[int], weights: Sequence[float]) -> list[list[int]]:
    """Give each rank its positions in the batch: longest row first, to the rank that would finish soonest."""
    parts: list[list[int]] = [[] for _ in weights]
    loads = [0] * len(weights)
    working = [rank for rank, weight in enumerate(weights) if weight > 0]
    for position in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        rank = min(working, key=lambda r: (loads[r] + lengths[position]) / weights[r])
        parts[rank].append(position)
        loads[rank] += lengths[position]
    return parts


class Shares:
    """The ranks' weights in the division of a batch. Each rank updates its copy alike, so they need no message."""

    def __init__(self, setting: str, size: int, batch_size: int) -> None:
        self.weights = fixed_shares(setting) or [1.0] * size
        if len(self.weights) != size:
            raise UserError(f"--shares {setting} has {len(self.weights)} numbers for {size} ranks; give one for each")
        self.auto = setting == "auto" and size > 1
        self.batch_size = batch_size
        self.team: Sequence[int] = range(size)  # who averages gradients with this rank: normally everyone
        self.by_prefix = False  # whether rows that begin alike go to one rank, which computes that part once
        self.speeds: list[float] = [0.0] * size  # tokens a second, where known
        self.window: list[list[float]] = [[] for _ in range(size)]
        self.steps, self.seconds = -1, 0.0  # the first step pays for warming up, so it is not measured
        self.suspect: int | None = None  # the rank that held the others up in the last window

    def rows(self, weights: Sequence[float] | None = None) -> list[int]:
        return [len(part) for part in divide([1] * self.batch_size, weights or self.weights)]

    def observe(self, tokens: Sequence[float], seconds: Sequence[float]) -> None:
        """Take one step's tokens and computing time, by rank."""
        self.steps += 1
        if not self.auto or self.steps == 0:
            return
        for samples, count, took in zip(self.window, tokens, seconds, strict=True):
            if count and took > 0:
                samples.append(count / took)
        self.seconds += max(seconds)
        if self.steps >= WINDOW_STEPS and self.seconds >= WINDOW_SECONDS:
            self.rebalance()
            self.window = [[] for _ in self.window]
            self.steps, self.seconds = 0, 0.0

    def rebalance(self) -> None:
        measured = [median(samples) if samples else 0.0 for samples in self.window]
        if not any(measured):
            return
        # A rank without rows cannot be timed. Think a little better of it each time, until it gets one again.
        self.speeds = [now or min(1.05 * before, max(measured)) or max(measured)
                       for now, before in zip(measured, self.speeds, strict=True)]  # fmt: skip
        alike = max(self.speeds) < WORTH_IT * min(self.speeds)
        best = [1.0] * len(self.speeds) if alike else self.speeds
        unequal = len(set(self.weights)) > 1
        slower = max(self.times(self.weights)) / max(self.times(best))
        doubted = (alike and unequal) or slower > (WORTH_REFINING if unequal else WORTH_IT)
        times = self.times(self.weights)
        suspect = times.index(max(times)) if doubted else None
        if doubted and suspect == self.suspect:
            self.weights, suspect = best, None
        self.suspect = suspect

    def times(self, weights: Sequence[float]) -> list[float]:
        return [rows / speed for rows, speed in zip(self.rows(weights), self.speeds, strict=True)]
