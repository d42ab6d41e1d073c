"""A model's Hugging Face config: loaded, checked, and resized for --from-scratch. No weights are loaded here."""

import copy
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from unittest import mock

import transformers
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

from config import ModelSpec
from errors import UserError, first_line
from flags.checks import BUILT_IN
from modeling import built_in
from modeling.derived import Derived
from system import hub

UNPACKED = ("fp8", "mxfp4")  # the ways of quantizing that transformers can undo as it reads
MLP_WIDTH = ("intermediate_size", "n_inner", "ffn_dim")  # its names in the families' configs


def load_config(spec: ModelSpec) -> Any:
    transformers.logging.set_verbosity_error()
    if spec.model == BUILT_IN:
        return built_in.config()
    if Path(spec.base).exists() and not (Path(spec.base) / "config.json").is_file():
        raise UserError(f"{spec.base} is not a model folder (no config.json); for an earlier run, name its model/")
    named = moved = ""
    if spec.base != spec.model and not spec.base_model:
        named = f", which {spec.model}/adapter_config.json names"
        moved = "; if it has moved, give --base-model with its new folder"
    if spec.base.startswith(("/", ".")) and not Path(spec.base).exists():  # no name on the Hub begins so
        raise UserError(f"cannot load the model {spec.base!r}{named} (there is no such folder); check the path{moved}")
    hub.fetch_optional(spec.base, "config.json", spec.revision(spec.base))
    try:
        config = transformers.AutoConfig.from_pretrained(
            spec.base, trust_remote_code=spec.trust_remote_code, revision=spec.revision(spec.base)
        )
    except (OSError, ValueError) as error:
        if "trust_remote_code" in str(error):
            raise UserError(
                f"{spec.model} needs to run its own code; add --trust-remote-code if you trust it"
            ) from None
        raise UserError(
            f"cannot load the model {spec.base!r}{named} ({first_line(error)}); check its spelling, the network, "
            f"and `hf auth login` if it is gated{moved}"
        ) from None
    own_code = spec.trust_remote_code and "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    known = own_code or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or has_tower(config)
    if config.is_encoder_decoder or not known:
        raise UserError(f"{spec.model} ({config.model_type}) is not a causal language model; choose one like gpt2")
    if (method := quantization(config)) and not spec.from_scratch:
        if method not in ("4bit", *UNPACKED):
            raise UserError(
                f"{spec.model} is already quantized, by {method}; name the original, with --lora 16 --quantize 4bit"
            )
        if not spec.lora:
            raise UserError(f"{spec.model} is already quantized, so only adapters can be trained on it; add --lora 16")
    return config


def quantization(config: Any) -> str | None:
    """Name the method by which the model's files are quantized, if they are. `4bit` is that of bitsandbytes."""
    if not (settings := getattr(config, "quantization_config", None)):
        return None
    return "4bit" if settings.get("load_in_4bit") else settings.get("quant_method", "8 bits")


def has_tower(config: Any) -> bool:
    """Tell whether the language model is inside a multimodal one, beside a vision or audio tower."""
    return config.get_text_config() is not config and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def sets_tower_aside(spec: ModelSpec, config: Any, derived: Derived) -> bool:
    """Tell whether the run trains without the model's vision or audio tower, which the export then puts back."""
    return has_tower(config) and derived.rules > 1 and not spec.from_scratch


def auto_class(spec: ModelSpec, config: Any, derived: Derived) -> Any:
    """Choose the class that the base was published with, so that an adapter's layers get the same names."""
    if not sets_tower_aside(spec, config, derived):
        return transformers.AutoModelForCausalLM
    # The export dequantizes a quantized tower, and needs the tower's real layers for that.
    return transformers.AutoModelForImageTextToText if quantization(config) in UNPACKED else _without_timm(config)


class EmptyTower(transformers.PreTrainedModel):
    _supports_sdpa = True

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.post_init()


