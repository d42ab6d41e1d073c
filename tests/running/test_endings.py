"""What a run says of itself when it is stopped, killed or fails at an awkward moment."""

import itertools
import json
import os
import shutil
import signal
from dataclasses import replace

import pytest
import tiny
import torch
from harness import TRAIN, assert_identical, metrics, python, summary, words

import checkpoint
import compare
import train_ddp
from errors import UserError


def in_a_notebook(flags, **entries):
    train_ddp.main(replace(train_ddp.PLAIN_DDP, **entries), words(*flags))


def test_a_run_that_is_stopped_before_its_first_evaluation_claims_no_loss(job, tmp_path, capsys):
    def after_step(outcome):
        os.kill(os.getpid(), signal.SIGINT)
        return outcome

    in_a_notebook([*job, "--max-steps 50 --samples 0 --out", tmp_path], after_step=after_step)
    assert capsys.readouterr().out.splitlines()[-1] == "stopped and saved at step 1; the same command goes on"
    assert [summary(tmp_path)[key] for key in ("steps", "val_loss", "best_val_loss")] == [1, None, None]
    at_the_start = f"{metrics(tmp_path, 'val_loss')[0]['val_loss']:.4f}"
    assert at_the_start not in compare.read(str(tmp_path))[0].numbers.values()


def test_the_page_of_a_notebooks_run_says_that_it_failed(job, tmp_path):
    def after_step(outcome):
        assert "Training" in (tmp_path / "report.html").read_text()
        raise UserError("no")

    with pytest.raises(UserError):
        in_a_notebook([*job, "--max-steps 5 --samples 0 --out", tmp_path], after_step=after_step)
    assert "Failed" in (page := (tmp_path / "report.html").read_text()) and "refresh" not in page


def test_the_page_of_a_commands_run_says_that_it_failed(start, job, tmp_path):
    run = start(python(TRAIN, *job, "--max-steps 9999 --save-every 20 --samples 0 --out out"))
    run.until(lambda: metrics(tmp_path / "out"))
    shutil.rmtree(tmp_path / "out" / "checkpoints", ignore_errors=True)
    (tmp_path / "out" / "checkpoints").write_text("in the way")
    assert run.wait() == 1 and "Failed" in (tmp_path / "out" / "report.html").read_text()


def test_a_run_that_dies_just_after_its_last_checkpoint_ends_as_if_unbroken(job, tmp_path):
    def save(job, facts, tensors):
        train_ddp.save(job, facts, tensors)
        raise KeyboardInterrupt

    flags, broken, whole = [*job, "--max-steps 3 --out"], tmp_path / "broken", tmp_path / "whole"
    in_a_notebook([*flags, whole])
    with pytest.raises(KeyboardInterrupt):
        in_a_notebook([*flags, broken], save=save)
    in_a_notebook([*flags, broken])
    assert_identical(broken, whole)
    ours, theirs = (list(map(json.loads, (out / "samples.jsonl").read_text().splitlines())) for out in (broken, whole))
    assert ours == theirs and ours[-1]["step"] == 3 and "Finished" in (broken / "report.html").read_text()


@pytest.mark.parametrize("own_file", [False, True])
@pytest.mark.parametrize("from_the_end", [1, pytest.param(2, marks=pytest.mark.long)])
def test_ctrl_c_in_the_last_evaluations_of_epochs_auto_changes_nothing(model, text, tmp_path, own_file, from_the_end):
    (val := tmp_path / "val.txt").write_text(tiny.text(12, seed=5))
    flags = "--model", model("llama"), "--data", text, "--seq-len 16 --lr 2e-2 --device cpu --samples 0"
    flags += (*("--val-data", val) * own_file, "--out")
    broken, whole, calls = tmp_path / "broken", tmp_path / "whole", itertools.count(1)
    in_a_notebook([*flags, whole])

    def val_loss(job, model, loader):
        if next(calls) == len(metrics(whole, "val_loss")) + 1 - from_the_end:
            os.kill(os.getpid(), signal.SIGINT)
        return train_ddp.val_loss(job, model, loader)

    in_a_notebook([*flags, broken], val_loss=val_loss)
    assert len(metrics(broken, "val_loss")) == len(metrics(whole, "val_loss")) - from_the_end
    in_a_notebook([*flags, broken])
    assert_identical(broken, whole)
    assert summary(broken)["val_loss"] == summary(whole)["val_loss"]
    ours, theirs = (dict(checkpoint.read(checkpoint.listed(out)[0])) for out in (broken, whole))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
