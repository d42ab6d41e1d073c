"""The default --seq-len grows to the longest conversation, so that none is split that the model could read whole."""

from dataclasses import replace
from typing import Any

from checkpoint import Saved
from control import Peers
from corpus import Corpus
from modeling import architecture
from planning import mixing
from planning.sizing import Flags
from running import score
from technique import Plain
from tokenizing.cache import Info
from tokenizing.rows import longest_text
from tokenizing.tokens import Tokens

UNSTATED = 2**17  # the context of a model whose config names none
FROM_SCRATCH = 8192  # a new model gets the context that its rows need, up to this


def limit(
    technique: Plain, flags: Flags, config: Any, found: list[Corpus], saved: Saved | None, version: int, peers: Peers
) -> int:
    """Where conversations are split. `flags` has the usual --seq-len, or the user's. All ranks call it."""
    cfg, context = technique.cfg, architecture.context(config)
    if version < 4 or technique.hides_data:  # their length must say nothing of the data
        may_grow = False
    elif cfg.eval_only and saved:  # it has the run's --seq-len, which other files may exceed if the model allows
        own_files = peers.from_rank_0(lambda: score.names_the_runs_files(cfg, saved))
        may_grow = not ("seq_len" in cfg.typed or cfg.from_scratch or own_files)
    else:  # rows of plain text do not grow for the sake of the validation data
        may_grow = not cfg.seq_len and (cfg.eval_only or not cfg.val_data or mixing.has_chats(found[0]))
    most = max(context or 0, FROM_SCRATCH) if cfg.from_scratch else context or UNSTATED
    return max(most * may_grow, int(flags["seq_len"]))


def settle(flags: Flags, reading: dict[str, Any], encoded: list[Tokens], most: int, room: int = 0) -> list[Tokens]:
    """Raise --seq-len to what the rows need. The plain text of a mix keeps the usual length, which `reading` notes.

    `room` is for the replies that the model will write.
    """
    used = encoded[-1:] if flags.get("eval_only") else encoded
    chats = [part for tokens in used for part in tokens.parts or [tokens] if part.info["chat"]]
    needed = max((most if part.info.get("split") else longest_text(part) for part in chats), default=0)
    needed = max(needed, min(most, needed + room))
    if needed > flags["seq_len"]:
        reading["text_seq_len"], flags["seq_len"] = flags["seq_len"], needed
    length: Info = {"seq_len": reading.get("text_seq_len") or flags["seq_len"]}
    return [
        replace(tokens, parts=tuple(replace(part, info=part.info | length) for part in tokens.parts))
        for tokens in encoded
    ]
