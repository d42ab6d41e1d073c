"""--epochs auto holds the learning rate until a plateau, cools down from its best step, and ends however it is run."""

import copy
import json
import math
import shutil
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import reference
import tiny
import worker
from harness import (
    Refused,
    assert_close_weights,
    assert_identical,
    assert_same_to_rounding,
    column,
    metrics,
    summary,
    weights,
    words,
)

import train_ddp
from config import Config
from objective import Objective
from objectives.dpo import Dpo
from run_files import overfitting
from running.length import Length, plateau_of, steps_to_learn

FLAGS = "--seq-len 16 --batch-size 6 --lr 1e-2 --shares equal --device cpu --samples 0"


@pytest.fixture(scope="module")
def auto(model, text):
    """A run that soon learns its text by heart. Its data is small, so it needs no --epochs."""
    return "--model", model("llama"), "--data", text, FLAGS, "--val-fraction 0.1"


@pytest.fixture(scope="module")
def unbroken(pool, auto, tmp_path_factory):
    return pool(2).train(tmp_path_factory.mktemp("auto"), *auto)


def evaluations(out):
    return [(row["step"], row["val_loss"]) for row in metrics(out, "val_loss")]


def test_the_rate_is_held_until_the_loss_stops_falling_and_then_cooled_from_the_best_step(unbroken):
    *checks, (reached, again) = evaluations(unbroken)
    best, lowest = min(checks, key=lambda check: check[1])
    assert 0 < best < reached == checks[-1][0] and lowest < checks[0][1] - 1
    told = summary(unbroken)
    assert again == lowest == told["val_loss"] and told["best_step"] == best and told["learnt_held_out"]
    assert told["steps"] == reached + 40 and not (unbroken / "best").exists()
    rates = column(unbroken, "lr")
    assert rates[4:reached] == pytest.approx([1e-2] * (reached - 4)) and rates[0] == pytest.approx(1e-2 / 5)
    assert rates[reached - 1 :] == sorted(set(rates[reached - 1 :]), reverse=True) and rates[-1] == pytest.approx(1e-3)


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.long)])
def test_with_val_data_it_delivers_the_best_weights_that_plain_pytorch_finds(pool, model, text, tmp_path, seed):
    folder, val = model("llama"), tmp_path / "val.txt"
    val.write_text(tiny.text(12, seed=5 + seed))
    out = pool(2).train(tmp_path / "out", "--model", folder, "--data", text, "--val-data", val, FLAGS)
    rows, val_rows = (reference.cut(reference.stream(folder, file), 16) for file in (text, val))
    lm, seen, lowest, misses = reference.load(folder), {}, math.inf, 0
    optimizer, steps = reference.adamw(lm), enumerate(reference.batches(rows, 6, 200), 1)
    for step, batch in steps:
        reference.step(lm, optimizer, batch, 1e-2 * min(1, step / 5))
        if step % 8 == 0:
            seen[loss := reference.mean_loss(lm, val_rows).item()] = step, copy.deepcopy(lm.state_dict())
            lowest, misses = (loss, 0) if loss <= lowest - 0.005 else (lowest, misses + 1)
            if misses == 2:
                break
    best, state = seen[min(seen)]
    assert best < step
    lm.load_state_dict(state)
    for done in range(1, (length := math.ceil(best / 5)) + 1):
        reference.step(lm, optimizer, next(steps)[1], reference.rate(done, length, 1e-2, 0))
    seen[reference.mean_loss(lm, val_rows).item()] = None, lm.state_dict()
    assert summary(out)["steps"] == step + length and summary(out)["val_loss"] == pytest.approx(min(seen), rel=1e-4)
    assert_close_weights(weights(out), {name: seen[min(seen)][1][name] for name in weights(out)}, atol=1e-3)
    assert not (out / "best").exists() and "learnt_held_out" not in summary(out)
    pool(2).call("worker.train", words("--resume", out, "--max-steps", step + length + 40))
    assert "has overfitted" in pool(2).output and (out / "best" / "config.json").exists()


def rows_by_step(ranks, flags):
    """Train, and return each step's rows as tuples of tokens, with the held-out and the training rows."""
    seen, jobs = {}, []

    class Spy:
        def __init__(self, loader):
            self.loader = loader

        def load(self, rows, share):
            seen[share.step] = [rows[number][0].tolist() for number in share.rows]  # a prefetched step is replaced
            return self.loader.load(rows, share)

    def batches(job, loader, done):
        jobs.append(job)
        return train_ddp.batches(job, Spy(loader), done)

    worker.train(ranks, flags, batches=batches)
    return list(seen.items()), *(
        [rows[n][0].tolist() for n in range(len(rows))] for rows in (jobs[0].val, jobs[0].train)
    )


