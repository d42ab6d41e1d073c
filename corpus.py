"""The user's files as documents and conversations, streamed. No torch here."""

import glob
import hashlib
import json
import os
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any, ClassVar

from errors import UserError, first_line, import_extra
from reading import (
    aozora,
    archives,
    chat_logs,
    chat_records,
    chat_texts,
    cleaning,
    decoding,
    documents,
    fields,
    pairs,
    records,
    shapes,
    sheets,
    transcripts,
)
from reading.change_check import Watch
from reading.fields import Chat
from reading.sources import Source, demo_text, load_dataset

Document = Iterable[str] | Chat  # a text comes in pieces, since one file may be larger than memory
GLANCE = 2**24  # characters of the data that are searched for what the banner hints at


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
    speaker: tuple[str, ...] = ()  # as --speaker has it
    speakers: Counter[str] = field(default_factory=Counter)  # the messages of chat logs, by who wrote them
    not_prose: Counter[str] = field(default_factory=Counter)  # documents that hold JSON or a template's markers
    unreadable: dict[Source, str] = field(default_factory=dict)  # a folder's scans and locked files, with the reason
    has_contacts: bool = False
    # The parts of a mix share these two, so that no file is hashed or read again for every later part.
    watched: dict[str, Watch] = field(default_factory=dict)
    hashes: dict[Source, set[bytes]] = field(default_factory=dict)
    version: ClassVar[int] = 4  # of the rules for tokens; raise it when the same file would give other tokens
    known_names: ClassVar[set[str]] = shapes.KNOWN_NAMES  # that give a header away
    log_names: ClassVar[set[str]] = {
        *chat_records.SURE_SPEAKERS,
        *(name for both in transcripts.QUESTIONS for name in both),
    }
    trims_cells: ClassVar[bool] = True

    def of(self, sources: list[Source], earlier: Sequence[Source] = ()) -> "Corpus":
        """Make a corpus of other files that are read in the same way."""
        seen: dict[str, Any] = {"encodings": set(), "field_names": set(), "notes": Counter(), "unused": set()}
        seen |= {"speakers": Counter(), "not_prose": Counter(), "unreadable": {}, "has_contacts": False}
        earlier = earlier if "duplicates" in self.clean else ()
        return replace(self, sources=sources, earlier=earlier, has_ruby=False, **seen)

    @property
    def size(self) -> int:
        return sum(source.size for source in self.sources)

    @cached_property
    def digest(self) -> str:
        """A hash of the files' content and of how they are read, but not of their names or dates."""
        every = [*self.earlier, *self.sources]
        files = {source.file for source in every if source.kind not in ("hub", "demo")}
        self.watched |= {name: Watch(Path(name)) for name in files - self.watched.keys()}
        self.watches = {name: self.watched[name] for name in files}
        digests = [(s.kind, self.watches[s.file].digest if s.file in files else s.digest()) for s in every]
        facts: list[Any] = [self.text_field, self.encoding, digests, *["preferences"] * self.preferences]
        facts += [sorted(set(self.clean)), len(self.earlier)] if self.clean else []
        facts += [source.member.name for source in every if source.member] + [self.speaker] * bool(self.speaker)
        users = dict.fromkeys(users for _, users in self._slack_channels.values() if users and not users.member)
        facts += [source.digest() for source in users]
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()

    @cached_property
    def _slack_channels(self) -> dict[Source, tuple[list[Source], Source | None]]:
        """For each day of Slack's export: all the days of its channel, and the file of users."""
        if self.preferences or self.text_field or self.version < 3:  # earlier releases read each file as records
            return {}
        found = chat_records.slack_channels(self.sources)
        channels = [(days, chat_records.slack_users_file(days[0])) for days in found]
        return {day: channel for channel in channels for day in channel[0]}

    def documents(self, advance: Callable[[int], None] = lambda count: None) -> Iterator[tuple[str, Document]]:
        """Yield each document, with its place for error messages. Read a text to its end before taking the next."""
        seen: set[bytes] = set()
        apart = self.of(list(self.earlier))  # so that the banner says nothing of them here
        for source in self.earlier:
            if source not in self.hashes:
                own: set[bytes] = set()
                deque(apart.cleaned(source, lambda count: None, own), maxlen=0)
                self.hashes[source] = own
            seen |= self.hashes[source]
        for counts in (self.notes, self.speakers, self.not_prose):
            counts.clear()
        searched, answered = 0, self.speaker == (chat_logs.PLAIN,)
        first: tuple[str, bool] | None = None
        for source in self.sources:
            for number, (place, document) in enumerate(self.cleaned(source, advance, seen)):
                if not first or (self.mixes and not number):
                    first = place, isinstance(document, Chat)
                if isinstance(document, Chat) != first[1]:
                    chat, text = (first[0], place) if first[1] else (place, first[0])
                    fix = "put each kind in a file of its own" if self.mixes else "give this run one kind only"
                    raise UserError(f"{chat} is a conversation but {text} is plain text; {fix}")
                answered |= isinstance(document, chat_logs.Log)
                if searched < GLANCE:
                    document, size = self._search_for_contacts(document)
                    searched += size
                yield place, document
        if self.speakers and not answered and not self.notes["repeated documents"]:
            raise chat_logs.no_answers(self._first_log(), self.speaker, self.speakers)
        if first is None and self.unreadable:
            raise documents.Unreadable(next(iter(self.unreadable)).name, next(iter(self.unreadable.values())))
        if first is None and self.notes["rows labelled false"]:
            raise UserError(f"every row of {self.sources[0].name} is labelled false; add some that are true")
        if first is None and self.notes["repeated documents"]:
            raise UserError(f"all of {self.sources[0].name} repeats an earlier source; leave it out")
        if first is None and self.preferences:
            why = ", ".join(f"{what}: {count:,}" for what, count in (+self.notes).items()) or "it is empty"
            raise UserError(f"there is no pair to learn from in {self.sources[0].name} ({why}); add some")
        if first is None:
            raise UserError(f"there is no text in {self.sources[0].name}; give a file with text in it")

    def _first_log(self) -> str:
        alone = (self.of([source]) for source in self.sources)
        return next(each.sources[0].name for each in alone if each.has_conversations() is not None and each.speakers)

    def has_conversations(self) -> bool | None:
        """Tell whether the first source has conversations, and not plain text. Return None if it has nothing."""
        first = next(self.read(self.sources[0], lambda count: None), None)
        return isinstance(first[1], Chat) if first else True if self.speakers else None

    def _search_for_contacts(self, document: Document) -> tuple[Document, int]:
        """Look for contacts in a document's start. Return it unconsumed, and how many characters were searched."""
        if isinstance(document, Chat):
            self.has_contacts = self.has_contacts or cleaning.has_contacts(document)
            return document, sum(len(message["content"]) for message in document.messages)
        blocks = iter(document)
        start = list(islice(blocks, 1))
        self.has_contacts = self.has_contacts or cleaning.has_contacts("".join(start))
        return chain(start, blocks), sum(map(len, start))

    def cleaned(self, source: Source, advance: Callable[[int], None], seen: set[bytes]) -> cleaning.Documents:
        if self.preferences and source.kind in ("text", "zip", *documents.MODULES):
            raise UserError(f"{source.name} is plain text, but --dpo needs chosen and rejected answers; leave it out")
        found = ((place, self._masked(self.as_prose(place, each))) for place, each in self.read(source, advance))
        yield from cleaning.without_repeats(found, seen, self.notes) if "duplicates" in self.clean else found
        if watch := self.watches.get(source.file):
            watch.confirm_stamp() if source.member else watch.confirm()

    def _masked(self, document: Document) -> Document:
        if "contacts" not in self.clean:
            return document
        if isinstance(document, Chat):
            return cleaning.masked(document, self.notes)
        return cleaning.masked_blocks(document, self.notes)

    def as_prose(self, place: str, document: Document) -> Document:
        if isinstance(document, Chat):
            return document
        start = next(blocks := iter(document), "")
        if "aozora" in self.clean:
            return self._without_aozora(place, start, chain([start], blocks))
        self.has_ruby = self.has_ruby or aozora.is_marked_up(start)
        return chain([start], blocks)

    def _without_aozora(self, place: str, start: str, blocks: Iterator[str]) -> Iterator[str]:
        return map(aozora.with_accents, aozora.clean(place, blocks, self.notes)) if aozora.is_a_book(start) else blocks

    def read(self, source: Source, advance: Callable[[int], None]) -> Iterator[tuple[str, Document]]:
        if source.kind == "demo":
            yield source.name, [demo_text()]
        elif channel := self._slack_channels.get(source):
            if source == channel[0][0]:
                self.encodings.add("utf-8")
                yield from self._read_log("", chat_records.slack_log(*channel))
            advance(source.size)
        elif source.member:
            with archives.extracted(source.member, source.name) as path:
                unpacked = replace(source, name=str(path), member=None)
                for place, document in self.read(unpacked, advance):
                    place = place.replace(str(path), source.name)
                    yield place, document if isinstance(document, Chat) else list(document)  # while it is unpacked
                self.unreadable |= {source: self.unreadable.pop(unpacked)} if unpacked in self.unreadable else {}
        elif source.kind in documents.MODULES:
            yield from self._read_document(source)
            advance(source.size)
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

    def _read_document(self, source: Source) -> Iterator[tuple[str, Document]]:
        try:
            yield source.name, documents.text(Path(source.name), source.kind, self.encoding)
        except documents.Unreadable as error:
            if not source.in_folder:
                raise
            self.unreadable[source] = error.reason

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
            yield from self._read_text(path, start[0], chain(start, blocks))
        else:
            self.notes["blank files"] += 1

    def _read_text(self, path: Path, start: str, blocks: Iterator[str]) -> Iterator[tuple[str, Document]]:
        if reader := chat_texts.reader_for(start):
            yield from self._read_log(f"{path}, line", reader(records.lines(path, blocks)))
        else:
            yield str(path), blocks

    def _read_log(self, where: str, log: list[chat_logs.Said]) -> Iterator[tuple[str, Document]]:
        for first, conversation in chat_logs.conversations(log, self.speaker, self.speakers, self.notes):
            yield f"{first.where or where} {first.place}", encodable(conversation)

    def read_table(self, path: Path, blocks: Iterator[str], trim: bool) -> Iterator[tuple[str, Document]]:
        given = [self.text_field, *self.text_field.split(",")] if self.text_field else []
        known = self.known_names | self.log_names | set(map(records.column_name, given))
        return self.interpret(f"{path}, line", records.table_records(path, blocks, known, self.notes, trim))

    def tidied(self, where: str, rows: Iterator[shapes.Numbered], padded: bool) -> Iterator[shapes.Numbered]:
        """Yield a record for each document that is to be learnt, whatever the data set's shape."""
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
                    if pair := pairs.understand(self._unpacked(record), self.text_field, self.notes, self.unused):
                        self.not_prose.update(transcripts.not_prose(pair))
                        yield f"{where} {number}", encodable(pair)
                return
            first = shapes.first_rows(numbered)
            numbered = chain(first, numbered)
            if reader := self._log_reader([record for _, record in first]):
                yield from self._read_log(where, chat_records.messages(where, reader, numbered))
                return
            rows = self.tidied(where, ((n, self._unpacked(row)) for n, row in self.as_dicts(where, numbered)), padded)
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
                self.not_prose.update(transcripts.not_prose(document))
                self.field_names.add(" + ".join(names))
                self.unused |= shapes.unread(record, names, isinstance(document, Chat))
                yield f"{where} {number}", encodable(document)
        except UnicodeEncodeError:
            raise UserError(f"{where} {number}: half of a surrogate pair, such as \\ud83d; repair it") from None
        except (ValueError, TypeError) as error:
            raise UserError(f"{where} {number}: {error}") from None

    def _log_reader(self, sample: list[Any]) -> chat_records.Reader | None:
        return chat_records.reader_for(sample, self.text_field, self.speaker)

    def _unpacked(self, record: shapes.Record) -> shapes.Record:
        given = self.text_field.split(",") if self.text_field else []
        return transcripts.unpacked(record, list(map(records.column_name, given)))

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
