"""Any Hugging Face causal language model, wrapped so that calling it gives a micro-batch's summed loss."""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from config import Config
from data import MicroBatch
from errors import UserError, first_line, import_extra
from loss import chunked_cross_entropy
from modeling import architecture, attention, lora, probes, recompute, sdpa
from modeling.compiling import Compiled
from runtime import console

MERGE_IN_FP32 = 2e9  # parameters; a larger base for LoRA is merged in its own 16 bits, to fit in RAM


class LanguageModel(nn.Module):
    """The loss is computed inside forward(), so that DDP sees every parameter that it uses."""

    def __init__(self, lm: Any, traits: probes.Traits, recomputes: bool = False) -> None:
        super().__init__()
        self.lm, self.traits, self.recomputes = lm, traits, recomputes
        # equip() turns these on.
        self.unmasked = self.varlen = self.fused_loss = False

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
            return F.cross_entropy(logits.float(), micro.targets, reduction="sum") * micro.weight
        with recompute.cheap_activations() if self.recomputes else nullcontext():
            hidden = self.hidden_states(inputs).flatten(0, 1).index_select(0, micro.where)
        upstream = scale(hidden.new_full((), micro.weight, dtype=torch.float32))
        multiplier, cap = self.traits.logit_rule
        loss = chunked_cross_entropy(hidden, self.head, micro.targets, upstream, multiplier, cap, self.fused_loss)
        return loss * micro.weight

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
    lm = load(cfg, config, device, dtype)
    if device.type == "cpu" and not cfg.from_scratch:
        for p in lm.parameters():
            if p.data_ptr() % 64:  # still mapped from its file, at an address that is slow to compute on
                p.data = p.data.clone()
    lm.to(device)
    return equip(cfg, lm, probes.examine(cfg.model, lm, device), device, dtype)


def load(cfg: Config, config: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """The weights that training starts from, in host memory."""
    torch.manual_seed(cfg.seed)  # new weights are drawn on the CPU, so that they are the same on any hardware
    if cfg.from_scratch:
        return adapt(cfg, random_model(cfg, config))
    return adapt(cfg, pretrained_model(cfg, config, weight_dtype(cfg, device, dtype), device if cfg.quantize else None))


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
        lm.gradient_checkpointing_enable({"use_reentrant": False})
    if cfg.compile:
        compiled = Compiled(cfg.seq_len)
        for block in blocks(lm):
            compiled.take_over(block)
    return model.train()


def weight_dtype(cfg: Config, device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """Small updates round away in 16 bits, so only weights that LoRA freezes are kept in them."""
    return dtype if cfg.lora and device.type == "cuda" else torch.float32


def random_model(cfg: Config, config: Any, dtype: torch.dtype = torch.float32) -> Any:
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, **architecture.options(cfg, config))


def pretrained_model(cfg: Config, config: Any, dtype: torch.dtype, quantize_on: torch.device | None = None) -> Any:
    options = architecture.options(cfg, config)
    if quantize_on is not None:
        import_extra("bitsandbytes", "--quantize")
        options["device_map"] = {"": quantize_on}
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )
    try:
        lm, loaded = transformers.AutoModelForCausalLM.from_pretrained(
            cfg.model, config=config, dtype=dtype, output_loading_info=True, **options
        )
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # each file format has exceptions of its own
        raise UserError(
            f"cannot load the weights of {cfg.model} ({first_line(error)}); fetch them again, or add --from-scratch"
        ) from error
    if missing := sorted(loaded["missing_keys"]):
        raise UserError(f"{cfg.model} has no weights for {missing[0]}; choose a whole causal language model")
    for module in lm.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            # Or bitsandbytes would repack its weights at the first evaluation, into a form that cannot train.
            module.support_avx512bf16_for_cpu = False
    return lm


def adapt(cfg: Config, lm: Any) -> Any:
    """Fuse GELU, and add LoRA's adapters."""
    for module in list(lm.modules()):
        for name, child in module.named_children():
            if type(child).__name__ in ("NewGELUActivation", "FastGELUActivation"):
                setattr(module, name, nn.GELU(approximate="tanh"))  # the same function, in one kernel
    return lora.add(lm, cfg.lora, cfg.dropout) if cfg.lora else lm


def blocks(lm: nn.Module) -> nn.ModuleList:
    """The stack of decoder blocks: the list of modules that holds the most parameters."""
    lists = [module for module in lm.modules() if isinstance(module, nn.ModuleList)]
    return max(lists, key=lambda stack: sum(p.numel() for p in stack.parameters()), default=nn.ModuleList())
