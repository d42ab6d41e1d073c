"""Stop promptly even while one micro-batch, or its all-reduce, would outlast torchrun's 30 s of grace.

Neither can be interrupted. But while gradients or a validation loss are computed, the weights are still those of
the last whole step, so another thread can save them and end the process without waiting.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import nn

from control import Ranks
from errors import Stopped
from system import console
from system.failures import errors_end_all_ranks
from system.peers import BEAT, leave

GRACE = 3  # seconds that the main thread gets to stop by itself


class StopThread:
    """Inside `with stop_thread:`, a stop may be carried out by the other thread. Then the block is never left."""

    def __init__(self, ranks: Ranks, wind_up: Callable[[], None]) -> None:
        self.peers, self.device, self.wind_up = ranks.peers, ranks.device, wind_up
        self.in_charge, self.closed = threading.Lock(), threading.Event()
        self.in_charge.acquire()
        self.began: float | None = None  # of the step under way
        self.note_the_update()
        self.longest = 0.0  # seconds, of the steps so far
        if self.peers.owns_process:
            threading.Thread(target=self.stand_by, daemon=True).start()

    def note_the_update(self) -> None:
        if self.device.type == "cuda":  # the GPU may still be applying it
            self.stepped = torch.cuda.current_stream().record_event()

    def __enter__(self) -> None:
        self.note_the_update()
        self.began = time.monotonic()
        self.in_charge.release()

    def __exit__(self, *error: object) -> None:
        self.in_charge.acquire()
        self.longest, self.began = max(self.longest, time.monotonic() - (self.began or time.monotonic())), None

    def evaluate(self, model: nn.Module, measure: Callable[[], float], finish: Callable[[], None]) -> float:
        """Call measure(), and let a stop be carried out during its forward passes too. They must hold no collective."""

        def instead() -> None:
            with suppress(Stopped):
                measure()  # after a stop it computes nothing, and only meets the other ranks
            finish()

        after_a_step, self.wind_up = self.wind_up, instead
        try:
            with (
                model.register_forward_pre_hook(lambda *_: self.__enter__()),
                model.register_forward_hook(lambda *_: self.__exit__(), always_call=True),
            ):
                return measure()
        finally:
            self.wind_up = after_a_step

    def warn_if_stuck(self) -> None:
        """Warn of a very long step. A hung all-reduce looks just like a slow step, so this ends nothing."""
        began = self.began if self.peers.longest_silence() < self.peers.timeout / 2 else None
        if began and (taken := time.monotonic() - began) > max(self.peers.timeout, 10 * self.longest):
            self.began, self.longest = None, taken
            console.warn(
                f"this step has taken {console.duration(taken)} so far; if the GPUs' link hangs, Ctrl-C saves, "
                "and the run can go on with NCCL_P2P_DISABLE=1 or --backend gloo"
            )

    def use_own_stream(self) -> None:
        """Give this thread a stream of its own. On the usual one, its copies would queue behind the step under way."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
            torch.cuda.set_stream(torch.cuda.Stream(self.device))
            self.stepped.synchronize()

    def stand_by(self) -> None:
        while not self.closed.wait(BEAT):
            self.warn_if_stuck()
            if self.peers.stop.is_set() and not self.closed.wait(GRACE) and self.in_charge.acquire(blocking=False):
                with errors_end_all_ranks(self.peers):
                    self.use_own_stream()
                    self.wind_up()
                leave(0)
