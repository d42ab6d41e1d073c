"""Version 1 of the rules for tokens, faults and all. Only runs that began with it come here, to go on as they began."""

import json
import re
import shutil
from collections.abc import Iterator
from datetime import date, timedelta
from functools import partial
from itertools import product
from os.path import commonprefix
from typing import Any

from corpus import Corpus
from errors import UserError
from reading import fields
from reading.fields import Chat, Message
from tokenizing import tokens
from tokenizing.chat import CHARS_PER_TOKEN, ChatEncoder
from tokenizing.rules_2 import SecondCorpus
from tokenizing.template import SIMPLE_TEMPLATE, render

MARKER = "\ue000\ue001"
KEPT = ("role", "content", "name", "tool_call_id", "reasoning_content", "weight", "tool_calls")
GUESSES = ("cp1252", "cp932", "euc_jp", "utf-16-le", "utf-16-be")  # the encodings that it could take a file for
DAYS = (0, -1, 1, *range(-2, -15, -1))  # from the run's first day, on which its tokens may have been made


class OldCorpus(SecondCorpus):
    known_names, trims_cells = fields.KNOWN_NAMES, False

    def tidied(self, where: str, rows: Iterator[Any], padded: bool) -> Iterator[Any]:
        return rows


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


class OldEncoder(ChatEncoder):
    def __init__(self, tokenizer: Any, seq_len: int, day: date) -> None:
        super().__init__(tokenizer, seq_len)
        added = tokenizer.added_tokens_decoder
        self.special = {token.content: i for i, token in added.items() if token.special or i == tokenizer.eos_token_id}
        self.turn_end = re.compile(rf"\s*({'|'.join(map(re.escape, sorted(self.special, key=len, reverse=True)))})")
        self.day, self.closers = day, set[int]()

    @property
    def end_ids(self) -> set[int]:
        return self.closers

    def render(self, messages: list[Message], tools: Any, prompt: bool = False) -> str:
        return render(self.tokenizer, Chat(messages, tools), prompt, self.day)

    def spans(self, chat: Chat) -> tuple[str, list[tuple[int, int]]]:
        """Find each reply by rendering the conversation with that reply swapped for a marker."""
        messages = [{key: value for key, value in message.items() if key in KEPT} for message in chat.messages]
        chat = spell_out_tools(Chat(messages, chat.tools), self.template)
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
                self.closers.add(self.special[closing[1]])
            elif not text[end:].strip():  # without an end token the model would never learn to stop
                return text[:end] + self.tokenizer.eos_token, [*spans, (start, end + len(self.tokenizer.eos_token))]
            spans.append((start, end))
            if end > CHARS_PER_TOKEN * self.seq_len:
                break
        return text, spans


def load_tokens(
    corpus: Corpus, tokenizer: Any, seq_len: int, apart: bool, digest: str | None, began: date
) -> tokens.Tokens:
    """Rebuild a run's tokens. It stored neither the encoding nor a template's date, so try each until `digest` fits."""
    sources = [source for source in corpus.sources if source.kind not in ("sheets", "zip")]
    days = DAYS if "strftime_now" in str(tokenizer.chat_template) else DAYS[:1]
    first, failures, tried = None, [], set()
    for encoding, shift in product([corpus.encoding] if corpus.encoding else [None, *GUESSES], days):
        old = OldCorpus(sources, corpus.text_field, encoding, corpus.private, clean=corpus.clean)
        day = began + timedelta(shift)
        try:
            if (old.how_decoded(), day) in tried:
                continue
            tried.add((old.how_decoded(), day))
            if isinstance(next(old.documents())[1], Chat):
                tokenizer.chat_template = tokenizer.chat_template or SIMPLE_TEMPLATE
            rules = tokens.Rules([1, str(day)] if shift else [1], [], partial(OldEncoder, day=day))
            found = tokens.load_tokens(old, tokenizer, seq_len, apart, rules)
        except UserError as error:
            failures.append(error)
            continue
        if digest in (None, found.info["digest"]):
            return found
        shutil.rmtree(found.info["folder"])  # what is mapped stays readable
        first = first or found
    if first is None:
        raise failures[0]
    return first  # the check of the run's identity will say what differs
