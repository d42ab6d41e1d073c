"""The models and the data files that the benchmarks make, and the same tokens as ready rows for the peers.

python bench/inputs.py FOLDER DEVICE SEQ_LEN       those of bench/gpu.py
"""

import csv
import json
import random
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers
from common import Options, write_json
from shapes import ROWS, SHAPES, write_config

from corpus import Corpus
from reading.sources import DEMO, Source, demo_text, find
from tokenizing.chat import ChatEncoder
from tokenizing.template import SIMPLE_TEMPLATE
from tokenizing.tokenizer import from_json, train_tokenizer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOY = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
TOY_LLAMA = TOY | {"intermediate_size": 128, "num_key_value_heads": 1, "head_dim": 32}
LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_key_value_heads": 8}
LLAMA_1B["tie_word_embeddings"] = True
NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}  # GPT-2's config has some
ROLES = {"system": "system", "human": "user", "gpt": "assistant"}  # from ShareGPT's names
Row = dict[str, list[int]]  # `input_ids`, and `labels` with -100 for a token that is no target

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def demo_tokenizer(size: int) -> Any:
    """Train a tokenizer on the demo's text, which needs no network and owes nothing to a benchmark's data."""
    tokenizer = from_json(train_tokenizer(f"bpe:{size}", [Corpus([Source(DEMO, "demo")])]))
    tokenizer.chat_template = SIMPLE_TEMPLATE
    return tokenizer


def random_model(folder: Path, config: Any, tokenizer: Any, dtype: str = "float32") -> Path:
    transformers.set_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def model(options: Options, name: str) -> Path:
    """Name a model on the Hub. At toy size, give a small random one of its kind with its tokenizer."""
    if not options.toy:
        return Path(name)
    config = transformers.AutoConfig.from_pretrained(name, **TOY if name == "gpt2" else TOY_LLAMA)
    return random_model(options.work / Path(name).name, config, transformers.AutoTokenizer.from_pretrained(name))


def copy_model(source: Path, folder: Path, tokenizer: Any) -> Path:
    """Save a model in fp32 and without dropout, so that every side loads the same."""
    quiet = NO_DROPOUT if source.name == "gpt2" else {}
    transformers.AutoModelForCausalLM.from_pretrained(source, dtype="float32", **quiet).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def write_lines(path: Path, records: Iterable[Any]) -> Path:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def chat(question: str, answer: str, system: str = "") -> dict[str, Any]:
    turns = [("system", system)] * bool(system) + [("user", question), ("assistant", answer)]
    return {"messages": [{"role": role, "content": content} for role, content in turns]}


def messages(turns: list[dict[str, str]]) -> list[dict[str, str]]:
    return [{"role": ROLES[turn["from"]], "content": turn["value"]} for turn in turns]


def banking(options: Options) -> list[tuple[str, str]]:
    """Read Banking77's queries, each with its category."""
    with open(options.file("banking77_train.csv"), newline="", encoding="utf-8") as file:
        return [(row["text"], row["category"]) for row in csv.DictReader(file)]


def chat_rows(path: Path, tokenizer: Any, seq_len: int) -> list[Row]:
    """Encode a file of conversations as hometrain does, so that every side has the same tokens and targets."""
    encoder = ChatEncoder(tokenizer, seq_len)
    chats: list[Any] = [document for _, document in Corpus(find([str(path)])[0]).documents()]
    encoded = map(encoder.encode, chats)
    return [
        {"input_ids": ids.tolist(), "labels": (ids * taught - 100 * ~taught).tolist()} for ids, taught, _ in encoded
    ]


def write_text(path: Path, text: str, tokenizer: Any, seq_len: int) -> Path:
    """Write a text for hometrain, and beside it the peers' rows."""
    path.write_text(text, encoding="utf-8")
    ids = tokenizer.encode(text)
    rows = [ids[start : start + seq_len] for start in range(0, len(ids) - seq_len, seq_len)]
    write_json(Path(f"{path}.rows"), [{"input_ids": row, "labels": row} for row in rows])
    return path


