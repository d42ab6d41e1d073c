"""Rows in which every reply follows the very prompt that it will follow in use.

A template may show a finished turn otherwise than it asks for one: its prompt opens <think>, and its history has
none. Such a conversation cannot be one row, so each of its replies gets a row, with the turns before it as context.
"""

import re
from bisect import bisect_left
from dataclasses import replace
from itertools import takewhile
from os.path import commonprefix
from typing import Any

from reading.fields import Chat
from tokenizing import template
from tokenizing.chat import ChatEncoder, Encoded, Span, _Reply, within_reach
from tokenizing.dialect import ANSWER, USER
from tokenizing.markers import ON, Thoughts, has_reasoning

_MARKER = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
LOST_REASONING = "dropped: reasoning in earlier turns"
_NEAR = 32  # characters; no tokenizer looks further to decide where a token ends


class ReplyEncoder(ChatEncoder):
    def __init__(self, tokenizer: Any, seq_len: int) -> None:
        super().__init__(tokenizer, seq_len)
        self.thoughts = Thoughts(self.dialect)

    def missing_markers(self) -> list[str]:
        """List the template's markers that are no tokens, and that the tokenizer spells out in pieces."""
        text = self.dialect.ask([USER, ANSWER, USER], prompt=True)[0]
        return list(dict.fromkeys(_MARKER.findall(self.endings.added.sub(" ", text))))

    def rows(self, chat: Chat) -> list[Encoded]:
        parts = self._parts(within_reach(chat, self.seq_len))
        self.notes["conversations made into a row for each reply"] += len(parts) > 1
        rows = list(takewhile(lambda row: len(row[0]), (self._row(*part) for part in parts)))
        if not rows:
            return [self._row(*parts[0])]
        # The conversation counts as truncated once, in its last row.
        cut = len(rows) < len(parts) or any(row[2] for row in rows)
        return [(ids, is_target, cut and ids is rows[-1][0]) for ids, is_target, _ in rows]

    def spans(self, chat: Chat) -> tuple[str, list[Span]]:
        """Return only the row of the last reply, for DPO and privacy, where a conversation must be one row."""
        *earlier, last = self._parts(chat)
        self.notes["dropped: earlier replies, as targets"] += len(earlier)
        return last

    def _parts(self, chat: Chat) -> list[tuple[str, list[Span]]]:
        """Render the chat as one text with its target spans or, if the template needs it, as one for each reply."""
        self.count_unread(chat)
        if self.thoughts.off_by_default and not any(chat.options.get(switch) for switch in ON):
            self.notes["dropped: reasoning, as thinking is off"] += sum(map(has_reasoning, chat.messages))
            chat = replace(chat, messages=list(map(self.thoughts.without_reasoning, chat.messages)))
        self.has_reasoning |= any(map(has_reasoning, chat.messages))
        before = self.notes.copy()
        laid, text, replies = self._replies(chat)
        keeps_reasoning = self.notes[LOST_REASONING] == before[LOST_REASONING]
        if len(replies) < 2 or (keeps_reasoning and self._is_as_in_use(chat, laid, text, replies)):
            return [self._with_last_mended(laid, text, replies)]
        notes, parts = self.notes.copy(), []
        context = list(map(self.thoughts.as_context, chat.messages))
        for at, message in enumerate(chat.messages):
            if self.is_taught(message):
                laid, text, replies = self._replies(replace(chat, messages=[*context[:at], message]))
                parts += [self._with_last_mended(laid, text, replies)] if replies else []
                if replies and len(self._tokens(text[: replies[0].start], [])[0]) > self.seq_len:
                    break  # no later reply is within reach either
        self.notes = notes
        self.notes[LOST_REASONING] = before[LOST_REASONING]  # each reply has its own now
        return parts

    def _prompt(self, laid: Chat, text: str, reply: _Reply) -> str:
        try:
            return template.render(self.tokenizer, replace(laid, messages=laid.messages[: reply.message]), prompt=True)
        except Exception:  # a template that cannot wait at this point, such as before any question
            return text[: reply.start]

    def _is_as_in_use(self, given: Chat, laid: Chat, text: str, replies: list[_Reply]) -> bool:
        """Tell whether each reply follows the prompt that it gets in use. To save time, two prompts stand for all."""
        questions = sum(message["role"] == "user" for message in given.messages)
        if given.messages[0]["role"] == "system" and questions > 1 and (self.dialect.system_form or [0])[0] == -1:
            return False  # the system prompt moves along with the last question
        stops = tuple(self.tokenizer.convert_ids_to_tokens([self.tokenizer.eos_token_id, *self.end_ids]))
        for reply in replies[:-1]:
            written, calls = text[reply.start : reply.end], laid.messages[reply.message].get("tool_calls")
            if self._ends_in_text(laid, text, reply) or not (calls or written.endswith(stops)):
                return False
            if self.thoughts.is_open(text[: reply.start]) and self.thoughts.from_inside(written) != written:
                return False
        return all(self._prompt(laid, text, reply) == text[: reply.start] for reply in (replies[0], replies[-1]))

    def _ends_in_text(self, laid: Chat, text: str, reply: _Reply) -> bool:
        """Tell whether the model would learn to spell out a marker that is no token, which users would then read."""
        if laid.messages[reply.message].get("tool_calls"):
            return False
        spelt = self.endings.added.sub("", text[reply.said : reply.end])
        return bool(_MARKER.search(spelt) or (spelt.strip() and self.endings.earlier not in self.endings.ids))

    def _with_last_mended(self, laid: Chat, text: str, replies: list[_Reply]) -> tuple[str, list[Span]]:
        if len(replies) == 0:
            return text, []
        *earlier, last = replies
        reply = text[last.start : last.end]
        if self._ends_in_text(laid, text, last):
            tokens = self.endings.added.findall(text, last.said, last.end)
            reply = text[last.start : last.said] + (tokens[-1] if tokens else self.endings.eos)
        prompt = text[: last.start] if earlier else self._prompt(laid, text, last)
        if self.thoughts.is_open(prompt):
            reply = self.thoughts.from_inside(reply)
        return prompt + reply, [*((each.start, each.end) for each in earlier), (len(prompt), len(prompt + reply))]

    def _tokens(self, text: str, spans: list[Span]) -> tuple[list[int], list[Span]]:
        """Tokenize as in use, where the prompt comes alone and its last space never joins the reply's first word."""
        backend = self.backend

        def encode(part: str) -> Any:
            return backend.encode(part, add_special_tokens=False)

        whole = encode(text)
        ids, offsets = whole.ids, whole.offsets
        for start, _ in reversed(spans):  # so that a change moves no token that is still to be looked at
            near = slice(max(0, start - _NEAR), start)
            alone = encode(text[near]).ids
            if encode(text[near.start : start + _NEAR]).ids[: len(alone)] == alone:
                continue
            prompt = encode(text[:start])
            same = len(commonprefix([prompt.ids, whole.ids]))
            stop = max(same + 1, bisect_left([first for first, _ in whole.offsets], start))
            joined, own = "".join(whole.tokens[same:stop]), "".join(prompt.tokens[same:])
            if own and joined.startswith(own):
                rest = [token.id for token in backend.model.tokenize(joined.removeprefix(own))]
                ids[same:stop] = prompt.ids[same:] + rest
                offsets[same:stop] = prompt.offsets[same:] + [(start, start + 1)] * len(rest)
        return ids, offsets
