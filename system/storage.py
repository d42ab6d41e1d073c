"""Writing files so that a kill or a power cut leaves the old version or the new one, never half of one."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, count
from pathlib import Path

from system import checksums, console

WRITTEN = ".written"  # lists our files, so that anything the user put beside them is kept
SUMS = ".sha256sums"


def nearest_existing(path: Path) -> Path:
    """The path itself, or else the nearest folder above it that exists, and so is on the disk that it will be on."""
    return next(place for place in (path, *path.absolute().parents) if place.exists())


def flush(path: Path) -> None:
    """Force a file, or a folder's list of names, onto the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def flush_all(top: Path) -> None:
    for path in [*top.rglob("*"), top]:
        flush(path)


def aside(final: Path) -> Path:
    return final.with_name(f".{final.name}.partial")


@contextmanager
def folder_aside(final: Path) -> Iterator[Path]:
    """An empty folder to fill and publish(). Whatever was not published is removed, now or the next time."""
    folder = aside(final)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def publish(finished: Path, final: Path) -> None:
    """Give a finished file or folder its real name, once all of it is on the disk."""
    flush_all(finished)
    os.replace(finished, final)
    flush(final.parent)


def write_text(path: Path, text: str) -> None:
    aside(path).write_text(text, encoding="utf-8")
    publish(aside(path), path)


def unused_name(path: Path) -> Path:
    """NAME.old, or NAME.old.2 and so on if that is taken."""
    names = chain([f"{path.name}.old"], (f"{path.name}.old.{number}" for number in count(2)))
    return next(free for free in map(path.with_name, names) if not os.path.lexists(free))


def set_aside(path: Path, why: str) -> None:
    """Rename something that is in the way, and that the user might miss."""
    kept = path.rename(unused_name(path))
    console.row("kept", f"{path} as {kept.name}, since {why}")


def previous(final: Path) -> Path:
    return final.with_name(f".{final.name}.old")


def replace_folder(final: Path, write: Callable[[Path], object]) -> None:
    recover(final)
    with folder_aside(final) as new:
        write(new)
        (new / WRITTEN).write_text("\n".join(sorted(path.name for path in new.iterdir())), encoding="utf-8")
        checksums.write(new / SUMS)
        flush_all(new)  # first, so that the two renames follow each other at once
        if final.exists():
            final.rename(previous(final))
        publish(new, final)
    recover(final)


def recover(final: Path) -> None:
    """Complete a replacement, or undo one that was cut off between its two renames."""
    old = previous(final)
    if old.exists() and not final.exists():
        old.rename(final)
    elif old.exists():
        edits = _edited(old)
        _remove(old, ours(old) - edits)
        for path in sorted(old.glob("*"), key=lambda path: path.name in edits):  # earlier .old files keep their names
            target = final / path.name
            if path.name in edits or target.exists():
                target = unused_name(target)
                console.row("kept", f"your {final / path.name} as {target.name}, since the run has written it anew")
            path.replace(target)
        shutil.rmtree(old, ignore_errors=True)


def is_editable(name: str) -> bool:
    """Whether people edit this file of a model, as they do its settings and its template."""
    return not name.startswith(".") and not name.endswith((".safetensors", "tokenizer.json", "origin.json"))


def listed(folder: Path) -> list[str]:
    listing = folder / WRITTEN
    return listing.read_text(encoding="utf-8", errors="replace").splitlines() if listing.is_file() else []


def ours(folder: Path) -> set[str]:
    """What replace_folder wrote there, by either of its two lists."""
    return {*listed(folder), *(name.split("/")[0] for name in checksums.read(folder / SUMS))}


def changed(folder: Path) -> dict[str, str]:
    """What has become of each of those files that is no longer as written. The first release wrote no sums."""
    if (folder / SUMS).exists():
        return {name: checksums.complaint(folder / SUMS, name) for name in checksums.failing(folder / SUMS)}
    return {name: f"{name} is missing" for name in listed(folder) if not os.path.exists(folder / name)}


def _edited(folder: Path) -> set[str]:
    """Those of our files that the user may have changed. Weights that fail their sum are taken to be damaged."""
    names = {name for name in ours(folder) if not name.startswith(".") and (folder / name).exists()}
    if sums := checksums.read(folder / SUMS):
        failing = checksums.failing(folder / SUMS, (name for name in sums if not name.endswith(".safetensors")))
        return names & {name.split("/")[0] for name in failing}
    # Whoever changes the weights deletes the sums, and the first release wrote none. The list was written last.
    return {name for name in names if (folder / name).stat().st_mtime > (folder / WRITTEN).stat().st_mtime + 1}


def remove_ours(folder: Path) -> None:
    """Remove what replace_folder wrote. An edited file is renamed, except a card, which is the user's from now on."""
    edits = _edited(folder)
    for name in sorted(edits - {"README.md"}):
        set_aside(folder / name, "it has been edited")
    _remove(folder, ours(folder) - edits)


def _remove(folder: Path, names: set[str]) -> None:
    for path in list(folder.glob("*")):
        if path.name in names - {WRITTEN}:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    for name in (SUMS, WRITTEN):  # last, so that a kill leaves a list of the rest
        (folder / name).unlink(missing_ok=True)
    with suppress(OSError):
        folder.rmdir()
