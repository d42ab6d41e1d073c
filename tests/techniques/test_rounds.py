"""What crosses the link at a round's end: few bits, masked sums, and nothing for a save."""

import copy
import os
import shutil
from contextlib import ExitStack
from unittest import mock

import numpy as np
import pytest
import reference
import tiny
import torch
import torch.distributed as dist
from harness import Refused, assert_close_weights, assert_identical, checkpoints, column, summary, weights, words
from safetensors.torch import load_file
from test_communication import SCHEDULE, all_batches, parts, targets
from test_federated import client_1_breaks, federated, sites  # noqa: F401
from test_resume import flip
from worker import train

from techniques import sums

pytestmark = pytest.mark.slow


@pytest.fixture
def job(job):
    """Samples are a sixth of a small run, and test_simulated_card.py takes them under every technique."""
    return (*job, "--samples 0")


def rounded(values, bits):
    """To the nearest of the levels that suit a bell curve (Max, 1960), block by block."""
    result = []
    for block in values.flatten().double().split(256):
        levels = torch.arange(2**bits) - (2**bits - 1) / 2
        spacing = {1: 1.596, 2: 0.996, 4: 0.335}[bits] * block[block != 0].square().mean().sqrt()
        chosen = levels[(block[:, None] - spacing * levels).abs().argmin(1)].double()
        fitted = torch.linalg.lstsq(chosen[block != 0, None], block[block != 0, None]).solution
        result.append(chosen * fitted.bfloat16().item() if block.any() else block)
    return torch.cat(result).float().view_as(values)


@pytest.mark.parametrize(("bits", "error"), [(1, 0.3634), (2, 0.1188), (4, 0.01154)])
def test_few_bits_lose_what_theory_says(bits, error):
    values = 1e-4 * torch.randn(100_000, generator=torch.Generator().manual_seed(0))
    packed = sums.pack(values, bits)
    assert packed.nbytes == 391 * (2 + 32 * bits) == sums.packed_bytes(100_000, bits)
    back = sums.unpack(packed, bits)[:100_000]
    assert ((back - values).square().sum() / values.square().sum()).item() == pytest.approx(error, rel=0.03)
    assert not sums.unpack(sums.pack(torch.zeros(3), bits), bits).any()
    assert not sums.scales_of(sums.pack(torch.tensor([1, torch.inf]), bits), bits).isfinite().any()


def simulate(folder, batches, shares, bits, feedback):
    shared = reference.load(folder)
    workers = [copy.deepcopy(shared) for _ in shares]
    optimizers = [reference.adamw(worker) for worker in workers]
    for start in (0, 3):
        seen = [0] * len(shares)
        for step, batch in enumerate(batches[start : start + 3], start + 1):
            for w, rows in enumerate(parts(batch, shares)):
                if rows:
                    reference.step(workers[w], optimizers[w], rows, reference.rate(step, 6, 1e-3, 1))
                    seen[w] += targets(rows)
        with torch.no_grad():
            for p, *own in zip(shared.parameters(), *(w.parameters() for w in workers), strict=True):
                sent = [rounded(n / sum(seen) * (p - q), bits) for n, q in zip(seen, own, strict=True)]
                lost = [p - q - part * sum(seen) / n for n, q, part in zip(seen, own, sent, strict=True)]
                p -= sum(sent)
                for q, rest in zip(own, lost, strict=True):
                    q.copy_(p - feedback * rest)
    return shared.state_dict()


@pytest.mark.parametrize(("bits", "shares"), [(1, [2, 1]), (2, [1, 1]), (4, [4, 1, 1])])
@pytest.mark.long(but_every=3)
def test_few_bits_match_a_simulation_with_error_feedback(pool, job, model, text, tmp_path, bits, shares):
    """A number on the border between two levels may fall on either side, so a few may differ."""
    flags = (
        f"--max-steps 6 --local-steps 3 --outer-momentum 0 --outer-bits {bits} --shares {','.join(map(str, shares))}"
    )
    got = weights(pool(len(shares)).train(tmp_path, *job, "--model", model("llama"), SCHEDULE, flags))
    agreeing = []
    for feedback in (True, False):
        expected = simulate(model("llama"), all_batches(model("llama"), text, 6), shares, bits, feedback)
        agreeing.append(torch.cat([(got[name] - expected[name]).flatten().abs() < 3e-5 for name in got]).float().mean())
    assert agreeing[0] > 0.98 and agreeing[1] < 0.7


