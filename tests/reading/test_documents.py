"""Documents give the text that was put into them, or the reason why not."""

import gzip
import io
import json
import random
import re
import shutil
import subprocess
import sys
import textwrap
import zipfile

import pytest
from harness import CASES
from test_cleaning import saved, zipped

import corpus
from errors import UserError
from reading import decoding, folders
from reading.sources import find

docx, pptx, canvas = map(pytest.importorskip, ("docx", "pptx", "reportlab.pdfgen.canvas"))

JAPANESE = [
    "朝早く起きて、近所の公園まで歩いた。池のまわりには桜が咲いていて、ベンチでは老人が新聞を読んでいた。" * 2
    + "私は「おはよう」と声をかけた。",
    "夜は早めに寝た。",
    "昼には駅前の食堂でカレーライスを食べた。辛さは十分で、水を三杯も飲んでしまった。" * 3 + "また行く。",
]
ENGLISH = [
    "The router is in the hall cupboard, behind the coats, where Ann left it. " * 4 + "It is an off-white box.",
    "Short one.",
    "Every office finds the first floor difficult to reach without the Lift Key. " * 5 + "Ask Bob.",
]


def read(*paths):
    read.corpus = corpus.Corpus(find(list(map(str, paths)))[0], mixes=True)
    return [getattr(document, "messages", None) or "".join(document) for _, document in read.corpus.documents()]


def pdf_of(lines, font="Helvetica", vertical=False, **options):
    """Five lines a page, under a running head and above a page number."""
    from reportlab.pdfbase import cidfonts, pdfmetrics

    if font != "Helvetica":
        pdfmetrics.registerFont(cidfonts.UnicodeCIDFont(font, isVertical=vertical))
    page = canvas.Canvas(file := io.BytesIO(), **options)
    for first in range(0, max(1, len(lines)), 5):
        page.setFont("Helvetica", 9)
        page.drawString(290, 110, f"- {first // 5 + 1} -")
        page.drawString(60, 815, "My diary" * (len(lines) > 5))
        page.setFont(font, 12)
        for number, line in enumerate(lines[first : first + 5]):
            page.drawString(*((500 - 20 * number, 750) if vertical else (60, 750 - 20 * number)), line)
        page.showPage()
    page.save()
    return file.getvalue()


@pytest.mark.parametrize(
    ("paragraphs", "width", "font", "vertical"),
    [(ENGLISH, 70, "Helvetica", False), (JAPANESE, 26, "HeiseiKakuGo-W5", False), (JAPANESE, 26, "HeiseiMin-W3", True)],
    ids=["english", "japanese", "vertical"],
)
def test_a_pdf_is_its_paragraphs(tmp_path, paragraphs, width, font, vertical):
    lines = [line for paragraph in paragraphs for line in textwrap.wrap(paragraph, width)]
    assert read(saved(tmp_path / "a.pdf", pdf_of(lines, font, vertical))) == ["\n".join(paragraphs) + "\n"]


def test_only_a_hyphen_that_divides_a_word_goes(tmp_path):
    lines = [
        "An identifier is a name, and so is any other iden-",
        "tifier that you can think of, however little or well-",
        "known.",
    ]
    assert read(saved(tmp_path / "a.pdf", pdf_of(lines))) == ["".join(lines).replace("iden-", "iden") + "\n"]


def drawn(tmp_path, pages, top, pitch=16, font="Helvetica", foot=""):
    """The text that is read from pages of these lines. A tab leads to the next cell, and # begins a heading."""
    from reportlab.pdfbase import cidfonts, pdfmetrics

    pdfmetrics.registerFont(cidfonts.UnicodeCIDFont("HeiseiMin-W3"))
    page = canvas.Canvas(str(tmp_path / "a.pdf"))
    for number, lines in enumerate(pages, 1):
        for row, line in enumerate(lines):
            page.setFont(font, 16 if line.startswith("#") else 11)
            for column, cell in enumerate(line.lstrip("#").split("\t")):
                page.drawString(60 + 150 * column, top - pitch * row, cell)
        page.setFont("Helvetica", 9)
        for column, cell in enumerate(foot.format(number).split("\t")):
            page.drawString(60 + 400 * column, 20, cell)
        page.showPage()
    page.save()
    return read(tmp_path / "a.pdf")[0]


@pytest.mark.parametrize("foot", ["", "{}", "Accounts\t{}", "Accounts, page {} of 2", "Accounts | {}"])
@pytest.mark.parametrize(("top", "pitch"), [(800, 16), (800, 30), (770, 16), (90, 16)])
@pytest.mark.parametrize(
    "pages",
    [
        [["Rent\t1200", "Gas\t80", "Water\t35"], ["Food\t1200", "Car\t80", "Tax\t90"]],
        [["Invoice 1001", "Date 2026-01-31", "For the roof"], ["Invoice 1002", "Date 2026-02-28", "For the door"]],
        [["#Invoice", "Ann owes", "$1,200"], ["#Invoice", "Bob owes", "12.50"]],
        [["#1", "Day 1", "Rain"], ["#2", "Day 2", "Sun"]],
    ],
    ids=["amounts", "headings", "titles", "chapters"],
)
def test_the_body_stays_however_near_the_edge_it_is(tmp_path, pages, top, pitch, foot):
    expected = "".join(line.lstrip("#") + "\n" for lines in pages for line in lines)
    assert drawn(tmp_path, pages, top, pitch, foot=foot) == expected


