"""What a model is made of, and what its backward keeps: the facts that the memory plan starts from.

No weights are loaded. The model runs once on fake tensors, which have shapes and no data, while we
count what autograd saves for backward. So the plan needs no formula for each model family.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch._functorch.config
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

import model
from config import Config
from errors import UserError, first_line, import_extra
from modeling import (
    architecture,
    attention,
    building,
    four_bits,
    fused_lora,
    host_embedding,
    hybrids,
    lora,
    parts,
    recompute,
    sdpa,
    streaming,
)
from modeling.derived import Derived
from modeling.probes import Traits
from objective import Objective
from optim import parameter_groups
from optimizers import muon
from planning.records import ModelProfile, RowProfile, Sharing
from system import hardware


class OneExpert(TorchFunctionMode):
    """Sends all tokens to one expert, for the same memory. Fakes cannot route or do grouped products in fp32."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "grouped_mm" in getattr(function, "__name__", ""):
            with torch.autocast(args[0].device.type, enabled=False):
                return args[0] @ args[1][0]
        return function(*args, **kwargs or {})


class Temporaries(TorchFunctionMode):
    """Counts the memory of a function that backward computes again."""

    def __init__(self) -> None:
        super().__init__()
        self.kept: dict[int, Any] = {}
        self.largest = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(result := function(*args, **kwargs or {}), Tensor):
            self.largest = max(self.largest, result.untyped_storage().nbytes())
        return result

    def keep(self, tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        self.kept[id(storage)] = storage
        return tensor

    def peak_in_backward(self) -> int:
        """The bytes that the function saves, and two gradients of the size of its largest result."""
        return int(sum(storage.nbytes() for storage in self.kept.values()) + 2 * self.largest)


def matrix_facts(cfg: Config, lm: Any, derived: Derived) -> dict[str, Any]:
    """The profile's fields about the blocks' matrices. A token meets only its own few of the experts."""
    stack, text = parts.blocks(lm), lm.config.get_text_config()
    own = {name: p for name, p in stack.named_parameters() if "lora_" not in name}
    by_block = [parts.expert_weights(module).values() for module in stack.modules()]
    experts = {p for group in by_block for p in group}
    dense = {name: p for name, p in own.items() if p.ndim == 2}
    ranks = {p: len(p) * (2 if name.endswith("gate_up_proj") else 1) for name, p in own.items() if p in experts}
    packable = set(four_bits.candidates(lm, derived.rules)) & set(own.values())
    base = [p for name, p in lm.named_parameters() if "lora_" not in name]
    together = [sum(p.numel() for p in group if p in packable) for group in by_block]
    return {
        "linear": sum(p.numel() for p in dense.values()) + parts.top_k(text) * sum(p[0].numel() for p in experts),
        "lora_sides": sum(sum(p.shape) for p in dense.values()) + sum(n * sum(p.shape[1:]) for p, n in ranks.items()),
        "attention_sides": sum(sum(p.shape) for name, p in dense.items() if lora.matches("attention", name)),
        "packable": tuple(p.numel() for p in base if p in packable),
        "others": tuple(p.numel() for p in base if p not in packable),
        "unpacked": max([0, *together, *(p.numel() for p in packable)]),
        "expert_matrices": sum(len(p) for p in experts),
        "adapted": tuple(lora.short_names(lora.adapted(lm))),
    }


def measure(
    cfg: Config,
    config: Any,
    device: torch.device,
    dtype: torch.dtype,
    length: int,
    packed: bool,
    derived: Derived,
) -> ModelProfile:
    weights = building.weight_dtype(cfg, device, dtype)
    try:
        lm = building.meta_model(cfg, config, weights, derived)
    except (ValueError, AssertionError, RuntimeError) as error:
        raise UserError(f"cannot build {cfg.model} ({first_line(error)}); check its config and the flags") from None
    wrapped = model.LanguageModel(lm, Traits(), recompute.pays(cfg, derived)).train()
    stack, width = parts.blocks(lm), architecture.width(config)
    embedding, head = (getattr(m, "original_module", m) for m in (lm.get_input_embeddings(), wrapped.head))
    groups = parameter_groups(cfg, wrapped)
    profile = ModelProfile(
        parameters=sum(p.numel() for p in lm.parameters()),
        trainable=sum(p.numel() for group in groups for p in group["params"]),
        shapes=[(len(p), p.numel() // len(p)) for group in groups for p in group["params"] if p.ndim],
        muon=sum(p.numel() for group in groups if group["muon"] for p in group["params"]),
        muon_bytes=muon.ADAPTIVE_BYTES if cfg.muon_beta2 else 4,
        outside=sum(p.numel() for p in lm.parameters()) - sum(p.numel() for p in stack.parameters()),
        tied=getattr(head, "weight", None) is embedding.weight,
        layers=max(1, len(stack)),
        width=width,
        vocab=config.get_text_config().vocab_size,
        length=length,
        usual_length=length,
        saved_per_row=max(1, len(stack)) * length * width * 24 * dtype.itemsize,  # a typical block's
        saved_once=0,
        bytes_per_number=dtype.itemsize,
        frozen_bytes=2 if device.type == "cuda" and dtype != torch.float32 else 4,
        trains=not cfg.eval_only,
        packed=packed,
        stored_bytes=(getattr(config, "dtype", None) or torch.float32).itemsize,
        trained_bytes=2 if cfg.lean else 4,
        bf16=dtype == torch.bfloat16,
        frozen_embedding=embedding.weight.numel() if host_embedding.can_stay(lm) else 0,
        can_recompute=bool(len(stack) and getattr(lm, "supports_gradient_checkpointing", False)),
        can_stream=bool(cfg.lora) and streaming.is_possible(lm),
        pads=bool(hybrids.mixers(lm)) or not lm._supports_attention_backend,
        missing_kernels=hybrids.missing_kernels(lm) if device.type == "cuda" else (),
        derived=derived,
        **matrix_facts(cfg, lm, derived),
    )
    if profile.pads or lm.config._attn_implementation != "sdpa":  # the probes will find that it cannot share prefixes
        profile = replace(profile, derived=replace(derived, shares_prefixes=False))
    device = torch.device("cpu") if cfg.cards else device  # even fakes want the card to exist
    if length < (getattr(config.get_text_config(), "sliding_window", None) or math.inf):
        attention.drop_masks(lm)
    if cfg.lora:
        fused_lora.use_in(lm)
    try:
        per_row, once, remade, in_mixer = _kept_and_remade(wrapped, device, dtype, length)
    except Exception:  # a forward that looks at its data cannot run on fakes, so the typical figures stay
        return profile.compiled() if cfg.compile else profile
    if packed and not sdpa.has_flash(device, dtype):  # the loop's outputs are kept apart, and again joined
        per_row += profile.layers * length * width * dtype.itemsize
    profile = replace(profile, saved_per_row=per_row, saved_once=once, remade_per_row=remade, mixer_per_row=in_mixer)
    return profile.compiled() if cfg.compile else profile


@dataclass(frozen=True)
class Profiler:
    """Measures the model on the run's rows: for the run's flags, or for those that the advice tries in their place."""

    objective: Objective
    config: Any  # the model's Hugging Face config
    device: torch.device
    dtype: torch.dtype
    derived: Derived
    rows: RowProfile

    def measure(self, cfg: Config) -> ModelProfile:
        if cfg.lora:
            import_extra("peft", "--lora")
        run, rows = self.objective.cfg, self.rows
        most = cfg.seq_len * (2 if self.objective.reads_pairs else 1)
        length = rows.longest if cfg.seq_len == run.seq_len else min(rows.longest, most)
        dtype = self.dtype if cfg.precision == run.precision else torch.bfloat16
        wanted = replace(self.derived, shares_prefixes=bool(rows.sharing.step_tokens))
        found = measure(cfg, self.config, self.device, dtype, length, rows.packed, wanted)
        some = tuple(min(length, each) for each in rows.some_lengths)
        sharing = rows.sharing if found.derived.shares_prefixes else Sharing()
        found = replace(found, usual_length=min(length, rows.usual), some_lengths=some, sharing=sharing)
        cached = _cached_numbers(self.config.get_text_config()) * found.layers * dtype.itemsize if rows.written else 0
        found = replace(found, replies=rows.replies, written=rows.written, cached_per_token=cached)
        return self.objective.profile(found)


def _cached_numbers(text: Any) -> int:
    """The size of a token's key and value in one block. Heads are taken to share none unless the config says so."""
    heads, width = getattr(text, "num_attention_heads", 1), architecture.width(text)
    shared, size = getattr(text, "num_key_value_heads", None), getattr(text, "head_dim", None)
    return int(2 * (shared or heads) * (size or width // heads))


def _kept_and_remade(
    wrapped: model.LanguageModel, device: torch.device, dtype: torch.dtype, length: int
) -> tuple[int, int, int, int]:
    """The bytes of ModelProfile's saved_per_row, saved_once, remade_per_row and mixer_per_row."""
    # A kernel that torch does not know of must get an error from a fake tensor, and not a null pointer.
    no_pointers = torch._functorch.config.patch(fake_tensor_allow_unsafe_data_ptr_access=False)
    with no_pointers, FakeTensorMode(allow_non_fake_inputs=True):
        for module in wrapped.modules():
            for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
                fake = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
                is_weight = isinstance(tensor, torch.nn.Parameter)
                setattr(module, name, torch.nn.Parameter(fake, tensor.requires_grad) if is_weight else fake)
        weights = {id(p.untyped_storage()) for p in wrapped.parameters()}
        noted: list[tuple[Any, bool]] = []  # each storage that backward needs, and whether it is computed again

        def note(tensor: Tensor) -> Tensor:
            if id(storage := tensor.untyped_storage()) not in weights:
                noted.append((storage, bool(wrapped.recomputes and recompute.maker(tensor))))
            return tensor

        in_mixers = [0]

        def mixer_kernel(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            for tensor in filter(torch.is_tensor, args):  # only its inputs are kept until backward
                note(tensor)
            with Temporaries() as made, torch.autograd.graph.saved_tensors_hooks(made.keep, lambda tensor: tensor):
                output = function(*args, **kwargs)
            in_mixers.append(made.peak_in_backward())
            return output

        repeated = _skip_repeated_blocks(wrapped.lm, noted)
        # No other dimension has a factor of 1009, so a size tells whether it grows with the rows.
        rows = 1009
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor), hardware.autocast(device, dtype):
            ids = torch.zeros(rows, length, dtype=torch.long, device=device)
            with OneExpert(), hybrids.without_kernels(wrapped.lm, mixer_kernel):
                wrapped.hidden_states({"input_ids": ids, "use_cache": False})
    sizes: list[int] = []
    spared = 0
    for part in (noted, *repeated):
        saved = {id(storage): storage.nbytes() for storage, is_remade in part if not is_remade}
        sizes += saved.values()
        spared += sum({id(storage): storage.nbytes() for storage, _ in part if id(storage) not in saved}.values())
    per_row, once = sum(n // rows for n in sizes if n % rows == 0), sum(n for n in sizes if n % rows)
    return per_row, once, spared // rows, max(in_mixers) // rows


def _skip_repeated_blocks(lm: Any, noted: list[tuple[Any, bool]]) -> list[list[tuple[Any, bool]]]:
    """Run only two blocks of each kind, since fake tensors take a tenth of a second for one.

    The list that is returned gets, for each block that is skipped, what the second of its kind added to `noted`.
    The first may differ: under LoRA its input needs no gradient, and it is the first to save what all blocks share.
    """
    done: dict[str, list[tuple[Any, list[tuple[Any, bool]]]]] = defaultdict(list)
    repeated: list[list[tuple[Any, bool]]] = []

    def forward(block: nn.Module, own_forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        values = (value for module in block.modules() for value in vars(module).values())
        kind = repr([block, *(value for value in values if isinstance(value, bool | str))])
        if len(done[kind]) == 2:
            output, added = done[kind][1]
            repeated.append(added)
            return tree_map_only(Tensor, torch.clone, output)
        before = len(noted)
        output, known = own_forward(*args, **kwargs), {id(storage) for storage, _ in noted[:before]}
        done[kind].append((output, [each for each in noted[before:] if id(each[0]) not in known]))
        return output

    for block in parts.blocks(lm):
        block.forward = partial(forward, block, block.forward)
    return repeated
