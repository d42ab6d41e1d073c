"""Version 3 of the rules for tokens. Only runs that began with it come here, to go on as they began.

It masked and cleaned only what --clean named, and its masks were targets.
"""

import re
from collections.abc import Iterator

from corpus import Corpus, Document
from reading import masking

PHONE = re.compile(masking.phone_pattern(masking.PHONES))


class _ContactMasker(masking.Masker):
    def find(self, text: str) -> Iterator[masking.Secret]:
        return masking.contacts(text, PHONE)

    def mask(self, kind: str, in_a_chat: bool) -> str:
        return f"[{kind}]"


class ThirdCorpus(Corpus):
    version = 3

    def _masked(self, document: Document) -> Document:
        return _ContactMasker(self.notes).masked(document) if "contacts" in self.clean else document

    def _is_surely_aozora(self, start: str) -> bool:
        return False
