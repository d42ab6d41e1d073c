"""A special token that someone has typed, such as <|endoftext|> in a reply about GPT-2, is text like any other.

Three kinds stay tokens: the markers of reasoning and of tools, which people write into replies on purpose; those that
--add-tokens names; and all those of a plain text that is laid out with them.
"""

import json
import re
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from typing import Any

import tokenizers
from tokenizers.pre_tokenizers import Sequence, Split

from reading.fields import Chat, Message
from tokenizing.markers import any_of

MARKER = re.compile("think|thought|reason|tool|function", re.IGNORECASE)
PRIVATE_USE = 0xF0000  # characters from here on mean nothing, so they can stand in for others


class Typed:
    def __init__(self, tokenizer: Any, meant: Collection[str], ends: Collection[int] = ()) -> None:
        """`meant` is --add-tokens. `ends` are the tokens that end a turn, which no message may hold, named or not."""
        self.tokenizer, added = tokenizer, tokenizer.added_tokens_decoder
        self.tokens = {
            number: token
            for number, token in added.items()
            if number in ends or (token.special and token.content not in meant and not MARKER.search(token.content))
            if token.content.strip()
        }
        self.pattern = any_of(token.content for token in self.tokens.values())
        self.closing = re.compile(rf"(?<=[^ ])(?:{any_of(added[n].content for n in ends if n in added).pattern})\s*\Z")
        # A disguise is as long as its token, so that places in the text hold for both.
        names = [token.content for token in self.tokens.values()]
        self.disguises = {name: chr(PRIVATE_USE + number) + name[1:] for number, name in enumerate(names)}

    @cached_property
    def backend(self) -> Any:
        """A copy of the tokenizer that spells the special tokens out, and has a token for each one's disguise."""
        spec = json.loads(self.tokenizer.backend_tokenizer.to_str())
        for token in spec["added_tokens"]:
            token["special"] = token["id"] in self.tokens
        backend = tokenizers.Tokenizer.from_str(json.dumps(spec))
        if spec["model"]["type"] == "Unigram":  # it would find them among its own pieces, unless they come in two parts
            apart = Split(tokenizers.Regex(f"(?={self.pattern.pattern})."), "merged_with_previous")
            backend.pre_tokenizer = apart if backend.pre_tokenizer is None else Sequence([backend.pre_tokenizer, apart])
        backend.encode_special_tokens = True
        keep = ("single_word", "lstrip", "rstrip", "normalized")
        backend.add_tokens(
            [
                tokenizers.AddedToken(self.disguises[token.content], **{key: getattr(token, key) for key in keep})
                for token in self.tokens.values()
            ]
        )
        return backend

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Tokenize plain texts, with their special tokens spelt out."""
        if self.tokenizer.is_fast:
            return [item.ids for item in self.backend.encode_batch_fast(texts, add_special_tokens=False)]
        return [
            self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=bool(self.pattern.search(text)))
            for text in texts
        ]

    def is_markup(self, text: str) -> bool:
        """Tell whether a text uses special tokens as markup: one opens or ends it, or ends a line with no space."""
        first, last = len(text) - len(text.lstrip()), len(text.rstrip())
        for found in self.pattern.finditer(text):
            start, stop = found.span()
            opens = start == first and not re.match(" [a-z]", text[stop : stop + 2])  # else a sentence is about it
            if opens or stop == last or (text[stop] == "\n" and text[start - 1] != " "):
                return True
        return False

    def hide(self, chat: Chat) -> Chat:
        """Disguise the special tokens in a conversation, so that only the template's own are left in its text."""
        messages = [self._hidden(self._without_end(message)) for message in chat.messages]
        values = {"messages": messages, "tools": self._hidden(chat.tools), "options": self._hidden(chat.options)}
        return replace(chat, **values, rejected=chat.rejected and self.hide(chat.rejected))

    def _without_end(self, message: Message) -> Message:
        """Many data sets close each reply with the end token. The template writes that itself."""
        if message["role"] != "assistant" or not self.pattern.search(message["content"][-256:]):
            return message
        return message | {"content": self.closing.sub("", message["content"])}

    def _hidden(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.pattern.sub(lambda found: self.disguises[found[0]], value)
        if isinstance(value, dict):
            return {self._hidden(key): self._hidden(item) for key, item in value.items()}
        return list(map(self._hidden, value)) if isinstance(value, list) else value

    @cached_property
    def _swaps(self) -> tuple[re.Pattern[str], dict[str, str]]:
        texts = self.disguises | {disguise: name for name, disguise in self.disguises.items()}
        return any_of(texts), texts

    @cached_property
    def _real_ids(self) -> dict[int, int]:
        return {self.backend.token_to_id(self.disguises[token.content]): n for n, token in self.tokens.items()}

    def swapped(self, text: str) -> str:
        """Prepare a rendered conversation for `backend`: what was typed is itself again, and the rest is disguised."""
        pattern, texts = self._swaps
        return pattern.sub(lambda found: texts[found[0]], text)

    def real_ids(self, ids: list[int]) -> list[int]:
        """Replace the ids of the disguises by those of the special tokens that they stand for."""
        return [self._real_ids.get(number, number) for number in ids]
