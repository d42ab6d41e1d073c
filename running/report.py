"""A run's record: the progress bar, metrics.jsonl, TensorBoard and the loss curve."""

import json
import math
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm import tqdm

from config import Config
from runtime import console, storage

Row = dict[str, Any]


def read_metrics(folder: Path) -> Iterator[Row]:
    with suppress(FileNotFoundError), open(folder / "metrics.jsonl", "rb") as file:
        for line in file:
            with suppress(ValueError):  # a kill can tear the last line
                yield json.loads(line)


@dataclass
class Tally:
    """Sums over some steps."""

    steps: int = 0
    tokens: int = 0
    seconds: float = 0.0
    waiting: float = 0.0

    def add(self, steps: int, tokens: int, seconds: float, waiting: float) -> None:
        self.steps, self.tokens = self.steps + steps, self.tokens + tokens
        self.seconds, self.waiting = self.seconds + seconds, self.waiting + waiting

    def rates(self) -> dict[str, Any]:
        if not self.steps:
            return {"tokens_per_s": None, "wait_share": None}
        return {"tokens_per_s": self.tokens / self.seconds, "wait_share": min(1.0, self.waiting / self.seconds)}


class Metrics:
    """Rank 0's files. Rows from after the checkpoint are dropped, since those steps will run again."""

    def __init__(self, cfg: Config, step: int) -> None:
        self.path = cfg.folder / "metrics.jsonl"
        kept = [row for row in read_metrics(cfg.folder) if row["step"] <= step > 0]
        if not step and any("loss" in row for row in read_metrics(cfg.folder)):
            console.warn("the last attempt ended before its first checkpoint, so this one starts from step 0")
        storage.write_text(self.path, "".join(json.dumps(row) + "\n" for row in kept))
        self.board: Any = None
        if cfg.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self.board = SummaryWriter(cfg.folder / "tensorboard", purge_step=step + 1 if step else 0, flush_secs=10)

    def add(self, row: Row) -> None:
        row = {key: value if math.isfinite(value) else None for key, value in row.items()}  # JSON has no NaN
        with open(self.path, "a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")
        for key, value in row.items():
            if self.board and key != "step" and value is not None:
                self.board.add_scalar(key, value, row["step"])

    def flush(self) -> None:
        storage.flush(self.path)
        if self.board:
            self.board.flush()
        storage.write_text(self.path.with_name("loss.svg"), loss_curve(list(read_metrics(self.path.parent))))


class Progress:
    """One bar on a terminal, and plain lines anywhere else."""

    def __init__(self, cfg: Config, step: int) -> None:
        self.cfg, self.shown = cfg, -math.inf
        self.bar = tqdm(
            total=cfg.max_steps,
            initial=step,
            file=sys.stdout,
            disable=None if console.speaks() and step < cfg.last_step else True,
            dynamic_ncols=True,
            bar_format="{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}{desc}",
        )

    def show(self, row: Row, seconds_left: float) -> None:
        text = f"  loss {row['loss']:.4f}  {row['tokens_per_s']:,.0f} tokens/s"
        text += f"  waiting {row['wait_share']:.0%}  {console.duration(seconds_left)} left"
        if not self.bar.disable:
            self.bar.set_description_str(text, refresh=False)
            self.bar.update(row["step"] - self.bar.n)
            return
        overdue = time.monotonic() - self.shown >= console.PLAIN_SECONDS
        if overdue or self.cfg.log_every or row["step"] == self.cfg.last_step:
            self.shown = time.monotonic()
            console.say(f"step {row['step']}/{self.cfg.max_steps}{text}")


def loss_curve(rows: list[Row]) -> str:
    """An SVG by hand, which spares the user a plotting library."""
    curves = {
        key: [(row["step"], row[key]) for row in rows if row.get(key) is not None] for key in ("loss", "val_loss")
    }
    stride = len(curves["loss"]) // 500 + 1  # a long run is averaged down to 500 points
    groups = [curves["loss"][i : i + stride] for i in range(0, len(curves["loss"]), stride)]
    curves["loss"] = [(group[-1][0], sum(loss for _, loss in group) / len(group)) for group in groups]
    steps, losses = zip(*(curves["loss"] + curves["val_loss"] or [(0, 0.0)]), strict=True)
    last, low, span = max(*steps, 1), min(losses), (max(losses) - min(losses)) or 1

    def x(step: float) -> float:
        return round(60 + 560 * step / last, 1)

    def y(loss: float) -> float:
        return round(310 - 270 * (loss - low) / span, 1)

    parts = ['<rect width="640" height="360" fill="white"/>', '<text x="340" y="352" text-anchor="middle">step</text>']
    for quarter in range(5):
        loss, step = low + span * quarter / 4, round(last * quarter / 4)
        parts.append(f'<path d="M60 {y(loss)}H620" stroke="#ddd"/>')
        parts.append(f'<text x="52" y="{y(loss) + 4}" text-anchor="end">{loss:.3g}</text>')
        parts.append(f'<text x="{x(step)}" y="332" text-anchor="middle">{step}</text>')
    for key, label, colour, left in (("loss", "training", "#1f77b4", 60), ("val_loss", "validation", "#d95f02", 170)):
        points = " ".join(f"{x(step)},{y(loss)}" for step, loss in curves[key])
        parts.append(f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="1.5"/>')
        parts.append(f'<text x="{left}" y="22" fill="{colour}">{label} loss</text>')
    parts += [f'<circle cx="{x(step)}" cy="{y(loss)}" r="3" fill="#d95f02"/>' for step, loss in curves["val_loss"]]
    head = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 360" font-family="sans-serif" font-size="13">'
    return "\n".join([head, *parts, "</svg>\n"])
