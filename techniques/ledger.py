"""The privacy ledger: every noised step that was ever taken on these documents, and the epsilon they come to.

privacy.json, format 1, has
    history     [noise multiplier, sample rate, steps], for each stretch of steps with the same two numbers
    data        a hash of the documents, which never leaves this machine
    documents   their number

A step is entered before anything that it gave is logged, saved or sent. So steps that a crash loses still count.
"""

import json
import math
import warnings
from functools import lru_cache
from pathlib import Path

from config import Config
from errors import UserError, import_extra
from running.run_folder import LEDGER, earlier_ledgers
from runtime import console, storage

FORMAT = 1
LEAST_NOISE, MOST_NOISE = 0.3, 1000.0  # below this the accountant needs too much memory
MOST_RISE = 3  # of the noise, when a run goes on with less budget a step than it had

History = tuple[tuple[float, float, int], ...]


@lru_cache(64)
def epsilon(history: History, delta: float) -> float:
    """An upper bound, from Opacus's PRV accountant."""
    if not history:
        return 0.0
    accountant = import_extra("opacus.accountants", "private training").PRVAccountant()
    accountant.history = list(history)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about its first, rough estimate
        try:
            bound = float(accountant.get_epsilon(delta))
            return math.inf if math.isnan(bound) else max(0.0, bound)
        except (RuntimeError, ValueError, MemoryError) as error:
            raise UserError(f"the accountant cannot bound epsilon ({error}); raise --delta or the noise") from None


def extended(history: History, noise: float, rate: float, steps: int) -> History:
    if history and history[-1][:2] == (noise, rate):
        return (*history[:-1], (noise, rate, history[-1][2] + steps))
    return (*history, (noise, rate, steps)) if steps else history


def least_noise(history: History, rate: float, steps: int, delta: float, budget: float) -> float:
    """For `steps` more steps within the budget, to a thousandth. inf if no noise is enough."""

    def enough(noise: float) -> bool:
        return epsilon(extended(history, noise, rate, steps), delta) <= budget

    high = history[-1][0] if history else 1.0
    if history and enough(high) and not enough(0.99 * high):
        return high  # an ordinary resume
    while not enough(high):
        if (high := 2 * high) > MOST_NOISE:
            return math.inf
    low = high
    while low > LEAST_NOISE and enough(low):  # by small steps, since less noise is slower to account for
        high, low = low, max(LEAST_NOISE, 0.8 * low)
    while high > 1.001 * low:
        middle = (low + high) / 2
        low, high = (low, middle) if enough(middle) else (middle, high)
    return high


def read(path: Path) -> tuple[History, str]:
    try:
        found = json.loads(path.read_text(encoding="utf-8"))
        if found["format"] > FORMAT:
            raise UserError(f"{path} has format {found['format']}, and this hometrain reads up to {FORMAT}; upgrade it")
        return tuple((float(noise), float(rate), int(steps)) for noise, rate, steps in found["history"]), found["data"]
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged, so the budget spent is unknown; restore it from a copy") from None


class Ledger:
    def __init__(self, cfg: Config, documents: int, digest: str, step: int, anew: bool, guest: bool = False) -> None:
        """`step` is where the run stands, and `anew` that --overwrite is about to set the last ledger aside.

        A guest is a federated client other than 0. It may have missed rounds, so its ledger may be behind the run.
        """
        self.cfg, self.path, self.documents, self.digest = cfg, cfg.folder / LEDGER, documents, digest
        self.rate, self.delta = cfg.batch_size / documents, cfg.delta or min(1e-5, 0.1 / documents)
        self.history: History = ()
        earlier = earlier_ledgers(cfg.folder)
        if anew:
            earlier += [self.path] if self.path.exists() else []
        elif self.path.exists():
            self.history, data = read(self.path)
            if data != digest and self.history:
                raise UserError(f"{self.path} is the ledger of other documents; restore them, or choose another --out")
        self.earlier = tuple(stretch for path in earlier for stretch in read(path)[0])
        behind = not self.path.exists() if guest else sum(steps for *_, steps in self.history) < step
        if step and behind:
            raise UserError(
                f"{self.path} is missing or older than the checkpoint, so the budget is unknown; restore it"
            )
        remaining = max(0, cfg.max_steps - step)
        self.noise = cfg.noise_multiplier or self.calibrate(remaining)
        planned = epsilon(extended(self.history, self.noise, self.rate, remaining), self.delta)
        if planned == math.inf:
            raise UserError(f"--noise-multiplier {self.noise:g} gives no bound on epsilon over this run; raise it")
        self.description = (
            f"epsilon {planned:.3f} by the end, at delta {self.delta:g}; noise multiplier {self.noise:.4f}, "
            f"sample rate {self.rate:.4g} of {documents:,} documents"
        )

    def calibrate(self, steps: int) -> float:
        budget, before = self.cfg.epsilon or 0.0, self.history[-1][0] if self.history else math.inf
        if not steps:
            return before if self.history else 0.0
        noise = least_noise(self.history, self.rate, steps, self.delta, budget)
        if not self.history and noise == math.inf:
            raise UserError(f"no amount of noise reaches --epsilon {budget:g}; raise it")
        if noise > MOST_RISE * before:
            raise UserError(
                f"the run has spent epsilon {epsilon(self.history, self.delta):.3f} of {budget:g}, which leaves too "
                f"little for {steps:,} more steps; raise --epsilon, or lower --max-steps"
            )
        if noise > before:
            console.row("changed", f"the noise multiplier from {before:.4f} to {noise:.4f}, to stay within --epsilon")
        return noise

    def enter(self, steps: int) -> None:
        self.history = extended(self.history, self.noise, self.rate, steps)
        facts = {"format": FORMAT, "history": self.history, "data": self.digest, "documents": self.documents}
        storage.write_text(self.path, json.dumps(facts) + "\n")

    def facts(self) -> dict[str, float]:
        found = {"epsilon": epsilon(self.history, self.delta), "delta": self.delta}
        if self.earlier:
            found["epsilon_with_earlier_runs"] = epsilon(self.earlier + self.history, self.delta)
        return found | {"noise_multiplier": self.noise, "sample_rate": self.rate}
