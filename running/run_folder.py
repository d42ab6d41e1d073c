"""--out: one run at a time, room on its disk, and deleting nothing but a run's own files."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

import checkpoint
from checkpoint import Saved
from config import Config, ModelSpec
from control import Ranks
from errors import UserError
from flags import run_flags
from reading.adapters import adapter_settings
from reading.sources import FLAGS, REPORT, RUN_FILES, RUN_FOLDERS, RUN_MARKER, SAMPLES
from reading.upgrade import upgrade
from run_files import base_files, exports, metrics_log, origin
from run_files.exports import BEST, LAST
from running import best, export, identity, peer_checkpoints, repeated_command
from system import checksums, console, launcher, peers, private, restart, storage
from technique import Plain
from tokenizing import cache

LEDGER = "privacy.json"
PRIVATE = (
    *(*RUN_FILES, SAMPLES, REPORT, FLAGS, run_flags.RECORD, metrics_log.COPY),
    *("privacy*.json", "checkpoints", "tensorboard", best.STORE),
)


@contextmanager
def claim(cfg: Config, ranks: Ranks, technique: Plain) -> Iterator[Saved | None]:
    """Hold the folder for this run, and give every rank the checkpoint to go on from, if there is one."""
    leads_a_client = technique.own_data and (ranks.peers.local_rank == 0 or launcher.one_pc())
    console.warnings.clear()
    ranks.peers.discreet = technique.own_data
    identity.compare_between_ranks(technique, ranks)
    absent = [path for path in (cfg.folder, *cfg.folder.parents) if not path.exists()]
    ranks.peers.gather()  # one client's folder may be inside another's, so all look before any makes one
    with ExitStack() as stack:
        if (ranks.rank == 0 or leads_a_client) and not cfg.dry_run:
            stack.enter_context(locked(cfg.folder))
            stack.enter_context(peers.at_the_end(lambda: leave_no_trace(cfg.folder, absent)))
            if cfg.folder in absent or os.listdir(cfg.folder) == [".lock"]:
                private.close([cfg.folder])  # its samples and its model repeat the data
            refuse_foreign_files(cfg)
            stack.enter_context(kept_private(cfg.folder, technique.secret_data or (cfg.folder / LEDGER).exists()))
        if ranks.peers.local_rank == 0:
            for used in {cfg.model, cfg.tokenizer or cfg.model}:
                exports.check(Path(used))
        saved, anew = _to_go_on_from(cfg) if ranks.rank == 0 else (None, False)
        if not (launcher.one_pc() or technique.own_data):
            own = saved.state["run"] if saved else _id_in_the_marker(cfg.folder)
            saved = peer_checkpoints.furthest(technique, ranks, saved, own, anew)
        told = ranks.peers.from_rank_0(lambda: saved and vars(technique.for_other_ranks(saved)))
        technique.saved = saved or (peer_checkpoints.as_told(**told) if told else None)
        yield technique.saved


def _to_go_on_from(cfg: Config) -> tuple[Saved | None, bool]:
    """Return this PC's checkpoint if the command resumes one, and whether the command overwrites the run instead."""
    repeated_command.note(cfg)
    if not overwrites(cfg):
        return find_checkpoint(cfg), False
    with suppress(UserError):  # --overwrite is the way out if the checkpoints are damaged or gone
        if repeated_command.began_the_run(cfg):
            if saved := find_checkpoint(cfg):
                console.row("kept", f"the run that this command began; to start it anew, delete {cfg.folder}")
            return saved, False
    return None, True


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    if folder.exists() and not folder.is_dir():
        raise UserError(f"--out {folder} is a file; name a folder")
    folder.mkdir(parents=True, exist_ok=True)
    check_writable(folder)
    try:
        with FileLock(folder / ".lock", timeout=2):  # the kernel drops it when its process dies
            yield
    except Timeout:
        raise UserError(f"another run is using {folder}; wait for it, or choose another --out") from None


@contextmanager
def kept_private(folder: Path, secret_data: bool) -> Iterator[None]:
    """Make each of the run's files readable only by its owner, if the data is secret or others can read the folder."""
    if secret_data:
        private.warn_if_modeless(folder)
        private.warn_if_modeless(cache.place())
    with ExitStack() as stack:
        if secret_data or folder.stat().st_mode & private.OTHERS:
            if (folder / RUN_MARKER).exists():  # earlier releases left them open
                private.close(path for name in PRIVATE for path in folder.glob(name))
            stack.enter_context(private.new_files())
        yield


def leave_no_trace(folder: Path, made: list[Path]) -> None:
    """Remove the folders that a command made, if it ended before it began a run."""
    if not (folder / RUN_MARKER).exists():
        base_files.release(folder)
        with suppress(OSError):
            (folder / ".lock").unlink()
            for path in made:
                path.rmdir()


