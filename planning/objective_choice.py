"""From the flags to an objective, and from there into the loop. This is all that connects one to a strategy."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib import import_module
from itertools import chain
from pathlib import Path

import torch
from torch import nn

import checkpoint
from config import Config
from control import Ranks
from data import Batch, Loader
from errors import Stopped, UserError
from job import Job
from model import LanguageModel
from modeling.drawing import Drawing
from modeling.sampling import Request
from objective import Objective, rows_by_epoch
from planning import other_model
from run_files import marking
from running import cool_down, identity
from running.answering import CannotSample, RunSampler
from running.samples import some_replies
from strategy import NamedTensors, Outcome, Strategy
from system.peers import leave


def objective_for(cfg: Config) -> Objective:
    """Only the chosen file of objectives/ is imported, and none for plain cross-entropy."""
    if not cfg.objective:
        return Objective(cfg)
    file, _, name = cfg.objective.partition(".")
    chosen: Objective = getattr(import_module(f"objectives.{file}"), name)(cfg)
    return chosen


def with_objective(strategy: Strategy, job: Job) -> Strategy:
    """The strategy, learning the job's objective. It goes on top of any technique."""
    strategy = on_text = cool_down.with_held_out_rows(strategy, job)
    if type(job.objective) is not Objective:
        strategy = _with_its_own_loss(strategy, job)
    return _with_rehearsal(strategy, on_text, job) if job.cfg.keep and not job.cfg.dry_run else strategy


def _with_rehearsal(plain: Strategy, on_text: Strategy, job: Job) -> Strategy:
    """`on_text` is the strategy without the objective, which would take the passages for its own kind of rows."""
    stages, replies = job.technique.stages, [] if job.objective.makes_rows else some_replies(job)
    copies = job.ranks.size // stages if stages > 1 else 1  # a pipeline's replicas add gradients, and take no mean
    is_talk = job.objective.makes_rows or (bool(replies) and not marking.have_one_right_answer(replies))
    data = "talk" if is_talk else "answers" if replies else "text"
    rehearsal = import_module("objectives.rehearsal").Rehearsal(job.course, copies, data)

    def before_first_step(job: Job, model: LanguageModel, ddp: nn.Module) -> None:
        plain.before_first_step(job, model, ddp)
        with ending_on_a_stop(job.objective):
            rehearsal.score(other_model.runner(on_text, job, model, ddp))

    def batches(job: Job, loader: Loader, done: int) -> Iterator[Batch]:
        yield from map(rehearsal.added_to, plain.batches(job, loader, done))

    return replace(plain, before_first_step=before_first_step, batches=batches)


def _with_its_own_loss(strategy: Strategy, job: Job) -> Strategy:
    learning = _Learning(strategy, job)
    return replace(
        strategy,
        before_loading=learning.before_loading,
        before_first_step=learning.before_first_step,
        batches=learning.batches,
        agree=learning.agree,
        val_loss=learning.val_loss,
        state=learning.state,
        load_state=learning.load_state,
        facts=lambda: strategy.facts() | job.objective.facts(),
    )


@contextmanager
def ending_on_a_stop(objective: Objective) -> Iterator[None]:
    try:
        yield
    except Stopped:  # there is no step to save, and Peers is about to say so and end the process
        if objective.failure:
            raise UserError(objective.failure) from None
        time.sleep(5)
        leave(0)


class _Learning:
    def __init__(self, plain: Strategy, job: Job) -> None:
        self.plain, self.objective, self.course = plain, job.objective, job.course
        self.prefix = f"{self.objective.name or 'objective'}/"
        self.sampled: list[tuple[float, float]] = []  # each rank's tokens and seconds, if this step was sampled

    def is_its_state(self, key: str) -> bool:
        return key.startswith(self.prefix)

    def before_loading(self, job: Job) -> None:
        self.plain.before_loading(job)
        if self.objective.overrides("before_loading"):  # it may take hours, so refuse a wrong command first
            identity.check_inputs(job)
        with ending_on_a_stop(self.objective):
            self.objective.before_loading(self.course, partial(other_model.use, self.plain, job))

    def before_first_step(self, job: Job, model: LanguageModel, ddp: nn.Module) -> None:
        self.plain.before_first_step(job, model, ddp)
        if saved := job.saved:
            stored = checkpoint.broadcast(lambda: checkpoint.read(Path(saved.path), self.is_its_state), job.ranks)
            self.objective.load_state({key.removeprefix(self.prefix): value for key, value in stored})
        self.runner = other_model.runner(self.plain, job, model, ddp)
        if self.objective.makes_rows:
            self.sampler = RunSampler(job, self.plain, model)
            self.runner = replace(self.runner, replies=self.replies)
        with ending_on_a_stop(self.objective):
            self.objective.before_first_step(self.course, self.runner)

    def replies(self, requests: Sequence[Request], drawing: Drawing) -> list[list[int]]:
        try:
            return self.sampler.replies(requests, drawing)
        except CannotSample as error:
            self.objective.give_up(f"the model could not be sampled ({error}); lower --replies or --reply-tokens")

    def made_batches(self, job: Job, loader: Loader, done: int) -> Iterator[Batch]:
        """A step's rows are made once the step before has changed the weights, so nothing is prefetched."""
        cfg = job.cfg
        for numbers in rows_by_epoch(job.train, cfg, done, cfg.last_step):
            for first in range(0, len(numbers), cfg.batch_size):
                self.sampler.work = []
                its = numbers[first : first + cfg.batch_size].tolist()
                rows = self.objective.make_rows(done + 1, its, self.course, self.runner)
                self.sampled = self.sampler.work
                yield from self.plain.batches(replace(job, train=rows), loader, done)
                done += 1

    def batches(self, job: Job, loader: Loader, done: int) -> Iterator[Batch]:
        source = self.made_batches if self.objective.makes_rows else self.plain.batches
        for batch in source(job, self.objective.loader(loader), done):
            plain = any(len(micro.targets) and not micro.loss for micro in batch.micros)
            if plain and self.objective.overrides("loss"):
                raise UserError("this script's own loader would leave the objective out; call Loader.finished in it")
            self.objective.before_step(batch, self.course, self.runner)
            yield batch

    def agree(self, ranks: Ranks, mine: Outcome) -> Outcome:
        outcome = self.plain.agree(ranks, mine)
        if self.sampled:  # the shares follow the speed at sampling
            tokens, seconds = map(list, zip(*self.sampled, strict=True))
            waiting = [before + max(seconds) - own for before, own in zip(outcome.waiting, seconds, strict=True)]
            outcome = replace(outcome, tokens=tokens, computing=seconds, waiting=waiting)
        return replace(outcome, facts=outcome.facts | self.objective.step_metrics(ranks))

    def val_loss(self, job: Job, model: LanguageModel, loader: Loader) -> float:
        if self.objective.makes_rows:
            return self.objective.validate(job.val, self.course, self.runner)
        by_target = self.plain.val_loss(job, model, self.objective.validation_loader(loader))
        self.objective.after_evaluation(job.ranks)
        if self.objective.scores_text:
            return by_target
        return by_target * int(job.val.targets.sum()) / self.objective.validation_count(job.val)

    def state(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> NamedTensors:
        own = {self.prefix + name: value for name, value in self.objective.state().items()}
        return chain(self.plain.state(model, optimizer), own.items())

    def load_state(self, model: nn.Module, optimizer: torch.optim.Optimizer, tensors: NamedTensors) -> None:
        self.plain.load_state(model, optimizer, (item for item in tensors if not self.is_its_state(item[0])))
