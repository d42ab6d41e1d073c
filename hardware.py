"""This rank's device: which one, which backend and precision it allows, its memory and its clock."""

import ctypes
import gc
import os
import platform
import resource
import shlex
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

import console
from config import Config
from errors import UserError

OUTSIDE_TORCH = 2**28  # bytes of a GPU for what its allocator does not count, such as kernels loaded later
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
NVIDIA_SIGNS = ("/dev/nvidia0", "/usr/lib/wsl/lib/libcuda.so.1")  # WSL2 has only /dev/dxg, for any maker's card
Card = dict[str, Any]  # what describe() returns: JSON, so that ranks can compare theirs


def local_size() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def pick_device(cfg: Config, local_rank: int, size: int) -> torch.device:
    kind = cfg.device
    if kind == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # parts of torch use a GPU merely because there is one
    if kind == "auto":
        mps = torch.backends.mps.is_available() and size == 1
        kind = "cuda" if torch.cuda.is_available() else "mps" if mps else "cpu"
        if kind == "cpu":
            warn_of_idle_card()
    divide_cores()
    if kind == "cuda":
        if not torch.cuda.is_available():
            raise UserError(f"torch {torch.__version__} sees no CUDA GPU; {no_cuda_advice()}, or use --device cpu")
        device = torch.device("cuda", local_rank % torch.cuda.device_count())
        refuse_unsupported_card(device.index)
        if cfg.compile and torch.cuda.get_device_capability(device)[0] < 7:
            raise UserError(f"{torch.cuda.get_device_name(device)} is too old for Triton; drop --compile")
        torch.cuda.set_device(device)  # before any process group, or every rank also takes memory on GPU 0
        torch.set_float32_matmul_precision("high")  # TF32
        return device
    if kind == "mps":
        if not torch.backends.mps.is_available() or size > 1:
            raise UserError("--device mps needs an Apple GPU and one process (python train_ddp.py); use --device cpu")
        return torch.device("mps")
    tune_allocator(keep_freed=cfg.shard != "model")
    return torch.device("cpu")


