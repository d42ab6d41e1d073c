"""Shares and the memory plan."""

import random
import re
import time
from unittest import mock

import numpy as np
import pytest
import torch
from harness import Refused, assert_identical, assert_same_to_rounding, column, summary, words
from worker import train

import architecture
import recompute
import run
import train_ddp
from config import Config
from data import collate
from model import LanguageModel, build_model
from needs import measure
from shares import Shares


def simulate(shares, speeds, steps, noise=0.0, seed=0):
    """The rows by rank at each step, for cards that do `speeds` rows a second."""
    rng, history = random.Random(seed), []
    for _ in range(steps):
        history.append(shares.rows())
        hiccups = [rng.gauss(1, noise) * (2 if noise and rng.random() < 0.02 else 1) for _ in speeds]
        shares.observe(history[-1], [n / speed * h for n, speed, h in zip(history[-1], speeds, hiccups, strict=True)])
    return history


def test_shares_follow_a_card_that_slows_down_and_recovers():
    shares = Shares("auto", 2, 16)
    assert simulate(shares, [30, 10], 12)[-1] == [12, 4]
    assert simulate(shares, [10, 30], 12)[-1] == [4, 12]
    assert simulate(shares, [30, 0.1], 12)[-1] == [16, 0]
    assert simulate(shares, [30, 30], 400)[-1] == [8, 8]  # even from no rows at all


@pytest.mark.parametrize("seed", range(5))
def test_equal_cards_stay_equal_despite_noise(seed):
    assert simulate(Shares("auto", 2, 32), [50, 50], 500, noise=0.05, seed=seed) == 500 * [[16, 16]]


@pytest.mark.parametrize(("setting", "rows"), [("equal", [4, 4]), ("3,1", [6, 2])])
def test_fixed_shares_stay(setting, rows):
    assert simulate(Shares(setting, 2, 8), [1, 9], 20) == 20 * [rows]


def with_a_slow_rank(ranks, flags):
    forward = LanguageModel.forward

    def slow(model, micro, *rest):
        time.sleep(len(micro.inputs) * model.training * (0.06 if ranks.rank else 0.01))
        return forward(model, micro, *rest)

    with mock.patch.object(LanguageModel, "forward", slow), mock.patch.object(run, "SETTLED_SECONDS", 0):
        train(ranks, flags)


def test_auto_measures_computing_not_waiting_and_keeps_the_result(pool, job, tmp_path):
    for setting in ("auto", "equal"):
        flags = words(*job, f"--batch-size 8 --max-steps 20 --shares {setting} --out", tmp_path / setting)
        pool(2).call(with_a_slow_rank, flags)
    assert summary(tmp_path / "auto")["shares"][0] >= 6 and summary(tmp_path / "equal")["shares"] == [4, 4]
    assert_same_to_rounding(tmp_path / "auto", tmp_path / "equal")
    assert pool(2).output.count("hint ") == 1 and re.search(r"waiting \d+%", pool(2).output)
    assert all(0 < share < 1 for share in column(tmp_path / "equal", "wait_share"))


def bytes_kept_for_backward(model, rows, length):
    """What the model's body allocates and has not freed by the end of forward, without its output."""
    micro = collate([[(np.zeros(length + 1, int), np.arange(length) == 0)]] * rows)
    with (
        mock.patch("model.chunked_cross_entropy", lambda hidden, *rest: hidden.sum()),
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile,
    ):
        loss = model(micro)
    assert loss.requires_grad
    return sum(event.self_cpu_memory_usage for event in profile.events())


@pytest.mark.parametrize(("family", "made_again"), [("gpt2", 2 * (32 + 32 + 128)), ("llama", 2 * 64)])
def test_backward_keeps_no_output_of_an_activation_or_a_layer_norm(model, family, made_again):
    cfg = Config(model=str(model(family)), seq_len=96)
    config = architecture.configure(cfg, architecture.load_config(cfg), None)
    real = build_model(cfg, config, torch.device("cpu"), torch.float32)
    lean = bytes_kept_for_backward(real, 5, 96)
    real.recomputes = False
    assert bytes_kept_for_backward(real, 5, 96) - lean == 5 * 96 * made_again * 4


