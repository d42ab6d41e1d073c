"""A second model on the run's cards, such as a teacher: planned, split if it has to be, run, and freed again."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from config import Config
from data import Loader
from errors import UserError
from job import Job
from model import LanguageModel, build_model
from modeling.derived import Derived
from objective import Objective, Runner
from planning import memory_plan, model_profile
from planning.technique_choice import technique_for, with_technique
from strategy import Strategy
from system import console, hardware, memory
from tokenizing.rows import UNEVEN, Rows, longest


def runner(strategy: Strategy, job: Job, model: LanguageModel, wrapped: nn.Module) -> Runner:
    """Every technique can evaluate its model, so a pass without gradients is an evaluation of other rows."""

    def run(loader: Loader, rows: Rows) -> float:
        return strategy.val_loss(replace(job, val=rows), model, loader)

    computing = next((module for module in wrapped.modules() if isinstance(module, LanguageModel)), model)
    return Runner(
        computing, Loader(job.cfg, job.ranks, job.micro_batch_size, model.traits, job.micro_batch_tokens), run
    )


def use(strategy: Strategy, run: Job, cfg: Config, config: Any, advice: str, work: Callable[[Runner], None]) -> None:
    """Load the model that `cfg` names for as long as `work` takes. `run` gives the rows. All ranks call it."""
    job = _planned(run, cfg, config, advice)
    work(_loaded(strategy, job))
    for group in job.technique.groups.values():
        dist.destroy_process_group(group)
    memory.give_back_host_memory()
    if job.ranks.device.type == "cuda":
        torch.cuda.empty_cache()


def _loaded(strategy: Strategy, job: Job) -> Runner:
    # The strategy's own functions may be a user's changes, which are meant for the model that trains.
    strategy = replace(strategy, build=_build, wrap=lambda job, model: model, val_loss=_forward)
    strategy = with_technique(strategy, job, announce=False)
    model = strategy.build(job)
    job.ranks.peers.gather()  # one PC may load for much longer than another, and here there is no time-out
    return runner(strategy, job, model, strategy.wrap(job, model))


def _planned(run: Job, cfg: Config, config: Any, advice: str) -> Job:
    ranks = run.ranks
    derived, packed = Derived(shares_prefixes=run.derived.shares_prefixes), isinstance(run.train, UNEVEN)
    needs = model_profile.measure(cfg, config, ranks.device, run.dtype, longest(run.train), packed, derived)
    needs = replace(needs, logit_copies=Objective.logit_copies)
    rooms = memory_plan.budgets(technique_for(cfg), needs, ranks)
    choices = [(flags, technique_for(split)) for flags, split in memory_plan.splits(cfg, needs, rooms)]
    # Unlike cards measure the model a little differently, and all must make the same choice.
    fitting = ranks.peers.gather(
        [flags for flags, technique in choices if memory_plan.can_run(technique, needs, rooms)]
    )
    flags, technique = next((each for each in choices if all(each[0] in own for own in fitting)), ([], None))
    if not technique:
        raise UserError(f"{cfg.model} does not fit in the memory of these ranks, however it is split; {advice}")
    technique.check(ranks)
    technique.open_groups(needs, ranks, run.workers)
    plan = memory_plan.fit(technique, needs, ranks, float(run.train.lengths.mean()))
    where = f"split as by {' '.join(flags)}" if flags else "whole on each rank"
    console.row("loading", f"{cfg.model}, {needs.parameters / 1e6:.2f}M parameters, {where}")
    return replace(
        run,
        cfg=technique.cfg,
        technique=technique,
        objective=Objective(cfg),
        derived=replace(needs.derived, **plan.savers()),
        saved=None,
        architecture=config,
        parameters=needs.parameters,
        micro_batch_size=plan.micro_batch_size,
        micro_batch_tokens=plan.tokens,
        layers=plan.layers,
        shares=technique.shares(ranks, run.workers),
    )


def _build(job: Job) -> LanguageModel:
    with job.ranks.peers.one_per_pc_first():  # the first may have to download it
        return build_model(job.cfg, job.architecture, job.ranks.device, job.dtype, job.derived).eval()


@torch.no_grad()
def _forward(job: Job, model: LanguageModel, loader: Loader) -> float:
    with hardware.autocast(job.ranks.device, job.dtype):
        mine = sum(float(model(micro)) for micro in loader.validation(job.val, job.shares))
    job.ranks.peers.gather()  # wait for the slowest rank here, where there is no time-out
    return sum(job.ranks.exchange([mine])[0]) / int(job.val.targets.sum())
