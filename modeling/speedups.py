"""Choose how a model computes: its attention, fused kernels, recomputation and compiling. None changes the result."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch

from config import ModelSpec
from errors import UserError
from modeling import attention, fused_lora, host_embedding, hybrids, probes, recompute, sdpa
from modeling.compiling import compile_blocks
from modeling.derived import Derived
from modeling.kv_cache import cache_argument
from modeling.parts import blocks
from system import console, memory


def equip(
    model: Any, spec: ModelSpec, device: torch.device, dtype: torch.dtype, derived: Derived, own: range | None = None
) -> None:
    """Turn the speed-ups on in a model.LanguageModel. In a pipeline, `own` is the numbers of this stage's blocks."""
    compiled = spec.compile or derived.compiled
    lm, traits = model.lm, replace(model.traits, compiled=compiled)
    model.traits, model.recomputes = traits, not compiled and recompute.pays(spec, derived)
    if not traits.plain_head:
        console.warn("this model's loss needs its whole logits, so --micro-batch-size auto takes 1 row at a time")
    if derived.shares_prefixes and not traits.shares_prefixes:
        console.row("prefixes", f"{spec.model} fails the check for sharing them, so every row is computed whole")
    if traits.packs or (device.type == "cuda" and not sdpa.has_flash(device, dtype)):  # see sdpa.for_fused_kernel
        attention.use_in(lm)
    model.unmasked, model.fused_loss = bool(traits.unmasked), compiled
    model.embedding_on_host, model.loss_rows = host_embedding.is_used(lm), derived.loss_rows
    if model.unmasked and sdpa.has_flash(device, dtype) and not spec.dropout:  # the kernel has no dropout
        model.varlen = probes.varlen_works(traits.unmasked, device, dtype, traits.shares_prefixes)
    hybrids.recompute_plain_kernels(lm)
    if spec.lora and not compiled:
        fused_lora.use_in(lm)
    if spec.activation_checkpointing or derived.recomputed:
        if not lm.supports_gradient_checkpointing:
            raise UserError(f"{spec.model} does not support --activation-checkpointing; drop the flag")
        numbers = range(len(blocks(lm)))
        if not spec.activation_checkpointing:
            numbers = (own or numbers)[: derived.recomputed]
        recompute.whole_blocks(lm, numbers)
        model.inputs_on_host = derived.inputs_on_host
    if compiled:
        compile_blocks(lm, spec.seq_len)
    model.train()


def attention_inputs(model: Any, micro: Any) -> dict[str, Any]:
    """Give the arguments that tell the Hugging Face model which tokens of a data.MicroBatch may see which."""
    inputs: dict[str, Any] = {}
    if micro.positions is not None:  # they start again from 0 with each conversation in a line
        inputs["position_ids"] = micro.positions
    if micro.cache is not None:  # the model is answering a prompt
        inputs |= {"use_cache": True, cache_argument(model.lm): micro.cache, "attention_mask": micro.mask}
    elif model.unmasked and (micro.bounds or micro.positions is None):  # the bounds go in the mask's place
        device = micro.inputs.device
        varlen = model.varlen and torch.is_autocast_enabled(device.type)
        if micro.shared:
            inputs["attention_mask"] = attention.shared_layout(micro.shared, device, varlen)
        else:
            inputs["attention_mask"] = attention.layout(micro.bounds, device if varlen else None)
    return inputs


@contextmanager
def saving_memory(model: Any, micro: Any) -> Iterator[None]:
    """Around a forward pass: offload activations to RAM or recompute them, and look tokens up in RAM, as planned."""
    with ExitStack() as stack:
        if model.traits.plain_head and model.inputs_on_host:
            stack.enter_context(torch.autograd.graph.save_on_cpu(pin_memory=memory.can_pin_much(model.lm.device)))
        elif model.traits.plain_head and model.recomputes:
            stack.enter_context(recompute.cheap_activations())
        if model.embedding_on_host and micro.host_inputs is not None:
            stack.enter_context(host_embedding.reading(model.lm, micro.inputs, micro.host_inputs))
        yield
