"""A book from Aozora Bunko as its author wrote it, without what the library's notation adds.

    坊《ぼ》っちゃん   ｜折戸《おりど》   ［＃「うん」に傍点］   ※［＃「てへん＋劣」、第3水準1-84-77］
    坊っちゃん         折戸               (nothing)              挘

It is streamed, and a file may be many books joined together.
"""

import re
import unicodedata
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice, takewhile
from pathlib import Path

from reading import records

SIGNS = re.compile("[一-龥]《[ぁ-ヶー]+》|［＃")  # Chinese has titles in 《》, but no kana in them
INSIDE = "(?:[^［］]|［[^＃［］]*］)*"  # of a note, which may quote brackets
NOTE, RARE = re.compile(f"［＃{INSIDE}］"), re.compile(f"※［＃({INSIDE})］")
RUBY = re.compile("(?:｜([^｜《》]*))?《[^《》]*》")
UNICODE = re.compile(r"U\+([0-9A-Fa-f]{4,6})")
JIS = re.compile(r"(?:、|水準)\s*([12])-(\d\d?)-(\d\d?)(?:、|$)")  # plane, row and cell in JIS X 0213
LEGEND, RULE = re.compile("[【《［]テキスト中に現れる記号について"), re.compile(r"-{10,}\s*$")
FOOTER = re.compile("(翻訳の)?底本(・初出)?[：:]|［＃本文終わり］")
# A book writes the notation's own marks as rare characters. They wait as Unicode's noncharacters until the end.
MARKS, STAND_INS = "《》［］｜＃※", "".join(map(chr, range(0xFDD0, 0xFDD7)))
HIDE, SHOW = str.maketrans(MARKS, STAND_INS), str.maketrans(STAND_INS, MARKS)
OTHER_SIGNS = re.compile(
    "テキスト中に現れる記号について|青空文庫作成ファイル|インターネットの図書館|／″?＼|｜[^｜《》\n]+《"
)
LIBRARYS_WORDS = re.compile(f"(?m)^({LEGEND.pattern}|青空文庫作成ファイル[：:])")  # of the header and the footer
SURE_SIGNS = re.compile("［＃|｜[^｜《》\n]{1,20}《|〔[A-Za-z]{1,20}[`'^~:]")
TITLE = re.compile("《[^《》\n]{0,40}?[一-龥A-Za-z]")
ABOUT_THE_NOTATION = re.compile("(ルビ|注記)(は|を|の|記法)|記法")
ENOUGH_MARKS = 6
ACCENTS = dict(zip("`'^~:&_,", "\u0300\u0301\u0302\u0303\u0308\u030a\u0304\u0327", strict=True))
LETTERS = {"ae&": "æ", "AE&": "Æ", "oe&": "œ", "OE&": "Œ", "s&": "ß", "o/": "ø", "O/": "Ø", "!@": "¡", "?@": "¿"}
ACCENTED = re.compile("|".join([*map(re.escape, LETTERS), "(?i:[aeiou][`'^:_]|[aon]~|y[':]|a&|c,)"]))
AHEAD, TITLE_LINES, DEEPEST = 1000, 20, 5  # lines that a footer may have; lines above the legend; notes in notes


def is_a_book(start: str) -> bool:
    """Tell an Aozora book from other texts, which may have 《》 around a title, or a line like its footer's."""
    has_notation = ("《" in start or "［" in start) and SIGNS.search(start)
    return bool(has_notation or OTHER_SIGNS.search(start)) or with_accents(start) != start


def is_surely_a_book(start: str) -> bool:
    """Tell whether a text is cleaned unasked. Others put titles in 《》 too, or quote a note to explain it."""
    if "《" not in start and "［" not in start and "青空文庫" not in start:
        return False
    if LIBRARYS_WORDS.search(start):
        return True
    marks = len(SIGNS.findall(start)) + 2 * len(SURE_SIGNS.findall(start))
    return marks >= ENOUGH_MARKS and 20 * len(TITLE.findall(start)) < marks and not ABOUT_THE_NOTATION.search(start)


