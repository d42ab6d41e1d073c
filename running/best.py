"""Which step had the lowest validation loss, keeping its weights, and when --early-stop gives up.

It all follows from the evaluations in metrics.jsonl, which a resume cuts back to its checkpoint.
"""

import math
import shutil
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import checkpoint
from errors import UserError
from job import Job
from model import LanguageModel
from run_files import base_files, metrics_log
from run_files.exports import BEST, best_exports, has_whole_weights
from running import export
from running.export import Export
from strategy import NamedTensors, Strategy
from system import console, launcher, storage
from technique import Plain

STORE = ".best"  # has step-N/ with the weights of a best step, in a checkpoint's format
MOST = checkpoint.KEEP + 1  # the best as of each checkpoint, which a resume needs, and a newer one
Evaluation = tuple[int, float]  # a step and its validation loss


def allowed(technique: Plain) -> bool:
    """Whether the run may choose a best step. That choice has no noise, so it may not rest on protected documents."""
    if technique.own_data and launcher.elastic():
        return False  # each loss is of the clients that were there, so they cannot be compared
    return not technique.secret_data or (bool(technique.cfg.val_data) and not technique.own_data)


def has_a_folder(job: Job) -> bool:
    """Whether this rank writes models: rank 0, or in a federation each client's first rank."""
    return job.ranks.rank in ([team[0] for team in job.workers] if job.technique.own_data else [0])


def place(folder: Path, step: int) -> Path:
    return folder / STORE / f"step-{step}"


def store(folder: Path, step: int, loss: float, weights: Iterable[tuple[str, Tensor]]) -> None:
    if step in map(BEST.step_of, best_exports(folder)):  # best/ is then of an earlier attempt at this step
        remove_exports(folder)
    checkpoint.write_to(place(folder, step), {"step": step, "val_loss": loss}, weights)


def is_whole(folder: Path, step: int, loss: float) -> bool:
    """Whether that step's weights are there and whole. The loss tells them from an earlier attempt's."""
    with suppress(ValueError):
        return bool(checkpoint.verify(place(folder, step)).state["val_loss"] == loss)
    return False


def refuse_damaged(folder: Path, step: int) -> None:
    """Raise if that step's weights are damaged. Going on would end with a worse best/, which the user must decide."""
    try:
        checkpoint.verify(path := place(folder, step))
    except ValueError as damage:
        raise UserError(
            f"{path}, the best step's weights, is damaged ({damage}); restore it, or delete it to go on without them"
        ) from None


def prune(folder: Path, needed: Collection[int]) -> None:
    for path in set(folder.glob(f"{STORE}/step-*")) - {place(folder, step) for step in needed}:
        checkpoint.remove(path)
    for path in folder.glob(f"{STORE}/.*.partial"):
        shutil.rmtree(path, ignore_errors=True)


def refuse_foreign(folder: Path) -> None:
    for path in sorted({*BEST.folders(folder)} - {*best_exports(folder)}):
        if path.is_file() or any(path.glob("*config.json")):
            raise UserError(f"{path} was not written by a run, which would replace it; rename it, and run again")


def exported_step(folder: Path) -> int | None:
    """The step of the exported best model, if its weights are whole."""
    return next(filter(None, map(BEST.step_of, filter(has_whole_weights, best_exports(folder)))), None)


def remove_exports(folder: Path) -> None:
    for path in best_exports(folder):
        base_files.keep_for_older_runs(path)
        (path / BEST.stamp).unlink(missing_ok=True)  # first, so that a kill leaves no half that passes for whole
        storage.remove_ours(path)


def disk_needed(technique: Plain, weight_bytes: int, model_bytes: int) -> int:
    """Count the bytes that the best weights may take. The last step's are in model/, so only earlier ones cost any."""
    cfg = technique.cfg
    evaluations = (cfg.max_steps - 1) // (cfg.eval_every or 1) + bool(checkpoint.listed(cfg.folder))
    evaluations = MOST if cfg.finds_its_length else evaluations
    if evaluations < 1 or cfg.val_fraction == 0 or not allowed(technique):
        return 0
    held = [*cfg.folder.glob(f"{STORE}/*"), *best_exports(cfg.folder)]  # each goes before its successor is written
    reusable = sum(file.stat().st_size for path in held for file in path.glob("*"))
    exports = 0 if cfg.finds_its_length else model_bytes + (weight_bytes if cfg.lora else 0)
    return max(0, min(MOST, evaluations) * weight_bytes + exports - reusable)


