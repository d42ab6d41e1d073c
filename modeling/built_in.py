"""The architecture that --size chooses: Qwen3's, which llama.cpp runs, with no download and its own initialization.

Each block begins as the identity, and the embedding is large beside what the blocks will add to it.
"""

from typing import Any

import torch
import transformers

from config import ModelSpec
from flags.checks import BUILT_IN

DRAWN = 0.02  # the deviation with which transformers draws every matrix
EMBEDDING, INWARD, HEAD = 0.2, 0.56, 0.22  # the deviations wanted; the last two are divided by the root of the width
ROPE_BASE = 16.0  # times the context: rotations that are slower still would hardly turn within it


def config() -> Any:
    """Make the config, which architecture.configure then gives the run's sizes."""
    return transformers.AutoConfig.for_model(
        "qwen3",
        num_hidden_layers=12,
        hidden_size=768,
        intermediate_size=2048,
        num_attention_heads=12,
        num_key_value_heads=12,
        head_dim=64,
        max_position_embeddings=1024,
        initializer_range=DRAWN,
        tie_word_embeddings=False,
    )


@torch.no_grad()
def rescaled(spec: ModelSpec, lm: Any) -> Any:
    """Scale a new model's random weights to the deviations above, if it has the built-in architecture."""
    if spec.model == BUILT_IN:
        root = lm.config.hidden_size**0.5
        deviations = {"embed_tokens": EMBEDDING, "lm_head": HEAD / root, "o_proj": 0.0, "down_proj": 0.0}
        for name, p in lm.named_parameters():
            if p.ndim == 2:
                p *= deviations.get(name.split(".")[-2], INWARD / root) / DRAWN
    return lm
