"""What happens around the steps: resuming, and when to log, evaluate, save and give up."""

import json
import math
import platform
import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import version
from pathlib import Path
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
from data import Loader
from errors import Stopped, UserError
from export import exported_step
from identity import settings
from job import Job
from model import LanguageModel
from rescue import Rescue
from strategy import Outcome, Strategy

SAVE_SECONDS = 300
MOST_SKIPS = 10  # in a row; under fp16, plus the 16 halvings that take the loss scale down to 1
HIGH_WAIT, SETTLED_SECONDS = 0.3, 20  # a hint, once that share has held for that long
DEMO_PROMPT = 'The "for" statement is used to'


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
    logs: int = 0
    hinted: bool = False
    since_log: Tally = field(default_factory=Tally)
    overall: Tally = field(default_factory=Tally)

    def __post_init__(self) -> None:
        self.cfg, self.ranks, self.peers = self.job.cfg, self.job.ranks, self.job.ranks.peers
        if saved := self.job.saved:
            tensors = checkpoint.broadcast(lambda: checkpoint.read(Path(saved.path)), self.ranks)
            self.strategy.load_state(self.model, self.optimizer, tensors)
            self.step, self.tokens, self.skips = (saved.state[key] for key in ("step", "tokens", "skips"))
            if saved.state["scaler"]:
                self.scaler.load_state_dict(saved.state["scaler"])
            console.row("resuming", f"from step {self.step} ({saved.path})")
        self.first_step = self.saved_step = self.step
        self.peers.has_work_to_save = True
        self.evaluated = self.peers.from_rank_0(self.open_files)
        self.rescue = Rescue(self.ranks, self.drop_step_and_finish)
        self.progress = report.Progress(self.cfg, self.step)
        self.clock = self.next_save = time.monotonic()
        self.next_save += SAVE_SECONDS

    def open_files(self) -> int:
        """Returns the step of the last evaluation on record."""
        run_folder.make_ready(self.cfg, self.step)
        if not self.cfg.eval_only:
            self.metrics = report.Metrics(self.cfg, self.step)
        rows = [row for row in report.read_metrics(self.cfg.folder) if "val_loss" in row and self.metrics]
        self.val_loss = rows[-1]["val_loss"] if rows else None
        return int(rows[-1]["step"]) if rows else -1

    def begin(self) -> None:
        if self.step == 0 and not self.cfg.eval_only:
            self.show_sample("before")
        if self.cfg.eval_only or self.should_evaluate():
            self.evaluate()
        self.clock = time.monotonic()

    def show_sample(self, label: str) -> None:
        if not (self.cfg.data or self.cfg.splits_model or self.ranks.rank or self.peers.stop.is_set()):
            console.row(label, repr(generate.sample(self.model.lm, self.job.tokenizer, DEMO_PROMPT)))

    def passed(self, every: int | None, since: int) -> bool:
        """Have we reached a new multiple? With local steps, one can go by in the middle of a round."""
        return self.step // (every or 1) > since // (every or 1)

    def log(self, done: Outcome) -> None:
        previous, self.step, self.tokens = self.step, done.step, self.tokens + done.targets
        before, self.clock = self.clock, time.monotonic()
        if self.logs == 1:
            self.overall = Tally()  # the first step paid for warming up
        self.logs += 1
        for tally in (self.since_log, self.overall):
            tally.add(self.step - previous, done.targets, self.clock - before, sum(done.waiting) / len(done.waiting))
        self.skips = 0 if math.isfinite(done.loss + done.norm) else self.skips + self.step - previous

        if self.passed(self.cfg.log_every, previous) or not previous or self.step == self.cfg.max_steps or self.skips:
            loss = done.loss if done.targets else math.nan  # a private run can draw no document
            row = {"step": self.step, "loss": loss, "lr": optim.lr_at(self.step, self.cfg), "grad_norm": done.norm}
            row |= {"tokens": self.tokens, **self.since_log.rates()} | ({"skipped": True} if self.skips else {})
            self.since_log = Tally()
            if self.metrics:
                self.metrics.add(row)
            self.progress.show(row, (self.cfg.last_step - self.step) * self.overall.seconds / self.overall.steps)
        self.hint_if_waiting()
        overflow = self.scaler.is_enabled() and math.isfinite(done.loss)  # routine, while the loss scale settles
        if self.skips and not overflow:
            console.warn(f"step {self.step} was skipped: its loss or gradient is not finite")
        at_the_end = self.step == self.cfg.max_steps and self.skips >= min(2, self.step) and not overflow
        if at_the_end or self.skips >= MOST_SKIPS + 16 * self.scaler.is_enabled():
            self.diverged(f"the loss or gradient has not been finite since step {self.step - self.skips + 1}")

    def hint_if_waiting(self) -> None:
        settled = self.overall.steps >= 10 and self.overall.seconds >= SETTLED_SECONDS
        if settled and not self.hinted and (share := self.overall.rates()["wait_share"]) > HIGH_WAIT:
            self.hinted = True
            fix = "raise --local-steps" if self.cfg.local_steps else "try --local-steps 50, or a larger --batch-size"
            if self.cfg.splits_model:
                fix = "try a larger --batch-size" if self.cfg.pipeline else "try --pipeline, which sends far less"
            elif not self.job.shares.auto:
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
        due = self.passed(self.cfg.eval_every, self.evaluated) or self.step >= self.cfg.last_step
        return due and self.evaluated != self.step and len(self.job.val) > 0

    def evaluate(self) -> None:
        loss = self.strategy.val_loss(self.job, self.model, self.loader)
        if not math.isfinite(loss):
            self.diverged(f"the validation loss is not finite at step {self.step}")
        self.val_loss, self.evaluated = loss, self.step
        if self.metrics:
            self.metrics.add({"step": self.step, "val_loss": loss, **self.strategy.facts()})
        console.say(f"step {self.step}  validation loss {loss:.4f}")
        self.clock = time.monotonic()

    def save_is_due(self) -> bool:
        """By this rank's clock. Clocks differ, so the ranks exchange this before they act on it."""
        return not self.cfg.save_every and time.monotonic() >= self.next_save

    def should_save(self, done: Outcome) -> bool:
        due = done.save or bool(self.cfg.save_every and self.passed(self.cfg.save_every, self.saved_step))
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
        tensors = self.strategy.state(self.model, self.optimizer)
        if self.metrics:
            self.metrics.flush()  # first, so that no checkpoint is ahead of its log
            checkpoint.write(self.cfg.folder, facts, tensors)
        for _ in tensors:  # the other ranks may have something to send to rank 0
            pass
        self.peers.gather()
        self.saved_step, self.clock = self.step, time.monotonic()
        self.next_save = self.clock + max(SAVE_SECONDS, 10 * (self.clock - started))  # even on a slow disk

    def drop_step_and_finish(self) -> None:
        """What the loop does on a stop, for when the main thread cannot."""
        with suppress(Stopped):
            self.strategy.agree(self.ranks, Outcome(self.step + 1, 0, 0.0, 0.0, [0], [0.0], [0.0], False))
        self.finish()

    def finish(self) -> None:
        self.rescue.closed.set()
        self.progress.bar.close()
        if self.step > self.saved_step:
            self.save()
        if self.step > self.first_step:
            self.show_sample("after")
        if self.peers.from_rank_0(self.model_is_stale):
            self.strategy.export(self.job, self.model, self.step)
        mine = {
            "peak_memory_mb": hardware.peak_memory(self.ranks.device) / 2**20,
            "reserved_memory_mb": hardware.reserved_memory(self.ranks.device) / 2**20,
            "planned_memory_mb": self.job.planned_memory / 2**20,
            "micro_batch_size": self.job.micro_batch_size,
        }
        keeps_quiet = self.cfg.federated and self.cfg.private  # a peak tells how long the longest document was
        every = self.peers.gather(dict.fromkeys(mine) if keeps_quiet else mine)
        every[self.ranks.rank] = mine
        self.peers.from_rank_0(lambda: self.write_summary({key: [rank[key] for rank in every] for key in mine}))
        folder = self.cfg.folder
        if self.cfg.eval_only:
            return
        if self.step >= self.cfg.max_steps:
            state = "finished" if self.step > self.first_step else "already finished"
            checkout = Path(__file__).with_name("launch.sh").exists()
            command = "python generate.py" if checkout else "hometrain generate"
            console.say(f"{state} at step {self.step}; try it with: {command} {folder}")
            return
        paused = self.step >= self.cfg.last_step
        without = " and ".join(["--stop-after"] * paused + ["--overwrite"] * self.cfg.overwrite)
        state = ("paused" if paused else "stopped") + " and saved" * (self.step > 0)
        console.say(f"{state} at step {self.step}; the same command {f'without {without} ' * bool(without)}goes on")

    def model_is_stale(self) -> bool:
        if not self.metrics:
            return False
        self.metrics.flush()
        written = None if self.cfg.federated else exported_step(self.cfg.folder)  # another client's may be missing
        return self.step > self.first_step or written != self.step > 0

    def write_summary(self, by_rank: dict[str, list[float]]) -> None:
        cfg, old = self.cfg, run_folder.read_json(self.cfg.folder / "summary.json")
        summary = {
            "steps": self.step,
            "tokens": self.tokens,
            "val_loss": self.val_loss,
            **self.strategy.facts(),
            **self.overall.rates(),
            **by_rank,
            "bytes_per_step": self.job.bytes_per_step,
            "shares": self.job.shares.rows(),
            "precision": next(name for name, dtype in hardware.DTYPES.items() if dtype == self.job.dtype),
            "settings": settings(cfg),
            "versions": versions(),
        }
        if cfg.eval_only and self.val_loss is None:
            return  # it was stopped
        if self.step == self.first_step and old.get("steps") == self.step > 0:
            summary = (
                old | {"val_loss": self.val_loss} | self.strategy.facts()
            )  # the speed and the settings are the training's
        if summary != old:
            storage.write_text(cfg.folder / "summary.json", json.dumps(summary, indent=1) + "\n")


@cache
def versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {
        name: version(name) for name in ("torch", "transformers", "tokenizers")
    }
