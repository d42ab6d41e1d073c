"""Rows that have every reply once, and whole. A conversation that is too long for one row is split between its turns.

The first row takes as many replies as fit. Each later one takes about half a row of new turns, and as many earlier
turns as then fit, as context. Filling it with new turns would leave its first reply with none.
"""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate, takewhile
from typing import Any, NamedTuple

from errors import UserError
from reading.chat_logs import Log
from reading.fields import Chat, Message
from tokenizing.cache import Info
from tokenizing.chat import CHARS_PER_TOKEN, Encoded, Span, sides_of, within_reach
from tokenizing.dialect import as_text
from tokenizing.markers import Thoughts
from tokenizing.replies import LOST_REASONING, ReplyEncoder
from tokenizing.template import REASONING_KEYS
from tokenizing.typed import Typed

RARE = 0.02  # the share of replies that may be left out as too long; among ten or more, one always may
TURN_TOKENS, TURN_CHARACTERS = 5, 20  # about what a template adds to each message
ROUND = 64  # tokens; the lengths that an error or the planner suggests are multiples of this
MEASURED = 2**22  # the most characters that are tokenized to measure a turn that is too long


class _Fit(NamedTuple):
    chat: Chat
    rows: list[Encoded]
    notes: Counter[str]


def _text(message: Message) -> str:
    return "".join(as_text(message[key]) for key in ("content", "tool_calls", *REASONING_KEYS) if message.get(key))


