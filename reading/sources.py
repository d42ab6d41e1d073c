"""From the arguments of --data to the files that are read, and to the reason for each that is not."""

import glob
import hashlib
import io
import os
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path, PurePath
from typing import Any

from errors import UserError, first_line, import_extra
from reading import archives, documents, folders
from reading.folders import Skipped
from system.checksums import sha256

KINDS = {".txt": "text", ".md": "text", ".jsonl": "json", ".ndjson": "json", ".json": "json"}
KINDS |= {".csv": "table", ".tsv": "table", ".parquet": "parquet"}
KINDS |= {".mbox": "mail", ".eml": "mail"}
KINDS |= {".xlsx": "sheets", ".zip": "zip", **documents.KINDS}
RUN_MARKER, SCORES = "run.json", "scores.jsonl"
SCORED_ANSWERS, HELD_OUT_ANSWERS = "scored-answers.jsonl", "held-out-answers.jsonl"
KNOWLEDGE, REPLIES = "general-answers.jsonl", "rewarded-replies.jsonl"
RUN_FILES = ("summary.json", "metrics.jsonl", "loss.svg", SCORES, SCORED_ANSWERS, HELD_OUT_ANSWERS, KNOWLEDGE, REPLIES)
SAMPLES, REPORT, FLAGS = "samples.jsonl", "report.html", "flags.txt"  # a user's own file of such a name is left alone
SUPERSEDED = "superseded"  # a folder of earlier exports that other runs need
RUN_FOLDERS = ("model", "adapter", "best", "best-adapter", "checkpoints", "tensorboard")
NOT_READ_THEN = "was not read by the release that began this run; a new run may read it"
START = 2**13  # bytes of a file that tell its format
DEMO = "the Python language reference"


@dataclass(frozen=True)
class Source:
    name: str
    kind: str  # one of KINDS' values, "hub" or "demo"
    argument: int = field(default=0, compare=False)  # the place, among those of --data, of the one that names it
    in_folder: bool = field(default=False, compare=False)  # then it is skipped if it turns out to be a scan, or locked
    member: archives.Member | None = None  # if it is in a zip file

    @property
    def file(self) -> str:
        """The file on the disk, which for a member of a zip file is the archive."""
        return self.member.archive if self.member else self.name

    @property
    def identity(self) -> tuple[str, str]:
        """A key that is the same by whatever path the file is named."""
        return os.path.realpath(self.file), self.member.name if self.member else ""

    @property
    def size(self) -> int:
        return self.member.size if self.member else 0 if self.kind in ("hub", "demo") else os.path.getsize(self.name)

    def digest(self) -> str:
        if self.kind == "demo":
            return hashlib.sha256(demo_text().encode()).hexdigest()
        return str(load_dataset(self)._fingerprint) if self.kind == "hub" else sha256(Path(self.file))


def kind_of(path: PurePath) -> str | None:
    return KINDS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def _by_content(path: Path, member: archives.Member | None = None, named: bool = False) -> PurePath:
    """Give a file the suffix of its true format. Only text files are looked into, and named ones of no known kind."""
    if kind_of(path) not in ("text", "json", "html") and (kind_of(path) or not named):
        return path
    with io.BytesIO(archives.start(member, START)) if member else open(path, "rb") as file:
        start = file.read(START)
    with suppress(zlib.error):  # unless it is gzipped
        start = zlib.decompressobj(wbits=31).decompress(start, START)
    return folders.true_name(path, start)


def _to_read(sources: list[Source], skipped: list[str], zips: bool, later: tuple[str, ...] = ()) -> list[Source]:
    """Choose which of one argument's files to read, but none that ends in `later`. A zip file stands for its files."""
    if not zips and any(source.kind != "zip" for source in sources):
        why = f"may repeat the files beside it; {folders.NAME_IT}"
        skipped += [Skipped(source.name, why) for source in sources if source.kind == "zip"]
        sources = [source for source in sources if source.kind != "zip"]
    sources = [each for source in sources for each in (_in_zip(source, skipped) if source.kind == "zip" else [source])]
    kept = []
    for source in sources:
        if source.in_folder and source.name.lower().endswith(later):
            skipped.append(Skipped(source.name, NOT_READ_THEN))
        else:
            kept.append(source)
    paths = [PurePath(source.file, source.member.name.lstrip("/") if source.member else "") for source in kept]
    reasons = folders.beside_the_data({path: source.kind for path, source in zip(paths, kept, strict=True)})
    wanted = []
    for path, source in zip(paths, kept, strict=True):
        why = reasons.get(path) or documents.missing_extra(source.kind) or ""
        if source.in_folder and why:
            skipped.append(
                Skipped(source.name, why.replace("name it", "unpack it and name it") if source.member else why)
            )
        else:
            wanted.append(source)
    return wanted


def _in_zip(archive: Source, skipped: list[str]) -> list[Source]:
    wanted = []
    for member in archives.members(archive.name):
        name, path = f"{archive.name}, {member.name}", _by_content(Path(member.name), member)
        if any(folders.is_litter(part) for part in path.parts if part != ".."):
            skipped.append(Skipped(name, "is hidden; unpack it and name it, to read it"))
        elif (kind := kind_of(path)) and kind != "zip" and member.size:
            wanted.append(Source(name, kind, in_folder=True, member=member))
        else:
            skipped.append(Skipped(name, folders.of_no_known_kind(path.name) if member.size else folders.EMPTY))
    archives.check_members(archive.name, [source.member for source in wanted if source.member])
    return wanted


