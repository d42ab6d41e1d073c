"""LoRA and QLoRA in few operations, for runs without --compile. Each operation is a kernel to launch on a GPU.

peft computes base(x) + up(down(x)) * scale, which passes over the layer's whole output five times, and more in
backward. Here the two products add up in one tensor, and the scale goes on the narrow result of `down`.
RMSNorm, which transformers spells out in eight operations, becomes torch's own, which is one kernel on a GPU.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from modeling import four_bits
from modeling.sdpa import working_dtype

Frozen = Callable[[torch.dtype], Tensor]  # gives a frozen weight as (outputs, inputs), unpacked if it has 4 bits


def use_in(lm: nn.Module) -> None:
    for module in lm.modules():
        if "forward" in vars(module):  # the user's own, or that of 4-bit weights
            continue
        if is_plain_adapter(module):
            module.forward = partial(_adapted_linear, module)
        elif (epsilon := _epsilon_of_plain_rms_norm(module)) is not None:
            module.forward = partial(_rms_norm, module, epsilon)


def is_plain_adapter(layer: Any) -> bool:
    """Tell whether this is peft's wrapper of a linear layer, with one ordinary adapter that has no bias."""
    if type(getattr(layer, "base_layer", None)) not in (nn.Linear, Conv1D) or type(layer).__name__ != "Linear":
        return False
    one = list(getattr(layer, "lora_A", ())) == ["default"]
    return one and not layer.lora_variant and layer.lora_B["default"].bias is None


def _adapted_linear(layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or args or kwargs or needs_peft(layer, x):
        return type(layer).forward(layer, x, *args, **kwargs)
    base, down, up = layer.base_layer, layer.lora_A["default"].weight, layer.lora_B["default"].weight
    rows, frozen = x.to(working_dtype(x)).flatten(0, -2), frozen_weight(base)
    out = _AdapterProduct.apply(rows, down, up, layer.scaling["default"], frozen)
    # Activation checkpointing stops recomputing at the last tensor that is saved. Nothing is saved from here on,
    # so a block's last product, a quarter of its work, is never computed twice.
    with torch.no_grad():
        out.addmm_(rows, frozen(rows.dtype).T)
        if base.bias is not None:
            out += base.bias
    return out.unflatten(0, x.shape[:-1])


def needs_peft(layer: Any, x: Tensor) -> bool:
    """Tell whether the fused product would leave something out. A script may change any of this at any time."""
    base, down, up = layer.base_layer, layer.lora_A["default"], layer.lora_B["default"]
    hooked = any(part._forward_hooks or part._forward_pre_hooks for part in (base, down, up))  # as by Opacus
    replaced = "forward" in vars(base) and getattr(base.forward, "__func__", None) is not four_bits.linear
    thawed = base.weight.requires_grad or (base.bias is not None and base.bias.requires_grad)
    drops = type(layer.lora_dropout["default"]) is not nn.Identity
    switched = layer.disable_adapters or layer.merged or layer.active_adapters != ["default"]
    widened = x.dtype != down.weight.dtype and not _autocasts(x)  # peft then computes the adapter in its 32 bits
    return bool(hooked or replaced or thawed or drops or switched or widened or x.ndim < 2)


def _autocasts(x: Tensor) -> bool:
    return torch.amp.is_autocast_available(x.device.type) and torch.is_autocast_enabled(x.device.type)


def frozen_weight(base: Any) -> Frozen:
    if hasattr(base, "packed"):
        packed = base.packed["weight"]
        return partial(packed.unpack, packed.codes, packed.scales)
    weight: Tensor = base.weight
    return (weight.T if isinstance(base, Conv1D) else weight).to


def _scaled_product(a: Tensor, b: Tensor, scale: float) -> Tensor:
    return torch.addmm(b[0], a, b, beta=0, alpha=scale)  # with a beta of 0, the first argument is not read


class _AdapterProduct(torch.autograd.Function):
    """Forward gives the adapter's part of the output. Backward is the whole layer's, the frozen weight included."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, down: Tensor, up: Tensor, scale: float, frozen: Frozen) -> Tensor:
        down, up = down.to(x.dtype), up.to(x.dtype)
        narrow = _scaled_product(x, down.T, scale)
        ctx.save_for_backward(x, narrow, down, up)
        ctx.scale, ctx.frozen = scale, frozen
        return narrow @ up.T

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, narrow, down, up = ctx.saved_tensors
        grad_narrow = _scaled_product(grad, up, ctx.scale)
        grad_x = (grad @ ctx.frozen(grad.dtype)).addmm_(grad_narrow, down) if ctx.needs_input_grad[0] else None
        return grad_x, grad_narrow.T @ x, grad.T @ narrow, None, None


def _epsilon_of_plain_rms_norm(norm: Any) -> float | None:
    """Return the module's epsilon if it computes what F.rms_norm does. Gemma's does not: it adds 1 to its weight."""
    epsilon, weights = getattr(norm, "variance_epsilon", getattr(norm, "eps", None)), dict(norm.named_parameters())
    if not type(norm).__name__.endswith("RMSNorm") or not isinstance(epsilon, float) or list(weights) != ["weight"]:
        return None
    weight = torch.linspace(0.5, 2, norm.weight.numel(), device="cpu").view(norm.weight.shape)
    x = (weight - 1) * torch.tensor([1.0, -(epsilon**0.5)], device="cpu").view(2, *[1] * weight.ndim)
    try:
        own = torch.func.functional_call(norm, {"weight": weight}, (x,))
    except (RuntimeError, TypeError):  # it takes a gate too, or has buffers
        return None
    return epsilon if torch.allclose(own, F.rms_norm(x, weight.shape, weight, epsilon), atol=1e-5) else None


def _rms_norm(norm: Any, epsilon: float, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or args or kwargs or x.dtype != norm.weight.dtype or x.is_meta:
        return type(norm).forward(norm, x, *args, **kwargs)
    with torch.autocast(x.device.type, enabled=False):  # it sums in fp32 by itself, and autocast would return fp32
        return F.rms_norm(x, norm.weight.shape, norm.weight, epsilon)
