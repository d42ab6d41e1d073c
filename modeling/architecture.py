"""A model's Hugging Face config: loaded, checked, and resized for --from-scratch. No weights are loaded here."""

import copy
import hashlib
import json
from pathlib import Path
from typing import Any

import transformers
from transformers.utils import cached_file

from config import Config
from errors import UserError, first_line
from modeling import built_in, towers
from modeling.derived import Derived
from reading.contradictions import BUILT_IN
from system import checksums, hub

UNPACKED = ("fp8", "mxfp4")  # the ways of quantizing that transformers can undo as it reads
MLP_WIDTH = ("intermediate_size", "n_inner", "ffn_dim")  # its names in the families' configs


def load_config(cfg: Config) -> Any:
    transformers.logging.set_verbosity_error()
    if cfg.model == BUILT_IN:
        return built_in.config()
    if Path(cfg.base).exists() and not (Path(cfg.base) / "config.json").is_file():
        raise UserError(f"{cfg.base} is not a model folder (no config.json); for an earlier run, name its model/")
    named = f", which {cfg.model}/adapter_config.json names" if cfg.base != cfg.model and not cfg.base_model else ""
    moved = "; if it has moved, give --base-model with its new folder" * bool(named)
    if cfg.base.startswith(("/", ".")) and not Path(cfg.base).exists():  # no name on the Hub begins so
        raise UserError(f"cannot load the model {cfg.base!r}{named} (there is no such folder); check the path{moved}")
    hub.fetch_optional(cfg.base, "config.json", cfg.revision(cfg.base))
    try:
        config = transformers.AutoConfig.from_pretrained(
            cfg.base, trust_remote_code=cfg.trust_remote_code, revision=cfg.revision(cfg.base)
        )
    except (OSError, ValueError) as error:
        if "trust_remote_code" in str(error):
            raise UserError(f"{cfg.model} needs to run its own code; add --trust-remote-code if you trust it") from None
        raise UserError(
            f"cannot load the model {cfg.base!r}{named} ({first_line(error)}); check its spelling, the network, "
            f"and `hf auth login` if it is gated{moved}"
        ) from None
    own_code = cfg.trust_remote_code and "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    known = own_code or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or has_tower(config)
    if config.is_encoder_decoder or not known:
        raise UserError(f"{cfg.model} ({config.model_type}) is not a causal language model; choose one like gpt2")
    if (method := quantization(config)) and not cfg.from_scratch:
        if method not in ("4bit", *UNPACKED):
            raise UserError(
                f"{cfg.model} is already quantized, by {method}; name the original, with --lora 16 --quantize 4bit"
            )
        if not cfg.lora:
            raise UserError(f"{cfg.model} is already quantized, so only adapters can be trained on it; add --lora 16")
    return config


def quantization(config: Any) -> str | None:
    """How the weights in the model's files are quantized, if they are. `4bit` is that of bitsandbytes."""
    settings = getattr(config, "quantization_config", None)
    return ("4bit" if settings.get("load_in_4bit") else settings.get("quant_method", "8 bits")) if settings else None


def has_tower(config: Any) -> bool:
    """Is it a text model inside one that also sees or hears?"""
    return config.get_text_config() is not config and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def sets_tower_aside(cfg: Config, config: Any, derived: Derived) -> bool:
    return has_tower(config) and derived.rules > 1 and not cfg.from_scratch


def auto_class(cfg: Config, config: Any, derived: Derived) -> Any:
    """The class that the base names, so that an adapter's layers have the names that they have there."""
    if not sets_tower_aside(cfg, config, derived):
        return transformers.AutoModelForCausalLM
    # The export unpacks a quantized tower, which takes its layers.
    return transformers.AutoModelForImageTextToText if quantization(config) in UNPACKED else towers.auto_class(config)


def context(config: Any) -> int | None:
    text = config.get_text_config()
    limit = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
    return limit if limit and limit > 0 else None


