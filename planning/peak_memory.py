"""One rank's peak memory, by part: on its device, and on the host beside it."""

import torch

from config import Config
from loss import rows_at_once
from modeling import building, four_bits, streaming
from optimizers import lean
from planning.records import MemoryBudget, ModelProfile
from technique import Plain

HEADROOM = 1.10  # for the plan's own error, and an allocator's gaps
HEAP_GAPS = 1.35  # on a CPU the freed activations stay in the heap, which cannot reuse all of them; measured
BACKWARD, EXPERTS_BACKWARD = 0.5, 1.25  # a block's gradients at their most, against what it has saved; measured
FOUR_BITS = 0.5625  # bytes a weight in the first release's runs, which have a 32-bit scale for every 64


def hidden_bytes(cfg: Config, needs: ModelProfile) -> int:
    """The size of a number that goes from block to block. Autocast leaves those in the type of the weights."""
    return needs.frozen_bytes if cfg.lora else needs.trained_bytes


def saved_by_packing(cfg: Config, needs: ModelProfile) -> float:
    each = four_bits.BYTES if needs.derived.rules > 1 else FOUR_BITS
    return sum(needs.packable) * (needs.frozen_bytes - each) if cfg.quantize else 0


def embedding_on_host(needs: ModelProfile, stage: int) -> int:
    """The parameters that this stage leaves in host memory."""
    return needs.frozen_embedding if needs.derived.embedding_on_host and stage == 0 else 0


def recomputed_blocks(cfg: Config, needs: ModelProfile, blocks: int) -> int:
    return blocks if cfg.activation_checkpointing else min(blocks, needs.derived.recomputed)


def frozen_block(cfg: Config, needs: ModelProfile) -> float:
    """The bytes of one block that streaming moves."""
    frozen = needs.parameters - needs.outside - needs.trainable
    return (needs.frozen_bytes * frozen - saved_by_packing(cfg, needs)) / needs.layers


def blocks_held(technique: Plain, needs: ModelProfile, stage: int, layers: int) -> int:
    """A stage holds a micro-batch for itself and for each stage after it."""
    return (technique.stages - stage) * (layers or needs.layers)


def memory(
    technique: Plain, needs: ModelProfile, rows: int, room: MemoryBudget, stage: int = 0, layers: int = 0
) -> dict[str, int]:
    """A rank's peak by part, with micro-batches of `rows`. A pipeline's rank has `layers` of the blocks."""
    cfg, head = technique.cfg, needs.vocab * needs.width
    first, last, portion = stage == 0, stage == technique.stages - 1, (layers or needs.layers) / needs.layers
    outside = needs.outside if first and last else needs.embedding if first else head if last else 0
    outside -= embedding_on_host(needs, stage)
    held = outside + portion * (needs.parameters - needs.outside)
    trainable = portion * needs.trainable if cfg.lora else held
    weights = needs.trained_bytes * trainable + (held - trainable) * needs.frozen_bytes
    widened = 40 * min(needs.largest, lean.CHUNK.get(room.kind, lean.CHUNK["cuda"]))
    parts = {
        "weights": weights - portion * saved_by_packing(cfg, needs),
        "gradients": needs.trained_bytes * trainable,
        "optimizer": lean.BYTES * trainable + widened if cfg.lean else 8 * trainable - portion * needs.saved_by_muon,
        "activations": activations(technique, needs, rows, room, stage, layers),
        "runtime": room.base,
    }
    if needs.derived.streamed:
        parts["weights"] -= max(0, needs.derived.streamed - streaming.AT_ONCE) * frozen_block(cfg, needs)
    if cfg.eval_only:
        parts |= {"gradients": 0, "optimizer": 0}
    if room.kind == "cpu" and technique.keeps_freed_memory:
        parts["activations"] *= HEAP_GAPS
    parts |= technique.memory(needs, rows, room, parts)
    return {name: int(count) for name, count in parts.items()}


