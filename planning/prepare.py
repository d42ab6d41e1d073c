"""From flags to a Job: read the data, work out the defaults, plan the memory, and say all of it."""

import math
import os
import secrets
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

import transformers

import corpus
import optim
import technique
from checkpoint import Saved
from config import Config
from control import Ranks
from corpus import Corpus, Source
from data import steps_per_epoch
from errors import UserError, import_extra
from job import Job
from modeling import architecture
from planning import banner, dry_run, mixing, pace, plan, settling, traffic
from planning.needs import measure
from running import best, run_folder, score
from running.export import TRAINED_TOKENIZER
from runtime import console, hardware, launcher, memory
from runtime.shares import Shares
from tokenizing import first_release, template, tokens
from tokenizing.rows import UNEVEN, all_rows, longest, make_rows
from tokenizing.tokenizer import add_tokens, from_json, load_tokenizer, vocabulary_digest

DEMO_SEQ_LEN, DEMO_STEPS, DEMO_VAL_FRACTION, DEMO_LR = 128, 12, 0.02, 1e-4
DPO_LR = 0.1  # of the rate for fine-tuning


def prepare(cfg: Config, ranks: Ranks, saved: Saved | None) -> Job:
    peers, way = ranks.peers, technique.of(cfg)
    cfg = score.with_the_runs_flags(cfg, saved) if cfg.eval_only else cfg
    best.check(cfg)
    check_extras(cfg, ranks)
    if ranks.device.type == "cpu":
        memory.tune_allocator(way.keeps_freed_memory and not cfg.quantize)  # unpacking leaves gaps, as FSDP does
    workers = find_workers(ranks)
    shares = make_shares(cfg, ranks, workers)
    cards = peers.gather(hardware.describe(ranks.device))
    precision, why = hardware.pick_precision("bf16" if cfg.lean else cfg.precision, cards, way.secret_data)
    corpora, skipped = find_data(cfg)
    with peers.one_per_pc_first():
        original = architecture.load_config(cfg)
    cfg = replace(settling.by_the_model(cfg, original, saved), seq_len=choose_seq_len(cfg, original))
    if not cfg.data and not cfg.val_data and cfg.val_fraction is None:
        cfg = replace(cfg, val_fraction=DEMO_VAL_FRACTION)
    banner.show_hardware(cfg, ranks, cards, precision, why)

    trained = peers.from_rank_0(lambda: trained_tokenizer(cfg, corpora, saved)) if cfg.trains_tokenizer else None
    reading = peers.from_rank_0(lambda: rules_of_reading(cfg, saved))
    with peers.one_per_pc_first():
        tokenizer = from_json(trained) if trained else load_tokenizer(cfg)
        add_tokens(tokenizer, cfg.add_tokens)
        config = architecture.configure(cfg, original, tokenizer)
        if cfg.chat_template:
            template.choose(tokenizer, cfg.chat_template, cfg.trust_remote_code)
        encoded = encode(cfg, corpora, tokenizer, saved, reading)
    cfg = settling.by_the_tokens(cfg, config, tokenizer, encoded, ranks, saved)
    if cfg.eval_only:
        train, val = score.rows(cfg, ranks, saved, encoded)
    else:
        train, val = make_rows(cfg, encoded[0], encoded[1] if cfg.val_data else None)
    if cfg.early_stop and not len(val):
        raise UserError("--early-stop needs a validation loss; give --val-data, or a --val-fraction above 0")
    epoch = max(peers.gather(steps_per_epoch(train, cfg.batch_size)))  # of the largest client, if there are clients
    cfg = work_out_defaults(cfg, epoch, architecture.width(config))
    banner.show_data(corpora, skipped, encoded, tokenizer, train, val)
    mixing.show(train, val, cfg)

    dtype = hardware.DTYPES[precision]
    most, usual = max(longest(train), longest(val)), float(train.lengths.mean())
    if way.secret_data:  # the plan goes to every rank, so it must say nothing about the documents
        most = usual = cfg.seq_len
    needs = measure(cfg, config, ranks.device, dtype, most, packed=isinstance(train, UNEVEN) and not way.secret_data)
    way.check_model(needs)
    mine = plan.fit(cfg, needs, ranks, usual)
    cfg = replace(cfg, inputs_on_host=mine.inputs_on_host)
    plans = [plan.Plan(**item) for item in peers.gather(vars(mine))]
    banner.show_base(cfg, config)
    banner.show_training(cfg, needs, plans[ranks.rank - peers.local_rank :] if way.own_data else plans, shares, train)
    digests = {
        "tokenizer": vocabulary_digest(tokenizer),
        "data": encoded[0].info["digest"],
        "validation data": encoded[1].info["digest"] if cfg.val_data else f"{val.targets.sum()} held out",
    }
    job = Job(
        cfg=cfg,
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
        bytes_per_step=traffic.bytes_per_step(cfg, needs, ranks, len(workers), mine.micro_batch_size, train),
        micro_batch_tokens=mine.tokens,
        reading=reading,
        run_id=peers.from_rank_0(lambda: run_folder.begun(cfg, saved) or secrets.token_hex(4)),
    )
    pace.show_link(job, needs)
    if cfg.show_rows:
        banner.show_rows(tokenizer, all_rows(encoded[0], cfg.seq_len), cfg.show_rows)
    elif cfg.dry_run:
        dry_run.show(job, needs, plans)
    else:
        plan.refuse_if_too_large(cfg, plans)
        memory.cap_memory(ranks.device, mine.budget)
        if ranks.rank == 0 and cfg.last_step > (saved.state["step"] if saved else 0):
            run_folder.check_disk(cfg, *plan.disk_bytes(cfg, needs, len(workers)), 4 * needs.trainable)
    return job


