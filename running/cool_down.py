"""The rows of --epochs auto's cool-down, in which the model also learns those that were held out to find the length."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from data import Batch, Loader, steps_per_epoch
from job import Job
from objective import rows_by_epoch
from strategy import Strategy
from tokenizing.mixture import JoinedRows, MixedRows, evenly


def with_held_out_rows(plain: Strategy, job: Job) -> Strategy:
    return replace(plain, batches=partial(_batches, plain)) if job.plateau.learns_held_out else plain


def _batches(plain: Strategy, job: Job, loader: Loader, done: int) -> Iterator[Batch]:
    """The plain batches, begun anew whenever the rows change. That drops the step that was prefetched."""
    while not (job.cfg.finds_its_length and done == job.plateau.until):  # no evaluation is left to end the loop
        cooling = job.plateau.trains_on_held_out(done + 1)
        for batch in plain.batches(replace(job, train=_CoolDownRows(job)) if cooling else job, loader, done):
            yield batch
            done = batch.step
            if job.plateau.trains_on_held_out(done + 1) != cooling:
                break
        else:
            return


class _CoolDownRows(JoinedRows):
    """The held-out rows are spread between the others, until they have been seen as often as those."""

    def __init__(self, job: Job) -> None:
        super().__init__(job.train, job.val)
        cfg, plateau = job.cfg, job.plateau
        assert plateau.best and plateau.reached and plateau.until
        steps, self.batch_size = plateau.until - plateau.reached, cfg.batch_size
        held_out, room = len(job.train) + _worth_learning(job), steps * cfg.batch_size
        passes = round((plateau.best + steps) / steps_per_epoch(job.train, cfg.batch_size))
        random = np.random.RandomState([cfg.seed, plateau.reached])
        new = np.concatenate([random.permutation(held_out) for _ in range(max(1, passes))])
        new = new[: min(room, max(len(held_out), room // 2))]
        # These are the rows that would have come anyway, so a teacher or a reference model has scored them.
        usual = np.concatenate(list(rows_by_epoch(job.train, cfg, plateau.reached, plateau.until)))
        old = np.resize(usual, room - len(new))
        self.rows = np.concatenate([old, new])[evenly([len(old), len(new)])]
        self.first = plateau.reached * cfg.batch_size

    def order(self, seed: int, epoch: int) -> np.ndarray:
        """The sampler counts its epochs from step 1, and the cool-down may begin anywhere in one."""
        size = steps_per_epoch(self, self.batch_size) * self.batch_size
        return self.rows[(epoch * size + np.arange(size) - self.first) % len(self.rows)]


def _worth_learning(job: Job) -> np.ndarray:
    """The numbers of the held-out rows, but for those of a source that --data-weights leaves out."""
    numbers = np.arange(len(job.val))
    if isinstance(job.train, MixedRows) and isinstance(job.val, MixedRows):
        return numbers[np.repeat(job.train.quotas[job.val.sources] > 0, np.diff(job.val.starts))]
    return numbers
