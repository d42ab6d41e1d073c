"""The ways to run a job that keep its result, each with the least that makes it fit, and how long its step takes."""

from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from config import Config, spelling
from errors import UserError
from modeling import streaming
from planning import estimate, memory_plan
from planning.estimate import Load, Team
from planning.peak_memory import HEADROOM, kept_on_host, memory
from planning.records import SAVERS, ModelProfile, Plan, Speeds
from planning.technique_choice import offers, technique_for
from system.console import plural
from technique import Plain

WORTH_A_RESTART = 1.05  # a card is left out only for a gain above this, since the estimate is no finer


@dataclass(frozen=True)
class Way:
    technique: Plain  # its cfg.chosen has the flags that the user did not give
    team: Team
    loads: list[Load]  # by member
    layers: list[int]  # of each pipeline stage
    seconds: float  # of a step
    left_out: tuple[int, ...] = ()  # ranks

    @property
    def key(self) -> str:
        """What all ranks must agree on. Each chooses its own memory savers."""
        return f"{' '.join(self.technique.chosen)} on {self.team.members}"

    @property
    def tokens_a_second(self) -> float:
        return self.technique.cfg.batch_size * self.team.usual_length / self.seconds

    @property
    def traffic(self) -> float:
        team, load = self.team, self.loads[0]
        return self.technique.traffic(load.needs, team.ranks, len(team.workers), load.rows, team.usual_length)

    def kept_on_host(self, rank: int) -> int:
        load = self.loads[rank]
        return kept_on_host(self.technique, load.needs, load.rows, len(self.loads), load.stage, load.layers)

    @property
    def host_shortfall(self) -> int:
        """The bytes of host memory that the fullest PC lacks. A CPU's are in its budget already."""
        lacking = {room.pc: 0 for room in self.team.rooms}
        for rank, room in enumerate(self.team.rooms):
            lacking[room.pc] += self.kept_on_host(rank) - max(0, room.host) if room.kind != "cpu" else 0
        return max(0, *lacking.values())

    def plan(self, rank: int) -> Plan:
        technique, load, room = self.technique, self.loads[rank], self.team.rooms[rank]
        parts = memory(technique, load.needs, load.rows, room, load.stage, load.layers)
        ranks = replace(self.team.ranks, rank=rank)
        host = memory_plan.host_memory(technique, load.needs, ranks, parts, self.kept_on_host(rank))
        tokens = load.rows * load.needs.length if estimate.fills_by_tokens(technique, load.needs) else 0
        savers = {name: getattr(load.needs.derived, name) for name in SAVERS}
        return Plan(
            load.rows, not technique.rows_asked(), parts, room.budget, None, host, self.layers, tokens, **savers
        )

    def least_memory(self, rank: int, streams: bool) -> int:
        """The bytes of its card that the rank cannot do without, however slow it then is."""
        technique, load = self.technique, self.loads[rank]
        rungs = _ladder(technique, load.needs, "cuda", load.layers or load.needs.layers)
        savers = {"streamed": 0} | [rung for rung in rungs if streams or "streamed" not in rung][-1]
        may_stay = bool(load.needs.frozen_embedding) and technique.lets_embedding_stay_on_host
        needs = load.needs.saving(**savers, loss_rows=min(memory_plan.SMALL_CHUNKS), embedding_on_host=may_stay)
        rows = load.rows if technique.rows_asked() else 1
        parts = memory(technique, needs, rows, self.team.rooms[rank], load.stage, load.layers)
        return int(HEADROOM * sum(parts.values()))

    def plans(self) -> list[Plan]:
        return [self.plan(rank) for rank in range(len(self.loads))]

    def __str__(self) -> str:
        words = [" ".join(self.technique.flags())] if self.technique.flags() else []
        if self.left_out:
            words.append(f"leaving out rank {', '.join(map(str, self.left_out))}")
        for verb, saver in (("recomputing", "recomputed"), ("streaming", "streamed")):
            counts = [getattr(load.needs.derived, saver) for load in self.loads]
            if any(counts):
                some = " + ".join(map(str, counts)) + " blocks" if counts[1:] else plural(counts[0], "block")
                words.append(f"{verb} {some}")
        return ", ".join(words) or ("plain DDP" if self.loads[1:] else "the whole model on one device")


