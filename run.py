"""What happens around the steps: resuming, and when to log, evaluate, save and give up."""

import json
import math
import platform
import time
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any

import torch

import checkpoint
import console
import generate
import hardware
import optim
import report
import run_folder
import storage
from data import Batch, Loader
from errors import UserError
from export import export, exported_step
from identity import settings
from job import Job
from model import LanguageModel
from strategy import Strategy

SAVE_SECONDS = 300
MOST_SKIPS = 10  # in a row; under fp16, plus the 16 halvings that take the loss scale down to 1
HIGH_WAIT = 0.3
DEMO_PROMPT = 'The "for" statement is used to'


@dataclass
class Tally:
    """Sums over some steps."""

    steps: int = 0
    tokens: int = 0
    seconds: float = 0.0
    waiting: float = 0.0

    def add(self, tokens: int, seconds: float, waiting: float) -> None:
        self.steps, self.tokens = self.steps + 1, self.tokens + tokens
        self.seconds, self.waiting = self.seconds + seconds, self.waiting + waiting

    def rates(self) -> dict[str, Any]:
        if not self.steps:
            return {"tokens_per_s": None, "wait_share": None}
        return {"tokens_per_s": self.tokens / self.seconds, "wait_share": min(1.0, self.waiting / self.seconds)}


