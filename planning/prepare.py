"""From flags to a Job: read the data, work out the defaults, plan the memory, and say all of it."""

import math
import os
import secrets
from collections.abc import Sequence
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

import transformers

import optim
from checkpoint import Saved
from config import Config, objective_flags, spelling
from control import Ranks
from corpus import Corpus
from data import steps_per_epoch
from errors import UserError, import_extra
from job import Job
from modeling import architecture
from objective import Objective
from planning import (
    banner,
    choice,
    derived_config,
    dry_run,
    fast_path,
    inputs,
    making_room,
    memory_plan,
    mixing,
    other_data,
    pace,
    scoring,
    sharing,
    sizing,
)
from planning.corpora import find as find_in_flags
from planning.model_profile import profiler
from planning.objective_choice import objective_for
from reading.fields import Chat
from reading.sources import RUN_MARKER, find
from running import best, disk_space, length, prompts, run_folder, score
from running.base_files import TRAINED_TOKENIZER
from system import console, cpu_products, hardware, launcher, memory
from technique import Plain
from tokenizing import prompting, rules_1, rules_2, template, tokens
from tokenizing.dialect import Dialect
from tokenizing.rows import UNEVEN, all_rows, longest, split_rows
from tokenizing.thoughts import Thoughts, has_reasoning
from tokenizing.tokenizer import add_tokens, from_json, load_tokenizer, vocabulary_digest

DEMO_SEQ_LEN, DEMO_STEPS, DEMO_VAL_FRACTION, DEMO_LR = 128, 12, 0.02, 1e-4


