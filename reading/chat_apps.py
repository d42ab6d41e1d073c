"""The JSON that apps export. An App says which records are its own, where their messages are, and what each says."""

import html
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from reading.chat_logs import CALLS, MEDIA, NOTICES, Said, why_left_out

Json = dict[str, Any]
# DiscordChatExporter's CSV and text files do not say a message's kind, but for these words of their own.
DISCORD_LEFT_OUT = {
    MEDIA: r"https://(tenor\.com|cdn\.discordapp\.com)/\S+",
    CALLS: r"Started a call that lasted [\d,]+ minutes\.",
    NOTICES: r"(Pinned a message|Started a thread|Joined the server|Left the group|(Added|Removed) a recipient"
    r"|(Added .+ to|Removed .+ from) the group|Changed the channel (name|icon)|(A poll|.+'s poll.*) has closed)\."
    r"|Changed the channel name: .+",
}
META_LEFT_OUT = {
    MEDIA: r".{1,60} (sent (an attachment|a (photo|video|link|sticker|GIF|voice message))|shared a (story|post))\."
    r"|.{1,60}が(添付ファイル|写真|動画|リンク)を送信しました。?",
    NOTICES: r"(.{1,60} l|L)iked a message\.?|(.{1,60} r|R)eacted .{1,12} to your message\.?"
    r"|.{1,60} unsent a message\.?|You are now connected on Messenger\.?|メッセージに「いいね！」しました。?"
    r"|.{1,60} (changed the (theme to|group photo)|named the group|set the quick reaction to|missed a call from)\b.*\.",
}
# ChatGPT's page draws these as a name, such as a city's, and the others as citations and widgets.
CHATGPT_NAME = re.compile(r'\ue200\w*entity\ue202\[\s*"[^"]*",\s*"((?:[^"\\]|\\.)*)"[^\ue201]*\ue201')
CHATGPT_MARKS = re.compile(r" ?(\ue200[^\ue201]*\ue201|【\d+(:\d+)?†[^】]*】)")
FOLDED = re.compile(r'(?s)<details type="\w+".*?(</details>|\Z)')  # Open WebUI's reasoning and tool calls


class App(NamedTuple):
    is_own: Callable[[Json], Any]  # it may raise for another app's record
    messages: Callable[[Json], list[Any]]  # of a record, which is one conversation or one message
    said: Callable[[Any], Said]


def _inner(record: Json) -> list[Any]:
    """A record's messages. A file that is too large to parse at once comes as a record for each message."""
    return list(record.get("messages", [record]))


def _branch(nodes: Mapping[str, Json], last: str, parent: str) -> list[Json]:
    """Follow the branch that is on the screen. A chat with an assistant is a tree, with a branch for each edit."""
    left = dict(nodes)
    branch = [left.pop(last)]
    while node := left.pop(branch[-1].get(parent, ""), None):
        branch.append(node)
    return branch[::-1]


def _chatgpt_messages(record: Json) -> list[Json]:
    return [
        node["message"] for node in _branch(record["mapping"], record["current_node"], "parent") if node.get("message")
    ]


def _chatgpt(message: Json) -> Said:
    role, content = message["author"]["role"], message["content"]
    parts = (
        part["text"] if isinstance(part, dict) and part.get("content_type") == "audio_transcription" else part
        for part in content.get("parts") or []
    )
    text = "\n".join(part for part in parts if part and isinstance(part, str))
    is_shown = (
        role in ("user", "assistant")
        and content["content_type"] in ("text", "multimodal_text")
        and message.get("recipient", "all") == "all"
        and not (message.get("metadata") or {}).get("is_visually_hidden_from_conversation")
    )
    text = CHATGPT_MARKS.sub("", CHATGPT_NAME.sub(lambda name: name[1].replace('\\"', '"'), text))
    return Said((role,), text, left_out="" if is_shown else NOTICES)


def _claude_messages(record: Json) -> list[Json]:
    messages = list(record["chat_messages"])
    if not (messages[1:] and all(message.get("parent_message_uuid") for message in messages[1:])):
        return messages
    last = record.get("current_leaf_message_uuid") or messages[-1]["uuid"]
    return _branch({message["uuid"]: message for message in messages}, last, "parent_message_uuid")


def _claude(message: Json) -> Said:
    """`text` has the reasoning too, so the parts of `content` come first. A pasted file is a part of the question."""
    pasted = [each.get("extracted_content") for each in message.get("attachments") or []]
    parts = [part["text"] for part in message.get("content") or [] if part["type"] == "text"]
    text = "\n\n".join(filter(None, pasted + (parts if message.get("content") else [message["text"]])))
    return Said(("user", "human") if message["sender"] == "human" else (message["sender"],), text)


def _open_webui_messages(record: Json) -> list[Json]:
    history = record.get("chat", record)["history"]
    return _branch(history["messages"], history["currentId"], "parentId")


def _open_webui(message: Json) -> Said:
    why = "" if message["role"] in ("user", "assistant") and not message.get("error") else NOTICES
    return Said((message["role"],), FOLDED.sub("", message["content"]), left_out=why)


def _sillytavern(message: Json) -> Said:
    names = message["name"], "user" if message["is_user"] else "assistant"
    return Said(names, message["mes"], left_out=NOTICES if message.get("is_system") else "")


