"""The published shapes of some large models, as config.json files: enough to plan for them, or to fill at random."""

from pathlib import Path
from typing import Any

import transformers


def shape(kind: str, layers: int, width: int, inner: int, heads: tuple[int, int], **more: Any) -> dict[str, Any]:
    vocabulary, context = (128256, 8192) if kind == "llama" else (151936, 40960)
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": inner, "head_dim": 128}
    sizes |= {"num_attention_heads": heads[0], "num_key_value_heads": heads[1], "max_position_embeddings": context}
    return {"model_type": kind, "vocab_size": vocabulary, "dtype": "bfloat16", **sizes, **more}


EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
SHAPES = {
    "Qwen3-0.6B": shape("qwen3", 28, 1024, 3072, (16, 8), tie_word_embeddings=True),
    "Qwen3-1.7B": shape("qwen3", 28, 2048, 6144, (16, 8), tie_word_embeddings=True),
    "Qwen3-4B": shape("qwen3", 36, 2560, 9728, (32, 8), tie_word_embeddings=True),
    "Llama-3-8B": shape("llama", 32, 4096, 14336, (32, 8)),
    "Qwen3-14B": shape("qwen3", 40, 5120, 17408, (40, 8)),
    "Qwen3-30B-A3B": shape("qwen3_moe", 48, 2048, 6144, (32, 4), **EXPERTS),
    "Qwen3-32B": shape("qwen3", 64, 5120, 25600, (64, 8)),
    "Llama-3-70B": shape("llama", 80, 8192, 28672, (64, 8)),
}
QLORA = "--lora 16 --quantize 4bit"
ROWS = [  # the largest that common cards must hold, with --activation-checkpointing
    ("Qwen3-32B", f"{QLORA} --pipeline 2 --seq-len 2048"),
    ("Qwen3-30B-A3B", f"{QLORA} --pipeline 2 --seq-len 2048"),
    ("Llama-3-70B", "--lora 8 --quantize 4bit --pipeline 2 --seq-len 512"),
    ("Llama-3-70B", f"{QLORA} --shard model --offload --seq-len 1024"),
    ("Llama-3-8B", f"{QLORA} --seq-len 8192"),
    ("Qwen3-4B", "--lean --pipeline 2 --seq-len 1024"),
]
STREAMED = [  # these fit in 32 GB of host memory only with some of their blocks streamed
    ("Llama-3-70B", "24,12", "--lora 8 --quantize 4bit --seq-len 1024"),
    ("Llama-3-70B", "24", "--lora 8 --quantize 4bit --seq-len 1024"),
    ("Qwen3-32B", "12", "--lora 8 --quantize 4bit --seq-len 1024"),
    ("Qwen3-30B-A3B", "12", "--lora 8 --quantize 4bit --seq-len 1024"),
]


def write_config(name: str, parent: Path, **changes: Any) -> Path:
    transformers.AutoConfig.for_model(**SHAPES[name] | changes).save_pretrained(parent / name)
    return parent / name
