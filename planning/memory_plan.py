"""The memory plan: what each rank will need, the micro-batch size that fits, and where to cut a pipeline."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from config import Config
from control import Ranks
from errors import UserError
from modeling import building
from planning import pace, peak_memory
from planning.estimate import fills_by_tokens
from planning.peak_memory import HEADROOM, memory
from planning.records import SAVERS, MemoryBudget, ModelProfile, Plan
from planning.technique_choice import offers, technique_for
from system import console, hardware, launcher, restart
from system.console import size
from system.memory import free_host_memory, free_memory, host_memory_in_use, memory_in_use
from technique import Plain

ENOUGH_TOKENS = {"cpu": 1024, "mps": 4096, "cuda": 16384}  # a larger micro-batch is no faster
SMALL_CHUNKS = (1024, 512, 256, 128)  # rows of the loss; with fewer, reading the head takes longer than the product
LIBRARIES = {"cpu": 2**26, "mps": 2**26, "cuda": 2**29}  # bytes of work space, and NCCL's buffers


def place(rooms: list[MemoryBudget], rank: int, layers: list[int]) -> tuple[int, int]:
    """A rank's stage and its layers, if there is a pipeline."""
    stage = rank * len(layers) // len(rooms)
    return stage, layers[stage] if layers else 0


def demand(
    technique: Plain, needs: ModelProfile, rows: int, rooms: list[MemoryBudget], rank: int, layers: list[int]
) -> dict[str, int]:
    return memory(technique, needs, rows, rooms[rank], *place(rooms, rank, layers))


def fits(
    technique: Plain,
    needs: ModelProfile,
    rows: int,
    rooms: list[MemoryBudget],
    who: Iterable[int],
    layers: list[int] | None = None,
) -> bool:
    layers = layers or technique.cut(needs, rows, rooms)
    totals = {rank: sum(demand(technique, needs, rows, rooms, rank, layers).values()) for rank in who}
    return all(HEADROOM * total <= rooms[rank].budget for rank, total in totals.items())


def host_holds(technique: Plain, needs: ModelProfile, rows: int, rooms: list[MemoryBudget]) -> bool:
    layers = technique.cut(needs, rows, rooms)
    return all(
        peak_memory.kept_on_host(technique, needs, rows, len(rooms), *place(rooms, rank, layers)) <= room.host
        for rank, room in enumerate(rooms)
    )


def _savers(technique: Plain, needs: ModelProfile) -> Iterator[ModelProfile]:
    """The ways to save memory on a card that need no flag, from the one that costs the least time."""
    may_stay = bool(needs.frozen_embedding) and technique.lets_embedding_stay_on_host
    for inputs in (False, True) if technique.cfg.activation_checkpointing else (False,):
        for rows in (0, *SMALL_CHUNKS):
            for embedding in (False, True) if may_stay else (False,):
                yield needs.saving(inputs_on_host=inputs, embedding_on_host=embedding, loss_rows=rows)


def with_savers(
    technique: Plain, needs: ModelProfile, rows: int, rooms: list[MemoryBudget], who: Iterable[int]
) -> ModelProfile:
    """The profile with the cheapest savers that make it fit. It has none if it fits as it is, or if none will do."""
    if rooms[0].kind != "cuda" or fits(technique, needs, rows, rooms, who):
        return needs
    candidates = list(_savers(technique, needs))
    if not fits(technique, candidates[-1], rows, rooms, who):  # cutting a pipeline for each of them would take seconds
        return needs
    fitting = (
        each
        for each in candidates
        if fits(technique, each, rows, rooms, who) and host_holds(technique, each, rows, rooms)
    )
    return next(fitting, needs)


def can_run(technique: Plain, needs: ModelProfile, rooms: list[MemoryBudget], rows: int = 1) -> bool:
    needs = with_savers(technique, needs, rows, rooms, everyone := range(len(rooms)))
    return fits(technique, needs, rows, rooms, everyone) and host_holds(technique, needs, rows, rooms)


