"""Which rows each rank trains on, and the tensors that they become. It is PyTorch's usual three parts:

    sampler = StepSampler(rows, ...)      a DistributedSampler, which picks this rank's rows of each step
    steps = Steps(rows, loader)           a Dataset, which turns those rows into micro-batches
    DataLoader(steps, sampler=sampler)    one Batch for each step

The rows of step s depend on the data, --seed, --batch-size and s, and on nothing else.
The hardware only decides which rank computes which of them, and how many at once.
"""

import copy
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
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
from tokenizing import packing, prefixes
from tokenizing.mixture import MixedRows
from tokenizing.rows import Row, Rows, StepRows


class StepSampler(DistributedSampler["Share"]):
    """Shuffles the rows, cuts them into global batches, and only then divides each batch between the ranks.

    DistributedSampler itself divides first, and repeats rows to even out the ranks. What a step trains on would then
    depend on the number of ranks.
    """

    def __init__(
        self, rows: Rows, cfg: Config, shares: Shares, rank: int, done: int = 0, team: Sequence[int] = ()
    ) -> None:
        super().__init__(rows, num_replicas=len(shares.weights), rank=rank, seed=cfg.seed)
        self.rows, self.batch_size, self.shares = rows, cfg.batch_size, shares
        self.steps = range(done + 1, cfg.last_step + 1)  # to resume, the number of steps done is all that it needs
        self.team = team or shares.team  # the ranks that average their gradients: normally all

    def __len__(self) -> int:
        return len(self.steps)

    def __iter__(self) -> Iterator["Share"]:
        if isinstance(rows := self.rows, StepRows):  # an objective has just made them, for the next step alone
            yield Share(self.steps[0], self.divided(np.arange(len(rows)))[self.rank], rows.counted, len(rows))
            return
        order = None
        for step in self.steps:
            epoch, index = divmod(step - 1, steps_per_epoch(self.rows, self.batch_size))
            if order is None or epoch != self.epoch:
                self.set_epoch(epoch)
                order = epoch_order(self.rows, self.seed, epoch)
            batch = order[index * self.batch_size : (index + 1) * self.batch_size]
            parts = self.divided(batch)
            # Every rank has the same shuffle, so it can count the others' targets without asking them.
            targets = sum(int(self.rows.targets[parts[rank]].sum()) for rank in self.team)
            yield Share(step, parts[self.rank], targets, len(batch))

    def divided(self, batch: np.ndarray) -> list[list[int]]:
        """Give each rank its rows of a global batch. A faster card has a larger weight, and gets more tokens."""
        # With several teams, the division decides what each one learns, so it must not depend on a speed-up.
        if self.shares.by_prefix and len(self.team) == self.num_replicas:
            return prefixes.by_rank(self.rows, batch.tolist(), self.shares.weights)
        return [batch[part].tolist() for part in divide(self.rows.lengths[batch].tolist(), self.shares.weights)]


def steps_per_epoch(rows: Rows, batch_size: int) -> int:
    return math.ceil(len(rows) / batch_size)


def epoch_order(rows: Rows, seed: int, epoch: int) -> np.ndarray:
    if isinstance(rows, MixedRows):
        return rows.order(seed, epoch)
    # RandomState's numbers are frozen across numpy versions, so an upgrade cannot reorder a run.
    return np.random.RandomState([seed, epoch]).permutation(len(rows))


@dataclass(frozen=True)
class Share:
    """One rank's part of one step. The sampler yields it, and it is the data set's index."""

    step: int
    rows: list[int]
    targets: int  # the tokens to predict, on all the ranks that average their gradients
    size: int = 0  # the rows of the global batch


class Steps(Dataset["Batch"]):
    def __init__(self, rows: Rows, loader: "Loader") -> None:
        self.rows, self.loader = rows, loader

    def __getitem__(self, share: Share) -> "Batch":
        return self.loader.load(self.rows, share)


