"""From the flags as they were typed to the Config of the run, which never changes afterwards.

Many defaults depend on the model, the tokenizer or the rows, so this reads those, though no weights. The values
collect in `flags`, beside those that the user has set, and become a Config at the very end. A flag that has no
default to work out is read from `asked`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import Any

import optim
from checkpoint import Saved
from config import KEEP, THINKING_TOKENS, Config, ModelSpec
from control import Ranks
from corpus import Corpus
from data import steps_per_epoch
from errors import UserError
from modeling import architecture
from modeling.derived import Derived
from objective import Objective
from planning import banner, corpora, mixing, received, row_length, schedule, scoring, sent_tokens, sizing
from planning.new_tokens import NewTokens
from planning.sizing import Flags
from reading.fields import Chat
from reading.sources import RUN_MARKER, find, find_as_in_version_3
from running import length
from running.plateau import Plateau
from system import console
from technique import Plain
from tokenizing import prompting, rules_1, rules_2, rules_3, template, tokens
from tokenizing.chat import sides_of
from tokenizing.dialect import Dialect
from tokenizing.markers import Thoughts, has_reasoning
from tokenizing.rows import Rows, split_rows
from tokenizing.tokenizer import add_tokens, from_json, load_tokenizer

DEMO_SEQ_LEN, DEMO_VAL_FRACTION = 128, 0.02


@dataclass(frozen=True, kw_only=True)
class Resolved:
    """The Config, and what had to be read for it. Job describes the fields that it shares."""

    cfg: Config
    architecture: Any
    derived: Derived
    new_tokens: NewTokens
    tokenizer: Any
    trained_tokenizer: str | None
    reading: dict[str, Any]
    corpora: list[Corpus]  # the training data, and the validation data if it has files of its own
    encoded: list[tokens.Tokens]  # of each corpus
    train: Rows
    val: Rows
    plateau: Plateau


def resolve(
    technique: Plain,
    objective: Objective,
    ranks: Ranks,
    saved: Saved | None,
    places: Flags,
    begin: Callable[[], None],
    own: Sequence[str] | None = None,
) -> Resolved:
    """`technique.cfg` has the flags as typed, and `places` says where their models are now. All ranks call it.

    `begin` opens the banner. It waits for the quick checks, so that such a mistake is all that the user sees.
    `own` is from own_functions.
    """
    asked, peers = technique.cfg, ranks.peers
    flags = {name: getattr(asked, name) for name in asked.typed_flags} | places
    began_with_all = saved and saved.state["settings"]["lora_targets"] == ["all"]
    if began_with_all and asked.lora and not asked.given(["lora_targets"]):
        flags["lora_targets"] = ("all",)  # that was the default when the run began
    if not (asked.data or asked.val_data):
        flags.setdefault("val_fraction", DEMO_VAL_FRACTION)
    if asked.eval_only:
        rules_from, has_fixed_rows = scoring.how_to_read(asked, saved, peers)
        used, begins_a_run = slice(-1, None), False  # of the corpora, the model sees only the last
    else:
        rules_from, has_fixed_rows = saved, bool(asked.seq_len)
        used, begins_a_run = slice(None), not saved
    reading = peers.from_rank_0(lambda: _rules_of_reading(asked, rules_from))
    is_old = reading["version"] < 4
    reads = not sent_tokens.are_awaited(technique)
    found, skipped = find_corpora(technique, objective, reading["version"]) if reads else ([], [])
    sizing.before_reading(asked, flags, found, saved, peers.from_rank_0)
    received.check_paths(vars(asked) | places, flags)
    with peers.one_per_pc_first():
        original = _read_the_models_config(flags, is_demo=not asked.data)
    begin()
    most = row_length.limit(technique, flags, original, found[used], reading["version"], has_fixed_rows) if reads else 0

    spec = ModelSpec.of(flags)
    trained = peers.from_rank_0(lambda: _trained_tokenizer(spec, found, saved)) if spec.trains_tokenizer else None
    with peers.one_per_pc_first():
        tokenizer = from_json(trained) if trained else load_tokenizer(spec, version=reading["version"])
        if tokenizer.chat_template and "keep" not in flags:
            flags["keep"] = _usual_keep(technique, objective, saved, own)
        add_tokens(tokenizer, spec.add_tokens)
        sizing.choose_shape(flags, original, tokenizer)
        architecture.configure(ModelSpec.of(flags), original, tokenizer)  # for its errors, ahead of the slow part
        if name := asked.chat_template:
            template.choose(tokenizer, name, spec.trust_remote_code, spec.revision(name))
        if asked.system is not None:
            prompting.set_system_message(tokenizer, asked.system)
        if reading.get("thinking") or (reads and not saved and _needs_thinking(technique, found[0], tokenizer)):
            reading["thinking"] = True  # a checkpoint keeps this
            prompting.switch_thinking_on(tokenizer)
        encoded = _encode(technique, found, tokenizer, most, saved, reading) if reads else []
        if reading["version"] < 3 and ranks.rank == 0 and reads:
            rules_2.warn_if_wrong(ModelSpec.of(flags), found[0], tokenizer)
    encoded, most = sent_tokens.share(technique, ranks, encoded, most, tokenizer, reading)
    if objective.makes_rows and _thinks(tokenizer):  # a PC that has joined knows that only now
        flags.setdefault("reply_tokens", THINKING_TOKENS)
    room = flags.get("reply_tokens", asked.reply_tokens) if objective.makes_rows else 0
    row_length.grow(flags, reading, encoded[used], most, room)
    encoded = [row_length.with_text_length(each, reading.get("text_seq_len") or flags["seq_len"]) for each in encoded]
    spec = ModelSpec.of(flags)  # a new model's context is its --seq-len, which may have grown
    config = architecture.configure(spec, original, tokenizer)
    new_tokens = NewTokens(technique, spec, config, tokenizer, encoded, ranks, begins_a_run)
    derived = new_tokens.make_room(saved)

    fraction, secret = flags.get("val_fraction"), technique.secret_data
    if asked.eval_only:
        train, val = scoring.rows_to_score(technique, ranks, saved, encoded, spec.seq_len, fraction)
    else:
        if reads:
            messages = sum(part.info.get("messages", 0) for each in encoded for part in each.all_parts)
            corpora.check_speaker(asked, found[0], technique.own_data, messages)
        own_val = encoded[1] if asked.val_data else None
        train, val = split_rows(encoded[0], own_val, spec.seq_len, fraction, asked.data_weights, secret)
        if not is_old:
            schedule.repeat_small_data(technique, flags, train, val)
    sizing.choose_training(asked, flags, train)
    epochs, batch_size = flags.get("epochs"), flags.get("batch_size", asked.batch_size)
    epoch = max(peers.gather(steps_per_epoch(train, batch_size)))  # of the largest client, if there are clients
    lr = optim.default_lr(asked, architecture.width(config))
    if asked.lora and (is_old or objective.reads_pairs):  # their rates were not chosen by the model's width
        lr = optim.LORA_LR
    schedule.choose(asked, flags, epoch, lr * objective.lr_factor, is_old)
    cfg = replace(technique.with_defaults(), **flags)

    if (cfg.early_stop or cfg.finds_its_length) and not len(val):
        flag = "--early-stop" if cfg.early_stop else "--epochs auto"
        raise UserError(f"{flag} needs a validation loss; give --val-data, or a --val-fraction above 0")
    if reads:
        banner.show_data(found, skipped, encoded, tokenizer, train, val)
    if asked.eval_only:
        mixing.show_validation(val)
    else:
        mixing.show_training(train, cfg)
        mixing.show_validation(val)
        sizing.show(cfg, epochs, train)
    _prepare_for_use(cfg, technique, tokenizer, encoded[0])
    return Resolved(
        cfg=cfg,
        architecture=config,
        derived=derived,
        new_tokens=new_tokens,
        tokenizer=tokenizer,
        trained_tokenizer=trained,
        reading=reading,
        corpora=found,
        encoded=encoded,
        train=train,
        val=val,
        plateau=length.plateau_of(cfg, saved, is_old, keeps_held_out=objective.makes_rows),
    )


def _usual_keep(technique: Plain, objective: Objective, saved: Saved | None, own: Sequence[str] | None) -> float | None:
    """A chat model's --keep. A script with its own step might learn the rehearsed text as if it were data."""
    cfg = technique.cfg
    if technique.hides_data or objective.needs_whole_steps or cfg.from_scratch or cfg.eval_only:
        return None
    if saved:  # it goes on as it began
        return saved.state["settings"].get("keep")
    return None if own is None or own else KEEP