def refuse_unsupported_card(index: int) -> None:
    major, minor = torch.cuda.get_device_capability(index)
    built = [arch.rstrip("af").split("_") for arch in torch.cuda.get_arch_list() if "_" in arch]
    # Machine code (sm) runs on later cards of its own generation; PTX (compute) on any later card.
    if built and not any(
        int(level) <= 10 * major + minor and (kind == "compute" or int(level) // 10 == major) for kind, level in built
    ):
        levels = [torch.cuda.get_device_capability(card) for card in range(torch.cuda.device_count())]
        old, new = min([(major, minor), *levels]) < (7, 5), max([(major, minor), *levels]) >= (10, 0)
        fix = f"or run: {install_command('cu126' if old else 'cu130')}"
        if major < 5 or (old and new):
            fix = "since no build of torch runs " + ("it" if major < 5 else "both the oldest and the newest card here")
        raise UserError(
            f"torch {torch.__version__} has no code for GPU {index}, {torch.cuda.get_device_name(index)} "
            f"(sm_{major}{minor}); hide it with CUDA_VISIBLE_DEVICES, {fix}"
        )


def install_command(build: str) -> str:
    """Only the builds for CUDA 12.6 run cards before the RTX 20xx, and only later ones the RTX 50xx."""
    index = f"https://download.pytorch.org/whl/{build}"
    return f"{shlex.quote(sys.executable)} -m pip install --force-reinstall torch --index-url {index}"


def no_cuda_advice() -> str:
    if torch.version.cuda is None:
        return f"it is a build for CPUs, so run: {install_command('cu130')}"
    return f"check nvidia-smi, and update the driver or run: {install_command('cu126')}"


def warn_of_idle_card() -> None:
    if "CUDA_VISIBLE_DEVICES" not in os.environ and any(Path(sign).exists() for sign in NVIDIA_SIGNS):
        console.warn(f"there is an NVIDIA card, but torch {torch.__version__} cannot use it; {no_cuda_advice()}")


def can_pin_much(device: torch.device) -> bool:
    """WSL2 allows a gigabyte or two of pinned memory: enough for batches, but not for a model."""
    return device.type == "cuda" and "microsoft" not in platform.release().lower()


def divide_cores() -> None:
    # torchrun sets OMP_NUM_THREADS=1 when the user has not, so 1 cannot be told from no choice.
    if local_size() > 1 and os.environ.get("OMP_NUM_THREADS", "1") == "1":
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        torch.set_num_threads(max(1, cores // local_size()))


def tune_allocator(keep_freed: bool) -> None:
    """glibc hands each large freed tensor back to the kernel, and the next one pays for page faults.

    Keeping them is faster. But FSDP frees and takes large buffers at every block, which leaves a kept heap
    so full of gaps that it outgrows the whole model.
    """
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold, m_mmap_threshold, m_mmap_max = -1, -3, -4
        for option, value in [(m_trim_threshold, -1), (m_mmap_max, 0)] if keep_freed else [(m_mmap_threshold, 2**20)]:
            ctypes.CDLL(None).mallopt(option, value)


def give_back_host_memory() -> None:
    """After a large one-off need, such as loading."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def describe(device: torch.device) -> Card:
    card: Card = {"type": device.type, "own_gpu": False, "bf16": False, "name": "Apple GPU"}
    if device.type == "cuda":
        card["name"] = torch.cuda.get_device_name(device)
        card["own_gpu"] = local_size() <= torch.cuda.device_count()
        card["bf16"] = torch.cuda.is_bf16_supported(including_emulation=False)
    elif device.type == "cpu":
        card["name"] = f"CPU ({torch.get_num_threads()} thread{'s' * (torch.get_num_threads() > 1)})"
    return card


def pick_backend(requested: list[str], cards: list[Card]) -> str:
    """The same answer on every rank, from what each rank asked for and has."""
    if len(cards) > 1 and any(card["type"] == "cuda" and not card["own_gpu"] for card in cards):
        console.warn("there are more ranks than GPUs, so ranks share a GPU and use gloo; one rank a GPU is faster")
    usable = all(card["own_gpu"] for card in cards) and torch.distributed.is_nccl_available()
    return "nccl" if usable and "gloo" not in requested else "gloo"


def pick_precision(requested: str, cards: list[Card], private: bool = False) -> tuple[str, str]:
    """The precision of all ranks, and the reason."""
    old = [card["name"] for card in cards if card["type"] == "cuda" and not card["bf16"]]
    if requested == "bf16" and old:
        raise UserError(f"{old[0]} has no native bf16; use --precision fp16")
    if requested != "auto":
        return requested, "as asked"
    if any(card["type"] != "cuda" for card in cards):
        return "fp32", "16 bits pay only on CUDA GPUs"
    if old and private:
        return "fp32", f"{old[0]} has no native bf16, and fp16 voids privacy"
    if old:
        return "fp16", f"with loss scaling, since {old[0]} has no native bf16"
    return "bf16", "every GPU has it natively"


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    mixed = dtype != torch.float32
    return torch.autocast(device.type, dtype if mixed else None, enabled=mixed, cache_enabled=False)


def seed_dropout(seed: int, step: int, rank: int, device: torch.device) -> None:
    """Masks depend on nothing but these numbers, so a checkpoint needs no generator state."""
    value = (seed * 0x9E3779B1 + step * 0x85EBCA6B + rank * 0xC2B2AE35) % 2**32
    torch.default_generator.manual_seed(value)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(value)


def free_host_memory() -> int:
    free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * 3 // 4
    with suppress(OSError):
        free = 1024 * int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0])
    with suppress(OSError, ValueError):  # a container's limit; "max" where there is none
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return free


def free_memory(device: torch.device) -> int:
    """What this rank can take of its device, in addition to memory_in_use()."""
    if device.type == "cuda":
        torch.cuda.empty_cache()  # what the link test left behind is free too
        sharing = len(range(device.index, local_size(), torch.cuda.device_count()))
        return torch.cuda.mem_get_info(device)[0] // sharing
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    return free_host_memory() // local_size()


def cap_memory(device: torch.device, budget: int) -> None:
    """At the cap, torch frees its cache and then fails. WSL2's driver would spill to the host, ten times slower."""
    if device.type == "cuda":
        total = torch.cuda.mem_get_info(device)[1]
        torch.cuda.set_per_process_memory_fraction(min(1.0, max(0, budget - OUTSIDE_TORCH) / total), device)


def reserved_memory(device: torch.device) -> int:
    """The peak with the allocator's cache and gaps: what other programs cannot have."""
    return torch.cuda.max_memory_reserved(device) if device.type == "cuda" else peak_memory(device)


def host_memory_in_use() -> int:
    with suppress(OSError):
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    return peak_memory(torch.device("cpu"))


def memory_in_use(device: torch.device) -> int:
    return host_memory_in_use() if device.type == "cpu" else 0


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()
    with suppress(OSError):  # ru_maxrss would include the peak of the process that started us
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # bytes, on macOS


def now(device: torch.device) -> Any:
    """A moment. A GPU runs behind the host, so there it is an event, to be read after the step's one sync."""
    if device.type != "cuda":
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def seconds_between(start: Any, end: Any) -> float:
    return float(end - start if isinstance(start, float) else start.elapsed_time(end) / 1000)


class Stopwatch:
    """Splits a step into this rank's own computing and its waiting for the all-reduce.

    DDP waits at the very end of backward, so computing ends when the first layer has its gradient.
    """

    def __init__(self, model: torch.nn.Module, device: torch.device) -> None:
        self.device = device
        self.marks: dict[str, Any] = {}
        first = next(p for p in model.parameters() if p.requires_grad)
        first.register_post_accumulate_grad_hook(lambda _: self.marks.update(computed=now(device)))

    def __enter__(self) -> None:
        self.marks = {"start": now(self.device)}

    def __exit__(self, *error: object) -> None:
        self.marks["end"] = now(self.device)

    def read(self) -> tuple[float, float]:
        """Seconds spent computing, and waiting."""
        computed = self.marks.get("computed", self.marks["end"])
        return seconds_between(self.marks["start"], computed), seconds_between(computed, self.marks["end"])
