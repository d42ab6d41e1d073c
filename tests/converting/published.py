"""Tiny models shaped like the published ones, each with its family's kind of tokenizer."""

import functools
import json
import sys
from pathlib import Path

import tiny
import torch
import transformers
from harness import CASES
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

ENGLISH = "It's 2026: the cat's 12345 birds  chase\ta dog.\n\n    I'LL go (then)...\r\n" + tiny.text(3)
JAPANESE = "親譲りの無鉄砲で小供の時から損ばかりしている。\n　「１２３」、猫が12匹います🐈。"
LESSON = [tiny.text(60), *[ENGLISH, JAPANESE[:-8]] * 9]  # so some of the Japanese is new
TURNS = (CASES / "templates" / "turns.jinja").read_text()
OF_TRL = {file.stem: file for file in Path(sys.prefix, "templates/trl/chat_templates").glob("*.jinja")}
MARKERS = ["<|open|>", "<|close|>"]
LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN_WORDS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN3_5_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def learn(cutter, alphabet=()):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = cutter
    backend.train_from_iterator(LESSON, trainers.BpeTrainer(vocab_size=450, initial_alphabet=list(alphabet)))
    model = json.loads(backend.to_str())["model"]
    return list(model["vocab"]), [tuple(pair) for pair in model["merges"]]


def numbered(tokens):
    return {token: number for number, token in enumerate(tokens)}


def byte_level():
    """Its merges cross words and digits, so a text that is cut by the wrong rule gets other tokens."""
    tokens, merges = learn(pre_tokenizers.ByteLevel(False, use_regex=False), pre_tokenizers.ByteLevel.alphabet())
    return {"vocab": numbered([*tokens, "<|endoftext|>"]), "merges": merges}


def pieces(*special):
    tokens, merges = learn(pre_tokenizers.Metaspace(split=False))
    return {"vocab": numbered([*special, *(f"<0x{byte:02X}>" for byte in range(256)), *tokens]), "merges": merges}


def own_rules(*cuts, bos=False, **options):
    backend = Tokenizer(models.BPE(**byte_level(), **options))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(list(cuts)), decoders.ByteLevel()
    backend.add_special_tokens(["<|bos|>"])
    if bos:
        opening = [("<|bos|>", backend.token_to_id("<|bos|>"))]
        backend.post_processor = processors.TemplateProcessing("<|bos|> $A", special_tokens=opening)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<|bos|>", eos_token="<|endoftext|>"
    )


def llama3():
    return cut_by(LLAMA3_WORDS, bos=True, ignore_merges=True)


def cut_by(pattern, **options):
    cuts = pre_tokenizers.Split(Regex(pattern), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)
    return own_rules(*cuts, **options)


def tekken():
    return cut_by(TEKKEN_WORDS, bos=True, ignore_merges=True)


def qwen3_5():
    return cut_by(QWEN3_5_WORDS)


def smollm():
    return own_rules(pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(False))


def llama2(**options):
    return transformers.LlamaTokenizer(**pieces("<unk>", "<s>", "</s>"), add_bos_token=True, **options)


def gemma():
    tokenizer = transformers.GemmaTokenizer(**pieces("<pad>", "<eos>", "<bos>", "<unk>", "<mask>"), add_bos_token=True)
    tokenizer.add_tokens([transformers.AddedToken(run, normalized=False) for run in ("\n\n", "▁▁")])
    return tokenizer


def qwen():
    return transformers.Qwen2Tokenizer(**byte_level())


def gpt2():
    return transformers.GPT2Tokenizer(**byte_level())


