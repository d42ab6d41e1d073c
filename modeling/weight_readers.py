"""Find the linear layers whose weight the model reads or changes itself, as Gemma 3n does to clamp it.

In 4 bits, such code would find a placeholder. So those layers are not quantized.
"""

import inspect
import os
from functools import partial
from typing import Any

import transformers
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.pytorch_utils import Conv1D

from modeling import parts
from tokenizing import cache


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


def read_directly(lm: Any) -> set[Tensor]:
    """That follows from the model's settings and code, and takes seconds to find out, so it is remembered."""
    settings = {key: value for key, value in lm.config.to_dict().items() if key != "_name_or_path"}
    code = [transformers.__version__, *map(os.path.getmtime, (__file__, inspect.getfile(type(lm))))]
    names = cache.remembered(["read directly", type(lm).__name__, repr(settings), code], partial(_find, lm))
    return {lm.get_parameter(f"{name}.weight") for name in names}


def _find(lm: nn.Module) -> list[str]:
    """Run a sketch whose linear layers leave their own weights alone, and see which are used all the same."""
    with parts.sketch(lm) as small, Operands() as operands:
        layers = {name: layer for name, layer in small.named_modules() if type(layer) in (nn.Linear, Conv1D)}
        for layer in layers.values():
            layer.forward = partial(_ones, layer.nf if isinstance(layer, Conv1D) else layer.out_features)
        for is_training in (True, False):
            parts.outcome(small.train(is_training))
    return [name for name, layer in layers.items() if _storage(layer.weight) in operands.seen]


def _ones(width: int, x: Tensor) -> Tensor:
    return x.new_ones(*x.shape[:-1], width)
