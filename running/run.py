"""What the training loop calls around each step: when to log, evaluate, save and stop."""

import math
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

import torch

import optim
from config import path_flags
from data import Batch, Loader
from errors import Diverged, Stopped, UserError
from flags import run_flags
from job import Job
from model import LanguageModel
from run_files import base_files, metrics_log, origin, overfitting, page, talking
from run_files.exports import LAST
from running import best, identity, length, peer_checkpoints, repeated_command, run_folder, summary
from running.forgetting import Forgetting
from running.resume import Position
from running.samples import Samples
from running.saving import Saver, StopThread, lock_own_folder
from running.score import Score
from running.summary import Tally
from strategy import Outcome, Strategy
from system import checksums, console, hardware, launcher, restart
from system.clock import Stopwatch
from system.launcher import Mark

SAVE_SECONDS = 300
MOST_SKIPS = 10  # in a row; under fp16, plus the 16 halvings that take the loss scale down to 1
HIGH_WAIT, SETTLED_SECONDS = 0.3, 20  # a hint, once that share has held for that long
DEMO_PROMPT = 'The "for" statement is used to'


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
    metrics: metrics_log.Metrics | None = None
    logs: int = 0
    hinted: bool = False
    went_back: bool = False  # whether this command has loaded the best step's weights
    since_log: Tally = field(default_factory=Tally)
    overall: Tally = field(default_factory=Tally)

    def __new__(cls, job: Job, *arguments: Any, **named: Any) -> Any:
        """--eval-only is a command of its own, and the same loop runs it."""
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
        self.evaluated = self.peers.from_rank_0(self.open_files)
        self.samples.open(self.step)
        self.forgetting = Forgetting(self.samples)
        self.best = best.Best(job, self.strategy, self.model, self.step)
        if self.best.writes and job.flags and not self.has_ended:
            self.record_flags()
        self.stop_thread = StopThread(self.ranks, self.drop_step_and_finish)
        self.saver = Saver(job, self.strategy, self.model, self.optimizer, self.facts)
        self.progress = summary.Progress(self.length, self.step)
        self.prepare_for_a_failure()
        self.clock = time.monotonic()
        self.next_save = self.clock + SAVE_SECONDS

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

    def open_files(self) -> int:
        """Make the folder ready and open the log. Returns the step of the last evaluation on record."""
        run_folder.make_ready(self.cfg, self.step, self.job.run_id)
        sources = getattr(self.job.val, "names", ())
        self.metrics = metrics_log.Metrics(self.cfg.folder, self.step, self.cfg.tensorboard, sources)
        known = metrics_log.evaluations(self.cfg.folder)
        step, self.val_loss = known[-1] if known else (-1, None)
        return step

    def record_flags(self) -> None:
        saved, since = self.job.saved, min(self.step, run_flags.recorded_since(self.cfg.folder))
        since = self.step if saved and identity.changes_since(saved, self.cfg) else since
        run_flags.write(self.cfg.folder, self.job.flags, path_flags(), since)

    def prepare_for_a_failure(self) -> None:
        """Save the last whole step if a PC is lost or a rank runs out of memory, provided that one rank has it all."""
        self.peers.on_failure = partial(self.write_page, "failed")
        if self.saver.outlives_a_pc:
            self.peers.last_resort = self.save_alone
        if recovery := self.peers.recovery:
            if (first_step := restart.note().first_step) is not None:
                self.first_step = min(first_step, self.step)
            recovery.steps = lambda: (self.first_step, self.step)
            if self.metrics and self.technique.whole_state and self.technique.all_reduces_each_step:
                recovery.save = self.save_alone

    def begin(self) -> None:
        if self.step == 0:
            self.show_sample("before")
            self.samples.take(0)
            self.forgetting.ask_before(self.identity["model"])
        if not self.job.plateau.is_measured and self.step in (self.job.plateau.reached, self.job.plateau.until):
            self.measure_the_best(again=True)  # Ctrl-C cut that short
        if self.should_evaluate():
            self.evaluate()
        elif not self.has_ended:
            self.write_page("training")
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

    def show_sample(self, label: str) -> None:
        if self.technique.whole_model and not (self.cfg.data or self.ranks.rank or self.peers.stop.is_set()):
            console.row(label, repr(talking.sample(self.model.lm, self.job.tokenizer, DEMO_PROMPT)))

    def passed(self, every: int | None, since: int) -> bool:
        """Whether a new multiple of `every` has gone by. With local steps, that can be in the middle of a round."""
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

        if (
            self.passed(self.cfg.log_every, previous)
            or not previous
            or self.step == self.length.max_steps
            or self.skips
        ):
            loss = done.loss if done.targets else math.nan  # a private run can draw no document
            lr = optim.lr_at(self.step, self.cfg, self.length.cooldown)
            row = {"step": self.step, "loss": loss, "lr": lr, "grad_norm": done.norm}
            row |= {"tokens": self.tokens, **self.since_log.rates(), **done.facts}
            row |= {"skipped": True} if self.skips else {}
            self.since_log = Tally()
            self.record(row)
            self.progress.show(row, self.seconds_left())
        self.stop_thread.note_the_update()
        if self.logs == 1:
            launcher.mark(Mark.STEPPED)
        self.hint_if_waiting()
        overflow = self.scaler.is_enabled() and math.isfinite(done.loss)  # routine, while the loss scale settles
        if self.skips and not overflow:
            console.warn(f"step {self.step} was skipped: its loss or gradient is not finite")
        at_the_end = self.step == self.length.max_steps and self.skips >= min(2, self.step) and not overflow
        if at_the_end or self.skips >= MOST_SKIPS + (16 if self.scaler.is_enabled() else 0):
            self.diverged(f"the loss or gradient has not been finite since step {self.step - self.skips + 1}")

    def seconds_left(self) -> float | None:
        if not (self.overall.steps and self.length.is_known(self.step)):
            return None
        return (self.length.last_step - self.step) * self.overall.seconds / self.overall.steps

    def write_page(self, state: str) -> None:
        if self.metrics:
            steps = self.length.max_steps if self.length.is_known(self.step) else None
            status = page.Status(state, self.step, steps, self.seconds_left())
            page.write(self.cfg.folder, status, identity.settings(self.cfg), console.warnings, self.metrics.sources)

    def record(self, row: metrics_log.Row) -> None:
        if self.metrics:
            self.metrics.add(row)
        elif self.saver.outlives_a_pc:
            self.saver.rows.append(metrics_log.for_json(row))

    def hint_if_waiting(self) -> None:
        settled = self.overall.steps >= 10 and self.overall.seconds >= SETTLED_SECONDS
        if settled and not self.hinted and (share := self.overall.rates()["wait_share"]) > HIGH_WAIT:
            self.hinted = True
            fix = self.technique.waiting_advice
            if self.technique.whole_model and not self.job.shares.auto:
                fix += "; if the cards differ, use --shares auto"
            console.row("hint", f"{share:.0%} of the time goes on communicating or waiting; {fix}")

    def diverged(self, what: str) -> None:
        advice = "lower --lr" + (", or use --precision fp32" if self.job.dtype == torch.float16 else "")
        if not self.saved_step:
            raise Diverged(f"{what}; {advice}")
        raise Diverged(
            f"{what}; {advice}. The run goes on from checkpoints/step-{self.saved_step}; "
            "delete that folder to go on from the one before"
        )

    def should_evaluate(self) -> bool:
        due = self.passed(self.cfg.eval_every, self.evaluated) or self.step >= self.length.last_step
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
            self.write_page("training")
        self.keep_best_or_stop()

    def validate(self) -> None:
        measure = partial(self.strategy.val_loss, self.job, self.model, self.loader)
        loss = self.stop_thread.evaluate(self.model, measure, self.finish) if self.technique.whole_model else measure()
        if not math.isfinite(loss):
            self.diverged(f"the validation loss is not finite at step {self.step}")
        self.val_loss, self.evaluated = loss, self.step
        facts = self.strategy.facts()
        self.record({"step": self.step, "val_loss": loss, **facts})
        console.say(f"step {self.step}  {self.job.objective.in_words(loss)}{summary.details(facts, len(self.job.val))}")

    def go_on_from_the_best(self) -> None:
        """End --epochs auto's search, or its cool-down, with the best weights that it has seen."""
        plateau, best = self.job.plateau, self.best.to_go_back_to(self.step)
        with self.updating():
            if best != self.step:
                objective = self.job.objective
                peak = "held-out loss was lowest" if objective.sign > 0 else f"{objective.measure} was highest"
                console.row("length", f"the {peak} at step {best}; going back to those weights")
                self.best.restore(self.optimizer)
                self.went_back = True
            plateau.is_measured = False
            if plateau.reached is None:
                self.length.cool_down(self.step, best)
        self.measure_the_best(again=best != self.step)

    def measure_the_best(self, again: bool) -> None:
        if again:
            self.validate()  # so that the log ends on the loss of the weights that the run has now
        if self.job.plateau.spends_held_out:
            self.samples.score_held_out(self.step)
        self.job.plateau.is_measured = not any(self.peers.gather(self.peers.stop.is_set()))

    def keep_best_or_stop(self) -> None:
        if self.best.out_of_patience or (self.length.auto and self.step >= self.length.max_steps):
            raise Stopped  # on every rank: the loop ends as it does on Ctrl-C
        if self.step < self.length.last_step:  # else the checkpoint has these weights, and a resume keeps them
            self.best.keep(self.step)
        self.clock = time.monotonic()

    def save_is_due(self) -> bool:
        """Whether this rank's clock says to save. Clocks differ, so the ranks exchange this before they act on it."""
        return not self.cfg.save_every and time.monotonic() >= self.next_save

    def should_save(self, done: Outcome) -> bool:
        due = done.save or bool(self.cfg.save_every and self.passed(self.cfg.save_every, self.saved_step))
        return due and not self.skips  # weights under suspicion must not push out good checkpoints

    def save(self) -> None:
        started = time.monotonic()
        self.saver.save(self.step, self.best.evaluations)
        self.best.saved(self.step)
        self.write_page("training")
        self.saved_step, self.clock = self.step, time.monotonic()
        self.next_save = self.clock + max(SAVE_SECONDS, 10 * (self.clock - started))  # even on a slow disk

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
        if self.metrics:
            self.metrics.flush()
            facts["metrics"] = metrics_log.back_up(self.cfg.folder)
        return facts

    def save_alone(self) -> None:
        """Save from the thread that has learnt of a failure, without the other ranks."""
        self.progress.bar.close()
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
        self.progress.bar.close()
        if self.step > self.saved_step or (self.went_back and self.step == self.first_step):
            self.save()
        self.peers.last_resort = None
        trained, ended = self.step > self.first_step, self.has_ended and not self.length.check_is_due(self.step)
        finished = ended and (self.step >= self.length.max_steps or self.best.out_of_patience)
        # The last command may have been killed between its last checkpoint and here.
        winds_up = ended and self.peers.from_rank_0(lambda: trained or self.has_no_summary())
        if winds_up:
            self.samples.take(self.step)
            self.forgetting.ask_after(self.step)
            if not self.job.plateau.spends_held_out:
                self.samples.score_held_out(self.step)
        if ended:
            launcher.mark(Mark.FINISHED)
        elif failure := self.job.objective.failure:
            self.write_page("failed")
            raise UserError(failure + f". Step {self.step} is saved, and the same command goes on" * bool(self.step))
        elif launcher.elastic() and not self.peers.from_rank_0(lambda: launcher.marked(Mark.LEAVING)):
            return console.say(f"stopped and saved at step {self.step}")  # the next team should not wait for a merge
        if trained:
            self.show_sample("after")
        if stale := self.peers.from_rank_0(self.model_is_stale):
            self.peers.recovery = None  # no plan makes an export smaller
            self.strategy.export(self.job, self.model, self.step)
        if stale or winds_up or not ended:
            self.write_page("finished" if finished else "paused" if ended else "stopped")
        self.best.export(self.step)
        if self.best.writes:
            base_files.release(self.cfg.folder)
        by_rank = summary.memory_by_rank(self.job)
        self.peers.from_rank_0(lambda: self.write_summary(by_rank))
        if finished and self.metrics:
            repeated_command.forget(self.cfg)
        if winds_up:
            self.samples.show_before_and_after()
            self.forgetting.show(self.step)
        elif ended:
            console.say(summary.why_nothing_was_trained(self.length, self.step, finished))
        if self.metrics and (notice := overfitting.notice(self.cfg.folder)):
            console.say(notice)
        writer = self.peers.from_rank_0(launcher.pc)
        elsewhere = writer if self.peers.node and not self.technique.own_data else None
        console.say(summary.last_line(self.length, self.step, trained, finished, self.best, elsewhere))

    def has_no_summary(self) -> bool:
        return self.went_back or checksums.read_record(self.cfg.folder / "summary.json").get("steps") != self.step

    def model_is_stale(self) -> bool:
        if not self.metrics:
            return False
        self.metrics.flush()
        if self.step > self.first_step or self.went_back or self.technique.own_data:  # a client may lack its model
            return self.step > 0
        folder, merges = self.cfg.folder, not self.cfg.skip_merge
        left_over = not merges and LAST.step_of(folder / LAST.model) not in (None, self.step)
        return self.step > 0 and (left_over or not LAST.are_current(folder, self.step, bool(self.cfg.lora), merges))

    def write_summary(self, by_rank: dict[str, list[float]]) -> None:
        plateau, reached = self.job.plateau, {"steps": self.step, "tokens": self.tokens, "val_loss": self.val_loss}
        facts = (
            self.best.facts(self.step) | self.strategy.facts() | self.samples.facts() | self.forgetting.facts(self.step)
        )
        if plateau.spends_held_out:  # this command may have evaluated nothing
            last = metrics_log.loss_curves(self.cfg.folder, ())[1]
            facts |= {key: value for key, value in last.items() if key.startswith("val_")} | {"learnt_held_out": True}
        if self.step > 0 >= self.evaluated or (plateau.spends_held_out and self.step > (plateau.until or 0)):
            facts["val_loss"] = None  # it is the starting model's, or from before the run was made longer
        summary.write(self.job, reached, facts, self.overall.rates() | by_rank, trained=self.step > self.first_step)
