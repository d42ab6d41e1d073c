"""Attention for packed lines on a CPU: each conversation by itself.

With a mask, SDPA still multiplies every pair of tokens in a line, and most pairs are then thrown
away. A GPU hardly notices and would pay more for many small kernels; a CPU spends a fifth of its
time on it.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

NAME = "sdpa_by_conversation"
SDPA = AttentionInterface()["sdpa"]


def by_conversation(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> Any:
    length = query.shape[2]
    square = mask is not None and mask.dtype == torch.bool and mask.shape == (len(query), 1, length, length)
    if not square or torch.compiler.is_compiling() or any(
        isinstance(option, Tensor) and option.ndim > 2 for option in options.values()  # a bias for each pair
    ):  # fmt: skip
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
    if lm.config._attn_implementation == "sdpa":
        AttentionInterface.register(NAME, by_conversation)
        AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])
        lm.set_attn_implementation(NAME)


def drop_masks(lm: Any) -> None:
    """For the memory plan. transformers builds a mask for fake tensors where real plain text would need none."""
    if lm.config._attn_implementation == "sdpa":
        AttentionInterface.register("sdpa_unmasked", SDPA)  # a name with no mask function gets no mask
        lm.set_attn_implementation("sdpa_unmasked")
