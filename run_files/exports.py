"""A run's exported models: their folders, which step each is of, and whether they are still as they were written."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from errors import UserError
from reading.sources import RUN_MARKER
from reading.upgrade import record_of
from system import console, storage

GGUF = "gguf"  # what to_gguf.py writes in a run


@dataclass(frozen=True)
class Exports:
    """The names of one step's folders. Only LoRA has an adapter."""

    model: str
    adapter: str
    stamp: str  # the file in each that holds the step

    def folders(self, run: Path) -> tuple[Path, Path]:
        return run / self.model, run / self.adapter

    def step_of(self, folder: Path) -> int | None:
        with suppress(OSError, ValueError):
            return int((folder / self.stamp).read_text())
        return None

    def is_current(self, folder: Path, step: int) -> bool:
        """Whether the folder is of that step, and as it was written. The first release's adapter/ has no stamp."""
        for what in (changes := storage.changed(folder)).values():
            console.warn(f"in {folder}, {what}, so the folder is written again")
        unstamped = storage.ours(folder) and self.stamp not in storage.ours(folder)
        return not changes and bool(unstamped or self.step_of(folder) == step)

    def are_current(self, run: Path, step: int, lora: bool, merges: bool) -> bool:
        """Whether every folder that the run writes is of that step, and as it was written."""
        return all(self.is_current(run / name, step) for name in [self.adapter] * lora + [self.model] * merges)


# The stamps differ, so that a copy of model/ which the user has named best/ is not taken for ours.
LAST, BEST = Exports("model", "adapter", ".step"), Exports("best", "best-adapter", ".best-step")


def best_exports(run: Path) -> list[Path]:
    """Those of best/ and best-adapter/ that the run has written."""
    return [folder for folder in BEST.folders(run) if BEST.stamp in storage.ours(folder)]


def set_conversions_aside(run: Path) -> None:
    """Rename gguf/ before the run gets another model, or it would pass for that one."""
    if any((run / GGUF).rglob("*.gguf")):
        storage.set_aside(run / GGUF, "it is of an earlier model")


def has_whole_weights(folder: Path) -> bool:
    """Whether nothing in an export has changed but its settings, which people edit."""
    return all(map(storage.is_editable, storage.changed(folder)))


def check(folder: Path) -> None:
    """Check a model's folder before it is loaded. Only one that a run wrote has sums."""
    if not (folder / storage.SUMS).exists():
        return
    for name, what in storage.changed(folder).items():
        if storage.is_editable(name):
            console.warn(f"in {folder}, {what}; unless that is your work, the run's own command writes it again")
        elif not name.startswith("."):
            raise UserError(
                f"in {folder}, {what}; the run's own command writes it again, "
                f"or delete {storage.SUMS} there if the change is your work"
            )


def behind_its_run(folder: Path) -> tuple[int, int] | None:
    """The step of this model/ or adapter/ and that of its run's newest checkpoint, if the checkpoint is newer."""
    run, step = folder.resolve().parent, LAST.step_of(folder)
    with suppress(OSError):
        if step is not None and (run / RUN_MARKER).exists() and (newest := record_of(run).get("step", 0)) > step:
            return step, newest
    return None