def as_pcs(ranks, flags, folder, own=()):
    """Each rank is a PC with an --out of its own. Returns the bytes that it put into collectives with the others."""
    sent = []

    def counting(name, place):
        def counted(*arguments, group=None, **options):
            if dist.get_world_size(group) > 1:
                sent.append([name, arguments[place].nbytes])
            return real(*arguments, group=group, **options)

        real = getattr(dist, name)
        return mock.patch.object(dist, name, counted)

    with ExitStack() as stack:
        for patch in (
            mock.patch.dict(os.environ, LOCAL_WORLD_SIZE="1", GROUP_RANK=str(ranks.rank)),
            mock.patch.multiple(ranks.peers, node=ranks.rank, local_rank=0, last_resort=None),
            *(counting("all_reduce", 0), counting("broadcast", 0), counting("all_gather", 1)),
        ):
            stack.enter_context(patch)
        train(ranks, [*flags, "--out", f"{folder}/pc{ranks.rank}", *(own[ranks.rank] if own else ())])
    return sent


def test_between_pcs_a_save_sends_nothing_and_a_resume_is_exact(pool, job, tmp_path):
    flags = words(*job, "--max-steps 9 --local-steps 3 --save-every 3 --outer-bits 2 --precision fp16")
    sent = pool(2).call(as_pcs, flags, tmp_path / "unbroken")[1]
    a_round = sum(sums.packed_bytes(t.numel(), 2) for t in weights(tmp_path / "unbroken/pc0").values())
    assert [entry for entry in sent if entry[1] > 500] == 3 * [["all_gather", a_round]]
    assert summary(tmp_path / "unbroken/pc0")["bytes_per_step"] == a_round // 3

    pool(2).call(as_pcs, [*flags, "--stop-after", "6"], tmp_path / "paused")
    for name in ("damaged", "new"):
        shutil.copytree(tmp_path / "paused", tmp_path / name)
    pool(2).call(as_pcs, flags, tmp_path / "paused")
    assert_identical(tmp_path / "paused/pc0", tmp_path / "unbroken/pc0")
    assert "reset" not in pool(2).output and not checkpoints(tmp_path / "paused/pc1")

    shutil.rmtree(tmp_path / "new/pc1")
    pool(2).call(as_pcs, flags, tmp_path / "new")
    assert "worker 1 has no optimizer state" in pool(2).output and "worker 0" not in pool(2).output
    for part in tmp_path.glob("damaged/pc*/checkpoints/worker-*/step-6/part-0.safetensors"):
        flip(part)
    with pytest.raises(Refused, match=r"step-6, this PC's optimizer, is damaged \(part-0"):
        pool(2).call(as_pcs, flags, tmp_path / "damaged")


def recorded(ranks, flags, folder):
    """Keeps each large message as this client hands it over, and its change in the clear."""
    from techniques.secure_aggregation import Masked

    real, add_up, found = dist.all_reduce, Masked.add_up, {"sent": [], "changes": [], "sums": []}

    def all_reduce(tensor, **options):
        if not tensor.is_floating_point() or tensor.numel() > 99:
            found["sent"].append(tensor.clone())
        return real(tensor, **options)

    def noting(self, change):
        found["changes"].append(list(change()))
        found["sums"].append([total for total, _ in add_up(self, change)])
        return ((total.clone(), None) for total in found["sums"][-1])

    with mock.patch.object(dist, "all_reduce", all_reduce), mock.patch.object(Masked, "add_up", noting):
        train(ranks, flags)
    torch.save(found, f"{folder}/{ranks.rank}.pt")