def budgets(technique: Plain, needs: ModelProfile, ranks: Ranks, limit: int | None = None) -> list[MemoryBudget]:
    """What every rank has now. It is planned for, since WSL2 and unified memory swap instead of raising an error."""
    device, speed = ranks.device, pace.speed_among(ranks, needs) if technique.cuts_by_speed else 1.0
    ranks.peers.gather()  # ranks that share memory look at it together
    in_use = memory_in_use(device)
    budget = int(given * 2**30) if (given := own_gigabytes(technique.cfg, ranks)) else free_memory(device) + in_use
    host = free_host_memory() // hardware.local_size()
    base = in_use + LIBRARIES[device.type]
    if limit is not None:  # on what the plan may add to the runtime
        budget = min(budget, math.ceil(HEADROOM * (base + limit)))
    mine = [device.type, max(1, budget), base, host, ranks.size, speed, ranks.peers.node]
    return [MemoryBudget(*room) for room in ranks.peers.gather(mine)]


def fit(technique: Plain, needs: ModelProfile, ranks: Ranks, usual_length: float, limit: int | None = None) -> Plan:
    """This rank's plan, for the memory that it has now."""
    rooms = budgets(technique, needs, ranks, limit)
    plan, host = choose(technique, needs, ranks, usual_length, rooms), rooms[ranks.rank].host
    if ranks.device.type != "cpu" and (needed := plan.host - host_memory_in_use()) > host:
        console.warn(f"rank {ranks.rank} needs {size(needed)} of host memory beside its device; {size(host)} is free")
    return plan


def own_gigabytes(cfg: Config, ranks: Ranks) -> float | None:
    if not isinstance(cfg.memory_gb, tuple):
        return cfg.memory_gb
    if len(by_rank := restart.of_those_left(cfg.memory_gb)) == ranks.size:
        return by_rank[ranks.rank]
    if len(cfg.memory_gb) == hardware.local_size():
        return cfg.memory_gb[ranks.peers.local_rank]
    raise UserError(
        f"--memory-gb has {len(cfg.memory_gb)} numbers; give one, or one for each of the {ranks.size} ranks"
    )


def useful_rows(technique: Plain, needs: ModelProfile, ranks: Ranks, usual_length: float, kind: str) -> int:
    """The rows beyond which a micro-batch is no faster."""
    useful = int(ENOUGH_TOKENS[kind] / usual_length)
    if fills_by_tokens(technique, needs) and not technique.cfg.micro_batch_size:
        # Each micro-batch computes the common prefix again, so that should be no more than a tenth of it.
        enough = max(ENOUGH_TOKENS[kind], 10 * needs.sharing.between * usual_length)
        useful = math.ceil(min(enough, needs.sharing.step_tokens or enough) / needs.length)
    return min(useful, technique.most_rows(ranks))


def choose(technique: Plain, needs: ModelProfile, ranks: Ranks, usual_length: float, rooms: list[MemoryBudget]) -> Plan:
    """This rank's plan for the flags as they are. If it does not fit, choice.py looks further."""
    cfg, room, asked = technique.cfg, rooms[ranks.rank], technique.rows_asked()
    by_tokens, useful = fills_by_tokens(technique, needs), useful_rows(technique, needs, ranks, usual_length, room.kind)
    together = [ranks.rank] if technique.whole_model else range(ranks.size)
    largest = next((rows for rows in range(useful, 1, -1) if fits(technique, needs, rows, rooms, together)), 1)
    rows, layers = min(asked or largest, cfg.batch_size), []
    if not technique.whole_model:  # the ranks compute in lockstep, and each PC may have flags of its own
        rows = min(ranks.peers.gather(rows))
    placed = with_savers(technique, needs, rows, rooms, together)
    if not technique.whole_model:
        layers = ranks.peers.gather(technique.cut(placed, rows, rooms))[0]
    advice = None if fits(technique, placed, rows, rooms, [ranks.rank], layers) else "it does not fit"
    parts = demand(technique, placed, rows, rooms, ranks.rank, layers)
    tokens = rows * needs.length if by_tokens else 0
    if not technique.whole_model:  # so if one counts in rows, all do
        tokens = min(ranks.peers.gather(tokens))
    kept = peak_memory.kept_on_host(technique, placed, rows, ranks.size, *place(rooms, ranks.rank, layers))
    host = host_memory(technique, needs, ranks, parts, kept)
    savers = {name: getattr(placed.derived, name) for name in SAVERS}
    return Plan(rows, not asked, parts, room.budget, advice, host, layers, tokens, **savers)