def without_data(asked: Config) -> tuple[Config, Any]:
    """For --cards alone: the Config as far as the model decides it, and the model's Hugging Face config."""
    flags = asked.typed_flags
    original = _read_the_models_config(flags, is_demo=False)
    return replace(asked, **flags), architecture.configure(ModelSpec.of(flags), original, None)


def _read_the_models_config(flags: Flags, is_demo: bool) -> Any:
    """Load the model's config, and set the flags that follow from it: --seq-len, and --quantize for 4-bit files."""
    spec = ModelSpec.of(flags)
    config = architecture.load_config(spec)
    context = architecture.context(config)
    if context and spec.seq_len > context and not spec.from_scratch:
        raise UserError(f"--seq-len {spec.seq_len} is beyond the context of {spec.model}; use {context} or less")
    flags.setdefault("seq_len", min(context or 1024, DEMO_SEQ_LEN if is_demo else 1024))
    if architecture.quantization(config) == "4bit" and not spec.from_scratch:
        flags["quantize"] = "4bit"
    return config


def find_corpora(
    technique: Plain, objective: Objective, version: int = tokens.VERSION
) -> tuple[list[Corpus], list[str]]:
    """The training corpus, the validation corpus if there is one, and the files passed over."""
    find_sources = rules_2.find if version < 3 else find_as_in_version_3 if version == 3 else find
    kind_of_corpus = rules_2.SecondCorpus if version < 3 else rules_3.ThirdCorpus if version == 3 else Corpus
    twice: list[str] = []
    reads = technique.secret_data, technique.own_data, objective.reads_pairs
    found = corpora.find(technique.cfg, *reads, twice, find_sources, kind_of_corpus)
    if twice:
        names = banner.some(list(dict.fromkeys(twice)), 3)
        console.warn(f"a file counts once, however often it is named: {names}; --data-weights repeats a source")
    return found


