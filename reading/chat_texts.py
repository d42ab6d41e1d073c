"""The text files that apps export, known by their shape in any language.

    LINE       2026/11/01(日)                  WhatsApp   01/11/2026, 19:02 - Ann: Dinner?
               19:02<tab>Ann<tab>Dinner?                  [2026. 11. 1. 오후 7:02:10] Ann: Dinner?
    on a PC    2026.11.01 日曜日               Discord    [11/1/2026 7:02 PM] ann
               19:02 Ann Dinner?                          Dinner?

A line that begins in another way goes on with the message above it.
"""

import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import pairwise

from reading.chat_apps import DISCORD_LEFT_OUT
from reading.chat_logs import CALLS, MEDIA, NOTICES, Said, why_left_out
from reading.chat_times import CLOCK, DATE, MONTHS, seconds

START = 20_000  # characters, by which a file is known
SOON = 900  # seconds
DIRECTION_MARKS = re.compile("[\u200e\u200f\u202a-\u202e\u2066-\u2069\ufeff]")
WORD = r"[^\d\t\n\[\]:–-]"  # a letter of what stands beside a time: p. m., 下午 or klo
TIME = rf"{WORD}{{0,16}}{CLOCK}{WORD}{{0,12}}?"
LINE_DAY = re.compile(rf"(?:\w+,\s)?(?P<day>{DATE}|\w+\s\d\d?,\s\d{{4}})日?(\s?[(（]\w+[)）]|\s\S{{1,15}})?\s*")
LINE_MESSAGE = re.compile(
    rf"(?P<stamp>\S{{0,2}}? ?{CLOCK}{WORD}{{0,6}})\t(?:(?P<name>[^\t]*)\t)?(?P<text>.*)", re.DOTALL
)
LINE_ON_A_PC = re.compile(r"(?P<stamp>\d\d?:\d\d) (?P<name>)(?P<text>\S.*)", re.DOTALL)
LINE_LEFT_OUT = {
    MEDIA: r"\[(スタンプ|写真|動画|ファイル|ボイスメッセージ|連絡先|位置情報|アルバム|ノート|ギフト|プレゼント|投票"
    r"|Stickers?|Photos?|Videos?|File|Voice message|Contact|Location|Albums?|Notes?|Gift|Poll)\].*",
    CALLS: r"☎\ufe0f? ?(通話|不在|応答|グループ|キャンセル|(?i:call|missed|no answer|cancel|group|you )).*",
    NOTICES: r"(.{0,40}が)?メッセージの送信を取り消しました。?|.{1,40} unsent a message\.?",
}
PC_LEFT_OUT = LINE_LEFT_OUT | {
    MEDIA: r"スタンプ|画像|写真|動画|ボイスメッセージ|Stickers?|Photos?|Videos?|Audio|Voice message|"
    + LINE_LEFT_OUT[MEDIA],
    CALLS: r"(通話時間|Call time) ?[\d:]+|不在着信|応答なし|Missed call|No answer|" + LINE_LEFT_OUT[CALLS],
}
ANY_MONTH = r"[^\d\s\[\]:,./–-]{2,15}\.?"
ENGLISH_MONTH = rf"(?i:{'|'.join(MONTHS)})[a-z]{{0,6}}\.?"
SPELT_DATE = (
    rf"(?:\d\d?(?:st|nd|rd|th|er|\.)?[\s/-](?:de\s)?{ANY_MONTH},?[\s/-](?:de\s)?\d{{4}}"  # 2 de marzo de 2026
    rf"|{ANY_MONTH}\s\d\d?,?\s\d{{4}}|\d{{4}}\.?\s{ANY_MONTH}\s\d\d?"  # March 2, 2026; 2026. márc. 2
    # Without a whole year the word must be a known month, or "Day 2" would be a date.
    rf"|\d\d?[\s/-]{ENGLISH_MONTH}(?:[\s/-]\d\d)?|{ENGLISH_MONTH}\s\d\d?)(?!\d)"
)
WHATSAPP_MESSAGE, WHATSAPP_WITH_MONTHS = (
    re.compile(
        rf"\u200e?(?P<stamp>\[(?:{date}{WORD}{{1,16}}{CLOCK}[^]\n]{{0,16}}|{CLOCK}[^]\n]{{1,12}}?{date})\]"  # iOS
        rf"|(?:{date}(?!\d){TIME}|{TIME}{date})\s[-–])"  # Android has no seconds, unlike a program's log
        r"\s(?:(?P<name>[^:\n]{1,60}):\s)?(?P<text>.*)",
        re.DOTALL,
    )
    for date in (DATE, SPELT_DATE)
)
OWN_WORDS = r"<(?=[^<>]{0,60}[^!-~])[^\W\d][^<>\n\d=]{1,60}>"  # the app's own: several, or not in English, unlike <div>
WHATSAPP_EDITED = re.compile(rf"(?<=\S) \u200e?(?!<[a-z]){OWN_WORDS}\s*$")
# Android writes an attachment's mark on the line above its caption, and iOS after the caption.
WHATSAPP_ATTACHED = re.compile(
    rf"\A\u200e?((\u200e.*|[A-Z]+-\d+-WA\d+|.*(?=\.vcf ))\.\w+ \([^()\n]+\)"
    r"|(?P<file>.*\.\w+) \([^()\n]+\)(?=\n(?P=file)\Z)"  # a document's name comes twice
    rf"|.*\.\w+ \((file attached|添付ファイル|ファイル添付)\)|{OWN_WORDS}) *(\n|\Z)"
    r"|(\u200e?<[^<>:\n]{1,30}[:：] ?[^<>\n]{1,200}\.\w+ ?>|\u200e[^\u200e\n]*(omitted|含まれていません)>?"
    r"|(?<=\S )\u200e[^\u200e\n\d]{1,40}"
    r"|(\A|(?<= pages )|(?<= page ))(image|video|video note|audio|sticker|GIF|document|Contact card) omitted)\Z"
)
WHATSAPP_FILE_NAME = re.compile(r"(?m)^.*(?P<suffix>\.\w{2,5})(?P<pages>\s•\s\u200e?\d+\s?\w+)?\s*\Z")
WHATSAPP_LEFT_OUT = {
    CALLS: r"(Missed (group )?(voice|video) call|(音声|ビデオ)通話の不在着信|不在着信)\.?"
    r"|\u200e.*(\bcall\b|通話|着信).*",
    MEDIA: r"\u200e?(location|位置情報): https://\S+|\S+: https://maps\.google\.com/\?q=\S+"
    r"|live location shared|null|\u200e?POLL: .*OPTION: .*",
    # iOS marks all that nobody typed with U+200E.
    NOTICES: r"\u200e.*|(This message was deleted|You deleted this message"
    r"|Waiting for this message(\. This may take a while)?|このメッセージ(は削除されました|を削除しました)"
    r"|Se eliminó este mensaje|Eliminaste este mensaje|Mensagem apagada|Diese Nachricht wurde gelöscht"
    r"|Du hast diese Nachricht gelöscht|Ce message a été supprimé|Vous avez supprimé ce message)[.。]?",
}
DISCORD_MESSAGE = re.compile(
    rf"\[(?P<stamp>[^]]{{4,30}}{CLOCK}[^]]{{0,12}})\] (?P<name>.{{1,60}}?)( \(pinned\))?\s*$(?P<text>)"
)
DISCORD_REST = re.compile(r"(?m)^(\{(Attachments|Embed|Reactions|Stickers)\}|={20,})\s*$")
NAME = r"(?P<name>[^\W\d][^\d\n:,<>\[\]()]{0,30}?)"
OTHER_LOGS = (  # of apps that have no reader: a name below, before or after its time
    rf"(?m)^.{{0,30}}{CLOCK}.{{0,60}}\n{NAME} *\n(?=.)",
    rf"(?m)^\[?{NAME}[],]? ?[\[(,—] ?.{{0,20}}\b{CLOCK}",
    rf"(?m)^\W?[\d/.,: -]{{0,14}}{CLOCK}(:\d\d)?( ?[AP]M)?\W{{1,4}}{NAME}(: |> | *\n(?=.))",
)
LEVELS = {"info", "debug", "warn", "warning", "error", "trace", "notice"}  # of a program's log


