"""The flags that a run was last trained with: in flags.txt for @FILE, and with a checksum for --resume."""

import glob
import json
import os
import shlex
from codecs import BOM_UTF8
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from errors import UserError
from flags import flag_file
from flags.arguments import REWARDS, spelling
from reading.sources import FLAGS, RUN_MARKER
from reading.upgrade import record_of
from system import checksums, console, storage

CLIENT = "{client}"
RECORD = ".flags.json"
_KEYWORDS = {"tokenizer": "char", "teacher": "self"}  # these name no file, even if there is one of that name
_HEADER = "# hometrain writes this file whenever the run trains. To repeat the run: @flags.txt --out ANOTHER"
_CHANGED = "# These flags hold since step {}. A repeat takes them from the start, and so ends with other weights."
# These belong to one command and not to the run. Only the person at the keyboard can trust a model's code.
OF_A_COMMAND = {"out", "resume", "overwrite", "stop_after", "eval_only", "dry_run", "show_rows", "trust_remote_code"}
OF_A_COMMAND |= {"trusted_network"}
# A flag that is typed after --resume takes the place of the run's flags that would contradict it.
_SPLITS = ("shard", "offload", "pipeline", "pipeline_layers")
_REPLACES = {
    **dict.fromkeys(("shard", "pipeline"), _SPLITS),
    **{"epochs": ("max_steps",), "val_data": ("val_fraction",), "val_fraction": ("val_data",)},
    **{"epsilon": ("noise_multiplier",), "noise_multiplier": ("epsilon",), "cards": ("memory_gb",)},
    **{"model": ("base_model",), "compile": ("no_compile",), "no_compile": ("compile",)},
    **{"secure_sum": ("no_secure_sum",), "no_secure_sum": ("secure_sum",)},
}


def _exists(word: str) -> bool:
    return os.path.exists(word) or bool(glob.glob(word.replace(CLIENT, "*"), recursive=True))


def _absolute(word: str) -> str:
    """A path made absolute. A name on the Hub stays as it is."""
    path = os.path.expanduser(word)
    if not _exists(path):
        return word
    return os.path.normpath(os.path.join(os.getcwd() if os.path.exists(path) else glob.escape(os.getcwd()), path))


def _found_again(word: str, then: str, now: str) -> str:
    """A path that was recorded when the run's folder was `then`. It may have moved along with that folder."""
    if not os.path.isabs(word):
        return word
    places = [word, os.path.normpath(os.path.join(now, os.path.relpath(word, then)))]
    return next((console.nearby(place) for place in places if _exists(place)), word)


def _each_path(flags: Mapping[str, Any], paths: Collection[str], change: Callable[[str], str]) -> dict[str, Any]:
    """The flags, with `change` applied to every path. A keyword is no path, and a path never becomes one."""
    changed = dict(flags)
    for name, value in flags.items():
        if name in paths and value != _KEYWORDS.get(name):
            new = change(value) if isinstance(value, str) else list(map(change, value))
            changed[name] = f"./{new}" if new == _KEYWORDS.get(name) else new
    return changed


def write(folder: Path, flags: Mapping[str, Any], paths: Collection[str], since: int = 0) -> None:
    """`paths` are the flags that may name files. They are made absolute, so that they hold from any folder.

    `since` is the last step that was trained with another length, rate or the like.
    """
    flags, ranks = _each_path(flags, paths, _absolute), int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    record = {"folder": os.path.realpath(folder), "ranks": ranks, "since": since, "flags": flags}
    earlier, file = checksums.read_record(folder / RECORD), folder / FLAGS
    storage.write_text(folder / RECORD, json.dumps(checksums.sealed(record), indent=1) + "\n")
    if file.exists() and not file.read_bytes().removeprefix(BOM_UTF8).startswith(_HEADER[:28].encode()):
        return console.row("kept", f"{file}, which is your own, so the run's flags are not written there")
    if file.exists() and file.read_bytes() not in (
        _as_text(each).encode() for each in (record, earlier) if "flags" in each
    ):
        storage.set_aside(file, "it has been edited")
    storage.write_text(file, _as_text(record))


