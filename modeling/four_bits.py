"""--quantize 4bit: frozen matrices in the NF4 of bitsandbytes, unpacked only for the moment of their product.

The bytes are ordinary frozen parameters, so FSDP slices, gathers and offloads them like any others. The layers of
bitsandbytes itself keep them where FSDP cannot bring them back for backward.
"""

from collections.abc import Iterator
from functools import cache, partial
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

from errors import import_extra
from modeling import parts
from modeling.sdpa import working_dtype

BLOCK, SCALES_BLOCK = 64, 256  # weights that share a scale, and 8-bit scales that share one of 32 bits
BYTES = 0.5 + 1 / BLOCK + 4 / BLOCK / SCALES_BLOCK  # for each weight
CHUNK = 2**20  # weights quantized at once, which takes about 20 bytes each on a CPU


@cache  # every product asks for it
def functional() -> Any:
    return import_extra("bitsandbytes", "--quantize").functional


def candidates(lm: Any, rules: int) -> Iterator[Tensor]:
    """Yield the weights to quantize: every linear layer's but the head's, and the experts' unless `rules` is 1."""
    head = parts.head_layers(lm)
    for name, module in lm.named_modules():
        if type(module) in (nn.Linear, Conv1D) and module not in head and "lora_" not in name:
            yield module.weight
        elif rules > 1:
            yield from parts.expert_weights(module).values()