def reader_for(start: str, month_names: bool) -> Callable[[Iterable[str]], list[Said]] | None:
    """Choose the function that reads the lines of a file with this beginning, if it is an export.

    With `month_names`, WhatsApp's dates may be like 2 March 2026.
    """
    lines = [line for line in _tidied(start[:START].split("\n")) if line.strip()] or [""]
    above = list(pairwise(lines))[: 5 if lines[0].startswith("[LINE]") else 1]
    has_tabs = any(line.count("\t") > 1 for line in lines)
    if has_tabs and any(LINE_DAY.fullmatch(day) and LINE_MESSAGE.match(line) for day, line in above):
        return _line
    if LINE_DAY.fullmatch(lines[0]) and _is_line_on_a_pc(lines):
        return _line_on_a_pc
    if re.match("={20,} *\nGuild: ", "\n".join(lines[:2])):
        return _discord
    if _whatsapp_names(lines, WHATSAPP_MESSAGE):
        return _whatsapp
    names = _whatsapp_names(lines, WHATSAPP_WITH_MONTHS) if month_names else []
    # Servers write such dates too: [02-Mar-2026 19:02:10] PHP Warning: ...
    if names and LEVELS.isdisjoint(" ".join(names).lower().split()) and _has_a_reply(_whatsapp_with_months(lines)):
        return _whatsapp_with_months
    return None