def of_plans(technique: Plain, needs: ModelProfile, team: Team, plans: list[Plan]) -> Way:
    """The way that the flags name, as memory_plan has planned it."""
    loads = [
        Load(needs.saving(**plan.savers()), plan.micro_batch_size, *memory_plan.place(team.rooms, rank, plan.layers))
        for rank, plan in enumerate(plans)
    ]
    return Way(technique, team, loads, plans[0].layers, estimate.step_seconds(technique, team, loads))


def _ladder(technique: Plain, needs: ModelProfile, kind: str, blocks: int) -> list[dict[str, Any]]:
    """The savers that cost time. After the first, each rung needs less memory than the one before it."""
    cfg = technique.cfg
    rungs: list[dict[str, Any]] = [{}]
    if needs.can_recompute and not cfg.eval_only:
        if not cfg.activation_checkpointing:
            rungs += [{"recomputed": count} for count in range(1, blocks + 1)]
        if kind == "cuda":
            rungs.append(rungs[-1] | {"inputs_on_host": True})
    if kind == "cuda" and needs.can_stream and technique.lets_blocks_stream:
        rungs += [rungs[-1] | {"streamed": count} for count in range(streaming.AT_ONCE + 1, blocks + 1)]
    return rungs


def lightest(technique: Plain, team: Team, rank: int, load: Load) -> Load | None:
    """The load with as few savers as the rank's memory allows, or None if all of them are too few."""
    needs, room, length = load.needs, team.rooms[rank], team.usual_length

    def fits(savers: dict[str, Any]) -> bool:
        parts = memory(technique, needs.saving(**savers), load.rows, room, load.stage, load.layers)
        return HEADROOM * sum(parts.values()) <= room.budget

    if fits({}):
        return load
    rungs, on_card = _ladder(technique, needs, room.kind, load.layers or needs.layers), room.kind == "cuda"
    may_stay = on_card and bool(needs.frozen_embedding) and technique.lets_embedding_stay_on_host and not load.stage
    found = []
    for rows in (0, *memory_plan.SMALL_CHUNKS) if on_card and load.stage == technique.stages - 1 else (0,):
        cheap = {"loss_rows": rows, "embedding_on_host": may_stay}
        rung = 0 if fits(cheap) else bisect_left(rungs, True, 1, key=lambda rung: fits(cheap | rung))  # noqa: B023
        if rung < len(rungs):
            savers = {"loss_rows": rows} | rungs[rung]
            found.append(replace(load, needs=needs.saving(**savers if fits(savers) else savers | cheap)))
    fewest = min((each.needs.derived.streamed for each in found), default=0)
    found = [each for each in found if each.needs.derived.streamed == fewest]
    return min(found, key=lambda each: _cost(technique, team.speeds[rank], each, length), default=None)


def _cost(technique: Plain, speeds: Speeds, load: Load, length: float) -> float:
    """The seconds for a token."""
    tokens = estimate.tokens_at_once(technique, load, length)
    return estimate.micro_seconds(technique, load, speeds, tokens, length) / tokens


def in_lockstep(technique: Plain, needs: ModelProfile, team: Team, rows: int, layers: list[int]) -> Way | None:
    """A split model with micro-batches of `rows`. Unless `layers` says where, it is cut where the stages take alike."""
    replicas = len(team.members) // technique.stages

    @cache
    def stage_with(stage: int, count: int) -> tuple[list[Load], tuple[bool, float]] | None:
        """The loads, and the stage's claim to that many layers: it streams only once the others are full."""
        members = range(stage * replicas, (stage + 1) * replicas)
        found = [lightest(technique, team, rank, Load(needs, rows, stage, count)) for rank in members]
        if len(loads := [load for load in found if load]) < replicas:
            return None
        costs = [_cost(technique, team.speeds[n], x, team.usual_length) for n, x in zip(members, loads, strict=True)]
        return loads, (any(load.needs.derived.streamed for load in loads), 1 / sum(1 / cost for cost in costs))

    counts = list(layers) or ([1] * technique.stages if technique.stages > 1 else [needs.layers])
    while sum(counts) < needs.layers:
        takers = [(one[1], stage) for stage, count in enumerate(counts) if (one := stage_with(stage, count + 1))]
        if not takers:
            return None
        counts[min(takers)[1]] += 1
    stages = [one for stage, count in enumerate(counts) if (one := stage_with(stage, count))]
    if len(stages) < len(counts):
        return None
    loads = [load for own, _ in stages for load in own]
    return Way(technique, team, loads, counts if counts[1:] else [], estimate.step_seconds(technique, team, loads))


