"""Ask a model, with a few tiny forward passes, which shortcuts are safe. Nothing here goes by its name."""

import inspect
import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from errors import UserError, first_line
from modeling import attention, hybrids, sdpa
from system import console
from tokenizing import cache, prefixes

SIMPLE = (int, float, type(None))  # a layer's own options, such as its window


@dataclass(frozen=True)
class Traits:
    plain_head: bool = True  # its logits are a linear head and then logit_rule, so the loss can be chunked
    logit_rule: tuple[float, float | None] = (1.0, None)  # a multiplier, and a soft cap
    packs: bool = False  # conversations in one row do not see each other
    has_unused: bool = False  # some parameters get no gradient from text, such as a vision tower's
    unmasked: Sequence[Sequence[int]] = ()  # its kinds of attention, if attention.py can run them without a mask
    shares_prefixes: bool = False  # a row may go on from a prefix that is elsewhere in the line
    compiled: bool = False  # no probe finds this: speedups.equip sets it, for the loader and the optimizer


def examine(name: str, lm: Any, device: torch.device, to_share: bool = True) -> Traits:
    """Probe the model, which takes up to 14 passes, or read the cached answers. `to_share` asks about prefixes too."""
    lm.eval()
    key = ["traits", to_share, *_all_that_could_matter(lm, device)]
    found = cache.remembered(key, lambda: vars(_probe(name, lm, device, to_share)))
    return Traits(**found | {"logit_rule": tuple(found["logit_rule"]), "unmasked": found["unmasked"] or ()})


def settings_of(lm: Any) -> str:
    """Spell out the model's config for a cache key. Its name is left out, so that a moved model is the same one."""
    return repr({key: value for key, value in lm.config.to_dict().items() if key != "_name_or_path"})


def _all_that_could_matter(lm: Any, device: torch.device) -> list[Any]:
    """Make the cache key from the model's config, layers, code and some weights, the device and the libraries."""
    weights = [(name, list(p.shape), str(p.dtype), p.requires_grad) for name, p in lm.named_parameters()]
    corners = torch.cat([p.detach()[(0,) * (p.ndim - 1)].reshape(-1)[:4].float().to(device) for p in lm.parameters()])
    options = [value for module in lm.modules() for value in vars(module).values() if isinstance(value, SIMPLE)]
    # A script may have given any module a forward or a hook of its own, and may edit that between two runs.
    functions = [
        function
        for module in lm.modules()
        for function in (module.forward, *module._forward_pre_hooks.values(), *module._forward_hooks.values())
    ]
    codes = [getattr(inspect.unwrap(getattr(each, "func", each)), "__code__", None) for each in functions]
    places = [(code.co_filename, code.co_firstlineno) if code else None for code in codes]
    files = {__file__, attention.__file__, sdpa.__file__, *(place[0] for place in places if place)}
    return [
        *(settings_of(lm), lm.config._attn_implementation, weights, corners.tolist(), options, places),
        {file: os.path.getmtime(file) for file in sorted(files) if os.path.exists(file)},
        *(torch.cuda.get_device_name(device) if device.type == "cuda" else device.type, hybrids.missing_kernels(lm)),
        *(torch.__version__, transformers.__version__),
    ]


def _probe(name: str, lm: Any, device: torch.device, to_share: bool) -> Traits:
    ids = some_ids(lm, device)
    hybrids.call_frozen_layers(lm.train())  # in training, Gemma 3n bypasses one of its layers, and its adapter
    length, used = ids.shape[1], reached(lm(input_ids=ids, use_cache=False).logits)
    lm.eval()
    has_unused = any(p.requires_grad and id(p) not in used for p in lm.parameters())
    _, seen = _influence(lm, slice(0, length - 1), input_ids=ids)
    if seen[-1]:
        raise UserError(f"{name} is not a causal language model (it sees later tokens); choose one like gpt2")
    rule = logit_rule(lm.config.get_text_config())
    packable = length == 6 and packs(lm, ids)
    plain_head, kinds = head_follows(lm, ids, *rule), unmasked(lm, ids) if packable else ()
    shares = bool(to_share and plain_head and kinds) and _shares(lm, ids)
    return Traits(plain_head, rule, packable, has_unused, kinds, shares)


def some_ids(lm: Any, device: torch.device) -> Tensor:
    length = min(6, getattr(lm.config.get_text_config(), "max_position_embeddings", None) or 6)
    ids: Tensor = torch.arange(1, length + 1, device=device)[None] % lm.config.get_text_config().vocab_size
    return ids


def _influence(lm: Any, positions: slice, **inputs: Tensor) -> tuple[Tensor, list[bool]]:
    """Compute the logits at `positions`, and for each token whether they depend on it: if not, its gradient is 0."""
    leaves: list[Tensor] = []

    def track(module: nn.Module, args: Any, output: Tensor) -> Tensor:
        leaves.append(output.detach().requires_grad_())
        return leaves[-1].clone()

    with lm.get_input_embeddings().register_forward_hook(track):
        logits = lm(**inputs, use_cache=False).logits[:, positions]
    (gradient,) = torch.autograd.grad(logits.float().square().mean(-1).sum(), leaves[0])
    return logits.detach(), list(gradient[0].nan_to_num(0, 0, 0).flatten(1).any(1).tolist())


