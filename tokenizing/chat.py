"""A conversation as tokens, with those that the model must write as its targets.

In use, the model writes from the end of the generation prompt up to a stop token. So that is a turn's span here:
its reasoning, its calls in the template's own syntax, its text and its end, but never a tool's result.
"""

import re
from bisect import bisect_left, bisect_right
from collections import Counter
from dataclasses import replace
from itertools import groupby, islice
from typing import Any, NamedTuple

import numpy as np

from reading.fields import Chat, Message
from reading.masking import MASK
from tokenizing import template
from tokenizing.dialect import Dialect
from tokenizing.markers import Endings
from tokenizing.template import REASONING_KEYS, THOUGHT, Piece, Places, shared_start

CHARS_PER_TOKEN = 64  # more than any real text has, so cutting there loses nothing that would fit a row
OUR_KEYS = {"role", "content", "tool_calls", "tool_call_id", "weight", *REASONING_KEYS}
EMPTY_THOUGHT = re.compile(r"(<think>\s*)?</think>\s*")

Span = tuple[int, int]
Encoded = tuple[np.ndarray, np.ndarray, bool]  # a row's tokens, which are targets, and whether it was cut short


class _Reply(NamedTuple):
    message: int
    start: int
    said: int  # where its last text ends, and the template's ending begins
    end: int