def check_extras(cfg: Config, ranks: Ranks) -> None:
    """Before the slow work, not after it."""
    if not (console.speaks() and os.isatty(1)):
        transformers.logging.disable_progress_bar()
    if cfg.lora:
        import_extra("peft", "--lora")
    way = technique.of(cfg)
    way.check(ranks)
    if (way.secret_data or way.own_data) and (mark := Path(cfg.tokenizer or cfg.model, TRAINED_TOKENIZER)).exists():
        raise UserError(
            f"the tokenizer in {mark.parent} was trained on a run's text and would give it away; "
            f"name a published one, or delete {mark} if that text is public"
        )
    if cfg.quantize or cfg.lean:
        import_extra("bitsandbytes", "--lean" if cfg.lean else "--quantize")
    if cfg.tensorboard and ranks.rank == 0:
        import_extra("tensorboard", "--tensorboard")


def find_workers(ranks: Ranks) -> list[list[int]]:
    nodes = ranks.peers.gather(ranks.peers.node)
    pcs = [[rank for rank in range(ranks.size) if nodes[rank] == node] for node in sorted(set(nodes))]
    return pcs if len(pcs) > 1 or launcher.elastic() else [[rank] for rank in range(ranks.size)]


def make_shares(cfg: Config, ranks: Ranks, workers: list[list[int]]) -> Shares:
    return technique.of(cfg).shares(ranks, workers)


def find_data(cfg: Config) -> tuple[list[Corpus], list[str]]:
    """The training corpus, the validation corpus if there is one, and the files passed over."""
    twice: list[str] = []
    zips = "aozora" in cfg.clean
    train, skipped = corpus.find(cfg.data, twice, zips) if cfg.data else ([Source(corpus.DEMO, "demo")], [])
    val, also_skipped = corpus.find(cfg.val_data, twice, zips)
    if twice:
        names = banner.some(list(dict.fromkeys(twice)), 3)
        console.warn(f"a file counts once, however often it is named: {names}; --data-weights repeats a source")
    held_out = {os.path.realpath(source.name) for source in val}
    train = [source for source in train if os.path.realpath(source.name) not in held_out]
    train = train or (val if cfg.eval_only else [])
    if not train:
        raise UserError("--val-data is the same as --data; give other files, or use --val-fraction")
    way = technique.of(cfg)
    mixes = not (way.secret_data or way.own_data)  # a source's size and loss are not for others to know
    whole = Corpus(
        train, cfg.text_field, cfg.encoding, way.secret_data, preferences=bool(cfg.dpo), mixes=mixes, clean=cfg.clean
    )
    return [whole.of(sources) for sources in (train, val) if sources], skipped + also_skipped


def rules_of_reading(cfg: Config, saved: Saved | None) -> dict[str, Any]:
    """A run keeps those that it began with. The first release's checkpoints name none."""
    if saved and cfg.eval_only and not score.names_the_runs_files(cfg, saved):
        saved = None  # a score of other text should compare with any other run's
    if not saved or saved.state.get("reading"):
        return dict(saved.state["reading"]) if saved else {"version": tokens.VERSION}
    oldest = min(path.stat().st_mtime for path in (cfg.folder / corpus.RUN_MARKER, Path(saved.path)) if path.exists())
    return {"version": 1, "began": date.fromtimestamp(oldest).isoformat()}


def encode(
    cfg: Config, corpora: list[Corpus], tokenizer: Any, saved: Saved | None, reading: dict[str, Any]
) -> list[tokens.Tokens]:
    apart = technique.of(cfg).secret_data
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
        first_release.load_tokens(item, tokenizer, cfg.seq_len, apart, digests.get(name), began)
        for item, name in zip(corpora, ("data", "validation data"), strict=False)
    ]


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


def work_out_defaults(cfg: Config, epoch: int, width: int) -> Config:
    by_epochs = math.ceil(round((cfg.epochs or 1) * epoch, 6))
    steps = cfg.max_steps or max(1, by_epochs if cfg.data or cfg.epochs else DEMO_STEPS)
    lr = cfg.lr or max(optim.default_lr(cfg, width) * (DPO_LR if cfg.dpo else 1), 0 if cfg.data else DEMO_LR)
    cfg = technique.of(cfg).with_defaults()
    return replace(
        cfg,
        max_steps=steps,
        epochs=None,
        lr=lr,
        min_lr=lr / 10 if cfg.min_lr is None else cfg.min_lr,
        warmup_steps=min(100, steps // 10) if cfg.warmup_steps is None else cfg.warmup_steps,
        eval_every=cfg.eval_every or (max(50, steps // 10) if cfg.data else math.ceil(steps / 2)),
    )