def write_chats(path: Path, records: Iterable[Any], tokenizer: Any, seq_len: int) -> Path:
    """Write the conversations that fit in a row, since hometrain cuts none, and beside them the peers' rows."""
    rows = chat_rows(write_lines(path, records := list(records)), tokenizer, 2**20)
    fitting = [record for record, row in zip(records, rows, strict=True) if len(row["input_ids"]) <= seq_len + 1]
    write_json(Path(f"{path}.rows"), chat_rows(write_lines(path, fitting), tokenizer, seq_len))
    return path


def ascii_demo() -> str:
    """Give the demo's text in ASCII, which hometrain reads without chardet."""
    return demo_text().encode("ascii", "ignore").decode()


def chats_cut_from(text: str, count: int, seq_len: int) -> list[Any]:
    """Cut conversations whose lengths are as skewed as people's, and of which a fifth is the prompt."""
    rng, chats = random.Random(0), []
    for _ in range(count):
        start, fifth = rng.randrange(len(text) - 20_000), 4 + min(seq_len // 2, int(rng.expovariate(6 / seq_len)))
        chats.append(chat("Q" + text[start : start + fifth], "A" + text[start + fifth :][: 4 * fifth]))
    return chats


def zero_model(folder: Path, tokenizer: Any) -> None:
    """Give a config.json its weights as a file with holes, which takes no disk and no time."""
    with torch.device("meta"):
        lm = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    places, end = dict[str, Any](), 0
    for name, p in lm.named_parameters():
        places[name] = {"dtype": "BF16", "shape": list(p.shape), "data_offsets": [end, end := end + 2 * p.numel()]}
    header = json.dumps(places).encode()
    header += b" " * (-len(header) % 8)
    with open(folder / "model.safetensors", "wb") as file:
        start = file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(start + end)
        # The end token's vectors are not zero, or LoRA would take it for a token that was never learnt, and train it.
        for name in filter(places.get, ("model.embed_tokens.weight", "lm_head.weight")):
            file.seek(start + places[name]["data_offsets"][0] + 2 * tokenizer.eos_token_id * lm.config.hidden_size)
            file.write(b"\x80\x3f")
    tokenizer.save_pretrained(folder)


def write_for_gpu(work: Path, device: str, seq_len: int) -> None:
    """Write random models, large ones of zeros, the demo's text, and conversations that are cut from it."""
    text, tokenizer, toy = ascii_demo(), demo_tokenizer(2000), device == "cpu"
    small_gpt2, small = (sizes | {"vocab_size": 2000} if toy else {} for sizes in (TOY, TOY_LLAMA))
    models: dict[str, Any] = {"gpt2": NO_DROPOUT | small_gpt2, "llama": LLAMA_1B | small}
    for family, sizes in models.items():
        with torch.device(device):  # A GPU draws a billion numbers at once.
            random_model(work / family, transformers.AutoConfig.for_model(family, **sizes), tokenizer, "bfloat16")
    for name in {name for name, _ in ROWS}:
        experts = {"num_experts": 8, "moe_intermediate_size": 64} if toy and "num_experts" in SHAPES[name] else {}
        zero_model(write_config(name, work, **{"num_hidden_layers": 4} | small | experts), tokenizer)
    write_text(work / "text.txt", text * (1 if toy else 4), tokenizer, seq_len)
    write_chats(work / "chats.jsonl", chats_cut_from(text, 512, seq_len), tokenizer, seq_len)
    lines = [line[:seq_len] for line in text.splitlines() if len(line) > 40][:64]
    write_lines(work / "prompts.jsonl", [{"prompt": [{"role": "user", "content": x}], "answer": "the"} for x in lines])


if __name__ == "__main__":
    write_for_gpu(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
