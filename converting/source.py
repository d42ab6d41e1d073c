"""What the model's folder holds: its config, tokenizer and weights."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch import Tensor

from errors import UserError, first_line
from tokenizing import published


class Unsupported(Exception):
    """A sound model that is not converted here. The message names what it has."""


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # each file format has exceptions of its own
        raise UserError(f"cannot read {path} ({first_line(error)}); copy or export the model again") from None


def read_json(path: Path) -> dict[str, Any]:
    with reading(path):
        return dict(json.loads(path.read_text(encoding="utf-8")))


def load_config(folder: Path) -> Any:
    with reading(folder / "config.json"):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if getattr(config, "quantization_config", None):
        raise Unsupported("weights that are already quantized")
    return config


def load_tokenizer(folder: Path) -> Any:
    with reading(folder / "tokenizer.json"):
        tokenizer = published.load(str(folder))
    if not tokenizer.is_fast or published.is_empty(tokenizer):
        raise UserError(f"a model without a tokenizer.json cannot be converted; put its tokenizer's files in {folder}")
    if tokenizer.eos_token_id is None:
        raise UserError(f"the tokenizer of {folder} has no end token; give tokenizer_config.json an eos_token")
    return tokenizer


def stop_ids(folder: Path, tokenizer: Any) -> list[int]:
    """Where transformers would stop, with the tokenizer's own end first."""
    file = folder / "generation_config.json"
    file = file if file.exists() else folder / "config.json"
    given = read_json(file).get("eos_token_id") if file.exists() else None
    known = set(tokenizer.get_vocab().values())
    ids = [tokenizer.eos_token_id, *(given if isinstance(given, list) else [given])]
    return [number for number in dict.fromkeys(ids) if number in known]


def weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").exists():
        files = {"model.safetensors"}
    elif index.exists():
        files = set(read_json(index).get("weight_map", {}).values())
    elif any(folder.glob("pytorch_model*.bin")):
        raise Unsupported("weights that are not in safetensors files")
    else:
        raise UserError(f"{folder} has no model.safetensors; copy or export the model again")
    return [folder / file for file in sorted(files)]


def load_weights(folder: Path, config: Any) -> dict[str, Tensor]:
    """The text model's weights, under the names of its own class. They are mapped, so they take no memory."""
    stored: dict[str, Tensor] = {}
    for file in weight_files(folder):
        with reading(file), safe_open(file, "pt") as opened:
            stored |= {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118  (it is no dict)

    with reading(folder / "config.json"), torch.device("meta"):
        outline = transformers.AutoModelForCausalLM.from_config(config.get_text_config())
    weights = {}
    for name, wanted in outline.named_parameters(remove_duplicate=False):
        inner = name.partition(".")[2]
        spellings = (name, inner, f"language_model.{name}", f"model.language_model.{inner}")
        found = next((stored[spelling] for spelling in spellings if spelling in stored), None)
        if found is None and name == "lm_head.weight" and config.tie_word_embeddings:
            continue
        if found is None or found.shape != wanted.shape:
            raise UserError(
                f"{folder} has no {name} of shape {list(wanted.shape)}, which its config.json calls for; "
                "copy or export the model again"
            )
        weights[name] = found
    return weights
