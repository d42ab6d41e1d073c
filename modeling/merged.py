"""For sampling, give linear layers a copy of their weight that is ready to multiply, as far as memory allows.

Otherwise every token pays for the adapter's two products, for unpacking 4 bits, and for autocast's cast to 16 bits.
The model's own weights are only read, so training goes on from the same bits.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from modeling import fused_lora
from modeling.sdpa import working_dtype
from system.hardware import send


@contextmanager
def merged(lm: nn.Module, memory: int) -> Iterator[int]:
    """Enter it under the autocast that the model will run in. It yields the bytes that the copies take."""
    taken = 0
    with ExitStack() as stack:
        for layer, base in _layers_that_gain(lm):
            dtype = working_dtype(base.weight)
            if (size := base.weight.numel() * dtype.itemsize) <= (memory - taken) / 3:  # making it takes more
                taken += size
                stack.callback(_put_back, layer, vars(layer).get("forward"))
                bias = None if base.bias is None else base.bias.to(dtype)
                layer.forward = partial(_linear, _weight(layer, base, dtype), bias)
        yield taken


def _layers_that_gain(layer: Any) -> Iterator[tuple[Any, Any]]:
    """Yield each such layer, with the layer that holds its weight: the one inside an adapter, or else itself."""
    is_adapter = fused_lora.is_plain_adapter(layer) and not fused_lora.needs_peft(layer, layer.lora_A["default"].weight)
    if not is_adapter and type(layer) not in (nn.Linear, Conv1D):
        for child in layer.children():
            yield from _layers_that_gain(child)
        return
    base, own = layer.base_layer if is_adapter else layer, vars(layer).get("forward")
    is_packed = hasattr(base, "packed")
    if own and not is_packed and getattr(own, "func", own).__module__ != fused_lora.__name__:  # a script's own forward
        return
    # A weight that is streamed from RAM, or belongs to another pipeline stage, is a single number that is expanded.
    is_here = all(p.is_contiguous() for p in base.parameters())
    if is_here and (is_adapter or is_packed or base.weight.dtype != working_dtype(base.weight)):
        yield layer, base


def _weight(layer: Any, base: Any, dtype: torch.dtype) -> Tensor:
    weight = fused_lora.frozen_weight(base)(dtype)
    if layer is base:
        return weight
    up, down = layer.lora_B["default"].weight.float(), layer.lora_A["default"].weight.float()
    with torch.autocast(up.device.type, enabled=False):
        exact = weight.float().addmm(up, down, alpha=layer.scaling["default"])
    return exact if dtype == torch.float32 else _rounded_without_bias(exact, dtype)


def _rounded_without_bias(exact: Tensor, dtype: torch.dtype) -> Tensor:
    """Round stochastically, with a fixed pattern. To the nearest 16-bit number, a small adapter would vanish."""
    step = round(torch.finfo(dtype).eps / torch.finfo(torch.float32).eps)  # between two of them, in fp32's last bits
    by_row, by_column = (_noise(axis, count, step) for axis, count in enumerate(exact.shape))
    noise = (send(by_row[:, None], exact.device) + send(by_column, exact.device)).bitwise_and_(step - 1)
    return exact.view(torch.int32).add_(noise).bitwise_and_(-step).view(torch.float32).to(dtype)


@cache  # every step of --reward merges every layer
def _noise(axis: int, count: int, step: int) -> np.ndarray:
    return np.random.RandomState(axis).randint(step, size=count, dtype=np.int32)


def _linear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    return F.linear(x.to(weight.dtype), weight, bias)


def _put_back(layer: nn.Module, forward: Any) -> None:
    del layer.forward
    if forward:
        layer.forward = forward