def test_recomputing_still_notices_a_saved_tensor_changed_in_place():
    with recompute.cheap_activations():
        result = torch.ones(3, requires_grad=True).exp().mul_(2)
    with pytest.raises(RuntimeError, match="in-place"):
        result.sum().backward()


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fake_tensors_predict_what_backward_really_keeps(model, family, dtype):
    cfg, cpu = Config(model=str(model(family)), seq_len=96), torch.device("cpu")
    config = architecture.configure(cfg, architecture.load_config(cfg), None)
    needs, real = measure(cfg, config, cpu, dtype, 96, packed=False), build_model(cfg, config, cpu, dtype)
    with torch.autocast("cpu", enabled=dtype != torch.float32, cache_enabled=False):
        actual = bytes_kept_for_backward(real, 5, 96)
    assert 5 * needs.saved_per_row + needs.saved_once == pytest.approx(actual, rel=0.05)
    assert needs.parameters == sum(p.numel() for p in real.parameters())


def test_dry_run_prints_the_plan_and_writes_nothing(pool, job, large, tmp_path):
    pool(2).train(tmp_path / "out", *job, *large, "--dry-run --memory-gb 99")
    assert not (tmp_path / "out").exists()
    for label in ("data", "example", "rank 0", "rank 1", "host", "disk", "traffic", "duration"):
        assert re.search(f"^{label} ", pool(2).output, re.MULTILINE)
    assert "weights 4.51 GiB, gradients 4.51 GiB, optimizer 9.01 GiB, activations" in pool(2).output
    assert "4.51 GiB a step" in pool(2).output and "too large" not in pool(2).output


def test_the_flags_it_names_make_the_model_fit(pool, job, large, tmp_path):
    advice = []
    for budget in (21.3, 12, 4):
        flags = (*job, *large, "--dry-run --memory-gb", budget)
        pool(1).train(tmp_path / "out", *flags)
        advice.append(re.search("DDP does not pool memory.*would fit with (.*)", pool(1).output)[1])
        pool(1).train(tmp_path / "out", *flags, advice[-1])
        assert "too large" not in pool(1).output
    assert advice == ["--activation-checkpointing", "--lora 16", "--lora 16 --quantize 4bit"]
    with pytest.raises(Refused, match="DDP does not pool memory.*--lora 16"):
        pool(1).train(tmp_path / "out", *job, *large, "--memory-gb 12")


def chosen_size(ranks, flags, budgets):
    cfg = train_ddp.config.parse([*flags, "--dry-run", "--memory-gb", str(budgets[ranks.rank])])
    job = train_ddp.prepare(cfg, ranks, None)
    return job.micro_batch_size, job.planned_memory / 2**30


def test_each_rank_sizes_its_micro_batches_from_its_own_budget(pool, job, large, tmp_path):
    (tmp_path / "long.txt").write_text("the cat " * 2000)
    flags = words(*job, *large, "--data", tmp_path / "long.txt", "--out", tmp_path / "out")
    (small, needed), (big, _) = pool(2).call(chosen_size, flags, [22.8, 40])
    assert 1 <= small < big == 4 and needed < 22.8


def out_of_memory(ranks, flags):
    def gradients(job, ddp, batch, scaler):
        if batch.step == 4 and ranks.rank == 1:
            torch.empty(2**50)
        return train_ddp.gradients(job, ddp, batch, scaler)

    train(ranks, flags, gradients=gradients)


def test_running_out_of_memory_says_what_to_change_and_resumes(pool, job, tmp_path):
    flags = (*job, "--max-steps 5 --save-every 2")
    with pytest.raises(Refused, match="rank 1 ran out of memory; lower --micro-batch-size"):
        pool(2).call(out_of_memory, words(*flags, "--out", tmp_path / "out"))
    assert_identical(pool(2).train(tmp_path / "out", *flags), pool(2).train(tmp_path / "unbroken", *flags))
