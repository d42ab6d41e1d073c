"""A model with its real shapes and its real code, but weights that cost next to nothing.

The start-up checks ask how a model is wired, not what it knows. So a model that no rank could hold is checked on
a copy with these weights, in seconds and in a few megabytes.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from modeling import hybrids

OUTPUTS = 61  # that a linear layer really computes; a prime, so that no two heads get the same


class FewOutputs(TorchFunctionMode):
    """A linear layer computes its first outputs, and repeats them. Each still depends on all of its inputs."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.linear and not kwargs and len(args[1]) > OUTPUTS:
            x, weight, bias = args[0], args[1], args[2] if args[2:] else None
            out = F.linear(x, weight[:OUTPUTS])[..., torch.arange(len(weight)) % OUTPUTS]
            return out if bias is None else out + bias
        if function is F.embedding:  # a lookup would first make the table contiguous
            return args[1][args[0]]
        return function(*args, **kwargs or {})


def drawn(shape: torch.Size, dtype: torch.dtype, random: torch.Generator) -> Tensor:
    """Each row is the one above it, shifted by one. So n + m numbers stand for n * m."""
    if len(shape) < 2:
        return (1 + 0.1 * torch.randn(shape, generator=random)).to(dtype)
    numbers = torch.randn(sum(shape), generator=random) / math.sqrt(max(1, shape[-1]))
    return numbers.to(dtype).as_strided(shape, [1] * len(shape))


@contextmanager
def given_to(lm: Any, dtype: torch.dtype) -> Iterator[Any]:
    random = torch.Generator().manual_seed(0)
    for p in lm.parameters():
        p.data = drawn(p.shape, dtype, random)
    lm.set_experts_implementation("eager")  # one expert at a time, through F.linear
    with FewOutputs(), hybrids.without_kernels(lm):
        yield lm
