"""Printing that cannot end a run: not on a closed terminal, a broken pipe or a CP932 console."""

import io
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from tqdm import tqdm

PLAIN_SECONDS = 10  # between progress lines where there is no terminal to draw a bar on


class ForgivingFile(io.FileIO):
    def write(self, data: Any) -> int:
        with suppress(OSError):
            return super().write(data) or len(data)
        return len(data)


def make_safe() -> None:
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        file = ForgivingFile(stream.fileno(), "w", closefd=False)
        setattr(sys, name, io.TextIOWrapper(file, stream.encoding, "backslashreplace", line_buffering=True))


def speaks() -> bool:
    """One rank on each PC does the talking."""
    return os.environ.get("LOCAL_RANK", "0") == "0"


def say(text: str) -> None:
    if speaks():
        tqdm.write(text)


def row(label: str, text: str) -> None:
    say(f"{label:<10} {text}")


def warn(text: str) -> None:
    say(f"warning: {text}")


def show_error(text: str) -> None:
    line = "error: " + " ".join(text.splitlines())
    if folder := os.environ.get("HOMETRAIN_LAUNCHER"):  # launch.py prints it, once everything else has ended
        with suppress(OSError):
            with open(f"{folder}/errors", "a", encoding="utf-8", errors="backslashreplace") as file:
                file.write(line + "\n")
            return
    tqdm.write(line, file=sys.stderr)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def size(count: float) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20)):
        if count >= scale:
            return f"{count / scale:.{2 if count < 10 * scale else 1}f} {unit}"
    return f"{count / 1024:.0f} KiB"


def duration(seconds: float) -> str:
    for unit, scale in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * scale:
            return f"{seconds / scale:.0f} {unit}"
    return f"{seconds:.0f} s"


@contextmanager
def byte_progress(label: str, total: int) -> Iterator[Any]:
    """Yields a function to call with each count of bytes done."""
    done, shown = 0, time.monotonic()
    with tqdm(desc=label, total=total or None, unit="B", unit_scale=True, leave=False, file=sys.stdout,
              disable=None if speaks() else True) as bar:  # fmt: skip
        if bar.disable:
            row(label, size(total) if total else "...")

        def advance(count: int) -> None:
            nonlocal done, shown
            done += count
            bar.update(count)
            if bar.disable and time.monotonic() - shown > PLAIN_SECONDS:
                shown = time.monotonic()
                row(label, size(done) + (f" of {size(total)}" if total else ""))

        yield advance
