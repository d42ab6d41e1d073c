"""PDF, Word, PowerPoint, EPUB and HTML files as the text that a person would read."""

import codecs
import importlib.util
import posixpath
import re
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from errors import UserError, first_line
from reading import decoding, pdf
from system import console

KINDS = {".pdf": "pdf", ".docx": "docx", ".pptx": "pptx", ".epub": "epub"}
KINDS |= dict.fromkeys((".html", ".htm", ".xhtml"), "html")
PACKAGES = {"pdfminer": "pdfminer.six", "mammoth": "mammoth", "pptx": "python-pptx", "inscriptis": "inscriptis"}
MODULES = {"pdf": ["pdfminer"], "docx": ["mammoth", "inscriptis"], "pptx": ["pptx"]}
MODULES |= {"epub": ["inscriptis"], "html": ["inscriptis"]}
LOCKED = "is locked by a password or by DRM; save a copy without the lock"
OLE = b"\xd0\xcf\x11\xe0"  # how an Office file begins if it has a password, or is in the format from before 2007
NOT_PROSE = (
    "//head | //script | //style | //noscript | //template | //svg | //nav | //button | //select | //rt | //rp"
    " | //*[@hidden or @role='navigation' or @role='doc-pagebreak' or @*[name()='epub:type']='pagebreak']"
)
MENU = re.compile(r"(?i)(?<![a-z])(g?nav(i|bar|igation)?|menu|sidebar|breadcrumbs?|pagination|footer)(?![a-z])")
AROUND_THE_PAGE = (
    "@role='banner' or @role='contentinfo' or ((self::header or self::footer or self::aside)"
    " and not(ancestor::article or ancestor::main or ancestor::section or @*[name()='epub:type']))"
)
SHOWN = "text()[not(ancestor::script or ancestor::style or ancestor::svg)]"
# A browser gives these lines of their own, and inscriptis does not.
BLOCKS = "dl dt dd details summary section form fieldset legend center hr caption menu dir dialog search"
WRAPPED_JAPANESE = re.compile(f"(?<=[{pdf.JAPANESE}])[ \t\0]*\n[ \t\n\0]*(?=[{pdf.JAPANESE}])")
DECLARED = re.compile(rb"""(?i)<(?:meta[^<>]+charset|\?xml[^<>]+encoding)\s*=\s*["']?([\w-]+)""")


class Unreadable(UserError):
    """A document that has no text or does not open. In a folder, such a file is skipped and listed."""

    def __init__(self, path: object, reason: str) -> None:
        super().__init__(f"{path} {reason}")
        self.reason = reason


def missing_extra(kind: str) -> str | None:
    """Say what to install, if this kind of file cannot be read yet."""
    if all(map(importlib.util.find_spec, MODULES.get(kind, []))):
        return None
    install = console.command(console.python(), "-m", "pip", "install", *PACKAGES.values())
    return f"needs the documents extra; install it with: {install}"


def text(path: Path, kind: str, encoding: str | None) -> Iterator[str]:
    """Return the file's text in pieces. Raise Unreadable at once if it does not open, or has no text."""
    if reason := missing_extra(kind):
        raise Unreadable(path, reason)
    pieces = _pieces(path, kind, encoding)
    if first := next(filter(str.strip, pieces), None):
        return chain([first], pieces)
    scan = "has no text, and may be a scan; have a program for OCR, such as ocrmypdf, add the text"
    raise Unreadable(path, scan if kind == "pdf" else "has no text, apart from any pictures, menus and scripts")


def _pieces(path: Path, kind: str, encoding: str | None) -> Iterator[str]:
    try:
        if kind == "pdf":
            yield from pdf.paragraphs(path)
        elif kind == "html":
            yield _html_text(_decoded(path, encoding).encode())
        else:
            _check_package(path)
            yield from {"docx": _word, "pptx": _slides, "epub": _book}[kind](path)
    except (UserError, MemoryError, PermissionError):
        raise
    except Exception as error:  # each library has kinds of its own
        if type(error).__name__ in ("PDFPasswordIncorrect", "PDFEncryptionError"):
            raise Unreadable(path, LOCKED) from None
        raise Unreadable(path, f"is damaged, or is no {kind} file ({first_line(error)}); save it again") from None


def _check_package(path: Path) -> None:
    """Check an Office file or an EPUB book as the zip file that it is."""
    with open(path, "rb") as file:
        if file.read(len(OLE)) == OLE:
            raise Unreadable(path, "is locked by a password, or is in Office's old format; save a plain copy")
    with zipfile.ZipFile(path) as package:
        size = sum(part.file_size for part in package.infolist())
        decoding.check_unpacked(path, size, path.stat().st_size, "save its text as .txt")


def _decoded(path: Path, given: str | None) -> str:
    """Decode a page as Unicode, or else by the first that fits of --encoding, its declaration and a guess."""
    page, declared = b"".join(decoding.byte_blocks(path)), None
    if found := DECLARED.search(page):
        with suppress(LookupError, UnicodeError):
            "".encode(name := codecs.lookup(found[1].decode()).name)  # some codecs are not for text
            declared = None if name.startswith("utf") else "cp1252" if name == "iso8859-1" else name  # as browsers do
    for encoding in (*filter(None, (given, declared)), None):
        with suppress(UserError):
            return decoding.read_text(path, encoding)
    raise Unreadable(path, "is damaged, or its encoding is not known; save it as UTF-8, or give the right --encoding")