def activations(technique: Plain, needs: ModelProfile, rows: int, room: MemoryBudget, stage: int, layers: int) -> float:
    """The most that a step adds: while it computes the loss, or later in backward."""
    cfg, head, hidden = technique.cfg, needs.vocab * needs.width, hidden_bytes(technique.cfg, needs)
    first, last, tokens = stage == 0, stage == technique.stages - 1, rows * needs.length
    block = (rows * needs.saved_per_row + (needs.saved_once if technique.keeps_weight_copies else 0)) / needs.layers
    unpacked = needs.unpacked * needs.frozen_bytes if cfg.quantize else 0
    logits = logit_bytes(cfg, needs, tokens, torch.device(room.kind)) if last else 0
    evaluation = block + unpacked + rows * needs.mixer_per_row
    evaluation += _plain_logit_bytes(needs, tokens, torch.device(room.kind)) if last else 0
    if cfg.eval_only:
        return evaluation
    saved = blocks_held(technique, needs, stage, layers) * block
    in_block = block * (EXPERTS_BACKWARD if needs.expert_matrices else BACKWARD) + unpacked + rows * needs.mixer_per_row
    if again := (technique.stages - stage) * recomputed_blocks(cfg, needs, layers or needs.layers):
        inputs = 1 if needs.derived.inputs_on_host else again
        saved = (blocks_held(technique, needs, stage, layers) - again) * block + inputs * tokens * needs.width * hidden
        in_block += block + 1.5 * rows * needs.remade_per_row / needs.layers
    # For a few trainable rows, peft makes a copy of the whole table, and so the gradient of all of it.
    table_gradient = 2 * hidden * head if needs.derived.token_rows else 0 if cfg.lora else needs.trained_bytes * head
    head_copy = 4 * head if hidden > needs.bytes_per_number else 2 * head if hidden == 2 and needs.vocab % 8 else 0
    scoring = (
        table_gradient + logits if cfg.lora else max(logits, table_gradient + later_logits(cfg, needs, tokens, room))
    )
    in_loss = scoring + head_copy + 8 * tokens * needs.width if last else 0
    # Backward ends with the embedding's gradient, which a tied head's still waits for.
    tables = [table_gradient for holds_one in (first, last) if holds_one]
    return max(saved + in_loss, saved + max(tables, default=0) + in_block, sum(tables), evaluation)


def logit_bytes(cfg: Config, needs: ModelProfile, tokens: int, device: torch.device) -> int:
    if cfg.compile and needs.fuses_loss and not cfg.eval_only:
        rows = rows_at_once(device, needs.vocab, True, needs.derived.loss_rows)
        return min(tokens, rows) * needs.vocab * needs.bytes_per_number
    return _plain_logit_bytes(needs, tokens, device)


def _plain_logit_bytes(needs: ModelProfile, tokens: int, device: torch.device) -> int:
    """What a chunk takes in the loss that is not compiled, which an evaluation uses even under --compile."""
    each = 10 if needs.bytes_per_number == 2 else 4 if device.type == "cpu" else 8  # with the copies that softmax makes
    return (
        min(tokens, rows_at_once(device, needs.vocab, most=needs.derived.loss_rows))
        * needs.vocab
        * (each + 4 * needs.logit_copies)
    )


def later_logits(cfg: Config, needs: ModelProfile, tokens: int, room: MemoryBudget) -> int:
    """The head's gradient exists from the first chunk's end. Beside it are the logits' room, and a second chunk."""
    device, row = torch.device(room.kind), needs.vocab * needs.bytes_per_number
    if cfg.compile and needs.fuses_loss:
        return logit_bytes(cfg, needs, tokens, device)
    first = min(tokens, rows_at_once(device, needs.vocab, most=needs.derived.loss_rows))
    second = min(first, tokens - first)
    return (first - second) * row + logit_bytes(cfg, needs, second, device)


def kept_on_host(technique: Plain, needs: ModelProfile, rows: int, ranks: int, stage: int = 0, layers: int = 0) -> int:
    """What a rank keeps in host memory all through training, beside its GPU."""
    cfg = technique.cfg
    numbers, inputs = rows * needs.length * needs.width, 0
    if needs.derived.inputs_on_host:
        inputs = pinned(numbers * hidden_bytes(cfg, needs)) * blocks_held(technique, needs, stage, layers)
        inputs += 3 * pinned(4 * numbers) * (stage == technique.stages - 1)  # what the last norm saves, in fp32
    table = needs.frozen_bytes * embedding_on_host(needs, stage)
    blocks = needs.derived.streamed * int(frozen_block(cfg, needs)) if needs.derived.streamed else 0
    return technique.host_memory(needs, ranks) + table + blocks + inputs


def pinned(count: float) -> int:
    """torch rounds a block of pinned memory up to a power of two."""
    return 1 << max(0, int(count) - 1).bit_length()


def in_passing(cfg: Config, needs: ModelProfile) -> int:
    """What the host needs for a moment, while a tensor is loaded, saved or merged."""
    return 3 * needs.largest * (needs.stored_bytes if cfg.lora and needs.parameters > building.MERGE_IN_FP32 else 4)