def rounding(device: torch.device, dtype: torch.dtype) -> float:
    """Give the relative error that rounding explains. It is larger in 16 bits, and with a card's TF32."""
    return max(1e-2 if device.type == "cuda" else 1e-4, 8 * torch.finfo(dtype).eps)


def differ(a: Tensor, b: Tensor, tolerance: float = 0) -> bool:
    """Tell whether two tensors differ by more than `tolerance`, or by default than rounding. A NaN differs."""
    tolerance = tolerance or rounding(a.device, a.dtype)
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

    if type(getattr(head, "original_module", head)) is not nn.Linear:  # peft wraps a head that has trainable rows
        return False
    with head.register_forward_hook(swap), torch.no_grad():
        logits = lm(input_ids=ids, use_cache=False).logits
    if len(ramps) != 1 or ramps[0].shape != logits.shape or logits.shape[:2] != ids.shape:
        return False
    expected = ramps[0] * multiplier
    return torch.allclose(logits.float(), cap * torch.tanh(expected / cap) if cap else expected, rtol=1e-4, atol=1e-4)


def packs(lm: Any, ids: Tensor) -> bool:
    """Tell whether the second of two packed conversations ignores the first, and has the logits that it has alone."""
    positions = torch.arange(6, device=ids.device)[None] % 3
    try:
        _, seen = _influence(lm, slice(3, 6), input_ids=ids, position_ids=positions)
    except (TypeError, ValueError):  # it takes no positions
        return False
    if any(seen[:3]):
        return False
    with torch.no_grad():
        packed = lm(input_ids=ids, position_ids=positions, use_cache=False).logits[:, 3:]
        return not differ(packed, lm(input_ids=ids[:, 3:], use_cache=False).logits)


@torch.no_grad()
def unmasked(lm: Any, ids: Tensor) -> list[list[int]]:
    """List the model's kinds of attention layer, if it gives the same logits with bounds in place of a mask."""
    if not (kinds := attention.survey(lm, ids)):
        return []
    packed = {"position_ids": torch.arange(6, device=ids.device)[None] % 3}
    with attention.on_trial(lm) as before:  # it fails if the model reads its mask, as OPT does for its positions
        for bounds, inputs in (((), {}), ((0, 3, 6), packed)):
            expected = lm(input_ids=ids, use_cache=False, **inputs).logits
            attention.use_in(lm)
            found = lm(input_ids=ids, use_cache=False, attention_mask=attention.layout(bounds), **inputs).logits
            lm.set_attn_implementation(before)
            if differ(expected, found):
                return []
        return kinds
    return []


def _shares(lm: Any, ids: Tensor) -> bool:
    """Does a row that goes on from another's prefix see that prefix, and nothing that lies in between?

    A convolution or a recurrent layer goes by the order in the line, and so fails.
    """
    merged = prefixes.merge(np.array([0, 1, 2, 3, 0, 1, 4, 5]), (0, 4, 8))  # it leaves `ids` as they are
    positions = torch.tensor([[0, 1, 2, 3, 2, 3]], device=ids.device)
    inputs = {"position_ids": positions, "attention_mask": attention.shared_layout(merged, ids.device, varlen=False)}
    with attention.on_trial(lm):  # it fails if the model looks at its mask's shape
        with torch.no_grad():
            alone = lm(input_ids=torch.cat([ids[:, :2], ids[:, 4:]], 1), use_cache=False).logits[:, 2:]
        attention.use_in(lm)
        logits, seen = _influence(lm, slice(4, 6), input_ids=ids, **inputs)
        return not any(seen[2:4]) and not differ(alone, logits)
    return False


def varlen_works(
    kinds: Sequence[Sequence[int]], device: torch.device, dtype: torch.dtype, shares: bool = False
) -> bool:
    """Does this card's variable-length kernel give the loop's outputs and gradients, at the model's sizes?"""
    random = torch.Generator().manual_seed(0)
    cases = [torch.tensor([0, 5, 6, 16]), *[torch.tensor([[0, 5, 6, 16], [0, 5, 9, 24]])] * shares]
    try:
        for (heads, key_heads, key_size, value_size, window), bounds in product(kinds, cases):
            keys = int(bounds.max()), key_heads
            shapes = (16, heads, key_size), (*keys, key_size), (*keys, value_size), (16, heads, value_size)
            q, k, v, grad = (torch.randn(s, generator=random).to(device, dtype).requires_grad_() for s in shapes)
            settings = 0.1, min(window, 4)
            plain = sdpa.loop(q, k, v, bounds, *settings, 0.0)
            fast = sdpa.varlen(q, k, v, bounds.to(device, torch.int32), *settings)
            expected, found = ([out, *torch.autograd.grad(out, (q, k, v), grad)] for out in (plain, fast))
            if any(map(differ, expected, found)):
                raise ValueError("its results differ")
    except (RuntimeError, TypeError, ValueError) as error:
        console.warn(f"variable-length attention is not used ({first_line(error)}); a slower loop takes its place")
        return False
    return True


def reached(output: Tensor) -> set[int]:
    """Collect the ids of the parameters that `output` depends on, from the autograd graph and with no backward."""
    seen: set[Any] = set()
    pending: list[Any] = [output.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending.extend(following for following, _ in node.next_functions)
    return {id(node.variable) for node in seen if hasattr(node, "variable")}
