"""--dpo follows the paper's loss, with a second model as the reference, however the batch and the model are split."""

import copy
import json
import random
import re
import shutil
import signal

import pytest
import reference
import tiny
import torch
import torch.nn.functional as F
from harness import TRAIN, Refused, assert_identical, column, metrics, python, summary, words

import config
from errors import UserError

BETA, STEPS = 0.5, 4  # of 15 pairs in batches of 6: a short batch, and a second epoch


def make_pairs(count, seed=0):
    rng = random.Random(seed)
    return [
        {
            "prompt": chat["messages"][:-1],
            "chosen": chat["messages"][-1:],
            "rejected": [{"role": "assistant", "content": tiny.text(1, rng.random()).strip()}],
        }
        for chat in tiny.chats(count, seed)
    ]


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


PAIRS, HELD_OUT = make_pairs(15), make_pairs(5, seed=1)


@pytest.fixture
def flags(model, tmp_path):
    files = "--data", write(tmp_path / "pairs.jsonl", PAIRS), "--val-data", write(tmp_path / "val.jsonl", HELD_OUT)
    steps = f"--dpo {BETA} --batch-size 6 --lr 1e-3 --max-steps {STEPS} --warmup-steps 1 --shares equal --device cpu"
    return lambda family="llama": ("--model", model(family), *files, steps)


def log_prob(lm, tokenizer, prompt, answer):
    """With the simple template spelt out."""
    ends = {"user": "\n\n", "assistant": "<|endoftext|>\n"}
    asked = "".join(f"{m['role'].capitalize()}:\n{m['content']}{ends[m['role']]}" for m in prompt) + "Assistant:\n"
    start, ids = len(tokenizer.encode(asked)), tokenizer.encode(asked + answer[0]["content"] + "<|endoftext|>")
    ids = torch.tensor(ids)
    return -F.cross_entropy(lm(ids[None, :-1]).logits[0, start - 1 :], ids[start:], reduction="sum")


def margins(lm, frozen, pairs, tokenizer):
    def reward(pair, side):
        mine, its = (log_prob(each, tokenizer, pair["prompt"], pair[side]) for each in (lm, frozen))
        return BETA * (mine - its.detach())

    return torch.stack([reward(pair, "chosen") - reward(pair, "rejected") for pair in pairs])


def expected(lm, pairs=PAIRS, batches=None):
    frozen, optimizer, tokenizer, log = copy.deepcopy(lm), reference.adamw(lm), tiny.tokenizer(), []

    def facts(margin, prefix=""):
        values = -F.logsigmoid(margin).mean(), (margin > 0.01 * BETA).float().mean(), margin.mean()
        return {
            prefix + name: v.item()
            for name, v in zip(("loss", "reward_accuracy", "reward_margin"), values, strict=True)
        }

    for step, batch in enumerate(batches or reference.batches(pairs, 6, STEPS), 1):
        for group in optimizer.param_groups:
            group["lr"] = reference.rate(step, STEPS, 1e-3, 1)
        optimizer.zero_grad()
        margin = margins(lm, frozen, batch, tokenizer)
        (-F.logsigmoid(margin).mean()).backward()
        log.append(facts(margin) | {"grad_norm": torch.nn.utils.clip_grad_norm_(lm.parameters(), 1.0).item()})
        optimizer.step()
    own = [
        [log_prob(lm, tokenizer, pair["prompt"], pair[side]) for side in ("chosen", "rejected")] for pair in HELD_OUT
    ]
    preferred = {"val_preference_accuracy": sum(bool(chosen > rejected + 0.01) for chosen, rejected in own) / len(own)}
    return log, facts(margins(lm, frozen, HELD_OUT, tokenizer), "val_") | preferred


def assert_follows(out, log, last):
    for found, wanted in zip(
        [*metrics(out), summary(out), metrics(out, "val_loss")[-1]], [*log, last, last], strict=True
    ):
        assert {name: found[name] for name in wanted} == pytest.approx(wanted, rel=1e-4, abs=1e-4)


@pytest.mark.parametrize(
    ("size", "family", "way"),
    [
        (1, "llama", "--activation-checkpointing"),
        (2, "gpt2", "--shares 5,1 --micro-batch-size 2"),
        (2, "gemma2", "--shares 1,0"),  # a soft cap
        (2, "bloom", "--micro-batch-size 2"),  # cannot pack
        (2, "phi", "--shard optimizer"),  # a bias in the head
        (2, "qwen2", "--shard model --micro-batch-size 1 --shares 2,1"),
        (2, "qwen2", "--pipeline 2"),
        (2, "llama", "--shard model --offload"),
        (2, "llama", "--lora 4"),
        pytest.param(4, "llama", "--pipeline 2 --lora 4", marks=pytest.mark.slow),
    ],
)
@pytest.mark.long(but_every=10)
def test_it_follows_a_plain_trainer_with_a_second_model(pool, flags, model, tmp_path, size, family, way):
    out = pool(size).train(tmp_path / "out", *flags(family), way)
    lm = reference.load(model(family))
    assert_follows(out, *expected(reference.with_adapters(lm, 4) if "lora" in way else lm))


