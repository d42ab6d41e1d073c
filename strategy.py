"""The one seam in the training loop: the functions that a technique may replace.

train_ddp.py fills the record with plain DDP. A technique takes it and returns it with some entries
replaced (dataclasses.replace), so the loop never needs a branch for it.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

import checkpoint
from config import Config
from control import Ranks
from data import Batch, Loader
from job import Job

NamedTensors = Iterable[tuple[str, Tensor]]


@dataclass(frozen=True)
class Outcome:
    """What a step came to: one rank's view before the ranks agree, and the whole picture after."""

    step: int
    targets: int
    loss: float
    norm: float  # of the gradient, before clipping
    tokens: list[float]  # this and the next two, by rank
    computing: list[float]  # seconds
    waiting: list[float]
    save: bool  # somebody's clock says that a checkpoint is due
    facts: dict[str, float] = field(default_factory=dict)  # more numbers for the step's row of the log


def save_on_rank_0(job: Job, facts: dict[str, Any], tensors: NamedTensors) -> None:
    """For a script that fills the record without a `save` of its own."""
    if job.ranks.rank == 0:
        checkpoint.write(job.cfg.folder, facts, tensors)


@dataclass(frozen=True, kw_only=True)
class Strategy:
    build: Callable[[Job], Any]  # the model, or the part of it that this rank holds
    batches: Callable[[Job, Loader, int], Iterator[Batch]]  # this rank's part of each step after the given one
    wrap: Callable[[Job, Any], nn.Module]  # make the model distributed
    optimizer: Callable[[Config, nn.Module], torch.optim.Optimizer]
    gradients: Callable[[Job, Any, Batch, torch.amp.GradScaler], Tensor]  # fill .grad; this rank's part of the loss
    clip: Callable[[Config, nn.Module], Tensor]  # returns the global norm
    agree: Callable[[Ranks, Outcome], Outcome]
    after_step: Callable[[Outcome], Outcome | None]  # None: nothing to log, evaluate or save yet
    val_loss: Callable[[Job, Any, Loader], float]
    state: Callable[[nn.Module, torch.optim.Optimizer], NamedTensors]  # for a checkpoint; all ranks call it
    load_state: Callable[[nn.Module, torch.optim.Optimizer, NamedTensors], None]
    save: Callable[[Job, dict[str, Any], NamedTensors], None] = save_on_rank_0  # all ranks call it
    export: Callable[[Job, Any, int], None]  # write model/ as of a step; all ranks call it
    facts: Callable[[], dict[str, Any]]  # more numbers for the evaluation rows and the summary
