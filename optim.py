"""The update: AdamW, the learning-rate schedule and gradient clipping. Muon and 8-bit AdamW are in optimizers/."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from config import Config
from optimizers.lean import LeanAdamW, pieces
from optimizers.muon import MuonWithAdamW

LORA_LR = 3e-4  # for a model that is at least 2,048 wide


def make_optimizer(cfg: Config, model: Any) -> torch.optim.Optimizer:
    groups = parameter_groups(cfg, model)
    if cfg.optimizer == "adamw" and not cfg.lean:  # `fused` updates all the weights in one kernel
        return torch.optim.AdamW(groups, lr=cfg.lr, betas=cfg.betas, fused=True)
    if cfg.lean:
        return LeanAdamW(groups, cfg.lr, cfg.betas, cfg.seed, model.traits.compiled)
    return MuonWithAdamW(groups, cfg.lr, cfg.betas, cfg.momentum, cfg.muon_beta2)


def lr_at(step: int, cfg: Config, cooldown: tuple[int, int] | None = None) -> float:
    """Compute a step's learning rate: a linear warm-up to --lr, then a cosine or linear decay to --min-lr.

    Steps count from 1, and nothing else is remembered, so a resumed run needs no scheduler state.
    With a `cooldown`, the rate is held until the first of those two steps, and decays until the second.
    """
    warmup, floor = cfg.warmup_steps or 0, cfg.min_lr or 0.0
    if step <= warmup:
        return cfg.lr * step / warmup
    first, last = cooldown or (warmup, cfg.max_steps)
    done = max(0, step - first) / (last - first)
    if cfg.schedule == "linear":
        return floor + (cfg.lr - floor) * (1 - done)
    return floor + (cfg.lr - floor) * (1 + math.cos(math.pi * done)) / 2


def set_lr(optimizer: torch.optim.Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr


def clip_gradients(cfg: Config, model: nn.Module) -> Tensor:
    """Scale the gradients down to a total norm of --grad-clip, and return the norm that they had.

    After the all-reduce every rank has the same gradients, so all clip alike without a message.
    """
    params = [p for p in model.parameters() if p.grad is not None]
    grads = [p.grad for p in params if p.grad is not None]
    norm = torch.nn.utils.get_total_norm(norms(grads) if cfg.lean else grads)
    if cfg.grad_clip:
        torch.nn.utils.clip_grads_with_norm_(params, cfg.grad_clip, norm)
    return norm


def parameter_groups(cfg: Config, model: nn.Module) -> list[dict[str, Any]]:
    """Group the trainable weights: matrices get weight decay, while biases and the norms' scales get none.

    Under --optimizer muon, the matrices between the embedding and the head are also marked for Muon.
    """
    ends = [m for m in model.modules() if isinstance(m, nn.Embedding) or m is model.head or hasattr(m, "token_adapter")]
    tables = {id(p) for m in ends for p in m.parameters()}
    groups: dict[tuple[bool, bool], list[Tensor]] = {}
    for p in model.parameters():
        if p.requires_grad:
            muon = cfg.optimizer == "muon" and p.ndim == 2 and id(p) not in tables
            groups.setdefault((p.ndim >= 2, muon), []).append(p)
    return [
        {"params": params, "weight_decay": cfg.weight_decay if matrix else 0.0, "muon": muon}
        for (matrix, muon), params in groups.items()
    ]


def default_lr(cfg: Config, width: int) -> float:
    if cfg.from_scratch:
        # A wider layer sums more updates into each output, so it needs smaller ones.
        return (5e-3 if cfg.optimizer == "muon" else 1e-3) * min(1.0, 384 / width)
    return min(1e-3, LORA_LR * max(1.0, 2048 / width)) if cfg.lora else 5e-5  # and so it is with adapters


def norms(grads: list[Tensor], order: float = 2.0) -> list[Tensor]:
    """Compute the gradients' norms, in fp32 even for the bf16 gradients of --lean."""
    if grads and grads[0].dtype == torch.bfloat16:
        return [torch.linalg.vector_norm(part, order, dtype=torch.float32) for g in grads for part in pieces(g)]
    return list(torch._foreach_norm(grads, order)) if grads else []