@pytest.mark.slow
@pytest.mark.parametrize("way", ["", "--pipeline 2", "--shard model"])
@pytest.mark.long
def test_four_bit_weights_are_their_own_reference(pool, flags, model, tmp_path, way):
    out = pool(2).train(tmp_path / "out", *flags(), "--lora 4 --quantize 4bit", way)
    assert_follows(out, *expected(four_bit_model(model("llama"))))


def four_bit_model(folder):
    import bitsandbytes.functional as bnb

    lm = reference.load(folder)
    for p in lm.model.layers.parameters():
        if p.ndim == 2:
            p.data = bnb.dequantize_4bit(*bnb.quantize_4bit(p.data, compress_statistics=True, quant_type="nf4"))
    return reference.with_adapters(lm, 4)


@pytest.mark.parametrize("way", ["--precision fp16", "--lean", "--compress bf16", "--optimizer muon"])
@pytest.mark.long
def test_ways_that_round_otherwise_begin_alike(pool, flags, model, tmp_path, way):
    out = pool(2).train(tmp_path / "out", *flags(), way, "--max-steps 6")
    log, _ = expected(reference.load(model("llama")))
    assert column(out, "loss")[0] == pytest.approx(log[0]["loss"], abs=0.03)
    assert column(out, "loss")[-1] < 0.6
    if "fp16" not in way:  # whose first steps overflow, until the scale has come down
        assert column(out, "grad_norm")[0] == pytest.approx(log[0]["grad_norm"], rel=0.05)


@pytest.mark.long
def test_a_resume_is_exact_and_scores_nothing_again(pool, flags, model, tmp_path):
    whole = pool(2).train(tmp_path / "whole", *flags())
    out = pool(2).train(tmp_path / "out", *flags(), "--stop-after 1")
    moved = shutil.copytree(out, tmp_path / "moved")
    assert "scores 15 training pairs" in pool(2).output
    assert_identical(pool(2).train(out, *flags()), whole)
    assert not re.search(r"\breference", pool(2).output)
    assert_follows(pool(2).train(moved, *flags(), "--shard model"), *expected(reference.load(model("llama"))))
    with pytest.raises(Refused, match=r"--dpo \(0.5, now 0.1\)"):
        pool(2).train(out, *flags(), "--dpo 0.1")


@pytest.mark.long
def test_a_short_run_scores_only_its_pairs_and_a_longer_one_the_rest(pool, flags, model, tmp_path):
    out = pool(2).train(tmp_path / "out", *flags(), "--max-steps 1")
    assert "scores 6 training pairs" in pool(2).output
    pool(2).train(out, *flags(), "--pipeline 2")
    assert "scores 9 training pairs" in pool(2).output
    assert_follows(out, *expected(reference.load(model("llama"))))


def test_eval_only_scores_other_pairs_against_the_starting_model(pool, flags, model, text, tmp_path):
    out = pool(1).train(tmp_path / "out", *words(*flags())[:4], *words(*flags())[6:], "--val-fraction 0")
    pool(2).train(out, "--eval-only --device cpu --dpo", BETA, "--val-data", tmp_path / "val.jsonl")
    _, last = expected(reference.load(model("llama")))
    (score,) = map(json.loads, (out / "scores.jsonl").read_text().splitlines())
    assert [score["loss"], score["val_reward_margin"]] == pytest.approx(
        [last["val_loss"], last["val_reward_margin"]], abs=1e-4
    )
    pool(2).train(out, "--eval-only --device cpu --val-data", text)
    assert "bits per byte" in pool(2).output


def test_the_pairs_of_one_prompt_are_held_out_together(pool, flags, tmp_path):
    swapped = [pair | {"chosen": pair["rejected"], "rejected": pair["chosen"]} for pair in PAIRS]
    write(tmp_path / "pairs.jsonl", PAIRS + swapped)
    out = pool(1).train(tmp_path / "out", *words(*flags())[:4], *words(*flags())[6:], "--val-fraction 0.3")
    assert summary(out)["val_reward_margin"] == pytest.approx(0, abs=1e-5) and summary(out)["val_loss"] > 0.694


def test_ctrl_c_while_the_reference_scores_ends_quietly(start, flags, tmp_path):
    write(tmp_path / "pairs.jsonl", make_pairs(700))
    run = start(python(TRAIN, *flags(), "--max-steps 200 --micro-batch-size 1 --out out"))
    run.until(lambda: "the starting model scores" in run.output)
    run.popen.send_signal(signal.SIGINT)
    assert "stopped before training began" in run.succeed(30) and "Traceback" not in run.output


def test_cards_are_planned_for_both_texts_of_a_pair(pool, large, tmp_path):
    plans = []
    for flags in ("--dpo 0.1 --seq-len 128", "--seq-len 256"):
        pool(1).train(tmp_path, *large, "--cards 24 --micro-batch-size 1", flags)
        plans.append(pool(1).output)
    pairs, rows = (float(re.search(r"activations ([\d.]+) GiB", plan)[1]) for plan in plans)
    assert pairs == pytest.approx(rows, rel=0.02) and "8 pairs of twice 128 tokens" in plans[0]


@pytest.mark.parametrize("other", ["--epsilon 8", "--local-steps 2", "--balance-loss 1", "--from-scratch"])
def test_what_cannot_combine_is_refused(other):
    with pytest.raises(UserError, match="drop"):
        config.parse(words("--dpo 0.1 --data pairs.jsonl", other))