@dataclass
class Run:
    """Every rank has one, and all make the same calls. Only rank 0's writes files."""

    job: Job
    identity: dict[str, str]
    strategy: Strategy
    model: LanguageModel
    optimizer: torch.optim.Optimizer
    scaler: torch.amp.GradScaler
    loader: Loader
    step: int = 0
    tokens: int = 0
    skips: int = 0  # steps skipped in a row
    val_loss: float | None = None
    evaluated: int = -1  # the step of val_loss
    metrics: report.Metrics | None = None
    hinted: bool = False
    since_log: Tally = field(default_factory=Tally)
    overall: Tally = field(default_factory=Tally)

    def __post_init__(self) -> None:
        self.cfg, self.ranks, self.peers = self.job.cfg, self.job.ranks, self.job.ranks.peers
        if saved := self.job.saved:
            self.strategy.load_state(self.model, self.optimizer, checkpoint.broadcast(saved, self.ranks))
            self.step, self.tokens, self.skips = (saved.state[key] for key in ("step", "tokens", "skips"))
            if saved.state["scaler"]:
                self.scaler.load_state_dict(saved.state["scaler"])
            console.row("resuming", f"from step {self.step} ({saved.path})")
        self.first_step = self.saved_step = self.step
        self.peers.has_work_to_save = True
        self.evaluated, self.val_loss = self.peers.from_rank_0(self.open_files)
        self.progress = report.Progress(self.cfg, self.step)
        self.clock = self.next_save = time.monotonic()
        self.next_save += SAVE_SECONDS

    def open_files(self) -> tuple[int, float | None]:
        """Returns the last evaluation on record."""
        run_folder.make_ready(self.cfg, self.step)
        if not self.cfg.eval_only:
            self.metrics = report.Metrics(self.cfg, self.step)
        rows = [row for row in report.read_metrics(self.cfg.folder) if "val_loss" in row and self.metrics]
        return (rows[-1]["step"], rows[-1]["val_loss"]) if rows else (-1, None)

    def begin(self) -> None:
        if self.step == 0 and not self.cfg.eval_only:
            self.show_sample("before")
        if self.cfg.eval_only or self.should_evaluate():
            self.evaluate()
        self.clock = time.monotonic()

    def show_sample(self, label: str) -> None:
        if not self.cfg.data and self.ranks.rank == 0 and not self.peers.stop.is_set():
            console.row(label, repr(generate.sample(self.model.lm, self.job.tokenizer, DEMO_PROMPT)))

    def log(self, batch: Batch, loss: float, norm: float, waiting: list[float]) -> None:
        self.step, self.tokens = batch.step, self.tokens + batch.global_targets
        before, self.clock = self.clock, time.monotonic()
        if self.step == self.first_step + 2:
            self.overall = Tally()  # the first step paid for warming up
        for tally in (self.since_log, self.overall):
            tally.add(batch.global_targets, self.clock - before, sum(waiting) / len(waiting))
        self.skips = 0 if math.isfinite(loss + norm) else self.skips + 1

        if self.step % (self.cfg.log_every or 1) == 0 or self.step in (1, self.cfg.max_steps) or self.skips:
            row = {"step": self.step, "loss": loss, "lr": optim.lr_at(self.step, self.cfg), "grad_norm": norm}
            row |= {"tokens": self.tokens, **self.since_log.rates()} | ({"skipped": True} if self.skips else {})
            self.since_log = Tally()
            if self.metrics:
                self.metrics.add(row)
            self.progress.show(row, (self.cfg.last_step - self.step) * self.overall.seconds / self.overall.steps)
        self.hint_if_waiting()
        overflow = self.scaler.is_enabled() and math.isfinite(loss)  # routine, while the loss scale settles
        if self.skips and not overflow:
            console.warn(f"step {self.step} was skipped: its loss or gradient is not finite")
        at_the_end = self.step == self.cfg.max_steps and self.skips >= min(2, self.step) and not overflow
        if at_the_end or self.skips >= MOST_SKIPS + 16 * self.scaler.is_enabled():
            self.diverged(f"the loss or gradient has not been finite since step {self.step - self.skips + 1}")

    def hint_if_waiting(self) -> None:
        settled = self.overall.steps >= 10 and self.overall.seconds >= 20
        if settled and not self.hinted and (share := self.overall.rates()["wait_share"]) > HIGH_WAIT:
            self.hinted = True
            fix = "a larger --batch-size sends the same bytes less often" + ", and --lora sends far fewer" * (
                not self.cfg.lora and not self.cfg.from_scratch
            )
            if not self.job.shares.auto:
                fix += "; if the cards differ, use --shares auto"
            console.row("hint", f"{share:.0%} of the time goes on communicating or waiting; {fix}")

    def diverged(self, what: str) -> None:
        advice = "lower --lr" + (", or use --precision fp32" if self.job.dtype == torch.float16 else "")
        if not self.saved_step:
            raise UserError(f"training diverged: {what}; {advice}")
        raise UserError(
            f"training diverged: {what}; {advice}. The run goes on from checkpoints/step-{self.saved_step}; "
            "delete that folder to go on from the one before"
        )

    def should_evaluate(self) -> bool:
        due = self.step % (self.cfg.eval_every or 1) == 0 or self.step >= self.cfg.last_step
        return due and self.evaluated != self.step and len(self.job.val) > 0

    def evaluate(self) -> None:
        loss = self.strategy.val_loss(self.job, self.model, self.loader)
        if not math.isfinite(loss):
            self.diverged(f"the validation loss is not finite at step {self.step}")
        self.val_loss, self.evaluated = loss, self.step
        if self.metrics:
            self.metrics.add({"step": self.step, "val_loss": loss})
        console.say(f"step {self.step}  validation loss {loss:.4f}")
        self.clock = time.monotonic()

    def wants_to_save(self) -> bool:
        """By this rank's clock. Clocks differ, so the ranks exchange this before they act on it."""
        return not self.cfg.save_every and time.monotonic() >= self.next_save

    def should_save(self, by_the_clock: bool) -> bool:
        due = by_the_clock or bool(self.cfg.save_every and self.step % self.cfg.save_every == 0)
        return due and not self.skips  # weights under suspicion must not push out good checkpoints

    def save(self) -> None:
        started = time.monotonic()
        facts = {
            **{key: getattr(self, key) for key in ("step", "tokens", "skips", "identity")},
            "scaler": self.scaler.state_dict(),
            "settings": settings(self.cfg),
            "versions": versions(),
            "tokenizer": self.job.trained_tokenizer,
        }
        if self.metrics:
            self.metrics.flush()  # first, so that no checkpoint is ahead of its log
            checkpoint.write(self.cfg.folder, facts, self.strategy.state(self.model, self.optimizer))
        self.peers.gather()
        self.saved_step, self.clock = self.step, time.monotonic()
        self.next_save = self.clock + max(SAVE_SECONDS, 10 * (self.clock - started))  # even on a slow disk

    def finish(self) -> None:
        self.progress.bar.close()
        if self.step > self.saved_step:
            self.save()
        if self.step > self.first_step:
            self.show_sample("after")
        peaks = self.peers.gather([hardware.peak_memory(self.ranks.device), self.job.planned_memory])
        self.peers.from_rank_0(lambda: self.write_results(peaks))
        folder = self.cfg.folder
        if self.cfg.eval_only:
            return
        if self.step >= self.cfg.max_steps:
            state = "finished" if self.step > self.first_step else "already finished"
            console.say(f"{state} at step {self.step}; try it with: python generate.py {folder}")
        elif self.step >= self.cfg.last_step:
            console.say(f"paused and saved at step {self.step}; the same command without --stop-after goes on")
        else:
            console.say(f"stopped{' and saved' * (self.step > 0)} at step {self.step}; the same command goes on")

    def write_results(self, peaks: list[list[int]]) -> None:
        cfg, old = self.cfg, run_folder.read_summary(self.cfg.folder)
        summary = {
            "steps": self.step,
            "tokens": self.tokens,
            "val_loss": self.val_loss,
            **self.overall.rates(),
            "peak_memory_mb": [peak / 2**20 for peak, _ in peaks],
            "planned_memory_mb": [planned / 2**20 for _, planned in peaks],
            "shares": self.job.shares.rows(),
            "precision": next(name for name, dtype in hardware.DTYPES.items() if dtype == self.job.dtype),
            "settings": settings(cfg),
            "versions": versions(),
        }
        if cfg.eval_only and self.val_loss is None:
            return  # it was stopped
        if self.step == self.first_step and old.get("steps") == self.step > 0:
            summary = old | {"val_loss": self.val_loss}  # the speed and the settings are the training's
        if self.metrics and self.step and (self.step > self.first_step or exported_step(cfg.folder) != self.step):
            export(self.job, self.model.lm, self.step)
        if self.metrics:
            self.metrics.flush()
        if summary != old:
            storage.write_text(cfg.folder / "summary.json", json.dumps(summary, indent=1) + "\n")


def versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {
        name: version(name) for name in ("torch", "transformers", "tokenizers")
    }
