"""Saving the last whole step: on all ranks together, or on one alone when the others cannot take part.

A rank saves alone when a PC is lost, or before the ranks start again in less memory. Its main thread may then be stuck
in an all-reduce for good, so whichever thread learns of the failure saves. Both take the lock `peers.state_lock`:
the main thread while it changes the state, and the saving thread for the rest of its life.
"""

import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import torch
from filelock import FileLock
from torch import nn

from control import Ranks
from errors import Stopped, UserError, first_line
from job import Job
from run_files import metrics_log
from running import peer_checkpoints, run_folder
from running.best import Evaluation
from strategy import Strategy
from system import console, launcher, private
from system.failures import errors_end_all_ranks
from system.peers import BEAT, leave

LOCK = ".saving.lock"
GRACE = 3  # seconds that the main thread gets to stop by itself


def lock_own_folder(job: Job, stack: ExitStack) -> bool:
    """Lock this PC's --out. False if it is read-only or in use: by another run, or by the first PC on a shared disk."""
    try:
        job.cfg.folder.mkdir(private.OWNER, parents=True, exist_ok=True)
        return not job.ranks.peers.node or bool(stack.enter_context(FileLock(job.cfg.folder / ".lock", timeout=0)))
    except OSError:  # filelock's Timeout is one too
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
        self.may_write = job.ranks.rank == 0 or not technique.hides_data
        self.rows: list[metrics_log.Row] = []  # of the log since the last save, on a rank that writes no log

    def save(self, step: int, evaluations: list[Evaluation]) -> None:
        """The ordinary save, which all ranks call."""
        with self.strategy.snapshot(self.model, self.optimizer) as tensors, ExitStack() as stack:
            if self.outlives_a_pc or self.peers.recovery:  # no other thread may write the same folder meanwhile
                stack.enter_context(self.peers.state_lock.holding())
            if self.outlives_a_pc and self.job.ranks.rank == 0:  # nor any other rank
                stack.enter_context(FileLock(self.folder / LOCK))
            self.strategy.save(self.job, self.facts(), tensors)
        self.peers.gather()
        # When PCs come and go, the first may not be here next time, so each of the others keeps a copy.
        if launcher.elastic() and self.outlives_a_pc and self.peers.node and not self.peers.local_rank:
            with self.peers.state_lock.holding():
                self.save_alone(step, evaluations)
        self.rows.clear()  # they are on the first PC's disk

    def save_alone(self, step: int, evaluations: list[Evaluation]) -> bool:
        """Save in this PC's --out, with no message to any rank. True if it wrote a checkpoint.

        It never raises: a copy that fails must not end the run, or hide why the run has ended.
        """
        job = self.job
        try:
            self.folder.mkdir(private.OWNER, parents=True, exist_ok=True)
            # torchrun ends a PC's ranks once one has gone, so all of them wait here for the first.
            with FileLock(self.folder / LOCK), ExitStack() as stack:
                stack.enter_context(private.new_files())  # a rank that has failed has left run_folder.claim by now
                tensors = self.strategy.state(self.model, self.optimizer)  # with local steps, this keeps its own too
                if not (self.may_write and lock_own_folder(job, stack) and peer_checkpoints.lacks(job, step)):
                    return False
                if self.peers.node:
                    run_folder.refuse_foreign_files(job.cfg)
                    peer_checkpoints.mark(self.folder)
                    earlier = [{"step": at, "val_loss": loss} for at, loss in evaluations]  # --early-stop needs them
                    metrics_log.add_rows(self.folder, [*earlier, *self.rows])
                self.strategy.save(replace(job, ranks=replace(job.ranks, rank=0)), self.facts(), tensors)
                return True
        except (OSError, RuntimeError, UserError) as error:
            console.warn(f"this PC could not save step {step} in {self.folder} ({first_line(error)})")
            return False


class StopThread:
    """Stops promptly even while one micro-batch, or its all-reduce, would outlast torchrun's 30 s of grace.

    Neither can be interrupted. But inside `with stop_thread:` the weights are still those of the last whole step, so
    this thread can save them and end the process. The main thread then never leaves the block.
    """

    def __init__(self, ranks: Ranks, wind_up: Callable[[], None]) -> None:
        self.peers, self.device, self.wind_up = ranks.peers, ranks.device, wind_up
        self.in_charge, self.closed = threading.Lock(), threading.Event()
        self.in_charge.acquire()
        self.began: float | None = None  # of the step under way
        self.note_the_update()
        self.longest = 0.0  # seconds, of the steps so far
        if self.peers.owns_process:
            threading.Thread(target=self.stand_by, daemon=True).start()

    def note_the_update(self) -> None:
        if self.device.type == "cuda":  # the GPU may still be applying it
            self.stepped = torch.cuda.current_stream().record_event()

    def __enter__(self) -> None:
        self.note_the_update()
        self.began = time.monotonic()
        self.in_charge.release()

    def __exit__(self, *error: object) -> None:
        self.in_charge.acquire()
        self.longest, self.began = max(self.longest, time.monotonic() - (self.began or time.monotonic())), None

    def evaluate(self, model: nn.Module, measure: Callable[[], float], finish: Callable[[], None]) -> float:
        """Call measure(), and let a stop be carried out during its forward passes too. They must hold no collective."""

        def instead() -> None:
            with suppress(Stopped):
                measure()  # after a stop it computes nothing, and only meets the other ranks
            finish()

        after_a_step, self.wind_up = self.wind_up, instead
        try:
            with (
                model.register_forward_pre_hook(lambda *_: self.__enter__()),
                model.register_forward_hook(lambda *_: self.__exit__(), always_call=True),
            ):
                return measure()
        finally:
            self.wind_up = after_a_step

    def warn_if_stuck(self) -> None:
        """Warn of a very long step. A hung all-reduce looks just like a slow step, so this ends nothing."""
        began = self.began if self.peers.longest_silence() < self.peers.timeout / 2 else None
        if began and (taken := time.monotonic() - began) > max(self.peers.timeout, 10 * self.longest):
            self.began, self.longest = None, taken
            console.warn(
                f"this step has taken {console.duration(taken)} so far; if the GPUs' link hangs, Ctrl-C saves, "
                "and the run can go on with NCCL_P2P_DISABLE=1 or --backend gloo"
            )

    def use_own_stream(self) -> None:
        """Give this thread a stream of its own. On the usual one, its copies would queue behind the step under way."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
            torch.cuda.set_stream(torch.cuda.Stream(self.device))
            self.stepped.synchronize()

    def stand_by(self) -> None:
        while not self.closed.wait(BEAT):
            self.warn_if_stuck()
            if self.peers.stop.is_set() and not self.closed.wait(GRACE) and self.in_charge.acquire(blocking=False):
                with errors_end_all_ranks(self.peers):
                    self.use_own_stream()
                    self.wind_up()
                leave(0)
