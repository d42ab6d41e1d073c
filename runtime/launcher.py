"""What a launcher and its ranks tell each other, as empty files in the launcher's folder. Plain torchrun has none."""

import glob
import os
import signal
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

FOLDER, PC = "HOMETRAIN_LAUNCHER", "HOMETRAIN_PC"  # variables


@contextmanager
def new_folder() -> Iterator[None]:
    with tempfile.TemporaryDirectory(prefix="hometrain-", ignore_cleanup_errors=True) as folder:
        os.environ[FOLDER] = folder
        try:
            yield
        finally:
            del os.environ[FOLDER]


def last_error(folder: Path) -> str:
    """That a rank has left there, if any has."""
    with suppress(OSError, IndexError):
        return (folder / "errors").read_text(encoding="utf-8").splitlines()[-1].removeprefix("error: ")
    return ""


def on_stop_signals(handler: Callable[[int, object], None]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup means it
            signal.signal(number, handler)


def mark(name: str, on: bool = True) -> None:
    if folder := os.environ.get(FOLDER):
        with suppress(OSError):
            Path(folder, name).touch() if on else Path(folder, name).unlink()


def marked(name: str) -> bool:
    return FOLDER in os.environ and bool(glob.glob(name, root_dir=os.environ[FOLDER]))


def elastic() -> bool:
    """Do PCs come and go? Then torchrun numbers only those that are here."""
    return PC in os.environ


def pc() -> int:
    """The --node-rank that this PC was given."""
    return int(os.environ.get(PC, os.environ.get("GROUP_RANK", "0")))


def one_pc() -> bool:
    """Then each rank is a worker or a client of its own. A PC that is alone only for now stays one."""
    return os.environ.get("WORLD_SIZE") == os.environ.get("LOCAL_WORLD_SIZE") and not elastic()


def client(rank: int) -> int:
    """The number that the user knows this rank's worker or client by."""
    return rank if one_pc() else pc()