def test_held_out_chats_are_learnt_as_often_as_the_others_but_only_after_the_last_evaluation(
    pool, model, chats, tmp_path
):
    flags = "--model", model("llama"), "--data", chats, "--lr 1e-2 --device cpu --samples 0 --out", tmp_path
    [(steps, held_out, others)] = pool(1).call(rows_by_step, words(*flags))
    told, last_evaluation = summary(tmp_path), evaluations(tmp_path)[-1][0]
    assert len(held_out) >= 6 and not any(row in held_out for n, rows in steps if n <= last_evaluation for row in rows)
    kept = [rows for step, rows in steps if step <= told["best_step"] or last_evaluation < step <= told["steps"]]
    counts = Counter(tuple(row) for rows in kept for row in rows)
    new, old = ([counts[tuple(row)] for row in rows] for rows in (held_out, others))
    assert min(new) >= 5 and np.mean(new) == pytest.approx(np.mean(old), rel=0.2)
    assert f"was {told['val_loss']:.4f} before the cool-down" in pool(1).output.splitlines()[-1]
    with pytest.raises(Refused, match="has learnt every row, so none is held out"):
        pool(1).train(tmp_path, "--eval-only")


def test_a_source_of_weight_zero_stays_unlearnt(pool, model, text, chats, tmp_path):
    flags = "--model", model("llama"), "--data", text, chats, "--data-weights 1 0 --epochs auto --max-steps 12"
    [(steps, held_out, _)] = pool(1).call(rows_by_step, words(*flags, "--device cpu --samples 0 --out", tmp_path))
    tokenizer = tiny.transformers.AutoTokenizer.from_pretrained(model("llama"))
    learnt = [row for _, rows in steps for row in rows]
    is_text = ["Assistant:" not in tokenizer.decode(row) for row in held_out]
    assert [row in learnt for row in held_out] == is_text and set(is_text) == {True, False}


@pytest.mark.long
def test_pauses_and_more_evaluations_do_not_move_the_end(pool, auto, unbroken, tmp_path):
    end = summary(unbroken)["steps"]
    for pause in (11, 16, end - 40, end - 2):  # between two checks, at one, at the last, and in the cool-down
        pool(2).train(tmp_path, *auto, "--eval-every 3 --stop-after", pause)
        assert pool(2).output.splitlines()[-1].startswith("paused") and "changed" not in pool(2).output
    assert_identical(pool(2).train(tmp_path, *auto), unbroken)
    assert pool(2).output.splitlines()[-1].startswith(f"finished at step {end};")
    assert_identical(pool(2).train(tmp_path, *auto), unbroken)
    assert pool(2).output.splitlines()[-1].startswith("already finished")


@pytest.mark.parametrize(
    ("ranks", "way"), [(1, ""), (3, "--shard model"), (2, "--shard optimizer"), (2, "--pipeline 2")]
)
@pytest.mark.long
def test_other_ranks_give_the_same_run(pool, auto, unbroken, tmp_path, ranks, way):
    assert_same_to_rounding(pool(ranks).train(tmp_path, *auto, way), unbroken)


@pytest.mark.long
def test_local_steps_end_with_a_whole_round(pool, auto, tmp_path):
    steps = summary(pool(2).train(tmp_path, *auto, "--local-steps 7"))["steps"]
    assert steps % 7 == 0 and steps < 500 and column(tmp_path, "lr")[-1] == pytest.approx(1e-3)
    *checks, (_, again) = evaluations(tmp_path)
    assert again == min(loss for _, loss in checks) < checks[-1][1] and "reset" not in pool(2).output


def test_max_steps_is_a_limit_that_still_cools_down(pool, auto, tmp_path):
    rates = column(pool(1).train(tmp_path, *auto, "--epochs auto --max-steps 12"), "lr")
    assert rates == pytest.approx([1e-2] * 10 + [5.5e-3, 1e-3])


@pytest.mark.long
def test_a_run_of_one_epoch_goes_on_with_auto(pool, auto, tmp_path):
    short = summary(pool(1).train(tmp_path, *auto, "--epochs 1"))["steps"]
    assert summary(pool(1).train(tmp_path, *auto, "--epochs auto"))["steps"] > 2 * short


