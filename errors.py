"""The ways in which a run ends early, none of which deserves a traceback."""

import importlib
import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from types import ModuleType

from system import console

RESUME = "the same command goes on from the last checkpoint"
LOST_CONTACT = "lost contact with another rank"
SILENT, NCCL_FAILED, DIVERGED = "has been silent for", "NCCL failed", "training diverged"


class UserError(Exception):
    """Something the user can fix. The message is one line: the cause, then the fix."""


class Stopped(Exception):
    """A stop was asked for. Raised on every rank at the same point."""


class Diverged(UserError):
    """The weights or the loss are no longer finite, so they must not be saved."""

    def __init__(self, what: str) -> None:
        super().__init__(f"{DIVERGED}: {what}")


class Cause(str, Enum):
    """Why a run failed. What is done about it follows from this, and never from the words of the message."""

    ERROR = "error"  # a mistake or a bug, which a new start would meet again
    DIVERGED = "diverged"  # the same, and the weights are not worth saving
    LOST = "lost"  # a rank or a link has gone, which says nothing against the run
    CRASHED = "crashed"  # a card has failed, as after a sleep, so a new start may do better
    RESTART = "restart"  # the ranks start again, and the message is the note for that start: see restart.py


@contextmanager
def as_a_command() -> Iterator[None]:
    """Around a script's main(), so that a mistake is one `error:` line and Ctrl-C shows no traceback."""
    console.make_safe()
    try:
        yield
    except UserError as error:
        console.show_error(str(error))
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)


def first_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:300]


def import_extra(name: str, needed_by: str) -> ModuleType:
    """Import an optional library, or say how to install it."""
    # On CPUs with AVX-512, bitsandbytes complains that a kernel for inference is missing, and peft imports it too.
    for chatty in ("bitsandbytes.backends.cpu.ops", "kernels"):
        logging.getLogger(chatty).setLevel(logging.ERROR)
    try:
        return importlib.import_module(name)
    except ImportError as error:
        package = name.removeprefix("google.").split(".")[0]
        install = console.command(console.python(), "-m", "pip", "install", package)
        raise UserError(f"{needed_by} needs {package} ({first_line(error)}); install it with: {install}") from None


def refusal(what: str) -> UserError:
    return UserError(f"another PC has sent {what}, which this PC does not accept; train only with PCs that you know")


def compiler_reason(error: BaseException) -> str:
    """torch.compile wraps the error of its back end, and only that one names the cause."""
    return first_line(getattr(error, "inner_exception", error))


def missing_package(error: BaseException, needed_by: str = "this run") -> str | None:
    """Return the error line for an ImportError that names a package to install, and None for any other error."""
    if not isinstance(error, ImportError):
        return None
    if said := re.search(r"`pip install ([\w\[\]=<>. -]+)`", str(error)):
        words = said[1].split()
    elif isinstance(error, ModuleNotFoundError) and error.name and "." not in error.name:
        words = [error.name]
    else:
        return None
    install = console.command(console.python(), "-m", "pip", "install", *words)
    return f"{needed_by} needs a package ({first_line(error).split('. ')[0]}); install it with: {install}"