@pytest.mark.parametrize(
    ("words", "pitch"), [("の誕生日は五月三日", 16), ("の誕生日は五月三日で、好物は駅前の食堂のカレー", 30)]
)
def test_short_paragraphs_of_one_length_are_not_full_lines(tmp_path, words, pitch):
    lines = [f"{name}さん{words}" for name in ("田中", "鈴木", "佐藤", "山田")]
    assert drawn(tmp_path, [lines], 700, pitch, "HeiseiMin-W3").splitlines() == lines


def test_double_spaced_lines_that_reach_the_margin_are_joined(tmp_path):
    text = drawn(tmp_path, [textwrap.wrap(JAPANESE[2], 43)], 700, 26, "HeiseiMin-W3")
    assert text == JAPANESE[2] + "\n"


def has_japanese_fonts():
    return bool(shutil.which("fc-list") and subprocess.check_output(["fc-list", ":lang=ja"]))


@pytest.mark.long
@pytest.mark.skipif(
    not (shutil.which("chromium") and has_japanese_fonts()), reason="needs Chromium and a Japanese font"
)
@pytest.mark.parametrize(
    ("paragraphs", "style"),
    [(JAPANESE, ""), (JAPANESE, "html{writing-mode:vertical-rl}"), (ENGLISH, "body{columns:2}")],
    ids=["japanese", "vertical", "columns"],
)
def test_a_pdf_that_a_browser_printed_has_no_break_in_a_sentence(tmp_path, paragraphs, style):
    margins = '@page{size:150mm 150mm;margin:15mm;@bottom-center{content:counter(page)}@top-center{content:"日記"}}'
    body = "".join(f"<p>{each}</p>" for each in paragraphs * 4).replace("公園", "<ruby>公園<rt>こうえん</rt></ruby>")
    page = saved(tmp_path / "a.html", f"<!doctype html><meta charset=utf-8><style>{margins}{style}</style>{body}")
    flags = "--headless --no-sandbox --disable-background-networking --no-pdf-header-footer".split()  # noqa: SIM905
    subprocess.run(
        ["chromium", *flags, f"--user-data-dir={tmp_path}/c", f"--print-to-pdf={page}.pdf", page], check=True
    )
    gap = " " * (paragraphs is ENGLISH)
    (text,) = read(f"{page}.pdf")
    assert text.replace(".\n", ". ").replace("。\n", "。") == gap.join(paragraphs * 4) + gap


def test_a_word_file_is_its_body(tmp_path):
    document = docx.Document()
    document.add_heading("見出し")
    paragraph = document.add_paragraph("a_b *c* <d> & 本文")
    paragraph.add_run("です").bold = True
    for cell, text in zip(document.add_table(1, 2).rows[0].cells, ("品名", "お茶"), strict=True):
        cell.text = text
    document.add_paragraph("End.")
    document.sections[0].footer.paragraphs[0].text = "Page 1"
    document.save(tmp_path / "a.docx")
    assert read(tmp_path / "a.docx") == ["見出し\n\na_b *c* <d> & 本文です\n\n品名 | お茶\n\nEnd.\n"]


def test_slides_are_read_from_the_top_with_their_notes(tmp_path):
    deck = pptx.Presentation()
    for title in ("一枚目", "Second"):
        slide = deck.slides.add_slide(deck.slide_layouts[5])
        for top, text in ((4_000_000, "below"), (2_000_000, "above")):
            slide.shapes.add_textbox(0, top, 99, 99).text_frame.text = text
        slide.shapes.clone_placeholder(list(deck.slide_layouts[5].placeholders)[-1])  # the slide's number
        slide.shapes[-1].text, slide.shapes.title.text = "7", title
    slide.notes_slide.notes_text_frame.text = "Speak slowly."
    deck.save(tmp_path / "a.pptx")
    assert read(tmp_path / "a.pptx") == ["一枚目\n\nabove\n\nbelow\n\nSecond\n\nabove\n\nbelow\n\nSpeak slowly.\n"]


def test_a_power_in_word_and_a_table_on_a_slide(tmp_path):
    document, deck = docx.Document(), pptx.Presentation()
    document.add_paragraph("10").add_run("3").font.superscript = True
    document.save(tmp_path / "a.docx")
    table = deck.slides.add_slide(deck.slide_layouts[6]).shapes.add_table(2, 3, 0, 0, 99, 99).table
    for cell, text in zip(table.iter_cells(), ("Plan", "A\nmonth", "A year", "Basic", "", "50"), strict=True):
        cell.text = text
    deck.save(tmp_path / "b.pptx")
    assert read(tmp_path) == ["10^3\n", "Plan | A month | A year\nBasic |  | 50\n"]


