"""How a run ends: summary.json, and the last line on the screen."""

import json
import platform
from dataclasses import asdict
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from config import Config
from job import Job
from running import run_folder
from running.best import Best
from running.identity import settings
from system import checksums, console, hardware, memory, storage

ROOT = Path(__file__).resolve().parent.parent
IN_A_CHECKOUT = (ROOT / "launch.sh").exists()


def training_command(*flags: object) -> str:
    program = ("bash", console.nearby(ROOT / "launch.sh")) if IN_A_CHECKOUT else ("hometrain",)
    return console.command(*program, *flags)


@cache
def versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {
        name: version(name) for name in ("torch", "transformers", "tokenizers")
    }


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
    cfg, old = job.cfg, run_folder.read_json(job.cfg.folder / "summary.json")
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


def why_nothing_was_trained(cfg: Config, step: int, finished: bool) -> str:
    if not finished:
        return f"nothing was trained: the run in {cfg.folder} is already at step {step}; raise --stop-after, or drop it"
    return (
        f"nothing was trained: the run in {cfg.folder} had finished, and other flags do not change its model. For "
        "another run, give another --out, or --overwrite; for a longer one, raise --epochs or --max-steps"
    )


def last_line(cfg: Config, step: int, trained: bool, best: Best) -> str:
    verdict, to_try = best.in_words(step)
    verdict = verdict and f"{verdict}; "
    if step >= cfg.max_steps or best.out_of_patience:
        state = "finished" if trained else "already finished"
        early = f" of {cfg.max_steps}, by --early-stop {cfg.early_stop}" if step < cfg.max_steps else ""
        program = (
            (console.python(), console.nearby(ROOT / "generate.py")) if IN_A_CHECKOUT else ("hometrain", "generate")
        )
        return f"{state} at step {step}{early}; {verdict}try it with: {console.command(*program, to_try)}"
    paused = step >= cfg.last_step
    state = ("paused" if paused else "stopped") + (" and saved" if step else "")
    dropped = [flag for flag, given in (("--stop-after", paused), ("--overwrite", cfg.overwrite)) if given]
    without = f"without {' and '.join(dropped)} " if dropped else ""
    return f"{state} at step {step}; {verdict}the same command {without}goes on"
