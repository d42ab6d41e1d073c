"""A family with no table of ours goes through the real Ollama's import, and answers there as in transformers."""

import json
import socket

import published
import pytest
import tiny
import torch
import transformers
from harness import words
from programs import converted, load, needs_ollama

import to_gguf
from converting import ollama_import
from errors import UserError

pytestmark = [pytest.mark.slow, needs_ollama]
CHAT = [
    {"role": role, "content": text}
    for role, text in [
        ("system", "Be brief."),
        ("user", published.ENGLISH),
        ("assistant", "a dog"),
        ("user", "the cat"),
    ]
]


def assert_greedy_reply(folder, ask):
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    text = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, tokenize=False)
    ids, reply = tokenizer.encode(text, add_special_tokens=False), ask(CHAT, 4)
    own = load(folder).generate(
        torch.tensor([ids]), max_new_tokens=4, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    assert reply["prompt_eval_count"] == len(ids)
    assert reply["message"]["content"].strip() == tokenizer.decode(own.sequences[0, len(ids) :]).strip()
    expected = [logits.log_softmax(-1).max().item() for logits in own.logits]
    assert [step["logprob"] for step in reply["logprobs"]] == pytest.approx(expected, abs=0.03)


def left_in(folder):
    return sorted(path.name for path in folder.glob("gguf/**/*") if path.name != ".lock")


@pytest.mark.long(but_every=3)
@pytest.mark.parametrize("name", published.FOR_OLLAMA)
def test_the_reply_is_transformers_and_the_users_ollama_is_left_alone(name, ollama, tmp_path, monkeypatch, capsys):
    folder, _ = published.save(name, tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as users, monkeypatch.context() as patch:
        (home := tmp_path / "home").mkdir()
        for variable in ("HOME", "OLLAMA_MODELS"):
            patch.setenv(variable, str(home))
        patch.setenv("OLLAMA_HOST", f"127.0.0.1:{users.getsockname()[1]}")
        file = converted(folder)
        users.setblocking(False)
        with pytest.raises(BlockingIOError):
            users.accept()
    assert not list(home.iterdir()) and left_in(folder) == ["Modelfile", file.name]
    assert tmp_path.name.encode() not in file.read_bytes() + file.with_name("Modelfile").read_bytes()
    said = capsys.readouterr().out
    assert "in Ollama's greedy replies" in said and "llama-cli" not in said and "warning" not in said
    assert_greedy_reply(folder, ollama(file))


@pytest.mark.long
def test_a_lora_run_of_a_qwen3_5_with_its_tower_answers_as_it_was_trained(pool, chats, ollama, tmp_path):
    base, _ = published.save("qwen3.5-vision", tmp_path)
    flags = "--lora 4 --max-steps 3 --lr 2e-2 --val-fraction 0 --seq-len 256"
    run = pool(1).train(tmp_path / "run", "--model", base, "--data", chats, flags)
    ask = ollama(converted(run))
    assert_greedy_reply(run / "model", ask)
    with pytest.raises(AssertionError):
        assert_greedy_reply(base, ask)


def test_an_import_that_answers_wrongly_is_refused_and_leaves_nothing(tmp_path, monkeypatch):
    folder, _ = published.save("phi3", tmp_path)
    # As if Ollama misread a setting.
    monkeypatch.setattr(
        ollama_import, "_with_old_keys", lambda config: config | {"rope_theta": 50, "rms_norm_eps": 1.0}
    )
    with pytest.raises(UserError, match="answers wrongly.* --skip-check"):
        to_gguf.main(words(folder))
    assert not left_in(folder)
    to_gguf.main(words(folder, "--skip-check"))
    assert left_in(folder) == ["Modelfile", "phi3-q8_0.gguf"]


@pytest.mark.long
def test_a_short_context_is_checked_and_a_prompt_of_other_tokens_is_refused(tmp_path, capsys):
    """Ollama's Qwen3.5 cuts text by that family's rules, whatever the tokenizer's are."""
    folder, _ = published.save("qwen3.5", tmp_path)
    stated = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(stated | {"max_position_embeddings": 64}))
    converted(folder)
    assert "from transformers' on average" in capsys.readouterr().out
    with pytest.raises(UserError, match=r"Ollama makes \d+ tokens of .*, where training has"):
        converted(published.blank(tmp_path / "odd", "qwen3_5_text", published.cut_by("."), **published.QWEN3_5))


def test_what_ollama_cannot_import_is_explained(tmp_path, monkeypatch):
    folder = tiny.save("gpt_neox", tmp_path / "neox")
    with pytest.raises(UserError, match="a gpt_neox model, which this Ollama cannot import, .* --llama-cpp"):
        to_gguf.main(words(folder))
    assert not left_in(folder)
    stated = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(stated | {"model_type": "novel"}))
    with pytest.raises(UserError, match="a novel model is not converted here"):
        to_gguf.main(words(folder))
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match="no ollama on the PATH"):
        to_gguf.main(words(folder))
