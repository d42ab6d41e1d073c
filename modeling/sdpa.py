"""torch's attention kernels, each called in the way that keeps it off the slow path.

Packed conversations are (tokens, heads, size) tensors, and `bounds` runs from 0 to the number of tokens.
With shared prefixes it has two rows, for the queries and for the keys: a sequence's queries are those of its last keys.
"""

import inspect
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.nn.attention.varlen import varlen_attn

VARLEN_GROUPS = "enable_gqa" in inspect.signature(varlen_attn).parameters  # not in torch 2.11


@torch.compiler.assume_constant_result
def has_flash(device: torch.device, dtype: torch.dtype) -> bool:
    """Tell whether flash attention trains on this device in this type. It needs 16 bits, and Ampere if NVIDIA."""
    return device.type == "cuda" and dtype.itemsize == 2 and _torch_offers_flash(device, dtype)


@cache
def _torch_offers_flash(device: torch.device, dtype: torch.dtype) -> bool:
    """Ask torch about a typical layer with grouped heads. No kernel runs, and fake tensors are set aside for it."""
    with unset_fake_temporarily(), torch.cuda.device(device):
        query, key = (torch.empty(1, heads, 8, 64, device=device, dtype=dtype, requires_grad=True) for heads in (2, 1))
        call = torch.backends.cuda.SDPAParams(query, key, key, None, 0.0, True, True)  # causal, and grouped
        return torch.backends.cuda.can_use_flash_attention(call)


def working_dtype(x: Tensor) -> torch.dtype:
    kind = "cuda" if x.is_cuda else "mps" if x.is_mps else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype


def repeated(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Repeat the key and value heads until there is one for each query head."""
    groups = query.shape[1] // key.shape[1]
    return (key, value) if groups == 1 else (key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1))


def copies(x: Tensor, places: Tensor) -> Tensor:
    """Compute x[places] in fp32. Backward adds up the gradients of a row's copies, which 16 bits would round away."""
    return x.float().index_select(0, places).to(x.dtype)


def for_fused_kernel(query: Tensor, key: Tensor, value: Tensor, masked: bool = False) -> tuple[Tensor, Tensor]:
    """Repeat grouped heads on a GPU without flash attention, or SDPA would keep a score for every pair of tokens."""
    flash = not masked and key.shape[-1] == value.shape[-1] <= 256 and has_flash(query.device, working_dtype(value))
    return (key, value) if flash or query.is_cpu else repeated(query, key, value)


def causal(query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int, dropout: float = 0.0) -> Tensor:
    """Causal attention over (lines, heads, width, size) tensors, with each line as one sequence."""
    width, prefix, band = key.shape[2], key.shape[2] - query.shape[2], None
    if 0 < prefix < width / 4:  # is_causal needs a query for each key, and a few idle ones cost less than a mask
        return causal(F.pad(query, (0, 0, prefix, 0)), key, value, scale, window, dropout)[:, :, prefix:]
    if prefix or 0 < window < width:
        band = torch.ones(width - prefix, width, dtype=torch.bool, device=query.device).tril(prefix)
        band = band.triu(prefix + 1 - window) if window else band
    key, value = for_fused_kernel(query, key, value, masked=band is not None)
    grouped = key.shape[1] != query.shape[1]
    return F.scaled_dot_product_attention(
        query, key, value, band, dropout, is_causal=band is None, scale=scale, enable_gqa=grouped
    )


def varlen(
    q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, scale: float | None, window: int, longest: int | None = None
) -> Tensor:
    """Attend within each conversation, in one call of flash attention. Its work is sized by the longest one."""
    options: dict[str, Any] = {"scale": scale, "window_size": (window - 1, 0)}  # -1 is no limit
    if VARLEN_GROUPS:
        options["enable_gqa"] = True
    else:
        k, v = repeated(q, k, v)
    longest = len(k) if longest is None else longest
    queries, keys = bounds.unbind() if bounds.ndim == 2 else (bounds, bounds)
    out: Any = varlen_attn(q.contiguous(), k.contiguous(), v.contiguous(), queries, keys, longest, longest, **options)
    return out


def by_lengths(
    q: Tensor, k: Tensor, v: Tensor, lengths: list[Any], scale: float | None, window: int, dropout: float = 0.0
) -> Tensor:
    queries, keys = lengths if isinstance(lengths[0], list) else (lengths, lengths)
    cut = [x.transpose(0, 1)[None].split(sizes, 2) for x, sizes in ((q, queries), (k, keys), (v, keys))]
    pieces = zip(*cut, strict=True)
    return torch.cat([causal(a, b, c, scale, window, dropout)[0].transpose(0, 1) for a, b, c in pieces])


@torch.compiler.disable
def loop(q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, scale: float | None, window: int, dropout: float) -> Tensor:
    """Attend within each conversation, one at a time and on any device. `bounds` is on the host, so nothing syncs."""
    return by_lengths(q, k, v, bounds.diff().numpy().tolist(), scale, window, dropout)


@torch.library.custom_op("hometrain::loop", mutates_args=())
def opaque_loop(q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, scale: float | None, window: int) -> Tensor:
    """Run `loop` as one operator, so that torch.compile needs one graph for all lengths of conversations."""
    return loop(q, k, v, bounds, scale, window, 0.0).contiguous()


@torch.library.custom_op("hometrain::loop_backward", mutates_args=())
def opaque_loop_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, scale: float | None, window: int
) -> list[Tensor]:
    """Run the forward again to get its gradients, since a custom operator keeps no autograd graph."""
    lengths = bounds.diff().numpy().tolist()
    backward = torch.func.vjp(lambda q, k, v: by_lengths(q, k, v, lengths, scale, window), q, k, v)[1]
    return [each.contiguous() for each in backward(grad)]


def keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.settings = inputs[4:]


opaque_loop.register_fake(lambda q, k, v, *rest: q.new_empty(*q.shape[:2], v.shape[2]))
opaque_loop_backward.register_fake(lambda grad, q, k, v, *rest: [x.new_empty(x.shape) for x in (q, k, v)])
opaque_loop.register_autograd(
    lambda ctx, grad: (*opaque_loop_backward(grad, *ctx.saved_tensors, *ctx.settings), None, None, None),
    setup_context=keep_inputs,
)
