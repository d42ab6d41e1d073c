"""Printing that cannot end a run (a closed terminal, a broken pipe, a CP932 console), nor steer the terminal."""

import io
import os
import re
import shlex
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from tqdm import tqdm

from system import launcher

PLAIN_SECONDS = 10  # between progress lines where there is no terminal to draw a bar on
# Controls, line breaks, marks that reorder a line, the bytes of a file name that are no text, and what XML forbids.
UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
MOST_WARNINGS = 30
warnings: list[str] = []  # the first ones of this run, for report.html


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
    """Tell whether this rank prints. Only one on each PC does."""
    return os.environ.get("LOCAL_RANK", "0") == "0"


def printable(text: str, keep: str = "") -> str:
    """Escape control characters. All that we print comes through here, since names and data may hold anything."""
    return UNPRINTABLE.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text)


def quoted(word: object) -> str:
    """Quote a word for a shell. What printable() would escape is spelt out in the form that bash and zsh read."""
    text = f"./{word}" if isinstance(word, os.PathLike) and str(word).startswith("-") else str(word)
    if not UNPRINTABLE.search(text):
        return shlex.quote(text)
    spelt = (chr(byte) if 32 <= byte < 127 and byte not in b"\\'" else f"\\x{byte:02x}" for byte in os.fsencode(text))
    return f"$'{''.join(spelt)}'"


def command(*words: object) -> str:
    return " ".join(map(quoted, words))


def nearby(path: str | os.PathLike[str]) -> str:
    """Make the path relative, if it is under the current folder."""
    return os.path.abspath(path).removeprefix(os.path.join(os.getcwd(), ""))


def python() -> str:
    """Give the command that starts this interpreter. launch.sh does not put its .venv on the PATH."""
    found = shutil.which("python")
    if found and os.path.dirname(found) == os.path.dirname(sys.executable):
        return "python"
    return nearby(sys.executable) if "/" in nearby(sys.executable) else sys.executable


def say(text: str) -> None:
    if speaks():
        tqdm.write(printable(text))


def stream(text: str, aside: bool = False) -> None:
    """Print a piece of running text at once, with no line break after it."""
    print(printable(text, keep="\n\t"), end="", flush=True, file=sys.stderr if aside else sys.stdout)


def aside(text: str) -> None:
    """Print to stderr, for a command whose stdout has only the model's own words."""
    print(printable(text), file=sys.stderr)


def row(label: str, text: str) -> None:
    say(f"{label:<10} {text}")


def warn(text: str) -> None:
    if len(warnings) < MOST_WARNINGS and text not in warnings:
        warnings.append(text)
    say(f"warning: {text}")


def show_error(text: str) -> None:
    line = "error: " + printable(text.rstrip("\n").replace("\n", " "))
    if folder := os.environ.get(launcher.FOLDER):  # launch.py prints it, once everything else has ended
        with suppress(OSError):
            with open(f"{folder}/errors", "a", encoding="utf-8", errors="backslashreplace") as file:
                file.write(line + "\n")
            return
    tqdm.write(line, file=sys.stderr)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def share(count: int, total: int) -> str:
    """Format a percentage together with its counts, since 100% of 2 means little."""
    return f"{count / total:.1%} ({count:,} of {total:,})"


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
def byte_progress(label: str, total: int, unit: str = "B") -> Iterator[Any]:
    """Show a progress bar, and yield the function to call with each count of bytes, or of another unit, done."""
    done, shown, spelt = 0, time.monotonic(), size if unit == "B" else lambda count: plural(int(count), unit)
    with tqdm(desc=label, total=total or None, unit=unit, unit_scale=unit == "B", leave=False, file=sys.stdout,
              disable=None if speaks() else True) as bar:  # fmt: skip
        if bar.disable:
            row(label, spelt(total) if total else "...")

        def advance(count: int) -> None:
            nonlocal done, shown
            done += count
            bar.update(count)
            if bar.disable and time.monotonic() - shown > PLAIN_SECONDS:
                shown = time.monotonic()
                row(label, spelt(done) + (f" of {spelt(total)}" if total else ""))

        yield advance
