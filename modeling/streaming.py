"""Stream frozen blocks: they are offloaded to RAM, and come to the card only for their own forward and backward.

Each has a buffer on the card whose storage is empty for most of the time, as in FSDP. So what autograd has saved of
a weight is right again once the buffer has been filled again. While one block computes, the next is copied on a
stream of its own.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from modeling import parts
from modeling.loading import Pretrained
from system import memory

AT_ONCE = 2  # blocks on the card: the one in use, and the one on its way
ALIGNMENT = 512  # bytes, as the allocator gives a tensor of its own
SMALLEST_PIECE = 2**20


def pieces(count: int) -> Iterator[int]:
    """Split `count` bytes into powers of two and a small rest, since torch rounds pinned memory up to such a size."""
    while count > 0:
        piece = 2 ** (count.bit_length() - 1) if count > SMALLEST_PIECE else count
        yield piece
        count -= piece


def is_possible(lm: Any) -> bool:
    """Tell whether every block has frozen weights of its own, and about as many as the others, as the plan assumes."""
    frozen = [[p for p in block.parameters() if not p.requires_grad] for block in parts.blocks(lm)]
    sizes = [sum(p.numel() for p in own) for own in frozen]
    return bool(sizes) and min(sizes) > 0.8 * max(sizes) and len(set().union(*frozen)) == sum(map(len, frozen))


def spread(numbers: range, count: int) -> list[int]:
    """Choose `count` of these blocks, evenly apart, so that the blocks between them hide more of the copying."""
    return [numbers[step * len(numbers) // count] for step in range(count)]


def _on_the_host(part: Tensor) -> Tensor:
    if memory.can_pin_much(part.device):
        with suppress(RuntimeError):  # the driver will pin no more, which only makes the copies slower
            return torch.empty(len(part), dtype=torch.uint8, pin_memory=True).copy_(part)
    return part.cpu()


class Block:
    def __init__(self, block: nn.Module) -> None:
        """Move the block's frozen weights from the card to RAM."""
        self.weights = [p for p in block.parameters() if not p.requires_grad]
        *starts, self.size = accumulate((-(-p.nbytes // ALIGNMENT) * ALIGNMENT for p in self.weights), initial=0)
        self.buffer = self.weights[0].new_empty(self.size, dtype=torch.uint8)
        self.views = [
            self.buffer[start : start + p.nbytes].view(p.dtype).view(p.shape).copy_(p)
            for p, start in zip(self.weights, starts, strict=True)
        ]
        # Code that reads a weight at another time gets NaN, and not a crash. Packed bytes get 0.
        self.blanks = [p.new_full((), torch.nan if p.is_floating_point() else 0).expand(p.shape) for p in self.weights]
        self.targets = self.buffer.split(list(pieces(self.size)))
        self.kept = list(map(_on_the_host, self.targets))
        self.arrival: Any = None  # the event that ends its copy, while it has memory on the card
        self.leave()

    @torch.no_grad()
    def fetch(self, stream: Any) -> None:
        if self.arrival is None:
            self.buffer.untyped_storage().resize_(self.size)
            stream.wait_stream(torch.cuda.current_stream())  # work that is still queued may use that memory
            with torch.cuda.stream(stream):
                for target, source in zip(self.targets, self.kept, strict=True):
                    target.copy_(source, non_blocking=True)
            self.arrival = stream.record_event()

    def enter(self) -> None:
        torch.cuda.current_stream().wait_event(self.arrival)
        for p, view in zip(self.weights, self.views, strict=True):
            p.data = view

    def leave(self) -> None:
        if self.arrival is not None:  # it may have been fetched in vain, and still be on its way
            torch.cuda.current_stream().wait_event(self.arrival)
        for p, blank in zip(self.weights, self.blanks, strict=True):
            p.data = blank
        self.buffer.untyped_storage().resize_(0)
        self.arrival = None


class Streamer:
    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.stream = torch.cuda.Stream()
        self.current: int | None = None

    def add(self, block: nn.Module) -> None:
        block.register_forward_pre_hook(partial(self.before_forward, len(self.blocks)), prepend=True)
        block.register_forward_hook(partial(self.after_forward, len(self.blocks)))
        self.blocks.append(Block(block))

    def before_forward(self, number: int, *_: Any) -> None:
        self.turn_to(number, 1)

    def after_forward(self, number: int, block: nn.Module, args: Any, output: Any) -> None:
        for tensor in tree_leaves(output):
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                tensor.register_hook(lambda gradient: self.turn_to(number, -1))

    def turn_to(self, number: int, direction: int) -> None:
        """Make this block ready, start to copy the next, and free the rest. `direction` is -1 in backward."""
        if number == self.current:  # as when backward recomputes it
            return
        # At either end a step turns back, while an evaluation begins again at the first block.
        turns_back = not 0 <= number + direction < len(self.blocks) and (direction < 0 or torch.is_grad_enabled())
        following = (number + (-direction if turns_back else direction)) % len(self.blocks)
        for other, block in enumerate(self.blocks):
            if block.arrival is not None and other not in (number, following):
                block.leave()
        for wanted in (number, following):
            self.blocks[wanted].fetch(self.stream)
        self.blocks[number].enter()
        self.current = number


def load(lm: Any, base: Pretrained, device: torch.device, own: range | None = None) -> set[Tensor]:
    """Fill the blocks that the plan streams, one at a time. Returns their parameters, which need no more filling."""
    stack: Sequence[nn.Module] = list(parts.blocks(lm))
    numbers = spread(own or range(len(stack)), base.derived.streamed if device.type == "cuda" else 0)
    done: set[Tensor] = set()
    if numbers:
        streamer = Streamer()
        for block in (stack[number] for number in numbers):
            done.update(block.parameters())
            base.fill(block.parameters(), device)
            streamer.add(block)
            done.update(block.parameters())  # 4 bits bring new ones
    return done
