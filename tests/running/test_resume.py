"""The same command goes on exactly, or says why it cannot."""

import json
import math
import shutil
import subprocess
from unittest import mock

import pytest
import tiny
import torch
from harness import (
    ROOT,
    Refused,
    assert_identical,
    assert_same_to_rounding,
    checkpoints,
    column,
    metrics,
    summary,
    weights,
    words,
)
from safetensors.torch import load_file
from worker import train

import checkpoint
import train_ddp
from config import Config
from model import LanguageModel
from running import run, run_folder
from system import checksums, storage


@pytest.fixture
def job(job):
    """Samples take most of a tiny run's time, and test_samples.py covers them."""
    return (*job, "--samples 0")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.mark.parametrize(
    ("size", "extra"),
    [(1, ""), (2, "--precision fp16"), (3, "--bucket-mb 0.01"), (2, "--optimizer muon"), (2, "--lora 2")],
)
@pytest.mark.long(but_every=5)
def test_resuming_is_bit_identical_with_dropout(pool, job, tmp_path, size, extra):
    flags = (*job, "--dropout 0.1 --epochs 2 --micro-batch-size 2 --batch-size 9", extra)
    unbroken = pool(size).train(tmp_path / "unbroken", *flags)
    epoch = summary(unbroken)["steps"] // 2
    assert epoch > 2
    for step in (2, epoch):  # in an epoch, and on its boundary
        pool(size).train(tmp_path / "broken", *flags, "--stop-after", step)
        assert summary(tmp_path / "broken")["steps"] == step and "paused" in pool(size).output
    assert_identical(pool(size).train(tmp_path / "broken", *flags), unbroken)
    assert f"from step {epoch}" in pool(size).output


@pytest.mark.long
def test_dropout_is_really_on(pool, job, tmp_path):
    on, off = (pool(1).train(tmp_path / p, *job, "--max-steps 1 --dropout", p) for p in ("0.1", "0"))
    assert column(on, "loss") != column(off, "loss") and column(on, "val_loss")[0] == column(off, "val_loss")[0]


@pytest.mark.long
def test_resuming_on_other_rank_counts(pool, job, tmp_path):
    unbroken = pool(1).train(tmp_path / "unbroken", *job, "--max-steps 9")
    for size, flags in ((2, "--stop-after 3"), (3, "--stop-after 6 --micro-batch-size 1"), (1, "")):
        pool(size).train(tmp_path / "moved", *job, "--max-steps 9", flags)
    assert_same_to_rounding(tmp_path / "moved", unbroken)


def test_a_finished_run_says_so_and_changes_nothing(pool, job, tmp_path):
    before = contents(pool(2).train(tmp_path, *job, "--max-steps 2"))
    for flags in ("--max-steps 2", "--max-steps 2 --eval-only", "--max-steps 1"):
        pool(2).train(tmp_path, *job, flags)
        assert ("already finished" in pool(2).output) != ("eval" in flags)
        assert contents(tmp_path) == before


def test_format_1_resumes(pool, tmp_path):
    """Never make this folder again: it stands for the checkpoints that users have."""
    stored = ROOT / "tests" / "format1"
    shutil.copytree(stored / "run", tmp_path / "run")
    pool(2).train(tmp_path / "run", "--model", stored, "--data", stored / "text.txt", (stored / "flags").read_text())
    assert "from step 3" in pool(2).output
    torch.testing.assert_close(weights(tmp_path / "run"), load_file(stored / "final.safetensors"), rtol=0, atol=1e-4)


@pytest.fixture(scope="module")
def made():
    """Runs by their flags, for the tests to copy."""
    return {}


@pytest.fixture
def paused(pool, job, made, tmp_path, tmp_path_factory):
    """A copy of a run with checkpoints at steps 3 and 4, and the flags that finish it."""
    flags = (*job, "--max-steps 6 --save-every 1 --eval-every 2")
    if flags not in made:
        made[flags] = pool(1).train(tmp_path_factory.mktemp("paused"), *flags, "--stop-after 4")
    return shutil.copytree(made[flags], tmp_path / "run"), flags


