"""A frozen embedding that stays in host memory: 1 GiB less on the card for Llama 3 8B, and 2 GiB for 70B.

Looking tokens up takes no arithmetic, so the host does it, and only the rows that it finds cross to the card.
"""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from modeling.loading import Pretrained
from system.hardware import send


def can_stay(lm: Any) -> bool:
    """Tell whether the embedding is a plain frozen table that no other layer shares, as a tied head would."""
    embedding = lm.get_input_embeddings()
    if not isinstance(embedding, nn.Embedding) or embedding.weight.requires_grad or list(embedding.children()):
        return False
    return sum(p is embedding.weight for _, p in lm.named_parameters(remove_duplicate=False)) == 1


def load(lm: Any, base: Pretrained, device: torch.device) -> None:
    """Read the embedding into host memory. Call it before the rest of the model goes to `device`."""
    if not can_stay(lm):  # the files may have untied what the config ties, or the other way round
        return
    embedding = lm.get_input_embeddings()
    base.fill(embedding.parameters(), torch.device("cpu"))
    for name, tensor in [*embedding.named_parameters(), *embedding.named_buffers()]:
        # As plain attributes they are hidden from DDP, which wants every parameter on one device.
        delattr(embedding, name)
        setattr(embedding, name, tensor.detach())
    embedding.forward = partial(_look_up, embedding, device)


def _look_up(embedding: nn.Module, device: torch.device, ids: Tensor) -> Tensor:
    return send(type(embedding).forward(embedding, ids.cpu()), device)


def reading(lm: Any, on_card: Tensor, on_host: Tensor) -> AbstractContextManager[Any]:
    """Make the embedding use the host's own copy of these ids. To fetch them, the host would wait for the card."""

    def swap(embedding: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return (on_host,) if args and args[0] is on_card else args

    hook: AbstractContextManager[Any] = lm.get_input_embeddings().register_forward_pre_hook(swap)
    return hook


def is_used(lm: Any) -> bool:
    return getattr(lm.get_input_embeddings().forward, "func", None) is _look_up