def arrange(technique: Plain, needs: ModelProfile, team: Team) -> Way | None:
    """The fastest micro-batches and savers that fit on the devices. The host may still be too small for them."""
    cfg, length = technique.cfg, team.usual_length
    most = memory_plan.useful_rows(technique, needs, team.ranks, length, team.rooms[0].kind)
    most = max(1, min(most, -(-cfg.batch_size * technique.stages // len(team.members))))
    asked = technique.rows_asked()
    sizes = [min(asked, cfg.batch_size)] if asked else sorted({most, *(2**n for n in range(most.bit_length()))})
    found: list[Way] = []
    if not technique.whole_model:
        for rows in sizes:
            if not (way := in_lockstep(technique, needs, team, rows, technique.layers_asked())):
                break
            found.append(way)
    else:
        by_rank = [
            [load for rows in sizes if (load := lightest(technique, team, rank, Load(needs, rows)))]
            for rank in range(len(team.members))
        ]
        if not all(by_rank):
            return None
        fastest = [
            min(own, key=lambda load: _cost(technique, speeds, load, length))  # noqa: B023
            for own, speeds in zip(by_rank, team.speeds, strict=True)
        ]
        for loads in (fastest, [own[0] for own in by_rank]):  # the smallest leave the least on the host
            found.append(Way(technique, team, loads, [], estimate.step_seconds(technique, team, loads)))
    return min(found, key=lambda way: (way.host_shortfall, way.seconds), default=None)


def _techniques(technique: Plain, needs: ModelProfile, team: Team) -> Iterator[Plain]:
    """The one that the flags name, and then those that only add flags to the user's."""
    cfg = technique.cfg
    yield technique
    for _, _, values in () if cfg.forbids_a_split else offers(needs, team.rooms):
        new = {name: value for name, value in values.items() if getattr(cfg, name) != value}
        if new and not cfg.given(new):
            words = tuple(spelling(name) + ("" if value is True else f" {value}") for name, value in new.items())
            with suppress(UserError):  # Config knows what combines, and a technique what these ranks allow
                other = technique_for(replace(cfg, **new))
                other.chosen = words
                other.check(team.ranks)
                other.check_model(needs)
                other.shares(team.ranks, team.workers)
                yield other


def _teams(cfg: Config, team: Team) -> list[Team]:
    """All the ranks, and then only the largest or the fastest of them, unless a flag counts on all."""
    size, rooms, speeds = len(team.members), team.rooms, team.speeds
    if cfg.technique or cfg.shares not in ("auto", "equal") or len({room.pc for room in rooms}) > 1:
        return [team]
    by_memory = sorted(range(size), key=lambda n: (-rooms[n].budget, -speeds[n].products))
    by_speed = sorted(range(size), key=lambda n: (-speeds[n].products, -rooms[n].budget))
    fewer = dict.fromkeys(tuple(sorted(order[:count])) for count in range(1, size) for order in (by_speed, by_memory))
    return [team, *(team.only(members, rooms[0].kind == "cpu" and not cfg.memory_gb) for members in fewer)]


def fitting_the_devices(technique: Plain, needs: ModelProfile, team: Team) -> Iterator[Way]:
    for some in _teams(technique.cfg, team):
        for each in _techniques(technique, needs, some):
            if way := arrange(each, needs, some):
                yield replace(way, left_out=tuple(n for n in team.members if n not in some.members))


def weight(way: Way) -> float:
    """The way with the least of this is taken."""
    return way.seconds * (WORTH_A_RESTART if way.left_out else 1)
