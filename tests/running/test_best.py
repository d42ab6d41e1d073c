"""best/ is the model that had the lowest validation loss, and --early-stop gives up at the same step however it ran."""

import json
import shutil
from dataclasses import replace
from unittest import mock

import pytest
import reference
import tiny
import torch
from harness import ROOT, Refused, assert_identical, checkpoints, column, metrics, summary, words
from safetensors.torch import load_file
from test_resume import contents, flip
from worker import train

import checkpoint
import train_ddp
from config import Config
from errors import UserError
from planning.technique_choice import technique_for
from running import run_folder
from running.best import MOST
from running.run import Run
from system import storage


@pytest.fixture
def job(job):
    """Samples take most of a tiny run's time, and test_samples.py covers them."""
    return (*job, "--samples 0")


@pytest.fixture(scope="module")
def made():
    """Runs by their flags, for several tests to compare with."""
    return {}


@pytest.fixture
def overfits(job, tmp_path):
    """Three sentences are learnt by heart, so the loss on others falls and then rises."""
    (tmp_path / "few.txt").write_text(tiny.text(3))
    (tmp_path / "val.txt").write_text(tiny.text(8, seed=1))
    flags = "--lr 1e-2 --min-lr 1e-2 --max-steps 12 --eval-every 2"
    return (*job, "--data", tmp_path / "few.txt", "--val-data", tmp_path / "val.txt", flags)


def measured(lm, model, file):
    return reference.mean_loss(lm, reference.cut(reference.stream(model, file), 16)).item()


def assert_best_is_the_lowest(out, model, file):
    lowest = min(metrics(out, "val_loss"), key=lambda row: row["val_loss"])
    assert 0 < lowest["step"] < summary(out)["steps"], column(out, "val_loss")
    assert (summary(out)["best_step"], summary(out)["best_val_loss"]) == (lowest["step"], lowest["val_loss"])
    for name, loss in (("best", lowest["val_loss"]), ("model", column(out, "val_loss")[-1])):
        assert measured(reference.load(out / name), model, file) == pytest.approx(loss, rel=1e-5)
    return lowest


LORA = "--lora 4 --lr 0.1 --min-lr 0.1"
WAYS = ["--shard model", f"{LORA} --pipeline 2", "--local-steps 2 --federated"]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.long
def test_best_and_the_score_across_a_resume_as_transformers_measures_them(pool, overfits, model, text, tmp_path, way):
    flags = (*overfits, way, "--max-steps 30 --early-stop 2 --warmup-steps 0")
    pool(2).train(tmp_path / "out", *flags, "--stop-after 2")
    out = pool(2).train(tmp_path / "out", *flags)
    lowest = assert_best_is_the_lowest(out, model("gpt2"), tmp_path / "val.txt")
    step, last_line = lowest["step"], pool(2).output.splitlines()[-1]
    assert last_line.startswith(f"finished at step {step + 4} of 30, by --early-stop 2; the best is step {step},")
    assert last_line.endswith(f"generate.py {out}") and checkpoints(out)[-1] == step + 4
    assert (out / "best-adapter").exists() == ("lora" in way)
    others = [reference.load(out / "client-1" / "best")] if "federated" in way else []
    if "lora" in way:
        peft = pytest.importorskip("peft")
        others.append(peft.PeftModel.from_pretrained(reference.load(model("gpt2")), out / "best-adapter"))
    for lm in others:
        assert measured(lm, model("gpt2"), tmp_path / "val.txt") == pytest.approx(lowest["val_loss"], rel=1e-5)

    before = contents(out)
    pool(2).train(out, "--eval-only --val-data", text, way.replace(LORA, ""))  # and none of the run's own flags
    score = json.loads((out / "scores.jsonl").read_text())
    assert score["loss"] == pytest.approx(measured(reference.load(out / "model"), model("gpt2"), text), rel=1e-5)
    assert score["targets"] == (len(reference.stream(model("gpt2"), text)) - 1) * (2 if "federated" in way else 1)
    assert contents(out) == before | {out / "scores.jsonl": mock.ANY}


def frozen_embedding(ranks, flags):
    def build(job):
        model = train_ddp.build(job)
        model.lm.transformer.wpe.requires_grad_(False)
        return model

    train(ranks, flags, build=build)


@pytest.mark.long
def test_weights_that_a_users_script_freezes_are_in_best_too(pool, overfits, model, tmp_path):
    pool(1).call(frozen_embedding, words(*overfits, "--out", tmp_path / "out"))
    assert_best_is_the_lowest(tmp_path / "out", model("gpt2"), tmp_path / "val.txt")


