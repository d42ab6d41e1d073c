"""What sharding and pipelines share: loading, clipping, evaluating and saving a model that is in pieces.

No rank ever has the whole model. Each begins with one of placeholders, and reads its own pieces from the files. New
weights are drawn by rank 0, into a file of its own, and sent.
"""

import mmap
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import checkpoint
import optim
from config import Config
from control import Ranks
from data import MicroBatch, collate
from errors import UserError
from job import Job
from modeling import architecture, building, built_in, four_bits, loading, parts, probe_weights, probes
from system import hardware, memory
from technique import Plain


class Technique(Plain):
    whole_model = whole_state = all_reduces_each_step = False
    replaces: tuple[str, ...] = ("build", "wrap", "clip", "val_loss")  # they take the model to be whole


class Source:
    """Holds a model of placeholders, `lm`, and fills in the weights that this rank needs."""

    def __init__(self, job: Job) -> None:
        self.cfg, self.config, self.ranks, self.derived = job.cfg, job.architecture, job.ranks, job.derived
        self.dtype = building.weight_dtype(job.cfg, job.ranks.device, job.dtype)
        self.base: loading.Pretrained | None = None
        self.whole: Any = None  # with --from-scratch, rank 0's model with all of the new weights
        self._mapping: mmap.mmap | None = None  # the file that holds `whole`
        if job.cfg.from_scratch:
            bare = loading.placeholder_model(job.cfg, self.config, self.dtype, job.derived)
            self.whole = self.draw() if self.ranks.rank == 0 else None
        else:
            with self.ranks.peers.one_per_pc_first():  # the first may have to download it
                self.base = loading.Pretrained(job.cfg, self.config, self.dtype, job.derived, bool(job.cfg.quantize))
            bare = self.base.lm
        if architecture.sets_tower_aside(job.cfg, self.config, job.derived):
            parts.drop_towers(bare)
        self.bare, self.originals = parts.placeholder_copy(bare), dict(bare.named_parameters())  # without adapters
        if self.base:
            self.lm = building.adapt_placeholders(job.cfg, self.base)
        else:
            self.lm = building.adapt(job.cfg, bare, job.derived)
        self.traits = probes.Traits(**self.ranks.peers.from_rank_0(lambda: vars(self.examine())))

    def draw(self) -> Any:
        """Initialize new weights as one process would, but in a mapped file that the kernel can drop from memory."""
        blank = building.meta_model(self.cfg, self.config, torch.float32, self.derived)
        count = sum(p.numel() for _, p in blank.named_parameters(remove_duplicate=False))  # ties come afterwards
        with tempfile.NamedTemporaryFile(dir=self.cfg.folder) as file:
            file.truncate(4 * count)
            self._mapping = mmap.mmap(file.fileno(), 0)
        free = torch.frombuffer(self._mapping, dtype=torch.float32)

        def place(weight: Tensor) -> Tensor:
            nonlocal free
            taken, free = free[: weight.numel()], free[weight.numel() :]
            return taken.view_as(weight).copy_(weight) if taken.numel() == weight.numel() else weight

        torch.manual_seed(self.cfg.seed)
        lm = loading.built_with(self.cfg, self.config, torch.float32, place, self.derived)
        return built_in.rescaled(self.cfg, lm)

    def with_probe_weights(self, dtype: torch.dtype) -> AbstractContextManager[Any]:
        return probe_weights.given_to(parts.placeholder_copy(self.bare), dtype)

    def examine(self) -> probes.Traits:
        with self.with_probe_weights(torch.float32) as lm:
            stack, cpu = parts.blocks(lm), torch.device("cpu")
            traits = probes.examine(self.cfg.model, lm, cpu, self.derived.shares_prefixes)
            reached = probes.reached(lm(input_ids=probes.some_ids(lm, cpu), use_cache=False).logits)
        if not len(stack) or any(p.requires_grad and id(p) not in reached for p in stack.parameters()):
            raise UserError(
                f"{self.cfg.model} cannot be split: it is not a stack of blocks that use all their weights for every "
                "batch; use --shard optimizer or --lora"
            )
        return traits

    def fill(self, params: list[Tensor], own: Callable[[Tensor], bool] = lambda p: True) -> None:
        """Give values to those of `params` that are this rank's own. All ranks must pass the same `params`."""
        if self.base:
            return self.base.fill(filter(own, params), self.ranks.device)
        asked = set(params)
        blanks = {name: p for name, p in named_tensors(self.lm).items() if p in asked}
        drawn = named_tensors(self.whole) if self.whole else {}
        for name, value in checkpoint.broadcast(lambda: ((n, drawn[n].detach()) for n in blanks), self.ranks):
            if name not in blanks or value.shape != blanks[name].shape:
                raise UserError(f"rank {self.ranks.rank} has a different model than rank 0; copy the same files to it")
            if own(p := blanks[name]):
                p.data = value.to(self.ranks.device, p.dtype, copy=True)
            if self._mapping:  # the file keeps the numbers, so rank 0 need not hold the whole model beside its part
                self._mapping.madvise(mmap.MADV_DONTNEED)

    def close(self) -> None:
        four_bits.unpack_experts_in_forward(self.lm, self.cfg.activation_checkpointing)
        self.whole = self.base = self._mapping = None
        memory.give_back_host_memory()


