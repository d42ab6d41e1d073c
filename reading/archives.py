"""The files in a zip file. Each is unpacked when it is read, into a file of ours: no name in it becomes a path."""

import errno
import shutil
import tempfile
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from errors import UserError, first_line
from reading import change_check, decoding

MOST_BYTES, MOST_FILES = 2**28, 20_000  # unpacked; a long novel has 3 MB


@dataclass(frozen=True)
class Member:
    archive: str
    name: str
    size: int  # unpacked


def members(archive: str) -> list[Member]:
    """List the zip file's members, in the order that a folder's files would have."""
    with _damage_explained(archive):
        files = [item for item in _opened(archive).infolist() if item.filename and not item.is_dir()]
    return [Member(archive, item.filename, item.file_size) for item in sorted(files, key=lambda i: Path(i.filename))]


def member(archive: str, name: str) -> Member | None:
    with _damage_explained(archive), suppress(KeyError):
        return Member(archive, name, _opened(archive).getinfo(name).file_size)
    return None


def start(member: Member, size: int) -> bytes:
    """The member's first bytes, or none if it does not open. Reading it will then say why."""
    with suppress(UserError), _damage_explained(member.archive):
        check_members(member.archive, [member])
        return _opened(member.archive).open(member.name).read(size)
    return b""


def check_members(archive: str, wanted: list[Member]) -> None:
    if wanted:
        check(Path(archive), [_opened(archive).getinfo(member.name) for member in wanted])


@contextmanager
def extracted(member: Member, shown_as: str) -> Iterator[Path]:
    """Unpack one member into a temporary file. An error about that file calls it `shown_as`."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "member")
        with _damage_explained(member.archive), _opened(member.archive).open(member.name) as packed:
            path.write_bytes(packed.read(member.size + 1))
        try:
            yield path
        except UserError as error:
            raise UserError(str(error).replace(str(path), shown_as)) from None


def _opened(archive: str) -> zipfile.ZipFile:
    return _open_once(Path(archive).resolve(), change_check.stamp(Path(archive)))


@lru_cache(maxsize=1)
def _open_once(path: Path, stamp: tuple[int, ...]) -> zipfile.ZipFile:
    """Keep the zip file open, since opening it reads the list of all its members."""
    return zipfile.ZipFile(path)


@contextmanager
def _damage_explained(path: object) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, ValueError, KeyError, OSError) as error:
        if isinstance(error, OSError) and error.errno != errno.EINVAL:  # that one is a seek to before the start
            raise
        raise UserError(f"{path} is a damaged zip file ({first_line(error)}); fetch it again") from None


def texts(path: Path, given: str | None, encodings: set[str], notes: Counter[str]) -> Iterator[tuple[str, list[str]]]:
    """Yield each .txt and .md file's name and text, as versions 1 and 2 of the rules for tokens read a zip file.

    `given` is --encoding, and `encodings` gains those found.
    """
    for name, file in unpacked(path, notes):
        try:
            encoding = decoding.detect(file, given)
            blocks = list(decoding.text_blocks(file, encoding))
        except UserError as error:
            raise UserError(str(error).replace(str(file), name)) from None
        encodings.add(encoding.removesuffix("-sig"))
        if any(map(str.strip, blocks)):
            yield name, blocks
        else:
            notes["blank files"] += 1


def unpacked(path: Path, notes: Counter[str]) -> Iterator[tuple[str, Path]]:
    """Unpack each text in turn into a temporary file, so that no name in the archive becomes a path."""
    with _damage_explained(path), zipfile.ZipFile(path) as archive, tempfile.TemporaryDirectory() as folder:
        files = sorted((item for item in archive.infolist() if not item.is_dir()), key=lambda item: item.filename)
        wanted = [item for item in files if is_text(item.filename)]
        notes["other files in zip files"] += len(files) - len(wanted)
        check(path, wanted)
        for item in wanted:
            with archive.open(item) as packed, open(Path(folder, "text"), "wb") as file:
                shutil.copyfileobj(packed, file)  # zipfile gives no more than the size that the archive states
            yield f"{path}, {item.filename}", Path(folder, "text")


def is_text(name: str) -> bool:
    return name.lower().endswith((".txt", ".md")) and not Path(name).name.startswith(".")


def check(path: Path, items: list[zipfile.ZipInfo]) -> None:
    if not items:
        cause = "has no .txt or .md file"
    elif sum(item.file_size for item in items) > MOST_BYTES:
        cause = f"unpacks to over {MOST_BYTES // 2**20} MiB of text"
    elif len(items) > MOST_FILES:
        cause = f"has over {MOST_FILES:,} texts"
    elif any(item.flag_bits & 1 for item in items):
        cause = "has a password"
    elif any(item.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for item in items):
        cause = "is packed in an unusual way"  # zipfile unpacks the other methods without a bound
    else:
        return
    raise UserError(f"{path} {cause}; unpack it, and name the folder")
