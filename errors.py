"""The two ways a run ends early, neither of which deserves a traceback."""

import importlib
import logging
from types import ModuleType

import runtime.moved  # noqa: F401  (keeps released module names importable)
from runtime import console

RESUME = "the same command, without any --overwrite, goes on from the last checkpoint"
LOST_CONTACT = "lost contact with another rank"
SILENT, NCCL_FAILED, DIVERGED = "has been silent for", "NCCL failed", "training diverged"


class UserError(Exception):
    """Something the user can fix. The message is one line: the cause, then the fix."""


class Stopped(Exception):
    """A stop was asked for. Raised on every rank at the same point."""


def is_a_loss(message: str) -> bool:
    """Of a rank or a link, which says nothing against the run itself."""
    return message.startswith((LOST_CONTACT, NCCL_FAILED)) or SILENT in message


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
        package = name.split(".")[0]
        install = console.command(console.python(), "-m", "pip", "install", package)
        raise UserError(f"{needed_by} needs {package} ({first_line(error)}); install it with: {install}") from None
