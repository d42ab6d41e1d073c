"""Clients that keep their data, against a one-process simulation of FedAvg."""

import copy
import itertools
import json
import math
import re
import shutil
from unittest import mock

import pytest
import reference
import tiny
import torch
import torch.distributed as dist
import transformers
from harness import (
    LAUNCH,
    Refused,
    assert_close_weights,
    assert_identical,
    checkpoints,
    column,
    free_port,
    metrics,
    python,
    summary,
    weights,
    words,
)
from worker import train

import checkpoint
import config
from control import Peers
from model import LanguageModel
from modeling import fingerprint
from techniques.federated import Technique

pytestmark = pytest.mark.slow
SENTENCES = [90, 12, 30]


@pytest.fixture
def sites(tmp_path):
    for number, count in enumerate(SENTENCES):
        (tmp_path / f"secret-site{number}.txt").write_text(tiny.text(count, seed=number + 1))
    return [tmp_path / f"secret-site{number}.txt" for number in range(len(SENTENCES))]


@pytest.fixture
def federated(job, model, sites, tmp_path):
    settings = "--federated --local-steps 3 --max-steps 7 --batch-size 4 --warmup-steps 1 --val-fraction 0.2"
    return (*job, "--model", model("llama"), "--data", tmp_path / "secret-site{client}.txt", settings)


def split(folder, file):
    ids = reference.stream(folder, file)
    held = round(0.2 * len(ids))
    return reference.cut(ids[:-held], 16), reference.cut(ids[-held:], 16)


def keeping_every_round(ranks, flags):
    with mock.patch.object(checkpoint, "KEEP", 9):
        train(ranks, flags)


def assert_fedavg(out, folder, rounds, outer_lr=1.0, momentum=0.0):
    """`rounds` has the files that take part in each.

    A fresh Adam steps by the gradient's sign, which rounding decides where the gradient is almost 0. So those
    few weights are not compared, and each round is simulated from the weights that the run itself had.
    """
    shared, velocity = reference.load(folder), {}
    for start, files in zip((0, 3, 6), rounds, strict=True):
        own = [split(folder, file)[0] for file in files]
        sizes = [sum(len(labels) for _, labels in rows) for rows in own]
        if not start:
            clients = [copy.deepcopy(shared) for _ in own]
            optimizers = [reference.adamw(client) for client in clients]
        del clients[len(own) :], optimizers[len(own) :]
        unsure = dict.fromkeys(shared.state_dict(), False)
        for client, optimizer, rows in zip(clients, optimizers, own, strict=True):
            client.load_state_dict(shared.state_dict())
            for step, batch in enumerate(reference.batches(rows, 4, 7)[start : start + 3], start + 1):
                reference.step(client, optimizer, batch, reference.rate(step, 7, 1e-3, 1))
                for name, p in client.named_parameters():
                    size = optimizer.state[p]["exp_avg_sq"].sqrt()
                    unsure[name] = unsure[name] | ((size > 0) & (size < 1e-8))
        with torch.no_grad():
            for p, *theirs in zip(shared.parameters(), *(c.parameters() for c in clients), strict=True):
                change = sum((n / sum(sizes) * (p - q)).bfloat16() for n, q in zip(sizes, theirs, strict=True)).float()
                velocity[p] = momentum * velocity.get(p, 0) + change
                p -= outer_lr * (change + momentum * velocity[p])
        saved = dict(checkpoint.read(out / "checkpoints" / f"step-{step}"))
        assert all(key.startswith(("model/", "local/momentum/", "local/workers")) for key in saved)
        saved = {name: saved[f"model/lm.{name}"] for name in shared.state_dict()}
        assert sum(mask.sum() for mask in unsure.values()) < 0.01 * shared.num_parameters()
        assert_close_weights(*({n: w[n] * ~unsure[n] for n in w} for w in (saved, shared.state_dict())))
        shared.load_state_dict(saved)
    return shared