def flip(path):
    data = bytearray(path.read_bytes())
    data[-9] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "a flipped bit": lambda folder: flip(folder / "part-0.safetensors"),
    "a short file": lambda folder: (folder / "part-0.safetensors").write_bytes(b"short"),
    "a lost file": lambda folder: (folder / "part-0.safetensors").unlink(),
    "a changed state": lambda folder: flip(folder / "state.json"),
    "an empty state": lambda folder: (folder / "state.json").write_text(""),
    "no checksums": lambda folder: (folder / "SHA256SUMS").write_text(""),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.long(but_every=6)
def test_a_damaged_checkpoint_is_named_and_passed_over(pool, paused, tmp_path, damage):
    out, flags = paused
    assert checkpoints(out) == [3, 4]
    DAMAGE[damage](out / "checkpoints" / "step-4")
    with open(out / "metrics.jsonl", "a") as file:
        file.write('{"step": 5, "lo')
    pool(1).train(out, *flags)
    assert "step-4 is damaged" in pool(1).output and "from step 3" in pool(1).output
    assert_identical(out, pool(1).train(tmp_path / "unbroken", *flags))
    assert [row["step"] for row in metrics(out, "val_loss")] == [0, 2, 4, 6]


def test_with_no_whole_checkpoint_the_run_refuses(pool, paused):
    out, flags = paused
    for step in (3, 4):
        flip(out / "checkpoints" / f"step-{step}" / "part-0.safetensors")
    before = contents(out)
    with pytest.raises(Refused, match="no checkpoint .* is whole"):
        pool(1).train(out, *flags)
    assert contents(out) == before
    shutil.rmtree(out / "checkpoints")
    with pytest.raises(Refused, match="without its checkpoints"):
        pool(1).train(out, *flags)


def test_a_newer_format_is_refused_by_name(pool, paused):
    out, flags = paused
    state = out / "checkpoints" / "step-4" / "state.json"
    state.write_text(json.dumps(json.loads(state.read_text()) | {"format": 2}))
    checksums.write(state.with_name("SHA256SUMS"))
    with pytest.raises(Refused, match="step-4 has checkpoint format 2"):
        pool(1).train(out, *flags)


def test_another_run_is_refused_naming_what_differs(pool, paused, model, text, tmp_path):
    out, flags = paused
    (tmp_path / "edited.txt").write_text(text.read_text().replace("cat", "dog", 1))
    before = contents(out)
    for change, named in [
        (["--model", model("gpt2", seed=1)], "model"),
        (["--data", tmp_path / "edited.txt"], "data"),
        (["--val-fraction 0.3"], "validation data"),
        (["--from-scratch --tokenizer char"], "--from-scratch.* tokenizer"),
        (["--seq-len 8"], r"--seq-len \(16, now 8\)"),
        (["--batch-size 3"], r"--batch-size \(6, now 3\)"),
        (["--seed 1"], "--seed"),
        (["--lora 2"], "--lora"),
    ]:
        with pytest.raises(Refused, match=f"has a different {named}.*--overwrite"):
            pool(1).train(out, *flags, *change)
    assert contents(out) == before


def test_moved_files_are_the_same_run_and_a_new_schedule_is_announced(pool, paused, model, text, tmp_path):
    out, flags = paused
    copies = shutil.copytree(model("gpt2"), tmp_path / "copy"), shutil.copy(text, tmp_path / "copy.txt")
    pool(1).train(out, *flags, "--model", copies[0], "--data", copies[1], "--lr 5e-4 --min-lr 5e-4 --max-steps 8")
    assert "--lr from 0.001 to 0.0005" in pool(1).output and "--max-steps from 6 to 8" in pool(1).output
    assert column(out, "lr")[4:] == 4 * [5e-4]


