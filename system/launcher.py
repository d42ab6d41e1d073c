"""Messages between launch.py and its ranks, as empty files in a folder. Under plain torchrun there are none."""

import glob
import os
import re
import signal
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import Enum
from pathlib import Path

FOLDER = "HOMETRAIN_LAUNCHER"  # a variable
# With several PCs, the agent (joining/agent.py) sets these too. ADDRESS is where ranks listen behind its tunnel.
PC, ELASTIC, HAS_CODE, JOINED, ADDRESS = (
    f"HOMETRAIN_{name}" for name in ("PC", "ELASTIC", "HAS_CODE", "JOINED", "ADDRESS")
)
TUNNEL = "tunnel"  # the agent's socket, in the folder
OWN_FLAGS = "HOMETRAIN_LAUNCH_FLAGS"  # a variable too, for a rank that prints a command to paste


class Mark(str, Enum):
    """The messages. Each value is the name of its file."""

    # The launcher tells its ranks these.
    STOP = "stop"  # save and end
    LEAVING = "leaving"  # this PC is leaving for good, and not only to meet a new team
    BROKEN_UP = "broken-up"  # another PC has left the team

    # The ranks tell their launcher the rest.
    STARTED = "started"  # they are watching for STOP
    STEPPED = "stepped"  # they have taken a step
    SAVING = "saving-*"  # some rank is saving by itself; each has a file of its own
    FINISHED = "finished"  # the run has reached its last step
    ENDED = "ended"  # they have no more to do, even if torchrun hangs
    ERROR = "error"  # they failed in a way that a new start would meet again
    LOST = "lost"  # they lost another rank, or the link to it
    CRASHED = "crashed"  # a rank or a card died
    TOO_LARGE = "too-large"  # the model does not fit on these cards
    TOO_FEW = "too-few"  # the technique needs more clients

    def __str__(self) -> str:
        return self.value  # pathlib asks for this


@contextmanager
def new_folder() -> Iterator[None]:
    with tempfile.TemporaryDirectory(prefix="hometrain-", ignore_cleanup_errors=True) as folder:
        os.environ[FOLDER] = folder
        try:
            yield
        finally:
            del os.environ[FOLDER]


def note_own_flags(typed: list[str]) -> None:
    """Tell the ranks which of the launcher's flags the user typed. An agent's own launchers add others."""
    names = "nproc.per.node|nnodes|node.rank|master.addr|master.port|max.restarts"
    flags = [at for at, word in enumerate(typed) if re.fullmatch(f"--({names})(=.*)?", word)]
    os.environ.setdefault(OWN_FLAGS, " ".join(" ".join(typed[at : at + 2 - ("=" in typed[at])]) for at in flags))


def last_error(folder: Path) -> str:
    """Read the last error that a rank has left in that folder, if any has."""
    with suppress(OSError, IndexError):
        return (folder / "errors").read_text(encoding="utf-8").splitlines()[-1].removeprefix("error: ")
    return ""


def on_stop_signals(handler: Callable[[int, object], None]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup means it
            signal.signal(number, handler)


def mark(name: Mark | str, on: bool = True) -> None:
    if folder := os.environ.get(FOLDER):
        with suppress(OSError):
            Path(folder, name).touch() if on else Path(folder, name).unlink()


def marked(name: Mark | str) -> bool:
    return FOLDER in os.environ and bool(glob.glob(name, root_dir=os.environ[FOLDER]))


@contextmanager
def saving(local_rank: int) -> Iterator[None]:
    """Tell the launcher that this rank is saving, and must not be ended meanwhile."""
    own = Mark.SAVING.replace("*", str(local_rank))
    mark(own)
    try:
        yield
    finally:
        mark(own, False)


def set_role(number: int, is_elastic: bool, has_code: bool = False, joined: Path | None = None) -> None:
    """Say what the functions below answer, in this process and in those that it starts."""
    role = {PC: str(number), ELASTIC: "1" * is_elastic, HAS_CODE: "1" * has_code, JOINED: str(joined or "")}
    os.environ.update(role)


def has_agent() -> bool:
    return PC in os.environ


def elastic() -> bool:
    """Do PCs come and go? Then torchrun numbers only those that are here."""
    return bool(os.environ.get(ELASTIC))


def has_code() -> bool:
    """Tell whether the PCs have met by a join code, and not by --node-rank."""
    return bool(os.environ.get(HAS_CODE))


def tunnelled() -> bool:
    """Tell whether this team's traffic goes through the agent. NCCL's cannot: it opens ports, and tells nobody."""
    return bool(os.environ.get(ADDRESS))


def joined() -> Path | None:
    """On a PC that was started with --join, return its folder in the cache for what it knows of the run."""
    return Path(os.environ[JOINED]) if os.environ.get(JOINED) else None


def pc() -> int:
    """Return this PC's number in the run."""
    return int(os.environ.get(PC, os.environ.get("GROUP_RANK", "0")))


def one_pc() -> bool:
    """Tell whether the run has only this PC, now and later. Then each rank is a worker or a client of its own."""
    return os.environ.get("WORLD_SIZE") == os.environ.get("LOCAL_WORLD_SIZE") and not has_agent()


def client(rank: int) -> int:
    """Return the number that the user knows this rank's worker or client by."""
    return rank if one_pc() else pc()
