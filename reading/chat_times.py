"""A log's time stamps as seconds, in any language. Only their order and the silences between them matter.

What one stamp leaves open, such as 1/2/26 or which word means p.m., is settled by the reading that fits them all.
"""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import date
from itertools import combinations, pairwise
from typing import NamedTuple

DATE = r"(\d{1,4})[-/.年년]\s?(\d\d?)[-/.月월]\s?(\d{1,4})"
CLOCK = r"(\d\d?)(?:[:.時]| h )(\d\d)"
MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
MONTH = rf"\b(?P<month>{'|'.join(MONTHS)})[a-z]*"
DAY_OF_MONTH = r"\b(?P<day>\d\d?)(?:st|nd|rd|th)?"
SPELT_DATES = (
    rf"{DAY_OF_MONTH}\W+{MONTH}\W+(?P<year>\d{{4}}|\d\d(?![:\d]))",
    rf"{MONTH}\W+{DAY_OF_MONTH}\W+(?P<year>\d{{4}})",
)
DAY, MOST_WORDS = 86400, 6  # seconds; words for the parts of a day, of which Chinese has six


class _Stamp(NamedTuple):
    date: tuple[int, ...] | str  # three numbers as they are written, or words that are not understood
    second: float | None  # of the day; for a stamp that is one number, since the calendar began
    word: str = ""  # beside the time, such as pm or 오후


def seconds(written: Sequence[str]) -> list[float]:
    """Turn each stamp into seconds. A stamp that lacks its date or its time takes it from the stamp before."""
    stamps = list(map(_parsed, written))
    readings = []
    for order in ((0, 1, 2), (2, 1, 0), (2, 0, 1)):  # where the year, the month and the day are
        with suppress(ValueError):
            readings.append(list(_days(stamps, order)))
    days = min(readings or [list(_days(stamps, None))], key=lambda each: sum(abs(b - a) for a, b in pairwise(each)))
    times, second = [], 0.0
    for day, stamp in zip(days, stamps, strict=True):
        second = second if stamp.second is None else stamp.second
        times.append(second if second > 2 * DAY else day * DAY + second)
    words = [stamp.word for stamp in stamps]
    may_have_12_hours = all(stamp.word and 3600 <= stamp.second < 13 * 3600 for stamp in stamps if stamp.second)
    may_have_12_hours |= len(set(words) - {""}) > 1 and all((stamp.second or 0) < 13 * 3600 for stamp in stamps)
    return _with_afternoons(times, words) if may_have_12_hours and 0 < len(set(words)) <= MOST_WORDS else times


def direction(times: Sequence[float]) -> int:
    """Return -1 if the newest mostly comes first, and else 1."""
    return -1 if sum((b > a) - (b < a) for a, b in pairwise(times)) < 0 else 1


def _parsed(stamp: str) -> _Stamp:
    stamp = unicodedata.normalize("NFKC", stamp[:100]).strip().casefold()
    if re.fullmatch(r"\d{9,20}(\.\d*)?", stamp):  # Unix time, in seconds or in milliseconds
        return _Stamp("", float(stamp) / (1000 if float(stamp) > 1e11 else 1))
    if re.fullmatch(r"\d{5}(\.\d+)?", stamp):  # a spreadsheet counts days
        return _Stamp("", float(stamp) * DAY)
    day: tuple[int, ...] = ()
    if found := next(filter(None, (re.search(pattern, stamp) for pattern in SPELT_DATES)), None):
        day = int(found["year"]), MONTHS.index(found["month"]) + 1, int(found["day"])
        day = (day[0] + 2000 * (day[0] < 100), *day[1:])
    elif found := re.search(DATE, stamp):
        day = tuple(map(int, found.groups()))
    rest = stamp.replace(found[0], "\n", 1) if found else stamp
    if not (clock := re.search(rf"([^\W\d]*) ?{CLOCK}(?:[:.]\d+)*([^\d\n]*)", rest)):
        return _Stamp(day or rest, None)
    word = "".join(filter(str.isalpha, clock[4])) or clock[1]
    return _Stamp(day or rest.replace(clock[0], "").strip(), int(clock[2]) * 3600 + int(clock[3]) * 60, word)


def _days(stamps: Sequence[_Stamp], order: tuple[int, ...] | None) -> Iterator[int]:
    """Number the days. A date that is not understood is taken for the next day, if it is not the last one again."""
    day, last = 0, None
    for written, _, _ in stamps:
        if written and written != last:
            if order and isinstance(written, tuple):
                year, month, day_of_month = (written[at] for at in order)
                day = date(year + 2000 * (year < 100), month, day_of_month).toordinal()
            else:
                day += 1
            last = written
        yield day


def _with_afternoons(times: list[float], words: list[str]) -> list[float]:
    """Read a 12-hour clock. The words for the afternoon are those with which time runs backwards least."""
    halves = [time - DAY / 2 * (time % DAY >= DAY / 2) for time in times]  # 12:30 comes before 1:00
    forwards = direction(halves)

    def misfit(gaps: Iterator[float]) -> tuple[int, float]:
        listed = list(gaps)
        return sum(gap * forwards < 0 for gap in listed), sum(map(abs, listed))

    def shifted(afternoon: tuple[str, ...]) -> list[float]:
        return [time + DAY / 2 * (word in afternoon) for time, word in zip(halves, words, strict=True)]

    known = sorted(set(words))
    choices = (each for count in range(1, len(known)) for each in combinations(known, count))
    readings = map(shifted, choices) if known[1:] else [times, halves]  # one word may as well mean "o'clock"
    return min(readings, key=lambda each: misfit(b - a for a, b in pairwise(each)))
