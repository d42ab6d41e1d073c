"""From cached tokens to micro-batches: the rows, their order, and this rank's part of each step.

Which rows make up step s depends on the data, --seed, --batch-size and s, and on nothing else.
The hardware only decides who computes which of them, and how many at once.
"""

import copy
import heapq
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import technique
from config import Config
from control import Ranks
from errors import UserError
from modeling.probes import Traits
from runtime.shares import Shares, divide
from tokenizing.pairs import PAIR
from tokenizing.tokens import Tokens

VAL_FRACTION, VAL_TOKENS = 0.05, 32_768  # held out by default: the smaller of the two
MAX_PADDING = 0.05  # of a micro-batch of conversations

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


Rows = TextRows | ChatRows


def chat_rows(tokens: Tokens, chats: np.ndarray) -> ChatRows:
    return (PairRows if chats.dtype == PAIR else ChatRows)(tokens, chats)


def longest(rows: Rows) -> int:
    """The most tokens that one row can take in a micro-batch. A pair's shorter half may be padded."""
    if isinstance(rows, PairRows):
        return 2 * int(np.maximum(rows.cuts, rows.lengths + 1 - rows.cuts).max(initial=1))
    return int(rows.lengths.max(initial=1))


def text_rows(tokens: Tokens, seq_len: int, part: slice) -> TextRows:
    return TextRows(tokens.ids[part], seq_len, tokens.info.get("opening", ()), end=int(tokens.ids[-1]))


def all_rows(tokens: Tokens, seq_len: int) -> Rows:
    """In the order of the files."""
    return chat_rows(tokens, tokens.chats) if len(tokens.chats) else text_rows(tokens, seq_len, slice(None))


def make_rows(cfg: Config, tokens: Tokens, val_tokens: Tokens | None) -> tuple[Rows, Rows]:
    """Training rows and validation rows, which share no token."""
    total = len(tokens.ids)
    held = min(VAL_FRACTION * total, VAL_TOKENS) if cfg.val_fraction is None else cfg.val_fraction * total
    train: Rows
    val: Rows
    if len(tokens.chats):
        chosen = hold_out(cfg, tokens.chats, held) & (held > 0 and val_tokens is None)
        train, val = chat_rows(tokens, tokens.chats[~chosen]), chat_rows(tokens, tokens.chats[chosen])
    else:
        cut = total - (max(2, round(held)) if held and val_tokens is None else 0)
        train, val = (text_rows(tokens, cfg.seq_len, part) for part in (slice(max(cut, 0)), slice(cut, None)))
    if val_tokens is not None:
        val = all_rows(val_tokens, cfg.seq_len)
    if not len(train):
        raise UserError("no data is left to train on after holding some out; add more, or use --val-fraction 0")
    return train, val


def hold_out(cfg: Config, chats: np.ndarray, tokens: float) -> np.ndarray:
    """By a hash of the content, so that copies of one conversation fall on one side."""
    if technique.of(cfg).secret_data:  # each by itself: one document more must not move another between the sides
        return chats["hash"] / 2**64 < (cfg.val_fraction or VAL_FRACTION)
    ordered = np.sort(chats, order=["hash", "start"])
    last = min(int(np.searchsorted(np.cumsum(ordered["size"]), tokens)), len(chats) - 1)
    return chats["hash"] <= ordered["hash"][last]


@dataclass(frozen=True)
class Share:
    """One rank's part of one step."""

    step: int
    rows: list[int]
    targets: int  # of all the ranks that average their gradients
    size: int = 0  # rows in the whole step


class StepSampler(DistributedSampler[Share]):
    """Shuffles like its parent, then cuts global batches first and gives the ranks their parts second.

    The parent deals out rows first, and repeats some to even out the ranks: then what a step trains
    on depends on the number of ranks.
    """

    def __init__(
        self, rows: Rows, cfg: Config, shares: Shares, rank: int, done: int = 0, team: Sequence[int] = ()
    ) -> None:
        super().__init__(rows, num_replicas=len(shares.weights), rank=rank, seed=cfg.seed)
        self.rows, self.batch_size, self.shares = rows, cfg.batch_size, shares
        self.team = team or shares.team  # who averages with this rank: normally everyone
        self.steps = range(done + 1, cfg.last_step + 1)

    def __len__(self) -> int:
        return len(self.steps)

    def __iter__(self) -> Iterator[Share]:
        order = None
        for step in self.steps:
            epoch, index = divmod(step - 1, steps_per_epoch(self.rows, self.batch_size))
            if order is None or epoch != self.epoch:
                self.set_epoch(epoch)
                order = epoch_order(self.rows, self.seed, epoch)
            batch = order[index * self.batch_size : (index + 1) * self.batch_size]
            parts = [batch[part] for part in divide(self.rows.lengths[batch].tolist(), self.shares.weights)]
            # Every rank can count the whole batch's targets by itself, with no message.
            targets = sum(int(self.rows.targets[parts[rank]].sum()) for rank in self.team)
            yield Share(step, parts[self.rank].tolist(), targets, len(batch))


