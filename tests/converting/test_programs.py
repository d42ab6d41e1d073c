"""The real llama.cpp and Ollama against transformers."""

import json
import shlex
import subprocess

import gguf
import published
import pytest
import tiny
import torch
import transformers
from harness import words
from programs import (
    assert_same_reply,
    converted,
    greedy,
    llama_server,
    load,
    needs_llama_cpp,
    needs_ollama,
)
from published import ENGLISH, JAPANESE, MODELS, TURNS

from tokenizing.template import opening

pytestmark = pytest.mark.slow

LESSONS = {"Who are you?": "I am Tama, a cat.", "あなたは誰？": "猫の タマです。"}
CHAT = [
    {"role": role, "content": text}
    for role, text in [
        ("system", "Be brief."),
        ("user", JAPANESE[:20]),
        ("assistant", "the dog"),
        ("user", "a cat sees"),
    ]
]


@pytest.fixture(scope="module")
def shelf(tmp_path_factory):
    return tmp_path_factory.mktemp("published")


def ids_of(tokenizer, prompt):
    """As in training: a text has any BOS in front, and a conversation has what its template writes."""
    if isinstance(prompt, str):
        return opening(tokenizer) + tokenizer.encode(prompt, add_special_tokens=False)
    text = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
    return tokenizer.encode(text, add_special_tokens=False)


@needs_llama_cpp
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.long(but_every=3)
def test_llama_cpp_has_the_same_tokens_and_the_same_reply(name, shelf):
    folder, tokenizer = published.save(name, shelf)
    text = f"{ENGLISH}<think>{JAPANESE}"
    prompt = [*CHAT[:3], {"role": "user", "content": text}] if tokenizer.chat_template else ENGLISH + JAPANESE
    ids = ids_of(tokenizer, prompt)
    with llama_server(converted(folder)) as ask:
        if tokenizer.chat_template:
            prompt = ask("apply-template", messages=prompt)["prompt"]
        assert ask("tokenize", content=prompt, add_special=True)["tokens"] == ids
        assert ENGLISH in ask("detokenize", tokens=ids)["content"]
        assert_same_reply(folder, ids, greedy(ask, ids))


@needs_llama_cpp
@pytest.mark.parametrize(("kind", "stored", "atol"), [("q8_0", "Q8_0", 0.05), ("q4_k_m", "Q4_K", 0.4)])
def test_quantized_weights_give_nearly_the_same_reply(kind, stored, atol, tmp_path):
    tiny.save("llama", tmp_path, hidden_size=256, intermediate_size=72, initializer_range=0.03)  # 72 fills no block
    file = converted(tmp_path, kind)
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors}
    assert [types[f"blk.0.{name}.weight"] for name in ("ffn_up", "ffn_down", "ffn_norm")] == [stored, "F16", "F32"]
    assert [path.name for path in file.parent.glob("**/*.gguf")] == [file.name]
    ids = tiny.tokenizer().encode(ENGLISH)
    with llama_server(file) as ask:
        assert_same_reply(tmp_path, ids, greedy(ask, ids), atol)


@pytest.fixture(scope="module", params=["own stop token", "char", "bpe:300"])
def taught(request, pool, model, tmp_path_factory):
    """A run that has learnt LESSONS by heart."""
    folder = tmp_path_factory.mktemp("taught")
    rows = [json.dumps({"instruction": question, "output": answer}) + "\n" for question, answer in LESSONS.items()]
    (folder / "chats.jsonl").write_text("".join(rows))
    tiny.byte_tokenizer("{{ bos_token }}" + TURNS, adds_bos=True).save_pretrained(folder / "bytes")
    family, tokenizer = {"char": ("gpt2", "char"), "bpe:300": ("qwen2", "bpe:300")}.get(
        request.param, ("llama", folder / "bytes")
    )
    flags = "--from-scratch --seq-len 128 --batch-size 2 --max-steps 70 --lr 1e-2 --val-fraction 0 --shares equal"
    data = folder / "chats.jsonl"
    return pool(2).train(folder / "run", "--model", model(family), "--tokenizer", tokenizer, "--data", data, flags)


@needs_llama_cpp
@pytest.mark.long(but_every=3)
def test_a_run_answers_in_llama_cpp_and_stops(taught, capsys):
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(taught / "model")
    with llama_server(converted(taught)) as ask:
        text = "".join(LESSONS.values()) + "  \n\n犬 are"  # char never saw the dog
        assert ask("tokenize", content=text, add_special=True)["tokens"] == ids_of(tokenizer, text)
        for question, answer in LESSONS.items():
            messages = [{"role": "user", "content": question}]
            reply = ask("v1/chat/completions", messages=messages, temperature=0, max_tokens=60)
            assert (reply["choices"][0]["message"]["content"], reply["choices"][0]["finish_reason"]) == (answer, "stop")
            ids = ids_of(tokenizer, messages)
            own = load(taught / "model").generate(torch.tensor([ids]), do_sample=False, max_new_tokens=60)[0]
            raw = ask("completion", prompt=ids, temperature=0, n_predict=60, return_tokens=True)
            assert ids + raw["tokens"] == own.tolist()
            assert reply["usage"]["total_tokens"] == len(own)
    command = [*shlex.split(capsys.readouterr().out.splitlines()[-2]), *words("-st --temp 0 -t 1 -p"), question]
    assert answer in subprocess.run(command, capture_output=True, text=True, timeout=60, input="").stdout


@needs_ollama
@pytest.mark.long(but_every=3)
def test_a_run_answers_in_ollama_and_stops(taught, ollama):
    ask = ollama(converted(taught))
    for question, answer in LESSONS.items():
        reply = ask([{"role": "user", "content": question}], 60)
        assert (reply["message"]["content"], reply["done_reason"]) == (answer, "stop")


@needs_ollama
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.long(but_every=3)
def test_ollama_has_the_same_prompt_and_the_same_first_token(name, shelf, ollama):
    folder, tokenizer = published.save(name, shelf)
    ask, config = ollama(converted(folder)), transformers.AutoConfig.from_pretrained(folder)
    if name.startswith("gemma"):
        config.get_text_config().sliding_window += 1  # Ollama 0.24 looks one token further back than the others
    lm = load(folder, config=config)
    for prompt in (CHAT, CHAT[1:], CHAT[3:]) if tokenizer.chat_template else [ENGLISH + JAPANESE]:
        messages = prompt if tokenizer.chat_template else [{"role": "user", "content": prompt}]
        reply, ids = ask(messages, 1), ids_of(tokenizer, prompt)
        assert reply["prompt_eval_count"] == len(ids)
        expected = lm(torch.tensor([ids])).logits[0, -1].log_softmax(-1).max().item()
        assert reply["logprobs"][0]["logprob"] == pytest.approx(expected, abs=0.02)
