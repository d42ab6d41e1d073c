"""Data sets as people publish them, brought into the few shapes that fields.py reads.

A record that is ambiguous raises ValueError, to which corpus.py adds the file and the line.
"""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

from reading import fields
from reading.fields import CHAT_NAMES, TEXT_NAMES, as_list, normalise, words
from reading.records import column_name

Record = dict[str, Any]
Numbered = tuple[int, Record]

ANSWERS = ("output", "response", "completion", "answer", "回答", "出力")
MAYBE_ANSWERS = ("answers", "reply", "target", "solution", "assistant", "responses", "outputs", "答え", "応答")
PROMPTS = ("prompt", "instruction", "question", "query", "質問", "input")
SPEAKERS = ("role", "from", "speaker", "sender", "話者")
SAID = (*TEXT_NAMES, "value", "message", "utterance", "発話")
THREADS = [
    f"{name}{gap}id"
    for name in ("conversation", "conv", "chat", "dialog", "dialogue", "session", "thread")
    for gap in ("_", " ", "")
]
TURNS = ("turn", "turn_id", "turn_index", "order", "seq")
LABELS = ("label", "kto_tag")
REASONINGS = ("reasoning_content", "reasoning", "thinking")
WITH_AN_EXCHANGE = ("input", "context", "document", "history")
WITH_ANY_CHAT = ("system", "tools", "chat_template_kwargs")
KNOWN_NAMES = fields.KNOWN_NAMES | {"chosen", "rejected", "role"}
FALSE, TRUE = ("false", "0"), ("true", "1")


def first_of(names: Iterable[str], record: Record) -> str | None:
    return next((name for name in names if name in record), None)


def without_nulls(value: Any) -> Any:
    """Parquet gives every object the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def is_a_message_a_row(sample: Sequence[Record]) -> bool:
    """Only if somebody in it is the assistant. Other speakers may be a play's."""
    return all(first_of(SPEAKERS, row) and first_of((*SAID, "tool_calls"), row) for row in sample) and any(
        fields.speaker(row[str(first_of(SPEAKERS, row))]) == "assistant" for row in sample
    )


def conversations(rows: Iterable[Numbered], sample: Sequence[Record], unused: set[str]) -> Iterator[Numbered]:
    """Rows with one id are one conversation, even if others come between. Without ids, a system prompt begins one."""
    thread = first_of((*THREADS, "conversation", "chat", "dialogue", "session", "thread"), sample[0])
    if not thread and len({str(row.get("id")) for row in sample}) < len(sample) and "id" in sample[0]:
        thread = "id"
    if "parent_id" in sample[0]:
        raise ValueError(
            "these messages are a tree (parent_id); write each conversation as a record, or give --text-field"
        )
    threads: dict[Any, tuple[int, list[Record]]] = {}
    key: Any = 0
    for number, row in rows:
        speaker, said, turn = (first_of(names, row) for names in (SPEAKERS, SAID, TURNS))
        kept = {
            name: row[name] for name in (*REASONINGS, "tool_calls", "tool_call_id", "weight") if row.get(name, "") != ""
        }
        message = kept | {"role": row.get(speaker or ""), "content": row.get(said or ""), "": row.get(turn or "")}
        if thread:
            key = (
                key if row.get(thread) in (None, "") else str(row[thread])
            )  # a sheet may give it once, in a merged cell
        elif fields.speaker(message["role"]) == "system":
            key = number
        threads.setdefault(key, (number, []))[1].append(message)
        unused.update(name for name, value in row.items() if value and name not in (speaker, said, turn, thread, *kept))
    for number, messages in threads.values():
        with suppress(TypeError, ValueError):
            messages = sorted(messages, key=lambda message: float(message[""]))
        yield number, {"messages": [{key: value for key, value in message.items() if key} for message in messages]}


