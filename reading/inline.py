"""What plain text has no place for: superscripts, subscripts and the parts of a fraction, and Japanese line ends.

A converter puts marks around such a part, and `spelt_out` then writes it as people type it: 10^3, 3/4, (a+b)/2.
"""

import re
from typing import Any

JAPANESE = "\u3001-\u30ff\u3400-\u9fff\uf900-\ufaff\uff01-\uff9f"  # and Chinese, but not Korean, which has spaces
SUP, SUB, GROUP, END = MARKS = "\ufdd0\ufdd1\ufdd2\ufdd3"  # Unicode keeps these for a program's own use
ENDING = re.compile("(?i)st|nd|rd|th|tm|er|re|ère|ème")
# How a power begins. In brackets it needs an operator, since (1), (a) and (2-4) point to footnotes.
POWER = re.compile(r"[-+−–]?\w|[-+−–]\(|\((?![-\d, ]+\))[^()]{0,40}[-+−/]")
INNERMOST = re.compile(f"([{SUP}{SUB}{GROUP}])([^{MARKS}]*){END}")


def rewritten(source: str, rules: dict[str, Any]) -> str:
    """A document's source with each pattern replaced in turn, before a converter gets it."""
    for pattern, replacement in rules.items():
        source = re.sub(pattern, replacement, source, flags=re.DOTALL)
    return source


def spelt_out(text: str) -> str:
    count = 1
    while count:
        text, count = INNERMOST.subn(_part, text)
    return re.sub(f"[{MARKS}]", "", text)


def _part(found: re.Match[str]) -> str:
    """Mark a script where it matters: 10^3 is not 103, but 1st, H2O and a footnote's [1] read well as they are."""
    mark, part, before = found[1], found[2].strip(), found.string[found.start() - 1 : found.start()]
    if mark == SUP and found.string.startswith(("/" + SUB, "⁄" + SUB), found.end()):  # a fraction, as in 1 1/2
        return " " * before.isdigit() + part
    if mark == SUP and (not before.strip() or not POWER.match(part) or ENDING.fullmatch(part)):
        return found[2]
    if mark == SUB and not (part[:1].isdigit() and before.isdigit()):
        return found[2]
    is_one_term = re.fullmatch(r"[-+−–]?[\w.]*", part) or (mark == SUP and re.fullmatch(r"\([^()]*\)", part))
    return {SUP: "^", SUB: "_", GROUP: ""}[mark] + (part if is_one_term else f"({part})")
