"""Which conversations are for validation. Those that repeat each other form a group, which stays on one side.

Two conversations repeat each other if they share an exchange: a question and its reply. A system prompt in common does
not count, and nor does one reply to two wordings of a question, since that is what validation should test.
"""

from collections.abc import Sequence

import numpy as np

from tokenizing.held_out_text import BOILERPLATE
from tokenizing.passages import Passages
from tokenizing.row_records import PAIR
from tokenizing.spans import Spliced, spans_of
from tokenizing.tokens import Tokens

FEWEST, ONE_IN = 8, 6  # by default at least FEWEST groups are held out, unless that is more than 1 / ONE_IN of them
SPARE = 4  # there are this many times as many candidates as are needed


class Duplicates:
    """Tells which conversations repeat each other. They are numbered in the order of their hashes."""

    def __init__(self, parts: Sequence[Tokens], by_prompt: bool = True) -> None:
        """With `by_prompt`, the pairs of one prompt count as one conversation."""
        names = [part.chats["hash" if by_prompt or part.chats.dtype != PAIR else "key"] for part in parts]
        distinct, numbers = np.unique(np.concatenate(names), return_inverse=True)
        self.count, self.of_rows = len(distinct), np.split(numbers, np.cumsum(list(map(len, names)))[:-1])
        exchanges = np.concatenate([part.exchanges for part in parts])
        owners = np.concatenate([own[part.exchanges["row"]] for own, part in zip(self.of_rows, parts, strict=True)])
        keys = np.unique(exchanges["key"], return_inverse=True)[1]
        holders = np.bincount(np.unique(keys * self.count + owners) // self.count)[keys]
        # A greeting would tie all the conversations into one group.
        ties = (holders > 1) & (holders <= BOILERPLATE) & (np.bincount(keys, exchanges["telling"]) > 0)[keys]
        self.keys, self.owners = keys[ties], owners[ties]
        self.is_commonplace = ~np.isin(np.arange(self.count), owners[ties | (holders == 1)])

    def least_among_copies(self, values: np.ndarray) -> np.ndarray:
        """Give each conversation the least value among itself and those that it shares an exchange with."""
        by_key, values = np.full(self.keys.max(initial=0) + 1, values.max()), values.copy()
        np.minimum.at(by_key, self.keys, values[self.owners])
        np.minimum.at(values, self.owners, by_key[self.keys])
        return values

    def groups(self) -> np.ndarray:
        """Give each conversation the number of the first one of its group."""
        groups = np.arange(self.count)
        while not np.array_equal(nearer := self.least_among_copies(groups), groups):
            groups = nearer[nearer]
        return groups


def copies(parts: Sequence[Tokens], val_parts: Sequence[Tokens], secret: bool) -> list[np.ndarray]:
    """For each part, which rows repeat the validation data. A private row's fate may depend on no other row."""
    duplicates = Duplicates([*parts, *val_parts], by_prompt=False)
    is_new = ~np.isin(np.arange(duplicates.count), np.concatenate(duplicates.of_rows[len(parts) :]))
    is_new = is_new if secret else duplicates.least_among_copies(is_new)
    return [~is_new[own] for own in duplicates.of_rows[: len(parts)]]


class ChatCandidates:
    """The groups that one part may hold out, in the order of their hashes. `groups` has the group of each row."""

    def __init__(self, part: Tokens, groups: np.ndarray, allowed: np.ndarray, tokens: float, is_default: bool) -> None:
        self.part, self.tokens = part, tokens
        self.names, groups = np.unique(groups, return_inverse=True)
        self.sizes, count = np.bincount(groups, part.chats["size"]), len(self.names)
        self.least = max(1, min(FEWEST, count // ONE_IN)) if is_default else 1
        possible = np.flatnonzero(allowed[self.names] & (count > 1))
        # One group that is much of the data would take that much from training.
        modest = possible[self.sizes[possible] <= max(tokens, self.sizes.sum() / ONE_IN)]
        self.order = self._first(modest, SPARE) if len(modest) else possible[np.argsort(self.sizes[possible])[:1]]
        rows = np.isin(groups, self.order)
        chats, self.owners = part.chats[rows], groups[rows]
        self.view = Spliced(part.ids, spans_of(chats["start"], chats["start"] + chats["size"]))

    def _first(self, order: np.ndarray, times: int = 1) -> np.ndarray:
        enough = int(np.searchsorted(np.cumsum(self.sizes[order]), times * self.tokens)) + 1
        return order[: max(enough, times * self.least)]

    def choose(self, passages: Passages, counts: np.ndarray) -> np.ndarray:
        """Name the groups to hold out. Those whose replies mostly stand elsewhere in the data too come last."""
        if not len(self.order) or not len(counts):
            return self.names[self._first(self.order)]
        numbers, spans = map(np.concatenate, zip(*passages.find(self.view), strict=True))
        owners = self.owners[self.view.span_at(spans[:, 0])]
        _, both, in_own = np.unique(owners * len(counts) + numbers, return_inverse=True, return_counts=True)
        in_reply = self.part.is_target[self.view.origins(spans - [0, 1])].all(axis=1)
        votes = np.bincount(owners, in_reply * np.where(counts[numbers] > in_own[both], 1, -1), len(self.names))
        return self.names[self._first(self.order[np.argsort(votes[self.order] > 0, kind="stable")])]
