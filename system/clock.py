"""Timing a device's work without making the host wait for it."""

import time
from typing import Any

import torch


def now(device: torch.device) -> Any:
    """Mark this moment. A GPU runs behind the host, so there it is an event, to be read after the step's one sync."""
    if device.type != "cuda":
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def seconds_between(start: Any, end: Any) -> float:
    return float(end - start if isinstance(start, float) else start.elapsed_time(end) / 1000)


class Stopwatch:
    """Splits a step into this rank's own computing and its waiting for the all-reduce.

    DDP waits at the very end of backward, so computing ends when the first layer has its gradient.
    """

    def __init__(self, model: torch.nn.Module, device: torch.device) -> None:
        self.device = device
        self.marks: dict[str, Any] = {}
        first = next(p for p in model.parameters() if p.requires_grad)
        first.register_post_accumulate_grad_hook(lambda _: self.marks.update(computed=now(device)))

    def __enter__(self) -> None:
        self.marks = {"start": now(self.device)}

    def __exit__(self, *error: object) -> None:
        self.marks["end"] = now(self.device)

    def read(self) -> tuple[float, float]:
        """Return the seconds spent computing, and those spent waiting."""
        computed = self.marks.get("computed", self.marks["end"])
        return seconds_between(self.marks["start"], computed), seconds_between(computed, self.marks["end"])
