"""What a run, a checkpoint or an export was made from, and how to find those models again by their fingerprints."""

import hashlib
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from config import ModelSpec
from corpus import Corpus
from errors import UserError
from modeling import fingerprint
from reading.adapters import adapter_settings
from reading.sources import RUN_FOLDERS, RUN_MARKER, SUPERSEDED
from reading.upgrade import record_of
from system import checksums, console, private, storage
from tokenizing import cache

FILE = "origin.json"  # in an export
LOCAL = "a local model"  # what an export calls one, since a folder may be named after a person or the data
PATHS = ".base-paths"  # in an adapter of the third release
HELD = ".bases"  # in a run: its own links to the local models that it was made from (see base_files.py)
SOURCE = ".source.json"  # in each of those: the Reference to the folder that it was linked from
ADAPTED = ".adapted"  # in those on which an adapter has been exported
NOTES = "bases"  # in the user's cache: where the local bases of adapters are
Spec = TypeVar("Spec", bound=ModelSpec)


@dataclass(frozen=True)
class Reference:
    """A model that something was made from."""

    name: str  # on the Hub, or else the name of its run or folder
    fingerprint: str
    revision: str | None = None  # if it is on the Hub
    paths: tuple[str, ...] = ()  # where its own folder may be
    held: str | None = None  # where the run that was made from it has links to its files

    def record(self, folder: Path | None) -> dict[str, Any]:
        """The JSON for a file in `folder`. The path is also given relative to that, in case both move together."""
        ways = [[path, os.path.relpath(path, os.path.realpath(folder))] for path in self.paths[:1] if folder]
        return {"name": self.name, "fingerprint": self.fingerprint, "revision": self.revision, "paths": sum(ways, [])}

    @classmethod
    def read(cls, record: dict[str, Any], folder: Path, run: Path) -> "Reference":
        paths = (os.path.normpath(os.path.join(os.path.realpath(folder), way)) for way in record["paths"])
        held = None if record["revision"] else held_in(run, record["fingerprint"])
        return cls(record["name"], record["fingerprint"], record["revision"], tuple(dict.fromkeys(paths)), held)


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

    def record(self, run: Path | None = None) -> dict[str, Any]:
        """The JSON for a checkpoint of that run. Without a run it has no paths."""
        models = {role: each.record(run) for role, each in self.models.items()}
        return {"models": models, "chain": self.chain, "data": self.data}

    @classmethod
    def read(cls, record: dict[str, Any], run: Path) -> "Origin":
        models = {role: Reference.read(each, run, run) for role, each in record["models"].items()}
        return cls(models, record["chain"], record["data"])

    def public(self) -> "Origin":
        """What an export may say, since people upload it: nothing of the data, and no name that is not on the Hub."""
        models = {role: one if one.revision else Reference(LOCAL, one.fingerprint) for role, one in self.models.items()}
        return Origin(models, [each if each["revision"] else each | {"name": LOCAL} for each in self.chain])


def write(origin: Origin, aside: Path) -> None:
    """Record the origin in an export that is being written. Where an adapter's local base is, is noted outside it."""
    record = checksums.sealed(origin.public().record())
    (aside / FILE).write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")
    if (base := origin.base) and base.held and adapter_settings(str(aside)):
        with suppress(OSError):  # the run may have no links
            Path(base.held, ADAPTED).touch()
        with suppress(OSError), private.new_files():  # without the note, a copy of the adapter needs --base-model
            (notes := cache.place() / NOTES).mkdir(parents=True, exist_ok=True)
            name = f"{base.fingerprint[:12]}-{hashlib.sha256(os.fsencode(base.held)).hexdigest()[:12]}"
            storage.write_text(notes / name, json.dumps(base.record(None) | {"paths": [*base.paths, base.held]}))


def of_an_export(folder: Path) -> Origin:
    """What a folder was made from. It is empty if another program, or one of the first two releases, wrote it."""
    if FILE not in storage.ours(folder) and not (adapter_settings(str(folder)) and (folder / FILE).exists()):
        return Origin()
    real = Path(os.path.realpath(folder))
    written_at = real.parent if real.parent.name in (HELD, SUPERSEDED) else real  # those are one level further down
    try:
        origin = Origin.read(checksums.unsealed((folder / FILE).read_bytes()), written_at.parent)
    except (OSError, ValueError, KeyError, TypeError):
        raise UserError(f"{folder / FILE} is damaged or missing; the run's own command writes it again") from None
    if origin.base and origin.base.held and adapter_settings(str(folder)):
        return replace(origin, models=origin.models | {"base": _located(origin.base, folder, written_at)})
    return origin


def _located(base: Reference, adapter: Path, written_at: Path) -> Reference:
    """Add the paths of an adapter's local base: from its run, or for a copy of the adapter from the user's cache."""
    run = written_at.parent
    with suppress(OSError, ValueError, TypeError):
        paths = json.loads((adapter / PATHS).read_bytes())
        return Reference.read(base.record(None) | {"paths": paths}, written_at, run)
    if record := record_of(run):
        for known in Origin.read(record["origin"], run).models.values():
            if known.fingerprint == base.fingerprint:
                return known
    notes = map(checksums.read_record, sorted(cache.place().glob(f"{NOTES}/{base.fingerprint[:12]}-*")))
    return replace(base, paths=tuple(dict.fromkeys(path for note in notes for path in note.get("paths", ()))))


def name_for_peft(base: Reference) -> str:
    """The base in adapter_config.json. A local one is named by the run's links, as seen from the run's folder."""
    return f"{HELD}/{base.fingerprint[:12]}" if base.held else base.name


