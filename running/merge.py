"""What model/ is made of: the trained weights or the merged ones, and whatever of the base did not train."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from config import Config
from errors import UserError
from job import Job
from modeling import architecture, fingerprint, lora, parts
from modeling.building import MERGE_IN_FP32
from modeling.derived import Derived
from modeling.loading import Pretrained
from running import origin
from running.origin import Origin
from running.weight_files import Weights


@dataclass(frozen=True, kw_only=True)
class Trained:
    """The part of a Job that an export needs."""

    cfg: Config
    derived: Derived
    architecture: Any
    parameters: int
    tokenizer: Any
    trained_tokenizer: str | None
    end_ids: list[int]
    origin: Origin


@contextmanager
def on_its_base(job: Job | Trained) -> Iterator[Trained]:
    """The job, with --model where the weights that it was trained on are now. They must stay there for the block."""
    cfg, wanted = job.cfg, job.origin.base
    trained = Trained(**{item.name: getattr(job, item.name) for item in fields(Trained)})
    if not wanted or not (cfg.lora or architecture.sets_tower_aside(cfg, job.architecture, job.derived)):
        yield trained
        return
    fix = "the run is saved, so run it again and give --base-model"
    found = origin.find(wanted, cfg.base, cfg.folder, fix)
    try:
        yield replace(trained, cfg=replace(cfg, model=found, base_model=None))
    finally:  # a change would also explain any other error
        if fingerprint.of(found, wanted.revision) != wanted.fingerprint:
            raise UserError(f"{found} changed while {cfg.folder} was being merged into it; run the command again")


def own_tensors(lm: nn.Module) -> dict[str, Tensor]:
    """Its parameters and the buffers that it saves. A tied weight is there once."""
    state = lm.state_dict(keep_vars=True)
    return dict(lm.named_parameters()) | {name: t for name, t in state.items() if not isinstance(t, nn.Parameter)}


def trained(lm: Any, saved: Path | None) -> Weights:
    """Every weight has trained, and is in the checkpoint's parts or else in `lm`."""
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


def merged(job: Job | Trained, adapter: Path) -> Weights:
    """The weights in training may be rounded or quantized, so the adapter goes into the originals."""
    large = job.parameters > MERGE_IN_FP32
    base = Pretrained(
        job.cfg, job.architecture, (large and job.architecture.dtype) or torch.float32, derived=job.derived
    )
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


def with_towers(job: Job | Trained, weights: Weights) -> Weights:
    """Add what was set aside, just as the base's files have it."""
    if not architecture.sets_tower_aside(job.cfg, job.architecture, job.derived):
        return weights
    base = Pretrained(job.cfg, job.architecture, torch.float32, derived=job.derived)
    whole, files = own_tensors(base.lm), base.files
    # The towers leave a copy, because the recipe that unpacks a quantized weight looks its layer up.
    aside = whole.keys() - own_tensors(parts.drop_towers(parts.placeholder_copy(base.lm))).keys()

    def read(name: str) -> Tensor:
        return files.read(name) if name in aside else weights.read(name)

    shapes = weights.shapes | {name: read(name).to("meta") for name in sorted(aside)}
    unused = [] if files.quantizer else files.unused  # such as a head that predicts several tokens
    more: dict[str, Callable[[], Tensor]] = {key: partial(files.numbers, key) for key in unused}
    return replace(weights, shapes=shapes, read=read, as_stored=more)