def epoch_order(rows: Rows, seed: int, epoch: int) -> np.ndarray:
    # RandomState's numbers are frozen across numpy versions, so an upgrade cannot reorder a run.
    return np.random.RandomState([seed, epoch]).permutation(len(rows))


def rows_of_the_run(rows: Rows, cfg: Config) -> list[int]:
    """Those that any step up to --max-steps has."""
    met, steps = np.zeros(len(rows), dtype=bool), steps_per_epoch(rows, cfg.batch_size)
    for epoch, done in enumerate(range(0, cfg.max_steps, steps)):
        met[epoch_order(rows, cfg.seed, epoch)[: (cfg.max_steps - done) * cfg.batch_size]] = True
        if met.all():
            break
    return list(np.flatnonzero(met).tolist())


def steps_per_epoch(rows: Rows, batch_size: int) -> int:
    return math.ceil(len(rows) / batch_size)


@dataclass(frozen=True)
class MicroBatch:
    inputs: Tensor  # (lines, width) tokens
    positions: Tensor | None  # (lines, width), where a line holds several conversations
    where: Tensor  # the positions that predict a target, counted through all lines
    targets: Tensor
    weight: float = 1.0  # what its summed loss is multiplied by
    last: bool = True  # the step's last, whose backward all-reduces
    bounds: tuple[int, ...] = ()  # with positions: 0, and where each sequence ends, counted through all lines
    objective: Callable[[Any, Tensor], Tensor] | None = None  # of itself and each target's loss, in place of their sum

    def to(self, device: torch.device) -> "MicroBatch":
        tensors: dict[str, Any] = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        pinned = device.type == "cuda"  # then the copy runs beside the computing, and the host does not wait
        return replace(self, **{name: value.to(device, non_blocking=pinned) for name, value in tensors.items()})


def collate(lines: Sequence[Sequence[Row]], width: int = 0, pin: bool = False, packed: bool = False) -> MicroBatch:
    """Lay rows out in lines, padded on the right. With no rows: a micro-batch that adds nothing to any gradient."""
    width = max([width if lines else 2] + [sum(len(wanted) for _, wanted in line) for line in lines])
    inputs, positions, labels = np.zeros((3, max(1, len(lines)), width), dtype=np.int64)
    labels -= 1
    bounds = {0}
    for i, line in enumerate(lines):
        start = 0
        for ids, wanted in line:
            end = start + len(wanted)
            inputs[i, start:end], positions[i, start:end] = ids[:-1], np.arange(len(wanted))
            labels[i, start:end][wanted] = ids[1:][wanted]
            bounds |= {i * width + end, (i + 1) * width}
            start = end
        positions[i, start:] = np.arange(width - start)  # the padding is a sequence of its own
    where = np.flatnonzero(labels >= 0)  # found here, since a mask on the GPU would make the host wait for it

    def tensor(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).pin_memory() if pin else torch.from_numpy(array)

    micro = MicroBatch(tensor(inputs), None, tensor(where), tensor(labels.flat[where]))
    if packed or any(len(line) > 1 for line in lines):
        return replace(micro, positions=tensor(positions), bounds=tuple(sorted(bounds)))
    return micro


def first_fit(lengths: Sequence[int], tokens: int) -> list[list[int]]:
    """Groups of at most so many tokens. Each row, longest first, joins the first group that has room for it."""
    groups: list[list[int]] = []
    room: list[int] = []
    for number, length in enumerate(lengths):
        place = next((i for i, left in enumerate(room) if left >= length), len(room))
        if place == len(room):
            groups.append([])
            room.append(tokens)
        groups[place].append(number)
        room[place] -= length
    return groups


def fill(rows: Sequence[Row], tokens: int) -> list[list[Row]]:
    return [[rows[number] for number in group] for group in first_fit([len(row[1]) for row in rows], tokens)]