def is_uniform(words):
    """By a chi-square test of each of a word's bytes, which noise fails once in 10**9 times."""
    lanes = words.view(torch.uint8).view(len(words), -1).numpy().T
    counts = np.array([np.bincount(lane, minlength=256) for lane in lanes])
    return bool((((counts - len(words) / 256) ** 2).sum(1) / (len(words) / 256) < 430).all())


def test_a_client_sends_noise_and_the_sum_is_right(pool, federated, tmp_path):  # noqa: F811
    starts = []
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        pool(3).call(recorded, words(*federated, "--secure-sum --out", tmp_path / name / "out"), tmp_path / name)
        starts.append([torch.load(tmp_path / name / f"{rank}.pt") for rank in range(3)])
    for client, again in zip(*starts, strict=True):
        bounds, updates = client["sent"][0::2], client["sent"][1::2]
        assert len(updates) == 3 and all(len(words) > 5000 and is_uniform(words) for words in updates)
        assert all((numbers.abs() > 2**41).float().mean() > 0.9 for numbers in bounds)  # in the clear, under 2**40
        assert is_uniform(updates[0] - updates[1])  # a new mask in every round
        assert is_uniform(updates[0] - again["sent"][1])  # and new keys at every start, for the same update
    sent = [client["sent"][1] for client in starts[0]]
    assert is_uniform(sent[0] + sent[1]) and not is_uniform(sent[0] + sent[1] + sent[2])

    for number, totals in enumerate(starts[0][0]["sums"]):
        for total, *changes in zip(totals, *(client["changes"][number] for client in starts[0]), strict=True):
            step = sum(change.abs().max() for change in changes) / 2**15
            assert (total - sum(changes)).abs().max() <= 1.52 * step  # each of three rounds by half a step
    assert_identical(tmp_path / "first/out", tmp_path / "second/out")
    plain = pool(3).train(tmp_path / "plain", *federated)
    assert_close_weights(weights(tmp_path / "first/out"), weights(plain), 2e-4)


def test_two_updates_are_never_added_up(pool, federated, model, tmp_path):  # noqa: F811
    with pytest.raises(Refused, match="needs 3 clients or more, not 2"):
        pool(2).train(tmp_path / "out", *federated, "--secure-sum")
    flags = words(*federated, "--secure-sum --max-steps 9 --stop-after 3 --out", tmp_path / "out")
    pool(3).call(client_1_breaks, flags, "loss")
    assert "this round is dropped" in pool(3).output and column(tmp_path / "out", "loss") == [None]
    assert_close_weights(weights(tmp_path / "out"), load_file(model("llama") / "model.safetensors"), 0)


@pytest.mark.long
def test_a_round_is_never_added_up_again_with_other_clients(pool, federated, tmp_path):  # noqa: F811
    (tmp_path / "secret-site3.txt").write_text(tiny.text(20, seed=4))
    out, flags = tmp_path / "out", words(*federated, "--secure-sum --max-steps 30")

    def again_from_step_3(clients, until):
        """As if client 0 had died between the sum and its save."""
        shutil.rmtree(out / "checkpoints/step-6")
        pool(clients).call(recorded, words(*flags, "--stop-after", until, "--out", out), tmp_path)
        return len(torch.load(tmp_path / "0.pt")["changes"])

    at_3 = weights(pool(4).train(out, *flags, "--stop-after 3"))
    at_6 = weights(pool(4).train(out, *flags, "--stop-after 6"))
    assert again_from_step_3(3, 6) == 0 and "dropped" in pool(3).output
    assert_close_weights(weights(out), at_3, 0)
    assert again_from_step_3(4, 6) == 1 and "dropped" not in pool(4).output
    assert_close_weights(weights(out), at_6, 0)
    (tmp_path / "secret-site3.txt").write_text(tiny.text(20, seed=5))
    assert again_from_step_3(4, 6) == 0
    assert again_from_step_3(3, 18) == 4 and None not in column(out, "loss")
    notes = sorted(int(path.name.split("-")[1]) for path in out.glob("client-1/checkpoints/worker-*/summed-*"))
    assert notes == [12, 15, 18]