@pytest.mark.parametrize(("size", "outer"), [(2, (0.7, 0.5)), (3, ())])
@pytest.mark.long(but_every=2)
def test_fedavg_matches_a_simulation(pool, federated, model, sites, tmp_path, size, outer):
    out, settings = tmp_path / "out", "--outer-lr {} --outer-momentum {}".format(*outer) if outer else ""
    pool(size).call(keeping_every_round, words(*federated, settings, "--out", out))
    expected = assert_fedavg(out, model("llama"), 3 * [sites[:size]], *outer)
    for folder in (out, *(out / f"client-{number}" for number in range(1, size))):
        assert_close_weights(reference.load(folder / "model").state_dict(), expected.state_dict(), 0)
        assert transformers.AutoTokenizer.from_pretrained(folder / "model").eos_token_id == 0
    held = [split(model("llama"), file)[1] for file in sites[:size]]
    by_client = [summary(out)[f"val_loss_client_{number}"] for number in range(size)]
    assert by_client == pytest.approx([reference.mean_loss(expected, rows).item() for rows in held], rel=1e-5)
    assert summary(out)["val_loss"] == pytest.approx(reference.mean_loss(expected, sum(held, [])).item(), rel=1e-5)


def test_the_outer_muon_evens_out_nesterovs_step_across_a_resume(pool, federated, model, tmp_path):
    for pause in ("--stop-after 3", ""):
        pool(2).call(keeping_every_round, words(*federated, "--outer-optimizer muon --out", tmp_path / "out", pause))
    plain = pool(2).train(tmp_path / "sgd", *federated, "--outer-momentum 0.6 --stop-after 3")
    first, *saved = (
        dict(checkpoint.read(out / "checkpoints" / f"step-{step}"))
        for out, step in [(plain, 3), *((tmp_path / "out", step) for step in (3, 6, 7))]
    )
    for name, p in reference.load(model("llama")).state_dict().items():
        velocities = [state[f"local/momentum/lm.{name}"] for state in saved]
        assert torch.equal(velocities[0], first[f"local/momentum/lm.{name}"])
        for state, before, velocity in zip(saved, [0, *velocities], velocities, strict=False):
            change = velocity - 0.6 * before
            assert (change - change.bfloat16()).abs().max() < 1e-8  # as it was sent, so the momentum was kept
            step = change + 0.6 * velocity
            if p.ndim == 2:
                left, values, right = torch.linalg.svd(step.double(), full_matrices=False)
                even = values / (values**2 + 1e-3 * (values**2).mean()).sqrt()
                step = (left * (even * values.norm() / even.norm()) @ right).float()
            torch.testing.assert_close(state[f"model/lm.{name}"], p - step, rtol=0, atol=1e-6)
            p = state[f"model/lm.{name}"]


@pytest.mark.long
def test_it_resumes_with_and_without_a_client(pool, federated, model, sites, tmp_path):
    shutil.copytree(pool(3).train(tmp_path / "with", *federated, "--stop-after 3"), tmp_path / "without")
    pool(3).call(keeping_every_round, words(*federated, "--out", tmp_path / "with"))
    assert "afresh" not in pool(3).output
    assert_identical(tmp_path / "with", pool(3).train(tmp_path / "unbroken", *federated))
    pool(2).call(keeping_every_round, words(*federated, "--out", tmp_path / "without"))
    assert "clients from 3 to 2" in pool(2).output
    assert_fedavg(tmp_path / "without", model("llama"), [sites, sites[:2], sites[:2]])


def wiretap(ranks, flags, entries=None):
    """All that this rank hands to the store, and to a group that reaches beyond its client."""
    told, sent, gather = [], [], Peers.gather

    def tap(name):
        def tapped(tensor, *args, group=None, **options):
            if dist.get_world_size(group) > 1:
                sent.append(
                    [name, str(tensor.dtype), tensor.flatten().tolist() if tensor.numel() < 99 else tensor.numel()]
                )
            return real(tensor, *args, group=group, **options)

        real = getattr(dist, name)
        return mock.patch.object(dist, name, tapped)

    with (
        tap("all_reduce"),
        tap("broadcast"),
        mock.patch.object(Peers, "gather", lambda peers, value=None: told.append(value) or gather(peers, value)),
    ):
        train(ranks, flags, **entries or {})
    return json.dumps(told), sent


