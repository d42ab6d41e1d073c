"""Tiny models, a tokenizer and some text, made here so that no test needs the network."""

import random

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

WORDS = "the a cat dog bird sees likes chases finds red small old happy garden river and then because it was".split()  # noqa: SIM905
SIZE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 128}
LLAMA = SIZE | {"intermediate_size": 64, "num_key_value_heads": 2}
FAMILIES = {
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 128},
    "llama": LLAMA,
    "qwen2": LLAMA | {"tie_word_embeddings": True},
    "qwen3": LLAMA | {"head_dim": 8},
    "gpt_neox": SIZE | {"intermediate_size": 64},
    # Caps this low change the loss, so forgetting one fails the tests.
    "gemma2": LLAMA
    | {"head_dim": 8, "final_logit_softcapping": 1.0, "attn_logit_softcapping": 0.02, "sliding_window": 8},
    "granite": LLAMA | {"logits_scaling": 4.0},
    "cohere": LLAMA,
    "phi": LLAMA,  # its head has a bias
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "mixtral": LLAMA | {"num_local_experts": 4},
    "gpt_oss": LLAMA | {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8, "sliding_window": 8},
    "bert": SIZE | {"intermediate_size": 64},
    "qwen3_moe": LLAMA | {"head_dim": 8, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
HYBRIDS = {
    "qwen3_5_text": LLAMA
    | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 8}
    | {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
    | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}},
    "lfm2": LLAMA | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
    "granitemoehybrid": LLAMA
    | MAMBA
    | {"layer_types": ["mamba", "attention"], "num_local_experts": 0, "shared_intermediate_size": 32},
    "nemotron_h": {name: value for name, value in LLAMA.items() if name != "num_hidden_layers"}
    | {"layers_block_type": ["mamba", "attention", "mlp"], "head_dim": 8, "n_groups": 1}
    | {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 8, "chunk_size": 16},
    "falcon_h1": LLAMA | MAMBA | {"mamba_d_ssm": 64, "head_dim": 8},
}


def text(sentences, seed=0):
    rng = random.Random(seed)
    return "".join(" ".join(rng.choices(WORDS, k=rng.randint(3, 9))) + ".\n" for _ in range(sentences))


def chats(count, seed=0):
    rng = random.Random(seed)
    turns = [["user", "assistant"] * rng.choice([1, 1, 2]) for _ in range(count)]
    return [
        {"messages": [{"role": role, "content": text(rng.choice([1, 1, 3]), rng.random()).strip()} for role in roles]}
        for roles in turns
    ]


def tokenizer():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=333,
        special_tokens=["<|endoftext|>", "<|start|>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([text(200), "User Assistant\n\n    "], trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>")


def byte_tokenizer(template=None, adds_bos=False):
    """For the templates in tests/cases."""
    backend = Tokenizer(models.BPE({byte: i for i, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens([f"<|{name}|>" for name in ("bos", "eos", "open", "close", "pause", "result", "resume")])
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing("<|bos|> $A", special_tokens=[("<|bos|>", 256)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<|bos|>", eos_token="<|eos|>", chat_template=template
    )


def save(family, folder, seed=0, **changes):
    common = {"vocab_size": 333, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None, "initializer_range": 0.1}
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **common | (FAMILIES | HYBRIDS)[family] | changes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


TEXT = (
    LLAMA
    | {"pad_token_id": 1}
    | {"vocab_size": 333, "head_dim": 8, "bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.1}
)
EYE = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}
QWEN_EYE = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
KINDS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}
LINEAR = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8, "linear_value_head_dim": 8}
TOWERS = {  # the text model's settings, and the tower's
    "mistral3": ({"model_type": "mistral"}, EYE | {"model_type": "pixtral", "head_dim": 8, "image_size": 8}),
    "qwen3_vl": ({"rope_parameters": ROPE}, QWEN_EYE | {"deepstack_visual_indexes": [0]}),
    "qwen3_5": (LINEAR | {"rope_parameters": ROPE, "linear_num_key_heads": 2, "linear_num_value_heads": 2}, QWEN_EYE),
    "gemma3": (KINDS, EYE | {"image_size": 64}),
    "gemma4": (
        KINDS | {"global_head_dim": 8, "vocab_size_per_layer_input": 333, "hidden_size_per_layer_input": 4},
        EYE | {"head_dim": 8, "num_key_value_heads": 2, "position_embedding_size": 16},
    ),
}


def save_with_tower(family, folder):
    text, vision = TOWERS[family]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, text_config=TEXT | text, vision_config=dict(vision))
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder
