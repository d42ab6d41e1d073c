"""Documents as the text that a person would read: which converter reads which kind, and why a file is refused."""

import codecs
import html
import importlib.util
import json
import re
from contextlib import suppress
from itertools import groupby
from pathlib import Path

from errors import UserError
from reading import decoding, sandbox
from system import console

KINDS = {
    f".{kind}": kind for kind in ("pdf", "docx", "pptx", "odt", "odp", "rtf", "epub", "html", "ipynb", "srt", "vtt")
}
KINDS |= {".htm": "html", ".xhtml": "html"}
PACKAGES = {"pypdfium2": "pypdfium2", "anydoc": "firecrawl-anydoc", "resiliparse": "resiliparse"}
MODULES = {kind: [] if kind in ("ipynb", "srt", "vtt") else [*PACKAGES] for kind in KINDS.values()}
CONVERTERS = {"pdf": "pdf:text", "html": "web_pages:text", "ipynb": "documents:notebook"}  # the rest are office:text
CONVERTERS |= dict.fromkeys(("srt", "vtt"), "documents:subtitles")
PLAIN = ("html", "ipynb", "srt", "vtt")  # these are text in some encoding
DECLARED = re.compile(rb"""(?i)<(?:meta[^<>]+charset|\?xml[^<>]+encoding)\s*=\s*["']?([\w-]+)""")
CUE_MARKUP = re.compile(r"(?i)<rt>.*?</rt>|</?(\w+|\d[\d:.]+|\w\.[\w.-]+|(font|v|lang)[ .][^<>\n]*)>|\{\\[^{}]*\}")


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


def text(path: Path, kind: str, encoding: str | None) -> list[str]:
    """Return the file's text, in one piece. Raise Unreadable if it does not open, or has no text."""
    if reason := missing_extra(kind):
        raise Unreadable(path, reason)
    content = _decoded(path, encoding).encode() if kind in PLAIN else b"".join(decoding.byte_blocks(path))
    try:
        found = sandbox.call("reading." + CONVERTERS.get(kind, "office:text"), content)
    except ValueError as error:
        raise Unreadable(path, _why_it_failed(str(error), kind)) from None
    # A file at the limit is never skipped, since a faster PC might read it, and would then have other data.
    except (EOFError, ConnectionError):
        memory, seconds = sandbox.limits(len(content))
        raise UserError(
            f"{path} cannot be read within {memory:,} MiB and {seconds:,} seconds, as a sound document of "
            "its size can; leave it out, or save its text as .txt"
        ) from None
    decoding.check_unpacked(path, len(found), path.stat().st_size, "save its text as .txt")
    if not found.strip():
        scan = "has no text, and may be a scan; have a program for OCR, such as ocrmypdf, add the text"
        raise Unreadable(path, scan if kind == "pdf" else "has no text, apart from any pictures, menus and scripts")
    return [found.strip("\n") + "\n"]


def _why_it_failed(error: str, kind: str) -> str:
    """Turn a converter's error, which begins with the name of its type, into a cause and a fix."""
    name, _, message = error.partition(": ")
    if name == "FileNotFoundError":
        return f"is incomplete: {message}; fetch it again"
    if re.search("(?i)encrypted|password|security", error):
        return "is locked by a password or DRM, or is in an old format; save a plain copy"
    return f"is damaged, or is no {kind} file ({error}); save it again"


def _decoded(path: Path, given: str | None) -> str:
    """Decode a file as Unicode, or else by the first that fits of --encoding, its declaration and a guess."""
    page = b"".join(decoding.byte_blocks(path))
    lenient = page.decode("utf-8-sig", "replace")
    if 0 < 3 * lenient.count("\ufffd") <= len(lenient) - len(lenient.encode("ascii", "ignore")) and 0 not in page:
        return lenient  # it is UTF-8 in which a site has cut a character in two, and a guess would garble the rest
    for encoding in (*filter(None, (given, declared_encoding(page))), None):
        with suppress(UserError):
            return decoding.read_text(path, encoding)
    raise Unreadable(path, "is damaged, or its encoding is not known; save it as UTF-8, or give the right --encoding")


def declared_encoding(page: bytes) -> str | None:
    """The encoding that a page names, as browsers take that name. Unicode needs no declaration."""
    if found := DECLARED.search(page):
        with suppress(LookupError, UnicodeError):
            "".encode(name := codecs.lookup(found[1].decode()).name)  # some codecs are not for text
            return None if name.startswith("utf") else {"iso8859-1": "cp1252", "shift_jis": "cp932"}.get(name, name)
    return None


def notebook(content: bytes) -> str:
    """The cells' text and code, without their outputs, and without the pictures that are pasted into the text."""
    cells = ("".join(cell["source"]).strip("\n") for cell in json.loads(content)["cells"])
    return decoding.EMBEDDED.sub("", "\n\n".join(filter(None, cells)))


def subtitles(content: bytes) -> str:
    """The lines that follow each time code. Rolling captions show a line in several cues, and it counts once."""
    cues = re.findall(r"(?m)^[ \t]*[\d:.,]+ *--> *\d.*\n((?:(?!.*-->|\d+\s*\n.*-->).+\n)*)", content.decode() + "\n")
    lines = html.unescape(CUE_MARKUP.sub("", "".join(cues))).splitlines()
    return "\n".join(line for line, _ in groupby(filter(None, map(str.strip, lines))))
