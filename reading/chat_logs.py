"""A log of who said what, as conversations in which one speaker's messages are the answers."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise

from errors import UserError
from reading import chat_times
from reading.fields import Chat
from reading.masking import Personal
from system import console

PLAIN = "none"  # as --speaker: read the log as text
SILENCE = 6 * 3600  # seconds after which a new conversation begins
MEDIA, CALLS, NOTICES = "stamps, pictures and files", "calls", "notices"
# These export every chat at once, a file for each, so there may well be files in which the speaker says nothing.
MANY_FILES = ("Slack", "Messenger", "Discord")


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
    app: str = ""  # which wrote it


class Log(Chat):
    """A conversation from a chat log, which has other people's data too."""


@dataclass
class Export:
    """Who writes in one file, or in all the files of one app. It shows where --speaker goes by another name."""

    file: str
    speakers: Counter[str] = field(default_factory=Counter)
    has_speaker: bool = False

    def add(self, log: list[Said], chosen: Sequence[str]) -> None:
        self.speakers.update(said.names[0] for said in log if not said.left_out and said.text.strip())
        names = set(map(spelling, {name for said in log for name in said.names}))
        self.has_speaker |= not names.isdisjoint(map(spelling, chosen))


def conversations(
    log: list[Said], chosen: Sequence[str], speakers: Counter[str], notes: Counter[str]
) -> Iterator[tuple[Said, Log | Personal]]:
    """Yield each conversation with its first message. `speakers` counts all messages, and `notes` those left out."""
    notes.update(said.left_out or MEDIA for said in log if said.left_out or not said.text.strip())
    log = [said for said in log if not said.left_out and said.text.strip()]
    for said in log:
        said.text = "\n".join(line.rstrip() for line in said.text.strip().split("\n"))
    wanted = set(map(spelling, chosen))
    answering = {names for names in {said.names for said in log} if wanted.intersection(map(spelling, names))}
    speakers.update(said.names[0] for said in log)
    for part in _between_silences(log):
        if list(chosen) == [PLAIN]:
            yield part[0], Personal(["".join(f"{said.names[0]}: {said.text}\n" for said in part)])
            continue
        runs = groupby(part, lambda said: "assistant" if said.names in answering else "user")
        turns = [(name, [said.text for said in run]) for name, run in runs]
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


def no_answers(name: str, chosen: Sequence[str], speakers: Counter[str], others_have: bool = False) -> UserError:
    """Make the error for logs that gave no conversation."""
    listing = ", ".join(f"{console.quoted(who)} ({count:,})" for who, count in speakers.most_common(12))
    listing += f" and {len(speakers) - 12:,} more" * (len(speakers) > 12)
    problem = f"has no answer by {' or '.join(map(repr, chosen))}" if chosen else "is a chat log"
    fix = f"say whose messages are the answers with --speaker NAME, or read it as plain text with --speaker {PLAIN}"
    fix = "add the speaker's name in it to --speaker, or leave it out" if others_have else fix
    return UserError(f"{name} {problem}; {fix}. The speakers and their messages: {listing}")


def not_a_log(name: str) -> UserError:
    return UserError(
        f"{name} is no chat log of a known app, so --speaker cannot tell whose messages are the answers; save it as a "
        f"table and give --text-field SPEAKER,TEXT, or read it as plain text with --speaker {PLAIN}"
    )


def spelling(name: str) -> str:
    """Reduce a name to a form in which spaces, case and the width of letters do not matter."""
    return "".join(unicodedata.normalize("NFKC", name).split()).casefold()


def in_order(log: list[Said]) -> list[tuple[float, Said]]:
    """Give each message its time in seconds, with the oldest first."""
    times = chat_times.seconds([said.stamp for said in log])
    has_dates = bool(log) and re.search(r"\d{4}", log[0].stamp)
    return list(zip(times, log, strict=True))[:: chat_times.direction(times) if has_dates else 1]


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
