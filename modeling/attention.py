"""Causal attention that is told where the conversations end, and so needs no mask.

Left alone, transformers reads the positions back from the GPU in every micro-batch, and builds a dense mask
that rules out flash attention. But it hands a 4-D mask on to the attention function unread. So we send
the bounds of the conversations in the mask's place (see `layout`), and `attend` takes them out again.
Rows that share a prefix have it in the line once, and each attends to a copy of its keys and values (`shared_layout`).
A call that brings a real mask, or none, gets what transformers would have given it.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface

from modeling import sdpa
from system.hardware import send
from tokenizing.prefixes import Merged

NAME = "sdpa_by_conversation"
SDPA = AttentionInterface()["sdpa"]
LONGEST_KEPT_MASK = 1024  # keys; a mask grows with the square of the length, and the memory plan does not count it


def layout(bounds: Sequence[int], varlen_on: torch.device | None = None) -> Tensor:
    """Make the tensor that is passed in the mask's place. With no bounds, each line is one sequence.

    The variable-length kernel reads them as int32 on its GPU. For the loop they stay on the host, as int64.
    The kernel also wants the longest length. That travels as the size of dimension 1, which takes no memory,
    and which the compiler can leave open where it would build a graph for each plain number.
    """
    if not bounds or varlen_on is None:
        return torch.tensor([[[bounds]]], dtype=torch.int64)
    longest = max(2, *(end - start for start, end in pairwise(bounds)))  # a size of 1 would get a graph of its own
    return send(np.array(bounds, dtype=np.int32), varlen_on).expand(1, longest, 1, -1)


def shared_layout(merged: Merged, device: torch.device, varlen: bool) -> Tensor:
    """Do what `layout` does for shared prefixes: pass the queries' bounds, the keys' bounds and each key's place.

    The number of bounds travels as the size of dimension 0, which is therefore above 1 only here.
    """
    numbers = torch.from_numpy(np.concatenate([merged.bounds, merged.key_bounds, merged.keys]))
    numbers = numbers.to(torch.int32 if varlen else torch.int64)
    numbers = numbers.pin_memory() if device.type == "cuda" else numbers
    numbers = numbers.to(device, non_blocking=True) if varlen else numbers
    return numbers.expand(len(merged.bounds), max(2, int(np.diff(merged.key_bounds).max())), 1, -1)


def attend(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> Any:
    """Compute attention for transformers, from (lines, heads, width, size) to (lines, width, heads, size)."""
    if mask is None:
        key, value = sdpa.for_fused_kernel(query, key, value)
        if key.shape[1] == query.shape[1]:  # hide the module's count of groups, or they would be repeated again
            module = SimpleNamespace(is_causal=getattr(module, "is_causal", True))
        return SDPA(module, query, key, value, None, **options)
    if mask.dtype not in (torch.int32, torch.int64):
        is_one = query.shape[2] == mask.shape[1] == 1 and options.get("position_bias") is None
        masked = by_conversation if query.is_cpu else _one_token if is_one else SDPA
        return masked(module, query, key, value, mask, **options)

    scale, window, dropout = options.get("scaling"), options.get("sliding_window") or 0, options.get("dropout", 0.0)
    if not mask.numel():
        return sdpa.causal(query, key, value, scale, window, dropout).transpose(1, 2).contiguous(), None
    # Autocast does not reach into the kernels below, and rotary embeddings leave queries and keys in fp32.
    dtype = sdpa.working_dtype(value)
    q, k, v = (x.to(dtype).transpose(1, 2).flatten(0, 1) for x in (query, key, value))
    if len(mask) == 1:
        out = _packed(q, k, v, mask[0, 0, 0], mask.shape[1], scale, window, dropout)
    elif _keeps_little(mask, len(q)):
        out = _shared(q, k, v, mask, scale, window)
    else:  # computed again in backward, or every layer would keep a copy of the prefix for each row
        out = checkpoint(_shared, q, k, v, mask, scale, window, use_reentrant=False, preserve_rng_state=False)
    return out.unflatten(0, (len(query), -1)), None


def _one_token(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, **options: Any) -> Any:
    """Treat a group's heads as several queries of one head. With a mask, transformers would copy the cache for each."""
    grouped = query.reshape(len(query), key.shape[1], -1, query.shape[3])
    out, _ = SDPA(SimpleNamespace(is_causal=False), grouped, key, value, mask, **options)
    return out.transpose(1, 2).reshape(len(query), 1, query.shape[1], -1), None


def _keeps_little(layout: Tensor, queries: int) -> bool:
    """Tell whether the copied keys and values are few enough to keep for backward, as a pair's prompt is."""
    if torch.compiler.is_compiling():  # each answer would need a graph of its own
        return False
    keys, has_masks = layout.shape[3] - 2 * len(layout), layout.dtype == torch.int64
    return keys <= 2 * queries and not (has_masks and layout.shape[1] > LONGEST_KEPT_MASK)