def prepare(cfg: Config, ranks: Ranks, saved: Saved | None, technique: Plain, own: Sequence[str] | None = None) -> Job:
    """`own` is from own_functions. Without it, the planner chooses no technique that the flags do not name."""
    peers, asked = ranks.peers, cfg
    if cfg.eval_only:
        cfg = technique.update(scoring.flags_of_the_run(technique, objective_for(cfg), saved))
    cfg = technique.update(_with_the_runs_adapters(replace(cfg, **inputs.settle(cfg, ranks, saved)), saved))
    objective = objective_for(cfg)
    if objective.needs_whole_steps and not technique.whole_steps:
        flag = spelling(cfg.given(objective_flags())[0])
        raise UserError(f"{flag} ties a step's rows together, which privacy and --local-steps keep apart; drop it")
    if not cfg.eval_only:
        best.check_early_stop(technique)
    length.check(technique)
    check_start(technique, ranks)
    _tune_cpu(technique, ranks)
    workers = find_workers(ranks)
    shares = technique.shares(ranks, workers)
    cards = peers.gather(hardware.describe(ranks.device))
    precision, why = hardware.pick_precision("bf16" if cfg.lean else cfg.precision, cards, technique.secret_data)
    reading = peers.from_rank_0(lambda: rules_of_reading(cfg, saved))
    corpora, skipped = find_corpora(technique, objective, reading["version"])
    cfg = sizing.before_reading(cfg, corpora, saved, peers.from_rank_0)
    with peers.one_per_pc_first():
        original = architecture.load_config(cfg)
    cfg = replace(derived_config.with_stored_quantization(cfg, original), seq_len=choose_seq_len(cfg, original))
    if not cfg.data and not cfg.val_data and cfg.val_fraction is None:
        cfg = replace(cfg, val_fraction=DEMO_VAL_FRACTION)
    technique.update(cfg)
    banner.show_hardware(cfg, ranks, cards, precision, why)

    trained = peers.from_rank_0(lambda: trained_tokenizer(cfg, corpora, saved)) if cfg.trains_tokenizer else None
    with peers.one_per_pc_first():
        tokenizer = from_json(trained) if trained else load_tokenizer(cfg, version=reading["version"])
        add_tokens(tokenizer, cfg.add_tokens)
        cfg = technique.update(sizing.with_shape(cfg, original, tokenizer))
        config = architecture.configure(cfg, original, tokenizer)
        if cfg.chat_template:
            template.choose(tokenizer, cfg.chat_template, cfg.trust_remote_code, cfg.revision(cfg.chat_template))
        if reading.get("thinking") or (not saved and _needs_thinking(technique, corpora[0], tokenizer)):
            reading["thinking"] = True  # a checkpoint keeps this
            prompting.switch_thinking_on(tokenizer)
        encoded = encode_corpora(technique, corpora, tokenizer, saved, reading)
        if reading["version"] < tokens.VERSION and ranks.rank == 0:
            rules_2.warn_if_wrong(cfg, corpora[0], tokenizer)
    will_download = not saved and derived_config.lacks_weights(cfg, config, ranks)
    derived = derived_config.from_the_checkpoint(technique, saved)
    derived = derived_config.from_the_tokens(technique, derived, config, tokenizer, encoded, ranks, saved)
    if cfg.eval_only:
        train, val = scoring.rows_to_score(technique, ranks, saved, encoded)
    else:
        train, val = split_rows(cfg, encoded[0], encoded[1] if cfg.val_data else None, technique.secret_data)
    if (cfg.early_stop or cfg.finds_its_length) and not len(val):
        flag = "--early-stop" if cfg.early_stop else "--epochs auto"
        raise UserError(f"{flag} needs a validation loss; give --val-data, or a --val-fraction above 0")
    sized = cfg = technique.update(sizing.with_training(cfg, train))
    shares.batch_size = cfg.batch_size  # which --size may have just chosen
    epoch = max(peers.gather(steps_per_epoch(train, cfg.batch_size)))  # of the largest client, if there are clients
    cfg = objective.cfg = technique.update(with_defaults(technique, objective, epoch, architecture.width(config)))
    banner.show_data(corpora, skipped, encoded, tokenizer, train, val)
    mixing.show(train, val, cfg)
    sizing.show(cfg, sized.epochs, train)
    _prepare_for_use(technique, tokenizer, encoded[0])

    dtype = hardware.DTYPES[precision]
    most, usual, packed = max(longest(train), longest(val)), float(train.lengths.mean()), isinstance(train, UNEVEN)
    if technique.secret_data:  # the plan goes to every rank, so it must say nothing about the documents
        most, usual, packed = cfg.seq_len, cfg.seq_len, False
    shared = sharing.for_this_script(sharing.measure(technique, objective, train), own, ranks)
    lengths = sharing.first_lengths(train, cfg) if packed else ()
    profile = profiler(objective, config, ranks.device, dtype, most, packed, derived, shared, lengths)
    technique.check_model(needs := profile(cfg))
    if fast_path.choose(technique, needs, train, ranks) and not cfg.compile:
        cfg, needs = technique.update(replace(cfg, compile=True)), needs.compiled()
    request = choice.Request(asked, technique, needs, profile, own, resumes=bool(saved))
    chosen = making_room.choose(request, ranks, workers, usual)
    will_download &= not any(plan.advice and plan.chosen for plan in chosen.plans)  # else the run is refused below
    if will_download and derived_config.download_shows_more_rows(technique, derived, config, tokenizer, encoded, ranks):
        return prepare(asked, ranks, saved, technique, own)
    if chosen.technique is not technique:
        technique, shares = chosen.technique, chosen.technique.shares(ranks, workers)
        _tune_cpu(technique, ranks)
    plans, mine = chosen.plans, chosen.plans[ranks.rank]
    derived = replace(needs.derived, **mine.savers(), chosen=technique.chosen)
    cfg = objective.cfg = technique.cfg
    shares.by_prefix = derived.shares_prefixes
    chosen.show()
    banner.show_base(cfg, config, derived)
    shown = plans[ranks.rank - peers.local_rank :] if technique.own_data else plans
    banner.show_plan(technique, objective, needs, shown, shares, train)
    banner.show_padding(technique, needs, shown, usual, ranks.device.type)
    if derived.shares_prefixes and not cfg.eval_only:
        sharing.show(cfg, train, shares, shown)
    if not cfg.eval_only:
        length.say_if_too_short(technique, len(val) > 0)
    digests = {
        "tokenizer": vocabulary_digest(tokenizer),
        "data": encoded[0].info["digest"],
        "validation data": encoded[1].info["digest"] if cfg.val_data else f"{val.targets.sum()} held out",
    }
    traffic = technique.traffic(needs, ranks, len(workers), mine.micro_batch_size, float(train.lengths.mean()))
    job = Job(
        cfg=cfg,
        derived=derived,
        technique=technique,
        objective=objective,
        ranks=ranks,
        saved=saved,
        architecture=config,
        parameters=needs.parameters,
        tokenizer=tokenizer,
        trained_tokenizer=trained,
        end_ids=encoded[0].info.get("end_ids", []),
        train=train,
        val=val,
        digests=digests,
        dtype=dtype,
        micro_batch_size=mine.micro_batch_size,
        planned_memory=sum(mine.parts.values()),
        shares=shares,
        workers=workers,
        layers=mine.layers,
        bytes_per_step=int(traffic),
        micro_batch_tokens=mine.tokens,
        reading=reading,
        run_id=peers.from_rank_0(lambda: run_folder.begun(cfg, saved) or secrets.token_hex(4)),
    )
    if not cfg.dry_run:
        dry_run.refuse_if_too_large(chosen, ranks)
    objective.check(job.course)
    pace.show_link(job, needs)
    if cfg.show_rows:
        banner.show_rows(tokenizer, all_rows(encoded[0], cfg.seq_len), cfg.show_rows)
    elif cfg.dry_run:
        dry_run.show(job, needs, plans, chosen)
    else:
        memory.cap_memory(ranks.device, mine.budget)
        if ranks.rank == 0 and cfg.last_step > (saved.state["step"] if saved else 0):
            disk_space.check(technique, *memory_plan.disk_bytes(technique, needs, len(workers)), 4 * needs.trainable)
        made_from = inputs.origin_of(technique, ranks, corpora)
        job = replace(job, origin=made_from, flags=inputs.flags_to_record(asked, cfg, made_from))
        if not cfg.eval_only:
            other_data.refuse(job)
        if not saved and not cfg.eval_only:
            inputs.warn_if_not_as_pinned(asked, made_from)
    return job


