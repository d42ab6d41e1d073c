"""What a run tells of its steps as it goes: rows of metrics.jsonl, the progress bar and report.html."""

import math
import sys
import time
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm

import optim
from job import Job
from run_files import measures, metrics_log, page
from run_files.metrics_log import Row
from running import identity, run_folder
from running.length import Length
from strategy import Outcome
from system import console

HIGH_WAIT, SETTLED_SECONDS = 0.3, 20  # a hint, once that share has held for that long


def passed(every: int | None, since: int, step: int) -> bool:
    """Whether a new multiple of `every` has gone by. With local steps, that can be in the middle of a round."""
    return step // (every or 1) > since // (every or 1)


@dataclass
class Tally:
    """Sums over some steps."""

    steps: int = 0
    tokens: int = 0
    seconds: float = 0.0
    waiting: float = 0.0

    def add(self, steps: int, tokens: int, seconds: float, waiting: float) -> None:
        self.steps, self.tokens = self.steps + steps, self.tokens + tokens
        self.seconds, self.waiting = self.seconds + seconds, self.waiting + waiting

    def rates(self) -> dict[str, Any]:
        if not self.steps:
            return {"tokens_per_s": None, "wait_share": None}
        return {"tokens_per_s": self.tokens / self.seconds, "wait_share": min(1.0, self.waiting / self.seconds)}


class Progress:
    """One bar on a terminal, and plain lines anywhere else."""

    def __init__(self, length: Length, step: int) -> None:
        self.length, self.shown = length, -math.inf
        self.bar = tqdm(
            total=None if length.auto else length.max_steps,
            initial=step,
            file=sys.stdout,
            disable=None if console.speaks() and step < length.last_step else True,
            dynamic_ncols=True,
            bar_format="{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}{desc}",
        )

    def show(self, row: Row, seconds_left: float | None) -> None:
        if self.length.is_known(row["step"]):
            self.bar.total = self.length.max_steps
        text = f"  loss {row['loss']:.4f}"
        if measures.of_row(row) is measures.REWARD:  # the advantages add up to 0, so the loss tells nothing
            text = f"  reward {row['reward']:.4f}  replies of {row['reply_tokens']:.0f} tokens"
        text += f"  {row['tokens_per_s']:,.0f} tokens/s  waiting {row['wait_share']:.0%}"
        text += "" if seconds_left is None else f"  {console.duration(seconds_left)} left"
        if not self.bar.disable:
            self.bar.set_description_str(text, refresh=False)
            self.bar.update(row["step"] - self.bar.n)
            return
        overdue = time.monotonic() - self.shown >= console.PLAIN_SECONDS
        if overdue or self.length.cfg.log_every or row["step"] == self.length.last_step:
            self.shown = time.monotonic()
            console.say(f"step {row['step']}/{self.bar.total or '?'}{text}")


class StepLog:
    """The log and the speed of a run's steps. Every rank has one, and only rank 0 writes the files."""

    def __init__(self, job: Job, length: Length, step: int) -> None:
        self.job, self.cfg, self.length, self.step = job, job.cfg, length, step
        self.metrics: metrics_log.Metrics | None = None
        self.unwritten: list[Row] | None = None  # another rank's rows, if it may have to save them by itself
        self.since_the_last_row, self.overall = Tally(), Tally()
        self.count, self.hinted = 0, False
        self.restart_the_clock()

    def open(self) -> tuple[int, float | None]:
        """Make the folder ready. Returns the step of the last evaluation on record, and on rank 0 its loss."""
        step, loss = -1, None
        if self.job.ranks.rank == 0:
            run_folder.make_ready(self.cfg, self.step, self.job.run_id)
            sources = getattr(self.job.val, "names", ())
            self.metrics = metrics_log.Metrics(self.cfg.folder, self.step, self.cfg.tensorboard, sources)
            if known := metrics_log.evaluations(self.cfg.folder):
                step, loss = known[-1]
        return self.job.ranks.peers.gather(step)[0], loss

    def begin(self) -> None:
        self.progress = Progress(self.length, self.step)
        self.restart_the_clock()

    def restart_the_clock(self) -> None:
        """Leave the time since the last step out of the speed, since it went on something else, such as a save."""
        self.clock = time.monotonic()

    def add(self, done: Outcome, tokens: int, skipped: bool) -> None:
        """Count a step, and log it if a row is due. `tokens` counts the targets of the whole run."""
        previous, self.step, before = self.step, done.step, self.clock
        self.restart_the_clock()
        if self.count == 1:
            self.overall = Tally()  # the first step paid for warming up
        self.count += 1
        for tally in (self.since_the_last_row, self.overall):
            tally.add(self.step - previous, done.targets, self.clock - before, sum(done.waiting) / len(done.waiting))
        is_due = passed(self.cfg.log_every, previous, self.step)
        if is_due or not previous or self.step == self.length.max_steps or skipped:
            loss = done.loss if done.targets else math.nan  # a private run can draw no document
            lr = optim.lr_at(self.step, self.cfg, self.length.cooldown)
            row = {"step": self.step, "loss": loss, "lr": lr, "grad_norm": done.norm}
            row |= {"tokens": tokens, **self.since_the_last_row.rates(), **done.facts}
            row |= {"skipped": True} if skipped else {}
            self.since_the_last_row = Tally()
            self.record(row)
            self.progress.show(row, self.seconds_left())
        self.hint_if_waiting()

    def record(self, row: Row) -> None:
        if self.metrics:
            self.metrics.add(row)
        elif self.unwritten is not None:
            self.unwritten.append(metrics_log.for_json(row))

    def seconds_left(self) -> float | None:
        if not (self.overall.steps and self.length.is_known(self.step)):
            return None
        return (self.length.last_step - self.step) * self.overall.seconds / self.overall.steps

    def write_page(self, state: str) -> None:
        if self.metrics:
            steps = self.length.max_steps if self.length.is_known(self.step) else None
            status = page.Status(state, self.step, steps, self.seconds_left())
            page.write(self.cfg.folder, status, identity.settings(self.cfg), console.warnings, self.metrics.sources)

    def hint_if_waiting(self) -> None:
        settled = self.overall.steps >= 10 and self.overall.seconds >= SETTLED_SECONDS
        if settled and not self.hinted and (share := self.overall.rates()["wait_share"]) > HIGH_WAIT:
            self.hinted, technique = True, self.job.technique
            fix = technique.waiting_advice if not self.job.objective.makes_rows else "try a larger --batch-size"
            if technique.whole_model and not self.job.shares.auto:
                fix += "; if the cards differ, use --shares auto"
            console.row("hint", f"{share:.0%} of the time goes on communicating or waiting; {fix}")