def overwrites(cfg: Config) -> bool:
    """Whether a start from step 0 deletes the run. Workers that were restarted must not delete the run they began."""
    if restart.note().first_step is not None:  # an earlier start of this command has deleted it
        return False
    restarted = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
    return cfg.overwrite and not (
        restarted and checksums.read_record(cfg.folder / RUN_MARKER).get("begun_by") == os.getppid()
    )


def begun(cfg: Config, saved: Saved | None) -> str | None:
    """Return the id of the run to go on with. It matters before any checkpoint here, since another PC may have one."""
    if saved:
        return str(saved.state["run"])
    return None if overwrites(cfg) else _id_in_the_marker(cfg.folder)


def _id_in_the_marker(folder: Path) -> str | None:
    return checksums.read_record(folder / RUN_MARKER).get("run") or None


def refuse_to_replace_inputs(cfg: Config, moved: dict[str, Any]) -> None:
    """Refuse a run that would replace or delete what it reads. `moved` has the flags whose models are elsewhere now."""
    folder, replaced, flags = cfg.folder, [*LAST.folders(cfg.folder), *BEST.folders(cfg.folder)], vars(cfg) | moved
    spec, teacher = ModelSpec.of(flags), flags["teacher"]
    teachers_base = origin.base_of(teacher) if teacher and adapter_settings(teacher) else None
    models = [name for name in (spec.model, spec.tokenizer, teacher, spec.base, teachers_base) if name]
    reads = {name: [Path(name), *filter(Path.is_file, Path(name).glob("*"))] for name in models}
    if overwrites(cfg):
        files = filter(None, (*cfg.data, *cfg.val_data, cfg.chat_template, cfg.prompts))
        ours = [path / name for path in replaced for name in storage.ours(path)]
        ours += [folder / name for name in (*RUN_FILES, SAMPLES, "checkpoints")]
        if used := next((name for name in files if _is_among(Path(name).expanduser(), ours)), None):
            raise UserError(f"--overwrite would delete {used}, which the run reads; choose another --out")
        replaced += [folder / "checkpoints", folder / best.STORE]
    for used in (name for name, paths in reads.items() if any(_is_among(path, replaced) for path in paths)):
        if cfg.eval_only:
            raise UserError(f"--out {folder} scores that run's last step; to score {cfg.model}, drop --out")
        raise UserError(f"the run would replace {used}, which it starts from; choose another --out")


def _is_among(path: Path, places: list[Path]) -> bool:
    return path.exists() and any(path.resolve().is_relative_to(place.resolve()) for place in places)


def refuse_foreign_files(cfg: Config) -> None:
    folder = cfg.folder
    refuse_to_replace_inputs(cfg, {})
    if not cfg.eval_only:
        best.refuse_foreign(folder)
    if (folder / RUN_MARKER).exists() or any((path / checkpoint.SUMS).exists() for path in checkpoint.listed(folder)):
        return
    if taken := [name for name in (*RUN_FILES, *RUN_FOLDERS) if (folder / name).exists()]:
        raise UserError(f"{folder / taken[0]} was not written by a run, which would replace it; choose another --out")


def find_checkpoint(cfg: Config) -> Saved | None:
    if saved := checkpoint.newest_whole(cfg.folder):
        return Saved(saved.path, upgrade(saved.state))
    if (
        checksums.read_record(cfg.folder / "summary.json").get("steps")
        or (cfg.folder / "model" / storage.WRITTEN).exists()
    ):
        model = console.quoted(cfg.folder / "model")
        if cfg.eval_only:
            raise UserError(f"{cfg.folder} has no checkpoint; give --model {model} and no --out")
        raise UserError(
            f"{cfg.folder} holds a trained run without its checkpoints; go on from --model {model} "
            "in another --out, or start anew with --overwrite"
        )
    return None


def earlier_ledgers(folder: Path) -> list[Path]:
    """The ledgers of overwritten runs, oldest first."""
    return sorted(folder.glob("privacy-earlier-*.json"), key=lambda path: (len(path.name), path.name))


def retire_ledger(folder: Path) -> None:
    """Rename an overwritten run's privacy ledger. Deleting a run does not take back what it has released."""
    if (folder / LEDGER).exists():
        numbers = [int(n) for path in earlier_ledgers(folder) for n in re.findall(r"\d+", path.name)]
        earlier = folder / f"privacy-earlier-{max(numbers, default=0) + 1}.json"
        storage.publish(folder / LEDGER, earlier)
        console.warn(f"privacy budgets add up: what the overwritten run spent still counts, and is kept in {earlier}")


