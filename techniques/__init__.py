"""The optional ways to train. Each takes the strategy and returns it with some entries replaced."""

from job import Job
from strategy import Strategy


def apply(strategy: Strategy, job: Job) -> Strategy:
    """config.py has refused the pairs that do not combine. Only the chosen one is imported, which saves seconds."""
    cfg = job.cfg
    if cfg.federated:
        from techniques.federated import apply
    elif cfg.private:
        from techniques.privacy import apply
    elif cfg.compress != "none":
        from techniques.compress import apply
    elif cfg.local_steps:
        from techniques.local_steps import apply
    elif cfg.pipeline:
        from techniques.pipeline import apply
    else:
        from techniques.shard import apply
    return apply(strategy, job)
