"""The rewards that need no code. Each compares a reply with the data's answer, and gives from 0 to 1."""

import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from reading.inline import rewritten
from run_files import marking

_PLAIN = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | dict.fromkeys(map(ord, "\u2212\u2013"), ord("-"))
_TEX = {
    r"\{,\}": ",",
    r"\\[dt]?frac\{(\d+)\}\{(\d+)\}": r"\1/\2",
    r"(?<=[a-zA-Z}])\^\{?\d\}?": "",  # A unit's exponent, as in cm^3, is no answer.
}
_NUMBER = re.compile(
    r"""(?P<sign>(?<![a-zA-Z\d])-)?[$€£¥]?  # after a word or a digit it is a hyphen, as in 3-5
    (?P<size>(?:\d{1,3}(?:,\d{3}){1,30}(?!\d)|\d{1,99}|(?<![\w.])(?=\.\d))(?:\.\d{1,99})?(?:[eE][-+]\d\d?)?)
    (?:/(?P<over>[1-9]\d{0,99}))?""",
    re.ASCII | re.VERBOSE,
)


def last_number(text: str) -> Fraction | None:
    text = rewritten(text.translate(_PLAIN), _TEX)  # NFKC would also make a 2 of the ² in m²
    for sign, size, over in _NUMBER.findall(text)[-1:]:
        return Fraction(sign + size.replace(",", "")) / int(over or 1)
    return None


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
    figures = (answer or "").translate(_PLAIN).strip()
    if reward == "number" and re.fullmatch(r"-?\d[\d.,\s]*\d", figures) and not _NUMBER.fullmatch(figures):
        return f"the answer {figures}, which may be one number or several; write it as in 1234.5"
    if reward == "json" and answer is not None and marking.as_json(answer) is None:
        return "an answer that is no JSON object or array; repair that, or choose another --reward"
    return None
