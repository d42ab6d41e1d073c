"""--lean: AdamW in 6 bytes a parameter. The weight and its gradient take two each, and the moments one each.

bf16 has 8 bits of precision, so an update of a thousandth of a weight would round away. Here it rounds up or down
at random, with the odds that make it right on average. The random numbers follow from the seed, the step and the
weight's place alone: replicas round alike, a slice rounds like the whole, and a resume like an unbroken run.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.adamw import adamw

from errors import import_extra

BLOCK = 256  # moments that share a scale. A block ends with its row, so the state can be sliced by rows
CHUNK = {"cuda": 2**22, "cpu": 2**18}  # numbers that are in fp32 at once, at about 40 bytes each
BYTES = 2 + 2 * 4 / BLOCK  # of optimizer state for each parameter
MOMENTS = ("exp_avg", "exp_avg_root")  # the second as its root, which spans half as many powers of ten


def as_rows(tensor: Tensor) -> Tensor:
    return tensor.flatten(1) if tensor.ndim > 1 else tensor.view(-1, 1)


def rows_at_once(matrix: Tensor) -> int:
    return max(1, CHUNK.get(matrix.device.type, CHUNK["cuda"]) // matrix.shape[1])


def pieces(tensor: Tensor) -> Sequence[Tensor]:
    """Small enough to widen to fp32. A GPU widens as it reads, and needs none."""
    return [tensor] if tensor.is_cuda else as_rows(tensor).split(rows_at_once(as_rows(tensor)))


def round_at_random(exact: Tensor, noise: Tensor) -> Tensor:
    """bf16 is the upper half of fp32. Add 16 random bits to the lower half, and cut it off."""
    return exact.view(torch.int32).add_(noise).bitwise_and_(-(2**16)).view(torch.float32).bfloat16()


class LeanAdamW(torch.optim.Optimizer):
    def __init__(self, groups: list[dict[str, Any]], lr: float, betas: tuple[float, float], seed: int) -> None:
        super().__init__(groups, {"lr": lr, "betas": betas})
        self.seed, self.bnb = seed, import_extra("bitsandbytes", "--lean").functional
        self.codes = [self.bnb.create_dynamic_map(signed=signed) for signed in (True, False)]
        self.drawn: dict[tuple[int, int], Tensor] = {}

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is not None:
                    self.update(p, group)
        self.drawn.clear()

    def new_state(self, p: Tensor) -> dict[str, Tensor]:
        """Vectors are too few to matter, and keep fp32 moments. A scale of 0 makes any code a 0."""
        rows, columns = as_rows(p).shape
        kind = torch.uint8 if p.ndim > 1 else torch.float32
        state = {"step": torch.zeros(())} | {name: p.new_zeros(rows, columns, dtype=kind) for name in MOMENTS}
        if p.ndim > 1:
            state |= {f"{name}_scale": p.new_zeros(rows, -(-columns // BLOCK), dtype=torch.float32) for name in MOMENTS}
        return state

    def update(self, p: Any, group: dict[str, Any]) -> None:
        state = self.state[p] = self.state[p] or self.new_state(p)
        state["step"] = state["step"].cpu() + 1  # on the host, so that reading it does not wait for the GPU
        self.codes = [code.to(p.device) for code in self.codes]
        step, weight, grad = int(state["step"]), as_rows(p), as_rows(p.grad)
        first = getattr(p, "first_row", 0)  # of a slice, within the whole weight
        by_row = self.noise(step, 0, first + len(weight), p.device)[first:, None]
        by_column = self.noise(step, 1, weight.shape[1], p.device)
        settings = {"beta1": group["betas"][0], "beta2": group["betas"][1], "eps": 1e-8, "amsgrad": False}
        settings |= {"lr": group["lr"], "weight_decay": group["weight_decay"], "maximize": False, "fused": True}
        for start in range(0, len(weight), size := rows_at_once(weight)):
            rows = slice(start, start + size)
            mean, root = (self.read(state, moment, rows) for moment in range(2))
            exact, square, before = weight[rows].float(), root.square_(), mean.new_full((), step - 1)
            adamw([exact], [grad[rows].float()], [mean], [square], [], [before], **settings)
            self.write(state, 0, rows, mean)
            self.write(state, 1, rows, square.sqrt_())
            weight[rows] = round_at_random(exact, (by_row[rows] + by_column).bitwise_and_(2**16 - 1))

    def noise(self, step: int, axis: int, count: int, device: torch.device) -> Tensor:
        """A number for each row and for each column. Their sums are uniform, and independent two by two."""
        if len(self.drawn.get((step, axis), ())) < count or not count:
            numbers = np.random.RandomState([self.seed, step, axis]).randint(2**16, size=count, dtype=np.int32)
            self.drawn[step, axis] = torch.from_numpy(numbers).to(device)
        return self.drawn[step, axis][:count]

    def read(self, state: dict[str, Tensor], moment: int, rows: slice) -> Tensor:
        stored = state[MOMENTS[moment]][rows]
        if stored.is_floating_point():
            return stored.clone()
        scales, padded = state[f"{MOMENTS[moment]}_scale"][rows], F.pad(stored, (0, -stored.shape[1] % BLOCK))
        values: Tensor = self.bnb.dequantize_blockwise(padded, None, scales.flatten(), self.codes[moment], None, BLOCK)
        return values[:, : stored.shape[1]].contiguous()

    def write(self, state: dict[str, Tensor], moment: int, rows: slice, values: Tensor) -> None:
        stored, columns = state[MOMENTS[moment]], values.shape[1]
        if stored.is_floating_point():
            stored[rows] = values
            return
        padded = F.pad(values, (0, -columns % BLOCK))
        codes, made = self.bnb.quantize_blockwise(padded, self.codes[moment], blocksize=BLOCK)
        stored[rows], state[f"{MOMENTS[moment]}_scale"][rows] = codes[:, :columns], made.absmax.view(len(values), -1)
