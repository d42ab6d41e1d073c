"""What decides the speed on a GPU and can be counted in a run on a CPU. tests/bench/test_counts.py sets the bounds."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import config
import loss
import train_ddp
from control import Ranks

aten = torch.ops.aten


def train(ranks: Ranks, flags: list[str], **entries: Any) -> None:
    train_ddp.train(config.parse(flags), ranks, replace(train_ddp.PLAIN_DDP, **entries))


class Reads(TorchDispatchMode):
    """Operators that make the host wait for a GPU, whoever calls them, and attention that is given a mask."""

    WAITING = (aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten.is_nonzero)
    reads = masks = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        indices = args[1] if function.overloadpacket in (aten.index, aten.index_put, aten.index_put_) else []
        by_mask = any(index is not None and index.dtype == torch.bool for index in indices)
        self.reads += function.overloadpacket in self.WAITING or by_mask
        self.masks += (kwargs or {}).get("attn_mask") is not None
        return function(*args, **kwargs or {})


class Lists(TorchFunctionMode):
    """The two reads that reach no operator on a CPU."""

    reads = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.reads += function in (torch.Tensor.tolist, torch.Tensor.cpu)
        return function(*args, **kwargs or {})


def reads_and_masks(ranks: Ranks, flags: list[str]) -> list[float]:
    """Each for a micro-batch, forward and backward."""
    operators, lists, micros = Reads(), Lists(), []

    def gradients(job: Any, ddp: Any, batch: Any, scaler: Any) -> torch.Tensor:
        micros.append(len(batch.micros))
        with operators, lists:
            return train_ddp.gradients(job, ddp, batch, scaler)

    train(ranks, flags, gradients=gradients)
    return [(operators.reads + lists.reads) / sum(micros), operators.masks / sum(micros)]


def graphs(ranks: Ranks, flags: list[str]) -> dict[str, int]:
    """The graphs that --compile builds, and how often a block of a real micro-batch ran outside one."""
    counts, training = {"static": 0, "dynamic": 0, "eager": 0}, [False]

    def backend(graph: Any, inputs: list[Any]) -> Any:
        counts["dynamic" if any(isinstance(x, torch.SymInt) for x in inputs) else "static"] += 1
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def note(module: Any, args: Any) -> None:
        if not torch.compiler.is_compiling() and training[0] and args[0].shape[1] > 2:
            counts["eager"] += 1

    def gradients(job: Any, ddp: Any, batch: Any, scaler: Any) -> torch.Tensor:
        training[0] = True
        result = train_ddp.gradients(job, ddp, batch, scaler)
        training[0] = False
        return result

    def build(job: Any) -> Any:
        built = train_ddp.build(job)
        for name, module in built.named_modules():
            if name.endswith(".mlp"):
                module.register_forward_pre_hook(note)
        return built

    with fresh_compiler(backend=backend):
        train(ranks, [*flags, "--compile"], build=build, gradients=gradients)
    return counts


@contextmanager
def fresh_compiler(**options: Any) -> Iterator[None]:
    torch.compiler.reset()
    loss.compiled_tile.cache_clear()
    with mock.patch("torch.compile", partial(torch.compile, **options)):
        yield
    loss.compiled_tile.cache_clear()
