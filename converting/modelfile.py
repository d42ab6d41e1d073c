"""What llama.cpp and Ollama need to hold a conversation as training did: the template, and where a reply stops.

Ollama's templates are in Go's language, so ours is asked what it puts around each message.
"""

import re
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path
from typing import Any

from converting import source
from errors import UserError, first_line
from reading.fields import Chat
from tokenizing import prompting
from tokenizing.dialect import Dialect
from tokenizing.markers import OFF, Thoughts
from tokenizing.prompting import prompt_for

SYSTEM, TURNS = "qzjxs", [f"qzjx{number}" for number in range(5)]  # plain letters, which no filter changes
THOUGHT, MARK = "qzjxt", re.compile(r"qzjx[st\d]")
# These are generate.py's defaults. Ollama's own penalty on repeats ruins a model whose tokens are letters.
SAMPLING = {"temperature": 0.7, "top_p": 0.95, "repeat_penalty": 1}
REPLY = 200  # tokens, as in generate.py, for a model that only continues text
# llama.cpp switches thinking on wherever it can, but this model was trained with it off.
_THINKING_STAYS_OFF = "{% set enable_thinking = false %}{% set thinking = false %}\n"
_NO_DATE = "{% set date_string = not_given %}\n"  # llama.cpp passes today's date under this name; training passes none


@dataclass(frozen=True)
class Layout:
    """The text between the messages of a conversation."""

    start: str  # up to the first question, with any default system prompt
    before_answer: str
    after_answer: str  # up to the next question
    prompt: str  # from the last question to where the model writes
    before_system: str
    after_system: str  # up to the first question
    before_thought: str = ""  # in place of before_answer, if the template keeps an earlier turn's reasoning
    after_thought: str = ""  # up to that turn's answer
    system_is_last: bool = False  # whether the system prompt goes with the last question, as in Mistral's template
    usual_system: str = ""  # that such a template gives when there is none

    def spell(self, system: str, turns: list[str]) -> str:
        """Lay a conversation out as Ollama does with the result of `go_template`."""
        if self.system_is_last and (said_last := system or self.usual_system):
            system, turns = "", [*turns[:-1], said_last + self.after_system + turns[-1]]
        start = self.before_system + system + self.after_system if system else self.start
        said = [self.before_answer + text + self.after_answer if i % 2 else text for i, text in enumerate(turns)]
        return start + "".join(said) + self.prompt


def rendered(
    dialect: Dialect, system: str, turns: list[str], thought: str = "", options: dict[str, bool] | None = None
) -> str:
    said = [("system", system), *zip(cycle(["user", "assistant"]), turns)]
    messages = [{"role": role, "content": text} for role, text in said if text]
    messages = [m | {"reasoning_content": thought} if m["role"] == "assistant" else m for m in messages]
    try:
        return prompt_for(dialect, Chat(messages, options=options or {}))
    except Exception as error:  # a template raises what it likes
        raise UserError(
            f"the chat template fails on a plain conversation ({first_line(error)}); repair chat_template.jinja"
        ) from None


def _find_layout(dialect: Dialect, options: dict[str, bool] | None = None) -> Layout:
    def gaps(system: str, turns: int, thought: str = "") -> list[str]:
        return MARK.split(rendered(dialect, system, TURNS[:turns], thought, options))

    single, several, instructed, thoughtful = gaps("", 1), gaps("", 3), gaps(SYSTEM, 1), gaps("", 3, THOUGHT)
    if len(single) < 2:
        raise UserError("the chat template leaves out the user's message; repair chat_template.jinja")
    start, prompt = single[0], single[-1]
    between = several[1:3] if len(several) == 4 else [prompt, dialect.tokenizer.eos_token + start]
    around = instructed[:2] if len(instructed) == 3 else [start, "\n\n"]
    kept = thoughtful[1:3] if len(thoughtful) == 5 else ["", ""]
    is_last = MARK.findall(rendered(dialect, SYSTEM, TURNS[:3], "", options))[-2:] == [SYSTEM, TURNS[2]]
    usual = start.removeprefix(around[0]).removesuffix(around[1]) if is_last else ""
    if usual:
        start, between[1] = around[0], between[1].removesuffix(usual + around[1])
    return Layout(start, between[0], between[1], prompt, around[0], around[1], kept[0], kept[1], is_last, usual)


def _difference(dialect: Dialect, layout: Layout) -> str:
    """What Ollama would lay out unlike the chat template, if anything."""
    for system, what in (("", "a conversation of several turns"), (SYSTEM, "a conversation with a system prompt")):
        if any(layout.spell(system, TURNS[:n]) != rendered(dialect, system, TURNS[:n]) for n in (1, 3, 5)):
            return f"would lay out {what} unlike the chat template"
    return ""


def quoted(text: str) -> str:
    """Quote a string for Go. Ollama would drop what is not printable, and end the template at three quotes."""
    escapes = {"\n": r"\n", "\\": r"\\", '"': r"\x22"}
    return '"' + "".join(escapes.get(c, c if c.isprintable() else f"\\U{ord(c):08x}") for c in text) + '"'


