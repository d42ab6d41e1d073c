"""What the third release (15b814a) gave to users keeps working. Never make the files in tests/release3/ again.

That release made them on two ranks, in that folder, with the flags in runs.json. Each has run/, paused after step 4,
and the losses and final weights of its 8 steps taken in one go. `parent` went on after `child` had begun from it.
`one-epoch` and `auto` were paused on one rank with that release's defaults, and have the log of an unbroken run.
"""

import json
import re
import shutil

import pytest
import torch
from harness import ROOT, checkpoints, column, python, summary, torchrun, words
from safetensors.torch import load_file

STORED = ROOT / "tests" / "release3"
RUNS = json.loads((STORED / "runs.json").read_text())


@pytest.fixture
def moved(tmp_path):
    """The runs and their inputs, which have moved together since they were made."""
    for folder in ("release2", "release3"):
        shutil.copytree(ROOT / "tests" / folder, tmp_path / folder)
    return tmp_path / "release3"


def flags(folder, name):
    return [folder / word if "/" in word else word for word in RUNS[name].split()]


def assert_as_released(out, name):
    for key, file in (("loss", "losses.json"), ("val_loss", "val_losses.json")):
        assert column(out, key) == pytest.approx(json.loads((STORED / name / file).read_text()), rel=1e-4)
    file = "adapter/adapter_model.safetensors" if "--lora" in RUNS[name] else "model/model.safetensors"
    ours, then, paused = (
        load_file(path) for path in (out / file, STORED / name / "final.safetensors", STORED / name / "run" / file)
    )
    assert ours.keys() == then.keys()

    def distance(weights):
        return torch.cat([(weights[key] - tensor).flatten() for key, tensor in then.items()]).norm()

    assert distance(ours) < 0.02 * distance(paused)


@pytest.mark.parametrize("name", ["experts", "chats", "sized", "teacher", "child"])
@pytest.mark.parametrize("by_its_command", [False, True])
@pytest.mark.long(but_every=4)
def test_a_run_that_it_paused_goes_on(pool, moved, name, by_its_command):
    out = moved / name / "run"
    assert checkpoints(out) == [4]
    pool(2).call(
        "worker.train", words(*[*flags(moved, name), "--out"] if by_its_command else ["--resume"], out, "--samples 0")
    )
    assert "from step 4" in pool(2).output and not re.search("(?m)^(changed|reset)", pool(2).output)
    assert_as_released(out, name)
    then = json.loads((STORED / name / "run" / "summary.json").read_text())
    assert summary(out).keys() >= then.keys() and summary(out)["settings"].keys() >= then["settings"].keys()


@pytest.mark.parametrize("name", ["one-epoch", "auto"])
def test_a_run_keeps_the_length_and_the_rate_that_were_its_defaults(pool, moved, name):
    out = moved / name / "run"
    pool(1).call("worker.train", words("--resume", out))
    assert not re.search("(?m)^(changed|reset)", pool(1).output)
    for key, then in json.loads((STORED / name / "log.json").read_text()).items():
        assert column(out, key) == pytest.approx(then, rel=1e-3)


@pytest.mark.long
def test_its_private_run_goes_on_with_its_ledger(pool, moved):
    out = moved / "private" / "run"
    spent = summary(out)["epsilon"]
    pool(2).call("worker.train", words("--resume", out, "--samples 0"))
    assert summary(out)["steps"] == 8 and spent < summary(out)["epsilon"] < 2 * spent


@pytest.mark.parametrize(("name", "way"), [("teacher", ""), ("chats", "--pipeline 2"), ("sized", "")])
@pytest.mark.long
def test_a_users_copy_of_its_train_ddp_trains_to_the_same_weights(start, moved, name, way):
    shutil.copy(STORED / "train_ddp.py.txt", moved / "my_train.py")
    command = torchrun(2, moved / "my_train.py", *flags(moved, name), way, "--out", moved / "out")
    env = {"PYTHONPATH": str(ROOT), "HIDDEN_PACKAGES": ""}
    assert "not chosen" not in start(command, env, cold=True).succeed()
    assert_as_released(moved / "out", name)


@pytest.mark.long
def test_a_users_copy_of_its_train_ddp_scores_a_run(start, moved):
    shutil.copy(STORED / "train_ddp.py.txt", moved / "my_train.py")
    out = moved / "sized" / "run"
    loss = summary(out)["val_loss"]
    command = python(moved / "my_train.py", "--eval-only --resume", out)
    output = start(command, {"PYTHONPATH": str(ROOT)}, cold=True).succeed()
    assert f"at step 4: loss {loss:.4f}," in output and checkpoints(out) == [4]
