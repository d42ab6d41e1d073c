"""Hardware changes the speed, never the result."""

import functools
import math
from unittest import mock

import pytest
import reference
import torch
import transformers
from harness import (
    TRAIN,
    assert_close_weights,
    assert_same_to_rounding,
    column,
    metrics,
    python,
    summary,
    torchrun,
    weights,
    words,
)
from worker import train

import checkpoint
import train_ddp
from model import LanguageModel

STEPS, SEQ_LEN, WARMUP = 6, 16, 2


@pytest.fixture
def job(job):
    """Samples are a sixth of a small run, and test_simulated_card.py takes them under every technique."""
    return (*job, "--samples 0")


def split(folder, text):
    ids = reference.stream(folder, text)
    held = round(0.2 * len(ids))
    return reference.cut(ids[:-held], SEQ_LEN), reference.cut(ids[-held:], SEQ_LEN)


def flags(folder, text):
    """An epoch is a full batch and one of a single row, so some rank has none."""
    rows, _ = split(folder, text)
    assert len(rows[-1][0]) < SEQ_LEN
    batch_size = len(rows) - 1
    schedule = f"--max-steps {STEPS} --warmup-steps {WARMUP} --lr 1e-3 --batch-size {batch_size}"
    return batch_size, ("--model", folder, "--data", text, f"--seq-len {SEQ_LEN} --val-fraction 0.2", schedule)


@functools.cache
def expected_run(folder, text):
    """The reference's weights, losses, gradient norms, and validation losses before and after."""
    rows, val = split(folder, text)
    batch_size, _ = flags(folder, text)
    assert any(len(batch) == 1 for batch in reference.batches(rows, batch_size, STEPS))
    trained, losses, norms = reference.train(folder, rows, batch_size, STEPS, 1e-3, WARMUP)
    val_losses = [reference.mean_loss(model, val).item() for model in (reference.load(folder), trained)]
    return trained.state_dict(), losses, norms, val_losses


def assert_matches_reference(out, folder, text):
    trained, losses, norms, val_losses = expected_run(folder, text)
    assert column(out, "loss") == pytest.approx(losses, rel=1e-5)
    assert column(out, "grad_norm") == pytest.approx(norms, rel=1e-4)
    assert_close_weights(reference.load(out / "model").state_dict(), trained, 5e-5)
    assert column(out, "val_loss") == pytest.approx(val_losses, rel=1e-5)


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("micro", [1, 2, "auto"])
@pytest.mark.long(but_every=4)
def test_any_split_matches_the_reference(pool, model, text, tmp_path, size, micro):
    pool(size).train(tmp_path, *flags(model("gpt2"), text)[1], f"--micro-batch-size {micro} --samples 0")
    assert_matches_reference(tmp_path, model("gpt2"), text)


@pytest.mark.parametrize("extra", ["--shares 3,1", "--shares 0,1", "--activation-checkpointing", "--bucket-mb 0.01"])
@pytest.mark.long(but_every=2)
def test_hardware_flags_match_the_reference(pool, model, text, tmp_path, extra):
    pool(2).train(tmp_path, *flags(model("llama"), text)[1], "--micro-batch-size 2 --samples 0", extra)
    assert_matches_reference(tmp_path, model("llama"), text)


@pytest.mark.parametrize("family", ["qwen3", "gpt_neox", "gemma2", "mixtral"])
@pytest.mark.long(but_every=4)
def test_other_families_match_the_reference(pool, model, text, tmp_path, family):
    pool(3).train(tmp_path, *flags(model(family), text)[1], "--micro-batch-size 2")
    assert_matches_reference(tmp_path, model(family), text)


@pytest.mark.long
def test_five_ranks_from_the_command_line(start, model, text, tmp_path):
    output = start(torchrun(5, TRAIN, *flags(model("gpt2"), text)[1], "--device cpu --out out")).succeed(200)
    assert_matches_reference(tmp_path / "out", model("gpt2"), text)
    assert output.count("precision") == 1 and "\r" not in output and "step 6/6" in output
    assert len(summary(tmp_path / "out")["peak_memory_mb"]) == 5


def test_plain_python_and_the_files_it_leaves(start, model, text, tmp_path):
    start(python(TRAIN, *flags(model("gpt2"), text)[1], "--device cpu"), cold=True).succeed()
    out = tmp_path / "runs" / f"{model('gpt2').name}-text"
    assert_matches_reference(out, model("gpt2"), text)
    assert metrics(out)[0].keys() >= {"step", "loss", "lr", "grad_norm", "tokens", "tokens_per_s"}
    assert [row["step"] for row in metrics(out)] == list(range(1, STEPS + 1))
    assert [row["step"] for row in metrics(out, "val_loss")] == [0, STEPS]
    facts = summary(out)
    assert (facts["steps"], facts["tokens"]) == (STEPS, column(out, "tokens")[-1])
    assert facts["val_loss"] == column(out, "val_loss")[-1] and facts["tokens_per_s"] > 0
    assert facts["settings"]["seq_len"] == SEQ_LEN and facts["versions"]["transformers"] == transformers.__version__
    assert (out / "loss.svg").read_text().count("<polyline") == 2
    generated = transformers.pipeline("text-generation", str(out / "model"), device="cpu")("the", max_new_tokens=3)
    assert generated[0]["generated_text"].startswith("the")


