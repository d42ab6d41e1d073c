"""A chat template: chosen, rendered, and asked where each piece of a conversation has gone.

A template is a program, and few say which text is whose. So the conversation is rendered once more with a mark at
each end of every text, every reasoning and every call's name. A piece whose marks do not come out was dropped.
"""

import json
import re
from bisect import bisect_right
from dataclasses import replace
from datetime import date
from difflib import SequenceMatcher
from functools import lru_cache
from itertools import accumulate
from os.path import commonprefix
from pathlib import Path
from typing import Any, NamedTuple

import transformers
from transformers.utils.chat_template_utils import render_jinja_template

import errors
from errors import UserError, first_line
from reading.fields import Chat, Message
from system import hub

# For a base model. It needs no new token, so it works with frozen embeddings too.
SIMPLE_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize + ':\\n' + message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n' }}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
DATE = date(2026, 1, 1)  # what a template is told that today is: the same on every day and every PC
MARK = re.compile(r"qzjx(\d+)([ab])")  # plain letters, which no filter escapes
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
THOUGHT = re.compile(r"(\s*(?:<think>)?)(.*?)(</think>\s*)(.*)", re.DOTALL)  # the prompt may have opened it
HELLO = Chat([{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}])


class Piece(NamedTuple):
    message: int
    kind: str  # text, reasoning or call
    number: int = 0  # of a call


Places = dict[Piece, tuple[int, int]]  # in the order of the text


def is_reasoning(thought: re.Match[str]) -> bool:
    """Tell whether a match of THOUGHT is reasoning, and not a mere mention of the closing tag."""
    return bool(thought[1].strip()) or thought[2].endswith("\n")


def opening(tokenizer: Any) -> list[int]:
    """Find the tokens that the tokenizer puts in front of any text: BOS, or none."""
    bare, dressed = (tokenizer.encode("a", add_special_tokens=special) for special in (False, True))
    return list(dressed[: dressed.index(bare[-1]) + 1 - len(bare)]) if bare and bare[-1] in dressed else []


def opening_text(tokenizer: Any) -> str:
    return "".join(tokenizer.convert_ids_to_tokens(opening(tokenizer)))


def plain_prompt(tokenizer: Any, text: str) -> list[int]:
    """Tokenize a prompt that has no chat template as training does: with any BOS, and with no end token."""
    return [*opening(tokenizer), *tokenizer.encode(text, add_special_tokens=False)]


def choose(
    tokenizer: Any, name: str | None = None, trust_remote_code: bool = False, revision: str | None = None
) -> None:
    """Give the tokenizer the template that --chat-template names, or else a simple one if it has none."""
    if tokenizer.chat_template and not name:
        return
    base_model = not tokenizer.chat_template
    tokenizer.chat_template = load(name, trust_remote_code, revision) if name else SIMPLE_TEMPLATE
    try:
        text = render(tokenizer, HELLO)
    except Exception as error:  # a template raises what it likes
        raise UserError(
            f"--chat-template {name} fails on a plain conversation ({first_line(error)}); repair it"
        ) from None
    bos = opening_text(tokenizer)
    if base_model and not text.startswith(bos) and isinstance(tokenizer.chat_template, str):
        # In the template, which is saved with the model, so that every program that runs it writes BOS too.
        tokenizer.chat_template = "{{ " + json.dumps(bos, ensure_ascii=False) + " }}" + tokenizer.chat_template


def load(name: str, trust_remote_code: bool, revision: str | None = None) -> Any:
    if not (path := Path(name).expanduser()).exists():
        hub.fetch_tokenizer(name, revision)
    try:
        if not path.is_file():
            options = {"trust_remote_code": trust_remote_code, "revision": revision}
            found = transformers.AutoTokenizer.from_pretrained(name, **options).chat_template
        else:
            text = path.read_text(encoding="utf-8-sig")
            found = json.loads(text).get("chat_template") if path.suffix == ".json" else text
    except Exception as error:  # each tokenizer class fails in its own way
        reason = f"cannot read --chat-template {name} ({first_line(error)}); name a file or a model"
        raise hub.fault_behind(error) or UserError(errors.missing_package(error, name) or reason) from None
    if "messages" not in str(found):
        raise UserError(f"--chat-template {name} has no chat template; name a Jinja file, or a chat model")
    return {each["name"]: each["template"] for each in found} if isinstance(found, list) else found


