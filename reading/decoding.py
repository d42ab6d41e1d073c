"""A file's bytes as text, streamed: gzip, the encoding and line ends. No byte is replaced or dropped."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from errors import UserError, import_extra

Advance = Callable[[int], None]
BLOCK = 2**20
MOST_PACKING, ANY_SIZE = 200, 2**26  # prose packs 3 times and logs 30; a small file may pack as it likes
NO_IDEA = 0.01  # chardet names an encoding for any bytes, such as damaged UTF-8, but with less confidence than this
# A picture's base64 may be wrapped, or run to the end of a block. A short one is an example, and stays.
EMBEDDED = re.compile(r"data:[\w/+.;=-]+;base64,(?:(?:X{60,}\n){3,}X*|X{200,}|X*\Z)".replace("X", "[A-Za-z0-9+/=]"))
# UTF-8 that is also valid in these encodings, as rubbish: its English and Japanese, and its quotes and accents.
UTF8_INSIDE = {
    **dict.fromkeys(("utf-16", "utf-16-le", "utf-16-be"), rb"([a-z]{2,20} ){2}[a-z]{2}|([\xe3-\xe9][\x80-\xbf]{2}){5}"),
    **dict.fromkeys(("cp1250", "cp1252", "cp1254", "cp1257", "cp1258"), rb"\xe2\x80[\x80-\xbf]|\xc3[\xa1-\xbf]"),
}
# chardet's names for what we read otherwise: a file that Windows wrote has Windows's characters.
READ_AS = {"ascii": "utf-8", "shift_jis": "cp932", "shift_jis_2004": "cp932", "euc_jis_2004": "euc_jp"}
READ_AS |= {"iso2022_jp_2": "iso2022_jp_ext", "euc_kr": "cp949", "tis-620": "cp874"}


def windows_euc(error: UnicodeError) -> tuple[str, int]:
    """Decode the characters that Windows added to EUC-JP (Ⅲ, ①, 髙). Python has them only in CP932."""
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


def check_unpacked(path: Path, size: int, packed: int, fix: str) -> None:
    """Refuse a file that unpacks to far too much. A few kilobytes of one letter could fill the disk with tokens."""
    if size > ANY_SIZE and size > MOST_PACKING * packed:
        raise UserError(
            f"{path} unpacks to over {MOST_PACKING} times its size, which real text does not; "
            f"check it, and if it is right, {fix} and give that to --data"
        )


def no_progress(count: int) -> None:
    """Stand in for the callback that advances a progress bar by a number of bytes."""


def byte_blocks(path: Path, advance: Advance = no_progress, opener: Any = open) -> Iterator[bytes]:
    with opener(path, "rb") as raw:
        stream = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        done = 0
        try:
            while block := stream.read(BLOCK):
                check_unpacked(path, stream.tell(), raw.tell(), "unpack it")
                advance(raw.tell() - done)
                done = raw.tell()
                yield block
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise UserError(f"{path} is a damaged gzip file ({error}); fetch or pack it again") from None


def detect(path: Path, given: str | None) -> str:
    """Find a file's encoding. A Unicode file ignores --encoding, so that the flag can serve a mixed folder."""
    name = ""
    if sample := excerpt(path):  # plain ASCII has none, and so needs no chardet
        chardet = import_extra("chardet", f"finding the encoding of {path}")
        found = chardet.detect(sample, encoding_era=chardet.EncodingEra.MODERN_WEB, compat_names=False)
        name = codecs.lookup(found["encoding"]).name if found["encoding"] and found["confidence"] > NO_IDEA else ""
    if given and not name.startswith("utf"):
        given = codecs.lookup(given).name
        return "cp932" if given == "shift_jis" else given  # what Windows means by it, and a superset
    return READ_AS.get(name, name) or "utf-8"  # and reading will name the first line that is not


def excerpt(path: Path) -> bytes:
    """Pick the bytes that give the encoding away. They may be far in, and long plain stretches would drown them."""
    blocks, sample = byte_blocks(path), b""
    for block in blocks:
        if not block.isascii() or 0 in block or b"\x1b$" in block:  # the last is how ISO-2022 leaves ASCII
            sample = block + next(blocks, b"")
            break
    if sample.count(0) > 3:  # in UTF-16 the zero bytes tell, and a cut must keep the pairs
        return re.sub(rb"([^\0]{8})(?:[^\0]{2})+([^\0]{8})", rb"\1\2", sample)
    if sample.isascii() or 0 in sample:
        return sample
    return re.sub(rb"([\0-\x7f]{8})[\0-\x7f]+([\0-\x7f]{8})", rb"\1\2", sample)


def without_pictures(blocks: Iterable[str]) -> Iterator[str]:
    """Leave out the base64 of pictures, which Google Docs and notebooks embed in Markdown. It may span blocks."""
    begun = ""
    for block in blocks:
        parts = EMBEDDED.split(begun + block)
        begun = "data:a/b;base64," + "A" * 200 if parts[1:] and not parts[-1] else ""
        if text := "".join(parts):
            yield text


def read_text(path: Path, given: str | None = None) -> str:
    """Read the whole of a small file. `given` is --encoding."""
    return "".join(text_blocks(path, detect(path, given)))


def text_blocks(path: Path, encoding: str, advance: Advance = no_progress, opener: Any = open) -> Iterator[str]:
    """The file's text in pieces, with every line end as \\n."""
    decode = io.IncrementalNewlineDecoder(decoder(encoding), translate=True).decode
    blocks, line, block = byte_blocks(path, advance, opener), 1, b"."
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
        if encoding in UTF8_INSIDE and re.search(UTF8_INSIDE[encoding], block):
            damage = "has zero bytes" if "16" in encoding else "is damaged"
            raise UserError(f"{path} is partly UTF-8 and partly {encoding}, or it {damage}; save it in one encoding")
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise UserError(f"{path}, line {line}: this is not text (it has zero bytes); repair it, or give --encoding")
        line += text.count("\n")
        if text:
            yield text
