"""Sketches: copies of a model with its real shapes and its real code, but weights that cost next to nothing.

The start-up checks ask how a model is wired, not what it knows. So even a model that no rank could hold is checked in
seconds and in a few megabytes.
"""

import copy
import inspect
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.pytorch_utils import Conv1D

from modeling import hybrids, probes
from tokenizing import cache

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
    """Draw random weights in which each row is the one above it, shifted by one, so n + m numbers stand for n * m."""
    if len(shape) < 2:
        return (1 + 0.1 * torch.randn(shape, generator=random)).to(dtype)
    numbers = torch.randn(sum(shape), generator=random) / math.sqrt(max(1, shape[-1]))
    return numbers.to(dtype).as_strided(shape, [1] * len(shape))


@contextmanager
def given_to(lm: Any, dtype: torch.dtype) -> Iterator[Any]:
    """Replace the model's weights with such cheap ones. Call it only inside this block."""
    random = torch.Generator().manual_seed(0)
    for p in lm.parameters():
        p.data = drawn(p.shape, dtype, random)
    lm.set_experts_implementation("eager")  # one expert at a time, through F.linear
    with FewOutputs(), hybrids.without_kernels(lm):
        yield lm


@contextmanager
def sketch(lm: nn.Module, without: nn.ModuleList | None = None) -> Iterator[Any]:
    """Make a sketch that runs on the CPU, whatever weights `lm` has. It may leave out the blocks in `without`."""
    cpu = torch.device("cpu")
    swaps: dict[int, Any] = {
        id(p): nn.Parameter(torch.zeros((), device=cpu).expand(p.shape), False) for p in lm.parameters()
    }
    swaps |= {id(buffer): torch.ones(buffer.shape, dtype=buffer.dtype, device=cpu) for buffer in lm.buffers()}
    small = copy.deepcopy(lm, swaps | {id(without): nn.ModuleList()} if without else swaps)
    for module in small.modules():
        if isinstance(getattr(module, "chunk_size", None), int):  # Mamba 2 would pad two tokens to gigabytes
            vars(module)["chunk_size"] = 2
    with cpu, torch.no_grad(), torch.random.fork_rng([]), given_to(small, torch.float32):
        yield small.eval()


def outcome(small: Any) -> bytes | str:
    """Give a sketch's logits for two tokens, or its error, since some models fail without their blocks."""
    try:
        return bytes(small(input_ids=torch.tensor([[1, 2]]), use_cache=False).logits.float().numpy())
    except Exception as error:
        return repr(error)


def read_directly(lm: Any) -> set[Tensor]:
    """Find the linear layers' weights that the model reads or changes itself, as Gemma 3n does to clamp one.

    Those must not be quantized, or that code would find a placeholder. The search takes seconds, so it is cached.
    """
    code = [transformers.__version__, *map(os.path.getmtime, (__file__, inspect.getfile(type(lm))))]
    key = ["read directly", type(lm).__name__, probes.settings_of(lm), code]
    return {lm.get_parameter(f"{name}.weight") for name in cache.remembered(key, partial(_layers_read_directly, lm))}


def _layers_read_directly(lm: nn.Module) -> list[str]:
    """Run a sketch whose linear layers leave their own weights alone, and see which weights are used all the same."""
    with sketch(lm) as small, Operands() as operands:
        layers = {name: layer for name, layer in small.named_modules() if type(layer) in (nn.Linear, Conv1D)}
        for layer in layers.values():
            layer.forward = partial(_ones, layer.nf if isinstance(layer, Conv1D) else layer.out_features)
        for is_training in (True, False):
            outcome(small.train(is_training))
    return [name for name, layer in layers.items() if _storage(layer.weight) in operands.seen]


class Operands(TorchDispatchMode):
    """Notes the storage of every tensor that is computed with. Asking for a shape, a type or a device is free."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: set[int] = set()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.overloadpacket.__name__
        if not (name.startswith("new_") or name.endswith("_like") or name == "detach"):
            self.seen |= {_storage(each) for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)}
        if name in ("mm", "bmm"):  # only its shape matters, and a large product would take seconds
            return _ones(args[1].shape[-1], args[0])
        return function(*args, **kwargs or {})


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _ones(width: int, x: Tensor) -> Tensor:
    return x.new_ones(*x.shape[:-1], width)
