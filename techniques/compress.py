"""--compress: smaller gradients on the wire, through DDP's communication hooks.

fp16 and bf16 round each bucket to half its size. PowerSGD sends each matrix as two thin ones, and
keeps what that loses in an error buffer, which it adds to the next step's gradient.
"""

import math
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

from control import Ranks
from data import Batch
from job import Job
from model import LanguageModel
from planning.records import MemoryBudget, ModelProfile
from strategy import Outcome, Strategy
from system import console
from technique import Plain, ring
from techniques.timing import Spans, waited


class Technique(Plain):
    def memory(
        self, profile: ModelProfile, rows: int, budget: MemoryBudget, parts: dict[str, float]
    ) -> dict[str, float]:
        """PowerSGD's error buffers, or the 16-bit copies."""
        return {"compression": (4 if self.cfg.compress == "powersgd" else 2) * profile.trainable}

    def traffic(self, profile: ModelProfile, ranks: Ranks, workers: int, micro: int, length: float) -> float:
        if self.cfg.compress != "powersgd":
            return ring(ranks.size, 2 * profile.trainable)
        # A matrix is sent as two thin ones, where that at least halves it.
        thin = [((n + m) * min(n, m, self.cfg.powersgd_rank), n * m) for n, m in profile.shapes]
        return ring(ranks.size, 4 * sum(small if 2 * small < whole else whole for small, whole in thin))


def bf16_hook(group: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """DDP refuses torch's hook on gloo by its name, though gloo can add in bf16."""
    return default_hooks.bf16_compress_hook(group, bucket)


def apply(plain: Strategy, job: Job) -> Strategy:
    group = job.ranks.gradients
    if job.cfg.compress != "powersgd":
        hook = default_hooks.fp16_compress_hook if job.cfg.compress == "fp16" else bf16_hook
        return with_hook(plain, group, hook)

    state = powerSGD_hook.PowerSGDState(
        group,
        matrix_approximation_rank=job.cfg.powersgd_rank,
        start_powerSGD_iter=2,  # the earliest that torch allows; its default is step 1,000
        orthogonalization_epsilon=1e-8,  # a gradient can be all zeros, as LoRA's first is
        batch_tensors_with_same_shape=True,
    )
    scale, blocked = 1.0, Spans(job.ranks)
    if 0 < job.course.done < job.cfg.last_step:
        console.row("powersgd", "the error buffers start again from zero, since checkpoints do not hold them")

    def power_sgd_hook(state: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        """One bucket at a time. Each makes three all-reduces, and ranks must not interleave them differently."""
        with nullcontext() if bucket.is_last() else blocked:  # the stopwatch sees the last one's wait by itself
            future = powerSGD_hook.powerSGD_hook(state, bucket)
            future.wait()
        return future

    def agree(ranks: Ranks, mine: Outcome) -> Outcome:
        return plain.agree(ranks, waited(mine, blocked.take()))

    def gradients(job: Job, ddp: nn.Module, batch: Batch, scaler: torch.amp.GradScaler) -> Tensor:
        nonlocal scale
        before, scale = scale, scaler.get_scale()
        if scale != before:  # the buffers hold scaled gradients
            for error in state.error_dict.values():
                error.mul_(scale / before)
        return plain.gradients(job, ddp, batch, scaler)

    def after_step(outcome: Outcome) -> Outcome | None:
        if not math.isfinite(outcome.loss + outcome.norm):  # one inf would stay in the buffers for good
            for buffers in (state.error_dict, state.p_memory_dict, state.q_memory_dict):
                buffers.clear()
        return plain.after_step(outcome)

    return replace(with_hook(plain, state, power_sgd_hook), gradients=gradients, agree=agree, after_step=after_step)


def with_hook(plain: Strategy, state: Any, hook: Any) -> Strategy:
    def wrap(job: Job, model: LanguageModel) -> nn.Module:
        ddp = plain.wrap(job, model)
        if isinstance(ddp, DistributedDataParallel):
            ddp.register_comm_hook(state, hook)
        return ddp

    return replace(plain, wrap=wrap)
