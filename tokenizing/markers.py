"""How a chat template marks a model's reasoning and the end of its turn, and so where its answer begins and ends."""

import re
from collections.abc import Iterable
from functools import cached_property

from reading.fields import Message
from tokenizing import template
from tokenizing.dialect import ANSWER, CALL, RESULT, USER, Dialect
from tokenizing.template import REASONING_KEYS, Piece, Places, shared_start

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
            written = text[asked + shared_start(header, text[asked:start]) : start].rpartition("</think>")[2]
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

    def as_context(self, message: Message) -> Message:
        """Turn a reply into history that is no target. Any other message stays as it is."""
        return self.as_history(message) | {"weight": 0} if message["role"] == "assistant" else message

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


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(filter(None, texts), key=len, reverse=True))) or "(?!)")


class Endings:
    """The tokens, or the plain text, with which a template ends an answer or a turn of tool calls."""

    def __init__(self, dialect: Dialect) -> None:
        self.dialect, self.eos = dialect, dialect.tokenizer.eos_token
        added = dialect.tokenizer.added_tokens_decoder
        self.ids = {token.content: number for number, token in added.items() if token.content.strip()}
        self.special = any_of([self.eos, *(token.content for token in added.values() if token.special)])
        self.added = any_of([self.eos, *self.ids])

        text, places = dialect.ask([USER, ANSWER | {REASONING_KEYS[0]: "Hm."}])
        self.inside = self.gap(text, places, Piece(1, "reasoning"))  # tokens in here end no answer
        text, places = dialect.ask([USER, ANSWER, USER, ANSWER])
        asked, earlier, last = (self.gap(text, places, Piece(at, "text")) for at in (0, 1, 3))
        self.usual = [self.eos, *(token for token in self.added.findall(asked)[:1] if token in last)]
        if (ending := self.added.findall(last)) and ending[0] in self.inside:
            self.usual = [self.eos, ending[-1]]
        # With no token for it, a turn ends in whatever plain text follows every answer.
        self.earlier = self.closer(earlier) or last[: shared_start(last, earlier)].strip()
        self.last = self.earlier if self.earlier and self.earlier in last else self.closer(last)
        self.of_answer = any_of([self.earlier, self.last])

    @staticmethod
    def gap(text: str, places: Places, piece: Piece) -> str:
        """Return the text between this piece and the next."""
        if piece not in places:
            return ""
        end = places[piece][1]
        return text[end : min((start for start, _ in places.values() if start >= end), default=len(text))]

    def closer(self, gap: str) -> str:
        """Find the token that ends a turn: the gap's first, or of several together (</answer><eos>) the usual one."""
        run = re.search(f"(?:{self.added.pattern})+", gap)
        tokens = self.added.findall(run[0]) if run else [""]
        return str(next((token for token in self.usual if token in tokens), tokens[0]))

    @cached_property
    def after_call(self) -> tuple[str, str]:
        """The token that ends a turn of calls, and what a call itself ends in."""
        dialect, call = self.dialect, self.dialect.native(CALL)
        alone, followed, between = (
            self.gap(*dialect.ask(messages), Piece(1, "call"))
            for messages in ([USER, call], [USER, call, RESULT], dialect.two_calls if dialect.parallel_calls else [])
        )
        own = shared_start(alone, followed or alone)
        if usual := self.of_answer.search(followed or alone):
            return usual[0], alone.partition(usual[0])[0].rstrip()[-1:]
        ends = [token for token in self.special.findall(alone[:own])[-1:] if alone[:own].rstrip().endswith(token)]
        # If the call has no token of its own to end it, the model stops by opening the result.
        candidates = [*(token for token in ends if token not in between), *self.special.findall(followed[own:]), ""]
        return candidates[0], ends[0] if ends else alone[:own].rstrip()[-1:]

    @cached_property
    def of_call(self) -> re.Pattern[str]:
        return any_of([self.earlier, self.last, self.after_call[0]])

    def stop_ids(self, with_calls: bool) -> set[int]:
        """Collect the tokens that stop generation, but none that also stands inside an answer, as </think> does."""
        closers = {self.earlier, self.after_call[0] if with_calls else ""}
        tokens = {
            self.last if self.last in self.ids else self.eos,
            *(token for token in closers if token not in self.inside),
        }
        return {self.ids[token] for token in tokens if token in self.ids}
