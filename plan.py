"""The memory plan: what each rank will need, the micro-batch size that fits, and where to cut a pipeline."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

import console
import hardware
import model
from config import Config
from console import size
from control import Ranks
from errors import UserError
from loss import chunk_rows, fused_rows
from needs import Needs

HEADROOM = 1.10  # for the plan's own error, and an allocator's gaps
HEAP_GAPS = 1.35  # on a CPU the freed activations stay in the heap, which cannot reuse all of them; measured
ENOUGH_TOKENS = {"cpu": 1024, "mps": 4096, "cuda": 16384}  # a larger micro-batch is no faster
FOUR_BITS = 0.5625  # bytes a weight, with a scale for every 64
ROUND_SLICE = 2**23  # numbers of a round's change that are on the card at once
MICRO_BATCHES_A_STAGE = 4  # a pipeline idles while it fills and drains: with this many, under a fifth of the time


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
    stages, head, mixed = cfg.pipeline or 1, needs.vocab * needs.width, needs.bytes_per_number == 2
    first, last, portion = stage == 0, stage == stages - 1, (layers or needs.layers) / needs.layers
    outside = needs.outside if stages == 1 else first * needs.embedding + last * head
    held = outside + portion * (needs.parameters - needs.outside)
    trainable = portion * needs.trainable if cfg.lora else held
    weights = 4 * trainable + (held - trainable) * needs.frozen_bytes
    if cfg.quantize:
        weights -= needs.linear * (needs.frozen_bytes - FOUR_BITS)

    tokens = rows * needs.length
    block = (rows * needs.saved_per_row + needs.saved_once * (cfg.shard != "model")) / needs.layers
    kept = tokens * needs.width * 4 if cfg.activation_checkpointing else block
    # Under 1F1B, a stage holds a micro-batch for itself and for each stage after it.
    saved = (stages - stage) * portion * needs.layers * kept + block * cfg.activation_checkpointing
    table_gradient = 0 if cfg.lora else 4 * head
    logit_bytes = 10 if mixed else 4 if room.kind == "cpu" else 8  # with the copies that softmax makes
    logits = min(tokens, chunk_rows(torch.device(room.kind), needs.vocab)) * needs.vocab * logit_bytes
    if cfg.compile and not cfg.eval_only:
        logits = min(tokens, fused_rows(torch.device(room.kind), needs.vocab)) * needs.vocab * needs.bytes_per_number
    in_loss = last * (table_gradient + logits + 4 * head * mixed + 8 * tokens * needs.width)
    # Backward ends with the embedding's gradient, which a tied head's still waits for.
    in_backward = saved + (first or last) * table_gradient + block / 2
    parts = {
        "weights": weights,
        "gradients": 4 * trainable,
        "optimizer": 8 * trainable - 4 * portion * needs.muon,
        "activations": max(saved + in_loss, in_backward, (first + last) * table_gradient),
        "runtime": room.base,
    }
    if cfg.eval_only:
        parts |= {"gradients": 0, "optimizer": 0, "activations": block + last * logits}
    if room.kind == "cpu":
        parts["activations"] *= HEAP_GAPS
    parts |= changed_by_technique(cfg, needs, rows, room, parts)
    return {name: int(count) for name, count in parts.items()}


def changed_by_technique(cfg: Config, needs: Needs, rows: int, room: Room, parts: dict[str, float]) -> dict[str, float]:
    if cfg.shard == "optimizer":  # it deals out whole tensors
        largest = 8 * max(n * m for n, m in needs.shapes)
        return {"optimizer": min(parts["optimizer"], max(parts["optimizer"] / room.ranks, largest))}
    if cfg.shard == "model":
        on_device = 0 if cfg.offload and room.kind != "cpu" else 1 / room.ranks
        # The embedding and the head stay gathered, beside a block and the next; each passes through a buffer.
        gathered = needs.outside + 2 * (needs.parameters - needs.outside) / needs.layers
        return {name: on_device * parts[name] for name in ("weights", "gradients", "optimizer")} | {
            "gathered": gathered * (2 * needs.frozen_bytes if cfg.lora else 8)
        }
    if cfg.pipeline:  # a step's hidden states and their gradients
        return {"messages": 8 * math.ceil(cfg.batch_size * cfg.pipeline / room.ranks) * needs.length * needs.width}
    if cfg.compress != "none":  # PowerSGD's error buffers, or the 16-bit copies
        return {"compression": (4 if cfg.compress == "powersgd" else 2) * needs.trainable}
    more = {
        # A slice in bf16, and what checking it takes.
        "local steps": round_state(cfg, needs) if room.kind == "cpu" else 7 * ROUND_SLICE * bool(cfg.local_steps),
        "noise": noise_bytes(cfg, needs, room.ranks) if room.kind == "cpu" else 0,
        "per example": 4 * rows * needs.trainable * cfg.private,
    }
    return {name: count for name, count in more.items() if count}


def optimizer_bytes(needs: Needs) -> int:
    """AdamW keeps two fp32 numbers for each parameter, and Muon one."""
    return 8 * needs.trainable - 4 * needs.muon


def round_state(cfg: Config, needs: Needs) -> int:
    """On the host: the shared weights, the outer momentum, the round's change and its first optimizer state."""
    return 10 * needs.trainable + optimizer_bytes(needs) if cfg.local_steps else 0


