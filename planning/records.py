"""The records that the planner works with. Techniques and objectives read them too."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from control import Ranks
from modeling.derived import Derived
from optimizers import lean

SAVERS = ("inputs_on_host", "embedding_on_host", "loss_rows", "recomputed", "streamed")  # fields of Derived


@dataclass(frozen=True)
class Sharing:
    """What the rows of a step have in common. All zeros mean that each row is computed whole."""

    within: float = 0.0  # the part of a usual row that repeats the row's own beginning, as a pair's second prompt does
    between: float = 0.0  # the part that it has in common with other rows, and that a micro-batch computes once
    step_tokens: int = 0  # the room that a large step takes, if all its rows go together

    @property
    def own(self) -> float:
        """The part of a usual row that is computed for it alone."""
        return max(0.0, 1 - self.within - self.between)

    def computed(self, rows: float, micro_batches: int) -> float:
        """The tokens that so many usual rows compute, counted in whole rows."""
        return rows * self.own + min(rows, micro_batches) * self.between


@dataclass(frozen=True)
class RowProfile:
    """What the planner knows of the rows. Lengths are in tokens."""

    longest: int
    usual: float
    packed: bool = False  # they are conversations, most of them shorter than the longest
    some_lengths: tuple[int, ...] = ()  # of the run's first conversations
    sharing: Sharing = Sharing()
    shortest: int = 0  # below about this --seq-len, too many replies would not fit with their question
    replies: int = 1  # the rows that are trained on for each row of the data
    written: int = 0  # the most tokens that the model writes of each, during the step

    def with_replies(self, replies: int, tokens: int, cfg: Any, in_the_step: bool) -> "RowProfile":
        """The rows that prompts of this profile become with so many replies each, of at most so many tokens."""
        longest, usual = (min(cfg.seq_len, prompt + tokens) for prompt in (self.longest, self.usual))
        repeated = max(0.0, 1 - tokens / usual) * (1 - 1 / replies)
        # Dropout draws a mask for each row, so then they share nothing.
        sharing = Sharing() if cfg.dropout else Sharing(repeated, 0.0, cfg.batch_size * replies * int(longest))
        lengths = tuple(min(cfg.seq_len, each + tokens) for each in self.some_lengths)
        return RowProfile(int(longest), usual, True, lengths, sharing, self.shortest, replies, tokens * in_the_step)


@dataclass(frozen=True)
class ModelProfile:
    """What a model is made of and what its backward keeps, for rows of the longest length."""

    parameters: int
    trainable: int
    shapes: list[tuple[int, int]]  # of the trainable, each seen as a matrix
    muon: int  # of the trainable, those that Muon updates
    outside: int  # parameters that are in no block: the embedding and the head
    tied: bool  # the head is the embedding
    linear: int  # weights of the blocks that a token is multiplied by
    lora_sides: int  # inputs + outputs of those layers: times the rank, LoRA's parameters
    layers: int
    width: int
    vocab: int
    length: int  # of the longest row
    usual_length: float
    saved_per_row: int  # bytes
    saved_once: int  # bytes that do not grow with the rows: autocast's 16-bit copies of the weights
    bytes_per_number: int  # of the arithmetic
    frozen_bytes: int  # of one frozen weight, under LoRA
    trains: bool = True  # a teacher, or a model that is only scored, has no backward and no optimizer
    packed: bool = False  # the rows are conversations, most of them shorter
    stored_bytes: int = 4  # of one weight in the model's files
    trained_bytes: int = 4  # of one weight that trains, and of its gradient
    packable: tuple[int, ...] = ()  # the sizes of the blocks' tensors that --quantize shrinks
    others: tuple[int, ...] = ()  # and of the base's other tensors
    unpacked: int = 0  # the most of those weights that a product needs at once
    attention_sides: int = 0  # the part of lora_sides that is in attention
    adapted: tuple[str, ...] = ()  # the kinds of layer that have adapters
    bf16: bool = False  # whether the arithmetic is in bf16
    frozen_embedding: int = 0  # its parameters, if they could stay in host memory
    expert_matrices: int = 0  # in the whole model, each expert's counted apart
    remade_per_row: int = 0  # bytes more that a row takes in a recomputed block, where nothing is left to make again
    mixer_per_row: int = 0  # bytes that a row takes for a moment, in the backward of one of a hybrid's mixers
    can_recompute: bool = True  # whether its blocks support activation checkpointing
    can_stream: bool = False  # whether its blocks have frozen weights, which no two of them share
    sharing: Sharing = Sharing()
    pads: bool = False  # whether each conversation needs a line of its own, as in a hybrid
    some_lengths: tuple[int, ...] = ()  # of the run's first rows, from which their padding is worked out
    missing_kernels: tuple[str, ...] = ()  # packages without which its mixers are slow on a card
    muon_bytes: int = 4  # that Muon keeps for one parameter
    replies: int = 1  # this and the next are the RowProfile's
    written: int = 0
    cached_per_token: int = 0  # bytes of the KV cache, if the model writes during a step
    # The objective sets these three.
    texts_in_a_row: int = 1  # each of up to --seq-len tokens
    logit_copies: int = 0  # of a chunk of the logits, in fp32, beyond what cross-entropy needs
    fuses_loss: bool = True  # under --compile
    derived: Derived = Derived()  # how the model is built, with the memory savers that the plan has chosen

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.bf16 else torch.float16 if self.bytes_per_number == 2 else torch.float32

    @property
    def embedding(self) -> int:
        return self.outside if self.tied else self.outside - self.vocab * self.width

    @property
    def saved_by_muon(self) -> int:
        """In bytes, beside AdamW's two fp32 numbers for each parameter. It is negative under --muon-beta2."""
        return (8 - self.muon_bytes) * self.muon

    @property
    def optimizer_bytes(self) -> int:
        return int((lean.BYTES if self.trained_bytes == 2 else 8) * self.trainable) - self.saved_by_muon

    @property
    def largest(self) -> int:
        return max((self.vocab * self.width, *self.packable, *self.others))

    def compiled(self) -> "ModelProfile":
        """The same under torch.compile, which may keep the cheap activations that recompute.py computes again."""
        saved = self.saved_per_row + self.remade_per_row
        return replace(self, saved_per_row=saved, remade_per_row=0, derived=replace(self.derived, compiled=True))

    def at_length(self, length: int) -> "ModelProfile":
        by_row = ("saved_per_row", "remade_per_row", "mixer_per_row")
        scaled: dict[str, Any] = {name: getattr(self, name) * length // self.length for name in by_row}
        return replace(self, length=length, usual_length=min(self.usual_length, length), some_lengths=(), **scaled)


@dataclass(frozen=True)
class MemoryBudget:
    """One rank's memory, in bytes."""

    kind: str  # of device
    total: int  # that it may use of the device's
    base: int  # taken before the model comes
    host: int  # its part of what is free on the PC
    ranks: int  # how many there are in all
    pc: int = 0  # ranks with the same number share their host memory


@dataclass(frozen=True)
class Speeds:
    """What one rank's device does in a second, as measured or as its maker says."""

    products: float  # operations, in the run's precision
    memory: float  # bytes read or written
    bus: float  # bytes from the host
    link: float  # bytes to the other ranks
    launch: float = 0.0  # the seconds that the host takes to start a kernel
    an_expert: float = 0.0  # the seconds for each expert's product, where it has to loop over them
    a_new_byte: float = 0.0  # the seconds that a CPU's page faults take for each byte that comes fresh from the kernel


@dataclass(frozen=True)
class Team:
    """The ranks that would take part in a plan."""

    ranks: Ranks
    members: list[int]  # their numbers among all the ranks that were started
    budgets: list[MemoryBudget]
    speeds: list[Speeds]
    workers: list[list[int]]

    def only(self, members: Sequence[int], shares_memory: bool = False) -> "Team":
        """Some ranks of one PC, which then have its host memory to themselves."""
        more, size = len(self.members) / len(members), len(members)
        budgets = [replace(self.budgets[n], ranks=size, host=int(more * self.budgets[n].host)) for n in members]
        budgets = [replace(each, total=int(more * each.total)) if shares_memory else each for each in budgets]
        speeds, workers = [self.speeds[n] for n in members], [[n] for n in range(size)]
        return Team(replace(self.ranks, size=size), list(members), budgets, speeds, workers)


@dataclass(frozen=True)
class Load:
    """What one rank holds and computes."""

    profile: ModelProfile  # with the rank's memory savers
    rows: int  # of a micro-batch
    stage: int = 0
    layers: int = 0  # of its stage; 0 is all of them
    fullness: float = 0.0  # above 1, the search has found that it does not fit

    @property
    def blocks(self) -> int:
        return self.layers or self.profile.layers

    def saving(self, **savers: Any) -> "Load":
        """The same with these memory savers of Derived."""
        return replace(self, profile=replace(self.profile, derived=replace(self.profile.derived, **savers)))


@dataclass(frozen=True, kw_only=True)
class RankPlan:
    """One rank's part of a plan, in the plain numbers that it tells the other ranks."""

    micro_batch_size: int
    tokens: int  # of a micro-batch, where conversations fill it by tokens
    savers: dict[str, Any]  # derived.py describes them
    layers: list[int]  # of each pipeline stage
    parts: dict[str, int]  # of its memory, in bytes
    host: int  # bytes of host memory
    budget: int
    fits: bool
    forced: bool  # whether the user has given the micro-batch size

    @property
    def total(self) -> int:
        return sum(self.parts.values())
