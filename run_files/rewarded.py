"""rewarded-replies.jsonl: the replies of the latest step, each with its reward."""

from itertools import groupby
from operator import itemgetter
from pathlib import Path

from reading.sources import REPLIES
from run_files import metrics_log
from run_files.metrics_log import Row


def write(folder: Path, rows: list[Row]) -> None:
    metrics_log.write_rows(folder / REPLIES, rows, ensure_ascii=False)


def read(folder: Path) -> list[Row]:
    kinds = {"step": int, "number": int, "prompt": str, "reply": str, "reward": int | float, "cut_off": bool}
    return metrics_log.read_intact(folder / REPLIES, kinds)


def extremes(rows: list[Row]) -> list[tuple[Row, Row]]:
    """Each prompt's best reply and its worst. The prompts whose replies differ most come first."""
    scored = [row for row in rows if row["reward"] is not None]
    groups = [list(group) for _, group in groupby(scored, itemgetter("number"))]
    pairs = [(max(group, key=itemgetter("reward")), min(group, key=itemgetter("reward"))) for group in groups]
    return sorted(pairs, key=lambda pair: pair[1]["reward"] - pair[0]["reward"])


def in_words(row: Row) -> str:
    return f"reward {row['reward']:.4g}" + ", cut off" * row["cut_off"]
