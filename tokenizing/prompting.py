"""The prompt that a model gets in use, which must be the one that it got in training.

Training rewrites a conversation where the template would drop a part of it: see dialect.py. Our own commands build
their prompts by that same code. Other programs run only the saved template, so it gets the same rewriting, in Jinja.
"""

import json
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

import tokenizers
from jinja2 import TemplateError

from errors import UserError
from reading.fields import Chat
from tokenizing import template
from tokenizing.dialect import CALLS_SPELT, RESULTS_MOVED, TOOLS_MOVED, USER, Dialect
from tokenizing.markers import OFF, USUAL, Thoughts, has_reasoning

# Each of these goes in front of a template, and changes the messages that it sees.
_EACH = (
    "{% set changed = namespace(messages=[]) %}{% for m in messages %}"
    "{% set changed.messages = changed.messages + [MESSAGE] %}{% endfor %}{% set messages = changed.messages %}\n"
)
_REASONING_IN_TAGS = _EACH.replace(
    "MESSAGE",
    "{'role': m.role, 'content': '<think>\\n' + m.reasoning_content + '\\n</think>\\n\\n' + m.content} "
    "if m.reasoning_content and m.content is string and not m.tool_calls else m",
)
_TEXT_AS_PARTS = _EACH.replace(
    "MESSAGE",
    "{'role': m.role, 'content': [{'type': 'text', 'text': m.content}]} "
    "if m.content is string and not m.tool_calls else m",
)
_TOOLS_IN_SYSTEM = (
    "{% if tools %}{% set given = 1 if messages[0].role == 'system' else 0 %}"
    "{% set own = messages[0].content + '\\n\\n' if given else '' %}"
    "{% set messages = [{'role': 'system', 'content': own + 'Tools: ' + tools | tojson}] + messages[given:] %}"
    "{% set tools = none %}{% endif %}\n"
)
_CALLS_AS_JSON = (
    "{% set changed = namespace(messages=[], lines=[]) %}{% for m in messages %}"
    "{% set changed.lines = [m.content] if m.content else [] %}{% for call in m.tool_calls or [] %}"
    "{% set bare = {'name': call.function.name, 'arguments': call.function.arguments} %}"
    "{% set changed.lines = changed.lines + [bare | tojson] %}{% endfor %}"
    "{% set new = {'role': m.role, 'content': changed.lines | join('\\n')} if m.tool_calls else m %}"
    "{% set changed.messages = changed.messages + [new] %}{% endfor %}{% set messages = changed.messages %}\n"
)
_RESULTS_AS_USER = (
    "{% set changed = namespace(messages=[], role='') %}{% for m in messages %}"
    "{% if 'tool' in [m.role, changed.role] and m.role in ['tool', 'user'] and changed.role in ['tool', 'user'] %}"
    "{% set both = {'role': 'user', 'content': changed.messages[-1].content + '\\n\\n' + m.content} %}"
    "{% set changed.messages = changed.messages[:-1] + [both] %}{% else %}"
    "{% set new = {'role': 'user', 'content': m.content} if m.role == 'tool' else m %}"
    "{% set changed.messages = changed.messages + [new] %}{% endif %}{% set changed.role = m.role %}{% endfor %}"
    "{% set messages = changed.messages %}\n"
)
_SYSTEM_IN_USER = (
    "{% set users = namespace(at=[]) %}{% for m in messages %}{% if m.role == 'user' and m.content is string %}"
    "{% set users.at = users.at + [loop.index0] %}{% endif %}{% endfor %}"
    "{% if users.at and messages[0].role == 'system' and messages[0].content is string %}{% set at = users.at[WHICH] %}"
    "{% set text = (messages[0].content + BETWEEN if messages[0].content else '') + messages[at].content %}"
    "{% set messages = messages[1:at] + [{'role': 'user', 'content': text}] + messages[at + 1:] %}{% endif %}\n"
)
_OWN_SYSTEM = (
    "{% if messages[0].role not in ['system', 'developer'] %}"
    "{% set messages = [{'role': 'system', 'content': CONTENT}] + messages %}{% endif %}\n"
)
_THINKING_ON = (
    "{% if enable_thinking is not defined %}{% set enable_thinking = true %}{% endif %}"
    "{% set thinking = enable_thinking %}\n"
)
_THINKING_OFF = (
    "{% if add_generation_prompt and enable_thinking is defined and not enable_thinking %}{{ EMPTY }}{% endif %}"
)


