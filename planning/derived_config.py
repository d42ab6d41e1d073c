"""Work out what follows from the model's files, the data and the checkpoint, and not from a flag: see derived.py."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from checkpoint import Saved
from config import Config
from control import Ranks
from errors import UserError
from modeling import architecture, vocabulary
from modeling.derived import Derived
from planning.banner import some
from system import console, hub
from technique import Plain
from tokenizing.tokenizer import load_tokenizer
from tokenizing.tokens import Tokens


def with_stored_quantization(cfg: Config, config: Any) -> Config:
    """A model whose files are in 4 bits is trained as if --quantize had been given."""
    packed = architecture.quantization(config) == "4bit" and not cfg.from_scratch
    return replace(cfg, quantize="4bit") if packed else cfg


def from_the_checkpoint(technique: Plain, saved: Saved | None) -> Derived:
    """What is known before the data is read."""
    return replace(Derived.of_a_run(saved.state["settings"] if saved else {}), recomputes=technique.recomputes)


def from_the_tokens(
    technique: Plain,
    derived: Derived,
    config: Any,
    tokenizer: Any,
    encoded: list[Tokens],
    ranks: Ranks,
    saved: Saved | None,
) -> Derived:
    """Make room in `config` for new tokens, and choose the rows that LoRA trains. A run keeps what it began with."""
    cfg, had = technique.cfg, config.get_text_config().vocab_size
    hidden = technique.own_data or technique.secret_data  # the model's shape must then say nothing about the data
    largest = max(item.info["largest_id"] for item in encoded)
    if saved:
        rows, trained = derived.vocabulary, derived.token_rows
    else:
        rows = vocabulary.rows_needed(cfg, tokenizer, 0 if hidden else largest)
    rows = rows if rows > had else 0
    if largest >= (rows or had):
        raise UserError(
            f"the data has tokens that {cfg.model} lacks; in a new run, name their tokenizer with --tokenizer"
        )
    if rows:
        vocabulary.grow(config, rows)
        console.row("tokens", f"the embedding grows from {had:,} to {rows:,} rows")
    if not saved:
        ids = _ids(technique, encoded)
        trained = ranks.peers.from_rank_0(lambda: rows_to_train(technique, config, tokenizer, range(had, rows), ids))
    if trained:
        names = [repr(tokenizer.convert_ids_to_tokens(number)) for number in trained]
        console.row("tokens", f"LoRA also trains the rows of {some(names, 6)}, which the model has not learnt")
    if cfg.tokenizer and not cfg.from_scratch:
        warn_if_renumbered(cfg, tokenizer)
    return replace(derived, vocabulary=rows, token_rows=tuple(trained))


def rows_to_train(technique: Plain, config: Any, tokenizer: Any, new: range, ids: list[np.ndarray] | None) -> list[int]:
    cfg = technique.cfg
    if not _chooses_rows(technique):
        return []
    added = {*new, *tokenizer.convert_tokens_to_ids(list(cfg.add_tokens))}
    if not vocabulary.is_at_hand(cfg.base, cfg.revision(cfg.base), config):  # see download_shows_more_rows
        return sorted(added)
    return sorted(added | vocabulary.untrained(cfg, config, _special(tokenizer, ids) - added))


def lacks_weights(cfg: Config, config: Any, ranks: Ranks) -> bool:
    return bool(ranks.peers.from_rank_0(lambda: not vocabulary.is_at_hand(cfg.base, cfg.revision(cfg.base), config)))


def download_shows_more_rows(
    technique: Plain, derived: Derived, config: Any, tokenizer: Any, encoded: list[Tokens], ranks: Ranks
) -> bool:
    """Only the weights show which tokens are untrained, and they are not downloaded until a plan has been found."""
    if technique.cfg.dry_run or not _chooses_rows(technique):
        return False

    def look() -> bool:
        candidates = _special(tokenizer, _ids(technique, encoded)) - set(derived.token_rows)
        return bool(vocabulary.untrained(technique.cfg, config, candidates))

    if found := bool(ranks.peers.from_rank_0(look)):
        console.row("tokens", "the downloaded weights have rows that LoRA must train too, so the plan is made again")
    return found


def _chooses_rows(technique: Plain) -> bool:
    cfg = technique.cfg
    goes_on = cfg.base != cfg.model  # from an adapter, which keeps the rows that it has
    return bool(cfg.lora) and not (technique.secret_data or cfg.eval_only or goes_on)


def _ids(technique: Plain, encoded: list[Tokens]) -> list[np.ndarray] | None:
    hidden = technique.own_data or technique.secret_data
    return None if hidden else [part.ids for part in encoded[0].parts or encoded[:1]]


def _special(tokenizer: Any, ids: list[np.ndarray] | None) -> set[int]:
    parts: Sequence[np.ndarray | None] = [None] if ids is None else ids  # without the data, the template's tokens count
    return {token for part in parts for token in vocabulary.special_in(tokenizer, part)}


def warn_if_renumbered(cfg: Config, tokenizer: Any) -> None:
    if Path(cfg.tokenizer or "") == Path(cfg.base):
        return
    try:
        own = load_tokenizer(replace(cfg, tokenizer=None, add_tokens=())).get_vocab()
    except hub.Unreachable:
        raise
    except UserError:  # the model comes without one
        return
    theirs = tokenizer.get_vocab()
    if sum(theirs.get(token) != number for token, number in own.items()) > len(own) / 10:
        console.warn(f"{cfg.tokenizer} numbers its tokens differently from {cfg.model}, which must learn them all anew")