@pytest.mark.parametrize(
    ("page", "expected"),
    [
        ("<dl><dt>Price</dt><dd>100</dd><dt>Stock</dt><dd>25</dd></dl>", "Price\n100\nStock\n25"),
        ("<details><summary>Q</summary>A</details><section>B</section><center>C</center>D<hr>E", "Q\nA\nB\nC\nD\nE"),
        ("10<sup>3</sup> 2<sup>n+1</sup> 10<sup>-<i>6</i></sup> 11<sub>2</sub>", "10^3 2^(n+1) 10^-6 11_2"),
        ("e<sup>x+1</sup> e<sup><i>x</i> + 1</sup> e<sup>x<sup>2</sup>+1</sup>", "e^(x+1) e^(x + 1) e^(x^2+1)"),
        ("e<sup>(x+1)</sup> e<sup>-(x+1)</sup> 2<sup>(n-1)/2</sup>", "e^(x+1) e^(-(x+1)) 2^((n-1)/2)"),
        ("Sales<sup>(1)</sup> costs<sup>(a)</sup> tax<sup>(2-4)</sup>", "Sales(1) costs(a) tax(2-4)"),
        ("1<sup>st</sup> H<sub>2</sub>O<sup><a href=n>[1]</a></sup>", "1st H2O[1]"),
        ("<p>明日は\n<a href=x>雨</a>\n<!-- c -->\n<b>\nです</b>。<i>a</i>\n<i>b</i></p>", "明日は雨です。a b"),
        ("<p>一</p>\n<p>二</p>\n<pre>三\n四</pre>", "一\n\n二\n\n三\n四"),
        ('<header><h1><a id="c1"/>Chapter One</h1></header>', "Chapter One"),
        ("<header><a name=c1>One</a></header><section><header><a href=toc>Two</a></header></section>", "One\nTwo"),
        ('<aside epub:type="footnote"><a href="#r">1</a> <a href=x>A source</a></aside>', "1 A source"),
        ("<aside>Warning: unplug first. <a href=x>more</a></aside>", "Warning: unplug first. more"),
        ("<header>Site<nav><a href=a>Products</a></nav><script>let a = 'long';</script></header>Body", "Body"),
        ("<nav class=navbar><div class=menu><a href=a>Home</a></div></nav><p>Body", "Body"),
        ("<p>오늘\n정원에</p><p>　今日は\r\n雨", "오늘 정원에\n\n　今日は雨"),
        ("A<table><tr><th><th>B<tr><td><p>C<td>D<td></table>E", "A\n | B\nC | D\nE"),
        ("<label><input type=radio>Yes</label> <i style='display: none'>No</i><iframe><p>Ad</iframe>", "Yes"),
        ("<math><mn>1</mn><mfrac><mn>1</mn><mrow><mi>a</mi><mo>+</mo><mn>2</mn></mrow></mfrac></math>", "1 1/(a+2)"),
        ("<math><msqrt><msubsup><mi>x</mi>\n <mi>i</mi>\n <mn>2</mn></msubsup></msqrt></math>", "√(x_i^2)"),
        ("<i style='display: none'><math><mi>x</mi><annotation>{x}</annotation></math></i><img alt=x>", "x"),
        ('<p>It lay <span epub:type="pagebreak"/>under<br/>frost.</p><a hidden/>End', "It lay under\nfrost.\n\nEnd"),
        ("<script>$('<script/>'); go()</script>Body", "Body"),
        ("<m:math><m:mfrac><m:mn>3</m:mn><m:mn>4</m:mn></m:mfrac></m:math>", "3/4"),
        ('森<img alt="鷗"/>外<img alt="写真">', "森鷗外"),
        ("1<sup>1</sup>/<sub>2</sub> 1<sup>er</sup> 10<sup>–3</sup>", "1 1/2 1er 10^–3"),
        ("<aside>See <a href=a>other posts</a></aside><div role=banner><a href=b>Top</a></div>Body", "Body"),
    ],
)
def test_a_page_reads_as_a_browser_shows_it(tmp_path, page, expected):
    assert read(saved(tmp_path / "a.html", page)) == [expected + "\n"]


def test_no_nesting_of_tags_loses_or_reorders_a_word(tmp_path):
    tags = "p div span b a ul ol li dl dt dd pre h2 section blockquote label details summary sup sub br hr figure"
    tags += " figcaption form fieldset legend center font object main article code address menu dialog"
    for seed in range(300):
        rng = random.Random(seed)
        pieces = ((f"<{tag}>", f"</{tag}>", f" w{n} ") for n, tag in enumerate(rng.choices(tags.split(), k=40)))
        page = "".join(map(rng.choice, pieces))
        assert re.findall(r"w\d+", read(saved(tmp_path / "a.html", page))[0]) == re.findall(r"w\d+", page), page


@pytest.mark.parametrize(
    ("declared", "encoding"),
    [("windows-1252", "cp1252"), ("ISO-8859-1", "cp1252"), ("windows-1252", "utf-8"), ("hex", "utf-8")],
)
def test_a_page_is_in_the_encoding_that_it_declares_unless_it_is_unicode(tmp_path, declared, encoding):
    saved(tmp_path / "a.html", f'<meta charset="{declared}"><p>Café – it’s £5</p>'.encode(encoding))
    assert read(tmp_path) == ["Café – it’s £5\n"]


@pytest.mark.parametrize("text", ["Сегодня в саду расцвела слива.", JAPANESE[1], "Café – it’s £5"])
def test_a_character_that_a_site_has_cut_in_two_does_not_garble_the_page(tmp_path, text):
    page = b'<meta name=description content="' + "梅".encode()[:2] + f'"><p>{text}'.encode()
    assert read(saved(tmp_path / "a.html", page)) == [text + "\n"]


