"""What an objective computes its loss from: the hidden state at each target, and the model's head."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor

import loss


@dataclass(frozen=True)
class Head:
    """The model's last layer and its input. It makes the logits a chunk at a time, scaled as the model does."""

    hidden: Tensor  # (targets, width)
    layer: Any
    multiplier: float
    cap: float | None
    upstream: Tensor  # the gradient that backward is expected to bring to a sum over the targets
    fused: bool = False  # whether cross_entropy goes through torch.compile
    most_rows: int = 0  # of a chunk, if the memory plan has set a limit

    def cross_entropy(self, targets: Tensor) -> Tensor:
        """Sum the cross-entropy over the targets."""
        settings = self.multiplier, self.cap, self.fused, self.most_rows
        return loss.chunked_cross_entropy(self.hidden, self.layer, targets, self.upstream, *settings)

    def cross_entropies(self, targets: Tensor) -> Tensor:
        """Compute each target's own cross-entropy. If the head trains, that costs one more pass through it."""
        return loss.losses_by_target(self.hidden, self.layer, targets, self.multiplier, self.cap, self.most_rows)

    def total(self, function: Callable[..., Tensor], *by_target: Tensor) -> Tensor:
        """Sum any loss over the targets. `function` gets a chunk's fp32 logits and its part of each of `by_target`.

        It returns a loss for each target. Gradients flow through the logits, and through nothing else.
        """

        def of_chunk(logits: Tensor, rows: slice) -> Tensor:
            return function(logits, *(tensor[rows] for tensor in by_target))

        return loss.chunked_sum(
            self.hidden, self.layer, of_chunk, self.upstream, self.multiplier, self.cap, self.most_rows
        )

    def logits(self) -> Iterator[Tensor]:
        """Yield the fp32 logits a chunk at a time, for a pass without gradients."""
        rows = loss.rows_at_once(self.hidden.device, len(self.layer.weight), most=self.most_rows)
        for hidden in self.hidden.split(rows):
            yield loss.scaled(self.layer(hidden).float(), self.multiplier, self.cap)


@dataclass(frozen=True)
class WholeLogits(Head):
    """A Head for a model whose last layer cannot be run apart from it. Here `hidden` is the model's own logits."""

    def cross_entropy(self, targets: Tensor) -> Tensor:
        return F.cross_entropy(self.hidden.float(), targets, reduction="sum")

    def cross_entropies(self, targets: Tensor) -> Tensor:
        return F.cross_entropy(self.hidden.float(), targets, reduction="none")

    def total(self, function: Callable[..., Tensor], *by_target: Tensor) -> Tensor:
        return function(self.hidden.float(), *by_target).sum()

    def logits(self) -> Iterator[Tensor]:
        yield self.hidden.float()
