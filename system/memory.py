"""A rank's memory, on its device and on the host: what is free, what it may take, and what it took."""

import ctypes
import gc
import os
import platform
import resource
from contextlib import suppress
from pathlib import Path

import torch

from system.hardware import is_wsl, local_size

OUTSIDE_TORCH = 2**28  # bytes of a GPU for what its allocator does not count, such as kernels loaded later


def free_host_memory() -> int:
    free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * 3 // 4
    with suppress(OSError):
        free = 1024 * int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0])
    with suppress(OSError, ValueError):  # a container's limit; "max" where there is none
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return free


def free_memory(device: torch.device) -> int:
    """Count the bytes of its device that this rank can take, in addition to memory_in_use()."""
    if device.type == "cuda":
        sharing = len(range(device.index, local_size(), torch.cuda.device_count()))
        return torch.cuda.mem_get_info(device)[0] // sharing
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    return free_host_memory() // local_size()


def cap_memory(device: torch.device, budget: int) -> None:
    """Make torch fail when it needs more than the budget. WSL2's driver would spill to RAM, ten times slower."""
    if device.type == "cuda":
        total = torch.cuda.mem_get_info(device)[1]
        torch.cuda.set_per_process_memory_fraction(min(1.0, max(0, budget - OUTSIDE_TORCH) / total), device)


def reserved_memory(device: torch.device) -> int:
    """Return the peak with the allocator's cache and gaps, which is what other programs cannot have."""
    return torch.cuda.max_memory_reserved(device) if device.type == "cuda" else peak_memory(device)


def host_memory_in_use() -> int:
    with suppress(OSError):
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    return peak_memory(torch.device("cpu"))


def memory_in_use(device: torch.device) -> int:
    if device.type == "cuda":  # a modified script may have a model there already
        torch.cuda.empty_cache()  # but what the link test left behind is free
        return torch.cuda.memory_reserved(device)
    return host_memory_in_use() if device.type == "cpu" else 0


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()
    with suppress(OSError):  # ru_maxrss would include the peak of the process that started us
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # bytes, on macOS


def can_pin_much(device: torch.device) -> bool:
    """Tell whether a model's worth of memory can be pinned. WSL2 allows only a gigabyte or two."""
    return device.type == "cuda" and not is_wsl()


def tune_allocator(keep_freed: bool) -> None:
    """Tell glibc whether to keep large freed tensors. If it hands them back, the next one pays for page faults.

    Keeping them is faster. But FSDP frees and takes large buffers at every block, which leaves a kept heap
    so full of gaps that it outgrows the whole model.
    """
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold, m_mmap_threshold, m_mmap_max = -1, -3, -4
        keep = {m_trim_threshold: -1, m_mmap_max: 0}
        give_back = {m_trim_threshold: 2**17, m_mmap_max: 2**16, m_mmap_threshold: 2**20}
        for option, value in (keep if keep_freed else give_back).items():
            ctypes.CDLL(None).mallopt(option, value)


def give_back_host_memory() -> None:
    """Return freed memory to the kernel after a large one-off need, such as loading."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
