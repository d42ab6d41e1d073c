"""What a run, a checkpoint or an export was made from, and how to find that again by its fingerprint."""

import hashlib
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from config import Config
from corpus import Corpus
from errors import UserError
from modeling import fingerprint
from reading.adapters import adapter_settings
from reading.sources import RUN_FOLDERS, RUN_MARKER, SUPERSEDED
from system import checksums, console, storage

FILE = "origin.json"  # in an export; it has no local path, so that the folder can be published
PATHS = ".base-paths"  # in an adapter


@dataclass(frozen=True)
class Reference:
    """A model that something was made from."""

    name: str  # on the Hub, or else the name of its run or folder
    fingerprint: str
    revision: str | None = None  # if it is on the Hub
    paths: tuple[str, ...] = ()  # where its folder may be

    def seen_from(self, folder: Path) -> list[str]:
        """Its path, and the way there from `folder`, which still holds when both have moved together."""
        return [way for path in self.paths[:1] for way in (path, os.path.relpath(path, os.path.realpath(folder)))]

    def found_from(self, folder: Path, ways: Iterable[str]) -> "Reference":
        paths = (os.path.normpath(os.path.join(os.path.realpath(folder), way)) for way in ways)
        return replace(self, paths=tuple(dict.fromkeys(paths)))


@dataclass(frozen=True)
class Origin:
    models: dict[str, Reference] = field(default_factory=dict)  # "model", "base", "teacher" and "tokenizer"
    chain: list[dict[str, Any]] = field(default_factory=list)  # each earlier model's name and revision, newest first
    # By flag: a fingerprint, and each argument's name and bytes. A private or federated run records none.
    data: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def base(self) -> Reference | None:
        """The model that has the weights."""
        return self.models.get("base") or self.models.get("model")

    def for_a_checkpoint(self, run: Path) -> dict[str, Any]:
        models = {role: asdict(each) | {"paths": each.seen_from(run)} for role, each in self.models.items()}
        return asdict(self) | {"models": models}


def of_a_checkpoint(state: dict[str, Any], run: Path) -> Origin:
    """Empty for a checkpoint of an earlier release."""
    record: dict[str, Any] = state.get("origin") or {"models": {}}
    models = {role: Reference(**each).found_from(run, each["paths"]) for role, each in record["models"].items()}
    return Origin(models, record.get("chain", []), record.get("data", {}))


def write(origin: Origin, aside: Path, final: Path) -> None:
    """Into an export that is being written in `aside`, and will be named `final`."""
    models: dict[str, Any] = {role: asdict(each) | {"paths": []} for role, each in origin.models.items()}
    record = checksums.sealed(asdict(origin) | {"models": models})
    (aside / FILE).write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")
    if origin.base and adapter_settings(str(aside)):
        (aside / PATHS).write_text(json.dumps(origin.base.seen_from(final)), encoding="utf-8")


def of_an_export(folder: Path) -> Origin:
    """Empty for a folder that an earlier release or another program wrote."""
    if FILE not in storage.ours(folder) and not (adapter_settings(str(folder)) and (folder / FILE).exists()):
        return Origin()
    try:
        record = checksums.unsealed((folder / FILE).read_bytes())
        origin = of_a_checkpoint({"origin": {key: record[key] for key in ("models", "chain", "data")}}, folder)
    except (OSError, ValueError, KeyError, TypeError):
        raise UserError(f"{folder / FILE} is damaged or missing; the run's own command writes it again") from None
    with suppress(OSError, ValueError, TypeError):  # the adapter has been copied without its hidden files
        if origin.base:
            real = Path(os.path.realpath(folder))
            written_at = real.parent if real.parent.name == SUPERSEDED else real  # it was one level higher then
            base = origin.base.found_from(written_at, json.loads((folder / PATHS).read_bytes()))
            return replace(origin, models=origin.models | {"base": base})
    return origin