def wiretap_with_own_facts(ranks, flags):
    return wiretap(ranks, flags, {"facts": lambda: {"own_measure": 7.0 + ranks.rank}})[0]


@pytest.mark.parametrize("private", ["", "--noise-multiplier 1"])
def test_a_scripts_own_facts_are_logged_and_stay_with_each_client(pool, federated, chats, tmp_path, private):
    for client in range(2):
        (tmp_path / f"chats{client}.jsonl").write_text("\n".join(chats.read_text().splitlines()[client::2]))
    data = ("--data", tmp_path / "chats{client}.jsonl", "--seq-len 128")
    flags = words(*federated, *data, "--max-steps 3", private, "--out", tmp_path / "out")
    assert not any("own_measure" in told for told in pool(2).call(wiretap_with_own_facts, flags))
    facts = summary(tmp_path / "out")
    assert facts["own_measure"] == 7.0 and ("epsilon_client_1" in facts) == bool(private)


def test_only_adapters_counts_and_losses_travel(pool, federated, tmp_path):
    flags = words(*federated, "--lora 2 --out", tmp_path / "secret-out")
    pool(2).call(wiretap, [*flags, "--stop-after", "3"])
    state = json.loads((tmp_path / "secret-out/checkpoints/step-3/state.json").read_text())
    identity, base = state["identity"], fingerprint.of(state["settings"]["model"])
    saved = dict(checkpoint.read(tmp_path / "secret-out/checkpoints/step-3"))
    assert not [name for name in saved if "optimizer" in name] and identity.keys() == {"model", "tokenizer"}
    adapters = sum(t.numel() for name, t in saved.items() if name.startswith("model/"))
    for told, sent in pool(2).call(wiretap, flags):
        assert "secret" not in told and "garden" not in told
        assert set(re.findall("[0-9a-f]{64}", told)) <= {base, *identity.values()}
        large = [entry for entry in sent if entry[0] == "all_reduce" and isinstance(entry[2], int)]
        assert large == 2 * [["all_reduce", "torch.bfloat16", adapters]]
    torch.testing.assert_close(
        weights(tmp_path / "secret-out"), weights(tmp_path / "secret-out/client-1"), rtol=0, atol=0
    )


def test_other_pcs_learn_no_name_from_client_0s_checkpoint(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    flags = "--data secret.txt --speaker secret --prompts secret.txt --out secret --federated --local-steps 2"
    cfg = config.parse(words(flags))
    settings = vars(cfg) | {"resume": "secret", "typed": {}}
    saved = checkpoint.Saved("secret", {"settings": settings, "identity": {"model": "a", "tokenizer": "b"}})
    assert "secret" not in json.dumps(vars(Technique(cfg).for_other_ranks(saved)))


def client_1_breaks(ranks, flags, how):
    forward, step = LanguageModel.forward, torch.optim.AdamW.step

    def poisoned_step(optimizer):
        step(optimizer)
        optimizer.param_groups[0]["params"][0].data[-1] = math.inf  # a row of the embedding that no loss would see

    patches = {
        "loss": mock.patch.object(
            LanguageModel, "forward", lambda m, *args: forward(m, *args) * (math.nan if m.training else 1)
        ),
        "weight": mock.patch.object(torch.optim.AdamW, "step", poisoned_step),
    }
    with patches[how] if ranks.rank == 1 else mock.MagicMock():
        keeping_every_round(ranks, flags)


@pytest.mark.parametrize("how", ["loss", "weight"])
@pytest.mark.long(but_every=2)
def test_a_non_finite_update_is_rejected_and_its_client_named(pool, federated, model, sites, tmp_path, how):
    pool(3).call(client_1_breaks, words(*federated, "--out", tmp_path / "out"), how)
    assert pool(3).output.count("update of client 1 is not finite") == 3
    assert_fedavg(tmp_path / "out", model("llama"), 3 * [sites[::2]])


def client_1_spoils_its_optimizer_once(ranks, flags):
    step, calls = torch.optim.AdamW.step, itertools.count(1)

    def spoiling(optimizer):
        step(optimizer)
        if ranks.rank == 1 and next(calls) == 1:
            next(iter(optimizer.state.values()))["exp_avg"].fill_(math.nan)

    with mock.patch.object(torch.optim.AdamW, "step", spoiling):
        train(ranks, flags)


def test_a_rejected_client_takes_part_again(pool, federated, tmp_path):
    pool(2).call(client_1_spoils_its_optimizer_once, words(*federated, "--out", tmp_path / "out"))
    assert pool(2).output.count("update of client 1 is not finite") == 1


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ("--from-scratch --tokenizer char", "would be trained on the text"),
        ("--shard optimizer", "give one of them"),
    ],
)
def test_refusals(pool, federated, tmp_path, wrong, message):
    with pytest.raises(Refused, match=message):
        pool(1).train(tmp_path / "out", *federated, wrong)


