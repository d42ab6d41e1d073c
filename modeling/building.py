"""The weights that a run starts from: pretrained or random, in 4 bits or streamed, and with or without adapters."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from config import ModelSpec
from modeling import architecture, built_in, files, four_bits, host_embedding, lora, parts, streaming
from modeling.derived import Derived
from modeling.loading import Pretrained
from system import memory

MERGE_IN_FP32 = 2e9  # parameters; a larger base for LoRA is merged in its own 16 bits, to spare the disk


def plain_folder(spec: ModelSpec, config: Any, derived: Derived) -> Path | None:
    """Download the model and give its folder, if all of it trains and one file has its weights just as it needs them.

    from_pretrained can load such a model. It cannot pack or stream one, and fills in missing weights at random.
    """
    changed = spec.from_scratch or spec.lora or spec.quantize or spec.lean
    if changed or spec.trust_remote_code or architecture.has_tower(config) or architecture.quantization(config):
        return None
    base = Pretrained(spec, config, torch.float32, derived)  # it says what is wrong with the files, if anything
    return base.files.folder_with({name: list(p.shape) for p, name in base.name_of.items()})


@contextmanager
def one_weight_at_a_time(device: torch.device) -> Iterator[None]:
    """Make from_pretrained move each weight to the device as soon as it is read, so that RAM never holds them all.

    Its own `device_map` needs accelerate, maps the file into memory, and reads ahead without a limit.
    """

    def move(module: nn.Module, name: str, p: nn.Parameter) -> None:
        if not p.is_meta:
            # A weight may still be in safetensors' own buffer, which is not aligned as a CPU's kernels want it.
            p.data = p.data.to(device, copy=p.is_cpu and not p.untyped_storage().resizable())

    with (
        register_module_parameter_registration_hook(move),
        mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),
        mock.patch.object(transformers.modeling_utils, "safe_open", lambda path, *_, **__: files.opened(path)),
        mock.patch.object(transformers.utils.logging, "_tqdm_active", False),
    ):
        yield


def finish(spec: ModelSpec, lm: Any, device: torch.device) -> Any:
    """Bring a model from from_pretrained to the state in which `load` leaves one."""
    torch.manual_seed(spec.seed)  # for the layers that a script may add
    _fuse_gelu(lm)
    parts.move_buffers(lm, device)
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
    onto, weights = onto or (device if spec.quantize else torch.device("cpu")), weight_dtype(spec, device, dtype)
    if spec.from_scratch:
        torch.manual_seed(spec.seed)  # new weights are drawn on the CPU, so that they are the same on any hardware
        lm = adapt(spec, random_model(spec, config, torch.float32, derived), derived)
        for p in lm.parameters():
            p.data = p.data.to(onto, weights)
    else:
        base = Pretrained(spec, config, weights, derived, bool(spec.quantize))
        lm = adapt_placeholders(spec, base)
        if base.derived.embedding_on_host:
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
    """Small updates round away in 16 bits, so those are for weights that LoRA freezes, and for --lean's rounding."""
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
    """GPT-2 spells its GELU out in several operations. torch's is the same function in one kernel."""
    for module in list(lm.modules()):
        for name, child in module.named_children():
            if type(child).__name__ in ("NewGELUActivation", "FastGELUActivation"):
                setattr(module, name, nn.GELU(approximate="tanh"))
