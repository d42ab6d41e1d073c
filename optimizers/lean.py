"""--lean: AdamW in 6 bytes a parameter. The weight and its gradient take two each, and the moments one each.

bf16 has 8 bits of precision, so an update of a thousandth of a weight would round away. Stochastic rounding goes up
or down with the odds that make it right on average. The random numbers follow from the seed, the step and the
weight's place alone: replicas round alike, a slice rounds like the whole, and a resume like an unbroken run.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.adamw import adamw

from errors import import_extra
from system.hardware import send

BLOCK = 256  # moments that share a scale. A block ends with its row, so the state can be sliced by rows
CHUNK = {"cuda": 2**22, "cpu": 2**18}  # numbers that are in fp32 at once, at about 40 bytes each
BYTES = 2 + 2 * 4 / BLOCK  # of optimizer state for each parameter
EPSILON = 1e-8  # AdamW's
MOMENTS = ("exp_avg", "exp_avg_root")  # the second as its root, which spans half as many powers of ten


def as_rows(tensor: Tensor) -> Tensor:
    return tensor.flatten(1) if tensor.ndim > 1 else tensor.view(-1, 1)


def rows_at_once(matrix: Tensor) -> int:
    return max(1, CHUNK.get(matrix.device.type, CHUNK["cuda"]) // matrix.shape[1])


def _row_slices(matrix: Tensor) -> list[slice]:
    size = rows_at_once(matrix)
    return [slice(start, start + size) for start in range(0, len(matrix), size)]


def pieces(tensor: Tensor) -> Sequence[Tensor]:
    """Cut a tensor into pieces that are small enough to widen to fp32. A GPU widens as it reads, and needs no cut."""
    return [tensor] if tensor.is_cuda else as_rows(tensor).split(rows_at_once(as_rows(tensor)))


def stochastic_round(exact: Tensor, noise: Tensor) -> Tensor:
    """Round fp32 to bf16, which is its upper half: add 16 random bits to the lower half, and cut that off."""
    return exact.view(torch.int32).add_(noise).bitwise_and_(-(2**16)).view(torch.float32).bfloat16()


def _whole_blocks(matrix: Tensor) -> Tensor:
    """Pad each row to a multiple of BLOCK. F.pad would copy it even when there is nothing to add."""
    return F.pad(matrix, (0, missing)) if (missing := -matrix.shape[1] % BLOCK) else matrix


def _nearest(values: Tensor, code: Tensor) -> Tensor:
    """Find the nearest of 256 sorted numbers by bisection, which the compiler can fuse, unlike torch.bucketize."""
    place = torch.zeros_like(values, dtype=torch.int32)
    for step in (128, 64, 32, 16, 8, 4, 2, 1):
        place = torch.where(2 * values > code[place + step - 1] + code[place + step], place + step, place)
    return place.to(torch.uint8)


class _Chunk(NamedTuple):
    """Some rows of a matrix and of its state, for the compiled update. The pairs are in the order of MOMENTS."""

    weight: Tensor
    grad: Tensor
    moments: Sequence[Tensor]
    scales: Sequence[Tensor]
    codes: Sequence[Tensor]
    settings: Tensor  # the two betas, the weight decay's factor, the step size and the root's bias correction


def _for_each_number(scales: Tensor) -> Tensor:
    """Repeat each block's scale. With repeat_interleave, torch 2.11 fails to compile the update for a CPU."""
    return scales[:, torch.arange(scales.shape[1] * BLOCK, device=scales.device) // BLOCK]


def _new_moments(chunk: _Chunk) -> tuple[Tensor, Tensor]:
    """Compute the moments after this step. They are padded, since inductor's CPU loops skip a short last block."""
    beta1, beta2, *_ = chunk.settings.unbind()
    grad = _whole_blocks(chunk.grad.float())
    mean, root = (
        _whole_blocks(code[moment.int()]) * _for_each_number(scale)
        for moment, scale, code in zip(chunk.moments, chunk.scales, chunk.codes, strict=True)
    )
    return beta1 * mean + (1 - beta1) * grad, (beta2 * root * root + (1 - beta2) * grad * grad).sqrt()


def _new_scales(chunk: _Chunk) -> list[Tensor]:
    """Compute each block's scale. The next pass computes the moments again, which is faster than storing them."""
    return [moment.abs().unflatten(1, (-1, BLOCK)).amax(2) for moment in _new_moments(chunk)]


def _new_weight_and_codes(chunk: _Chunk, scales: list[Tensor], by_row: Tensor, by_column: Tensor) -> list[Tensor]:
    *_, decay, step_size, correction = chunk.settings.unbind()
    mean, root = _new_moments(chunk)
    exact = _whole_blocks(chunk.weight.float()) * decay - step_size * mean / (root / correction + EPSILON)
    codes = [
        _nearest(moment / _for_each_number(scale).clamp(min=1e-38), code)
        for moment, scale, code in zip((mean, root), scales, chunk.codes, strict=True)
    ]
    return [stochastic_round(exact, (by_row + _whole_blocks(by_column[None])) & (2**16 - 1)), *codes]


class LeanAdamW(torch.optim.Optimizer):
    def __init__(
        self, groups: list[dict[str, Any]], lr: float, betas: tuple[float, float], seed: int, compiles: bool = False
    ) -> None:
        super().__init__(groups, {"lr": lr, "betas": betas})
        self.seed, self.bnb = seed, import_extra("bitsandbytes", "--lean").functional
        self.codes = [self.bnb.create_dynamic_map(signed=signed) for signed in (True, False)]
        self.drawn: dict[tuple[int, int], Tensor] = {}
        self.first_rows: dict[Tensor, int] = {}  # where a parameter begins in the whole weight, if it is a slice of one
        passes: list[Any] = [_new_scales, _new_weight_and_codes] if compiles else []
        self.passes = [torch.compile(function, dynamic=False) for function in passes]

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is not None:
                    self.update(p, group)
        self.drawn.clear()

    def new_state(self, p: Tensor) -> dict[str, Tensor]:
        """Make a parameter's zero state. Vectors are too small to matter, and keep their moments in fp32."""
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
        first = self.first_rows.get(p, 0)
        by_row = self.noise(step, 0, first + len(weight), p.device)[first:, None]
        by_column = self.noise(step, 1, weight.shape[1], p.device)
        if self.passes and p.ndim > 1:
            return self._update_fused(weight, grad, state, group, by_row, by_column)
        settings = {"beta1": group["betas"][0], "beta2": group["betas"][1], "eps": EPSILON, "amsgrad": False}
        settings |= {"lr": group["lr"], "weight_decay": group["weight_decay"], "maximize": False, "fused": True}
        for rows in _row_slices(weight):
            mean, root = (self.read(state, moment, rows) for moment in range(2))
            exact, square, before = weight[rows].float(), root.square_(), mean.new_full((), step - 1)
            adamw([exact], [grad[rows].float()], [mean], [square], [], [before], **settings)
            self.write(state, 0, rows, mean)
            self.write(state, 1, rows, square.sqrt_())
            weight[rows] = stochastic_round(exact, (by_row[rows] + by_column).bitwise_and_(2**16 - 1))

    def _update_fused(
        self, weight: Tensor, grad: Tensor, state: dict[str, Tensor], group: dict[str, Any], *noise: Tensor
    ) -> None:
        (beta1, beta2), lr, step = group["betas"], group["lr"], int(state["step"])
        numbers = [beta1, beta2, 1 - lr * group["weight_decay"], lr / (1 - beta1**step), (1 - beta2**step) ** 0.5]
        settings = send(torch.tensor(numbers), weight.device)  # as numbers, each step's rate would be compiled anew
        new_scales, new_weight_and_codes = self.passes
        kept = [state[f"{name}{end}"] for end in ("", "_scale") for name in MOMENTS]
        for rows in _row_slices(weight):
            parts = [x[rows].detach() for x in (weight, grad, noise[0], *kept)]
            w, g, by_row, *old = parts
            for x in parts:  # one graph then serves all matrices of one width
                torch._dynamo.maybe_mark_dynamic(x, 0)
            chunk = _Chunk(w, g, old[:2], old[2:], self.codes, settings)
            scales = new_scales(chunk)
            padded = new_weight_and_codes(chunk, scales, by_row, noise[1].detach())
            torch._foreach_copy_([w, *old], [*(x[:, : w.shape[1]] for x in padded), *scales])

    def noise(self, step: int, axis: int, count: int, device: torch.device) -> Tensor:
        """Draw a random number for each row or column. A row's plus a column's is uniform, and pairwise independent."""
        if len(self.drawn.get((step, axis), ())) < count or not count:
            numbers = np.random.RandomState([self.seed, step, axis]).randint(2**16, size=count, dtype=np.int32)
            self.drawn[step, axis] = send(numbers, device)
        return self.drawn[step, axis][:count]

    def read(self, state: dict[str, Tensor], moment: int, rows: slice) -> Tensor:
        stored = state[MOMENTS[moment]][rows]
        if stored.is_floating_point():
            return stored.clone()
        scales, padded = state[f"{MOMENTS[moment]}_scale"][rows], _whole_blocks(stored)
        values: Tensor = self.bnb.dequantize_blockwise(padded, None, scales.flatten(), self.codes[moment], None, BLOCK)
        return values[:, : stored.shape[1]].contiguous()

    def write(self, state: dict[str, Tensor], moment: int, rows: slice, values: Tensor) -> None:
        stored, columns = state[MOMENTS[moment]], values.shape[1]
        if stored.is_floating_point():
            stored[rows] = values
            return
        codes, made = self.bnb.quantize_blockwise(_whole_blocks(values), self.codes[moment], blocksize=BLOCK)
        stored[rows], state[f"{MOMENTS[moment]}_scale"][rows] = codes[:, :columns], made.absmax.view(len(values), -1)