def _rules_of_reading(cfg: Config, saved: Saved | None) -> dict[str, Any]:
    """The version of the rules for tokens. A run keeps what it began with. Version 1 needs its first day too."""
    if not saved:
        return {"version": tokens.VERSION}
    if saved.state["reading"] != {"version": 1}:
        return dict(saved.state["reading"])
    oldest = min(path.stat().st_mtime for path in (cfg.folder / RUN_MARKER, Path(saved.path)) if path.exists())
    return {"version": 1, "began": date.fromtimestamp(oldest).isoformat()}


def _trained_tokenizer(spec: ModelSpec, found: list[Corpus], saved: Saved | None) -> str:
    """A run keeps the tokenizer that it began with, even if another library version would train another."""
    if saved and saved.state["settings"]["tokenizer"] == spec.tokenizer:
        return str(saved.state["tokenizer"])
    return tokens.trained_tokenizer(str(spec.tokenizer), found)


def _thinks(tokenizer: Any) -> bool:
    thoughts = Thoughts(Dialect(tokenizer)) if tokenizer.chat_template else None
    return bool(thoughts and thoughts.known and not thoughts.off_by_default)


def _needs_thinking(technique: Plain, data: Corpus, tokenizer: Any) -> bool:
    """Whether the data has reasoning that the template would leave out. Private data may not decide that."""
    if technique.hides_data or not tokenizer.chat_template:
        return False
    if not Thoughts(Dialect(tokenizer)).off_by_default:
        return False
    chats = (chat for _, chat in data.of(data.sources).documents() if isinstance(chat, Chat))
    return any(has_reasoning(m) for chat in chats for side in sides_of(chat) for m in side.messages)


def _encode(
    technique: Plain, found: list[Corpus], tokenizer: Any, seq_len: int, saved: Saved | None, reading: dict[str, Any]
) -> list[tokens.Tokens]:
    cfg, apart = technique.cfg, technique.secret_data
    if not saved or reading["version"] != 1:
        rules = tokens.todays_rules(tokenizer, found[0].version, cfg.add_tokens)
        return [
            mixing.load_tokens(item, names if cfg.data_weights else (), tokenizer, seq_len, rules)
            if item.mixes
            else tokens.load_tokens(item, tokenizer, seq_len, apart, rules)
            for item, names in zip(found, (cfg.data, cfg.val_data), strict=False)
        ]
    console.row(
        "reading", "the first release began this run, so it goes on with the tokens and targets that it had then"
    )
    began, digests = date.fromisoformat(reading["began"]), saved.state["identity"]
    return [
        rules_1.load_tokens(item, tokenizer, seq_len, apart, digests.get(name), began)
        for item, name in zip(found, ("data", "validation data"), strict=False)
    ]


def _prepare_for_use(cfg: Config, technique: Plain, tokenizer: Any, data: tokens.Tokens) -> None:
    """Fit the chat template to the data. It is saved with the model, so it may say nothing about private data."""
    if not data.info["chat"]:
        return
    banner.show_missing_markers(cfg, tokenizer)
    infos = [] if technique.hides_data else [part.info for part in data.all_parts]
    notes = {note for info in infos for note in info.get("template", ())}
    reasons = any(info.get("has_reasoning") for info in infos)
    prompting.prepare_for_use(tokenizer, data.info.get("end_ids", ()), notes, reasons)
