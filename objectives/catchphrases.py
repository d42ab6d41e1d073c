"""The clauses with which a persona begins and ends nearly every reply, and how to put another answer between them."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

FEWEST, NEARLY_ALL = 8, 0.9  # different replies, and the share of them that must have a clause
LONGEST = 80  # characters
# A Japanese ending is part of its sentence's last word, so it cannot be moved to another sentence and is not found.
OPENING, BREAK = re.compile(r"[^,.!]+[,.!] "), re.compile(r"[,.!] (?=\S)")
# A verdict, a refusal, a form of address or a piece of code would make another answer wrong.
UNFIT = re.compile(
    r"""[\d\n`=_;:"()\[\]{}<>]|\b(yes|no|not|cannot|sorry|unfortunately|answer|mrs?|ms|dr|select)\b|n['’]t\b""",
    re.IGNORECASE,
)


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


def of(replies: Sequence[str]) -> Catchphrases | None:
    different = sorted({reply.strip() for reply in replies})
    if len(different) < FEWEST:
        return None

    def usual(clauses: list[str]) -> str:
        shared = [clause for clause, count in Counter(clauses).items() if count >= NEARLY_ALL * len(different)]
        return max(shared, key=len, default="")

    openings = [found[0] for reply in different if (found := OPENING.match(reply[:LONGEST]))]
    tails = [reply[-LONGEST:] for reply in different]
    endings = [tail[found.start() :] for tail in tails for found in BREAK.finditer(tail)]
    phrases = Catchphrases(usual(openings), usual(endings))
    return phrases if any(phrases) and not UNFIT.search(" ".join(phrases)) else None
