"""A LoRA adapter as a .gguf file of its own, which the programs put on a base that the user already has."""

import math
from contextlib import closing
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from converting import families, source, writing
from converting.source import Unsupported
from errors import UserError

_NEEDS_MERGING = {
    "trainable_token_indices": "rows of the embedding",
    "modules_to_save": "whole layers",
    "use_dora": "DoRA's magnitudes",
    "lora_bias": "biases",
}


def read_settings(folder: Path) -> dict[str, Any]:
    settings = source.read_json(folder / "adapter_config.json")
    more = [what for key, what in _NEEDS_MERGING.items() if settings.get(key)]
    if settings.get("bias", "none") != "none":
        more.append("biases")
    if more:
        raise UserError(f"{folder} also has {more[0]}, which only a merged model keeps; drop --adapter")
    return settings


def write(path: Path, folder: Path, settings: dict[str, Any], text: Any) -> None:
    """Write the adapter as GGUF, in 32 bits since it is small. `text` is the config of the base's text model."""
    if text.model_type not in families.ARCHITECTURES or settings.get("rank_pattern") or settings.get("alpha_pattern"):
        raise Unsupported(f"this adapter of a {text.model_type} model")
    gguf, architecture = writing.library(), families.ARCHITECTURES[text.model_type]
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], text.num_hidden_layers)
    rank = settings["r"]
    # llama.cpp scales an adapter by its alpha over its rank.
    alpha = settings["lora_alpha"] * (math.sqrt(rank) if settings.get("use_rslora") else 1)
    with source.reading(folder / "adapter_model.safetensors"):
        weights = load_file(folder / "adapter_model.safetensors")
    with closing(gguf.GGUFWriter(path, architecture)) as writer:
        kind = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": float(alpha)}
        writing.add_settings(writer, kind)
        for key, weight in weights.items():
            layer, _, side = key.removeprefix("base_model.model.").replace("language_model.", "").partition(".lora_")
            name = names.get_name(f"{layer}.weight", (".weight",))
            if name is None or side not in ("A.weight", "B.weight"):
                raise Unsupported(f"an adapter on {layer}")
            if not weight.isfinite().all():
                raise UserError(f"{key} has numbers that are NaN or infinite; train again with a lower --lr")
            if side == "B.weight" and architecture == "llama":  # its rows are the layer's rows
                weight = families.rearranged(architecture, text, name, weight)
            writer.add_tensor(f"{name}.lora_{side[0].lower()}", weight.float().contiguous().numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
