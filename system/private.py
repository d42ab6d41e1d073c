"""Files that only their owner may read."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from system import console

OWNER, OTHERS = 0o700, 0o077


@contextmanager
def new_files() -> Iterator[None]:
    """Make every file that this process creates in this block private, whichever library creates it."""
    before = os.umask(OTHERS)
    os.umask(before | OTHERS)
    try:
        yield
    finally:
        os.umask(before)


def close(tops: Iterable[Path]) -> None:
    """Make these existing files and folders private, with all that is in them."""
    for top in tops:
        with suppress(OSError):  # it is another user's, or another run is replacing it
            for path in (top, *top.rglob("*")):
                if (mode := path.stat().st_mode) & OTHERS:
                    path.chmod(mode & ~OTHERS)


def warn_if_modeless(folder: Path) -> None:
    """Warn if the folder's disk ignores file modes, as a Windows drive under WSL2 does."""
    with suppress(OSError), tempfile.TemporaryFile(dir=folder) as probe:
        if os.fstat(probe.fileno()).st_mode & OTHERS:
            console.warn(f"the disk of {folder} ignores file modes, so other users of this PC can read private files")