def _without_timm(config: Any) -> Any:
    """Give an auto class that works without timm, even if the vision tower comes from there, as Gemma 3n's does.

    Text never passes through the tower, so an empty one takes its place. The export copies its weights as they are.
    """
    inner = (getattr(config, name, None) for name in config.sub_configs)
    kinds = [type(each) for each in inner if each and MODEL_MAPPING_NAMES.get(each.model_type) == "TimmWrapperModel"]
    if not kinds or transformers.utils.is_timm_available():
        return transformers.AutoModelForImageTextToText

    def emptied() -> AbstractContextManager[Any]:
        """AutoModel.register would last for the whole process, and so empty the towers of a script's own models."""
        return mock.patch.dict(transformers.MODEL_MAPPING._extra_content, dict.fromkeys(kinds, EmptyTower))

    class WithoutTimm(transformers.AutoModelForImageTextToText):
        @classmethod
        def from_config(cls, *args: Any, **options: Any) -> Any:
            with emptied():
                return super().from_config(*args, **options)

        @classmethod
        def from_pretrained(cls, *args: Any, **options: Any) -> Any:
            with emptied():
                return super().from_pretrained(*args, **options)

    return WithoutTimm


def context(config: Any) -> int | None:
    text = config.get_text_config()
    limit = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
    return limit if limit and limit > 0 else None


def width(config: Any) -> int:
    return int(getattr(config.get_text_config(), "hidden_size", 768))


def options(spec: ModelSpec, config: Any) -> dict[str, Any]:
    """Give the arguments for building the model. The default, SDPA, would silently drop Gemma 2's attention cap."""
    capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    return {"trust_remote_code": spec.trust_remote_code} | ({"attn_implementation": "eager"} if capped else {})


def configure(spec: ModelSpec, config: Any, tokenizer: Any) -> Any:
    """Copy the config, and give the copy this run's dropout, size and vocabulary."""
    if spec.from_scratch and has_tower(config) and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        config = config.get_text_config()
    config = copy.deepcopy(config)
    text = config.get_text_config()
    for name, value in list(vars(text).items()):
        if type(value) in (int, float) and name.endswith(("dropout", "pdrop", "dropout_prob", "dropout_rate")):
            setattr(text, name, spec.dropout)
        elif name == "layerdrop":
            text.layerdrop = 0.0
    if spec.from_scratch:
        vars(config).pop("quantization_config", None)
        _resize(spec, text)
        if spec.mlp_width:
            _resize_mlp(spec, text)
        if spec.model == BUILT_IN:
            text.rope_parameters["rope_theta"] = built_in.ROPE_BASE * spec.seq_len
        if (spec.tokenizer or spec.add_tokens) and tokenizer is not None:
            text.vocab_size = max(tokenizer.get_vocab().values()) + 1
            text.bos_token_id, text.eos_token_id = tokenizer.bos_token_id, tokenizer.eos_token_id
            text.pad_token_id = None
    return config


def _resize(spec: ModelSpec, text: Any) -> None:
    if hasattr(text, "max_position_embeddings"):
        text.max_position_embeddings = spec.seq_len
    if not (spec.layers or spec.heads or spec.width):
        return
    if not all(hasattr(text, name) for name in ("num_hidden_layers", "num_attention_heads", "hidden_size")):
        raise UserError(f"cannot resize a {text.model_type} model; edit a copy of its config.json, or use --model gpt2")
    if spec.layers:
        text.num_hidden_layers = spec.layers
        if kinds := vars(text).get("layer_types"):
            text.layer_types = (kinds * spec.layers)[: spec.layers]
    if spec.heads or spec.width:
        size = spec.width or text.hidden_size
        heads = spec.heads or max(1, size // 64)
        rotary = getattr(text, "rope_parameters", None)  # rotates pairs, so a head's width must be even
        if size % (heads * (2 if rotary else 1)):
            kind = "even heads" if rotary else "heads"
            raise UserError(f"a width of {size} does not divide into {heads} {kind}; change --width or --heads")
        for name in MLP_WIDTH:
            if isinstance(vars(text).get(name), int):
                setattr(text, name, 8 * max(1, round(getattr(text, name) * size / text.hidden_size / 8)))
        text.hidden_size, text.num_attention_heads = size, heads
        follow = {"num_key_value_heads": heads, "head_dim": size // heads, "query_pre_attn_scalar": size // heads}
        follow["word_embed_proj_dim"] = size
        for name in follow.keys() & vars(text).keys():
            setattr(text, name, follow[name])


def _resize_mlp(spec: ModelSpec, text: Any) -> None:
    names = vars(text).keys() & MLP_WIDTH
    if not names:
        flag = "--size" if spec.size else "--mlp-width"
        raise UserError(f"the MLP of a {text.model_type} model has no setting for its width; drop {flag} or --model")
    for name in names:
        setattr(text, name, spec.mlp_width)
