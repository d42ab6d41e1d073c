"""Chat logs that come as records: ChatGPT's, Slack's and Discord's exports, and any table of speaker and text."""

import html
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import lru_cache, partial
from itertools import chain, islice
from pathlib import Path, PurePath
from typing import Any

from errors import UserError
from reading import archives, change_check, decoding, fields, records, shapes
from reading.chat_logs import CALLS, MEDIA, NOTICES, PLAIN, Said, why_left_out
from reading.records import column_name
from reading.sources import Source

Rows = Iterable[tuple[int, Any]]
Reader = Callable[[Rows], Iterator[Said]]
SURE_SPEAKERS = ("speaker", "話者", "発言者")
# Beside a column called text, these may as well name who wrote a book or a review.
MAYBE_SPEAKERS = ("sender", "author", "from", "name", "user", "username", "character", "role", "送信者", "名前")
SAID = ("message", "utterance", "msg", "line", "dialogue", "発話", "発言", "メッセージ", "セリフ")
DATES, TIMES = ("timestamp", "datetime", "created_at", "date", "日時", "日付"), ("time", "時刻", "時間")
# DiscordChatExporter's CSV file has no column for a message's kind, only these words of its own.
DISCORD_LEFT_OUT = {
    MEDIA: r"https://(tenor\.com|cdn\.discordapp\.com)/\S+",
    CALLS: r"Started a call that lasted [\d,]+ minutes\.",
    NOTICES: r"(Pinned a message|Started a thread|Joined the server|Left the group|(Added|Removed) a recipient"
    r"|(Added .+ to|Removed .+ from) the group|Changed the channel (name|icon)|(A poll|.+'s poll.*) has closed)\."
    r"|Changed the channel name: .+",
}
# ChatGPT's page draws these as a name, such as a city's, and the others as citations and widgets.
CHATGPT_NAME = re.compile(r'\ue200\w*entity\ue202\[\s*"[^"]*",\s*"((?:[^"\\]|\\.)*)"[^\ue201]*\ue201')
CHATGPT_MARKS = re.compile(r" ?(\ue200[^\ue201]*\ue201|【\d+(:\d+)?†[^】]*】)")
LONGEST_NAME = 40
SLACK_DAY = re.compile(r"\d{4}-\d\d-\d\d\.json")  # the name of a file in a channel's folder


def reader_for(sample: Sequence[Any], given: str | None, chosen: Sequence[str]) -> Reader | None:
    """Choose the function that reads a file with these first records, if it is a chat log.

    `given` is --text-field, and `chosen` is --speaker.
    """
    if not sample or not all(isinstance(record, dict) for record in sample):
        return None
    if not given:
        first = sample[0]
        inner = first["messages"][:1] if isinstance(first.get("messages"), list) else []
        if isinstance(first.get("mapping"), dict) and "current_node" in first:
            return _chatgpt
        if _is_of_slack(first):
            return _slack
        if any(map(_is_of_discord, [first, *inner])) or first.keys() >= {"guild", "channel", "messages"}:
            return _discord
    sample = [_lower(record) for record in sample]
    names = {name: 0 for record in sample for name, value in record.items() if not isinstance(value, list | dict)}
    if given:
        columns = [column_name(name) for name in given.split(",")]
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
    log: list[Said] = []
    try:
        log.extend(reader(rows))
        fields.as_json("".join(said.text for said in log))
    except (LookupError, TypeError, AttributeError, UnicodeError) as error:
        place = f"{where} {log[-1].place if log else 1}"
        raise UserError(f"{place} or after: a message is not as the app writes it ({error}); export it again") from None
    return log


def _lower(record: dict[str, Any]) -> dict[str, Any]:
    return {column_name(name): value for name, value in record.items()}


def _few_names(sample: Sequence[dict[str, Any]], column: str) -> bool:
    """Tell whether a column holds a few short names, and so SPEAKER,TEXT from PROMPT,REPLY."""
    names = {str(record.get(column)).strip() for record in sample}
    prompts = sum(len(name) > LONGEST_NAME or name.endswith(("?", "？", "。")) for name in names)
    return len(names) < max(3, len(sample)) and 2 * prompts < len(names)


def _table(speaker: str, said: str, rows: Rows) -> Iterator[Said]:
    name = thread = ""
    for number, record in rows:
        cells = {key: "" if value is None else str(value) for key, value in _lower(record).items()}
        when, time, key = (
            cells.get(shapes.first_of(names, cells) or "", "") for names in (DATES, TIMES, shapes.THREADS)
        )
        name, thread = cells.get(speaker, "").strip() or name, key or thread  # a sheet may give them in merged cells
        text = cells.get(said, "")
        why = why_left_out(text, DISCORD_LEFT_OUT) if "authorid" in cells else ""
        yield Said((name,), text, number, f"{when} {time}", thread, why if name else NOTICES)


