"""Data sets as people publish them, brought into the few shapes that fields.py reads.

A record that is ambiguous raises ValueError, to which interpreter.py adds the file and the line.
"""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, takewhile
from typing import Any

from reading import decoding, fields
from reading.fields import CHAT_NAMES, TEXT_NAMES, as_list, normalise, words
from reading.records import column_name

Record = dict[str, Any]
Numbered = tuple[int, Record]

ANSWERS = ("output", "response", "completion", "answer", "回答", "出力")
MAYBE_ANSWERS = ("answers", "reply", "target", "solution", "assistant", "responses", "outputs", "答え", "応答")
PROMPTS = ("prompt", "instruction", "question", "query", "質問", "input")
SIDES = ("chosen", "rejected")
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
KNOWN_NAMES = fields.KNOWN_NAMES | {*SIDES, "role"}
FLAGS = ("train", "training", "loss")  # on a message, false for one that is only context
FALSE, TRUE = ("false", "0", "0.0", "-1", "-1.0"), ("true", "1", "1.0")
MOST_WITHOUT_ID = 200  # messages; more are surely several conversations


def first_of(names: Iterable[str], record: Record) -> str | None:
    return next((name for name in names if name in record), None)


def sampled(rows: Iterator[Numbered]) -> tuple[list[Record], int, Iterator[Numbered]]:
    """Look ahead at enough records to tell the shape by, since the first alone may be all nulls.

    Return those records, the number of the first, and all the rows from the start.
    """
    first, size = [], 0
    for row in rows:
        first.append(row)
        size += len(str(row))
        if len(first) == 100 or size > decoding.BLOCK:
            break
    return [record for _, record in first], first[0][0] if first else 1, chain(first, rows)


def without_nulls(value: Any) -> Any:
    """Drop the nulls that Parquet adds when it gives every object the keys of all the others."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def is_a_message_a_row(sample: Sequence[Record]) -> bool:
    """Tell whether each row is a chat's message. One speaker must be the assistant, or it may be a play."""
    return all(first_of(SPEAKERS, row) and first_of((*SAID, "tool_calls"), row) for row in sample) and any(
        fields.speaker(row[str(first_of(SPEAKERS, row))]) == "assistant" for row in sample
    )


def thread_column(sample: Sequence[Record]) -> str | None:
    """Find the column that says which conversation a message is in: by its name, or as the only id that repeats."""
    if "parent_id" in sample[0]:
        raise ValueError(
            "these messages are a tree (parent_id); write each conversation as a record, or give --text-field"
        )
    if named := first_of((*THREADS, "conversation", "conv", "chat", "dialogue", "session", "thread"), sample[0]):
        return named
    ids = [name for name in sample[0] if name.endswith("id") and not name.startswith(("tool_call", *TURNS))]
    repeating = [name for name in ids if len({str(row.get(name)) for row in sample}) < len(sample)]
    if len(repeating) > 1:
        raise ValueError(f"{' or '.join(repeating)} may tell the conversations apart; call that one conversation_id")
    return repeating[0] if repeating else None


def conversations(rows: Iterable[Numbered], sample: Sequence[Record], unused: set[str]) -> Iterator[Numbered]:
    """Rows with one id are one conversation, even if others come between. Without ids, a system prompt begins one."""
    thread, key = thread_column(sample), ""
    threads: dict[str, tuple[int, list[tuple[Any, Record]]]] = {}
    for number, row in rows:
        speaker, said, turn, label = (first_of(names, row) or "" for names in (SPEAKERS, SAID, TURNS, LABELS))
        filled = {name: value for name, value in row.items() if value not in (None, "")}
        own = (*REASONINGS, *FLAGS, "tool_calls", "function_call", "tool_call_id", "weight")
        message = {name: filled[name] for name in own if name in filled}
        message |= {"role": row.get(speaker), "content": row.get(said) if said else None}
        if column_name(str(row.get(label))) == "false":
            message["weight"] = 0
        if thread:
            key = str(filled.get(thread, key))  # a sheet may give it once, in a merged cell
        elif fields.speaker(message["role"]) == "system":
            key = str(number)
        messages = threads.setdefault(key, (number, []))[1]
        messages.append((row.get(turn) if turn else None, message))
        if not thread and len(messages) > MOST_WITHOUT_ID:
            raise ValueError("nothing tells where one conversation ends; add a column called conversation_id")
        unused.update(filled.keys() - {speaker, said, turn, thread, "", *own})
    for number, messages in threads.values():
        with suppress(TypeError, ValueError):
            messages = sorted(messages, key=lambda pair: float(pair[0]))
        yield number, {"messages": [message for _, message in messages]}