def epub(**more):
    def page(body):
        return f'<?xml version="1.0" encoding="UTF-8"?><html><head><title/></head><body>{body}</body></html>'

    items = "".join(f'<item id="{name}" href="t/{name}%201.xhtml"/>' for name in "abn")
    spine = "".join(f'<itemref idref="{name}"/>' for name in "nba")
    return zipped(
        {
            "META-INF/container.xml": '<container xmlns="c"><rootfile full-path="o/book.opf"/></container>',
            "o/book.opf": f'<package xmlns="p"><manifest>{items}</manifest><spine>{spine}</spine></package>',
            "o/t/a 1.xhtml": page('<p>Sec<span epub:type="pagebreak">12</span>ond.</p>'),
            "o/t/b 1.xhtml": page("<h1>一</h1><p><ruby>吾輩<rt>わがはい</rt></ruby>は\n  猫で<b>ある</b>。</p>"),
            "o/t/n 1.xhtml": page('<nav><a href="a">Contents</a></nav>'),
            **{f"META-INF/{name}.xml": content for name, content in more.items()},
        }
    )


def test_a_book_is_read_in_the_order_of_its_spine_without_ruby(tmp_path):
    book = epub(encryption='<CipherReference URI="o/font.otf"/>')
    assert read(saved(tmp_path / "a.epub", book)) == ["一\n\n吾輩は猫である。\n\nSecond.\n"]


def epub_with(item, entry='<itemref idref="x"/>'):
    """epub() with one more item in its manifest, and one more entry at the end of its spine."""
    with zipfile.ZipFile(io.BytesIO(epub())) as book:
        parts = {name: book.read(name).decode() for name in book.namelist()}
    parts["o/book.opf"] = parts["o/book.opf"].replace("</manifest>", f"{item}</manifest>")
    parts["o/book.opf"] = parts["o/book.opf"].replace("</spine>", f"{entry}</spine>")
    return zipped(parts | {"o/é&.xhtml": "<html><body>Last.</body></html>"})


@pytest.mark.parametrize(
    "href", ["é&amp;.xhtml", "é&.xhtml", "%C3%A9%26.xhtml#top", "./t/../é%26.xhtml", "/o/é%26.xhtml"]
)
def test_a_chapter_is_found_however_its_path_is_spelt(tmp_path, href):
    assert read(saved(tmp_path / "a.epub", epub_with(f'<item id="x" href="{href}"/>')))[0].endswith("\nLast.\n")


@pytest.mark.parametrize(
    "parts",
    [
        ('<item id="x" href="cover.jpg" media-type="image/jpeg"/>',),
        ('<item id="x" href="gone.xhtml"/>', '<!-- <itemref idref="x"/> -->'),
    ],
)
def test_a_book_may_lack_a_picture_or_what_is_not_in_its_spine(tmp_path, parts):
    assert read(saved(tmp_path / "a.epub", epub_with(*parts))) == ["一\n\n吾輩は猫である。\n\nSecond.\n"]


@pytest.mark.parametrize("encoding", ["UTF-16", "Shift_JIS", "utf-8"])
def test_a_chapter_is_in_the_encoding_that_it_declares(tmp_path, encoding):
    with zipfile.ZipFile(io.BytesIO(epub())) as book:
        parts = {name: book.read(name).decode() for name in book.namelist()}
    parts["o/t/b 1.xhtml"] = parts["o/t/b 1.xhtml"].replace("UTF-8", encoding).encode(encoding)
    assert read(saved(tmp_path / "a.epub", zipped(parts))) == ["一\n\n吾輩は猫である。\n\nSecond.\n"]


@pytest.mark.parametrize("encoding", ["utf-8", "cp932", "utf-16"])
def test_a_page_loses_its_scripts_and_menus(tmp_path, encoding):
    assert read(CASES / "page.html") == ["Router\n\nTo reset it, hold the button for ten seconds & wait.\n"]
    page = f"""<meta charset="{encoding}"><header><a href="/">Site</a></header><ul id="global-nav"><li><a>Top</a></ul>
    <div class="has-sidebar"><article><header><h1><a href="#">日記</a></h1></header><p>{JAPANESE[0]}</p>
    <p hidden>Secret</p><pre>if x:\n    y()</pre></article></div><footer><a href="/c">Contact</a></footer>"""
    assert read(saved(tmp_path / "a.htm", page.encode(encoding))) == [f"日記\n\n{JAPANESE[0]}\n\nif x:\n    y()\n"]


UNREADABLE = [
    ("scan.pdf", lambda: pdf_of([]), "has no text, and may be a scan; .*OCR"),
    ("locked.pdf", lambda: pdf_of(["a"], encrypt="secret"), "is locked"),
    ("locked.docx", lambda: b"\xd0\xcf\x11\xe0" + bytes(600), "is locked"),
    ("locked.epub", lambda: epub(encryption='<CipherReference URI="o/t/n%201.xhtml"/>'), "is locked"),
    ("cut.ipynb", lambda: '{"cells": [', "is damaged"),
    ("cut.pdf", lambda: pdf_of(["a"])[:300], "is damaged"),
    ("cut.epub", lambda: epub()[:-40], "is damaged"),
    (
        "gap.epub",
        lambda: epub_with('<item id="x" href="t/security.xhtml"/>'),
        "is incomplete: its spine names the chapter 'o/t/security.xhtml', which is missing from the archive; fetch",
    ),
    (
        "prefix.epub",
        lambda: epub_with('<o:item xmlns:o="p" id="x" href="../x.xhtml"/>', '<o:itemref xmlns:o="p" idref="x"/>'),
        "is incomplete: .*'x.xhtml', which is missing",
    ),
    ("unlisted.epub", lambda: epub_with(""), "is incomplete: .*'x', which its manifest lacks"),
    ("other.pptx", lambda: zipped({"a": "<a/>"}), "is damaged, or is no pptx"),
    ("bytes.html", lambda: b"<p>a\0b", "is damaged, or its encoding is not known"),
    ("app.html", lambda: "<script>draw()</script>", "has no text"),
]


