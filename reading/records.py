"""Streamed text as records, each with its line number: JSON values, or a table's rows."""

import csv
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from errors import UserError

MAX_RECORD = 32_000_000  # characters; a long novel has 3 million
MAX_DEPTH = 64
MAX_COLUMNS = 16_384  # as in Excel
SPACE = re.compile("[ \t\n\ufeff]*")  # files joined with cat have a BOM in the middle
Records = Iterator[tuple[int, Any]]


class TooLarge(UserError):
    pass


def too_large(path: Path, line: int) -> UserError:
    return TooLarge(
        f"{path}, line {line}: one record has over {MAX_RECORD:,} characters; look for an unclosed quote, "
        "write one record a line (a .txt file has no limit), or export each chat by itself"
    )


def is_message(value: Any) -> bool:
    keys = {key.lower() for key in value} if isinstance(value, dict) else set()
    return bool("role" in keys and keys & {"content", "tool_calls"}) or {"from", "value"} <= keys


def too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        inside = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        if not (level := list(chain.from_iterable(inside))):
            return False
    return True


class JsonStream:
    """The json module wants a whole value in memory, so this feeds it one record at a time."""

    def __init__(self, path: Path, blocks: Iterator[str]) -> None:
        self.path, self.blocks = path, blocks
        self.text, self.at, self.line = "", 0, 1
        self.decode = json.JSONDecoder().raw_decode

    def more(self) -> bool:
        """Read on, at least doubling the unread text, so that a long record is parsed only a few times."""
        pieces, wanted = [self.text[self.at :]], len(self.text) - self.at
        for block in self.blocks:
            pieces.append(block)
            if (wanted := wanted - len(block)) < 0:
                break
        self.text, self.at = "".join(pieces), 0
        return len(pieces) > 1

    def move_to(self, end: int) -> None:
        self.line += self.text.count("\n", self.at, end)
        self.at = end

    def peek(self) -> str:
        while True:
            self.move_to(SPACE.match(self.text, self.at).end())  # type: ignore[union-attr]
            if self.at < len(self.text) or not self.more():
                return self.text[self.at : self.at + 1]

    def take(self, mark: str) -> bool:
        found = self.peek() == mark
        self.at += found
        return found

    def invalid(self, problem: str, line: int) -> UserError:
        return UserError(f"{self.path}, line {line}: not valid JSON ({problem}); repair that line")

    def value(self) -> tuple[int, Any]:
        self.peek()
        while True:
            try:
                value, end = self.decode(self.text, self.at)
                if too_deep(value):
                    raise RecursionError
                length = end - self.at
                may_go_on = isinstance(value, int | float) and end + len("e+") >= len(self.text)
                if length > MAX_RECORD or not (may_go_on and self.more()):  # a number may be cut by a block's end
                    break
            except RecursionError:
                raise UserError(f"{self.path}, line {self.line}: nested over {MAX_DEPTH} deep; flatten it") from None
            except json.JSONDecodeError as error:
                cut_off = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if cut_off and len(self.text) - self.at > MAX_RECORD:
                    raise too_large(self.path, self.line) from None
                line = self.line + self.text[self.at : error.pos].rstrip().count("\n")
                if not (cut_off and self.more()):
                    raise self.invalid(error.msg.removesuffix(" at"), line) from None
            except ValueError as error:  # an integer of thousands of digits
                raise self.invalid(str(error), self.line) from None
        if length > MAX_RECORD:
            raise too_large(self.path, self.line)
        line = self.line
        self.move_to(self.at + length)
        return line, value

    def elements(self) -> Records:
        while not self.take("]"):
            yield self.value()
            if not self.take(",") and self.peek() != "]":
                raise self.invalid("expected , or ]", self.line)

    def wrapped_elements(self, too_much: TooLarge, notes: Counter[str]) -> Records:
        """Yield the records of a {"data": [...]} that is too large to parse at once."""
        found = False
        self.take("{")
        while not self.take("}"):
            _, key = self.value()
            if not isinstance(key, str) or not self.take(":"):
                raise self.invalid("expected a key and :", self.line)
            if not self.take("["):
                self.value()
            else:
                for number, (line, item) in enumerate(self.elements()):
                    is_record = isinstance(item, dict) and not is_message(item)
                    if is_message(item) or (is_record and found and not number):
                        raise too_much  # one conversation, or several lists
                    if is_record:
                        found = True
                        yield line, item
                    else:
                        notes[f"values under {key!r}"] += 1
            if not self.take(",") and self.peek() != "}":
                raise self.invalid("expected , or }", self.line)
        if not found:
            raise too_much


