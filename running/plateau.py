"""What --epochs auto has found out so far. The Job carries it, and a checkpoint keeps it."""

from dataclasses import dataclass, field


@dataclass
class Plateau:
    goes_back: bool = False  # whether the run cools down from its best step; those of older releases do not
    learns_held_out: bool = False  # whether the cool-down also trains on the rows that were held out
    began: int = 0  # the steps of a fixed length before it, any of whose evaluations it may go back to

    checked: int | None = None  # the step of the last check
    lowest: float | None = None  # the loss at the last gain
    misses: int = 0  # checks since then
    candidates: list[int] = field(default_factory=list)  # the checks that the run may go back to

    reached: int | None = None  # the step after which the learning rate falls
    best: int | None = None  # the step whose weights the cool-down began from
    until: int | None = None  # the cool-down's last step
    is_measured: bool = True  # False from going back until those weights have their loss and their score on record

    @property
    def spends_held_out(self) -> bool:
        """Whether the held-out rows are training rows by now, so that their loss would mean nothing."""
        return self.learns_held_out and self.until is not None

    def trains_on_held_out(self, step: int) -> bool:
        return self.spends_held_out and (self.reached or 0) < step <= (self.until or 0)
