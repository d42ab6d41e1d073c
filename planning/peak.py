"""One rank's peak memory, by part: on its device, and on the host beside it."""

from dataclasses import dataclass

import torch

import model
import technique
from config import Config
from loss import chunk_rows, fused_rows
from modeling import four_bits, lean
from planning.needs import Needs

HEADROOM = 1.10  # for the plan's own error, and an allocator's gaps
HEAP_GAPS = 1.35  # on a CPU the freed activations stay in the heap, which cannot reuse all of them; measured
FOUR_BITS = 0.5625  # bytes a weight in the first release's runs, which have a 32-bit scale for every 64


@dataclass(frozen=True)
class Room:
    """One rank's memory, in bytes."""

    kind: str  # of device
    budget: int
    base: int  # taken before the model comes
    host: int  # its part of what is free on the PC
    ranks: int  # how many there are in all
    speed: float = 1.0  # against the other ranks'


def hidden_bytes(cfg: Config, needs: Needs) -> int:
    """Of a number that goes from block to block. Autocast leaves those in the type of the weights."""
    return needs.frozen_bytes if cfg.lora else needs.trained_bytes


def saved_by_packing(cfg: Config, needs: Needs) -> float:
    each = four_bits.BYTES if cfg.rules > 1 else FOUR_BITS
    return sum(needs.packable) * (needs.frozen_bytes - each) if cfg.quantize else 0


def blocks_held(cfg: Config, needs: Needs, stage: int, layers: int) -> int:
    """A stage holds a micro-batch for itself and for each stage after it."""
    return (technique.of(cfg).stages - stage) * (layers or needs.layers)


def memory(cfg: Config, needs: Needs, rows: int, room: Room, stage: int = 0, layers: int = 0) -> dict[str, int]:
    """With micro-batches of `rows`. A pipeline's rank has `layers` of the blocks."""
    way, head = technique.of(cfg), needs.vocab * needs.width
    first, last, portion = stage == 0, stage == way.stages - 1, (layers or needs.layers) / needs.layers
    outside = needs.outside if first and last else needs.embedding if first else head if last else 0
    held = outside + portion * (needs.parameters - needs.outside)
    trainable = portion * needs.trainable if cfg.lora else held
    weights = needs.trained_bytes * trainable + (held - trainable) * needs.frozen_bytes
    widened = 40 * min(needs.largest, lean.CHUNK.get(room.kind, lean.CHUNK["cuda"]))
    parts = {
        "weights": weights - portion * saved_by_packing(cfg, needs),
        "gradients": needs.trained_bytes * trainable,
        "optimizer": lean.BYTES * trainable + widened if cfg.lean else 8 * trainable - 4 * portion * needs.muon,
        "activations": activations(cfg, needs, rows, room, stage, layers),
        "runtime": room.base,
    }
    if cfg.eval_only:
        parts |= {"gradients": 0, "optimizer": 0}
    if room.kind == "cpu":
        parts["activations"] *= HEAP_GAPS
    parts |= changed_by_technique(cfg, needs, rows, room, parts)
    return {name: int(count) for name, count in parts.items()}


def activations(cfg: Config, needs: Needs, rows: int, room: Room, stage: int, layers: int) -> float:
    """The most that a step adds: while it computes the loss, or later in backward."""
    way, head, hidden = technique.of(cfg), needs.vocab * needs.width, hidden_bytes(cfg, needs)
    first, last, tokens = stage == 0, stage == way.stages - 1, rows * needs.length
    block = (rows * needs.saved_per_row + (needs.saved_once if way.keeps_weight_copies else 0)) / needs.layers
    unpacked = needs.unpacked * needs.frozen_bytes if cfg.quantize else 0
    logits = logit_bytes(cfg, needs, tokens, torch.device(room.kind)) if last else 0
    if cfg.eval_only:
        return block + unpacked + logits
    saved, in_block = blocks_held(cfg, needs, stage, layers) * block, block / 2 + unpacked
    if cfg.activation_checkpointing:
        inputs = 1 if cfg.inputs_on_host else blocks_held(cfg, needs, stage, layers)
        saved, in_block = inputs * tokens * needs.width * hidden, in_block + block
    # For a few trainable rows, peft makes a copy of the whole table, and so the gradient of all of it.
    table_gradient = 2 * hidden * head if cfg.token_rows else 0 if cfg.lora else needs.trained_bytes * head
    head_copy = 4 * head if hidden > needs.bytes_per_number else 2 * head if hidden == 2 and needs.vocab % 8 else 0
    scoring = (
        table_gradient + logits if cfg.lora else max(logits, table_gradient + later_logits(cfg, needs, tokens, room))
    )
    in_loss = scoring + head_copy + 8 * tokens * needs.width if last else 0
    # Backward ends with the embedding's gradient, which a tied head's still waits for.
    tables = [table_gradient for holds_one in (first, last) if holds_one]
    return max(saved + in_loss, saved + max(tables, default=0) + in_block, sum(tables))


def logit_bytes(cfg: Config, needs: Needs, tokens: int, device: torch.device) -> int:
    if cfg.compile and not cfg.eval_only:
        return min(tokens, fused_rows(device, needs.vocab)) * needs.vocab * needs.bytes_per_number
    each = 10 if needs.bytes_per_number == 2 else 4 if device.type == "cpu" else 8  # with the copies that softmax makes
    return min(tokens, chunk_rows(device, needs.vocab)) * needs.vocab * each


def later_logits(cfg: Config, needs: Needs, tokens: int, room: Room) -> int:
    """The head's gradient exists from the first chunk's end. Beside it are the logits' room, and a second chunk."""
    device, row = torch.device(room.kind), needs.vocab * needs.bytes_per_number
    if cfg.compile:
        return logit_bytes(cfg, needs, tokens, device)
    first = min(tokens, chunk_rows(device, needs.vocab))
    second = min(first, tokens - first)
    return (first - second) * row + logit_bytes(cfg, needs, second, device)


def changed_by_technique(cfg: Config, needs: Needs, rows: int, room: Room, parts: dict[str, float]) -> dict[str, float]:
    return technique.of(cfg).memory(needs, rows, room, parts)


def kept_on_host(cfg: Config, needs: Needs, rows: int, ranks: int, stage: int = 0, layers: int = 0) -> int:
    """All through training, beside a GPU."""
    one = pinned(rows * needs.length * needs.width * hidden_bytes(cfg, needs)) if cfg.inputs_on_host else 0
    return technique.of(cfg).host_memory(needs, ranks) + one * blocks_held(cfg, needs, stage, layers)


def pinned(count: float) -> int:
    """torch rounds a block of pinned memory up to a power of two."""
    return 1 << max(0, int(count) - 1).bit_length()


def in_passing(cfg: Config, needs: Needs) -> int:
    """On the host, while a tensor is loaded, saved or merged."""
    return 3 * needs.largest * (needs.stored_bytes if cfg.lora and needs.parameters > model.MERGE_IN_FP32 else 4)
