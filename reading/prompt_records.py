"""Records as prompts, for a run in which the model writes the replies: --reward and --teacher self.

A record that is no prompt raises ValueError, to which interpreter.py adds the file and the line.
"""

import json
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from errors import UserError
from reading import decoding, fields, shapes
from reading.fields import CHAT_NAMES, PASSAGE, TEXT_NAMES, Chat, Message
from reading.records import column_names, is_message
from reading.shapes import MAYBE_ANSWERS, PROMPTS, Record

NAMES = ("prompt", *CHAT_NAMES, *PROMPTS[1:-1], "problem", "問題", "input", *TEXT_NAMES)
ANSWERS = ("answer", "ground_truth", *shapes.ANSWERS, *MAYBE_ANSWERS, "label", "正解")
NO_REPLY = "..."  # a template shows where a reply begins only if there is one


@dataclass(frozen=True)
class Asked(Chat):
    """A prompt as a conversation, whose last message stands for the reply."""

    answer: str | None = None
    columns: Record = field(default_factory=dict)  # the record's, for a reward function; for a teacher, its passage
    teachers: list[Message] | None = None  # the same messages, with the context that only the teacher sees

    def sides(self) -> list[Chat]:
        return [Chat(messages, self.tools, self.options) for messages in (self.messages, self.teachers) if messages]

    def stored(self) -> bytes:
        return json.dumps([self.answer, self.columns], ensure_ascii=False, default=str).encode()


@dataclass(frozen=True)
class PromptReader:
    for_a_teacher: bool = False
    system_file: str | None = None  # --teacher-system
    students_system: str | None = None  # --system, which the teacher sees too

    @cached_property
    def system(self) -> str | None:
        if self.system_file is None:
            return None
        if not (path := Path(self.system_file).expanduser()).is_file():
            raise UserError(f"--teacher-system {self.system_file} is not a file; write the system prompt in one")
        if not (text := decoding.read_text(path).removeprefix("\ufeff").strip()):
            raise UserError(f"--teacher-system {path} is empty; write the system prompt in it")
        return text

    def understand(self, record: Record, given: str | None, notes: Counter[str]) -> Asked | None:
        """Read a record as a prompt, or return None if that is blank. `given` is --text-field."""
        named = fields.normalise(record)
        asked, answered = _choose_fields(named, given)
        if not (prompt := shapes.structured(named[asked])) or not str(prompt).strip():
            notes["blank prompts"] += 1
            return None
        prompt = fields.as_list(prompt, asked) if asked in CHAT_NAMES else prompt
        prompt = [prompt] if is_message(prompt) else prompt
        # TRL shows the model only the prompt, so another column beside that may hold what it is to find out.
        shown = {"history": named.get("history")} if asked == "prompt" else named
        turns = [turn | {"weight": 0} for turn in fields.exchange(shown | {asked: prompt, "": []}, asked, "")]
        answer = _as_text(named.get(answered or ""), one_of_several=answered in ("answers", "responses", "outputs"))
        if turns[-1]["role"] == "assistant":
            answer = answer or _as_text(turns[-1]["content"])
            del turns[-1]
        if not any(turn["role"] == "user" for turn in turns):
            raise ValueError("this conversation has no message of the user's to answer; repair it")
        chat = fields.chat(named, turns)
        reply = {"role": "assistant", "content": (self.for_a_teacher and answer) or NO_REPLY}
        messages = [*chat.messages, reply]
        if self.for_a_teacher:
            passage = fields.words(named.get(PASSAGE)).strip()
            teachers = self._with_context(messages, passage)
            return Asked(messages, chat.tools, chat.options, None, answer, {PASSAGE: passage}, teachers)
        plain = [{key: value for key, value in turn.items() if key != "weight"} for turn in chat.messages]
        answer = answer and answer.rpartition("</think>")[2].strip()  # a reply is judged without its reasoning too
        columns: Record = {"answer": answer} if answer and "answer" not in named else {}
        columns |= record | {"prompt": plain if isinstance(prompt, list) else plain[-1]["content"]}
        return Asked(messages, chat.tools, chat.options, None, answer, columns)

    def _with_context(self, messages: list[Message], passage: str) -> list[Message]:
        messages = list(messages)
        if not (passage or self.system):
            raise ValueError(
                f"there is no {PASSAGE!r} here, so --teacher self would see nothing that the student does not; "
                "give only files from make_chats.py, or a system prompt as --teacher-system FILE"
            )
        if passage:
            last = max(at for at, turn in enumerate(messages) if turn["role"] == "user")
            messages[last] = messages[last] | {"content": f"{passage}\n\n{messages[last]['content']}"}
        if self.system:
            own = [messages.pop(0)["content"]] if messages[0]["role"] == "system" else [self.students_system]
            messages.insert(0, {"role": "system", "content": "\n\n".join(filter(None, [self.system, *own]))})
        return messages


def _choose_fields(record: Record, given: str | None) -> tuple[str, str | None]:
    """Name the prompt's field, and the answer's if there is one."""
    names = column_names(given) if list(record) not in (["text"], ["messages"]) else []
    filled = {name: value for name, value in record.items() if value not in (None, "", [])}
    asked = names[0] if names else shapes.first_of(NAMES, filled) or shapes.first_of(NAMES, record)
    if not asked or names[2:] or not {*names} <= record.keys():
        raise ValueError(
            f"cannot tell which of {fields.listing(record)} is the prompt; "
            "give --text-field PROMPT, or --text-field PROMPT,ANSWER"
        )
    return asked, names[1] if names[1:] else shapes.first_of(ANSWERS, filled)


def _as_text(answer: Any, one_of_several: bool = False) -> str | None:
    """An answer may be a number, an object, or a reply as a list of messages."""
    if one_of_several:  # SQuAD has them under "text"
        answer = answer.get("text", answer) if isinstance(answer, dict) else answer
        answer = next(iter(answer), None) if isinstance(answer, list) else answer
    if isinstance(answer, list) and answer and isinstance(answer[-1], dict) and "role" in answer[-1]:
        answer = answer[-1].get("content")
    text = answer if answer is None or isinstance(answer, str) else json.dumps(answer, ensure_ascii=False, default=str)
    return text if text and text.strip() else None
