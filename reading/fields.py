"""What a record means: which field is its text, or how it spells a conversation.

A record that cannot be understood raises ValueError, to which interpreter.py adds the file and the line.
"""

import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from reading.records import by_column_name, column_name, column_names, is_number

TEXT_NAMES = ("text", "content", "body", "document", "本文", "テキスト")
CHAT_NAMES = ("messages", "conversations", "conversation")
PASSAGE = "passage"  # which make_chats.py writes beside a chat
PAIRS = (("instruction", "output"), ("instruction", "response"), ("prompt", "completion"), ("prompt", "response"))
KNOWN_NAMES = {*TEXT_NAMES, *CHAT_NAMES, *(name for pair in PAIRS for name in pair)}
HALVES = {"question", "answer", "input", "target", *(name for pair in PAIRS for name in pair)}  # of an exchange
NOT_TEXT = re.compile(r"|(.*[_ -])?(id|uuid|key|index|url|date|time|timestamp|label|category|lang|language|source)")
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter", "ユーザー"), "user"),
    **dict.fromkeys(
        ("assistant", "gpt", "chatgpt", "bot", "ai", "model", "function_call", "アシスタント"), "assistant"
    ),
    **dict.fromkeys(
        ("tool", "function", "observation", "ipython", "environment", "tool_response", "function_response"), "tool"
    ),
}
Message = dict[str, Any]


@dataclass(frozen=True)
class Chat:
    messages: list[Message]  # role and content; tool_calls; weight 0 on an assistant turn that is only context
    tools: list[Any] | None = None
    options: dict[str, Any] = field(default_factory=dict)  # more values for the template
    rejected: "Chat | None" = None  # of a preference pair: the same conversation with the worse answer


Document = Iterable[str] | Chat  # a text comes in pieces, since one file may be larger than memory
Documents = Iterator[tuple[str, Document]]  # each with its place, for error messages


def as_json(document: str | Chat, sort_keys: bool = False) -> bytes:
    def plain(value: Any) -> Any:
        return vars(value) if isinstance(value, Chat) else str(value)

    return json.dumps(document, ensure_ascii=False, sort_keys=sort_keys, default=plain).encode()


def normalise(record: dict[str, Any]) -> dict[str, Any]:
    named = by_column_name(record)
    if len(named) < len(record):
        raise ValueError("two keys differ only in letter case; rename one")
    return named


def listing(names: Iterable[str]) -> str:
    """Name the first few fields, for an error message."""
    return ", ".join(list(names)[:12]) or "nothing"


def chat_fields(record: dict[str, Any]) -> tuple[str, ...]:
    shapes = [*((name,) for name in CHAT_NAMES), *PAIRS]
    present = [shape for shape in shapes if all(name in record for name in shape)]
    return next((shape for shape in present if record[shape[-1]]), present[0] if present else ())


def prose_fields(record: dict[str, Any]) -> list[str]:
    """List the fields that might be what the user wants to train on."""
    return [
        name
        for name, value in record.items()
        if isinstance(value, str) and value.strip() and not is_number(value) and not NOT_TEXT.fullmatch(name)
    ]


def rivals(record: dict[str, Any]) -> list[str]:
    """List the fields that could be the real content, for records in which none has a telling name."""
    return prose_fields(record) + [name for name, value in record.items() if value and isinstance(value, list | dict)]


def any_value(record: dict[str, Any]) -> bool:
    return any(record.get(name) for name in KNOWN_NAMES)


def choose_fields(sample: Sequence[dict[str, Any]], given: str | None) -> tuple[str, ...]:
    """Choose one field, for text or a list of messages, or two, for a prompt and its reply."""
    names = list(dict.fromkeys(name for record in sample for name in record))
    # A file of bare chats has no other field, so the flag is for another file.
    if given and (column_name(given) in names or names not in (["messages"], ["messages", PASSAGE])):
        chosen = (column_name(given),) if column_name(given) in names else tuple(column_names(given))
        if len(chosen) > 2 or not set(chosen) <= set(names):
            raise ValueError(f"there is no field {given!r}, only {listing(names)}; give one of those to --text-field")
        return chosen
    if shape := chat_fields(next(filter(any_value, sample), sample[0])):
        return shape
    candidates = [name for name in names if name in TEXT_NAMES] or list(
        dict.fromkeys(name for record in sample for name in rivals(record))
    )
    if len(candidates) != 1 or candidates[0] in HALVES:
        raise ValueError(
            f"cannot tell which of {listing(names)} is the text; give --text-field NAME, or --text-field PROMPT,REPLY, "
            "or for a chat log --text-field SPEAKER,TEXT with --speaker NAME; "
            "--reward learns from questions whose answers can be checked"
        )
    return (candidates[0],)


