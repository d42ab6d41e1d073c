"""Find the very models that a run began from, pin those on the Hub, and record what the run is made from."""

import json
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from checkpoint import Saved
from config import Config, ModelSpec, spelling
from control import Ranks
from corpus import Corpus
from errors import UserError
from flags.checks import BUILT_IN, SELF
from flags.run_flags import CLIENT, OF_A_COMMAND
from modeling import files, fingerprint
from planning import received
from reading.adapters import adapter_settings
from run_files import base_files, exports, origin
from run_files.origin import Origin, Reference
from running import identity, run_folder
from running.summary import training_command
from system import console, hub, launcher, storage
from technique import Plain

_MODELS = ("model", "teacher")  # the flags that name weights


def _on_each_pc(ranks: Ranks, topic: str, work: Callable[[], Any]) -> Any:
    """One rank on each PC reads the files, and tells the others there what it has found or why it refuses."""
    peers = ranks.peers
    mine: tuple[Any, str | None]
    try:
        mine = work() if peers.local_rank == 0 else None, None
    except UserError as error:
        mine = None, str(error)
    if launcher.has_agent():  # this becomes flags and paths, so it stays out of the store, which other PCs can write
        note = Path(os.environ[launcher.FOLDER], f"{topic}.json")
        if peers.local_rank == 0:
            storage.write_text(note, json.dumps(mine))
        peers.gather()
        found, refusal = json.loads(note.read_bytes())
    else:
        found, refusal = peers.gather(mine)[ranks.rank - peers.local_rank]
    if refusal:
        raise UserError(refusal)
    return found


def settle(cfg: Config, ranks: Ranks, saved: Saved | None) -> dict[str, Any]:
    """The flags that put each model at the place where it is now, and each name on the Hub at one revision."""
    if changes := _on_each_pc(ranks, "places", lambda: places(cfg, saved)):
        changes["out"] = str(cfg.folder)  # the default folder is named after --model
    run_folder.refuse_to_replace_inputs(cfg, changes)
    changes["pin"] = received.pins(ranks.peers.from_rank_0(lambda: _revisions(vars(cfg) | changes, saved)))
    if launcher.has_code():
        changes["pin"] = tuple(_on_each_pc(ranks, "pins", lambda: _checked_on_the_hub(vars(cfg) | changes)))
    return dict(changes)


def _checked_on_the_hub(flags: dict[str, Any]) -> list[str]:
    """On a joined PC, check the settings of PC 0's models on the Hub. Returns pins that hold them as they were seen."""
    if not launcher.joined() or flags["trust_remote_code"]:
        return list(flags["pin"])
    seen = ModelSpec(pin=tuple(_revisions(flags, None))).pins
    for name, commit in seen.items():
        for file in received.SETTINGS:
            if path := hub.fetch_optional(name, file, commit):
                received.check_settings(Path(path))
    return list(map("@".join, (ModelSpec.of(flags).pins | seen).items()))


def fetch_small_files(spec: ModelSpec, ranks: Ranks) -> None:
    """Download the files that the export copies, such as the licence, since the network may be down by then.

    They come before the weights, so a start that finds the weights needs no network. All ranks call it.
    """
    name, revision = spec.base, spec.revision(spec.base)

    def fetch() -> None:
        if revision and not files.are_at_hand(name, revision=revision):
            for file in hub.listing(name, revision):
                if "/" not in file and base_files.matches(Path(file), [*base_files.SMALL_FILES, "*.py"]):
                    hub.fetch_optional(name, file, revision)

    _on_each_pc(ranks, "small-files", fetch)


