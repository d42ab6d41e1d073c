"""What only a GPU can show. bench/gpu.sh runs these; without CUDA they are skipped.

`bash tests/run.sh --all tests/test_cuda.py` runs the long ones too.
HOMETRAIN_TEST_DEVICE=cpu runs them on two CPU ranks, which tests only the tests.
"""

import functools
import os
import re
import shutil
import signal
import sys
import threading
import time
import warnings
from contextlib import ExitStack
from unittest import mock

import pytest
import test_sampling
import tiny
import torch
import torch.distributed as dist
from every_feature import CASES, Case, assert_as_on_cpus, data, flags, on_cpus  # noqa: F401
from harness import (
    TRAIN,
    NcclPool,
    assert_same_to_rounding,
    checkpoints,
    column,
    metrics,
    summary,
    torchrun,
    weights,
    words,
)
from safetensors.torch import load_file, save_file
from torch.nn.attention import SDPBackend, sdpa_kernel
from worker import saving, train

import train_ddp
from modeling import probes, sdpa
from system import hardware, link, memory

DEVICE = os.environ.get("HOMETRAIN_TEST_DEVICE", "cuda")
pytestmark = pytest.mark.skipif(DEVICE == "cuda" and not torch.cuda.is_available(), reason="needs a CUDA GPU")
only_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="has no meaning on a CPU")
CUDA = f"--device {DEVICE}"


@pytest.fixture
def gpus(pool):
    return pool(max(2, torch.cuda.device_count()), CUDA, NcclPool)


@pytest.fixture(scope="module")
def model(model, tmp_path_factory):
    """The weights fit in bf16, as published ones do. Else a card would round them first, and get other 4-bit codes."""

    @functools.cache
    def get(family, **changes):
        folder = shutil.copytree(model(family, **changes), tmp_path_factory.mktemp(family), dirs_exist_ok=True)
        stored = load_file(folder / "model.safetensors")
        rounded = {name: weight.bfloat16().float() for name, weight in stored.items()}
        save_file(rounded, folder / "model.safetensors", {"format": "pt"})
        return folder

    return get


def assert_close(out, exact, tolerance):
    assert column(out, "loss") == pytest.approx(column(exact, "loss"), rel=tolerance)
    assert column(out, "grad_norm") == pytest.approx(column(exact, "grad_norm"), rel=10 * tolerance)
    assert summary(out)["val_loss"] == pytest.approx(summary(exact)["val_loss"], rel=tolerance)


def setup(ranks):
    return [dist.get_backend(ranks.gradients), dist.get_backend(ranks.control), ranks.device.index]


@only_cuda
def test_gradients_go_over_nccl_and_control_over_gloo(gpus):
    assert gpus.call(setup) == [["nccl", "gloo", rank % torch.cuda.device_count()] for rank in range(gpus.size)]


@pytest.mark.parametrize("precision", ["fp32", "auto", "fp16"])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_ddp_over_nccl_matches_the_cpu(gpus, pool, job, model, tmp_path, family, precision):
    flags = (*job, "--model", model(family), "--max-steps 6 --micro-batch-size 2")
    exact = pool(1).train(tmp_path / "cpu", *flags)
    out = gpus.train(tmp_path / "gpu", *flags, CUDA, "--shares auto --precision", precision)
    assert_close(out, exact, 1e-3 if precision == "fp32" else 1e-2)
    assert {tensor.dtype for tensor in weights(out).values()} == {torch.float32}


def train_as(ranks, flags, card):
    """Train with this card, or with only what an RTX 20xx has: fp16, and no flash attention."""
    with ExitStack() as stack:
        if card == "20xx":
            stack.enter_context(mock.patch.object(hardware, "has_native_bf16", return_value=False))
            stack.enter_context(sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]))
        stack.callback(sdpa._torch_offers_flash.cache_clear)
        sdpa._torch_offers_flash.cache_clear()
        stack.enter_context(mock.patch("running.samples.ANSWER_TOKENS", 6))
        train(ranks, flags)


