"""The weights that a run starts from: pretrained or random, in 4 bits or streamed, and with or without adapters."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import nn

from config import ModelSpec
from modeling import architecture, built_in, four_bits, host_embedding, lora, parts, streaming
from modeling.derived import Derived
from modeling.loading import Pretrained
from system import memory

WHOLE_IN_RAM = 2e8  # parameters; a larger model is read a tensor at a time, straight onto its device
MERGE_IN_FP32 = 2e9  # parameters; a larger base for LoRA is merged in its own 16 bits, to spare the disk


def plain_folder(spec: ModelSpec, config: Any, derived: Derived) -> Path | None:
    """Download the model and give its folder, if it is small, all of it trains, and one file has just its weights.

    from_pretrained suits such a model. It holds all weights in RAM at once, and fills in missing ones at random.
    """
    changed = spec.from_scratch or spec.lora or spec.quantize or spec.lean
    if changed or spec.trust_remote_code or architecture.has_tower(config) or architecture.quantization(config):
        return None
    base = Pretrained(spec, config, torch.float32, derived)  # it says what is wrong with the files, if anything
    if sum(p.numel() for p in base.name_of) > WHOLE_IN_RAM:
        return None
    return base.files.folder_with({name: list(p.shape) for p, name in base.name_of.items()})


def to_device(spec: ModelSpec, lm: Any, device: torch.device) -> Any:
    """Bring a model from from_pretrained to the state in which `load` leaves one."""
    for p in lm.parameters():
        p.data = p.data.to(device, copy=True)  # even on a CPU, or the weight would still be mapped from its file
    parts.move_buffers(lm, device)
    torch.manual_seed(spec.seed)  # for the layers that a script may add
    _fuse_gelu(lm)
    memory.give_back_host_memory()
    return lm


def load(
    spec: ModelSpec,
    config: Any,
    device: torch.device,
    dtype: torch.dtype,
    derived: Derived,
    onto: torch.device | None = None,
) -> Any:
    """Build any model with its starting weights. They go to `onto`, or else to RAM unless they are quantized."""
    onto = onto or (device if spec.quantize else torch.device("cpu"))
    weights = weight_dtype(spec, device, dtype)
    if spec.from_scratch:
        torch.manual_seed(spec.seed)  # new weights are drawn on the CPU, so that they are the same on any hardware
        lm = adapt(spec, random_model(spec, config, torch.float32, derived), derived)
        for p in lm.parameters():
            p.data = p.data.to(onto, weights)
    else:
        base = Pretrained(spec, config, weights, derived, bool(spec.quantize))
        lm = adapt_placeholders(spec, base)
        if derived.embedding_on_host:
            host_embedding.load(lm, base, onto)
        streamed = streaming.load(lm, base, onto)
        base.fill((p for p in lm.parameters() if p not in streamed), onto)
        four_bits.unpack_experts_in_forward(lm, spec.activation_checkpointing)
    parts.move_buffers(lm, onto)
    memory.give_back_host_memory()
    return lm


def adapt_placeholders(spec: ModelSpec, base: Pretrained) -> Any:
    """Do what `adapt` does, to a model whose weights have not been read yet."""
    torch.manual_seed(spec.seed)
    lm, rows = adapt(spec, base.lm, base.derived), list(base.derived.token_rows)
    for layer in lora.row_layers(lm) if rows else ():  # peft has copied them from a placeholder
        layer.trainable_tokens_delta["default"].data = base.read(layer.base_layer.weight)[rows].float()
    return lm


def meta_model(spec: ModelSpec, config: Any, dtype: torch.dtype, derived: Derived) -> Any:
    """Build the run's model on the meta device, where it has shapes and no data."""
    with torch.device("meta"):
        return adapt(spec, random_model(spec, copy.deepcopy(config), dtype, derived), derived)


def weight_dtype(spec: ModelSpec, device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """Choose the weights' type: fp32, as small updates round away in 16 bits, unless they are frozen or --lean's."""
    return dtype if spec.lean or (spec.lora and device.type == "cuda") else torch.float32


def random_model(spec: ModelSpec, config: Any, dtype: torch.dtype, derived: Derived) -> Any:
    auto_class = architecture.auto_class(spec, config, derived)
    return built_in.rescaled(spec, auto_class.from_config(config, dtype=dtype, **architecture.options(spec, config)))


def adapt(spec: ModelSpec, lm: Any, derived: Derived) -> Any:
    """Take out a vision tower, fuse GELU, and add LoRA's adapters."""
    if architecture.sets_tower_aside(spec, lm.config, derived):
        parts.drop_towers(lm)
    _fuse_gelu(lm)
    return lora.add_for(spec, lm, derived) if spec.lora else lm


def _fuse_gelu(lm: nn.Module) -> None:
    """Replace GPT-2's GELU, which takes several operations, with torch's: the same function in one kernel."""
    for module in list(lm.modules()):
        for name, child in module.named_children():
            if type(child).__name__ in ("NewGELUActivation", "FastGELUActivation"):
                setattr(module, name, nn.GELU(approximate="tanh"))
