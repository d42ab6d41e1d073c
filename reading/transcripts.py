"""Conversations that a record holds inside one field: as JSON, as Human: and Assistant:, or in a template's markers."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from reading import fields, shapes
from reading.fields import Chat, Message
from reading.records import is_message
from reading.shapes import SIDES, Record

HH_OPENER = r"(?:^|\n\n)(Human|Assistant): ?"  # Anthropic's HH-RLHF has each conversation as one text
OPENERS = (  # of a turn, each with the speaker as its group
    r"<\|im_start\|>(\w+)\n",
    r"<\|start_header_id\|>(\w+)<\|end_header_id\|>",
    r"<start_of_turn>(\w+)\n",
    r"<\|(system|user|assistant)\|>",
    HH_OPENER,
)
ENDS = r"<\|im_end\|>|<\|eot_id\|>|<end_of_turn>|<\|end\|>|<\|endoftext\|>|<\|end_of_text\|>|<eos>"
BEGINNING = re.compile(r"\s*(<\|begin_of_text\|>|<bos>|<s>)?\s*")
MARKERS = re.compile("|".join([*OPENERS[:-1], r"\[/INST\]", r"\n\nHuman: (?s:.{1,9999}?)\n\nAssistant:"]))
TURNS = re.compile(r'"(messages|conversations?|turns)":\s*\[|"(role|from)":\s*"(user|human|assistant|gpt)"')
OTHER_NAMES = {"preferred_output": "chosen", "non_preferred_output": "rejected"}  # OpenAI's
QUESTIONS = (("question", "answer"), ("質問", "回答"))


def unpacked(record: Record, given: Sequence[str]) -> Record:
    """Bring the record into a shape that shapes.py and pairs.py read. `given` are the names in --text-field."""
    record = dict(record)
    if not given:
        record = {OTHER_NAMES.get(name, name): value for name, value in record.items()}
        for question, answer in QUESTIONS:
            others = record.keys() & {*fields.KNOWN_NAMES, *SIDES} - {"document"}
            if question in record and answer in record and not others:
                record["prompt"], record["completion"] = record.pop(question), record.pop(answer)
    for name in given[1:] if given[2:] else SIDES:
        _unpack_json(record, name)
    prompts = [name for name in (given[:-1][:1] or shapes.PROMPTS) if name in record]
    answers = [name for name in (given[1:] or (*SIDES, *shapes.ANSWERS)) if name in record]
    for name in prompts if answers else []:
        if _unpack_prompt(record, name):
            record |= {each: _without_end(record[each]) for each in answers if isinstance(record[each], str)}
    # HH-RLHF has no prompt, but a whole conversation on each side.
    for name in (given if len(given) == 1 else SIDES) if not prompts else []:
        turns = name not in fields.TEXT_NAMES and isinstance(record.get(name), str) and messages(record[name])
        record |= {name: turns} if turns else {}
    return record


def _unpack_json(record: Record, name: str) -> bool:
    """Take the messages out of a field that is {"messages": [...]}. Return whether it was."""
    value: Any = record.get(name)
    if isinstance(value, str) and value.lstrip().startswith("{"):  # a table can hold messages only as JSON
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    turns = value.get("messages") if isinstance(value, dict) else None
    if not (isinstance(turns, list) and all(map(is_message, turns))):
        return False
    record |= {name: turns} | ({"tools": value["tools"]} if value.get("tools") else {})
    return True


def _unpack_prompt(record: Record, name: str) -> bool:
    """Split a prompt that is a transcript into turns. Return whether it was one, as the answers may then be too."""
    if _unpack_json(record, name):
        return False
    if isinstance(record[name], str) and (turns := messages(record[name])):
        if turns[-1] == {"role": "assistant", "content": ""}:  # else it is about a conversation, and not in one
            record[name] = turns[:-1]
            return True
    elif isinstance(parsed := shapes.structured(record[name]), list):
        record[name] = parsed
    return False


def messages(text: str) -> list[Message] | None:
    """Split a text into turns, if it is nothing but a conversation."""
    for opener in OPENERS:
        before, *parts = re.split(opener, text)
        roles = list(map(fields.speaker, parts[::2]))
        if roles[1:] and roles[0] != "assistant" and "assistant" in roles and BEGINNING.fullmatch(before):
            return [
                {"role": role, "content": _without_end(said)} for role, said in zip(roles, parts[1::2], strict=True)
            ]
    return None


def _without_end(text: str) -> str:
    return re.sub(f"({ENDS}|</s>)+$", "", text.strip()).strip()


def not_prose(document: str | Chat) -> set[str]:
    """Name what is left in a document that may be a conversation's format, and not what the user means to teach."""
    sides = [] if isinstance(document, str) else [side for side in (document, document.rejected) if side]
    texts = [m["content"] for side in sides for m in side.messages if m["role"] != "tool"] if sides else [document]
    found = {"JSON" for text in texts if _is_a_chat_in_json(text)}
    return found | {"a chat template's markers" for text in texts if MARKERS.search(str(text))}


def _is_a_chat_in_json(text: Any) -> bool:
    with suppress(ValueError, RecursionError):
        return bool(re.match(r'\s*(\{\s*"|\[\s*[\[{"])', text) and TURNS.search(text) and json.loads(text))
    return False
