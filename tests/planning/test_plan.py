"""The memory plan."""

import re
from unittest import mock

import numpy as np
import pytest
import torch
from harness import Refused, assert_identical, words
from worker import train

import train_ddp
from config import Config, parse
from data import collate
from model import build_model
from modeling import architecture
from modeling.derived import Derived
from planning.model_profile import measure
from planning.prepare import prepare
from planning.technique_choice import technique_for


def bytes_kept_for_backward(model, rows, length):
    """What the model's body allocates and has not freed by the end of forward, without its output."""
    micro = collate([[(np.zeros(length + 1, int), np.arange(length) == 0)]] * rows)
    with (
        mock.patch("loss.chunked_cross_entropy", lambda hidden, *rest: hidden.sum()),
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile,
    ):
        loss = model(micro)
    assert loss.requires_grad
    return sum(event.self_cpu_memory_usage for event in profile.events())


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2", "qwen3_5_text", "granitemoehybrid"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.long(but_every=5)
def test_fake_tensors_predict_what_backward_really_keeps(model, family, dtype):
    cfg, cpu = Config(model=str(model(family)), seq_len=96), torch.device("cpu")
    config = architecture.configure(cfg, architecture.load_config(cfg), None)
    needs, real = (
        measure(cfg, config, cpu, dtype, 96, packed=False, derived=Derived()),
        build_model(cfg, config, cpu, dtype, Derived()),
    )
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


def as_a_new_process(ranks, flags):
    """The plan counts what the process already holds, and a pool's grows from test to test."""
    with mock.patch("planning.devices.memory_in_use", lambda device: 2**29):
        train(ranks, flags)


@pytest.mark.long
def test_the_flags_it_names_make_the_model_fit(pool, job, large, tmp_path):
    flags = words(*job, *large, "--dry-run --out", tmp_path / "out", "--memory-gb")
    pool(1).call(as_a_new_process, [*flags, "21.3"])
    assert re.search(r"^chosen +recomputing \d+ blocks", pool(1).output, re.M) and "too large" not in pool(1).output
    advice = []
    for budget in ("12", "4"):
        pool(1).call(as_a_new_process, [*flags, budget])
        advice.append(re.search("DDP does not pool memory.*would fit with (.*), which", pool(1).output)[1])
        pool(1).call(as_a_new_process, [*flags, budget, *words(advice[-1])])
        assert "too large" not in pool(1).output
    assert advice == ["--lora 16", "--lora 16 --quantize 4bit"]
    with pytest.raises(Refused, match="DDP does not pool memory.*--lora 16"):
        pool(1).train(tmp_path / "out", *job, *large, "--memory-gb 12")


def chosen_size(ranks, flags, budgets):
    cfg = parse([*flags, "--dry-run", "--memory-gb", str(budgets[ranks.rank])])
    job = prepare(cfg, ranks, None, technique_for(cfg))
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


@pytest.mark.slow
def test_running_out_of_memory_says_what_to_change_and_resumes(pool, job, tmp_path):
    flags = (*job, "--max-steps 5 --save-every 2")
    with pytest.raises(Refused, match="rank 1 ran out of memory; lower --micro-batch-size"):
        pool(2).call(out_of_memory, words(*flags, "--out", tmp_path / "out"))
    assert_identical(pool(2).train(tmp_path / "out", *flags), pool(2).train(tmp_path / "unbroken", *flags))