def _rounded(tokens: float) -> int:
    return -int(-tokens // ROUND) * ROUND


def _is_rare(lost: int, replies: int) -> bool:
    return lost <= max(RARE * replies, replies >= 10)


def halves(question: Message, answer: Message) -> list[list[Message]]:
    """Shorten an exchange of a chat log, in which each line of a turn was a message of its own."""
    asked, said = question["content"].split("\n"), answer["content"].split("\n")
    if len(asked) > 1 and len(question["content"]) > len(answer["content"]):  # its latest messages stay
        return [[question | {"content": "\n".join(asked[len(asked) // 2 :])}, answer]]
    parts = [said[: len(said) // 2], said[len(said) // 2 :]] if len(said) > 1 else []
    return [[question, answer | {"content": "\n".join(part)}] for part in parts]


def _furthest(attempt: Callable[[int], _Fit | None], count: int, guess: int) -> tuple[int, _Fit | None]:
    """Find the last of `count` ever longer attempts that fits. Each is slow, so the search spreads from a guess."""
    low, high, step, number, best = -1, count, 1, min(max(0, guess), count - 1), None
    while high - low > 1:
        if fit := attempt(number):
            low, best, number = number, fit, number + step
        else:
            high, number = number, number - step
        if not low < number < high:
            number = (low + high) // 2
        step *= 2
    return low, best


class _Turns:
    """Where a row may begin in a conversation, and what it then holds."""

    def __init__(self, chat: Chat) -> None:
        self.chat, roles = chat, [message["role"] for message in chat.messages]
        self.head = len(list(takewhile(lambda role: role in ("system", "developer"), roles)))  # every row has these
        self.replies = [at for at, message in enumerate(chat.messages) if ReplyEncoder.is_taught(message)]
        # A question begins a row, or else a further step of one long answer, such as the next call of a tool.
        later = (at for at in range(self.head + 1, len(roles)) if roles[at] in ("user", "assistant"))
        self.starts = [self.head, *(at for at in later if roles[at - 1] != "user")]
        self.questions = [at for at in self.starts if roles[at : at + 1] == ["user"]]

    def latest_start(self, reply: int) -> int:
        """Find the last start before this reply, as an index into `starts`."""
        return max(0, bisect_left(self.starts, reply) - 1)

    def kept_before(self, start: int) -> list[int]:
        """List the messages before `start` that a row needs: the system prompt, and the question of a long answer."""
        asked = self.questions[: bisect_right(self.questions, start)][-1:]
        roles = (at for first in asked for at in range(first, start))
        return [*range(self.head), *takewhile(lambda at: self.chat.messages[at]["role"] == "user", roles)]

    def window(self, start: int, first: int, last: int, thoughts: Thoughts) -> Chat:
        """Take the messages from `start` to `last`. The replies before `first` are only context."""
        messages = self.chat.messages
        context = [thoughts.as_context(messages[at]) for at in (*self.kept_before(start), *range(start, first))]
        if not (rejected := self.chat.rejected):
            return replace(self.chat, messages=[*context, *messages[first : last + 1]])
        rejected = replace(rejected, messages=[*context, *rejected.messages[first:]])
        return replace(self.chat, messages=[*context, *messages[first:]], rejected=rejected)


class WholeEncoder(ReplyEncoder):
    def __init__(self, tokenizer: Any, seq_len: int, meant: Collection[str] = ()) -> None:
        super().__init__(tokenizer, seq_len)
        self.typed, self.has_typed = Typed(tokenizer, meant, {tokenizer.eos_token_id, *self.end_ids}), False
        self.needs: Counter[int] = Counter()  # replies, by about the shortest row that has them with their question
        self.split = self.lost = self.longest_lost = 0
        self.first_lost = ""

    def whole_rows(self, place: str, chat: Chat, one_row: bool) -> list[Encoded]:
        """Make a conversation's rows, or a pair's two sides. Privacy protects each row, so it asks for `one_row`."""
        hidden = self.typed.hide(chat)
        self.has_typed = hidden != chat
        self.backend = self.typed.backend if self.has_typed else self.tokenizer.backend_tokenizer
        whole = self._attempt(hidden, one_row)
        fits = [whole] if whole else list(self._split(hidden, one_row))
        self.split += not whole and bool(fits)
        self.first_lost = self.first_lost or (place if self.lost else "")
        for fit in fits:
            self.notes += fit.notes
            self._count_needs(fit)
        if whole or chat.rejected:
            return [row for fit in fits for row in fit.rows]
        return [row for fit in fits for row in fit.rows if len(row[0])]

    def _tokens(self, text: str, spans: list[Span]) -> tuple[list[int], list[Span]]:
        if not self.has_typed:
            return super()._tokens(text, spans)
        ids, offsets = super()._tokens(self.typed.swapped(text), spans)
        return self.typed.real_ids(ids), offsets

    def _attempt(self, chat: Chat, one_row: bool) -> _Fit | None:
        sides = sides_of(chat)
        if any(within_reach(side, self.seq_len) is not side for side in sides):
            return None
        before, self.notes = self.notes, Counter()
        rows = list(map(self.encode, sides)) if one_row or chat.rejected else self._all_rows(chat)
        notes, self.notes = self.notes, before
        return None if any(cut for _, _, cut in rows) else _Fit(chat, rows, notes)

    def _all_rows(self, chat: Chat) -> list[Encoded]:
        parts = self._parts(chat)
        self.notes["conversations made into a row for each reply"] += len(parts) > 1
        return [self._row(*part) for part in parts]

    def _split(self, chat: Chat, one_row: bool) -> Iterator[_Fit]:
        turns = _Turns(chat)
        texts = [_text(message)[: CHARS_PER_TOKEN * self.seq_len] for message in chat.messages]
        encoded = self.backend.encode_batch_fast(texts, add_special_tokens=False)
        before = [0, *accumulate(len(each) + TURN_TOKENS for each in encoded)]  # about so many tokens precede each
        left = turns.replies[:1] if chat.rejected else turns.replies
        while left:
            taken, fit = self._next_row(turns, left, before, one_row)
            if fit:
                fit.notes.pop(LOST_REASONING, 0)  # of the context, which has its own row
                yield fit
            else:
                alone = turns.window(turns.starts[turns.latest_start(left[0])], left[0], left[0], self.thoughts)
                yield from self._too_long(alone, one_row)
            left = left[taken:]
            if fit and one_row:
                self.lost += len(left)
                return

    def _next_row(self, turns: _Turns, left: list[int], before: list[int], one_row: bool) -> tuple[int, _Fit | None]:
        """Fill a row, starting at the first reply in `left`. Return how many replies it uses up, and the row."""
        room, latest = self.seq_len - before[turns.head], turns.latest_start(left[0])

        def attempt(back: int, more: int) -> _Fit | None:
            return self._attempt(turns.window(turns.starts[latest - back], left[0], left[more], self.thoughts), one_row)

        def within(tokens: int) -> int:
            return bisect_right(left, before[turns.starts[latest]] + tokens, key=lambda at: before[at + 1])

        if not latest or one_row:  # there is no context to leave room for, or no further row
            more, fit = _furthest(partial(attempt, 0), len(left), within(room) - 1)
            if not latest or not fit:
                return max(1, more + 1), fit
        else:
            more = max(1, within(room // 2)) - 1
        while True:
            earliest = bisect_left(turns.starts, before[left[more] + 1] - room, key=before.__getitem__)
            back, fit = _furthest(partial(attempt, more=more), latest + 1, latest - earliest)
            if not more or (fit and back and len(fit.rows) == 1):
                return more + 1, fit
            # If the template needs a row for each reply anyway, each gets all the context that fits.
            more = 0 if fit and len(fit.rows) > 1 else more // 2

    def _too_long(self, chat: Chat, one_row: bool) -> Iterator[_Fit]:
        """Handle a reply that does not fit in a row with its question: halve it if it is a log's, or else drop it."""
        parts = halves(*chat.messages) if isinstance(chat, Log) and len(chat.messages) == 2 and not one_row else []
        for part in parts:
            yield from self._split(Log(part), one_row)
        if not parts:
            notes, self.lost = self.notes.copy(), self.lost + 1
            for text, spans in map(self.spans, sides_of(chat)):
                size = len(self._tokens(text[: min(MEASURED, spans[-1][1] if spans else MEASURED)], spans)[0])
                self.longest_lost = max(self.longest_lost, size)
            self.notes = notes

    def _count_needs(self, fit: _Fit) -> None:
        """Estimate each reply's shortest row, from its share of the characters."""
        size, side = max((len(row[0]) for row in fit.rows), default=0), fit.chat
        if side.rejected and len(fit.rows[0][0]) < size:
            side = side.rejected
        turns, fixed = _Turns(side), len(as_text(side.tools or ""))
        lengths = [len(_text(message)) + TURN_CHARACTERS for message in side.messages]
        whole = fixed + sum(lengths[: max(turns.replies, default=0) + 1])
        for reply in turns.replies[-1:] if side.rejected else turns.replies:
            start = turns.starts[turns.latest_start(reply)]
            share = (fixed + sum(lengths[at] for at in (*turns.kept_before(start), *range(start, reply + 1)))) / whole
            self.needs[_rounded(size * min(1, 1.2 * share))] += 1  # with a margin, since some text is denser

    def finish(self, info: Info, one_row: bool) -> None:
        """Refuse to leave out more than a rare reply, and note what the banner and the planner need to know."""
        replies, lost = self.needs.total() + self.lost, self.lost
        if not _is_rare(lost, replies) and one_row:  # the message gives nothing of the private data away
            raise UserError(
                f"some conversations are longer than --seq-len {self.seq_len}, and a private run cannot split them; "
                "raise it, or shorten them"
            )
        if not _is_rare(lost, replies):
            raise UserError(
                f"{lost:,} of {replies:,} replies do not fit in --seq-len {self.seq_len} with their question, the "
                f"first in {self.first_lost}; shorten them, or give --seq-len {_rounded(self.longest_lost)} "
                "and a model with that much context"
            )
        info["split"], info["too_long"] = self.split, lost
        for size in sorted(self.needs, reverse=True):
            info["shortest"] = size
            lost += self.needs[size]
            if not _is_rare(lost, replies):
                break
