"""Which of a run's folders a command uses: its newest step, be that an export or a checkpoint."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import checkpoint
from errors import UserError, first_line
from modeling.derived import Derived
from reading.adapters import adapter_settings
from reading.sources import RUN_FOLDERS
from reading.upgrade import upgrade
from running import best_files, export, integrity, run_folder
from system import console, storage


@dataclass(frozen=True)
class Source:
    """The folder to load, and what its run has recorded."""

    folder: Path
    run: Path
    state: dict[str, Any]  # a checkpoint's state.json, or else summary.json; empty for a folder that is no run's
    is_checkpoint: bool = False
    merged: Path | None = None  # the same weights merged, for when an adapter's base cannot be had

    @property
    def settings(self) -> dict[str, Any]:
        return dict(self.state.get("settings", {}))

    @property
    def derived(self) -> Derived:
        return Derived.of_a_run(self.settings)


def find(name: str, compare: bool = False) -> Source:
    """What to load for the folder that the user named, once its checksums have passed."""
    path = Path(name)
    whole = Path(os.path.abspath(path))
    places = [path / "model", path, path / "adapter"]
    folder = next(filter(_has_model, places), None)
    if saved := newer_checkpoint(path):
        return of_checkpoint(saved, path)
    if folder is None:
        if whole.name.startswith("step-") or (path / "state.json").exists():
            return of_checkpoint(path, whole.parent.parent)
        if damaged := checkpoint.listed(path):
            return of_checkpoint(damaged[0], path)
        raise UserError(f"there is no model in {name}; a run writes model/ when it finishes or is stopped")
    run = Path(console.nearby(whole.parent)) if folder == path else path
    is_export = storage.ours(folder) and (folder != path or whole.name in RUN_FOLDERS)
    source = Source(folder, run, run_folder.records(run) if is_export else {})
    is_best = best_files.stamp(folder) is not None
    adapter = run / (best_files.ADAPTER if is_best else "adapter")
    # Whoever names model/ itself gets the merged weights.
    in_four_bits = source.settings.get("quantize") and (folder != path or is_best)
    is_merged = source.settings.get("lora") and not adapter_settings(str(folder))
    if is_merged and (compare or in_four_bits) and _has_model(adapter):
        source = replace(source, folder=adapter, merged=folder)
    integrity.model(source.folder)
    return source


def newer_checkpoint(run: Path) -> Path | None:
    """The newest whole checkpoint, if the run has no export of that step: it is still training, or was killed."""
    folder = next(filter(_has_model, (run / "model", run / "adapter")), None)
    written = _step_of(folder) if folder else 0
    for path in checkpoint.listed(run):
        if written is None or int(path.name.removeprefix("step-")) <= written:
            break
        try:
            checkpoint.verify(path)
            return path
        except (ValueError, OSError) as damage:
            console.aside(f"warning: {path} is damaged ({damage}), and is passed over")
    return None


def _step_of(folder: Path) -> int | None:
    with suppress(OSError, ValueError):
        return int((folder / export.STEP).read_text())
    return None


def _has_model(folder: Path) -> bool:
    return (folder / "config.json").exists() or bool(adapter_settings(str(folder)))


def of_checkpoint(path: Path, run: Path) -> Source:
    others = [console.nearby(other) for other in checkpoint.listed(run) if other.name != path.name]
    advice = f"name {' or '.join(others) or 'a run or its checkpoints/step-N'}"
    if not path.is_dir():
        raise UserError(f"there is no checkpoint {path}; {advice}")
    try:
        state = checkpoint.verify(path).state
    except ValueError as damage:
        raise UserError(f"{path} is damaged ({damage}); restore it, or {advice}") from None
    except OSError as error:
        raise UserError(f"cannot read {path} ({first_line(error)}); check its permissions") from None
    if "settings" not in state:
        raise UserError(f"{path} is only a part of a run's state; {advice}")
    return Source(path, run, upgrade(state), is_checkpoint=True)


def note_step(source: Source, in_four_bits: bool) -> None:
    newest = source.state.get("step")  # of the run's checkpoints; the first release's adapter/ has no stamp of its own
    step, newer = best_files.stamp(source.folder) or newest, ""
    with suppress(OSError, ValueError):
        step = int((source.folder / export.STEP).read_text())
        if newest and newest > step:
            newer = f"; {source.run / 'checkpoints'}/step-{newest} is newer"
    if step:
        console.aside(f"loaded step {step} from {source.folder}{', on its base in 4 bits' * in_four_bits}{newer}")
