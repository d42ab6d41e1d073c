"""--overwrite starts anew, but the command that began an unfinished run goes on with it, as any other command does.

A run that --overwrite has begun keeps a digest of that command in run.json until it finishes.
"""

import hashlib
import json
import os
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from config import Config
from errors import UserError
from modeling import fingerprint
from reading import sources
from reading.sources import RUN_MARKER
from reading.upgrade import newest_state
from system import checksums, storage

KEY = "command"  # in run.json
_ANY = ("hardware", "splitting the model", "the run")  # the groups of flags that change how a run goes, not its result
_FLAGS = {item.name: item.metadata for item in fields(Config) if item.metadata and item.metadata["group"] not in _ANY}
digests: dict[Path, str] = {}  # of this process's command, by its --out. Later, a Config has the defaults filled in.


def _content(value: Any) -> Any:
    """Hash the files that a flag names, since --overwrite after mending the data does ask for a new run."""
    if isinstance(value, tuple):
        on_the_hub = [name for name in value if name.startswith("hf:")]
        with suppress(UserError):  # reading the data will report it
            files, _ = sources.find([name for name in value if name not in on_the_hub], zips=True)
            return on_the_hub + [file.digest() for file in files]
        return value
    if os.path.isdir(value):
        return fingerprint.of(value) or os.path.realpath(value)
    return checksums.sha256(Path(value)) if os.path.isfile(value) else value


def _deciding_flags(cfg: Config) -> dict[str, Any]:
    return {name: value for name, value in cfg.typed_flags.items() if name in _FLAGS}


def note(cfg: Config) -> None:
    """Take the digest of a command, from the flags as they were typed."""
    digests.pop(cfg.folder, None)
    if cfg.overwrite:
        flags = _deciding_flags(cfg)
        flags |= {name: _content(getattr(cfg, name)) for name in flags if _FLAGS[name].get("path")}
        digests[cfg.folder] = hashlib.sha256(json.dumps(flags, sort_keys=True, default=str).encode()).hexdigest()


def began_the_run(cfg: Config) -> bool:
    """Whether the folder has an unfinished run that this very command began."""
    if KEY in (marker := checksums.read_record(cfg.folder / RUN_MARKER)):
        return bool(marker[KEY]) and marker[KEY] == digests.get(cfg.folder)
    state = newest_state(cfg.folder)  # an earlier release kept no digest, so its settings have to tell
    settings, flags = state.get("settings", {}), json.loads(json.dumps(_deciding_flags(cfg), default=str))
    if not settings.get("overwrite"):
        return False
    reached = state["plateau"].get("reached")  # after which --epochs auto took a fifth more
    if state["step"] >= min(settings["max_steps"], reached * 6 / 5 if reached else settings["max_steps"]):
        return False
    return all(settings.get(name) == value for name, value in flags.items() if name != "epochs" or value == "auto")


def forget(cfg: Config) -> None:
    """Call this when the run has finished. From then on, --overwrite replaces it."""
    marker = checksums.read_record(cfg.folder / RUN_MARKER)
    if marker.get(KEY) or cfg.overwrite:
        storage.write_text(cfg.folder / RUN_MARKER, json.dumps(marker | {KEY: None}) + "\n")