def scripted(ranks, flags, losses, dies_at=None):
    """The validation loss at each step is given, and the weights are real."""
    evaluate = Run.evaluate

    def with_the_given_loss(run):
        run.strategy = replace(run.strategy, val_loss=lambda *_: losses[run.step])
        evaluate(run)
        if run.step == dies_at:
            raise UserError("killed")

    with mock.patch.object(Run, "evaluate", with_the_given_loss):
        train(ranks, flags)


@pytest.fixture
def play(pool, job, tmp_path):
    def run(losses, flags="", dies_at=None, out=tmp_path / "out"):
        length = f"--max-steps {len(losses) - 1} --eval-every 1 --min-lr 1e-3 --warmup-steps 0"
        pool(1).call(scripted, words(*job, length, flags, "--out", out), losses, dies_at)
        return pool(1).output

    return run


@pytest.fixture
def is_step(pool, job, made, tmp_path_factory):
    def check(folder, step):
        if (flags := (*job, f"--max-steps {step} --min-lr 1e-3 --warmup-steps 0")) not in made:
            made[flags] = pool(1).train(tmp_path_factory.mktemp("plain"), *flags)
        ours, theirs = (load_file(path / "model.safetensors") for path in (folder, made[flags] / "model"))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)

    return check


@pytest.mark.long
def test_a_pause_neither_uses_up_patience_nor_renews_it(play, is_step, tmp_path):
    out, losses = tmp_path / "out", [9, 9, 5, 7, 6, 1, 4, 8, 4, 8, 6, 0, 7, 7, 7]
    flags = "--eval-every 2 --early-stop 2"
    assert "finished at step 10 of 14" in play(losses, flags, out=tmp_path / "unbroken")
    for pause in (3, 5, 9):
        assert f"paused and saved at step {pause}" in play(losses, f"{flags} --stop-after {pause}")
    assert "finished at step 10 of 14" in play(losses, flags)
    assert_identical(out, tmp_path / "unbroken")
    assert (summary(out)["best_step"], summary(tmp_path / "unbroken")["best_step"]) == (5, 6)
    is_step(out / "best", 5)

    before = contents(out)
    assert "already finished at step 10 of 14" in play(losses, flags) and contents(out) == before
    assert "finished at step 12 of 14" in play(losses, "--eval-every 2 --early-stop 3")
    assert "finished at step 14; the best is step 5" in play(losses, "--eval-every 2")


@pytest.mark.parametrize(("damaged", "best"), [(False, 3), (True, 1)])
@pytest.mark.long(but_every=2)
def test_a_kill_loses_only_the_gains_since_the_checkpoint(play, is_step, tmp_path, damaged, best):
    out = tmp_path / "out"
    with pytest.raises(Refused, match="killed"):
        play([9, 8, 9, 7, 9, 9, 9, 6, 5, 4], "--save-every 2 --stop-after 9", dies_at=6)
    assert checkpoints(out) == [2, 4]
    if damaged:
        flip(out / "checkpoints" / "step-4" / "part-0.safetensors")
    with pytest.raises(Refused, match="killed"):
        play([9, 8, 9, 7, 9, 6, 5, 4], dies_at=6)
    assert len(list(out.glob(".best/*"))) <= MOST
    assert "warning: step" not in play([9, 8, 9, 9, 9, 9, 9, 9])
    assert summary(out)["best_step"] == best
    is_step(out / "best", best)


def test_best_goes_when_the_last_step_is_better_and_on_overwrite(play, tmp_path):
    out, losses = tmp_path / "out", [9, 5, 7, 4, 6]
    assert f"in {out / 'best'}; the same command" in play(losses, "--stop-after 2")
    assert "the last step is the best" in play(losses, "--stop-after 3")
    assert summary(out)["best_step"] == 3 and not (out / "best").exists()
    play(losses)
    (out / "best" / "notes.txt").write_text("mine")
    with pytest.raises(Refused, match="which it starts from"):
        play(losses, f"--overwrite --model {out / 'best'}")
    assert "no step beat the starting model's validation loss of 1.0000" in play([1, 2, 3], "--overwrite")
    assert [path.name for path in out.glob("*best/*")] == ["notes.txt"] and summary(out)["best_step"] == 0


@pytest.mark.long
def test_best_outlives_its_hidden_weights_and_damaged_ones_are_never_exported(play, is_step, tmp_path):
    out, losses = tmp_path / "out", [9, 5, 7, 8, 8]
    play(losses, "--stop-after 2")
    copy = shutil.copytree(out, tmp_path / "copy")
    shutil.rmtree(out / ".best")
    play(losses)
    is_step(out / "best", 1)

    shutil.rmtree(copy / "best")
    flip(copy / ".best" / "step-1" / "part-0.safetensors")
    with pytest.raises(Refused, match="step-1, the best step's weights, is damaged .part-0.safetensors.*delete it"):
        play(losses, out=copy)
    shutil.rmtree(copy / ".best" / "step-1")
    assert "step 1 had the lowest validation loss, but its weights are missing or damaged" in play(losses, out=copy)
    assert summary(copy)["best_step"] == 2
    is_step(copy / "best", 2)


