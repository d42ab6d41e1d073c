"""The cache on disk: folders named by a hash of what they were made from, and built again if they are not whole.

Tokens can be decoded to the user's text, so only their owner may read the folders.
"""

import errno
import hashlib
import json
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypedDict

from filelock import FileLock, Timeout

from errors import UserError
from system import checksums, console, private, storage

SUMS, NAME = "SHA256SUMS", "[0-9a-f]" * 32
RESERVE = 2**30  # bytes of the disk that a large entry leaves free


class Info(TypedDict, total=False):
    # Every entry of the cache has these.
    chat: bool  # whether the documents are conversations
    dtype: str  # of ids.bin, as numpy spells it
    documents: int
    largest_id: int
    digest: str  # of the tokens and the targets; a run goes on only if it is the same
    encodings: list[str]
    fields: list[str]  # the keys or columns that were read
    left_out: dict[str, int]  # records, by the reason

    # The first release's entries lack these.
    opening: list[int]  # the tokens in front of every document
    unused: list[str]  # the keys or columns that were not read

    # And the second release's lack these.
    not_prose: dict[str, int]  # documents that hold JSON or a chat template's markers
    has_reasoning: bool  # whether any reply has reasoning
    messages: int  # of chat logs
    unreadable: list[tuple[int, str]]  # the files that were skipped, by their place among the files, with the reason

    # And the third release's lack these.
    passage: int  # the tokens in a passage: see passages.py
    split: int  # conversations that were longer than --seq-len
    too_long: int  # replies that were left out, since they do not fit in a row with their question
    shortest: int  # about the least --seq-len with which such replies are still rare

    # These are there where they apply.
    truncated: int  # rows that were cut at --seq-len: of private text, or of an earlier release's conversations
    without_target: int  # rows that were dropped, since no target was within --seq-len
    end_ids: list[int]  # the tokens that end an assistant's turn
    template: dict[str, int]  # how often the chat template made us rewrite or drop something
    round_trip: list[str]  # a text that the tokenizer changes, and what it becomes

    # These are added when it is loaded.
    folder: str  # its entry in the cache
    version: int  # of the token rules
    seq_len: int  # of plain text, if the run's rows were made longer for the sake of its conversations
    source: int  # in a mix: the number of this part's source
    files: list[str]  # in a mix: this part's files
    names: list[str]  # of a whole mix: its sources


def place() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hometrain"
    return Path(os.environ.get("HOMETRAIN_CACHE") or home)


def _folder(key: list[Any]) -> Path:
    return place() / hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]


def entry(key: list[Any], build: Callable[[Path], None]) -> Path:
    """Return the folder for this key. `build` fills it first if it is missing or damaged."""
    root, folder = place(), _folder(key)
    root.mkdir(0o700, parents=True, exist_ok=True)
    sweep(root)
    with FileLock(folder.with_suffix(".lock")):
        if not is_whole(folder):
            try:
                fill(folder, build)
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EDQUOT):
                    raise no_room(root) from None
                raise
        private.close(root.glob(NAME))  # every entry, since the first release left them open
    return folder


def remembered(key: list[Any], work: Callable[[], Any]) -> Any:
    """Call `work` the first time, and afterwards return its result from the cache, by way of JSON."""

    def write(folder: Path) -> None:
        (folder / "answer.json").write_text(json.dumps(work()))

    return json.loads((entry(key, write) / "answer.json").read_text())


def recall(key: list[Any]) -> Any:
    """Return what `remembered` has for this key, or None. This takes no lock, for work that needs every rank."""
    folder = _folder(key)
    return json.loads((folder / "answer.json").read_text()) if is_whole(folder) else None


def is_whole(folder: Path) -> bool:
    sums = folder / SUMS
    if not sums.exists():
        return False
    if names := checksums.failing(sums, {*checksums.read(sums), *checksums.beside(sums)}):
        console.warn(f"in the cache's {folder}, {checksums.complaint(sums, names[0])}, so it is built again")
    return not names


def fill(folder: Path, build: Callable[[Path], None]) -> None:
    released = released_tokens(folder)
    if not released:
        shutil.rmtree(folder, ignore_errors=True)
    with storage.folder_aside(folder) as aside:
        aside.chmod(0o700)
        build(aside)
        if released and released != tokens_digest(aside):  # a run began with them, and may have no other way to them
            shutil.copytree(folder, aside, dirs_exist_ok=True)
        checksums.write(aside / SUMS)
        shutil.rmtree(folder, ignore_errors=True)
        storage.publish(aside, folder)


def sizes(folder: Path) -> str:
    return str({path.name: path.stat().st_size for path in sorted(folder.glob("*.*"))})


def tokens_digest(folder: Path) -> str:
    """Hash an entry's tokens in the way that the first release did for its info.json."""
    digest = hashlib.sha256()
    with open(folder / "ids.bin", "rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    if json.loads((folder / "info.json").read_bytes())["chat"]:
        digest.update(checksums.sha256(folder / "is_target.bin").encode())
    return digest.hexdigest()


def released_tokens(folder: Path) -> str | None:
    """Return the tokens' digest, if the first release made this entry and it is whole. It kept sizes, not sums."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        if not (folder / SUMS).exists() and (folder / "sizes").read_text() == sizes(folder):
            digest = tokens_digest(folder)
            return digest if digest == json.loads((folder / "info.json").read_bytes())["digest"] else None
    return None


def sweep(root: Path) -> None:
    """Remove what a killed run left half built."""
    for path in root.glob(f".{NAME}.partial"):
        with suppress(Timeout, OSError), FileLock(root / f"{path.name.split('.')[1]}.lock", timeout=0):
            shutil.rmtree(path)


def no_room(root: Path) -> UserError:
    return UserError(
        f"the disk of {root} has no room for the tokens; free some space (that folder is safe to delete), "
        "or name a folder on another disk in HOMETRAIN_CACHE"
    )


def leave_room(folder: Path, written: int) -> None:
    """Raise if the disk is filling up. A compressed file's text has no known size, so this is checked on the way."""
    if shutil.disk_usage(folder).free < min(RESERVE, written):
        raise no_room(folder.parent)