def _has_a_reply(log: list[Said]) -> bool:
    """Tell whether somebody writes within minutes of somebody else, which a diary's headings do not."""
    messages = [said for said in log if said.names[0]]
    timed = zip(messages, seconds([said.stamp for said in messages]), strict=True)
    return any(a.names != b.names and abs(later - then) <= SOON for (a, then), (b, later) in pairwise(timed))


def _whatsapp_names(lines: list[str], head: re.Pattern[str]) -> list[str]:
    """List who wrote each message, or nobody if the lines are not laid out as WhatsApp's export is."""
    heads = list(map(head.match, lines))
    names = [found["name"] for found in heads if found and found["name"]]
    is_export = len(names) > 1 and (heads[0] or (any(heads[:4]) and 2 * len(names) >= len(lines)))
    return names if is_export else []


def is_another_log(start: str) -> bool:
    """Tell whether a text has times, and beside them a few names that take turns."""
    start = start[:START]
    times = len(re.findall(r"\d:\d\d(?!:)", start))
    for pattern in OTHER_LOGS if times > 3 and 25 * times > start.count("\n") else ():
        names = [found["name"].strip() for found in re.finditer(pattern, start)]
        if 2 * len(names) > times and _take_turns(names) and LEVELS.isdisjoint(map(str.lower, names)):
            return True
    return False


def _take_turns(names: list[str]) -> bool:
    return 1 < len(set(names)) <= len(names) / 2


def _tidied(lines: Iterable[str]) -> Iterator[str]:
    """Drop the marks that a language written from the right puts into its dates. U+200E has a meaning of its own."""
    return (line if line.isascii() else re.sub("[\u200f\u202a-\u202e\ufeff]", "", line) for line in lines)


def _messages(lines: Iterable[str], head: re.Pattern[str], has_days: bool = False) -> list[Said]:
    """Split a log at the lines that `head` matches. With `has_days`, the date stands above a day's messages."""
    log: list[tuple[Said, list[str]]] = []
    day = ""
    for number, (line, following) in enumerate(pairwise([*_tidied(lines), ""]), 1):
        if has_days and (found := LINE_DAY.fullmatch(line)) and head.match(following):
            day = found["day"]
        elif found := head.match(line):
            name = DIRECTION_MARKS.sub("", found["name"] or "").lstrip("~").strip()
            log.append((Said((name,), "", number, f"{day} {found['stamp']}"), [found["text"]]))
        elif log and not (has_days and re.match(r"\[LINE\] |保存日時|Saved on", line)):  # exports may be joined
            log[-1][1].append(line)
        elif head in (WHATSAPP_MESSAGE, WHATSAPP_WITH_MONTHS) and line.strip():  # a title, counted as a notice
            log.append((Said(("",), "", number), [line]))
    for said, parts in log:
        said.text, said.left_out = "".join(parts).strip(), "" if said.names[0] else NOTICES
    return [said for said, _ in log]


