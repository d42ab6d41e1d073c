"""The memory plan: what each rank will need, the micro-batch size that fits, and where to cut a pipeline."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import model
import technique
from config import Config, technique_flags
from control import Ranks
from errors import UserError
from planning import pace, peak
from planning.needs import Needs
from planning.peak import FOUR_BITS as FOUR_BITS
from planning.peak import HEADROOM as HEADROOM
from planning.peak import HEAP_GAPS as HEAP_GAPS
from planning.peak import Room as Room
from planning.peak import changed_by_technique as changed_by_technique
from planning.peak import memory as memory
from runtime import console, hardware, launcher
from runtime.console import size
from runtime.memory import free_host_memory, free_memory, host_memory_in_use, memory_in_use

ENOUGH_TOKENS = {"cpu": 1024, "mps": 4096, "cuda": 16384}  # a larger micro-batch is no faster
LIBRARIES = {"cpu": 2**26, "mps": 2**26, "cuda": 2**29}  # bytes of work space, and NCCL's buffers


@dataclass(frozen=True)
class Plan:
    micro_batch_size: int
    chosen: bool  # by the plan, not by the user
    parts: dict[str, int]  # bytes
    budget: int
    advice: str | None  # if it does not fit
    host: int  # bytes of host memory
    layers: list[int]  # of each pipeline stage
    tokens: int = 0  # of a micro-batch, where conversations fill it by tokens
    inputs_on_host: bool = False  # those that activation checkpointing keeps


def optimizer_bytes(needs: Needs) -> int:
    return needs.optimizer_bytes


def cut(cfg: Config, needs: Needs, rows: int, rooms: list[Room]) -> list[int]:
    return technique.of(cfg).cut(needs, rows, rooms)


def place(rooms: list[Room], rank: int, layers: list[int]) -> tuple[int, int]:
    """A rank's stage and its layers, if there is a pipeline."""
    stage = rank * len(layers) // len(rooms)
    return stage, layers[stage] if layers else 0


def demand(cfg: Config, needs: Needs, rows: int, rooms: list[Room], rank: int, layers: list[int]) -> dict[str, int]:
    return memory(cfg, needs, rows, rooms[rank], *place(rooms, rank, layers))


def fits(cfg: Config, needs: Needs, rows: int, rooms: list[Room], who: Iterable[int], layers: Any = None) -> bool:
    layers = layers or cut(cfg, needs, rows, rooms)
    totals = {rank: sum(demand(cfg, needs, rows, rooms, rank, layers).values()) for rank in who}
    return all(HEADROOM * total <= rooms[rank].budget for rank, total in totals.items())


def host_holds(cfg: Config, needs: Needs, rows: int, rooms: list[Room]) -> bool:
    layers = cut(cfg, needs, rows, rooms)
    return all(
        peak.kept_on_host(cfg, needs, rows, len(rooms), *place(rooms, rank, layers)) <= room.host
        for rank, room in enumerate(rooms)
    )


def with_inputs_placed(cfg: Config, needs: Needs, rows: int, rooms: list[Room], who: Iterable[int]) -> Config:
    """The checkpointed inputs go to the host only if that is what makes it fit, since the trip takes time."""
    if not cfg.activation_checkpointing or rooms[0].kind != "cuda" or fits(cfg, needs, rows, rooms, who):
        return cfg
    moved = replace(cfg, inputs_on_host=True)
    return moved if fits(moved, needs, rows, rooms, who) and host_holds(moved, needs, rows, rooms) else cfg


def can_run(cfg: Config, needs: Needs, rooms: list[Room], rows: int = 1) -> bool:
    cfg = with_inputs_placed(cfg, needs, rows, rooms, everyone := range(len(rooms)))
    return fits(cfg, needs, rows, rooms, everyone) and host_holds(cfg, needs, rows, rooms)


def by_tokens(cfg: Config, needs: Needs) -> bool:
    """Not if the user has counted in rows."""
    return needs.packed and not cfg.micro_batch_size and technique.of(cfg).fills_by_tokens


