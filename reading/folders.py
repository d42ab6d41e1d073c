"""Which files of a folder or a zip file are not the user's data, and what to tell them about each."""

import re
from collections.abc import Iterable
from pathlib import PurePath

from reading import chat_folders

MOST_LISTED = 50  # files with one reason; an export may have thousands of pictures
NAME_IT = "name it, to read it"
HIDDEN, EMPTY = f"is hidden; {NAME_IT}", "is empty"
ABOUT_THE_DATA = re.compile(r"(?i)(readme|licen[cs]e|copying|citation|dataset_infos?)([-_.].*)?|.*\.ipynb")
ADVICE = {  # by suffix
    "doc pages wpd wps jtd hwp fodt": "save it as .docx",
    "ppt pps key": "save it as .pptx",
    "xls xlsm ods numbers": "save it as .xlsx or .csv",
    "mobi azw azw3 fb2": "convert it to .epub",
    "mht mhtml webarchive": "open it in a browser, and save it as .html",
    "ps eps xps djvu": "convert it to .pdf",
    "ass ssa sbv sub smi ttml dfxp lrc": "convert it to .srt",
    "msg pst ost emlx": "export it as .eml or .mbox",
    "vcf ics": "export it as .csv",
    "png jpg jpeg gif webp heic avif tif tiff bmp svg": "a program for OCR could turn it into .txt",
    "mp3 wav m4a ogg opus flac mp4 mov mkv webm": "a program for speech recognition could turn it into .txt",
    "7z rar tar tgz bz2 xz lzh zst zip": "unpack it",
}
# How a file begins gives its format away, even under another name: TextEdit saves RTF, and players take any subtitles.
SIGNATURES = {
    "pdf": r"%PDF-\d",
    "rtf": r"\{\\rtf",
    "vtt": r"WEBVTT\b",
    "sbv": r"\d+:\d\d:\d\d\.\d+,\d+:\d\d:",
    "sub": r"\{\d+}\{\d+}",
    "smi": r"<sami>",
    "ttml": r"(<[?!][^<>]*>\s*)*<tt\s[^<>]*xmlns",
    "doc": r'<\?xml[^<>]*>\s*<\?mso-application progid="Word',
    "srt": r"(\d+\s+)?\d+:\d\d:\d\d[,.]\d+ *-->",
    "ass": r"\[Script Info]",
    "ps": r"%!PS",
    "svg": r"(<[?!][^<>]*>\s*)*<svg\b",
    "ipynb": r'\{\s*("nbformat":|"cells":\s*\[\s*\{[^][]*"cell_type":)',
    "mht": r'([\w-]+:.*\n|[ \t].*\n)*Content-Type: multipart/related;\s+type="text/html',
    "mbox": r"From \S+ .*\d:\d\d.*\r?\n[\w-]+:",
    "eml": r"([\w-]+:.*\n|[ \t].*\n)*(MIME-Version: 1|Content-Transfer-Encoding:)",
    "html": r"(<[?!][^<>]*>\s*)*<html\b|<!doctype html",
}


class Skipped(str):
    """A file's name, which also knows why the file was passed over."""

    reason: str

    def __new__(cls, name: object, reason: str = "") -> "Skipped":
        self = super().__new__(cls, name)
        self.reason = reason
        return self


def is_litter(name: str) -> bool:
    return name.startswith((".", "~$")) or name == "__MACOSX"


def true_name(path: PurePath, start: bytes) -> PurePath:
    """The file's name, with the suffix of the format that its start shows. HTML in a .txt or .md file stays text."""
    text = start.replace(b"\0", b"").decode("ascii", "ignore").lstrip()  # in UTF-16 too, and without a BOM
    found = next((suffix for suffix, signature in SIGNATURES.items() if re.match(signature, text, re.I)), None)
    is_text = not found or (found == "html" and path.name.lower().removesuffix(".gz").endswith((".txt", ".md")))
    return path if is_text else path.with_name(f"{path.name}.{found}")


def advice_for(name: str) -> str | None:
    suffix = PurePath(name.lower().removesuffix(".gz")).suffix[1:]
    return next((advice for suffixes, advice in ADVICE.items() if suffix in suffixes.split()), None)


def of_no_known_kind(name: str) -> str:
    return f"is of a kind that is not read; {advice_for(name) or 'name it, to read it as plain text'}"


def explained(skipped: Iterable[str]) -> list[str]:
    """Write a line for each reason, with the files that were skipped for it."""
    groups: dict[str, list[str]] = {}
    for name in skipped:
        groups.setdefault(getattr(name, "reason", "is not read"), []).append(name)
    lines = []
    for reason, names in groups.items():
        more = f" and {len(names) - MOST_LISTED:,} more" if len(names) > MOST_LISTED else ""
        lines.append(", ".join(names[:MOST_LISTED]) + more + (": each " if names[1:] else " ") + reason)
    return lines


def beside_the_data(kinds: dict[PurePath, str]) -> dict[PurePath, str]:
    """Find the files that only come with a data set or an export, such as a README, and give each one's reason."""
    reasons = chat_folders.without_chats(kinds)
    about = [path for path in kinds if ABOUT_THE_DATA.fullmatch(path.name)]
    others = {kinds[path] for path in kinds.keys() - about - reasons.keys()}
    if others and others <= {"json", "table", "parquet", "sheets"}:  # among notes, a README is one of them
        reasons |= dict.fromkeys(about, f"describes the data beside it; {NAME_IT}")
    return reasons