def _shared(q: Tensor, k: Tensor, v: Tensor, layout: Tensor, scale: float | None, window: int) -> Tensor:
    numbers, count = layout[0, 0, 0], len(layout)
    bounds, keys = numbers[: 2 * count].view(2, count), numbers[2 * count :].to(q.device, non_blocking=True)
    return _packed(q, sdpa.copies(k, keys), sdpa.copies(v, keys), bounds, layout.shape[1], scale, window, 0.0)


def _packed(
    q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, longest: int, scale: float | None, window: int, dropout: float
) -> Tensor:
    if bounds.dtype == torch.int32:
        return sdpa.varlen(q, k, v, bounds, scale, window, longest)
    if torch.compiler.is_compiling() and not dropout:
        return sdpa.opaque_loop(q, k, v, bounds, scale, window)
    return sdpa.loop(q, k, v, bounds, scale, window, dropout)


def by_conversation(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> Any:
    """On a CPU, SDPA multiplies even the pairs that a mask then throws away. So cut the lines up first."""
    length = query.shape[2]
    square = mask.dtype == torch.bool and mask.shape == (len(query), 1, length, length)
    has_pair_bias = any(isinstance(option, Tensor) and option.ndim > 2 for option in options.values())
    if not square or has_pair_bias or torch.compiler.is_compiling():
        return SDPA(module, query, key, value, mask, **options)
    outputs = []
    for line, *tensors in zip(mask.split(1), query.split(1), key.split(1), value.split(1), strict=True):
        # A conversation starts where a token may not see the one before it.
        starts = [0, *(1 + (~line[0, 0].diagonal(-1)).nonzero().flatten()).tolist()]
        spans = list(zip(starts, [*starts[1:], length], strict=True))
        pieces = zip(spans, *(tensor.split([b - a for a, b in spans], 2) for tensor in tensors), strict=True)
        outputs += [SDPA(module, q, k, v, line[..., a:b, a:b], **options)[0] for (a, b), q, k, v in pieces]
    return torch.cat(outputs, 1).unflatten(1, (len(query), length))[0], None


def use_in(lm: Any) -> None:
    # Sparse attention, as in DeepSeek V3.2, gets its mask only under transformers' own names, and would become dense.
    is_sparse = any(type(module).__name__.endswith("Indexer") for module in lm.modules())
    if lm.config._attn_implementation == "sdpa" and not is_sparse:
        AttentionInterface.register(NAME, attend)
        AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])
        lm.set_attn_implementation(NAME)


def drop_masks(lm: Any) -> None:
    """Stop transformers from building masks, as it does for the memory plan's fake tensors but not in training."""
    if lm.config._attn_implementation == "sdpa":
        AttentionInterface.register("sdpa_unmasked", attend)  # a name with no mask function gets no mask
        lm.set_attn_implementation("sdpa_unmasked")


def survey(lm: Any, ids: Tensor) -> list[list[int]]:
    """List each kind of layer as [heads, key heads, key size, value size, window], or none if `attend` won't do.

    A few tokens never reach the edge of a window, so no comparison of outputs would show a wrong one. Instead
    each mask is replaced by a note of what was asked for, which must be what its layer tells the attention.
    """
    kinds: list[list[int]] = []

    def note(local_size: int | None = None, use_vmap: bool = False, **ignored: Any) -> Tensor:
        return torch.tensor([[[[-1 if use_vmap else local_size or 0]]]])  # vmap is for a rule of the model's own

    def spy(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, **options: Any) -> Any:
        window = options.get("sliding_window") or 0
        extras = [name for name, option in options.items() if isinstance(option, Tensor) and option.is_floating_point()]
        if extras or options.get("softcap") or mask.tolist() != [[[[window]]]]:
            raise ValueError("more than causal attention")
        kinds.append([query.shape[1], key.shape[1], key.shape[3], value.shape[3], window])
        return SDPA(module, query, key, value, None, **options)

    if lm.config._attn_implementation not in ("sdpa", NAME):
        return []
    AttentionInterface.register("sdpa_survey", spy)
    AttentionMaskInterface.register("sdpa_survey", note)
    with on_trial(lm):  # it fails if the model computes with its mask
        lm.set_attn_implementation("sdpa_survey")
        lm(input_ids=ids, use_cache=False)
        return [list(kind) for kind in sorted(set(map(tuple, kinds)))]
    return []


@contextmanager
def on_trial(lm: Any) -> Iterator[str]:
    """Try another attention function in this block, which ends quietly if the model fails with it.

    It yields the name of the model's present one, and puts that back at the end.
    """
    before = lm.config._attn_implementation
    try:
        yield before
    except torch.OutOfMemoryError:  # that says nothing about the model, and must not be cached as an answer
        raise
    except Exception:  # each model fails in its own way
        pass
    finally:
        lm.set_attn_implementation(before)
