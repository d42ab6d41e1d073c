"""--cards: the plan for CUDA cards that are not here, from a model's config.json and any --data."""

from bisect import bisect
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import torch

from config import Config
from control import Ranks
from data import steps_per_epoch
from errors import import_extra
from modeling import architecture
from modeling.derived import Derived
from planning import (
    banner,
    choice,
    derived_config,
    dry_run,
    fast_path,
    memory_plan,
    pace,
    prepare,
    sharing,
    sizing,
    ways,
)
from planning.estimate import Team
from planning.model_profile import profiler
from planning.objective_choice import objective_for
from planning.peak_memory import in_passing
from planning.records import MemoryBudget, ModelProfile
from planning.technique_choice import technique_for
from planning.ways import Way
from system import card_models, hardware, memory
from system.console import plural, row, size
from technique import Plain
from tokenizing import template, tokens
from tokenizing.rows import UNEVEN, Rows, split_rows
from tokenizing.rows import longest as longest_row
from tokenizing.tokenizer import add_tokens, from_json, load_tokenizer

CUDA = torch.device("cuda")
USABLE, CONTEXT = 0.985, 0.3  # the part of a card that its driver leaves, and the GiB that CUDA then takes of that
ORDINARY_PC = 32 * 2**30  # advice assumes this much host memory, unless this PC has more
SYSTEM, PROCESS = 2 * 2**30, 2 * 2**30  # of that, for the desktop and for each rank's libraries
LENGTH_STEP = 128


def rooms_for(cards: tuple[float, ...], host: int) -> list[MemoryBudget]:
    each = (host - SYSTEM) // len(cards) - PROCESS
    budgets = [max(1, int((card * USABLE - CONTEXT) * 2**30)) for card in cards]
    speeds = [pace.speeds_of(card).products for card in cards]
    return [
        MemoryBudget("cuda", budget, memory_plan.LIBRARIES["cuda"], each, len(cards), speed / max(speeds))
        for budget, speed in zip(budgets, speeds, strict=True)
    ]


def team_for(cfg: Config, needs: ModelProfile, host: int, usual_length: float = 0) -> Team:
    """The cards of --cards, in one PC with that much memory."""
    count, nobody = len(cfg.cards), cast(Any, None)
    ranks = Ranks(0, count, CUDA, nobody, nobody, cast(Any, Alone()))
    rooms, speeds = rooms_for(cfg.cards, host - in_passing(cfg, needs)), list(map(pace.speeds_of, cfg.cards))
    if needs.bytes_per_number == 4:  # TF32
        speeds = [replace(each, products=each.products / 2) for each in speeds]
    return Team(ranks, list(range(count)), rooms, speeds, [[n] for n in range(count)], usual_length or needs.length)


def _completed(cfg: Config) -> tuple[Config, Any]:
    if cfg.lora:
        import_extra("peft", "--lora")
    original = architecture.load_config(cfg)
    if cfg.size:  # it chooses the length once it has seen the data
        return cfg, original
    length = prepare.choose_seq_len(replace(cfg, data=cfg.data or ("any",)), original)  # it is no demo
    return replace(derived_config.with_stored_quantization(cfg, original), seq_len=length), original


def _profiler(cfg: Config, config: Any, rows: Rows | None = None) -> Callable[[Config], ModelProfile]:
    """Without data, it is for rows of the full length."""
    cards = [{"type": "cuda", "name": card_models.describe(x), "bf16": card_models.has_bf16(x)} for x in cfg.cards]
    secret, objective = technique_for(cfg).secret_data, objective_for(cfg)
    dtype = hardware.DTYPES[hardware.pick_precision("bf16" if cfg.lean else cfg.precision, cards, secret)[0]]
    if rows is None or secret:
        return profiler(
            objective, config, CUDA, dtype, cfg.seq_len * (2 if objective.reads_pairs else 1), False, Derived()
        )
    shared, lengths = sharing.measure(technique_for(cfg), objective, rows), sharing.first_lengths(rows, cfg)
    return profiler(
        objective, config, CUDA, dtype, longest_row(rows), isinstance(rows, UNEVEN), Derived(), shared, lengths
    )


def facts(cfg: Config) -> tuple[Config, Any, ModelProfile]:
    """The completed flags, the model's config and its profile, for rows of the full length."""
    cfg, original = _completed(cfg)
    config = architecture.configure(cfg, original, None)
    return cfg, config, _profiler(cfg, config)(cfg)


def _with_data(technique: Plain, original: Any) -> tuple[Config, Any, Rows]:
    """Read --data as a run would. Returns the flags with the run's length, the model's config and the rows."""
    cfg, objective = technique.cfg, objective_for(technique.cfg)
    corpora, skipped = prepare.find_corpora(technique, objective)
    cfg = sizing.before_reading(cfg, corpora, None, lambda work: work())
    trained = prepare.trained_tokenizer(cfg, corpora, None) if cfg.trains_tokenizer else None
    tokenizer = from_json(trained) if trained else load_tokenizer(cfg)
    add_tokens(tokenizer, cfg.add_tokens)
    cfg = technique.update(sizing.with_shape(cfg, original, tokenizer))
    config = architecture.configure(cfg, original, tokenizer)
    if cfg.chat_template:
        template.choose(tokenizer, cfg.chat_template, cfg.trust_remote_code)
    encoded = prepare.encode_corpora(technique, corpora, tokenizer, None, {"version": tokens.VERSION})
    train, val = split_rows(cfg, encoded[0], encoded[1] if cfg.val_data else None, technique.secret_data)
    banner.show_data(corpora, skipped, encoded, tokenizer, train, val)
    sized = technique.update(sizing.with_training(cfg, train))
    cfg = prepare.with_defaults(
        technique, objective, steps_per_epoch(train, sized.batch_size), architecture.width(config)
    )
    sizing.show(cfg, sized.epochs, train)
    return cfg, config, train


