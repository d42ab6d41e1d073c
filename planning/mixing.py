"""A mix: with --data-weights each argument is a source, and without them text is one and conversations another."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from config import Config
from corpus import Corpus, Source
from data import steps_per_epoch
from errors import UserError
from reading import documents
from system.console import plural, row, warn
from tokenizing import tokens
from tokenizing.cache import Info
from tokenizing.mixture import MixedRows
from tokenizing.rows import Rows
from tokenizing.tokens import Rules, Tokens

MOST_PASSES = 4  # beyond about this many, repeats are worth ever less (Muennighoff et al., 2023)
KINDS = ("text", "conversations")


def load_tokens(
    corpus: Corpus, weighted: Sequence[str], tokenizer: Any, seq_len: int, rules: Rules | None = None
) -> Tokens:
    """Tokenize each source by itself. `weighted` is the flag's arguments, if --data-weights makes them sources."""
    groups: dict[tuple[int, bool], list[Source]] = {}
    for source, is_chat in zip(corpus.sources, kinds(corpus), strict=True):
        groups.setdefault((source.argument if weighted else int(is_chat), is_chat), []).append(source)
    if len(groups) == 1 and not weighted[1:]:
        return tokens.load_tokens(corpus, tokenizer, seq_len, rules=rules)
    names = weighted or KINDS
    parts: list[Tokens] = []
    earlier: list[Source] = []
    for number, name in enumerate(names):
        own = [groups[number, kind] for kind in (False, True) if (number, kind) in groups]
        if not own:
            raise UserError(f"every file of {name} is named before, or is in --val-data; leave it out, with its weight")
        for sources in own:
            part = tokens.load_tokens(corpus.of(sources, earlier), tokenizer, seq_len, rules=rules)
            parts.append(replace(part, info=part.info | {"source": number, "files": [s.name for s in sources]}))
            earlier = earlier + sources
    infos = [part.info for part in parts]
    info: Info = {
        "names": list(names),
        "digest": hashlib.sha256(json.dumps([[i["source"], i["digest"]] for i in infos]).encode()).hexdigest(),
        "end_ids": sorted({token for i in infos for token in i.get("end_ids", ())}),
        "chat": any(i["chat"] for i in infos),
        "largest_id": max(i["largest_id"] for i in infos),
        "truncated": max(i.get("truncated", 0) for i in infos),
    }
    return Tokens(np.empty(0), np.empty(0), np.empty(0), info, tuple(parts))


def has_chats(corpus: Corpus) -> bool:
    return corpus.of(corpus.sources).has_conversations() or any(kinds(corpus))


def kinds(corpus: Corpus) -> list[bool]:
    """Whether each file has conversations. One that has nothing goes with its neighbours."""
    if (all_are := bool(corpus.preferences or corpus.prompts)) or len(corpus.sources) == 1:
        return [all_are] * len(corpus.sources)
    found: dict[Source, bool] = {}
    with_text: set[int] = set()  # the arguments that are known to have some
    for source in corpus.sources:
        if source.kind in documents.MODULES and source.argument in with_text:  # they are slow to open
            found[source] = False
        elif (is_chat := corpus.of([source]).has_conversations()) is not None:
            found[source] = is_chat
            with_text |= set() if is_chat else {source.argument}
    by_argument = {source.argument: kind for source, kind in found.items()}
    usual = next(iter(found.values()), False)
    return [found.get(source, by_argument.get(source.argument, usual)) for source in corpus.sources]


def show_training(train: Rows, cfg: Config) -> None:
    if not isinstance(train, MixedRows):
        return
    steps = steps_per_epoch(train, cfg.batch_size) if cfg.finds_its_length else cfg.max_steps
    for number, passes in enumerate(train.passes(steps, cfg.batch_size)):
        share = train.quotas[number] / len(train)
        how_often = f"{passes:.2f} passes" + " an epoch" * cfg.finds_its_length
        row(f"source {number + 1}", f"{sizes(train, number)}; {share:.0%} of the rows, {how_often}")
        if passes > MOST_PASSES and cfg.data_weights:
            warn(
                f"{train.names[number]} is repeated {passes:.1f} times, and may be learnt by heart; "
                f"lower its weight, or give --max-steps {max(1, int(steps * MOST_PASSES / passes))}"
            )


def show_validation(val: Rows) -> None:
    if isinstance(val, MixedRows) and len(val):
        for number in range(len(val.names)):
            row(f"val {number + 1}", sizes(val, number))


def sizes(rows: MixedRows, number: int) -> str:
    source = rows.source(number)
    return f"{rows.names[number]}: {plural(len(source), 'row')}, {plural(int(source.targets.sum()), 'target')}"
