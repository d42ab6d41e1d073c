"""A file's bytes as text, streamed: gzip, the encoding and line ends. No byte is replaced or dropped."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from errors import UserError

BLOCK = 2**20
BOMS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]
WESTERN_MARKS = "‘’“”–—…•€£¥¢©®™°±×÷¼½¾²§¶·«»¿¡ºªµ´\xa0\xad"


def windows_euc(error: UnicodeError) -> tuple[str, int]:
    """Python's EUC-JP lacks the rows that Windows added (Ⅲ, ①, 髙). CP932 has them at the same JIS codes."""
    assert isinstance(error, UnicodeDecodeError)
    pair = error.object[error.start : error.start + 2]
    if len(pair) == 2 and pair[0] in (0xAD, 0xF9, 0xFA, 0xFB, 0xFC) and 0xA1 <= pair[1] <= 0xFE:
        row, cell = pair[0] - 0xA0, pair[1] - 0xA0
        lead = (row + 1) // 2 + (0x80 if row <= 62 else 0xC0)
        trail = cell + (0x9E if row % 2 == 0 else 0x3F + (cell >= 64))
        with suppress(UnicodeDecodeError):
            return bytes([lead, trail]).decode("cp932"), error.start + 2
    raise error


codecs.register_error("windows-euc", windows_euc)


def decoder(encoding: str) -> codecs.IncrementalDecoder:
    return codecs.getincrementaldecoder(encoding)("windows-euc" if encoding == "euc_jp" else "strict")


def byte_blocks(path: Path, advance: Callable[[int], None] = lambda count: None) -> Iterator[bytes]:
    with open(path, "rb") as raw:
        stream = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        done = 0
        try:
            while block := stream.read(BLOCK):
                advance(raw.tell() - done)
                done = raw.tell()
                yield block
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise UserError(f"{path} is a damaged gzip file ({error}); fetch or pack it again") from None


def read_as(sample: bytes, encoding: str) -> str | None:
    """The sample as text, if it is valid. A long one may end in the middle of a character."""
    try:
        return decoder(encoding).decode(sample, final=len(sample) < BLOCK)
    except UnicodeError:
        return None


def count(pattern: str, text: str) -> int:
    return sum(map(len, re.findall(pattern, text)))


def looks_japanese(text: str) -> bool:
    """Kana are the evidence. Kanji alone could be Chinese, Korean or accented letters misread."""
    foreign = count(r"[^\x00-\x7f]+", text)
    kana, half_width = count("[ぁ-ヿ]+", text), count("[｡-ﾟ]+", text)
    return kana >= 0.05 * foreign > 0 and half_width < foreign / 2 and count("[\x80\uf8f0-\uf8f3]", text) == 0


def looks_western(text: str) -> bool:
    """Accents stand in words, a few at a time."""
    letter, mark = "[À-ÖØ-öø-ÿœŒ]", f"[{WESTERN_MARKS}]"
    few = f"(?:{letter}|{mark}){{1,3}}"
    run = f"(?<![^\\x00-\\x7f])(?:(?<=[A-Za-z]){few}|{few}(?=[A-Za-z])|{mark}*{letter}?{mark}*)(?![^\\x00-\\x7f])"
    utf8_misread = re.search("[ÂÃ][\xa0-\xbf]|â€", text)
    return not utf8_misread and count(run, text) >= 0.95 * count(r"[^\x00-\x7f]+", text)


def detect(path: Path, given: str | None) -> str:
    """A BOM or plain UTF-8 speaks for itself, so that --encoding can settle one file in a mixed folder."""
    blocks = byte_blocks(path)
    sample = next(blocks, b"")
    for bom, name in BOMS:
        if sample.startswith(bom):
            return name
    given = given and codecs.lookup(given).name
    if given == "shift_jis":
        given = "cp932"  # what Windows means by it, and a superset
    if b"\0" in sample:
        return given or wide_encoding(path, sample)
    if sample.isascii() and b"\x1b$B" in sample:
        return given or "iso2022_jp_ext"
    line = 1
    while sample.isascii() and (block := next(blocks, b"")):
        line, sample = line + sample.count(b"\n"), block
    sample += next(blocks, b"")
    if read_as(sample, "utf-8") is not None:
        clearly = count(r"[^\x00-\x7f]+", sample.decode("utf-8", "ignore")) >= 4
        return "utf-8" if clearly or not given else given
    return given or legacy_encoding(path, sample, line)


def wide_encoding(path: Path, sample: bytes) -> str:
    """UTF-16 without a BOM: the zero bytes of spaces and line ends show the byte order."""
    for name in ("utf-16-le", "utf-16-be"):
        text = read_as(sample, name) or ""
        if count("[ \n\r]", text) > count("[\u2000\u0a00\u0d00]", text) and not re.search("[\0-\x08]", text):
            return name
    return "utf-8"  # and reading will name the line of the first zero byte


def legacy_encoding(path: Path, sample: bytes, line: int) -> str:
    loose = sample.decode("utf-8", "surrogateescape")
    invalid = count("[\udc80-\udcff]+", loose)
    if count("[^\0-\x7f\udc80-\udcff]+", loose) >= invalid:
        return "utf-8"  # mostly it is, and reading will name the damaged line
    tests = {"cp932": looks_japanese, "euc_jp": looks_japanese, "cp1252": looks_western}
    valid = {name: text for name in tests if (text := read_as(sample, name)) is not None}
    likely = [name for name, text in valid.items() if tests[name](text)]
    if len(likely) == 1:
        return likely[0]
    line += len(re.findall("\r\n?|\n", re.split("[\udc80-\udcff]", loose, maxsplit=1)[0]))
    choices = " or ".join(f"--encoding {name}" for name in likely or valid) or "--encoding NAME"
    raise UserError(f"{path}, line {line}: this is not UTF-8, and its encoding is not certain; give {choices}")


def text_blocks(path: Path, encoding: str, advance: Callable[[int], None]) -> Iterator[str]:
    """The file's text in pieces, with every line end as \\n."""
    decode = io.IncrementalNewlineDecoder(decoder(encoding), translate=True).decode
    blocks, line, block = byte_blocks(path, advance), 1, b"."
    while block:
        block = next(blocks, b"")
        try:
            text = decode(block, final=not block)
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                line += len(re.findall("\r\n?|\n", error.object[: error.start].decode(encoding, "replace")))
            raise UserError(
                f"{path}, line {line}: bytes that are not valid {encoding}; repair them, or give the right --encoding"
            ) from None
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise UserError(f"{path}, line {line}: this is not text (it has zero bytes); repair it, or give --encoding")
        line += text.count("\n")
        if text:
            yield text