def fit(cfg: Config, needs: Needs, ranks: Ranks, usual_length: float) -> Plan:
    """This rank's micro-batch size, from a budget: WSL2 and unified memory swap instead of raising an error."""
    device, speed = ranks.device, pace.relative_speed(cfg, needs, ranks)
    ranks.peers.gather()  # ranks that share memory look at it together
    in_use = memory_in_use(device)
    budget = int(given * 2**30) if (given := own_gigabytes(cfg, ranks)) else free_memory(device) + in_use
    host = free_host_memory() // hardware.local_size()
    mine = [device.type, max(1, budget), in_use + LIBRARIES[device.type], host, ranks.size, speed]
    plan = choose(cfg, needs, ranks, usual_length, [Room(*room) for room in ranks.peers.gather(mine)])
    if device.type != "cpu" and (needed := plan.host - host_memory_in_use()) > host:
        console.warn(f"rank {ranks.rank} needs {size(needed)} of host memory beside its device; {size(host)} is free")
    return plan


def own_gigabytes(cfg: Config, ranks: Ranks) -> float | None:
    if not isinstance(cfg.memory_gb, tuple):
        return cfg.memory_gb
    if len(cfg.memory_gb) == ranks.size:
        return cfg.memory_gb[ranks.rank]
    if len(cfg.memory_gb) == hardware.local_size():
        return cfg.memory_gb[ranks.peers.local_rank]
    raise UserError(
        f"--memory-gb has {len(cfg.memory_gb)} numbers; give one, or one for each of the {ranks.size} ranks"
    )


def choose(cfg: Config, needs: Needs, ranks: Ranks, usual_length: float, rooms: list[Room]) -> Plan:
    way, room = technique.of(cfg), rooms[ranks.rank]
    useful = int(ENOUGH_TOKENS[room.kind] / usual_length)
    if by_tokens(cfg, needs):  # a planned row then holds several conversations
        useful = math.ceil(ENOUGH_TOKENS[room.kind] / needs.length)
    useful = min(useful, way.most_rows(ranks))
    together = [ranks.rank] if way.whole_model else range(ranks.size)
    asked = way.rows_asked()
    cfg = replace(cfg, micro_batch_size=asked)
    largest = next((rows for rows in range(useful, 1, -1) if fits(cfg, needs, rows, rooms, together)), 1)
    rows, layers = min(asked or largest, cfg.batch_size), []
    if not way.whole_model:  # the ranks compute in lockstep, and each PC may have flags of its own
        rows = min(ranks.peers.gather(rows))
    placed = with_inputs_placed(cfg, needs, rows, rooms, together)
    if not way.whole_model:
        layers = ranks.peers.gather(cut(placed, needs, rows, rooms))[0]
    advice = None if fits(placed, needs, rows, rooms, [ranks.rank], layers) else advise(cfg, needs, rooms)
    parts = demand(placed, needs, rows, rooms, ranks.rank, layers)
    tokens = rows * needs.length if by_tokens(cfg, needs) else 0
    if not way.whole_model:  # so if one counts in rows, all do
        tokens = min(ranks.peers.gather(tokens))
    kept = peak.kept_on_host(placed, needs, rows, ranks.size, *place(rooms, ranks.rank, layers))
    host = host_memory(cfg, needs, ranks, parts, kept)
    return Plan(rows, not asked, parts, room.budget, advice, host, layers, tokens, placed.inputs_on_host)


def advise(cfg: Config, needs: Needs, rooms: list[Room]) -> str:
    ways = (flags for flags, settings, facts in savings(cfg, needs, rooms) if can_run(settings, facts, rooms))
    return f"it would fit with {fix}" if (fix := next(ways, "")) else "no flag makes it fit; try a smaller model"


def host_memory(cfg: Config, needs: Needs, ranks: Ranks, parts: dict[str, int], kept: int | None = None) -> int:
    """A rank's peak on the host. `kept` is what stays there all through training."""
    way = technique.of(cfg)
    drawn = 4 * needs.parameters if cfg.from_scratch and way.whole_model else 0  # new weights begin on the host
    passing = peak.in_passing(cfg, needs) if ranks.rank == 0 or way.own_data else 4 * needs.largest
    if ranks.device.type == "cpu":
        return max(sum(parts.values()), sum(parts.values()) - parts["activations"] + passing)
    return host_memory_in_use() + max(drawn, passing) + (way.host_memory(needs, ranks.size) if kept is None else kept)