def prompt_for(dialect: Dialect, chat: Chat) -> str:
    """Render the text from which the model writes its next reply. Any BOS is in it already."""
    refusals = []
    if any(map(has_reasoning, chat.messages)):
        chat = replace(chat, messages=list(map(Thoughts(dialect).as_history, chat.messages)))
    for form, _ in dialect.forms(chat):
        try:
            return template.render(dialect.tokenizer, form, prompt=True)
        except Exception as error:  # a template raises what it likes
            refusals.append(error)
    raise refusals[0]


def asked_plainly(tokenizer: Any, questions: Iterable[str]) -> dict[str, list[int]]:
    """Tokenize each question's prompt, with thinking off. There are none if the template insists on a system prompt."""
    dialect = Dialect(tokenizer)
    try:
        texts = {each: prompt_for(dialect, Chat([USER | {"content": each}], options=OFF)) for each in questions}
    except TemplateError:
        return {}
    return {question: tokenizer.encode(text, add_special_tokens=False) for question, text in texts.items()}


def switch_thinking_on(tokenizer: Any) -> None:
    """Make thinking the template's default, so that replies with and without reasoning follow the same prompt."""
    _put_in_front(tokenizer, _THINKING_ON)


def set_system_message(tokenizer: Any, text: str) -> None:
    """Have the template give this system message to any conversation that has none."""
    template.choose(tokenizer)
    dialect = Dialect(tokenizer)
    front = _OWN_SYSTEM.replace("CONTENT", _literal(dialect.dressed([{"content": text}])[0]["content"]))
    _put_in_front(tokenizer, front + _system_in_user(dialect))
    if text.strip() not in Dialect(tokenizer).ask([USER], prompt=True)[0]:
        raise UserError("the chat template has no place for a system message; give --chat-template, or drop --system")


def _put_in_front(tokenizer: Any, front: str) -> None:
    given = tokenizer.chat_template
    if isinstance(given, dict):
        tokenizer.chat_template = {name: front + source for name, source in given.items()}
    else:
        tokenizer.chat_template = front + given


def _system_in_user(dialect: Dialect) -> str:
    form = dialect.system_form
    return _SYSTEM_IN_USER.replace("WHICH", str(form[0])).replace("BETWEEN", _literal(form[1])) if form else ""


def _literal(text: Any) -> str:
    return json.dumps(text, ensure_ascii=False)


def _template_for_use(dialect: Dialect, source: str, notes: Collection[str], reasons: bool) -> str:
    thoughts, front, back = Thoughts(dialect), "", ""
    is_open = thoughts.is_open(dialect.ask([USER], prompt=True)[0])
    if (reasons or is_open) and thoughts.keeps_earlier and not dialect.around_reasoning:
        front += _REASONING_IN_TAGS
    if TOOLS_MOVED in notes:
        front += _TOOLS_IN_SYSTEM
    if CALLS_SPELT in notes:
        front += _CALLS_AS_JSON
    front += _system_in_user(dialect)
    if RESULTS_MOVED in notes:
        front += _RESULTS_AS_USER
    if dialect.wants_parts:
        front += _TEXT_AS_PARTS
    if (reasons or is_open) and not thoughts.has_switch:
        empty = thoughts.plain if thoughts.plain.strip() else thoughts.before * (not is_open) + thoughts.after
        back = _THINKING_OFF.replace("EMPTY", _literal(empty or USUAL[1]))
    source = template.on_day(source, template.DATE)
    return front + (source.removesuffix("\n") + back if back else source)


def prepare_for_use(tokenizer: Any, ends: Collection[int], notes: Collection[str] = (), reasons: bool = False) -> None:
    """Change the tokenizer so that any program asks as training did. `reasons` is whether the replies had reasoning."""
    if not (given := tokenizer.chat_template) or not tokenizer.is_fast:
        return
    named = {}
    for name, source in given.items() if isinstance(given, dict) else [("", given)]:
        tokenizer.chat_template = source
        named[name] = _template_for_use(Dialect(tokenizer), source, notes, reasons)
    tokenizer.chat_template = named if isinstance(given, dict) else named[""]
    make_special(tokenizer, ends)


def make_special(tokenizer: Any, ends: Collection[int]) -> None:
    """Make the end tokens special, since decoding leaves only special tokens out of a reply's text."""
    plain = [token for number, token in tokenizer.added_tokens_decoder.items() if number in ends and not token.special]
    keep = ("single_word", "lstrip", "rstrip", "normalized")
    special = [tokenizers.AddedToken(t.content, special=True, **{key: getattr(t, key) for key in keep}) for t in plain]
    tokenizer.add_tokens(special, special_tokens=True)
