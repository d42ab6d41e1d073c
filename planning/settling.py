"""The settings that follow from the model's files and from the checkpoint, and not from a flag."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import technique
from checkpoint import Saved
from config import Config
from control import Ranks
from errors import UserError
from modeling import architecture, vocabulary
from planning.banner import some
from runtime import console
from tokenizing.tokenizer import load_tokenizer
from tokenizing.tokens import Tokens


def by_the_model(cfg: Config, config: Any, saved: Saved | None) -> Config:
    packed = architecture.quantization(config) == "4bit" and not cfg.from_scratch
    rules = saved.state["settings"].get("rules", 1) if saved else cfg.rules
    return replace(cfg, rules=rules, quantize="4bit" if packed else cfg.quantize)


def by_the_tokens(
    cfg: Config, config: Any, tokenizer: Any, encoded: list[Tokens], ranks: Ranks, saved: Saved | None
) -> Config:
    """Makes room in `config` for new tokens, and chooses the rows that LoRA trains. A run keeps what it began with."""
    way, had = technique.of(cfg), config.get_text_config().vocab_size
    hidden = way.own_data or way.secret_data  # the model's shape must then say nothing about the data
    largest = max(item.info["largest_id"] for item in encoded)
    if saved:
        rows, trained = (saved.state["settings"].get(name) for name in ("vocabulary", "token_rows"))
    else:
        rows = vocabulary.rows_needed(cfg, tokenizer, 0 if hidden else largest)
    rows = rows if (rows or 0) > had else 0
    if largest >= (rows or had):
        raise UserError(
            f"the data has tokens that {cfg.model} lacks; in a new run, name their tokenizer with --tokenizer"
        )
    if rows:
        vocabulary.grow(config, rows)
        console.row("tokens", f"the embedding grows from {had:,} to {rows:,} rows")
    if not saved:
        ids = None if hidden else [part.ids for part in encoded[0].parts or encoded[:1]]
        trained = ranks.peers.from_rank_0(lambda: rows_to_train(cfg, config, tokenizer, range(had, rows), ids))
    if trained:
        names = [repr(tokenizer.convert_ids_to_tokens(number)) for number in trained]
        console.row("tokens", f"LoRA also trains the rows of {some(names, 6)}, which the model has not learnt")
    if cfg.tokenizer and not cfg.from_scratch:
        warn_if_renumbered(cfg, tokenizer)
    return replace(cfg, vocabulary=rows, token_rows=tuple(trained or ()))


def rows_to_train(cfg: Config, config: Any, tokenizer: Any, new: range, ids: Any) -> list[int]:
    goes_on = cfg.base != cfg.model  # from an adapter, which keeps the rows that it has
    if not cfg.lora or technique.of(cfg).secret_data or cfg.eval_only or goes_on:
        return []
    added = {*new, *tokenizer.convert_tokens_to_ids(list(cfg.add_tokens))}
    special = {token for part in ids or [None] for token in vocabulary.special_in(tokenizer, part)}
    return sorted(added | vocabulary.untrained(cfg, config, special - added))


def warn_if_renumbered(cfg: Config, tokenizer: Any) -> None:
    if Path(cfg.tokenizer or "") == Path(cfg.base):
        return
    try:
        own = load_tokenizer(replace(cfg, tokenizer=None, add_tokens=())).get_vocab()
    except UserError:  # the model comes without one
        return
    theirs = tokenizer.get_vocab()
    if sum(theirs.get(token) != number for token, number in own.items()) > len(own) / 10:
        console.warn(f"{cfg.tokenizer} numbers its tokens differently from {cfg.model}, which must learn them all anew")
