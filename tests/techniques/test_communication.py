"""Compression and local steps, against one-process simulations of the same algorithms."""

import copy
import math
import os
import signal
import threading
from dataclasses import replace
from unittest import mock

import pytest
import reference
import torch
from harness import (
    LAUNCH,
    ROOT,
    assert_close_weights,
    assert_identical,
    checkpoints,
    column,
    free_port,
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

pytestmark = pytest.mark.slow
SCHEDULE = "--val-fraction 0 --warmup-steps 1 --micro-batch-size 2"


@pytest.fixture
def job(job):
    """Samples are a sixth of a small run, and test_simulated_card.py takes them under every technique."""
    return (*job, "--samples 0")


def parts(batch, shares):
    """Longest row first, each to the rank that would finish soonest."""
    dealt = [[] for _ in shares]
    for row in sorted(batch, key=lambda row: -len(row[0])):
        loads = [(sum(len(r[0]) for r in [*part, row]) / share) for part, share in zip(dealt, shares, strict=True)]
        dealt[loads.index(min(loads))].append(row)
    return dealt


def targets(rows):
    return sum(len(labels) for _, labels in rows)


def all_batches(folder, text, steps, size=6):
    return reference.batches(reference.cut(reference.stream(folder, text), 16), size, steps)


def assert_weights(out, model, atol):
    assert_close_weights(reference.load(out / "model").state_dict(), model.state_dict(), atol)


def simulate_local_steps(folder, batches, shares, teams, length, outer_lr, momentum, skip=None):
    shared = reference.load(folder)
    workers = [copy.deepcopy(shared) for _ in teams]
    optimizers = [reference.adamw(worker) for worker in workers]
    velocity, losses = [torch.zeros_like(p) for p in shared.parameters()], []
    for start in range(0, len(batches), length):
        seen, total = [0] * len(teams), 0
        for step, batch in enumerate(batches[start : start + length], start + 1):
            for w, team in enumerate(teams):
                rows = [row for rank in team for row in parts(batch, shares)[rank]]
                if rows and (w, step) != skip:
                    loss, _ = reference.step(
                        workers[w], optimizers[w], rows, reference.rate(step, len(batches), 1e-3, 1)
                    )
                    seen[w], total = seen[w] + targets(rows), total + loss * targets(rows)
        losses.append(total / sum(seen))
        with torch.no_grad():
            for p, v, *own in zip(shared.parameters(), velocity, *(w.parameters() for w in workers), strict=True):
                change = sum((n / sum(seen) * (p - q)).bfloat16() for n, q in zip(seen, own, strict=True)).float()
                v.mul_(momentum).add_(change)
                p -= outer_lr * (change + momentum * v)
                for q in own:
                    q.copy_(p)
    return shared, losses


@pytest.mark.parametrize(("shares", "outer"), [([2, 1], (0.7, 0.9)), ([1, 1], (1.0, 0.0)), ([4, 1, 1], (0.8, 0.5))])
@pytest.mark.long(but_every=3)
def test_local_steps_match_a_simulation(pool, job, model, text, tmp_path, shares, outer):
    """Eight steps make two rounds of three and a partial one, across an epoch's short last batch."""
    flags = f"--max-steps 8 --local-steps 3 --outer-lr {outer[0]} --outer-momentum {outer[1]}"
    llama = model("llama")  # GPT-2's key bias has a true gradient of 0, and Adam makes steps of its rounding noise
    pool(len(shares)).train(tmp_path, *job, "--model", llama, SCHEDULE, flags, "--shares", ",".join(map(str, shares)))
    batches, teams = all_batches(model("gpt2"), text, 8), [[rank] for rank in range(len(shares))]
    shared, losses = simulate_local_steps(llama, batches, shares, teams, 3, *outer)
    assert column(tmp_path, "step") == [3, 6, 8] and summary(tmp_path)["tokens"] == sum(map(targets, batches))
    assert column(tmp_path, "loss") == pytest.approx(losses, rel=1e-4)
    assert_weights(tmp_path, shared, 1e-4)


@pytest.mark.long
def test_a_worker_is_a_pc_with_ddp_inside(start, job, model, text, tmp_path):
    flags = (
        *job,
        SCHEDULE,
        f"--max-steps 5 --local-steps 3 --outer-lr 0.7 --outer-momentum 0.9 --master-port {free_port()}",
    )
    pcs = [
        start(
            python(
                LAUNCH,
                *flags,
                f"--nnodes 2 --node-rank {pc} --nproc-per-node {2 - pc} --master-addr 127.0.0.1 --out out",
                "--trusted-network",
            ),
            {"HIDDEN_PACKAGES": ""},
        )
        for pc in (0, 1)
    ]
    for pc in pcs:
        pc.succeed()
    shared, _ = simulate_local_steps(
        model("gpt2"), all_batches(model("gpt2"), text, 5), [1, 1, 1], [[0, 1], [2]], 3, 0.7, 0.9
    )
    assert_weights(tmp_path / "out", shared, 1e-4)


def disturbed(ranks, flags, at, how):
    """On the last rank, at one step: a stop request, or a loss multiplied by a number."""
    forward = LanguageModel.forward

    def gradients(job, ddp, batch, scaler):
        now = batch.step == at and ranks.rank == ranks.size - 1
        if now and how == "stop":
            job.ranks.peers.stop.set()
        factor = float(how) if now and how != "stop" else 1.0
        with mock.patch.object(LanguageModel, "forward", lambda *args: factor * forward(*args)):
            return train_ddp.gradients(job, ddp, batch, scaler)

    # A stop flag that the listener does not see, so that it cannot reach the pool's later cases.
    peers = copy.copy(ranks.peers)
    peers.stop = threading.Event()
    train(replace(ranks, peers=peers), flags, gradients=gradients)
    ranks.peers.gathers = peers.gathers


def test_a_non_finite_step_is_skipped_by_its_worker_alone(pool, job, model, text, tmp_path):
    flags = words(*job, SCHEDULE, "--max-steps 4 --local-steps 4 --outer-lr 0.7 --outer-momentum 0.9 --out", tmp_path)
    pool(2).call(disturbed, flags, 2, "nan")
    batches = all_batches(model("gpt2"), text, 4)
    shared, _ = simulate_local_steps(model("gpt2"), batches, [1, 1], [[0], [1]], 4, 0.7, 0.9, skip=(1, 2))
    assert_weights(tmp_path, shared, 1e-4)
    assert "worker 1 skipped 1" in pool(2).output


@pytest.mark.parametrize("extra", ["--precision fp16", "--lora 2 --shares 2,1", "--optimizer muon", "--outer-bits 1"])
@pytest.mark.long
def test_a_stop_in_mid_round_drops_it_and_resumes_exactly(pool, job, tmp_path, extra):
    flags = (*job, "--max-steps 11 --local-steps 3 --dropout 0.1", extra)
    overflow = (2, "1e4" if "fp16" in extra else "1")  # then the workers' loss scales differ
    pool(2).call(disturbed, words(*flags, "--out", tmp_path / "unbroken"), *overflow)
    out = tmp_path / "broken"
    pool(2).call(disturbed, words(*flags, "--stop-after 2 --out", out), *overflow)
    assert checkpoints(out) == [3]  # a pause waits for the round's end
    pool(2).call(disturbed, words(*flags, "--out", out), 8, "stop")
    assert checkpoints(out) == [3, 6] and "stopped and saved at step 6" in pool(2).output
    pool(2).call(disturbed, words(*flags, "--stop-after 6 --out", tmp_path / "paused"), *overflow)
    assert_identical(out, tmp_path / "paused")  # model/ has the shared weights, not the dropped round's
    assert_identical(pool(2).train(out, *flags), tmp_path / "unbroken")


@pytest.mark.long
def test_other_worker_counts_go_on_from_the_shared_weights_and_say_what_is_reset(pool, job, tmp_path):
    flags = (*job, "--max-steps 10 --eval-every 2")
    pool(2).train(tmp_path, *flags, "--stop-after 2")
    pool(2).train(tmp_path, *flags, "--local-steps 2 --stop-after 4")
    assert "outer momentum starts at zero" in pool(2).output
    shared = summary(tmp_path)["val_loss"]
    pool(3).train(tmp_path, *flags, "--local-steps 2 --eval-only")
    assert summary(tmp_path)["val_loss"] == pytest.approx(shared, rel=1e-6)
    pool(3).train(tmp_path, *flags, "--local-steps 2 --stop-after 8")
    assert "had 2 workers and there are now 3" in pool(3).output
    pool(1).train(tmp_path, *flags)
    assert "--local-steps from 2 to unset" in pool(1).output and checkpoints(tmp_path) == [8, 10]
    assert column(tmp_path, "val_loss")[-1] < column(tmp_path, "val_loss")[0]


@pytest.mark.parametrize("technique", ["--local-steps 7", "--compress powersgd"])
@pytest.mark.long
def test_a_real_signal(start, pool, job, tmp_path, technique):
    flags, out = (*job, "--max-steps 100000 --warmup-steps 0 --bucket-mb 0.02", technique), tmp_path / "out"
    run = start(torchrun(2, ROOT / "tests" / "slow.py", "micro-batch", *flags, "--out out"))
    run.until(lambda: len(metrics(out)) > 3)
    (tmp_path / "slow").touch()  # rank 1 gets stuck in a micro-batch, and rank 0 waits for it
    run.until((tmp_path / "reached").exists)
    os.kill(run.workers()[1], signal.SIGINT)
    run.succeed(25)
    step = checkpoints(out)[-1]
    assert step == metrics(out)[-1]["step"]
    pool(2).train(out, *flags, "--stop-after", step + 7)
    if "local" in technique:
        assert_identical(out, pool(2).train(tmp_path / "unbroken", *flags, "--stop-after", step + 7))
    else:
        assert "error buffers start again" in pool(2).output and checkpoints(out)[-1] == step + 7


def simulate_compression(folder, batches, shares, reduce):
    model, norms = reference.load(folder), []
    optimizer = reference.adamw(model)
    for step, batch in enumerate(batches, 1):
        local = [
            torch.autograd.grad(
                reference.mean_loss(model, rows) * targets(rows) / targets(batch), list(model.parameters())
            )
            for rows in parts(batch, shares)
        ]
        for i, (p, *grads) in enumerate(zip(model.parameters(), *local, strict=True)):
            p.grad = reduce(step, i, grads)
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        for group in optimizer.param_groups:
            group["lr"] = reference.rate(step, len(batches), 1e-3, 1)
        optimizer.step()
    return model, norms


@pytest.mark.parametrize("kind", ["fp16", "bf16"])
@pytest.mark.long(but_every=2)
def test_16_bit_gradients_match_a_simulation(pool, job, model, text, tmp_path, kind):
    dtype, flags = {"fp16": torch.float16, "bf16": torch.bfloat16}[kind], (*job, "--model", model("llama"), SCHEDULE)
    out = pool(2).train(tmp_path / kind, *flags, "--max-steps 3 --shares 2,1 --compress", kind)
    plain = pool(2).train(tmp_path / "plain", *flags, "--max-steps 3 --shares 2,1")
    _, norms = simulate_compression(
        model("llama"),
        all_batches(model("llama"), text, 3),
        [2, 1],
        lambda step, i, grads: sum(g.to(dtype) for g in grads).float(),
    )
    assert column(out, "grad_norm") == pytest.approx(norms, rel=2e-5)
    assert column(out, "grad_norm") != column(plain, "grad_norm")
    assert (
        summary(out)["bytes_per_step"] * 2
        == summary(plain)["bytes_per_step"]
        == 4 * sum(t.numel() for t in weights(out).values())
    )


def from_a_known_start(ranks, flags):
    """PowerSGD starts from random directions, which here are the same for every matrix."""
    with mock.patch("torch.randn", lambda count, *shape, **options: directions(*shape).expand(count, -1, -1)):
        train(ranks, flags)


def directions(size, rank):
    return torch.rand(size, rank, generator=torch.Generator().manual_seed(0)) - 0.5


def test_powersgd_matches_a_simulation_with_several_buckets(pool, job, model, text, tmp_path):
    errors, qs = {}, {}

    def reduce(step, i, grads):
        total = sum(grads)
        if step <= 2 or total.ndim == 1 or 2 * 4 * sum(total.shape) >= total.numel():
            return total
        total = total + errors.get(i, 0)  # it is linear, so the ranks' error buffers can be one
        p = torch.linalg.qr(total @ qs.get(i, directions(total.shape[1], 4))).Q
        qs[i] = total.T @ p
        errors[i] = total - p @ qs[i].T
        return p @ qs[i].T

    flags = "--max-steps 4 --shares 2,1 --compress powersgd --powersgd-rank 4 --bucket-mb 0.02 --out"
    pool(2).call(from_a_known_start, words(*job, "--model", model("llama"), SCHEDULE, flags, tmp_path))
    trained, norms = simulate_compression(model("llama"), all_batches(model("llama"), text, 4), [2, 1], reduce)
    assert len(qs) > 10 and column(tmp_path, "grad_norm") == pytest.approx(norms, rel=1e-3)
    assert_weights(tmp_path, trained, 2e-4)


@pytest.mark.parametrize("kind", ["powersgd --powersgd-rank 1", "powersgd", "fp16", "bf16"])
@pytest.mark.parametrize("extra", ["", "--lora 8"])
@pytest.mark.long(but_every=8)
def test_compression_survives_an_fp16_overflow(pool, job, tmp_path, kind, extra):
    flags = words(*job, f"--max-steps 8 --shares 2,1 --precision fp16 --compress {kind}", extra, "--out", tmp_path)
    pool(2).call(disturbed, flags, 4, "1e5")
    assert [row["step"] for row in metrics(tmp_path, "skipped")] == [4]
    assert all(math.isfinite(norm) for norm in column(tmp_path, "grad_norm")[4:])
    assert all(tensor.isfinite().all() for _, tensor in checkpoint.read(tmp_path / "checkpoints" / "step-8"))
    assert column(tmp_path, "val_loss")[-1] < column(tmp_path, "val_loss")[0]


def test_dry_run_estimates_the_bytes(pool, job, tmp_path):
    size = sum(p.numel() for p in reference.load(job[1]).parameters())
    pool(2).train(tmp_path, *job, "--dry-run --max-steps 8 --local-steps 4")
    assert f"{2 * size / 4 / 1024:.0f} KiB a step from each worker" in pool(2).output
