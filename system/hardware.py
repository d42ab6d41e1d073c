"""This rank's device: which one, and which backend and precision it allows."""

import os
import platform
import sys
from functools import cache
from typing import Any, Protocol

import numpy as np
import torch

from errors import UserError
from system import console, graphics, launcher

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# A type is slow if its products take this many times as long. Cards are far from it on either side: native bf16 takes
# as long as fp16, and an RX 6800's takes 3 times. A GTX 1660's fp16 takes some 8 times as long as its fp32.
SLOW = 2
SECONDS_TO_SAVE = 900  # after NCCL has failed: enough for 40 GB on a hard disk
Card = dict[str, Any]  # what describe() returns: JSON, so that ranks can compare theirs


def local_size() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


class Wishes(Protocol):
    """The flag that decides the device."""

    @property
    def device(self) -> str: ...


def pick_device(cfg: Wishes, local_rank: int, size: int) -> torch.device:
    kind = cfg.device
    if kind == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # parts of torch use a GPU merely because there is one
    else:
        _set_cuda_defaults()
    cards = count_cards(kind)
    divide_cores()
    if cards:
        device = torch.device("cuda", local_rank % cards)  # torch calls AMD's cards cuda too
        refuse_unsupported_card(device.index)
        torch.cuda.set_device(device)  # before any process group, or every rank also takes memory on GPU 0
        if torch.cuda.is_tf32_supported():
            torch.set_float32_matmul_precision("high")
        return device
    if kind == "mps" or (kind == "auto" and torch.backends.mps.is_available() and size == 1):
        if not torch.backends.mps.is_available() or size > 1:
            raise UserError("--device mps needs an Apple GPU and one process (python train_ddp.py); use --device cpu")
        return torch.device("mps")
    if kind == "auto" and graphics.has_amd_under_wsl() and not graphics.all_are_hidden():
        # WSL2 shows only the driver, which may be that of a Ryzen's own graphics. So this cannot be an error.
        console.warn(f"this trains on the CPU; to use a Radeon card, install AMD's torch for WSL in {sys.prefix}")
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "128")  # in bf16 each new shape keeps a megabyte or two, and they allow 1,024
    return torch.device("cpu")


def need_no_compiler() -> None:
    """Stop torch from building Triton kernels for plain operations, which fails where gcc or Python.h is missing.

    One is the outer product in rotary embeddings, which is too small to gain by it. torch.compile is not affected.
    """
    if native := getattr(torch.backends, "python_native", None):
        native.triton.enabled = False


def count_cards(wish: str) -> int:
    """Count the GPUs that this --device computes on. Refuse to choose the CPU beside a card that torch could use."""
    if wish not in ("auto", "cuda"):
        return 0
    if torch.version.hip:
        graphics.set_rocm_defaults()
    if not torch.cuda.is_available():
        if wish == "cuda" or (graphics.maker() and not graphics.all_are_hidden()):
            raise UserError(_why_no_card())
        return 0
    need_no_compiler()
    torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a kernel for each new length, and ours keep changing
    count = torch.cuda.device_count()
    if wish == "auto" and torch.version.hip and not graphics.maker() and not any(map(_has_code_for, range(count))):
        return 0  # ROCm also lists the graphics that it cannot run, such as most Ryzens' own
    return count


def _why_no_card() -> str:
    built_for = graphics.AMD if torch.version.hip else graphics.NVIDIA if torch.version.cuda else None
    found = graphics.maker()
    if found == graphics.NVIDIA and not graphics.has_nvidia_driver():
        fix = "install NVIDIA's driver (on Ubuntu: sudo ubuntu-drivers install) and restart the PC"
    elif not built_for or (found and found != built_for):
        kind = f"{built_for}'s cards" if built_for else "CPUs"
        fix = f"it is a build for {kind}, so run: {install_command(graphics.torch_build())}"
    elif found == graphics.AMD and not graphics.may_use_amd():
        fix = "you may not open the card, so run `sudo usermod -aG render,video $USER` and log in again"
    elif graphics.torch_build() == graphics.OLD_CUDA and str(torch.version.cuda) >= "13":
        fix = f"the card or its driver is too old for this build, so run: {install_command(graphics.OLD_CUDA)}"
    else:
        lister = "rocminfo" if torch.version.hip else "nvidia-smi"
        fix = f"see that {lister} lists it and CUDA_VISIBLE_DEVICES does not hide it, and update the driver"
    problem = f"cannot use this PC's {found} card" if found else "sees no GPU"
    return f"torch {torch.__version__} {problem} (--device cpu trains without it); {fix}"