def places(cfg: Config, saved: Saved | None) -> dict[str, Any]:
    """The flags that name a model which is now somewhere else, with its present place."""
    began, reads = Origin.read(saved.state["origin"], cfg.folder).models if saved else {}, not cfg.dry_run
    now = {flag: getattr(cfg, flag) for flag in (*_MODELS, "base_model", "tokenizer")}
    if cfg.base_model and not adapter_settings(cfg.model) and "base" not in began:
        if not saved:
            raise UserError(
                "--base-model says where the base of an adapter or a run has moved; name a model in --model"
            )
        if "model" in began:
            origin.confirm(began["model"], cfg.base_model, cfg.folder, reads)
        now |= {"model": cfg.base_model, "base_model": None}
    for flag in filter(now.get, _MODELS):
        now[flag] = _place(cfg, flag, now[flag], began)
        _warn_if_behind_its_run(Path(now[flag]))
    if (named := cfg.tokenizer) and (wanted := began.get("tokenizer")) and _has_had(wanted, named):
        now["tokenizer"] = origin.search(wanted, [named, wanted.held], reads) or named  # identity.py compares it too
    spec = ModelSpec.of(vars(cfg) | now)
    if wanted := began.get("base"):  # the run's own links may be all that is left of it
        found = origin.search(wanted, origin.places(wanted, spec.base), reads)
        spec = replace(spec, base_model=found) if found and found != spec.base else spec
    spec = origin.with_base(spec, reads=reads)
    if spec.base != spec.model:
        exports.check(Path(spec.base))
    now["base_model"] = spec.base_model
    return {flag: place for flag, place in now.items() if place != getattr(cfg, flag)}


def _has_had(wanted: Reference, named: str) -> bool:
    """Whether the run took that model from this folder. On another PC than the first, only its links tell."""
    source = origin.source_of(wanted.held) if wanted.held else None
    paths = {os.path.realpath(named), str(origin.superseded(named, wanted.fingerprint))}
    return not paths.isdisjoint((*wanted.paths, *(source.paths if source else ())))


def _place(cfg: Config, flag: str, named: str, began: dict[str, Reference]) -> str:
    """Where the model of a flag is now. A new name is left for identity.py, which refuses any other model."""
    path, wanted, needed_by = os.path.realpath(named), began.get(flag), str(cfg.folder)
    if not wanted and (digest := cfg.pins.get(path)):
        held = next((place for place, pinned in cfg.pins.items() if pinned == digest and place != path), None)
        wanted, needed_by = Reference(named, digest, None, (path,), held), "the run that --pin repeats"
    if not wanted or wanted.revision:
        return named
    if not _has_had(wanted, named):
        return origin.search(wanted, [named], not cfg.dry_run) or named
    is_a_base = flag == "model" and flag in began and "base" not in began
    fix = f"give {'--base-model' if is_a_base else spelling(flag)}"
    if (found := origin.find(wanted, named, needed_by, fix, not cfg.dry_run)) != named:
        console.row("found", f"{named} as the run began from it, in {found}")
    return found


def _warn_if_behind_its_run(folder: Path) -> None:
    if steps := exports.behind_its_run(folder):
        console.warn(
            f"{folder} is of step {steps[0]}, and its run has gone on to step {steps[1]} without writing it again; "
            f"to use that step, first run: {training_command('--resume', folder.parent, '--stop-after', steps[1])}"
        )


def _revisions(flags: dict[str, Any], saved: Saved | None) -> list[str]:
    """NAME@COMMIT for each model on the Hub that the run reads."""
    began = ModelSpec.of(flags | {"pin": (*(saved.state["settings"]["pin"] if saved else ()), *flags["pin"])})
    names = {began.base, *(flags[flag] for flag in (*_MODELS, "chat_template"))}
    names.add(None if began.trains_tokenizer else began.tokenizer)
    names.add(origin.base_of(flags["teacher"]) if flags["teacher"] and adapter_settings(flags["teacher"]) else None)
    names -= {None, BUILT_IN, SELF}
    # A revision that the run has had stays, even if the Hub cannot be reached now.
    found = {name: fingerprint.revision_of(name, began.revision(name)) or began.revision(name) for name in names}
    return sorted(f"{name}@{commit}" for name, commit in found.items() if commit and not os.path.exists(name))