SIZE = tiny.LLAMA | {"hidden_size": 64, "max_position_embeddings": 512}
SCALED = {"factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 500.0}
LLAMA3_ROPE = SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = SCALED | {"rope_type": "yarn"}
GEMMA = SIZE | {"num_hidden_layers": 6, "head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8}
GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 14}
BOS_TURNS = "{{ bos_token }}" + TURNS
# Each is a family, its settings, a tokenizer and a chat template.
MODELS = {
    "gpt2": ("gpt2", tiny.FAMILIES["gpt2"] | {"n_positions": 512}, gpt2, None),
    "llama2": ("llama", SIZE | {"attention_bias": True, "mlp_bias": True}, llama2, None),
    "llama2-chat": ("llama", SIZE, llama2, "the chat" + TURNS),
    "llama2-legacy": ("llama", SIZE, lambda: llama2(legacy=True), BOS_TURNS),
    "llama3": ("llama", SIZE | {"rope_parameters": LLAMA3_ROPE, "head_dim": 32}, llama3, BOS_TURNS),
    "smollm": ("llama", SIZE | {"tie_word_embeddings": True}, smollm, TURNS),
    "qwen2": ("qwen2", SIZE | {"tie_word_embeddings": True, "rope_parameters": YARN}, qwen, TURNS),
    "qwen3": ("qwen3", SIZE | {"head_dim": 32}, qwen, TURNS),
    "gemma3": ("gemma3_text", GEMMA | {"query_pre_attn_scalar": 16, "final_logit_softcapping": 3.0}, gemma, BOS_TURNS),
    "gemma3-vision": ("gemma3", GEMMA | {"rope_parameters": GEMMA_ROPE}, gemma, BOS_TURNS),
    "gemma3-shallow": ("gemma3_text", GEMMA | {"num_hidden_layers": 2, "sliding_window": 512}, gemma, BOS_TURNS),
    "mistral": ("mistral", SIZE | {"sliding_window": 300}, llama2, BOS_TURNS),
    "mistral-nemo": ("mistral", SIZE | {"sliding_window": None, "head_dim": 32}, tekken, BOS_TURNS),
}
QWEN3_5 = SIZE | tiny.LINEAR | {"head_dim": 32, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
QWEN3_5 |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
QWEN3_5["rope_parameters"] = tiny.ROPE | {"partial_rotary_factor": 0.25, "mrope_interleaved": True}
FAST_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}  # far from any default
FOR_OLLAMA = {  # families that only Ollama's import converts
    "qwen3.5": ("qwen3_5_text", QWEN3_5, qwen3_5, TURNS),
    "qwen3.5-vision": ("qwen3_5", QWEN3_5 | {"tie_word_embeddings": True}, qwen3_5, TURNS),
    "lfm2": ("lfm2", SIZE | FAST_ROPE | {"layer_types": ["conv", "full_attention"]}, llama3, BOS_TURNS),
    "phi3": ("phi3", SIZE | FAST_ROPE | {"original_max_position_embeddings": 512}, llama2, BOS_TURNS),
}
EVERY = MODELS | FOR_OLLAMA


@functools.cache
def save(name, parent):
    """With added tokens and spare rows. Half are in bf16, and those in several files."""
    family, settings, make_tokenizer, template = EVERY[name]
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(MARKERS, special_tokens=True)
    tokenizer.add_tokens([transformers.AddedToken("<think>", normalized=False)])
    tokenizer.chat_template = template
    settings = settings | {"vocab_size": len(tokenizer) + 5, "initializer_range": 0.1, "pad_token_id": None}
    settings |= {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    if family == "gemma3_text":  # as in Gemma 3 1B, the last token has no row
        settings["vocab_size"] = len(tokenizer)
        tokenizer.add_tokens(["<image_soft_token>"], special_tokens=True)
    if family == "gemma3":
        settings = {"text_config": settings, "vision_config": TOWER}
    auto = transformers.AutoModelForCausalLM
    if family == "qwen3_5":
        settings = {"text_config": settings, "vision_config": tiny.QWEN_EYE | {"out_hidden_size": 64}}
        auto = transformers.AutoModelForImageTextToText
    torch.manual_seed(0)
    lm = auto.from_config(transformers.AutoConfig.for_model(family, **settings))
    for vector in (weight for weight in lm.parameters() if weight.ndim == 1):
        vector.data += 0.2 * torch.randn_like(vector)  # as they start, a forgotten one would change nothing
    for number, row in enumerate(lm.get_output_embeddings().weight.data):
        if not tokenizer.decode([number], skip_special_tokens=True).strip().isalpha():
            row *= 0.2  # so that a reply goes on, and in whole letters: the servers refuse half of one
    small = list(EVERY).index(name) % 2
    lm.to(torch.bfloat16 if small else torch.float32).save_pretrained(
        parent / name, max_shard_size="100KB" if small else "1GB"
    )
    tokenizer.save_pretrained(parent / name)
    if name == "gpt2":  # as published, it names no special token
        (parent / name / "tokenizer_config.json").write_text('{"model_max_length": 512}')
    return parent / name, tokenizer


def template(name):
    return (CASES / "templates" / f"{name}.jinja").read_text()


def chatty(jinja):
    """Qwen's kind, with ChatML's markers and the think tags."""
    tokenizer = qwen()
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.add_tokens([transformers.AddedToken(tag, normalized=False) for tag in ("<think>", "</think>")])
    tokenizer.eos_token, tokenizer.chat_template = "<|im_end|>", jinja
    return tokenizer


def sentencepiece_file(folder, kind, **options):
    """A folder with only a tokenizer.model, under the label that most such folders have."""
    import sentencepiece

    folder.mkdir(exist_ok=True)
    with open(folder / "tokenizer.model", "wb") as file:
        settings = {"model_type": kind, "vocab_size": 400, "hard_vocab_limit": False, "byte_fallback": True} | options
        lines = iter("\n".join([*LESSON, JAPANESE]).splitlines())
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_writer=file, minloglevel=2, **settings)
    special = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(special | {"tokenizer_class": "LlamaTokenizer"}))
    return sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))


def unigram():
    """With LLM-jp's rules: a space in front of each text, and bytes for what has no piece."""
    words = ["おはよう", "ございます", "の", "猫が", "the", "▁the", "▁cat", "User"]
    letters = sorted(set("".join(words) + ENGLISH + JAPANESE) - set(" \r\n\t"))
    pieces = [(token, 0.0) for token in ("<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)))]
    pieces += [(word, -2.0) for word in words] + [(letter, -9.0) for letter in letters if letter not in words]
    backend = Tokenizer(models.Unigram(pieces, 0, byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Replace(Regex(old), "▁") for old in (r"(?<!\n)^", " ")])
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="<unk>", bos_token="<s>", eos_token="</s>"
    )


def blank(folder, family, tokenizer=None, **changes):
    """A model that has yet to learn. Without a tokenizer it takes the one that the folder has."""
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    ids = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id if tokenizer else 2, "pad_token_id": None}
    size = {"vocab_size": len(tokenizer) if tokenizer else 400, "head_dim": 16}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZE | size | ids | changes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder
