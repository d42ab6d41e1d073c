"""Any Hugging Face causal language model, wrapped so that calling it gives a micro-batch's summed loss."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

import compat
from config import Config
from data import MicroBatch
from errors import UserError
from modeling import (
    architecture,
    attention,
    built_in,
    four_bits,
    fused_lora,
    host_embedding,
    hybrids,
    lora,
    parts,
    probes,
    recompute,
    sdpa,
    streaming,
)
from modeling.compiling import compile_blocks
from modeling.derived import Derived
from modeling.head import Head, WholeLogits
from modeling.loading import Pretrained
from modeling.parts import blocks, cache_argument
from system import console, memory

MERGE_IN_FP32 = 2e9  # parameters; a larger base for LoRA is merged in its own 16 bits, to spare the disk


class LanguageModel(nn.Module):
    """The loss is computed inside forward(), so that DDP sees every parameter that it uses."""

    def __init__(self, lm: Any, traits: probes.Traits, recomputes: bool = False) -> None:
        super().__init__()
        self.lm, self.traits, self.recomputes = lm, traits, recomputes
        # equip() turns these on.
        self.unmasked = self.varlen = self.fused_loss = self.inputs_on_host = self.embedding_on_host = False
        self.loss_rows = 0

    @property
    def head(self) -> Any:
        return self.lm.get_output_embeddings()

    def train(self, mode: bool = True) -> "LanguageModel":
        super().train(mode)
        hybrids.call_frozen_layers(self.lm)
        return self

    def forward(self, micro: MicroBatch, scale: Callable[[Tensor], Tensor] = lambda x: x) -> Tensor:
        """The sum of the targets' losses, times micro.weight. `scale` is what backward will be scaled by."""
        # No attention mask: padding is on the right, where no real token can see it, and packed
        # conversations are told apart by their bounds, or by their positions starting again from 0.
        inputs: dict[str, Any] = {"input_ids": micro.inputs, "use_cache": False}
        if micro.cache is not None:  # not a step, but a sample: see running/greedy.py
            inputs |= {"use_cache": True, cache_argument(self.lm): micro.cache, "attention_mask": micro.mask}
        elif self.unmasked and (micro.bounds or micro.positions is None):
            device = micro.inputs.device
            varlen = self.varlen and torch.is_autocast_enabled(device.type)
            if micro.shared:
                inputs["attention_mask"] = attention.shared_layout(micro.shared, device, varlen)
            else:
                inputs["attention_mask"] = attention.layout(micro.bounds, device if varlen else None)
        if micro.positions is not None:
            inputs["position_ids"] = micro.positions
        head = self.at_targets(micro, inputs, scale)
        if micro.loss:  # another objective's: see objective.py
            return micro.loss(micro, head) * micro.weight
        if micro.objective:
            return micro.objective(micro, head.cross_entropies(micro.targets)) * micro.weight
        return head.cross_entropy(micro.targets) * micro.weight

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


def build_model(
    cfg: Config, config: Any, device: torch.device, dtype: torch.dtype, derived: Derived | None = None
) -> LanguageModel:
    """`config` is from architecture.py, and `dtype` is the precision of the arithmetic."""
    lm = load(cfg, config, device, dtype, device, derived)
    traits = probes.examine(cfg.model, lm, device, (derived or cfg).shares_prefixes)
    return equip(cfg, lm, traits, device, dtype, derived)


def load(
    cfg: Config,
    config: Any,
    device: torch.device,
    dtype: torch.dtype,
    onto: torch.device | None = None,
    derived: Derived | None = None,
) -> Any:
    """The weights that training starts from: in host memory, unless they are quantized or `onto` says where."""
    onto, weights = onto or (device if cfg.quantize else torch.device("cpu")), weight_dtype(cfg, device, dtype)
    if cfg.from_scratch:
        torch.manual_seed(cfg.seed)  # new weights are drawn on the CPU, so that they are the same on any hardware
        lm = adapt(cfg, random_model(cfg, config), derived)
        for p in lm.parameters():
            p.data = p.data.to(onto, weights)
    else:
        base = Pretrained(cfg, config, weights, bool(cfg.quantize), derived)
        lm = adapt_placeholders(cfg, base)
        if base.derived.embedding_on_host:
            host_embedding.load(lm, base, onto)
        streamed = streaming.load(lm, base, onto)
        base.fill((p for p in lm.parameters() if p not in streamed), onto)
        four_bits.unpack_experts_in_forward(lm, cfg.activation_checkpointing)
    parts.move_buffers(lm, onto)
    memory.give_back_host_memory()
    return lm