def several_documents(place: str) -> UserError:
    return UserError(
        f"{place}: this record holds a list of texts, each of which privacy would protect by itself; "
        "join them into one text, or write each as a line of its own"
    )


def json_records(path: Path, blocks: Iterator[str], notes: Counter[str], private: bool = False) -> Records:
    """Yield the elements of an array, or values that follow one another, whatever the file's name says."""
    stream = JsonStream(path, blocks)
    ended = 0  # the line on which the last value ended
    while stream.peek():
        notes["blank lines"] += max(0, stream.line - ended - 1)
        if not stream.take("["):
            try:
                yield stream.value()
            except TooLarge as too_much:
                if stream.peek() != "{" or private:
                    raise
                yield from stream.wrapped_elements(too_much, notes)
        else:
            elements = stream.elements()
            for line, first in elements:
                if is_message(first):  # then the array is one conversation
                    yield line, [first, *(message for _, message in elements)]
                elif private and ended:
                    raise several_documents(f"{path}, line {line}")
                else:
                    yield from chain([(line, first)], elements)
        ended = stream.line


def lines(path: Path, blocks: Iterable[str]) -> Iterator[str]:
    """Split at \\n alone; str.splitlines would also split at U+2028."""
    rest, number = "", 1
    for block in blocks:
        *whole, rest = (rest + block).split("\n")
        yield from (line + "\n" for line in whole)
        number += len(whole)
        if len(rest) > MAX_RECORD:
            raise too_large(path, number)
    if rest:
        yield rest


def column_name(cell: str) -> str:
    return cell.strip().strip("\ufeff").lower()


def column_names(given: str | None) -> list[str]:
    """Split --text-field into its names."""
    return [column_name(name) for name in given.split(",")] if given else []


def by_column_name(record: dict[str, Any]) -> dict[str, Any]:
    return {column_name(key): value for key, value in record.items()}


def is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+\d.,:/%\sTZ]*\d[-+\d.,:/%\sTZ]*", cell[:64]))


def find_header(sample: list[str], dialect: dict[str, Any], known: Collection[str]) -> tuple[tuple[Any, ...], int]:
    """Rate how well a dialect explains the sample, as a tuple to sort by, and count the lines above its header."""
    reader, rows, start = csv.reader(sample, **dialect), [], 0
    clean = True
    try:
        for row in reader:
            del row[MAX_COLUMNS + 1 :]
            if any(cell.strip() for cell in row):
                rows.append((start, row))
            start = reader.line_num
    except csv.Error as error:
        clean = "end of data" in str(error)  # the sample may end inside a cell
    for start, row in rows[:20]:
        names, below = [column_name(cell) for cell in row], [other for at, other in rows if at > start]
        fitting = sum(len(other) == len(row) for other in below) / len(below) if below else 1
        # A lone "text" with another known name just below it is a title, not the header.
        title = len(row) == 1 and any(column_name(cell) in known for other in below[:5] for cell in other)
        if any(name in known for name in names) and not title:
            return (2, len(row) > 1, clean, fitting), start
    usual = Counter(len(row) for _, row in rows).most_common(1)
    for start, row in rows[:20]:
        if len(row) == usual[0][0] > 1 and all(cell.strip() for cell in row[1:]):
            is_header = all(len(cell) <= 64 and not is_number(cell) for cell in row)
            return (int(is_header), True, clean, usual[0][1] / len(rows)), start
    return (0,), 0


def swallowed_rows(row: list[str]) -> bool:
    """In a TSV file: would every line of this row be a whole row by itself, if quotes meant nothing?"""
    parts = "\t".join(row).split("\n")
    if any('"' in cell for cell in row):
        return False  # it was written as "", so the writer does quote
    return len(row) > 1 and len(parts) > 1 and all(part.count("\t") == len(row) - 1 for part in parts)


