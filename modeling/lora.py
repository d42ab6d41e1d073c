"""LoRA's adapters, from peft, and the rule for which layers get them."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from config import ModelSpec
from errors import UserError, first_line, import_extra
from modeling import architecture, hybrids, parts
from modeling.derived import Derived

FUSED = r".*\.gate_up_proj"  # of experts: two matrices in one, which get a rank each


def add(lm: Any, rank: int, dropout: float, **settings: Any) -> Any:
    """Put new adapters on the model. `settings` are for peft's LoraConfig."""
    peft = import_extra("peft", "--lora")
    usual = {"r": rank, "lora_alpha": 2 * rank, "lora_dropout": dropout, "target_modules": "all-linear"}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="fan_in_fan_out")  # peft corrects it for GPT-2 by itself
        # The adapters are fp32 whatever the frozen weights are.
        adapted = peft.get_peft_model(lm, peft.LoraConfig(task_type="CAUSAL_LM", **usual | settings))
    if "target_modules" in settings:  # peft shortens the names, which would then also match a tower's layers
        adapted.peft_config["default"].target_modules = set(settings["target_modules"])
    return with_fewer_casts(adapted)


def add_for(spec: ModelSpec, lm: Any, derived: Derived) -> Any:
    """Put a run's adapters on the model: new ones as the flags say, or those in the folder that --model names."""
    if spec.base != spec.model:
        return read(lm, spec.model, spec.dropout)
    rank = spec.lora or 0
    alpha = spec.lora_alpha or 2 * rank
    settings: dict[str, Any] = {"lora_alpha": int(alpha) if alpha == int(alpha) else alpha}
    layers, weights, is_every_layer = _targets(lm, spec.lora_targets)
    # peft's own "all-linear" is the shortest way to say it, but also takes in experts, towers and what peft refuses.
    usual = is_every_layer and not hybrids.mixers(lm) and not architecture.has_tower(lm.config)
    if derived.rules > 1 and not usual:
        settings |= {"target_modules": layers, "target_parameters": weights or None}
        if any(name.endswith(".gate_up_proj") for name in weights):
            settings |= {"rank_pattern": {FUSED: 2 * rank}, "alpha_pattern": {FUSED: 2 * settings["lora_alpha"]}}
        if weights and spec.dropout:
            raise UserError("adapters on experts take no dropout; drop --dropout or --lora-targets")
    if derived.token_rows:
        embedding, head = lm.get_input_embeddings(), lm.get_output_embeddings()
        tables = [embedding] if head.weight is embedding.weight else [embedding, head]  # peft ties the rows too
        names = [name for name, module in lm.named_modules() if module in tables]
        settings["trainable_token_indices"] = dict.fromkeys(names, list(derived.token_rows))
    return add(lm, rank, spec.dropout, **settings)


def _targets(lm: Any, wanted: Sequence[str]) -> tuple[list[str], list[str], bool]:
    """Name the linear layers and the experts' and routers' weights that get adapters. The head never gets one.

    The last value says whether that is every linear layer of a model with no such weights.
    """
    layers, weights, routed = [], [], set()
    for name, module in lm.named_modules():
        if parts.is_router(module) or name.endswith(".experts"):
            routed |= {inner for inner, _ in module.named_modules(prefix=name)}
        if parts.is_router(module) and isinstance(getattr(module, "weight", None), nn.Parameter):
            weights.append(f"{name}.weight")
        elif isinstance(module, nn.Linear | Conv1D) and module is not lm.get_output_embeddings():
            layers.append(name)
        weights += [f"{name}.{own}" for own in parts.expert_weights(module)]
    if hybrids.mixers(lm):
        refused = {kind for kind in short_names(layers) if _peft_refuses(lm.config, kind.rpartition(".")[2])}
        layers = [name for name in layers if name.rpartition(".")[2] not in refused]
    routed |= set(weights)

    def is_named(word: str, name: str) -> bool:
        # A 30B mixture has 6,144 experts, whose adapters would need more memory than its 4-bit weights.
        return name not in routed if word == "auto" else matches(word, name)

    for word in wanted:
        if not any(is_named(word, name) for name in layers + weights):
            known = ", ".join(short_names(layers + weights)) or "none"
            raise UserError(f"--lora-targets {word} matches no layer; give all, attention, or some of these: {known}")
    chosen_layers = [name for name in layers if any(is_named(word, name) for word in wanted)]
    chosen_weights = [name for name in weights if any(is_named(word, name) for word in wanted)]
    return chosen_layers, chosen_weights, chosen_layers == layers and not weights