@lru_cache(8)
def on_day(source: str, day: date) -> str:
    """Fix the date that the template sees, with a Jinja macro that takes the place of transformers' strftime_now."""
    if "strftime_now" not in source or "macro strftime_now" in source:
        return source
    fills = "".join(
        f" | replace('%{code}', '{day.strftime('%' + code)}')" for code in ("-d", "-m", *"aAbBdeFHIjmMpSTyYzZ")
    )
    return "{% macro strftime_now(format) %}{{ format" + fills + " }}{% endmacro %}\n" + source


def render(tokenizer: Any, chat: Chat, prompt: bool = False, day: date = DATE) -> str:
    options = {**chat.options, "tools": chat.tools, "add_generation_prompt": prompt}
    options["chat_template"] = on_day(tokenizer.get_chat_template(None, chat.tools), day)
    if all(message["content"] is not None for message in chat.messages):
        return str(tokenizer.apply_chat_template(chat.messages, tokenize=False, **options))
    # apply_chat_template would take out the null content that this template looks for.
    return str(render_jinja_template([chat.messages], **tokenizer.special_tokens_map | options)[0][0])


def with_marks(messages: list[Message]) -> tuple[list[Message], dict[Piece, str]]:
    """Put marks around each piece of the messages. Return the marked messages, and what each piece says."""
    pieces: dict[Piece, str] = {}

    def mark(text: str, piece: Piece) -> str:
        core, number = text.strip(), len(pieces)  # inside any white space, so that trimming works as before
        pieces[piece], start = core, text.index(core)
        return f"{text[:start]}qzjx{number}a{core}qzjx{number}b{text[start + len(core) :]}"

    def mark_text(text: str, at: int, speaks: bool) -> str:
        if speaks and (thought := THOUGHT.fullmatch(text)):
            reasoning = mark(thought[2], Piece(at, "reasoning")) if thought[2].strip() else thought[2]
            return thought[1] + reasoning + thought[3] + mark(thought[4], Piece(at, "text"))
        return mark(text, Piece(at, "text"))

    marked = []
    for at, message in enumerate(messages):
        new, content, speaks = dict(message), message["content"], message["role"] == "assistant"
        if message.get(REASONING_KEYS[0]):
            new |= dict.fromkeys(REASONING_KEYS, mark(message[REASONING_KEYS[0]], Piece(at, "reasoning")))
        text = content[0]["text"] if isinstance(content, list) else content
        if text or not message.get("tool_calls"):
            text = mark_text(text or "", at, speaks and not message.get(REASONING_KEYS[0]))
            new["content"] = [{"type": "text", "text": text}] if isinstance(content, list) else text
        if calls := message.get("tool_calls"):
            names = [mark(str(call["function"]["name"]), Piece(at, "call", n)) for n, call in enumerate(calls)]
            new["tool_calls"] = [
                call | {"function": call["function"] | {"name": name}} for call, name in zip(calls, names, strict=True)
            ]
        marked.append(new)
    return marked, pieces


def trace(tokenizer: Any, chat: Chat, prompt: bool = False) -> tuple[str, Places, dict[Piece, str]]:
    """Render the chat. Return the text, where each piece that survived stands in it, and what all the pieces say."""
    messages, pieces = with_marks(chat.messages)
    text, order = render(tokenizer, replace(chat, messages=messages), prompt), list(pieces)
    starts: dict[int, int] = {}
    places: Places = {}
    removed = 0
    for match in MARK.finditer(text):
        number, at = int(match[1]), match.start() - removed
        removed += len(match[0])
        if match[2] == "a":
            starts.setdefault(number, at)
        elif number in starts and number < len(order):  # the first time: a result may repeat its call's name
            places.setdefault(order[number], (starts[number], at))
    return MARK.sub("", text), places, pieces


def carry_over(places: Places, traced: str, true: str) -> Places:
    """Move places in the `traced` text to the `true` one. They differ if the marks have misled the template."""
    words = [re.findall(r"\w+|\W", text) for text in (traced, true)]
    old, new = ([0, *accumulate(map(len, each))] for each in words)
    blocks = SequenceMatcher(None, words[0], words[1]).get_matching_blocks()
    starts = [old[block.a] for block in blocks]

    def moved(at: int) -> int:
        a, b, size = blocks[max(0, bisect_right(starts, at) - 1)]
        return new[b] + max(0, min(at, old[a + size]) - old[a])

    return {piece: (moved(start), moved(end)) for piece, (start, end) in places.items()}


def shared_start(a: str, b: str) -> int:
    """Count how far two texts agree, but not into the middle of a tag: <think> and <tool_call> share nothing."""
    common = commonprefix([a, b[: len(a)]])
    return len(common) if common == a else len(re.sub(r"<[^<>]*$", "", common))
