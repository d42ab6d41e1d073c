"""A file's records as documents: texts, conversations, pairs, or the messages of a chat log."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from errors import UserError
from reading import chat_logs, chat_records, fields, pairs, prompt_records, records, shapes, transcripts
from reading.chat_logs import Export
from reading.fields import Chat, Document, Documents
from reading.masking import Personal
from reading.prompt_records import PromptReader
from reading.sources import Source


def encodable(document: str | Chat) -> Document:
    """Check that the text can be encoded. Here an error can name the line, and in the tokenizer it cannot."""
    fields.as_json(document)
    return document if isinstance(document, Chat) else [document]


def _unpadded(record: shapes.Record) -> shapes.Record:
    return {name: shapes.without_nulls(value) for name, value in record.items()}


@dataclass
class Interpreter:
    """The part of a Corpus that knows what records mean, and keeps what the banner says about them."""

    sources: list[Source]
    text_field: str | None = None
    encoding: str | None = None
    private: bool = False  # then a record may not turn into several documents
    preferences: bool = False  # then every record is a chosen and a rejected answer
    prompts: PromptReader | None = None  # then every record is a prompt, to which the model writes replies
    speaker: tuple[str, ...] = ()  # as --speaker has it
    whole_logs: bool = False  # then a chat log is one text, whoever the speaker is
    file: str = ""  # that is being read
    field_names: set[str] = field(default_factory=set)
    notes: Counter[str] = field(default_factory=Counter)  # what was left out or masked, and how often
    unused: set[str] = field(default_factory=set)  # fields that had something in them
    speakers: Counter[str] = field(default_factory=Counter)  # the messages of chat logs, by who wrote them
    exports: dict[str, Export] = field(default_factory=dict)  # the same, by file or by app
    not_prose: Counter[str] = field(default_factory=Counter)  # documents that hold a conversation which was not read
    known_names: ClassVar[set[str]] = shapes.KNOWN_NAMES  # that give a header away
    log_names: ClassVar[set[str]] = {
        *chat_records.SURE_SPEAKERS,
        *(name for both in transcripts.QUESTIONS for name in both),
    }

    def _read_log(self, where: str, log: list[chat_logs.Said]) -> Documents:
        if self.whole_logs:
            yield where, Personal(["\n".join(said.text for _, said in chat_logs.in_order(log) if not said.left_out)])
        elif log:
            name = log[0].app if log[0].app in chat_logs.MANY_FILES else self.file
            self.exports.setdefault(name, Export(self.file)).add(log, self.chosen)
            for first, conversation in chat_logs.conversations(log, self.chosen, self.speakers, self.notes):
                yield f"{first.where or where} {first.place}", conversation

    @property
    def chosen(self) -> tuple[str, ...]:
        """The speakers whose messages in a log are the answers."""
        return self.speaker

    def read_table(self, path: Path, blocks: Iterator[str], trim: bool) -> Documents:
        known = self.known_names | self.log_names
        if self.text_field:  # one column's name may have a comma
            known |= {records.column_name(self.text_field), *records.column_names(self.text_field)}
        known |= set(prompt_records.NAMES if self.prompts else ())
        return self.interpret(f"{path}, line", records.table_records(path, blocks, known, self.notes, trim))

    def tidied(self, where: str, rows: Iterator[shapes.Numbered], padded: bool) -> Iterator[shapes.Numbered]:
        """Yield a record for each document that is to be learnt, whatever the data set's shape."""
        if padded:
            rows = ((number, _unpadded(record)) for number, record in rows)
        sample, number, rows = shapes.sampled(rows)
        given = self.text_field
        try:
            if sample and not given and shapes.is_a_message_a_row(sample):
                rows = shapes.conversations(rows, sample, self.unused)
            tidier = shapes.Tidier(sample, fields.choose_fields(sample, given) if given and sample else (), self.notes)
            for number, record in rows:
                if (tidy := tidier.tidy(record)) is not None:
                    yield number, tidy
        except (ValueError, TypeError) as error:
            raise UserError(f"{where} {number}: {error}") from None

    def interpret(self, where: str, numbered: records.Records, padded: bool = False) -> Documents:
        """Turn numbered records into documents. `padded` records have nulls for missing keys, as in Parquet."""
        number = 1
        try:
            if self.preferences or self.prompts:
                for number, record in self.as_dicts(where, numbered):
                    if chat := self._prompt_or_pair(_unpadded(record) if padded else record):
                        yield f"{where} {number}", encodable(chat)
                return
            sample, _, numbered = shapes.sampled(numbered)
            if reader := self._log_reader(sample):
                yield from self._read_log(where, chat_records.messages(where, reader, numbered))
                return
            rows = self.tidied(where, ((n, self._unpacked(row)) for n, row in self.as_dicts(where, numbered)), padded)
            sample, number, rows = shapes.sampled(rows)
            if not sample:
                return
            chosen = fields.choose_fields(sample, self.text_field)
            for number, record in rows:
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

    def _prompt_or_pair(self, record: shapes.Record) -> Chat | None:
        if self.prompts:
            return self.prompts.understand(record, self.text_field, self.notes)
        if pair := pairs.understand(self._unpacked(record), self.text_field, self.notes, self.unused):
            self.not_prose.update(transcripts.not_prose(pair))
        return pair

    def _log_reader(self, sample: list[Any]) -> chat_records.Reader | None:
        return chat_records.app_reader(sample, self.chosen) or chat_records.table_reader(
            sample, self.text_field, self.speaker
        )

    def _unpacked(self, record: shapes.Record) -> shapes.Record:
        return transcripts.unpacked(record, records.column_names(self.text_field))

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
                    yield number, value if self.prompts else fields.normalise(value)  # a reward gets the keys as spelt
                except ValueError as error:
                    raise UserError(f"{where} {number}: {error}") from None

    def wrapped_records(self, value: dict[str, Any]) -> list[Any]:
        """Return the records inside an object like {"data": [...]}, or nothing if the object is a record itself."""
        names = records.by_column_name(value)
        lists = [item for item in names.values() if isinstance(item, list) and item and isinstance(item[0], dict)]
        if len(lists) != 1 or records.is_message(lists[0][0]):
            return []
        inner = set(map(records.column_name, lists[0][0]))
        wanted = set(records.column_names(self.text_field)) or self.known_names
        wanted = wanted | set(prompt_records.NAMES if self.prompts else ())
        return lists[0] if inner & wanted and not names.keys() & wanted - set(fields.CHAT_NAMES) else []
