"""What the start-up must know about a way of training, before there are weights to hand to its strategy.

`Plain` answers for plain DDP. A file in techniques/ has a `Technique(Plain)` with the answers that differ, and an
`apply` for the loop (see strategy.py). Nothing else reads its flags, so a new technique is one file and its flags.
Below, `needs` and `room` are those of planning/, and `parts` is a rank's memory by name, in bytes.
"""

from importlib import import_module
from typing import Any

from config import Config
from control import Ranks
from runtime.shares import Shares


def ring(members: int, payload: float) -> float:
    """What each member sends in an all-reduce. An all-gather or a broadcast is half of that."""
    return 2 * (members - 1) / members * payload


class Plain:
    stages = 1  # runs of layers, each on ranks of its own
    cuts_by_speed = False  # the ranks' speeds are measured at start-up, for `cut`
    whole_model = True  # on every rank; if not, the ranks compute in lockstep
    whole_state = True  # and so is the optimizer's, so that any rank can write a checkpoint alone
    own_data = False  # each worker has its own data and its own folder, and tells the others of neither
    secret_data = False  # each document is a row by itself, and nothing that is planned may depend on them
    all_reduces_each_step = True
    fills_by_tokens = True  # conversations go in few, full micro-batches
    keeps_weight_copies = True  # autocast's, for backward
    keeps_freed_memory = True  # on a CPU: see memory.tune_allocator
    recomputes = True  # see recompute.py
    sender = sharer = "rank"  # the banner's words for who sends, and for who has a share of the batch
    waiting_advice = "try --local-steps 50, or a larger --batch-size"
    replaces: tuple[str, ...] = ()  # the entries of the strategy that it cannot build on

    def __init__(self, cfg: Config) -> None:
        self.cfg = cfg

    @staticmethod
    def savings(needs: Any, rooms: list[Any]) -> list[tuple[int, str, dict[str, Any]]]:
        """How it could make a model fit: a rank among all such ways (the least is best), its flags and their values."""
        return []

    def check(self, ranks: Ranks) -> None:
        """Refuse what it cannot do, before any slow work."""

    def check_model(self, needs: Any) -> None:
        """The same, once the model's shapes are known."""

    def with_defaults(self) -> Config:
        return self.cfg

    def for_other_ranks(self, saved: Any) -> Any:
        """What rank 0 may tell of its checkpoint."""
        return saved

    def changes_since(self, settings: dict[str, Any]) -> list[str]:
        """Why a run that was saved with these settings cannot go on under this technique."""
        had_noise = settings["epsilon"] or settings["noise_multiplier"]
        return ["privacy (on, now off)"] if had_noise else []  # one step without noise voids the guarantee

    def shares(self, ranks: Ranks, workers: list[list[int]]) -> Shares:
        return Shares(self.cfg.shares, ranks.size, self.cfg.batch_size)

    def most_rows(self, ranks: Ranks) -> int:
        """In a micro-batch that the plan chooses."""
        return self.cfg.batch_size

    def rows_asked(self) -> int | None:
        return self.cfg.micro_batch_size

    def cut(self, needs: Any, rows: int, rooms: list[Any]) -> list[int]:
        """The layers of each stage, if there are stages."""
        return []

    def memory(self, needs: Any, rows: int, room: Any, parts: dict[str, float]) -> dict[str, float]:
        """The parts that it changes or adds."""
        return {}

    def host_memory(self, needs: Any, ranks: int) -> int:
        """What a rank keeps on the host, beside its GPU."""
        return 0

    def saved_state(self, needs: Any, workers: int) -> int:
        """A checkpoint's bytes, without the weights."""
        return int(needs.optimizer_bytes)

    def traffic(self, needs: Any, ranks: Ranks, workers: int, micro: int, length: float) -> float:
        """The bytes that the average sender sends in a step, with `micro` rows of that length in a micro-batch."""
        return ring(ranks.size, needs.trained_bytes * needs.trainable)

    def busy_share(self, micro: int) -> float:
        """The part of a step in which a rank has work."""
        return 1.0

    def show(self, plans: list[Any], shares: Shares) -> None:
        """Its own rows of the banner."""


def named(name: str) -> Any:
    return import_module(f"techniques.{name}")


def of(cfg: Config) -> Plain:
    """Only the chosen file is imported, and none for plain training."""
    chosen: Plain = named(cfg.technique).Technique(cfg) if cfg.technique else Plain(cfg)
    return chosen
