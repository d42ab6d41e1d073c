"""The memory and the speed of each rank's device: measured, or for --cards taken from the maker's figures."""

import math
import mmap
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import astuple, replace
from functools import cache
from typing import Any, cast

import torch

from config import Config
from control import Ranks
from errors import UserError
from flags import card_models
from planning.peak_memory import HEADROOM, in_passing
from planning.records import MemoryBudget, ModelProfile, Speeds, Team
from system import hardware, restart
from system.memory import can_pin_much, free_host_memory, free_memory, give_back_host_memory, memory_in_use
from technique import Plain

LIBRARIES = {"cpu": 2**26, "mps": 2**26, "cuda": 2**29}  # bytes of work space, and NCCL's buffers
USABLE, CONTEXT = 0.985, 0.3  # the part of a card that its driver leaves, and the GiB that CUDA then takes of that
SYSTEM, PROCESS = 2 * 2**30, 2 * 2**30  # of host memory, for the desktop and for each rank's libraries
LAUNCH_SECONDS = 15e-6  # that the host takes to start one small product on a GPU; an estimate
GIGABIT = 117e6  # bytes a second on Ethernet; assumed where the link was not measured
BUS, LINK = 12e9, 6e9  # bytes a second over eight lanes of PCIe 4, and between two cards by way of the host
USUAL_RATES = {"cpu": (5e10, 1e10), "mps": (5e12, 2e11), "cuda": (7e13, 9e11)}  # operations and bytes a second
ALIKE = 0.85  # of the fastest rank's speed; a smaller difference is noise


def team_of_ranks(
    technique: Plain, profile: ModelProfile, ranks: Ranks, workers: list[list[int]], limit: int | None = None
) -> Team:
    """The ranks that are here, with the memory that they have now and rough speeds. All ranks call it."""
    speeds = [_rough(ranks, USUAL_RATES[ranks.device.type][0])] * ranks.size
    if technique.cuts_by_speed:
        speeds = rough_speeds(ranks, profile, seconds=0.5)
    return Team(ranks, list(range(ranks.size)), budgets(technique.cfg, ranks, limit), speeds, workers)


def budgets(cfg: Config, ranks: Ranks, limit: int | None = None) -> list[MemoryBudget]:
    """Every rank's memory budget. All ranks call it.

    Trial and error would not find the limit, since WSL2 and unified memory swap instead of raising an error.
    `limit` is the most that this rank's plan may add to its runtime.
    """
    device = ranks.device
    ranks.peers.gather()  # ranks that share memory look at it together
    in_use = memory_in_use(device)
    total = int(given * 2**30) if (given := _own_gigabytes(cfg, ranks)) else free_memory(device) + in_use
    host = free_host_memory() // hardware.local_size()
    base = in_use + LIBRARIES[device.type]
    if limit is not None:
        total = min(total, math.ceil(HEADROOM * (base + limit)))
    mine = [device.type, max(1, total), base, host, ranks.size, ranks.peers.node]
    return [MemoryBudget(*each) for each in ranks.peers.gather(mine)]


def _own_gigabytes(cfg: Config, ranks: Ranks) -> float | None:
    if not isinstance(cfg.memory_gb, tuple):
        return cfg.memory_gb
    if len(by_rank := restart.of_those_left(cfg.memory_gb)) == ranks.size:
        return by_rank[ranks.rank]
    if len(cfg.memory_gb) == hardware.local_size():
        return cfg.memory_gb[ranks.peers.local_rank]
    raise UserError(
        f"--memory-gb has {len(cfg.memory_gb)} numbers; give one, or one for each of the {ranks.size} ranks"
    )


def _rough(ranks: Ranks, products: float) -> Speeds:
    """The speeds of a usual device of this kind that multiplies so fast."""
    usual_products, usual_memory = USUAL_RATES[ranks.device.type]
    return Speeds(products, products * usual_memory / usual_products, BUS, ranks.link_speed or GIGABIT)


def rough_speeds(ranks: Ranks, profile: ModelProfile, seconds: float) -> list[Speeds]:
    """Estimate every rank's speeds by timing only matrix products. All ranks call it."""
    return _of_all_ranks(ranks, lambda: _rough(ranks, products_a_second(ranks.device, profile.dtype, seconds)))


