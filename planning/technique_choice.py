"""From the flags to a technique. Only the chosen file of techniques/ is imported, and none for plain training."""

from contextlib import suppress
from importlib import import_module
from types import ModuleType

from config import Config, technique_flags
from job import Job
from planning.records import MemoryBudget, ModelProfile
from strategy import Strategy
from system import console
from technique import Offer, Plain


def _file(name: str) -> ModuleType:
    return import_module(f"techniques.{name}")


def technique_for(cfg: Config) -> Plain:
    chosen: Plain = _file(cfg.technique).Technique(cfg) if cfg.technique else Plain(cfg)
    return chosen


def with_technique(strategy: Strategy, job: Job, announce: bool = True) -> Strategy:
    """The strategy with the entries that the job's technique replaces."""
    if announce and (replaced := job.technique.replaces):  # so that a change to one of them is not lost in silence
        console.row("replaces", f"the strategy's {', '.join(replaced)}, with the technique's own")
    name = job.technique.cfg.technique  # the planner may have chosen it, and then job.cfg does not say
    return _file(name).apply(strategy, job) if name else strategy


def offers(profile: ModelProfile, budgets: list[MemoryBudget]) -> list[Offer]:
    """What all the techniques could do to make a model fit, the best first."""
    found: list[Offer] = []
    for name in technique_flags().values():
        with suppress(ModuleNotFoundError):  # techniques/ may have been deleted
            found += _file(name).Technique.savings(profile, budgets)
    return sorted(found, key=lambda offer: offer[0])