class ChatEncoder:
    def __init__(self, tokenizer: Any, seq_len: int) -> None:
        self.tokenizer, self.seq_len = tokenizer, seq_len
        self.template = str(tokenizer.chat_template)
        self.backend: Any = getattr(tokenizer, "backend_tokenizer", None)  # only `end_ids` works without one
        self.dialect = Dialect(tokenizer)
        self.endings = Endings(self.dialect)
        self.has_calls = self.has_reasoning = False
        self.notes: Counter[str] = Counter()  # what was rewritten or dropped, for the banner

    @property
    def end_ids(self) -> set[int]:
        """The tokens at which generation should stop."""
        return self.endings.stop_ids(self.has_calls)

    def lay_out(self, given: Chat) -> tuple[Chat, str, Places, dict[Piece, str]]:
        """Render the first form of the chat that the template accepts.

        Returns that form, its text, where each piece stands in the text, and what each piece says.
        """
        refusals = []
        for chat, notes in self.dialect.forms(given):
            try:
                text = template.render(self.tokenizer, chat)
                traced, places, pieces = template.trace(self.tokenizer, chat)
            except Exception as error:  # a template raises what it likes
                refusals.append(error)
                continue
            self.notes += notes
            return chat, text, places if traced == text else template.carry_over(places, traced, text), pieces
        raise refusals[0]

    def spans(self, chat: Chat) -> tuple[str, list[Span]]:
        """Render the chat, and find the parts of that text that the model writes."""
        self.count_unread(chat)
        _, text, replies = self._replies(chat)
        return text, [(reply.start, reply.end) for reply in replies]

    def _replies(self, chat: Chat) -> tuple[Chat, str, list[_Reply]]:
        """Return the chat as the template took it, its text, and where each reply that is a target stands in that."""
        chat, text, places, pieces = self.lay_out(chat)
        runs = [list(run) for _, run in groupby(places, lambda piece: piece.message)]
        taught = {p.message for p, says in pieces.items() if says and self.is_taught(chat.messages[p.message])}
        asked, replies, begun = 0, [], set()
        for number, run in enumerate(runs):
            at, following = run[0].message, runs[number + 1][0] if number + 1 < len(runs) else None
            asked = at if chat.messages[at]["role"] == "user" else asked
            if at not in taught:
                continue
            start, supplied = places[run[0]][0], ""
            if at not in begun and number:  # else it goes on after a result inside its own turn
                start, supplied = self.start_of(chat, text, places, asked, runs[number - 1][-1], run[0])
            begun.add(at)
            limit = places[following][0] if following else len(text)
            end, text = self.end_of(text, chat.messages[at], run[-1], places[run[-1]][1], limit, following is None)
            ending = end - places[run[-1]][1]
            if following is None and (thought := Piece(at, "reasoning")) in pieces.keys() - places.keys():
                lead = places[runs[number - 1][-1]][1] if number else 0
                text, start, end = self.put_back(chat.messages[at], text, lead, start, places[run[0]][0], end, supplied)
                del pieces[thought]
            replies.append(_Reply(at, start, end - ending, end))
        for piece, says in pieces.items():
            if says and piece not in places:
                self.notes[f"dropped: {describe(piece, chat.messages[piece.message])}"] += 1
        return chat, text, replies

    @staticmethod
    def is_taught(message: Message) -> bool:
        return message["role"] == "assistant" and message.get("weight") != 0

    def count_unread(self, chat: Chat) -> None:
        """Note the keys that neither we nor the template read, and the roles that we do not know."""
        keys = [
            key for m in chat.messages for key, value in m.items() if value and (key, m["role"]) != ("name", "tool")
        ]
        unread = (key for key in [*keys, *chat.options] if key not in OUR_KEYS and key not in self.template)
        strangers = (m["role"] for m in chat.messages if m["role"] not in ("system", "user", "assistant", "tool"))
        self.notes.update(f"messages of the unknown speaker {name!r} taken as context" for name in strangers)
        self.notes.update(f"dropped: values of {key!r}" for key in unread)

    def start_of(self, chat: Chat, text: str, places: Places, asked: int, before: Piece, own: Piece) -> tuple[int, str]:
        """Find where a reply's generation prompt ends, and what that prompt has that the text lacks, such as <think>.

        The prompt is rendered for the question and the latest calls alone, so that the time stays linear.
        """
        first = max(asked, own.message - 1)
        while first > asked and chat.messages[first]["role"] == "tool":
            first -= 1
        recent = replace(
            chat, messages=chat.messages[asked : min(asked + 1, first)] + chat.messages[first : own.message]
        )
        lead, latest = places[before][1], places[own][0]
        try:
            prompt, seen, _ = template.trace(self.tokenizer, recent, prompt=True)
            header = prompt[max(end for _, end in seen.values()) :]
            if (shared := shared_start(header, text[lead:latest])) == len(header):
                return lead + shared, ""
            opener = prompt[shared_start(template.render(self.tokenizer, recent), prompt) :]
        except Exception:  # a template that cannot wait at this point, such as after another answer
            return latest, ""
        if shared >= len(header) - len(opener):
            return lead + shared, header[shared:]
        # The template ends the question otherwise when it is the last. So look for the prompt's own part.
        size = next(size for size in range(len(opener), -1, -1) if opener[:size] in text[lead:latest])
        size = shared_start(opener, opener[:size])
        return (text.rindex(opener[:size], lead, latest) + size, opener[size:]) if size else (lead + shared, "")

    def end_of(self, text: str, message: Message, piece: Piece, end: int, limit: int, is_last: bool) -> tuple[int, str]:
        """Find where the turn ends. If it has no end token, the text gains one, or the model would never stop."""
        endings, calls = self.endings, piece.kind == "call"
        self.has_calls |= calls
        pattern = endings.of_call if calls else endings.of_answer
        # An end token among the call's own arguments does not end the turn.
        quoted = len(pattern.findall(str(message["tool_calls"][piece.number]["function"]))) if calls else 0
        if closer := next(islice(pattern.finditer(text, end, limit), quoted, None), None):
            end = closer.end()
        elif calls:
            tail = endings.after_call[1]
            end = len(text.rstrip()) if is_last else max(end, text.rfind(tail, end, limit) + len(tail))
        if is_last and not (closer and closer[0] in (endings.eos, *endings.ids)):
            token = endings.after_call[0] if calls and endings.after_call[0] in endings.ids else endings.eos
            return end + len(token), text[:end] + token
        return end, text

    def put_back(
        self, message: Message, text: str, lead: int, start: int, own: int, end: int, supplied: str
    ) -> tuple[str, int, int]:
        """Write the last turn's reasoning where the model would, for a template that is made for inference only."""
        if (around := self.dialect.around_reasoning) and message.get(REASONING_KEYS[0]):
            thought = message[REASONING_KEYS[0]].join(around)
        else:
            content = message["content"]
            tagged: Any = THOUGHT.fullmatch(content[0]["text"] if isinstance(content, list) else content)
            thought = f"<think>{tagged[2]}{tagged[3]}"
        rest = start
        if empty := EMPTY_THOUGHT.search(text, lead, own):
            opened = empty.start() < start < empty.end() and text[empty.start() : start].strip() == "<think>"
            start, rest, supplied = empty.start(), empty.end(), text[empty.start() : start] if opened else ""
        if supplied.strip() and thought.startswith(supplied.strip()):
            thought = thought.removeprefix(supplied.strip()).removeprefix(supplied[len(supplied.rstrip()) :])
        else:
            supplied = ""
        thought = thought.rstrip() if text[rest : rest + 1].isspace() else thought  # the template has its own space
        grown = len(supplied + thought) - (rest - start)
        return text[:start] + supplied + thought + text[rest:], start + len(supplied), end + grown

    def rows(self, chat: Chat) -> list[Encoded]:
        return [self.encode(chat)]

    def encode(self, chat: Chat) -> Encoded:
        """Return at most seq_len + 1 tokens, which of them are targets, and whether a target was cut off."""
        return self._row(*self.spans(within_reach(chat, self.seq_len)))

    def _tokens(self, text: str, spans: list[Span]) -> tuple[list[int], list[Span]]:
        """Return the ids, and where each stands in the text. The template has written any BOS already."""
        encoded = self.backend.encode(text, add_special_tokens=False)
        return encoded.ids, encoded.offsets

    def _row(self, text: str, spans: list[Span]) -> Encoded:
        kept = text[: CHARS_PER_TOKEN * (self.seq_len + 1)]
        ids, offsets = self._tokens(kept, spans)
        starts, ends = zip(*offsets, strict=True) if ids else ((), ())
        is_target = np.zeros(len(starts), dtype=bool)
        for start, end in spans:
            # Some tokenizers report a run of spaces as empty, at the run's end.
            is_target[bisect_right(ends, start) : bisect_left(starts, end)] = True
        for mask in MASK.finditer(kept):  # the model must not learn to say it
            is_target[bisect_right(ends, mask.start()) : bisect_left(starts, mask.end())] = False
        is_target[:1] = False  # nothing predicts the first token
        cut = bool(is_target[self.seq_len + 1 :].any() or (spans and spans[-1][1] > len(kept)))
        size = max(np.flatnonzero(is_target[: self.seq_len + 1]), default=-1) + 1  # what follows teaches nothing
        return np.array(ids[:size]), is_target[:size], cut


def sides_of(chat: Chat) -> list[Chat]:
    """List the conversation itself and, for a preference pair, the rejected one."""
    return [chat, chat.rejected] if chat.rejected else [chat]


def within_reach(chat: Chat, seq_len: int) -> Chat:
    """Drop the turns far past the row's end, since some templates take time in the square of their number."""
    words, questions = 0, 0
    for at, message in enumerate(chat.messages):
        if words > 2 * seq_len and message["role"] == "user" and (questions := questions + 1) > 1:
            return replace(chat, messages=chat.messages[:at])
        if message["role"] in ("user", "assistant") and not message.get("tool_calls"):  # what no template drops
            words += 1 + len(message["content"].rpartition("</think>")[2].split())
    return chat


def describe(piece: Piece, message: Message) -> str:
    if piece.kind != "text":
        return "calls" if piece.kind == "call" else "reasoning in earlier turns"
    if message.get("tool_calls"):
        return "texts beside a call"
    return {"tool": "tool results", "system": "system prompts"}.get(message["role"], f"{message['role']} messages")
