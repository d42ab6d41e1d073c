"""--lean: six bytes a parameter, right on average, the same on every replica and after a resume."""

import hashlib
from unittest import mock

import pytest
import torch
from counts import fresh_compiler
from harness import Refused, assert_identical, column, words
from worker import train

import checkpoint
from optimizers import lean as lean_module
from optimizers.lean import LeanAdamW

pytest.importorskip("bitsandbytes")
WAYS = ["", "--shard optimizer", "--shard model", "--pipeline 2"]


@pytest.fixture
def job(job):
    """Samples are a sixth of a small run, and test_simulated_card.py takes them under every technique."""
    return (*job, "--samples 0")


def stepped(optimizer_for, dtype, steps, lr):
    random = torch.Generator().manual_seed(0)
    start = torch.randn(64, 1024, generator=random).bfloat16()
    p, direction = torch.nn.Parameter(start.to(dtype, copy=True)), torch.randn(64, 1024, generator=random)
    optimizer = optimizer_for([{"params": [p], "weight_decay": 0.1}], lr=lr, betas=(0.9, 0.95))
    for _ in range(steps):
        p.grad = (direction + torch.randn(64, 1024, generator=random)).bfloat16().to(dtype)
        optimizer.step()
    return p.detach().float() - start.float(), p, optimizer


def lean(groups, **options):
    return LeanAdamW(groups, seed=0, **options)


def test_updates_that_bf16_rounds_away_arrive_on_average():
    exact = stepped(torch.optim.AdamW, torch.float32, 50, 5e-5)[0]

    def arrived(optimizer_for):
        return float((stepped(optimizer_for, torch.bfloat16, 50, 5e-5)[0] * exact).sum() / exact.square().sum())

    assert arrived(lean) == pytest.approx(1, abs=0.03) and arrived(torch.optim.AdamW) < 0.1


def test_large_updates_follow_adamw_in_six_bytes():
    exact, (ours, p, optimizer) = (
        stepped(torch.optim.AdamW, torch.float32, 20, 0.05)[0],
        stepped(lean, torch.bfloat16, 20, 0.05),
    )
    assert (ours - exact).norm() < 0.05 * exact.norm()
    assert sum(t.nbytes for t in (p, p.grad, *optimizer.state[p].values())) / p.numel() < 6.05


def digests(ranks, flags):
    found = {}

    def state(model, optimizer):
        for name, p in model.named_parameters():
            if p.requires_grad:
                found[name] = hashlib.sha256(p.detach().view(torch.uint8).numpy().tobytes()).hexdigest()
        return checkpoint.state(model, optimizer)

    train(ranks, flags, state=state)
    return found


@pytest.mark.slow
@pytest.mark.parametrize(("size", "way"), [(2, "--shard optimizer"), (3, ""), (4, "--pipeline 2")])
@pytest.mark.long(but_every=3)
def test_replicas_and_tied_copies_stay_bit_identical(pool, job, tmp_path, size, way):
    by_rank = pool(size).call(digests, words(*job, "--lean --max-steps 3", way, "--out", tmp_path))
    for name in set().union(*by_rank):
        copies = [found[name] for found in by_rank if name in found]
        assert len(copies) > 1 and len(set(copies)) == 1, name


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.long(but_every=4)
def test_it_stays_near_adamw_says_so_and_resumes_exactly(pool, job, tmp_path, way):
    flags = (*job, "--max-steps 6 --lr 1e-2")
    pool(2).train(tmp_path / "paused", *flags, "--lean --stop-after 2", way)
    assert "differs slightly" in pool(2).output
    unbroken = pool(2).train(tmp_path / "unbroken", *flags, "--lean", way)
    assert_identical(pool(2).train(tmp_path / "paused", *flags, "--lean", way), unbroken)
    assert column(unbroken, "loss") == pytest.approx(
        column(pool(1).train(tmp_path / "adamw", *flags), "loss"), rel=5e-3
    )


@pytest.mark.slow
@pytest.mark.long
def test_one_run_goes_through_every_way_but_keeps_the_flag(pool, job, tmp_path):
    flags = (*job, "--max-steps 5 --lr 1e-2")
    for step, way in enumerate(WAYS, 1):
        pool(2).train(tmp_path / "moved", *flags, f"--lean --stop-after {step}", way)
    with pytest.raises(Refused, match="different --lean"):
        pool(1).train(tmp_path / "moved", *flags)
    moved, stayed = (pool(1).train(tmp_path / name, *flags, "--lean") for name in ("moved", "stayed"))
    assert column(moved, "loss") == pytest.approx(column(stayed, "loss"), rel=2e-3)


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.long)])
@pytest.mark.parametrize("columns", [300, 512, 40])
@pytest.mark.long(but_every=6)
def test_the_compiled_update_follows_adamw_and_shares_its_state_with_the_plain_one(backend, columns):
    random = torch.Generator().manual_seed(0)
    start, *grads = torch.randn(9, 40, columns, generator=random).bfloat16()
    exact, ours = torch.nn.Parameter(start.float()), torch.nn.Parameter(start.clone())
    adamw = torch.optim.AdamW([exact], 0.05, (0.9, 0.95), weight_decay=0.1)
    with fresh_compiler(backend=backend), mock.patch.dict(lean_module.CHUNK, cpu=16 * columns):
        both = [LeanAdamW([{"params": [ours], "weight_decay": 0.1}], 0.05, (0.9, 0.95), 0, on) for on in (True, False)]
        both[1].state = both[0].state
        for step, grad in enumerate(grads):
            exact.grad, ours.grad = grad.float(), grad
            adamw.step()
            both[step % 4 == 2].step()
    assert (ours - exact).norm() < 0.05 * (exact - start).norm()


def test_a_slice_is_rounded_like_its_rows_of_the_whole_weight():
    start, grad = torch.randn(2, 8, 256, generator=torch.Generator().manual_seed(0)).bfloat16()
    whole, part = torch.nn.Parameter(start.clone()), torch.nn.Parameter(start[5:].clone())
    whole.grad, part.grad = grad, grad[5:]
    optimizer = lean([{"params": [whole, part], "weight_decay": 0.1}], lr=1e-3, betas=(0.9, 0.95))
    optimizer.first_rows[part] = 5
    optimizer.step()
    assert torch.equal(part, whole[5:]) and not torch.equal(part, start[5:])
