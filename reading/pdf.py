"""A PDF's text as paragraphs. PDFium reads the characters, and this leaves out furigana and joins the lines.

The lines stay in the order in which they were drawn, which is the order of reading more often than any guess is.
"""

import ctypes
import math
import re
import unicodedata
from bisect import bisect
from collections import Counter
from dataclasses import dataclass
from itertools import groupby, pairwise
from statistics import median_low
from typing import Any

import pypdfium2
from pypdfium2 import raw

from reading.inline import JAPANESE

IS_JAPANESE, RIGHT_TO_LEFT = re.compile(f"[{JAPANESE}]"), re.compile("[\u0590-\u08ff]")
KANA = re.compile("[ ぁ-ヿ]+")
NOT_TEXT = re.compile(f"(?<=[{JAPANESE} ]) | (?=[{JAPANESE}])|(?<=[가-힣]) (?=[.,?!])|[\0-\x08\n-\x1f]")
# Fonts name some glyphs by a look-alike: radicals for kanji, ligatures, and the vertical forms of punctuation.
GLYPHS: dict[int, Any] = {
    code: unicodedata.normalize("NFKC", chr(code)) for code in (*range(0x2E80, 0x2FD6), *range(0xFB00, 0xFB07))
}
GLYPHS |= str.maketrans(
    "︐︑︒︓︕︖︙︱︵︶︷︸︹︺︻︼︽︾︿﹀﹁﹂﹃﹄﹇﹈", "，、。：！？…—（）｛｝〔〕【】《》〈〉「」『』［］"
)
GLYPHS |= str.maketrans("⺠⻄⻑⻘⻝⻤⻨⻩⻫⻭⻯⻲\xa0\2", "民西長青食鬼麦黄斉歯竜亀 -")  # \2 is PDFium's last hyphen
PAGE_NUMBER = re.compile(
    r"(?i)[-–—−－(（\[\s]*(page|p\.)?\s*(\d{1,4}|[ivx]{1,5})(\s*(of|[/／])\s*\d+)?\s*(ページ|頁)?[-–—−－)）\]\s]*"
)
# A running head that has the page's number says so, or rules it off. "Invoice 1001" does neither.
NUMBER_IN_A_HEAD = re.compile(
    r"(?i)\b(page|p\.) ?\d+|\d+ ?(ページ|頁)|\d+( of | ?/ ?)\d+$|^\d+(\t| [|·•–—-])|(\t|[|·•–—-] )\d+$"
)
NEW_ITEM, SENTENCE_END = re.compile(r"[　•・●○■□◆※*–-]|\d{1,2}[.)] "), re.compile(r"[。！？」』.!?:]$")
MARGIN, HEADS = 0.2, 0.09  # the shares of a page in which its number and its running heads may stand
SHORTEST_WRAPPED, DOUBLE_SPACED = 8, 1.9  # ems
LARGEST_HEAD = 12  # points; a running head of this size may stand over a body in small print


@dataclass(slots=True)
class _Line:
    """A line, or one character of it."""

    text: str
    start: float  # along the direction of writing
    end: float
    base: float  # across it
    size: float
    order: int = 0  # of drawing
    room: float = 0.0  # from its start to the next column, or to the page's margin

    @property
    def length(self) -> float:
        return self.end - self.start