def with_accents(text: str) -> str:
    """Restore the accents in words that the notation spells as it does café: 〔cafe'〕."""

    def composed(word: re.Match[str]) -> str:
        letters = ACCENTED.sub(lambda pair: LETTERS.get(pair[0]) or pair[0][0] + ACCENTS[pair[0][1]], word[1])
        return word[0] if letters == word[1] else unicodedata.normalize("NFC", letters)

    return re.sub("〔([^〔〕\n]*)〕", composed, text)


def clean(place: str, blocks: Iterable[str], notes: Counter[str]) -> Iterator[str]:
    piece: list[str] = []
    for line in body(records.lines(Path(place), blocks), notes):
        if (plain := without_notation(line, notes)).strip() or plain == line:
            piece.append(plain)
        if len(piece) == AHEAD:
            yield "".join(piece)
            piece.clear()
    yield "".join(piece)


def body(lines: Iterator[str], notes: Counter[str]) -> Iterator[str]:
    """Yield the text without each book's header and footer, or the blank lines beside them."""
    ahead: deque[str] = deque(islice(lines, AHEAD))
    blanks, at_start = 0, True

    def skip(count: int) -> None:
        for _ in range(count):
            ahead.popleft()
            ahead.extend(islice(lines, 1))

    while ahead:
        if not ahead[0].strip():
            blanks += 1
            skip(1)
        elif at_start and (count := header_length(ahead)):
            notes["Aozora headers"] += 1
            skip(count)
        elif FOOTER.match(ahead[0]):
            notes["Aozora footers"] += 1
            skip(footer_length(ahead))
            at_start = True
        else:
            yield from ["\n"] * (0 if at_start else blanks)
            yield ahead[0]
            blanks, at_start = 0, False
            skip(1)


def header_length(lines: deque[str]) -> int:
    """Measure the header: title, author and a legend between two rules. With no legend it looks like prose."""
    title = takewhile(lambda line: not FOOTER.match(line), islice(lines, TITLE_LINES))  # the next book's is not ours
    legend = next((at for at, line in enumerate(title) if LEGEND.match(line)), len(lines))
    return next((at + 1 for at, line in islice(enumerate(lines), legend, None) if RULE.match(line)), 0)


def footer_length(lines: deque[str]) -> int:
    """Measure the footer: to the library's closing words, else to the file's end if near, else to a blank line."""
    for at, line in enumerate(lines):
        if line.startswith("このファイルは") and "青空文庫" in line:
            return at + 1
        if LEGEND.match(line):
            break
    else:
        if len(lines) < AHEAD:
            return len(lines)
    return next((at for at, line in enumerate(lines) if not line.strip()), 1)


def without_notation(line: str, notes: Counter[str]) -> str:
    def rare(match: re.Match[str]) -> str:
        found = character(match[1])
        notes["notes on rare characters, " + ("now the character" if found else "with no code, now ※")] += 1
        return (found or "※").translate(HIDE)

    for _ in range(DEEPEST if "［＃" in line else 0):  # from the inside out
        line, count = NOTE.subn("", RARE.sub(rare, line))
        notes["editorial notes"] += count
    line, count = RUBY.subn(r"\1", line)
    notes["ruby marks"] += count
    return line.replace("／″＼", "〴〵").replace("／＼", "〳〵").translate(SHOW)


def character(description: str) -> str | None:
    """Look up the character that a note's code stands for. The note's other numbers are a page and a line."""
    with suppress(ValueError):
        if code := UNICODE.search(description):
            found = chr(int(code[1], 16))
            return found if found.encode() >= b" " else None  # encoding refuses a surrogate
        if code := JIS.search(description):
            plane, row, cell = map(int, code.groups())
            return (b"\x8f" * (plane - 1) + bytes([0xA0 + row, 0xA0 + cell])).decode("euc_jis_2004")
    return None
