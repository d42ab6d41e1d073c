"""Chat logs that come as records: the apps' exports, Slack's folders, and any table of speaker and text."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import lru_cache, partial
from itertools import chain, islice
from pathlib import Path, PurePath
from typing import Any

from errors import UserError
from reading import archives, change_check, chat_apps, decoding, fields, records, shapes
from reading.chat_apps import APPS, DISCORD_LEFT_OUT, OWN_DISCORD
from reading.chat_logs import NOTICES, PLAIN, Said, why_left_out
from reading.records import by_column_name, column_names
from reading.sources import Source

Rows = Iterable[tuple[int, Any]]
Reader = Callable[[Rows], Iterator[Said]]
SURE_SPEAKERS = ("speaker", "話者", "発言者")
# Beside a column called text, these may as well name who wrote a book or a review.
MAYBE_SPEAKERS = ("sender", "author", "from", "name", "user", "username", "character", "role", "送信者", "名前")
SAID = ("message", "utterance", "msg", "line", "dialogue", "発話", "発言", "メッセージ", "セリフ")
DATES, TIMES = ("timestamp", "datetime", "created_at", "date", "日時", "日付"), ("time", "時刻", "時間")
MISSHAPEN = (LookupError, TypeError, AttributeError, ValueError)
ODD = "conversations or messages that are not as the app writes them"
LONGEST_NAME = 40
SLACK_DAY = re.compile(r"\d{4}-\d\d-\d\d\.json")  # the name of a file in a channel's folder


def app_reader(sample: Sequence[Any], chosen: Sequence[str]) -> Reader | None:
    """Choose the function that reads a file with these first records, if an app exported it. `chosen` is --speaker."""
    chats = [chat for record in sample for chat in _chats(record)[:100]]
    app = next((app for app in APPS if any(_is_of(app, chat) for chat in chats)), None)
    if app == OWN_DISCORD and list(chosen) != [PLAIN]:
        raise ValueError(
            f"{app} has only your own side of each chat, so it makes no conversations; read it as plain text with "
            f"--speaker {PLAIN}, or export the chats with DiscordChatExporter"
        )
    if app == "Slack":
        return _slack
    return partial(_export, app, APPS[app].said) if app else None


def table_reader(sample: Sequence[Any], given: str | None, chosen: Sequence[str]) -> Reader | None:
    """Choose a reader for these records, if they are a table of speaker and text. `given` is --text-field."""
    if not sample or not all(isinstance(record, dict) for record in sample):
        return None
    sample = [by_column_name(record) for record in sample]
    names = {name: 0 for record in sample for name, value in record.items() if not isinstance(value, list | dict)}
    if given:
        columns = column_names(given)
        is_log = chosen and len(columns) == 2 and names.keys() >= set(columns) and _few_names(sample, columns[0])
        return partial(_table, columns[0], columns[1]) if is_log else None
    speaker = shapes.first_of((*SURE_SPEAKERS, *MAYBE_SPEAKERS), names)
    said = shapes.first_of((*fields.TEXT_NAMES, *SAID), names)
    if not (speaker and said) or fields.chat_fields(sample[0]) or shapes.is_a_message_a_row(sample):
        return None
    is_sure = speaker in (*SURE_SPEAKERS, "sender") or "authorid" in names
    is_sure |= said in SAID and len(fields.rivals(sample[0])) > 1  # or else the text is the only prose
    if list(chosen) == [PLAIN]:  # it may be meant for another file, so these speakers must take turns
        is_sure |= 1 < len({str(record.get(speaker)) for record in sample}) <= len(sample) / 2
    else:
        is_sure |= bool(chosen)
    return partial(_table, speaker, said) if is_sure else None


def messages(where: str, reader: Reader, rows: Rows) -> list[Said]:
    log = [said if _is_text(said) else Said((), "", said.place, left_out=ODD) for said in reader(rows)]
    if log and all(said.left_out == ODD for said in log):
        raise UserError(f"{where} {log[0].place}: no message is as the app writes it; export it again")
    return log


def _is_text(said: Said) -> bool:
    with suppress(TypeError, UnicodeError):  # half of a surrogate pair cannot be tokenized
        "".join([*said.names, said.text, said.stamp, said.thread]).encode()
        return bool(said.names or said.left_out)
    return False


def _is_of(app: str, record: Any) -> bool:
    with suppress(*MISSHAPEN):
        return bool(APPS[app].is_own(record))
    return False


def _chats(record: Any) -> list[Any]:
    """Telegram's export of a whole account has all its chats in one record."""
    with suppress(*MISSHAPEN):
        return [*record["chats"]["list"], *record.get("left_chats", {}).get("list", [])]
    return [record]


