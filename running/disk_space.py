"""Whether --out can be written, and has room for the checkpoints and the model."""

import os
import shutil
import tempfile
from pathlib import Path

import checkpoint
from errors import UserError
from reading.sources import RUN_FOLDERS
from running import best
from system import console
from technique import Plain


def needed(technique: Plain, checkpoint_bytes: int, model_bytes: int, weight_bytes: int = 0) -> int:
    """The bytes that the run may yet write. A new checkpoint or model is written before the old one goes."""
    cfg = technique.cfg
    held = [*checkpoint.listed(cfg.folder)[: checkpoint.KEEP], *cfg.folder.glob("checkpoints/.*.partial")]
    reusable = sum(file.stat().st_size for path in held for file in path.glob("*"))
    weight_bytes = weight_bytes or checkpoint_bytes // 3  # as with AdamW
    for_the_best = best.disk_needed(technique, weight_bytes, model_bytes)
    return max(0, (checkpoint.KEEP + 1) * checkpoint_bytes + model_bytes - reusable) + for_the_best


def free(folder: Path) -> int:
    return shutil.disk_usage(next(path for path in (folder, *folder.absolute().parents) if path.exists())).free


def check_writable(*folders: Path) -> None:
    for path in filter(os.path.lexists, folders):
        try:
            tempfile.TemporaryFile(dir=path).close()
        except OSError as error:
            raise UserError(
                f"cannot write in {path} ({error.strerror}); make it a folder that you may write in, "
                "or choose another --out"
            ) from None


def shortfall(technique: Plain, checkpoint_bytes: int, model_bytes: int, weight_bytes: int = 0) -> str:
    """What to tell the user if the disk is too small, and else nothing."""
    cfg = technique.cfg
    wanted, left = needed(technique, checkpoint_bytes, model_bytes, weight_bytes), free(cfg.folder)
    if wanted <= left:
        return ""
    fix = "free some space, or choose another --out"
    if cfg.lora and not cfg.skip_merge:
        unmerged = needed(technique, checkpoint_bytes, weight_bytes, weight_bytes)
        fix += f"; with --skip-merge they need {console.size(unmerged)}"
    return (
        f"the disk of {cfg.folder} has {console.size(left)} free, and the checkpoints and the model need "
        f"{console.size(wanted)}; {fix}"
    )


def check(technique: Plain, checkpoint_bytes: int, model_bytes: int, weight_bytes: int = 0) -> None:
    cfg = technique.cfg
    if lacking := shortfall(technique, checkpoint_bytes, model_bytes, weight_bytes):
        raise UserError(lacking)
    # Or the first save would find out, and the steps before it would be lost. Old checkpoints get emptied, too.
    stored = [*checkpoint.listed(cfg.folder), *cfg.folder.glob(f"{best.STORE}/step-*")]
    check_writable(*(cfg.folder / name for name in (*RUN_FOLDERS, best.STORE)), *stored)
