"""The optional ways to train. Each file has a `Technique` for the start-up, and an `apply` for the loop.

`apply` takes the strategy and returns it with some entries replaced. A new entry calls the old one, so that a
user's change holds. Those that cannot are the technique itself, and its `replaces` lists them.
"""

import inspect
from contextlib import suppress
from pathlib import Path
from typing import Any

import technique
from job import Job
from runtime import console
from strategy import Strategy

ROOT = Path(__file__).resolve().parent.parent


def apply(strategy: Strategy, job: Job) -> Strategy:
    """config.py has refused the pairs that do not combine."""
    changed: Strategy = technique.named(str(job.cfg.technique)).apply(strategy, job)
    for name in technique.of(job.cfg).replaces:
        if not is_ours(getattr(strategy, name)):
            console.warn(f"your own `{name}` is not used: this technique has to bring its own, in techniques/")
    return changed


def is_ours(function: Any) -> bool:
    """By its text, since a copy of train_ddp.py has every function anew."""
    with suppress(OSError, TypeError):
        source = inspect.getsource(function)
        return any(source in (ROOT / name).read_text(encoding="utf-8") for name in ("train_ddp.py", "optim.py"))
    return False
