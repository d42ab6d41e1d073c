"""One rank's peak memory, by part: on its device, and on the host beside it. And a run's room on the disk."""

import torch

from config import Config
from loss import rows_at_once, softmax_rows
from modeling import building, four_bits, streaming
from optimizers import lean
from planning.records import Load, MemoryBudget, ModelProfile
from system.memory import host_memory_in_use
from technique import Plain

HEADROOM = 1.10  # for the plan's own error, and an allocator's gaps
HEAP_GAPS = 1.35  # on a CPU the freed activations stay in the heap, which cannot reuse all of them; measured
BACKWARD, EXPERTS_BACKWARD = 0.5, 1.25  # a block's gradients at their most, against what it has saved; measured
FOUR_BITS = 0.5625  # bytes a weight in the first release's runs, which have a 32-bit scale for every 64


def hidden_bytes(cfg: Config, profile: ModelProfile) -> int:
    """The size of a number that goes from block to block. Autocast leaves those in the type of the weights."""
    return profile.frozen_bytes if cfg.lora else profile.trained_bytes


def saved_by_packing(cfg: Config, profile: ModelProfile) -> float:
    each = four_bits.BYTES if profile.derived.rules > 1 else FOUR_BITS
    return sum(profile.packable) * (profile.frozen_bytes - each) if cfg.quantize else 0


def embedding_on_host(profile: ModelProfile, stage: int) -> int:
    """The parameters that this stage leaves in host memory."""
    return profile.frozen_embedding if profile.derived.embedding_on_host and stage == 0 else 0


def recomputed_blocks(cfg: Config, profile: ModelProfile, blocks: int) -> int:
    return blocks if cfg.activation_checkpointing else min(blocks, profile.derived.recomputed)


def frozen_block(cfg: Config, profile: ModelProfile) -> float:
    """The bytes of one block that streaming moves."""
    frozen = profile.parameters - profile.outside - profile.trainable
    return (profile.frozen_bytes * frozen - saved_by_packing(cfg, profile)) / profile.layers


def blocks_held(technique: Plain, load: Load) -> int:
    """A stage holds a micro-batch for itself and for each stage after it."""
    return (technique.stages - load.stage) * load.blocks


def memory(technique: Plain, load: Load, budget: MemoryBudget) -> dict[str, int]:
    """A rank's peak on its device, by part."""
    cfg, profile, stage = technique.cfg, load.profile, load.stage
    head = profile.vocab * profile.width
    first, last, portion = stage == 0, stage == technique.stages - 1, load.blocks / profile.layers
    outside = profile.outside if first and last else profile.embedding if first else head if last else 0
    outside -= embedding_on_host(profile, stage)
    held = outside + portion * (profile.parameters - profile.outside)
    trainable = portion * profile.trainable if cfg.lora else held
    weights = profile.trained_bytes * trainable + (held - trainable) * profile.frozen_bytes
    widened = 40 * min(profile.largest, lean.CHUNK.get(budget.kind, lean.CHUNK["cuda"]))
    parts = {
        "weights": weights - portion * saved_by_packing(cfg, profile),
        "gradients": profile.trained_bytes * trainable,
        "optimizer": lean.BYTES * trainable + widened if cfg.lean else 8 * trainable - portion * profile.saved_by_muon,
        "activations": activations(technique, load, budget),
        "runtime": budget.base,
    }
    if profile.derived.streamed:
        parts["weights"] -= max(0, profile.derived.streamed - streaming.AT_ONCE) * frozen_block(cfg, profile)
    if not profile.trains:
        parts |= {"gradients": 0, "optimizer": 0}
    if budget.kind == "cpu" and technique.keeps_freed_memory:
        parts["activations"] *= HEAP_GAPS
    parts |= technique.memory(profile, load.rows, budget, parts)
    return {name: int(count) for name, count in parts.items()}


def activations(technique: Plain, load: Load, budget: MemoryBudget) -> float:
    """The peak bytes of a step's activations: while it computes the loss, or later in backward."""
    cfg, profile, rows, stage = technique.cfg, load.profile, load.rows, load.stage
    head, hidden = profile.vocab * profile.width, hidden_bytes(cfg, profile)
    first, last, tokens = stage == 0, stage == technique.stages - 1, rows * profile.length
    device, weight_copies = torch.device(budget.kind), profile.saved_once if technique.keeps_weight_copies else 0
    block = (rows * profile.saved_per_row + weight_copies) / profile.layers
    unpacked = profile.unpacked * profile.frozen_bytes if cfg.quantize else 0
    logits = logit_bytes(profile, tokens, device) if last else 0
    evaluation = block + unpacked + rows * profile.mixer_per_row
    evaluation += _plain_logit_bytes(profile, tokens, device) if last else 0
    # The sampler's batch is at least a micro-batch's tokens, and grows into any memory that is left.
    evaluation += tokens * profile.cached_per_token * load.blocks / profile.layers
    if not profile.trains:
        return evaluation
    saved = blocks_held(technique, load) * block
    gradients = block * (EXPERTS_BACKWARD if profile.expert_matrices else BACKWARD)
    in_block = gradients + unpacked + rows * profile.mixer_per_row
    if again := (technique.stages - stage) * recomputed_blocks(cfg, profile, load.blocks):
        inputs = 1 if profile.derived.inputs_on_host else again
        saved = (blocks_held(technique, load) - again) * block + inputs * tokens * profile.width * hidden
        in_block += block + 1.5 * rows * profile.remade_per_row / profile.layers
    table_gradient = 0 if cfg.lora else profile.trained_bytes * head
    if profile.derived.token_rows:  # for a few trainable rows, peft copies the whole table, and so has its gradient
        table_gradient = 2 * hidden * head
    head_copy = 4 * head if hidden > profile.bytes_per_number else 2 * head if hidden == 2 and profile.vocab % 8 else 0
    if cfg.lora:
        scoring = table_gradient + logits
    else:
        scoring = max(logits, table_gradient + later_logits(profile, tokens, device))
    in_loss = scoring + head_copy + 8 * tokens * profile.width if last else 0
    # Backward ends with the embedding's gradient, which a tied head's still waits for.
    tables = [table_gradient for holds_one in (first, last) if holds_one]
    return max(saved + in_loss, saved + max(tables, default=0) + in_block, sum(tables), evaluation)


