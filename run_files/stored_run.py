"""Opening what a run has left: which folder to use, and the model, base and tokenizer as they were in training."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import transformers

import checkpoint
import corpus
from config import ModelSpec, flag_defaults, path_flags
from errors import UserError, first_line
from flags import run_flags
from modeling import architecture, files, fingerprint, vocabulary
from modeling.derived import Derived
from reading import sources
from reading.adapters import adapter_settings
from reading.upgrade import record_of, upgrade
from run_files import exports, origin
from run_files.exports import BEST, LAST
from run_files.origin import Origin
from system import console, hub, storage
from tokenizing import prompting, template
from tokenizing.chat import ChatEncoder
from tokenizing.tokenizer import add_tokens, from_json, load_tokenizer, vocabulary_digest


@dataclass(frozen=True)
class Stored:
    """A checkpoint or a model's folder, and what its run has recorded."""

    folder: Path
    run: Path
    state: dict[str, Any]  # a checkpoint's state.json, or else summary.json; empty for a folder that is no run's
    is_checkpoint: bool = False
    merged: Path | None = None  # the same weights merged, for when an adapter's base cannot be had

    @property
    def settings(self) -> dict[str, Any]:
        return flag_defaults() | {"model": str(self.folder)} | dict(self.state.get("settings", {}))

    @property
    def derived(self) -> Derived:
        return Derived.of_a_run(self.state.get("settings", {}))

    @property
    def origin(self) -> Origin:
        return Origin.read(self.state["origin"], self.run) if self.state else Origin()

    def spec(self, trust_remote_code: bool) -> ModelSpec:
        """The model that the run began from. Only the person at the keyboard can trust its code, and no file."""
        located = (self.state and run_flags.recorded(self.run, path_flags())) or {}
        paths = {name: located[name] for name in located.keys() & {"model", "base_model", "tokenizer"}}
        for_use = {"dropout": 0.0, "activation_checkpointing": False, "compile": False}
        return ModelSpec.of(self.settings | paths | for_use | {"trust_remote_code": trust_remote_code})


@dataclass(frozen=True, kw_only=True)
class Trained:
    """All about a run's model but its weights. An export takes it from the Job, or from a checkpoint."""

    spec: ModelSpec
    run: Path
    settings: dict[str, Any]
    derived: Derived
    architecture: Any  # the model's Hugging Face config
    tokenizer: Any
    trained_tokenizer: str | None
    end_ids: list[int]  # the tokens that end a reply
    origin: Origin


def find(name: str | Path, compare: bool = False) -> Stored:
    """The newest weights in the folder that the user has named, once their checksums have passed."""
    path, whole = Path(name), Path(os.path.abspath(name))
    if saved := newer_checkpoint(path):
        return of_checkpoint(saved, path)
    if not (folder := next(filter(_has_model, (path / "model", path, path / "adapter")), None)):
        if whole.name.startswith("step-") or (path / "state.json").exists():
            return of_checkpoint(path, whole.parent.parent)
        if damaged := checkpoint.listed(path):
            return of_checkpoint(damaged[0], path)
        raise UserError(f"there is no model in {name}; a run writes model/ when it finishes or is stopped")
    run = Path(console.nearby(whole.parent)) if folder == path else path
    is_export = storage.ours(folder) and (folder != path or whole.name in sources.RUN_FOLDERS)
    stored = Stored(folder, run, record_of(run) if is_export else {})
    is_best = BEST.step_of(folder) is not None
    adapter = run / (BEST if is_best else LAST).adapter
    in_four_bits = stored.settings["quantize"] and (folder != path or is_best)  # model/ by name means the merged one
    is_merged = stored.settings["lora"] and not adapter_settings(str(folder))
    if is_merged and (compare or in_four_bits) and _has_model(adapter):
        stored = replace(stored, folder=adapter, merged=folder)
    exports.check(stored.folder)
    return stored


def newer_checkpoint(run: Path) -> Path | None:
    """The newest whole checkpoint, if the run has no export of that step: it is still training, or was killed."""
    folder = next(filter(_has_model, LAST.folders(run)), None)
    written = LAST.step_of(folder) if folder else 0
    for path in checkpoint.listed(run):
        if written is None or int(path.name.removeprefix("step-")) <= written:
            break
        try:
            checkpoint.verify(path)
            return path
        except (ValueError, OSError) as damage:
            console.aside(f"warning: {path} is damaged ({damage}), and is passed over")
    return None


def _has_model(folder: Path) -> bool:
    return (folder / "config.json").exists() or bool(adapter_settings(str(folder)))


def of_checkpoint(path: Path, run: Path) -> Stored:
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
    return Stored(path, run, upgrade(state), is_checkpoint=True)


def with_runs_base(stored: Stored, spec: ModelSpec, base_model: str | None) -> ModelSpec:
    """The run's model, with the folders that it began from where they are now."""
    began = stored.origin if stored.origin.base else origin.of_an_export(stored.folder)  # a summary has no origin
    if not began.base:
        spec = _on(spec, base_model or spec.base)
        _check_base(stored, spec, by_identity=True)
        return spec
    if "base" in began.models:  # the run went on from an adapter, which gives the new one its shape
        fix = "put it back, or resume with --model"
        spec = replace(spec, model=origin.find(began.models["model"], spec.model, stored.run, fix))
    if base_model:
        return _on(spec, origin.confirm(began.base, base_model, stored.run))
    return _on(spec, origin.find(began.base, spec.base, stored.run))


