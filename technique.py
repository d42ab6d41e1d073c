"""A technique says how the work is divided between the ranks. This is what the start-up asks of one.

`Plain` answers for plain DDP. A file in techniques/ has a `Technique(Plain)` with the answers that differ, and an
`apply` for the loop (see strategy.py). Nothing else reads its flags, so a new technique is one file and its flags.
The Job carries the one that the planner has chosen. Below, `parts` is a rank's memory by name, in bytes.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist

from checkpoint import Saved
from config import Config
from control import Ranks
from planning.records import MemoryBudget, ModelProfile, RankPlan
from system import launcher
from system.shares import Shares

Offer = tuple[int, str, dict[str, Any]]  # its place among all offers (the lowest is tried first), flags, and values


def ring(members: int, payload: float) -> float:
    """What each member sends in an all-reduce. An all-gather or a broadcast is half of that."""
    return 2 * (members - 1) / members * payload


class Plain:
    stages = 1  # runs of layers, each on ranks of its own
    cuts_by_speed = False  # whether the ranks' speeds are measured at start-up, to cut a pipeline by them
    whole_model = True  # whether every rank holds all the weights; if not, the ranks compute in lockstep
    whole_state = True  # whether every rank holds all of the optimizer too, and so can write a checkpoint alone
    own_data = False  # whether each worker has its own data and its own folder, and tells the others of neither
    secret_data = False  # whether each document is a row by itself, and nothing that is planned may depend on them
    all_reduces_each_step = True
    waits_unlocked = False  # whether its after_step waits for other PCs only inside `with state_lock.waiting()`
    whole_steps = True  # whether all ranks compute one batch together in each step, as some objectives need
    fills_by_tokens = True  # whether conversations go in few, full micro-batches
    keeps_weight_copies = True  # whether backward keeps autocast's 16-bit copies of the weights
    keeps_freed_memory = True  # whether a CPU's heap is kept: see memory.tune_allocator
    lets_embedding_stay_on_host = True  # see host_embedding.py
    lets_blocks_stream = True  # see streaming.py
    recomputes = True  # whether cheap activations are computed again: see recompute.py
    sender = sharer = "rank"  # the banner's words for who sends, and for who has a share of the batch
    waiting_advice = "try --local-steps 50, or a larger --batch-size"
    replaces: tuple[str, ...] = ()  # the entries of the strategy that it cannot build on
    assumes: tuple[str, ...] = ()  # more entries, which the planner must find unchanged before it chooses this
    hidden_traffic = 0.0  # the part of its traffic that a GPU hides behind the products
    chosen: tuple[str, ...] = ()  # the flags that the planner has added to the user's, such as "--pipeline 2"
    follows_speeds = True  # whether --shares auto gives a faster rank more rows
    saved: Saved | None = None  # the checkpoint that the run goes on from, for `check`

    def __init__(self, cfg: Config) -> None:
        self.cfg = cfg

    @property
    def hides_data(self) -> bool:
        """Whether nothing that others will see, such as the model's shape or the tokenizer, may depend on the data."""
        return self.secret_data or self.own_data

    @cached_property
    def groups(self) -> dict[tuple[int, ...], dist.ProcessGroup]:
        """The process groups that this technique has made, by their members."""
        return {}

    @staticmethod
    def savings(profile: ModelProfile, budgets: list[MemoryBudget]) -> list[Offer]:
        """The flags by which this technique could make a model fit."""
        return []

    def flags(self) -> list[str]:
        """The flags that name this way of dividing the work, for the banner."""
        return self.cfg.exclusive_flags

    def check(self, ranks: Ranks) -> None:
        """Refuse what this technique cannot do, before any slow work."""

    def check_model(self, profile: ModelProfile) -> None:
        """Refuse a model whose shapes this technique cannot take."""

    def with_defaults(self) -> Config:
        """The flags, with this technique's own defaults filled in."""
        return self.cfg

    def for_other_ranks(self, saved: Saved) -> Saved:
        """What rank 0 may tell the other ranks of its checkpoint."""
        return saved

    def changes_since(self, settings: dict[str, Any]) -> list[str]:
        """Why a run that was saved with these settings cannot go on under this technique."""
        had_noise = settings["epsilon"] or settings["noise_multiplier"]
        return ["privacy (on, now off)"] if had_noise else []  # one step without noise voids the guarantee

    def shares(self, ranks: Ranks, workers: list[list[int]]) -> Shares:
        """How each batch is divided."""
        return Shares(self.cfg.shares, ranks.size, self.cfg.batch_size)

    def most_rows(self, ranks: Ranks) -> int:
        """The most rows that the plan may put in one micro-batch."""
        return self.cfg.batch_size

    def rows_asked(self) -> int | None:
        """The rows of a micro-batch, if the user has chosen them."""
        return self.cfg.micro_batch_size

    def layers_asked(self) -> list[int]:
        """The layers of each stage, if the user has chosen them."""
        return []

    def memory(
        self, profile: ModelProfile, rows: int, budget: MemoryBudget, parts: dict[str, float]
    ) -> dict[str, float]:
        """The parts of a rank's memory that this technique changes or adds."""
        return {}

    def host_memory(self, profile: ModelProfile, ranks: int) -> int:
        """What a rank keeps on the host, beside its GPU."""
        return 0

    def copied_from_host(self, profile: ModelProfile, ranks: int, micro_batches: int) -> float:
        """The bytes that cross between a rank's GPU and the host in a step, if the host makes the update."""
        return 0.0

    def saved_state(self, profile: ModelProfile, workers: int) -> int:
        """A checkpoint's bytes, without the weights."""
        return profile.optimizer_bytes

    def traffic(self, profile: ModelProfile, ranks: Ranks, workers: int, micro: int, length: float) -> float:
        """The bytes that the average sender sends in a step, with `micro` rows of that length in a micro-batch."""
        return ring(ranks.size, profile.trained_bytes * profile.trainable)

    def show(self, plans: list[RankPlan], shares: Shares) -> None:
        """Print this technique's own rows of the banner."""

    def teams(self, profile: ModelProfile, ranks: Ranks, workers: list[list[int]]) -> list[list[int]]:
        """The members of each process group that this technique will use, beside the group of all ranks."""
        return []

    def subgroup(self, ranks: Ranks, members: Sequence[int]) -> dist.ProcessGroup:
        """The process group of these ranks. Every rank must ask for every group, even those that it is not in."""
        if (key := tuple(members)) not in self.groups:
            self.groups[key] = ranks.subgroup(key, self.cfg)
        return self.groups[key]

    def open_groups(self, profile: ModelProfile, ranks: Ranks, workers: list[list[int]]) -> None:
        """Use every group once before free memory is measured, since NCCL takes its buffers at a group's first use."""
        workers_may_use_nccl = launcher.tunnelled() and self.cfg.low_bandwidth
        if dist.get_backend(ranks.gradients) == "nccl" or workers_may_use_nccl:
            dist.all_reduce(torch.zeros(1, device=ranks.device), group=ranks.gradients)
            for team in self.teams(profile, ranks, workers):
                group = self.subgroup(ranks, team)
                if ranks.rank in team:
                    dist.all_reduce(torch.zeros(1, device=ranks.device), group=group)