def _html_text(page: bytes) -> str:
    """Extract a page's text. It is in UTF-8 by now, whatever it declares."""
    import inscriptis
    import lxml.html
    from inscriptis.css_profiles import CSS_PROFILES
    from inscriptis.model.config import ParserConfig

    tree = lxml.html.document_fromstring(page + b"<p>", lxml.html.HTMLParser(encoding="utf-8", huge_tree=True))
    for element in tree.xpath(NOT_PROSE) + [each for each in tree.xpath("//body//*[.//a]") if _is_menu(each)]:
        element.drop_tree()
    for element in tree.xpath("//table | //tr | //td | //th"):  # side by side, the cells' lines would be interleaved
        is_cell = element.tag in ("td", "th")
        if is_cell and element.getnext() is not None:
            element.tail = " | "
        if is_cell and [child.tag for child in element] == ["p"]:  # as Word has every cell
            element[0].drop_tag()
        element.tag = "span" if is_cell else "div"
    for element in tree.xpath("//sup | //sub"):
        _mark_script(element)
    _unwrap_japanese(tree)
    css = CSS_PROFILES["strict"] | dict.fromkeys(BLOCKS.split(), CSS_PROFILES["strict"]["div"])
    laid_out = inscriptis.Inscriptis(tree, ParserConfig(css=css)).get_text()
    return re.sub(r"\n\s*\n\n", "\n\n", re.sub(r"(?m)[ |]+$", "", laid_out)).strip("\n") + "\n"


def _mark_script(element: Any) -> None:
    """Mark a superscript where it matters: 10^3 is not 103, but 1st, H2O and a footnote's [1] read well as is."""
    script = element.text_content().strip()
    if element.tag == "sup":
        is_needed = re.match(r"[-+−]?\w", script) and not re.fullmatch("(?i)st|nd|rd|th|tm", script)
    else:
        is_needed = script[:1].isdigit() and element.xpath("string(preceding::text()[1])")[-1:].isdigit()
    if is_needed:
        element.clear(keep_tail=True)
        mark = "^" if element.tag == "sup" else "_"
        element.text = mark + (script if re.fullmatch(r"[-+−]?[\w.]+", script) else f"({script})")


def _unwrap_japanese(tree: Any) -> None:
    """Join Japanese lines that the HTML source wraps, even beside a tag: all its texts are searched as one."""
    texts = tree.xpath("//text()[not(ancestor::pre)]")
    unwrapped = WRAPPED_JAPANESE.sub(lambda gap: "\0" * gap[0].count("\0"), "\0".join(texts)).split("\0")
    for old, new in zip(texts, unwrapped, strict=False):
        if new != old:
            setattr(old.getparent(), "tail" if old.is_tail else "text", new)


def _is_menu(element: Any) -> bool:
    """Tell a menu by its name and its many links. A page's whole content may be in a class like has-sidebar."""
    if not (MENU.search(f"{element.get('class')} {element.get('id')}") or element.xpath(AROUND_THE_PAGE)):
        return False
    paths = (f".//a[@href or not(@id or @name)]//{SHOWN}", f".//{SHOWN}")  # an anchor is no link
    linked, whole = (len("".join("".join(element.xpath(path)).split())) for path in paths)
    return 2 * linked > whole


def _word(path: Path) -> Iterator[str]:
    import mammoth

    with open(path, "rb") as file:
        yield _html_text(mammoth.convert_to_html(file, convert_image=lambda image: []).value.encode())


def _slides(path: Path) -> Iterator[str]:
    """Yield each slide's title, its other text from the top down, and its notes."""
    import pptx

    for slide in pptx.Presentation(str(path)).slides:
        shapes = sorted(slide.shapes, key=lambda shape: (shape != slide.shapes.title, shape.top or 0, shape.left or 0))
        body = [s for s in shapes if not s.element.xpath(".//p:ph[@type='sldNum' or @type='ftr' or @type='dt']")]
        parts = [part for shape in body for part in shape.element.xpath(".//a:tr | .//a:p[not(ancestor::a:tr)]")]
        lines = [_table_row(part) if part.tag.endswith("}tr") else part.text for part in parts]
        if slide.has_notes_slide and slide.notes_slide.notes_text_frame:
            lines.append(slide.notes_slide.notes_text_frame.text)
        yield "".join(line.replace("\v", "\n") + "\n" for line in lines if line.strip()) + "\n"


def _table_row(row: Any) -> str:
    return " | ".join(" ".join(cell.text.split()) for cell in row.tc_lst).rstrip(" |")


def _book(path: Path) -> Iterator[str]:
    """Read an EPUB book's web pages, in the order of its spine."""
    from lxml import etree

    parser = etree.XMLParser(resolve_entities=False)
    with zipfile.ZipFile(path) as book:
        index = etree.fromstring(book.read("META-INF/container.xml"), parser).find(".//{*}rootfile").get("full-path")
        package = etree.fromstring(book.read(index), parser)
        files = {item.get("id"): unquote(item.get("href")) for item in package.iterfind(".//{*}item")}
        locks = book.read("META-INF/encryption.xml") if "META-INF/encryption.xml" in book.namelist() else b""
        for entry in package.iterfind(".//{*}itemref"):
            name = posixpath.normpath(posixpath.join(posixpath.dirname(index), files[entry.get("idref")]))
            if name in unquote(locks):  # a book without DRM may list its fonts there
                raise Unreadable(path, LOCKED)
            # In XHTML <script/> is whole, but an HTML parser would take the rest of the page for its content.
            if (chapter := _html_text(re.sub(rb"<(script|title|style)\b[^<>]*/>", b"", book.read(name)))).strip():
                yield chapter + "\n"
