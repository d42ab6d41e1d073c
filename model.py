"""Any Hugging Face causal language model, wrapped so that calling it gives a micro-batch's summed loss."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from config import Config
from data import MicroBatch
from errors import UserError
from loss import chunked_cross_entropy, losses_by_target
from modeling import architecture, attention, four_bits, lora, parts, probes, recompute, sdpa
from modeling.compiling import Compiled
from modeling.loading import Pretrained
from modeling.parts import blocks
from runtime import console, memory

MERGE_IN_FP32 = 2e9  # parameters; a larger base for LoRA is merged in its own 16 bits, to spare the disk


class LanguageModel(nn.Module):
    """The loss is computed inside forward(), so that DDP sees every parameter that it uses."""

    def __init__(self, lm: Any, traits: probes.Traits, recomputes: bool = False) -> None:
        super().__init__()
        self.lm, self.traits, self.recomputes = lm, traits, recomputes
        # equip() turns these on.
        self.unmasked = self.varlen = self.fused_loss = self.inputs_on_host = False

    @property
    def head(self) -> Any:
        return self.lm.get_output_embeddings()

    def forward(self, micro: MicroBatch, scale: Callable[[Tensor], Tensor] = lambda x: x) -> Tensor:
        """The sum of the targets' losses, times micro.weight. `scale` is what backward will be scaled by."""
        # No attention mask: padding is on the right, where no real token can see it, and packed
        # conversations are told apart by their bounds, or by their positions starting again from 0.
        inputs: dict[str, Any] = {"input_ids": micro.inputs, "use_cache": False}
        if self.unmasked and (micro.bounds or micro.positions is None):
            varlen = self.varlen and torch.is_autocast_enabled(micro.inputs.device.type)
            inputs["attention_mask"] = attention.layout(micro.bounds, micro.inputs.device if varlen else None)
        if micro.positions is not None:
            inputs["position_ids"] = micro.positions
        if not self.traits.plain_head:
            logits = self.lm(**inputs).logits.flatten(0, 1).index_select(0, micro.where)
            if micro.objective:
                return (
                    micro.objective(micro, F.cross_entropy(logits.float(), micro.targets, reduction="none"))
                    * micro.weight
                )
            return F.cross_entropy(logits.float(), micro.targets, reduction="sum") * micro.weight
        with self.keeping():
            hidden = self.hidden_states(inputs).flatten(0, 1).index_select(0, micro.where)
        multiplier, cap = self.traits.logit_rule
        if micro.objective:
            return (
                micro.objective(micro, losses_by_target(hidden, self.head, micro.targets, multiplier, cap))
                * micro.weight
            )
        upstream = scale(hidden.new_full((), micro.weight, dtype=torch.float32))
        loss = chunked_cross_entropy(hidden, self.head, micro.targets, upstream, multiplier, cap, self.fused_loss)
        return loss * micro.weight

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
            return args[0][:, :0]

        with self.head.register_forward_pre_hook(take):
            self.lm(**inputs)
        return taken[0]


def build_model(cfg: Config, config: Any, device: torch.device, dtype: torch.dtype) -> LanguageModel:
    """`config` is from architecture.py, and `dtype` is the precision of the arithmetic."""
    lm = load(cfg, config, device, dtype, onto=device)
    return equip(cfg, lm, probes.examine(cfg.model, lm, device), device, dtype)


def load(cfg: Config, config: Any, device: torch.device, dtype: torch.dtype, onto: torch.device | None = None) -> Any:
    """The weights that training starts from: in host memory, unless they are quantized or `onto` says where."""
    onto, weights = onto or (device if cfg.quantize else torch.device("cpu")), weight_dtype(cfg, device, dtype)
    if cfg.from_scratch:
        torch.manual_seed(cfg.seed)  # new weights are drawn on the CPU, so that they are the same on any hardware
        lm = adapt(cfg, random_model(cfg, config))
        for p in lm.parameters():
            p.data = p.data.to(onto, weights)
    else:
        base = Pretrained(cfg, config, weights, packs=bool(cfg.quantize))
        lm = adapt_hollow(cfg, base)
        base.fill(lm.parameters(), onto)
        four_bits.unpack_experts_in_forward(lm, cfg.activation_checkpointing)
    parts.move_buffers(lm, onto)
    memory.give_back_host_memory()
    return lm


