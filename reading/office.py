"""The text of Word, PowerPoint, OpenDocument, RTF and EPUB files. anydoc reads them all into one kind of tree."""

import html
import io
import posixpath
import re
import string
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from typing import Any
from urllib.parse import unquote
from xml.dom import minidom

import anydoc
from resiliparse.parse.html import HTMLTree

from reading import web_pages
from reading.documents import declared_encoding
from reading.inline import END, GROUP, SUB, SUP, rewritten, spelt_out

OLE = b"\xd0\xcf\x11\xe0"  # how an Office file begins if it has a password, or is in the format from before 2007
# anydoc would drop the word under furigana or run the two together, and it reads 10³ as 103. So the source is
# rewritten first, by these patterns and their replacements.
RUNS_TEXT = r"(?:(?!</w:r>|</w:pPr>|</a:r>).)*?<[wa]:t\b[^<>]*>"  # from a run's style to its text
FIELD = r'<w:fldChar [^<>]*"begin"/>((?:(?!<w:fldChar).)*?>\s*EQ \\\* jc.*?)<w:fldChar [^<>]*"end"/>'
GREEK_AND_SIGNS = "αβχδεφγηιϕκλμνοπθρστυϖωξψζΑΒΧΔΕΦΓΗΙϑΚΛΜΝΟΠΘΡΣΤΥςΩΞΨΖ−′≤∞←→°±≥×•÷≠≈√"
SYMBOL = dict(zip(string.ascii_letters + "-¢£¥¬®°±³´·¸¹»Ö", GREEK_AND_SIGNS, strict=True))  # that font's own codes
XML: dict[str, Any] = {
    r"<w:ruby>.*?<w:rubyBase>": "</w:r>",
    r"</w:rubyBase>\s*</w:ruby>": "<w:r>",
    r"<(text:ruby-text|dc:title)\b(?:[^<>]*/>|.*?</\1>)": "",  # a book's title page has its title already
    r"<w:r\b[^<>]*>\s*<w:rPr>(?:(?!</w:rPr>).)*<w:vanish ?/>.*?</w:r>": "",  # hidden text
    r"<w:noBreakHyphen ?/>": "<w:t>-</w:t>",
    r'<w:sym w:font="Symbol" w:char="..(..)" ?/>': lambda sym: f"<w:t>{SYMBOL.get(chr(int(sym[1], 16)), '')}</w:t>",
    FIELD: lambda field: field[1].replace("w:instrText", "w:t"),  # FURIGANA then finds it
    rf'((?:"superscript"\s*/>|<a:rPr\b[^<>]* baseline="[1-9]){RUNS_TEXT})([^<]*)': rf"\1{SUP}\2{END}",
    rf'("subscript"\s*/>{RUNS_TEXT})([^<]*)': rf"\1{SUB}\2{END}",
    r'(w:dropCap="(?:drop|margin)".*?)</w:p>\s*<w:p\b[^<>]*>\s*(?:<w:pPr>.*?</w:pPr>)?': r"\1",  # it is a paragraph
}
RTF = {
    r"\\field(?:\\fld[a-z]+)*\s*\{\\\*\\fldinst ?(?=(?:[\s{}]|\\[a-z]+-?\d*)*EQ )": "{",  # FURIGANA then finds it
    r"(\\super(?:\s*\\[a-z]+-?\d*)*\s)([^\\{}]+)": rf"\1{{\\uc0\\u{ord(SUP)} }}\2{{\\uc0\\u{ord(END)} }}",
}
# How a part begins that is no picture: XML in UTF-16 or in another encoding, or the package's mimetype.
MARKUP = re.compile(rb"(\xff\xfe<|\xfe\xff\0<)|[\s\xef\xbb\xbf]*<|application/")
FURIGANA = re.compile(r" ?EQ \\\* jc\d[^()]*\(\\s\\(?:up|do) ?\d+\([^()]*\)[,;]([^()]*)\)")
RAISED_STYLE = re.compile(r'style:name="([^"]+)"[^<>]*>\s*<[^<>]*text-position="(?:super|[1-9])')  # in OpenDocument


def text(content: bytes) -> str:
    if content.startswith(OLE):
        raise PermissionError("it has a password")
    if content.startswith(b"PK"):
        content = _repacked(content)
    elif content.lstrip().startswith(rb"{\rtf"):
        content = rewritten(content.decode("latin-1"), RTF).encode("latin-1")
    document = anydoc.to_document(content)
    found = _blocks([*document.blocks, *(block for note in document.notes for block in note.blocks)], "\n\n")
    return spelt_out(FURIGANA.sub(r"\1", found.replace(END + SUP, "")))


