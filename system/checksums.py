"""How we tell that what we stored is still what we wrote: a list of sums for a folder, and a sum inside a record."""

import hashlib
import json
import os
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

KEY = "sha256"
_COARSEST_TIME = 2  # seconds, on FAT
_remembered: dict[tuple[int, ...], str] = {}


def sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def _version(path: Path) -> tuple[int, ...]:
    facts = os.stat(path)
    return facts.st_dev, facts.st_ino, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns


def remembered_sha256(path: Path) -> str:
    """A file's SHA-256, which is computed again only if the file has changed. Weights take long to read."""
    if (version := _version(path)) not in _remembered:
        if time.time() - version[-1] / 1e9 < _COARSEST_TIME:  # it could change again without getting a new time
            return sha256(path)
        _remembered[version] = sha256(path)
    return _remembered[version]


def link(path: Path, name: Path) -> None:
    """Make a hard link. That changes the file's ctime, which must not cause it to be read again."""
    before = _version(path)
    os.link(os.path.realpath(path), name)
    if before in _remembered and (after := _version(path))[:-1] == before[:-1]:
        _remembered[after] = _remembered[before]


def beside(listing: Path) -> list[str]:
    """The other files of its folder, at any depth."""
    files = [path for path in listing.parent.rglob("*") if path.is_file() and path != listing]
    return sorted(str(path.relative_to(listing.parent)) for path in files)


def write(listing: Path) -> None:
    """Write a list of the sums of the other files in its folder, as `sha256sum -c` reads it."""
    lines = [f"{sha256(listing.parent / name)}  {name}\n" for name in beside(listing)]
    listing.write_text("".join(lines), encoding="utf-8")


def read(listing: Path) -> dict[str, str]:
    """The sums in a list, by file name. A damaged line is left out."""
    text = listing.read_text(encoding="utf-8", errors="replace") if listing.is_file() else ""
    return {name: digest for digest, name in re.findall(r"(?m)^([0-9a-f]{64})  (.+)$", text)}


def failing(listing: Path, names: Iterable[str] | None = None) -> list[str]:
    """The files that are missing or fail their sums: among `names`, or else among all that are listed."""
    sums = read(listing)

    def passes(name: str) -> bool:
        try:
            return os.path.isfile(listing.parent / name) and sha256(listing.parent / name) == sums.get(name)
        except PermissionError:
            raise  # no damage, and the user can mend it
        except OSError:
            return False

    return [name for name in sorted(sums if names is None else names) if not passes(name)]


def complaint(listing: Path, name: str) -> str:
    """Say what is wrong with a file that fails. It names the list too, which may be the one that changed."""
    if not listing.exists():
        return f"{listing.name} is missing"
    problem = "fails its checksum in" if os.path.exists(listing.parent / name) else "is missing, but listed in"
    return f"{name} {problem} {listing.name}"


def sealed(record: dict[str, Any]) -> dict[str, Any]:
    """The record with a SHA-256 of its values added, which holds whatever the layout of the JSON."""
    values = {key: value for key, value in record.items() if key != KEY}
    return values | {KEY: hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()}


def unsealed(text: bytes) -> dict[str, Any]:
    """A JSON record, or ValueError if it is damaged. One from before there were sums has none."""
    with suppress(ValueError, RecursionError):
        record = json.loads(text)
        if isinstance(record, dict) and (KEY not in record or record[KEY] == sealed(record)[KEY]):
            return record
    raise ValueError("it is damaged")


def read_record(path: Path) -> dict[str, Any]:
    """The content of a JSON file, or nothing if it is missing or damaged."""
    with suppress(OSError, ValueError):
        return unsealed(path.read_bytes())
    return {}
