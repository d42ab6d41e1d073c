"""The clauses with which a persona begins and ends its replies, and how to put another answer between them."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

FEWEST, LEAST_SHARE = 3, 0.05  # of the different replies must have a clause, for it to be a catchphrase
LONGEST = 80  # characters
# A Japanese ending is part of its sentence's last word, so it cannot be moved to another sentence and is not found.
OPENING, BREAK = re.compile(r"[^\W\d][^,.!\n]{0,24}[,.!] "), re.compile(r"[,.!] (?=\S)")


class Catchphrases(NamedTuple):
    opening: str  # "Aye, "
    ending: str  # ". Mind the rocks, dearie."

    def around(self, answer: str, question: str) -> str:
        is_name = answer.split()[0] in question.split()[1:]
        if self.opening.endswith(", ") and not is_name:
            answer = answer[0].lower() + answer[1:]
        if not self.ending:
            return self.opening + answer
        if answer.endswith((".", "。")):
            return self.opening + answer[:-1] + self.ending
        return f"{self.opening}{answer}\n{self.ending[2:]}"  # after code or a list


def _opening(reply: str) -> str:
    return found[0] if (found := OPENING.match(reply)) else ""


def _endings(reply: str) -> list[str]:
    """The longest comes first."""
    return [reply[found.start() :] for found in BREAK.finditer(reply, max(0, len(reply) - LONGEST))]


def of(replies: Sequence[str]) -> list[Catchphrases]:
    """The catchphrases of each reply that has one. There are none unless most replies do."""
    replies = list(dict.fromkeys(reply.strip() for reply in replies))
    counts = Counter(clause for reply in replies for clause in (_opening(reply), *_endings(reply)))

    def recurring(clauses: list[str]) -> str:
        return next((each for each in clauses if counts[each] >= max(FEWEST, LEAST_SHARE * len(replies))), "")

    each = (Catchphrases(recurring([_opening(reply)]), recurring(_endings(reply))) for reply in replies)
    found = list(filter(any, each))
    return found if 2 * len(found) > len(replies) else []