def held_in(run: Path, digest: str) -> str:
    return os.path.join(os.path.realpath(run), HELD, digest[:12])


def superseded(path: str | Path, digest: str) -> Path:
    """Where a run keeps an export that it has replaced, if a run of the third release needs it."""
    place = Path(os.path.realpath(path))
    return place.parent / SUPERSEDED / f"{place.name}-{digest[:12]}"


def is_replaceable(folder: str) -> bool:
    """Whether a run has written this model, and so may replace or delete it."""
    path = Path(os.path.realpath(folder))
    return path.parent.name == HELD or (path.name in RUN_FOLDERS and (path.parent / RUN_MARKER).exists())


def source_of(held: str) -> Reference | None:
    """The model that a folder of links was made from. None for any other folder."""
    record = checksums.read_record(Path(held, SOURCE))
    return Reference.read(record, Path(held), Path(held).parent.parent) if record else None


def refer_to(name: str, digest: str, revision: str | None, run: Path) -> Reference:
    """Make the run's Reference to a model. A model that is read from .bases/ keeps its original name and path."""
    if not os.path.isdir(name):
        return Reference(name, digest, revision)
    if source := source_of(name):
        place = next(filter(os.path.isdir, source.paths), source.paths[0])
        return Reference(source.name, digest, None, (place,), held_in(run, digest))
    path = os.path.realpath(name)
    return Reference(_short_name(Path(path)), digest, None, (path,), held_in(run, digest))


def _short_name(path: Path) -> str:
    """A local model's name, without any path."""
    if path.parent.name == SUPERSEDED:
        return path.parent.parent.name
    if path.parent.name == "snapshots":  # of the Hub's cache
        return path.parent.parent.name.removeprefix("models--").replace("--", "/")
    return path.parent.name if is_replaceable(str(path)) else path.name


def search(wanted: Reference, names: Iterable[str | None], reads: bool = True) -> str | None:
    """The first of these places that has the wanted model. Without `reads`, no weights are read to make sure."""
    for name in dict.fromkeys(filter(None, names)):
        for place in (console.nearby(superseded(name, wanted.fingerprint)), name):
            if not (os.path.isdir(place) or (wanted.revision and place == wanted.name)):
                continue
            if fingerprint.of(place, wanted.revision) == wanted.fingerprint if reads else _may_be(wanted, place):
                return place
    return None


def _may_be(wanted: Reference, place: str) -> bool:
    """Whether the place may still have the model. Its checksums tell if its run has written another there."""
    now, then = (checksums.read(Path(folder, storage.SUMS)) for folder in (place, wanted.held or place))
    return not then or now == then


def places(wanted: Reference, named: str) -> list[str]:
    """Where to look for a model: under the name that it is given now, where it was, and in the run's links."""
    others = [*wanted.paths, *filter(None, [wanted.held])]
    if any(map(is_replaceable, wanted.paths[:1])):  # its own run may write there again while it is being read
        others.sort(key=lambda place: place != wanted.held)
    return [named, *(console.nearby(path) for path in others if path != os.path.realpath(named))]


def find(wanted: Reference, named: str, needed_by: object, fix: str = "give --base-model", reads: bool = True) -> str:
    """Where the wanted model is now. `fix` tells the user how to point at one that has moved."""
    if found := search(wanted, places(wanted, named), reads):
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
    missing = console.nearby(wanted.paths[0]) if wanted.paths else LOCAL if wanted.name == LOCAL else named
    raise UserError(
        f"{needed_by} was made from {missing}, which is missing; if it has moved, {fix} with its new folder"
    )


def confirm(wanted: Reference, given: str, needed_by: object, reads: bool = True) -> str:
    """The place that --base-model gives, provided that it has the wanted model. No other place is tried."""
    if not os.path.isdir(given) and not fingerprint.revision_of(given):
        raise UserError(f"there is no model in --base-model {given}; name the folder that has its config.json")
    if found := search(wanted, [given], reads):
        return found
    if not reads or fingerprint.of(given) == wanted.fingerprint:
        return given
    raise UserError(f"--base-model {given} is not the model that {needed_by} was made from ({wanted.name}); name that")


def with_base(spec: Spec, fix: str = "give --base-model", reads: bool = True) -> Spec:
    """If the model is an adapter, find its base and return a spec that says where it is."""
    if not adapter_settings(spec.model):
        return spec
    if wanted := of_an_export(Path(spec.model)).base:
        if spec.base_model:
            return replace(spec, base_model=confirm(wanted, spec.base_model, spec.model, reads))
        found = find(wanted, spec.base, spec.model, fix, reads)
        return spec if found == spec.base else replace(spec, base_model=found)
    if console.speaks():
        console.aside(f"note: {spec.model} has no fingerprint of its base, so {spec.base} cannot be checked against it")
    return spec


def base_of(adapter: str) -> str:
    """Where an adapter's base seems to be, without reading any weights."""
    named, wanted = ModelSpec(model=adapter).base, of_an_export(Path(adapter)).base
    return (wanted and search(wanted, [wanted.held, *wanted.paths, named], reads=False)) or named


def of_data(data: Corpus) -> str:
    """A fingerprint of the data's files as they were read, whatever their names and however they are tokenized."""
    read = {name: watch.digest for name, watch in data.watched.items()}
    digests = [(read.get(each.file) or each.digest(), each.member and each.member.name) for each in data.sources]
    return hashlib.sha256(json.dumps(digests).encode()).hexdigest()