class Tidier:
    """For the records of one file. `sample` is its first ones, and `given` the names in --text-field."""

    def __init__(self, sample: Sequence[Record], given: Sequence[str], notes: Counter[str]) -> None:
        self.given, self.notes = tuple(given), notes
        # Numbers are true and false only where there are no others: else they are categories.
        self.label = next(
            (
                name
                for name in LABELS
                if all(column_name(str(row.get(name))) in (*FALSE, *TRUE, "none", "") for row in sample)
                and any(name in row for row in sample)
            ),
            None,
        )

    def tidy(self, record: Record) -> Record | None:
        """None for a record that is not to be learnt."""
        if not self.given:
            record = self.preferred(record) if "chosen" in record and "rejected" in record else record
            record = record if fields.chat_fields(record) else with_answer_beside_text(record)
        names = self.given or fields.chat_fields(record)
        value = record.get(names[-1]) if names else None
        if not (len(names) == 2 or isinstance(value, list) or (names and names[0] in CHAT_NAMES)):
            return record  # plain text, whatever its label
        if self.label and column_name(str(record.get(self.label))) in FALSE:
            self.notes["rows labelled false"] += 1
            return None
        record = {name: item for name, item in record.items() if name != self.label}
        for name, usual in (("functions", "tools"), ("system_prompt", "system")):
            if record.get(name) and not record.get(usual):
                record[usual] = record.pop(name)
        if record.get("documents") and isinstance(record["documents"], list):
            options = record.get("chat_template_kwargs") or {}
            record["chat_template_kwargs"] = {"documents": record.pop("documents"), **options}
        if len(names) == 2:
            record = with_all_of_the_exchange(record, *names)
        for name in names:
            if record.get(name) and (isinstance(record[name], list) or name in CHAT_NAMES):
                record[name] = [tidy_message(turn) for turn in as_list(record[name], name)]
        return record

    def preferred(self, record: Record) -> Record:
        """The chosen answer, after a prompt that is only context."""
        record = dict(record)
        chosen, rejected = (structured(record.pop(name)) for name in ("chosen", "rejected"))
        asked = first_of((*PROMPTS[:-1], *CHAT_NAMES, "input"), {name: 0 for name, value in record.items() if value})
        prompt = structured(record.pop(asked)) if asked else None
        chosen = [chosen] if isinstance(chosen, dict) else chosen
        if isinstance(chosen, list) and len(chosen) > 1 and fields.message(chosen[0])["role"] != "assistant":
            pairs = zip(chosen[:-1], rejected if isinstance(rejected, list) else [], strict=False)
            shared = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))  # each is the whole conversation
            prompt, chosen = chosen[:shared], chosen[shared:]
        if prompt is None:
            raise ValueError("there is no prompt beside chosen and rejected; add one, or give --text-field chosen")
        self.notes["rejected answers (it trains on the chosen ones)"] += 1
        rest = {name: value for name, value in record.items() if name not in (*CHAT_NAMES, "instruction")}
        return rest | {"prompt": prompt, "completion": chosen}


def structured(value: Any) -> Any:
    """A table can hold messages only as JSON."""
    with suppress(TypeError, ValueError, RecursionError, LookupError):
        parsed = json.loads(value)
        fields.message(parsed[0] if isinstance(parsed, list) else parsed)
        return parsed
    return value


def with_answer_beside_text(record: Record) -> Record:
    text = first_of(TEXT_NAMES, record)
    others = [
        name for name in (*ANSWERS, *MAYBE_ANSWERS, *PROMPTS[:-1], *SPEAKERS) if name in record and name != "from"
    ]
    if not text or not set(others) - set(PROMPTS):
        return record
    if len(others) > 1 or others[0] not in ANSWERS:
        raise ValueError(
            f"{text!r} stands beside {' and '.join(map(repr, others))}, so it may be only a part of a conversation; "
            f"give --text-field PROMPT,REPLY, or --text-field {text} for plain text"
        )
    rest = {name: value for name, value in record.items() if name not in (text, others[0])}
    return rest | {"prompt": record[text], "completion": record[others[0]]}


def with_all_of_the_exchange(record: Record, asked: str, answered: str) -> Record:
    """An article beside the instruction joins the prompt, and reasoning beside the answer joins the reply."""
    record, prompt = dict(record), record.get(asked)
    for name in TEXT_NAMES:
        text = record.get(name)
        if name in (asked, answered, *WITH_AN_EXCHANGE) or not (isinstance(text, str) and isinstance(prompt, str)):
            continue
        if not prompt.strip() or prompt.strip() not in text:  # else it is the whole exchange again, as in Alpaca
            parts = words(record.get("document")), record.pop(name)
            record["document"] = "\n\n".join(filter(None, parts))
    reply = record.get(answered)
    thought = first_of((name for name in REASONINGS if record.get(name) and name not in (asked, answered)), record)
    if thought and isinstance(reply, str) and reply.strip():
        record[answered] = [{"role": "assistant", "content": reply, "reasoning_content": words(record.pop(thought))}]
    return record


def tidy_message(turn: Any) -> Any:
    if not isinstance(turn, dict):
        return turn
    turn = normalise(turn)
    said = "content" if "content" in turn else "value"
    if column_name(str(turn.get("role", turn.get("from")))) in ("function_call", "tool_call"):
        calls = turn.get(said)
        with suppress(TypeError, ValueError, RecursionError):
            calls = json.loads(calls)
        if isinstance(calls, dict | list):
            return turn | {"role": "assistant", said: "", "tool_calls": calls if isinstance(calls, list) else [calls]}
    if isinstance(turn.get(said), list):
        thoughts = [part for part in turn[said] if isinstance(part, dict) and part.get("type") in REASONINGS]
        if thoughts:
            texts = (part.get(part["type"]) or part.get("text") or part.get("value") for part in thoughts)
            turn |= {
                said: [part for part in turn[said] if part not in thoughts],
                "reasoning_content": "".join(map(words, texts)),
            }
    flags = [turn.pop(name) for name in ("train", "training", "loss") if name in turn]
    if any(column_name(str(flag)) in (*FALSE, "0.0") for flag in (*flags, turn.get("weight"))):
        turn["weight"] = 0
    return turn


def unread(record: Record, names: Sequence[str], is_chat: bool) -> set[str]:
    """The fields that have something in them, and were not used."""
    exchange = WITH_AN_EXCHANGE if len(names) == 2 and not isinstance(record[names[0]], list) else ("history",)
    used = {*names, *(WITH_ANY_CHAT if is_chat else ()), *(exchange if len(names) == 2 else ())}
    return {name for name, value in record.items() if name and name not in used and value not in (None, "", [], {})}
