"""Put a conversation in the form that a template understands, so that it drops as little as it can.

Templates disagree on how reasoning, calls, results and system prompts are given, and many pass over what they do not
know. Each question is put to the template as a tiny conversation. Nothing here goes by a model's name.
"""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

from reading.fields import Chat, Message
from tokenizing.template import REASONING_KEYS, THOUGHT, Piece, Places, is_reasoning, shared_start, trace

USER, ANSWER = {"role": "user", "content": "Where?"}, {"role": "assistant", "content": "Here."}
ARGUMENTS = {"place": "Nagano"}
PARAMETERS = {"type": "object", "properties": {"place": {"type": "string", "description": "-"}}, "required": ["place"]}
SCHEMA = {"name": "look_up", "description": "Looks it up.", "parameters": PARAMETERS}
# The banner counts these, and prompting.py puts the same rewriting into the saved template.
TOOLS_MOVED = "lists of tools put in the system prompt"
CALLS_SPELT = "calls written as JSON"
RESULTS_MOVED = "tool results given as the user's turn"


def a_call(number: int) -> dict[str, Any]:
    return {"id": f"call{number:05}", "type": "function", "function": {"name": "look_up", "arguments": ARGUMENTS}}


CALL: Message = {"role": "assistant", "content": "", "tool_calls": [a_call(1)]}
RESULT = {"role": "tool", "content": "Found.", "name": "look_up", "tool_call_id": a_call(1)["id"]}


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def joined(*texts: str, between: str = "\n\n") -> str:
    return between.join(filter(None, texts))


