"""A conversation as tokens, through the tokenizer's chat template, with the assistant's tokens marked.

Most templates do not say which text is the assistant's, and some rewrite earlier turns. So a turn is
found by rendering the conversation with that turn swapped for a marker, and seeing what changed.
"""

import json
import re
from bisect import bisect_left, bisect_right
from os.path import commonprefix
from typing import Any

import numpy as np

from reading.fields import Chat, Message

# For a base model. It needs no new token, so it works with frozen embeddings too.
SIMPLE_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize + ':\\n' + message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n' }}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
MARKER = "\ue000\ue001"
CHARS_PER_TOKEN = 64  # more than any real text has, so cutting there loses nothing that would fit a row


def spell_out_tools(chat: Chat, template: str) -> Chat:
    """A template that knows nothing of tools would drop them, so they become JSON in the text."""
    messages = list(chat.messages)
    if "tool_calls" not in template:
        for i, message in enumerate(messages):
            if calls := message.get("tool_calls"):
                lines = [message["content"], *(json.dumps(call["function"], ensure_ascii=False) for call in calls)]
                messages[i] = {**message, "content": "\n".join(filter(None, lines)), "tool_calls": None}
    if not chat.tools or "tools" in template:
        return Chat(messages, chat.tools)
    system = [messages.pop(0)["content"]] if messages[0]["role"] == "system" else []
    listing = "\n\n".join([*system, "Tools: " + json.dumps(chat.tools, ensure_ascii=False)])
    return Chat([{"role": "system", "content": listing}, *messages])


class ChatEncoder:
    def __init__(self, tokenizer: Any, seq_len: int) -> None:
        self.tokenizer, self.seq_len = tokenizer, seq_len
        self.template = str(tokenizer.chat_template)
        added = tokenizer.added_tokens_decoder
        self.special = {token.content: i for i, token in added.items() if token.special or i == tokenizer.eos_token_id}
        self.turn_end = re.compile(rf"\s*({'|'.join(map(re.escape, sorted(self.special, key=len, reverse=True)))})")
        self.end_ids: set[int] = set()  # the tokens that closed a turn, at which generation should stop

    def render(self, messages: list[Message], tools: Any, prompt: bool = False) -> str:
        return str(
            self.tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, add_generation_prompt=prompt)
        )

    def spans(self, chat: Chat) -> tuple[str, list[tuple[int, int]]]:
        """The rendered text, and where in it each assistant turn lies, with its end-of-turn token."""
        messages = chat.messages
        spans: list[tuple[int, int]] = []
        text = self.render(messages, chat.tools)
        turns = [
            i
            for i, message in enumerate(messages)
            if message["role"] == "assistant"
            and message.get("weight") != 0
            and (message["content"].strip() or message.get("tool_calls"))
        ]
        for i in turns:
            swapped = [*messages[:i], {"role": "assistant", "content": MARKER}, *messages[i + 1 :]]
            before, found, after = self.render(swapped, chat.tools).rpartition(MARKER)
            if not found:
                continue  # the template leaves this turn out
            start = len(commonprefix([before, text]))
            end = max(start, len(text) - len(commonprefix([after[::-1], text[::-1]])))
            # What follows the generation prompt is the model's to write, such as an empty reasoning block.
            if i and text.startswith(prompt := self.render(messages[:i], chat.tools, prompt=True)):
                start = min(start, len(prompt))
            if closing := self.turn_end.match(text, end):
                end = closing.end()
                self.end_ids.add(self.special[closing[1]])
            elif not text[end:].strip():  # without an end token the model would never learn to stop
                return text[:end] + self.tokenizer.eos_token, [*spans, (start, end + len(self.tokenizer.eos_token))]
            spans.append((start, end))
            if end > CHARS_PER_TOKEN * self.seq_len:
                break
        return text, spans

    def encode(self, chat: Chat) -> tuple[np.ndarray, np.ndarray, bool]:
        """At most seq_len + 1 tokens, which of them are targets, and whether a target was cut off."""
        text, spans = self.spans(spell_out_tools(chat, self.template))
        kept = text[: CHARS_PER_TOKEN * (self.seq_len + 1)]
        # The template has written any BOS already.
        encoded = self.tokenizer.backend_tokenizer.encode(kept, add_special_tokens=False)
        starts, ends = zip(*encoded.offsets, strict=True) if encoded.ids else ((), ())
        is_target = np.zeros(len(starts), dtype=bool)
        for start, end in spans:
            # Some tokenizers report a run of spaces as empty, at the run's end.
            is_target[bisect_right(ends, start) : bisect_left(starts, end)] = True
        is_target[:1] = False  # nothing predicts the first token
        cut = bool(is_target[self.seq_len + 1 :].any() or (spans and spans[-1][1] > len(kept)))
        size = max(np.flatnonzero(is_target[: self.seq_len + 1]), default=-1) + 1  # what follows teaches nothing
        return np.array(encoded.ids[:size]), is_target[:size], cut
