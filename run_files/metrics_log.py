"""metrics.jsonl, a run's log: reading it, adding to it, and cutting it back to a checkpoint.

The best step and --early-stop follow from the log. So each checkpoint records the size and the SHA-256 that the log
had then, and a hidden copy restores it if it is damaged.
"""

import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import cycle
from pathlib import Path
from typing import Any

from reading.sources import SAMPLES
from run_files import measures, plot
from system import console, storage

Row = dict[str, Any]
Mark = dict[str, Any]  # the log's "bytes" and "sha256" at a checkpoint
METRICS, COPY = "metrics.jsonl", ".metrics-copy"
SOURCE = "val_loss_source_"  # and its number, in a mix
_NUMBERS = ("loss", "val_", "tokens", "epsilon", "delta")  # the keys that we read back; a user's own may hold anything


def read_rows(path: Path) -> Iterator[Row]:
    with suppress(FileNotFoundError), open(path, "rb") as file:
        for line in file:
            with suppress(ValueError):  # a kill can tear the last line
                yield json.loads(line)


def write_rows(path: Path, rows: Iterable[Row], ensure_ascii: bool = True) -> None:
    storage.write_text(path, "".join(json.dumps(row, ensure_ascii=ensure_ascii) + "\n" for row in rows))


def is_a_row(row: Any) -> bool:
    """Whether a line's JSON has the shape of a row of the log. A row has no checksum of its own."""
    return (
        isinstance(row, dict)
        and isinstance(row.get("step"), int)
        and all(isinstance(value, int | float | None) for key, value in row.items() if key.startswith(_NUMBERS))
    )


def read_metrics(folder: Path) -> Iterator[Row]:
    return filter(is_a_row, read_rows(folder / METRICS))


def read_intact(path: Path, kinds: dict[str, Any], optional: Sequence[str] = ()) -> list[Row]:
    """Read the rows in which each key of `kinds` has a value of that type. A row may lack the `optional` keys."""

    def is_intact(row: Row) -> bool:
        return all(isinstance(row.get(key), kinds[key]) for key in kinds if key in row or key not in optional)

    return [row for row in read_rows(path) if isinstance(row, dict) and is_intact(row)]


def read_samples(folder: Path) -> list[Row]:
    """The intact rows of samples.jsonl."""
    kinds: dict[str, Any] = {"step": int, "number": int, "prompt": str, "answer": str, "expected": str | None}
    return read_intact(folder / SAMPLES, kinds)


def for_json(row: Row) -> Row:
    return {key: value if math.isfinite(value) else None for key, value in row.items()}  # JSON has no NaN


def curve(rows: Iterable[Row], key: str) -> plot.Points:
    return [(row["step"], row[key]) for row in rows if row.get(key) is not None]


def evaluations(folder: Path) -> plot.Points:
    return curve(read_metrics(folder), "val_loss")


def loss_curves(folder: Path, sources: Sequence[str]) -> tuple[dict[str, plot.Curve], Row]:
    """Return the run's curves by their keys in the log, and its last evaluation. `sources` are the names of a mix."""
    measure = measures.of_row(next(read_metrics(folder), {}))
    styles = {measure.name: ("training", plot.COLOURS[0], "none")}
    styles[measure.val_key] = ("validation", plot.COLOURS[1], "none")
    if measure is measures.LOSS:  # the log has no reward for each source
        for number, (name, colour) in enumerate(zip(sources, cycle(plot.COLOURS[2:])), 1):
            styles[f"{SOURCE}{number}"] = (name, colour, plot.DASHES[1])
    points: dict[str, plot.Points] = defaultdict(list)
    evaluation: Row = {}
    for row in read_metrics(folder):  # one by one, since a million whole rows take most of a gigabyte
        for key in styles:
            if (loss := row.get(key)) is not None and math.isfinite(loss):
                points[key].append((row["step"], loss))
        evaluation = row if "val_loss" in row else evaluation
    curves = {
        key: plot.Curve(points[key], *style, measured=key != measure.name, measure=measure)
        for key, style in styles.items()
        if points[key]
    }
    return curves, evaluation


class Metrics:
    """Rank 0 writes the log, TensorBoard's events and loss.svg. Steps after the checkpoint will run again."""

    def __init__(self, folder: Path, step: int, tensorboard: bool, sources: Sequence[str] = ()) -> None:
        self.folder, self.sources = folder, sources
        kept = [row for row in read_metrics(folder) if row["step"] <= step > 0]
        if not step and any("loss" in row for row in read_metrics(folder)):
            console.warn("the last attempt ended before its first checkpoint, so this one starts from step 0")
        write_rows(folder / METRICS, kept)
        self.board: Any = None
        if tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self.board = SummaryWriter(folder / "tensorboard", purge_step=step + 1 if step else 0, flush_secs=10)

    def add(self, row: Row) -> None:
        row = for_json(row)
        with open(self.folder / METRICS, "a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")
        for key, value in row.items():
            if self.board and key != "step" and value is not None:
                self.board.add_scalar(key, value, row["step"])

    def flush(self) -> None:
        storage.flush(self.folder / METRICS)
        if self.board:
            self.board.flush()
        curves, _ = loss_curves(self.folder, self.sources)
        legend = []
        for key, each in curves.items():
            in_a_mix = key.startswith(SOURCE)
            text = f"validation loss of {each.label[-60:]}" if in_a_mix else f"{each.label} {each.measure.name}"
            legend.append((text, each))
        storage.write_text(self.folder / "loss.svg", plot.draw(list(curves.values()), legend))


def add_rows(folder: Path, rows: Iterable[Row]) -> None:
    """Merge another PC's rows into this folder's log."""
    merged: dict[tuple[int, bool], Row] = {}
    for row in [*read_metrics(folder), *filter(is_a_row, rows)]:
        merged.setdefault((row["step"], "val_loss" in row), {}).update(row)
    write_rows(folder / METRICS, (merged[key] for key in sorted(merged)))


def _mark_of(content: bytes) -> Mark:
    return {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}


def back_up(folder: Path) -> Mark:
    """Copy the log, and return its mark for a checkpoint. Rows are only added, so one copy serves all checkpoints."""
    content = (folder / METRICS).read_bytes()
    storage.write_text(folder / COPY, content.decode(errors="replace"))
    return _mark_of(content)


def as_at(mark: Mark, path: Path) -> str | None:
    """The file as it was at a checkpoint, or None if it no longer begins like that."""
    with suppress(OSError), open(path, "rb") as file:
        if _mark_of(content := file.read(mark["bytes"])) == mark:
            return content.decode(errors="replace")
    return None


def restore(folder: Path, mark: Mark | None) -> None:
    """Take the log back to the checkpoint that the run goes on from. Without a mark, damage can only be reported."""
    path = folder / METRICS
    if not mark:
        return _warn_of_damaged_rows(path)
    if (text := as_at(mark, path)) is None:
        text = as_at(mark, folder / COPY)
        outcome = "the curves and the best step may be off" if text is None else "it is restored from its copy"
        console.warn(f"{path} is damaged or missing, so {outcome}")
    if text is not None:
        storage.write_text(path, text)


def _warn_of_damaged_rows(path: Path) -> None:
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []  # a kill can tear the last line
    for number, line in enumerate(lines, 1):
        with suppress(ValueError):
            if is_a_row(json.loads(line)):
                continue
        console.warn(f"{path}, line {number} is damaged, and is left out")
