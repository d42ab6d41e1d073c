"""The text files in a zip file, as Aozora Bunko hands its books out."""

import errno
import shutil
import tempfile
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from errors import UserError, first_line
from reading import decoding

MOST_BYTES, MOST_FILES = 2**28, 20_000  # unpacked; a long novel has 3 MB


def texts(path: Path, given: str | None, encodings: set[str], notes: Counter[str]) -> Iterator[tuple[str, list[str]]]:
    """Each one's name and text. `given` is --encoding, and `encodings` gains those that are found."""
    for name, file in unpacked(path, notes):
        try:
            encoding = decoding.detect(file, given)
            blocks = list(decoding.text_blocks(file, encoding, lambda count: None))
        except UserError as error:
            raise UserError(str(error).replace(str(file), name)) from None
        encodings.add(encoding.removesuffix("-sig"))
        if any(map(str.strip, blocks)):
            yield name, blocks
        else:
            notes["blank files"] += 1


def unpacked(path: Path, notes: Counter[str]) -> Iterator[tuple[str, Path]]:
    """Each text in turn, in a file of ours: no name in the archive becomes a path."""
    try:
        with zipfile.ZipFile(path) as archive, tempfile.TemporaryDirectory() as folder:
            files = sorted((item for item in archive.infolist() if not item.is_dir()), key=lambda item: item.filename)
            wanted = [item for item in files if is_text(item.filename)]
            notes["other files in zip files"] += len(files) - len(wanted)
            check(path, wanted)
            for item in wanted:
                with archive.open(item) as packed, open(Path(folder, "text"), "wb") as file:
                    shutil.copyfileobj(packed, file)  # zipfile gives no more than the size that the archive states
                yield f"{path}, {item.filename}", Path(folder, "text")
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, ValueError, OSError) as error:
        if isinstance(error, OSError) and error.errno != errno.EINVAL:  # that one is a seek to before the start
            raise
        raise UserError(f"{path} is a damaged zip file ({first_line(error)}); fetch it again") from None


def is_text(name: str) -> bool:
    return name.lower().endswith((".txt", ".md")) and not Path(name).name.startswith(".")


def check(path: Path, items: list[zipfile.ZipInfo]) -> None:
    # fmt: off
    for wrong, cause in [
        (not items, "has no .txt or .md file"),
        (sum(item.file_size for item in items) > MOST_BYTES, f"unpacks to over {MOST_BYTES // 2**20} MiB of text"),
        (len(items) > MOST_FILES, f"has over {MOST_FILES:,} texts"),
        (any(item.flag_bits & 1 for item in items), "has a password"),
        # zipfile unpacks the other methods without a bound.
        (any(item.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for item in items),
         "is packed in an unusual way"),
    ]:
        # fmt: on
        if wrong:
            raise UserError(f"{path} {cause}; unpack it, and name the folder")
