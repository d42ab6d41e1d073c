"""A log of who said what, as conversations in which one speaker's messages are the answers."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from itertools import groupby, pairwise

from errors import UserError
from reading.fields import Chat
from reading.masking import Personal
from system import console

PLAIN = "none"  # as --speaker: read the log as text
SILENCE = 6 * 3600  # seconds after which a new conversation begins
MEDIA, CALLS, NOTICES = "stamps, pictures and files", "calls", "notices"
DATE = r"(\d{1,4})[-/.年] ?(\d\d?)[-/.月] ?(\d{1,4})"
TIME = r"(?:午[前後] ?)?\d\d?[:.]\d\d(?:\s?(?i:[ap]\.? ?m\.?))?"


@dataclass
class Said:
    """One message."""

    names: tuple[str, ...]  # the speaker's, with the one to show first
    text: str
    place: int = 1  # its line in the file
    stamp: str = ""  # its date and time, as written
    thread: str = ""  # which conversation it belongs to, if the log says
    left_out: str = ""  # why, if it is no text that somebody wrote
    is_reply: bool = False  # then it answers its thread, however late it comes
    where: str = ""  # its file, if the log has several


class Log(Chat):
    """A conversation that goes on in the next row if it is too long for one."""


def conversations(
    log: list[Said], chosen: Sequence[str], speakers: Counter[str], notes: Counter[str]
) -> Iterator[tuple[Said, Log | Personal]]:
    """Yield each conversation with its first message. `speakers` counts all messages, and `notes` those left out."""
    notes.update(said.left_out or MEDIA for said in log if said.left_out or not said.text.strip())
    log = [said for said in log if not said.left_out and said.text.strip()]
    for said in log:
        said.text = "\n".join(line.rstrip() for line in said.text.strip().split("\n"))
    wanted = set(map(_spelling, chosen))

    def role(said: Said) -> str:
        return "user" if wanted.isdisjoint(map(_spelling, said.names)) else "assistant"

    speakers.update(said.names[0] for said in log)
    for part in _between_silences(log):
        if list(chosen) == [PLAIN]:
            yield part[0], Personal(["".join(f"{said.names[0]}: {said.text}\n" for said in part)])
            continue
        turns = [(name, [said.text for said in run]) for name, run in groupby(part, role)]
        if turns[0][0] == "assistant":  # a model only ever answers
            notes["the speaker's messages that answer nobody"] += len(turns.pop(0)[1])
        if turns and turns[-1][0] == "user":
            notes["messages that the speaker did not answer"] += len(turns.pop()[1])
        if turns:
            yield part[0], Log([{"role": name, "content": "\n".join(texts)} for name, texts in turns])


def why_left_out(text: str, patterns: dict[str, str]) -> str:
    """Return the first reason whose pattern matches the whole message, if any does."""
    text = " ".join(text.split())
    return next((why for why, pattern in patterns.items() if re.fullmatch(pattern, text)), "")


def no_answers(name: str, chosen: Sequence[str], speakers: Counter[str]) -> UserError:
    """Make the error for logs that gave no conversation."""
    listing = ", ".join(f"{console.quoted(who)} ({count:,})" for who, count in speakers.most_common(12))
    listing += f" and {len(speakers) - 12:,} more" * (len(speakers) > 12)
    problem = f"has no answer by {' or '.join(map(repr, chosen))}" if chosen else "is a chat log"
    return UserError(
        f"{name} {problem}; say whose messages are the answers with --speaker NAME, or read it as plain text with "
        f"--speaker {PLAIN}. The speakers and their messages: {listing}"
    )


def _spelling(name: str) -> str:
    return "".join(unicodedata.normalize("NFKC", name).split()).casefold()


def in_order(log: list[Said]) -> list[tuple[float, Said]]:
    """Give each message its time in seconds, with the oldest first."""
    timed = list(zip(_seconds([said.stamp for said in log]), log, strict=True))
    if sum((b > a) - (b < a) for (a, _), (b, _) in pairwise(timed)) < 0 and re.search(r"\d{4}", log[0].stamp):
        timed.reverse()  # the newest came first
    return timed


def _between_silences(log: list[Said]) -> Iterator[list[Said]]:
    threads: dict[str, list[tuple[float, Said]]] = {}
    for second, said in in_order(log):
        threads.setdefault(said.thread, []).append((second, said))
    for thread in threads.values():
        part = [thread[0][1]]
        for (before, _), (second, said) in pairwise(thread):
            if abs(second - before) > SILENCE and not said.is_reply:
                yield part
                part = []
            part.append(said)
        yield part


def _seconds(stamps: list[str]) -> list[float]:
    """Turn time stamps into seconds. 1/2/26 is read in the way that fits all dates with the fewest days between."""
    readings = []
    for order in ((0, 1, 2), (2, 1, 0), (2, 0, 1)):  # where the year, the month and the day are
        with suppress(ValueError):
            readings.append(list(_read_times(stamps, order)))
    return min(readings, key=lambda times: sum(abs(b - a) for a, b in pairwise(times)), default=[0.0] * len(stamps))


def _read_times(stamps: Iterable[str], order: tuple[int, ...]) -> Iterator[float]:
    """Read the stamps with their dates in this order. One that lacks its date or its time gets the last one's."""
    day = second = 0.0
    for stamp in (unicodedata.normalize("NFKC", stamp).strip() for stamp in stamps):
        if re.fullmatch(r"\d{9,}(\.\d*)?", stamp):  # Unix time, in seconds or in milliseconds
            yield float(stamp) / (1000 if float(stamp) > 1e11 else 1)
            continue
        if found := re.search(DATE, stamp):
            year, month, day_of_month = (int(found[at + 1]) for at in order)
            day, stamp = date(year + 2000 * (year < 100), month, day_of_month).toordinal(), stamp[found.end() :]
        if found := re.search(r"(\d\d?)[:.時](\d\d)", stamp):
            hour, half = int(found[1]), re.search(r"(?i)\b([ap])\.? ?m|(?<=\d)([ap])m|午(前|後)", stamp)
            hour = hour % 12 + 12 * (half[half.lastindex or 0] in "pP後") if half else hour
            second = hour * 3600 + int(found[2]) * 60
        yield day * 86400 + second