def _as_text(record: Mapping[str, Any]) -> str:
    lines = flag_file.lines({name: value for name, value in record["flags"].items() if name != "out"})
    changed = [_CHANGED.format(record["since"])] if record.get("since") else []
    return "\n".join([_HEADER, *changed, *map(shlex.join, lines), ""]).encode(errors="backslashreplace").decode()


def recorded(folder: Path, paths: Collection[str]) -> dict[str, Any] | None:
    """The run's flags, with paths that hold from the current folder. None if the record is missing or damaged."""
    if checksums.KEY not in (record := checksums.read_record(folder / RECORD)):
        return None
    now = os.path.realpath(folder)
    return _each_path(record["flags"], paths, lambda word: _found_again(word, record["folder"], now))


def recorded_since(folder: Path) -> int:
    return int(checksums.read_record(folder / RECORD).get("since", 0))


def recorded_ranks(folder: Path) -> int | None:
    return checksums.read_record(folder / RECORD).get("ranks")


def _from_its_settings(folder: Path, defaults: Mapping[str, Any], paths: Collection[str]) -> dict[str, Any]:
    """The flags of a run that has no record of them. Its settings have the defaults filled in, and paths as typed."""
    settings = record_of(folder).get("settings")
    if not settings or settings["federated"]:  # a client's settings have only its own paths
        raise UserError(f"{folder / RECORD} is missing or damaged; go on with the run's whole command, not --resume")
    usual = json.loads(json.dumps(defaults))
    flags = {name: settings[name] for name in (usual.keys() & settings) - OF_A_COMMAND if settings[name] != usual[name]}
    out = Path(settings.get("out") or "runs/NAME")
    if not out.is_absolute():  # then it tells where the run was started
        started_in = os.path.join(os.path.realpath(folder), *[os.pardir] * len(out.parts))
        flags = _each_path(flags, paths, lambda word: _as_seen_from(started_in, word))
    return flags | ({"shard": "none"} if settings.get("unsplit") else {})


def _as_seen_from(folder: str, word: str) -> str:
    there = os.path.normpath(os.path.join(folder, word))
    return console.nearby(there) if _exists(there) and not _exists(word) else word


def to_resume(folder: Path, typed: Mapping[str, Any], defaults: Mapping[str, Any], paths: Collection[str]) -> list[str]:
    """The words to put before the typed flags, so that the run in `folder` goes on."""
    if not ((folder / RUN_MARKER).exists() or (folder / "checkpoints").is_dir()):
        raise UserError(f"there is no run in {folder}; give --resume the folder that was its --out")
    if typed.get("eval_only"):  # scoring takes what it needs from the checkpoint
        return flag_file.words_of({"out": str(folder)})
    flags = recorded(folder, paths)
    flags = _from_its_settings(folder, defaults, paths) if flags is None else flags
    if unknown := flags.keys() - defaults.keys():
        flag = spelling(min(unknown))
        raise UserError(f"the run in {folder} has the flag {flag}; go on with the version of hometrain that began it")
    began_here = checksums.read_record(folder / RECORD).get("folder") == os.path.realpath(folder)
    if (code := set(flags.get("reward", ())) - {*REWARDS}) and not (began_here or "reward" in typed):
        raise UserError(
            f"the run in {folder} has come from elsewhere, and would run the code in {min(code)}; "
            "if you trust that, give --reward again"
        )
    replaced = {old for new in typed for old in _REPLACES.get(new, ())}
    if "max_steps" in typed and flags.get("epochs") != "auto":  # beside auto, it is a limit
        replaced.add("epochs")
    if typed.get("epochs") == "auto":
        replaced.add("early_stop")
    flags = {name: value for name, value in flags.items() if name not in replaced}
    return flag_file.words_of({"out": str(folder)} | flags)
