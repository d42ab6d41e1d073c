"""Preference records, as TRL and LLaMA-Factory spell them: one prompt, with a chosen and a rejected answer.

A record that is no pair raises ValueError, to which interpreter.py adds the file and the line.
"""

import re
from collections import Counter
from dataclasses import replace
from itertools import takewhile
from os.path import commonprefix
from typing import Any

from reading import fields, shapes
from reading.fields import CHAT_NAMES, Chat
from reading.records import column_names
from reading.shapes import PROMPTS, SIDES, Record
from reading.transcripts import HH_OPENER

FIX = "--dpo needs a prompt, chosen and rejected; name other fields with --text-field PROMPT,CHOSEN,REJECTED"


def understand(record: Record, given: str | None, notes: Counter[str], unused: set[str]) -> Chat | None:
    """Return the chosen conversation, which carries the rejected one, or None for a pair that teaches nothing."""
    record = named(record, given)
    answers = [shapes.structured(record.pop(side, None)) for side in SIDES]
    if any(not answer or (isinstance(answer, str) and not answer.strip()) for answer in answers):
        notes["pairs with a blank answer"] += 1
        return None
    if answers[0] == answers[1]:
        notes["pairs with the same answer twice"] += 1
        return None
    if not _has_a_prompt_field(record) and all(isinstance(a, str) for a in answers):
        answers = as_conversations(*answers)
    if all(map(has_its_prompt, answers)):
        turns = list(zip(answers[0][:-1], answers[1][:-1], strict=False))
        shared = len(list(takewhile(lambda both: fields.message(both[0]) == fields.message(both[1]), turns)))
        record = {name: value for name, value in record.items() if name not in (*PROMPTS, *CHAT_NAMES)}
        record["prompt"], answers = answers[0][:shared], [answer[shared:] for answer in answers]
        if not shared or any(fields.message(answer[0])["role"] != "assistant" for answer in answers):
            notes["pairs that answer different prompts"] += 1
            return None
    elif any(map(has_its_prompt, answers)):
        raise ValueError("only one of chosen and rejected is a whole conversation; write both in the same way")
    chosen, rejected = (conversation(record, answer, unused) for answer in answers)
    if any(map(_is_blank, (chosen, rejected))):
        notes["pairs with a blank answer"] += 1
        return None
    return replace(chosen, rejected=rejected)


def _has_a_prompt_field(record: Record) -> bool:
    return any(record.get(name) for name in (*PROMPTS, *CHAT_NAMES))


def _is_blank(chat: Chat) -> bool:
    answers = [turn for turn in chat.messages if turn["role"] == "assistant" and turn.get("weight") != 0]
    return not any(turn["content"].strip() or turn.keys() & {"tool_calls", *shapes.REASONINGS} for turn in answers)


def named(record: Record, given: str | None) -> Record:
    """Copy the record, with the usual names for its prompt and its answers."""
    if given:
        names = column_names(given)
        if len(names) != 3 or not any(name in record for name in names[1:]):
            raise ValueError(f"--text-field {given} is not three of {', '.join(record)}; {FIX}")
        rest = {name: value for name, value in record.items() if name not in (*names, *PROMPTS[:-1], *CHAT_NAMES)}
        return rest | dict(zip(("prompt", *SIDES), map(record.get, names), strict=True))
    both = record.get("output")  # LLaMA-Factory's earlier shape
    if "chosen" not in record and isinstance(both, list) and [type(answer) for answer in both] == [str, str]:
        return {name: value for name, value in record.items() if name != "output"} | dict(zip(SIDES, both, strict=True))
    if not all(side in record for side in SIDES):
        raise ValueError(f"this record has {fields.listing(record)}, but {FIX}")
    return dict(record)


def has_its_prompt(answer: Any) -> bool:
    return isinstance(answer, list) and len(answer) > 1 and fields.message(answer[0])["role"] != "assistant"


def as_conversations(chosen: str, rejected: str) -> list[Any]:
    """Make conversations of two texts with no prompt field. The prompt is their common start, up to a word's end."""
    split = [re.split(HH_OPENER, text) for text in (chosen, rejected)]
    if all(len(parts) > 3 and not parts[0].strip() and parts[1] == "Human" for parts in split):
        return [[{"role": r, "content": text} for r, text in zip(p[1::2], p[2::2], strict=True)] for p in split]
    common = commonprefix([chosen, rejected])
    words = common.rpartition(" ")[0] if common[-1:].isascii() else common  # Japanese has no spaces
    if not words.strip():
        raise ValueError(f"there is no prompt, and the two answers do not begin alike; {FIX}")
    asked = {"role": "user", "content": words}
    return [[asked, {"role": "assistant", "content": text[len(words) :]}] for text in (chosen, rejected)]


def conversation(record: Record, answer: Any, unused: set[str]) -> Chat:
    """Read one side as it is read without --dpo, so that system prompts, history and tools mean the same."""
    if not _has_a_prompt_field(record):
        raise ValueError(f"there is no prompt; {FIX}")
    tidy = shapes.Tidier([], (), Counter()).tidy(record | {"chosen": answer, "rejected": None})
    assert tidy is not None
    chat = fields.understand(tidy, ("prompt", "completion"))
    assert isinstance(chat, Chat)
    unused |= shapes.unread(tidy, ("prompt", "completion"), is_chat=True)
    asked = len(chat.messages) - (len(tidy["completion"]) if isinstance(tidy["completion"], list) else 1)
    return replace(chat, messages=[turn | {"weight": 0} for turn in chat.messages[:asked]] + chat.messages[asked:])
