"""What a run says before it starts: what it runs on, what it learns from, and how the work is split."""

import math
from collections import Counter
from itertools import chain, groupby, pairwise
from os.path import commonprefix
from typing import Any

import torch.distributed as dist

from config import Config
from control import Ranks
from corpus import Corpus
from data import steps_per_epoch
from job import Job
from modeling import architecture
from modeling.derived import Derived
from planning import step_time
from planning.records import ModelProfile, RankPlan
from planning.search import Plan
from reading import folders, masking
from system.console import command, plural, printable, python, row, say, warn
from system.hardware import Card
from tokenizing.mixture import MixedRows
from tokenizing.replies import ReplyEncoder
from tokenizing.rows import ChatRows, Rows, parts_of
from tokenizing.tokens import Tokens

NOT_PROSE_FIX = 'write each conversation as {"messages": [...]}'


def some(names: list[str], most: int) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def millions(parameters: int) -> str:
    return f"{parameters / 1e9:.3g}B" if parameters >= 1e9 else f"{parameters / 1e6:.2f}M"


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
        for part in tokens.all_parts:
            show_files(label, corpus, part)
    for line in folders.explained(skipped):
        row("skipped", line)
    targets = [f"{len(rows):,} ({plural(int(rows.targets.sum()), 'target')})" for rows in (train, val)]
    row("rows", f"{targets[0]} to score" if train is val else f"{targets[0]} for training, {targets[1]} for validation")
    for rows in parts_of(train):
        if len(rows):
            row("example", example(tokenizer, rows) + "  (targets in [[ ]])")


def show_files(label: str, corpus: Corpus, tokens: Tokens) -> None:
    info = tokens.info
    how = ", ".join([*info["encodings"], *(f"field {name}" for name in info["fields"])])
    noun = "conversation" if info["chat"] else "document"
    noun = "pair" if corpus.preferences else "prompt" if corpus.prompts else noun
    documents = plural(info["documents"], noun)
    names = info.get("files") or [source.name for source in corpus.sources]
    unreadable = [folders.Skipped(names[number], reason) for number, reason in info.get("unreadable", [])]
    files = some([name for name in names if name not in unreadable], 3) + (f" ({how})" if how else "")
    row(label, f"{files}: {documents}, {plural(len(tokens.ids), 'token')}")
    for line in folders.explained(unreadable):
        row("skipped", line)
    lacking = "pairs with no difference" if corpus.preferences else "conversations with no target"
    left_out = info["left_out"] | {lacking: info.get("without_target")}
    left_out["replies that do not fit in --seq-len with their question"] = info.get("too_long")
    counts = [f"{what}: {count:,}" for what, count in left_out.items() if count]
    masked = [count for count in counts if count.startswith(masking.COUNTED)]
    if others := [count for count in counts if count not in masked]:
        row("left out", "; ".join(others))
    if masked and not corpus.private:  # even one count would tell that somebody's document has a secret
        row("masked", "; ".join(count.removeprefix(masking.COUNTED) for count in masked))
    if any(what.startswith("rejected answers") for what in info["left_out"]):
        row("hint", "--dpo 0.1 learns from the rejected answers too")
    for what, count in info.get("not_prose", {}).items():
        warn(f"{what} in {plural(count, 'record')} will be learnt as text; if that is not meant, {NOT_PROSE_FIX}")
    if unused := info.get("unused"):
        row("not used", f"the fields {some(unused, 12)}; --text-field chooses others")
    notes = [f"{what}: {count:,}" for what, count in info.get("template", {}).items()]
    if rewritten := [note for note in notes if not note.startswith("dropped: ")]:
        row("rewritten", f"for the chat template, {'; '.join(rewritten)}")
    if dropped := [note.removeprefix("dropped: ") for note in notes if note not in rewritten]:
        row("dropped", f"by the chat template, {'; '.join(dropped)}; another --chat-template may keep them")
    if info.get("split"):
        how = "without their earliest turns" if corpus.preferences else "split between turns"
        row("long", f"{plural(info['split'], noun)} beyond --seq-len, {how}")
    if info.get("truncated"):
        row("truncated", f"{plural(info['truncated'], noun)}, at --seq-len")
    if "round_trip" in info:
        warn("the tokenizer cannot round-trip this text: {!r} comes back as {!r}".format(*info["round_trip"]))


def show_missing_markers(cfg: Config, tokenizer: Any) -> None:
    """Warn if the template's markers are no single tokens, unless it is the model's own and was learnt so."""
    encoder = ReplyEncoder(tokenizer, cfg.seq_len)
    is_foreign = cfg.chat_template or encoder.endings.earlier not in encoder.endings.ids
    if is_foreign and (missing := encoder.missing_markers()):
        warn(
            "the chat template's markers are no tokens of this model, so they are spelt out in pieces; "
            f"to add them, start a new run with {command('--add-tokens', *missing)}"
        )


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


