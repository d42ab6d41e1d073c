"""--dry-run: the plan in words. Memory, disk, traffic and a rough duration."""

import math
import time

import torch

import console
import hardware
import run_folder
from console import row, size
from job import Job
from needs import Needs
from plan import Plan, disk_bytes, shortfall


def operations_per_second(device: torch.device, dtype: torch.dtype) -> float:
    side = 512 if device.type == "cpu" else 4096
    matrix = torch.ones(side, side, device=device, dtype=dtype)
    times = []
    for _ in range(8):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * side**3 / min(times)


def show(job: Job, needs: Needs, plans: list[Plan]) -> None:
    cfg, ranks, train, sent = job.cfg, job.ranks, job.train, job.bytes_per_step
    for rank, plan in enumerate(plans):
        parts = ", ".join(f"{name} {size(count)}" for name, count in plan.parts.items())
        row(f"rank {rank}", f"{size(sum(plan.parts.values()))} of {size(plan.budget)}: {parts}")
    here = sum(plan.host for plan, node in zip(plans, ranks.peers.gather(ranks.peers.node), strict=True)
               if node == ranks.peers.node)  # fmt: skip
    row("host", f"{size(here)} on this PC, of {size(hardware.free_host_memory())} free")
    if ranks.rank == 0:
        one, whole = disk_bytes(cfg, needs, len(job.workers))
        needed, free = run_folder.disk_needed(cfg, one, whole), run_folder.disk_free(cfg.folder)
        row("disk", f"{size(needed)} of {size(free)} free: a checkpoint is {size(one)}, the model {size(whole)}")
    sender = "worker" if cfg.local_steps else "rank"
    row("traffic", f"{size(sent)} a step from each {sender}: {sent / 117e6:.2g} s on gigabit Ethernet")
    passes = (2 if cfg.lora else 3) + cfg.activation_checkpointing  # forward, and one or two products backward
    length = float(train.lengths.mean())
    per_token = 2 * passes * (needs.linear + needs.vocab * needs.width + needs.layers * needs.width * length)
    rate = 0.6 * sum(ranks.peers.gather(operations_per_second(ranks.device, job.dtype)))  # training is not all products
    rate *= cfg.batch_size / (cfg.batch_size + ((cfg.pipeline or 1) - 1) * job.micro_batch_size)  # a pipeline idles
    step = per_token * length * len(train) / math.ceil(len(train) / cfg.batch_size) / rate
    row("duration", f"roughly {console.duration(step * cfg.max_steps)} ({step:.2g} s a step), plus communication")
    for rank, plan in enumerate(plans):
        if plan.advice:
            row("too large", shortfall(cfg, rank, plan))
