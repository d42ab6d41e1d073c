"""The search for a parallelism plan: the split, the micro-batches, the pipeline's cut and the memory savers.

None of these changes the result. Everything here is a pure function of a model's profile and a team's devices.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import takewhile
from typing import Any, Literal

from config import Config, spelling
from errors import UserError
from modeling import streaming
from planning import peak_memory, step_time
from planning.peak_memory import HEADROOM
from planning.records import SAVERS, Load, ModelProfile, RankPlan, Team
from planning.technique_choice import offers, technique_for
from system.console import plural
from technique import Plain

ENOUGH_TOKENS = {"cpu": 1024, "mps": 4096, "cuda": 16384}  # a larger micro-batch is no faster
SMALL_CHUNKS = (1024, 512, 256, 128)  # rows of the loss; with fewer, reading the head takes longer than the product
WORTH_A_RESTART = 1.05  # a card is left out only for a gain above this, since the estimate is no finer
# Which memory savers a search may use. The cheap ones cost next to no time, unlike recomputing and streaming.
Savers = Literal["none", "cheap", "all"]


@dataclass(frozen=True)
class Plan:
    technique: Plain
    team: Team
    loads: list[Load]  # by member of the team
    left_out: tuple[int, ...] = ()  # ranks

    @property
    def key(self) -> str:
        """What all ranks must agree on. Each chooses its own memory savers."""
        return f"{' '.join(self.technique.chosen)} on {self.team.members}"

    @property
    def layers(self) -> list[int]:
        """The layers of each stage, if there is a pipeline."""
        stages = self.technique.stages
        return [load.layers for load in self.loads[:: len(self.loads) // stages]] if stages > 1 else []

    @cached_property
    def seconds(self) -> float:
        return step_time.step_seconds(self.technique, self.team, self.loads)

    @property
    def cost(self) -> float:
        """The plan with the least of this is taken."""
        return self.seconds * (WORTH_A_RESTART if self.left_out else 1)

    @property
    def tokens_a_second(self) -> float:
        profile = self.loads[0].profile
        return self.technique.cfg.batch_size * profile.replies * profile.usual_length / self.seconds

    @property
    def traffic(self) -> float:
        return step_time.traffic(self.technique, self.team, self.loads[0])

    @property
    def fits_the_devices(self) -> bool:
        return all(load.fullness <= 1 for load in self.loads)

    @property
    def host_shortfall(self) -> int:
        """The bytes of host memory that the fullest PC lacks. A CPU's are in its budget already."""
        lacking = {budget.pc: 0 for budget in self.team.budgets}
        for load, budget in zip(self.loads, self.team.budgets, strict=True):
            if budget.kind != "cpu":
                lacking[budget.pc] += peak_memory.kept_on_host(self.technique, load, budget) - max(0, budget.host)
        return max(0, *lacking.values())

    def of_rank(self, rank: int) -> RankPlan:
        technique, load, budget = self.technique, self.loads[rank], self.team.budgets[rank]
        savers = {name: getattr(load.profile.derived, name) for name in SAVERS}
        moves_to_host = savers["inputs_on_host"] or savers["embedding_on_host"] or savers["streamed"]
        return RankPlan(
            micro_batch_size=load.rows,
            tokens=load.rows * load.profile.length if step_time.fills_by_tokens(technique, load.profile) else 0,
            savers=savers,
            layers=self.layers,
            parts=peak_memory.memory(technique, load, budget),
            host=peak_memory.host_peak(technique, load, budget, exports=rank == 0 or technique.own_data),
            budget=budget.total,
            fits=load.fullness <= 1 and not (moves_to_host and self.host_shortfall),
            forced=bool(technique.rows_asked()),
        )

    def of_ranks(self) -> list[RankPlan]:
        return [self.of_rank(rank) for rank in range(len(self.loads))]

    def least_memory(self, rank: int, streams: bool) -> int:
        """The bytes of its card that the rank cannot do without, however slow it then is."""
        technique, load = self.technique, self.loads[rank]
        rungs = _ladder(technique, load, "cuda", "all")
        savers = {"streamed": 0} | [rung for rung in rungs if streams or "streamed" not in rung][-1]
        least = load.saving(**savers, loss_rows=min(SMALL_CHUNKS), embedding_on_host=_may_stay(technique, load))
        least = replace(least, rows=load.rows if technique.rows_asked() else 1)
        return int(HEADROOM * sum(peak_memory.memory(technique, least, self.team.budgets[rank]).values()))

    def __str__(self) -> str:
        words = [" ".join(self.technique.flags())] if self.technique.flags() else []
        if self.left_out:
            words.append(f"leaving out rank {', '.join(map(str, self.left_out))}")
        for verb, saver in (("recomputing", "recomputed"), ("streaming", "streamed")):
            counts = [getattr(load.profile.derived, saver) for load in self.loads]
            if any(counts):
                some = " + ".join(map(str, counts)) + " blocks" if counts[1:] else plural(counts[0], "block")
                words.append(f"{verb} {some}")
        return ", ".join(words) or ("plain DDP" if self.loads[1:] else "the whole model on one device")