def width(config: Any) -> int:
    return int(getattr(config.get_text_config(), "hidden_size", 768))


def attention(config: Any) -> dict[str, Any]:
    """Arguments for building the model. SDPA is the default, but would silently drop Gemma 2's attention cap."""
    capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    return {"attn_implementation": "eager"} if capped else {}


def options(cfg: Config, config: Any) -> dict[str, Any]:
    return {"trust_remote_code": cfg.trust_remote_code, **attention(config)}


def configure(cfg: Config, config: Any, tokenizer: Any) -> Any:
    """A copy of the config with this run's dropout, size and vocabulary."""
    if cfg.from_scratch and has_tower(config) and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        config = config.get_text_config()
    config = copy.deepcopy(config)
    text = config.get_text_config()
    for name, value in list(vars(text).items()):
        if type(value) in (int, float) and name.endswith(("dropout", "pdrop", "dropout_prob", "dropout_rate")):
            setattr(text, name, cfg.dropout)
        elif name == "layerdrop":
            text.layerdrop = 0.0
    if cfg.from_scratch:
        vars(config).pop("quantization_config", None)
        resize(cfg, text)
        _resize_mlp(cfg, text)
        if cfg.model == BUILT_IN:
            text.rope_parameters["rope_theta"] = built_in.ROPE_BASE * cfg.seq_len
        if (cfg.tokenizer or cfg.add_tokens) and tokenizer is not None:
            text.vocab_size = max(tokenizer.get_vocab().values()) + 1
            text.bos_token_id, text.eos_token_id = tokenizer.bos_token_id, tokenizer.eos_token_id
            text.pad_token_id = None
    return config


def resize(cfg: Config, text: Any) -> None:
    if hasattr(text, "max_position_embeddings"):
        text.max_position_embeddings = cfg.seq_len
    if not (cfg.layers or cfg.heads or cfg.width):
        return
    if not all(hasattr(text, name) for name in ("num_hidden_layers", "num_attention_heads", "hidden_size")):
        raise UserError(f"cannot resize a {text.model_type} model; edit a copy of its config.json, or use --model gpt2")
    if cfg.layers:
        text.num_hidden_layers = cfg.layers
        if kinds := vars(text).get("layer_types"):
            text.layer_types = (kinds * cfg.layers)[: cfg.layers]
    if cfg.heads or cfg.width:
        size = cfg.width or text.hidden_size
        heads = cfg.heads or max(1, size // 64)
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


def _resize_mlp(cfg: Config, text: Any) -> None:
    names = vars(text).keys() & MLP_WIDTH if cfg.mlp_width else set()
    if cfg.mlp_width and not names:
        flag = "--size" if cfg.size else "--mlp-width"
        raise UserError(f"the MLP of a {text.model_type} model has no width of its own; drop {flag}, or --model")
    for name in names:
        setattr(text, name, cfg.mlp_width)


def fingerprint(cfg: Config) -> str:
    """Identifies --model by its files, so that a moved folder or another name for it is the same model."""
    if cfg.model == BUILT_IN:
        return hashlib.sha256(BUILT_IN.encode()).hexdigest()
    file = Path(cached_file(cfg.base, "config.json", revision=cfg.revision(cfg.base)) or "")
    settings = json.loads(file.read_text(encoding="utf-8"))
    facts = [{k: v for k, v in settings.items() if k not in ("transformers_version", "_name_or_path")}]
    weights = sorted(file.parent.glob("model*.safetensors")) or sorted(file.parent.glob("pytorch_model*.bin"))
    if cfg.base != cfg.model:
        weights += sorted(Path(cfg.model).glob("adapter_model.*"))
    digests = [] if cfg.from_scratch else [checksums.remembered_sha256(path) for path in weights]
    return hashlib.sha256(json.dumps(facts + digests, sort_keys=True).encode()).hexdigest()
