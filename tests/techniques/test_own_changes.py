"""A user's change to the strategy holds under every technique, and a new technique is one file and its flag."""

import pytest
import torch
from harness import assert_same_to_rounding, column, copy_of_the_checkout, python, summary, weights, words
from worker import train

import train_ddp


def sgd(cfg, model):
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], cfg.lr, momentum=0.5)


def changed(ranks, flags):
    """With SGD for AdamW. Returns the steps that the user's other entries saw."""
    seen = {"batches": [], "after_step": [], "save": []}

    def batches(job, loader, done):
        for batch in train_ddp.batches(job, loader, done):
            seen["batches"].append(batch.step)
            yield batch

    def after_step(outcome):
        seen["after_step"].append(outcome.step)
        return outcome

    def save(job, facts, tensors):
        seen["save"].append(facts["step"])
        train_ddp.save(job, facts, tensors)

    train(ranks, flags, optimizer=sgd, batches=batches, after_step=after_step, save=save)
    return seen


@pytest.mark.parametrize("way", ["--shard optimizer", "--shard model", "--pipeline 2"])
@pytest.mark.long(but_every=3)
def test_a_users_optimizer_gives_the_result_of_one_process(pool, job, tmp_path, way):
    flags = (*job, "--max-steps 4 --lr 0.1")
    pool(1).call(changed, words(*flags, "--out", tmp_path / "alone"))
    for first, last in ((1, 2), (3, 4)):
        seen = pool(2).call(changed, words(*flags, way, "--stop-after", last, "--out", tmp_path / "split"))
        assert seen == 2 * [{"batches": [first, last], "after_step": [first, last], "save": [last]}]
    assert_same_to_rounding(tmp_path / "split", tmp_path / "alone")
    assert ("replaces   the strategy's build, wrap, clip" in pool(2).output) == ("optimizer" not in way)


@pytest.mark.parametrize(
    ("way", "after"),
    [
        ("--compress powersgd", [1, 2, 3, 4]),
        ("--local-steps 2", [2, 4]),
        ("--local-steps 2 --federated", [2, 4]),
        ("--noise-multiplier 1", [1, 2, 3, 4]),
    ],
)
@pytest.mark.long(but_every=4)
def test_the_techniques_that_change_the_result_keep_a_users_entries_too(pool, job, chats, tmp_path, way, after):
    flags = words(*job, "--data", chats, "--seq-len 128 --max-steps 4 --val-fraction 0", way, "--out", tmp_path)
    first, second = pool(2).call(changed, flags)
    assert first == second and first["after_step"] == after and first["save"][-1] == 4
    assert first["batches"] == ([] if "noise" in way else [1, 2, 3, 4])
    assert ("replaces   the strategy's batches, wrap, gradients" in pool(2).output) == ("noise" in way)
    assert not [name for name, _ in train_ddp.checkpoint.read(tmp_path / "checkpoints" / "step-4") if "exp_avg" in name]


NEW_TECHNIQUE = """
from dataclasses import replace

import torch

from system.console import row
from technique import Plain


class Technique(Plain):
    def memory(self, needs, rows, room, parts):
        return {"optimizer": 0}

    def show(self, plans, shares):
        row("frozen", f"the optimizer takes {plans[0].parts['optimizer']} bytes")


def apply(plain, job):
    return replace(plain, optimizer=lambda cfg, model: torch.optim.Adadelta(model.parameters(), eps=1e-30))
"""


def test_a_new_technique_is_one_file_and_its_flag(start, job, model, tmp_path):
    copy = copy_of_the_checkout(tmp_path / "copy", "techniques")
    (copy / "techniques" / "frozen.py").write_text(NEW_TECHNIQUE)
    source = (copy / "config.py").read_text()
    flag = '    frozen: bool = flag("training", False, "barely move", technique="frozen")\n'
    (copy / "config.py").write_text(source.replace("    seed: int", flag + "    seed: int"))
    output = start(python(copy / "train_ddp.py", *job, "--frozen --max-steps 2 --out out")).succeed()
    assert "frozen     the optimizer takes 0 bytes" in output and summary(tmp_path / "out")["settings"]["frozen"]
    before, after = column(tmp_path / "out", "val_loss")
    assert before == after and weights(tmp_path / "out")