def noise_bytes(cfg: Config, needs: Needs, ranks: int) -> int:
    """On the host: this rank's part of a step's noise. A federated client may be a single rank."""
    return 4 * needs.trainable // (1 if cfg.federated else ranks) if cfg.private else 0


def merge_bytes(cfg: Config, needs: Needs) -> int:
    """On rank 0's host, at every finish or stop: LoRA is merged into a fresh copy of the whole base."""
    each = 4 if needs.parameters <= model.MERGE_IN_FP32 else needs.stored_bytes
    return each * needs.parameters if cfg.lora and not cfg.eval_only else 0


def cut(cfg: Config, needs: Needs, rows: int, rooms: list[Room]) -> list[int]:
    """The layers of each stage. One at a time, each goes to the stage that has room for it and the least work."""
    if not cfg.pipeline or cfg.pipeline_layers:
        return list(cfg.pipeline_layers)
    stages, replicas = cfg.pipeline, len(rooms) // cfg.pipeline
    # Work is in multiplications a token. An embedding has none, but moving a weight costs about 32 tokens' worth.
    block = needs.linear / needs.layers + needs.width * needs.length
    ends = [0.0] * stages
    ends[0], ends[-1] = needs.embedding * min(1, 32 / (rows * needs.length)), needs.vocab * needs.width
    layers = [1] * stages

    def with_one_more(stage: int) -> tuple[float, float]:
        count, own = layers[stage] + 1, rooms[stage * replicas :][:replicas]
        fullness = max(HEADROOM * sum(memory(cfg, needs, rows, r, stage, count).values()) / r.budget for r in own)
        return max(1, fullness), ends[stage] + count * block

    while sum(layers) < needs.layers:
        layers[min(range(stages), key=with_one_more)] += 1
    return layers


def demand(cfg: Config, needs: Needs, rows: int, rooms: list[Room], rank: int, layers: list[int]) -> dict[str, int]:
    stage = rank * len(layers) // len(rooms)
    return memory(cfg, needs, rows, rooms[rank], stage, layers[stage] if layers else 0)


def by_tokens(cfg: Config, needs: Needs) -> bool:
    """Not if the user has counted in rows, nor in a pipeline, which wants many micro-batches more than full ones."""
    return needs.packed and not (cfg.micro_batch_size or cfg.pipeline)


