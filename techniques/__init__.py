"""The optional ways to train. Each file has a `Technique` for the start-up, and an `apply` for the loop.

`apply` takes the strategy and returns it with some entries replaced. A new entry calls the old one, so that a
user's change holds. Those that cannot are the technique itself, and its `replaces` lists them.
"""

import technique
from job import Job
from runtime import console
from strategy import Strategy


def apply(strategy: Strategy, job: Job) -> Strategy:
    """config.py has refused the pairs that do not combine."""
    if replaced := technique.of(job.cfg).replaces:  # so that a change to one of them is not lost in silence
        console.row("replaces", f"the strategy's {', '.join(replaced)}, with the technique's own")
    on_top = "balance" if job.cfg.balance_loss else "dpo" if job.cfg.dpo else None
    for name in filter(None, [job.cfg.technique, on_top]):
        strategy = technique.named(name).apply(strategy, job)
    return strategy
