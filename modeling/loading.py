"""Load a pretrained model without ever holding it whole.

Each weight begins as a placeholder, which has the right shape in the memory of one number. Adapters go on
that model, and then a rank fills in the weights that it needs, one at a time, straight onto its device.
"""

import copy
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.pytorch_utils import Conv1D

from config import ModelSpec
from errors import UserError
from modeling import architecture, four_bits, parts
from modeling.derived import Derived
from modeling.files import Files
from modeling.probe_weights import read_directly


def built_with(
    spec: ModelSpec, config: Any, dtype: torch.dtype, place: Callable[[Tensor], Tensor], derived: Derived
) -> Any:
    """Build a new model, and pass each parameter through `place` as soon as it is made. Buffers stay as they are."""
    placed: set[nn.Parameter] = set()

    def move(module: nn.Module, name: str, p: nn.Parameter) -> Any:
        if p not in placed:  # a tied weight comes twice
            p = nn.Parameter(place(p.detach()), p.requires_grad)
            placed.add(p)
        return p

    with register_module_parameter_registration_hook(move):
        auto_class, options = architecture.auto_class(spec, config, derived), architecture.options(spec, config)
        return auto_class.from_config(copy.deepcopy(config), dtype=dtype, **options)


def placeholder_model(spec: ModelSpec, config: Any, dtype: torch.dtype, derived: Derived) -> Any:
    lm = built_with(spec, config, dtype, lambda weight: weight.to("meta"), derived)
    # transformers keeps a few small weights of some models in fp32. Sharding wants all that train in one type.
    wide = [pattern.replace("*", ".*") for pattern in lm._get_dtype_plan(dtype)] if spec.lora else []
    for name, p in lm.named_parameters():
        kind = p.dtype if spec.lora else dtype
        if any(re.search(pattern, name) for pattern in wide):
            kind = torch.float32
        blank = parts.placeholder(p.detach().to(kind), torch.device("cpu"))
        torch.utils.swap_tensors(p, nn.Parameter(blank, p.requires_grad))
    return lm


class Pretrained:
    """A model, `lm`, and the files that its weights come from. It has placeholders until `fill` reads them.

    Its parameters stay the same objects, whatever wraps their layers.
    """

    def __init__(self, spec: ModelSpec, config: Any, dtype: torch.dtype, derived: Derived, packs: bool = False) -> None:
        self.spec, self.derived, self.lm = spec, derived, placeholder_model(spec, config, dtype, derived)
        revision = spec.revision(spec.base)
        self.files = Files(spec.base, self.lm, config, revision)
        self.name_of = self.find_weights()
        self.owner_of = {p: (m, name) for m in self.lm.modules() for name, p in m.named_parameters(recurse=False)}
        self.to_pack: set[Tensor] = set()
        if packs:
            self.to_pack = set(four_bits.candidates(self.lm, self.derived.rules)) - read_directly(self.lm)
        if architecture.quantization(config) == "4bit":  # its maker chose which layers
            self.to_pack = {p for p in self.to_pack if self.files.is_packed(self.name_of[p])}
        for name, buffer in self.lm.named_buffers():
            if name in self.files:
                buffer.copy_(self.files.read(name))
        if self.lm.can_generate():
            with suppress(OSError):  # it has no such file
                self.lm.generation_config = transformers.GenerationConfig.from_pretrained(
                    spec.base, revision=revision or "main"
                )

    def find_weights(self) -> dict[Tensor, str]:
        """Find each parameter's name in the files. Tied weights are untied if the files have two different values."""
        found: dict[Tensor, str] = {}
        for name, p in list(self.lm.named_parameters(remove_duplicate=False)):
            if name not in self.files:
                continue
            if p in found and not torch.equal(self.files.read(found[p]), self.files.read(name)):
                path, _, attribute = name.rpartition(".")
                p = nn.Parameter(p.detach())
                setattr(self.lm.get_submodule(path), attribute, p)
            found.setdefault(p, name)
        if missing := [name for name, p in self.lm.named_parameters() if p not in found]:
            raise UserError(
                f"{self.spec.model} has no weights for {min(missing)}; choose a whole causal language model"
            )
        return found

    def read(self, p: Tensor) -> Tensor:
        name = self.name_of[p]
        value, layer = self.files.read(name), self.owner_of[p][0]
        if isinstance(layer, Conv1D) and self.files.is_packed(name):
            value = value.T
        grows = isinstance(layer, nn.Embedding) or layer in parts.head_layers(self.lm)
        if grows and len(value) < len(p) == self.lm.config.get_text_config().vocab_size:
            # A new token starts as the average one, which leaves the odds of the others much as they were.
            average = sum(rows.sum(0, dtype=torch.float64) for rows in value.split(1024)) / len(value)
            new_rows = torch.as_tensor(average).to(value.dtype).expand(len(p) - len(value), *p.shape[1:])
            value = torch.cat([value, new_rows])
        if value.shape != p.shape:
            mismatch = f"{name} is {list(value.shape)}, and the config says {list(p.shape)}"
            raise self.files.unreadable(ValueError(mismatch))
        return value

    def fill(self, params: Iterable[Tensor], device: torch.device) -> None:
        """Read these parameters' values onto the device. Those that the files lack, such as adapters, only move."""
        for p in list(params):
            if p in self.to_pack:
                layer, name = self.owner_of[p]
                packed = self.files.as_packed(self.name_of[p])
                if packed is None:
                    value = self.read(p).T if isinstance(layer, Conv1D) else self.read(p)
                    packed = four_bits.quantize(value, p.dtype, device, nested=self.derived.rules > 1)
                four_bits.install(layer, name, four_bits.Packed(*packed).to(device))
            elif p in self.name_of:
                p.data = torch.empty(p.shape, dtype=p.dtype, device=device).copy_(self.read(p))
            else:
                p.data = p.data.to(device)