class Tidier:
    """Tidies the records of one file. `sample` is its first ones, and `given` the names in --text-field."""

    def __init__(self, sample: Sequence[Record], given: Sequence[str], notes: Counter[str]) -> None:
        self.given, self.notes = tuple(given), notes
        self.label = next((name for name in LABELS if any(name in row for row in sample)), "")
        # Numbers mean true and false only in KTO's own shapes, and if there are no others: else they are categories.
        kto = self.label == "kto_tag" or any("completion" in row for row in sample)
        self.by_number = kto and not given and all(self.verdict(row) in (*FALSE, *TRUE, "") for row in sample)

    def verdict(self, record: Record) -> str:
        return "" if record.get(self.label) is None or not self.label else column_name(str(record[self.label]))

    def is_false(self, record: Record) -> bool:
        """Tell whether the record is labelled false. A label that has been read is taken out of the record."""
        verdict = self.verdict(record)
        if self.by_number and verdict not in (*FALSE, *TRUE, ""):
            raise ValueError(
                f"{self.label} is {verdict} here, so it is not true or false; give --text-field PROMPT,REPLY"
            )
        if not (self.by_number or verdict in ("true", "false")):
            return False
        record.pop(self.label, None)
        return verdict in FALSE

    def tidy(self, record: Record) -> Record | None:
        """Bring a record into a shape that fields.py reads. Return None if it is not to be learnt."""
        if not self.given:
            record = self.preferred(record) if record.get("chosen") and "rejected" in record else record
            record = record if fields.chat_fields(record) else with_answer_beside_text(record)
        names = self.given or fields.chat_fields(record)
        value = record.get(names[-1]) if names else None
        if not (len(names) == 2 or isinstance(value, list) or (names and names[0] in CHAT_NAMES)):
            return record  # plain text, whatever its label
        if self.is_false(record := dict(record)):
            self.notes["rows labelled false"] += 1
            return None
        if isinstance(options := record.get("chat_template_kwargs"), str) and options:
            record["chat_template_kwargs"] = json.loads(options)  # as a table holds it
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
                first = fields.message(record[name][0]) if record[name] and record.get("system") else {}
                if first.get("role") == "system" and first["content"] != record["system"]:
                    record["system (the messages have their own)"] = record.pop("system")
        return record

    def preferred(self, record: Record) -> Record:
        """Turn a preference pair into its chosen answer, after a prompt that is only context."""
        record = dict(record)
        chosen, rejected = (structured(record.pop(name)) for name in SIDES)
        asked = first_of((*PROMPTS[:-1], *CHAT_NAMES, "input"), {name: 0 for name, value in record.items() if value})
        history = structured(record.get(first_of(CHAT_NAMES, record) or ""))
        if history and isinstance(history, list) and fields.message(history[-1])["role"] != "assistant":
            asked = first_of(CHAT_NAMES, record)  # it has the earlier turns too
        prompt = structured(record.pop(asked)) if asked else None
        chosen = [chosen] if isinstance(chosen, dict) else chosen
        if isinstance(chosen, list) and len(chosen) > 1 and fields.message(chosen[0])["role"] != "assistant":
            pairs = zip(chosen[:-1], rejected if isinstance(rejected, list) else [], strict=False)
            shared = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))  # each is the whole conversation
            prompt, chosen = chosen[:shared], chosen[shared:]
        if prompt is None:
            raise ValueError("there is no prompt beside chosen and rejected; add one, or give --text-field chosen")
        self.notes["rejected answers (it trains on the chosen ones)"] += 1
        rivals = (*CHAT_NAMES, "instruction", "prompt", "completion")  # under other names, they are listed as not used
        rest = {f"{name} (beside chosen)" if name in rivals else name: value for name, value in record.items()}
        return rest | {"prompt": prompt, "completion": chosen}