def understand(record: dict[str, Any], names: tuple[str, ...]) -> str | Chat | None:
    """Return the record's text or conversation, or None if that is null or blank."""
    if missing := [name for name in names if name not in record]:
        if set(prose_fields(record)) - set(names) or any(isinstance(value, list | dict) for value in record.values()):
            raise ValueError(f"this record has no {missing[0]!r}, unlike those before; repair it, or give --text-field")
        return None
    value = record[names[-1]]
    if value is None or value == [] or (isinstance(value, str) and not value.strip()):
        return None
    if len(names) == 2:
        return chat(record, exchange(record, *names))
    if isinstance(value, list) or names[0] in CHAT_NAMES:
        return chat(record, [message(turn) for turn in as_list(value, names[0])])
    if not isinstance(value, str):
        raise ValueError(f"{names[0]!r} holds {type(value).__name__}, not text; repair it, or give --text-field")
    return value


def as_list(value: Any, name: str) -> list[Any]:
    if isinstance(value, str):  # a table can hold a list only as JSON
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if not isinstance(value, list):
        raise ValueError(f"{name!r} is not a list; repair it, or give --text-field")
    return value


def chat(record: dict[str, Any], messages: list[Message]) -> Chat:
    if record.get("system") and messages and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": words(record["system"])})
    speakers = {message["role"] for message in messages}
    if "assistant" not in speakers and (unknown := speakers - set(ROLES.values())):  # else the template may know them
        raise ValueError(f"unknown speaker {min(unknown)!r}; call it system, user, assistant or tool")
    options = record.get("chat_template_kwargs")
    tools = as_list(record["tools"], "tools") if record.get("tools") else None
    return Chat(messages, tools, options if isinstance(options, dict) else {})


def exchange(record: dict[str, Any], asked: str, answered: str) -> list[Message]:
    """Read an Alpaca or prompt/completion record. Either side may be a list of messages."""
    prompt, reply = record[asked], record[answered]
    turns: list[Message] = []
    for pair in as_list(record.get("history") or [], "history"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise ValueError("'history' is not a list of [prompt, reply] pairs; repair it")
        turns += [{"role": "user", "content": words(pair[0])}, {"role": "assistant", "content": words(pair[1])}]
    if isinstance(prompt, list):
        turns += [message(turn) | {"weight": 0} for turn in prompt]
    else:
        extras = [record.get(name) for name in ("input", "context", "document") if name not in (asked, answered)]
        parts = [words(part) for part in (prompt, *extras)]
        turns.append({"role": "user", "content": "\n\n".join(part for part in parts if part.strip())})
    if isinstance(reply, list):
        return turns + [message(turn) for turn in reply]
    return [*turns, {"role": "assistant", "content": words(reply)}]


def speaker(role: Any) -> str:
    """Turn a role's name into ours, however it was typed. An unknown one stays as it is."""
    name = column_name(unicodedata.normalize("NFKC", str(role))).rstrip(".:")
    return ROLES.get(name, name)


def message(turn: Any) -> Message:
    """Read a message with OpenAI's role and content, or with ShareGPT's from and value."""
    turn = normalise(turn) if isinstance(turn, dict) else {}
    role = turn.get("role", turn.get("from"))
    if role is None or not turn.keys() & {"content", "value", "tool_calls", "function_call"}:
        raise ValueError("a message needs role and content, or from and value; repair it, or give --text-field")
    if not speaker(role):
        raise ValueError("a message has no speaker; call it system, user, assistant or tool")
    result: Message = {"role": speaker(role), "content": words(turn.get("content", turn.get("value")))}
    read = ("role", "from", "content", "value", "tool_calls", "function_call")
    result |= {key: value for key, value in turn.items() if key not in read and value is not None}
    if calls := calls_of(turn):
        result["tool_calls"] = [tool_call(call) for call in as_list(calls, "tool_calls")]
    return result


def calls_of(turn: Message) -> Any:
    """Return a message's tool calls, if any. OpenAI's older format has a single function_call."""
    return turn.get("tool_calls") or ([turn["function_call"]] if turn.get("function_call") else [])


def tool_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or "name" not in function:
        raise ValueError("a tool call needs a function with a name; repair it")
    arguments = function.get("arguments", {})
    with suppress(TypeError, ValueError, RecursionError):
        arguments = json.loads(arguments)  # OpenAI stores a string, and templates expect an object
    identity = {"id": call["id"]} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def words(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list):
        return "".join(map(part_text, content))
    return json.dumps(content, ensure_ascii=False, default=str)  # a number, or a tool's result


def part_text(part: Any) -> str:
    text = part
    if isinstance(part, dict):
        text = part.get("text", part.get("value") if part.get("type", "text") == "text" else None)
    if not isinstance(text, str):
        raise ValueError("a message has a part that is not text, such as an image; remove it")
    return text
