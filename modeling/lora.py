"""LoRA's adapters, from peft."""

import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from errors import import_extra


def add(lm: Any, rank: int, dropout: float) -> Any:
    peft = import_extra("peft", "--lora")
    settings = peft.LoraConfig(
        r=rank, lora_alpha=2 * rank, lora_dropout=dropout, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="fan_in_fan_out")  # peft corrects it for GPT-2 by itself
        adapted = peft.get_peft_model(lm, settings)  # the adapters are fp32 whatever the frozen weights are
    layers = [module for module in lm.modules() if hasattr(module, "cast_input_dtype_enabled")]
    lm.get_input_embeddings().register_forward_hook(partial(cast_only_without_autocast, layers))
    return adapted


def cast_only_without_autocast(layers: list[Any], embedding: nn.Module, args: Any, output: Tensor) -> None:
    """peft casts each input to its adapter's fp32. Autocast would cast it back, and backward keep that copy."""
    needed = output.is_meta or not torch.is_autocast_enabled(output.device.type)
    if layers and layers[0].cast_input_dtype_enabled != needed:
        for layer in layers:
            layer.cast_input_dtype_enabled = needed
