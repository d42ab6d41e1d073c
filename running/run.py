"""What the training loop calls around each step: when to log, evaluate, save and stop."""

import math
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch

from config import path_flags
from data import Batch, Loader
from errors import Diverged, Stopped
from flags import run_flags
from job import Job
from model import LanguageModel
from run_files import base_files, metrics_log, origin
from running import best, identity, length, peer_checkpoints, summary
from running.ending import Ending, Reached
from running.forgetting import Forgetting
from running.resume import Position
from running.samples import Samples
from running.saving import Saver, StopThread, lock_own_folder
from running.score import Score
from running.step_log import StepLog, passed
from strategy import Outcome, Strategy
from system import console, hardware, launcher, restart
from system.clock import Stopwatch
from system.launcher import Mark

SAVE_SECONDS = 300
MOST_SKIPS = 10  # in a row; under fp16, plus the 16 halvings that take the loss scale down to 1


@dataclass
class Run:
    """A training run's bookkeeping. Every rank has one and makes the same calls, and only rank 0 writes files."""

    job: Job
    identity: dict[str, str]
    strategy: Strategy
    model: LanguageModel
    optimizer: torch.optim.Optimizer
    scaler: torch.amp.GradScaler
    loader: Loader
    start: Position  # what resume() returned
    samples: Samples
    step: int = 0
    tokens: int = 0
    skips: int = 0  # steps skipped in a row
    val_loss: float | None = None
    evaluated: int = -1  # the step of val_loss
    went_back: bool = False  # whether this command has loaded the best step's weights

    def __new__(cls, job: Job, *arguments: Any, **named: Any) -> Any:
        """Give a Score under --eval-only, so that the same loop runs that command too."""
        return Score(job, *arguments, **named) if job.cfg.eval_only else super().__new__(cls)

    def __post_init__(self) -> None:
        job = self.job
        self.cfg, self.ranks, self.peers, self.technique = job.cfg, job.ranks, job.ranks.peers, job.technique
        self.length, self.stopwatch = length.Length(job), Stopwatch(self.model, self.ranks.device)
        self.strategy = summary.with_each_source(self.strategy, job)
        self.step, self.tokens, self.skips = self.start
        self.first_step = self.saved_step = self.step
        self.peers.has_work_to_save = True
        self.hold_the_models()
        self.steps = StepLog(job, self.length, self.step)
        self.evaluated, self.val_loss = self.steps.open()
        self.samples.open(self.step)
        self.forgetting = Forgetting(self.samples)
        self.best = best.Best(job, self.strategy, self.model, self.step)
        if self.best.writes and job.flags and not self.has_ended:
            self.record_flags()
        self.stop_thread = StopThread(self.ranks, self.drop_step_and_finish)
        self.saver = Saver(job, self.strategy, self.model, self.optimizer, self.facts)
        self.steps.unwritten = self.saver.rows if self.saver.outlives_a_pc else None
        self.steps.begin()
        self.prepare_for_a_failure()
        self.next_save = time.monotonic() + SAVE_SECONDS

    @property
    def has_ended(self) -> bool:
        """Whether this command has no more steps to take."""
        return self.step >= self.length.last_step or self.best.out_of_patience

    def hold_the_models(self) -> None:
        """Link the local models into the run's folder, and check that they are still what was fingerprinted."""
        job, folder = self.job, self.cfg.folder
        read = identity.models_read(self.cfg)
        models = [(read[role], each) for role, each in job.origin.models.items() if role in read]
        # Another PC has its own copy of a parent run, which may go on there too.
        at_risk = self.peers.local_rank == 0 and any(origin.is_replaceable(name) for name, _ in models)
        with ExitStack() as stack:
            if writes := best.has_a_folder(job):
                base_files.copy_small_files(self.cfg, folder)
            if writes or (at_risk and lock_own_folder(job, stack) and peer_checkpoints.is_free_for(job)):
                stack.enter_context(base_files.linking(folder, models))
            identity.confirm_models(job)

    def record_flags(self) -> None:
        """Write the flags for --resume, with the step from which they have held."""
        saved, since = self.job.saved, min(self.step, run_flags.recorded_since(self.cfg.folder))
        since = self.step if saved and identity.changes_since(saved, self.cfg) else since
        run_flags.write(self.cfg.folder, self.job.flags, path_flags(), since)

    def prepare_for_a_failure(self) -> None:
        """Save the last whole step if a PC is lost or a rank runs out of memory, provided that one rank has it all."""
        self.peers.on_failure = partial(self.steps.write_page, "failed")
        if self.saver.outlives_a_pc:
            self.peers.last_resort = self.save_alone
        if recovery := self.peers.recovery:
            if (first_step := restart.note().first_step) is not None:
                self.first_step = min(first_step, self.step)
            recovery.steps = lambda: (self.first_step, self.step)
            if self.steps.metrics and self.technique.whole_state and self.technique.all_reduces_each_step:
                recovery.save = self.save_alone

    def begin(self) -> None:
        if self.step == 0:
            self.samples.show_the_demos("before")
            self.samples.take(0)
            self.forgetting.ask_before(self.identity["model"])
        if not self.job.plateau.is_measured and self.step in (self.job.plateau.reached, self.job.plateau.until):
            self.measure_the_best(again=True)  # Ctrl-C cut that short
        if self.should_evaluate():
            self.evaluate()
        elif not self.has_ended:
            self.steps.write_page("training")
        self.keep_best_or_stop()

    @contextmanager
    def computing(self, batch: Batch) -> Iterator[None]:
        """Around a step's gradients. The weights do not change in here, so a stop need not wait for its end."""
        hardware.seed_dropout(self.cfg.seed, batch.step, self.ranks.rank, self.ranks.device)
        with self.stop_thread:
            yield

    def updating(self) -> AbstractContextManager[None]:
        """Around the update and its entry in the log. In between, the weights are ahead of the step's number."""
        # A technique that waits for other PCs between its steps must not do so with the lock.
        locks = self.technique.all_reduces_each_step or self.technique.waits_unlocked
        return self.peers.state_lock.changing() if locks else nullcontext()

    def outcome(self, batch: Batch, loss: torch.Tensor, norm: torch.Tensor) -> Outcome:
        """This rank's view of the step. Reading the two numbers is the step's one wait for the GPU."""
        my_loss, my_norm = hardware.when_ready(torch.stack([loss, norm])).tolist()
        computing, waiting = self.stopwatch.read()
        due = self.save_is_due()
        return Outcome(batch.step, batch.targets, my_loss, my_norm, [batch.tokens], [computing], [waiting], due)

    def log(self, done: Outcome) -> None:
        previous, self.step, self.tokens = self.step, done.step, self.tokens + done.targets
        self.skips = 0 if math.isfinite(done.loss + done.norm) else self.skips + self.step - previous
        self.steps.add(done, self.tokens, skipped=bool(self.skips))
        self.stop_thread.note_the_update()
        if self.steps.count == 1:
            launcher.mark(Mark.STEPPED)
        overflow = self.scaler.is_enabled() and math.isfinite(done.loss)  # routine, while the loss scale settles
        if self.skips and not overflow:
            console.warn(f"step {self.step} was skipped: its loss or gradient is not finite")
        at_the_end = self.step == self.length.max_steps and self.skips >= min(2, self.step) and not overflow
        if at_the_end or self.skips >= MOST_SKIPS + (16 if self.scaler.is_enabled() else 0):
            self.diverged(f"the loss or gradient has not been finite since step {self.step - self.skips + 1}")

    def diverged(self, what: str) -> None:
        advice = "lower --lr" + (", or use --precision fp32" if self.job.dtype == torch.float16 else "")
        if self.saved_step:
            advice += f". The run goes on from checkpoints/step-{self.saved_step}; "
            advice += "delete that folder to go on from the one before"
        raise Diverged(f"{what}; {advice}")

    def should_evaluate(self) -> bool:
        due = passed(self.cfg.eval_every, self.evaluated, self.step) or self.step >= self.length.last_step
        due |= self.job.objective.has_nothing_left
        due = (due and self.evaluated != self.step) or self.length.check_is_due(self.step)
        return due and len(self.job.val) > 0 and not self.job.plateau.spends_held_out

    def evaluate(self) -> None:
        if self.evaluated != self.step:  # else a run that was given a length goes on with --epochs auto
            self.validate()
        if self.best.active:  # else the loss is private, and must stay on its rank
            loss = self.peers.from_rank_0(lambda: self.val_loss)  # so that all decide alike
            ends = self.length.check_is_due(self.step) and self.length.note(self.step, loss)
            self.best.note(self.step, loss)
            if ends:
                self.go_on_from_the_best()
        if self.step < self.length.last_step:  # the last samples wait until the step is saved
            self.samples.take_if_cheap(self.step)
            self.steps.write_page("training")
        self.keep_best_or_stop()

    def validate(self) -> None:
        measure = partial(self.strategy.val_loss, self.job, self.model, self.loader)
        loss = self.stop_thread.evaluate(self.model, measure, self.finish) if self.technique.whole_model else measure()
        if not math.isfinite(loss):
            self.diverged(f"the validation loss is not finite at step {self.step}")
        self.val_loss, self.evaluated = loss, self.step
        facts = self.strategy.facts()
        self.steps.record({"step": self.step, "val_loss": loss, **facts})
        console.say(f"step {self.step}  {self.job.objective.in_words(loss)}{summary.details(facts, len(self.job.val))}")

    def go_on_from_the_best(self) -> None:
        """End --epochs auto's search, or its cool-down, with the best weights that it has seen."""
        plateau, best = self.job.plateau, self.best.to_go_back_to(self.step)
        with self.updating():
            if best != self.step:
                peak = f"held-out {self.best.measure.name} was {self.best.measure.at_best}"
                console.row("length", f"the {peak} at step {best}; going back to those weights")
                self.best.restore(self.optimizer)
                self.went_back = True
            plateau.is_measured = False
            if plateau.reached is None:
                self.length.cool_down(self.step, best)
        self.measure_the_best(again=best != self.step)

    def measure_the_best(self, again: bool) -> None:
        """Record the loss and the score of the weights that --epochs auto goes on from."""
        if again:
            self.validate()  # so that the log ends on the loss of the weights that the run has now
        if self.job.plateau.spends_held_out:
            self.samples.score_held_out(self.step)
        self.job.plateau.is_measured = not any(self.peers.gather(self.peers.stop.is_set()))

    def keep_best_or_stop(self) -> None:
        """End the loop if an evaluation has ended the run, and else store the weights if they are the best so far."""
        if self.best.out_of_patience or (self.length.auto and self.step >= self.length.max_steps):
            raise Stopped  # on every rank: the loop ends as it does on Ctrl-C
        if self.step < self.length.last_step:  # else the checkpoint has these weights, and a resume keeps them
            self.best.keep(self.step)
        self.steps.restart_the_clock()

    def save_is_due(self) -> bool:
        """Whether this rank's clock says to save. Clocks differ, so the ranks exchange this before they act on it."""
        return not self.cfg.save_every and time.monotonic() >= self.next_save

    def should_save(self, done: Outcome) -> bool:
        due = done.save or bool(self.cfg.save_every and passed(self.cfg.save_every, self.saved_step, self.step))
        return due and not self.skips  # weights under suspicion must not push out good checkpoints

    def save(self) -> None:
        started = time.monotonic()
        self.saver.save(self.step, self.best.evaluations)
        self.best.saved(self.step)
        self.steps.write_page("training")
        self.saved_step, now = self.step, time.monotonic()
        self.next_save = now + max(SAVE_SECONDS, 10 * (now - started))  # even on a slow disk
        self.steps.restart_the_clock()

    def facts(self) -> dict[str, Any]:
        """The content of a checkpoint's state.json. The log is flushed first, so that no checkpoint is ahead of it."""
        job = self.job
        facts: dict[str, Any] = {
            **{key: getattr(self, key) for key in ("step", "tokens", "skips", "identity")},
            "run": job.run_id,
            "scaler": self.scaler.state_dict(),
            "settings": identity.settings(job.cfg) | asdict(job.derived),
            **self.length.state(),
            "versions": summary.versions(),
            "tokenizer": job.trained_tokenizer,
            "reading": job.reading,
            "chat": {"template": getattr(job.tokenizer, "chat_template", None), "end_ids": job.end_ids},
            "origin": job.origin.record(self.cfg.folder),
        }
        if self.steps.metrics:
            self.steps.metrics.flush()
            facts["metrics"] = metrics_log.back_up(self.cfg.folder)
        return facts

    def save_alone(self) -> None:
        """Save from the thread that has learnt of a failure, without the other ranks."""
        self.steps.progress.bar.close()
        self.stop_thread.use_own_stream()
        if self.step and self.saver.save_alone(self.step, self.best.evaluations):
            console.say(f"this PC has saved step {self.step} in {self.cfg.folder}")

    def drop_step_and_finish(self) -> None:
        """Stop as the loop would. The stop thread calls this while the main thread is still inside a step."""
        with suppress(Stopped):
            self.strategy.agree(self.ranks, Outcome(self.step + 1, 0, 0.0, 0.0, [0], [0.0], [0.0], False))
        self.finish()

    def finish(self) -> None:
        self.stop_thread.closed.set()
        self.steps.progress.bar.close()
        if self.step > self.saved_step or (self.went_back and self.step == self.first_step):
            self.save()
        self.peers.last_resort = None
        ending = Ending(self.job, self.strategy, self.model, self.samples, self.forgetting, self.best, self.steps)
        totals = self.step, self.first_step, self.tokens, self.val_loss, self.evaluated
        ending.wind_up(Reached(*totals, self.went_back, self.has_ended))
