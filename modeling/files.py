"""A model's weight files, read a tensor at a time and by the names that the model has in memory.

Files often differ from the model: layers have been renamed since, a mixture's experts are stored apart, or the
numbers are quantized. transformers has the recipes for all of that, but from_pretrained runs them on everything at
once. Here each runs when its tensor is asked for.
"""

import copy
import json
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import is_offline_mode
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import core_model_loading as recipes
from transformers import modeling_utils
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.quantizers import AutoHfQuantizer

from errors import UserError, first_line, import_extra
from modeling import architecture
from system import hub

WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADVICE = "fetch them again, or add --from-scratch"
PACKED_STATE = (".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map") + tuple(
    f".quant_state.bitsandbytes__{kind}" for kind in ("nf4", "fp4")
)  # what bitsandbytes stores beside a 4-bit weight


def opened(path: str) -> Any:
    """Open a safetensors file without mapping it. Linux refuses to map a file that is larger than the PC's memory."""
    return safe_open(path, "pt", backend="pread")


class NoWeights(UserError):
    """The model has a config, and no file of weights at all."""


def fetch_weights(
    name: str, named_by_config: str | None = None, advice: str = ADVICE, revision: str | None = None
) -> list[str]:
    """Download a model's weights and generation config if need be, and return the weights' paths."""
    try:
        hub.fetch_optional(name, "generation_config.json", revision)
        paths = _first_found(partial(hub.fetch, name, revision=revision), named_by_config)
    except (OSError, ValueError, KeyError) as error:  # a file is missing, or the index is damaged
        raise _unreadable(name, error, advice) from error
    if not paths and is_offline_mode() and not Path(name).is_dir():
        raise hub.Unreachable(f"the weights of {name} have not been downloaded, and HF_HUB_OFFLINE is set; unset it")
    if not paths:
        raise NoWeights(f"cannot load the weights of {name} (it has no {named_by_config or WEIGHT_FILES[0]}); {advice}")
    return paths


def are_at_hand(name: str, named_by_config: str | None = None, revision: str | None = None) -> bool:
    """Tell whether all of the weights can be read with no download."""
    with suppress(OSError, ValueError, KeyError):
        return bool(_first_found(partial(hub.cached, name, revision=revision), named_by_config))
    return False


def _unreadable(name: str, error: Exception, advice: str = ADVICE) -> UserError:
    return UserError(f"cannot load the weights of {name} ({first_line(error)}); {advice}")


def _first_found(find: Callable[[str], str | None], named_by_config: str | None) -> list[str]:
    """List the weight files of the first format that the model has. A large model's are named in an index."""
    for file in [named_by_config] if named_by_config else WEIGHT_FILES:
        if not (path := find(_inside(file))):
            continue
        if not file.endswith(".index.json"):
            return [path]
        paths = []
        for part in sorted(set(json.loads(Path(path).read_bytes())["weight_map"].values())):
            if not (path := find(_inside(part))):
                raise FileNotFoundError(f"it has no {part}")
            paths.append(path)
        return paths
    return []


def _inside(file: str) -> str:
    if Path(file).is_absolute() or ".." in Path(file).parts:
        raise ValueError(f"{file} is outside the model's folder")
    return file