def short_name(name: str) -> str:
    """A model's name without any local path."""
    if not os.path.isdir(name):
        return name
    path = Path(os.path.realpath(name))
    if path.parent.name == SUPERSEDED:
        return path.parent.parent.name
    if path.parent.name == "snapshots":  # of the Hub's cache
        return path.parent.parent.name.removeprefix("models--").replace("--", "/")
    return path.parent.name if path.name in RUN_FOLDERS and (path.parent / RUN_MARKER).exists() else path.name


def superseded(path: str | Path, digest: str) -> Path:
    """Where a run keeps the export with this fingerprint once it has replaced it: see dependents.py."""
    place = Path(os.path.realpath(path))
    return place.parent / SUPERSEDED / f"{place.name}-{digest[:12]}"


def search(wanted: Reference, names: Iterable[str], reads: bool = True) -> str | None:
    """The first of these that is the wanted model. Without `reads`, the first that exists is believed."""
    for name in dict.fromkeys(names):
        for place in (console.nearby(superseded(name, wanted.fingerprint)), name):
            at_hand = os.path.isdir(place) or (wanted.revision and place == wanted.name)
            if at_hand and (not reads or fingerprint.of(place, wanted.revision) == wanted.fingerprint):
                return place
    return None


def find(wanted: Reference, named: str, needed_by: object, fix: str = "give --base-model", reads: bool = True) -> str:
    """Where the wanted model is now: at `named`, or where it was. `fix` says how to point at a moved one."""
    same = [path for path in wanted.paths if path == os.path.realpath(named)]
    if found := search(wanted, [named, *(console.nearby(path) for path in wanted.paths if path not in same)], reads):
        return found
    if wanted.revision and not os.path.isdir(named):
        raise UserError(
            f"{needed_by} needs {wanted.name} at revision {wanted.revision}, which is not on the Hub or is damaged; "
            f"try `hf auth login` if it is gated, or {fix} with a folder that has it"
        )
    if changed := next(filter(os.path.isdir, (*wanted.paths, *([] if wanted.paths else [named]))), None):
        raise UserError(
            f"{console.nearby(changed)} has changed since {needed_by} was made from it; "
            f"restore it, or {fix} with a folder that has the original"
        )
    missing = console.nearby(wanted.paths[0]) if wanted.paths else named
    raise UserError(
        f"{needed_by} was made from {missing}, which is missing; if it has moved, {fix} with its new folder"
    )


def confirm(wanted: Reference, given: str, needed_by: object, reads: bool = True) -> str:
    """--base-model has to be the wanted model, and no other place is tried."""
    if not os.path.isdir(given) and not fingerprint.revision_of(given):
        raise UserError(f"there is no model in --base-model {given}; name the folder that has its config.json")
    if found := search(wanted, [given], reads):
        return found
    if not reads or fingerprint.of(given) == wanted.fingerprint:
        return given
    raise UserError(f"--base-model {given} is not the model that {needed_by} was made from ({wanted.name}); name that")


def with_base(cfg: Config, fix: str = "give --base-model", reads: bool = True) -> Config:
    """If --model is an adapter, these flags with the place of the very base that it was trained on."""
    if not adapter_settings(cfg.model):
        return cfg
    if wanted := of_an_export(Path(cfg.model)).base:
        if cfg.base_model:
            return replace(cfg, base_model=confirm(wanted, cfg.base_model, cfg.model, reads))
        found = find(wanted, cfg.base, cfg.model, fix, reads)
        return cfg if found == cfg.base else replace(cfg, base_model=found)
    if console.speaks():
        console.aside(f"note: {cfg.model} has no fingerprint of its base, so {cfg.base} cannot be checked against it")
    return cfg


def base_of(adapter: str) -> str:
    """Where an adapter's base seems to be, without reading any weights."""
    named, wanted = Config(model=adapter).base, of_an_export(Path(adapter)).base
    return (wanted and search(wanted, [*wanted.paths, named], reads=False)) or named


def of_data(data: Corpus) -> str:
    """A fingerprint of its files as they were read, whatever their names and however they are tokenized."""
    read = {name: watch.digest for name, watch in data.watched.items()}
    digests = [(read.get(each.file) or each.digest(), each.member and each.member.name) for each in data.sources]
    return hashlib.sha256(json.dumps(digests).encode()).hexdigest()
