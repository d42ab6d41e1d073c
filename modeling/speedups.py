"""Choose how a model computes: its attention, fused kernels, recomputation and compiling. None changes the result."""

from dataclasses import replace
from typing import Any

import torch

from config import ModelSpec
from errors import UserError
from modeling import attention, fused_lora, host_embedding, hybrids, probes, recompute, sdpa
from modeling.compiling import compile_blocks
from modeling.derived import Derived
from modeling.parts import blocks
from system import console


def equip(
    model: Any, spec: ModelSpec, device: torch.device, dtype: torch.dtype, derived: Derived, own: range | None = None
) -> None:
    """`model` is a model.LanguageModel. `own` is the blocks of a pipeline's stage."""
    compiled = spec.compile or derived.compiled
    lm, traits = model.lm, replace(model.traits, compiled=compiled)
    model.traits, model.recomputes = traits, not compiled and recompute.pays(spec, derived)
    if not traits.plain_head:
        console.warn("this model's loss needs its whole logits, which the memory plan leaves out: auto means 1 row")
    if derived.shares_prefixes and not traits.shares_prefixes:
        console.row("prefixes", f"{spec.model} fails the check for sharing them, so every row is computed whole")
    if traits.packs or (device.type == "cuda" and not sdpa.has_flash(device, dtype)):  # see sdpa.for_fused_kernel
        attention.use_in(lm)
    model.unmasked, model.fused_loss = bool(traits.unmasked), compiled
    model.embedding_on_host, model.loss_rows = host_embedding.is_used(lm), derived.loss_rows
    if model.unmasked and sdpa.has_flash(device, dtype) and not spec.dropout:  # the kernel has none
        model.varlen = probes.varlen_works(traits.unmasked, device, dtype, traits.shares_prefixes)
    hybrids.recompute_plain_kernels(lm)
    if spec.lora and not compiled:
        fused_lora.use_in(lm)
    if spec.activation_checkpointing or derived.recomputed:
        if not lm.supports_gradient_checkpointing:
            raise UserError(f"{spec.model} does not support --activation-checkpointing; drop the flag")
        numbers = own or range(len(blocks(lm)))
        recompute.whole_blocks(lm, None if spec.activation_checkpointing else numbers[: derived.recomputed])
        model.inputs_on_host = derived.inputs_on_host
    if compiled:
        compile_blocks(lm, spec.seq_len)
    model.train()