def quantize(weight: Tensor, dtype: torch.dtype, device: torch.device, nested: bool) -> tuple[Tensor, Any]:
    """Do what quantize_4bit does, but a chunk at a time to save memory. `nested` quantizes the scales too."""
    bnb, flat = functional(), weight.reshape(-1)
    codes = torch.empty(-(-len(flat) // 2), dtype=torch.uint8, device=device)
    scales = torch.empty(-(-len(flat) // BLOCK), dtype=torch.float32, device=device)
    for chunk, its_codes, its_scales in zip(
        flat.split(CHUNK), codes.split(CHUNK // 2), scales.split(CHUNK // BLOCK), strict=True
    ):
        made, state = bnb.quantize_4bit(chunk.to(device, dtype), blocksize=BLOCK, quant_type="nf4")
        its_codes[:], its_scales[:] = made.flatten(), state.absmax
    more = {}
    if nested:
        offset = scales.double().mean().float()  # in fp32, the order of the sum would vary with the hardware
        scales, inner = bnb.quantize_blockwise(scales - offset, blocksize=SCALES_BLOCK)
        more = {"offset": offset, "state2": inner}
    return codes, bnb.QuantState(scales, weight.shape, state.code, BLOCK, "nf4", dtype, **more)


class Packed(nn.Module):
    """A weight in 4 bits, with its scales. The `inner` values dequantize the scales, if those are quantized too."""

    def __init__(self, codes: Tensor, state: Any) -> None:
        super().__init__()
        self.shape, self.block, self.kind = state.shape, state.blocksize, state.quant_type
        self.inner_block = state.state2.blocksize if state.nested else 0
        # Both as bytes, which mixed precision leaves alone.
        self.codes = nn.Parameter(codes.flatten().clone(), requires_grad=False)
        self.scales = nn.Parameter(state.absmax.view(torch.uint8).clone(), requires_grad=False)
        inner = (state.state2.absmax, state.state2.code, state.offset) if state.nested else (None,) * 3
        for name, tensor in zip(("inner_scales", "inner_code", "offset"), inner, strict=True):
            self.register_buffer(name, None if tensor is None else tensor.clone(), persistent=False)

    def layout(self) -> tuple[Any, ...]:
        """List the arguments that _unpack takes between the scales and the dtype."""
        inner = self.inner_scales, self.inner_code, self.offset
        return *inner, list(self.shape), self.block, self.inner_block, self.kind

    def unpack(self, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        """Dequantize the weight. The bytes are arguments, because backward must use those that autograd kept."""
        return _unpack(codes, scales, *self.layout(), dtype=dtype)


def _unpack(codes: Tensor, scales: Tensor, *layout: Any, dtype: torch.dtype) -> Tensor:
    inner_scales, inner_code, offset, shape, block, inner_block, kind = layout
    bnb = functional()
    if inner_block:
        scales = bnb.dequantize_blockwise(scales, None, inner_scales, inner_code, None, inner_block)
        scales += offset
    state = bnb.QuantState(scales.view(torch.float32), torch.Size(shape), None, block, kind, dtype)
    weight: Tensor = bnb.dequantize_4bit(codes[:, None], state)
    return weight


@torch.library.custom_op("hometrain::packed_product", mutates_args=())
def _opaque_product(
    x: Tensor,
    transposed: bool,
    codes: Tensor,
    scales: Tensor,
    inner_scales: Tensor | None,
    inner_code: Tensor | None,
    offset: Tensor | None,
    shape: list[int],
    block: int,
    inner_block: int,
    kind: str,
) -> Tensor:
    """Unpack and multiply as one operator, so that the compiler neither breaks its graph nor keeps the weight."""
    weight = _unpack(codes, scales, inner_scales, inner_code, offset, shape, block, inner_block, kind, dtype=x.dtype)
    return x @ (weight.T if transposed else weight)


@_opaque_product.register_fake
def _(x: Tensor, transposed: bool, *packed: Any) -> Tensor:
    outputs, inputs = packed[5]
    return x.new_empty(*x.shape[:-1], outputs if transposed else inputs)


def _keep_packed(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[2:7])
    ctx.transposed, ctx.settings = inputs[1], inputs[7:]


_opaque_product.register_autograd(
    lambda ctx, grad: (_opaque_product(grad, not ctx.transposed, *ctx.saved_tensors, *ctx.settings), *[None] * 10),
    setup_context=_keep_packed,
)


class Product(torch.autograd.Function):
    """x @ weight.T + bias. Backward unpacks the weight again, where autograd would have kept it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, packed: Packed) -> Tensor:
        ctx.save_for_backward(codes, scales)
        ctx.packed = packed
        return F.linear(x, packed.unpack(codes, scales, x.dtype), None if bias is None else bias.to(x.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad @ ctx.packed.unpack(*ctx.saved_tensors, grad.dtype), None, None, None, None


def linear(layer: Any, x: Tensor) -> Tensor:
    packed, x = layer.packed["weight"], x.to(working_dtype(x))
    out: Tensor
    if torch.compiler.is_compiling():
        out = _opaque_product(x, True, packed.codes, packed.scales, *packed.layout())
        return out if layer.bias is None else out + layer.bias.to(x.dtype)
    out = Product.apply(x, packed.codes, packed.scales, layer.bias, packed)
    return out


def install(layer: Any, name: str, packed: Packed) -> None:
    """Replace a layer's weight with its 4-bit form. A placeholder of NaNs stays, for code that asks for its shape."""
    old = getattr(layer, name)
    delattr(layer, name)
    layer.register_buffer(name, packed.codes.new_full((), torch.nan, dtype=old.dtype).expand(old.shape), False)
    if not hasattr(layer, "packed"):
        layer.packed = nn.ModuleDict()
    layer.packed[name] = packed
    if old.ndim == 2:
        layer.forward = MethodType(linear, layer)  # the compiler would build a graph for each partial


def unpack_experts_in_forward(lm: Any, kept_for_backward: bool) -> None:
    """Make each layer of 4-bit experts dequantize its weights for the length of its forward, adapters included.

    The experts get activation checkpointing of their own, so that autograd keeps no dequantized weights, unless
    `kept_for_backward` says that the whole block has it.
    """
    for module in lm.children():
        experts = module.get_base_layer() if hasattr(module, "get_base_layer") else module
        if "Expert" in type(experts).__name__ and hasattr(experts, "packed"):
            forward = torch.compiler.disable(partial(with_experts, experts, module.forward))
            module.forward = forward if kept_for_backward else partial(checkpoint, forward, use_reentrant=False)
            vars(module)["forward_of_experts"] = forward
        else:
            unpack_experts_in_forward(module, kept_for_backward)


def recompute_experts_only_with(block: nn.Module) -> None:
    """Remove the experts' own activation checkpointing once their block has it, or they would run three times."""
    for module in block.modules():
        if forward := vars(module).pop("forward_of_experts", None):
            module.forward = forward


def with_experts(experts: Any, forward: Any, *args: Any, **kwargs: Any) -> Any:
    blanks = {name: getattr(experts, name) for name in experts.packed}
    try:
        for name, packed in experts.packed.items():
            setattr(experts, name, packed.unpack(packed.codes, packed.scales, blanks[name].dtype))
        return forward(*args, **kwargs)
    finally:
        for name, blank in blanks.items():
            setattr(experts, name, blank)
