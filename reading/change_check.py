"""Notice a file that changes while it is read. The cache's key is its hash, which is taken before the reading."""

import hashlib
import io
import os
from pathlib import Path
from typing import Any

from errors import UserError
from system.checksums import sha256


def stamp(path: Path) -> tuple[int, ...]:
    """Return the file's size and times. A program can set mtime back, but not ctime."""
    facts = os.stat(path)
    return facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns


def digest_of_the_start(path: Path, size: int) -> str:
    """Hash the file's first `size` bytes. That is its earlier hash, if it has only been added to since."""
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(min(2**20, size - file.tell())):
            digest.update(block)
    return digest.hexdigest()


class Watch:
    """Remembers a file's hash and times, to compare them with what is read later."""

    def __init__(self, path: Path) -> None:
        self.path, self.stamp, self.digest = path, stamp(path), sha256(path)
        self.read: str | None = None  # the hash of what last went through open(), from its start to its end

    def open(self, path: Path, mode: str) -> io.BufferedReader:
        return io.BufferedReader(Hashing(self))

    def confirm(self) -> None:
        """Raise if the file has changed. Parquet, Excel and zip files are read in no order, and have only a stamp."""
        read, self.read = self.read or sha256(self.path), None
        self.confirm_stamp(read == self.digest)

    def confirm_stamp(self, same_bytes: bool = True) -> None:
        if not same_bytes or stamp(self.path) != self.stamp:
            raise UserError(f"{self.path} changed while it was being read; finish editing it, and try again")


class Hashing(io.FileIO):
    """A file that hashes its bytes as they are read, so that checking it takes no second pass."""

    def __init__(self, watch: Watch) -> None:
        super().__init__(watch.path)
        self.watch, self.digest = watch, hashlib.sha256()

    def readinto(self, buffer: Any) -> int | None:
        count = super().readinto(buffer)
        self.digest.update(memoryview(buffer)[:count])
        if not count:
            self.watch.read = self.digest.hexdigest()
        return count