def is_spaced(sample: list[str], delimiter: str) -> bool:
    """Is there a space after each delimiter of the header, or after the first of every row?"""
    header, *rows = [row[:MAX_COLUMNS] for row in csv.reader(sample, delimiter=delimiter) if any(row)] or [[]]
    seconds = [row[1] for row in rows if len(row) > 1 and row[1]]
    return len(header) > 1 and any(cells and all(cell[:1] == " " for cell in cells) for cells in (header[1:], seconds))


def first_lines(text: Iterator[str]) -> list[str]:
    """Take enough lines to tell the dialect by."""
    sample, size = [], 0
    for line in islice(text, 200):
        sample.append(line)
        if (size := size + len(line)) > MAX_RECORD:
            break
    return sample


def table_rows(path: Path, text: Iterable[str], above: int, dialect: dict[str, Any]) -> Iterator[tuple[int, list[str]]]:
    """Yield each row with the line on which it begins, and limit its size. The csv module limits only a cell."""
    line, size = above + 1, 0

    def measured() -> Iterator[str]:
        nonlocal size
        for piece in text:
            if (size := size + len(piece)) > MAX_RECORD:
                raise too_large(path, line)
            yield piece

    reader = csv.reader(measured(), **dialect)
    try:
        for row in reader:
            if len(row) > MAX_COLUMNS:
                raise UserError(
                    f"{path}, line {line}: {len(row):,} cells in one row, and the limit is {MAX_COLUMNS:,}; "
                    "put quotes around text that holds the delimiter, or give --data a .txt file"
                )
            yield line, row
            line, size = above + reader.line_num + 1, 0
    except csv.Error as error:
        raise UserError(f'{path}, line {line}: broken quoting ({error}); write a quote in a cell as ""') from None


def table_records(
    path: Path, blocks: Iterator[str], known: Collection[str], notes: Counter[str], trim: bool = True
) -> Records:
    """Yield the rows of a CSV or TSV file as dicts. `known` are the column names that give a header away.

    With `trim`, a space that follows every delimiter, as in `1, "Hello"`, is not a part of the cell.
    """
    csv.field_size_limit(MAX_RECORD)
    text = lines(path, blocks)
    sample = first_lines(text)
    dialects: list[dict[str, Any]] = [{"delimiter": mark, "strict": True} for mark in ",;\t|"]
    dialects.append({"delimiter": "\t", "quoting": csv.QUOTE_NONE})  # in many TSV files a quote is just a quote
    found = [find_header(sample, dialect, known) for dialect in dialects]
    # Below a header that some rows fit, a line such as `a|text|b` is a part of the table, and no better header.
    first = min((start for score, start in found if score[:2] == (2, True) and score[3]), default=len(sample))
    best = max(range(len(dialects)), key=lambda i: (found[i][1] <= first, found[i][0]))
    (certainty, *_), skipped = found[best]
    if not certainty:
        if not "".join(sample).strip():
            return
        raise UserError(f"{path}, line 1: no header row; add one with a column called text, or give --text-field")
    notes["lines above a header"] += skipped
    spaced = trim and is_spaced(sample[skipped:], dialects[best]["delimiter"])
    rows = table_rows(path, chain(sample[skipped:], text), skipped, dialects[best] | {"skipinitialspace": spaced})
    line, cells = next(rows)
    header = [column_name(cell) for cell in cells]
    if twice := [name for name, times in Counter(header).items() if times > 1 and name]:
        raise UserError(f"{path}, line {line}: two columns are called {twice[0]!r}; rename one")
    needed = max(i for i, name in enumerate(header) if name) + 1
    for line, row in rows:
        if not any(cell.strip() for cell in row):
            notes["blank lines"] += 1
        elif len(row[0]) < 99 and [column_name(cell) for cell in row] == header and len(header) > 1:
            notes["repeated headers"] += 1
        elif len(row) < needed or any(cell.strip() for cell in row[needed:]):
            raise UserError(
                f"{path}, line {line}: {len(row)} cells under a header of {needed}; "
                "put quotes around text that holds the delimiter or a line break"
            )
        elif dialects[best]["delimiter"] == "\t" and swallowed_rows(row):
            raise UserError(
                f"{path}, line {line}: a quote opens here and closes rows later, which may or may not be one cell; "
                "save the table as CSV or JSONL"
            )
        else:
            yield line, dict(zip(header[:needed], row, strict=False))
