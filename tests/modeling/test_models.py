"""Chats, models of one's own, Muon, LoRA, and talking to the result."""

import json
import random
import shutil
import sys
from contextlib import nullcontext

import pytest
import reference
import tiny
import torch
import transformers
from harness import ROOT, TRAIN, assert_identical, assert_same_to_rounding, column, python, summary, weights
from torch.utils._python_dispatch import TorchDispatchMode

import checkpoint
import optim
from config import Config
from errors import UserError, import_extra
from model import LanguageModel
from modeling.probes import Traits
from optimizers.muon import ProductsInFp32

pytestmark = pytest.mark.slow


def chat_rows(folder, chats, seq_len=128):
    """The simple template, spelled out by hand. A chat's second exchange gets a row of its own if it does not fit."""
    tokenizer, rows = transformers.AutoTokenizer.from_pretrained(folder), []
    for line in chats.read_text().splitlines():
        ids, labels = [], []
        turns = [message["content"] for message in json.loads(line)["messages"]]
        for asked, answered in zip(turns[::2], turns[1::2], strict=True):
            prompt = tokenizer.encode("\n" * bool(ids) + f"User:\n{asked}\n\nAssistant:\n")
            reply = [*tokenizer.encode(answered), tokenizer.eos_token_id]
            if len(ids + prompt + reply) > seq_len + 1:
                rows.append((ids[:-1], labels[1:]))
                ids, labels, prompt = [], [], prompt[1:]
            ids, labels = ids + prompt + reply, labels + [-100] * len(prompt) + reply
        rows.append((ids[:-1], labels[1:]))
    return rows


@pytest.mark.parametrize(
    ("family", "size", "micro"), [("gpt2", 1, 12), ("llama", 2, 5), ("gemma2", 3, 4), ("bloom", 2, 6)]
)
@pytest.mark.long(but_every=4)
def test_packed_chats_match_the_unpacked_reference(pool, job, model, chats, tmp_path, family, size, micro):
    flags = f"--seq-len 128 --batch-size 12 --val-fraction 0 --max-steps 5 --warmup-steps 1 --micro-batch-size {micro}"
    pool(size).train(tmp_path, *job, "--model", model(family), "--data", chats, flags)
    trained, losses, norms = reference.train(model(family), chat_rows(model(family), chats), 12, 5, 1e-3, 1)
    assert column(tmp_path, "loss") == pytest.approx(losses, rel=1e-5)
    assert column(tmp_path, "grad_norm") == pytest.approx(norms, rel=1e-4)
    torch.testing.assert_close(reference.load(tmp_path / "model").state_dict(), trained.state_dict(), rtol=0, atol=1e-4)
    reply = json.loads(chats.read_text().splitlines()[0])["messages"][1]["content"]
    for fact in ("chats.jsonl (utf-8, field messages): 40 conversations", f"Assistant:\\n[[{reply[:9]}"):
        assert fact in pool(size).output


@pytest.mark.long
def test_a_base_model_learns_a_chat_and_generate_holds_it(pool, start, model, tmp_path):
    turns = [("user", "who?"), ("assistant", "a cat"), ("user", "who?"), ("assistant", "still a cat")]
    (tmp_path / "a.jsonl").write_text(json.dumps([{"role": role, "content": text} for role, text in turns]))
    flags = "--val-fraction 0 --max-steps 80 --lr 1e-2"
    pool(1).train(tmp_path / "run", "--model", model("llama"), "--data", tmp_path / "a.jsonl", flags)
    (tmp_path / "typed").write_text("who?\nwho?\n")
    with open(tmp_path / "typed") as typed:
        talk = start(python(ROOT / "generate.py", "run --temperature 0 --device cpu"), stdin=typed, cold=True)
    assert talk.succeed() == "loaded step 80 from run/model\na cat\nstill a cat\n"  # with the history, and it stops
    missing = start(python(ROOT / "generate.py", "nowhere"))
    assert missing.wait() == 1 and missing.output.startswith("error: there is no model in nowhere")


