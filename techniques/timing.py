"""Waits that the loop's stopwatch cannot see, because they do not come at the end of backward."""

from dataclasses import replace
from typing import Any

from control import Ranks
from strategy import Outcome
from system import clock


class Spans:
    """Adds up the time inside `with`, or between pairs of calls to mark()."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.marks: list[Any] = []

    def mark(self, *ignored: object) -> None:
        self.marks.append(clock.now(self.ranks.device))

    __enter__ = __exit__ = mark

    def take(self) -> float:
        """The seconds since the last call."""
        marks, self.marks = self.marks, []
        if self.ranks.peers.stop.is_set():
            return 0.0  # the step is dropped, and a GPU may not have reached its marks
        return sum(map(clock.seconds_between, marks[::2], marks[1::2]))


def waited(mine: Outcome, seconds: float) -> Outcome:
    """Move these seconds of the outcome from computing to waiting."""
    seconds = min(seconds, mine.computing[0])
    return replace(mine, computing=[mine.computing[0] - seconds], waiting=[mine.waiting[0] + seconds])
