"""Who takes which rows."""

import random
import re
import time
from unittest import mock

import pytest
from harness import assert_same_to_rounding, column, summary, words
from worker import train

from model import LanguageModel
from running import step_log
from system.shares import Shares


def simulate(shares, speeds, steps, noise=0.0, seed=0):
    """The rows by rank at each step, for cards that do `speeds` rows a second."""
    rng, history = random.Random(seed), []
    for _ in range(steps):
        history.append(shares.rows())
        hiccups = [rng.gauss(1, noise) * (2 if noise and rng.random() < 0.02 else 1) for _ in speeds]
        shares.observe(history[-1], [n / speed * h for n, speed, h in zip(history[-1], speeds, hiccups, strict=True)])
    return history


def test_shares_follow_a_card_that_slows_down_and_recovers():
    shares = Shares("auto", 2, 16)
    assert simulate(shares, [30, 10], 12)[-1] == [12, 4]
    assert simulate(shares, [10, 30], 12)[-1] == [4, 12]
    assert simulate(shares, [30, 0.1], 12)[-1] == [16, 0]
    assert simulate(shares, [30, 30], 400)[-1] == [8, 8]  # even from no rows at all


@pytest.mark.parametrize("seed", range(5))
def test_equal_cards_stay_equal_despite_noise(seed):
    assert simulate(Shares("auto", 2, 32), [50, 50], 500, noise=0.05, seed=seed) == 500 * [[16, 16]]


@pytest.mark.parametrize(("setting", "rows"), [("equal", [4, 4]), ("3,1", [6, 2])])
def test_fixed_shares_stay(setting, rows):
    assert simulate(Shares(setting, 2, 8), [1, 9], 20) == 20 * [rows]


def with_a_slow_rank(ranks, flags):
    forward = LanguageModel.forward

    def slow(model, micro, *rest):
        time.sleep(len(micro.inputs) * model.training * (0.12 if ranks.rank else 0.02))
        return forward(model, micro, *rest)

    with mock.patch.object(LanguageModel, "forward", slow), mock.patch.object(step_log, "SETTLED_SECONDS", 0):
        train(ranks, flags)


@pytest.mark.slow
@pytest.mark.long
def test_auto_measures_computing_not_waiting_and_keeps_the_result(pool, job, tmp_path):
    for setting in ("auto", "equal"):
        flags = words(*job, f"--batch-size 8 --max-steps 20 --shares {setting} --out", tmp_path / setting)
        pool(2).call(with_a_slow_rank, flags)
    assert summary(tmp_path / "auto")["shares"][0] >= 6 and summary(tmp_path / "equal")["shares"] == [4, 4]
    assert_same_to_rounding(tmp_path / "auto", tmp_path / "equal")
    assert pool(2).output.count("goes on communicating or waiting") == 1 and re.search(r"waiting \d+%", pool(2).output)
    assert all(0 < share < 1 for share in column(tmp_path / "equal", "wait_share"))