class Dialect:
    def __init__(self, tokenizer: Any, options: dict[str, Any] | None = None) -> None:
        self.tokenizer, self.options, self.wants_parts = tokenizer, options or {}, False
        if not self.shows([USER, ANSWER], 1):  # a template for images may read content only as a list of parts
            self.wants_parts = True  # so that the next question is asked in that form
            self.wants_parts = self.shows([USER, ANSWER], 1)

    def ask(self, messages: list[Message], tools: Any = None, prompt: bool = False) -> tuple[str, Places]:
        try:
            return trace(self.tokenizer, Chat(self.dressed(messages), tools, options=self.options), prompt)[:2]
        except Exception:  # a template raises what it likes, and that is an answer too
            return "", {}

    def shows(self, messages: list[Message], at: int, kind: str = "text", number: int = 0) -> bool:
        return Piece(at, kind, number) in self.ask(messages)[1]

    def dressed(self, messages: list[Message]) -> list[Message]:
        """Give reasoning under every key that a template may read, and content as parts if this one wants that."""

        def dress(message: Message) -> Message:
            if reasoning := message.get(REASONING_KEYS[0]):
                message = message | dict.fromkeys(REASONING_KEYS, reasoning)
            if self.wants_parts and message["content"] is not None:
                return message | {"content": [{"type": "text", "text": message["content"]}]}
            return message

        return list(map(dress, messages))

    @cached_property
    def call_form(self) -> tuple[bool, bool] | None:
        """Whether the template wants a call's arguments as a string, and null content. None if it shows no calls."""
        for form in ((False, False), (True, False), (False, True), (True, True)):
            text, places = self.ask([USER, self.native(CALL, form)])
            if Piece(1, "call") in places and "Nagano" in text and repr(ARGUMENTS) not in text:
                return form
        return None

    def native(self, message: Message, form: tuple[bool, bool] | None = None) -> Message:
        as_string, null = form or self.call_form or (False, False)
        calls = [
            call | {"function": call["function"] | {"arguments": as_text(call["function"]["arguments"])}}
            if as_string
            else call
            for call in message["tool_calls"]
        ]
        return message | {"tool_calls": calls, "content": None if null else message["content"]}

    @cached_property
    def two_calls(self) -> list[Message]:
        return [USER, self.native(CALL | {"tool_calls": [a_call(1), a_call(2)]})]

    @cached_property
    def parallel_calls(self) -> bool:
        return self.shows(self.two_calls, 1, "call", 1)

    @cached_property
    def results(self) -> bool:
        return self.shows([USER, self.native(CALL) if self.call_form else ANSWER, RESULT, ANSWER], 2)

    @cached_property
    def schema_form(self) -> str | None:
        forms = {"wrapped": {"type": "function", "function": SCHEMA}, "bare": SCHEMA}
        return next((name for name, tool in forms.items() if "look_up" in self.ask([USER, ANSWER], [tool])[0]), None)

    @cached_property
    def system_form(self) -> tuple[int, str] | None:
        """If the template drops system prompts: which user's message gets one, and what stands between the two."""
        system = {"role": "system", "content": "Be brief."}
        if self.shows([system, USER, ANSWER], 0):
            return None
        text, places = self.ask([system, USER, ANSWER, USER], prompt=True)  # some show it only while they wait
        if (own := places.get(Piece(0, "text"))) and (last := places.get(Piece(3, "text"))):
            between = text[own[1] : last[0]]
            if not between.strip():
                return -1, between
        return 0, "\n\n"

    @cached_property
    def around_reasoning(self) -> tuple[str, str] | None:
        """What the template writes before and after a message's reasoning. None if it has no field for that."""
        for turn in (ANSWER, self.native(CALL)):
            text, places = self.ask([USER, turn | {REASONING_KEYS[0]: "Hm."}])
            if place := places.get(Piece(1, "reasoning")):
                without = self.ask([USER, turn])[0]
                start = min(shared_start(text, without), place[0])
                return text[start : place[0]], text[place[1] : start + len(text) - len(without)]
        return None

    def forms(self, chat: Chat) -> Iterator[tuple[Chat, Counter[str]]]:
        """Yield the chat in its best form, then in others in case the template refuses it, each with what changed."""
        yield self.rewrite(chat)
        yield self.rewrite(with_new_ids(chat))
        yield chat, Counter()
        yield self.rewrite(with_new_ids(chat), quiet_calls=True)
        yield self.rewrite(chat, two_speakers=True)

    def rewrite(self, chat: Chat, quiet_calls: bool = False, two_speakers: bool = False) -> tuple[Chat, Counter[str]]:
        notes: Counter[str] = Counter()
        messages, tools = [self.place_reasoning(message) for message in with_result_names(chat.messages)], None
        schemas = [tool.get("function", tool) if isinstance(tool, dict) else tool for tool in chat.tools or []]
        if schemas and self.schema_form and not two_speakers:
            wrapped = [{"type": "function", "function": schema} for schema in schemas]
            tools = wrapped if self.schema_form == "wrapped" else schemas
        elif schemas:
            notes[TOOLS_MOVED] += 1
            system = messages.pop(0)["content"] if messages[0]["role"] == "system" else ""
            messages.insert(0, {"role": "system", "content": joined(system, f"Tools: {as_text(chat.tools)}")})
        if any(message.get("tool_calls") or message["role"] == "tool" for message in messages):
            messages = self.place_calls(messages, notes, quiet_calls, two_speakers)
        if messages[0]["role"] == "system" and (form := (0, "\n\n") if two_speakers else self.system_form):
            users = [at for at, message in enumerate(messages) if message["role"] == "user" and "result" not in message]
            if users:
                notes["system prompts put in a user's turn"] += 1
                at = users[form[0]]
                text = joined(messages[0]["content"], messages[at]["content"], between=form[1])
                messages = [*messages[1:at], messages[at] | {"content": text}, *messages[at + 1 :]]
        if two_speakers:
            notes["conversations rewritten for two speakers in turn"] += 1
            messages = [m if m["role"] == "assistant" else m | {"role": "user"} for m in messages]
        return replace(chat, messages=self.dressed(merged(messages, everything=two_speakers)), tools=tools), notes

    def place_reasoning(self, message: Message) -> Message:
        """Put a reply's reasoning in the template's own field, or else in the text between <think> tags."""
        if message["role"] != "assistant":
            return message
        reasoning = next((as_text(message[key]) for key in REASONING_KEYS if message.get(key)), "")
        bare = {key: value for key, value in message.items() if key not in REASONING_KEYS}
        thought = THOUGHT.fullmatch(message["content"])
        if not (reasoning.strip() or thought):
            return bare
        if self.around_reasoning is None:
            tags = f"<think>\n{reasoning}\n</think>\n\n" if reasoning.strip() else ""
            return bare | {"content": tags + message["content"]}
        if thought and not reasoning and is_reasoning(thought):
            reasoning, bare["content"] = thought[2].strip(), thought[4]
        return bare | {REASONING_KEYS[0]: reasoning} if reasoning else bare

    def place_calls(self, messages: list[Message], notes: Counter[str], quiet: bool, spoken: bool) -> list[Message]:
        native = bool(self.call_form) and not spoken
        placed = []
        for message in one_call_at_a_time(messages, notes) if native and not self.parallel_calls else messages:
            if (calls := message.get("tool_calls")) and native:
                new = self.native(message | {"content": ""} if quiet else message)
                notes["dropped: texts beside a call"] += bool(message["content"].strip() and not new["content"])
            elif calls:
                notes[CALLS_SPELT] += len(calls)
                text = joined(message["content"], *(as_text(call["function"]) for call in calls), between="\n")
                new = {key: value for key, value in message.items() if key != "tool_calls"} | {"content": text}
            elif message["role"] == "tool" and (spoken or not self.results):
                notes[RESULTS_MOVED] += 1
                new = {"role": "user", "content": message["content"], "result": True}
            else:
                new = message
            placed.append(new)
        return placed


