"""What a run says before it starts: what it runs on, what it learns from, and how the work is split."""

import math
from collections import Counter
from itertools import chain, groupby, pairwise
from os.path import commonprefix
from typing import Any

import torch.distributed as dist

import technique
from config import Config
from control import Ranks
from corpus import Corpus
from data import steps_per_epoch
from modeling import architecture
from planning.needs import Needs
from planning.plan import Plan
from runtime.console import plural, printable, row, say, warn
from runtime.hardware import Card
from runtime.shares import Shares
from tokenizing.mixture import MixedRows
from tokenizing.rows import UNEVEN, ChatRows, Rows
from tokenizing.tokens import Tokens


def some(names: list[str], most: int) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def show_hardware(cfg: Config, ranks: Ranks, cards: list[Card], precision: str, why: str) -> None:
    if not cfg.data:
        say("This is a short demo. To train on your own text, add --data FILE.")
    names = " + ".join(f"{count} x {name}" for name, count in Counter(card["name"] for card in cards).items())
    row("devices", f"{names}, {dist.get_backend(ranks.gradients)}" if ranks.size > 1 else cards[0]["name"])
    row("precision", f"{precision} ({why})")


def show_data(
    corpora: list[Corpus], skipped: list[str], encoded: list[Tokens], tokenizer: Any, train: Rows, val: Rows
) -> None:
    for label, corpus, tokens in zip(("data", "val data"), corpora, encoded, strict=False):
        for part in tokens.parts or [tokens]:
            show_files(label, corpus, part)
    if skipped:
        row("skipped", some(skipped, 20))
    targets = [f"{len(rows):,} ({plural(int(rows.targets.sum()), 'target')})" for rows in (train, val)]
    row("rows", f"{targets[0]} to score" if train is val else f"{targets[0]} for training, {targets[1]} for validation")
    for rows in train.parts if isinstance(train, MixedRows) else [train]:
        if len(rows):
            row("example", example(tokenizer, rows) + "  (targets in [[ ]])")


def show_files(label: str, corpus: Corpus, tokens: Tokens) -> None:
    info = tokens.info
    how = ", ".join([*info["encodings"], *(f"field {name}" for name in info["fields"])])
    noun = "pair" if corpus.preferences else "conversation" if info["chat"] else "document"
    documents = plural(info["documents"], noun)
    files = some(info.get("files") or [source.name for source in corpus.sources], 3) + (f" ({how})" if how else "")
    row(label, f"{files}: {documents}, {plural(len(tokens.ids), 'token')}")
    lacking = "pairs with no difference" if corpus.preferences else "conversations with no target"
    left_out = info["left_out"] | {f"{lacking} in reach": info.get("without_target")}
    if counts := [f"{what}: {count:,}" for what, count in left_out.items() if count]:
        row("left out", "; ".join(counts))
    if any(what.startswith("rejected answers") for what in info["left_out"]):
        row("hint", "--dpo 0.1 learns from the rejected answers too")
    if info.get("has_ruby"):
        row("hint", "this text has Aozora Bunko's ruby or notes, which would be learnt as prose; add --clean aozora")
    if unused := info.get("unused"):
        row("not used", f"the fields {some(unused, 12)}; --text-field chooses others")
    notes = [f"{what}: {count:,}" for what, count in info.get("template", {}).items()]
    if rewritten := [note for note in notes if not note.startswith("dropped: ")]:
        row("rewritten", f"for the chat template, {'; '.join(rewritten)}")
    if dropped := [note.removeprefix("dropped: ") for note in notes if note not in rewritten]:
        row("dropped", f"by the chat template, {'; '.join(dropped)}; another --chat-template may keep them")
    if info.get("truncated"):
        row("truncated", f"{plural(info['truncated'], noun)}, at --seq-len")
    if "round_trip" in info:
        warn("the tokenizer cannot round-trip this text: {!r} comes back as {!r}".format(*info["round_trip"]))


def stretches(tokenizer: Any, ids: Any, wanted: Any) -> list[tuple[bool, str]]:
    """A row as text, and whether each stretch is a target. Decoded whole, since a token may be half a character."""

    def decode(count: int) -> str:
        return str(tokenizer.decode(ids[:count].tolist(), clean_up_tokenization_spaces=False))

    whole, found, count, start = decode(len(ids)), [], 0, 0
    for is_target, run in groupby([False, *wanted]):
        count += len(list(run))
        end = max(start, len(commonprefix([decode(count), whole])))
        found.append((is_target, printable(whole[start:end])))
        start = end
    return found


