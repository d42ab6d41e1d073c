"""Each example's own gradient, clipped and added to a sum. A line of a micro-batch is one example."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from data import MicroBatch, collate
from errors import import_extra
from job import Job
from model import LanguageModel
from modeling import probes
from system import hardware
from tokenizing.rows import Row


class Clipper:
    """Clips each example's gradient, and adds them up in `sum`.

    Opacus's hooks give LoRA's gradients for many examples in one backward. Anything else goes one at a time:
    the hooks cannot see the chunked loss use the head, and a whole model's gradient for each example is too large.
    """

    def __init__(self, job: Job, model: LanguageModel) -> None:
        self.cfg, self.device, self.dtype, self.model = job.cfg, job.ranks.device, job.dtype, model
        self.params: list[Any] = [p for p in model.parameters() if p.requires_grad]
        self.sum = torch.zeros(sum(p.numel() for p in self.params), device=self.device)
        pieces = self.sum.split([p.numel() for p in self.params])
        self.sums = [piece.view_as(p) for piece, p in zip(pieces, self.params, strict=True)]
        self.hooks: Any = None
        # The hooks cannot follow a recomputed or compiled block.
        if self.cfg.lora and not (self.cfg.activation_checkpointing or job.derived.recomputed or job.derived.compiled):
            self.hooks = import_extra("opacus", "private training").GradSampleModule(
                model, loss_reduction="sum", strict=False
            )
            self.hooks.disable_hooks()
            if not self.hooks_are_right():
                self.hooks.remove_hooks()
                self.hooks = None

    def gradients(self, micro: MicroBatch) -> tuple[Tensor, list[Tensor]]:
        with hardware.autocast(self.device, self.dtype):
            loss = self.model(replace(micro, weight=1.0))
        with warnings.catch_warnings():  # Opacus's hooks stay in place even while they are switched off
            warnings.filterwarnings("ignore", "Full backward hook")  # the first block's input has no gradient
            return loss.detach(), list(torch.autograd.grad(loss, self.params, materialize_grads=True))

    @contextmanager
    def hooked(self) -> Iterator[None]:
        self.hooks.enable_hooks()
        try:
            yield
        finally:
            self.hooks.disable_hooks()
            for p in self.params:
                p.grad_sample = None

    def by_example(self, micro: MicroBatch) -> tuple[Tensor, list[Tensor]]:
        """The summed loss, and each parameter's gradients with the examples as their first dimension."""
        if len(micro.inputs) == 1:
            loss, grads = self.gradients(micro)
            return loss, [grad[None] for grad in grads]
        with self.hooked():
            return self.gradients(micro)[0], [p.grad_sample.float() for p in self.params]

    def hooks_are_right(self) -> bool:
        """Check the hooks against plain autograd. They fail if a model reshapes its batch, or mixes its examples."""
        ids = probes.some_ids(self.model.lm, torch.device("cpu"))[0].numpy()
        rows: list[Row] = [(tokens, np.ones(len(ids) - 1, dtype=bool)) for tokens in (ids, ids[::-1])]
        try:
            together = self.by_example(collate([[row] for row in rows]).to(self.device))[1]
        except (AttributeError, RuntimeError, ValueError):
            return False
        if any(len(grad) != 2 for grad in together):
            return False
        alone = self.gradients(collate([rows[1:]]).to(self.device))[1]
        flat = [torch.cat([grad.flatten() for grad in grads]) for grads in (alone, [grad[1] for grad in together])]
        return not probes.differ(flat[0].to(self.dtype), flat[1].to(self.dtype))

    def add(self, micro: MicroBatch) -> Tensor:
        """Add each example's clipped gradient, which is that of its mean loss. Returns the summed loss."""
        loss, grads = self.by_example(micro)
        lines, width = micro.inputs.shape
        targets = (micro.where // width == torch.arange(lines, device=self.device)[:, None]).sum(1)
        norms = torch.stack([grad.flatten(1).norm(dim=1) for grad in grads]).norm(dim=0)
        factors = torch.minimum(1 / targets.clamp(min=1), self.cfg.per_example_clip / norms)
        factors = torch.where(norms.isfinite(), factors, 0)  # a non-finite example counts as zero
        for total, grad in zip(self.sums, grads, strict=True):
            if lines == 1:
                total.addcmul_(grad[0].nan_to_num_(0, 0, 0), factors[0])
            else:
                total += torch.tensordot(factors, grad.nan_to_num_(0, 0, 0), 1)
        return loss.nan_to_num(0, 0, 0)
