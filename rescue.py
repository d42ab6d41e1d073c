"""Stop promptly even while one micro-batch, or its all-reduce, would outlast torchrun's 30 s of grace.

Neither can be interrupted. But while gradients are computed, the weights are still those of the last
whole step, so another thread can save them and end the process without waiting.
"""

import threading
from collections.abc import Callable

import torch

from control import BEAT, Ranks, errors_end_all_ranks, leave

PATIENCE = 3  # seconds that the main thread gets to stop by itself


class Rescue:
    """Inside `with rescue:`, a stop may be carried out by the other thread. Then the block is never left."""

    def __init__(self, ranks: Ranks, wind_up: Callable[[], None]) -> None:
        self.peers, self.device, self.wind_up = ranks.peers, ranks.device, wind_up
        self.in_charge, self.closed = threading.Lock(), threading.Event()
        self.in_charge.acquire()
        threading.Thread(target=self.stand_by, daemon=True).start()

    def __enter__(self) -> None:
        if self.device.type == "cuda":  # the GPU may still be applying the last step
            self.stepped = torch.cuda.current_stream().record_event()
        self.in_charge.release()

    def __exit__(self, *error: object) -> None:
        self.in_charge.acquire()

    def stand_by(self) -> None:
        while not self.closed.wait(BEAT):
            if self.peers.stop.is_set() and not self.closed.wait(PATIENCE) and self.in_charge.acquire(blocking=False):
                with errors_end_all_ranks(self.peers):
                    if self.device.type == "cuda":  # on the usual stream, our copies would queue behind the step
                        torch.cuda.set_device(self.device)
                        torch.cuda.set_stream(torch.cuda.Stream(self.device))
                        self.stepped.synchronize()
                    self.wind_up()
                leave(0)