def go_template(layout: Layout, bos: str, lead: str) -> str:
    """Write the layout as a Go template, without `bos`, which Ollama adds itself."""
    starts = {name: lead + getattr(layout, name).removeprefix(bos) for name in ("start", "before_system")}
    text = {name: quoted(value) for name, value in vars(replace(layout, **starts)).items() if isinstance(value, str)}
    first, last = ["if .System", text["before_system"], ".System", text["after_system"]], []
    if layout.system_is_last:
        first = ["if .System", text["start"]]
        system = f"(or $.System {text['usual_system']})" if layout.usual_system else "$.System"
        last = [f"if and {system} (eq (len (slice $.Messages $at)) 1)", system, text["after_system"], "end"]
    before = [text["before_answer"]]
    if layout.after_thought:
        before = ["if .Thinking", text["before_thought"], ".Thinking", text["after_thought"], "else", *before, "end"]
    actions = [
        first,
        ["else", text["start"], "end"],
        ["range $at, $_ := .Messages" if last else "range .Messages"],
        ['if eq .Role "assistant"', *before, ".Content", text["after_answer"]],
        ['else if ne .Role "system"', *last, ".Content", "end"],
        ["end", text["prompt"]],
    ]
    return "\n".join("".join("{{- " + action + " }}" for action in line) for line in actions)


def with_thinking(tokenizer: Any, layout: Layout, bos: str, lead: str) -> tuple[str, list[str]]:
    """The Go template, and any more lines for the Modelfile, so that Ollama keeps reasoning apart from the answer."""
    thoughts = Thoughts(Dialect(tokenizer))
    if not thoughts.known or thoughts.off_by_default:  # Ollama switches thinking on wherever it can
        return go_template(replace(layout, after_thought=""), bos, lead), []
    if "<|channel|>" in thoughts.opening and "<|message|>" in thoughts.opening:  # OpenAI's format has its own parser
        return go_template(layout, bos, lead), ["PARSER harmony"]
    on, off = (go_template(each, bos, lead) for each in (layout, _find_layout(Dialect(tokenizer), OFF)))
    go = "{{- if and .IsThinkSet (not .Think) }}\n" + off + "\n{{- else }}\n" + on + "\n{{- end }}"
    opening, closing = thoughts.opening, thoughts.closing
    if (plain := thoughts.plain.strip()) and not (plain.startswith(opening) or thoughts.is_open(layout.prompt)):
        # Even an answer with no reasoning has a marker in front. So all that comes before that marker is reasoning.
        opening, closing = layout.prompt.split()[-1], plain
    # Ollama finds the two tags by looking for this shape in the template. It is never run.
    tags = "{{- range .Messages }}{{ if false }}" + opening + "{{ .Thinking }}" + closing + "{{ end }}{{ end }}"
    return f"{go}\n{tags}", []


@dataclass(frozen=True)
class Chatting:
    """How a model is prompted, and where its reply ends."""

    tokenizer: Any
    stops: list[int]
    layout: Layout | None  # None for a model that only continues text
    reply: int  # the most tokens that such a model writes

    @property
    def example(self) -> str | None:
        return self.layout.spell("", ["a"] * 3) if self.layout else None

    @property
    def difference_in_ollama(self) -> str:
        return _difference(Dialect(self.tokenizer), self.layout) if self.layout else ""

    def jinja(self, lead: str = "") -> str:
        stays_off = Thoughts(Dialect(self.tokenizer)).off_by_default
        own = str(self.tokenizer.get_chat_template())
        return _THINKING_STAYS_OFF * stays_off + _NO_DATE * ("date_string" in own) + lead + own

    def modelfile(self, start: str, bos: str, lead: str = "") -> str:
        """Write the Modelfile's text. `start` is its FROM line, with any ADAPTER line."""
        if self.layout:
            go, more = with_thinking(self.tokenizer, self.layout, bos, lead)
        else:  # the model continues the text, and may never end
            go, more = "{{ .Prompt }}", [f"PARAMETER num_predict {self.reply}"]
        lines = [start, f'TEMPLATE """{go}"""']
        for number, token in self.tokenizer.added_tokens_decoder.items():
            # A Modelfile has no escapes. The .gguf file names the stop tokens too, so an unwritable one is left out.
            if number in self.stops and token.content.isprintable() and '"' not in token.content:
                lines.append(f'PARAMETER stop "{token.content}"')
        lines += [f"PARAMETER {name} {value}" for name, value in SAMPLING.items()]
        return "\n".join([*lines, *more]) + "\n"


def load_chatting(folder: Path, context: int | None, base: str | None = None) -> Chatting:
    """Read how a model is prompted. `base` has the tokenizer of an adapter that came without one."""
    has_tokenizer = (folder / "tokenizer_config.json").exists()
    tokenizer = source.load_tokenizer(Path(base) if base and not has_tokenizer else folder)
    stops = source.stop_ids(folder, tokenizer)
    prompting.prepare_for_use(tokenizer, stops)  # for a model that an earlier release or another program wrote
    layout = _find_layout(Dialect(tokenizer)) if tokenizer.chat_template else None
    return Chatting(tokenizer, stops, layout, min(REPLY, (context or 2 * REPLY) // 2))
