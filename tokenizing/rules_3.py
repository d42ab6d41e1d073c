"""Version 3 of the rules for tokens. Only runs that began with it come here, to go on as they began.

It masked and cleaned only what --clean named, and its masks were targets.
"""

import re
from collections.abc import Iterator
from typing import Any

from corpus import Corpus, Document, Source
from reading import chat_logs, chat_records, masking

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
