"""How long a run is. --epochs auto holds the learning rate while the held-out loss falls, then cools down.

This is the warmup-stable-decay schedule, with the decay begun from the weights of the best check. The steps of the
checks follow from the data alone, so that no flag for logging, no pause and no number of ranks can move the end.
"""

import math
from dataclasses import asdict
from typing import Any

from checkpoint import Saved
from config import Config
from data import steps_per_epoch
from errors import UserError
from job import Job
from running.plateau import Plateau
from system import console
from technique import Plain
from tokenizing.rows import Rows

MOST_EPOCHS, MOST_STEPS = 100, 1000  # without --max-steps, the longer of the two is the limit
GAIN, PATIENCE = 0.005, 2  # a plateau is this many checks in a row that gain less than this, in nats
COOLDOWN = 0.2  # of the steps before it
FEWEST_BETWEEN_CHECKS = 8
ENOUGH_STEPS, ENOUGH_TARGETS = 40, 8000  # to learn a small file; either one is enough


def check(technique: Plain) -> None:
    if technique.cfg.finds_its_length and technique.hides_data:
        raise UserError("a private or federated run needs its length before it starts; give --epochs a number")


def steps_to_learn(rows: Rows, batch_size: int) -> int:
    """The fewest steps in which a model learns a small file.

    The held-out loss is lowest after two or three passes over a few dozen chats, when the model has their style but
    not yet a name. That takes about five more. Counting targets spares a book those passes, which would memorize it.
    """
    a_step = max(1.0, float(rows.targets.sum()) / steps_per_epoch(rows, batch_size))
    return min(ENOUGH_STEPS, math.ceil(ENOUGH_TARGETS / a_step))


def plateau_of(cfg: Config, saved: Saved | None, is_of_an_old_release: bool, keeps_held_out: bool = False) -> Plateau:
    """Restore or begin --epochs auto's state. A run that is now given a length keeps it only if it has cooled down."""
    stored = saved.state["plateau"] if saved else {}
    if stored.get("until") or (stored and cfg.finds_its_length):
        plateau = Plateau(**stored)
        if plateau.spends_held_out and cfg.early_stop:
            raise UserError(f"the run in {cfg.folder} has learnt its held-out rows, so drop --early-stop")
        plateau.goes_back &= cfg.finds_its_length or plateau.spends_held_out  # else it has a best/ like any other
        return plateau
    goes_back = cfg.finds_its_length and not is_of_an_old_release
    return Plateau(goes_back, goes_back and not (cfg.val_data or keeps_held_out), saved.state["step"] if saved else 0)


class Length:
    """Decides when the run cools down and ends. Every rank has one, and gives it the same losses."""

    def __init__(self, job: Job) -> None:
        self.cfg, self.auto, self.plateau, self.job = job.cfg, job.cfg.finds_its_length, job.plateau, job
        if self.auto:
            self.epoch = steps_per_epoch(job.train, job.cfg.batch_size)
            # A forward is a third of a step's work, so evaluations this far apart take a tenth of the time at most.
            steps_of_val = int(job.val.lengths.sum()) / (float(job.train.lengths.mean()) * job.cfg.batch_size)
            self.between_checks = max(
                FEWEST_BETWEEN_CHECKS, math.ceil(3 * steps_of_val * job.objective.val_cost(job.val))
            )

    @property
    def cooldown(self) -> tuple[int, int]:
        """The learning rate falls from the first of these steps to the second, which is the run's last."""
        cfg, warmup, reached = self.cfg, self.cfg.warmup_steps or 0, self.plateau.reached
        if not self.auto:
            return warmup, cfg.max_steps
        latest = max(warmup, int(cfg.max_steps / (1 + COOLDOWN)))
        if reached is None or (reached >= latest and not self.plateau.until):
            return latest, cfg.max_steps
        return min(reached, latest), cfg.end_of_round(self.plateau.until or reached + math.ceil(COOLDOWN * reached))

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
        plateau, checked = self.plateau, self.plateau.checked
        if not self.is_known(step):
            return checked is None or step >= checked + max(self.between_checks, checked // 8)
        # There is one more check if the limit begins the cool-down, and one at its end if that can still be judged.
        judges = self.auto and plateau.goes_back and not plateau.spends_held_out and checked != step
        return judges and (plateau.reached is None or step >= self.max_steps)

    def note(self, step: int, loss: float) -> bool:
        """Record the held-out loss of a check, and return whether the search or the cool-down ends here."""
        plateau, is_late = self.plateau, self.is_known(step)
        plateau.checked = step
        may_end = step > max(self.epoch, self.cfg.warmup_steps or 0)  # until then, the model has more to see
        if may_end or is_late or step == self.epoch:
            plateau.candidates.append(step)
        if plateau.reached is not None:
            return True
        if plateau.lowest is None or loss <= plateau.lowest - GAIN:
            plateau.lowest, plateau.misses = loss, 0
        elif may_end:
            plateau.misses += 1
        return is_late or plateau.misses >= PATIENCE or (may_end and loss < self.job.objective.low_enough)

    def cool_down(self, step: int, best: int) -> None:
        """End the search at this step. The model has the weights of step `best`."""
        cfg, plateau, job = self.cfg, self.plateau, self.job
        if plateau.goes_back:
            steps = [math.ceil(COOLDOWN * best)]
            if plateau.learns_held_out:  # those rows are half of a step at most
                steps.append(2 * steps_per_epoch(job.val, cfg.batch_size))
            if plateau.learns_held_out and job.objective.scores_text:  # DPO's answers would ramble
                steps.append(steps_to_learn(job.train, cfg.batch_size))
            end = cfg.max_steps if self.is_known(step) else cfg.end_of_round(step + max(steps))
            plateau.best, plateau.until = best, end
            plateau.learns_held_out &= end > step
        plateau.reached = step
        rows = ", on the held-out rows too" * plateau.spends_held_out
        console.row("length", f"cooling down until step {self.max_steps}{rows}")

    def state(self) -> dict[str, Any]:
        return {"plateau": asdict(self.plateau)} if self.auto or self.plateau.until else {}