def longest_fitting(technique: Plain, needs: ModelProfile, team: Team, context: int) -> int:
    """The longest --seq-len that fits in any way with these flags, or 0."""

    def fits(length: int) -> bool:
        longer = needs.at_length(length * needs.texts_in_a_row)
        found = ways.fitting_the_devices(technique, longer, replace(team, usual_length=longer.length))
        return any(not way.host_shortfall for way in found)

    lengths = [*range(LENGTH_STEP, context, LENGTH_STEP), context]
    fitting = bisect(lengths, False, key=lambda length: not fits(length))
    return lengths[fitting - 1] if fitting else 0


def choose(request: choice.Request, team: Team) -> choice.Choice:
    """What a run on those cards would choose."""
    technique, needs, alone = request.technique, request.needs, team.ranks
    plans = [
        memory_plan.choose(technique, needs, replace(alone, rank=rank), team.usual_length, team.rooms)
        for rank in team.members
    ]
    return choice.choose(request, team, plans, alone.peers.gather)


def fastest_way(cfg: Config, needs: ModelProfile, host: int = ORDINARY_PC) -> Way | None:
    """For flags that facts() has completed. None if nothing fits."""
    request = choice.Request(cfg, technique_for(cfg), needs, lambda _: needs, advises=False)
    return choose(request, team_for(cfg, needs, host)).way


def _work(cfg: Config, rows: Rows | None, length: float) -> tuple[float, str]:
    """The tokens to give a time for, and the words for them."""
    if rows is not None and cfg.finds_its_length:
        return float(rows.lengths.sum()), f"an epoch of {plural(steps_per_epoch(rows, cfg.batch_size), 'step')}"
    if not cfg.max_steps:
        return 1e6, "for each million tokens"
    a_step = cfg.batch_size * length if rows is None else rows.lengths.sum() / steps_per_epoch(rows, cfg.batch_size)
    return float(cfg.max_steps * a_step), f"for {plural(cfg.max_steps, 'step')}"


def show(cfg: Config, here: Ranks) -> None:
    if here.rank:
        return
    asked, technique, rows = cfg, technique_for(cfg), None
    if technique.stages > 1:
        technique.check(replace(here, size=len(cfg.cards)))
    cfg, config = _completed(cfg)
    unnamed = not all(isinstance(card, card_models.NamedCard) for card in cfg.cards)
    note = f"; a card without a name is timed as an RTX {card_models.TYPICAL}" if unnamed else ""
    row("devices", f"{' + '.join(map(card_models.describe, cfg.cards))}, planned and not measured{note}")
    if technique.update(cfg).data:
        cfg, config, rows = _with_data(technique, config)
    else:
        config = architecture.configure(cfg, config, None)
    profile, host = _profiler(technique.update(cfg), config, rows), max(ORDINARY_PC, memory.free_host_memory())
    technique.check_model(needs := profile(cfg))
    if compiles := not cfg.compile and fast_path.pays(technique, needs, rows, len(cfg.cards)):
        cfg, needs = technique.update(replace(cfg, compile=True)), needs.compiled()
    team = team_for(cfg, needs, host, 0 if rows is None else float(rows.lengths.mean()))
    technique.shares(team.ranks, team.workers)  # to refuse those that are for other cards
    chosen, work = choose(choice.Request(asked, technique, needs, profile), team), _work(cfg, rows, needs.length)

    def show_way(way: Way) -> None:
        plans, facts, others = way.plans(), way.loads[0].needs, chosen.others
        sizes, width = " + ".join(str(plan.micro_batch_size) for plan in plans), f"{way.technique.cfg.seq_len:,} tokens"
        row("batch", f"{objective_for(cfg).describe_batch(width)}; micro-batches of up to {sizes}")
        banner.show_padding(way.technique, facts, plans, team.usual_length, "cuda")
        dry_run.show_ranks(plans)
        dry_run.show_least(way)
        needed = sum(plan.host + PROCESS - memory.host_memory_in_use() for plan in plans)
        more = f", which is {size(needed + SYSTEM - host)} more than a PC of {size(host)} has free"
        row("host", size(needed) + (more if needed > host - SYSTEM else ""))
        dry_run.disk_row(way.technique, facts, len(plans))
        dry_run.traffic_row(way.technique, way.traffic, between_pcs=False)
        dry_run.time_rows(way, others, *work)

    banner.show_base(cfg, config, needs.derived)
    banner.show_model(cfg, needs)
    if compiles:
        fast_path.show()
    for other in cfg.other_models:
        row("left out", f"{other}, which runs before the training; ask about it with --model and --eval-only")
    if chosen.way:
        chosen.show()
        dry_run.show_layout(chosen.way)
        show_way(chosen.way)
    else:
        dry_run.show_refusal(chosen, show_way)
    length = longest_fitting(technique, needs, team, architecture.context(config) or 2**17)
    row("longest", f"--seq-len {length} fits with your flags" if length else "no --seq-len fits with your flags")


class Alone:
    """Every imagined rank has the same flags, so each would only hear what it knows."""

    local_rank = 0

    def gather(self, value: Any = None) -> list[Any]:
        return [value]
