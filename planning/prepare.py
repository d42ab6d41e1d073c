"""From flags to a Job, before any weights load: resolve the Config, choose the Plan, and say all of it."""

import os
import secrets
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import transformers

from checkpoint import Saved
from config import Config, ModelSpec, objective_flags, spelling
from control import Ranks
from errors import UserError, import_extra
from job import Job
from objective import Objective
from planning import (
    advice,
    banner,
    cards,
    changed_data,
    choice,
    fast_path,
    inputs,
    plan_report,
    received,
    row_profile,
    scoring,
    speedup,
)
from planning.choice import Choice, Request
from planning.model_profile import Profiler
from planning.objective_choice import ending_on_a_stop, objective_for, with_objective
from planning.own_functions import own_functions
from planning.peak_memory import disk_bytes
from planning.records import RankPlan
from planning.resolve import Resolved, resolve
from planning.technique_choice import technique_for, with_technique
from reading.prompts import read_prompts
from run_files.base_files import TRAINED_TOKENIZER
from running import best, length, run_folder
from strategy import Strategy
from system import console, cpu_products, hardware, launcher, memory
from technique import Plain
from tokenizing.rows import all_rows
from tokenizing.tokenizer import vocabulary_digest


def plan_and_fit(cfg: Config, ranks: Ranks, strategy: Strategy, fit: Callable[[Job, Strategy], None]) -> None:
    """Hold the run's folder, make the Job, put its technique and its objective on the strategy, and call the loop."""
    if cfg.cards:
        return cards.show(cfg, ranks)
    technique = technique_for(cfg)
    with run_folder.claim(cfg, ranks, technique) as saved:
        job = prepare(cfg, ranks, saved, technique, own_functions(strategy, fit))
        strategy = with_objective(with_technique(strategy, job), job)
        if not cfg.dry_run:
            fit(job, strategy)


def prepare(cfg: Config, ranks: Ranks, saved: Saved | None, technique: Plain, own: Sequence[str] | None = None) -> Job:
    """Make the Job. Without `own`, from own_functions, the planner chooses no technique that the flags do not name."""
    asked, workers = cfg, _find_workers(ranks)
    if asked.eval_only:
        technique = type(technique)(scoring.flags_of_the_run(technique, objective_for(asked), saved))
    places, objective = inputs.settle(technique.cfg, ranks, saved), objective_for(technique.cfg)
    spec = ModelSpec.of(vars(technique.cfg) | places)
    if not (asked.eval_only or asked.dry_run or spec.from_scratch):
        inputs.fetch_small_files(spec, ranks)
    _check_start(technique, objective, ranks, workers, spec)
    _tune_cpu(technique, ranks)
    found, wanted = ranks.peers.gather(hardware.describe(ranks.device)), technique.cfg
    precision, why = hardware.pick_precision("bf16" if wanted.lean else wanted.precision, found, technique.secret_data)
    dtype, begin = hardware.DTYPES[precision], partial(banner.show_hardware, wanted, ranks, found, precision, why)

    run = resolve(technique, objective, ranks, saved, places, begin, own)
    technique, objective = type(technique)(run.cfg), objective_for(run.cfg)
    seen = row_profile.for_this_script(row_profile.measure(technique, objective, run.train, run.val), own, ranks)
    profiler = Profiler(objective, run.architecture, ranks.device, dtype, run.derived, seen)
    request, chosen = _plan(technique, profiler, run, ranks, workers, own)
    instead = None if chosen.fits else advice.advise(asked, request, chosen.plan.team, profiler, bool(saved))
    _tune_cpu(chosen.plan.technique, ranks)

    data, val = run.encoded[0].info, run.encoded[-1].info
    job = Job(
        **chosen.for_the_job(),
        cfg=run.cfg,
        objective=objective,
        ranks=ranks,
        saved=saved,
        architecture=run.architecture,
        tokenizer=run.tokenizer,
        trained_tokenizer=run.trained_tokenizer,
        end_ids=data.get("end_ids", []),
        train=run.train,
        val=run.val,
        plateau=run.plateau,
        digests={
            "tokenizer": vocabulary_digest(run.tokenizer),
            "data": data["digest"],
            "validation data": val["digest"] if run.cfg.val_data else f"{run.val.targets.sum()} held out",
        },
        dtype=dtype,
        workers=workers,
        reading=run.reading,
        run_id=received.name(ranks.peers.from_rank_0(lambda: run_folder.begun(run.cfg, saved) or secrets.token_hex(4))),
    )
    _show(job, chosen)
    if instead and not asked.dry_run:
        plan_report.refuse(chosen, instead)
    with ending_on_a_stop(objective):
        objective.check(job.course)
    if not asked.eval_only:
        plan_report.show_link(chosen.plan, len(job.train))
        speedup.show(asked, chosen.plan)
    if asked.show_rows:
        banner.show_rows(job.tokenizer, all_rows(run.encoded[0], job.cfg.seq_len), asked.show_rows)
    elif asked.dry_run:
        _show_dry_run(job, chosen, instead)
    return job if asked.dry_run else _ready_to_load(asked, job, chosen, run)


def _find_workers(ranks: Ranks) -> list[list[int]]:
    nodes = ranks.peers.gather(ranks.peers.node)
    pcs = [[rank for rank in range(ranks.size) if nodes[rank] == node] for node in sorted(set(nodes))]
    return pcs if len(pcs) > 1 or launcher.elastic() else [[rank] for rank in range(ranks.size)]


