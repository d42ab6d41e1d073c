"""Stretches of a stream of tokens, each a start and a stop, and the stream that they make when they are joined."""

from typing import Any

import numpy as np

Spans = np.ndarray  # of shape (n, 2)


def spans_of(starts: Any = (), stops: Any = ()) -> Spans:
    return np.stack([starts, stops], axis=-1).astype(np.int64).reshape(-1, 2)


def where(chosen: np.ndarray) -> Spans:
    return np.flatnonzero(np.diff(chosen, prepend=False, append=False)).reshape(-1, 2)


def sizes(spans: Spans) -> np.ndarray:
    return spans[:, 1] - spans[:, 0]


def outside(spans: Spans, size: int) -> Spans:
    """Find what the spans leave of a stream of this size. They may overlap, and come in any order."""
    starts, stops = spans[np.argsort(spans[:, 0])].clip(0, size).T
    gaps = spans_of(np.append(0, np.maximum.accumulate(stops)), np.append(starts, size))
    return gaps[sizes(gaps) > 0]


def merged(spans: Spans, size: int) -> Spans:
    return outside(outside(spans, size), size)


def without(spans: Spans, others: Spans, size: int) -> Spans:
    return outside(np.concatenate([outside(spans, size), others]), size)


class Spliced:
    """Some spans of a stream, end to end. It copies only what is sliced, since the stream may be larger than memory."""

    def __init__(self, ids: np.ndarray, spans: Spans) -> None:
        self.ids, self.spans, self.dtype = ids, spans, ids.dtype
        self.offsets = np.append(0, np.cumsum(sizes(spans)))  # where each span begins here, and where the last ends

    def __len__(self) -> int:
        return int(self.offsets[-1])

    def __getitem__(self, part: slice) -> np.ndarray:
        return self.ids[self.origins(np.arange(*part.indices(len(self))))]

    def span_at(self, places: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.offsets, places, "right") - 1

    def origins(self, places: np.ndarray) -> np.ndarray:
        """Tell where these places are in the whole stream."""
        numbers = self.span_at(places)
        return self.spans[numbers, 0] + places - self.offsets[numbers]


Stream = np.ndarray | Spliced
