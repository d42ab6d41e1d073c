"""Divide the data between training and validation, so that nothing is on both sides, across all the sources of a mix.

The answer for each part is what it holds out and what it does not train on, which is that and any copies of it. Both
are spans: of rows for conversations, and of tokens for plain text.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tokenizing import cache, held_out_chats, held_out_text
from tokenizing.held_out_chats import ChatCandidates, Duplicates
from tokenizing.held_out_text import BOILERPLATE, TextCandidates
from tokenizing.passages import Passages
from tokenizing.spans import Spans, sizes, spans_of, where
from tokenizing.tokens import VERSION, Tokens

VAL_FRACTION, VAL_TOKENS = 0.05, 32_768  # held out by default: the smaller of the two
FORMULAIC = 4  # if less than 1 / FORMULAIC of a text's budget can be held out, passages are made this much longer
REMEMBERED = 2**24  # tokens; for more, the answer is kept in the cache, since finding it reads them all

Sides = tuple[Spans, Spans]  # what is held out, and what is not trained on


def budget(part: Tokens, fraction: float | None) -> float:
    """Count the tokens to hold out."""
    return min(VAL_FRACTION * len(part.ids), VAL_TOKENS) if fraction is None else fraction * len(part.ids)


def divide(parts: Sequence[Tokens], val_parts: Sequence[Tokens], fraction: float | None, secret: bool) -> list[Sides]:
    def work() -> list[list[list[list[int]]]]:
        found = _beside(parts, val_parts, secret) if val_parts else _from_within(parts, fraction)
        return [[spans.tolist() for spans in sides] for sides in found]

    if not val_parts and fraction == 0:
        return [(spans_of(), spans_of())] * len(parts)
    if not val_parts and secret:  # each by itself: one document more must not move another between the sides
        held_spans = [where(part.chats["hash"] / 2**64 < (fraction or VAL_FRACTION)) for part in parts]
        return [(held, held) for held in held_spans]
    if sum(len(part.ids) for part in parts) > REMEMBERED:
        entries = [[Path(part.info["folder"]).name for part in side] for side in (parts, val_parts)]
        lists = cache.remembered([VERSION, "held out", entries, fraction, secret], work)
    else:
        lists = work()
    return [(_from_list(held), _from_list(gone)) for held, gone in lists]


def _from_list(spans: list[list[int]]) -> Spans:
    return np.array(spans, dtype=np.int64).reshape(-1, 2)


def _by_kind(parts: Sequence[Tokens]) -> tuple[list[Tokens], list[Tokens]]:
    return [part for part in parts if not len(part.chats)], [part for part in parts if len(part.chats)]


def _in_order(parts: Sequence[Tokens], of_texts: Sequence[Sides], of_chats: Sequence[Sides]) -> list[Sides]:
    texts, chats = iter(of_texts), iter(of_chats)
    return [next(chats if len(part.chats) else texts) for part in parts]


def _passage_length(parts: Sequence[Tokens]) -> int:
    return max(parts, key=lambda part: len(part.ids)).info["passage"]


def _from_within(parts: Sequence[Tokens], fraction: float | None) -> list[Sides]:
    """Hold out a part of the training data. If it repeats its phrases too much, as a log does, compare longer ones."""
    sides = _with_passages(parts, fraction, _passage_length(parts))
    texts = [(part, held) for part, (held, _) in zip(parts, sides, strict=True) if not len(part.chats)]
    if FORMULAIC * sum(sizes(held).sum() for _, held in texts) >= sum(budget(part, fraction) for part, _ in texts):
        return sides
    return _with_passages(parts, fraction, FORMULAIC * _passage_length(parts))


def _with_passages(parts: Sequence[Tokens], fraction: float | None, length: int) -> list[Sides]:
    texts, chats = _by_kind(parts)
    pieces = TextCandidates([part.ids for part in texts], [budget(part, fraction) for part in texts], length)
    groups, candidates = [], []
    if chats:
        duplicates = Duplicates(chats)
        every = duplicates.groups()
        groups = [every[own] for own in duplicates.of_rows]
        allowed = np.bincount(every, ~duplicates.is_commonplace) > 0
        candidates = [
            ChatCandidates(part, own, allowed, budget(part, fraction), is_default=fraction is None)
            for part, own in zip(chats, groups, strict=True)
        ]
    end = int(texts[0].ids[-1]) if texts else int(chats[0].ids[-1])
    passages = Passages([*pieces.views, *(each.view for each in candidates)], length, end)
    in_texts, in_chats = (passages.count(part.ids for part in kind) for kind in (texts, chats))
    chosen = [group for each in candidates for group in each.choose(passages, in_texts + in_chats)]
    held_spans = [where(np.isin(own, chosen)) for own in groups]
    of_chats = [(held, held) for held in held_spans]
    return _in_order(parts, pieces.choose(passages, in_texts, in_chats), of_chats)


def _beside(parts: Sequence[Tokens], val_parts: Sequence[Tokens], secret: bool) -> list[Sides]:
    """Find the copies of --val-data in the training data. --val-data itself stays whole, so that runs compare."""
    (texts, chats), (val_texts, val_chats) = _by_kind(parts), _by_kind(val_parts)
    of_texts, of_chats = [spans_of()] * len(texts), [spans_of()] * len(chats)
    if texts and val_texts:
        passages = Passages([part.ids for part in val_texts], _passage_length(texts), int(texts[0].ids[-1]))
        counts, digests = passages.count(part.ids for part in texts), {part.info["digest"] for part in val_texts}
        of_texts = [
            spans_of(0, len(part.ids))
            if part.info["digest"] in digests
            else held_out_text.copies(passages, part.ids, (counts > 0) & (counts <= BOILERPLATE))
            for part in texts
        ]
    if chats and val_chats:
        of_chats = list(map(where, held_out_chats.copies(chats, val_chats, secret)))
    return _in_order(parts, *([(spans_of(), gone) for gone in kind] for kind in (of_texts, of_chats)))
