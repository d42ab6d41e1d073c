"""The memory plan: what a rank will need, and the micro-batch size that fits.

No weights are loaded. The model runs once on fake tensors, which have shapes and no data, while we
count what autograd saves for backward. So the plan needs no formula for each model family.
"""

import copy
import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode

import architecture
import attention
import console
import hardware
import model
from config import Config
from console import size
from control import Ranks
from data import Rows
from errors import UserError, first_line
from loss import chunk_rows
from optim import parameter_groups
from probes import Traits

HEADROOM = 1.10  # for the plan's own error, and an allocator's gaps
ENOUGH_TOKENS = {"cpu": 1024, "mps": 4096, "cuda": 16384}  # a larger micro-batch is no faster
FOUR_BITS = 0.5625  # bytes a weight, with a scale for every 64


@dataclass(frozen=True)
class Needs:
    """Facts about the model, for rows of the longest length."""

    parameters: int
    trainable: int
    shapes: list[tuple[int, int]]  # of the trainable, each seen as a matrix
    muon: int  # of the trainable, those with one optimizer slot instead of two
    linear: int  # weights of the blocks' linear layers
    lora_sides: int  # inputs + outputs of those layers: times the rank, LoRA's parameters
    layers: int
    width: int
    vocab: int
    length: int
    saved_per_row: int  # bytes
    saved_once: int  # bytes that do not grow with the rows: autocast's 16-bit copies of the weights
    bytes_per_number: int  # of the arithmetic
    frozen_bytes: int  # of one frozen weight, under LoRA


@dataclass(frozen=True)
class Plan:
    micro_batch_size: int
    chosen: bool  # by the plan, not by the user
    parts: dict[str, int]  # bytes
    budget: int
    advice: str | None  # if it does not fit
    host: int  # bytes of host memory