def _telegram(message: Json) -> Said:
    parts = message["text"] if isinstance(message["text"], list) else [message["text"]]
    text = "".join(part["text"] if isinstance(part, dict) else part for part in parts)
    names = tuple(str(message[key]) for key in ("from", "from_id") if message.get(key))
    why = ""
    if message["type"] != "message":
        why = CALLS if "call" in message.get("action", "") else NOTICES
    if "forwarded_from" in message:
        why = "forwarded messages"
    return Said(names, text, stamp=message.get("date_unixtime") or message["date"], left_out=why)


def _as_utf8(text: str) -> str:
    """Messenger and Instagram write each byte of UTF-8 as a character of its own."""
    with suppress(UnicodeError):
        return text.encode("latin-1").decode()
    return text


def _messenger(message: Json) -> Said:
    if "senderName" in message:  # from the export of encrypted chats
        why = NOTICES if message.get("isUnsent") or message.get("type") == "placeholder" else ""
        return Said((message["senderName"],), message["text"] or "", stamp=str(message["timestamp"]), left_out=why)
    text = _as_utf8(message.get("content", ""))
    is_notice = message.get("is_unsent") or "users" in message
    why = CALLS if "call_duration" in message else NOTICES if is_notice else why_left_out(text, META_LEFT_OUT)
    return Said((_as_utf8(message["sender_name"]),), text, stamp=str(message["timestamp_ms"]), left_out=why)


def _discord(message: Json) -> Said:
    """Read a message as DiscordChatExporter writes it, or as the API gives it."""
    author, kind, text = message["author"], message.get("type", 0), message["content"] or ""
    names = tuple(filter(None, map(author.get, ("nickname", "global_name", "name", "username", "id"))))
    if kind in ("Default", "Reply", 0, 19):  # the API has numbers for them
        why = MEDIA if re.fullmatch(DISCORD_LEFT_OUT[MEDIA], text) else ""
    else:
        why = CALLS if kind in ("Call", 3) else NOTICES
    return Said(names, text, stamp=message["timestamp"], left_out=why)


def _own_discord(message: Json) -> Said:
    cells = {name.lower(): str(value or "") for name, value in message.items()}
    return Said(("me",), cells["contents"], stamp=cells["timestamp"])


def slack(message: Json, profiles: Mapping[str, Json]) -> Said:
    def names(user: str) -> tuple[str, ...]:
        return (*filter(None, map(profiles.get(user, {}).get, ("real_name", "display_name", "name"))), user)

    def as_shown(markup: re.Match[str]) -> str:
        target, _, label = markup[1].partition("|")
        if target[0] in "@#!":
            return target[0].replace("!", "@") + (label.lstrip("@") or names(target[1:])[0])
        return label or target

    kind, thread = message.get("subtype"), message.get("thread_ts", "")
    why = "" if kind in (None, "thread_broadcast", "file_share", "me_message") else NOTICES
    why = CALLS if kind in ("huddle_thread", "sh_room_created") else why
    text = html.unescape(re.sub("<([^<>]+)>", as_shown, message.get("text") or ""))
    return Said(names(message.get("user", "")), text, 1, str(message["ts"]), thread, why, is_reply=bool(thread))


def _with_keys(record: Json, *keys: str) -> list[Json]:
    """Those of a record's first messages that have these keys. The very first may be odd."""
    first = record.get("messages", [record])[:10]
    return [message for message in first if isinstance(message, dict) and message.keys() >= set(keys)]


def _is_of_telegram(record: Json) -> bool:
    return any(each["type"] in ("message", "service") for each in _with_keys(record, "id", "type", "date", "text"))


def _is_of_messenger(record: Json) -> bool:
    if record.keys() >= {"participants", "messages"} and record.keys() & {"thread_path", "threadName"}:
        return True
    return bool(_with_keys(record, "sender_name", "timestamp_ms"))


def _is_of_discord(record: Json) -> bool:
    if record.keys() >= {"guild", "channel", "messages"}:
        return True
    return any(isinstance(each["author"], dict) for each in _with_keys(record, "author", "timestamp", "content"))


OWN_DISCORD = "Discord's data package"
APPS = {
    "ChatGPT": App(lambda r: "current_node" in r and r["mapping"].keys(), _chatgpt_messages, _chatgpt),
    "Claude": App(lambda r: "sender" in r["chat_messages"][0], _claude_messages, _claude),
    "Open WebUI": App(lambda r: "currentId" in r.get("chat", r)["history"], _open_webui_messages, _open_webui),
    "SillyTavern": App(
        lambda r: r.keys() >= {"mes", "is_user"}, lambda r: [r] * ("chat_metadata" not in r), _sillytavern
    ),
    "Telegram": App(_is_of_telegram, _inner, _telegram),
    "Messenger": App(_is_of_messenger, _inner, _messenger),
    "Discord": App(_is_of_discord, _inner, _discord),
    "Slack": App(lambda r: r["type"] == "message" and "ts" in r, lambda r: [r], lambda message: slack(message, {})),
    OWN_DISCORD: App(
        lambda r: set(map(str.lower, r)) == {"id", "timestamp", "contents", "attachments"}, _inner, _own_discord
    ),
}
