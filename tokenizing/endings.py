"""How a template ends the assistant's turn, and so at which tokens generation should stop."""

import re
from collections.abc import Iterable
from functools import cached_property

from tokenizing.dialect import ANSWER, CALL, RESULT, USER, Dialect
from tokenizing.template import REASONING_KEYS, Piece, shared_start


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(filter(None, texts), key=len, reverse=True))) or "(?!)")


class Endings:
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
    def gap(text: str, places: dict[Piece, tuple[int, int]], piece: Piece) -> str:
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