def test_overwrite_deletes_only_what_a_run_wrote_and_only_once_it_can_start(pool, paused, tmp_path):
    out, flags = paused
    theirs = [out / "notes.txt", out / "model" / "README.md", out / "checkpoints" / "best" / "weights"]
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    before = contents(out)
    for mistake in (["--data missing.txt"], ["--model", out / "model"]):
        with pytest.raises(Refused):
            pool(1).train(out, *flags, *mistake, "--overwrite")
    assert contents(out) == before
    pool(1).train(out, *flags, "--seed 1 --stop-after 1 --overwrite")
    assert "without --stop-after goes on" in pool(1).output
    assert checkpoints(out) == [1] and len(metrics(out)) == 1
    assert [path.read_text() for path in theirs] == 3 * ["mine"]


def test_a_folder_of_the_users_own_is_not_written_over(pool, job, tmp_path):
    (tmp_path / "model").mkdir()
    with pytest.raises(Refused, match="model was not written by a run"):
        pool(1).train(tmp_path, *job, "--overwrite")


def with_a_fast_clock(ranks, flags):
    with mock.patch.object(run, "SAVE_SECONDS", 0 if ranks.rank == 0 else 999):
        train(ranks, flags)


@pytest.mark.long
def test_it_saves_by_the_clock_unless_told_otherwise(pool, job, tmp_path):
    pool(2).call(with_a_fast_clock, words(*job, "--max-steps 2 --out", tmp_path / "clock"))
    pool(2).call(with_a_fast_clock, words(*job, "--max-steps 2 --save-every 5 --out", tmp_path / "steps"))
    assert (checkpoints(tmp_path / "clock"), checkpoints(tmp_path / "steps")) == ([1, 2], [2])


def test_a_checkpoint_is_flushed_before_it_is_named_and_pruned_after(tmp_path, monkeypatch):
    events = []
    monkeypatch.setattr(storage, "flush", lambda path: events.append((path.name, checkpoints(tmp_path))))
    for step in (1, 2, 3):
        events.clear()
        checkpoint.write(tmp_path, {"step": step}, [("model/a", torch.ones(2))])
    assert dict(events) == dict.fromkeys(
        ["part-0.safetensors", "state.json", "SHA256SUMS", ".step-3.partial"], [1, 2]
    ) | {"checkpoints": [1, 2, 3]}
    assert checkpoints(tmp_path) == [2, 3]


def test_a_step_that_is_saved_again_replaces_its_checkpoint(tmp_path):
    for value in (1.0, 2.0):
        checkpoint.write(tmp_path, {"step": 1}, [("model/a", torch.tensor([value]))])
    (only,) = (tmp_path / "checkpoints").iterdir()
    assert checkpoint.verify(only).state["step"] == 1 and dict(checkpoint.read(only))["model/a"] == 2


def test_a_kill_between_the_two_renames_of_the_model_loses_nothing(pool, paused):
    out, flags = paused
    before = weights(out)
    (out / "model").rename(storage.previous(out / "model"))
    pool(1).train(out, *flags, "--stop-after 4")
    torch.testing.assert_close(weights(out), before, rtol=0, atol=0)


@pytest.mark.long
def test_an_old_model_that_lost_its_list_of_files_does_not_replace_the_new_one(pool, paused, tmp_path):
    out, flags = paused
    (out / "model" / storage.WRITTEN).unlink()
    assert_identical(pool(1).train(out, *flags), pool(1).train(tmp_path / "unbroken", *flags))


def test_a_restart_overwrites_only_if_the_first_attempt_had_not(paused, monkeypatch):
    cfg = Config(out=str(paused[0]), overwrite=True)
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
    assert run_folder.overwrites(cfg)
    run_folder.make_ready(cfg, 0)
    assert not checkpoints(paused[0]) and not run_folder.overwrites(cfg)