def named_tensors(lm: nn.Module) -> dict[str, Tensor]:
    return dict(chain(lm.named_parameters(), lm.named_buffers()))


def global_norm(grads: list[Tensor], ranks: Ranks, order: float = 2.0) -> Tensor:
    """The norm of all the ranks' gradients together. Each piece must be given on one rank only."""
    norms = optim.norms([grad for grad in grads if grad.numel()], order) or [torch.zeros(())]
    total = torch.stack(norms).double().square().sum().to(ranks.device)  # wide, so that the cut cannot change it
    dist.all_reduce(total, group=ranks.gradients)
    return total.sqrt().float()


def clip(cfg: Config, model: nn.Module, counted: Iterable[Tensor], ranks: Ranks) -> Tensor:
    norm = global_norm([p.grad for p in counted if p.grad is not None], ranks)
    if cfg.grad_clip:
        torch.nn.utils.clip_grads_with_norm_(model.parameters(), cfg.grad_clip, norm)
    return norm


def share_overflow(model: nn.Module, scaler: torch.amp.GradScaler, ranks: Ranks) -> None:
    """A scaler sees only its own rank's gradients. Show all of them any overflow, so that the scales stay equal."""
    if scaler.is_enabled():
        grads = [p.grad for p in model.parameters() if p.grad is not None and p.numel()]
        zero_or_nan = 0 * global_norm(grads, ranks, torch.inf)
        grads[0] += zero_or_nan.to(grads[0].device)


@torch.no_grad()
def val_loss(job: Job, model: nn.Module, micros: Iterator[MicroBatch], loss: Callable[[MicroBatch], Any]) -> float:
    """The validation loss of a split model. Every forward needs all ranks, so one with no rows runs empty ones."""
    model.eval()
    total = 0.0
    try:
        while any(job.ranks.exchange([(micro := next(micros, None)) is not None])[0]):
            with hardware.autocast(job.ranks.device, job.dtype):
                total += float(loss(micro or collate([]).to(job.ranks.device)))
    finally:
        model.train()
    return sum(job.ranks.exchange([total])[0]) / int(job.val.targets.sum())


def collect(pieces: Iterable[tuple[str, Tensor]], ranks: Ranks) -> Iterator[tuple[str, Tensor]]:
    """Send the tensors to rank 0, one at a time. Pieces of the same name are joined, in the order of their ranks.

    The other ranks get nothing, and have sent all of their pieces when this returns.
    """
    mine = dict(pieces)
    if ranks.rank == 0:
        return _receive(mine, ranks)
    for name, outlines in _turns(mine, ranks):
        for packet in checkpoint.packets(mine[name].cpu().contiguous()) if ranks.rank in outlines else ():
            dist.send(packet, 0, ranks.control)
    return iter(())


def _receive(mine: dict[str, Tensor], ranks: Ranks) -> Iterator[tuple[str, Tensor]]:
    for name, outlines in _turns(mine, ranks):
        joined = [checkpoint.blank(*outline) if rank else mine[name].cpu() for rank, outline in outlines.items()]
        for rank, piece in zip(outlines, joined, strict=True):
            for packet in checkpoint.packets(piece) if rank else ():
                dist.recv(packet, rank, ranks.control)
        yield name, joined.pop() if len(joined) == 1 else torch.cat(joined)


def _turns(mine: dict[str, Tensor], ranks: Ranks) -> Iterator[tuple[str, dict[int, tuple[list[int], str]]]]:
    """Yield each tensor's name as it is due to be sent, with the shape and type of its piece on each rank."""
    index = ranks.peers.gather({name: checkpoint.outline(piece) for name, piece in mine.items()})
    before: set[int] = set()
    for name in dict.fromkeys(chain(*index)):
        outlines = {rank: held[name] for rank, held in enumerate(index) if name in held}
        if not outlines.keys() <= {0, *before}:
            ranks.peers.gather()  # a rank may wait long for its turn, and here there is no time-out
        before = set(outlines)
        yield name, outlines