def with_adapters(needs: Needs, adapters: int, lora: bool) -> Needs:
    base = needs.parameters - (needs.trainable if lora else 0)
    return replace(needs, parameters=base + adapters, trainable=adapters, muon=0, saved_once=0, trained_bytes=4)


def changes(cfg: Config, needs: Needs, rooms: list[Room]) -> Iterator[tuple[list[str], Config, Needs]]:
    """The run as it is, and then ever further from it. Each step but --lean builds on the one before."""
    flags = ["--micro-batch-size auto"] if cfg.micro_batch_size else []
    yield flags, cfg, needs
    if needs.bf16 and rooms[0].kind == "cuda" and not cfg.lean:
        with suppress(UserError):  # config.py knows what combines
            yield [*flags, "--lean"], replace(cfg, lean=True), replace(needs, trained_bytes=2, saved_once=0)
    if not cfg.from_scratch and not cfg.lora:
        flags, needs = [*flags, "--lora 16"], with_adapters(needs, 16 * needs.lora_sides, lora=False)
        flags, cfg = flags + ["(in place of --lean)"] * cfg.lean, replace(cfg, lora=16, lean=False)
        yield flags, cfg, needs
    if cfg.lora and not cfg.quantize:
        flags, cfg = [*flags, "--quantize 4bit"], replace(cfg, quantize="4bit")
        yield flags, cfg, needs
    if cfg.lora and cfg.base == cfg.model and "all" in cfg.lora_targets and needs.attention_sides:
        flags, needs = (
            [*flags, "--lora-targets attention"],
            with_adapters(needs, cfg.lora * needs.attention_sides, True),
        )
        yield flags, cfg, needs
    for length in (n for n in (2048, 1024, 512, 256, 128) if n * cfg.texts_in_a_row < needs.length):
        yield [*flags, f"--seq-len {length}"], cfg, needs.at_length(length * cfg.texts_in_a_row)


def savings(cfg: Config, needs: Needs, rooms: list[Room]) -> list[tuple[str, Config, Needs]]:
    """Ways to need less memory, cheapest first: those that keep the result, then those that change it."""
    return [
        (" ".join(flags + more + extra), replace(split, activation_checkpointing=True) if extra else split, facts)
        for flags, settings, facts in changes(cfg, needs, rooms)
        for more, split in splits(settings, facts, rooms)
        for extra in ([], ["--activation-checkpointing"])
    ]


def splits(cfg: Config, needs: Needs, rooms: list[Room]) -> list[tuple[list[str], Config]]:
    """No split at all, then those that these ranks and flags allow."""
    offers: list[tuple[int, str, dict[str, Any]]] = [(0, "", {})]
    for name in technique_flags().values():
        with suppress(ModuleNotFoundError):  # techniques/ may have been deleted
            offers += technique.named(name).Technique.savings(needs, rooms)
    found = []
    for _, flags, values in sorted(offers, key=lambda offer: offer[0]):
        with suppress(UserError):  # config.py knows what combines
            found.append((flags.split(), replace(cfg, **values)))
    return found


def shortfall(cfg: Config, rank: int, plan: Plan) -> str:
    why = " (DDP does not pool memory: every rank holds the whole model)" if technique.of(cfg).whole_model else ""
    needed = size(HEADROOM * sum(plan.parts.values()))
    return f"rank {rank} needs {needed} with headroom and has {size(plan.budget)}{why}; {plan.advice}"


def refuse_if_too_large(cfg: Config, plans: list[Plan]) -> None:
    for rank, plan in enumerate(plans):
        if plan.advice and plan.chosen:
            launcher.mark("too-large")
            raise UserError(f"{shortfall(cfg, rank, plan)}; --micro-batch-size 1 tries it all the same")
        if plan.advice:
            console.warn(shortfall(cfg, rank, plan))


def disk_bytes(cfg: Config, needs: Needs, workers: int) -> tuple[int, int]:
    """Of one checkpoint, and of the exported model."""
    small_files = 2**17 + 100 * needs.vocab  # mostly the tokenizer
    each = 2 if cfg.lora and needs.parameters > model.MERGE_IN_FP32 else 4
    state = technique.of(cfg).saved_state(needs, workers)
    exported = 4 * needs.trainable if cfg.skip_merge else min(each, needs.trained_bytes) * needs.parameters
    return needs.trained_bytes * needs.trainable + state + 2**17, exported + small_files
