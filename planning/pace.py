"""How long a step will compute, and what the link adds to that. Rough, from one matrix product and one all-reduce."""

import math
import time
from functools import cache

import torch

import technique
from job import Job
from planning.needs import Needs
from runtime.console import row, size

LINK_SHARE = 0.2  # of a step; above it, the banner names a cure


@cache
def operations_per_second(device: torch.device, dtype: torch.dtype) -> float:
    side = 512 if device.type == "cpu" else 4096
    matrix = torch.ones(side, side, device=device, dtype=dtype)
    times = []
    for _ in range(8):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * side**3 / min(times)


def step_seconds(job: Job, needs: Needs) -> float:
    """Without communication. All ranks call it."""
    cfg, ranks, train = job.cfg, job.ranks, job.train
    passes = (2 if cfg.activation_checkpointing else 1) + (1 if cfg.lora else 2)  # forward, then backward's products
    length = float(train.lengths.mean())
    per_token = 2 * passes * (needs.linear + needs.vocab * needs.width + needs.layers * needs.width * length)
    rate = 0.6 * sum(ranks.peers.gather(operations_per_second(ranks.device, job.dtype)))  # training is not all products
    rate *= technique.of(cfg).busy_share(job.micro_batch_size)
    return float(per_token * length * len(train) / math.ceil(len(train) / cfg.batch_size) / rate)


def show_link(job: Job, needs: Needs) -> None:
    cfg, speed = job.cfg, job.ranks.link_speed
    if not speed or cfg.eval_only:
        return
    text = f"{size(speed)}/s between the ranks"
    if technique.of(cfg).all_reduces_each_step:
        sending, computing = job.bytes_per_step / speed, step_seconds(job, needs)
        if (share := sending / (sending + computing)) > LINK_SHARE:
            rows = min(cfg.batch_size, len(job.train)) * sending * (1 / LINK_SHARE - 1) / computing
            rows = job.ranks.size * math.ceil(rows / job.ranks.size)
            cure = f"--batch-size {rows} would bring that under a fifth"
            if rows > len(job.train):
                cure = "no --batch-size cures that with so little data, but --local-steps 50 would"
            text += f"; the all-reduce would take about {share:.0%} of a step, and {cure}"
    row("link", text)
