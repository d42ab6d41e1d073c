"""How long a run is. With --epochs auto it holds the learning rate while the held-out loss falls, then cools down.

This is the warmup-stable-decay schedule, with the decay begun at a plateau. The steps at which the loss is checked
follow from the data alone, so that no flag for logging, no pause and no number of ranks can move the end.
"""

import math
from dataclasses import asdict, dataclass
from typing import Any

from data import steps_per_epoch
from errors import UserError
from job import Job
from system import console
from technique import Plain

MOST_EPOCHS, MOST_STEPS = 100, 1000  # without --max-steps, the longer of the two is the limit
GAIN, PATIENCE = 0.005, 2  # a plateau is this many checks in a row that gain less than this, in nats
COOLDOWN = 0.2  # of the steps before it
FEWEST_BETWEEN_CHECKS = 8
TOO_SHORT = 40  # steps


def check(technique: Plain) -> None:
    if technique.cfg.finds_its_length and (technique.secret_data or technique.own_data):
        raise UserError("a private or federated run needs its length before it starts; give --epochs a number")


def say_if_too_short(technique: Plain, has_val: bool) -> None:
    cfg = technique.cfg
    may_find_it = not (cfg.finds_its_length or technique.secret_data or technique.own_data)
    if cfg.data and cfg.max_steps < TOO_SHORT and may_find_it:
        fix = "--epochs auto" if has_val else "--epochs auto, with some data held out,"
        steps = console.plural(cfg.max_steps, "step")
        console.row("hint", f"a run of {steps} is too short to learn much; {fix} trains for as long as the data needs")


@dataclass
class _Plateau:
    """The state of the search for a plateau, which a checkpoint keeps."""

    checked: int | None = None  # the step of the last check
    lowest: float | None = None  # the loss at the last gain
    misses: int = 0  # checks since then
    reached: int | None = None  # the step after which the learning rate falls


class Length:
    """Decides when the run cools down and ends. Every rank has one, and gives it the same losses."""

    def __init__(self, job: Job) -> None:
        self.cfg, self.auto = job.cfg, job.cfg.finds_its_length
        self.plateau = _Plateau(**job.saved.state["plateau"]) if job.saved and self.auto else _Plateau()
        if self.auto:
            self.low_enough = job.objective.low_enough
            self.epoch = steps_per_epoch(job.train, job.cfg.batch_size)
            # A forward is a third of a step's work, so evaluations this far apart take a tenth of the time at most.
            steps_of_val = int(job.val.lengths.sum()) / (float(job.train.lengths.mean()) * job.cfg.batch_size)
            self.between_checks = max(FEWEST_BETWEEN_CHECKS, math.ceil(3 * steps_of_val))

    @property
    def cooldown(self) -> tuple[int, int]:
        """The learning rate falls from the first of these steps to the second, which is the run's last."""
        cfg, warmup = self.cfg, self.cfg.warmup_steps or 0
        if not self.auto:
            return warmup, cfg.max_steps
        latest = max(warmup, int(cfg.max_steps / (1 + COOLDOWN)))
        if self.plateau.reached is None or self.plateau.reached >= latest:
            return latest, cfg.max_steps
        wanted = self.plateau.reached + math.ceil(COOLDOWN * self.plateau.reached)
        return self.plateau.reached, cfg.end_of_round(wanted)

    @property
    def max_steps(self) -> int:
        """The step at which the run is now expected to end."""
        return self.cooldown[1]

    @property
    def last_step(self) -> int:
        """The step after which this command ends, which is earlier if it pauses."""
        return min(self.max_steps, self.cfg.last_step)

    def is_known(self, step: int) -> bool:
        return not self.auto or step >= self.cooldown[0]

    def check_is_due(self, step: int) -> bool:
        """Whether to check for a plateau. The checks move apart as the run grows, since a step then gains less."""
        checked = self.plateau.checked
        return not self.is_known(step) and (checked is None or step >= checked + max(self.between_checks, checked // 8))

    def note(self, step: int, loss: float) -> None:
        """Take the held-out loss of a check."""
        plateau = self.plateau
        plateau.checked = step
        may_end = step > max(self.epoch, self.cfg.warmup_steps or 0)  # until then, the model has more to see
        if plateau.lowest is None or loss <= plateau.lowest - GAIN:
            plateau.lowest, plateau.misses = loss, 0
        elif may_end:
            plateau.misses += 1
        if plateau.misses >= PATIENCE or (may_end and loss < self.low_enough):
            plateau.reached = step
            why = "is low enough" if loss < self.low_enough else "has stopped falling"
            console.row("length", f"the held-out loss {why}; cooling down until step {self.cooldown[1]}")

    def state(self) -> dict[str, Any]:
        return {"plateau": asdict(self.plateau)} if self.auto else {}
