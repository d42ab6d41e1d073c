"""From rows to micro-batches: the rows' order, and this rank's part of each step.

Which rows make up step s depends on the data, --seed, --batch-size and s, and on nothing else.
The hardware only decides who computes which of them, and how many at once.
"""

import copy
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from config import Config
from control import Ranks
from modeling.head import Head
from modeling.probes import Traits
from system.shares import Shares, divide
from tokenizing import padding, prefixes
from tokenizing.mixture import MixedRows
from tokenizing.rows import UNEVEN, Row, Rows

MASKED_WIDTH = 1024  # of a line that conversations share under a mask, whose cost is the square of this
SORTED_AT_ONCE = 1024  # rows, in the search for shared prefixes; the validation data may be large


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
        # Workers that train apart learn from the rows that they get, so those must not depend on a saving.
        self.by_prefix = shares.by_prefix and len(self.team) == self.num_replicas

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
            parts = self.divided(batch)
            # Every rank can count the whole batch's targets by itself, with no message.
            targets = sum(int(self.rows.targets[parts[rank]].sum()) for rank in self.team)
            yield Share(step, parts[self.rank], targets, len(batch))

    def divided(self, batch: np.ndarray) -> list[list[int]]:
        """Each rank's rows."""
        if self.by_prefix:
            overlaps = prefixes.Overlaps(self.rows, batch.tolist())
            return overlaps.numbered(overlaps.by_rank(self.shares.weights))
        return [batch[part].tolist() for part in divide(self.rows.lengths[batch].tolist(), self.shares.weights)]


def epoch_order(rows: Rows, seed: int, epoch: int) -> np.ndarray:
    if isinstance(rows, MixedRows):
        return rows.order(seed, epoch)
    # RandomState's numbers are frozen across numpy versions, so an upgrade cannot reorder a run.
    return np.random.RandomState([seed, epoch]).permutation(len(rows))


