"""Any Hugging Face causal language model, wrapped so that calling it gives a micro-batch's summed loss.

That loss is F.cross_entropy(lm(inputs).logits.flatten(0, 1)[where], targets, reduction="sum"). But the logits are a
step's largest tensor, so loss.py makes them from the hidden states a chunk at a time.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from config import ModelSpec
from data import MicroBatch
from modeling import architecture, building, hybrids, probes, sdpa, speedups
from modeling.derived import Derived
from modeling.head import Head, WholeLogits


def build_model(
    cfg: ModelSpec, config: Any, device: torch.device, dtype: torch.dtype, derived: Derived
) -> "LanguageModel":
    """`config` is the model's Hugging Face config, and `dtype` is the precision of the arithmetic."""
    if folder := building.plain_folder(cfg, config, derived):
        options = architecture.options(cfg, config) | {"use_kernels": False}  # or it would fetch kernels from the Hub
        # The weights are fp32 whatever the file has, because small updates would round away in 16 bits.
        lm = AutoModelForCausalLM.from_pretrained(folder, config=config, dtype=torch.float32, **options)
        lm = building.to_device(cfg, lm, device)
    else:  # a large model, random weights, LoRA, 4 bits, or blocks that are streamed from RAM
        lm = building.load(cfg, config, device, dtype, derived, onto=device)
    traits = probes.examine(cfg.model, lm, device, derived.shares_prefixes)  # which shortcuts are safe for it
    model = LanguageModel(lm, traits)
    speedups.equip(model, cfg, device, dtype, derived)  # flash attention, activation checkpointing, torch.compile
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
        """The last layer, which turns a hidden state into a logit for each token of the vocabulary."""
        return self.lm.get_output_embeddings()

    def forward(self, micro: MicroBatch, scale: Callable[[Tensor], Tensor] = lambda x: x) -> Tensor:
        """Sum the targets' losses, times micro.weight. `scale` is the GradScaler's, which backward will go through."""
        head = self.at_targets(micro, scale)
        loss = micro.loss(micro, head) if micro.loss else head.cross_entropy(micro.targets)  # see objective.py
        return loss * micro.weight

    def at_targets(self, micro: MicroBatch, scale: Callable[[Tensor], Tensor]) -> Head:
        """Run the model up to its head, and keep only the positions that predict a target."""
        # Text needs no attention mask: its padding is on the right, where no real token can see it.
        inputs = {"input_ids": micro.inputs, "use_cache": False} | speedups.attention_inputs(self, micro)
        with speedups.saving_memory(self, micro):
            found = self.hidden_states(inputs) if self.traits.plain_head else self.lm(**inputs).logits
            found = found.flatten(0, 1)
            found = sdpa.copies(found, micro.where) if micro.shared else found.index_select(0, micro.where)
        # The chunked loss computes its gradients during forward, so it must know now what backward will bring.
        upstream = scale(found.new_full((), micro.weight, dtype=torch.float32))
        kind = Head if self.traits.plain_head else WholeLogits
        return kind(found, self.head, *self.traits.logit_rule, upstream, self.fused_loss, self.loss_rows)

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
        hybrids.call_frozen_layers(self.lm)  # in training mode, a Mamba layer would skip its adapters
        return self
