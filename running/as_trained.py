"""A run's flags, base and tokenizer as they were in training, for a command that uses what the run has left."""

from dataclasses import replace
from typing import Any

import transformers

import corpus
from config import Config, path_flags
from errors import UserError
from modeling import architecture, files
from reading import run_flags
from reading.sources import find
from running import origin
from running.newest import Source
from system import console, hub, storage
from tokenizing import prompting, template
from tokenizing.chat import ChatEncoder
from tokenizing.tokenizer import add_tokens, from_json, load_tokenizer, vocabulary_digest

# The settings that decide a run's model and tokenizer. --trust-remote-code is never taken from a file.
_SETTINGS = (
    *(
        "model",
        "from_scratch",
        "layers",
        "heads",
        "width",
        "mlp_width",
        "seq_len",
        "seed",
        "lean",
        "device",
        "precision",
    ),
    *("lora", "lora_alpha", "lora_targets", "quantize"),
    *("tokenizer", "add_tokens", "chat_template", "data", "text_field", "encoding", "base_model", "pin"),
)


def flags_of(source: Source, trust_remote_code: bool) -> Config:
    """As the run had them, with its paths as they are from the current folder."""
    settings = {"model": str(source.folder), **source.settings}
    located = (source.state and run_flags.recorded(source.run, path_flags())) or {}
    settings |= {name: located[name] for name in located.keys() & {"model", "base_model", "tokenizer"}}
    kept: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in settings.items()
        if name in _SETTINGS
    }
    return Config(**kept, out=str(source.run), trust_remote_code=trust_remote_code)


def with_adapters_base(source: Source, run: Config, own: Config) -> Config:
    """An adapter on other weights than its own would answer wrongly, and nothing else would say so."""
    began_from = source.state.get("identity", {}).get("model")
    if origin.of_an_export(source.folder).base or not began_from or run.base != run.model:
        own = origin.with_base(own)
        _check_base(source, own, None)
    else:  # an earlier release wrote no fingerprint into the adapter, but one into its run's checkpoints
        _check_base(source, replace(run, model=own.base), began_from)
    return own


def with_runs_base(source: Source, cfg: Config, base_model: str | None) -> Config:
    """The flags, with the models that the run began from where they are now."""
    began = origin.of_a_checkpoint(source.state, source.run)
    began = began if began.base else origin.of_an_export(source.folder)  # the checkpoints may have been deleted
    if not began.base:
        cfg = _on(cfg, base_model or cfg.base)
        _check_base(source, cfg, source.state.get("identity", {}).get("model"))
        return cfg
    if "base" in began.models:  # the run went on from an adapter, which gives the new one its shape
        cfg = replace(
            cfg, model=origin.find(began.models["model"], cfg.model, source.run, "put it back, or resume with --model")
        )
    if base_model:
        found = origin.confirm(began.base, base_model, source.run)
    else:
        found = origin.find(began.base, cfg.base, source.run)
    return _on(cfg, found)


def _on(cfg: Config, base: str) -> Config:
    return replace(cfg, base_model=base) if cfg.base != cfg.model else replace(cfg, model=base)


def _check_base(source: Source, cfg: Config, began_from: str | None) -> None:
    """`began_from` is the hash that a checkpoint has of --model."""
    try:
        config = architecture.load_config(replace(cfg, lora=None if cfg.from_scratch else cfg.lora or 1, lean=False))
        if not cfg.from_scratch:
            named = getattr(config, "transformers_weights", None)
            files.fetch_weights(cfg.base, named, "fetch them again", cfg.revision(cfg.base))
    except hub.Unreachable:
        raise
    except UserError as error:
        moved = "" if "--base-model" in str(error) else "; if it has moved, give --base-model with its new folder"
        raise UserError(f"{source.folder} needs its base: {error}{moved}") from None
    if began_from and architecture.fingerprint(cfg) != began_from:
        raise UserError(f"{cfg.model} has changed since the run began from it; restore it, or give --base-model")


def end_ids(generation: Any) -> set[int]:
    ids = generation.eos_token_id
    return set(ids if isinstance(ids, list) else [ids]) - {None}


def tokenizer_of(source: Source, cfg: Config) -> tuple[Any, set[int]]:
    """A checkpoint's tokenizer, and the tokens that end a reply."""
    tokenizer, ends = _exported_or_made_again(source, cfg)
    if vocabulary_digest(tokenizer) != source.state["identity"]["tokenizer"]:
        raise UserError(f"the tokenizer of {cfg.tokenizer or cfg.model} has changed since the run began; restore it")
    return tokenizer, ends


def _exported_or_made_again(source: Source, cfg: Config) -> tuple[Any, set[int]]:
    for folder in (source.run / "adapter", source.run / "model"):
        if storage.ours(folder) and (folder / "generation_config.json").exists():
            tokenizer = load_tokenizer(Config(tokenizer=str(folder), trust_remote_code=cfg.trust_remote_code))
            return tokenizer, end_ids(transformers.GenerationConfig.from_pretrained(folder))
    trained, reading = source.state["tokenizer"], source.state["reading"]
    tokenizer = from_json(trained) if trained else load_tokenizer(cfg, "restore it", reading["version"])
    add_tokens(tokenizer, cfg.add_tokens)
    if chat := source.state["chat"]:  # an earlier release's checkpoint has none
        tokenizer.chat_template = chat["template"]
        prompting.make_special(tokenizer, chat["end_ids"])
        return tokenizer, set(chat["end_ids"])
    if cfg.chat_template or (not tokenizer.chat_template and _learnt_conversations(source, cfg)):
        template.choose(tokenizer, cfg.chat_template, cfg.trust_remote_code)
    if not (tokenizer.chat_template and tokenizer.is_fast):
        return tokenizer, set()
    if reading.get("thinking"):
        prompting.switch_thinking_on(tokenizer)
    return tokenizer, {tokenizer.eos_token_id, *ChatEncoder(tokenizer, cfg.seq_len).end_ids}


def _learnt_conversations(source: Source, cfg: Config) -> bool:
    """Conversations give a base model the simple template. A checkpoint does not say so, but the data does."""
    if source.settings.get("dpo"):
        return True
    try:
        data = corpus.Corpus(find(cfg.data)[0], cfg.text_field, cfg.encoding, speaker=cfg.speaker)
        alone = (data.of([file]) for file in data.sources)
        # Without --speaker, a run that an earlier release began has read a chat log as text.
        return any(file.has_conversations() and (cfg.speaker or not file.speakers) for file in alone)
    except UserError as error:
        console.aside(
            f"warning: continuing your text, since only the run's data tells whether it learnt to chat: {error}"
        )
        return False
