"""Any Hugging Face causal language model, wrapped so that calling it gives a micro-batch's summed loss.

In its plainest form, this file is

    lm = AutoModelForCausalLM.from_pretrained(name).to(device)
    loss = F.cross_entropy(lm(inputs).logits.flatten(0, 1)[where], targets, reduction="sum")

It differs in two ways, both to save memory. The weights are read one at a time, straight onto the device. And the
logits, a step's largest tensor, are made a chunk at a time from the hidden states: see loss.py.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from config import ModelSpec
from data import MicroBatch
from modeling import attention, building, host_embedding, hybrids, probes, recompute, sdpa, speedups
from modeling.derived import Derived
from modeling.head import Head, WholeLogits
from modeling.parts import cache_argument
from system import memory


def build_model(
    cfg: ModelSpec, config: Any, device: torch.device, dtype: torch.dtype, derived: Derived
) -> "LanguageModel":
    """`config` is the model's Hugging Face config, and `dtype` is the precision of the arithmetic."""
    lm = building.load(cfg, config, device, dtype, derived, onto=device)
    model = LanguageModel(lm, probes.examine(cfg.model, lm, device, derived.shares_prefixes))
    speedups.equip(model, cfg, device, dtype, derived)
    return model


class LanguageModel(nn.Module):
    """The loss is computed inside forward(), so that DDP sees every parameter that it uses."""

    def __init__(self, lm: Any, traits: probes.Traits, recomputes: bool = False) -> None:
        super().__init__()
        self.lm, self.traits, self.recomputes = lm, traits, recomputes
        # speedups.equip turns these on.
        self.unmasked = self.varlen = self.fused_loss = self.inputs_on_host = self.embedding_on_host = False
        self.loss_rows = 0

    @property
    def head(self) -> Any:
        return self.lm.get_output_embeddings()

    def forward(self, micro: MicroBatch, scale: Callable[[Tensor], Tensor] = lambda x: x) -> Tensor:
        """The sum of the targets' losses, times micro.weight. `scale` is what backward will be scaled by."""
        head = self.at_targets(micro, self.arguments(micro), scale)
        loss = micro.loss(micro, head) if micro.loss else head.cross_entropy(micro.targets)  # see objective.py
        return loss * micro.weight

    def arguments(self, micro: MicroBatch) -> dict[str, Any]:
        """For the Hugging Face model. It gets no padding mask: padding is on the right, where no token can see it."""
        inputs: dict[str, Any] = {"input_ids": micro.inputs, "use_cache": False}
        if micro.positions is not None:  # they start again from 0 with each conversation in a line
            inputs["position_ids"] = micro.positions
        if micro.cache is not None:  # not a step, but a sample: see running/greedy.py
            inputs |= {"use_cache": True, cache_argument(self.lm): micro.cache, "attention_mask": micro.mask}
        elif self.unmasked and (micro.bounds or micro.positions is None):  # the bounds go in the mask's place
            device = micro.inputs.device
            varlen = self.varlen and torch.is_autocast_enabled(device.type)
            if micro.shared:
                inputs["attention_mask"] = attention.shared_layout(micro.shared, device, varlen)
            else:
                inputs["attention_mask"] = attention.layout(micro.bounds, device if varlen else None)
        return inputs

    def at_targets(self, micro: MicroBatch, inputs: dict[str, Any], scale: Callable[[Tensor], Tensor]) -> Head:
        """Run the model up to its head, and keep the positions that predict a target."""
        plain = self.traits.plain_head
        with self.keeping() if plain else nullcontext(), self.looking_up(micro):
            found = self.hidden_states(inputs) if plain else self.lm(**inputs).logits
            found = found.flatten(0, 1)
            found = sdpa.copies(found, micro.where) if micro.shared else found.index_select(0, micro.where)
        upstream = scale(found.new_full((), micro.weight, dtype=torch.float32))
        kind = Head if plain else WholeLogits
        return kind(found, self.head, *self.traits.logit_rule, upstream, self.fused_loss, self.loss_rows)

    def looking_up(self, micro: MicroBatch) -> AbstractContextManager[Any]:
        if self.embedding_on_host and micro.host_inputs is not None:
            return host_embedding.reading(self.lm, micro.inputs, micro.host_inputs)
        return nullcontext()

    def keeping(self) -> AbstractContextManager[Any]:
        """How autograd keeps what backward needs. Under activation checkpointing, that is each block's input."""
        if self.inputs_on_host:
            return torch.autograd.graph.save_on_cpu(pin_memory=memory.can_pin_much(self.lm.device))
        return recompute.cheap_activations() if self.recomputes else nullcontext()

    def hidden_states(self, inputs: dict[str, Any]) -> Tensor:
        """Run the model's own forward, take what it gives its head, and let the head compute nothing."""
        taken: list[Tensor] = []

        def take(head: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
            taken.append(args[0])
            return args[0][:, :0].detach()  # or autograd would keep the head's weight, and send it to the host

        with self.head.register_forward_pre_hook(take):
            self.lm(**inputs)
        return taken[0]

    def train(self, mode: bool = True) -> "LanguageModel":
        super().train(mode)
        hybrids.call_frozen_layers(self.lm)
        return self
