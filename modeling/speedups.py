"""Choose how a model computes: its attention, fused kernels, recomputation and compiling. None changes the result."""

from typing import Any

import torch

from config import Config
from errors import UserError
from modeling import attention, fused_lora, host_embedding, hybrids, probes, recompute, sdpa
from modeling.compiling import compile_blocks
from modeling.derived import Derived
from modeling.parts import blocks
from system import console


def equip(
    model: Any, cfg: Config, device: torch.device, dtype: torch.dtype, derived: Derived, own: range | None = None
) -> None:
    """`model` is a model.LanguageModel. `own` is the blocks of a pipeline's stage."""
    lm, traits, model.recomputes = model.lm, model.traits, recompute.pays(cfg, derived)
    if not traits.plain_head:
        console.warn("this model's loss needs its whole logits, which the memory plan leaves out: auto means 1 row")
    if derived.shares_prefixes and not traits.shares_prefixes:
        console.row("prefixes", f"{cfg.model} fails the check for sharing them, so every row is computed whole")
    if traits.packs or (device.type == "cuda" and not sdpa.has_flash(device, dtype)):  # see sdpa.for_fused_kernel
        attention.use_in(lm)
    model.unmasked, model.fused_loss = bool(traits.unmasked), cfg.compile
    model.embedding_on_host, model.loss_rows = host_embedding.is_used(lm), derived.loss_rows
    if model.unmasked and sdpa.has_flash(device, dtype) and not cfg.dropout:  # the kernel has none
        model.varlen = probes.varlen_works(traits.unmasked, device, dtype, traits.shares_prefixes)
    hybrids.recompute_plain_kernels(lm)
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
    model.train()