def adapt_placeholders(cfg: Config, base: Pretrained) -> Any:
    torch.manual_seed(cfg.seed)
    lm, rows = adapt(cfg, base.lm, base.derived), list(base.derived.token_rows)
    for layer in lora.row_layers(lm) if rows else ():  # peft has copied them from a placeholder
        layer.trainable_tokens_delta["default"].data = base.read(layer.base_layer.weight)[rows].float()
    return lm


def meta_model(cfg: Config, config: Any, dtype: torch.dtype, derived: Derived | None = None) -> Any:
    """The same model with shapes and no data."""
    with torch.device("meta"):
        return adapt(cfg, random_model(cfg, copy.deepcopy(config), dtype, derived), derived)


def equip(
    cfg: Config,
    lm: Any,
    traits: probes.Traits,
    device: torch.device,
    dtype: torch.dtype = torch.float32,
    derived: Derived | None = None,
    own: range | None = None,
) -> LanguageModel:
    """Choose how it computes. None of this changes what it computes. `own` is the blocks of a pipeline's stage."""
    derived = derived or cfg
    model = LanguageModel(lm, traits, recompute.pays(cfg, derived))
    if not model.traits.plain_head:
        console.warn("this model's loss needs its whole logits, which the memory plan leaves out: auto means 1 row")
    if derived.shares_prefixes and not traits.shares_prefixes:
        console.row("prefixes", f"{cfg.model} fails the check for sharing them, so every row is computed whole")
    if traits.packs or (device.type == "cuda" and not sdpa.has_flash(device, dtype)):  # see sdpa.for_fused_kernel
        attention.use_in(lm)
    model.unmasked, model.fused_loss = bool(traits.unmasked), cfg.compile
    model.embedding_on_host, model.loss_rows = host_embedding.is_used(lm), derived.loss_rows
    if model.unmasked and sdpa.has_flash(device, dtype) and not cfg.dropout:  # the kernel has none
        model.varlen = probes.varlen_works(traits.unmasked, device, dtype, traits.shares_prefixes)
    if cfg.lora and not cfg.compile:
        fused_lora.use_in(lm)
    if cfg.activation_checkpointing or derived.recomputed:
        if not lm.supports_gradient_checkpointing:
            raise UserError(f"{cfg.model} does not support --activation-checkpointing; drop the flag")
        numbers = own or range(len(blocks(lm)))
        recompute.whole_blocks(lm, None if cfg.activation_checkpointing else numbers[: derived.recomputed])
        model.inputs_on_host = derived.inputs_on_host
    if cfg.compile:
        compile_blocks(lm, cfg.seq_len)
    return model.train()


def weight_dtype(cfg: Config, device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """Small updates round away in 16 bits, so those are for weights that LoRA freezes, and for --lean's rounding."""
    return dtype if cfg.lean or (cfg.lora and device.type == "cuda") else torch.float32


def random_model(cfg: Config, config: Any, dtype: torch.dtype = torch.float32, derived: Derived | None = None) -> Any:
    auto_class = architecture.auto_class(cfg, config, derived)
    return built_in.rescaled(cfg, auto_class.from_config(config, dtype=dtype, **architecture.options(cfg, config)))


def pretrained_model(cfg: Config, config: Any, dtype: torch.dtype, quantize_on: torch.device | None = None) -> Any:
    """All of the base, with no adapters."""
    base = Pretrained(cfg, config, dtype, packs=bool(quantize_on))
    base.fill(base.lm.parameters(), device := quantize_on or torch.device("cpu"))
    four_bits.unpack_experts_in_forward(base.lm, False)
    parts.move_buffers(base.lm, device)
    return base.lm.eval()


def adapt(cfg: Config, lm: Any, derived: Derived | None = None) -> Any:
    """Take out a vision tower, fuse GELU, and add LoRA's adapters."""
    if architecture.sets_tower_aside(cfg, lm.config, derived):
        parts.drop_towers(lm)
    for module in list(lm.modules()):
        for name, child in module.named_children():
            if type(child).__name__ in ("NewGELUActivation", "FastGELUActivation"):
                setattr(module, name, nn.GELU(approximate="tanh"))  # the same function, in one kernel
    return lora.add_for(cfg, lm, derived) if cfg.lora else lm


compat.add_released_names(__name__)