def _with_the_runs_adapters(cfg: Config, saved: Saved | None) -> Config:
    """A run that has adapters on all layers keeps them without the flag, since that used to be the default."""
    had_all = saved and saved.state["settings"].get("lora_targets") == ["all"]
    return replace(cfg, lora_targets=("all",)) if cfg.lora and had_all and not cfg.given(["lora_targets"]) else cfg


def _tune_cpu(technique: Plain, ranks: Ranks) -> None:
    if ranks.device.type == "cpu":  # unpacking 4 bits leaves gaps, as FSDP does
        memory.tune_allocator(technique.keeps_freed_memory and not technique.cfg.quantize)
        if cpu_products.mkl_is_slow():
            cpu_products.use_onednn()


def check_start(technique: Plain, ranks: Ranks) -> None:
    """Refuse what a missing extra or the technique rules out, before the slow work and not after it."""
    cfg = technique.cfg
    if not (console.speaks() and os.isatty(1)):
        transformers.logging.disable_progress_bar()
    if cfg.lora:
        import_extra("peft", "--lora")
    technique.check(ranks)
    mark = Path(cfg.tokenizer or cfg.model, TRAINED_TOKENIZER)
    if (technique.secret_data or technique.own_data) and mark.exists():
        raise UserError(
            f"the tokenizer in {mark.parent} was trained on a run's text and would give it away; "
            f"name a published one, or delete {mark} if that text is public"
        )
    if cfg.quantize or cfg.lean:
        import_extra("bitsandbytes", "--lean" if cfg.lean else "--quantize")
    if cfg.prompts and ranks.rank == 0:
        prompts.typed_lines(cfg)
    if cfg.tensorboard and ranks.rank == 0:
        import_extra("tensorboard", "--tensorboard")


def find_workers(ranks: Ranks) -> list[list[int]]:
    nodes = ranks.peers.gather(ranks.peers.node)
    pcs = [[rank for rank in range(ranks.size) if nodes[rank] == node] for node in sorted(set(nodes))]
    return pcs if len(pcs) > 1 or launcher.elastic() else [[rank] for rank in range(ranks.size)]


def find_corpora(
    technique: Plain, objective: Objective, version: int = tokens.VERSION
) -> tuple[list[Corpus], list[str]]:
    """The training corpus, the validation corpus if there is one, and the files passed over."""
    find_sources, kind_of_corpus = (rules_2.find, rules_2.SecondCorpus) if version < tokens.VERSION else (find, Corpus)
    twice: list[str] = []
    reads = technique.secret_data, technique.own_data, objective.reads_pairs
    found = find_in_flags(technique.cfg, *reads, twice, find_sources, kind_of_corpus)
    if twice:
        names = banner.some(list(dict.fromkeys(twice)), 3)
        console.warn(f"a file counts once, however often it is named: {names}; --data-weights repeats a source")
    return found


def rules_of_reading(cfg: Config, saved: Saved | None) -> dict[str, Any]:
    """The version of the rules for tokens. A run keeps what it began with. Version 1 needs its first day too."""
    if saved and cfg.eval_only and not score.names_the_runs_files(cfg, saved):
        saved = None  # a score of other text should compare with any other run's
    if not saved or saved.state["reading"] != {"version": 1}:
        return dict(saved.state["reading"]) if saved else {"version": tokens.VERSION}
    oldest = min(path.stat().st_mtime for path in (cfg.folder / RUN_MARKER, Path(saved.path)) if path.exists())
    return {"version": 1, "began": date.fromtimestamp(oldest).isoformat()}


