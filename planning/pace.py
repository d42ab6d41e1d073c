"""How long a step will compute, and what the link adds to that. Rough, from one matrix product and one all-reduce."""

import math
import mmap
import time
from dataclasses import replace
from functools import cache

import torch

from control import Ranks
from job import Job
from planning.records import ModelProfile, Speeds
from system import card_models
from system.console import row, size
from system.memory import can_pin_much, give_back_host_memory

LINK_SHARE = 0.2  # of a step; above it, the banner names a cure
LAUNCH_SECONDS = 15e-6  # that the host takes to start one small product on a GPU; an estimate
GIGABIT = 117e6  # bytes a second on Ethernet; assumed where the link was not measured
BUS, LINK = 12e9, 6e9  # bytes a second over eight lanes of PCIe 4, and between two cards by way of the host
ALIKE = 0.85  # of the fastest rank's speed; a smaller difference is noise


def speeds_of(card: float) -> Speeds:
    """Of a card that is known by its name or its size, as its maker gives them."""
    model = card_models.model_of(card)
    return Speeds(1e12 * model.products, 1e9 * model.bandwidth, BUS, LINK, LAUNCH_SECONDS, LAUNCH_SECONDS)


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


@cache
def sustained_speed(device: torch.device, dtype: torch.dtype) -> float:
    """Products a second, over long enough to meet a power limit, or another program on the same card."""
    side = 256 if device.type == "cpu" else 4096
    matrix = torch.randn(side, side, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    (matrix @ matrix)[0, 0].item()
    start, count = time.perf_counter(), 0
    while (spent := time.perf_counter() - start) < 0.5:
        (matrix @ matrix)[0, 0].item()
        count += 1
    return count * side**3 / spent


def speed_among(ranks: Ranks, needs: ModelProfile) -> float:
    """This rank's speed over the fastest rank's. All ranks call it."""
    ranks.peers.gather()  # they measure at once, as they will train
    speeds = ranks.peers.gather(sustained_speed(ranks.device, _dtype(needs)))
    return 1.0 if (relative := speeds[ranks.rank] / max(speeds)) > ALIKE else float(relative)


def _dtype(needs: ModelProfile) -> torch.dtype:
    return torch.bfloat16 if needs.bf16 else torch.float16 if needs.bytes_per_number == 2 else torch.float32


@cache
def _copied_a_second(source: torch.device, target: torch.device) -> float:
    """Bytes, of a tensor too large for a cache."""
    pinned = source.type == "cpu" and can_pin_much(target)
    old = torch.ones(2**25, device=source).pin_memory() if pinned else torch.ones(2**25, device=source)
    new, times = torch.zeros(2**25, device=target), []
    for _ in range(3):
        start = time.perf_counter()
        new.copy_(old)[0].item()
        times.append(time.perf_counter() - start)
    return old.nbytes / min(times)


def _seconds_a_new_byte() -> float:
    start = time.perf_counter()
    with mmap.mmap(-1, 2**26, flags=mmap.MAP_PRIVATE) as pages:
        pages[:: mmap.PAGESIZE] = bytes(2**26 // mmap.PAGESIZE)
    return (time.perf_counter() - start) / 2**26


def measured_speeds(ranks: Ranks, needs: ModelProfile) -> Speeds:
    """This rank's. All ranks call it."""
    device, on_card = ranks.device, ranks.device.type == "cuda"
    ranks.peers.gather()  # they measure at once, as they will train
    products, memory = 2 * sustained_speed(device, _dtype(needs)), 2 * _copied_a_second(device, device)
    bus = _copied_a_second(torch.device("cpu"), device)
    give_back_host_memory()
    launch, an_expert = LAUNCH_SECONDS if on_card else 0.0, _seconds_an_expert(device, _dtype(needs))
    a_new_byte = _seconds_a_new_byte() if device.type == "cpu" else 0.0
    return Speeds(products, memory, bus, ranks.link_speed or GIGABIT, launch, an_expert, a_new_byte)


def evened_out(speeds: list[Speeds], all_alike: bool) -> list[Speeds]:
    """Ranks that differ only by noise get the same speeds, so that noise does not decide between them."""
    best = max(speeds, key=lambda each: each.products)
    alike = [all_alike or each.products > ALIKE * best.products for each in speeds]
    return [replace(best, bus=each.bus) if same else each for each, same in zip(speeds, alike, strict=True)]


def step_seconds(job: Job, needs: ModelProfile) -> float:
    """How long a step takes, without communication. All ranks call it."""
    cfg, ranks, train = job.cfg, job.ranks, job.train
    passes = (2 if cfg.activation_checkpointing else 1) + (1 if cfg.lora else 2)  # forward, then backward's products
    length = float(train.lengths.mean())
    per_token = 2 * passes * (needs.linear + needs.vocab * needs.width + needs.layers * needs.width * length)
    rate = 0.6 * sum(ranks.peers.gather(operations_per_second(ranks.device, job.dtype)))  # training is not all products
    rate *= job.technique.busy_share(job.micro_batch_size)
    rows = len(train) / math.ceil(len(train) / cfg.batch_size)
    micro_batches = math.ceil(rows / len(job.shares.weights) / job.micro_batch_size)
    launches = passes * micro_batches * needs.expert_matrices / job.technique.stages
    distinct = length * needs.sharing.computed(rows, micro_batches)
    return float(per_token * max(length, distinct) / rate + launches * _seconds_an_expert(ranks.device, job.dtype))


def _seconds_an_expert(device: torch.device, dtype: torch.dtype) -> float:
    """torch has a grouped product only for data-centre cards in bf16. Elsewhere the host loops over the experts."""
    grouped = device.type != "cuda" or (
        dtype == torch.bfloat16 and torch.cuda.get_device_capability(device)[0] in (9, 10)
    )
    return 0.0 if grouped else LAUNCH_SECONDS


def show_link(job: Job, needs: ModelProfile) -> None:
    cfg, speed = job.cfg, job.ranks.link_speed
    if not speed or cfg.eval_only:
        return
    text = f"{size(speed)}/s between the ranks"
    if job.technique.all_reduces_each_step:
        sending, computing = job.bytes_per_step / speed, step_seconds(job, needs)
        if (share := sending / (sending + computing)) > LINK_SHARE:
            rows = min(cfg.batch_size, len(job.train)) * sending * (1 / LINK_SHARE - 1) / computing
            rows = job.ranks.size * math.ceil(rows / job.ranks.size)
            cure = f"--batch-size {rows} would bring that under a fifth"
            if rows > len(job.train):
                cure = "no --batch-size cures that with so little data, but --local-steps 50 would"
            text += f"; the all-reduce would take about {share:.0%} of a step, and {cure}"
    row("link", text)
