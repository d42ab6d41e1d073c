"""The default --seq-len grows to the longest conversation, so that none is split that the model could read whole."""

from dataclasses import replace
from typing import Any

from corpus import Corpus
from modeling import architecture
from planning import mixing
from planning.sizing import Flags
from technique import Plain
from tokenizing.cache import Info
from tokenizing.rows import longest_text
from tokenizing.tokens import Tokens

UNSTATED = 2**17  # the context of a model whose config names none
FROM_SCRATCH = 8192  # a new model gets the context that its rows need, up to this


def limit(technique: Plain, flags: Flags, config: Any, used: list[Corpus], version: int, is_fixed: bool) -> int:
    """The length at which conversations are split. It is above the --seq-len in `flags` if that may grow."""
    if is_fixed or version < 4 or technique.hides_data:
        return int(flags["seq_len"])
    if len(used) > 1 and not mixing.has_chats(used[0]):  # plain text does not grow for the validation data's sake
        return int(flags["seq_len"])
    context = architecture.context(config)
    most = max(context or 0, FROM_SCRATCH) if technique.cfg.from_scratch else context or UNSTATED
    return max(most, int(flags["seq_len"]))


def grow(flags: Flags, reading: dict[str, Any], used: list[Tokens], most: int, room: int) -> None:
    """Raise --seq-len to what the conversations need, with `room` for the replies that the model will write."""
    chats = [part for tokens in used for part in tokens.all_parts if part.info["chat"]]
    needed = max((most if part.info.get("split") else longest_text(part) for part in chats), default=0)
    needed = max(needed, min(most, needed + room))
    if needed > flags["seq_len"]:
        reading["text_seq_len"], flags["seq_len"] = flags["seq_len"], needed


def with_text_length(tokens: Tokens, seq_len: int) -> Tokens:
    """Note in each part of a mix how long its rows of plain text are, since those do not grow."""
    length: Info = {"seq_len": seq_len}
    return replace(tokens, parts=tuple(replace(part, info=part.info | length) for part in tokens.parts))
