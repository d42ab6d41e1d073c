"""How llama.cpp wants each family: the settings that describe it, and the weights that it lays out otherwise."""

import math
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from converting.source import Unsupported
from errors import UserError

# transformers' name for a family, and llama.cpp's.
ARCHITECTURES = {name: name for name in ("llama", "qwen2", "qwen3", "gemma3", "gpt2")}
ARCHITECTURES |= {"gemma3_text": "gemma3", "mistral": "llama"}
TANH_GELU = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")
NO_BIAS, SILU = {"attention_bias": (False,)}, {"hidden_act": ("silu",)}
# What llama.cpp takes for granted. With any other value it would run, and answer wrongly.
ASSUMED: dict[str, dict[str, tuple[Any, ...]]] = {
    "llama": {**SILU},
    "qwen2": {**SILU},
    "qwen3": {**SILU, **NO_BIAS},
    "gemma3": {"hidden_activation": TANH_GELU, "use_bidirectional_attention": (False, None), **NO_BIAS},
    "gpt2": {
        "activation_function": TANH_GELU,
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
    },
}
GEMMA_PERIOD, GEMMA_27B_LAYERS = 6, 62


def head_size(text: Any) -> int:
    return int(getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads)


def settings(architecture: str, text: Any) -> dict[str, Any]:
    """The GGUF metadata for a text model's config. An int and a float are stored differently, so the types matter."""
    for name, values in ASSUMED[architecture].items():
        if getattr(text, name) not in values:
            raise Unsupported(f"a {architecture} model with {name} = {getattr(text, name)}")
    for number, kind in enumerate(getattr(text, "layer_types", None) or [], 1):
        if (kind == "sliding_attention") != (architecture == "gemma3" and number % GEMMA_PERIOD != 0):
            raise Unsupported(f"a {architecture} model with {kind} in layer {number}")
    if architecture == "qwen2" and head_size(text) * text.num_attention_heads != text.hidden_size:
        raise Unsupported(f"a qwen2 model with head_dim = {head_size(text)}")
    found = {
        "context_length": text.max_position_embeddings,
        "embedding_length": text.hidden_size,
        "block_count": text.num_hidden_layers,
        "attention.head_count": text.num_attention_heads,
    }
    if text.model_type == "mistral" and text.sliding_window:
        # llama.cpp's Llama has no window. In a context that fits the window, that changes nothing.
        found["context_length"] = min(text.sliding_window, text.max_position_embeddings)
    if architecture == "gpt2":
        found["feed_forward_length"] = text.n_inner or 4 * text.hidden_size
        found["attention.layer_norm_epsilon"] = float(text.layer_norm_epsilon)
    else:
        found["feed_forward_length"] = text.intermediate_size
        found["attention.head_count_kv"] = text.num_key_value_heads
        found["attention.layer_norm_rms_epsilon"] = float(text.rms_norm_eps)
        found |= dict.fromkeys(("attention.key_length", "attention.value_length"), head_size(text))
        found |= gemma(text) if architecture == "gemma3" else rotation(architecture, text.rope_parameters)
    return {f"{architecture}.{key}": value for key, value in found.items()}


def rotation(architecture: str, rope: dict[str, Any]) -> dict[str, Any]:
    kind, found = rope["rope_type"], dict[str, Any]({"rope.freq_base": float(rope["rope_theta"])})
    usual = {"type", "rope_type", "rope_theta", "factor", "original_max_position_embeddings"}
    if kind == "default" or (kind, architecture) == ("llama3", "llama"):  # the second is a tensor: see extra_weights
        return found
    if kind not in ("linear", "yarn") or not rope.keys() <= usual or not rope.get("factor"):
        raise Unsupported(f"a {architecture} model with this {kind} scaling of positions")
    if kind == "yarn":
        found["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    return found | {"rope.scaling.type": kind, "rope.scaling.factor": float(rope["factor"])}


def gemma(text: Any) -> dict[str, Any]:
    local = text.rope_parameters["sliding_attention"]
    if local["rope_type"] != "default":
        raise Unsupported("a gemma3 model that scales positions in its sliding layers")
    found: dict[str, Any] = {"final_logit_softcapping": float(text.final_logit_softcapping or 0)}
    found |= dict.fromkeys(("rope.freq_base_swa", "rope.local.freq_base"), float(local["rope_theta"]))  # and Ollama's
    if text.num_hidden_layers >= GEMMA_PERIOD:
        found["attention.sliding_window"] = text.sliding_window
        return found | rotation("gemma3", text.rope_parameters["full_attention"])
    # llama.cpp crashes if every layer slides. A window that holds the whole context is the same as none.
    if text.sliding_window < text.max_position_embeddings:
        raise UserError(
            "llama.cpp cannot run a gemma3 model whose layers all slide; "
            f"train it with --layers {GEMMA_PERIOD} or more, or --seq-len {text.sliding_window} or less"
        )
    return found | rotation("gemma3", local)


def extra_weights(text: Any) -> dict[str, Tensor]:
    """Make the tensor by which Llama 3 divides each of RoPE's frequencies. Other families have none."""
    if getattr(text, "rope_parameters", {}).get("rope_type") != "llama3":
        return {}
    plain = text.rope_parameters["rope_theta"] ** -(torch.arange(0, head_size(text), 2) / head_size(text))
    return {"rope_freqs.weight": plain / ROPE_INIT_FUNCTIONS["llama3"](text)[0]}


def rearranged(architecture: str, text: Any, name: str, weight: Tensor) -> Tensor:
    """A weight in the layout that llama.cpp expects. `name` is llama.cpp's name for it."""
    layer = name.split(".")[-2]
    if architecture == "gpt2" and name.startswith("blk.") and weight.ndim == 2:
        return weight.T  # Conv1D is a Linear, transposed
    if architecture == "llama" and layer in ("attn_q", "attn_k"):
        # transformers rotates a head's first half against its second; llama.cpp rotates neighbours.
        return weight.unflatten(0, (-1, 2, head_size(text) // 2)).transpose(1, 2).flatten(0, 2)
    if architecture == "gemma3" and layer.endswith("norm"):
        # llama.cpp guesses the scale of attention from the model's size. The queries make up any difference.
        large = text.num_hidden_layers == GEMMA_27B_LAYERS
        guess = text.hidden_size // text.num_attention_heads if large else head_size(text)
        scale = math.sqrt(guess / text.query_pre_attn_scalar) if layer == "attn_q_norm" else 1
        return (1 + weight.float()) * scale  # Gemma stores a norm's distance from 1
    return weight
