"""How a model with this template writes its reasoning, and so how to tell that from its answer."""

import re

from reading.fields import Message
from tokenizing import template
from tokenizing.dialect import ANSWER, USER, Dialect
from tokenizing.template import REASONING_KEYS, Piece

ON, OFF = (dict.fromkeys(("enable_thinking", "thinking"), value) for value in (True, False))  # the switch's two names
USUAL = "<think>\n", "\n</think>\n\n"
_LAST_TAG = re.compile(r"(?:<[^<>]+>|\[[A-Z]+\])[^<>\[\]]*$")


def has_reasoning(message: Message) -> bool:
    thought = template.THOUGHT.fullmatch(message["content"] or "")
    is_tagged = thought and thought[2].strip() and template.is_reasoning(thought)
    said = is_tagged or any(message.get(key) for key in REASONING_KEYS)
    return message["role"] == "assistant" and bool(said)


class Thoughts:
    """A reply is `before`, the reasoning, `after` and the answer. With no reasoning it is `plain` and the answer."""

    def __init__(self, dialect: Dialect) -> None:
        self.dialect = dialect
        switched_on = Dialect(dialect.tokenizer, ON)
        each = dialect, switched_on, Dialect(dialect.tokenizer, OFF)
        usual, on, off = (switched.ask([USER], prompt=True)[0] for switched in each)
        self.has_switch, self.off_by_default = on != off, usual == off != on
        self.known = dialect.around_reasoning is not None or "think>" in dialect.tokenizer.get_chat_template()

        header = on.rpartition(USER["content"])[2]
        thinking = dialect.place_reasoning(ANSWER | {REASONING_KEYS[0]: "Hm."})
        self.keeps_earlier = Piece(1, "reasoning") in switched_on.ask([USER, thinking, USER], prompt=True)[1]
        text, places = switched_on.ask([USER, thinking])
        self.before, self.after = dialect.around_reasoning or USUAL
        if {Piece(0, "text"), Piece(1, "reasoning"), Piece(1, "text")} <= places.keys():
            (start, end), asked = places[Piece(1, "reasoning")], places[Piece(0, "text")][1]
            written = text[asked + template.shared_start(header, text[asked:start]) : start].rpartition("</think>")[2]
            tag = _LAST_TAG.search(text, asked, start)
            self.before = written if written.strip() or not tag else tag[0]  # else the prompt has opened it
            self.after = text[end : places[Piece(1, "text")][0]]
        self.opening, self.closing = self.before.strip(), self.after.strip()

        text = switched_on.ask([USER, ANSWER])[0].rpartition(USER["content"])[2].rpartition(ANSWER["content"])[0]
        self.plain = text.removeprefix(header) if text.startswith(header) else ""

    def is_open(self, prompt: str) -> bool:
        """Tell whether a reply to this prompt begins inside its reasoning."""
        return bool(self.opening) and prompt.rstrip().endswith(self.opening)

    def from_inside(self, reply: str) -> str:
        """Fit a reply to a prompt that has opened the reasoning. It must close that, or programs show no answer."""
        if self.closing not in reply:
            return self.after + reply.lstrip()
        opened_again = reply.lstrip().removeprefix(self.closing).lstrip()
        return opened_again.removeprefix(self.opening) if opened_again.startswith(self.opening) else reply

    def as_history(self, message: Message) -> Message:
        """Give an earlier reply the form in which chat programs send it back, which may be without its reasoning."""
        return message if self.keeps_earlier or self.dialect.around_reasoning else self.without_reasoning(message)

    def without_reasoning(self, message: Message) -> Message:
        if not has_reasoning(message):
            return message
        thought = template.THOUGHT.fullmatch(message["content"])
        bare = {key: value for key, value in message.items() if key not in REASONING_KEYS}
        return bare | {"content": thought[4] if thought else message["content"]}

    def split(self, reply: str, is_open: bool, is_whole: bool = True) -> tuple[str, str]:
        """Split a reply into reasoning and answer. While it still grows, what may become a tag is in neither."""
        text, plain = reply.lstrip(), self.plain.strip()
        if not is_whole and not is_open and any(tag.startswith(text) for tag in (self.opening, plain) if tag):
            return "", ""
        if not self.closing or not (is_open or text.startswith(self.opening)):
            return "", text.removeprefix(plain).lstrip() if plain else reply
        reasoning, closed, answer = text.removeprefix(self.opening).partition(self.closing)
        return (reasoning if closed or is_whole else reasoning[: -len(self.closing)]).strip(), answer.lstrip()
