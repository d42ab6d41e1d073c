"""Mail, from an .eml file or an mbox. A message is the text that its sender wrote, with no headers, quotes or files."""

import codecs
import email.errors
import email.header
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from email.message import Message
from html.parser import HTMLParser
from itertools import chain
from pathlib import Path

from errors import UserError
from reading import decoding
from reading.masking import Personal

NEXT_MESSAGE = re.compile(rb"\n(?=From [^\n]{1,200}\d:\d\d[^\n]{0,20}\d{4})")
HEADERS = ("from", "to", "subject", "date", "message-id", "content-type")
QUOTE = re.compile(r"(?m)(^[^\n]{0,200}(\n.{0,80}wrote)?[:：] *\n+)?(^>.*\n?)+")  # with the line that says whose it is
EARLIER_MAIL = re.compile(
    r"(?mi)^(-{2,20} ?(Original Message|Forwarded message|元のメッセージ)|(From|差出人): .*\n(Sent|送信日時): )"
)
# Mail programs name these encodings, and write the larger ones that Windows has.
READ_AS = decoding.READ_AS | {"iso2022_jp": "iso2022_jp_ext", "iso8859-1": "cp1252", "gb2312": "gb18030"}


def messages(
    path: Path, advance: decoding.Advance, notes: Counter[str], in_context: bool = False
) -> Iterator[tuple[str, Personal]]:
    """Yield each mail's own text, with its place.

    `in_context` is for finding passwords: it adds the subject and the quotes, either of which may ask for one.
    """
    for number, raw in enumerate(_split(decoding.byte_blocks(path, advance)), 1):
        try:
            message = email.message_from_bytes(raw.removeprefix(codecs.BOM_UTF8).lstrip())
            if number == 1 and not any(name in message for name in HEADERS):
                raise UserError(f"{path} does not begin with a mail's headers; if it is plain text, rename it to .txt")
            text = _body(message)
        except (LookupError, ValueError, RecursionError, AssertionError):  # the last is how HTMLParser refuses
            notes["mails that cannot be decoded"] += 1
            continue
        own = QUOTE.sub("", EARLIER_MAIL.split(text, 1)[0]).strip()
        if in_context:
            quoted = "\n".join(re.findall(r"(?m)^>+ ?(.*)", text)[:3])
            yield str(path), Personal([f"{_subject(message)}\n{text}\n{quoted}\n{own[:400]}"])
        elif re.search(r"\b(Spam|Trash)\b", str(message.get("X-Gmail-Labels"))):
            notes["mails in Spam or Trash"] += 1
        elif own:
            notes["quotes of earlier mails"] += own != text.strip()
            yield f"{path}, message {number}", Personal([own])
        else:
            notes["mails with no text of their own"] += 1


def _split(blocks: Iterator[bytes]) -> Iterator[bytes]:
    rest = next(blocks, b"")
    if not rest.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"From "):
        yield b"".join([rest, *blocks])
        return
    pieces: list[bytes] = []  # of the message that the last block has left unfinished
    for block in chain(blocks, [b""]):
        *whole, rest = NEXT_MESSAGE.split(rest + block)
        for end in whole:
            yield b"".join([*pieces, end])
            pieces = []
        pieces.append(rest[:-256])
        rest = rest[-256:]
    yield b"".join([*pieces, rest])


def _subject(message: Message) -> str:
    with suppress(LookupError, ValueError, email.errors.MessageError):
        return str(email.header.make_header(email.header.decode_header(message.get("subject", ""))))
    return ""


def _texts(part: Message) -> Iterator[Message]:
    """Walk through the parts that are shown, and not into attached files or mails."""
    if part.get_content_maintype() == "multipart" and part.is_multipart():
        for inner in part.get_payload():
            yield from _texts(inner) if isinstance(inner, Message) else ()
    elif part.get_content_type() in ("text/plain", "text/html") and part.get_content_disposition() != "attachment":
        yield part


def _body(message: Message) -> str:
    for part in sorted(_texts(message), key=lambda part: part.get_content_subtype() != "plain"):
        if transfer := part["Content-Transfer-Encoding"]:  # with a space after it, base64 would be taken for text
            part.replace_header("Content-Transfer-Encoding", str(transfer).strip())
        encoding, content = codecs.lookup(part.get_content_charset("utf-8")).name, part.get_payload(decode=True)
        assert isinstance(content, bytes)
        text = re.sub("\r\n?", "\n", content.decode(READ_AS.get(encoding, encoding)))
        if part.get_content_subtype() == "html":
            text = _Page(text).text()
        elif str(part.get_param("format")).lower() == "flowed":  # a line that ends in a space goes on in the next
            text = re.sub(r"(?<!\n--) \n(?!>)", "" if str(part.get_param("delsp")).lower() == "yes" else " ", text)
        if text.strip():
            return re.sub("(?m)^>From ", "From ", text)  # as an mbox escapes it
    return ""


class _Page(HTMLParser):
    """The text of a mail that has only HTML, with its quotes marked as in plain text."""

    def __init__(self, page: str) -> None:
        super().__init__()
        self.pieces: list[str] = []
        self.open: Counter[str] = Counter()
        self.feed(page)
        self.close()

    def handle_starttag(self, tag: str, attrs: object) -> None:
        self.open[tag] += 1
        if tag in ("br", "p", "div", "li", "tr", "blockquote", "h1", "h2", "h3"):
            self.pieces.append("\n> " if self.open["blockquote"] else "\n")
        self.pieces += [" "] * (tag in ("td", "th"))

    def handle_endtag(self, tag: str) -> None:
        self.open[tag] = max(0, self.open[tag] - 1)
        if tag in ("p", "div", "blockquote"):
            self.pieces.append("\n> " if self.open["blockquote"] else "\n")

    def handle_data(self, data: str) -> None:
        if not any(self.open[tag] for tag in ("title", "style", "script")):
            self.pieces.append(re.sub(r"\s+", " ", data))

    def text(self) -> str:
        return "\n".join(filter(None, map(str.strip, "".join(self.pieces).split("\n"))))
