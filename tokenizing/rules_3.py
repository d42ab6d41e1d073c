"""Version 3 of the rules for tokens. Only runs that began with it come here, to go on as they began.

It masked and cleaned only what --clean named, and its masks were targets. Like versions 1 and 2, it cut a conversation
at the row's end, and held data out without looking for copies of it.
"""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from corpus import Corpus, Document, Source
from reading import chat_logs, chat_records, masking
from reading.chat_logs import Log
from reading.fields import Chat
from tokenizing.chat import ChatEncoder, Encoded, sides_of
from tokenizing.long_chats import halves
from tokenizing.spans import Spans, spans_of, where

PHONE = re.compile(masking.phone_pattern(masking.PHONES))


class _ContactMasker(masking.Masker):
    def find(self, text: str) -> Iterator[masking.Secret]:
        return masking.contacts(text, PHONE)

    def mask(self, kind: str, in_a_chat: bool) -> str:
        return f"[{kind}]"


class ThirdCorpus(Corpus):
    version = 3

    @property
    def chosen(self) -> tuple[str, ...]:
        return self.speaker or (chat_logs.PLAIN,)  # a log that it did not know as one was plain text

    def _log_reader(self, sample: list[Any]) -> chat_records.Reader | None:
        if self.text_field:
            return chat_records.table_reader(sample, self.text_field, self.speaker)
        return super()._log_reader(sample)

    def _masked(self, source: Source, document: Document) -> Document:
        return _ContactMasker(self.notes).masked(document) if "contacts" in self.clean else document

    def _is_surely_aozora(self, start: str) -> bool:
        return False


def rows(encoder: ChatEncoder, chat: Chat, one_row: bool) -> Iterator[list[Encoded]]:
    """Cut a conversation at the row's end. A log is halved until its parts fit, and each counts as a conversation."""
    if one_row or chat.rejected:
        yield [encoder.encode(side) for side in sides_of(chat)]
        return
    notes, turns, found = encoder.notes.copy(), chat.messages, encoder.rows(chat)
    middle = len(turns) // 4 * 2
    if not (isinstance(chat, Log) and found[-1][2]):
        parts = []
    else:
        parts = [turns[:middle], turns[middle:]] if len(turns) > 2 else halves(*turns)
    if parts:
        encoder.notes = notes  # that attempt is no row
        yield from (each for part in parts for each in rows(encoder, Log(part), one_row))
    else:
        yield found


def held_out(part: Any, tokens: float) -> Spans:
    """Hold out so many tokens: the end of a text, or the rows with the lowest hashes."""
    chats, total = part.chats, len(part.ids)
    if not tokens:
        return spans_of()
    if not len(chats):
        return spans_of(max(0, total - max(2, round(tokens))), total)
    ordered = np.sort(chats, order=["hash", "start"])
    last = min(int(np.searchsorted(np.cumsum(ordered["size"]), tokens)), len(chats) - 1)
    return where(chats["hash"] <= ordered["hash"][last])