def rows_of_the_run(rows: Rows, cfg: Config, after: int = 0) -> list[int]:
    """The numbers of the rows that any step has, from the one after `after` up to --max-steps."""
    met, steps = np.zeros(len(rows), dtype=bool), steps_per_epoch(rows, cfg.batch_size)
    for epoch in range(after // steps, math.ceil(cfg.max_steps / steps)):
        first, last = (max(0, step - epoch * steps) * cfg.batch_size for step in (after, cfg.max_steps))
        met[epoch_order(rows, cfg.seed, epoch)[first:last]] = True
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
    _: KW_ONLY
    loss: Callable[[Any, Head], Tensor] | None = None  # an objective's, in place of the summed cross-entropy
    copied: tuple[Tensor, Tensor] | None = None  # `inputs` on the host and as they came onto the card
    cache: Any = None  # while the model answers a prompt: transformers' KV cache of the tokens before `inputs`
    mask: Tensor | None = None  # with a cache: which of those tokens and of `inputs` are not padding
    shared: prefixes.Merged | None = None  # if the rows' common prefixes are in `inputs` only once

    @property
    def host_inputs(self) -> Tensor | None:
        """The host's copy of `inputs`, unless they have been replaced or changed on the card since."""
        unchanged = self.copied and self.copied[1] is self.inputs and not self.inputs._version
        return self.copied[0] if self.copied and unchanged else None

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def pinned(self) -> "MicroBatch":
        copies: dict[str, Any] = {name: value.pin_memory() for name, value in self.tensors().items()}
        return replace(self, **copies)

    def to(self, device: torch.device) -> "MicroBatch":
        pinned = device.type == "cuda"  # then the copy runs beside the computing, and the host does not wait
        moved: dict[str, Any] = {name: value.to(device, non_blocking=pinned) for name, value in self.tensors().items()}
        moved["copied"] = (self.inputs, moved["inputs"]) if self.inputs.is_cpu else self.copied
        return replace(self, **moved)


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
    tensor = torch.from_numpy
    micro = MicroBatch(tensor(inputs), None, tensor(where), tensor(labels.flat[where]))
    if packed or any(len(line) > 1 for line in lines):
        micro = replace(micro, positions=tensor(positions), bounds=tuple(sorted(bounds)))
    return micro.pinned() if pin else micro


def _merged(micro: MicroBatch, always: bool) -> MicroBatch:
    """A line of conversations with each prefix once. The targets keep their order, and several may have one place."""
    merged = prefixes.merge(micro.inputs[0].numpy(), micro.bounds)
    if micro.positions is None or not (always or len(merged.moved) >= prefixes.WORTH_IT * len(merged.kept)):
        return micro
    inputs, positions = micro.inputs[:, merged.kept], micro.positions[:, merged.kept]
    where = torch.from_numpy(merged.moved)[micro.where]
    return replace(micro, inputs=inputs, positions=positions, where=where, bounds=merged.bounds, shared=merged)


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
    _: KW_ONLY  # an objective sets the rest
    annotate: Callable[[MicroBatch, list[Row]], MicroBatch] | None = None  # adds its loss, and what that needs
    mean_over_rows: bool = False  # whether a step's loss is divided by its rows, and not by its targets
    only: Sequence[int] | None = None  # the rows that `validation` goes through, if not all

    def by_prefix(self, rows: Rows, numbers: Sequence[int]) -> Iterator[list[int]]:
        """The rows of each micro-batch, with those that begin alike together."""
        for at in range(0, len(numbers), SORTED_AT_ONCE):
            overlaps = prefixes.Overlaps(rows, numbers[at : at + SORTED_AT_ONCE])
            yield from overlaps.numbered(overlaps.by_micro_batch(self.micro_batch_tokens, self.micro_batch_size))

    def arrange(self, rows: Rows, numbers: Sequence[int]) -> Iterator[list[list[Row]]]:
        """The lines of each micro-batch."""
        numbers = sorted(numbers, key=lambda number: -rows.lengths[number])
        # The memory plan counted on the chunked loss, and whole logits can be many times larger.
        size = self.micro_batch_size if self.traits.plain_head or self.cfg.micro_batch_size else 1
        tokens = self.micro_batch_tokens if self.traits.plain_head else 0
        lengths, by_size = rows.lengths[numbers].tolist(), range(0, len(numbers), size)
        if not isinstance(rows, UNEVEN):  # text: a line for each row, all of one length
            for first in by_size:
                yield [[rows[number]] for number in numbers[first : first + size]]
        elif self.traits.shares_prefixes:
            for group in self.by_prefix(rows, numbers):
                yield [[rows[number] for number in group]]
        elif self.traits.unmasked:  # conversations end to end in one line, with no padding
            places = list(range(len(numbers)))
            for group in padding.first_fit(lengths, tokens) if tokens else [places[at : at + size] for at in by_size]:
                yield [[rows[numbers[place]] for place in group]]
        else:
            width = min(self.cfg.seq_len, MASKED_WIDTH) if self.traits.packs else 0
            for lines in padding.micro_batches(lengths, size, tokens, self.ranks.device.type == "cuda", width):
                yield [[rows[numbers[place]] for place in line] for line in lines]

    def micro_batches(self, rows: Rows, numbers: Sequence[int]) -> Iterator[MicroBatch]:
        chats = isinstance(rows, UNEVEN)
        width, packed = 0 if chats else self.cfg.seq_len, chats and bool(self.traits.unmasked)
        for lines in self.arrange(rows, numbers):
            yield self.finished(collate(lines, width, packed=packed), [row for line in lines for row in line])

    def finished(self, micro: MicroBatch, rows: list[Row]) -> MicroBatch:
        """The micro-batch with the objective's additions, in memory that a card can copy from by itself."""
        micro = self.annotate(micro, rows) if self.annotate else micro
        if self.traits.shares_prefixes and micro.bounds:
            micro = _merged(micro, always=self.traits.compiled)  # two layouts would need two compiled graphs
        return micro.pinned() if self.ranks.device.type == "cuda" else micro

    def load(self, rows: Rows, share: Share) -> Batch:
        micros = list(self.micro_batches(rows, share.rows)) or [collate([])]  # a rank with no rows still joins
        # DDP averages over ranks, so ranks / targets turns summed losses into the mean over all targets.
        weight = self.ranks.size / max(1, share.size if self.mean_over_rows else share.targets)
        micros = [replace(micro, weight=weight, last=micro is micros[-1]) for micro in micros]
        repeated = sum(len(micro.shared.moved) - len(micro.shared.kept) for micro in micros if micro.shared)
        return Batch(share.step, micros, int(rows.lengths[share.rows].sum()) - repeated, share.targets)

    def batches(self, sampler: StepSampler) -> Iterator[Batch]:
        return a_step_ahead(DataLoader(Steps(sampler.rows, self), sampler=sampler, batch_size=None), self.ranks.device)

    def validation(self, rows: Rows, shares: Shares) -> Iterator[MicroBatch]:
        """This rank's part of the validation rows. Each row goes to exactly one rank."""
        numbers = np.arange(len(rows)) if self.only is None else np.array(self.only, dtype=np.int64)
        mine = numbers[divide(rows.lengths[numbers].tolist(), shares.weights)[self.ranks.rank]].tolist()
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
