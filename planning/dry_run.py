"""--dry-run: the plan in words. Memory, disk, traffic and a rough duration."""

import technique
from config import Config
from job import Job
from planning.needs import Needs
from planning.pace import step_seconds
from planning.plan import Plan, disk_bytes, shortfall
from running import run_folder
from runtime import console, memory
from runtime.console import row, size


def show(job: Job, needs: Needs, plans: list[Plan]) -> None:
    cfg, ranks = job.cfg, job.ranks
    show_ranks(plans)
    here = sum(plan.host for plan, node in zip(plans, ranks.peers.gather(ranks.peers.node), strict=True)
               if node == ranks.peers.node)  # fmt: skip
    row("host", f"{size(here)} on this PC, of {size(memory.free_host_memory())} free")
    if ranks.rank == 0:
        show_disk(cfg, needs, len(job.workers))
    show_traffic(cfg, job.bytes_per_step)
    step = step_seconds(job, needs)
    row("duration", f"roughly {console.duration(step * cfg.max_steps)} ({step:.2g} s a step), plus communication")
    if ranks.device.type == "cpu":
        row("on a GPU", "memory and time differ from this plan for a CPU; --cards 24,12 plans for cards of those sizes")
    show_shortfalls(cfg, plans)


def show_ranks(plans: list[Plan]) -> None:
    for rank, plan in enumerate(plans):
        parts = ", ".join(f"{name} {size(count)}" for name, count in plan.parts.items())
        row(f"rank {rank}", f"{size(sum(plan.parts.values()))} of {size(plan.budget)}: {parts}")


def show_disk(cfg: Config, needs: Needs, workers: int) -> None:
    one, whole = disk_bytes(cfg, needs, workers)
    needed, free = run_folder.disk_needed(cfg, one, whole), run_folder.disk_free(cfg.folder)
    row("disk", f"{size(needed)} of {size(free)} free: a checkpoint is {size(one)}, the model {size(whole)}")


def show_traffic(cfg: Config, sent: float) -> None:
    sender = technique.of(cfg).sender
    row("traffic", f"{size(sent)} a step from each {sender}: {sent / 117e6:.2g} s on gigabit Ethernet")


def show_shortfalls(cfg: Config, plans: list[Plan]) -> None:
    for rank, plan in enumerate(plans):
        if plan.advice:
            row("too large", shortfall(cfg, rank, plan))
