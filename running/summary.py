"""What a run reports of itself: its validation losses and summary.json, and the commands that it suggests."""

import json
import platform
from dataclasses import asdict, replace
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from data import Loader
from job import Job
from model import LanguageModel
from run_files.metrics_log import SOURCE, Row
from running.identity import settings
from strategy import Strategy
from system import checksums, console, hardware, memory, storage
from tokenizing.mixture import MixedRows

ROOT = Path(__file__).resolve().parent.parent
IN_A_CHECKOUT = (ROOT / "launch.sh").exists()


def training_command(*flags: object) -> str:
    program = ("bash", console.nearby(ROOT / "launch.sh")) if IN_A_CHECKOUT else ("hometrain",)
    return console.command(*program, *flags)


def generating_command(run: Path) -> str:
    program = (console.python(), console.nearby(ROOT / "generate.py")) if IN_A_CHECKOUT else ("hometrain", "generate")
    return console.command(*program, run)


@cache
def versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {
        name: version(name) for name in ("torch", "transformers", "tokenizers")
    }


def with_each_source(plain: Strategy, job: Job) -> Strategy:
    """Have the strategy report the validation loss of each source of a mix, beside the mean over all their targets."""
    if not isinstance(val := job.val, MixedRows):
        return plain
    sources = {number + 1: rows for number in range(len(val.names)) if (rows := val.source(number)).targets.any()}
    sizes = {number: job.objective.validation_count(rows) for number, rows in sources.items()}
    last: dict[str, float] = {}

    def val_loss(job: Job, model: LanguageModel, loader: Loader) -> float:
        found: dict[str, float] = {}
        for number, rows in sources.items():
            found[f"{SOURCE}{number}"] = loss = plain.val_loss(replace(job, val=rows), model, loader)
            means = {key: value for key, value in plain.facts().items() if key.startswith("val_")}
            for key, value in (means | {"val_loss": loss}).items():
                found[key] = found.get(key, 0.0) + value * sizes[number] / sum(sizes.values())
        loss = found.pop("val_loss")
        last.update(found)
        return loss

    return replace(plain, val_loss=val_loss, facts=lambda: plain.facts() | last)


def details(facts: Row, rows: int) -> str:
    """Format an evaluation's figures other than its loss. An accuracy is also shown as a count of the `rows`."""
    shown = {
        key.replace(SOURCE, "source_"): value
        for key, value in facts.items()
        if key.startswith("val_") and not key.startswith("val_loss_client_")  # clients have a row of their own
    }
    if shown.pop("val_reward", None) is not None:  # the line begins with it, and a source's loss is minus its reward
        shown = {key: -value if key.startswith("source_") else value for key, value in shown.items()}
    text = ""
    for key, value in shown.items():
        text += f"  {key.removeprefix('val_').replace('_', ' ')}: {value:.4f}"
        text += f" ({round(value * rows):,} of {rows:,})" if key.endswith("_accuracy") else ""
    return text


def memory_by_rank(job: Job) -> dict[str, list[float]]:
    """Every rank's planned and measured memory. All ranks call it."""
    ranks, technique = job.ranks, job.technique
    mine = {
        "peak_memory_mb": memory.peak_memory(ranks.device) / 2**20,
        "reserved_memory_mb": memory.reserved_memory(ranks.device) / 2**20,
        "planned_memory_mb": job.planned_memory / 2**20,
        "micro_batch_size": job.micro_batch_size,
    }
    keeps_quiet = technique.own_data and technique.secret_data  # a peak tells how long the longest document was
    every = ranks.peers.gather(dict.fromkeys(mine) if keeps_quiet else mine)
    every[ranks.rank] = mine
    return {key: [rank[key] for rank in every] for key in mine}


def write(job: Job, reached: dict[str, Any], facts: dict[str, Any], speed: dict[str, Any], trained: bool) -> None:
    cfg, old = job.cfg, checksums.read_record(job.cfg.folder / "summary.json")
    summary = {
        **reached,
        **facts,
        **speed,
        "bytes_per_step": job.bytes_per_step,
        "shares": job.shares.rows(),
        "precision": next(name for name, dtype in hardware.DTYPES.items() if dtype == job.dtype),
        "settings": settings(cfg) | asdict(job.derived),
        "versions": versions(),
    }
    if not trained and old.get("steps") == reached["steps"] > 0:  # the speed and the settings stay the training's
        summary = old | {"val_loss": reached["val_loss"]} | facts
    if summary != old:
        storage.write_text(cfg.folder / "summary.json", json.dumps(checksums.sealed(summary), indent=1) + "\n")
