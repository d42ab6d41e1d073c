"""Going on from a checkpoint."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

import checkpoint
from checkpoint import Saved
from job import Job
from strategy import Strategy
from system import console


class Position(NamedTuple):
    """Where a run stands. Its rows, its learning rate and its dropout masks all follow from the step."""

    step: int = 0
    tokens: int = 0
    skips: int = 0


def resume(
    job: Job, strategy: Strategy, model: torch.nn.Module, optimizer: torch.optim.Optimizer, scaler: torch.amp.GradScaler
) -> Position:
    """Load the run's checkpoint, if it has one. Rank 0 reads it and sends it, so the PCs need no shared disk."""
    if not (saved := job.saved):
        return Position()
    if not job.cfg.eval_only:  # a Score loads the weights itself, once the base model has answered the prompts
        load(job, saved, strategy, model, optimizer, lambda key: True)
        if saved.state["scaler"]:
            scaler.load_state_dict(saved.state["scaler"])
    return Position(*(saved.state[key] for key in Position._fields))


def load(
    job: Job,
    saved: Saved,
    strategy: Strategy,
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    wanted: Callable[[str], bool],
) -> None:
    """Load the checkpoint's tensors that have a wanted name. All ranks call it."""
    tensors = checkpoint.broadcast(lambda: checkpoint.read(Path(saved.path), wanted), job.ranks)
    strategy.load_state(model, optimizer, tensors)
    console.row("resuming", f"from step {saved.state['step']} ({saved.path})")