def need_packages(flags):
    wanted = {"peft": "--lora", "bitsandbytes": "quantize|--lean", "opacus": "--noise", "cryptography": "--secure"}
    for package, pattern in wanted.items():
        if re.search(pattern, flags):
            pytest.importorskip(package)


WITHOUT_ALL = {  # so few that bench/gpu.sh has time for them
    "own": "chats, muon, qlora, lean, shard optimizer, shard model, offload 4 bits, pipeline, pipeline qlora, dpo, "
    "teacher, keep hybrid, rewards pipeline, compile qlora",
    "20xx": "chats, offload, pipeline",
}


@pytest.mark.parametrize(
    ("name", "card"),
    [
        pytest.param(name, card, marks=[] if name in short.split(", ") else pytest.mark.long)
        for card, short in WITHOUT_ALL.items()
        for name in CASES
    ],
)
def test_a_run_pauses_resumes_and_matches_the_cpu(pool, flags, model, on_cpus, tmp_path, name, card):
    case = CASES[name]
    need_packages(case.flags)
    if "--lean" in case.flags and (card == "20xx" or not hardware.has_native_bf16(torch.device(DEVICE))):
        pytest.skip("needs bf16")
    ranks, command = pool(case.ranks, CUDA, NcclPool), words(*flags(case, samples=""), CUDA, "--out", tmp_path)
    ranks.call(train_as, words(*command, "--stop-after", case.steps // 2), card)
    assert checkpoints(tmp_path) == [case.steps // 2]
    ranks.call(train_as, command, card)
    assert "is not used" not in ranks.output
    assert_as_on_cpus(tmp_path, case, model, on_cpus)


@pytest.mark.parametrize("extra", ["", "--lora 4 --quantize 4bit"])
@pytest.mark.parametrize("family", [name for name in tiny.FAMILIES | tiny.HYBRIDS if name != "bert"])
@pytest.mark.long(but_every=5)
def test_each_family_matches_the_cpu(pool, flags, model, on_cpus, tmp_path, family, extra):
    need_packages(extra)
    case = Case(extra, "chats", family, ranks=1)
    pool(1, CUDA).call(train_as, words(*flags(case, samples=""), CUDA, "--out", tmp_path), "own")
    assert_as_on_cpus(tmp_path, case, model, on_cpus)


@pytest.mark.parametrize("family", [*tiny.HYBRIDS, "gemma2", "mixtral"])
@pytest.mark.long
def test_fp16_finds_a_loss_scale_and_learns(pool, flags, tmp_path, family):
    need_packages("--lora")
    command = words(*flags(Case("--lora 4", "chats", family, steps=24)), CUDA, "--out", tmp_path)
    pool(1, CUDA).call(train_as, command, "20xx")
    assert all(column(tmp_path, "grad_norm")[-4:])
    assert column(tmp_path, "val_loss")[-1] < column(tmp_path, "val_loss")[0]


def with_savers(ranks, flags, savers):
    with saving(**savers):
        train(ranks, flags)


@pytest.mark.parametrize(
    ("extra", "savers"),
    [
        ("--activation-checkpointing", {"inputs_on_host": True}),
        ("--lora 4", {"streamed": 5, "embedding_on_host": True, "loss_rows": 100}),
        ("--lora 4 --quantize 4bit", {"streamed": 6, "recomputed": 6, "inputs_on_host": True}),
        pytest.param("--lora 4 --quantize 4bit --compile", {"streamed": 4, "recomputed": 6}, marks=pytest.mark.long),
    ],
)
@only_cuda
def test_what_waits_on_the_host_comes_back_in_time(pool, job, model, tmp_path, extra, savers):
    """The blocks are so large that a copy takes longer than the host needs to start the next product."""
    need_packages(extra)
    wide = model("llama", hidden_size=1024, intermediate_size=8192, num_hidden_layers=6, initializer_range=0.02)
    flags = (*job, CUDA, "--model", wide, extra, "--max-steps 3 --micro-batch-size 3 --samples 0 --lr 1e-4")
    pool(1, CUDA).call(with_savers, words(*flags, "--out", tmp_path / "host"), savers)
    assert savers.items() <= summary(tmp_path / "host")["settings"].items()
    assert_close(tmp_path / "host", pool(1, CUDA).train(tmp_path / "card", *flags), 1e-3)


def sample_without_tf32(ranks, family, changes):
    torch.set_float32_matmul_precision("highest")  # TF32 would turn a close call
    try:
        return test_sampling.on_a_card(ranks, family, changes)
    finally:
        torch.set_float32_matmul_precision("high")


@only_cuda
@pytest.mark.parametrize(("family", "changes", "is_captured"), [*test_sampling.ON_A_CARD, ("mixtral", {}, None)])
def test_greedy_replies_are_those_of_generate_on_a_cpu(pool, family, changes, is_captured):
    [(wrong, captured)] = pool(1, CUDA).call(sample_without_tf32, family, changes)
    assert not wrong and is_captured in (captured, None)  # whether experts wait for the card depends on the card


@pytest.mark.parametrize("way", ["--local-steps 2", "--federated --local-steps 2", "--noise-multiplier 0.5"])
def test_the_other_techniques_learn(gpus, job, chats, tmp_path, way):
    if "noise" in way:
        pytest.importorskip("opacus")
    gpus.train(tmp_path, *job, "--data", chats, "--seq-len 128 --max-steps 20 --val-fraction 0.2", CUDA, way)
    assert column(tmp_path, "val_loss")[-1] < column(tmp_path, "val_loss")[0]


def test_rewards_are_learnt(gpus, job, model, tmp_path):
    (tmp_path / "odd.py").write_text("def reward(completion_ids): return [ids[0] % 2 for ids in completion_ids]")
    (tmp_path / "prompts.txt").write_text("".join(f"{number}?\n" for number in range(40)))
    flags = "--model", model("llama"), "--data", tmp_path / "prompts.txt", "--reward", tmp_path / "odd.py"
    out = gpus.train(tmp_path / "out", *job, *flags, "--seq-len 64 --reply-tokens 4 --max-steps 19 --lr 2e-2", CUDA)
    assert column(out, "val_reward")[0] < 0.7 and column(out, "val_reward")[-1] > 0.8


def test_resuming_on_the_gpus_and_on_a_cpu(gpus, pool, job, tmp_path):
    flags = (*job, "--max-steps 6 --precision fp32")
    unbroken = gpus.train(tmp_path / "unbroken", *flags, CUDA)
    for name, second, device in (("gpu", gpus, CUDA), ("cpu", pool(1), "")):
        gpus.train(tmp_path / name, *flags, CUDA, "--stop-after 3")
        second.train(tmp_path / name, *flags, device)
    assert_same_to_rounding(tmp_path / "gpu", unbroken)
    assert_close(tmp_path / "cpu", unbroken, 1e-3)


@only_cuda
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
        found.append([f"{w.filename}:{w.lineno}" for w in caught if "synchroniz" in str(w.message)])
        return loss

    train(ranks, flags, gradients=gradients)
    return found


@only_cuda
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_no_sync_in_a_micro_batch(gpus, job, model, chats, tmp_path, family):
    data = ("--data", chats, "--seq-len 128") if family == "llama" else ()
    flags = words(*job, CUDA, "--model", model(family), *data, "--max-steps 3 --micro-batch-size 2 --out", tmp_path)
    assert [steps[1:] for steps in gpus.call(syncs_between_micro_batches, flags)] == gpus.size * [[[], []]]


def varlen_here(ranks):
    kinds = [[32, 8, 64, 64, 0], [4, 1, 256, 256, 512]]  # Llama 3.2's, and Gemma 3's with its window
    return sdpa.has_flash(ranks.device, torch.bfloat16) and [
        probes.varlen_works(kinds, ranks.device, torch.bfloat16, True)
    ]


@only_cuda
def test_variable_length_attention_passes_its_check(gpus):
    if not (found := [works for works in gpus.call(varlen_here) if works]):
        pytest.skip("needs an RTX 30xx or later")
    assert found == len(found) * [[True]], gpus.output


def beyond_the_cap(ranks):
    memory.cap_memory(ranks.device, 2**30)
    try:
        return torch.empty(2**30, dtype=torch.uint8, device=ranks.device).numel()
    except torch.OutOfMemoryError:
        return "refused"
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@only_cuda
def test_memory_is_capped(gpus):
    assert gpus.call(beyond_the_cap) == gpus.size * ["refused"]


def test_4_bit_weights_train_like_whole_ones(gpus, job, model, chats, tmp_path):
    pytest.importorskip("peft")
    pytest.importorskip("bitsandbytes")
    flags = (*job, CUDA, "--model", model("llama", hidden_size=64), "--data", chats, "--seq-len 128 --lora 4")
    whole = gpus.train(tmp_path / "whole", *flags, "--max-steps 6")
    out = gpus.train(tmp_path / "4bit", *flags, "--max-steps 6 --quantize 4bit --activation-checkpointing")
    assert column(whole, "loss") != column(out, "loss") == pytest.approx(column(whole, "loss"), rel=0.02)
    assert column(out, "val_loss")[-1] < column(out, "val_loss")[0]


@pytest.mark.parametrize("kind", ["fp16_gradients", "bf16_gradients", "powersgd_gradients"])
def test_compression_learns_like_plain_ddp(gpus, job, tmp_path, kind):
    flags = (*job, CUDA, "--max-steps 8 --bucket-mb 0.02")
    plain = gpus.train(tmp_path / "plain", *flags)
    out = gpus.train(tmp_path / kind, *flags, "--compress", kind.split("_")[0])
    assert column(out, "loss") == pytest.approx(column(plain, "loss"), rel=0.03 if "power" in kind else 1e-2)
    assert column(out, "grad_norm") != column(plain, "grad_norm")


def test_a_signal_saves_and_the_run_goes_on(start, gpus, job, tmp_path):
    flags, out = (*job, CUDA, "--max-steps 100000 --warmup-steps 0 --precision fp32"), tmp_path / "out"
    run = start(torchrun(gpus.size, TRAIN, *flags, "--out out"))
    run.until(lambda: len(metrics(out)) > 2)
    os.kill(run.workers()[-1], signal.SIGINT)
    assert "stopped and saved" in run.succeed(25)
    until = f"--stop-after {checkpoints(out)[-1] + 2}"
    assert_close(gpus.train(out, *flags, until), gpus.train(tmp_path / "unbroken", *flags, until), 1e-3)


def saves_behind_a_busy_stream(ranks):
    """Whether another thread can copy from the card while the main thread waits for it, as it does in a step."""
    weights, done = torch.ones(2**20, device=ranks.device), threading.Event()
    torch.cuda.synchronize()

    def save():
        time.sleep(0.3)
        with torch.cuda.stream(torch.cuda.Stream(ranks.device)):
            weights.cpu()
        done.set()

    threading.Thread(target=save).start()
    torch.cuda._sleep(5 * 10**9)  # some seconds
    hardware.when_ready(weights[:2]).tolist()
    return done.is_set()


@only_cuda
def test_a_save_gets_past_a_stream_that_is_stuck(pool):
    assert all(pool(1, CUDA).call(saves_behind_a_busy_stream))


def checked_sums(ranks):
    timings = [link.timed_sum(length, ranks.device, ranks.gradients) for length in (16, link.LARGE)]
    return None not in timings and (ranks.link_speed > 0) == (ranks.size > 1)


def test_the_link_sums_rightly_and_is_measured(gpus):
    assert gpus.call(checked_sums) == gpus.size * [True]


@only_cuda
def test_the_launchers_link_test_finds_a_way():
    cards = torch.cuda.device_count()
    assert link.find_working([sys.executable, link.__file__], cards, 30)[1] == "nccl"