@dataclass(frozen=True)
class Loader:
    """Turns row numbers into micro-batches, each of which is small enough for this rank's memory."""

    cfg: Config
    ranks: Ranks
    micro_batch_size: int
    traits: Traits
    micro_batch_tokens: int = 0  # if given, a micro-batch takes as many conversations as fit in this many tokens
    _: KW_ONLY  # an objective sets the rest
    annotate: Callable[["MicroBatch", list[Row]], "MicroBatch"] | None = None  # adds its loss, and what that needs
    mean_over_rows: bool = False  # whether a step's loss is divided by its rows, and not by its targets
    only: Sequence[int] | None = None  # the rows that `validation` goes through, if not all

    def batches(self, sampler: StepSampler) -> Iterator["Batch"]:
        # batch_size=None turns off the DataLoader's own batching, since an item is a whole step already.
        return a_step_ahead(DataLoader(Steps(sampler.rows, self), sampler=sampler, batch_size=None), self.ranks.device)

    def load(self, rows: Rows, share: Share) -> "Batch":
        micros = list(self.micro_batches(rows, share.rows)) or [collate([])]  # a rank with no rows still all-reduces
        # DDP averages over ranks, so ranks / targets turns summed losses into the mean over all targets.
        weight = self.ranks.size / max(1, share.size if self.mean_over_rows else share.targets)
        micros = [replace(micro, weight=weight, last=micro is micros[-1]) for micro in micros]
        repeated = sum(micro.shared.repeated for micro in micros if micro.shared)
        return Batch(share.step, micros, int(rows.lengths[share.rows].sum()) - repeated, share.targets)

    def micro_batches(self, rows: Rows, numbers: Sequence[int]) -> Iterator["MicroBatch"]:
        chats = not rows.are_even
        width, packed = 0 if chats else self.cfg.seq_len, chats and bool(self.traits.unmasked)
        for lines in self.arrange(rows, numbers):
            yield self.finished(collate(lines, width, packed), [row for line in lines for row in line])

    def arrange(self, rows: Rows, numbers: Sequence[int]) -> Iterator[list[list[Row]]]:
        """Group the rows into micro-batches. Each is a list of lines, and a line holds one row or several."""
        numbers = sorted(numbers, key=lambda number: -rows.lengths[number])
        size, tokens = self.micro_batch_size, self.micro_batch_tokens
        if not self.traits.plain_head:  # it needs its whole logits, which the memory plan has not counted
            size, tokens = size if self.cfg.micro_batch_size else 1, 0
        groups: Iterable[list[list[int]]]
        if rows.are_even:  # text has rows of one length, so each gets a line
            groups = ([[number] for number in numbers[at : at + size]] for at in range(0, len(numbers), size))
        elif self.traits.shares_prefixes:  # conversations that begin alike compute that part once
            groups = ([line] for line in self.by_prefix(rows, numbers))
        elif self.traits.unmasked:  # conversations are packed end to end in one line
            groups = ([line] for line in packing.packed(rows, numbers, size, tokens))
        else:
            width = self.cfg.seq_len if self.traits.packs else 0
            groups = packing.padded(rows, numbers, size, tokens, self.ranks.device.type == "cuda", width)
        return ([[rows[number] for number in line] for line in lines] for lines in groups)

    def by_prefix(self, rows: Rows, numbers: Sequence[int]) -> Iterator[list[int]]:
        return prefixes.by_micro_batch(rows, numbers, self.micro_batch_size, self.micro_batch_tokens)

    def finished(self, micro: "MicroBatch", rows: list[Row]) -> "MicroBatch":
        """Add what the objective needs, and pin the memory so that the GPU can copy from it while it computes."""
        micro = self.annotate(micro, rows) if self.annotate else micro
        if self.traits.shares_prefixes and micro.bounds:
            micro = prefixes.without_repeats(micro, always=self.traits.compiled)  # two layouts would compile twice
        return micro.pinned() if self.ranks.device.type == "cuda" else micro

    def validation(self, rows: Rows, shares: Shares) -> Iterator["MicroBatch"]:
        """Yield this rank's part of the validation rows. Each row goes to exactly one rank."""
        numbers = np.arange(len(rows)) if self.only is None else np.array(self.only, dtype=np.int64)
        mine = numbers[divide(rows.lengths[numbers].tolist(), shares.weights)[self.ranks.rank]].tolist()
        for micro in self.micro_batches(rows, mine):
            if self.ranks.peers.stop.is_set():
                return
            yield micro.to(self.ranks.device)