@pytest.mark.long
def test_two_pcs_where_one_is_lost_and_an_error_stays_at_home(start, pool, federated, model, sites, tmp_path):
    def both(*extra, second=()):
        where = f"--nnodes 2 --master-addr 127.0.0.1 --master-port {free_port()} --timeout 300 --no-secure-sum"
        where += " --trusted-network"
        return [
            start(
                python(
                    LAUNCH, *federated, where, f"--node-rank {pc} --nproc-per-node {1 + pc} --out pc{pc}", *extra, *more
                ),
                {"HIDDEN_PACKAGES": ""},
            )
            for pc, more in enumerate([(), second])
        ]

    first, second = both("--max-steps 9999")
    first.until(lambda: len(checkpoints(tmp_path / "pc0")) > 1)
    second.kill()
    assert first.wait(25) == 1 and re.search("lost contact.*goes on", first.errors[0])
    done = checkpoints(tmp_path / "pc0")[-1]
    assert column(tmp_path / "pc0", "step")[-1] - done <= 3

    pcs = both(f"--max-steps 9999 --stop-after {done + 3}")
    assert all("paused and saved" in pc.succeed() for pc in pcs)
    assert_close_weights(weights(tmp_path / "pc1"), weights(tmp_path / "pc0"), 0)
    alone = pool(2).train(tmp_path / "one-pc", *federated, "--max-steps 9999 --stop-after 6")
    assert column(tmp_path / "pc0", "loss")[:2] == pytest.approx(column(alone, "loss"), rel=1e-4)
    assert not checkpoints(tmp_path / "pc1") and not metrics(tmp_path / "pc1")

    (tmp_path / "bad.jsonl").write_text('{"diagnosis": "a", "name": "b"}\n')
    first, second = both(second=("--data bad.jsonl",))
    assert first.wait() == second.wait() == 1
    assert "diagnosis" in second.errors[0] and "diagnosis" not in first.output and "its own screen" in first.errors[0]


def with_another_model(ranks, flags, other):
    with mock.patch.object(ranks.peers, "local_rank", 0):  # as on a PC of its own
        train(ranks, flags + other * ranks.rank)


@pytest.mark.parametrize("what", ["model", "tokenizer"])
@pytest.mark.long(but_every=2)
def test_clients_must_hold_the_same_model_and_tokenizer(pool, federated, model, tmp_path, what):
    other = model("llama", seed=1)
    if what == "tokenizer":
        tokenizer, other = tiny.tokenizer(), tmp_path / "tokenizer"
        tokenizer.add_tokens(["never used"])
        tokenizer.save_pretrained(other)
    with pytest.raises(Refused, match=f"rank 1 has a different {what}"):
        pool(2).call(with_another_model, words(*federated, "--out", tmp_path / "out"), words(f"--{what}", other))