def adapt_hollow(cfg: Config, base: Pretrained) -> Any:
    torch.manual_seed(cfg.seed)
    lm = adapt(cfg, base.lm)
    for layer in lora.row_layers(lm) if cfg.token_rows else ():  # peft has copied them from a stand-in
        layer.trainable_tokens_delta["default"].data = base.read(layer.base_layer.weight)[list(cfg.token_rows)].float()
    return lm


def skeleton(cfg: Config, config: Any, dtype: torch.dtype) -> Any:
    """The same model with shapes and no data."""
    with torch.device("meta"):
        return adapt(cfg, random_model(cfg, copy.deepcopy(config), dtype))


def equip(
    cfg: Config, lm: Any, traits: probes.Traits, device: torch.device, dtype: torch.dtype = torch.float32
) -> LanguageModel:
    """Choose how it computes. None of this changes what it computes."""
    model = LanguageModel(lm, traits, recompute.pays(cfg))
    if not model.traits.plain_head:
        console.warn("this model's loss needs its whole logits, which the memory plan leaves out: auto means 1 row")
    if traits.packs or (device.type == "cuda" and not sdpa.has_flash(device, dtype)):  # see sdpa.for_fused_kernel
        attention.use_in(lm)
    model.unmasked, model.fused_loss = bool(traits.unmasked), cfg.compile
    if model.unmasked and sdpa.has_flash(device, dtype) and not cfg.dropout:  # the kernel has none
        model.varlen = probes.varlen_works(traits.unmasked, device, dtype)
    if cfg.activation_checkpointing:
        if not lm.supports_gradient_checkpointing:
            raise UserError(f"{cfg.model} does not support --activation-checkpointing; drop the flag")
        # transformers has renamed it.
        enable = getattr(lm, "activation_checkpointing_enable", None) or lm.gradient_checkpointing_enable
        enable({"use_reentrant": False})
        model.inputs_on_host = cfg.inputs_on_host
    if cfg.compile:
        compiled = Compiled(cfg.seq_len)
        for block in blocks(lm):
            compiled.take_over(block)
    return model.train()


def weight_dtype(cfg: Config, device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """Small updates round away in 16 bits, so those are for weights that LoRA freezes, and for --lean's rounding."""
    return dtype if cfg.lean or (cfg.lora and device.type == "cuda") else torch.float32


def random_model(cfg: Config, config: Any, dtype: torch.dtype = torch.float32) -> Any:
    return architecture.auto_class(cfg, config).from_config(config, dtype=dtype, **architecture.options(cfg, config))


def pretrained_model(cfg: Config, config: Any, dtype: torch.dtype, quantize_on: torch.device | None = None) -> Any:
    """All of the base, with no adapters."""
    base = Pretrained(cfg, config, dtype, packs=bool(quantize_on))
    base.fill(base.lm.parameters(), device := quantize_on or torch.device("cpu"))
    four_bits.unpack_experts_in_forward(base.lm, False)
    parts.move_buffers(base.lm, device)
    return base.lm.eval()


def adapt(cfg: Config, lm: Any) -> Any:
    """Take out a vision tower, fuse GELU, and add LoRA's adapters."""
    if architecture.sets_tower_aside(cfg, lm.config):
        parts.drop_towers(lm)
    for module in list(lm.modules()):
        for name, child in module.named_children():
            if type(child).__name__ in ("NewGELUActivation", "FastGELUActivation"):
                setattr(module, name, nn.GELU(approximate="tanh"))  # the same function, in one kernel
    return lora.add_for(cfg, lm) if cfg.lora else lm
