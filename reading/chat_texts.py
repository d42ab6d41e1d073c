"""The text files that LINE and WhatsApp export, on Android and iOS, in Japanese and English.

    LINE       2026/11/01(日)                  WhatsApp   01/11/2026, 19:02 - Ann: Dinner?
               19:02<tab>Ann<tab>Dinner?                  [2026/11/01 19:02:10] Ann: Dinner?

A line that begins in another way goes on with the message above it.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace

from reading.chat_logs import CALLS, DATE, MEDIA, NOTICES, TIME, Said, why_left_out

DIRECTION_MARKS = re.compile("[\u200e\u200f\u202a-\u202e\u2066-\u2069\ufeff]")
LINE_DAY = re.compile(rf"(\w+,\s)?({DATE}|\w+\s\d\d?,\s\d{{4}})日?(\s?[(（]\w+[)）]|\s\w+)?\s*")
LINE_MESSAGE = re.compile(rf"({TIME})\t(?:([^\t]*)\t)?(.*)", re.DOTALL)
LINE_LEFT_OUT = {
    MEDIA: r"\[(スタンプ|写真|動画|ファイル|ボイスメッセージ|連絡先|位置情報|アルバム|ノート|ギフト|プレゼント|投票"
    r"|Stickers?|Photos?|Videos?|File|Voice message|Contact|Location|Albums?|Notes?|Gift|Poll)\].*",
    CALLS: r"☎\ufe0f? ?(通話|不在|応答|グループ|キャンセル|(?i:call|missed|no answer|cancel|group|you )).*",
    NOTICES: r"(.{0,40}が)?メッセージの送信を取り消しました。?|.{1,40} unsent a message\.?",
}
WHATSAPP_MESSAGE = re.compile(
    rf"\u200e?(?:\[(?P<ios>{DATE},?\s(?:午[前後]\s?)?\d\d?[:.]\d\d[^]]{{0,10}})\]|(?P<android>{DATE},?\s{TIME})\s[-–])"
    r"\s(?:(?P<name>[^:\n]{1,60}):\s)?(?P<text>.*)",
    re.DOTALL,
)
WHATSAPP_EDITED = re.compile(r"\s*\u200e?<(This message was edited|このメッセージは編集されました)\.?>\s*$")
# Android writes an attachment's mark on the line above its caption, and iOS after the caption.
WHATSAPP_ATTACHED = re.compile(
    r"\A\u200e?(.*\.\w+ \((file attached|添付ファイル|ファイル添付)\)|<[\w ]+ omitted>|<メディア[^>]*>) *(\n|\Z)"
    r"|(\u200e?<(attached|添付ファイル): [^>]*>|\u200e[^\u200e\n]*(omitted|含まれていません)>?"
    r"|(\A|(?<= pages )|(?<= page ))(image|video|video note|audio|sticker|GIF|document|Contact card) omitted)\Z"
)
WHATSAPP_FILE_NAME = re.compile(r"(?m)^.*(?P<suffix>\.\w{2,5})(?P<pages>\s•\s\u200e?\d+\s?\w+)?\s*\Z")
WHATSAPP_LEFT_OUT = {
    CALLS: r"(Missed (group )?(voice|video) call|(音声|ビデオ)通話の不在着信|不在着信)\.?"
    r"|\u200e.*(\bcall\b|通話|着信).*",
    MEDIA: r"(location|位置情報): https://\S+|live location shared|null|\u200e?POLL: .*OPTION: .*",
    # iOS marks all that nobody typed with U+200E.
    NOTICES: r"\u200e.*|(This message was deleted|You deleted this message"
    r"|Waiting for this message(\. This may take a while)?|このメッセージ(は削除されました|を削除しました))[.。]?",
}


def reader_for(start: str) -> Callable[[Iterable[str]], list[Said]] | None:
    """Choose the function that reads the lines of a file with this beginning, if it is an export."""
    lines = [line for line in start[:20_000].lstrip("\ufeff").split("\n") if line.strip()]
    has_title = bool(lines) and lines[0].startswith("[LINE]")
    if any(LINE_DAY.fullmatch(day) and _is_line_message(line) for day, line in _pairs(lines, 5 if has_title else 1)):
        return line_messages
    heads = list(map(WHATSAPP_MESSAGE.match, lines))
    if heads and heads[0] and sum(bool(head and head["name"]) for head in heads) > 1:
        return whatsapp_messages
    return None


def _pairs(lines: list[str], count: int) -> Iterable[tuple[str, str]]:
    return zip(lines[:count], lines[1:], strict=False) if any(line.count("\t") > 1 for line in lines) else []


def _is_line_message(line: str) -> bool:
    return bool(LINE_MESSAGE.match(line))


def line_messages(text: Iterable[str]) -> list[Said]:
    lines, log, day = [line.lstrip("\ufeff") for line in text], list[Said](), ""
    for number, (line, following) in enumerate(zip(lines, [*lines[1:], ""], strict=True), 1):
        if LINE_DAY.fullmatch(line) and _is_line_message(following):
            day = line
        elif found := LINE_MESSAGE.match(line):
            name = DIRECTION_MARKS.sub("", found[2] or "").strip()
            log.append(Said((name,), found[3], number, f"{day} {found[1]}", left_out="" if name else NOTICES))
        elif log and not re.match(r"\[LINE\] |保存日時|Saved on", line):  # several exports may be joined
            log[-1].text += line
    for said in log:
        said.text = said.text.strip()
        if "\n" in said.text and re.fullmatch(r'"([^"]|"")*"', said.text):  # as iOS quotes it
            said.text = said.text[1:-1].replace('""', '"')
        said.left_out = said.left_out or why_left_out(said.text, LINE_LEFT_OUT)
    return log


def whatsapp_messages(lines: Iterable[str]) -> list[Said]:
    log: list[Said] = []
    for number, line in enumerate(lines, 1):
        if found := WHATSAPP_MESSAGE.match(line.lstrip("\ufeff")):
            name = DIRECTION_MARKS.sub("", found["name"] or "").lstrip("~").strip()
            stamp = found["ios"] or found["android"]
            log.append(Said((name,), found["text"], number, stamp, left_out="" if name else NOTICES))
        elif log:
            log[-1].text += line
    return [part for said in log for part in _typed_and_not(said)]


def _typed_and_not(said: Said) -> list[Said]:
    """Clean a WhatsApp message. One with an attachment and a caption becomes two."""
    text = WHATSAPP_EDITED.sub("", said.text).strip()
    mark = WHATSAPP_ATTACHED.search(text)
    if said.left_out or not mark:
        why = said.left_out or why_left_out(text, WHATSAPP_LEFT_OUT)
        return [replace(said, text=DIRECTION_MARKS.sub("", text), left_out=why)]
    caption = text[: mark.start()] + text[mark.end() :]
    name = WHATSAPP_FILE_NAME.search(caption)
    if name and (name["pages"] or name["suffix"] in mark[0] or re.search("document|ドキュメント|書類|文書", mark[0])):
        caption = caption[: name.start()]  # a document's name stands where a caption would
    caption = DIRECTION_MARKS.sub("", caption).strip()
    return [replace(said, left_out=MEDIA)] + [replace(said, text=caption)] * bool(caption)
