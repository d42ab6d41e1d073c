"""The user's files as documents and conversations, streamed. No torch here."""

import glob
import hashlib
import json
import os
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any, ClassVar

from errors import UserError, first_line, import_extra
from reading import aozora, archives, decoding, duplicates, fields, pairs, records, shapes, sheets
from reading.fields import Chat
from reading.watching import Watch
from runtime import storage

KINDS = {".txt": "text", ".md": "text", ".jsonl": "json", ".ndjson": "json", ".json": "json"}
KINDS |= {".csv": "table", ".tsv": "table", ".parquet": "parquet"}
KINDS |= {".xlsx": "sheets", ".zip": "zip"}
RUN_MARKER, SCORES = "run.json", "scores.jsonl"
RUN_FILES = ("summary.json", "metrics.jsonl", "loss.svg", SCORES)
RUN_FOLDERS = ("model", "adapter", "best", "best-adapter", "checkpoints", "tensorboard")
DEMO = "the Python language reference"
Document = Iterable[str] | Chat  # a text comes in pieces, since one file may be larger than memory


@dataclass(frozen=True)
class Source:
    name: str
    kind: str  # one of KINDS' values, "hub" or "demo"
    argument: int = field(default=0, compare=False)  # the place, among those of --data, of the one that names it

    @property
    def size(self) -> int:
        return 0 if self.kind in ("hub", "demo") else os.path.getsize(self.name)

    def digest(self) -> str:
        if self.kind == "demo":
            return hashlib.sha256(demo_text().encode()).hexdigest()
        return str(load_dataset(self)._fingerprint) if self.kind == "hub" else storage.sha256(Path(self.name))


def kind_of(path: Path) -> str | None:
    return KINDS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def find(names: Sequence[str], twice: list[str] | None = None, zips: bool = False) -> tuple[list[Source], list[str]]:
    """The sources behind --data, in an order that is the same on every PC, and what was passed over.

    A file counts once, and is added to `twice` if it is named again. Among other files, zip files count only with
    `zips`: a folder often has both the archive and what was unpacked from it.
    """
    found: dict[str, Source] = {}
    skipped: list[str] = []
    for argument, name in enumerate(names):
        path = Path(name).expanduser()
        if name and path.is_file():
            if not path.stat().st_size:
                raise UserError(f"{name} is empty; give a file with text in it")
            sources = [Source(str(path), kind_of(path) or "text")]
        elif name and path.exists() and not path.is_dir():
            raise UserError(f"{name} is a pipe or a device, which cannot be read twice; save it to a file")
        elif matches := name and ([path] if path.is_dir() else sorted(map(Path, glob.glob(str(path), recursive=True)))):
            sources = [source for match in matches for source in walk(match, skipped)]
            if not zips and (others := [source for source in sources if source.kind != "zip"]):
                skipped += [source.name for source in sources if source.kind == "zip"]
                sources = others
            if not sources:
                raise UserError(f"{name} has no {', '.join(KINDS)} file with text in it; name your files themselves")
        elif name.startswith("hf:") or (re.fullmatch(r"[\w-]+/[\w-]+", name) and not path.parent.exists()):
            sources = [Source(name, "hub")]
        else:
            raise UserError(f"there is no file or folder {name!r}; check the path")
        for source in sources:
            if (real := os.path.realpath(source.name)) not in found:
                found[real] = replace(source, argument=argument)
            elif twice is not None:
                twice.append(source.name)
    return list(found.values()), list(dict.fromkeys(skipped))


def is_run_output(path: Path) -> bool:
    """A run's output must not become its data, or it could never resume."""
    ours = "|".join([*map(re.escape, (RUN_MARKER, *RUN_FILES, *RUN_FOLDERS)), r"privacy(-earlier-\d+)?\.json"])
    return any(re.fullmatch(ours, p.name) and (p.parent / RUN_MARKER).exists() for p in (path, *path.parents))