def timed(team: Team, cfg: Config, profile: ModelProfile) -> Team:
    """The team for a whole search, with all of its speeds measured. That takes about a second. All ranks call it."""
    speeds = _of_all_ranks(team.ranks, lambda: measured_speeds(team.ranks, profile), cfg.shares == "equal")
    # A plan that fills the host must leave it room to load and to export.
    passing, pcs = in_passing(cfg, profile), [each.pc for each in team.budgets]
    left = [replace(each, host=each.host - passing // pcs.count(each.pc)) for each in team.budgets]
    return replace(team, speeds=speeds, budgets=left)


def _of_all_ranks(ranks: Ranks, measure: Callable[[], Speeds], all_alike: bool = False) -> list[Speeds]:
    """Measure all ranks' speeds. Those that differ only by noise get the same, so that noise decides nothing."""
    ranks.peers.gather()  # they measure at once, as they will train
    speeds = [Speeds(*each) for each in ranks.peers.gather(astuple(measure()))]
    best = max(speeds, key=lambda each: each.products)
    return [replace(best, bus=x.bus) if all_alike or x.products > ALIKE * best.products else x for x in speeds]


def measured_speeds(ranks: Ranks, profile: ModelProfile) -> Speeds:
    device, on_card = ranks.device, ranks.device.type == "cuda"
    products, memory = products_a_second(device, profile.dtype, 0.5), 2 * _copied_a_second(device, device)
    bus = _copied_a_second(torch.device("cpu"), device)
    give_back_host_memory()
    # torch has a grouped product only for data-centre cards in bf16. On other cards the host loops over the experts.
    loops = on_card and not (profile.bf16 and torch.cuda.get_device_capability(device)[0] in (9, 10))
    a_new_byte = _seconds_a_new_byte() if device.type == "cpu" else 0.0
    link = ranks.link_speed or GIGABIT
    return Speeds(products, memory, bus, link, LAUNCH_SECONDS * on_card, LAUNCH_SECONDS * loops, a_new_byte)


@cache
def products_a_second(device: torch.device, dtype: torch.dtype, seconds: float) -> float:
    """Measure the FLOPS. Half a second is long enough to meet a power limit, or another program on the same card."""
    side = 256 if device.type == "cpu" else 4096
    matrix = torch.randn(side, side, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    (matrix @ matrix)[0, 0].item()
    start, count = time.perf_counter(), 0
    while (spent := time.perf_counter() - start) < seconds or not count:
        (matrix @ matrix)[0, 0].item()
        count += 1
    return 2 * count * side**3 / spent


@cache
def _copied_a_second(source: torch.device, target: torch.device) -> float:
    """Measure the bytes a second at which a tensor that is too large for a cache is copied."""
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


def speeds_of(card: float) -> Speeds:
    """The maker's figures for a card of --cards."""
    model = card_models.model_of(card)
    return Speeds(1e12 * model.products, 1e9 * model.bandwidth, BUS, LINK, LAUNCH_SECONDS, LAUNCH_SECONDS)


def team_of_cards(cfg: Config, profile: ModelProfile, host: int) -> Team:
    """The cards of --cards, in one PC with that much memory."""
    count, speeds = len(cfg.cards), list(map(speeds_of, cfg.cards))
    each = (host - in_passing(cfg, profile) - SYSTEM) // count - PROCESS
    totals = [max(1, int((card * USABLE - CONTEXT) * 2**30)) for card in cfg.cards]
    memory = [MemoryBudget("cuda", total, LIBRARIES["cuda"], each, count) for total in totals]
    if profile.bytes_per_number == 4:  # TF32
        speeds = [replace(own, products=own.products / 2) for own in speeds]
    return Team(imagined_ranks(count), list(range(count)), memory, speeds, [[n] for n in range(count)])


class _Alone:
    """Stands in for Peers. Every imagined rank has the same flags, so each would only hear what it knows."""

    local_rank, one_per_pc_first = 0, nullcontext

    def gather(self, value: Any = None) -> list[Any]:
        return [value]

    def from_rank_0(self, work: Callable[[], Any]) -> Any:
        return work()


def imagined_ranks(count: int) -> Ranks:
    no_group = cast(Any, None)
    return Ranks(0, count, torch.device("cuda"), no_group, no_group, cast(Any, _Alone()))