def poisoned(ranks, flags, steps, kind):
    """On the last rank alone: a NaN loss with finite gradients, or the other way round."""
    forward = LanguageModel.forward

    def spoil(*arguments):
        loss = forward(*arguments)
        if kind == "gradient":
            loss.register_hook(lambda grad: grad * math.nan)
        return loss + (math.nan if kind == "loss" else 0)

    def gradients(job, ddp, batch, scaler):
        bad = batch.step in steps and ranks.rank == ranks.size - 1
        with mock.patch.object(LanguageModel, "forward", spoil if bad else forward):
            return train_ddp.gradients(job, ddp, batch, scaler)

    train(ranks, flags, gradients=gradients)


@pytest.mark.parametrize("kind", ["loss", "gradient"])
def test_all_ranks_skip_a_non_finite_step(pool, job, tmp_path, kind):
    pool(2).call(poisoned, words(*job, "--max-steps 4 --out", tmp_path), [2], kind)
    assert [bool(row.get("skipped")) for row in metrics(tmp_path)] == [False, True, False, False]
    saved = dict(checkpoint.read(tmp_path / "checkpoints" / "step-4"))
    assert saved["optimizer/lm.transformer.wte.weight/step"] == 3
    assert all(tensor.isfinite().all() for tensor in saved.values())


@pytest.mark.parametrize("steps", [5, 30])
@pytest.mark.long(but_every=2)
def test_a_run_of_them_stops_with_advice_and_the_good_checkpoints_stay(pool, job, tmp_path, steps):
    flags = words(*job, f"--max-steps {steps} --save-every 1 --out", tmp_path)
    with pytest.raises(Refused, match="diverged.*since step 3; lower --lr.*step-2"):
        pool(1).call(poisoned, flags, list(range(3, 31)), "gradient")
    assert checkpoints(tmp_path) == [1, 2] and len(metrics(tmp_path)) == min(steps, 12)


def test_a_real_divergence_exports_nothing(pool, job, tmp_path):
    with pytest.raises(Refused, match="diverged"):
        pool(1).train(tmp_path, *job, "--lr 1e30 --max-steps 20")
    assert not (tmp_path / "model").exists()


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if not shutil.which("mount") or subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk]).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def fill(disk, leaving):
    (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - leaving))


def filling_up(ranks, flags, step):
    def gradients(job, ddp, batch, scaler):
        if batch.step == step:
            fill(job.cfg.folder.parent, 100_000)
        return train_ddp.gradients(job, ddp, batch, scaler)

    train(ranks, flags, gradients=gradients)


@pytest.mark.long
def test_a_full_disk_is_found_before_training_or_named_after(pool, job, tmp_path, small_disk):
    out, flags = small_disk / "run", (*job, "--max-steps 6 --save-every 2")
    fill(small_disk, 500_000)
    with pytest.raises(Refused, match="has .* free, and the checkpoints and the model need"):
        pool(1).train(out, *flags)
    assert not metrics(out)
    (small_disk / "filler").unlink()
    with pytest.raises(Refused, match="the disk is full"):
        pool(1).call(filling_up, words(*flags, "--out", out), 3)
    assert [path.name for path in (out / "checkpoints").iterdir()] == ["step-2"]
    (small_disk / "filler").unlink()
    assert_identical(pool(1).train(out, *flags), pool(1).train(tmp_path / "unbroken", *flags))


def reading_a_file_as_it_grows(ranks, flags, grown):
    train(ranks, [*flags, "--val-data", grown] if ranks.rank else flags)


def test_data_that_changes_between_the_ranks_readings_is_named(pool, job, tmp_path):
    for name, sentences in (("val.txt", 5), ("grown.txt", 6)):
        (tmp_path / name).write_text(tiny.text(sentences))
    flags = words(*job, "--val-data", tmp_path / "val.txt", "--out", tmp_path / "out")
    with pytest.raises(Refused, match=r"if \S+\.txt has just been changed, run the command again"):
        pool(2).call(reading_a_file_as_it_grows, flags, tmp_path / "grown.txt")