@pytest.mark.slow
@pytest.mark.long
def test_compile_matches_the_reference(pool, model, text, tmp_path):
    pool(2).train(tmp_path, *flags(model("gpt2"), text)[1], "--micro-batch-size 1 --compile")
    assert_matches_reference(tmp_path, model("gpt2"), text)


def test_an_epoch_sees_every_target_once(pool, job, model, text, tmp_path):
    pool(3).train(tmp_path, *job, "--epochs 2 --val-fraction 0 --batch-size 7")
    assert summary(tmp_path)["tokens"] == 2 * (len(reference.stream(model("gpt2"), text)) - 1)
    assert summary(tmp_path)["val_loss"] is None


def test_new_weights_do_not_depend_on_the_ranks(pool, job, tmp_path):
    runs = [pool(size).train(tmp_path / str(size), *job, "--from-scratch --max-steps 3") for size in (1, 3)]
    assert_same_to_rounding(*runs)


@pytest.mark.parametrize("size", [3, 2, 1])
@pytest.mark.long(but_every=3)
def test_eval_only_at_any_rank_count(pool, model, text, tmp_path, size):
    """Llama has buffers, whose broadcast would hang ranks with unequal numbers of batches."""
    pool(size).train(tmp_path, *flags(model("llama"), text)[1], "--eval-only --micro-batch-size 1")
    expected = reference.mean_loss(reference.load(model("llama")), split(model("llama"), text)[1]).item()
    assert summary(tmp_path)["val_loss"] == pytest.approx(expected, rel=1e-6)
    assert not (tmp_path / "model").exists() and not (tmp_path / "checkpoints").exists()


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.long(but_every=2)
def test_mixed_precision_is_close_and_keeps_fp32_weights(pool, job, tmp_path, precision):
    exact, mixed = (pool(2).train(tmp_path / p, *job, "--max-steps 4 --precision", p) for p in ("fp32", precision))
    assert column(mixed, "loss") != column(exact, "loss")
    assert column(mixed, "loss") == pytest.approx(column(exact, "loss"), rel=5e-3)
    assert column(mixed, "grad_norm") == pytest.approx(column(exact, "grad_norm"), rel=3e-2)
    assert {tensor.dtype for tensor in weights(mixed).values()} == {torch.float32}


def test_a_16_bit_checkpoint_trains_in_fp32(pool, job, model, tmp_path):
    reference.load(model("llama")).bfloat16().save_pretrained(tmp_path / "half")
    pool(1).train(tmp_path / "out", *job, "--model", tmp_path / "half", "--tokenizer", model("llama"), "--max-steps 1")
    assert {tensor.dtype for tensor in weights(tmp_path / "out").values()} == {torch.float32}


def overflow_on_the_last_rank(ranks, flags):
    """At step 2 its loss is finite but so large that the scaled gradient overflows fp16."""
    forward, states = LanguageModel.forward, []

    def gradients(job, ddp, batch, scaler):
        states.append([sum(p.double().sum().item() for p in ddp.parameters()), scaler.get_scale()])
        boost = 1e4 if batch.step == 2 and ranks.rank == ranks.size - 1 else 1.0
        with mock.patch.object(LanguageModel, "forward", lambda *args: boost * forward(*args)):
            return train_ddp.gradients(job, ddp, batch, scaler)

    train(ranks, flags, gradients=gradients)
    return states


def test_an_fp16_overflow_on_one_rank_skips_the_step_on_all(pool, job, tmp_path):
    first, second = pool(2).call(
        overflow_on_the_last_rank, words(*job, "--max-steps 4 --precision fp16 --out", tmp_path)
    )
    assert first == second
    sums, scales = zip(*first, strict=True)
    assert sums[0] != sums[1] == sums[2] != sums[3]
    assert scales == (65536, 65536, 32768, 32768)
    skipped = metrics(tmp_path)[1]
    assert skipped["skipped"] and skipped["grad_norm"] is None and math.isfinite(skipped["loss"])
    saved = dict(checkpoint.read(tmp_path / "checkpoints" / "step-4"))
    assert saved["optimizer/lm.transformer.wte.weight/step"] == 3


def test_eval_only_needs_no_training_data(pool, model, text, tmp_path):
    pool(1).train(tmp_path, "--model", model("gpt2"), "--eval-only --val-data", text)
    rows = reference.cut(reference.stream(model("gpt2"), text), 128)
    expected = reference.mean_loss(reference.load(model("gpt2")), rows).item()
    assert summary(tmp_path)["val_loss"] == pytest.approx(expected, rel=1e-6) and "demo" not in pool(1).output
