"""The memory plan: what each rank will need, the micro-batch size that fits, and where to cut a pipeline."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

import model
import technique
from config import Config, technique_flags
from control import Ranks
from errors import UserError
from loss import chunk_rows, fused_rows
from planning.needs import Needs
from runtime import console, hardware
from runtime.console import size
from runtime.memory import free_host_memory, free_memory, host_memory_in_use, memory_in_use

HEADROOM = 1.10  # for the plan's own error, and an allocator's gaps
HEAP_GAPS = 1.35  # on a CPU the freed activations stay in the heap, which cannot reuse all of them; measured
ENOUGH_TOKENS = {"cpu": 1024, "mps": 4096, "cuda": 16384}  # a larger micro-batch is no faster
LIBRARIES = {"cpu": 2**26, "mps": 2**26, "cuda": 2**29}  # bytes of work space, and NCCL's buffers
FOUR_BITS = 0.5625  # bytes a weight, with a scale for every 64


@dataclass(frozen=True)
class Room:
    """One rank's memory, in bytes."""

    kind: str  # of device
    budget: int
    base: int  # taken before the model comes
    host: int  # its part of what is free on the PC
    ranks: int  # how many there are in all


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


def memory(cfg: Config, needs: Needs, rows: int, room: Room, stage: int = 0, layers: int = 0) -> dict[str, int]:
    """One rank's peak, by part, with micro-batches of `rows`. A pipeline's rank has `layers` of the blocks."""
    way, head, mixed = technique.of(cfg), needs.vocab * needs.width, needs.bytes_per_number == 2
    first, last, portion = stage == 0, stage == way.stages - 1, (layers or needs.layers) / needs.layers
    outside = needs.outside if first and last else needs.embedding if first else head if last else 0
    held = outside + portion * (needs.parameters - needs.outside)
    trainable = portion * needs.trainable if cfg.lora else held
    weights = 4 * trainable + (held - trainable) * needs.frozen_bytes
    if cfg.quantize:
        weights -= needs.linear * (needs.frozen_bytes - FOUR_BITS)

    tokens = rows * needs.length
    block = (rows * needs.saved_per_row + (needs.saved_once if way.keeps_weight_copies else 0)) / needs.layers
    # A stage holds a micro-batch for itself and for each stage after it.
    blocks_held = (way.stages - stage) * portion * needs.layers
    saved = blocks_held * tokens * needs.width * 4 + block if cfg.activation_checkpointing else blocks_held * block
    table_gradient = 0 if cfg.lora else 4 * head
    logits = logit_bytes(cfg, needs, tokens, torch.device(room.kind)) if last else 0
    in_loss = table_gradient + logits + (4 * head if mixed else 0) + 8 * tokens * needs.width if last else 0
    # Backward ends with the embedding's gradient, which a tied head's still waits for.
    tables = [table_gradient for holds_one in (first, last) if holds_one]
    in_backward = saved + max(tables, default=0) + block / 2
    parts = {
        "weights": weights,
        "gradients": 4 * trainable,
        "optimizer": 8 * trainable - 4 * portion * needs.muon,
        "activations": max(saved + in_loss, in_backward, sum(tables)),
        "runtime": room.base,
    }
    if cfg.eval_only:
        parts |= {"gradients": 0, "optimizer": 0, "activations": block + logits}
    if room.kind == "cpu":
        parts["activations"] *= HEAP_GAPS
    parts |= changed_by_technique(cfg, needs, rows, room, parts)
    return {name: int(count) for name, count in parts.items()}


def logit_bytes(cfg: Config, needs: Needs, tokens: int, device: torch.device) -> int:
    if cfg.compile and not cfg.eval_only:
        return min(tokens, fused_rows(device, needs.vocab)) * needs.vocab * needs.bytes_per_number
    each = 10 if needs.bytes_per_number == 2 else 4 if device.type == "cpu" else 8  # with the copies that softmax makes
    return min(tokens, chunk_rows(device, needs.vocab)) * needs.vocab * each


def changed_by_technique(cfg: Config, needs: Needs, rows: int, room: Room, parts: dict[str, float]) -> dict[str, float]:
    return technique.of(cfg).memory(needs, rows, room, parts)


def optimizer_bytes(needs: Needs) -> int:
    return needs.optimizer_bytes


