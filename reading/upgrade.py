"""What a run has recorded about itself, in today's format whichever release wrote it. The files are not changed."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from system import checksums

# What each key that has been added since the first release stands for in a record that lacks it.
_FIRST_SETTINGS = {"rules": 1, "vocabulary": 0, "token_rows": [], "pin": []}
_FIRST_STATE: dict[str, Any] = {"reading": {"version": 1}, "chat": None, "plateau": {}, "metrics": None, "identity": {}}
_FIRST_STATE |= {"origin": {"models": {}, "chain": [], "data": {}}}


def upgrade(record: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's state.json or a summary.json, with every key that has been added since it was written."""
    if "settings" not in record:
        return record
    settings = _FIRST_SETTINGS | record["settings"]
    if not settings.get("lora"):  # then it is only the default of that time
        settings["lora_targets"] = ["auto"]
    record = _FIRST_STATE | record | {"settings": settings}
    if not record.get("run"):  # a run from before there were ids is known by its inputs
        inputs = [record["identity"], *map(settings.get, ("seed", "batch_size", "lr", "max_steps"))]
        record["run"] = hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:8]
    return record


def newest_state(run: Path) -> dict[str, Any]:
    """The state.json of the run's newest checkpoint in which that file is intact, or nothing. No weights are read."""
    steps = [int(path.name[5:]) for path in run.glob("checkpoints/step-*") if re.fullmatch(r"step-\d+", path.name)]
    for step in sorted(steps, reverse=True):
        file = run / "checkpoints" / f"step-{step}" / "state.json"
        # A run under way removes its old checkpoints, so the file may be gone by the time that it is read.
        if not checksums.failing(file.with_name("SHA256SUMS"), [file.name]) and (state := checksums.read_record(file)):
            return upgrade(state)
    return {}


def record_of(run: Path) -> dict[str, Any]:
    """The run's newest state, or its summary if the checkpoints have been deleted. Nothing if it has neither."""
    record = newest_state(run) or upgrade(checksums.read_record(run / "summary.json"))
    return record if "settings" in record else {}
