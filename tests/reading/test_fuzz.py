"""For any text, in blocks of any size, a reader gives what Python's own parser gives, or an error with its line."""

import csv
import gzip
import io
import json
import random
import re
import zipfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest

from errors import UserError
from reading import decoding, records, sheets

CASES = 1500
BITS = [*"ab ,;\t|\"'\n\\{}[]:-.e1", "猫", "😀", "\u2028", "\x85", "text", "null", "\\u00", '""', "\n\n"]


def some_text(rng):
    return "".join(rng.choices(BITS, k=rng.randint(0, 8)))


def some_value(rng, depth=0):
    makers = [lambda: rng.choice([None, True, 10 ** rng.randrange(20), -1.5e-7]), lambda: some_text(rng)]
    if depth < 3:
        makers.append(lambda: [some_value(rng, depth + 1) for _ in range(rng.randrange(4))])
        makers.append(lambda: {some_text(rng): some_value(rng, depth + 1) for _ in range(rng.randrange(4))})
    return rng.choice(makers)()


def mutated(text, rng):
    for _ in range(rng.choice([0, 1, 1, 3])):
        at = rng.randint(0, len(text))
        text = text[:at] + rng.choice(["", *BITS]) + text[at + rng.choice([0, 1, 3]) :]
    return text


def in_blocks(text, rng):
    size = rng.choice([1, 2, 7, 64, 10**6])
    return (text[at : at + size] for at in range(0, len(text), size))


def line_of(error, text):
    line = int(re.match(r"a, line (\d+): ", str(error))[1])
    assert 1 <= line <= text.count("\n") + 1
    return line


def pythons_json(text):
    """Values one after another, and an array's elements one by one. As released, its last may have a comma."""
    found, at = [], 0
    while (at := len(text) - len(text[at:].lstrip(" \t\n"))) < len(text):
        try:
            value, at = json.JSONDecoder().raw_decode(text, at)
        except json.JSONDecodeError as error:
            before = text[: error.pos + 1].rstrip("] \t\n")  # Python points at the comma or at the bracket
            if not re.match(r",[ \t\n]*]", text[len(before) - 1 :]) or not is_outermost(text[at : len(before) - 1]):
                raise
            text = f"{before[:-1]} {text[len(before) :]}"
        else:
            found += value if isinstance(value, list) else [value]
    return found


def is_outermost(opened):
    try:
        return bool(json.loads(opened + "]"))
    except ValueError:
        return False


def test_json():
    outcomes = Counter()
    for seed in range(CASES):
        rng = random.Random(seed)
        values, style = [some_value(rng) for _ in range(rng.randint(1, 4))], {"ensure_ascii": rng.random() < 0.5}
        lines = "".join(json.dumps(value, **style) + "\n" for value in values)
        text = mutated(rng.choice([lines, json.dumps(values, indent=rng.choice([None, 1]), **style)]), rng)
        try:
            expected = pythons_json(text)
        except json.JSONDecodeError as error:
            expected = error
        try:
            found = [value for _, value in records.json_records(Path("a"), in_blocks(text, rng), Counter())]
        except UserError as error:
            assert isinstance(expected, json.JSONDecodeError), (seed, text, error)
            # Python names the token that surprised it. We may name the line before, where something was left out.
            assert text[: expected.pos].rstrip().count("\n") < line_of(error, text) <= expected.lineno, (seed, text)
            outcomes["refused"] += 1
        else:
            assert json.dumps(found) == json.dumps(expected, default=str), (seed, text)
            outcomes["read"] += 1
    assert min(outcomes["read"], outcomes["refused"]) > CASES / 5


