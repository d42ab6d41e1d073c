"""Which files of a folder or a zip file are not the user's data, and what to tell them about each."""

import re
from collections.abc import Iterable
from pathlib import PurePath

from reading import chat_folders

MOST_LISTED = 50  # files with one reason; an export may have thousands of pictures
NAME_IT = "name it, to read it"
HIDDEN, EMPTY = f"is hidden; {NAME_IT}", "is empty"
ABOUT_THE_DATA = re.compile(r"(?i)(readme|licen[cs]e|copying|citation|dataset_infos?)([-_.].*)?")
ADVICE = {  # by suffix
    "doc odt rtf pages": "save it as .docx",
    "ppt odp key": "save it as .pptx",
    "xls xlsm ods numbers": "save it as .xlsx or .csv",
    "mobi azw azw3": "convert it to .epub",
    "mht mhtml webarchive": "save it as .html",
    "png jpg jpeg gif webp heic tif tiff bmp": "a program for OCR could turn it into .txt",
    "mp3 wav m4a ogg opus flac mp4 mov mkv webm": "a program for speech recognition could turn it into .txt",
    "7z rar tar tgz bz2 xz lzh zst zip": "unpack it",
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


def advice_for(name: str) -> str | None:
    suffix = PurePath(name.lower()).suffix[1:]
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
