"""Muon for the matrices inside the blocks, beside AdamW for everything else."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from optimizers.adaptive_muon import AdaptiveMuon
from system import hardware


class ProductsInFp32(TorchFunctionMode):
    """Muon multiplies bf16 matrices, which most CPUs and older cards can only emulate, many times slower.

    Native bf16 also sums in fp32 and rounds once at the end, so the result is the same to that rounding.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (Tensor.matmul, torch.addmm):
            return function(*(matrix.float() for matrix in args), **kwargs or {}).to(args[0].dtype)
        return function(*args, **kwargs or {})


class MuonWithAdamW(torch.optim.Optimizer):
    """Muon for the groups marked `muon` and AdamW for the rest, as one optimizer."""

    def __init__(
        self,
        groups: list[dict[str, Any]],
        lr: float,
        betas: tuple[float, float],
        momentum: float = 0.95,
        muon_beta2: float = 0.0,
    ) -> None:
        super().__init__(groups, {"lr": lr})
        devices = {p.device for group in self.param_groups for p in group["params"]}
        self.native_bf16 = any(map(hardware.has_native_bf16, devices))

        def part_for(group: dict[str, Any]) -> torch.optim.Optimizer:
            if not group["muon"]:
                return torch.optim.AdamW([group], betas=betas, fused=True)
            if muon_beta2:
                return AdaptiveMuon([group], momentum, muon_beta2, self.native_bf16)
            # match_rms_adamw lets both use one learning rate, and is the same for GPT-2's transposed weights.
            return torch.optim.Muon([group], momentum=momentum, adjust_lr_fn="match_rms_adamw")

        self.parts = [part_for(group) for group in self.param_groups]
        for part in self.parts:
            part.state = self.state

    def step(self, closure: Any = None) -> Any:
        for part in self.parts:
            with ProductsInFp32() if isinstance(part, torch.optim.Muon) and not self.native_bf16 else nullcontext():
                part.step()
