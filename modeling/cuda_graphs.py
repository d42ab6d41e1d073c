"""The sampler's one-token pass as a CUDA graph. The host needs longer to launch its kernels than a card to run them.

A graph repeats the same kernels on the same memory. So the pass always sees the cache's spare columns and the rows
that have finished, and a mask hides those columns.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from modeling.kv_cache import Cache
from system.hardware import send

Forward = Callable[[Tensor, Tensor, Tensor, Any], tuple[Tensor, Any]]  # of tokens, positions, a mask and a cache


def suits(lm: Any, device: torch.device) -> bool:
    """Tell whether the model is all on the current card, and of a family that transformers runs with a static cache."""
    if device.type != "cuda" or torch.version.hip:
        return False
    is_here = all(p.get_device() == torch.cuda.current_device() for p in lm.parameters())  # a capture sees no other
    return is_here and lm._can_compile_fullgraph and lm._supports_attention_backend


@contextmanager
def noting_waits() -> Iterator[list[Any]]:
    """List where the host waits for the card. That would break a capture, and torch does not recover from it."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as waits:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", "called a synchronizing")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode(before)


class FixedPass:
    """A pass whose shapes and addresses stay the same while the cache has spare columns, even if rows are dropped."""

    def __init__(self, forward: Forward, cache: Cache, rows: int, device: torch.device) -> None:
        self.forward, self.cache = forward, cache
        self.inputs = torch.zeros(4, rows, 1, dtype=torch.int64, device=device)
        self.tokens, self.positions, self.firsts, self.lasts = self.inputs  # the last two are columns of the cache
        self.fixed = cache.fixed(column=self.lasts[0])
        self.columns = torch.arange(self.fixed.get_seq_length(), device=device)
        self.graph: torch.cuda.CUDAGraph | None = None

    def capture(self) -> "FixedPass":
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph, capture_error_mode="thread_local"):  # other threads go on using the card
            self.logits = self._compute()
        return self

    def _compute(self) -> Tensor:
        seen = (self.firsts <= self.columns) & (self.columns <= self.lasts)
        mask = seen[:, None, None].to(self.fixed.layers[0].values.dtype).log()  # 0 or -inf, for any attention to add
        return self.forward(self.tokens, self.positions, mask, self.fixed)[0]

    def __call__(self, tokens: Tensor, positions: Sequence[int], lengths: Sequence[int]) -> Tensor:
        """Compute the logits after each row's last token. The next call overwrites them."""
        rows, last = len(tokens), len(self.columns) - self.cache.spare
        places = [positions, [last + 1 - length for length in lengths], [last] * rows]
        self.inputs[0, :rows], self.inputs[1:, :rows, 0] = tokens, send(places, tokens.device)
        if self.graph:
            self.graph.replay()
        else:
            self.logits = self._compute()
        self.cache.advance()
        return self.logits[:rows]
