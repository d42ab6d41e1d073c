"""What a launcher and its ranks tell each other, as empty files in the launcher's folder. Plain torchrun has none."""

import os
from contextlib import suppress
from pathlib import Path

FOLDER, PC = "HOMETRAIN_LAUNCHER", "HOMETRAIN_PC"  # variables


def mark(name: str, on: bool = True) -> None:
    if folder := os.environ.get(FOLDER):
        with suppress(OSError):
            Path(folder, name).touch() if on else Path(folder, name).unlink()


def marked(name: str) -> bool:
    return FOLDER in os.environ and Path(os.environ[FOLDER], name).exists()


def elastic() -> bool:
    """Do PCs come and go? Then torchrun numbers only those that are here."""
    return PC in os.environ


def pc() -> int:
    """The --node-rank that this PC was given."""
    return int(os.environ.get(PC, os.environ.get("GROUP_RANK", "0")))


def one_pc() -> bool:
    """Then each rank is a worker or a client of its own. A PC that is alone only for now stays one."""
    return os.environ.get("WORLD_SIZE") == os.environ.get("LOCAL_WORLD_SIZE") and not elastic()