def with_adapters_base(stored: Stored, adapter: ModelSpec) -> ModelSpec:
    """An exported adapter, with its base where that is now. On other weights it would answer wrongly, in silence."""
    began = stored.spec(adapter.trust_remote_code)
    if stored.state.get("identity") and began.base == began.model and not origin.of_an_export(stored.folder).base:
        _check_base(stored, replace(began, model=adapter.base), by_identity=True)  # only its checkpoints have a hash
        return adapter
    adapter = origin.with_base(adapter)
    _check_base(stored, adapter, by_identity=False)
    return adapter


def _on(spec: ModelSpec, base: str) -> ModelSpec:
    return replace(spec, base_model=base) if spec.base != spec.model else replace(spec, model=base)


def _check_base(stored: Stored, spec: ModelSpec, by_identity: bool) -> None:
    """Refuse a base that cannot be had, and with `by_identity` one that is not what the run's checkpoint names."""
    try:
        config = architecture.load_config(replace(spec, lora=1))  # without LoRA, a quantized base would be refused
        if not spec.from_scratch:
            named = getattr(config, "transformers_weights", None)
            files.fetch_weights(spec.base, named, "fetch them again", spec.revision(spec.base))
    except hub.Unreachable:
        raise
    except UserError as error:
        moved = "" if "--base-model" in str(error) else "; if it has moved, give --base-model with its new folder"
        raise UserError(f"{stored.folder} needs its base: {error}{moved}") from None
    began_from = by_identity and stored.state["identity"].get("model")
    if began_from and not fingerprint.matches(spec, began_from):
        raise UserError(f"{spec.model} has changed since the run began from it; restore it, or give --base-model")


def as_trained(stored: Stored, spec: ModelSpec) -> Trained:
    """A checkpoint's model, as the run built it. `spec` is from with_runs_base."""
    tokenizer, ends = _tokenizer(stored, spec)
    if vocabulary_digest(tokenizer) != stored.state["identity"]["tokenizer"]:
        raise UserError(f"the tokenizer of {spec.tokenizer or spec.model} has changed since the run began; restore it")
    config = architecture.configure(spec, architecture.load_config(spec), tokenizer)
    if stored.derived.vocabulary:
        vocabulary.grow(config, stored.derived.vocabulary)
    return Trained(
        spec=spec,
        run=stored.run,
        settings=stored.settings,
        derived=stored.derived,
        architecture=config,
        tokenizer=tokenizer,
        trained_tokenizer=stored.state["tokenizer"],
        end_ids=sorted(ends),
        origin=stored.origin,
    )


def end_ids(generation: Any) -> set[int]:
    ids = generation.eos_token_id
    return set(ids if isinstance(ids, list) else [ids]) - {None}


def _tokenizer(stored: Stored, spec: ModelSpec) -> tuple[Any, set[int]]:
    """A checkpoint's tokenizer, and the tokens that end a reply. It is made again if the run has exported none."""
    for folder in reversed(LAST.folders(stored.run)):
        if storage.ours(folder) and (folder / "generation_config.json").exists():
            tokenizer = load_tokenizer(ModelSpec(tokenizer=str(folder), trust_remote_code=spec.trust_remote_code))
            return tokenizer, end_ids(transformers.GenerationConfig.from_pretrained(folder))
    trained, reading = stored.state["tokenizer"], stored.state["reading"]
    tokenizer = from_json(trained) if trained else load_tokenizer(spec, "restore it", reading["version"])
    add_tokens(tokenizer, spec.add_tokens)
    if chat := stored.state["chat"]:
        tokenizer.chat_template = chat["template"]
        prompting.make_special(tokenizer, chat["end_ids"])
        return tokenizer, set(chat["end_ids"])
    # The first two releases stored no template, so it is chosen again as they chose it.
    named = stored.settings["chat_template"]
    if named or (not tokenizer.chat_template and _learnt_conversations(stored.settings)):
        template.choose(tokenizer, named, spec.trust_remote_code)
    if not (tokenizer.chat_template and tokenizer.is_fast):
        return tokenizer, set()
    if reading.get("thinking"):
        prompting.switch_thinking_on(tokenizer)
    return tokenizer, {tokenizer.eos_token_id, *ChatEncoder(tokenizer, spec.seq_len).end_ids}


def _learnt_conversations(settings: dict[str, Any]) -> bool:
    """Whether the run's data had conversations, which give a base model the simple template."""
    if settings["dpo"]:
        return True
    try:
        data = corpus.Corpus(sources.find(settings["data"])[0], settings["text_field"], settings["encoding"])
        alone = (data.of([file]) for file in data.sources)
        return any(file.has_conversations() and not file.speakers for file in alone)  # a chat log was read as text
    except UserError as error:
        console.aside(
            f"warning: continuing your text, since only the run's data tells whether it learnt to chat: {error}"
        )
        return False