def _peft_refuses(config: Any, kind: str) -> bool:
    """Tell whether peft refuses adapters on this kind of layer in this family, by trying a model of one layer."""
    peft = import_extra("peft", "--lora")
    with torch.device("meta"):
        one_layer: Any = nn.ModuleDict({kind: nn.Linear(1, 1)})
        one_layer.config = config
        try:
            peft.inject_adapter_in_model(peft.LoraConfig(r=1, target_modules=kind), one_layer)
        except ValueError:
            return True
    return False


def matches(word: str, name: str) -> bool:
    if word == "attention":
        return "attn" in name or "attention" in name.lower()
    return word == "all" or f".{word}." in f".{name}."


def short_names(names: Sequence[str]) -> list[str]:
    """List each kind of layer once: q_proj for a linear layer, experts.down_proj for a weight of the experts."""
    paths = [name.removesuffix(".weight").replace(".base_layer", "").split(".") for name in names]
    return list(dict.fromkeys(".".join(path[-2:] if "experts" in path[-2:] else path[-1:]) for path in paths))


def adapted(lm: nn.Module) -> list[str]:
    """Name the layers and weights that have adapters."""
    found = [(name, module) for name, module in lm.named_modules() if hasattr(module, "lora_A")]
    return [f"{name}.{own}" if (own := getattr(module, "parameter_name", None)) else name for name, module in found]


def read(lm: Any, folder: Any, dropout: float = 0.0) -> Any:
    """Load the adapter in that folder onto this model, ready to train."""
    peft = import_extra("peft", "--lora")
    try:
        settings = peft.LoraConfig.from_pretrained(folder)
        settings.lora_dropout, settings.inference_mode = dropout, False
        if settings.use_dora or settings.modules_to_save or settings.bias != "none":
            raise ValueError("it has DoRA, biases or whole layers, so merge it and name the merged model")
        names = settings.target_modules
        with warnings.catch_warnings():
            warnings.filterwarnings("error", message="Found missing adapter keys")
            warnings.filterwarnings("ignore", message=".*was renamed from")  # its fingerprint has been checked
            if lm.device.type == "meta":  # only its shapes are wanted
                model = peft.get_peft_model(lm, settings)
            else:
                model = peft.PeftModel.from_pretrained(
                    lm, folder, is_trainable=True, config=settings, torch_device="cpu"
                )
    except Exception as error:  # each file format has exceptions of its own
        raise UserError(f"cannot put the adapter in {folder} on its base ({first_line(error)[:200]})") from error
    settings.target_modules = names
    return with_fewer_casts(model)


def with_fewer_casts(lm: Any) -> Any:
    layers = [module for module in lm.modules() if hasattr(module, "cast_input_dtype_enabled")]
    lm.get_input_embeddings().register_forward_hook(partial(cast_only_without_autocast, layers))
    return lm


def cast_only_without_autocast(layers: list[Any], embedding: nn.Module, args: Any, output: Tensor) -> None:
    """Turn off peft's cast of each input to fp32 under autocast, which would cast it back and keep the copy."""
    needed = output.is_meta or not torch.is_autocast_enabled(output.device.type)
    if layers and layers[0].cast_input_dtype_enabled != needed:
        for layer in layers:
            layer.cast_input_dtype_enabled = needed


def row_layers(lm: nn.Module) -> list[Any]:
    """Find the layers that peft puts around the embedding and the head when some tokens' rows are trained."""
    return [module for module in lm.modules() if type(module).__name__ == "TrainableTokensLayer"]
