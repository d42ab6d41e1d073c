"""Muon for the matrices inside the blocks, beside AdamW for everything else.

--muon-beta2 chooses an adaptive Muon with more running means, which reaches a loss in fewer tokens.
A slow momentum is added to the usual one, as in AdEMAMix (Pagliardini et al.), so that old gradients still count.
Before the orthogonalization each entry is divided by its usual size, as in Adam. After it each row is, as in NorMuon
(Li et al.), so that no neuron takes most of the update. torch's Muon has no place for a step in between.
"""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from system import hardware

QUINTIC, ITERATIONS = (3.4445, -4.775, 2.0315), 5  # Keller Jordan's, as in torch's Muon
ADAMW_SIZE = 0.2  # the usual size of an entry of AdamW's update; matching it lets both use one learning rate
SLOW_MOMENTUM, SLOW_WEIGHT = 0.995, 1.2  # it starts at 0, and so comes in over a few hundred steps
ADAPTIVE_BYTES = 12  # of state for each parameter: two momenta and a mean of squares
TINY = 1e-10  # a block that starts as the identity has gradients of exactly 0 at first


def _orthogonalized(matrix: Tensor) -> Tensor:
    """Bring the matrix's singular values near 1, by Newton-Schulz iteration."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalized(matrix.T).T
    (a, b, c), x = QUINTIC, matrix / (matrix.norm() + TINY)
    for _ in range(ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class AdaptiveMuon(torch.optim.Optimizer):
    def __init__(self, groups: list[dict[str, Any]], momentum: float, beta2: float, in_bf16: bool) -> None:
        super().__init__(groups, {"momentum": momentum, "beta2": beta2})
        self.dtype = torch.bfloat16 if in_bf16 else torch.float32

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                update = self._update(p.grad, self.state[p], group["momentum"], group["beta2"])
                p.mul_(1 - group["lr"] * group["weight_decay"])
                p.sub_(update, alpha=group["lr"] * ADAMW_SIZE * max(p.shape) ** 0.5)

    def _update(self, grad: Tensor, state: dict[str, Tensor], momentum: float, beta2: float) -> Tensor:
        """Compute one matrix's update. It is rescaled at the end, so the running means need no bias correction."""

        def running_mean(name: str, value: Tensor, decay: float) -> Tensor:
            if name not in state:
                state[name] = torch.zeros_like(value)
            return state[name].lerp_(value, 1 - decay)

        nesterov = grad.lerp(running_mean("momentum_buffer", grad, momentum), momentum)
        both = nesterov.add(running_mean("slow_momentum_buffer", grad, SLOW_MOMENTUM), alpha=SLOW_WEIGHT)
        scaled = both / (running_mean("exp_avg_sq", grad.square(), beta2).sqrt() + TINY)
        orthogonal = _orthogonalized(scaled.to(self.dtype)).to(grad.dtype)
        by_row = running_mean("row_avg_sq", orthogonal.square().mean(1, keepdim=True), beta2)
        update = orthogonal / (by_row.sqrt() + TINY)
        return update * (orthogonal.norm() / (update.norm() + TINY))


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