def merged(messages: list[Message], everything: bool) -> list[Message]:
    """Join a user's turn with the results beside it, or with `everything` any neighbours of one speaker."""
    out: list[Message] = []
    for message in messages:
        alike = bool(out) and all(out[-1].get(key) == message.get(key) for key in ("role", "weight"))
        if alike and (everything or "result" in message or "result" in out[-1]):
            out[-1] = message | out[-1] | {"content": joined(out[-1]["content"], message["content"])}
        else:
            out.append(message)
    return out


def answered(messages: list[Message]) -> Iterator[tuple[Message, dict[str, Any] | None]]:
    """Yield each message, and with a tool's result the call that it answers, matched by id or else in order."""
    waiting: list[dict[str, Any]] = []
    for message in messages:
        call = None
        if message["role"] != "tool":
            waiting = list(message.get("tool_calls") or [])
        elif waiting:
            ids = [each.get("id") for each in waiting]
            call = waiting.pop(ids.index(message["tool_call_id"]) if message.get("tool_call_id", 0) in ids else 0)
        yield message, call


def with_result_names(messages: list[Message]) -> list[Message]:
    return [{"name": call["function"]["name"]} | message if call else message for message, call in answered(messages)]


def with_new_ids(chat: Chat) -> Chat:
    """Give the calls ids of nine letters and digits, as Mistral's templates demand."""
    calls = [call for message in chat.messages for call in message.get("tool_calls") or []]
    new = {id(call): a_call(number)["id"] for number, call in enumerate(calls, 1)}
    messages = []
    for message, call in answered(chat.messages):
        if own := message.get("tool_calls"):
            message = message | {"tool_calls": [each | {"id": new[id(each)]} for each in own]}
        messages.append(message | {"tool_call_id": new[id(call)]} if call else message)
    return replace(chat, messages=messages)


def one_call_at_a_time(messages: list[Message], notes: Counter[str]) -> Iterator[Message]:
    """Give each call a turn of its own with its result after it, for a template that shows one call a turn."""
    pairs = list(answered(messages))
    results = {id(call): message for message, call in pairs if call}
    for message, call in pairs:
        calls = message.get("tool_calls") or []
        notes["parallel calls made one after another"] += len(calls) if len(calls) > 1 else 0
        for number, each in enumerate(calls):
            first = {key: value for key, value in message.items() if number == 0 or key in ("role", "weight")}
            yield {"content": ""} | first | {"tool_calls": [each]}
            if id(each) in results:
                yield results[id(each)]
        if not (calls or call):
            yield message
