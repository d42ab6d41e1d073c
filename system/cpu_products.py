"""On AMD's CPUs with AVX-512, multiply large fp32 matrices with oneDNN.

torch has both libraries and gives fp32 to Intel's MKL, which uses only half of such a CPU's vector width. The choice
goes by the CPU's name and is not timed, so that a resumed run rounds as it did before.
"""

import warnings
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

LARGE = 2**23  # multiplications; a smaller product is over before oneDNN has set it up
LARGE_LAYER = 2**16  # weights; such a layer is faster there even for the few rows of sampling
ROWS_AT_ONCE = 2048  # of a result that goes into an existing tensor, so that no second one of that size is made


def mkl_is_slow() -> bool:
    is_amd = Path("/proc/cpuinfo").exists() and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
    return is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()


def _product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    out: Tensor = torch.ops.mkldnn._linear_pointwise(a, b.T, bias, "none", [], "")
    return out


def _suits(a: Tensor, b: Tensor) -> bool:
    is_fp32 = a.dtype == b.dtype == torch.float32 and a.ndim == b.ndim == 2
    if not is_fp32 or len(a) < 2:
        return False
    is_large = a.numel() * b.shape[1] >= LARGE
    return (is_large and b.is_contiguous()) or ((is_large or b.numel() >= LARGE_LAYER) and b.T.is_contiguous())


def _mm(a: Tensor, b: Tensor) -> Tensor | None:
    return _product(a, b) if _suits(a, b) else None


def _mm_out(a: Tensor, b: Tensor, *, out: Tensor) -> Tensor | None:
    return out.copy_(_product(a, b)) if _suits(a, b) and out.shape == (len(a), b.shape[1]) else None


def _addmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor | None:
    is_a_layer = beta == alpha == 1 and bias.shape == b.shape[1:] and bias.dtype == b.dtype
    return _product(a, b, bias.contiguous()) if is_a_layer and _suits(a, b) else None


def _addmm_in_place(total: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor | None:
    if beta != 1 or not _suits(a, b):
        return None
    for part, rows in zip(total.split(ROWS_AT_ONCE), a.split(ROWS_AT_ONCE), strict=True):
        part.add_(_product(rows, b), alpha=alpha)
    return total


def _ours_or_torchs(ours: Callable[..., Tensor | None], torchs: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    out = ours(*args, **kwargs)
    return torchs.call_boxed(keys, *args, **kwargs) if out is None else out


@cache
def use_onednn() -> torch.library.Library:
    """Take over torch's CPU kernels, which serves every layer, its backward and the loss alike.

    They stay replaced for as long as the library that is returned exists.
    """
    library = torch.library.Library("aten", "IMPL")
    kernels: dict[str, Any] = {"mm": _mm, "mm.out": _mm_out, "addmm": _addmm, "addmm_": _addmm_in_place}
    for name, ours in kernels.items():
        torchs = torch.library.get_kernel(f"aten::{name}", "CPU")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch points out that a kernel is being replaced
            library.impl(name, partial(_ours_or_torchs, ours, torchs), "CPU", with_keyset=True)
    return library
