"""Which stretches of plain text are for validation, and which must leave the training data because they repeat it."""

from collections.abc import Sequence

import numpy as np

from tokenizing.passages import Passages
from tokenizing.spans import Spans, Spliced, merged, outside, sizes, spans_of, without

PIECES, SHORTEST, LONG_ENOUGH = 8, 16, 256  # the fewest pieces to aim for, and the range of their tokens
MANY = 200  # among at least this many documents, short ones are held out whole
GOLDEN = 0.618034  # its multiples fall evenly between 0 and 1
BOILERPLATE = 10  # a passage that stands in the data more often is no copy of a document, and is always trained on


def _ends(ids: np.ndarray) -> np.ndarray:
    """Find where each document stops. The stream's last token is the one that ends them all."""
    return np.concatenate(
        [at + 1 + np.flatnonzero(ids[at : at + 2**24] == ids[-1]) for at in range(0, len(ids), 2**24)]
    )


def pieces(ids: np.ndarray, tokens: float) -> Spans:
    """Take about so many tokens: a piece of each document, or of evenly spaced ones if the pieces would be too short.

    The first piece is its document's end. The others lie at varying places, so that endings are learnt too.
    But a piece of a short record would be a scrap, and leave a scrap, so among many documents those are taken whole.
    """
    ends = _ends(ids)
    lengths = np.diff(ends, prepend=0)
    ends, lengths = ends[lengths > 2], lengths[lengths > 2]
    due = tokens * lengths / max(1, lengths.sum())
    least = min(tokens, np.clip(tokens / PIECES, SHORTEST, LONG_ENOUGH))
    wanted = np.maximum(due, np.minimum(least, lengths / 3)).clip(2)
    is_whole = (lengths < 3 * SHORTEST) & (len(lengths) >= MANY)
    wanted = np.where(is_whole, lengths, wanted)
    gives = np.diff(np.floor(np.cumsum(due / wanted) + 0.5), prepend=0) > 0
    gives[-1:] |= not gives.any()
    size = np.minimum(wanted.round(), lengths - ~is_whole)[gives]
    stops = ends[gives] - np.floor((lengths[gives] - 1 - size).clip(0) * (GOLDEN * np.arange(len(size)) % 1))
    return merged(spans_of(stops - size, stops), len(ids))


class TextCandidates:
    """The pieces that plain texts may hold out. `wanted` is each text's number of tokens, and `length` a passage's."""

    def __init__(self, texts: Sequence[np.ndarray], wanted: Sequence[float], length: int) -> None:
        self.texts, self.length = texts, length
        self.pieces = [pieces(ids, tokens) for ids, tokens in zip(texts, wanted, strict=True)]
        self.views = self._around(self.pieces)

    def _around(self, held: Sequence[Spans]) -> list[Spliced]:
        """Widen the pieces by a passage on each side, since one that merely overlaps a piece counts too."""
        margin = np.array([-self.length, self.length])
        return [Spliced(ids, merged(own + margin, len(ids))) for ids, own in zip(self.texts, held, strict=True)]

    def _without(self, passages: Passages, unwanted: np.ndarray) -> list[Spans]:
        """Cut passages out of the pieces. The scraps between two cuts go too: they are what an edit has changed."""
        kept = []
        for own, view in zip(self.pieces, self.views, strict=True):
            starts, stops = passages.covered(view, unwanted).T
            cuts = spans_of(view.origins(starts), view.origins(stops - 1) + 1)
            left = without(own, cuts, len(view.ids))
            is_whole = np.isin(left[:, 0], own[:, 0]) & np.isin(left[:, 1], own[:, 1])
            kept.append(left[is_whole | (sizes(left) >= 2 * self.length)])
        return kept

    def choose(self, passages: Passages, in_texts: np.ndarray, in_chats: np.ndarray) -> list[tuple[Spans, Spans]]:
        """For each text: what is held out, and what is not trained on. The counts are of the passages in the data.

        What stands twice goes back to training. Only if that leaves too little, as when every file has a copy, is it
        held out, and then wherever it stands.
        """
        unique = self._without(passages, in_texts + in_chats > 1)
        shared = self._without(passages, (in_texts > BOILERPLATE) | (in_chats > 0))
        held = [
            most if 2 * sizes(few).sum() < sizes(most).sum() else few for few, most in zip(unique, shared, strict=True)
        ]
        if any(own is not few for own, few in zip(held, unique, strict=True)):
            wanted = (passages.count(self._around(held)) > 0) & (in_texts > 1) & (in_texts <= BOILERPLATE)
            gone = [
                merged(np.concatenate([own, copies(passages, ids, wanted & (in_chats == 0))]), len(ids))
                for ids, own in zip(self.texts, held, strict=True)
            ]
            if all(2 * sizes(own).sum() < len(ids) for ids, own in zip(self.texts, gone, strict=True)):
                return list(zip(held, gone, strict=True))
        return [(own, own) for own in unique]


def copies(passages: Passages, ids: np.ndarray, wanted: np.ndarray) -> Spans:
    """Find these passages in a text, with the short gaps between them inside a document, which are a copy's edits."""
    if not len(found := passages.covered(ids, wanted)):
        return found
    gaps, ends = outside(found, len(ids)), _ends(ids)
    is_inside = np.searchsorted(ends, gaps[:, 0]) == np.searchsorted(ends, gaps[:, 1], "right")
    return outside(gaps[~(is_inside & (gaps[:, 0] > 0) & (sizes(gaps) < 2 * passages.length))], len(ids))