def test_a_finished_run_says_what_would_lengthen_it_and_then_reports_no_loss_of_rows_that_it_has_learnt(
    pool, auto, unbroken, tmp_path
):
    out, end = shutil.copytree(unbroken, tmp_path / "out"), summary(unbroken)["steps"]
    pool(2).train(out, *auto, "--epochs auto --max-steps", end + 5)
    epochs = pool(2).output.partition("for a longer one, give --epochs ")[2].split()[0]
    assert summary(pool(2).train(out, *auto, "--epochs", epochs))["steps"] > end
    assert summary(out)["val_loss"] is None
    assert evaluations(out) == evaluations(unbroken) and not (out / "best").exists()


@pytest.mark.parametrize(
    ("flags", "length"),
    [
        ("", "while the held-out loss falls"),
        ("--batch-size 1 --seq-len 8", "(1.00 epochs)"),
        ("--val-fraction 0", "40 steps"),
        ("--early-stop 2", "(1.00 epochs)"),
    ],
)
def test_only_small_data_gets_more_than_one_epoch(pool, auto, tmp_path, flags, length):
    pool(1).train(tmp_path, *auto, flags, "--dry-run")
    assert length in next(line for line in pool(1).output.splitlines() if line.startswith("training"))


def test_a_book_is_not_learnt_by_heart():
    assert steps_to_learn(Rows(24), batch_size=8) == 5


def test_a_length_that_has_overfitted_is_called_so_and_has_a_curve(pool, auto, tmp_path):
    pool(1).train(tmp_path, *auto, "--max-steps 80")
    *_, notice, last_line = pool(1).output.splitlines()
    assert notice == overfitting.notice(tmp_path) and notice.endswith(f"name {tmp_path / 'best'}")
    assert last_line.endswith(f"generate.py {tmp_path}")
    assert [step for step, _ in evaluations(tmp_path)] == [0, 16, 32, 48, 64, 80]
    fixed = summary(tmp_path)
    found = summary(pool(1).train(tmp_path, *auto))  # without a length, it goes on from that best step
    assert (found["best_step"], found["val_loss"]) == (fixed["best_step"], fixed["best_val_loss"])
    assert (tmp_path / "best" / "config.json").exists() and not overfitting.notice(tmp_path)


@pytest.mark.long
@pytest.mark.parametrize("objective", ["--teacher", "--dpo"])
def test_a_teacher_and_a_reference_have_scored_the_held_out_rows(pool, model, chats, tmp_path, objective):
    data, flags = chats, ("--teacher", model("gpt2"))
    if objective == "--dpo":
        data, flags = tmp_path / "pairs.jsonl", ("--dpo 0.1",)
        pairs = ({"prompt": tiny.text(1, n), "chosen": "Yes.", "rejected": tiny.text(1, -n)} for n in range(1, 31))
        data.write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    flags = "--model", model("llama"), "--data", data, *flags, "--lr 1e-2 --epochs auto --max-steps 18 --device cpu"
    assert summary(pool(2).train(tmp_path / "out", *flags))["learnt_held_out"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [("--val-fraction 0", "needs a validation loss"), ("--noise-multiplier 1", "needs its length before it starts")],
)
def test_it_is_refused_where_no_loss_may_decide(pool, auto, tmp_path, flags, cause):
    with pytest.raises(Refused, match=cause):
        pool(1).train(tmp_path, *auto, "--epochs auto", flags)


class Rows:
    def __init__(self, count):
        self.lengths = self.targets = np.full(count, 200)

    def __len__(self):
        return len(self.lengths)


def job_of(cfg, rows, objective=Objective):
    train, val = Rows(rows), Rows(min(rows // 10, 160))
    return SimpleNamespace(
        cfg=cfg, plateau=plateau_of(cfg, None, False), train=train, val=val, objective=objective(cfg)
    )


@pytest.mark.parametrize(("objective", "rows", "reached"), [(Dpo, 24, 24), (Dpo, 240, 36), (Objective, 24, 72)])
def test_dpo_cools_down_while_its_loss_still_falls(objective, rows, reached):
    length = Length(job_of(Config(epochs="auto", max_steps=1000, warmup_steps=5), rows, objective))
    for step in range(100):
        if length.check_is_due(step) and length.note(step, 0.69 * 0.4 ** (step / 8)):
            length.cool_down(step, step)
    assert length.cooldown[0] == reached


def test_a_million_chats_are_each_seen_and_evaluations_stay_cheap():
    cfg = Config(epochs="auto", max_steps=12_500_000, warmup_steps=100)
    length, checks = Length(job_of(cfg, 1_000_000)), 0
    for step in range(0, 200_000, 100):
        checks += length.check_is_due(step)
        if length.check_is_due(step) and length.note(step, 1.0):
            length.cool_down(step, step)
    assert 125_000 < length.cooldown[0] < 160_000 and checks < 70