def collate(lines: Sequence[Sequence[Row]], width: int = 0, packed: bool = False) -> "MicroBatch":
    """Stack lines into tensors, padded on the right. With no lines, the micro-batch adds nothing to any gradient."""
    width = max([width if lines else 2] + [sum(len(is_target) for _, is_target in line) for line in lines])
    inputs = np.zeros((max(1, len(lines)), width), dtype=np.int64)
    labels = np.full_like(inputs, -1)
    for i, line in enumerate(lines):
        end = 0
        for ids, is_target in line:
            start, end = end, end + len(is_target)
            inputs[i, start:end] = ids[:-1]
            labels[i, start:end][is_target] = ids[1:][is_target]  # each token predicts the next one
    where = np.flatnonzero(labels >= 0)  # found here, since a mask on the GPU would make the host wait for it
    micro = MicroBatch(torch.from_numpy(inputs), None, torch.from_numpy(where), torch.from_numpy(labels.flat[where]))
    if packed or any(len(line) > 1 for line in lines):
        positions, bounds = packing.positions_and_bounds(lines, width)
        micro = replace(micro, positions=torch.from_numpy(positions), bounds=bounds)
    return micro


@dataclass(frozen=True)
class Batch:
    """One rank's micro-batches of one step."""

    step: int
    micros: list["MicroBatch"]
    tokens: int  # that this rank computes
    targets: int  # on all the ranks that average their gradients

    def on(self, device: torch.device, stop: threading.Event) -> Iterator["MicroBatch"]:
        """Yield them on the device. After Ctrl-C, yield only an empty one, to meet the others in the all-reduce."""
        for micro in self.micros:
            if stop.is_set():
                yield collate([]).to(device)
                return
            yield micro.to(device)


@dataclass(frozen=True)
class MicroBatch:
    """What one forward pass takes."""

    inputs: Tensor  # (lines, width) token ids
    positions: Tensor | None  # (lines, width) position ids, if conversations are packed
    where: Tensor  # the places in inputs.flatten() that predict a target
    targets: Tensor  # the token that each of those places should predict
    weight: float = 1.0  # what its summed loss is multiplied by
    last: bool = True  # whether it is the step's last, whose backward all-reduces
    bounds: tuple[int, ...] = ()  # if packed: 0, and where each conversation ends in inputs.flatten()
    _: KW_ONLY  # plain training needs none of the rest
    loss: Callable[[Any, Head], Tensor] | None = None  # an objective's, in place of the summed cross-entropy
    shared: prefixes.Merged | None = None  # if the rows' common prefixes are in `inputs` only once
    cache: Any = None  # while the model answers a prompt: transformers' KV cache of the tokens before `inputs`
    mask: Tensor | None = None  # with a cache: which of those tokens and of `inputs` are not padding
    copied: tuple[Tensor, Tensor] | None = None  # `inputs` before and after `to`, for an embedding that stays in RAM

    def to(self, device: torch.device) -> "MicroBatch":
        pinned = device.type == "cuda"  # then the host does not wait for the copy
        moved: dict[str, Any] = {name: value.to(device, non_blocking=pinned) for name, value in self.tensors().items()}
        moved["copied"] = (self.inputs, moved["inputs"]) if self.inputs.is_cpu else self.copied
        return replace(self, **moved)

    def pinned(self) -> "MicroBatch":
        copies: dict[str, Any] = {name: value.pin_memory() for name, value in self.tensors().items()}
        return replace(self, **copies)

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    @property
    def host_inputs(self) -> Tensor | None:
        """The host's copy of `inputs`, unless they have been replaced or changed on the GPU since."""
        unchanged = self.copied and self.copied[1] is self.inputs and not self.inputs._version
        return self.copied[0] if self.copied and unchanged else None


def a_step_ahead(steps: DataLoader[Batch], device: torch.device) -> Iterator[Batch]:
    """Prefetch the next step in a thread. Slicing a memory map is too little work for DataLoader's processes."""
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
