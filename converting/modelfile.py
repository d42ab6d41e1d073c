"""Ollama's Modelfile. Its templates are in Go's language, so ours is asked what it puts around each message."""

import re
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any

from errors import UserError, first_line
from reading.fields import Chat
from runtime import console
from tokenizing import template
from tokenizing.dialect import Dialect

SYSTEM, TURNS = "qzjxs", [f"qzjx{number}" for number in range(5)]  # plain letters, which no filter changes
MARK = re.compile(r"qzjx[s\d]")
# generate.py's. Ollama's own penalty on repeats ruins a model whose tokens are letters.
SAMPLING = {"temperature": 0.7, "top_p": 0.95, "repeat_penalty": 1}


@dataclass(frozen=True)
class Layout:
    """The text between the messages of a conversation."""

    start: str  # up to the first question, with any default system prompt
    before_answer: str
    after_answer: str  # up to the next question
    prompt: str  # from the last question to where the model writes
    before_system: str
    after_system: str  # up to the first question

    def spell(self, system: str, turns: list[str]) -> str:
        """What go_template gives."""
        start = self.before_system + system + self.after_system if system else self.start
        said = [self.before_answer + text + self.after_answer if i % 2 else text for i, text in enumerate(turns)]
        return start + "".join(said) + self.prompt


def rendered(dialect: Dialect, system: str, turns: list[str]) -> str:
    """As in training, which finds a place for a system prompt where the template has none."""
    said = [("system", system), *zip(cycle(["user", "assistant"]), turns)]
    chat = Chat([{"role": role, "content": text} for role, text in said if text])
    try:
        return template.render(dialect.tokenizer, dialect.rewrite(chat)[0], prompt=True)
    except Exception as error:  # a template raises what it likes
        raise UserError(
            f"the chat template fails on a plain conversation ({first_line(error)}); repair chat_template.jinja"
        ) from None


def layout_of(tokenizer: Any) -> Layout:
    dialect = Dialect(tokenizer)
    single = MARK.split(rendered(dialect, "", TURNS[:1]))
    if len(single) < 2:
        raise UserError("the chat template leaves out the user's message; repair chat_template.jinja")
    start, prompt = single[0], single[-1]
    several = MARK.split(rendered(dialect, "", TURNS[:3]))
    between = several[1:3] if len(several) == 4 else [prompt, tokenizer.eos_token + start]
    instructed = MARK.split(rendered(dialect, SYSTEM, TURNS[:1]))
    around = instructed[:2] if len(instructed) == 3 else [start, "\n\n"]
    layout = Layout(start, between[0], between[1], prompt, around[0], around[1])
    for system, what in (("", "a conversation of several turns"), (SYSTEM, "a conversation with a system prompt")):
        if any(layout.spell(system, TURNS[:n]) != rendered(dialect, system, TURNS[:n]) for n in (1, 3, 5)):
            console.warn(f"the Modelfile lays out {what} unlike the chat template; llama.cpp follows the template")
            break
    return layout


def quoted(text: str) -> str:
    """A string in Go. Ollama would drop what is not printable, and end the template at three quotation marks."""
    escapes = {"\n": r"\n", "\\": r"\\", '"': r"\x22"}
    return '"' + "".join(escapes.get(c, c if c.isprintable() else f"\\U{ord(c):08x}") for c in text) + '"'


def go_template(layout: Layout, bos: str, lead: str) -> str:
    """Without `bos`, which Ollama adds itself."""
    starts = {name: lead + getattr(layout, name).removeprefix(bos) for name in ("start", "before_system")}
    text = {name: quoted(value) for name, value in vars(replace(layout, **starts)).items()}
    actions = [
        ["if .System", text["before_system"], ".System", text["after_system"]],
        ["else", text["start"], "end"],
        ["range .Messages"],
        ['if eq .Role "assistant"', text["before_answer"], ".Content", text["after_answer"]],
        ['else if ne .Role "system"', ".Content", "end"],
        ["end", text["prompt"]],
    ]
    return "\n".join("".join("{{- " + action + " }}" for action in line) for line in actions)


def contents(file: str, go: str | None, stops: list[str], reply: int) -> str:
    """A model with no template continues the text. It may never end, so it gets `reply` tokens."""
    parameters = [*(("stop", f'"{stop}"') for stop in stops), *SAMPLING.items()]
    parameters += [] if go else [("num_predict", reply)]
    lines = [f"FROM ./{file}", 'TEMPLATE """' + (go or "{{ .Prompt }}") + '"""']
    return "\n".join([*lines, *(f"PARAMETER {name} {value}" for name, value in parameters)]) + "\n"
