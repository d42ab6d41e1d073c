"""Marking a model's answers against the data's replies: as text, or as JSON and field by field."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from run_files import metrics_log
from run_files.metrics_log import Row
from system import console

LONGEST_LABEL, NEARLY_ALL = 64, 0.9  # characters, and a share of the replies
MOST_FIELDS = 12  # that are shown; those with the most mistakes come first
FIELD = "field "  # before a field's name, among the other shares
_FENCED = re.compile(r"```(?:json)?\s(.*)```", re.DOTALL | re.IGNORECASE)


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")


def as_json(text: str, fenced: bool = True) -> dict[str, Any] | list[Any] | None:
    """Parse a JSON object or array, or return None. With `fenced`, it may stand in a Markdown code block."""
    inside = fenced and _FENCED.fullmatch(text.strip())
    with suppress(ValueError, RecursionError):
        value = json.loads(inside[1] if inside else text, parse_constant=_refuse)
        return value if isinstance(value, dict | list) else None
    return None


def _same(a: Any, b: Any) -> bool:
    """Equality in JSON, where 1 is 1.0 but is not true."""
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_same(a[key], b[key]) for key in a)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_same, a, b))
    return bool(a == b) and isinstance(a, bool) == isinstance(b, bool)


def _fields(expected: Any, given: Any, path: str = "") -> Iterator[tuple[str, bool]]:
    """Each field of an expected object, by a name such as address.city, and whether the answer has it right."""
    if not isinstance(expected, dict):
        return
    for key, value in expected.items():
        is_there = isinstance(given, dict) and key in given
        if isinstance(value, dict) and value:
            yield from _fields(value, given[key] if is_there else None, f"{path}{key}.")
        else:
            yield f"{path}{key}", is_there and _same(value, given[key])


def mark(answer: str, expected: str) -> Row:
    """Whether an answer is `right`. If JSON is expected, also whether it is `valid`, and which `fields` are right."""
    if (wanted := as_json(expected)) is None:
        return {"right": answer.strip() == expected.strip()}
    given = as_json(answer, fenced=as_json(expected, fenced=False) is None)  # a code block only if the data has one
    return {"right": _same(wanted, given), "valid": given is not None, "fields": dict(_fields(wanted, given))}


def have_one_right_answer(replies: Sequence[str]) -> bool:
    """Whether these replies are JSON or labels. A label is short, and either recurs or is a single word."""
    labels = [reply.strip() for reply in replies if len(reply) <= LONGEST_LABEL and "\n" not in reply.strip()]
    if 2 * len(set(labels)) > len(labels):
        labels = [label for label in labels if label.isascii() and " " not in label]
    objects = sum(as_json(reply) is not None for reply in replies)
    return bool(replies) and max(objects, len(labels)) >= NEARLY_ALL * len(replies)


def totals(rows: Sequence[Row]) -> Row:
    """The score of these answers, and of the base model's if the rows have them."""
    score: Row = {"prompts": len(rows)}
    for side in ("", "base_") if all("base_answer" in row for row in rows) else ("",):
        marks = [mark(row[f"{side}answer"], row["expected"]) for row in rows]
        score[f"{side}exact_matches"] = sum(each["right"] for each in marks)
        if in_json := [each for each in marks if "valid" in each]:
            asked = Counter(name for each in in_json for name in each["fields"])
            right = Counter(name for each in in_json for name, is_right in each["fields"].items() if is_right)
            score |= {"json_prompts": len(in_json), f"{side}valid_json": sum(each["valid"] for each in in_json)}
            score[f"{side}fields"] = {name: {"right": right[name], "of": count} for name, count in asked.items()}
    return score


def shares(score: Row, side: str = "") -> dict[str, str]:
    """Format each count of a score as a share, under its title. With `side` "base_", they are the base model's."""
    if f"{side}exact_matches" not in score:
        return {}
    found = {"exact matches": console.share(score[f"{side}exact_matches"], score["prompts"])}
    if "json_prompts" in score:
        found["valid JSON"] = console.share(score[f"{side}valid_json"], score["json_prompts"])
        fields = score["fields"]
        for name in sorted(fields, key=lambda name: fields[name]["right"] - fields[name]["of"])[:MOST_FIELDS]:
            found[f"{FIELD}{name}"] = console.share(score[f"{side}fields"][name]["right"], fields[name]["of"])
    return found


def show(label: str, score: Row) -> None:
    before = shares(score, "base_")
    for what, share in shares(score).items():
        console.row(label, f"{what}: {share}" + (f"; the base model: {before[what]}" if before else ""))
        label = ""


def read_answers(path: Path) -> list[Row]:
    """The intact rows of a file of marked answers."""
    kinds = {"step": int, "prompt": str, "expected": str, "answer": str, "base_answer": str}
    return metrics_log.read_intact(path, kinds, optional=["base_answer"])
