"""Hybrid models, such as Qwen3.5, LFM2 and Granite 4-H, in which mixers take the place of most attention layers.

A mixer is a convolution, a state-space layer or linear attention. It carries a state along the line, so each
conversation needs a line of its own: see tokenizing/packing.py. Its fast kernels come in packages of their own.
"""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

PIP_NAMES = {"fla": "flash-linear-attention", "mamba_ssm": "mamba-ssm", "causal_conv1d": "causal-conv1d"}


def mixers(lm: Any) -> list[nn.Module]:
    """Find the mixers by the short convolution that each has. An audio tower has one too, outside the decoder."""
    modules = (lm.get_decoder() if hasattr(lm, "get_decoder") else lm).modules()
    return [module for module in modules if any(isinstance(child, nn.Conv1d) for child in module.children())]


def _choices(lm: nn.Module) -> Iterator[tuple[dict[str, Any], str, Mapping[str, Any]]]:
    """Find each function for which transformers chooses between a package's kernel and plain PyTorch.

    Yields the globals that hold it, its name there, and the variables of the wrapper that makes the choice.
    """
    for home in {type(mixer).__module__ for mixer in mixers(lm)}:
        scope = vars(sys.modules[home])
        for name, value in list(scope.items()):
            if isinstance(value, partial) and value.func is _recomputed:
                value = value.args[0]
            if isinstance(value, nn.Module):  # the `kernels` package puts a module around the wrapper
                value = inspect.getclosurevars(value.forward).nonlocals.get("func")
            if inspect.isfunction(value) and "package" in (variables := inspect.getclosurevars(value).nonlocals):
                yield scope, name, variables


def missing_kernels(lm: nn.Module) -> tuple[str, ...]:
    """Name the packages that pip must install for this model's mixers to be fast on a card."""
    missing = {wrapper["package"] for _, _, wrapper in _choices(lm) if not wrapper["is_new_implementation"]}
    return tuple(sorted(PIP_NAMES.get(package, package) for package in missing))


def _recomputed(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return function(*args, **kwargs)
    return checkpoint(partial(function, **kwargs), *args, use_reentrant=False, preserve_rng_state=False)


def recompute_plain_kernels(lm: nn.Module) -> None:
    """Give activation checkpointing to transformers' fallbacks for missing kernels, for the rest of the process.

    They would keep more than all the rest of a block, and then a card would hold only one conversation at a time.
    """
    for scope, name, wrapper in _choices(lm):
        if not wrapper["is_new_implementation"] and not isinstance(scope[name], partial):
            scope[name] = partial(_recomputed, scope[name])


@contextmanager
def without_kernels(lm: nn.Module, call: Callable[..., Any] | None = None) -> Iterator[None]:
    """Make mixers use plain PyTorch in this block. A kernel would read a fake tensor's null pointer and crash.

    If `call` is given, it gets each such function and its arguments, and calls it.
    """
    choices = [(scope, name, scope[name], wrapper["torch_function"]) for scope, name, wrapper in _choices(lm)]
    for scope, name, _, plain in choices:
        scope[name] = partial(call, plain) if call else plain
    try:
        yield
    finally:
        for scope, name, chosen, _ in choices:
            scope[name] = chosen


def call_frozen_layers(lm: nn.Module) -> None:
    """Keep a mixer from using the weight of a layer that has an adapter, or 4 bits, without calling that layer.

    In training mode Mamba's mixers hand the weight of `out_proj` to one fused kernel. Otherwise they call the layer,
    and still have kernels for the convolution and the scan. The mode means nothing else to a mixer.
    """
    for mixer in mixers(lm):
        if any(hasattr(layer, "base_layer") or hasattr(layer, "packed") for layer in mixer.children()):
            mixer.training = False
