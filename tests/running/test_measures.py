"""A reward is shown as a reward, and its best is its highest, wherever a run's files are read."""

import json

import compare
from run_files import metrics_log, overfitting
from system import storage


def test_a_run_with_rewards_is_drawn_as_one_before_its_first_checkpoint(tmp_path):
    rewards = {0: 0.25, 1: 0.75, 2: 0.5}
    rows = [{"step": at, "val_loss": -mean, "val_reward": mean, "val_reply_tokens": 3} for at, mean in rewards.items()]
    metrics_log.write_rows(tmp_path / "metrics.jsonl", rows)
    (run,) = compare.read(str(tmp_path))
    assert [run.numbers[title] for title in ("val reward", "highest", "at step")] == ["0.5000", "0.7500", "1"]
    svg = compare.curves([run])
    assert "validation reward, with a large dot at its highest" in svg
    assert [line.split('"')[1] for line in svg.splitlines() if 'r="4.5"' in line] == ["340.0"]  # halfway, at step 1


def test_a_reward_that_falls_to_zero_has_no_minus(tmp_path):
    storage.replace_folder(tmp_path / "best", lambda aside: (aside / ".best-step").write_text("1"))
    summary = {"val_loss": 0.0, "val_reward": 0.0, "val_reply_tokens": 3, "best_val_loss": -0.75, "best_step": 1}
    (tmp_path / "summary.json").write_text(json.dumps(summary))
    assert "its held-out reward fell from 0.7500 at step 1 to 0.0000;" in overfitting.notice(tmp_path)
