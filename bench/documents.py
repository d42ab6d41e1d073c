"""How the time to read a document grows with its size, and what each of many small files costs."""

import json
import subprocess
import zipfile
from collections.abc import Callable
from pathlib import Path
from statistics import median

from common import ROOT, Options, python, table

SENTENCE = "Row {} of the orchard has plums, pears and a few old apples."
MANY, GIVE_UP = 300, 60  # files; seconds
# It runs in the checkout that is measured. The first file pays for the imports, and is not timed.
TIMER = """
import os, resource, sys, time
from corpus import Corpus
from reading.sources import find

def cpu_seconds():
    ended = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    running = open(f"/proc/self/task/{os.getpid()}/children").read().split()
    so_far = sum(int(open(f"/proc/{pid}/schedstat").read().split()[0]) / 1e9 for pid in running)
    return time.process_time() + ended + so_far

for name in sys.argv[1:]:
    start = cpu_seconds()
    texts = ["".join(text) for _, text in Corpus(find([name])[0]).documents()]
print(cpu_seconds() - start)
"""


def each(pattern: str, count: int) -> str:
    return "".join(pattern.replace("TEXT", SENTENCE.format(number)) for number in range(count))


def package(path: Path, parts: dict[str, str]) -> None:
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as packed:
        for name, content in parts.items():
            packed.writestr(name, content)


def word(path: Path, body: str) -> None:
    schemas = "http://schemas.openxmlformats.org"
    kind = f"{schemas}/officeDocument/2006/relationships/officeDocument"
    link = f'<Relationship Id="a" Type="{kind}" Target="word/document.xml"/>'
    parts = {"_rels/.rels": f'<Relationships xmlns="{schemas}/package/2006/relationships">{link}</Relationships>'}
    document = f'<w:document xmlns:w="{schemas}/wordprocessingml/2006/main"><w:body>{body}</w:body></w:document>'
    package(path, parts | {"word/document.xml": document})


def book(path: Path, body: str) -> None:
    index = '<manifest><item id="a" href="a.xhtml" media-type="application/xhtml+xml"/></manifest>'
    index += '<spine><itemref idref="a"/></spine>'
    parts = {"mimetype": "application/epub+zip", "a.opf": f"<package>{index}</package>"}
    parts["META-INF/container.xml"] = '<container><rootfile full-path="a.opf"/></container>'
    package(path, parts | {"a.xhtml": f"<html><body>{body}</body></html>"})


def open_document(path: Path, count: int) -> None:
    spaces = " ".join(f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"' for name in ("office", "text"))
    body = f"<office:body><office:text>{each('<text:p>TEXT</text:p>', count)}</office:text></office:body>"
    content = f"<office:document-content {spaces}>{body}</office:document-content>"
    package(path, {"mimetype": "application/vnd.oasis.opendocument.text", "content.xml": content})


def slides(path: Path, count: int) -> None:
    import pptx

    deck = pptx.Presentation()
    for _ in range(0, count, 10):
        deck.slides.add_slide(deck.slide_layouts[1]).placeholders[1].text = each("TEXT\n", 10)
    deck.save(str(path))


def pdf(path: Path, count: int) -> None:
    from reportlab.pdfgen.canvas import Canvas

    pages = Canvas(str(path))
    for number in range(count):
        pages.drawString(60, 750 - 16 * (number % 40), SENTENCE.format(number))
        if number % 40 == 39:
            pages.showPage()
    pages.save()


ROW, POWER = "<tr><td>TEXT</td><td>12</td></tr>", "<p>TEXT H<sub>2</sub>O, 10<sup>3</sup></p>"
RUN = "<w:r><w:t>TEXT</w:t></w:r>"
RAISED = '<w:r><w:rPr><w:vertAlign w:val="superscript"/></w:rPr><w:t>3</w:t></w:r>'
WRITERS: dict[str, Callable[[Path, int], object]] = {
    "table.html": lambda path, count: path.write_text(f"<table>{each(ROW, count)}</table>"),
    "powers.html": lambda path, count: path.write_text(each(POWER, count)),
    "unclosed.html": lambda path, count: path.write_text(each("<font color=red>TEXT<br>", count)),
    "table.epub": lambda path, count: book(path, f"<table>{each(ROW, count)}</table>"),
    "table.docx": lambda path, count: word(
        path, f"<w:tbl>{each(f'<w:tr><w:tc><w:p>{RUN}</w:p></w:tc></w:tr>', count)}</w:tbl>"
    ),
    "powers.docx": lambda path, count: word(path, each(f"<w:p>{RUN}{RAISED}</w:p>", count)),
    "text.odt": open_document,
    "text.rtf": lambda path, count: path.write_text(r"{\rtf1 " + each(r"TEXT 10{\super 3}\par ", count) + "}"),
    "text.pptx": slides,
    "text.pdf": pdf,
    "text.ipynb": lambda path, count: path.write_text(json.dumps({"cells": [{"source": SENTENCE}] * count})),
    "text.srt": lambda path, count: path.write_text(each("1\n00:00:01,000 --> 00:00:02,000\nTEXT\n\n", count)),
}


def seconds(checkout: Path, first: Path, timed: Path, rounds: int) -> float | None:
    """The median CPU time, or None if that checkout refuses the file or takes too long."""
    try:
        times = (
            subprocess.run([*python("-c"), TIMER, first, timed], cwd=checkout, capture_output=True, timeout=GIVE_UP)
            for _ in range(rounds)
        )
        return median(float(done.stdout) for done in times)
    except (ValueError, subprocess.TimeoutExpired):
        return None


def growth(options: Options) -> None:
    (usual, many), rows = (10, 2) if options.toy else (1000, MANY), []
    for name, write in options.pick(WRITERS).items():
        (folder := options.work / f"many-{name}").mkdir()
        paths = [options.work / f"{count}-{name}" for count in (5, usual, 10 * usual)]
        for path in paths:
            write(path, int(path.name.split("-")[0]))
        for number in range(many):  # neighbours differ, since the last file's text is remembered
            write(folder / f"{number}-{name}", 4 + 2 * (number % 2))
        for side, checkout in {"hometrain": ROOT, "release": options.checkout}.items():
            if checkout:
                one, ten, small = (seconds(checkout, paths[0], p, options.repeats(3)) for p in (*paths[1:], folder))
                times = (f"{1000 * time:,.1f}" if time else "-" for time in (one, ten, small and small / many))
                rows.append([name, side, *times, f"{ten / one:.1f}" if one and ten else "-"])
    table(["case", "side", f"{usual:,} rows, ms", "ten times, ms", "a small file, ms", "growth"], rows)
