"""An Excel workbook's sheets as CSV text, so that they are read like any other table."""

import csv
import io
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from errors import UserError, first_line, import_extra
from reading.decoding import check_unpacked

AS_CSV = "save it as CSV"


def sheets(path: Path) -> Iterator[tuple[str, Iterator[str]]]:
    """Yield each sheet's name, and its rows. A formula gives the value that Excel last showed."""
    openpyxl = import_extra("openpyxl", f"reading {path}")
    unescape = import_extra("openpyxl.utils.escape", f"reading {path}").unescape

    packed = path.stat().st_size
    size = 0  # of the text, in which a string that is stored once may stand in every cell

    def lines(sheet: Any) -> Iterator[str]:
        nonlocal size
        width = 0
        sheet.reset_dimensions()  # some programs state a wrong size, which would cut the sheet short
        with _damage_explained(path):
            for row in sheet.iter_rows(values_only=True):
                size += max(width, len(row)) + sum(len(cell) for cell in row if isinstance(cell, str)) if row else 1
                check_unpacked(path, size, packed, AS_CSV)
                cells = ["" if cell is None else unescape(str(cell)).replace("\r\n", "\n") for cell in row]
                width, line = max(width, len(cells)), io.StringIO()
                csv.writer(line, lineterminator="\n").writerow(cells and cells + [""] * (width - len(cells)))
                yield line.getvalue()

    with open(path, "rb") as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions, which we do not read
        with _damage_explained(path):
            check_unpacked(path, sum(part.file_size for part in zipfile.ZipFile(file).infolist()), packed, AS_CSV)
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        yield from ((sheet.title, lines(sheet)) for sheet in book.worksheets)


@contextmanager
def _damage_explained(path: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # of zip, XML or the library
        cause = first_line(error)
        raise UserError(f"cannot read {path} as an Excel workbook ({cause}); save it again, or as CSV") from None