def _export(app: str, read: Callable[[Any], Said], rows: Rows) -> Iterator[Said]:
    """Read an app's records. A conversation or a message that is odd is counted, and the others are still read."""
    chats = ((number, chat) for number, record in rows for chat in _chats(record))
    for thread, (number, chat) in enumerate(chats):
        inner: list[Any] = [None]  # so that an odd conversation counts as one odd message
        with suppress(*MISSHAPEN):
            inner = APPS[app].messages(chat)
        for message in inner:
            said = Said((), "", left_out=ODD)
            with suppress(*MISSHAPEN):
                said = read(message)
            said.place, said.app = number, app
            said.thread = said.thread if message is chat else str(thread)
            yield said


def _few_names(sample: Sequence[dict[str, Any]], column: str) -> bool:
    """Tell whether a column holds a few short names. Then --text-field means SPEAKER,TEXT, and not PROMPT,REPLY."""
    names = {str(record.get(column)).strip() for record in sample}
    prompts = sum(len(name) > LONGEST_NAME or name.endswith(("?", "？", "。")) for name in names)
    return len(names) < max(3, len(sample)) and 2 * prompts < len(names)


def _table(speaker: str, said: str, rows: Rows) -> Iterator[Said]:
    name = thread = ""
    for number, record in rows:
        cells = {key: "" if value is None else str(value) for key, value in by_column_name(record).items()}
        when, time, key = (
            cells.get(shapes.first_of(names, cells) or "", "") for names in (DATES, TIMES, shapes.THREADS)
        )
        name, thread = cells.get(speaker, "").strip() or name, key or thread  # a sheet may give them in merged cells
        text = cells.get(said, "")
        app = "Discord" if "authorid" in cells else ""
        why = why_left_out(text, DISCORD_LEFT_OUT) if app else ""
        yield Said((name,), text, number, f"{when} {time}", thread, why if name else NOTICES, app=app)


def _slack_profiles(rows: Rows) -> dict[str, Any]:
    """Collect Slack's profiles by user. Only some messages carry their writer's."""
    found = (message for _, message in rows if isinstance(message, dict) and message.get("user_profile"))
    return {str(message.get("user")): message["user_profile"] for message in found}


def _slack(rows: Rows, profiles: dict[str, Any] | None = None) -> Iterator[Said]:
    rows = list(rows)
    return _export("Slack", partial(chat_apps.slack, profiles=profiles or _slack_profiles(rows)), rows)


def slack_channels(sources: Iterable[Source]) -> list[list[Source]]:
    """Find Slack's export, which has a file for each day of a channel. Return each channel's days, in order."""
    folders: dict[tuple[str, PurePath], list[Source]] = {}
    for source in sorted(sources, key=_path):
        if SLACK_DAY.fullmatch(_path(source).name):
            folders.setdefault((source.file if source.member else "", _path(source).parent), []).append(source)
    return [days for days in folders.values() if any(_is_of("Slack", row) for _, row in _rows(days[0], 1))]


def slack_users_file(day: Source) -> Source | None:
    path = _path(day).parent.parent / "users.json"
    if not day.member:
        return Source(str(path), "json") if os.path.isfile(path) else None
    if not (found := archives.member(day.file, path.as_posix())):
        return None
    archives.check_members(day.file, [found])
    return Source(f"{day.file}, {found.name}", "json", member=found)


def slack_log(days: list[Source], users: Source | None) -> list[Said]:
    """Join a channel's days into one log, since a talk or a thread may go on into the next day."""
    rows = {day: _rows(day) for day in days}
    listed = _listed_profiles(users, change_check.stamp(Path(users.file))) if users else {}
    reader = partial(_slack, profiles=listed | _slack_profiles(chain(*rows.values())))
    log: list[Said] = []
    for day in days:
        where = f"{day.name}, line"
        log += [replace(said, where=where) for said in messages(where, reader, rows[day])]
    return log


@lru_cache(maxsize=1)
def _listed_profiles(users: Source, stamp: tuple[int, ...]) -> dict[str, Any]:
    """Read users.json into profiles by user. It is cached, since every channel needs it and it may be large."""
    listed = [user for _, user in _rows(users) if isinstance(user, dict) and isinstance(user.get("profile", {}), dict)]
    return {str(user.get("id")): user | user.get("profile", {}) for user in listed}


def _path(source: Source) -> PurePath:
    return PurePath(source.member.name if source.member else os.path.abspath(source.name))


def _rows(source: Source, most: int | None = None) -> list[tuple[int, Any]]:
    with archives.extracted(source.member, source.name) if source.member else nullcontext(Path(source.name)) as path:
        blocks = decoding.text_blocks(path, decoding.detect(path, None))
        return list(islice(records.json_records(path, blocks, Counter()), most))