def _line(lines: Iterable[str]) -> list[Said]:
    log = _messages(lines, LINE_MESSAGE, has_days=True)
    for said in log:
        if "\n" in said.text and re.fullmatch(r'"([^"]|"")*"', said.text):  # as iOS quotes it
            said.text = said.text[1:-1].replace('""', '"')
        said.left_out = said.left_out or why_left_out(said.text, LINE_LEFT_OUT)
    return log


def _is_line_on_a_pc(lines: list[str]) -> bool:
    """Tell LINE's export on a PC from a diary, whose lines look alike but are not minutes apart."""
    heads = list(filter(None, map(LINE_ON_A_PC.match, lines)))
    soon = sum(a["stamp"][:-2] == b["stamp"][:-2] for a, b in pairwise(heads))
    return _take_turns([head["text"].split()[0] for head in heads]) and 4 * soon >= len(heads)


def _line_on_a_pc(lines: Iterable[str]) -> list[Said]:
    log = _with_pasted_times(_messages(lines, LINE_ON_A_PC, has_days=True))
    words = [tuple(said.text.split(" ", 3)) for said in log]
    longer = _longer_names(set(words))
    for said, own in zip(log, words, strict=True):
        size = next((size for size in (3, 2) if own[:size] in longer), 1)
        is_notice = why_left_out(said.text, {NOTICES: LINE_LEFT_OUT[NOTICES]}) or len(own) <= size
        said.names, said.text = (" ".join(own[:size]),), " ".join(own[size:])
        said.left_out = NOTICES if is_notice else why_left_out(said.text, PC_LEFT_OUT)
    return log


def _with_pasted_times(log: list[Said]) -> list[Said]:
    """Put lines like a schedule's "10:00 water" back into their message: they are out of order, with a lone name."""
    starts = Counter(said.text.split()[0] for said in log)
    days = {day: number for number, day in enumerate(dict.fromkeys(said.stamp.rpartition(" ")[0] for said in log))}

    def when(said: Said) -> tuple[int, str]:
        day, _, clock = said.stamp.rpartition(" ")
        return days[day], clock.zfill(5)

    regular = deque(said for said in log if starts[said.text.split()[0]] > 1)
    kept: list[Said] = []
    for said in log:
        if regular and said is regular[0]:
            kept.append(regular.popleft())
        elif not kept or when(kept[-1]) <= when(said) <= when(regular[0] if regular else said):
            kept.append(said)
        else:
            kept[-1].text += f"\n{said.stamp.rpartition(' ')[2]} {said.text}"
    return kept


def _longer_names(messages: set[tuple[str, ...]]) -> set[tuple[str, ...]]:
    """Find the names of two or three words. A word belongs to a name if it nearly always follows the name's start."""
    names: set[tuple[str, ...]] = set()
    for size in (2, 3):
        totals = Counter(words[: size - 1] for words in messages if size == 2 or words[:2] in names)
        starts = Counter(words[:size] for words in messages if words[size:] and words[size - 1][-1:].isalnum())
        usual = {
            start: n for start, n in starts.items() if start[:-1] in totals and n >= max(2, totals[start[:-1]] / 10)
        }
        covered: Counter[tuple[str, ...]] = Counter()
        for start, count in usual.items():  # two people may have one family name
            covered[start[:-1]] += count
        names |= {start for start in usual if covered[start[:-1]] >= 0.75 * totals[start[:-1]]}
    return names


def _discord(lines: Iterable[str]) -> list[Said]:
    log = _messages(lines, DISCORD_MESSAGE)
    for said in log:
        said.text, said.app = DISCORD_REST.split(said.text, 1)[0], "Discord"
        said.left_out = why_left_out(said.text, DISCORD_LEFT_OUT)
    return log


def _whatsapp(lines: Iterable[str], head: re.Pattern[str] = WHATSAPP_MESSAGE) -> list[Said]:
    return [part for said in _messages(lines, head) for part in _without_attachment_marks(said)]


def _whatsapp_with_months(lines: Iterable[str]) -> list[Said]:
    log = _whatsapp(lines, WHATSAPP_WITH_MONTHS)
    for said in log:  # a month's name right after the time would be taken for a word such as p.m.
        said.stamp = re.sub(
            rf"^[ \[]*(?P<time>{TIME})(?P<date>{SPELT_DATE})[]\s–-]+$", r"\g<date>, \g<time>", said.stamp
        )
    return log


def _without_attachment_marks(said: Said) -> list[Said]:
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