def _repacked(content: bytes) -> bytes:
    """Return the zip file with its XML rewritten, and with its pictures and films empty."""
    parts = {}
    with zipfile.ZipFile(io.BytesIO(content)) as old:
        for name in dict.fromkeys(old.namelist()):
            markup = MARKUP.match(old.open(name).read(99))
            source = "" if not markup else old.read(name).decode("utf-16") if markup[1] else _decoded(old.read(name))
            parts[name] = _part(name, re.sub(r"^\W*<\?xml[^<>]*>", "", source))
    _check_spine(parts)
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as new:
        for name, source in parts.items():
            new.writestr(name, source)
    return packed.getvalue()


def _check_spine(parts: dict[str, str]) -> None:
    """Refuse an EPUB that lacks a chapter of its spine, since anydoc would pass over it without a word."""
    for root in _elements(parts.get("META-INF/container.xml", ""), "rootfile[full-path]")[:1]:
        package = root["full-path"].lstrip("/")
        source = parts.get(package, "")
        manifest = {item["id"]: item for item in _elements(source, "item[id][href]")}
        for entry in _elements(source, "spine itemref[idref]"):
            if (item := manifest.get(entry["idref"])) is None:
                raise FileNotFoundError(f"its spine names the chapter {entry['idref']!r}, which its manifest lacks")
            href = unquote(re.split("[#?]", item["href"])[0])
            name = posixpath.normpath(posixpath.join("/", posixpath.dirname(package), href)).lstrip("/")
            if name not in parts and not item.getattr("media-type", "").startswith("image/"):
                raise FileNotFoundError(f"its spine names the chapter {name!r}, which is missing from the archive")


def _elements(source: str, selector: str) -> Any:
    """Select from an EPUB's XML. Much of that is not well formed, which an HTML parser forgives as anydoc does."""
    source = re.sub(r"<(/?)\w+:(?=rootfile|item|spine)", r"<\1", source)
    return HTMLTree.parse(source).document.query_selector_all(selector)[:]  # type: ignore[union-attr]


def _decoded(markup: bytes) -> str:
    with suppress(UnicodeError):  # UTF-8 is often declared as what it was converted from
        return markup.decode("utf-8-sig")
    return markup.decode(declared_encoding(markup) or "utf-8")


def _part(name: str, source: str) -> str:
    if name == "META-INF/encryption.xml" and re.search(r"\.x?html?[\"']", source):  # without DRM it may list fonts
        raise PermissionError("its chapters are encrypted")
    if re.search(r"<html\b", source):
        return f"<html><body><pre>{html.escape(web_pages.text(source.encode()))}</pre></body></html>"
    if name.startswith("ppt/slides/slide"):
        source = _from_the_top(source)
    raised = "|".join(["Superscript", *map(re.escape, RAISED_STYLE.findall(source))])
    return rewritten(source, XML | {f'(<text:span text:style-name="(?:{raised})">)([^<]*)': rf"\1{SUP}\2{END}"})


def _from_the_top(source: str) -> str:
    """Sort a slide's shapes from the top down, as people read them. The file has them in the order of adding."""

    def place(shape: Any) -> list[int]:
        kinds = {each.getAttribute("type") for each in shape.getElementsByTagName("p:ph")}
        is_title = bool(kinds & {"title", "ctrTitle", "subTitle"})
        offsets = shape.getElementsByTagName("a:off")[:1]  # a placeholder has none until it is moved
        return [not is_title, *(int(at.getAttribute(axis)) for at in offsets for axis in "yx")]

    for tree in (slide := minidom.parseString(source)).getElementsByTagName("p:spTree"):
        for shape in sorted((each for each in tree.childNodes if each.attributes is not None), key=place):
            tree.appendChild(shape)
    return str(slide.toxml())


def _blocks(blocks: Iterable[Any], gap: str) -> str:
    return gap.join(filter(str.strip, map(_block, blocks)))


def _block(block: Any) -> str:
    if items := block.list:
        labels = ("•" if items.marker == "bullet" else f"{number}." for number in range(items.start, 2**31))
        lines = (
            f"{item.marker_label or label} " + _blocks(item.blocks, "\n")
            for item, label in zip(items.items, labels, strict=False)
        )
        return "\n".join(line.replace("\n", "\n  ") for line in lines)
    if table := block.table:
        rows = (" | ".join(_blocks(slot.cell.blocks, " ") for slot in row if slot.cell) for row in table.grid)
        return "\n".join(filter(None, (row.rstrip(" |") for row in rows)))
    return _blocks(block.blocks, "\n\n") if block.blocks else "".join(map(_inline, block.content or [block]))


def _inline(part: Any) -> str:
    if part.kind == "math":
        return _typed(part.text)
    return "\n" if part.kind == "line_break" else part.text or "".join(map(_inline, part.content or ()))


def _typed(latex: str) -> str:
    """Write an equation as people type it, if it has only fractions and powers. Any other stays LaTeX."""
    typed = re.sub(r"\\mathrm\{([^{}]*)\}|\\(?:left|right)(?=[()])", r"\1", latex)
    typed = re.sub(r"\\frac(\{[^{}]*\})(?=\{)", r"\1/", typed)
    return f"${latex}$" if "\\" in typed else typed.replace("{", GROUP).replace("}", END)