def _check_start(
    technique: Plain, objective: Objective, ranks: Ranks, workers: list[list[int]], spec: ModelSpec
) -> None:
    """Refuse what a missing extra or the technique rules out, before the slow work and not after it."""
    cfg = technique.cfg
    if objective.needs_whole_steps and not technique.whole_steps:
        flag = spelling(cfg.given(objective_flags())[0])
        raise UserError(f"{flag} ties a step's rows together, which privacy and --local-steps keep apart; drop it")
    best.check_early_stop(technique)
    length.check(technique)
    if not (console.speaks() and os.isatty(1)):
        transformers.logging.disable_progress_bar()
    if cfg.lora:
        import_extra("peft", "--lora")
    technique.check(ranks)
    mark = Path(spec.tokenizer or spec.model, TRAINED_TOKENIZER)
    if technique.hides_data and mark.exists():
        raise UserError(
            f"the tokenizer in {mark.parent} was trained on a run's text and would give it away; "
            f"name a published one, or delete {mark} if that text is public"
        )
    if cfg.quantize or cfg.lean:
        import_extra("bitsandbytes", "--lean" if cfg.lean else "--quantize")
    if cfg.prompts and ranks.rank == 0:
        read_prompts(cfg.prompts, cfg.encoding)
    if cfg.tensorboard and ranks.rank == 0:
        import_extra("tensorboard", "--tensorboard")
    technique.shares(ranks, workers)  # to refuse those that are for other ranks


def _tune_cpu(technique: Plain, ranks: Ranks) -> None:
    if ranks.device.type == "cpu":  # unpacking 4 bits leaves gaps, as FSDP does
        memory.tune_allocator(technique.keeps_freed_memory and not technique.cfg.quantize)
        if cpu_products.mkl_is_slow():
            cpu_products.use_onednn()


def _plan(
    technique: Plain,
    profiler: Profiler,
    run: Resolved,
    ranks: Ranks,
    workers: list[list[int]],
    own: Sequence[str] | None,
) -> tuple[Request, Choice]:
    cfg, new_tokens = run.cfg, run.new_tokens
    technique.check_model(profile := profiler.measure(cfg))
    compiles = fast_path.choose(technique, profiler.objective, profile, run.train, ranks)
    has_own_card = ranks.device.type != "cuda" or hardware.local_size() <= torch.cuda.device_count()
    may_leave_out = all(ranks.peers.gather(ranks.peers.may_restart and has_own_card))
    wants_times = cfg.dry_run and not cfg.show_rows
    request = Request(technique, profile.compiled() if compiles else profile, own, may_leave_out, wants_times)
    chosen = choice.for_a_run(request, ranks, workers)
    if cfg.dry_run or chosen.is_refused or not new_tokens.awaits_weights:
        return request, chosen
    if (derived := new_tokens.with_untrained_rows(run.derived)) == run.derived:
        return request, chosen
    console.row("tokens", "the downloaded weights have rows that LoRA must train too, so the plan is made again")
    new_tokens.show(derived)
    profile = replace(profiler, derived=derived).measure(cfg)
    request = replace(request, profile=profile.compiled() if compiles else profile)
    return request, choice.for_a_run(request, ranks, workers)


def _show(job: Job, chosen: Choice) -> None:
    cfg, ranks, technique = job.cfg, job.ranks, job.technique
    shown = chosen.ranks[ranks.rank - ranks.peers.local_rank :] if technique.own_data else chosen.ranks
    chosen.show()
    banner.show_base(cfg, job.architecture, job.derived)
    banner.show_model(cfg, chosen.plan.loads[ranks.rank].profile)
    banner.show_savers(shown)
    technique.show(shown, job.shares)
    if not cfg.eval_only:
        banner.show_frozen_weights(cfg, job.architecture)
        banner.show_training(job, shown)
        banner.show_padding(chosen.plan)
        if job.derived.shares_prefixes and not job.objective.makes_rows:
            row_profile.show(cfg, job.train, job.shares, shown)


def _show_dry_run(job: Job, chosen: Choice, instead: advice.Advice | None) -> None:
    pcs = [budget.pc for budget in chosen.plan.team.budgets]

    def on_host(by_rank: list[RankPlan]) -> str:
        here = sum(own.host for own, pc in zip(by_rank, pcs, strict=False) if pc == job.ranks.peers.node)
        return f"{console.size(here)} on this PC, of {console.size(memory.free_host_memory())} free"

    plan_report.show(chosen, instead, job.train, on_host)
    if job.ranks.device.type == "cpu":
        hint = "--cards 24,12 plans for cards of those sizes"
        console.row("on a GPU", f"memory and time differ from this plan for a CPU; {hint}")


def _ready_to_load(asked: Config, job: Job, chosen: Choice, run: Resolved) -> Job:
    """Cap the memory, check the disk, and record what the run is made from. That reads or downloads the weights."""
    ranks, technique, profile = job.ranks, job.technique, chosen.plan.loads[0].profile
    memory.cap_memory(ranks.device, chosen.ranks[ranks.rank].budget)
    if ranks.rank == 0 and job.cfg.last_step > job.course.done:
        run_folder.check_disk(technique, *disk_bytes(technique, profile, len(job.workers)), 4 * profile.trainable)
    made_from = inputs.origin_of(technique, ranks, run.corpora)
    job = replace(job, origin=made_from, flags=inputs.flags_to_record(asked, job.cfg, made_from))
    if asked.eval_only:
        return job
    if job.saved:
        job = changed_data.settle(job, run.corpora)
    else:
        inputs.warn_if_not_as_pinned(asked, made_from)
    return job
