"""What only a GPU can show. bench/gpu.sh runs these; without CUDA they are skipped."""

import importlib.util
import warnings

import pytest
import torch
import torch.distributed as dist
from harness import ROOT, assert_same_to_rounding, column, summary, weights, words
from worker import train

import train_ddp

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
CUDA = "--device cuda"


@pytest.fixture
def gpus(pool):
    return pool(torch.cuda.device_count(), CUDA)


def assert_close(out, exact, tolerance):
    assert column(out, "loss") == pytest.approx(column(exact, "loss"), rel=tolerance)
    assert column(out, "grad_norm") == pytest.approx(column(exact, "grad_norm"), rel=10 * tolerance)
    assert summary(out)["val_loss"] == pytest.approx(summary(exact)["val_loss"], rel=tolerance)


def setup(ranks):
    return [dist.get_backend(ranks.gradients), dist.get_backend(ranks.control), ranks.device.index]


def test_nccl_with_a_gpu_for_each_rank(gpus):
    assert gpus.call(setup) == [["nccl", "gloo", rank] for rank in range(gpus.size)]


@pytest.mark.parametrize("precision", ["fp32", "auto", "fp16"])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_ddp_over_nccl_matches_the_cpu(gpus, pool, job, model, tmp_path, family, precision):
    flags = (*job, "--model", model(family), "--max-steps 6 --micro-batch-size 2")
    exact = pool(1).train(tmp_path / "cpu", *flags)
    out = gpus.train(tmp_path / "gpu", *flags, CUDA, "--shares auto --precision", precision)
    assert_close(out, exact, 1e-3 if precision == "fp32" else 1e-2)
    assert {tensor.dtype for tensor in weights(out).values()} == {torch.float32}


@pytest.mark.parametrize("extra", ["--activation-checkpointing", "--optimizer muon", "--lora 4", "--compile"])
def test_packed_chats_with_each_option(gpus, pool, job, model, chats, tmp_path, extra):
    if "lora" in extra and not importlib.util.find_spec("peft"):
        pytest.skip("needs peft")
    flags = (*job, "--model", model("llama"), "--data", chats, "--seq-len 128 --max-steps 3")
    exact = pool(1).train(tmp_path / "cpu", *flags, extra.replace("--compile", ""))
    assert_close(gpus.train(tmp_path / "gpu", *flags, CUDA, extra), exact, 1e-2)


@pytest.mark.parametrize("precision", ["auto", "fp16"])
@pytest.mark.parametrize("way", ["--shard optimizer", "--shard model", "--shard model --offload", "--pipeline 2"])
def test_a_split_model_matches_the_cpu(gpus, pool, job, tmp_path, way, precision):
    ranks = pool(2, CUDA) if "pipeline" in way else gpus  # with one card, two ranks share it over gloo
    exact = pool(1).train(tmp_path / "cpu", *job, "--max-steps 4")
    flags = (*job, "--max-steps 4", CUDA, way, "--precision", precision)
    ranks.train(tmp_path / "gpu", *flags, "--stop-after 2")
    assert_close(ranks.train(tmp_path / "gpu", *flags), exact, 1e-2)


@pytest.mark.parametrize("way", ["--local-steps 2", "--federated --local-steps 2", "--noise-multiplier 0.5"])
def test_the_other_techniques_learn(gpus, job, chats, tmp_path, way):
    if "noise" in way and not importlib.util.find_spec("opacus"):
        pytest.skip("needs opacus")
    gpus.train(tmp_path, *job, "--data", chats, "--seq-len 128 --max-steps 20 --val-fraction 0.2", CUDA, way)
    assert column(tmp_path, "val_loss")[-1] < column(tmp_path, "val_loss")[0]


def test_resuming_on_the_gpus_and_on_a_cpu(gpus, pool, job, tmp_path):
    flags = (*job, "--max-steps 6 --precision fp32")
    unbroken = gpus.train(tmp_path / "unbroken", *flags, CUDA)
    for name, second, device in (("gpu", gpus, CUDA), ("cpu", pool(1), "")):
        gpus.train(tmp_path / name, *flags, CUDA, "--stop-after 3")
        second.train(tmp_path / name, *flags, device)
    assert_same_to_rounding(tmp_path / "gpu", unbroken)
    assert_close(tmp_path / "cpu", unbroken, 1e-3)


def test_more_ranks_than_gpus_share_them_over_gloo(pool, job, tmp_path):
    crowd = pool(torch.cuda.device_count() + 1, CUDA)
    assert {backend for backend, _, _ in crowd.call(setup)} == {"gloo"}
    assert "more ranks than GPUs" in crowd.process.output
    exact = pool(1).train(tmp_path / "cpu", *job, "--max-steps 3")
    assert_close(crowd.train(tmp_path / "gpu", *job, CUDA, "--max-steps 3"), exact, 1e-2)


def syncs_between_micro_batches(ranks, flags):
    found = []

    def gradients(*arguments):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            loss = train_ddp.gradients(*arguments)
            torch.cuda.set_sync_debug_mode("default")
        ours = {str(path) for path in ROOT.glob("*.py")}
        found.extend(
            f"{w.filename}:{w.lineno}" for w in caught if "synchroniz" in str(w.message) and w.filename in ours
        )
        return loss

    train(ranks, flags, gradients=gradients)
    return found


def test_no_sync_of_ours_between_micro_batches(gpus, job, tmp_path):
    flags = words(*job, CUDA, "--max-steps 3 --micro-batch-size 1 --precision fp16 --out", tmp_path)
    assert gpus.call(syncs_between_micro_batches, flags) == gpus.size * [[]]