def text(content: bytes) -> str:
    raw.FPDF_SetSystemFontInfo(None)  # so that the text is the same on every PC, and no font file is opened
    pages = [_page(page) for page in pypdfium2.PdfDocument(content)]
    heads = Counter(head for _, edges, _ in pages for head in set(edges.values()))
    words = {word for lines, _, _ in pages for line in lines for word in re.findall("[a-z]+", line.text.lower())}
    found, usual = [], 0.0
    before = line = None  # the last two lines, which may be on an earlier page
    earlier: list[_Line] = []  # the lines of the page before
    for drawn, edges, extent in pages:
        lines = [each for at, each in enumerate(drawn) if at not in edges or (edges[at] and heads[edges[at]] < 2)]
        lengths = sorted(each.length for each in lines)
        if len(lengths) > 3 or (lengths and lengths[-1] > usual):  # a last page may have no full line
            usual = lengths[len(lengths) * 3 // 4]
        pitch = median_low([above.base - below.base for above, below in pairwise(lines)] or [0])
        starts, earlier = sorted(each.start for each in lines + earlier), lines
        for following in lines:
            column = bisect(starts, following.end)  # the two margins are taken to be alike
            following.room = (starts[column] if column < len(starts) else extent - starts[0]) - following.start
            if line:
                wraps = _wraps(before, line, following, usual, pitch)
                found.append(_joined(line.text, following.text, words) if wraps else line.text + "\n")
            before, line = line, following
    return "".join(found) + (line.text if line else "")


def _wraps(before: _Line | None, line: _Line, following: _Line, usual: float, pitch: float) -> bool:
    """Whether the line ends only because it is full. The page's full lines are `usual` long, and `pitch` apart."""
    if "\t" in line.text or NEW_ITEM.match(following.text) or line.length < SHORTEST_WRAPPED * line.size:
        return False
    # In a list of short lines the usual one is not full. A wide gap calls for more proof than a narrow one.
    least = 0.8 if line.base - following.base > DOUBLE_SPACED * line.size else 0.4
    if line.length < least * line.room and not (following.text[0].islower() or line.text.endswith((",", "、"))):
        return False
    is_full, is_set_apart = line.length > 0.95 * usual, line.base - following.base > 1.2 * pitch
    if SENTENCE_END.search(line.text):
        return is_full and not is_set_apart and following.size < 1.1 * line.size
    if is_full or is_set_apart or line.length < 0.4 * usual:
        return is_full
    indented = min(usual, max(following.length, before.length if before else usual))  # as a quotation is
    return line.length > 0.8 * indented or following.text[0].islower()


def _joined(line: str, following: str, words: set[str]) -> str:
    """The line, ready for the next. A hyphen only divides a word if the document also has that word whole."""
    head, tail = re.search("([a-z]+)-$", line.lower()), re.match("[a-z]+", following)
    if head and tail and head[1] + tail[0] in words:
        return line[:-1]
    is_tight = IS_JAPANESE.search(line[-1] + following[0]) or re.search(r"\w-$", line)
    return line if is_tight else line + " "


def _page(page: Any) -> tuple[list[_Line], dict[int, str], float]:
    """Return the page's lines, its possible running heads, and its size along the direction of writing.

    The running heads are the texts of the lines at the page's edges, by index. A page number has "" as its text.
    """
    (width, height), drawn = page.get_size(), _characters(page)
    page.close()
    size = median_low([each.size for each in drawn] or [0])
    drawn = _without_furigana(drawn, size)
    # A running head is in the margin, and a gap that is wider than the body's sets it apart.
    rows = sorted({each.base for each in drawn})
    pitch = median_low([high - low for low, high in pairwise(rows) if high - low > size / 2] or [0])
    gaps = [(low, high) for low, high in pairwise(rows) if high - low > max(1.7 * size, min(1.3 * pitch, 4 * size))]
    gaps += [(rows[0], rows[0])] if len(rows) == 1 else []  # a scan may have only its number
    foot = min([low for low, _ in gaps if low < MARGIN * height] or [-math.inf])
    head = max([high for _, high in gaps if high > (1 - MARGIN) * height] or [math.inf])
    body = [each for each in drawn if foot < each.base < head]
    downward = sum(abs(a.start - b.start) < a.size / 2 < a.base - b.base < 1.1 * a.size for a, b in pairwise(body))
    if vertical := downward > len(body) / 5:  # PDFium sorts such columns from left to right
        body.sort(key=lambda each: each.order)
        body = [_Line(c.text, height - c.base - c.size, height - c.base, c.start, c.size) for c in body]
    above, body = _lines([each for each in drawn if each.base >= head]), _lines(body)
    lines = above + body + _lines([each for each in drawn if each.base <= foot])
    edges = {
        at: "" if PAGE_NUMBER.fullmatch(line.text) else NUMBER_IN_A_HEAD.sub("0", line.text)
        for at, line in enumerate(lines)
        if not 0 <= at - len(above) < len(body) and line.size < 1.15 * max(size, LARGEST_HEAD)
        if PAGE_NUMBER.fullmatch(line.text) or not HEADS < line.base / height < 1 - HEADS
    }
    return lines, edges, height if vertical else width


def _without_furigana(drawn: list[_Line], size: float) -> list[_Line]:
    """Leave out furigana, which is a run of small kana right beside letters of the usual `size`."""

    def cell(each: _Line) -> complex:
        return complex(each.start // (1.3 * size), each.base // (1.3 * size))

    def is_furigana(run: list[_Line]) -> bool:
        around = (cell(each) + complex(x, y) for each in run for x in (-1, 0, 1) for y in (-1, 0, 1))
        return all(KANA.fullmatch(each.text) for each in run) and not large.isdisjoint(around)

    runs = [(small, [*run]) for small, run in groupby(drawn, lambda each: each.size < 0.65 * size)]
    large = {cell(each) for small, run in runs if runs[1:] and not small for each in run}
    return [each for small, run in runs if not (small and is_furigana(run)) for each in run]


def _lines(characters: list[_Line]) -> list[_Line]:
    """Group the characters into lines. PDFium's own lines would end at furigana, and are never vertical."""
    lines = [characters[:1]] if characters else []
    for last, each in pairwise(characters):
        if abs(each.base - last.base) > 0.8 * max(each.size, last.size):
            lines.append([])
        elif each.start > last.end + 2 * last.size and not RIGHT_TO_LEFT.search(last.text + each.text):
            each.text = "\t" + each.text.lstrip()  # it begins a table's cell
        elif last.text[-1].isdigit() and each.size < 0.85 * last.size and each.base > last.base + last.size / 5:
            each.text = "^" + each.text.lstrip()
        lines[-1].append(each)
    return [line for line in map(_merged, lines) if line.text]


def _merged(line: list[_Line]) -> _Line:
    text = "".join(each.text for each in line).encode("utf-16", "surrogatepass").decode("utf-16", "ignore")
    ends = min(each.start for each in line), max(each.end for each in line)
    usual = median_low(each.base for each in line), median_low(each.size for each in line)
    return _Line(NOT_TEXT.sub("", text.translate(GLYPHS)).strip(" \t"), *ends, *usual)


def _characters(page: Any) -> list[_Line]:
    """The characters, each with any space before it, placed as if the page were upright and read from the left."""
    objects = {ctypes.addressof(each.raw.contents): each for each in page.get_objects([raw.FPDF_PAGEOBJ_TEXT])}
    for each in objects.values():  # PDFium skips text whose font lacks the glyphs, unless a stroke gives it a width
        if (bounds := each.get_bounds())[2] - bounds[0] < 0.1:
            raw.FPDFTextObj_SetTextRenderMode(each, raw.FPDF_TEXTRENDERMODE_STROKE)
            raw.FPDFPageObj_Transform(each, 1, 0, 0, 1, 0, 0)
    turn, read = pypdfium2.PdfMatrix().rotate(page.get_rotation()), page.get_textpage()
    if count := len(RIGHT_TO_LEFT.findall(read.get_text_range())):
        for each in objects.values():  # PDFium would read a word backwards if it is marked with its ActualText
            while raw.FPDFPageObj_CountMarks(each) > 0:
                raw.FPDFPageObj_RemoveMark(each, raw.FPDFPageObj_GetMark(each, 0))
        turn, read = turn.mirror(count > read.count_chars() / 3, False), page.get_textpage()
    turn = turn.translate(*(-edge for edge in turn.on_rect(*page.get_bbox())[:2]))
    order, found, space = {address: number for number, address in enumerate(objects)}, [], ""
    box, matrix, x, y = raw.FS_RECTF(), raw.FS_MATRIX(), ctypes.c_double(), ctypes.c_double()
    for at in range(read.count_chars()):
        letter = chr(raw.FPDFText_GetUnicode(read.raw, at))
        if letter in " \t\r\n" or not (drawn := raw.FPDFText_GetTextObject(read.raw, at)):
            space = " "
            continue
        if raw.FPDFText_HasUnicodeMapError(read.raw, at) and _has_a_named_font(drawn):
            continue  # its code is only a glyph's number
        raw.FPDFText_GetLooseCharBox(read.raw, at, box)
        raw.FPDFText_GetCharOrigin(read.raw, at, x, y)
        raw.FPDFText_GetMatrix(read.raw, at, matrix)
        start, base = turn.on_point(x.value, y.value)
        width = box.top - box.bottom if abs(turn.b) > 0.5 else box.right - box.left
        size = abs(raw.FPDFText_GetFontSize(read.raw, at)) * math.hypot(matrix.c, matrix.d)
        size = size if size > 1 else box.top - box.bottom  # a bitmap font from TeX states no true size
        found.append(_Line(space + letter, start, start + width, base, size, order[ctypes.addressof(drawn.contents)]))
        space = ""
    return found


def _has_a_named_font(drawn: Any) -> bool:
    """TeX's bitmap fonts have neither a name nor a map to Unicode, and their codes are ASCII."""
    return bool(raw.FPDFFont_GetBaseFontName(raw.FPDFTextObj_GetFont(drawn), None, 0) > 1)
