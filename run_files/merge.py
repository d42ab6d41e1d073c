"""What model/ is made of: the trained weights or the merged ones, and whatever of the base did not train."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from errors import UserError
from modeling import architecture, fingerprint, lora, parts
from modeling.building import MERGE_IN_FP32
from modeling.loading import Pretrained
from modeling.weight_files import Weights
from run_files import origin
from run_files.stored_run import Trained


@contextmanager
def on_its_base(trained: Trained) -> Iterator[Trained]:
    """Find the base that the run was trained on. It is an error if its weights change during the block."""
    spec, wanted = trained.spec, trained.origin.base
    if not wanted or not (spec.lora or architecture.sets_tower_aside(spec, trained.architecture, trained.derived)):
        yield trained
        return
    found = origin.find(wanted, spec.base, trained.run, "the run is saved, so run it again and give --base-model")
    try:
        yield replace(trained, spec=replace(spec, model=found, base_model=None))
    finally:  # a change would also explain any other error
        if fingerprint.of(found, wanted.revision) != wanted.fingerprint:
            raise UserError(f"{found} changed while {trained.run} was being merged into it; run the command again")


def own_tensors(lm: nn.Module) -> dict[str, Tensor]:
    """A model's parameters and persistent buffers. A tied weight is there once."""
    state = lm.state_dict(keep_vars=True)
    return dict(lm.named_parameters()) | {name: t for name, t in state.items() if not isinstance(t, nn.Parameter)}


def tuned(lm: Any, saved: Path | None) -> Weights:
    """The weights of a run that tunes all of them: from the checkpoint `saved`, or else from `lm`."""
    tensors: dict[str, Tensor] = own_tensors(lm)
    part_of = {
        name: part
        for part in (saved.glob("part-*.safetensors") if saved else ())
        for key in safe_open(part, "pt").keys()  # noqa: SIM118
        if (name := key.removeprefix("model/lm.")) in tensors
    }

    def read(name: str) -> Tensor:
        return safe_open(part_of[name], "pt").get_tensor(f"model/lm.{name}") if name in part_of else tensors[name]

    return Weights(lm, {name: read(name).to("meta") for name in tensors}, read)


def merged(trained: Trained, adapter: Path, parameters: int) -> Weights:
    """The adapter merged into the base's original weights, since those in training may be rounded or quantized."""
    dtype = (parameters > MERGE_IN_FP32 and trained.architecture.dtype) or torch.float32
    base = Pretrained(trained.spec, trained.architecture, dtype, trained.derived)
    vars(base.lm.config).pop("quantization_config", None)
    tensors, layers = own_tensors(base.lm), defaultdict(list)
    for module in lora.read(base.lm, adapter).modules():
        if hasattr(module, "get_base_layer"):
            layers[getattr(module.get_base_layer(), getattr(module, "parameter_name", "weight"))].append(module)

    def read(name: str) -> Tensor:
        if (p := tensors[name]) not in layers:
            return base.read(p).to(p.dtype) if p in base.name_of else p
        blank = p.data
        base.fill([p], blank.device)
        for layer in layers[p]:
            layer.merge()
        value, p.data = p.data, blank
        return value

    return Weights(base.lm, tensors, read)


def with_towers(trained: Trained, weights: Weights) -> Weights:
    """Add the vision or audio towers that training left out, just as the base's files have them."""
    if not architecture.sets_tower_aside(trained.spec, trained.architecture, trained.derived):
        return weights
    base = Pretrained(trained.spec, trained.architecture, torch.float32, derived=trained.derived)
    whole, files = own_tensors(base.lm), base.files
    # The towers leave a copy, because the recipe that unpacks a quantized weight looks its layer up.
    aside = whole.keys() - own_tensors(parts.drop_towers(parts.placeholder_copy(base.lm))).keys()

    def read(name: str) -> Tensor:
        return files.read(name) if name in aside else weights.read(name)

    shapes = weights.shapes | {name: read(name).to("meta") for name in sorted(aside)}
    unused = [] if files.quantizer else files.unused  # such as a head that predicts several tokens
    more: dict[str, Callable[[], Tensor]] = {key: partial(files.numbers, key) for key in unused}
    return replace(weights, shapes=shapes, read=read, as_stored=more)
