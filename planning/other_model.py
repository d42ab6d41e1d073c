"""A second model on the run's cards, such as a teacher: planned, split if it has to be, run, and freed again."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from config import Config, ModelSpec
from data import Loader
from errors import UserError
from job import Job
from model import LanguageModel, build_model
from modeling.derived import Derived
from objective import Objective, Runner
from planning import banner, choice, row_profile
from planning.choice import Request
from planning.model_profile import Profiler
from planning.records import Sharing
from planning.technique_choice import technique_for, with_technique
from strategy import Strategy
from system import console, hardware, memory
from tokenizing.rows import Rows


def runner(strategy: Strategy, job: Job, model: LanguageModel, wrapped: nn.Module) -> Runner:
    """Make a Runner from the strategy's val_loss, which runs the model without gradients however it is split."""

    def run(loader: Loader, rows: Rows) -> float:
        return strategy.val_loss(replace(job, val=rows), model, loader)

    computing = next((module for module in wrapped.modules() if isinstance(module, LanguageModel)), model)
    return Runner(
        computing, Loader(job.cfg, job.ranks, job.micro_batch_size, model.traits, job.micro_batch_tokens), run
    )


def use(
    strategy: Strategy, run: Job, spec: ModelSpec, config: Any, advice: str, work: Callable[[Runner], None]
) -> None:
    """Load the model that `spec` names for as long as `work` takes. `run` gives the rows. All ranks call it."""
    job = _planned(run, spec, config, advice)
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


def request(run: Config, spec: ModelSpec, config: Any, student: Profiler) -> Request:
    """Ask for a plan in which the model only runs forward, on the student's rows and devices."""
    hardware_flags = {name: getattr(run, name) for name in ("seq_len", "batch_size", "memory_gb", "cards", "timeout")}
    cfg = Config(**vars(spec) | hardware_flags, shares="equal" if run.shares == "equal" else "auto")
    profile = replace(student, objective=Objective(cfg), config=config, derived=Derived()).measure(cfg)
    return Request(technique_for(cfg), replace(profile, trains=False, logit_copies=Objective.logit_copies))


def _planned(run: Job, spec: ModelSpec, config: Any, advice: str) -> Job:
    ranks, rows = run.ranks, row_profile.measure(run.technique, run.objective, run.train)
    rows = rows if run.derived.shares_prefixes else replace(rows, sharing=Sharing())
    student = Profiler(run.objective, run.architecture, ranks.device, run.dtype, run.derived, rows)
    asked = request(run.cfg, spec, config, student)
    if not (chosen := choice.for_ranks(asked, ranks, run.workers)).fits:
        raise UserError(f"{spec.model} does not fit in the memory of these ranks, however it is split; {advice}")
    how = chosen.plan if chosen.why else "whole on each rank"
    console.row("loading", f"{spec.model}, {banner.millions(asked.profile.parameters)} parameters, {how}")
    cfg = asked.technique.cfg
    return replace(run, **chosen.for_the_job(), cfg=cfg, objective=Objective(cfg), saved=None, architecture=config)


def _build(job: Job) -> LanguageModel:
    with job.ranks.peers.one_per_pc_first():  # the first may have to download it
        return build_model(job.cfg, job.architecture, job.ranks.device, job.dtype, job.derived).eval()


@torch.no_grad()
def _forward(job: Job, model: LanguageModel, loader: Loader) -> float:
    with hardware.autocast(job.ranks.device, job.dtype):
        mine = sum(float(model(micro)) for micro in loader.validation(job.val, job.shares))
    job.ranks.peers.gather()  # wait for the slowest rank here, where there is no time-out
    return sum(job.ranks.exchange([mine])[0]) / int(job.val.targets.sum())
