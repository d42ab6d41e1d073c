"""Ask a model, with a few tiny forward passes, which shortcuts are safe. Nothing here goes by its name."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from errors import UserError


@dataclass(frozen=True)
class Traits:
    plain_head: bool = True  # its logits are a linear head and then logit_rule, so the loss can be chunked
    logit_rule: tuple[float, float | None] = (1.0, None)  # a multiplier, and a soft cap
    packs: bool = False  # conversations in one row do not see each other
    has_unused: bool = False  # some parameters get no gradient from text, such as a vision tower's


def examine(name: str, lm: Any, device: torch.device) -> Traits:
    lm.eval()
    ids = some_ids(lm, device)
    length, used = ids.shape[1], reached(lm(input_ids=ids, use_cache=False).logits)
    has_unused = any(p.requires_grad and id(p) not in used for p in lm.parameters())
    if influence(lm, slice(0, length - 1), input_ids=ids)[-1]:
        raise UserError(f"{name} is not a causal language model (it sees later tokens); choose one like gpt2")
    rule = logit_rule(lm.config.get_text_config())
    return Traits(head_follows(lm, ids, *rule), rule, length == 6 and packs(lm, ids), has_unused)


def some_ids(lm: Any, device: torch.device) -> Tensor:
    length = min(6, getattr(lm.config.get_text_config(), "max_position_embeddings", None) or 6)
    ids: Tensor = torch.arange(1, length + 1, device=device)[None] % lm.get_input_embeddings().num_embeddings
    return ids


def influence(lm: Any, positions: slice, **inputs: Tensor) -> list[bool]:
    """For each token, whether the logits at `positions` depend on it. Unlike a difference, a gradient is exactly 0."""
    leaves: list[Tensor] = []

    def track(module: nn.Module, args: Any, output: Tensor) -> Tensor:
        leaves.append(output.detach().requires_grad_())
        return leaves[-1].clone()

    with lm.get_input_embeddings().register_forward_hook(track):
        logits = lm(**inputs, use_cache=False).logits[:, positions]
    (gradient,) = torch.autograd.grad(logits.float().square().mean(-1).sum(), leaves[0])
    return list(gradient[0].nan_to_num(0, 0, 0).flatten(1).any(1).tolist())


def differ(a: Tensor, b: Tensor, tolerance: float = 0) -> bool:
    """By default, by more than rounding, which is coarser in 16 bits and with a GPU's TF32. A NaN differs."""
    tolerance = tolerance or max(1e-2 if a.is_cuda else 1e-4, 8 * torch.finfo(a.dtype).eps)
    return not bool((a - b).float().abs().sum() <= tolerance * a.float().abs().sum())


def logit_rule(config: Any) -> tuple[float, float | None]:
    multiplier = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
    return multiplier, getattr(config, "final_logit_softcapping", None)


def head_follows(lm: Any, ids: Tensor, multiplier: float, cap: float | None) -> bool:
    """Swap the head's output for a wide ramp, and see whether the model returns what the rule predicts."""
    head, ramps = lm.get_output_embeddings(), []

    def swap(module: nn.Module, args: Any, output: Tensor) -> Tensor:
        ramps.append(torch.linspace(-100, 100, output.numel(), device=output.device).view_as(output))
        return ramps[-1].clone()

    if type(head) is not nn.Linear:
        return False
    with head.register_forward_hook(swap), torch.no_grad():
        logits = lm(input_ids=ids, use_cache=False).logits
    if len(ramps) != 1 or ramps[0].shape != logits.shape or logits.shape[:2] != ids.shape:
        return False
    expected = ramps[0] * multiplier
    return torch.allclose(logits.float(), cap * torch.tanh(expected / cap) if cap else expected, rtol=1e-4, atol=1e-4)


def packs(lm: Any, ids: Tensor) -> bool:
    """Is the second half of a packed row deaf to the first, and the same as it is alone?"""
    positions = torch.arange(6, device=ids.device)[None] % 3
    try:
        if any(influence(lm, slice(3, 6), input_ids=ids, position_ids=positions)[:3]):
            return False
    except (TypeError, ValueError):  # it takes no positions
        return False
    with torch.no_grad():
        packed = lm(input_ids=ids, position_ids=positions, use_cache=False).logits[:, 3:]
        return not differ(packed, lm(input_ids=ids[:, 3:], use_cache=False).logits)


def reached(output: Tensor) -> set[int]:
    """The ids of the parameters that it depends on. Walking the autograd graph costs no memory for gradients."""
    seen: set[Any] = set()
    pending: list[Any] = [output.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending.extend(following for following, _ in node.next_functions)
    return {id(node.variable) for node in seen if hasattr(node, "variable")}