def structured(value: Any) -> Any:
    """Parse the messages in a table's cell, which can hold them only as JSON."""
    with suppress(TypeError, ValueError, RecursionError, LookupError):
        parsed = json.loads(value)
        fields.message(parsed[0] if isinstance(parsed, list) else parsed)
        return parsed
    return value


def only_repeats(text: Any, prompt: Any, reply: Any) -> bool:
    """Tell whether a field repeats the exchange, as Alpaca's `text` does. In the prompt it would leak the answer."""
    text, prompt, reply = ("".join(str(part or "").split()) for part in (text, prompt, reply))
    return text in (prompt, reply) or bool(prompt and prompt in text and reply in text)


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
    if record.get("input") and only_repeats(record[text], record["input"], record[others[0]]):
        text = "input"
    rest = {name: value for name, value in record.items() if name not in (text, others[0])}
    return rest | {"prompt": record[text], "completion": record[others[0]]}


def with_all_of_the_exchange(record: Record, asked: str, answered: str) -> Record:
    """Add an article beside the instruction to the prompt, and reasoning beside the answer to the reply."""
    record, prompt = dict(record), record.get(asked)
    for name in TEXT_NAMES:
        text = record.get(name)
        if name in (asked, answered, *WITH_AN_EXCHANGE) or not (isinstance(text, str) and isinstance(prompt, str)):
            continue
        if not only_repeats(text, prompt, record.get(answered)):
            parts = words(record.get("document")), record.pop(name)
            record["document"] = "\n\n".join(filter(None, parts))
    reply = record.get(answered)
    thought = first_of((name for name in REASONINGS if record.get(name) and name not in (asked, answered)), record)
    if thought and isinstance(reply, str) and reply.strip():
        record[answered] = [{"role": "assistant", "content": reply, "reasoning_content": words(record.pop(thought))}]
    return record


def with_arguments(call: Any) -> Any:
    """Find a call's arguments, which Llama calls parameters, LangChain args and Anthropic input."""
    if not isinstance(call, dict):
        return call
    if isinstance(call.get("function"), dict):
        return call | {"function": with_arguments(call["function"])}
    name = first_of(("arguments", "parameters", "args", "input"), call)
    return call | {"arguments": call[name]} if name else call


def tidy_message(turn: Any) -> Any:
    if not isinstance(turn, dict):
        return turn
    turn = normalise(turn)
    said = "content" if "content" in turn else "value"
    if column_name(str(turn.get("role", turn.get("from")))) in ("function_call", "tool_call"):
        calls = turn.get(said)
        with suppress(TypeError, ValueError, RecursionError):
            calls = json.loads(calls)
        listed = calls if isinstance(calls, list) else [calls]
        if listed and all(isinstance(call, dict) and call.keys() & {"name", "function"} for call in listed):
            turn |= {"role": "assistant", said: "", "tool_calls": listed}
    if calls := fields.calls_of(turn):
        turn["tool_calls"] = list(map(with_arguments, as_list(calls, "tool_calls")))
    if isinstance(turn.get(said), list):
        thoughts = [part for part in turn[said] if isinstance(part, dict) and part.get("type") in REASONINGS]
        if thoughts:
            texts = (part.get(part["type"]) or part.get("text") or part.get("value") for part in thoughts)
            turn |= {
                said: [part for part in turn[said] if part not in thoughts],
                "reasoning_content": "".join(map(words, texts)),
            }
    flags = [turn.pop(name) for name in FLAGS if name in turn]
    if any(column_name(str(flag)) in FALSE for flag in (*flags, turn.get("weight"))):
        turn["weight"] = 0
    return turn


def unread(record: Record, names: Sequence[str], is_chat: bool) -> set[str]:
    """Name the fields that have something in them, and were not used."""
    exchange = WITH_AN_EXCHANGE if len(names) == 2 and not isinstance(record[names[0]], list) else ("history",)
    used = {*names, *(WITH_ANY_CHAT if is_chat else ()), *(exchange if len(names) == 2 else ())}
    return {name for name, value in record.items() if name and name not in used and value not in (None, "", [], {})}