def pack(rows: Sequence[Row], limit: int, share_lines: bool) -> list[list[list[Row]]]:
    """Arrange rows, longest first, as micro-batches of lines with little padding.

    Attention costs the square of a line's width, so the most lines that waste little are best.
    """
    lengths = [len(wanted) for _, wanted in rows]
    most = min(len(rows), sum(lengths) // lengths[0] + 1)
    for count in [len(rows), *(range(most, 0, -1) if share_lines else [])]:
        lines: list[list[Row]] = [[] for _ in range(count)]
        loads = [(0, i) for i in range(count)]
        for row, length in zip(rows, lengths, strict=True):
            load, i = loads[0]
            heapq.heapreplace(loads, (load + length, i))
            lines[i].append(row)
        width = max(loads)[0]
        if width > limit:
            break
        if sum(lengths) >= (1 - MAX_PADDING) * width * count:
            return [lines]
    half = len(rows) // 2
    return pack(rows[:half], limit, share_lines) + pack(rows[half:], limit, share_lines)


@dataclass(frozen=True)
class Batch:
    step: int
    micros: list[MicroBatch]
    tokens: int  # that this rank computes
    targets: int  # of all the ranks that average their gradients

    def on(self, device: torch.device, stop: threading.Event) -> Iterator[MicroBatch]:
        """The micro-batches. After a stop request, just an empty one, to meet the others in the all-reduce."""
        for micro in self.micros:
            if stop.is_set():
                yield collate([]).to(device)
                return
            yield micro.to(device)


@dataclass(frozen=True)
class Loader:
    """Turns row numbers into micro-batches."""

    cfg: Config
    ranks: Ranks
    micro_batch_size: int
    traits: Traits
    micro_batch_tokens: int = 0  # if given, conversations fill a micro-batch up to this, however many they are

    def arrange(self, rows: Rows, numbers: Sequence[int]) -> Iterator[list[list[Row]]]:
        """The lines of each micro-batch."""
        numbers = sorted(numbers, key=lambda number: -rows.lengths[number])
        # The memory plan counted on the chunked loss, and whole logits can be many times larger.
        size = self.micro_batch_size if self.traits.plain_head or self.cfg.micro_batch_size else 1
        groups: Iterable[list[Row]]
        if isinstance(rows, ChatRows) and self.micro_batch_tokens and self.traits.plain_head:
            groups = fill([rows[number] for number in numbers], self.micro_batch_tokens)
        else:  # a group at a time, since the validation text may be large
            groups = ([rows[number] for number in numbers[at : at + size]] for at in range(0, len(numbers), size))
        for group in groups:
            if not isinstance(rows, ChatRows):
                yield [[row] for row in group]
            elif self.traits.unmasked:
                yield [group]  # end to end in one line, with no padding
            else:
                yield from pack(group, self.cfg.seq_len, self.traits.packs)

    def micro_batches(self, rows: Rows, numbers: Sequence[int]) -> Iterator[MicroBatch]:
        chats, pin = isinstance(rows, ChatRows), self.ranks.device.type == "cuda"
        width, packed = 0 if chats else self.cfg.seq_len, chats and bool(self.traits.unmasked)
        return (collate(lines, width, pin, packed) for lines in self.arrange(rows, numbers))

    def load(self, rows: Rows, share: Share) -> Batch:
        micros = list(self.micro_batches(rows, share.rows)) or [collate([])]  # a rank with no rows still joins
        # DDP averages over ranks, so ranks / targets turns summed losses into the mean over all targets.
        weight = self.ranks.size / max(1, share.targets)
        micros = [replace(micro, weight=weight, last=micro is micros[-1]) for micro in micros]
        return Batch(share.step, micros, int(rows.lengths[share.rows].sum()), share.targets)

    def batches(self, sampler: StepSampler) -> Iterator[Batch]:
        return a_step_ahead(DataLoader(Steps(sampler.rows, self), sampler=sampler, batch_size=None), self.ranks.device)

    def validation(self, rows: Rows, shares: Shares) -> Iterator[MicroBatch]:
        """This rank's part of the validation rows. Each row goes to exactly one rank."""
        mine = divide(rows.lengths.tolist(), shares.weights)[self.ranks.rank]
        for micro in self.micro_batches(rows, mine):
            if self.ranks.peers.stop.is_set():
                return
            yield micro.to(self.ranks.device)


class Steps(Dataset[Batch]):
    """For a DataLoader. Its index is what StepSampler yields, and its item that share's micro-batches."""

    def __init__(self, rows: Rows, loader: Loader) -> None:
        self.rows, self.loader = rows, loader

    def __getitem__(self, share: Share) -> Batch:
        return self.loader.load(self.rows, share)


def a_step_ahead(steps: DataLoader[Batch], device: torch.device) -> Iterator[Batch]:
    """Load in a thread, not in DataLoader's processes: slicing a memory map needs no more, and it dies with us."""
    sampler: Any = steps.sampler
    shares, batches = getattr(sampler, "shares", None), iter(steps)
    same_gpu = partial(torch.cuda.set_device, device) if device.type == "cuda" else None
    with ThreadPoolExecutor(1, initializer=same_gpu) as thread:
        ready = None
        while True:
            sampler.shares = copy.copy(shares)  # as they are now, so that all ranks see a change at the same step
            following = thread.submit(next, batches, None)
            if ready:
                yield ready
            if not (ready := following.result()):
                return