class Files:
    def __init__(self, name: str, lm: Any, config: Any, revision: str | None) -> None:
        """Fetch the files, and match their keys to the names in `lm`. `config` says how they are quantized."""
        self.name, self.lm, self.pickled = name, lm, cache(modeling_utils.load_state_dict)
        paths = fetch_weights(name, getattr(lm.config, "transformers_weights", None), revision=revision)
        try:
            self.path_of = {key: path for path in paths for key in self.keys_in(path)}
        except Exception as error:  # each file format has exceptions of its own
            raise self.unreadable(error) from error
        self.quantizer = None
        if architecture.quantization(config) in architecture.UNPACKED:
            settings = config.quantization_config | {"dequantize": True}
            self.quantizer = AutoHfQuantizer.from_config(settings, pre_quantized=True)
        self.sources: dict[str, list[tuple[str, str | None]]] = defaultdict(list)  # keys, and the recipe's pattern
        self.first_of: dict[str, str] = {}  # a recipe that makes several tensors goes by the name of the first
        self.unused: list[str] = []
        self.match_keys()

    def unreadable(self, error: Exception) -> UserError:
        return _unreadable(self.name, error)

    def keys_in(self, path: str) -> list[str]:
        return list(opened(path).keys() if path.endswith(".safetensors") else self.pickled(path))

    def match_keys(self) -> None:
        steps = get_model_conversion_mapping(self.lm, None, self.quantizer)
        renamings = [step for step in steps if isinstance(step, recipes.WeightRenaming)]
        converters = [step for step in steps if isinstance(step, recipes.WeightConverter)]
        self.converter_of = {pattern: step for step in converters for pattern in step.source_patterns}
        names, prefix = self.lm.state_dict(), self.lm.base_model_prefix
        keys = [key for key in self.path_of if not key.endswith(PACKED_STATE)]
        for key in sorted(keys, key=recipes.dot_natural_key):
            name, pattern = recipes.rename_source_key(key, renamings, converters, prefix, names)
            if name not in names and key in names:
                name, pattern = key, None
            if name not in names:
                self.unused.append(key)
                continue
            self.sources[name].append((key, pattern))
            targets = self.converter_of[pattern].target_patterns if pattern else [name]
            self.first_of |= {name.replace(targets[0], target): name for target in targets}
        # weight_files.py reverses these to write the model. Quantized files get the layout of plain ones.
        self.lm._weight_conversions = None if self.quantizer else [step for step in steps if step.was_used()]

    def __contains__(self, name: str) -> bool:
        return name in self.first_of

    def folder_with(self, shapes: dict[str, list[int]]) -> Path | None:
        """Give the model's folder, if its model.safetensors has all these tensors in these shapes, with no recipe."""
        path, *others = set(self.path_of.values())
        if others or Path(path).name != WEIGHT_FILES[0]:
            return None
        file = opened(path)
        for name, shape in shapes.items():
            key, pattern = self.sources[self.first_of[name]][0]
            if pattern or file.get_slice(key).get_shape() != shape:
                return None
        return Path(path).parent

    def stored(self, key: str) -> Tensor:
        path = self.path_of[key]
        try:
            found: Tensor = opened(path).get_tensor(key) if path.endswith(".safetensors") else self.pickled(path)[key]
        except (OSError, SafetensorError) as error:
            raise _unreadable(self.name, error, "they have changed or moved while being read, so run again") from error
        return found

    def is_packed(self, name: str) -> bool:
        return any(f"{key}.absmax" in self.path_of for key, _ in self.sources[self.first_of[name]])

    def packed(self, key: str) -> tuple[Tensor, Any]:
        """Read a 4-bit weight's bytes, and the state of bitsandbytes that goes with them."""
        state = {key + end: self.stored(key + end) for end in PACKED_STATE if key + end in self.path_of}
        functional = import_extra("bitsandbytes", "a 4-bit model").functional
        return self.stored(key).view(torch.uint8), functional.QuantState.from_dict(state, torch.device("cpu"))

    def as_packed(self, name: str) -> tuple[Tensor, Any] | None:
        """Do what `packed` does, by the model's name for the weight. Return None if it is not stored in that form."""
        (key, pattern), *_ = self.sources[self.first_of[name]]
        return self.packed(key) if self.is_packed(name) and not pattern else None

    def numbers(self, key: str) -> Tensor:
        """Read the tensor of that key, and dequantize it if it is stored in 4 bits."""
        if f"{key}.absmax" not in self.path_of:
            return self.stored(key)
        codes, state = self.packed(key)
        state.dtype = torch.float32
        unpacked: Tensor = import_extra("bitsandbytes", "a 4-bit model").functional.dequantize_4bit(codes, state)
        return unpacked

    def read(self, name: str) -> Tensor:
        """Read the tensor of that name, in the files' own type. Copy it before changing it."""
        first = self.first_of[name]
        key, pattern = self.sources[first][0]
        if pattern is None:
            return self.numbers(key)
        recipe = copy.deepcopy(self.converter_of[pattern])
        for key, pattern in self.sources[first]:
            recipe.add_tensor(first, key, pattern, self.numbers(key))
        try:
            made = recipe.convert(first, model=self.lm, config=self.lm.config, hf_quantizer=self.quantizer)[name]
        except (KeyError, RuntimeError, ValueError) as error:
            raise self.unreadable(error) from error
        tensor: Tensor = made[0] if isinstance(made, list) else made
        return tensor