def test_tables():
    outcomes = Counter()
    for seed in range(CASES):
        rng, file = random.Random(seed), io.StringIO()
        header, mark = rng.sample(["text", "id", "label"], 3), rng.choice(",;\t|")
        rows = [[f"x{some_text(rng)}" for _ in header] for _ in range(rng.randint(1, 5))]
        quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        csv.writer(file, delimiter=mark, lineterminator="\n", quoting=quoting).writerows(rows)
        text = mark.join(header) + "\n" + mutated(file.getvalue(), rng)
        try:
            found = list(records.table_records(Path("a"), in_blocks(text, rng), {"text"}, Counter(), trim=False))
        except UserError as error:
            line_of(error, text)
            assert not text.endswith("\n" + file.getvalue()) or "may or may not" in str(error), (seed, text, error)
            outcomes["refused"] += 1
            continue
        expected = None
        with suppress(csv.Error):
            expected = pythons_table(text, delimiter=mark, strict=True)
        if mark == "\t" and (expected is None or any(len(row) != 3 for _, row in expected)):
            expected = pythons_table(text, delimiter=mark, quoting=csv.QUOTE_NONE)  # then its quotes are just quotes
        assert [(line, list(row.values())) for line, row in found] == expected, (seed, text)
        outcomes["read"] += 1
    assert min(outcomes["read"], outcomes["refused"]) > CASES / 10


def test_a_cell_that_looks_like_a_header_is_a_cell():
    found = records.table_records(Path("a"), iter(["id\ttext\n1\ta\n2\tan id,text,and more\n"]), {"text"}, Counter())
    assert [row["text"] for _, row in found] == ["a", "an id,text,and more"]


def pythons_table(text, **dialect):
    """Without the header, blank rows and blank cells beyond the header's."""
    reader, found, line = csv.reader(io.StringIO(text, newline="\n"), **dialect), [], 1
    for row in reader:
        if "".join(row).strip():
            found.append((line, row if "".join(row[3:]).strip() else row[:3]))
        line = reader.line_num + 1
    return found[1:]


def test_a_row_has_a_limit_in_cells_and_over_all_its_lines(monkeypatch):
    def read(row):
        return list(records.table_records(Path("a"), iter(["id,text\n1,a\n" + row + "\n"]), {"text"}, Counter()))

    assert len(read("2,b" + "," * (records.MAX_COLUMNS - 2))) == len(read('2,"' + "," * 99_999 + '"')) == 2
    with pytest.raises(UserError, match="a, line 3: 16,385 cells in one row"):
        read("," * records.MAX_COLUMNS)
    monkeypatch.setattr(records, "MAX_RECORD", 1000)
    with pytest.raises(UserError, match="a, line 3: one record has over 1,000"):
        read('"\n",' * 300)
    csv.field_size_limit(2**30)


def test_a_file_may_unpack_to_only_so_much(tmp_path, monkeypatch):
    openpyxl = pytest.importorskip("openpyxl")
    monkeypatch.setattr(decoding, "ANY_SIZE", 2**20)
    prose = random.Random(0).randbytes(2**20).hex().encode()
    for name, content in (("prose.gz", prose), ("small.gz", b"a" * 2**20), ("bomb.gz", b"a" * 2**22)):
        (tmp_path / name).write_bytes(gzip.compress(content, 6))
        assert name == "bomb.gz" or b"".join(decoding.byte_blocks(tmp_path / name)) == content
    with pytest.raises(UserError, match="bomb.gz unpacks to over 200 times its size.*--data"):
        list(decoding.byte_blocks(tmp_path / "bomb.gz"))

    book = openpyxl.Workbook()
    book.save(tmp_path / "padded.xlsx")
    with zipfile.ZipFile(tmp_path / "padded.xlsx", "a", zipfile.ZIP_DEFLATED) as packed:
        packed.writestr("more.xml", b" " * 2**23)
    for row in range(1, 200):
        book.active.cell(row, 16_384 if row == 1 else 1, "a")
    book.save(tmp_path / "wide.xlsx")
    for name in ("padded.xlsx", "wide.xlsx"):
        with pytest.raises(UserError, match=f"{name} unpacks to over 200 times its size.*as CSV"):
            [list(lines) for _, lines in sheets.sheets(tmp_path / name)]
