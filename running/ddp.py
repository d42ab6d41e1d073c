"""The details of setting up DistributedDataParallel, which train_ddp.py leaves out."""

import inspect
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from data import collate
from job import Job
from system import hardware

# Buffers are constants here, so don't broadcast them at every forward. torch 2.13 renamed the option.
RENAMED = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
CONSTANT_BUFFERS: dict[str, Any] = {"forward_sync_buffers" if RENAMED else "broadcast_buffers": False}


def is_needed(job: Job) -> bool:
    """Whether to wrap the model. A score has no gradients, and a single CPU or Apple GPU has nothing to send."""
    return not job.cfg.eval_only and (job.ranks.size > 1 or dist.get_backend(job.ranks.gradients) == "nccl")


def warmed_up(ddp: DistributedDataParallel, job: Job) -> DistributedDataParallel:
    """DDP rearranges its buckets after the first backward, which changes the order of the sums.

    Spend that on empty batches, so that a resumed run's first step rounds like an unbroken run's.
    """
    for _ in range(2):
        with hardware.autocast(job.ranks.device, job.dtype):
            nothing = ddp(collate([]).to(job.ranks.device))
        nothing.backward()
    return ddp