def example(tokenizer: Any, rows: Rows) -> str:
    ids, wanted = rows[0]
    if not isinstance(rows, ChatRows):
        ids, wanted = ids[:41], wanted[:40]
    shown = []
    for is_target, text in stretches(tokenizer, ids, wanted):
        text = text.rstrip("\ufffd")  # half a character, where the row was cut
        text = text if len(text) <= 100 else f"{text[:45]} ... {text[-50:]}"
        shown.append(f"[[{text}]]" if is_target else text)
    return "".join(shown[:4]) + (" ..." if len(shown) > 4 else "")


def show_rows(tokenizer: Any, rows: Rows, count: int) -> None:
    starts = rows.starts.tolist() if isinstance(rows, MixedRows) else [0, len(rows)]  # of a mix, each source's
    for number in chain.from_iterable(range(start, end)[:count] for start, end in pairwise(starts)):
        parts = stretches(tokenizer, *rows[number])
        row(f"row {number + 1}", "".join(f"[[{text}]]" if is_target else text for is_target, text in parts))


def show_model(cfg: Config, needs: Needs) -> None:
    kind = "from scratch" if cfg.from_scratch else "pretrained"
    lora = f", of which LoRA trains {needs.trainable / 1e6:.2f}M" if cfg.lora else ""
    row("model", f"{cfg.model}, {kind}, {needs.parameters / 1e6:.2f}M parameters{lora}")
    if cfg.lora:
        row("adapters", f"rank {cfg.lora}, on {', '.join(needs.adapted)}")
    if cfg.lean:
        row("lean", "bf16 weights, rounded at random, and 8-bit moments: the result differs slightly from AdamW's")


def show_inputs(plans: list[Plan]) -> None:
    if moved := [str(rank) for rank, plan in enumerate(plans) if plan.inputs_on_host]:
        row("inputs", f"the blocks' inputs wait for backward in host memory, to make room on rank {', '.join(moved)}")


def show_base(cfg: Config, config: Any) -> None:
    """What is done with a base that is more, or less, than plain weights for text."""
    if architecture.sets_tower_aside(cfg, config):
        row("text only", "the parts that see or hear are not loaded, and go into model/ unchanged")
    stored = None if cfg.from_scratch else architecture.quantization(config)
    if (stored or cfg.quantize) and not cfg.eval_only:
        weights = "in 4 bits" if cfg.quantize else f"unpacked from {stored}"
        into = f"the base's {stored} weights, unpacked" if stored else "the base's original weights"
        merge = "is not merged" if cfg.skip_merge else f"is merged into {into}, so model/ is not quantized"
        row("base", f"frozen weights are {weights}; the adapter {merge}")


def show_training(cfg: Config, needs: Needs, plans: list[Plan], shares: Shares, train: Rows) -> None:
    show_model(cfg, needs)
    show_inputs(plans)
    way = technique.of(cfg)
    way.show(plans, shares)
    if cfg.eval_only:
        return
    rows = shares.rows()
    plans = plans[: len(rows)]  # several ranks may work on one share
    micros = [math.ceil(count / plan.micro_batch_size) for count, plan in zip(rows, plans, strict=True)]
    split = " + ".join(map(str, rows)) + (" to begin with" if shares.auto else "")
    width = f"up to {cfg.seq_len:,} tokens" if isinstance(train, UNEVEN) else f"{cfg.seq_len:,} tokens"
    sizes = " + ".join(
        f"{n} of {min(count, p.micro_batch_size)}" for n, count, p in zip(micros, rows, plans, strict=True)
    )
    if plans[0].tokens:
        sizes = "of up to " + " + ".join(f"{plan.tokens:,}" for plan in plans) + " tokens"
    row("batch", f"{batch_of(cfg, width)}; by {way.sharer} {split}; micro-batches {sizes}")
    epochs = cfg.max_steps / steps_per_epoch(train, cfg.batch_size)
    row("training", f"{plural(cfg.max_steps, 'step')} ({epochs:.2f} epochs), {cfg.optimizer}, lr {cfg.lr:.3g}")
    row("out", str(cfg.folder))


def batch_of(cfg: Config, width: str) -> str:
    return plural(cfg.batch_size, "pair" if cfg.dpo else "row") + (" of twice " if cfg.dpo else " of ") + width
