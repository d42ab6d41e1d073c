"""What comes from another PC and ends up as a file or in a path here. None of it is taken on trust."""

import hashlib
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import config
from errors import UserError, refusal
from system import console, launcher
from tokenizing import cache

_NAME = r"(?!\.)[^/\\\0]+"  # no hidden file, and so no ".."


def name(word: str) -> str:
    """A word that becomes part of a file's name."""
    if not re.fullmatch(r"[\w-]+", word):
        raise refusal(f"the name {word}")
    return word


def pins(words: list[str]) -> tuple[str, ...]:
    """A revision becomes part of a path in the Hub's cache."""
    for word in words:
        if ".." in (revision := word.rpartition("@")[2]) or revision.startswith("/"):
            raise refusal(f"the revision {revision}")
    return tuple(words)


def check_paths(given: Mapping[str, Any], flags: Mapping[str, Any]) -> None:
    """Refuse a file that this PC was not given. `flags` may have taken values from rank 0 or from its checkpoint."""
    for flag in config.path_flags() if launcher.has_code() else ():
        if flags.get(flag, given[flag]) != given[flag] and not re.fullmatch(r"char|bpe:\d+", str(flags[flag])):
            raise refusal(f"{config.spelling(flag)} {flags[flag]}")


def files(
    label: str,
    listing: dict[str, list[Any]],
    fetch: Callable[[str], Iterator[bytes]],
    finish: Callable[[Path], None] = lambda folder: None,
    key: Any = None,
) -> Path:
    """Return the cache's folder with these files, and fetch them if it is new.

    `listing` has each name's SHA-256 and size. `finish` may change the new folder, in a way that `key` tells apart.
    """
    for each in listing:
        if not re.fullmatch(f"{_NAME}(/{_NAME})*", each):
            raise refusal(f"a file named {each}")

    def build(folder: Path) -> None:
        with console.byte_progress(f"fetching the {label}", sum(size for _, size in listing.values())) as advance:
            for name, (expected, size) in listing.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                digest = hashlib.sha256()
                with open(folder / name, "wb") as file:
                    for block in fetch(expected):
                        digest.update(block)
                        advance(file.write(block))
                        if file.tell() > size:
                            break
                        cache.leave_room(folder, file.tell())
                if digest.hexdigest() != expected:
                    raise UserError(f"{name} from PC 0 fails its checksum; if it has just changed, start PC 0 again")
        finish(folder)

    return cache.entry(["received", listing, key], build)
