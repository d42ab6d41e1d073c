"""Cached tokens as numbered rows: of text, conversations, pairs or a mix. And which of them are held out."""

import math
from collections.abc import Sequence

import numpy as np
from torch.utils.data import Dataset

from errors import UserError
from tokenizing.mixture import MixedRows
from tokenizing.tokens import PAIR, Tokens

VAL_FRACTION, VAL_TOKENS = 0.05, 32_768  # held out by default: the smaller of the two

Row = tuple[np.ndarray, np.ndarray]  # n + 1 tokens, and for each of the last n whether it is a target


class TextRows(Dataset[Row]):
    """One stream of tokens, cut every seq_len. Row i reads stream[iT : iT+T] and predicts the next token of each.

    A model that was trained with BOS first leans on it, and Gemma fails without. So a row cut from the middle of a
    document gets that `opening` too, and takes that much less of the stream. BOS is never a target.
    """

    def __init__(self, stream: np.ndarray, seq_len: int, opening: Sequence[int] = (), end: int | None = None) -> None:
        self.stream, self.seq_len = stream, seq_len
        self.opening = np.array(opening if len(opening) < seq_len else (), dtype=stream.dtype)
        self.unwritten = [token for token in opening if token != end]
        self.stride = stride = seq_len - len(self.opening)
        self.targets = np.full(math.ceil(max(0, len(stream) - 1) / stride), stride, dtype=np.int32)
        self.targets[-1:] = (len(stream) - 2) % stride + 1
        self.lengths = self.targets + len(self.opening)
        for start in range(1, len(stream) if self.unwritten else 0, 2**24):  # in slices: it may be larger than memory
            found = start - 1 + np.flatnonzero(np.isin(stream[start : start + 2**24], self.unwritten))
            np.subtract.at(self.targets, found // stride, 1)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Row:
        ids = self.stream[index * self.stride : (index + 1) * self.stride + 1]
        wanted = ~np.isin(ids[1:], self.unwritten)
        if np.array_equal(ids[: len(self.opening)], self.opening):
            return ids, wanted
        return np.concatenate([self.opening, ids]), np.concatenate([np.zeros(len(self.opening), dtype=bool), wanted])


class ChatRows(Dataset[Row]):
    """One conversation a row, with what the assistant says as the targets. In a private run, one text a row."""

    def __init__(self, tokens: Tokens, chats: np.ndarray) -> None:
        self.tokens, self.starts = tokens, chats["start"]
        self.lengths, self.targets = chats["size"] - 1, chats["targets"]

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Row:
        start, end = self.starts[index], self.starts[index] + self.lengths[index] + 1
        return self.tokens.ids[start:end], self.tokens.is_target[start + 1 : end]


class PairRows(ChatRows):
    """For --dpo: a row is the chosen conversation, and then the rejected one."""

    def __init__(self, tokens: Tokens, chats: np.ndarray) -> None:
        super().__init__(tokens, chats)
        self.cuts, self.keys = chats["cut"], chats["key"]

    def pair(self, index: int) -> tuple[int, Row, Row]:
        (ids, wanted), cut = self[index], self.cuts[index]
        return int(self.keys[index]), (ids[:cut], wanted[: cut - 1]), (ids[cut:], wanted[cut:])


Rows = TextRows | ChatRows | MixedRows
UNEVEN = ChatRows | MixedRows  # rows of any length, which are packed


def chat_rows(tokens: Tokens, chats: np.ndarray) -> ChatRows:
    return (PairRows if chats.dtype == PAIR else ChatRows)(tokens, chats)


def texts_of(rows: Rows, number: int) -> list[Row]:
    """What the model reads of a row: the row itself, or both conversations of a pair."""
    if isinstance(rows, MixedRows):
        rows, number = rows.find(number)
    return list(rows.pair(number)[1:]) if isinstance(rows, PairRows) else [rows[number]]


def longest(rows: Rows) -> int:
    """The most tokens that one row can take in a micro-batch. A pair's shorter half may be padded."""
    if isinstance(rows, MixedRows):
        return max(map(longest, rows.parts))
    if isinstance(rows, PairRows):
        return 2 * int(np.maximum(rows.cuts, rows.lengths + 1 - rows.cuts).max(initial=1))
    return int(rows.lengths.max(initial=1))


def text_rows(tokens: Tokens, seq_len: int, part: slice) -> TextRows:
    return TextRows(tokens.ids[part], seq_len, tokens.info.get("opening", ()), end=int(tokens.ids[-1]))


def all_rows(tokens: Tokens, seq_len: int) -> Rows:
    """Every row of these tokens, in the order of the files."""
    if tokens.parts:
        return mixed(tokens, [all_rows(part, seq_len) for part in tokens.parts])
    return chat_rows(tokens, tokens.chats) if len(tokens.chats) else text_rows(tokens, seq_len, slice(None))


def mixed(tokens: Tokens, parts: Sequence[Rows], weights: Sequence[float] = ()) -> MixedRows:
    rows = MixedRows(parts, [part.info["source"] for part in tokens.parts], tokens.info["names"], weights)
    for name, weight, quota in zip(rows.names, weights, rows.quotas, strict=False):
        if weight and not quota:
            raise UserError(f"--data-weights gives {name} less than one row in an epoch of {len(rows):,}; raise it")
    return rows


def split_rows(
    tokens: Tokens,
    val_tokens: Tokens | None,
    seq_len: int,
    fraction: float | None = None,
    weights: Sequence[float] = (),
    secret: bool = False,
) -> tuple[Rows, Rows]:
    """Training rows and validation rows, which share no token.

    `fraction` and `weights` are --val-fraction and --data-weights, and `secret` is the technique's secret_data.
    """
    if tokens.parts:  # each holds out a part of its own
        trains, vals = zip(
            *(split_rows(part, val_tokens, seq_len, fraction, (), secret) for part in tokens.parts), strict=True
        )
        return mixed(tokens, trains, weights), vals[0] if val_tokens else mixed(tokens, vals)
    total = len(tokens.ids)
    held = min(VAL_FRACTION * total, VAL_TOKENS) if fraction is None else fraction * total
    train: Rows
    val: Rows
    if len(tokens.chats):
        chosen = held_out(fraction, tokens.chats, held, secret) & (held > 0 and val_tokens is None)
        train, val = chat_rows(tokens, tokens.chats[~chosen]), chat_rows(tokens, tokens.chats[chosen])
    else:
        cut = total - (max(2, round(held)) if held and val_tokens is None else 0)
        train, val = (text_rows(tokens, seq_len, part) for part in (slice(max(cut, 0)), slice(cut, None)))
    if val_tokens is not None:
        val = all_rows(val_tokens, seq_len)
    if not len(train):
        what = f" of {tokens.info['files'][0]}" if "files" in tokens.info else ""
        raise UserError(f"no data{what} is left to train on after holding some out; add more, or use --val-fraction 0")
    return train, val


def held_out(fraction: float | None, chats: np.ndarray, tokens: float, secret: bool) -> np.ndarray:
    """Which rows are for validation. A hash of the content decides, so that copies fall on one side."""
    if secret:  # each by itself: one document more must not move another between the sides
        return chats["hash"] / 2**64 < (fraction or VAL_FRACTION)
    ordered = np.sort(chats, order=["hash", "start"])
    last = min(int(np.searchsorted(np.cumsum(ordered["size"]), tokens)), len(chats) - 1)
    return chats["hash"] <= ordered["hash"][last]