def show_model(cfg: Config, profile: ModelProfile) -> None:
    kind = "from scratch" if cfg.from_scratch else "pretrained"
    lora = f", of which LoRA trains {millions(profile.trainable)}" if cfg.lora else ""
    row("model", f"{cfg.model}, {kind}, {millions(profile.parameters)} parameters{lora}")
    if cfg.lora:
        row("adapters", f"rank {cfg.lora}, on {', '.join(profile.adapted)}")
    if profile.missing_kernels:
        install = command(python(), "-m", "pip", "install", *profile.missing_kernels)
        row("kernels", f"this hybrid's own layers run in plain PyTorch; for much faster kernels, run: {install}")
    if cfg.lean:
        row("lean", "bf16 with stochastic rounding, and 8-bit moments: the result differs slightly from AdamW's")


def show_padding(plan: Plan) -> None:
    """Say how much padding a rank's even share of a step has, if the model cannot pack conversations."""
    technique, load, profile = plan.technique, plan.loads[0], plan.loads[0].profile
    if profile.pads and profile.some_lengths:
        rows = min(math.ceil(technique.cfg.batch_size * technique.stages / len(plan.loads)), len(profile.some_lengths))
        count, tokens = step_time.micro_batches(technique, load, rows, plan.team.budgets[0].kind)
        wasted = max(0.0, 1 - rows * profile.usual_length / (count * tokens))
        taken = f"{rows} of them take {count:.1f} micro-batches on average, with {wasted:.0%} padding"
        row("padding", f"this model cannot pack conversations, so {taken}")


def show_savers(plans: list[RankPlan]) -> None:
    if moved := [str(rank) for rank, plan in enumerate(plans) if plan.savers["inputs_on_host"]]:
        row("offload", f"activations are offloaded to RAM, to make room on rank {', '.join(moved)}")
    if moved := [str(rank) for rank, plan in enumerate(plans) if plan.savers["embedding_on_host"]]:
        row("embedding", f"the frozen embedding stays in host memory, to make room on rank {', '.join(moved)}")
    if sizes := [plan.savers["loss_rows"] for plan in plans if plan.savers["loss_rows"]]:
        row("loss", f"the logits are computed for {min(sizes):,} tokens at a time, to make room")


def show_base(cfg: Config, config: Any, derived: Derived) -> None:
    """Say so if a multimodal model's vision or audio parts are set aside."""
    if architecture.sets_tower_aside(cfg, config, derived):
        row("text only", "the parts that see or hear are not loaded, and go into model/ unchanged")


def show_frozen_weights(cfg: Config, config: Any) -> None:
    stored = None if cfg.from_scratch else architecture.quantization(config)
    if stored or cfg.quantize:
        weights = "in 4 bits" if cfg.quantize else f"unpacked from {stored}"
        into = f"the base's {stored} weights, unpacked" if stored else "the base's original weights"
        merge = "is not merged" if cfg.skip_merge else f"is merged into {into}, so model/ is not quantized"
        row("base", f"frozen weights are {weights}; the adapter {merge}")


def show_training(job: Job, plans: list[RankPlan]) -> None:
    cfg, technique, objective, shares, train = job.cfg, job.technique, job.objective, job.shares, job.train
    rows = shares.rows()
    plans = plans[: len(rows)]  # several ranks may work on one share
    micros = [math.ceil(count / plan.micro_batch_size) for count, plan in zip(rows, plans, strict=True)]
    split = " + ".join(map(str, rows)) + (" to begin with" if shares.auto else "")
    width = f"{cfg.seq_len:,} tokens" if train.are_even else f"up to {cfg.seq_len:,} tokens"
    sizes = " + ".join(
        f"{n} of {min(count, p.micro_batch_size)}" for n, count, p in zip(micros, rows, plans, strict=True)
    )
    if plans[0].tokens:
        sizes = "of up to " + " + ".join(f"{plan.tokens:,}" for plan in plans) + " tokens"
    row("batch", f"{objective.describe_batch(width)}; by {technique.sharer} {split}; micro-batches {sizes}")
    epoch = steps_per_epoch(train, cfg.batch_size)
    length = f"{plural(cfg.max_steps, 'step')} ({cfg.max_steps / epoch:.2f} epochs)"
    if cfg.finds_its_length:
        goal = f"held-out {objective.measure.name} {objective.measure.improves}"
        length = f"while the {goal} (at most {plural(cfg.max_steps, 'step')}; an epoch has {epoch:,})"
    row("training", f"{length}, {cfg.optimizer}, lr {cfg.lr:.3g}")
    row("out", str(cfg.folder))