def walk(path: Path, skipped: list[str], above: frozenset[Path] = frozenset()) -> Iterator[Source]:
    if is_run_output(path):
        skipped.append(str(path))
    elif path.is_dir() and path.resolve() not in above:
        for child in sorted(path.iterdir()):
            if child.name.startswith((".", "~$")):  # other programs' litter
                skipped.append(str(child))
            else:
                yield from walk(child, skipped, above | {path.resolve()})
    elif path.is_file() and (kind := kind_of(path)) and path.stat().st_size:
        yield Source(str(path), kind)
    else:
        skipped.append(str(path))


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
    """A Hub data set, as [hf:]OWNER/NAME[:CONFIG[:SPLIT]]."""
    datasets = import_extra("datasets", f"{source.name} is not a file or folder, and reading it from the Hub")
    name, subset, split, *_ = [*source.name.removeprefix("hf:").split(":"), "", ""]
    try:
        return datasets.load_dataset(name, subset or None, split=split or "train")
    except Exception as error:  # the library has many kinds
        raise UserError(
            f"{source.name} is neither a file nor a Hub data set that loads ({first_line(error)}); "
            "check the path, or write hf:OWNER/NAME:CONFIG:SPLIT"
        ) from None


def parquet_rows(source: Source) -> Iterator[Any]:
    datasets = import_extra("datasets", f"reading {source.name}")
    path, size = Path(source.name), 0
    try:
        # Few rows at once, since a string that is stored once may stand in all of them.
        for row in datasets.IterableDataset.from_parquet(glob.escape(os.path.abspath(path)), batch_size=32):
            decoding.check_unpacked(path, size := size + len(str(row)), source.size, "export it as JSON Lines")
            yield row
    except (ValueError, OSError) as error:
        raise UserError(f"cannot read {source.name} as Parquet ({first_line(error)}); export it again") from None


def encodable(document: str | Chat) -> Document:
    """Raises UnicodeEncodeError here, where the line is known, and not in the tokenizer."""
    fields.as_json(document)
    return document if isinstance(document, Chat) else [document]


