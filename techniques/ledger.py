"""The privacy ledger: every noised step that was ever taken on these documents, and the epsilon they come to.

privacy.json, format 2, has
    history     [noise multiplier, sample rate, steps], for each stretch of steps with the same two numbers
    earlier     the same, of the runs that --overwrite has replaced
    data        a hash of the documents, which never leaves this machine
    documents   their number
    sha256      of the others
Format 1 has no `earlier` and no `sha256`. It becomes format 2 when the next step is entered.

A step is entered before anything that it gave is logged, saved or sent. So steps that a crash loses still count.
"""

import json
import math
import warnings
from functools import lru_cache
from operator import itemgetter
from pathlib import Path
from typing import Any

from config import Config
from errors import UserError, import_extra
from run_files import metrics_log
from running.run_folder import LEDGER, earlier_ledgers
from system import checksums, console, storage

FORMAT = 2
SLACK = 0.02  # of epsilon, between two versions of the accountant
LEAST_NOISE, MOST_NOISE = 0.3, 1000.0  # below this the accountant needs too much memory
MOST_POINTS = 2**24  # of its grid, which grows with epsilon and with the steps
MOST_RISE = 3  # of the noise, when a run goes on with less budget a step than it had

History = tuple[tuple[float, float, int], ...]


@lru_cache(64)
def epsilon(history: History, delta: float) -> float:
    """An upper bound on epsilon, from Opacus's PRV accountant, or its looser RDP one where PRV needs too much RAM."""
    if not history:
        return 0.0
    accountants = import_extra("opacus.accountants", "private training")
    exact, rough = accountants.PRVAccountant(), accountants.RDPAccountant()
    exact.history = rough.history = list(history)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about the rough estimate
        try:
            bound = float(rough.get_epsilon(delta))
            per_unit = 100 * math.sqrt(sum(steps for *_, steps in history) * math.log(12_000 / delta) / 2)
            if 2 * bound * per_unit <= MOST_POINTS:
                bound = float(exact.get_epsilon(delta))
            return math.inf if math.isnan(bound) else max(0.0, bound)
        except (RuntimeError, ValueError, MemoryError) as error:
            raise UserError(f"the accountant cannot bound epsilon ({error}); raise --delta or the noise") from None


def extended(history: History, noise: float, rate: float, steps: int) -> History:
    if history and history[-1][:2] == (noise, rate):
        return (*history[:-1], (noise, rate, history[-1][2] + steps))
    return (*history, (noise, rate, steps)) if steps else history


def least_noise(history: History, rate: float, steps: int, delta: float, budget: float) -> float:
    """The least noise multiplier that keeps `steps` more steps within the budget, to 0.001; inf if none does."""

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


def damaged(path: Path) -> UserError:
    return UserError(f"{path} is damaged, so the budget spent is unknown; restore it from a copy")


def load(path: Path) -> dict[str, Any]:
    """Read a ledger of any format. The result has today's keys, but keeps the file's format number."""
    try:
        found = checksums.unsealed(path.read_bytes())
        if checksums.KEY not in found and found["format"] != 1:
            raise damaged(path)
        if found["format"] > FORMAT:
            raise UserError(f"{path} has format {found['format']}, and this hometrain reads up to {FORMAT}; upgrade it")
        for key, stretches in (("history", found["history"]), ("earlier", found.get("earlier", ()))):
            found[key] = tuple((float(noise), float(rate), int(steps)) for noise, rate, steps in stretches)
        if "data" in found and all(noise > 0 and 0 < rate < 1 and steps > 0 for noise, rate, steps in found["history"]):
            return found
    except (ValueError, KeyError, TypeError, OverflowError):
        pass
    raise damaged(path)


def spent_in(paths: list[Path]) -> History:
    """The steps that these ledgers record, oldest first. Each repeats the earlier ones, in case one is deleted."""
    spent: History = ()
    for found in map(load, paths):
        spent = max(spent, found["earlier"], key=len) + found["history"]
    return spent


def check_against_reports(path: Path, history: History) -> None:
    """Refuse a ledger that shows less epsilon than its run has reported. Format 1 has no checksum to tell that."""
    rows = (*metrics_log.read_metrics(path.parent), checksums.read_record(path.with_name("summary.json")))
    most = max((row for row in rows if row.get("epsilon") and row.get("delta")), key=itemgetter("epsilon"), default={})
    if most and epsilon(history, most["delta"]) < most["epsilon"] - SLACK:
        raise UserError(
            f"{path} is damaged or old: it comes to epsilon {epsilon(history, most['delta']):.3f}, and metrics.jsonl "
            f"or summary.json has {most['epsilon']:.3f}; restore it from a copy"
        )


class Ledger:
    def __init__(
        self,
        cfg: Config,
        documents: int,
        digest: str,
        step: int,
        anew: bool,
        guest: bool = False,
        new: bool = False,
        reread: str = "",
    ) -> None:
        """Read and check the run's ledger, and choose the noise multiplier for the steps after `step`.

        `anew` means that --overwrite is about to set the last ledger aside. A `guest` is a federated client other
        than 0: it may have missed rounds, so its ledger may be behind the run. A `new` guest has no ledger yet.
        `reread` is Job's, and tells whether the same files may now give other tokens.
        """
        self.cfg, self.path, self.documents, self.digest = cfg, cfg.folder / LEDGER, documents, digest
        self.rate, self.delta = cfg.batch_size / documents, cfg.delta or min(1e-5, 0.1 / documents)
        self.history: History = ()
        self.earlier = spent_in(earlier_ledgers(cfg.folder) + ([self.path] if anew and self.path.exists() else []))
        if not anew and self.path.exists():
            found = load(self.path)
            self.history, self.earlier = found["history"], max(self.earlier, found["earlier"], key=len)
            if found["data"] != digest and self.history:
                self.carry_over(reread, found["documents"])
            if found["format"] == 1 and not cfg.federated:  # whose reports may be of another client
                check_against_reports(self.path, self.history)
        behind = not self.path.exists() if guest else sum(steps for *_, steps in self.history) < step
        if step and behind and not (guest and new):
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

    def carry_over(self, reread: str, documents: int) -> None:
        """Let the earlier steps count for data that now reads differently, if it divides into the same documents."""
        if not reread:
            raise UserError(f"{self.path} is the ledger of other documents; restore them, or choose another --out")
        if reread != "files" and documents != self.documents:
            raise UserError(
                f"the run's files now read as {self.documents:,} documents and not {documents:,}, so its epsilon would "
                "not hold for them; finish it with the release that began it, or start anew with --overwrite"
            )
        console.row("privacy", "the documents now read differently, and the steps so far still count against them")

    def calibrate(self, steps: int) -> float:
        """Find the least noise multiplier that keeps this many more steps within --epsilon."""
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
        facts = {"format": FORMAT, "history": self.history, "earlier": self.earlier}
        facts |= {"data": self.digest, "documents": self.documents}
        storage.write_text(self.path, json.dumps(checksums.sealed(facts)) + "\n")

    def facts(self) -> dict[str, float]:
        found = {"epsilon": epsilon(self.history, self.delta), "delta": self.delta}
        if self.earlier:
            found["epsilon_with_earlier_runs"] = epsilon(self.earlier + self.history, self.delta)
        return found | {"noise_multiplier": self.noise, "sample_rate": self.rate}
