"""The user's files as documents and conversations, streamed. No torch here."""

import glob
import hashlib
import json
import os
from collections import Counter, deque
from collections.abc import Iterator, Sequence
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
    mail,
    passwords,
    records,
    sheets,
)
from reading.change_check import Watch
from reading.decoding import Advance, no_progress
from reading.fields import Chat, Document, Documents
from reading.interpreter import Interpreter
from reading.masking import Masker, Personal, as_text
from reading.sources import Source, demo_text, load_dataset

MAY_BE_PERSONAL = ("text", "json", "table", "sheets", "parquet", "hub", "mail")  # kinds of source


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


@dataclass
class Corpus(Interpreter):
    """Reads the sources, cleans and masks their documents, and keeps what the banner says about them."""

    encodings: set[str] = field(default_factory=set)
    mixes: bool = False  # then one file may have text, and another conversations
    clean: tuple[str, ...] = ()  # as --clean has it
    masks: bool = True  # false with --no-mask
    earlier: Sequence[Source] = ()  # in a mix: files that are read apart, and whose documents these must not repeat
    beside: Sequence[Source] = ()  # all the run's files, since one may repeat a password that another names
    watches: dict[str, Watch] = field(default_factory=dict)  # by file, once there is a digest
    unreadable: dict[Source, str] = field(default_factory=dict)  # a folder's scans and locked files, with the reason
    # The parts of a mix share these three, so that no file is hashed or read again for every later part.
    watched: dict[str, Watch] = field(default_factory=dict)
    hashes: dict[Source, set[bytes]] = field(default_factory=dict)
    known: dict[tuple[Source, ...], passwords.Known] = field(default_factory=dict)
    version: ClassVar[int] = 4  # of the rules for tokens; raise it when the same file would give other tokens
    trims_cells: ClassVar[bool] = True

    def of(self, sources: list[Source], earlier: Sequence[Source] = ()) -> "Corpus":
        """Make a corpus of other files that are read in the same way."""
        seen: dict[str, Any] = {"encodings": set(), "field_names": set(), "notes": Counter(), "unused": set()}
        seen |= {"speakers": Counter(), "exports": {}, "not_prose": Counter(), "unreadable": {}}
        return replace(self, sources=sources, earlier=earlier if "duplicates" in self.clean else (), **seen)

    @property
    def size(self) -> int:
        return sum(source.size for source in self.sources)

    @cached_property
    def digest(self) -> str:
        """A hash of the files' content and of how they are read, but not of their names or dates."""
        every = [*self.earlier, *self.sources, *self._personal_sources]
        files = {source.file for source in every if source.kind not in ("hub", "demo")}
        self.watched |= {name: Watch(Path(name)) for name in files - self.watched.keys()}
        self.watches = {name: self.watched[name] for name in files}
        digests = [(s.kind, self.watches[s.file].digest if s.file in files else s.digest()) for s in every]
        facts: list[Any] = [self.text_field, self.encoding, digests, *["preferences"] * self.preferences]
        facts += [sorted(set(self.clean)), len(self.earlier)] if self.clean else []
        facts += [source.member.name for source in every if source.member] + [self.speaker] * bool(self.speaker)
        facts += [self.masks, len(self.sources)]
        facts += [self.prompts.for_a_teacher, self.prompts.system] if self.prompts else []
        users = dict.fromkeys(users for _, users in self._slack_channels.values() if users and not users.member)
        facts += [source.digest() for source in users]
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()

    @cached_property
    def _slack_channels(self) -> dict[Source, tuple[list[Source], Source | None]]:
        """For each day of Slack's export: all the days of its channel, and the file of users."""
        was_read_as_records = self.version < 3 or (self.text_field and self.version < 4)
        if self.preferences or self.prompts or was_read_as_records:
            return {}
        found = chat_records.slack_channels(self.sources)
        channels = [(days, chat_records.slack_users_file(days[0])) for days in found]
        return {day: channel for channel in channels for day in channel[0]}

    def documents(self, advance: Advance = no_progress) -> Documents:
        """Yield each document, with its place for error messages. Read a text to its end before taking the next."""
        seen: set[bytes] = set()
        apart = self.of(list(self.earlier))  # so that the banner says nothing of them here
        for source in self.earlier:
            if source not in self.hashes:
                own: set[bytes] = set()
                deque(apart.cleaned(source, no_progress, own), maxlen=0)
                self.hashes[source] = own
            seen |= self.hashes[source]
        for counts in (self.notes, self.speakers, self.exports, self.not_prose):
            counts.clear()
        answered = False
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
                yield place, document
        self._check_speaker(answered or self.notes["repeated documents"] + self.notes[cleaning.ONLY_SECRETS] > 0)
        if first is None:
            raise self._nothing_to_learn()

    def _nothing_to_learn(self) -> UserError:
        """Make the error that says why the sources gave no document."""
        name = self.sources[0].name
        if self.unreadable:
            source, reason = next(iter(self.unreadable.items()))
            return documents.Unreadable(source.name, reason)
        if self.notes["rows labelled false"]:
            return UserError(f"every row of {name} is labelled false; add some that are true")
        if self.notes["repeated documents"]:
            return UserError(f"all of {name} repeats an earlier source; leave it out")
        if self.preferences or self.prompts or self.speakers or self.sources[0].kind == "mail":
            why = ", ".join(f"{what}: {count:,}" for what, count in (+self.notes).items()) or "it is empty"
            noun = "pair" if self.preferences else "prompt" if self.prompts else "message"
            return UserError(f"there is no {noun} to learn from in {name} ({why}); add some")
        return UserError(f"there is no text in {name}; give a file with text in it")

    def _check_speaker(self, answered: bool) -> None:
        """Refuse logs that give no conversation, or of which one would be dropped whole."""
        if self.chosen == (chat_logs.PLAIN,) or not self.speakers:
            return
        exports = [export for export in self.exports.values() if export.speakers]
        if not answered:
            raise chat_logs.no_answers(exports[0].file, self.speaker, self.speakers)
        if self.version > 3 and (silent := [export for export in exports if not export.has_speaker]):
            raise chat_logs.no_answers(silent[0].file, self.speaker, silent[0].speakers, others_have=True)

    def has_conversations(self) -> bool | None:
        """Tell whether the first source has conversations, and not plain text. Return None if it has nothing."""
        first = next(self.read(self.sources[0], no_progress), None)
        if first:
            return isinstance(first[1], Chat)
        return True if self.speakers else None

    def cleaned(self, source: Source, advance: Advance, seen: set[bytes]) -> Documents:
        """Yield one source's documents, masked and cleaned. `seen` has the hashes of those that came before."""
        if self.preferences and source.kind in ("text", "mail", "zip", *documents.MODULES):
            raise UserError(f"{source.name} is plain text, but --dpo needs chosen and rejected answers; leave it out")
        if self.prompts and source.kind in ("mail", "zip", *documents.MODULES):
            raise UserError(f"{source.name} is a document, but this run needs prompts; leave it out")
        self.file = source.name
        found: Documents = (
            (place, self._masked(source, self._as_prose(place, each))) for place, each in self.read(source, advance)
        )
        found = cleaning.without_replies_of_secrets(found, self.notes)
        yield from cleaning.without_repeats(found, seen, self.notes) if "duplicates" in self.clean else found
        watch = self.watches.get(source.file)
        if watch and source.member:  # to hash the zip file again for each member would take too long
            watch.confirm_stamp()
        elif watch:
            watch.confirm()

    def _masked(self, source: Source, document: Document) -> Document:
        is_personal = self.masks and isinstance(document, chat_logs.Log | Personal)
        masker = Masker(self.notes, is_personal or "contacts" in self.clean)
        # In a private run, one document more must change no other.
        if is_personal and (self.private or not (self.speaker or source.kind == "mail")):
            text = as_text(document) if isinstance(document, Chat) else "".join(document)
            masker.known = passwords.Known().learn(text)
        elif is_personal:
            masker.known = self._passwords
        return masker.masked(document) if self.masks or masker.personal else document

    @cached_property
    def _personal_sources(self) -> tuple[Source, ...]:
        """The files that may be chat logs or mail. A log is read only with --speaker."""
        kinds = MAY_BE_PERSONAL if self.speaker else ("mail",)
        return tuple(each for each in self.beside or self.sources if self.masks and each.kind in kinds)

    @cached_property
    def _passwords(self) -> passwords.Known:
        """The passwords that any log or mail names. They are read ahead for this, since a repeat may come first."""
        if (sources := self._personal_sources) not in self.known:
            known, scout = passwords.Known(), replace(self.of(list(sources)), whole_logs=True)
            for source in sources:
                for _, text in scout.read(source, no_progress):
                    if not isinstance(text, Personal):
                        break
                    known.learn("".join(text))
            self.known[sources] = known
        return self.known[sources]

    def _as_prose(self, place: str, document: Document) -> Document:
        """Remove Aozora Bunko's notation from a text that has it."""
        if isinstance(document, Chat | Personal) or "no-aozora" in self.clean:
            return document
        blocks = iter(document)
        start = next(blocks, "")
        if "aozora" in self.clean or self._is_surely_aozora(start):
            return self._without_aozora(place, start, chain([start], blocks))
        return chain([start], blocks)

    def _is_surely_aozora(self, start: str) -> bool:
        return aozora.is_surely_a_book(start)

    def _without_aozora(self, place: str, start: str, blocks: Iterator[str]) -> Iterator[str]:
        return map(aozora.with_accents, aozora.clean(place, blocks, self.notes)) if aozora.is_a_book(start) else blocks

    def read(self, source: Source, advance: Advance) -> Documents:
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
                    yield place, document if isinstance(document, Chat | list) else list(document)  # while unpacked
                if unpacked in self.unreadable:
                    self.unreadable[source] = self.unreadable.pop(unpacked)
        elif source.kind in documents.MODULES:
            yield from self._read_document(source)
            advance(source.size)
        elif source.kind in ("hub", "parquet"):
            rows = load_dataset(source) if source.kind == "hub" else parquet_rows(source)
            yield from self.interpret(f"{source.name}, row", enumerate(rows, 1), padded=True)
            advance(source.size)
        elif source.kind == "mail":
            yield from mail.messages(Path(source.name), advance, self.notes, in_context=self.whole_logs)
        elif source.kind == "zip":  # only under the rules of earlier releases; today each member is a source
            yield from archives.texts(Path(source.name), self.encoding, self.encodings, self.notes)
            advance(source.size)
        elif source.kind == "sheets":
            for name, lines in sheets.sheets(Path(source.name)):
                yield from self.read_table(Path(f"{source.name}, sheet {name}"), lines, trim=False)
            advance(source.size)
        else:
            yield from self.read_file(Path(source.name), source.kind, advance)

    def _read_document(self, source: Source) -> Documents:
        try:
            yield source.name, documents.text(Path(source.name), source.kind, self.encoding)
        except documents.Unreadable as error:
            if not source.in_folder:
                raise
            self.unreadable[source] = error.reason

    def how_decoded(self) -> tuple[str, ...]:
        files = [Path(source.name) for source in self.sources if source.kind in ("text", "json", "table")]
        return tuple(decoding.detect(path, self.encoding) for path in files)

    def read_file(self, path: Path, kind: str, advance: Advance) -> Documents:
        encoding = decoding.detect(path, self.encoding)
        self.encodings.add(encoding.removesuffix("-sig"))
        watch = self.watches.get(str(path))
        blocks = decoding.text_blocks(path, encoding, advance, watch.open if watch else open)
        if kind == "json":
            yield from self.interpret(f"{path}, line", records.json_records(path, blocks, self.notes, self.private))
        elif kind == "table":
            yield from self.read_table(path, blocks, self.trims_cells)
        elif self.prompts:
            lines = enumerate(records.lines(path, blocks), 1)
            yield from self.interpret(f"{path}, line", ((n, line.strip()) for n, line in lines if line.strip()))
        elif (start := list(islice(blocks, 2))) and (len(start) > 1 or start[0].strip()):
            yield from self._read_text(path, start[0], chain(start, blocks))
        else:
            self.notes["blank files"] += 1

    def _read_text(self, path: Path, start: str, blocks: Iterator[str]) -> Documents:
        if reader := chat_texts.reader_for(start, month_names=self.version > 3):
            yield from self._read_log(f"{path}, line", reader(records.lines(path, blocks)))
        elif self.version < 4 or not chat_texts.is_another_log(start):
            yield str(path), decoding.without_pictures(blocks)
        elif self.speaker in ((), (chat_logs.PLAIN,)):
            yield str(path), Personal(blocks)
        else:
            raise chat_logs.not_a_log(str(path))