def fullness(technique: Plain, team: Team, rank: int, load: Load) -> float:
    """The part of the rank's budget that the load takes, with headroom. Above 1 it does not fit."""
    budget = team.budgets[rank]
    return HEADROOM * sum(peak_memory.memory(technique, load, budget).values()) / budget.total


def _may_stay(technique: Plain, load: Load) -> bool:
    """Whether the embedding could stay in host memory."""
    return bool(load.profile.frozen_embedding) and technique.lets_embedding_stay_on_host and not load.stage


def _ladder(technique: Plain, load: Load, kind: str, savers: Savers) -> list[dict[str, Any]]:
    """Settings of the savers that cost time. After the first, each rung needs less memory than the one before it."""
    profile, by_flag, on_card = load.profile, technique.cfg.activation_checkpointing, kind == "cuda"
    rungs: list[dict[str, Any]] = [{}]
    if profile.can_recompute and profile.trains and (by_flag or savers == "all"):
        rungs += [] if by_flag else [{"recomputed": count} for count in range(1, load.blocks + 1)]
        rungs += [rungs[-1] | {"inputs_on_host": True}] * on_card
    if savers == "all" and on_card and profile.can_stream and technique.lets_blocks_stream:
        rungs += [rungs[-1] | {"streamed": count} for count in range(streaming.AT_ONCE + 1, load.blocks + 1)]
    return rungs


def with_savers(technique: Plain, team: Team, rank: int, load: Load, savers: Savers) -> Load:
    """The load with as few memory savers as make it fit. If none will do, it has none, and its fullness says so."""

    def fits(settings: dict[str, Any]) -> bool:
        return fullness(technique, team, rank, load.saving(**settings)) <= 1

    def burden(each: Load) -> tuple[bool, int, float]:
        budget = team.budgets[rank]
        overfills_host = peak_memory.kept_on_host(technique, each, budget) > max(0, budget.host)
        return overfills_host, each.profile.derived.streamed, _token_seconds(technique, team, rank, each)

    if (plain := fullness(technique, team, rank, load)) <= 1 or savers == "none":
        return replace(load, fullness=plain)
    on_card = team.budgets[rank].kind == "cuda"
    rungs, found = _ladder(technique, load, team.budgets[rank].kind, savers), []
    for rows in (0, *SMALL_CHUNKS) if on_card and load.stage == technique.stages - 1 else (0,):
        cheap = {"loss_rows": rows, "embedding_on_host": on_card and _may_stay(technique, load)}
        rung = 0 if fits(cheap) else bisect_left(rungs, True, 1, key=lambda rung: fits(cheap | rung))  # noqa: B023
        if rung < len(rungs):
            needed = {"loss_rows": rows} | rungs[rung]
            found.append(load.saving(**needed if fits(needed) else needed | cheap))
    if not found:
        return replace(load, fullness=plain)
    return min(found, key=burden)


def _token_seconds(technique: Plain, team: Team, rank: int, load: Load) -> float:
    tokens = step_time.tokens_at_once(technique, load)
    return step_time.micro_seconds(technique, load, team.speeds[rank], tokens) / tokens


def in_lockstep(
    technique: Plain, profile: ModelProfile, team: Team, rows: int, savers: Savers, layers: list[int] | None = None
) -> Plan:
    """A split model with micro-batches of `rows`. Each layer goes to the stage that would be done with it soonest."""
    replicas = len(team.members) // technique.stages

    @cache
    def stage_with(stage: int, count: int) -> dict[int, Load]:
        members = range(stage * replicas, (stage + 1) * replicas)
        return {rank: with_savers(technique, team, rank, Load(profile, rows, stage, count), savers) for rank in members}

    @cache
    def burden(stage: int, count: int) -> tuple[float, bool, float]:
        """A stage overflows only if all others would, and streams only once the others are full."""
        loads = stage_with(stage, count)
        speed = sum(1 / _token_seconds(technique, team, rank, load) for rank, load in loads.items())
        streams = any(load.profile.derived.streamed for load in loads.values())
        return max(1, *(load.fullness for load in loads.values())), streams, 1 / speed

    fewest = [1] * technique.stages if technique.stages > 1 else [profile.layers]
    counts = list(layers or technique.layers_asked() or fewest)
    while sum(counts) < profile.layers:
        counts[min(range(len(counts)), key=lambda stage: burden(stage, counts[stage] + 1))] += 1
    return Plan(technique, team, [load for each in enumerate(counts) for load in stage_with(*each).values()])


