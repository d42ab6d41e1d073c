"""How the workers' changes are added up at the end of a round: in bf16, or in --outer-bits bits a number.

A change is a list of flat fp32 tensors on the host, made one at a time, so that no fp32 copy of it all is needed.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from control import Ranks
from system import hardware

ROUND_SLICE = 2**23  # numbers of a round's change that are on the card at once
BLOCK = 256  # numbers that share a scale
SPACING = {1: 1.596, 2: 0.996, 4: 0.335}  # of the levels, in standard deviations: the least error for a bell curve

Change = Callable[[], Iterator[Tensor]]  # yields nothing on a rank that adds nothing
# For each tensor the sum, and this worker's part in it if that is far from its change. None if a sum is not finite.
Sums = Iterator[tuple[Tensor, Tensor | None]] | None


@dataclass(frozen=True)
class Link:
    """Only a worker's first rank uses the slow link, and it passes the result on to the worker's other ranks."""

    own: Ranks  # of this worker
    leaders: dist.ProcessGroup
    workers: int
    number: int  # of this worker

    @property
    def leads(self) -> bool:
        return self.own.rank == 0

    def all_reduce(self, flat: Tensor) -> None:
        for part in flat.split(2 * ROUND_SLICE // flat.itemsize):  # the card is full, and has room for only a slice
            on_card = part.to(self.own.device)
            if self.leads and self.workers > 1:
                dist.all_reduce(on_card, group=self.leaders)
            part.copy_(hardware.when_ready(self.passed_on(on_card)))

    def all_gather(self, flat: Tensor) -> Tensor:
        """Gather this tensor from all workers, as one row for each."""
        rows, length = flat.new_empty(self.workers, len(flat)), ROUND_SLICE // self.workers
        for part, parts in zip(flat.split(length), rows.split(length, 1), strict=True):
            on_card = part.to(self.own.device).repeat(self.workers, 1)
            if self.leads and self.workers > 1:
                dist.all_gather(list(on_card), on_card[self.number].clone(), group=self.leaders)
            parts.copy_(hardware.when_ready(self.passed_on(on_card)))
        return rows

    def passed_on(self, on_card: Tensor) -> Tensor:
        if self.own.size > 1:
            dist.broadcast(on_card, group_src=0, group=self.own.gradients)
        return on_card


class InBf16:
    """Adds the workers' changes up in bf16, since fp16 would round the small ones to zero."""

    def __init__(self, link: Link, sizes: list[int]) -> None:
        self.link, self.sizes = link, sizes

    def add_up(self, change: Change) -> Sums:
        flat = torch.zeros(sum(self.sizes), dtype=torch.bfloat16)
        for piece, own in zip(flat.split(self.sizes), change(), strict=False):
            piece.copy_(own)
        self.link.all_reduce(flat)
        finite = all(part.isfinite().all() for part in flat.split(ROUND_SLICE))
        return ((piece.float(), None) for piece in flat.split(self.sizes)) if finite else None


class InFewBits(InBf16):
    """Adds up quantized changes. Their scales differ, so they are all-gathered and each worker adds them."""

    def __init__(self, link: Link, sizes: list[int], bits: int) -> None:
        super().__init__(link, sizes)
        self.bits, self.lengths = bits, [packed_bytes(size, bits) for size in sizes]

    def add_up(self, change: Change) -> Sums:
        flat = torch.zeros(sum(self.lengths), dtype=torch.uint8)
        for piece, own in zip(flat.split(self.lengths), change(), strict=False):
            piece.copy_(pack(own, self.bits))
        pieces = self.link.all_gather(flat).split(self.lengths, 1)
        finite = all(scales_of(row, self.bits).isfinite().all() for rows in pieces for row in rows)
        return map(self.decoded, pieces, self.sizes) if finite else None

    def decoded(self, rows: Tensor, size: int) -> tuple[Tensor, Tensor]:
        total = torch.zeros(size)
        for row in rows:  # in the same order everywhere, so that all get the same bits
            total += unpack(row, self.bits)[:size]
        return total, unpack(rows[self.link.number], self.bits)[:size]


def packed_bytes(size: int, bits: int) -> int:
    return math.ceil(size / BLOCK) * (2 + BLOCK * bits // 8)


def pack(values: Tensor, bits: int) -> Tensor:
    """Quantize by blocks: a bf16 scale, and then each number as the nearest of 2**bits evenly spaced levels."""
    blocks, top = F.pad(values, (0, -len(values) % BLOCK)).view(-1, BLOCK), 2**bits - 1
    real = (blocks != 0).float()  # padding, or rows of an embedding that no token used
    spread = (blocks.square().sum(1, keepdim=True) / real.sum(1, keepdim=True).clamp(min=1)).sqrt()
    codes = (blocks / (SPACING[bits] * spread) + top / 2).nan_to_num().round().clamp(0, top)
    levels = (codes - top / 2) * real
    scales = (blocks * levels).sum(1) / levels.square().sum(1).clamp(min=0.25)  # least squares, given the levels
    packed = (codes.byte().view(len(blocks), -1, 8 // bits) << shifts(bits)).sum(2, dtype=torch.uint8)
    return torch.cat([scales.bfloat16()[:, None].view(torch.uint8), packed], 1).flatten()


def unpack(packed: Tensor, bits: int) -> Tensor:
    top = 2**bits - 1
    codes = packed.view(-1, packed_bytes(BLOCK, bits))[:, 2:, None] >> shifts(bits) & top
    return ((codes.flatten(1) - top / 2) * scales_of(packed, bits)).flatten()


def scales_of(packed: Tensor, bits: int) -> Tensor:
    return packed.view(-1, packed_bytes(BLOCK, bits))[:, :2].contiguous().view(torch.bfloat16).float()


def shifts(bits: int) -> Tensor:
    return torch.arange(0, 8, bits, dtype=torch.uint8)