def encode_corpora(
    technique: Plain, corpora: list[Corpus], tokenizer: Any, saved: Saved | None, reading: dict[str, Any]
) -> list[tokens.Tokens]:
    cfg, apart = technique.cfg, technique.secret_data
    if not saved or reading["version"] != 1:
        return [
            mixing.load_tokens(cfg, item, names, tokenizer)
            if item.mixes
            else tokens.load_tokens(item, tokenizer, cfg.seq_len, apart)
            for item, names in zip(corpora, (cfg.data, cfg.val_data), strict=False)
        ]
    console.row(
        "reading", "the first release began this run, so it goes on with the tokens and targets that it had then"
    )
    began, digests = date.fromisoformat(reading["began"]), saved.state["identity"]
    return [
        rules_1.load_tokens(item, tokenizer, cfg.seq_len, apart, digests.get(name), began)
        for item, name in zip(corpora, ("data", "validation data"), strict=False)
    ]


def _needs_thinking(technique: Plain, data: Corpus, tokenizer: Any) -> bool:
    """Whether the data has reasoning that the template would leave out. Private data may not decide that."""
    if technique.secret_data or technique.own_data or not tokenizer.chat_template:
        return False
    if not Thoughts(Dialect(tokenizer)).off_by_default:
        return False
    chats = (chat for _, chat in data.of(data.sources).documents() if isinstance(chat, Chat))
    return any(has_reasoning(m) for chat in chats for side in (chat, chat.rejected) if side for m in side.messages)


def _prepare_for_use(technique: Plain, tokenizer: Any, data: tokens.Tokens) -> None:
    """The tokenizer is saved with the model, so it may say nothing about private data."""
    if not data.info["chat"]:
        return
    banner.show_missing_markers(technique.cfg, tokenizer)
    infos = [] if technique.secret_data or technique.own_data else [part.info for part in data.parts or [data]]
    notes = {note for info in infos for note in info.get("template", ())}
    reasons = any(info.get("has_reasoning") for info in infos)
    prompting.prepare_for_use(tokenizer, data.info.get("end_ids", ()), notes, reasons)


def choose_seq_len(cfg: Config, config: Any) -> int:
    context = architecture.context(config)
    if context and cfg.seq_len > context and not cfg.from_scratch:
        raise UserError(f"--seq-len {cfg.seq_len} is beyond the context of {cfg.model}; use {context} or less")
    return cfg.seq_len or min(context or 1024, 1024 if cfg.data else DEMO_SEQ_LEN)


def trained_tokenizer(cfg: Config, corpora: list[Corpus], saved: Saved | None) -> str:
    """A run keeps the tokenizer that it began with, even if another library version would train another."""
    if saved and saved.state["settings"]["tokenizer"] == cfg.tokenizer:
        return str(saved.state["tokenizer"])
    return tokens.trained_tokenizer(str(cfg.tokenizer), corpora)


def with_defaults(technique: Plain, objective: Objective, epoch: int, width: int) -> Config:
    cfg = technique.with_defaults()
    if isinstance(cfg.epochs, str):  # auto: the run ends by itself, and chooses its own evaluations
        steps = cfg.max_steps or max(length.MOST_EPOCHS * epoch, length.MOST_STEPS)
        warmup, eval_every = min(100, max(5, epoch // 10), steps // 10), steps
    else:
        by_epochs = math.ceil(round((cfg.epochs or 1) * epoch, 6))
        steps = cfg.max_steps or max(1, by_epochs if cfg.data or cfg.epochs else DEMO_STEPS)
        warmup, eval_every = min(100, steps // 10), max(50, steps // 10) if cfg.data else math.ceil(steps / 2)
    lr = cfg.lr or max(optim.default_lr(cfg, width) * objective.lr_factor, 0 if cfg.data else DEMO_LR)
    return replace(
        cfg,
        max_steps=steps,
        epochs="auto" if cfg.epochs == "auto" else None,
        lr=lr,
        min_lr=lr / 10 if cfg.min_lr is None else cfg.min_lr,
        warmup_steps=warmup if cfg.warmup_steps is None else cfg.warmup_steps,
        eval_every=cfg.eval_every or eval_every,
    )
