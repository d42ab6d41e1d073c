"""What a command does once its last step is saved: the last answers, the exports, the summary and the last lines."""

from dataclasses import dataclass

from errors import UserError
from job import Job
from model import LanguageModel
from run_files import base_files, metrics_log, overfitting
from run_files.exports import LAST
from running import repeated_command, summary
from running.best import Best
from running.forgetting import Forgetting
from running.samples import Samples
from running.step_log import StepLog
from strategy import Strategy
from system import checksums, console, launcher
from system.launcher import Mark


@dataclass(frozen=True)
class Reached:
    """How far a command has come when its loop ends."""

    step: int
    first_step: int  # at which this command began
    tokens: int
    val_loss: float | None
    evaluated: int  # the step of val_loss
    went_back: bool  # whether this command has loaded the best step's weights
    has_ended: bool  # whether it has no more steps to take

    @property
    def trained(self) -> bool:
        return self.step > self.first_step


@dataclass(frozen=True)
class Ending:
    job: Job
    strategy: Strategy
    model: LanguageModel
    samples: Samples
    forgetting: Forgetting
    best: Best
    log: StepLog

    def wind_up(self, reached: Reached) -> None:
        """End the command. All ranks call it. A run has `ended` when it has finished or paused, but not on Ctrl-C."""
        job, step, length, peers = self.job, reached.step, self.log.length, self.job.ranks.peers
        ended = reached.has_ended and not length.check_is_due(step)
        finished = ended and (step >= length.max_steps or self.best.out_of_patience)
        answers = ended and peers.from_rank_0(lambda: self.answers_are_due(reached))
        if answers:
            self.take_the_last_answers(step)
        if failure := job.objective.failure:
            self.log.write_page("failed")
            raise UserError(f"{failure}. Step {step} is saved, and the same command goes on" if step else failure)
        if ended:
            launcher.mark(Mark.FINISHED)
        elif launcher.elastic() and not peers.from_rank_0(lambda: launcher.marked(Mark.LEAVING)):
            return console.say(f"stopped and saved at step {step}")  # the PCs that go on must not wait for a merge
        if reached.trained:
            self.samples.show_the_demos("after")
        if stale := peers.from_rank_0(lambda: self.model_is_stale(reached)):
            peers.recovery = None  # no plan makes an export smaller
            self.strategy.export(job, self.model, step)
        if stale or answers or not ended:
            self.log.write_page("finished" if finished else "paused" if ended else "stopped")
        self.best.export(step)
        if self.best.writes:
            base_files.release(job.cfg.folder)
        by_rank = summary.memory_by_rank(job)
        peers.from_rank_0(lambda: self.write_summary(reached, by_rank))
        if finished and self.log.metrics and not self.forgetting.is_due(step):  # else --overwrite must still go on
            repeated_command.forget(job.cfg)
        if answers:
            self.samples.show_before_and_after()
            self.forgetting.show(step)
        elif ended:
            console.say(self.why_nothing_was_trained(step, finished))
        if self.log.metrics and (notice := overfitting.notice(job.cfg.folder)):
            console.say(notice)
        writer = peers.from_rank_0(launcher.pc)
        elsewhere = writer if peers.node and not job.technique.own_data else None
        console.say(self.last_line(reached, finished, elsewhere))

    def take_the_last_answers(self, step: int) -> None:
        self.samples.take(step)
        if not self.job.plateau.spends_held_out:
            self.samples.score_held_out(step)
        self.forgetting.ask_after(step)  # last, so that its record shows whether Ctrl-C cut any of these short

    def answers_are_due(self, reached: Reached) -> bool:
        if reached.trained or reached.went_back:
            return True
        # The last command may have been killed after its last checkpoint, or stopped while the model was answering.
        summarized = checksums.read_record(self.job.cfg.folder / "summary.json").get("steps")
        return summarized != reached.step or self.forgetting.is_due(reached.step)

    def model_is_stale(self, reached: Reached) -> bool:
        if not self.log.metrics:
            return False
        self.log.metrics.flush()
        cfg, step = self.job.cfg, reached.step
        if reached.trained or reached.went_back or self.job.technique.own_data:  # a client may lack its model
            return step > 0
        left_over = cfg.skip_merge and LAST.step_of(cfg.folder / LAST.model) not in (None, step)
        return step > 0 and (left_over or not LAST.are_current(cfg.folder, step, bool(cfg.lora), not cfg.skip_merge))

    def write_summary(self, reached: Reached, by_rank: dict[str, list[float]]) -> None:
        step, plateau = reached.step, self.job.plateau
        facts = self.best.facts(step) | self.strategy.facts() | self.samples.facts() | self.forgetting.facts(step)
        if plateau.spends_held_out:  # this command may have evaluated nothing
            last = metrics_log.loss_curves(self.job.cfg.folder, ())[1]
            facts |= {key: value for key, value in last.items() if key.startswith("val_")} | {"learnt_held_out": True}
        if step > 0 >= reached.evaluated or (plateau.spends_held_out and step > (plateau.until or 0)):
            facts["val_loss"] = None  # it is the starting model's, or from before the run was made longer
        totals = {"steps": step, "tokens": reached.tokens, "val_loss": reached.val_loss}
        summary.write(self.job, totals, facts, self.log.overall.rates() | by_rank, reached.trained)

    def why_nothing_was_trained(self, step: int, finished: bool) -> str:
        length, nothing = self.log.length, f"nothing was trained: the run in {self.job.cfg.folder}"
        if not finished:
            return f"{nothing} is already at step {step}; raise --stop-after, or drop it"
        longer = "raise --epochs or --max-steps"
        if length.auto:  # beside which --max-steps is only a limit
            longer = f"give --epochs {step // length.epoch + 1} or more, without --max-steps"
        return (
            f"{nothing} had finished, and other flags do not change its model. For another run, give another --out, "
            f"or --overwrite; for a longer one, {longer}"
        )

    def last_line(self, reached: Reached, finished: bool, elsewhere: int | None) -> str:
        """Say how the run stands and what to do next. `elsewhere` is the PC that has the model, if this one has not."""
        cfg, length, step = self.job.cfg, self.log.length, reached.step
        verdict = f"{words}; " if (words := self.best.in_words(step)) and elsewhere is None else ""
        if finished:
            state = f"{'finished' if reached.trained else 'already finished'} at step {step}"
            if step < length.max_steps:
                nothing_left = self.job.objective.has_nothing_left
                why = "with no more to learn" if nothing_left else f"by --early-stop {cfg.early_stop}"
                state += f" of {length.max_steps}, {why}"
            if elsewhere is not None:
                return f"{state}; the model is on PC {elsewhere}, in its --out"
            return f"{state}; {verdict}try it with: {summary.generating_command(cfg.folder)}"
        paused = length.last_step <= step < length.max_steps
        state = ("paused" if paused else "stopped") + (" and saved" if step else "")
        without = "without --stop-after " if paused else ""
        return f"{state} at step {step}; {verdict}the same command {without}goes on"
