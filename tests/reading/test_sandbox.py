"""No document takes more than its limit, or makes the reader fetch a URL or open another file."""

import os
import socket
import zipfile
import zlib

import pytest
from harness import CASES
from test_cleaning import saved, zipped
from test_documents import epub, read, run, word_file

from errors import UserError
from reading import sandbox

SCHEMAS = "http://schemas.openxmlformats.org"
TAGS, ODT = ("img", "link", "script", "iframe", "object", "embed"), "application/vnd.oasis.opendocument.text"


def pdf_with(stream, filters="", catalog="", more=""):
    """PDFium does without the table of offsets."""
    font = "/Resources<</Font<</F<</Subtype/Type1/BaseFont/Helvetica>>>>>>"
    objects = [
        f"<</Type/Catalog/Pages 2 0 R{catalog}>>",
        "<</Type/Pages/Kids[3 0 R]/Count 1>>",
        f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 600 800]{font}/Contents[4 0 R 5 0 R]>>",
        f"<</Length {len(stream)}{filters}>>stream\n{stream.decode('latin-1')}\nendstream",
        f"<</Length 0{more}>>stream\n\nendstream",
    ]
    body = "".join(f"{number} 0 obj {each} endobj\n" for number, each in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer<</Root 1 0 R>>\n%%EOF".encode("latin-1")


def with_parts(package, tmp_path, **parts):
    with zipfile.ZipFile(saved(tmp_path / "package", package)) as old:
        return zipped({name: old.read(name) for name in old.namelist()} | parts)


def pointing_at(target, tmp_path):
    """Documents that say "Seen", and that refer to the target in each way that their format has."""
    entity = f'<!DOCTYPE a SYSTEM "{target}" [<!ENTITY x SYSTEM "{target}">]>'
    tags = "".join(f'<{tag} src="{target}" href="{target}" data="{target}"></{tag}>' for tag in TAGS)
    page = f'{entity}<html><meta http-equiv="refresh" content="0;{target}"/><body><p>Seen &x;</p>{tags}</body></html>'
    kinds = f"{SCHEMAS}/officeDocument/2006/relationships"
    links = "".join(
        f'<Relationship Id="{kind}" Type="{kinds}/{kind}" Target="{target}" TargetMode="External"/>'
        for kind in ("image", "aFChunk", "subDocument", "styles", "footnotes")
    )
    body = (
        f'<w:p xmlns:r="{kinds}">{run("Seen &x;")}<w:subDoc r:id="subDocument"/><w:r><w:drawing><a:blip r:link="image"'
        f' xmlns:a="{SCHEMAS}/drawingml/2006/main"/></w:drawing></w:r>'
        f'<w:fldSimple w:instr="INCLUDETEXT {target}"/></w:p><w:altChunk xmlns:r="{kinds}" r:id="aFChunk"/>'
    )
    with zipfile.ZipFile(saved(tmp_path / "package", word_file(body))) as word:
        document = word.read("word/document.xml").decode().replace("?>", "?>" + entity)
    links = f'<Relationships xmlns="{SCHEMAS}/package/2006/relationships">{links}</Relationships>'
    spine = f'<item id="a" href="t/a%201.xhtml"/><item id="b" href="{target}"/><itemref idref="a"/><itemref idref="b"/>'
    names = " ".join(f'xmlns:{n}="urn:oasis:names:tc:opendocument:xmlns:{n}:1.0"' for n in ("office", "text"))
    section = (
        f'<text:section><text:section-source xmlns:l="http://www.w3.org/1999/xlink" l:href="{target}"/></text:section>'
    )
    text = f"<office:body><office:text><text:p>Seen &x;</text:p>{section}</office:text></office:body>"
    return {
        "a.html": page,
        "a.epub": with_parts(
            epub(), tmp_path, **{"o/t/a 1.xhtml": page, "o/book.opf": f"{entity}<package>{spine}</package>"}
        ),
        "a.docx": with_parts(
            word_file(""), tmp_path, **{"word/document.xml": document, "word/_rels/document.xml.rels": links}
        ),
        "a.odt": zipped(
            {
                "mimetype": ODT,
                "content.xml": f"{entity}<office:document-content {names}>{text}</office:document-content>",
            }
        ),
        "a.rtf": r'{\rtf1{\*\template URL}Seen{\field{\*\fldinst INCLUDETEXT "URL"}{\fldrslt }}}'.replace(
            "URL", target
        ),
        "a.pdf": pdf_with(
            b"BT /F 12 Tf 60 400 Td (Seen) Tj ET", "", f"/OpenAction<</S/URI/URI({target})>>", f"/F({target})"
        ),
    }


def test_a_document_fetches_no_url(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        for name, content in pointing_at(f"http://127.0.0.1:{server.getsockname()[1]}/a", tmp_path).items():
            assert read(saved(tmp_path / name, content))[0].startswith("Seen")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
        with socket.create_connection(server.getsockname()):  # it would have noticed
            server.settimeout(10)
            server.accept()[0].close()


@pytest.mark.parametrize("prefix", ["", "file://", "../" * 20])
def test_a_document_opens_no_other_file(tmp_path, prefix):
    """The other file is a pipe with no writer, so a reader that opened it would hang."""
    os.mkfifo(other := tmp_path / "other.xhtml")
    for name, content in pointing_at(f"{prefix}{other}", tmp_path).items():
        assert read(saved(tmp_path / name, content))[0].startswith("Seen")


def spaces(size):
    packer = zlib.compressobj(1)
    return b"".join(packer.compress(b" " * 2**20) for _ in range(size)) + packer.flush()


def laughs():
    entities = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(10))
    return f'<!DOCTYPE a [<!ENTITY e0 "ha">{entities}]>'


BOMBS = {
    "two_filters.pdf": lambda: (CASES / "documents" / "two_filters.pdf").read_bytes(),
    "three_filters.pdf": lambda: pdf_with(zlib.compress(zlib.compress(spaces(400))), f"/Filter[{'/FlateDecode' * 3}]"),
    "bzip2.docx": lambda: zipped({"word/document.xml": b"<" + b" " * 2**28}, zipfile.ZIP_BZIP2),
}


@pytest.mark.parametrize("name", BOMBS)
@pytest.mark.long(but_every=3)
def test_a_document_that_unpacks_to_too_much_is_refused_even_in_a_folder(tmp_path, name):
    note = saved(tmp_path / "a.html", "<p>A note.")
    saved(tmp_path / name, BOMBS[name]())
    with pytest.raises(UserError, match=rf"{name} cannot be read within 2\d\d MiB and 10 seconds.*as .txt"):
        read(tmp_path)
    assert read(note) == ["A note.\n"]


def test_entities_are_not_multiplied(tmp_path):
    with zipfile.ZipFile(saved(tmp_path / "package", word_file(f"<w:p>{run('Seen &e10;')}</w:p>"))) as word:
        document = word.read("word/document.xml").decode().replace("?>", "?>" + laughs())
    (text,) = read(saved(tmp_path / "a.docx", with_parts(word_file(""), tmp_path, **{"word/document.xml": document})))
    assert text.startswith("Seen") and len(text) < 20


def test_one_process_serves_small_files_and_ends_after_a_large_one():
    def server(content):
        process, _ = sandbox._server(os.getpid())
        assert sandbox.call("builtins:len", content) == str(len(content))
        return process

    assert server(b"a") is server(b"b") is (last := server(bytes(2**21)))
    assert last.poll() is not None and server(b"c").poll() is None


@pytest.mark.long
def test_a_converter_that_never_ends_is_ended():
    with pytest.raises(EOFError):
        sandbox.call("builtins:exec", b"while True: pass")
