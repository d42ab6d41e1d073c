"""A run's furthest checkpoint may be on another PC than the first. Then the first fetches it, with its log."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from torch import Tensor

import checkpoint
from checkpoint import Saved
from config import Config, path_flags
from control import Ranks
from errors import UserError, refusal
from job import Job
from reading.sources import RUN_FILES, RUN_FOLDERS, RUN_MARKER
from reading.upgrade import upgrade
from run_files import metrics_log
from running import best
from system import console, launcher, storage
from technique import Plain


def newest(folder: Path) -> tuple[str, int] | None:
    """The run's id and the step of a folder's newest checkpoint, without verifying it."""
    for path in checkpoint.listed(folder):
        with suppress(OSError, ValueError, KeyError, TypeError):
            state = upgrade(json.loads((path / "state.json").read_bytes()))
            return state["run"], int(state["step"])
    return None


def is_free_for(job: Job) -> bool:
    """Whether this PC's --out has no checkpoint of another run."""
    return (newest(job.cfg.folder) or (job.run_id,))[0] == job.run_id


def lacks(job: Job, step: int) -> bool:
    """Whether this PC's --out needs that step. Never if it holds another run, whose checkpoints would be pruned."""
    run, newest_step = newest(job.cfg.folder) or (job.run_id, 0)
    return run == job.run_id and newest_step < step


def mark(folder: Path) -> None:
    """Mark the folder as a run's, unless it already has files with a run's names, which may be the user's."""
    if not any((folder / name).exists() for name in (RUN_MARKER, *RUN_FILES, *RUN_FOLDERS)):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        storage.write_text(folder / RUN_MARKER, json.dumps({"written_by": "hometrain"}) + "\n")


def in_use(folder: Path) -> bool:
    """Whether a run holds this folder, as PC 0's does on a shared disk."""
    with suppress(Timeout), suppress(PermissionError), FileLock(folder / ".lock", timeout=0):
        return False
    return os.access(folder, os.W_OK)


def offer(cfg: Config, run: str | None, step: int) -> dict[str, Any] | None:
    """Describe this PC's run for PC 0, whose own are `run` and `step`. The step is 0 unless this PC is further."""
    if not (claimed := newest(cfg.folder)) or in_use(cfg.folder):
        return None
    found = {"pc": launcher.pc(), "run": claimed[0], "step": 0, "private": (cfg.folder / "privacy.json").exists()}
    if run in (None, claimed[0]) and claimed[1] > step:
        try:
            saved = checkpoint.newest_whole(cfg.folder)
        except UserError:
            if not step:
                raise  # the run would start again from step 0
        else:
            found |= {"step": saved.state["step"], "path": saved.path} if saved else {}
    return found


def furthest(technique: Plain, ranks: Ranks, saved: Saved | None, own: str | None, overwrites: bool) -> Saved | None:
    """The furthest checkpoint on any PC, fetched to the first. All ranks call it, and only rank 0's values count."""
    cfg, peers = technique.cfg, ranks.peers
    run, step = peers.from_rank_0(lambda: ["anew", 0] if overwrites else [own, saved.state["step"] if saved else 0])
    offers = peers.gather(offer(cfg, run, step) if peers.node and not peers.local_rank else None)
    source = max(range(ranks.size), key=lambda rank: offers[rank]["step"] if offers[rank] else 0)
    ahead = offers[source] if offers[source] and offers[source]["step"] > step else None
    for other in filter(None, offers):
        if other["run"] != (ahead["run"] if ahead else run):
            problem = f"PC {other['pc']}'s --out holds another run"
            # If PCs come and go, that PC would resume it when alone. With no checkpoint here, it may be the one meant.
            if launcher.elastic() or not (step or ahead or run == "anew"):
                raise UserError(f"{problem}; give that PC another --out, or to go on with that run, give PC 0 one")
            console.warn(f"{problem}, so it cannot save this one if PC 0 is lost; give it another --out")
    if not ahead:
        return saved
    where = f"PC {ahead['pc']} has the run's furthest checkpoint, of step {ahead['step']}"
    if ahead["private"] or technique.secret_data or cfg.eval_only:
        raise UserError(f"{where}; copy its --out to PC 0")
    console.row("fetching", where)
    if cfg.dry_run:
        return saved
    if ranks.rank == 0:
        checkpoint.set_aside_after(cfg.folder, step)  # a damaged one may have the name that is needed
    return fetch(cfg, ranks, source, Path(ahead["path"]))


def fetch(cfg: Config, ranks: Ranks, source: int, path: Path) -> Saved | None:
    """Send the source rank's log, best weights and checkpoint to rank 0, which stores them."""
    mine, first = ranks.rank == source, ranks.rank == 0
    rows = ranks.peers.gather(list(metrics_log.read_metrics(cfg.folder)) if mine else None)[source]
    if first:
        mark(cfg.folder)
        metrics_log.add_rows(cfg.folder, rows)
    bests = [each for each in cfg.folder.glob(f"{best.STORE}/step-*") if mine and is_whole(each)]
    for number in range(ranks.peers.gather(len(bests))[source]):
        facts, stream = sent(ranks, source, bests[number] if mine else path)
        with checkpoint.transfer(stream) as tensors:
            if first and not best.is_whole(cfg.folder, facts["step"], facts["val_loss"]):
                shutil.rmtree(best.place(cfg.folder, facts["step"]), ignore_errors=True)
                best.store(cfg.folder, facts["step"], facts["val_loss"], tensors)
    facts, stream = sent(ranks, source, path)
    with checkpoint.transfer(stream) as tensors:
        if first:
            own = {"metrics": metrics_log.back_up(cfg.folder), "settings": with_own_paths(facts["settings"], cfg)}
            checkpoint.write(cfg.folder, facts | own, tensors)
    saved = checkpoint.newest_whole(cfg.folder) if first else None
    return saved and Saved(saved.path, upgrade(saved.state))


def with_own_paths(settings: dict[str, Any], cfg: Config) -> dict[str, Any]:
    """Put this PC's paths into another PC's settings, since an export or a score opens the files that they name."""
    is_trained = re.fullmatch(r"char|bpe:\d+", str(settings["tokenizer"]))
    flags = {*path_flags()} - ({"tokenizer"} if is_trained else set()) if launcher.has_code() else ()
    return settings | {flag: getattr(cfg, flag) for flag in flags}


def as_told(path: str, state: dict[str, Any]) -> Saved:
    """Accept another PC's account of a checkpoint: check the values that will name folders, and drop its paths."""
    if type(state["step"]) is not int:
        raise refusal(f"the step {state['step']}")
    if launcher.has_code():
        for model in state.get("origin", {}).get("models", {}).values():
            model["paths"] = []
            for word in filter(None, (model["fingerprint"], model["revision"])):  # each becomes a folder's name
                if not re.fullmatch(r"\w[\w-]*([./]\w[\w-]*)*", word):
                    raise refusal(f"the model {word}")
    return Saved(path, state)


def is_whole(path: Path) -> bool:
    with suppress(ValueError):
        return bool(checkpoint.verify(path))
    return False


def sent(ranks: Ranks, source: int, path: Path) -> tuple[dict[str, Any], Iterator[tuple[str, Tensor]]]:
    """A checkpoint's facts and tensors on every rank. Only the source looks at `path`."""
    facts = ranks.peers.gather(json.loads((path / "state.json").read_bytes()) if ranks.rank == source else None)
    return as_told(str(path), facts[source]).state, checkpoint.broadcast(lambda: checkpoint.read(path), ranks, source)
