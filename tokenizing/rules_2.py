"""Version 2 of the rules for tokens: how files were chosen and read. Only runs that began with it come here.

Such a run keeps its tokens, and is told where today's rules would give others.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from config import ModelSpec
from corpus import Corpus, Document, Source
from reading import aozora, documents, sources
from reading.fields import Chat
from reading.folders import Skipped
from system import console
from tokenizing.chat import ChatEncoder
from tokenizing.replies import ReplyEncoder
from tokenizing.rules_3 import ThirdCorpus
from tokenizing.tokenizer import add_tokens, load_tokenizer

DOCUMENTS, CHARACTERS = 50, 2000  # how much of the data is looked at


def _as_released(found: list[Source], skipped: list[str], zips: bool) -> list[Source]:
    """Choose files as version 2 did: PDFs and the like were skipped in a folder, and read as plain text if named."""
    later = (*documents.MODULES, "mail")
    kept = [source for source in found if not (source.in_folder and source.kind in later)]
    if not zips and any(source.kind != "zip" for source in kept):
        kept = [source for source in kept if source.kind != "zip"]
    skipped += [Skipped(name, sources.NOT_READ_THEN) for name in sorted({s.name for s in set(found) - set(kept)})]
    return [replace(source, kind="text") if source.kind in later else source for source in kept]


find = partial(sources.find, choose=_as_released)


class SecondCorpus(ThirdCorpus):
    version, log_names = 2, set[str]()

    def _without_aozora(self, place: str, start: str, blocks: Iterator[str]) -> Iterator[str]:
        return aozora.clean(place, blocks, self.notes)

    def _read_text(self, path: Path, start: str, blocks: Iterator[str]) -> Iterator[tuple[str, Document]]:
        yield str(path), blocks

    def _log_reader(self, sample: list[Any]) -> None:
        return None

    def _unpacked(self, record: dict[str, Any]) -> dict[str, Any]:
        return record


def _fault(spec: ModelSpec, corpus: Corpus, tokenizer: Any) -> str | None:
    right = tokenizer if spec.trains_tokenizer else load_tokenizer(spec)
    add_tokens(right, spec.add_tokens)
    encoders: list[ChatEncoder] = []
    for _, document in islice(replace(corpus, clean=()).of(corpus.sources[:1]).documents(), DOCUMENTS):
        text = document.messages[-1]["content"] if isinstance(document, Chat) else next(iter(document), "")
        if len({tuple(each.encode(text[:CHARACTERS], add_special_tokens=False)) for each in (tokenizer, right)}) > 1:
            return "splits text unlike the model's own tokenizer files"
        if isinstance(document, Chat):
            encoders = encoders or [kind(tokenizer, spec.seq_len) for kind in (ChatEncoder, ReplyEncoder)]
            then, now = (encoder.rows(document) for encoder in encoders)
            if len(now) > 1 or not np.array_equal(then[0][0], now[0][0]):
                return "lays out replies unlike the prompts that they will follow in use"
    return None


def warn_if_wrong(spec: ModelSpec, corpus: Corpus, tokenizer: Any) -> None:
    with suppress(Exception):  # this is advice, and must never keep a run from going on
        if fault := _fault(spec, corpus, tokenizer):
            console.warn(
                f"the release that began this run {fault}, so the model may answer badly; "
                "the run goes on as it began, and a new run would be right"
            )