def test_generation_stops_at_the_templates_end_of_turn(pool, job, model, chats, tmp_path):
    own = shutil.copytree(model("llama"), tmp_path / "own")
    (own / "chat_template.jinja").write_text("{% for m in messages %}<|start|>{{ m.content }}<|end|>{% endfor %}")
    (own / "generation_config.json").write_text('{"eos_token_id": 0, "temperature": 0.6}')  # strictly, invalid
    pool(1).train(tmp_path / "run", *job, "--model", own, "--data", chats, "--seq-len 128 --max-steps 1")
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "run" / "model").eos_token_id == [0, 2]


@pytest.mark.parametrize(("family", "kind"), [("gpt2", "char"), ("llama", "bpe:280"), ("qwen3", "char")])
@pytest.mark.long
def test_a_model_and_a_tokenizer_of_ones_own(pool, model, tmp_path, family, kind):
    parts = ["吾輩は", "猫である。", "名前は", "まだ無い。\n", "どこで", "生れたか ", "とんと", "見当が", "つかぬ。\n"]
    text = "".join(random.Random(0).choices(parts, k=360))  # nothing that is held out may be repeated
    (tmp_path / "a.txt").write_bytes(text.encode("cp932"))
    flags = f"--from-scratch --layers 3 --heads 2 --width 48 --seq-len 160 --tokenizer {kind} --max-steps 4"
    for extra in ("--stop-after 2", ""):
        out = pool(2).train(tmp_path / "run", "--model", model(family), "--data", tmp_path / "a.txt", flags, extra)
    loaded, tokenizer = reference.load(out / "model"), transformers.AutoTokenizer.from_pretrained(out / "model")
    config = loaded.config
    assert (config.num_hidden_layers, config.num_attention_heads, config.hidden_size) == (3, 2, 48)
    assert (config.max_position_embeddings, config.vocab_size) == (160, len(tokenizer))
    assert tokenizer.decode(tokenizer.encode(text)) == text and config.eos_token_id == tokenizer.eos_token_id
    assert column(out, "val_loss")[-1] < column(out, "val_loss")[0]


@pytest.mark.long
def test_a_cp932_console_survives_any_text(start, pool, job, tmp_path):
    (tmp_path / "a.txt").write_text("😀 é 猫 " * 50)
    env = {"PYTHONIOENCODING": "cp932"}
    run = start(python(TRAIN, *job, "--data a.txt --max-steps 1 --out run"), env=env, cold=True)
    run.succeed()
    assert "猫".encode("cp932") in run.log.read_bytes() and "\\U0001f600" in run.output
    talk = start(python(ROOT / "generate.py", "run --max-new-tokens 900 --device cpu --prompt 😀"), env=env, cold=True)
    assert talk.succeed().startswith("loaded step 1 from run/model\n\\U0001f600")


def test_the_demo_says_so_and_shows_samples(pool, model, tmp_path):
    pool(2).train(tmp_path, "--model", model("gpt2"))
    assert all(word in pool(2).output for word in ("short demo", "before ", "after "))
    assert column(tmp_path, "val_loss") == sorted(column(tmp_path, "val_loss"), reverse=True)