@pytest.mark.parametrize(("name", "content", "reason"), UNREADABLE, ids=[case[0] for case in UNREADABLE])
def test_what_cannot_be_read_is_an_error_if_named_and_is_skipped_in_a_folder(tmp_path, name, content, reason):
    with pytest.raises(UserError, match=f"{name} {reason}") as named:
        read(saved(tmp_path / name, content()))
    saved(tmp_path / "note.md", "A note.")
    assert read(tmp_path) == ["A note."]
    assert [f"{source.name} {why}" for source, why in read.corpus.unreadable.items()] == [str(named.value)]


def test_without_the_extra_a_folder_still_trains(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pypdfium2", None)
    with pytest.raises(UserError, match="a.pdf needs the documents extra.*pip install pypdfium2"):
        read(saved(tmp_path / "a.pdf", pdf_of(["a"])))
    saved(tmp_path / "b.txt", "b")
    assert read(tmp_path) == ["b"] and "documents extra" in folders.explained(find([str(tmp_path)])[1])[0]


def test_a_zip_file_is_read_like_its_folder(tmp_path):
    files = {
        "n/a.pdf": pdf_of(["In a PDF."]),
        "n/b/c.csv": "text\nIn a table.",
        "n/b.md": "A note.",
        "n/s.pdf": pdf_of([]),
    }
    files |= {"n/README.md": "Among notes, a note.", "n/x.doc": b"\0"}
    shutil.unpack_archive(saved(tmp_path / "n.zip", zipped(files)), tmp_path)
    assert (
        read(tmp_path / "n")
        == read(tmp_path / "n.zip")
        == [files["n/README.md"], "In a PDF.\n", "In a table.", "A note."]
    )
    assert [source.name for source in read.corpus.unreadable] == [f"{tmp_path}/n.zip, n/s.pdf"]
    assert {type(document) for document in read(CASES / "readme_and_data.zip")} == {list}
    assert "README.md describes the data" in folders.explained(find([str(CASES / "readme_and_data.zip")])[1])[0]


def test_the_banner_lists_every_skipped_file_with_its_reason_also_from_the_cache(pool, job, chats, tmp_path):
    (notes := tmp_path / "notes").mkdir()
    for name, content in (("a scan.pdf", pdf_of([])), ("old.doc", b"\0"), ("a.png", b"\0"), ("b.jpg", b"\0")):
        saved(notes / name, content)
    shutil.copy(chats, notes)
    for _ in range(2):
        pool(1).train(tmp_path / "out", *job, "--dry-run --seq-len 128 --data", notes)
        skipped = [line.replace(f"{notes}/", "") for line in pool(1).output.splitlines() if line.startswith("skipped")]
        assert len(skipped) == 3 and "40 conversations" in pool(1).output
        for files, advice in (("a scan.pdf", "OCR"), ("old.doc", "save it as .docx"), ("a.png, b.jpg", "OCR")):
            assert any(files in line and advice in line for line in skipped)
    with pytest.raises(UserError, match="old.doc is of a kind that is not read; save it as .docx"):
        read(notes / "old.doc")


RIGHT = {
    "nav_with_class.html": "The plum tree by the shed flowered a week late.",
    "korean_wrapped.html": "오늘 정원에 매화가 피었습니다",
    "ruby.docx": "庭の紫陽花が咲いた。",
    "equation.docx": "The plot measures A=s^2 in all.",
    "drop_cap.docx": "Winter came early to the orchard.",
    "korean.pdf": "오늘 정원에 매화가 피었습니다",
    "right_to_left.pdf": "הגינה שלי ירוקה מאוד\nالحديقة خضراء اليوم",
    "bold_by_overprint.pdf": "梅の手入れ\nPruning the plum\nCut in winter.",
    "mathml.epub": "Add 3/4 of a cup. A litre is 10^3 millilitres.",
    "picture_in_spine.epub": "The orchard lay under frost.",
    "letter.rtf": "Dear Odile,\n\nThe café by the bridge has opened again.",
    "notebook.ipynb": "# Rainfall\nMarch was the wettest month.\n\nplot(rain)",
    "talk.srt": "Welcome back to the allotment.\nToday we lift the potatoes.",
    "talk.vtt": "Welcome back to the allotment.\nToday we lift the potatoes.",
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_document_has_its_right_text_also_when_packed(tmp_path, name):
    content = (CASES / "documents" / name).read_bytes()
    packed = saved(tmp_path / f"{name}.gz", gzip.compress(content)), saved(tmp_path / "a.zip", zipped({name: content}))
    assert read(CASES / "documents" / name, *packed) == [RIGHT[name] + "\n"] * 3


@pytest.mark.parametrize("name", ["korean.pdf", "letter.rtf", "notebook.ipynb", "talk.srt", "talk.vtt"])
def test_a_document_under_another_name_is_known_by_its_start(tmp_path, name):
    content = (CASES / "documents" / name).read_bytes()
    (folder := tmp_path / "notes").mkdir()
    saved(folder / "a.txt", content)
    named = [saved(tmp_path / other, content) for other in ("download", "a.doc", "a.json")]
    named.append(saved(tmp_path / "a.txt.gz", gzip.compress(content)))
    assert read(folder, *named, saved(tmp_path / "a.zip", zipped({"a.md": content}))) == [RIGHT[name] + "\n"] * 6


def test_html_is_source_only_in_a_text_file_and_code_is_text(tmp_path):
    page, code = "<!DOCTYPE html>\n<p>Hello</p>", "print('<html>')\n"
    files = {"index.php": page, "page.txt": page, "a.py": code}
    assert read(*(saved(tmp_path / name, text) for name, text in files.items())) == ["Hello\n", page, code]


@pytest.mark.parametrize(
    ("suffix", "content", "advice"),
    [
        ("ass", "[Script Info]\nTitle: a\n[Events]\nDialogue: 0,0:00:01.00,0:00:02.00,Hi", "convert it to .srt"),
        ("svg", '<?xml version="1.0"?>\n<!-- a -->\n<svg><path d="M0 0"/></svg>', "OCR"),
        ("mht", 'From: <Saved by Blink>\r\nContent-Type: multipart/related;\r\n\ttype="text/html";', "as .html"),
        ("sub", "{0}{25}Hello|friend", "convert it to .srt"),
        ("sbv", "0:00:01.000,0:00:03.000\nHello", "convert it to .srt"),
        ("smi", "<SAMI><BODY><SYNC Start=1000><P>Hello", "convert it to .srt"),
        ("dfxp", '<?xml version="1.0"?><tt xmlns="t"><p begin="1s">Hello</p></tt>', "convert it to .srt"),
        ("doc", '<?xml version="1.0"?><?mso-application progid="Word.Document"?><w:wordDocument/>', "as .docx"),
        ("eps", "%!PS-Adobe-3.0\n0 0 moveto", "convert it to .pdf"),
    ],
)
def test_a_format_that_is_not_read_is_refused_under_any_name(tmp_path, suffix, content, advice):
    for name, encoding in ((f"a.{suffix}", "utf-8"), ("a.html", "utf-8"), ("b.txt", "utf-16"), ("c", "utf-8-sig")):
        with pytest.raises(UserError, match=f"{name} is of a kind that is not read; .*{advice}"):
            read(saved(tmp_path / name, content.encode(encoding)))
    saved(tmp_path / "note.md", "A note.")
    assert read(tmp_path) == ["A note."]
    assert any("b.txt" in line and advice in line for line in folders.explained(find([str(tmp_path)])[1]))


@pytest.mark.parametrize("block", [100, 2**20])
def test_a_picture_that_is_embedded_in_markdown_is_left_out(tmp_path, monkeypatch, block):
    monkeypatch.setattr(decoding, "BLOCK", block)
    text = "![plot](PICTURE) is written like `data:text/plain;base64,SGk=`.\n"
    picture = "data:image/png;base64," + "iVBOR+/w" * 100
    cells = {"cells": [{"source": text.replace("PICTURE", picture)}]}
    files = saved(tmp_path / "a.md", cells["cells"][0]["source"]), saved(tmp_path / "a.ipynb", json.dumps(cells))
    assert read(*files) == [text.replace("PICTURE", "")] * 2


def test_a_wrapped_picture_is_left_out_too(tmp_path):
    picture = "data:image/svg+xml;charset=utf-8;base64," + "\n".join(textwrap.wrap("iVBOR+/w" * 100, 76))
    assert read(saved(tmp_path / "a.md", f"![plot]({picture})\nEnd")) == ["![plot]()\nEnd"]


def test_subtitles_need_no_numbers_and_keep_what_is_no_tag(tmp_path):
    cue = '00:00:01.000 --> 00:00:02.000\n<v Ann><i>if</i> a<b and c>d <font color="red">then</font><00:00:01.500>\n'
    assert read(saved(tmp_path / "a.txt", cue)) == ["if a<b and c>d then\n"]


def test_words_special_characters_stay_and_its_hidden_text_goes(tmp_path):
    paragraph = (document := docx.Document()).add_paragraph()
    for text, tag in (("Plant 10", "noBreakHyphen"), ("12 at 5 ", 'sym w:font="Symbol" w:char="F06D"')):
        paragraph.add_run(text).element.append(docx.oxml.parse_xml(f"<w:{tag} {docx.oxml.ns.nsdecls('w')}/>"))
    paragraph.add_run("secret").font.hidden = True
    paragraph.add_run("m.")
    document.save(tmp_path / "a.docx")
    assert read(tmp_path / "a.docx") == ["Plant 10-12 at 5 μm.\n"]


def test_empty_furigana_takes_no_paragraph_with_it(tmp_path):
    def paragraph(word, reading):
        return f"<text:p><text:ruby><text:ruby-base>{word}</text:ruby-base>{reading}</text:ruby>です。</text:p>"

    body = paragraph("梅", "<text:ruby-text/>") + paragraph("桜", "<text:ruby-text>さくら</text:ruby-text>")
    names = " ".join(f'xmlns:{n}="urn:oasis:names:tc:opendocument:xmlns:{n}:1.0"' for n in ("office", "text"))
    content = f"<office:document-content {names}><office:body><office:text>{body}</office:text></office:body>"
    parts = {
        "mimetype": "application/vnd.oasis.opendocument.text",
        "content.xml": content + "</office:document-content>",
    }
    assert read(saved(tmp_path / "a.odt", zipped(parts))) == ["梅です。\n\n桜です。\n"]


def test_a_title_that_was_moved_still_comes_first(tmp_path):
    slide = (deck := pptx.Presentation()).slides.add_slide(deck.slide_layouts[1])
    slide.shapes.title.text, slide.shapes.title.top, slide.placeholders[1].text = "Title", 200_000, "Body"
    deck.save(tmp_path / "a.pptx")
    assert re.findall(r"\w+", read(tmp_path / "a.pptx")[0]) == ["Title", "Body"]


def test_small_kana_is_furigana_only_beside_a_word(tmp_path):
    from reportlab.pdfbase import cidfonts, pdfmetrics

    pdfmetrics.registerFont(cidfonts.UnicodeCIDFont("HeiseiMin-W3"))
    page = canvas.Canvas(str(tmp_path / "a.pdf"))
    for size, y, line in ((9, 617, "はる"), (18, 600, "春の園芸教室を公民館で開きます。"), (10, 540, "スコップ")):
        page.setFont("HeiseiMin-W3", size)
        page.drawString(72, y, line)
    page.save()
    assert read(tmp_path / "a.pdf") == ["春の園芸教室を公民館で開きます。\nスコップ\n"]


@pytest.mark.parametrize(
    ("head", "text", "encoding"),
    [('<?xml version="1.0" encoding="Shift_JIS"?>', "①髙橋", "cp932"), ("", "The café didn’t open", "cp1252")],
)
def test_no_byte_of_a_chapter_is_dropped(tmp_path, head, text, encoding):
    with zipfile.ZipFile(io.BytesIO(epub())) as book:
        parts = {name: book.read(name) for name in book.namelist()}
    page = f'{head}<html><head><meta charset="{encoding}"/></head><body><p>{text}</p></body></html>'
    parts["o/t/b 1.xhtml"] = page.encode(encoding)
    assert read(saved(tmp_path / "a.epub", zipped(parts))) == [f"{text}\n\nSecond.\n"]
    parts["o/t/b 1.xhtml"] = b"<html><body>caf\xe9</body></html>"
    with pytest.raises(UserError, match="is damaged"):
        read(saved(tmp_path / "b.epub", zipped(parts)))


def test_a_notebook_beside_a_data_set_only_describes_it(tmp_path):
    shutil.copy(CASES / "documents" / "notebook.ipynb", tmp_path)
    saved(tmp_path / "data.jsonl", json.dumps({"text": "A record."}))
    assert read(tmp_path) == ["A record."]


def test_subtitles_lose_their_times_tags_and_rolling_repeats(tmp_path):
    rolling = (
        "WEBVTT\nKind: captions\n\nNOTE by a program\n\nintro\n00:00.000 --> 00:02.000 align:start\n \n"
        "we<00:00:00.480><c> lift</c>\n\n00:02.000 --> 00:04.000\nwe lift\n"
        "<v.loud Ann>pots &amp; <ruby>鍋<rt>なべ</rt></ruby>"
    )
    tight = (
        "1\r\n00:00:01,000 --> 00:00:02,000\r\n{\\an8}Café, 1 < 2\r\n2\r\n00:00:03,000 --> 00:00:04,000\r\n1984\r\n\r\n"
    )
    files = saved(tmp_path / "a.vtt", rolling), saved(tmp_path / "a.srt", tight.encode("utf-16"))
    assert read(*files) == ["we lift\npots & 鍋\n", "Café, 1 < 2\n1984\n"]


def word_file(body):
    """ruby.docx with this body."""
    with zipfile.ZipFile(CASES / "documents" / "ruby.docx") as package:
        parts = {name: package.read(name).decode() for name in package.namelist()}
    start = parts["word/document.xml"].partition("<w:body>")[0]
    return zipped(parts | {"word/document.xml": f"{start}<w:body>{body}</w:body></w:document>"})


def run(text, style=""):
    return f'<w:r><w:rPr>{style}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def equation(tag, **parts):
    inner = "".join(f"<m:{name}><m:r><m:t>{text}</m:t></m:r></m:{name}>" for name, text in parts.items())
    return f"<m:oMath><m:{tag}>{inner}</m:{tag}></m:oMath>"


def field(code):
    begin, end = (f'<w:r><w:fldChar w:fldCharType="{kind}"/></w:r>' for kind in ("begin", "end"))
    return f'{begin}<w:r><w:instrText xml:space="preserve">{code}</w:instrText></w:r>{end}'


UP, DOWN = (f'<w:vertAlign w:val="{kind}script"/>' for kind in ("super", "sub"))


@pytest.mark.parametrize(
    ("paragraph", "expected"),
    [
        (run("10") + run("-", UP) + run("6", UP) + run(" of H") + run("2", DOWN) + run("O"), "10^-6 of H2O"),
        (run("e") + run("x", UP) + run("+1", UP), "e^(x+1)"),
        (f"<w:pPr><w:rPr>{UP}</w:rPr></w:pPr>" + run("Plain") + run("2"), "Plain2"),
        (run("Take ") + equation("f", num="a+b", den="2"), "Take (a+b)/2"),
        (run("Take ") + equation("rad", e="x"), "Take $\\sqrt{x}$"),
        (field("PAGE") + run("庭の") + field(r'EQ \* jc2 \* "Font:明朝" \* hps10 \o\ad(\s\up 9(うめ),梅)'), "庭の梅"),
        (
            run("Kept") + "<w:del><w:r><w:delText> gone</w:delText></w:r></w:del><w:ins>" + run(" new") + "</w:ins>",
            "Kept new",
        ),
    ],
)
def test_what_word_keeps_outside_its_plain_runs(tmp_path, paragraph, expected):
    assert read(saved(tmp_path / "a.docx", word_file(f"<w:p>{paragraph}</w:p>"))) == [expected + "\n"]


def test_lists_keep_their_numbers(tmp_path):
    document = docx.Document()
    for text, style in (("Dig", "List Number"), ("Sow", "List Number"), ("Then:", None), ("Wait", "List Bullet")):
        document.add_paragraph(text, style)
    document.save(tmp_path / "a.docx")
    assert read(tmp_path / "a.docx") == ["1. Dig\n2. Sow\n\nThen:\n\n• Wait\n"]


def test_furigana_and_powers_in_rtf_and_opendocument(tmp_path):
    rtf = (
        r"{\rtf1\ansi\ansicpg932{\fonttbl{\f0\fcharset128 Mincho;}}\f0 \'92\'eb\'82\'cc{\field\flddirty{\*\fldinst "
        r"{\rtlch\fcs1 \af0 EQ \\* jc2 \\* hps10 \\o\\ad(\\s\\up 9(}{\fs10 \'82\'a4\'82\'df}{),\'94\'7e)}}{\fldrslt }}"
        r" 10{\super\insrsid7 3} 10\super 2\nosupersub  m\par}"
    )
    names = " ".join(f'xmlns:{n}="urn:oasis:names:tc:opendocument:xmlns:{n}:1.0"' for n in ("office", "text", "style"))
    content = f"""<office:document-content {names}><office:automatic-styles><style:style style:name="T1"
    style:family="text"><style:text-properties style:text-position="super 58%"/></style:style></office:automatic-styles>
    <office:body><office:text><text:p>庭の<text:ruby><text:ruby-base>梅</text:ruby-base><text:ruby-text>うめ</text:ruby-text
    ></text:ruby> 10<text:span text:style-name="T1">3</text:span></text:p></office:text></office:body>
    </office:document-content>""".replace("\n    >", ">")
    odt = zipped({"mimetype": "application/vnd.oasis.opendocument.text", "content.xml": content})
    assert read(saved(tmp_path / "a.rtf", rtf), saved(tmp_path / "a.odt", odt)) == [
        "庭の梅 10^3 10^2 m\n",
        "庭の梅 10^3\n",
    ]


def test_small_print_keeps_its_kana_and_furigana_goes(tmp_path):
    from reportlab.pdfbase import cidfonts, pdfmetrics

    pdfmetrics.registerFont(cidfonts.UnicodeCIDFont("HeiseiMin-W3"))
    page = canvas.Canvas(str(tmp_path / "a.pdf"))
    parts = [(60, 500, 24, "今年も庭の"), (180, 524, 12, "うめ"), (180, 500, 24, "梅が早くも咲いた。")]
    for x, y, size, text in [*parts, (60, 400, 12, "写真は去年のもの")]:
        page.setFont("HeiseiMin-W3", size)
        page.drawString(x, y, text)
    page.save()
    assert read(tmp_path / "a.pdf")[0].replace("。\n", "。") == "今年も庭の梅が早くも咲いた。写真は去年のもの\n"


def test_a_line_that_opens_every_page_of_the_body_is_no_running_head(tmp_path):
    pages = [["Dear customer,", "", f"Your {thing}", "is ready", "today."] for thing in ("coat", "hat")]
    assert drawn(tmp_path, pages, 760).count("Dear customer,") == 2


def test_glyph_numbers_are_not_taken_for_characters(tmp_path):
    content = (CASES / "documents" / "korean.pdf").read_bytes().replace(b"/ToUnicode", b"/ToNothing")
    with pytest.raises(UserError, match="has no text.*OCR"):
        read(saved(tmp_path / "a.pdf", content))


def test_a_turned_page_and_a_power_in_a_pdf(tmp_path):
    page = canvas.Canvas(str(tmp_path / "a.pdf"))
    page.setPageRotation(90)
    page.rotate(90)
    text = page.beginText(60, -100)
    for part, size, rise in (("A litre is 10", 12, 0), ("3", 8, 5), (" ml.", 12, 0)):
        text.setFont("Helvetica", size)
        text.setRise(rise)
        text.textOut(part)
    page.drawText(text)
    page.drawString(60, -120, "So they say.")
    page.save()
    assert read(tmp_path / "a.pdf") == ["A litre is 10^3 ml.\nSo they say.\n"]


def test_a_page_of_unclosed_tags_and_a_repeated_chapter_are_read_whole_and_once(tmp_path):
    lines = [f"line {number}" for number in range(12_000)]
    page = saved(tmp_path / "a.html", "".join(f"<font color=red>{line}<br>\n" for line in lines))
    assert read(page)[0].splitlines() == lines
    assert read(CASES / "documents" / "repeated_chapter.epub")[0].split() == ["word"] * 200_000


def test_thousands_of_unclosed_menus_are_read_within_the_limit(tmp_path):
    """To search each of them for its links would take over a minute, and the converter has 40 seconds."""
    menus, prose = "<div class=menu><a href=a>Home</a>" * 8000, "<div class=menu><a href=a>A</a> sentence. " * 8000
    assert read(saved(tmp_path / "a.html", f"<p>Body</p>{menus}")) == ["Body\n"]
    assert read(saved(tmp_path / "b.html", prose))[0].split() == ["A", "sentence."] * 8000


@pytest.mark.parametrize("tag", ["<div class=has-sidebar>", "<label>"])
def test_an_element_with_thousands_of_children_is_read_within_the_limit(tmp_path, tag):
    assert read(saved(tmp_path / "a.html", tag + "<p>word</p>\n" * 5000))[0].split() == ["word"] * 5000
