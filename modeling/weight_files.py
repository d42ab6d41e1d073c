"""Write a model's weights as transformers does, but a tensor at a time.

save_pretrained wants all of a file's tensors at once. A safetensors file is only a JSON table of places and then
the bytes, so here the table is made from the shapes, and each tensor is written to its place as it comes.
"""

import json
import struct
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import core_model_loading as recipes
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.modeling_utils import str_to_torch_dtype

LARGEST_FILE = 50 * 10**9  # bytes, as in save_pretrained
TYPE_NAMES = {dtype: name for name, dtype in str_to_torch_dtype.items()}


@dataclass(frozen=True)
class Weights:
    lm: Any  # for its config, and for how its names differ from those in its files
    shapes: dict[str, Tensor]  # by the model's names; only each one's shape and type count
    read: Callable[[str], Tensor]
    as_stored: dict[str, Callable[[], Tensor]] = field(default_factory=dict)  # more, by their names in the files


def groups(weights: Weights) -> list[list[str]]:
    """The names that must be in memory together, because they become one tensor in the files."""
    lm = weights.lm
    if getattr(lm, "_weight_conversions", None) is None:  # it was not read from files of its usual layout
        usual = get_model_conversion_mapping(lm, add_legacy=False)
        lm._weight_conversions = [step for step in usual if not isinstance(step, recipes.PrefixChange)]
    back = [step.reverse_transform() for step in lm._weight_conversions if isinstance(step, recipes.WeightConverter)]
    found = defaultdict(list)
    for name in weights.shapes:
        found[recipes.rename_source_key(name, [], back)[0]].append(name)
    return list(found.values())


def stored(weights: Weights, read: Callable[[str], Tensor]) -> Iterator[tuple[str, Tensor]]:
    for names in groups(weights):
        yield from recipes.revert_weight_conversion(weights.lm, {name: read(name) for name in names}).items()
    yield from ((key, get()) for key, get in weights.as_stored.items())


def divide(shapes: dict[str, Tensor], most: int) -> list[dict[str, Tensor]]:
    files: list[dict[str, Tensor]] = [{}]
    size = 0
    for key, blank in shapes.items():
        if files[-1] and size + blank.nbytes > most:
            files.append({})
            size = 0
        files[-1][key], size = blank, size + blank.nbytes
    return files


def begin(path: Path, shapes: dict[str, Tensor]) -> dict[str, int]:
    """Write the table, and return where each tensor goes. The widest types come first, so that all are aligned."""
    table: dict[str, Any] = {}
    end = 0
    for key, blank in sorted(shapes.items(), key=lambda item: -item[1].itemsize):
        span, end = [end, end + blank.nbytes], end + blank.nbytes
        table[key] = {"dtype": TYPE_NAMES[blank.dtype], "shape": list(blank.shape), "data_offsets": span}
    text = json.dumps({"__metadata__": {"format": "pt"}, **table}, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(struct.pack("<Q", len(text)) + text)
    return {key: 8 + len(text) + entry["data_offsets"][0] for key, entry in table.items()}


@torch.no_grad()
def write(weights: Weights, folder: Path, most: int = LARGEST_FILE) -> None:
    """Write config.json, and the weights in files of at most that many bytes."""
    weights.lm.should_save_on_this_rank = lambda *_: True  # a federated client writes too
    weights.lm.save_pretrained(folder, state_dict={})
    outline = stored(weights, lambda name: weights.shapes[name].to("meta"))
    shapes = {key: tensor.to("meta") for key, tensor in outline}
    files = divide(shapes, most)
    places: dict[str, tuple[str, int]] = {}
    (folder / "model.safetensors").unlink(missing_ok=True)
    for number, part in enumerate(files, 1):
        name = f"model-{number:05}-of-{len(files):05}.safetensors" if files[1:] else "model.safetensors"
        places |= {key: (name, offset) for key, offset in begin(folder / name, part).items()}
    for key, tensor in stored(weights, weights.read):
        assert (tensor.shape, tensor.dtype) == (shapes[key].shape, shapes[key].dtype), key
        with open(folder / places[key][0], "r+b") as file:
            file.seek(places[key][1])
            file.write(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        del tensor  # before the next one is made
    if files[1:]:
        total = sum(blank.nbytes for blank in shapes.values())
        index = {"metadata": {"total_size": total}, "weight_map": {key: name for key, (name, _) in places.items()}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=1), encoding="utf-8")