def check_early_stop(technique: Plain) -> None:
    if technique.cfg.early_stop and not allowed(technique):
        if technique.own_data:
            raise UserError("--early-stop needs the clients' losses, which a private run keeps at home; drop it")
        raise UserError(
            "--early-stop would choose the model by held-out private documents, with no noise; "
            "give --val-data that needs no protection, or drop it"
        )


def gains(evaluations: list[Evaluation]) -> list[Evaluation]:
    """Return the evaluations that each set a new lowest loss."""
    found: list[Evaluation] = []
    for step, loss in evaluations:
        if loss < (found[-1][1] if found else math.inf):
            found.append((step, loss))
    return found


def misses(evaluations: list[Evaluation], every: int) -> int:
    """Count the evaluations since the last gain. One made for a pause is ignored, so it cannot move the stop."""
    earlier = [-1, *(step for step, _ in evaluations)]
    regular = [item for item, before in zip(evaluations, earlier, strict=False) if item[0] // every > before // every]
    return len(regular) - 1 - regular.index(gains(regular)[-1]) if regular else 0


class Best:
    """Tracks the best step. All ranks make the same calls, and each that writes a model/ stores its weights."""

    def __init__(self, job: Job, strategy: Strategy, model: LanguageModel, step: int) -> None:
        self.job, self.strategy, self.model = job, strategy, model
        self.cfg, self.folder, self.peers, self.technique = job.cfg, job.cfg.folder, job.ranks.peers, job.technique
        self.active = allowed(job.technique)
        self.writes, self.plateau = has_a_folder(job), job.plateau
        self.measure = job.objective.measure
        known: Sequence[list[Any]] = self.peers.from_rank_0(lambda: self.recall(step)) if self.active else ([], [], [])
        self.evaluations: list[Evaluation] = [(int(at), loss) for at, loss in known[0]]
        self.gains: list[Evaluation] = [(int(at), loss) for at, loss in known[1]]  # the last is the best
        self.checkpoints: list[int] = list(map(int, known[2]))  # newest first
        self.stored = 0  # the step last stored; the model at step 0 is the user's own

    def counts(self, step: int) -> bool:
        """Whether that step may be the best.

        --epochs auto chooses only among its own checks, so that a pause or --eval-every cannot change its result.
        """
        return not self.plateau.goes_back or step in self.plateau.candidates or 0 < step <= self.plateau.began

    def recall(self, now: int) -> tuple[list[Evaluation], list[Evaluation], list[int]]:
        """The evaluations so far, the gains among those whose weights still exist, and the checkpoints' steps."""
        corrected = self.job.reading.get("corrected", -1)  # up to that step, the losses are of other text
        evaluations = [item for item in metrics_log.evaluations(self.folder) if item[0] > corrected]
        # A step has a second evaluation if the run went back from it.
        counted = sorted(item for item in dict(reversed(evaluations)).items() if self.counts(item[0]))
        at_hand = (0, now, exported_step(self.folder))
        usable = [item for item in counted if item[0] in at_hand or place(self.folder, item[0]).exists()]
        while (found := gains(usable)) and found[-1][0] not in at_hand and not is_whole(self.folder, *found[-1]):
            refuse_damaged(self.folder, found[-1][0])
            usable.remove(found[-1])
        if counted and (lowest := gains(counted)[-1]) not in found:
            why = "on another PC, or lost" if launcher.elastic() else "missing or damaged"
            best = f"{self.measure.at_best} {self.measure.held_out}"
            console.warn(f"step {lowest[0]} had the {best}, but its weights are {why}")
        return evaluations, found, [int(path.name.removeprefix("step-")) for path in checkpoint.listed(self.folder)]

    @property
    def step(self) -> int | None:
        return self.gains[-1][0] if self.gains else None

    @property
    def out_of_patience(self) -> bool:
        missed = misses(self.evaluations, self.cfg.eval_every or 1)
        return missed >= (self.cfg.early_stop or math.inf) or self.job.objective.has_nothing_left

    def note(self, step: int, loss: float) -> None:
        self.evaluations.append((step, loss))
        self.gains = gains([*self.gains, self.evaluations[-1]]) if self.counts(step) else self.gains

    def keep(self, step: int) -> None:
        """Store this step's weights if it is the best, before training moves on."""
        if step != self.step or step == self.stored:
            return
        self.stored = step
        with checkpoint.transfer(self.weights()) as weights:
            if self.writes:
                prune(self.folder, self.needed() - {step})
                store(self.folder, *self.gains[-1], weights)
        self.peers.gather()

    def to_go_back_to(self, now: int) -> int:
        """Return the step from which --epochs auto goes on: the best if its weights are whole, and else `now`."""
        if not (self.plateau.goes_back and self.step):
            return now
        return self.step if self.peers.from_rank_0(lambda: is_whole(self.folder, *self.gains[-1])) else now

    def restore(self, optimizer: torch.optim.Optimizer) -> None:
        """Give the model the best step's weights. The optimizer's averages soon follow, so they stay."""
        frozen = {f"model/{name}" for name, p in self.model.named_parameters() if not p.requires_grad}
        path, whole = place(self.folder, self.gains[-1][0]), self.technique.whole_model
        weights = partial(checkpoint.read, path, lambda name: not (whole and name in frozen))
        self.strategy.load_state(self.model, optimizer, checkpoint.broadcast(weights, self.job.ranks))

    def weights(self) -> NamedTensors:
        if self.technique.whole_model:  # without LoRA the export takes nothing from a base, so frozen weights count too
            named = self.model.named_parameters()
            return ((f"model/{name}", p.detach()) for name, p in named if p.requires_grad or not self.cfg.lora)
        stateless = torch.optim.SGD(self.model.parameters())  # or the optimizer's state would be sent as well
        return (item for item in self.strategy.state(self.model, stateless) if item[0].startswith("model/"))

    def needed(self) -> set[int]:
        """The steps to keep: the best as of each checkpoint, since the run may have to go on from any of them."""
        return {max((at for at, _ in self.gains if at <= saved), default=0) for saved in self.checkpoints}

    def saved(self, step: int) -> None:
        self.checkpoints = [step, *self.checkpoints][: checkpoint.KEEP]
        if self.writes and self.active:
            prune(self.folder, self.needed())

    def export(self, last: int) -> None:
        """Bring best/ up to date, or remove it if the best is the first model or the last."""
        if not self.writes or self.plateau.goes_back:  # then model/ comes from the best step
            return
        folder, cfg, wanted = self.folder, self.cfg, self.step if self.step not in (0, last) else None
        if wanted and BEST.are_current(folder, wanted, bool(cfg.lora), not cfg.skip_merge):
            return
        stored = wanted and is_whole(folder, *self.gains[-1])
        if wanted and not stored and wanted == exported_step(folder):
            return self.merge_the_only_copy(wanted)
        if not stored or wanted not in map(BEST.step_of, best_exports(folder)):  # a repair keeps the user's edits
            remove_exports(folder)
        if wanted and stored:
            refuse_foreign(folder)  # it may have been put there during the run
            export.write_from(Export.of(self.job, self.model.lm, wanted, place(folder, wanted), BEST))

    def merge_the_only_copy(self, step: int) -> None:
        """Make best/ again from best-adapter/, which is all that is left of the best step's weights."""
        model, adapter = BEST.folders(self.folder)
        whole = has_whole_weights(adapter) and BEST.step_of(adapter) == step
        if whole and not self.cfg.skip_merge and not BEST.is_current(model, step):
            refuse_foreign(self.folder)
            export.write_model(Export.of(self.job, self.model.lm, step, None, BEST))

    def knows(self, last: int) -> bool:
        """Whether there is a best step to speak of. With only the starting model's loss, nothing was compared."""
        return bool(self.gains) and (self.evaluations[-1][0] > 0 or not last)

    def facts(self, last: int) -> dict[str, Any]:
        step, loss = self.gains[-1] if self.knows(last) else (None, None)
        return {"best_step": step, "best_val_loss": loss}

    def in_words(self, last: int) -> str:
        """What the last line on the screen says of the validation loss."""
        if not (last and self.knows(last)):
            return ""
        (step, loss), (first, at_first) = self.gains[-1], self.evaluations[0]
        objective, measure = self.job.objective, self.measure
        if first == 0 and at_first <= loss:
            return f"no step beat the starting model's {measure.held_out} of {measure.from_loss(at_first):.4f}"
        if self.plateau.spends_held_out:
            return f"the validation loss was {loss:.4f} before the cool-down, which learns those rows too"
        if self.plateau.goes_back:
            verb = "is" if self.plateau.until else "so far is"
            return f"the {measure.at_best} {measure.held_out} {verb} {measure.from_loss(loss):.4f}"
        if step == last:
            return f"the last step is the best, with {objective.in_words(loss)}"
        written = best_exports(self.folder)
        where = f"in {written[0]}" if written else "of which this PC has no copy"
        return f"the best is step {step}, with {objective.in_words(loss)}, {where}"
