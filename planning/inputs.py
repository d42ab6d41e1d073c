"""Find the very models that a run began from, pin those on the Hub, and record what the run is made from."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from checkpoint import Saved
from config import Config, spelling
from control import Ranks
from corpus import Corpus
from errors import UserError
from modeling import files, fingerprint
from reading.adapters import adapter_settings
from reading.contradictions import BUILT_IN
from reading.run_flags import CLIENT, OF_A_COMMAND
from running import base_files, export, integrity, origin, run_folder
from running.origin import Origin, Reference
from running.summary import training_command
from system import console, hub, storage
from technique import Plain

_MODELS = ("model", "teacher")  # the flags that name weights
_ON_THE_HUB = (*_MODELS, "base", "tokenizer", "chat_template")


def _on_each_pc(ranks: Ranks, work: Callable[[], Any]) -> Any:
    """One rank on each PC reads the files, and tells the others there what it has found or why it refuses."""
    peers = ranks.peers
    mine: tuple[Any, str | None]
    try:
        mine = work() if peers.local_rank == 0 else None, None
    except UserError as error:
        mine = None, str(error)
    found, refusal = peers.gather(mine)[ranks.rank - peers.local_rank]
    if refusal:
        raise UserError(refusal)
    return found


def settle(cfg: Config, ranks: Ranks, saved: Saved | None) -> dict[str, Any]:
    """The flags that put each model at the place where it is now, and each name on the Hub at one revision."""
    if changes := _on_each_pc(ranks, lambda: _places(cfg, saved)):
        changes["out"] = str(cfg.folder)  # the default folder is named after --model
    cfg = replace(cfg, **changes)
    run_folder.refuse_to_replace_inputs(cfg)
    pins = ranks.peers.from_rank_0(lambda: _revisions(cfg, saved))
    cfg = replace(cfg, pin=tuple(pins))
    if not (cfg.dry_run or cfg.eval_only or cfg.from_scratch):  # on every PC, though one may have a local copy
        _on_each_pc(ranks, lambda: _fetch_small_files(cfg.base, cfg.revision(cfg.base)))
    return changes | {"pin": cfg.pin}


def _fetch_small_files(name: str, revision: str | None) -> None:
    """The export copies these, such as the licence, and goes on without them if the network is down by then.

    They come before the weights, so a start that finds the weights needs no network.
    """
    for file in hub.listing(name, revision) if revision and not files.are_at_hand(name, revision=revision) else ():
        if "/" not in file and not base_files.matches(Path(file), [".*", *base_files.WEIGHTS]):
            hub.fetch_optional(name, file, revision)


def _places(cfg: Config, saved: Saved | None) -> dict[str, Any]:
    began, now = origin.of_a_checkpoint(saved.state if saved else {}, cfg.folder).models, cfg
    if cfg.base_model and not adapter_settings(cfg.model) and "base" not in began:
        if not saved:
            raise UserError(
                "--base-model says where the base of an adapter or a run has moved; name a model in --model"
            )
        if "model" in began:
            origin.confirm(began["model"], cfg.base_model, cfg.folder, not cfg.dry_run)
        now = replace(cfg, model=cfg.base_model, base_model=None)
    for flag in _MODELS:
        if named := getattr(now, flag):
            found: dict[str, Any] = {flag: _place(now, flag, named, began)}
            now = replace(now, **found)
            _warn_if_behind_its_run(Path(found[flag]))
    if now.tokenizer and "tokenizer" in began:  # identity.py compares the tokenizer itself
        now = replace(now, tokenizer=origin.search(began["tokenizer"], [now.tokenizer], reads=False) or now.tokenizer)
    if not now.base_model and "base" in began and not origin.of_an_export(Path(now.model)).base:
        now = replace(now, base_model=origin.search(began["base"], [now.base, *began["base"].paths], not cfg.dry_run))
    now = origin.with_base(now, reads=not cfg.dry_run)
    if now.base != now.model:
        integrity.model(Path(now.base))
    flags = (*_MODELS, "base_model", "tokenizer")
    return {name: getattr(now, name) for name in flags if getattr(now, name) != getattr(cfg, name)}


def _place(cfg: Config, flag: str, named: str, began: dict[str, Reference]) -> str:
    """A name that the run has not had is left for identity.py, which refuses it unless it is the same model."""
    path, wanted, needed_by = os.path.realpath(named), began.get(flag), str(cfg.folder)
    if not wanted and (pinned := cfg.pins.get(path)):
        wanted, needed_by = Reference(origin.short_name(named), pinned, None, (path,)), "the run that --pin repeats"
    if not wanted or wanted.revision:
        return named
    if {path, str(origin.superseded(path, wanted.fingerprint))}.isdisjoint(wanted.paths):
        return origin.search(wanted, [named], not cfg.dry_run) or named
    is_a_base = flag == "model" and flag in began and "base" not in began
    found = origin.find(
        wanted, named, needed_by, f"give {'--base-model' if is_a_base else spelling(flag)}", not cfg.dry_run
    )
    if found != named:
        console.row("found", f"{named} as the run began from it, in {found}")
    return found


def _warn_if_behind_its_run(folder: Path) -> None:
    if steps := export.behind_its_run(folder):
        console.warn(
            f"{folder} is of step {steps[0]}, and its run has gone on to step {steps[1]} without writing it again; "
            f"to use that step, first run: {training_command('--resume', folder.parent, '--stop-after', steps[1])}"
        )


def _revisions(cfg: Config, saved: Saved | None) -> list[str]:
    began = replace(cfg, pin=(*(saved.state["settings"]["pin"] if saved else ()), *cfg.pin))
    names = {getattr(cfg, flag) for flag in _ON_THE_HUB} - {
        None,
        BUILT_IN,
        cfg.tokenizer if cfg.trains_tokenizer else None,
    }
    names |= {adapter_settings(name).get("base_model_name_or_path") for name in cfg.other_models} - {None}
    # A revision that the run has had stays, even if the Hub cannot be reached now.
    found = {name: fingerprint.revision_of(name, began.revision(name)) or began.revision(name) for name in names}
    return sorted(f"{name}@{commit}" for name, commit in found.items() if commit and not os.path.exists(name))


def origin_of(technique: Plain, ranks: Ranks, corpora: list[Corpus]) -> Origin:
    """Reads every weight, and downloads those of a model on the Hub."""
    cfg = technique.cfg
    names = {"model": None if cfg.from_scratch else cfg.model, "base": cfg.base if cfg.base != cfg.model else None}
    names["teacher"] = None if cfg.eval_only else next(iter(cfg.other_models), None)
    names["tokenizer"] = cfg.tokenizer if cfg.tokenizer and origin.FILE in storage.ours(Path(cfg.tokenizer)) else None
    named = {role: name for role, name in names.items() if name}
    digests = _on_each_pc(
        ranks, lambda: {role: fingerprint.of(name, cfg.revision(name)) for role, name in named.items()}
    )
    models = {role: _reference(cfg, name, digests[role]) for role, name in named.items() if digests.get(role)}
    chain = _chain(cfg, models)
    wanted = origin.of_an_export(Path(cfg.model)).base if "base" in named else None
    for role, name in named.items():  # reading the data may have taken long
        if role not in models or (role == "base" and wanted and wanted.fingerprint != models[role].fingerprint):
            raise UserError(f"{name} has changed or moved while the run was starting; run the command again")
    if technique.secret_data or technique.own_data:
        return Origin(models, chain)
    flags = ("data", "val_data") if cfg.data else ()
    data = ranks.peers.from_rank_0(
        lambda: {flag: _described(getattr(cfg, flag), each) for flag, each in zip(flags, corpora, strict=False)}
    )
    return Origin(models, chain, data)


def flags_to_record(asked: Config, cfg: Config, made_from: Origin) -> dict[str, Any]:
    """Those that repeat the run. A local model is pinned to its fingerprint, as one on the Hub is to its revision."""
    local = {role: each for role, each in made_from.models.items() if role in _MODELS and each.paths}
    pins = {each.paths[0]: each.fingerprint for each in local.values()} | _of_the_data(cfg, made_from)
    flags = asked.typed_flags | {"pin": (*cfg.pin, *map("@".join, pins.items()))}
    moved = [*_MODELS, "base_model", "lora_targets", *["tokenizer"] * bool(asked.tokenizer)]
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
    """Other data is a good reason for a new run with the same flags, so it is not refused."""
    for path, digest in _of_the_data(asked, made_from).items():
        if asked.pins.get(path, digest) != digest:
            console.warn(f"the data from {console.nearby(path)} is not what the run that --pin repeats has read")


def _reference(cfg: Config, name: str, digest: str) -> Reference:
    if os.path.isdir(name):
        return Reference(origin.short_name(name), digest, None, (os.path.realpath(name),))
    return Reference(name, digest, cfg.revision(name))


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