def merge_bytes(cfg: Config, needs: Needs) -> int:
    """On rank 0's host, at every finish or stop: LoRA is merged into a fresh copy of the whole base."""
    each = 4 if needs.parameters <= model.MERGE_IN_FP32 else needs.stored_bytes
    return each * needs.parameters if cfg.lora and not cfg.eval_only else 0


def cut(cfg: Config, needs: Needs, rows: int, rooms: list[Room]) -> list[int]:
    return technique.of(cfg).cut(needs, rows, rooms)


def demand(cfg: Config, needs: Needs, rows: int, rooms: list[Room], rank: int, layers: list[int]) -> dict[str, int]:
    stage = rank * len(layers) // len(rooms)
    return memory(cfg, needs, rows, rooms[rank], stage, layers[stage] if layers else 0)


def by_tokens(cfg: Config, needs: Needs) -> bool:
    """Not if the user has counted in rows."""
    return needs.packed and not cfg.micro_batch_size and technique.of(cfg).fills_by_tokens


def fit(cfg: Config, needs: Needs, ranks: Ranks, usual_length: float) -> Plan:
    """This rank's micro-batch size, from a budget: WSL2 and unified memory swap instead of raising an error."""
    device, way = ranks.device, technique.of(cfg)
    ranks.peers.gather()  # ranks that share memory look at it together
    in_use = memory_in_use(device)
    budget = int(cfg.memory_gb * 2**30) if cfg.memory_gb else free_memory(device) + in_use
    base = in_use + LIBRARIES[device.type]
    host = free_host_memory() // hardware.local_size()
    rooms = [Room(*room) for room in ranks.peers.gather([device.type, max(1, budget), base, host, ranks.size])]

    def fits(settings: Config, facts: Needs, rows: int, who: list[int], layers: list[int] | None = None) -> bool:
        layers = layers or cut(settings, facts, rows, rooms)
        totals = {rank: sum(demand(settings, facts, rows, rooms, rank, layers).values()) for rank in who}
        return all(HEADROOM * total <= rooms[rank].budget for rank, total in totals.items())

    everyone = list(range(ranks.size))
    useful = int(ENOUGH_TOKENS[device.type] / usual_length)
    if by_tokens(cfg, needs):  # a planned row then holds several conversations
        useful = math.ceil(ENOUGH_TOKENS[device.type] / needs.length)
    useful = min(useful, way.most_rows(ranks))
    cfg = replace(cfg, micro_batch_size=way.rows_asked())
    together = [ranks.rank] if way.whole_model else everyone
    largest = next((rows for rows in range(useful, 1, -1) if fits(cfg, needs, rows, together)), 1)
    rows, layers = min(cfg.micro_batch_size or largest, cfg.batch_size), []
    if not way.whole_model:  # the ranks compute in lockstep, and each PC may have flags of its own
        rows = min(ranks.peers.gather(rows))
        layers = ranks.peers.gather(cut(cfg, needs, rows, rooms))[0]
    advice = None
    if not fits(cfg, needs, rows, [ranks.rank], layers):
        ways = (
            flags
            for flags, settings, facts in savings(cfg, needs, rooms)
            if fits(settings, facts, 1, everyone) and technique.of(settings).host_memory(facts, ranks.size) <= host
        )
        advice = f"it would fit with {fix}" if (fix := next(ways, "")) else "no flag makes it fit; try a smaller model"
    if (needed := way.host_memory(needs, ranks.size)) > host:
        console.warn(f"each rank needs {size(needed)} of host memory beside its device, and {size(host)} is free")
    parts = demand(cfg, needs, rows, rooms, ranks.rank, layers)
    if ranks.rank == 0 and (needed := merge_bytes(cfg, needs)) > (free := host * hardware.local_size()):
        console.warn(
            f"merging LoRA into model/ needs {size(needed)} of host memory, and {size(free)} is free; "
            "the checkpoint and adapter/ are written first"
        )
    tokens = rows * needs.length if by_tokens(cfg, needs) else 0
    if not way.whole_model:  # so if one counts in rows, all do
        tokens = min(ranks.peers.gather(tokens))
    host = host_memory(cfg, needs, ranks, parts)
    return Plan(rows, not cfg.micro_batch_size, parts, budget, advice, host, layers, tokens)


