"""What the start-up works out about how the model is built. No flag sets any of it, and the Job carries it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Derived:
    # A run keeps these three from its first step to its last.
    rules: int = 2  # 1 if the first release began the run: it keeps its quantization, adapters and model class
    vocabulary: int = 0  # rows of the embedding, if it has grown
    token_rows: tuple[int, ...] = ()  # of the embedding and the head, which LoRA trains too

    recomputes: bool = True  # whether the technique lets cheap activations be computed again: see recompute.py
    shares_prefixes: bool = False  # whether rows that begin alike are to compute that part once: see prefixes.py

    # The planner chooses these at each start.
    chosen: tuple[str, ...] = ()  # the split that it has added to the flags, such as "--pipeline 2"
    compiled: bool = False  # whether the blocks, the loss and the update go through torch.compile

    # It chooses these for each rank. They save memory on a card, and change no result.
    embedding_on_host: bool = False  # a frozen embedding stays in host memory, and is looked up there
    loss_rows: int = 0  # the most targets that go through the head at once; 0 is as many as is fastest
    inputs_on_host: bool = False  # the inputs that activation checkpointing keeps are offloaded to RAM
    recomputed: int = 0  # how many of this rank's blocks get activation checkpointing, without the flag
    streamed: int = 0  # how many of this rank's blocks have their frozen weights offloaded to RAM: see streaming.py

    @classmethod
    def of_a_run(cls, settings: Mapping[str, Any]) -> "Derived":
        """Read the three lasting values from a checkpoint's or summary's settings. A plain model folder has none."""
        if not settings:
            return cls()
        return cls(rules=settings["rules"], vocabulary=settings["vocabulary"], token_rows=tuple(settings["token_rows"]))