def fit(cfg: Config, needs: Needs, ranks: Ranks, usual_length: float) -> Plan:
    """This rank's micro-batch size, from a budget: WSL2 and unified memory swap instead of raising an error."""
    device = ranks.device
    ranks.peers.gather()  # ranks that share memory look at it together
    in_use = hardware.memory_in_use(device)
    budget = int(cfg.memory_gb * 2**30) if cfg.memory_gb else hardware.free_memory(device) + in_use
    base = in_use + (2**29 if device.type == "cuda" else 2**26)  # the libraries' work space, and NCCL's buffers
    host = hardware.free_host_memory() // hardware.local_size()
    rooms = [Room(*room) for room in ranks.peers.gather([device.type, max(1, budget), base, host, ranks.size])]

    def fits(settings: Config, facts: Needs, rows: int, who: list[int], layers: list[int] | None = None) -> bool:
        layers = layers or cut(settings, facts, rows, rooms)
        totals = {rank: sum(demand(settings, facts, rows, rooms, rank, layers).values()) for rank in who}
        return all(HEADROOM * total <= rooms[rank].budget for rank, total in totals.items())

    everyone = list(range(ranks.size))
    useful = min(cfg.batch_size, int(ENOUGH_TOKENS[device.type] / usual_length))
    if by_tokens(cfg, needs):  # a planned row then holds several conversations
        useful = min(cfg.batch_size, math.ceil(ENOUGH_TOKENS[device.type] / needs.length))
    if cfg.private and not cfg.lora:
        cfg, useful = replace(cfg, micro_batch_size=None), 1  # it goes one example at a time
    if cfg.pipeline:
        useful = min(useful, cfg.batch_size // (ranks.size * MICRO_BATCHES_A_STAGE))
    together = everyone if cfg.splits_model else [ranks.rank]
    largest = next((rows for rows in range(useful, 1, -1) if fits(cfg, needs, rows, together)), 1)
    rows, layers = min(cfg.micro_batch_size or largest, cfg.batch_size), []
    if cfg.splits_model:  # the ranks compute in lockstep, and each PC may have flags of its own
        rows = min(ranks.peers.gather(rows))
        layers = ranks.peers.gather(cut(cfg, needs, rows, rooms))[0]
    advice = None
    if not fits(cfg, needs, rows, [ranks.rank], layers):
        ways = (
            flags
            for flags, settings, facts in savings(cfg, needs, rooms)
            if fits(settings, facts, 1, everyone) and offloaded(settings, facts, ranks.size) <= host
        )
        advice = f"it would fit with {way}" if (way := next(ways, "")) else "no flag makes it fit; try a smaller model"
    if (needed := offloaded(cfg, needs, ranks.size)) > host:
        console.warn(f"--offload needs {size(needed)} of host memory for each rank, and {size(host)} is free")
    parts = demand(cfg, needs, rows, rooms, ranks.rank, layers)
    if ranks.rank == 0 and (needed := merge_bytes(cfg, needs)) > (free := host * hardware.local_size()):
        console.warn(
            f"merging LoRA into model/ needs {size(needed)} of host memory, and {size(free)} is free; "
            "the checkpoint and adapter/ are written first"
        )
    tokens = rows * needs.length if by_tokens(cfg, needs) else 0
    host = host_memory(cfg, needs, ranks, parts)
    return Plan(rows, not cfg.micro_batch_size, parts, budget, advice, host, layers, tokens)


def host_memory(cfg: Config, needs: Needs, ranks: Ranks, parts: dict[str, int]) -> int:
    whole = 4 * needs.trainable + (needs.parameters - needs.trainable) * needs.frozen_bytes
    loading = whole * (ranks.peers.local_rank == 0) if cfg.splits_model else parts["weights"]
    merging = merge_bytes(cfg, needs) if ranks.rank == 0 or cfg.federated else 0
    if ranks.device.type == "cpu":
        return max(sum(parts.values()) + merging, parts["runtime"] + parts["weights"] + loading * cfg.splits_model)
    kept = offloaded(cfg, needs, ranks.size) + round_state(cfg, needs) + noise_bytes(cfg, needs, ranks.size)
    return hardware.host_memory_in_use() + max(loading, merging) + kept


def offloaded(cfg: Config, needs: Needs, ranks: int) -> int:
    """Weights and gradients are pinned, and pinned blocks are rounded up to a power of two: by a half, on average."""
    return cfg.offload * (20 * needs.trainable + 3 * (needs.parameters - needs.trainable)) // ranks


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
    if settings.lora and not (cfg.quantize or cfg.splits_model):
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
    count, found = len(rooms), []
    options: dict[str, dict[str, Any]] = {"": {}}
    if count > 1:
        options["--shard optimizer"] = {"shard": "optimizer"}
        options |= {f"--pipeline {count}": {"pipeline": count}} if count <= needs.layers else {}
        options["--shard model"] = {"shard": "model"}
    if rooms[0].kind == "cuda":
        options["--shard model --offload"] = {"shard": "model", "offload": True}
    for flags, changes in options.items():
        with suppress(UserError):  # config.py knows what combines
            found.append((flags.split(), replace(cfg, **changes)))
    return found


def shortfall(cfg: Config, rank: int, plan: Plan) -> str:
    why = "" if cfg.splits_model else " (DDP does not pool memory: every rank holds the whole model)"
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
    slots = optimizer_bytes(needs)
    state = 4 * needs.trainable + workers * slots * (not cfg.federated) if cfg.local_steps else slots
    return 4 * needs.trainable + state + 2**17, each * needs.parameters + small_files
