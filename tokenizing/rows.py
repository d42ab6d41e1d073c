"""Cached tokens as numbered rows: of text, conversations, pairs or a mix. And which of them are held out."""

import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import Dataset

from errors import UserError
from system import console
from tokenizing import held_out, rules_3
from tokenizing.mixture import MixedRows
from tokenizing.row_records import CHAT, PAIR, PROMPT
from tokenizing.spans import Spans, Spliced, Stream, outside, sizes, spans_of
from tokenizing.tokens import Tokens

NEARLY_ALL = 0.9  # --val-data that repeats more than this share of the training data is a copy of it

Row = tuple[np.ndarray, np.ndarray]  # n + 1 tokens, and for each of the last n whether it is a target


class TextRows(Dataset[Row]):
    """One stream of tokens, cut every seq_len. Row i reads stream[iT : iT+T] and predicts the next token of each.

    A model that was trained with BOS first leans on it, and Gemma fails without. So a row cut from the middle of a
    document gets that `opening` too, and takes that much less of the stream. BOS is never a target, and nor is
    the token after a seam, where a part of a document was left out of the stream.
    """

    are_even = True  # all rows but the last have one length; other kinds of rows are packed

    def __init__(self, stream: Stream, seq_len: int, opening: Sequence[int] = (), end: int | None = None) -> None:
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
        self.seams = np.empty(0, dtype=np.int64)
        if isinstance(stream, Spliced):
            ids, starts, stops = stream.ids, stream.spans[1:, 0], stream.spans[:-1, 1]
            between_documents = (ids[stops - 1] == end) & (ids[starts - 1] == end)
            self.seams = stream.offsets[1:-1][~(between_documents | np.isin(ids[starts], self.unwritten))]
            np.subtract.at(self.targets, (self.seams - 1) // stride, 1)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Row:
        start = index * self.stride
        ids = self.stream[start : start + self.stride + 1]
        wanted = ~np.isin(ids[1:], self.unwritten)
        wanted[self.seams[slice(*np.searchsorted(self.seams, [start + 1, start + len(ids)]))] - start - 1] = False
        if np.array_equal(ids[: len(self.opening)], self.opening):
            return ids, wanted
        return np.concatenate([self.opening, ids]), np.concatenate([np.zeros(len(self.opening), dtype=bool), wanted])


class ChatRows(Dataset[Row]):
    """One conversation a row, with what the assistant says as the targets. In a private run, one text a row."""

    are_even = False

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


class Prompt(NamedTuple):
    ids: np.ndarray
    teachers: np.ndarray  # the same prompt with the context that only a teacher sees; it is empty without one
    reply: np.ndarray | None  # the reply in the data, if it is to be learnt
    answer: str | None  # what a reward compares with
    columns: dict[str, Any]

    def with_reply(self, reply: Any, for_the_teacher: bool = False) -> Row:
        ids = np.concatenate([self.teachers if for_the_teacher else self.ids, reply]).astype(np.int64)
        return ids, np.arange(1, len(ids)) >= len(ids) - len(reply)


class PromptRows(ChatRows):
    """Prompts, to which the model writes its own replies. As a row, each has a reply that only marks its end."""

    def __init__(self, tokens: Tokens, chats: np.ndarray) -> None:
        super().__init__(tokens, chats)
        self.chats, self.lengths = chats, chats["cut"] - 1
        self.targets = chats["targets"] // np.where(chats["cut"] < chats["size"], 2, 1)

    def prompt(self, index: int) -> Prompt:
        start, size, _, _, cut, *span = self.chats[index].tolist()
        ids, is_target = self.tokens.ids[start : start + size], self.tokens.is_target[start : start + size]
        answer, columns = json.loads(self.tokens.columns[slice(*span)].tobytes())
        own, has_teacher = int(is_target.argmax()), cut < size
        teachers = ids[cut:][: is_target[cut:].argmax() if has_teacher else 0]
        is_learnt = has_teacher and answer is not None and is_target[own:cut].all()  # not if it has a masked secret
        return Prompt(ids[:own], teachers, ids[own:cut] if is_learnt else None, answer, columns)


class ListedRows(ChatRows):
    """Rows that are made in memory. They count as conversations, or the loader would pad them to --seq-len."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self.rows = rows
        self.lengths = np.array([len(wanted) for _, wanted in rows], dtype=np.int64)
        self.targets = np.array([wanted.sum() for _, wanted in rows], dtype=np.int64)

    def __getitem__(self, index: int) -> Row:
        return self.rows[index]


class StepRows(ListedRows):
    """The rows that an objective has made for one step. Their summed loss is divided by `counted` targets."""

    def __init__(self, rows: Sequence[Row], counted: int | None = None) -> None:
        super().__init__(rows)
        self.counted = int(self.targets.sum()) if counted is None else counted


Rows = TextRows | ChatRows | MixedRows


def parts_of(rows: Rows) -> Sequence[TextRows | ChatRows]:
    """List the parts of a mix. Any other rows are their own only part."""
    return rows.parts if isinstance(rows, MixedRows) else [rows]


def first_reply(wanted: np.ndarray) -> tuple[int, int]:
    """Find where a conversation's first run of targets starts and stops among its tokens."""
    start = 1 + int(wanted.argmax())
    return start, start + int(np.append(wanted[start - 1 :], False).argmin())


def find_row(rows: Rows, number: int) -> tuple[TextRows | ChatRows, int]:
    """Return the part that holds a row, and the row's number in that part."""
    return rows.find(number) if isinstance(rows, MixedRows) else (rows, number)


def prompt_of(rows: Rows, number: int) -> Prompt:
    part, number = find_row(rows, number)
    assert isinstance(part, PromptRows)
    return part.prompt(number)


def texts_of(rows: Rows, number: int) -> list[Row]:
    """List the sequences that the model reads for a row: the row itself, or both conversations of a pair."""
    part, number = find_row(rows, number)
    return list(part.pair(number)[1:]) if isinstance(part, PairRows) else [part[number]]


def longest(rows: Rows) -> int:
    """Count the most tokens that one row can take in a micro-batch."""
    return max(map(_longest_in, parts_of(rows)))


def _longest_in(part: TextRows | ChatRows) -> int:
    if isinstance(part, PairRows):  # the shorter conversation may be padded to the longer one's length
        return 2 * int(np.maximum(part.cuts, part.lengths + 1 - part.cuts).max(initial=1))
    if isinstance(part, PromptRows):  # the teacher's prompt may be the longer one
        return int(np.maximum(part.lengths, part.chats["size"] - part.chats["cut"]).max(initial=1))
    return int(part.lengths.max(initial=1))


def longest_text(tokens: Tokens) -> int:
    """Find the least --seq-len that holds each of these conversations. A pair has two."""
    chats = tokens.chats
    lengths = chats["size"] if chats.dtype == CHAT else np.maximum(chats["cut"], chats["size"] - chats["cut"])
    return int(lengths.max()) - 1


def shortest(rows: Rows) -> int:
    """Estimate the least --seq-len at which replies still fit with their questions. Plain text can be cut anywhere."""
    return max(part.tokens.info.get("shortest", 0) if isinstance(part, ChatRows) else 0 for part in parts_of(rows))


def rows_in(tokens: Tokens, seq_len: int, spans: Spans) -> TextRows | ChatRows:
    """Make rows of these spans of the conversations' rows, or of a text's tokens."""
    if len(tokens.chats):
        kind = {CHAT: ChatRows, PAIR: PairRows, PROMPT: PromptRows}[tokens.chats.dtype]
        return kind(tokens, Spliced(tokens.chats, spans)[:])
    ids, info = tokens.ids, tokens.info
    # Where a document's end is left out, its end token still stands between it and the next one.
    spans = spans[sizes(spans) > 1]
    is_open = (ids[spans[:-1, 1] - 1] != ids[-1]) & (ids[spans[1:, 0] - 1] == ids[-1])
    spans[1:, 0] -= is_open
    stream = ids[slice(*spans[0])] if len(spans) == 1 else Spliced(ids, spans)
    return TextRows(stream, min(seq_len, info.get("seq_len", seq_len)), info.get("opening", ()), end=int(ids[-1]))


def _extent(tokens: Tokens) -> int:
    return len(tokens.chats) or len(tokens.ids)


def all_rows(tokens: Tokens, seq_len: int) -> Rows:
    """Every row of these tokens, in the order of the files."""
    if tokens.parts:
        return mixed(tokens, [all_rows(part, seq_len) for part in tokens.parts])
    return rows_in(tokens, seq_len, spans_of(0, _extent(tokens)))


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
    """Make the training rows and the validation rows, which share no text: see held_out.py.

    `fraction` and `weights` are --val-fraction and --data-weights, and `secret` is the technique's secret_data.
    """
    parts, val_parts = tokens.all_parts, val_tokens.all_parts if val_tokens else ()
    if parts[0].info["version"] > 3 or (secret and not val_parts):
        sides = held_out.divide(parts, val_parts, fraction, secret)
    else:
        held_spans = [rules_3.held_out(part, 0 if val_parts else held_out.budget(part, fraction)) for part in parts]
        sides = [(held, held) for held in held_spans]
    trains, vals = [], []
    for part, (held, gone) in zip(parts, sides, strict=True):
        trains.append(rows_in(part, seq_len, outside(gone, _extent(part))))
        vals.append(rows_in(part, seq_len, held))
        _check(part, held, gone, len(trains[-1]), bool(val_parts))
    train = mixed(tokens, trains, weights) if tokens.parts else trains[0]
    if val_tokens:
        return train, all_rows(val_tokens, seq_len)
    if fraction != 0 and not secret and not any(map(len, vals)):
        console.row(
            "held out", "nothing, as the data is too small or all of it repeats; --val-data gives a validation loss"
        )
    return train, mixed(tokens, vals) if tokens.parts else vals[0]


def _check(part: Tokens, held: Spans, gone: Spans, rows_left: int, has_val_data: bool) -> None:
    name, copies = part.info.get("files", [""])[0], int(sizes(gone).sum() - sizes(held).sum())
    if has_val_data and copies > NEARLY_ALL * _extent(part):
        raise UserError(f"--val-data is a copy of {name or '--data'}, or nearly; give other files, or --val-fraction")
    what = f" of {name}" if name else ""
    if not rows_left:
        raise UserError(f"no data{what} is left to train on after holding some out; add more, or use --val-fraction 0")
    if copies:
        amount = console.plural(copies, "row" if len(part.chats) else "token")
        console.row("left out", f"of training, as the validation data has the same: {amount}{what}")
