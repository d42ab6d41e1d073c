"""--cards: the plan for CUDA cards that are not here, from a model's config.json and any --data."""

from bisect import bisect
from dataclasses import replace
from typing import Any

import torch

from config import Config
from control import Ranks
from flags import card_models
from modeling import architecture
from modeling.derived import Derived
from planning import advice, banner, choice, devices, fast_path, other_model, plan_report, resolve, row_profile, search
from planning.devices import PROCESS, SYSTEM
from planning.model_profile import Profiler
from planning.objective_choice import objective_for
from planning.records import ModelProfile, RankPlan, Team
from planning.technique_choice import technique_for
from run_files import origin
from system import hardware, memory
from system.console import row, size
from technique import Plain
from tokenizing.rows import Rows

CUDA = torch.device("cuda")
ORDINARY_PC = 32 * 2**30  # the plan assumes this much host memory, unless this PC has more
LENGTH_STEP = 128


def _show_devices(asked: Config) -> None:
    unnamed = not all(isinstance(card, card_models.NamedCard) for card in asked.cards)
    note = f"; a card without a name is timed as an RTX {card_models.TYPICAL}" if unnamed else ""
    row("devices", f"{' + '.join(map(card_models.describe, asked.cards))}, planned and not measured{note}")


def resolved(asked: Config) -> tuple[Config, Any, Rows | None, Profiler]:
    """The flags as a run would resolve them, the model's config, any training rows, and a profiler."""
    technique, objective = technique_for(asked), objective_for(asked)
    cards = [{"type": "cuda", "name": card_models.describe(x), "bf16": card_models.has_bf16(x)} for x in asked.cards]
    precision, _ = hardware.pick_precision("bf16" if asked.lean else asked.precision, cards, technique.secret_data)
    if asked.data:
        run = resolve.resolve(
            technique, objective, devices.imagined_ranks(len(cards)), None, {}, lambda: _show_devices(asked)
        )
        cfg, config, rows, derived = run.cfg, run.architecture, run.train, run.derived
    else:
        cfg, config = resolve.without_data(asked)
        rows, derived = None, Derived()
        _show_devices(asked)
    seen = row_profile.measure(technique_for(cfg), objective_for(cfg), rows)
    return cfg, config, rows, Profiler(objective_for(cfg), config, CUDA, hardware.DTYPES[precision], derived, seen)


def longest_fitting(technique: Plain, profile: ModelProfile, team: Team, context: int) -> int:
    """The longest --seq-len that fits by any plan with these flags, or 0."""

    def fits(length: int) -> bool:
        tokens = length * profile.texts_in_a_row
        plans = search.all_plans(technique, replace(profile.at_length(tokens), usual_length=tokens), team)
        return any(not plan.host_shortfall for plan in plans)

    lengths = [*range(LENGTH_STEP, context, LENGTH_STEP), context]
    fitting = bisect(lengths, False, key=lambda length: not fits(length))
    return lengths[fitting - 1] if fitting else 0


def show(asked: Config, here: Ranks) -> None:
    if here.rank:
        return
    asked = origin.with_base(asked, reads=False)
    if (technique := technique_for(asked)).stages > 1:
        technique.check(replace(here, size=len(asked.cards)))
    cfg, config, rows, profiler = resolved(asked)
    technique, host = technique_for(cfg), max(ORDINARY_PC, memory.free_host_memory())
    technique.check_model(profile := profiler.measure(cfg))
    banner.show_base(cfg, config, profile.derived)
    banner.show_frozen_weights(cfg, config)
    banner.show_model(cfg, profile)
    if not cfg.compile and fast_path.pays(technique, profiler.objective, profile, rows, len(cfg.cards)):
        profile = profile.compiled()
        fast_path.show()
    for spec, its_config in profiler.objective.other_models(on_card=True):
        request = other_model.request(cfg, spec, its_config, profiler)
        other = choice.for_cards(request, devices.team_of_cards(request.technique.cfg, request.profile, host))
        row(
            "first",
            f"{spec.model} runs before the training, and {f'fits: {other.plan}' if other.fits else 'does not fit'}",
        )
    team, request = devices.team_of_cards(cfg, profile, host), choice.Request(technique, profile, may_leave_out=True)
    technique.shares(team.ranks, team.workers)  # to refuse those that are for other cards
    chosen = choice.for_cards(request, team)
    instead = None if chosen.fits else advice.advise(asked, request, team, profiler)
    if chosen.fits:
        chosen.show()
        plan_report.show_layout(chosen.plan)

    def on_host(by_rank: list[RankPlan]) -> str:
        needed = sum(own.host + PROCESS - memory.host_memory_in_use() for own in by_rank)
        more = f", which is {size(needed + SYSTEM - host)} more than a PC of {size(host)} has free"
        return size(needed) + (more if needed > host - SYSTEM else "")

    plan_report.show(chosen, instead, rows, on_host)
    if plan := instead.plan if instead else chosen.plan:
        sizes, width = " + ".join(str(load.rows) for load in plan.loads), f"{plan.technique.cfg.seq_len:,} tokens"
        row("batch", f"{profiler.objective.describe_batch(width)}; micro-batches of up to {sizes}")
        banner.show_padding(plan)
    length = longest_fitting(technique, profile, team, architecture.context(config) or 2**17)
    row("longest", f"--seq-len {length} fits with your flags" if length else "no --seq-len fits with your flags")