def origin_of(technique: Plain, ranks: Ranks, corpora: list[Corpus]) -> Origin:
    """Take the fingerprints of the run's models and data. It reads every weight, and downloads those on the Hub."""
    cfg, named = technique.cfg, identity.models_read(technique.cfg)
    digests = _on_each_pc(
        ranks, "fingerprints", lambda: {role: fingerprint.of(name, cfg.revision(name)) for role, name in named.items()}
    )
    models = {
        role: origin.refer_to(name, digests[role], cfg.revision(name), cfg.folder)
        for role, name in named.items()
        if digests.get(role)
    }
    chain = _chain(cfg, models)
    wanted = origin.of_an_export(Path(cfg.model)).base if "base" in named else None
    for role, name in named.items():  # reading the data may have taken long
        if role not in models or (role == "base" and wanted and wanted.fingerprint != models[role].fingerprint):
            raise UserError(f"{name} has changed or moved while the run was starting; run the command again")
    if technique.hides_data:
        return Origin(models, chain)
    flags = ("data", "val_data") if cfg.data else ()
    data = ranks.peers.from_rank_0(
        lambda: {flag: _described(getattr(cfg, flag), each) for flag, each in zip(flags, corpora, strict=False)}
    )
    return Origin(models, chain, data)


def flags_to_record(asked: Config, cfg: Config, made_from: Origin) -> dict[str, Any]:
    """The flags that repeat the run. A local model is pinned to its fingerprint, as one on the Hub to its revision."""
    local = {role: each for role, each in made_from.models.items() if role in _MODELS and each.paths}
    pins = {each.paths[0]: each.fingerprint for each in local.values()} | _of_the_data(cfg, made_from)
    # If another run replaces such a model, a repeat finds it by this run's links.
    replaceable = [each for role, each in local.items() if origin.is_replaceable(getattr(cfg, role))]
    pins |= {str(each.held): each.fingerprint for each in replaceable}
    flags = asked.typed_flags | {"pin": (*cfg.pin, *map("@".join, pins.items()))}
    moved = [*_MODELS, "lora_targets", *asked.given(["base_model", "tokenizer"])]
    flags |= {name: getattr(cfg, name) for name in moved if getattr(cfg, name) != getattr(asked, name)}
    flags |= {role: each.paths[0] for role, each in local.items()}  # a link may be pointed elsewhere
    for_one_command = OF_A_COMMAND - ({"out"} if CLIENT in flags.get("out", "") else set())
    return {name: value for name, value in flags.items() if name not in for_one_command and value not in (None, ())}


def _of_the_data(cfg: Config, made_from: Origin) -> dict[str, str]:
    """The fingerprint of each flag's data, under the path of its first argument."""
    first = {flag: getattr(cfg, flag)[0] for flag in made_from.data}
    local = {flag: os.path.abspath(name) for flag, name in first.items() if not name.startswith("hf:")}
    return {path: made_from.data[flag]["fingerprint"] for flag, path in local.items()}


def warn_if_not_as_pinned(asked: Config, made_from: Origin) -> None:
    """Warn if the data differs from its --pin. It is no error, since other data is a good reason to repeat a run."""
    for path, digest in _of_the_data(asked, made_from).items():
        if asked.pins.get(path, digest) != digest:
            console.warn(f"the data from {console.nearby(path)} is not what the run that --pin repeats has read")


def _chain(cfg: Config, models: dict[str, Reference]) -> list[dict[str, Any]]:
    chain = []
    for role, name in (("model", cfg.model), ("base", cfg.base)):
        if role in models:
            chain.append({"name": models[role].name, "revision": models[role].revision})
            if earlier := origin.of_an_export(Path(name)).chain:
                return chain + earlier
    return chain


def _described(arguments: tuple[str, ...], data: Corpus) -> dict[str, Any]:
    sizes = [sum(source.size for source in data.sources if source.argument == at) for at in range(len(arguments))]
    on_the_hub = {
        source.argument: f"hf:{source.name.removeprefix('hf:')}" for source in data.sources if source.kind == "hub"
    }
    names = [on_the_hub.get(at) or os.path.basename(os.path.abspath(name)) for at, name in enumerate(arguments)]
    return {"fingerprint": origin.of_data(data), "files": [list(each) for each in zip(names, sizes, strict=True)]}