def host_memory(cfg: Config, needs: Needs, ranks: Ranks, parts: dict[str, int]) -> int:
    way, loading = technique.of(cfg), parts["weights"]
    if not way.whole_model:  # a PC's first rank loads all of it, beside its own part
        whole = 4 * needs.trainable + (needs.parameters - needs.trainable) * needs.frozen_bytes
        loading = (whole if ranks.peers.local_rank == 0 else 0) + (loading if ranks.device.type == "cpu" else 0)
    merging = merge_bytes(cfg, needs) if ranks.rank == 0 or way.own_data else 0
    if ranks.device.type == "cpu":
        return max(sum(parts.values()) + merging, parts["runtime"] + loading)
    return host_memory_in_use() + max(loading, merging) + way.host_memory(needs, ranks.size)


def savings(cfg: Config, needs: Needs, rooms: list[Room]) -> list[tuple[str, Config, Needs]]:
    """Ways to need less memory, cheapest first: those that keep the result, then those that change it."""
    small = ["--micro-batch-size auto"] if cfg.micro_batch_size else []
    ways = [(small + flags, settings, needs) for flags, settings in splits(cfg, needs, rooms)]
    flags, settings, facts = small, cfg, needs
    if not cfg.from_scratch and not cfg.lora:
        adapters = 16 * needs.lora_sides
        facts = replace(needs, parameters=needs.parameters + adapters, trainable=adapters, muon=0, saved_once=0)
        flags, settings = [*small, "--lora 16"], replace(cfg, lora=16)
        ways += [(flags + more, split, facts) for more, split in splits(settings, facts, rooms)]
    if settings.lora and not cfg.quantize and technique.of(cfg).whole_model:
        ways.append(([*flags, "--quantize 4bit"], replace(settings, quantize="4bit"), facts))
    flags, settings, facts = ways[-1]
    for length in (n for n in (2048, 1024, 512, 256, 128) if n < needs.length):
        shorter = replace(facts, length=length, saved_per_row=facts.saved_per_row * length // needs.length)
        ways.append(([*flags, f"--seq-len {length}"], settings, shorter))
    return [
        (" ".join(flags + extra), replace(settings, activation_checkpointing=True) if extra else settings, facts)
        for flags, settings, facts in ways
        for extra in ([], ["--activation-checkpointing"])
    ]


def splits(cfg: Config, needs: Needs, rooms: list[Room]) -> list[tuple[list[str], Config]]:
    """No split at all, then those that these ranks and flags allow."""
    offers: list[tuple[int, str, dict[str, Any]]] = [(0, "", {})]
    for name in technique_flags().values():
        with suppress(ModuleNotFoundError):  # techniques/ may have been deleted
            offers += technique.named(name).Technique.savings(needs, rooms)
    found = []
    for _, flags, changes in sorted(offers, key=lambda offer: offer[0]):
        with suppress(UserError):  # config.py knows what combines
            found.append((flags.split(), replace(cfg, **changes)))
    return found


def shortfall(cfg: Config, rank: int, plan: Plan) -> str:
    why = " (DDP does not pool memory: every rank holds the whole model)" if technique.of(cfg).whole_model else ""
    needed = size(HEADROOM * sum(plan.parts.values()))
    return f"rank {rank} needs {needed} with headroom and has {size(plan.budget)}{why}; {plan.advice}"


def refuse_if_too_large(cfg: Config, plans: list[Plan]) -> None:
    for rank, plan in enumerate(plans):
        if plan.advice and plan.chosen:
            raise UserError(f"{shortfall(cfg, rank, plan)}; --micro-batch-size 1 tries it all the same")
        if plan.advice:
            console.warn(shortfall(cfg, rank, plan))


def disk_bytes(cfg: Config, needs: Needs, workers: int) -> tuple[int, int]:
    """Of one checkpoint, and of the exported model."""
    small_files = 2**17 + 100 * needs.vocab  # mostly the tokenizer
    each = 2 if cfg.lora and needs.parameters > model.MERGE_IN_FP32 else 4
    state = technique.of(cfg).saved_state(needs, workers)
    return 4 * needs.trainable + state + 2**17, each * needs.parameters + small_files
