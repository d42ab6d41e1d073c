"""--epochs auto holds the learning rate until a plateau, cools down, and ends at the same step however it is run."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
from harness import Refused, assert_identical, assert_same_to_rounding, column, metrics, summary

from config import Config
from objective import Objective
from objectives.dpo import Dpo
from running.length import Length


@pytest.fixture(scope="module")
def auto(model, text):
    """A run that soon learns its text by heart."""
    flags = "--seq-len 16 --batch-size 6 --lr 3e-3 --val-fraction 0.1 --shares equal --device cpu --samples 0"
    return "--model", model("llama"), "--data", text, flags, "--epochs auto"


@pytest.fixture(scope="module")
def unbroken(pool, auto, tmp_path_factory):
    return pool(2).train(tmp_path_factory.mktemp("auto"), *auto)


def test_the_rate_is_held_until_the_loss_stops_falling_and_then_cooled(unbroken):
    *checks, last = [(row["step"], row["val_loss"]) for row in metrics(unbroken, "val_loss")]
    losses, (plateau, _) = [loss for _, loss in checks], checks[-1]
    assert min(losses[-2:]) > losses[-3] - 0.005 and losses[-3] < losses[0] - 1
    assert last[0] == summary(unbroken)["steps"] == plateau + math.ceil(plateau / 5)
    rates = column(unbroken, "lr")
    assert rates[4:plateau] == pytest.approx([3e-3] * (plateau - 4)) and rates[0] == pytest.approx(3e-3 / 5)
    assert rates[plateau - 1 :] == sorted(set(rates[plateau - 1 :]), reverse=True) and rates[-1] == pytest.approx(3e-4)


@pytest.mark.long
def test_pauses_and_more_evaluations_do_not_move_the_end(pool, auto, unbroken, tmp_path):
    end = summary(unbroken)["steps"]
    for pause in (11, 16, end - 2):  # between two checks, at one, and in the cool-down
        pool(2).train(tmp_path, *auto, "--eval-every 3 --stop-after", pause)
        assert pool(2).output.splitlines()[-1].startswith("paused") and "changed" not in pool(2).output
    assert_identical(pool(2).train(tmp_path, *auto), unbroken)
    assert pool(2).output.splitlines()[-1].startswith(f"finished at step {end};")
    assert_identical(pool(2).train(tmp_path, *auto), unbroken)
    assert pool(2).output.splitlines()[-1].startswith("already finished")


@pytest.mark.parametrize(("ranks", "way"), [(1, ""), (3, "--shard model"), (2, "--pipeline 2")])
@pytest.mark.long
def test_other_ranks_give_the_same_run(pool, auto, unbroken, tmp_path, ranks, way):
    assert_same_to_rounding(pool(ranks).train(tmp_path, *auto, way), unbroken)


@pytest.mark.long
def test_local_steps_end_with_a_whole_round(pool, auto, tmp_path):
    steps = summary(pool(2).train(tmp_path, *auto, "--local-steps 7"))["steps"]
    assert steps % 7 == 0 and steps < 500 and column(tmp_path, "lr")[-1] == pytest.approx(3e-4)


def test_max_steps_is_a_limit_that_still_cools_down(pool, auto, tmp_path):
    rates = column(pool(1).train(tmp_path, *auto, "--max-steps 12"), "lr")
    assert rates == pytest.approx([3e-3] * 10 + [1.65e-3, 3e-4])


@pytest.mark.long
def test_a_short_run_names_the_flag_twice_and_goes_on_with_it(pool, auto, tmp_path):
    short = summary(pool(1).train(tmp_path, *auto[:-1]))["steps"]
    assert pool(1).output.count("too short to learn much; --epochs auto") == 2
    assert summary(pool(1).train(tmp_path, *auto))["steps"] > 2 * short and "too short" not in pool(1).output


@pytest.mark.parametrize(
    ("flags", "cause"),
    [("--val-fraction 0", "needs a validation loss"), ("--noise-multiplier 1", "needs its length before it starts")],
)
def test_it_is_refused_where_no_loss_may_decide(pool, auto, tmp_path, flags, cause):
    with pytest.raises(Refused, match=cause):
        pool(1).train(tmp_path, *auto, flags)


class Rows:
    def __init__(self, count):
        self.lengths = np.full(count, 200)

    def __len__(self):
        return len(self.lengths)


def job_of(cfg, rows, objective=Objective):
    return SimpleNamespace(cfg=cfg, saved=None, train=Rows(rows), val=Rows(min(rows // 10, 160)), objective=objective)


@pytest.mark.parametrize(("objective", "rows", "reached"), [(Dpo, 24, 24), (Dpo, 240, 36), (Objective, 24, 72)])
def test_dpo_cools_down_while_its_loss_still_falls(objective, rows, reached):
    length = Length(job_of(Config(epochs="auto", max_steps=1000, warmup_steps=5), rows, objective))
    for step in range(100):
        if length.check_is_due(step):
            length.note(step, 0.69 * 0.4 ** (step / 8))
    assert length.cooldown[0] == reached


def test_a_million_chats_are_each_seen_and_evaluations_stay_cheap():
    cfg = Config(epochs="auto", max_steps=12_500_000, warmup_steps=100)
    length, checks = Length(job_of(cfg, 1_000_000)), 0
    for step in range(0, 200_000, 100):
        if length.check_is_due(step):
            length.note(step, 1.0)
            checks += 1
    assert 125_000 < length.cooldown[0] < 160_000 and checks < 70