@pytest.mark.parametrize("native_bf16", [True, False])
def test_muon_takes_the_hidden_matrices_and_adamw_the_rest(model, native_bf16):
    ours, theirs = reference.load(model("llama")), reference.load(model("llama"))
    optimizer = optim.make_optimizer(Config(optimizer="muon", lr=1.0), LanguageModel(ours, Traits()))
    optimizer.native_bf16 = native_bf16
    hidden = [p for p in theirs.model.layers.parameters() if p.ndim == 2]
    rest = [
        {"params": [theirs.model.embed_tokens.weight, theirs.lm_head.weight], "weight_decay": 0.1},
        {"params": [p for p in theirs.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    separate = [
        torch.optim.Muon(hidden, lr=0.01, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, lr=0.01, betas=(0.9, 0.95)),
    ]
    optim.set_lr(optimizer, 0.01)
    for _ in range(2):
        for a, b in zip(ours.parameters(), theirs.parameters(), strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        optimizer.step()
        with nullcontext() if native_bf16 else ProductsInFp32():
            for each in separate:
                each.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_products_in_fp32_round_like_native_bf16():
    a, b, c = torch.randn(3, 64, 64, generator=torch.manual_seed(0)).bfloat16()
    with ProductsInFp32():
        found = a @ b.T, torch.addmm(a, b, c, beta=2, alpha=0.5)
    torch.testing.assert_close(found, (a @ b.T, torch.addmm(a, b, c, beta=2, alpha=0.5)))


def test_muon_makes_a_cpu_multiply_no_bf16(model):
    lm = reference.load(model("llama"))
    optimizer = optim.make_optimizer(Config(optimizer="muon", lr=1.0), LanguageModel(lm, Traits()))
    for p in lm.parameters():
        p.grad = torch.randn_like(p)
    multiplied = set()

    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.overloadpacket.__name__.endswith("mm"):
                multiplied.add(args[0].dtype)
            return function(*args, **kwargs or {})

    with Products():
        optimizer.step()
    assert multiplied == {torch.float32}


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.long
def test_lora_is_exact_over_ranks_and_exports_both_forms(pool, job, model, tmp_path, family):
    peft = pytest.importorskip("peft")
    (val := tmp_path / "val.txt").write_text(tiny.text(45, seed=1))
    flags = (*job, "--model", model(family), "--val-data", val, "--lora 4 --max-steps 4")
    alone = pool(1).train(tmp_path / "alone", *flags)
    out = pool(3).train(tmp_path / "three", *flags, "--activation-checkpointing --micro-batch-size 1")
    assert_same_to_rounding(out, alone)
    assert all("lora_" in name for name, _ in checkpoint.read(out / "checkpoints" / "step-4"))
    rows = reference.cut(reference.stream(model(family), val), 16)
    adapted = peft.PeftModel.from_pretrained(reference.load(model(family)), out / "adapter")
    for loaded in (adapted, reference.load(out / "model")):
        assert reference.mean_loss(loaded, rows).item() == pytest.approx(summary(out)["val_loss"], rel=1e-5)
    assert summary(out)["val_loss"] < column(out, "val_loss")[0] - 0.01


@pytest.mark.long
def test_4_bits_over_ddp_with_checkpointing_and_resume(pool, job, model, tmp_path):
    pytest.importorskip("bitsandbytes")
    base = model("llama", hidden_size=64)
    flags = (*job, "--model", base, "--lora 4 --max-steps 4 --activation-checkpointing")
    plain = pool(2).train(tmp_path / "plain", *flags)
    unbroken = pool(2).train(tmp_path / "unbroken", *flags, "--quantize 4bit")
    for extra in ("--stop-after 2", ""):
        out = pool(2).train(tmp_path / "broken", *flags, "--quantize 4bit", extra)
    assert_identical(out, unbroken)
    assert column(out, "loss") != column(plain, "loss")
    assert column(out, "loss") == pytest.approx(column(plain, "loss"), rel=0.02)
    assert all("lora_" in name for name, _ in checkpoint.read(out / "checkpoints" / "step-4"))
    assert weights(out).keys() == reference.load(base).state_dict().keys()


@pytest.mark.long
def test_tensorboard_gets_each_step_once(pool, job, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    for extra in ("--stop-after 2", ""):
        pool(2).train(tmp_path, *job, "--max-steps 4 --tensorboard", extra)
    board = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.value for event in board.Scalars("loss")] == pytest.approx(column(tmp_path, "loss"))


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(UserError, match="--lora needs peft .*pip install peft"):
        import_extra("peft", "--lora")


@pytest.mark.long
def test_compiled_chats_with_lora_match_eager_ones(pool, job, model, chats, tmp_path):
    flags = (*job, "--model", model("llama"), "--data", chats, "--seq-len 128 --max-steps 4 --lora 2")
    assert_same_to_rounding(
        pool(1).train(tmp_path / "a", *flags, "--compile --activation-checkpointing"),
        pool(2).train(tmp_path / "b", *flags),
    )