def measure(cfg: Config, config: Any, device: torch.device, dtype: torch.dtype, length: int, packed: bool) -> Needs:
    weights = model.weight_dtype(cfg, device, dtype)
    try:
        with torch.device("meta"):
            lm = model.adapt(cfg, model.random_model(cfg, copy.deepcopy(config), weights))
    except (ValueError, AssertionError, RuntimeError) as error:
        raise UserError(f"cannot build {cfg.model} ({first_line(error)}); check its config and the flags") from None
    wrapped, stack, width = model.LanguageModel(lm, Traits()).train(), model.blocks(lm), architecture.width(config)
    matrices = [p for name, p in stack.named_parameters() if p.ndim == 2 and "lora_" not in name]
    groups = parameter_groups(cfg, wrapped)
    needs = Needs(
        parameters=sum(p.numel() for p in lm.parameters()),
        trainable=sum(p.numel() for group in groups for p in group["params"]),
        shapes=[(len(p), p.numel() // len(p)) for group in groups for p in group["params"] if p.ndim],
        muon=sum(p.numel() for group in groups if group["muon"] for p in group["params"]),
        linear=sum(p.numel() for p in matrices),
        lora_sides=sum(sum(p.shape) for p in matrices),
        layers=max(1, len(stack)),
        width=width,
        vocab=config.get_text_config().vocab_size,
        length=length,
        saved_per_row=max(1, len(stack)) * length * width * 24 * dtype.itemsize,  # a typical block's
        saved_once=0,
        bytes_per_number=dtype.itemsize,
        frozen_bytes=2 if device.type == "cuda" and dtype != torch.float32 else 4,
    )
    if not packed and length < (getattr(config.get_text_config(), "sliding_window", None) or math.inf):
        attention.drop_masks(lm)
    try:
        per_row, once = saved_for_backward(wrapped, device, dtype, length)
    except Exception:  # a forward that looks at its data, such as routing to experts, cannot run on fakes
        return needs
    return replace(needs, saved_per_row=per_row, saved_once=once)


def saved_for_backward(wrapped: Any, device: torch.device, dtype: torch.dtype, length: int) -> tuple[int, int]:
    """Bytes for each row, and bytes for any number of rows."""
    with FakeTensorMode(allow_non_fake_inputs=True):
        for module in wrapped.modules():
            for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
                fake = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
                is_weight = isinstance(tensor, torch.nn.Parameter)
                setattr(module, name, torch.nn.Parameter(fake, tensor.requires_grad) if is_weight else fake)
        weights = {id(p.untyped_storage()) for p in wrapped.parameters()}
        saved: dict[int, Any] = {}

        def note(tensor: Tensor) -> Tensor:
            if id(storage := tensor.untyped_storage()) not in weights:
                saved[id(storage)] = storage
            return tensor

        # No other dimension has a factor of 1009, so a size tells whether it grows with the rows.
        rows, mixed = 1009, dtype != torch.float32
        with (
            torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor),
            torch.autocast(device.type, dtype if mixed else None, enabled=mixed),
        ):
            ids = torch.zeros(rows, length, dtype=torch.long, device=device)
            wrapped.hidden_states({"input_ids": ids, "use_cache": False})
    sizes = [storage.nbytes() for storage in saved.values()]
    return sum(n // rows for n in sizes if n % rows == 0), sum(n for n in sizes if n % rows)


def memory(cfg: Config, needs: Needs, rows: int, device: torch.device, base: int) -> dict[str, int]:
    """One rank's peak, by part, with micro-batches of `rows`."""
    frozen = needs.parameters - needs.trainable
    weights: float = 4 * needs.trainable + frozen * needs.frozen_bytes
    if cfg.quantize:
        weights -= needs.linear * (needs.frozen_bytes - FOUR_BITS)
    tokens = rows * needs.length
    saved: float = rows * needs.saved_per_row + needs.saved_once
    block = saved / needs.layers
    if cfg.activation_checkpointing:
        saved = needs.layers * tokens * needs.width * 4 + block
    head, mixed = needs.vocab * needs.width, needs.bytes_per_number == 2
    head_gradient = 0 if cfg.lora else 4 * head
    logits = min(tokens, chunk_rows(device, needs.vocab)) * needs.vocab * (10 if mixed else 8)
    in_loss = saved + head_gradient + logits + 4 * head * mixed + 8 * tokens * needs.width
    # Backward ends with the embedding's gradient, which a tied head's still waits for.
    activations = max(in_loss, saved + head_gradient + block / 2, 2 * head_gradient)
    parts = {
        "weights": weights,
        "gradients": 4 * needs.trainable,
        "optimizer": 8 * needs.trainable - 4 * needs.muon,
        "activations": activations,
        "runtime": base,
    }
    if cfg.compress == "powersgd":  # the error buffers
        parts["compression"] = 4 * needs.trainable
    elif cfg.compress != "none":
        parts["compression"] = 2 * needs.trainable
    if cfg.local_steps and device.type == "cpu":
        parts["local steps"] = round_state(cfg, needs)
    if cfg.eval_only:
        parts |= {"gradients": 0, "optimizer": 0, "activations": block + logits}
    return {name: int(count) for name, count in parts.items()}


def round_state(cfg: Config, needs: Needs) -> int:
    """Local steps keep the shared weights, the outer momentum and the round's first optimizer state on the host."""
    return 16 * needs.trainable - 4 * needs.muon if cfg.local_steps else 0


def fit(cfg: Config, needs: Needs, ranks: Ranks, train: Rows) -> Plan:
    """This rank's micro-batch size, from a budget: WSL2 and unified memory swap instead of raising an error."""
    device = ranks.device
    ranks.peers.gather()  # ranks that share memory look at it together
    in_use = hardware.memory_in_use(device)
    budget = int(cfg.memory_gb * 2**30) if cfg.memory_gb else hardware.free_memory(device) + in_use
    base = in_use + (2**29 if device.type == "cuda" else 2**26)  # the libraries' work space, and NCCL's buffers

    def fits(settings: Config, facts: Needs, rows: int) -> bool:
        return HEADROOM * sum(memory(settings, facts, rows, device, base).values()) <= budget

    useful = max(1, min(cfg.batch_size, int(ENOUGH_TOKENS[device.type] / train.lengths.mean())))
    largest = next((rows for rows in range(useful, 0, -1) if fits(cfg, needs, rows)), 0)
    rows = min(cfg.micro_batch_size or max(1, largest), cfg.batch_size)
    advice = None
    if not fits(cfg, needs, rows):
        ways = [(flags, settings, facts) for flags, settings, facts in savings(cfg, needs) if fits(settings, facts, 1)]
        advice = f"it would fit with {ways[0][0]}" if ways else "no flag makes it fit, so choose a smaller model"
    parts = memory(cfg, needs, rows, device, base)
    beside_a_gpu = hardware.host_memory_in_use() + parts["weights"] + round_state(cfg, needs)
    on_host = sum(parts.values()) if device.type == "cpu" else beside_a_gpu
    return Plan(rows, not cfg.micro_batch_size, parts, budget, advice, on_host)


def savings(cfg: Config, needs: Needs) -> list[tuple[str, Config, Needs]]:
    """Ways to need less memory, cheapest first: those that keep the result, then those that change it."""
    small = ["--micro-batch-size auto"] if cfg.micro_batch_size else []
    ways = [(small, cfg, needs)]
    if not cfg.from_scratch and not cfg.lora:
        adapters = 16 * needs.lora_sides
        with_lora = replace(needs, parameters=needs.parameters + adapters, trainable=adapters, muon=0, saved_once=0)
        ways.append(([*small, "--lora 16"], replace(cfg, lora=16), with_lora))
    flags, settings, facts = ways[-1]
    if settings.lora and not cfg.quantize:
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


def shortfall(rank: int, plan: Plan) -> str:
    return (
        f"rank {rank} needs {size(HEADROOM * sum(plan.parts.values()))} with headroom and has {size(plan.budget)} "
        f"(DDP does not pool memory: every rank holds the whole model); {plan.advice}"
    )


def refuse_if_too_large(plans: list[Plan]) -> None:
    for rank, plan in enumerate(plans):
        if plan.advice and plan.chosen:
            raise UserError(f"{shortfall(rank, plan)}; --micro-batch-size 1 tries it all the same")
        if plan.advice:
            console.warn(shortfall(rank, plan))


def disk_bytes(cfg: Config, needs: Needs, workers: int) -> tuple[int, int]:
    """Of one checkpoint, and of the exported model."""
    small_files = 2**17 + 100 * needs.vocab  # mostly the tokenizer
    each = 2 if cfg.lora and needs.parameters > model.MERGE_IN_FP32 else 4
    slots = 8 * needs.trainable - 4 * needs.muon
    state = 4 * needs.trainable + workers * slots if cfg.local_steps else slots
    return 4 * needs.trainable + state + 2**17, each * needs.parameters + small_files


def bytes_per_step(cfg: Config, needs: Needs, ranks: int, workers: int) -> int:
    """What a rank sends in a ring all-reduce; with local steps, what a worker sends to the others."""
    payload: float = (2 if cfg.compress in ("fp16", "bf16") else 4) * needs.trainable
    if cfg.local_steps:
        rounds = math.ceil(cfg.max_steps / cfg.local_steps)
        ranks, payload = workers, 2 * needs.trainable * rounds / cfg.max_steps
    elif cfg.compress == "powersgd":  # a matrix is sent as two thin ones, where that at least halves it
        thin = [((n + m) * min(n, m, cfg.powersgd_rank), n * m) for n, m in needs.shapes]
        payload = 4 * sum(small if 2 * small < whole else whole for small, whole in thin)
    return int(2 * (ranks - 1) / ranks * payload)