@dataclass
class Corpus:
    """Reads the sources, and keeps what the banner says about them."""

    sources: list[Source]
    text_field: str | None = None
    encoding: str | None = None
    private: bool = False  # then a record may not turn into several documents
    encodings: set[str] = field(default_factory=set)
    field_names: set[str] = field(default_factory=set)
    notes: Counter[str] = field(default_factory=Counter)  # what was left out, and how often
    unused: set[str] = field(default_factory=set)  # fields that had something in them
    preferences: bool = False  # then every record is a chosen and a rejected answer
    mixes: bool = False  # then one file may have text, and another conversations
    clean: tuple[str, ...] = ()  # as --clean has it
    earlier: Sequence[Source] = ()  # in a mix: files that are read apart, and whose documents these must not repeat
    has_ruby: bool = False  # it looks like Aozora Bunko's notation
    watches: dict[str, Watch] = field(default_factory=dict)  # by file, once there is a digest
    known_names: ClassVar[set[str]] = shapes.KNOWN_NAMES  # that give a header away
    trims_cells: ClassVar[bool] = True

    def of(self, sources: list[Source], earlier: Sequence[Source] = ()) -> "Corpus":
        """Other files, read in the same way."""
        seen: dict[str, Any] = {"encodings": set(), "field_names": set(), "notes": Counter(), "unused": set()}
        earlier = earlier if "duplicates" in self.clean else ()
        return replace(self, sources=sources, earlier=earlier, has_ruby=False, **seen)

    @property
    def size(self) -> int:
        return sum(source.size for source in self.sources)

    @cached_property
    def digest(self) -> str:
        """Of the content and of how it is read, not of names or dates."""
        every = [*self.earlier, *self.sources]
        self.watches = {source.name: Watch(Path(source.name)) for source in every if source.kind not in ("hub", "demo")}
        digests = [(s.kind, self.watches[s.name].digest if s.name in self.watches else s.digest()) for s in every]
        facts: list[Any] = [self.text_field, self.encoding, digests, *["preferences"] * self.preferences]
        facts += [sorted(set(self.clean)), len(self.earlier)] if self.clean else []
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()

    def documents(self, advance: Callable[[int], None] = lambda count: None) -> Iterator[tuple[str, Document]]:
        """Each document, with its place for error messages. Read a text to its end before taking the next."""
        seen: set[bytes] = set()
        apart = self.of([])  # so that the banner says nothing of them here
        for source in self.earlier:
            deque(apart.cleaned(source, lambda count: None, seen), maxlen=0)
        self.notes.clear()
        first: tuple[str, bool] | None = None
        for source in self.sources:
            for number, (place, document) in enumerate(self.cleaned(source, advance, seen)):
                if not first or (self.mixes and not number):
                    first = place, isinstance(document, Chat)
                if isinstance(document, Chat) != first[1]:
                    chat, text = (first[0], place) if first[1] else (place, first[0])
                    fix = "put each kind in a file of its own" if self.mixes else "give this run one kind only"
                    raise UserError(f"{chat} is a conversation but {text} is plain text; {fix}")
                yield place, document
        if first is None and self.notes["rows labelled false"]:
            raise UserError(f"every row of {self.sources[0].name} is labelled false; add some that are true")
        if first is None and self.notes["repeated documents"]:
            raise UserError(f"all of {self.sources[0].name} repeats an earlier source; leave it out")
        if first is None and self.preferences:
            why = ", ".join(f"{what}: {count:,}" for what, count in (+self.notes).items()) or "it is empty"
            raise UserError(f"there is no pair to learn from in {self.sources[0].name} ({why}); add some")
        if first is None:
            raise UserError(f"there is no text in {self.sources[0].name}; give a file with text in it")

    def cleaned(self, source: Source, advance: Callable[[int], None], seen: set[bytes]) -> duplicates.Documents:
        if self.preferences and source.kind in ("text", "zip"):
            raise UserError(f"{source.name} is plain text, but --dpo needs chosen and rejected answers; leave it out")
        documents = ((place, self.as_prose(place, document)) for place, document in self.read(source, advance))
        yield from duplicates.dropped(documents, seen, self.notes) if "duplicates" in self.clean else documents
        if source.name in self.watches:
            self.watches[source.name].confirm()

    def as_prose(self, place: str, document: Document) -> Document:
        if isinstance(document, Chat):
            return document
        if "aozora" in self.clean:
            return aozora.clean(place, document, self.notes)
        start = next(blocks := iter(document), "")
        self.has_ruby = self.has_ruby or aozora.is_marked_up(start)
        return chain([start], blocks)

    def read(self, source: Source, advance: Callable[[int], None]) -> Iterator[tuple[str, Document]]:
        if source.kind == "demo":
            yield source.name, [demo_text()]
        elif source.kind in ("hub", "parquet"):
            rows = load_dataset(source) if source.kind == "hub" else parquet_rows(source)
            yield from self.interpret(f"{source.name}, row", enumerate(rows, 1), padded=True)
            advance(source.size)
        elif source.kind == "zip":
            yield from archives.texts(Path(source.name), self.encoding, self.encodings, self.notes)
            advance(source.size)
        elif source.kind == "sheets":
            for name, lines in sheets.sheets(Path(source.name)):
                yield from self.read_table(Path(f"{source.name}, sheet {name}"), lines, trim=False)
            advance(source.size)
        else:
            yield from self.read_file(Path(source.name), source.kind, advance)

    def how_decoded(self) -> tuple[str, ...]:
        files = [Path(source.name) for source in self.sources if source.kind in ("text", "json", "table")]
        return tuple(decoding.detect(path, self.encoding) for path in files)

    def read_file(self, path: Path, kind: str, advance: Callable[[int], None]) -> Iterator[tuple[str, Document]]:
        encoding = decoding.detect(path, self.encoding)
        self.encodings.add(encoding.removesuffix("-sig"))
        watch = self.watches.get(str(path))
        blocks = decoding.text_blocks(path, encoding, advance, watch.open if watch else open)
        if kind == "json":
            yield from self.interpret(f"{path}, line", records.json_records(path, blocks, self.notes, self.private))
        elif kind == "table":
            yield from self.read_table(path, blocks, self.trims_cells)
        elif (start := list(islice(blocks, 2))) and (len(start) > 1 or start[0].strip()):
            yield str(path), chain(start, blocks)
        else:
            self.notes["blank files"] += 1

    def read_table(self, path: Path, blocks: Iterator[str], trim: bool) -> Iterator[tuple[str, Document]]:
        given = [self.text_field, *self.text_field.split(",")] if self.text_field else []
        known = self.known_names | set(map(records.column_name, given))
        return self.interpret(f"{path}, line", records.table_records(path, blocks, known, self.notes, trim))

    def tidied(self, where: str, rows: Iterator[shapes.Numbered], padded: bool) -> Iterator[shapes.Numbered]:
        """Whatever the data set's shape, a record for each document that is to be learnt."""
        if padded:
            rows = ((n, {name: shapes.without_nulls(value) for name, value in row.items()}) for n, row in rows)
        first = shapes.first_rows(rows)
        sample, rows = [record for _, record in first], chain(first, rows)
        number, given = first[0][0] if first else 1, self.text_field or ""
        try:
            if sample and not given and shapes.is_a_message_a_row(sample):
                rows = shapes.conversations(rows, sample, self.unused)
            tidier = shapes.Tidier(sample, fields.choose_fields(sample, given) if given and sample else (), self.notes)
            for number, record in rows:
                if (tidy := tidier.tidy(record)) is not None:
                    yield number, tidy
        except (ValueError, TypeError) as error:
            raise UserError(f"{where} {number}: {error}") from None

    def interpret(self, where: str, numbered: records.Records, padded: bool = False) -> Iterator[tuple[str, Document]]:
        number = 1
        try:
            if self.preferences:
                for number, record in self.as_dicts(where, numbered):
                    record = {name: shapes.without_nulls(value) for name, value in record.items()} if padded else record
                    if pair := pairs.understand(record, self.text_field, self.notes, self.unused):
                        yield f"{where} {number}", encodable(pair)
                return
            rows = self.tidied(where, self.as_dicts(where, numbered), padded)
            sample = shapes.first_rows(rows)
            if not sample:
                return
            number = sample[0][0]
            chosen = fields.choose_fields([record for _, record in sample], self.text_field)
            for number, record in chain(sample, rows):
                names = chosen if self.text_field else fields.chat_fields(record) or chosen
                document = fields.understand(record, names)
                if document is None:
                    self.notes["null or blank texts"] += 1
                    continue
                self.field_names.add(" + ".join(names))
                self.unused |= shapes.unread(record, names, isinstance(document, Chat))
                yield f"{where} {number}", encodable(document)
        except UnicodeEncodeError:
            raise UserError(f"{where} {number}: half of a surrogate pair, such as \\ud83d; repair it") from None
        except (ValueError, TypeError) as error:
            raise UserError(f"{where} {number}: {error}") from None

    def as_dicts(self, where: str, numbered: records.Records) -> Iterator[tuple[int, dict[str, Any]]]:
        """Bring bare strings, bare conversations and {"data": [records]} into the one shape."""
        for number, value in numbered:
            if value is None:
                self.notes["null or blank texts"] += 1
            elif isinstance(value, str | list):
                yield number, {"text" if isinstance(value, str) else "messages": value}
            elif not isinstance(value, dict):
                raise UserError(f'{where} {number}: {value!r} is not a record; write one like {{"text": "..."}}')
            elif inner := self.wrapped_records(value):
                if self.private:
                    raise records.several_documents(f"{where} {number}")
                yield from self.as_dicts(where, ((number, item) for item in inner))
            else:
                try:
                    yield number, fields.normalise(value)
                except ValueError as error:
                    raise UserError(f"{where} {number}: {error}") from None

    def wrapped_records(self, value: dict[str, Any]) -> list[Any]:
        names = {records.column_name(key): item for key, item in value.items()}
        lists = [item for item in names.values() if isinstance(item, list) and item and isinstance(item[0], dict)]
        if len(lists) != 1 or records.is_message(lists[0][0]):
            return []
        inner = set(map(records.column_name, lists[0][0]))
        wanted = set(map(records.column_name, self.text_field.split(","))) if self.text_field else self.known_names
        return lists[0] if inner & wanted and not names.keys() & wanted - set(fields.CHAT_NAMES) else []