def host_memory(
    technique: Plain, needs: ModelProfile, ranks: Ranks, parts: dict[str, int], kept: int | None = None
) -> int:
    """A rank's peak on the host. `kept` is what stays there all through training."""
    cfg = technique.cfg
    drawn = 4 * needs.parameters if cfg.from_scratch and technique.whole_model else 0  # new weights begin on the host
    passing = peak_memory.in_passing(cfg, needs) if ranks.rank == 0 or technique.own_data else 4 * needs.largest
    if ranks.device.type == "cpu":
        return max(sum(parts.values()), sum(parts.values()) - parts["activations"] + passing)
    return (
        host_memory_in_use()
        + max(drawn, passing)
        + (technique.host_memory(needs, ranks.size) if kept is None else kept)
    )


def with_adapters(needs: ModelProfile, adapters: int, lora: bool) -> ModelProfile:
    base = needs.parameters - (needs.trainable if lora else 0)
    table = needs.frozen_embedding if lora else 0 if needs.tied else needs.vocab * needs.width
    frozen: dict[str, Any] = {"muon": 0, "saved_once": 0, "trained_bytes": 4, "frozen_embedding": table}
    return replace(
        needs, parameters=base + adapters, trainable=adapters, can_stream=needs.can_stream or not lora, **frozen
    )


def splits(cfg: Config, needs: ModelProfile, rooms: list[MemoryBudget]) -> list[tuple[list[str], Config]]:
    """No split at all, then those that these ranks and flags allow."""
    found: list[tuple[list[str], Config]] = [([], cfg)]
    for _, flags, values in offers(needs, rooms):
        with suppress(UserError):  # Config knows what combines, and a technique what this torch can do
            found.append((flags.split(), technique_for(replace(cfg, **values)).cfg))
    return found


def shortfall(technique: Plain, rank: int, plan: Plan) -> str:
    why = " (DDP does not pool memory: every rank holds the whole model)" if technique.whole_model else ""
    needed = size(HEADROOM * sum(plan.parts.values()))
    return f"rank {rank} needs {needed} with headroom and has {size(plan.budget)}{why}; {plan.advice}"


def refuse_if_too_large(technique: Plain, plans: list[Plan], command: str = "") -> None:
    for rank, plan in enumerate(plans):
        if plan.advice and plan.chosen:
            launcher.mark(launcher.Mark.TOO_LARGE)
            paste = f"; the command that fits is: {command}" if command else ""
            raise UserError(f"{shortfall(technique, rank, plan)}; --micro-batch-size 1 tries it all the same{paste}")
        if plan.advice:
            console.warn(shortfall(technique, rank, plan))


def disk_bytes(technique: Plain, needs: ModelProfile, workers: int) -> tuple[int, int]:
    """The size of one checkpoint, and that of the exported model."""
    cfg = technique.cfg
    small_files = 2**17 + 100 * needs.vocab  # mostly the tokenizer
    each = 2 if cfg.lora and needs.parameters > building.MERGE_IN_FP32 else 4
    state = technique.saved_state(needs, workers)
    exported = 4 * needs.trainable if cfg.skip_merge else min(each, needs.trained_bytes) * needs.parameters
    return needs.trained_bytes * needs.trainable + state + 2**17, exported + small_files
