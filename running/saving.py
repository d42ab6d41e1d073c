"""Saving the last whole step: on all ranks together, or on one alone when the others cannot take part.

A rank saves alone when a PC is lost, or before the ranks start again in less memory. Its main thread may then be stuck
in an all-reduce for good, so whichever thread learns of the failure saves. Both take the lock `peers.steady`:
the main thread while it changes the state, and the saving thread for the rest of its life.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from filelock import FileLock, Timeout

from errors import UserError, first_line
from job import Job
from running import peer_checkpoints, report, run_folder
from running.best import Evaluation
from strategy import Strategy
from system import console, launcher, private

LOCK = ".saving.lock"


def lock_own_folder(job: Job, stack: ExitStack) -> bool:
    """Lock this PC's --out. False if it is read-only or in use: by another run, or by the first PC on a shared disk."""
    try:
        return not job.ranks.peers.node or bool(stack.enter_context(FileLock(job.cfg.folder / ".lock", timeout=0)))
    except (Timeout, PermissionError):
        return False


class Saver:
    """Writes checkpoints. Every rank has one, and `facts` gives the content of state.json."""

    def __init__(
        self,
        job: Job,
        strategy: Strategy,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        facts: Callable[[], dict[str, Any]],
    ) -> None:
        self.job, self.strategy, self.model, self.optimizer, self.facts = job, strategy, model, optimizer, facts
        self.folder, self.peers, technique = job.cfg.folder, job.ranks.peers, job.technique
        self.outlives_a_pc = technique.whole_state and not launcher.one_pc()  # each PC can save if another is lost
        # A ledger must stay with its checkpoint, and a client that is cut off would go on with its own data alone.
        self.may_write = job.ranks.rank == 0 or not (technique.secret_data or technique.own_data)
        self.rows: list[report.Row] = []  # of the log since the last save, on a rank that writes no log

    def save(self, step: int, evaluations: list[Evaluation]) -> None:
        """The ordinary save, which all ranks call."""
        with self.strategy.snapshot(self.model, self.optimizer) as tensors, ExitStack() as stack:
            if self.outlives_a_pc or self.peers.recovery:  # no other thread may write the same folder meanwhile
                stack.enter_context(self.peers.steady.holding())
            if self.outlives_a_pc and self.job.ranks.rank == 0:  # nor any other rank
                stack.enter_context(FileLock(self.folder / LOCK))
            self.strategy.save(self.job, self.facts(), tensors)
        self.peers.gather()
        # When PCs come and go, the first may not be here next time, so each of the others keeps a copy.
        if launcher.elastic() and self.outlives_a_pc and self.peers.node and not self.peers.local_rank:
            with self.peers.steady.holding():
                self.save_alone(step, evaluations)
        self.rows.clear()  # they are on the first PC's disk

    def save_alone(self, step: int, evaluations: list[Evaluation]) -> bool:
        """Save in this PC's --out, with no message to any rank. True if it wrote a checkpoint.

        It never raises: a copy that fails must not end the run, or hide why the run has ended.
        """
        job = self.job
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            # torchrun ends a PC's ranks once one has gone, so all of them wait here for the first.
            with FileLock(self.folder / LOCK), ExitStack() as stack:
                if job.technique.secret_data:  # a rank that has failed has left run_folder.claim by now
                    stack.enter_context(private.new_files())
                tensors = self.strategy.state(self.model, self.optimizer)  # with local steps, this keeps its own too
                if not (self.may_write and lock_own_folder(job, stack) and peer_checkpoints.lacks(job, step)):
                    return False
                if self.peers.node:
                    run_folder.refuse_foreign_files(job.cfg)
                    peer_checkpoints.mark(self.folder)
                    earlier = [{"step": at, "val_loss": loss} for at, loss in evaluations]  # --early-stop needs them
                    report.add_rows(self.folder, [*earlier, *self.rows])
                self.strategy.save(replace(job, ranks=replace(job.ranks, rank=0)), self.facts(), tensors)
                return True
        except (OSError, RuntimeError, UserError) as error:
            console.warn(f"this PC could not save step {step} in {self.folder} ({first_line(error)})")
            return False
