"""The rewards that need no code. Each compares a reply with the data's answer, and gives from 0 to 1."""

import re
import unicodedata
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from run_files import marking

# A minus that follows a word or a digit is a hyphen, as in 3-5.
_NUMBER = re.compile(
    r"((?<![a-zA-Z\d])-)?[$€£¥]?(\d{1,3}(?:,\d{3})+(?!\d)|\d{1,99}|(?<![\w.])(?=\.\d))(\.\d{1,99})?", re.ASCII
)


def last_number(text: str) -> Fraction | None:
    found = _NUMBER.findall(unicodedata.normalize("NFKC", text).replace("\u2212", "-"))
    return Fraction("".join(found[-1]).replace(",", "")) if found else None


def exact(reply: str, answer: Any) -> float:
    return float(reply.strip() == answer.strip())


def number(reply: str, answer: Any) -> float:
    """As in GSM8K, whose answers end with the result too."""
    return float(last_number(reply) == last_number(answer))


def json(reply: str, answer: Any) -> float:
    """A third each for being valid, for having the answer's keys and no others, and for its values.

    A model that never wrote the whole answer would otherwise get no reward to learn from.
    """
    given, wanted = marking.as_json(reply, fenced=False), answer and marking.as_json(answer)
    if given is None or answer is None:
        return float(given is not None)
    if (marks := marking.mark(reply, answer))["right"]:
        return 1.0
    if not (isinstance(given, dict) and isinstance(wanted, dict) and wanted):
        return 1 / 3
    keys = len(given.keys() & wanted.keys()) / len(given.keys() | wanted.keys())
    return float(1 + keys + 0.9 * sum(marks["fields"].values()) / len(marks["fields"])) / 3


BUILT_IN: dict[str, Callable[[str, Any], float]] = {"exact": exact, "number": number, "json": json}


def check_answer(reward: str, answer: str | None) -> str | None:
    """Say what is wrong with an answer, if that reward cannot use it. Without one, json asks only for valid JSON."""
    if reward in ("exact", "number") and answer is None:
        return f"no answer for --reward {reward}; add a column called answer, or give --text-field PROMPT,ANSWER"
    if reward == "number" and last_number(answer or "") is None:
        return "an answer with no number in it; repair that, or give --reward exact"
    if reward == "json" and answer is not None and marking.as_json(answer) is None:
        return "an answer that is no JSON object or array; repair that, or choose another --reward"
    return None