def logit_bytes(profile: ModelProfile, tokens: int, device: torch.device) -> int:
    if profile.derived.compiled and profile.fuses_loss and profile.trains:
        rows = rows_at_once(device, profile.vocab, True, profile.derived.loss_rows)
        return min(tokens, rows) * profile.vocab * profile.bytes_per_number
    return _plain_logit_bytes(profile, tokens, device)


def _plain_logit_bytes(profile: ModelProfile, tokens: int, device: torch.device) -> int:
    """The bytes of a chunk of logits in the uncompiled loss, which an evaluation uses even under --compile."""
    rows = min(tokens, rows_at_once(device, profile.vocab, most=profile.derived.loss_rows))
    in_softmax = rows if profile.logit_copies else min(rows, softmax_rows(device, profile.vocab))
    its_copies = 8 if profile.bytes_per_number == 2 else 0 if device.type == "cpu" else 4
    return profile.vocab * (rows * (profile.bytes_per_number + 4 * profile.logit_copies) + in_softmax * its_copies)


def later_logits(profile: ModelProfile, tokens: int, device: torch.device) -> int:
    """The bytes of the logits while the head's gradient is held too, which is from the second chunk on."""
    if profile.derived.compiled and profile.fuses_loss:
        return logit_bytes(profile, tokens, device)
    first = min(tokens, rows_at_once(device, profile.vocab, most=profile.derived.loss_rows))
    second = min(first, tokens - first)
    return (first - second) * profile.vocab * profile.bytes_per_number + logit_bytes(profile, second, device)


def kept_on_host(technique: Plain, load: Load, budget: MemoryBudget) -> int:
    """What a rank keeps in host memory all through training, beside its GPU."""
    cfg, profile, stage = technique.cfg, load.profile, load.stage
    numbers, inputs = load.rows * profile.length * profile.width, 0
    if profile.derived.inputs_on_host:
        inputs = pinned(numbers * hidden_bytes(cfg, profile)) * blocks_held(technique, load)
        inputs += 3 * pinned(4 * numbers) * (stage == technique.stages - 1)  # what the last norm saves, in fp32
    table = profile.frozen_bytes * embedding_on_host(profile, stage)
    blocks = profile.derived.streamed * int(frozen_block(cfg, profile)) if profile.derived.streamed else 0
    return technique.host_memory(profile, budget.ranks) + table + blocks + inputs


def pinned(count: float) -> int:
    """The bytes that a block of pinned memory really takes: torch rounds it up to a power of two."""
    return 1 << max(0, int(count) - 1).bit_length()


def in_passing(cfg: Config, profile: ModelProfile) -> int:
    """What the host needs for a moment, while a tensor is loaded, saved or merged."""
    each = profile.stored_bytes if cfg.lora and profile.parameters > building.MERGE_IN_FP32 else 4
    return 3 * profile.largest * each


def host_peak(technique: Plain, load: Load, budget: MemoryBudget, exports: bool) -> int:
    """A rank's peak in host memory. `exports` is whether it writes the run's model."""
    cfg, profile = technique.cfg, load.profile
    passing = in_passing(cfg, profile) if exports else 4 * profile.largest
    if budget.kind == "cpu":
        parts = memory(technique, load, budget)
        return sum(parts.values()) + max(0, passing - parts["activations"])
    drawn = 4 * profile.parameters if cfg.from_scratch and technique.whole_model else 0  # new weights begin on the host
    return host_memory_in_use() + max(drawn, passing) + kept_on_host(technique, load, budget)


def disk_bytes(technique: Plain, profile: ModelProfile, workers: int) -> tuple[int, int]:
    """The size of one checkpoint, and that of the exported model."""
    cfg = technique.cfg
    small_files = 2**17 + 100 * profile.vocab  # mostly the tokenizer
    each = 2 if cfg.lora and profile.parameters > building.MERGE_IN_FP32 else 4
    state = technique.saved_state(profile, workers)
    exported = 4 * profile.trainable if cfg.skip_merge else min(each, profile.trained_bytes) * profile.parameters
    return profile.trained_bytes * profile.trainable + state + 2**17, exported + small_files