def mark(folder: Path, run_id: str) -> None:
    """Mark the folder as a run's, so that its files are known to be ours."""
    marker = {"written_by": "hometrain", "begun_by": os.getppid(), "run": run_id}
    marker |= {repeated_command.KEY: repeated_command.digests.get(folder)}
    storage.write_text(folder / RUN_MARKER, json.dumps(marker) + "\n")


def _delete_the_run(folder: Path) -> None:
    exports.set_conversions_aside(folder)
    best.remove_exports(folder)
    shutil.rmtree(folder / best.STORE, ignore_errors=True)
    for name in (*RUN_FILES, metrics_log.COPY):
        (folder / name).unlink(missing_ok=True)
    for path in LAST.folders(folder):
        export.remove(path)
    for events in folder.glob("tensorboard/events.out.tfevents.*"):
        events.unlink()
    damaged, workers = folder.glob("checkpoints/step-*.damaged"), folder.glob("checkpoints/worker-*")
    for path in [*damaged, *reversed(checkpoint.listed(folder)), *workers]:
        checkpoint.remove(path)
    retire_ledger(folder)  # last: a checkpoint must never outlive its ledger


def make_ready(cfg: Config, step: int, run_id: str = "", may_delete: bool = True) -> None:
    """Ready the folder for training from that step. Call it after every check: a mistake must not cost the old run."""
    folder, deletes = cfg.folder, may_delete and not step and overwrites(cfg)
    if not (folder / RUN_MARKER).exists() or not (step or deletes or begun(cfg, None)):
        mark(folder, run_id)
    for path in (*LAST.folders(folder), *BEST.folders(folder)):
        storage.recover(path)
    if deletes:
        _delete_the_run(folder)
        mark(folder, run_id)
    checkpoint.set_aside_after(folder, step)
    metrics_log.restore(
        folder, checksums.read_record(folder / "checkpoints" / f"step-{step}" / "state.json").get("metrics")
    )
    if (folder / "summary.json").exists() and not checksums.read_record(folder / "summary.json"):
        console.warn(f"{folder / 'summary.json'} is damaged, and will be written again")
    for path in folder.glob("checkpoints/.step-*.partial"):
        shutil.rmtree(path)


def disk_needed(technique: Plain, checkpoint_bytes: int, model_bytes: int, weight_bytes: int = 0) -> int:
    """The bytes that the run may yet write. A new checkpoint or model is written before the old one goes."""
    cfg = technique.cfg
    held = [*checkpoint.listed(cfg.folder)[: checkpoint.KEEP], *cfg.folder.glob("checkpoints/.*.partial")]
    reusable = sum(file.stat().st_size for path in held for file in path.glob("*"))
    weight_bytes = weight_bytes or checkpoint_bytes // 3  # as with AdamW
    copies = base_files.bytes_to_copy(identity.models_read(cfg).values(), cfg.folder)
    for_the_best = best.disk_needed(technique, weight_bytes, model_bytes)
    return max(0, (checkpoint.KEEP + 1) * checkpoint_bytes + model_bytes - reusable) + for_the_best + copies


def disk_free(folder: Path) -> int:
    return shutil.disk_usage(storage.nearest_existing(folder)).free


def check_writable(*folders: Path) -> None:
    for path in filter(os.path.lexists, folders):
        try:
            tempfile.TemporaryFile(dir=path).close()
        except OSError as error:
            raise UserError(
                f"cannot write in {path} ({error.strerror}); make it a folder that you may write in, "
                "or choose another --out"
            ) from None


def disk_shortfall(technique: Plain, checkpoint_bytes: int, model_bytes: int, weight_bytes: int = 0) -> str:
    """Return the error's text if the disk is too small, and else an empty string."""
    cfg = technique.cfg
    wanted, left = disk_needed(technique, checkpoint_bytes, model_bytes, weight_bytes), disk_free(cfg.folder)
    if wanted <= left:
        return ""
    fix = "free some space, or choose another --out"
    if cfg.lora and not cfg.skip_merge:
        unmerged = disk_needed(technique, checkpoint_bytes, weight_bytes, weight_bytes)
        fix += f"; with --skip-merge they need {console.size(unmerged)}"
    return (
        f"the disk of {cfg.folder} has {console.size(left)} free, and the checkpoints and the model need "
        f"{console.size(wanted)}; {fix}"
    )


def check_disk(technique: Plain, checkpoint_bytes: int, model_bytes: int, weight_bytes: int = 0) -> None:
    cfg = technique.cfg
    if lacking := disk_shortfall(technique, checkpoint_bytes, model_bytes, weight_bytes):
        raise UserError(lacking)
    # A first save that failed would lose the steps before it. Old checkpoints are deleted, so they are checked too.
    stored = [*checkpoint.listed(cfg.folder), *cfg.folder.glob(f"{best.STORE}/step-*")]
    check_writable(*(cfg.folder / name for name in (*RUN_FOLDERS, best.STORE)), *stored)