def _most_rows(technique: Plain, profile: ModelProfile, team: Team) -> int:
    """The rows beyond which a micro-batch is no faster."""
    enough = ENOUGH_TOKENS[team.budgets[0].kind]
    useful = int(enough / profile.usual_length)
    if step_time.fills_by_tokens(technique, profile) and not technique.cfg.micro_batch_size:
        # Each micro-batch computes the common prefix again, so that should be no more than a tenth of it.
        tokens = max(enough, 10 * profile.sharing.between * profile.usual_length)
        useful = math.ceil(min(tokens, profile.sharing.step_tokens or tokens) / profile.length)
    return max(1, min(useful, max(1, technique.most_rows(team.ranks)) * profile.replies))


def as_flagged(technique: Plain, profile: ModelProfile, team: Team) -> Plan:
    """The plan without added flags: the largest micro-batches that fit, or else the smallest and cheap savers."""
    least = min(technique.rows_asked() or 1, technique.cfg.batch_size * profile.replies)
    larger = () if technique.rows_asked() else range(_most_rows(technique, profile, team), 1, -1)
    if not technique.whole_model:
        rows = next((n for n in larger if in_lockstep(technique, profile, team, n, "none").fits_the_devices), least)
        return in_lockstep(technique, profile, team, rows, "cheap")
    loads = []
    for rank in range(len(team.members)):
        rows = next((n for n in larger if fullness(technique, team, rank, Load(profile, n)) <= 1), least)
        loads.append(with_savers(technique, team, rank, Load(profile, rows), "cheap"))
    return Plan(technique, team, loads)


def fastest(technique: Plain, profile: ModelProfile, team: Team) -> Plan | None:
    """The technique's fastest plan that fits the devices, with any savers. The host may still be too small for it."""
    batch, asked = technique.cfg.batch_size * profile.replies, technique.rows_asked()
    most = min(_most_rows(technique, profile, team), math.ceil(batch * technique.stages / len(team.members)))
    sizes = [min(asked, batch)] if asked else sorted({most, *(2**n for n in range(most.bit_length()))})
    if technique.whole_model:
        quickest, smallest = [], []  # the smallest leave the least on the host
        for rank in range(len(team.members)):
            loads = [with_savers(technique, team, rank, Load(profile, rows), "all") for rows in sizes]
            if not (loads := [load for load in loads if load.fullness <= 1]):
                return None
            quickest.append(min(loads, key=lambda load: _token_seconds(technique, team, rank, load)))  # noqa: B023
            smallest.append(loads[0])
        plans = [Plan(technique, team, quickest), Plan(technique, team, smallest)]
    else:
        growing = (in_lockstep(technique, profile, team, rows, "all") for rows in sizes)
        plans = list(takewhile(lambda plan: plan.fits_the_devices, growing))
    return min(plans, key=lambda plan: (plan.host_shortfall, plan.seconds), default=None)


def all_plans(technique: Plain, profile: ModelProfile, team: Team) -> Iterator[Plan]:
    """The fastest plan that fits the devices, for each split that the flags allow and each likely set of cards."""
    for some in _teams(technique.cfg, team):
        for each in _techniques(technique, profile, some):
            if plan := fastest(each, profile, some):
                yield replace(plan, left_out=tuple(n for n in team.members if n not in some.members))


def _techniques(technique: Plain, profile: ModelProfile, team: Team) -> Iterator[Plain]:
    """The technique that the flags name, and then those that the user could have had by adding flags."""
    cfg = technique.cfg
    yield technique
    for _, _, values in () if cfg.forbids_a_split else offers(profile, team.budgets):
        new = {name: value for name, value in values.items() if getattr(cfg, name) != value}
        if new and not cfg.given(new):
            with suppress(UserError):  # Config knows what combines, and a technique what these ranks allow
                other = technique_for(replace(cfg, **new))
                other.chosen = tuple(spelling(name) + ("" if x is True else f" {x}") for name, x in new.items())
                other.check(team.ranks)
                other.check_model(profile)
                other.shares(team.ranks, team.workers)
                yield other


def _teams(cfg: Config, team: Team) -> list[Team]:
    """All the ranks, and then only the largest or the fastest of them, unless a flag counts on all."""
    size, budgets, speeds = len(team.members), team.budgets, team.speeds
    if cfg.technique or cfg.shares not in ("auto", "equal") or len({budget.pc for budget in budgets}) > 1:
        return [team]
    by_memory = sorted(range(size), key=lambda n: (-budgets[n].total, -speeds[n].products))
    by_speed = sorted(range(size), key=lambda n: (-speeds[n].products, -budgets[n].total))
    fewer = dict.fromkeys(tuple(sorted(order[:count])) for count in range(1, size) for order in (by_speed, by_memory))
    return [team, *(team.only(members, budgets[0].kind == "cpu" and not cfg.memory_gb) for members in fewer)]