def _set_cuda_defaults() -> None:
    """Set the variables that torch reads when CUDA and NCCL start, unless the user has set them."""
    can_expand = sys.platform == "linux" and not is_wsl() and not torch.version.hip  # ROCm is reported to give NaNs
    if can_expand and "PYTORCH_ALLOC_CONF" not in os.environ:
        # Micro-batches of conversations vary in size, and would leave a full card in pieces that none of them fits.
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    if not launcher.one_pc():
        # After an error, NCCL's watchdog sleeps four times the first of these and then aborts the process. Its
        # monitor aborts if it sleeps for longer than the second. A PC that is left alone needs that time to save.
        os.environ.setdefault("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", str(SECONDS_TO_SAVE * 1000 // 4))
        os.environ.setdefault("TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC", str(SECONDS_TO_SAVE + 60))


def is_wsl() -> bool:
    return "microsoft" in platform.release().lower()


def send(values: Any, device: torch.device) -> torch.Tensor:
    """Put a tensor, an array or lists of whole numbers on the device. Through pinned memory, the host does not wait."""
    tensor = torch.as_tensor(values if hasattr(values, "dtype") else np.array(values, dtype=np.int64))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def when_ready(tensor: torch.Tensor) -> torch.Tensor:
    """Wait until the card has computed this tensor. Call it before a copy to the host that follows a collective.

    A copy to pageable memory that waits behind a stuck all-reduce can lock CUDA for the thread that would save.
    """
    if tensor.is_cuda:
        torch.cuda.current_stream().synchronize()
    return tensor


def _chip(index: int) -> str:
    """Name the card's architecture as torch does: sm_86, or gfx1100."""
    if torch.version.hip:
        return str(torch.cuda.get_device_properties(index).gcnArchName).partition(":")[0]
    return "sm_{}{}".format(*torch.cuda.get_device_capability(index))


def _has_code_for(index: int) -> bool:
    built = [arch.partition(":")[0] for arch in torch.cuda.get_arch_list()]
    if torch.version.hip:  # generic code serves a family of chips, and does not say which
        return not built or _chip(index) in built or any("generic" in arch for arch in built)
    major, minor = torch.cuda.get_device_capability(index)
    codes = [arch.rstrip("af").split("_") for arch in built if "_" in arch]
    # Machine code (sm) runs on later cards of its own generation; PTX (compute) on any later card.
    return not codes or any(
        int(level) <= 10 * major + minor and (kind == "compute" or int(level) // 10 == major) for kind, level in codes
    )


def refuse_unsupported_card(index: int) -> None:
    if not _has_code_for(index):
        raise UserError(
            f"torch {torch.__version__} has no code for GPU {index}, {torch.cuda.get_device_name(index)} "
            f"({_chip(index)}); hide it with CUDA_VISIBLE_DEVICES, {_other_build(index)}"
        )


def _other_build(index: int) -> str:
    if torch.version.hip:
        runs = _chip(index) in graphics.SUPPORTED - graphics.LIKE_RX_6800
        return f"or run: {install_command(graphics.ROCM)}" if runs else "since ROCm does not support it"
    levels = [torch.cuda.get_device_capability(card) for card in {index, *range(torch.cuda.device_count())}]
    if torch.cuda.get_device_capability(index) < (5, 0):
        return "since no build of torch runs it"
    if min(levels) < (7, 5) and max(levels) >= (10, 0):
        return "since no build of torch runs both the oldest and the newest card here"
    return f"or run: {install_command(graphics.OLD_CUDA if min(levels) < (7, 5) else graphics.NEW_CUDA)}"


def install_command(build: str) -> str:
    return console.command(sys.executable, "-m", "pip", "install", "--force-reinstall", *graphics.pip_arguments(build))


def divide_cores() -> None:
    # torchrun sets OMP_NUM_THREADS=1 when the user has not, so 1 cannot be told from no choice.
    if local_size() > 1 and os.environ.get("OMP_NUM_THREADS", "1") == "1":
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        torch.set_num_threads(max(1, cores // local_size()))


@cache
def _is_slow(device: torch.device, dtype: torch.dtype, beside: torch.dtype) -> bool:
    """Time a matrix product in both types. The best time counts, since loading a kernel only ever adds to it."""
    matrices = [torch.ones(2048, 2048, device=device, dtype=each) for each in (dtype, beside)]
    times = []
    with torch.cuda.device(device), torch.autocast("cuda", enabled=False):
        for matrix in 4 * matrices:
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            torch.mm(matrix, matrix)
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end))
    return bool(min(times[::2]) > SLOW * min(times[1::2]))


def has_native_bf16(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    if torch.version.hip:  # there torch says yes of every card
        return not _is_slow(device, torch.bfloat16, beside=torch.float16)
    with torch.cuda.device(device):
        return torch.cuda.is_bf16_supported(including_emulation=False)


def describe(device: torch.device) -> Card:
    card: Card = {"type": device.type, "own_gpu": False, "bf16": False, "name": "Apple GPU"}
    if device.type == "cuda":
        card["name"] = torch.cuda.get_device_name(device)
        card["own_gpu"] = local_size() <= torch.cuda.device_count()
        card["bf16"] = has_native_bf16(device)
        card["slow_fp16"] = not card["bf16"] and _is_slow(device, torch.float16, beside=torch.float32)
    elif device.type == "cpu":
        card["name"] = f"CPU ({console.plural(torch.get_num_threads(), 'thread')})"
    return card


def can_use_nccl(requested: list[str], cards: list[Card]) -> bool:
    """Tell whether every rank has a GPU of its own, and none has asked for gloo. All ranks get the same answer."""
    if len(cards) > 1 and any(card["type"] == "cuda" and not card["own_gpu"] for card in cards):
        console.warn("there are more ranks than GPUs, so ranks share a GPU and use gloo; one rank per GPU is faster")
    usable = all(card["own_gpu"] for card in cards) and torch.distributed.is_nccl_available()
    return usable and "gloo" not in requested and not launcher.tunnelled()


def pick_precision(requested: str, cards: list[Card], private: bool = False) -> tuple[str, str]:
    """Choose one precision for all ranks, and give the reason."""
    old = [card["name"] for card in cards if card["type"] == "cuda" and not card["bf16"]]
    slow = [card["name"] for card in cards if card.get("slow_fp16")]
    if requested == "bf16" and old:
        raise UserError(f"{old[0]} has no native bf16; use --precision {'fp32' if slow else 'fp16'}, and no --lean")
    if requested != "auto":
        return requested, "as asked"
    if any(card["type"] != "cuda" for card in cards):
        return "fp32", "16 bits are faster only on CUDA GPUs"
    if slow:
        return "fp32", f"{slow[0]} has no native bf16, and is slow in fp16"
    if old and private:
        return "fp32", f"{old[0]} has no native bf16, and fp16 voids privacy"
    if old:
        return "fp16", f"with loss scaling, since {old[0]} has no native bf16"
    return "bf16", "every GPU has it natively"


def amp(dtype: torch.dtype) -> dict[str, Any]:
    """Give the arguments of torch.autocast for this precision."""
    mixed = dtype != torch.float32
    # Its cache would keep a 16-bit copy of every weight to the end of forward, and each is used only once.
    return {"dtype": dtype if mixed else None, "enabled": mixed, "cache_enabled": False}


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, **amp(dtype))


def seed_dropout(seed: int, step: int, rank: int, device: torch.device) -> None:
    """Seed dropout's masks from these numbers alone, so that a checkpoint needs no generator state."""
    value = (seed * 0x9E3779B1 + step * 0x85EBCA6B + rank * 0xC2B2AE35) % 2**32
    torch.default_generator.manual_seed(value)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(value)
