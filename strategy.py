"""The functions of the training loop, as a record, so that the loop needs no branch for a technique or an objective.

train_ddp.py fills it with plain DDP. A technique takes it and returns it with some entries replaced
(dataclasses.replace), and then the objective's are put on top.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

import checkpoint
from config import Config
from control import Ranks
from data import Batch, Loader, MicroBatch
from job import Job
from model import LanguageModel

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


@dataclass(frozen=True, kw_only=True)
class Strategy:
    before_loading: Callable[[Job], None] = lambda job: None  # work that needs the cards to itself
    build: Callable[[Job], LanguageModel]  # the model, or the part of it that this rank holds
    batches: Callable[[Job, Loader, int], Iterator[Batch]]  # this rank's part of each step after the given one
    wrap: Callable[[Job, LanguageModel], nn.Module]  # make the model distributed
    before_first_step: Callable[[Job, LanguageModel, nn.Module], None] = lambda job, model, ddp: None
    optimizer: Callable[[Config, nn.Module], torch.optim.Optimizer]
    gradients: Callable[[Job, nn.Module, Batch, torch.amp.GradScaler], Tensor]  # fill .grad; this rank's loss
    clip: Callable[[Config, nn.Module], Tensor]  # returns the global norm
    agree: Callable[[Ranks, Outcome], Outcome]
    after_step: Callable[[Outcome], Outcome | None]  # None: nothing to log, evaluate or save yet
    val_loss: Callable[[Job, LanguageModel, Loader], float]
    # For samples: one micro-batch through a split model, without gradients. A whole model is simply called.
    forward: Callable[[Job, LanguageModel, MicroBatch], object] | None = None
    across_stages: Callable[[Tensor], Tensor] = lambda numbers: numbers  # their maximum over a pipeline's stages
    state: Callable[[nn.Module, torch.optim.Optimizer], NamedTensors]  # for a checkpoint; all ranks call it
    load_state: Callable[[nn.Module, torch.optim.Optimizer, NamedTensors], None]
    save: Callable[[Job, dict[str, Any], NamedTensors], None]  # all ranks call it
    export: Callable[[Job, LanguageModel, int], None]  # write model/ as of a step; all ranks call it
    facts: Callable[[], dict[str, Any]]  # more numbers for the evaluation rows and the summary

    def snapshot(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> AbstractContextManager[NamedTensors]:
        """The state for one save. All ranks enter it, and by its end each has sent or received all of its part."""
        return checkpoint.transfer(self.state(model, optimizer))