def _chatgpt(rows: Rows) -> Iterator[Said]:
    """Read ChatGPT's export. A record is a tree with a branch for each edit, and current_node ends the shown one."""
    for thread, (number, record) in enumerate(rows):
        nodes, key, branch = dict(record["mapping"]), record["current_node"], []
        while node := nodes.pop(key, None):
            branch.append(node.get("message"))
            key = node.get("parent")
        for message in filter(None, reversed(branch)):
            role, content = message["author"]["role"], message["content"]
            text = "\n".join(filter(None, map(_chatgpt_text, content.get("parts") or [])))
            is_shown = (
                role in ("user", "assistant")
                and content["content_type"] in ("text", "multimodal_text")
                and message.get("recipient", "all") == "all"
                and not (message.get("metadata") or {}).get("is_visually_hidden_from_conversation")
            )
            yield Said((role,), text, number, thread=str(thread), left_out="" if is_shown else NOTICES)


def _chatgpt_text(part: Any) -> str:
    if isinstance(part, dict) and part.get("content_type") == "audio_transcription":
        part = part["text"]
    if not isinstance(part, str):
        return ""
    return CHATGPT_MARKS.sub("", CHATGPT_NAME.sub(lambda name: name[1].replace('\\"', '"'), part))


def _is_of_slack(record: Any) -> bool:
    return isinstance(record, dict) and record.get("type") == "message" and "ts" in record


def _slack_profiles(rows: Rows) -> dict[str, Any]:
    """Collect Slack's profiles by user. Only some messages carry their writer's."""
    found = (message for _, message in rows if isinstance(message, dict) and message.get("user_profile"))
    return {str(message.get("user")): message["user_profile"] for message in found}


def _slack(rows: Rows, profiles: dict[str, Any] | None = None) -> Iterator[Said]:
    rows = list(rows)
    profiles = profiles or _slack_profiles(rows)

    def names(user: str) -> tuple[str, ...]:
        return (*filter(None, map(profiles.get(user, {}).get, ("real_name", "display_name", "name"))), user)

    def as_shown(markup: re.Match[str]) -> str:
        target, _, label = markup[1].partition("|")
        if target[0] in "@#!":
            return target[0].replace("!", "@") + (label.lstrip("@") or names(target[1:])[0])
        return label or target

    for number, message in rows:
        kind = message.get("subtype")
        why = "" if kind in (None, "thread_broadcast", "file_share", "me_message") else NOTICES
        text = html.unescape(re.sub("<([^<>]+)>", as_shown, message.get("text") or ""))
        why = CALLS if kind in ("huddle_thread", "sh_room_created") else why
        thread = message.get("thread_ts", "")
        yield Said(names(message.get("user", "")), text, number, str(message["ts"]), thread, why, bool(thread))


def slack_channels(sources: Iterable[Source]) -> list[list[Source]]:
    """Find Slack's export, which has a file for each day of a channel. Return each channel's days, in order."""
    folders: dict[tuple[str, PurePath], list[Source]] = {}
    for source in sorted(sources, key=_path):
        if SLACK_DAY.fullmatch(_path(source).name):
            folders.setdefault((source.file if source.member else "", _path(source).parent), []).append(source)
    return [days for days in folders.values() if any(_is_of_slack(row) for _, row in _rows(days[0], 1))]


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
        blocks = decoding.text_blocks(path, decoding.detect(path, None), lambda count: None)
        return list(islice(records.json_records(path, blocks, Counter()), most))


def _is_of_discord(record: Any) -> bool:
    has_author = isinstance(record, dict) and isinstance(record.get("author"), dict)
    return has_author and "timestamp" in record and "content" in record


def _discord(rows: Rows) -> Iterator[Said]:
    """Read Discord's messages, as DiscordChatExporter writes them or as the API gives them."""
    for number, record in rows:
        for message in record.get("messages", [record]):
            author, kind = message["author"], message.get("type", 0)
            names = tuple(filter(None, map(author.get, ("nickname", "global_name", "name", "username", "id"))))
            why = "" if kind in ("Default", "Reply", 0, 19) else CALLS if kind in ("Call", 3) else NOTICES
            text = message["content"] or ""
            why = why or (MEDIA if re.fullmatch(DISCORD_LEFT_OUT[MEDIA], text) else "")
            yield Said(names, text, number, message["timestamp"], left_out=why)