@pytest.mark.long
def test_a_kill_during_the_export_is_mended_by_the_same_command(play, is_step, tmp_path):
    play([9, 5, 7])
    (tmp_path / "out" / "best").rename(storage.aside(tmp_path / "out" / "best"))
    assert "already finished" in play([9, 5, 7])
    is_step(tmp_path / "out" / "best", 1)


@pytest.mark.long
def test_an_adapter_is_the_best_until_it_is_merged_and_a_copy_of_model_is_the_users(play, tmp_path):
    pytest.importorskip("peft")
    out = tmp_path / "out"
    assert f"in {out / 'best-adapter'};" in play([9, 5, 7], "--lora 2 --skip-merge") and not (out / "best").exists()
    assert f"in {out / 'best'};" in play([9, 5, 7], "--lora 2")
    shutil.rmtree(out / "best")
    before = contents(shutil.copytree(out / "model", out / "best"))
    with pytest.raises(Refused, match="best was not written by a run.*rename it"):
        play([9, 5, 7], "--lora 2 --overwrite")
    assert contents(out / "best") == before


@pytest.mark.long
def test_a_run_of_the_release_keeps_the_best_from_its_checkpoint_on_and_the_users_own_folder(pool, tmp_path):
    from test_release import TEXT

    out = shutil.copytree(ROOT / "tests" / "release" / "text" / "run", tmp_path / "run")
    at_3 = dict(checkpoint.read(out / "checkpoints" / "step-3"))
    shutil.copytree(ROOT / "tests" / "format1", out / "best")
    with pytest.raises(Refused, match="best was not written by a run.*rename it"):
        pool(1).train(out, *TEXT)
    (out / "best").rename(out / "mine")
    pool(1).call(scripted, words(*TEXT, "--out", out), 9 * [7])
    assert summary(out)["best_step"] == 3
    for name, weight in reference.load(out / "best").named_parameters():
        assert torch.equal(weight, at_3[f"model/lm.{name}"])


@pytest.mark.long
def test_privacy_allows_a_choice_only_by_data_that_it_does_not_protect(pool, job, chats, tmp_path):
    pytest.importorskip("opacus")
    (tmp_path / "public.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in tiny.chats(3, seed=1)))
    private = (*job, "--data", chats, "--seq-len 128 --noise-multiplier 2 --max-steps 2 --eval-every 1")
    public = ("--val-data", tmp_path / "public.jsonl")
    for out, flags in (("held", ["--val-fraction 0.2"]), ("public", public)):
        pool(1).call(scripted, words(*private, *flags, "--out", tmp_path / out), [9, 5, 7])
    assert summary(tmp_path / "held")["best_step"] is None and not list(tmp_path.glob("held/*best"))
    assert summary(tmp_path / "public")["best_step"] == 1 and (tmp_path / "public" / "best").exists()
    before = contents(tmp_path / "held")
    for flags in ((*private, "--val-fraction 0.2"), public):  # neither touches the ledger or loses the epsilon
        pool(1).train(tmp_path / "held", *flags, "--eval-only")
    after = contents(tmp_path / "held")
    assert {path.name for path in after if after[path] != before.get(path)} == {"summary.json", "scores.jsonl"}
    assert summary(tmp_path / "held")["epsilon"] == json.loads(before[tmp_path / "held" / "summary.json"])["epsilon"]
    for flags, cause in [
        (private, "held-out private documents"),
        ((*private, *public, "--federated --local-steps 1"), "keeps at home"),
        ((*job, "--val-fraction 0"), "needs a validation loss"),
    ]:
        with pytest.raises(Refused, match=f"--early-stop.*{cause}"):
            pool(1).train(tmp_path / "refused", *flags, "--early-stop 1")


@pytest.mark.parametrize(
    ("changes", "more"),
    [({}, 3 * 100 + 1000), ({"lora": 2}, 4 * 100 + 1000), ({"eval_every": 5}, 1100), ({"eval_every": 10}, 0)],
)
def test_the_disk_check_counts_it(tmp_path, changes, more):
    cfg = Config(**{"out": str(tmp_path), "max_steps": 10, "eval_every": 1} | changes)
    without = run_folder.disk_needed(technique_for(replace(cfg, val_fraction=0)), 300, 1000, 100)
    assert (without, run_folder.disk_needed(technique_for(cfg), 300, 1000, 100)) == (1900, 1900 + more)
