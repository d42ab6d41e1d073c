"""The optional ways to train. Each takes the strategy and returns it with some entries replaced."""

from job import Job
from strategy import Strategy
from techniques import compress, local_steps


def apply(strategy: Strategy, job: Job) -> Strategy:
    """config.py has refused the pairs that do not combine."""
    if job.cfg.compress != "none":
        strategy = compress.apply(strategy, job)
    if job.cfg.local_steps:
        strategy = local_steps.apply(strategy, job)
    return strategy
