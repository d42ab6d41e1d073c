"""Find the parts of any Hugging Face model: its blocks, its experts and routers, and a vision tower."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from modeling.probe_weights import outcome, sketch


def blocks(lm: nn.Module) -> nn.ModuleList:
    """Find the stack of decoder blocks, which is the list of modules that holds the most parameters."""
    lists = [module for module in lm.modules() if isinstance(module, nn.ModuleList)]
    return max(lists, key=lambda stack: sum(p.numel() for p in stack.parameters()), default=nn.ModuleList())


def head_layers(lm: Any) -> list[nn.Module]:
    """List the head and, if peft has wrapped it, the layers inside it."""
    head = lm.get_output_embeddings()
    return [] if head is None else list(head.modules())


def expert_weights(module: nn.Module) -> dict[str, nn.Parameter]:
    """Find a module's expert weights. Each holds one matrix of all the experts, as (experts, rows, columns)."""
    own = module.named_parameters(recurse=False) if "Expert" in type(module).__name__ else ()
    return {name: p for name, p in own if p.ndim == 3}


def top_k(text_config: Any) -> int:
    """Count the experts that each token is routed to."""
    names = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")
    return next((count for name in names if isinstance(count := getattr(text_config, name, None), int)), 1)


def is_router(module: nn.Module) -> bool:
    return type(module).__name__.endswith(("Router", "MoEGate", "MoeGate"))


def drop_towers(lm: Any) -> Any:
    """Remove the vision and audio towers, and leave the names of the other layers as they are.

    A part goes only if a sketch (see probe_weights.py) gives the same logits without it. Gemma 3n's text needs
    `embed_vision`, for example.
    """
    with sketch(lm, without=blocks(lm.get_decoder())) as small:
        whole = outcome(small)
        for path, name in list(_beside_the_text(lm)):
            part = getattr(parent := small.get_submodule(path), name)
            setattr(parent, name, None)
            if outcome(small) == whole:
                setattr(lm.get_submodule(path), name, None)
            else:
                setattr(parent, name, part)
    return lm


def _beside_the_text(lm: Any) -> Iterator[tuple[str, str]]:
    """Yield each layer or weight outside the decoder, the embedding and the head, as its parent's path and name."""
    text = {lm.get_decoder(), lm.get_input_embeddings(), lm.get_output_embeddings()}
    inside = {module for part in text - {None} for module in part.modules()}
    for path, module in lm.named_modules():
        if module not in inside and not text.isdisjoint(module.modules()):
            yield from ((path, name) for name, _ in module.named_parameters(recurse=False))
            yield from ((path, name) for name, child in module.named_children() if text.isdisjoint(child.modules()))


def placeholder(weight: Tensor, device: torch.device) -> Tensor:
    """Make a tensor with the weight's shape in the memory of one number. What is computed from it is thrown away."""
    return torch.zeros((), dtype=weight.dtype, device=device).expand(weight.shape)


def placeholder_copy(lm: nn.Module) -> Any:
    """Copy the model with placeholders for its parameters. A plain deepcopy would give each one its full size."""
    return copy.deepcopy(lm, {id(p): nn.Parameter(placeholder(p, p.device), p.requires_grad) for p in lm.parameters()})


def move_buffers(lm: nn.Module, device: torch.device) -> None:
    for buffer in lm.buffers():
        buffer.data = buffer.data.to(device)