def find(
    names: Sequence[str], twice: list[str] | None = None, zips: bool = False, choose: Callable[..., Any] = _to_read
) -> tuple[list[Source], list[str]]:
    """Find the sources behind --data, in an order that is the same on every PC, and the files that are skipped.

    A file counts once, and is added to `twice` if it is named again. Among other files, zip files count only with
    `zips`: a folder often has both the archive and what was unpacked from it.
    """
    found: dict[tuple[str, str], Source] = {}
    skipped: list[str] = []
    for argument, name in enumerate(names):
        passed_over: list[str] = []
        sources = choose(_named_by(name, passed_over), passed_over, zips)
        if not sources:
            why = "".join(f"; {each}" for each in folders.explained(passed_over)[:3])
            raise UserError(f"{name} has no {', '.join(KINDS)} file that can be read{why or '; add your files to it'}")
        skipped += passed_over
        for source in sources:
            if source.identity not in found:
                found[source.identity] = replace(source, argument=argument)
            elif twice is not None:
                twice.append(source.name)
    read = {source.name for source in found.values()}  # one argument may name what another passes over
    return list(found.values()), [name for name in dict.fromkeys(skipped) if name not in read]


# A run that began with version 3 of the rules for tokens keeps its files, though a folder may have more for today's.
_LATER: tuple[str, ...] = (".odt", ".odp", ".rtf", ".ipynb", ".srt", ".vtt", ".mbox", ".eml")
_LATER += tuple(f"{suffix}.gz" for suffix in (*_LATER, ".pdf", ".docx", ".pptx", ".epub"))
find_as_in_version_3 = partial(find, choose=partial(_to_read, later=_LATER))


def _named_by(name: str, skipped: list[str]) -> list[Source]:
    path = Path(name).expanduser()
    if name and path.is_file():
        if not path.stat().st_size:
            raise UserError(f"{name} is empty; give a file with text in it")
        if not (kind := kind_of(true := _by_content(path, named=True))) and folders.advice_for(true.name):
            raise UserError(f"{name} {folders.of_no_known_kind(true.name)}")
        return [Source(str(path), kind or "text")]
    if name and path.exists() and not path.is_dir():
        raise UserError(f"{name} is a pipe or a device, which cannot be read twice; save it to a file")
    if matches := name and ([path] if path.is_dir() else sorted(map(Path, glob.glob(str(path), recursive=True)))):
        return [source for match in matches for source in walk(match, skipped)]
    if name.startswith("hf:") or (re.fullmatch(r"[\w-]+/[\w-]+", name) and not path.parent.exists()):
        return [Source(name, "hub")]
    raise UserError(f"there is no file or folder {name!r}; check the path")


def is_run_output(path: Path) -> bool:
    """Tell whether a run wrote this. Its output must not become its data, or it could never resume."""
    names = (RUN_MARKER, SAMPLES, REPORT, FLAGS, SUPERSEDED, *RUN_FILES, *RUN_FOLDERS)
    ours = "|".join([*map(re.escape, names), r"privacy(-earlier-\d+)?\.json"])
    return any(re.fullmatch(ours, p.name) and (p.parent / RUN_MARKER).exists() for p in (path, *path.parents))


def walk(path: Path, skipped: list[str], above: frozenset[Path] = frozenset()) -> Iterator[Source]:
    if is_run_output(path):
        skipped.append(Skipped(path, "was written by a run"))
    elif path.is_dir() and path.resolve() not in above:
        for child in sorted(path.iterdir()):
            if child.name.startswith((".", "~$")):  # other programs' litter
                skipped.append(Skipped(child, folders.HIDDEN))
            else:
                yield from walk(child, skipped, above | {path.resolve()})
    elif not path.is_file():
        skipped.append(Skipped(path, "is a broken or circular link, or a device"))
    elif (kind := kind_of(true := _by_content(path))) and path.stat().st_size:
        yield Source(str(path), kind, in_folder=True)
    else:
        skipped.append(Skipped(path, folders.of_no_known_kind(true.name) if path.stat().st_size else folders.EMPTY))


def demo_text() -> str:
    from pydoc_data.topics import topics

    # Topics repeat each other's paragraphs, which would put validation text into training.
    paragraphs: dict[str, str] = {}
    for name in sorted(topics):
        for paragraph in re.split(r"\n\s*\n", topics[name]):
            paragraphs.setdefault(" ".join(paragraph.split()), paragraph.strip("\n"))
    return "\n\n".join(text for words, text in paragraphs.items() if words)


@cache
def load_dataset(source: Source) -> Any:
    """Load a Hub data set that is named as [hf:]OWNER/NAME[:CONFIG[:SPLIT]]."""
    datasets = import_extra("datasets", f"{source.name} is not a file or folder, and reading it from the Hub")
    name, subset, split, *_ = [*source.name.removeprefix("hf:").split(":"), "", ""]
    try:
        return datasets.load_dataset(name, subset or None, split=split or "train")
    except Exception as error:  # the library has many kinds
        raise UserError(
            f"{source.name} is neither a file nor a Hub data set that loads ({first_line(error)}); "
            "check the path, or write hf:OWNER/NAME:CONFIG:SPLIT"
        ) from None
