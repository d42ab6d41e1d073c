"""The same talk gives the same conversations, whichever app exported it."""

import json
import re
import shutil
from datetime import datetime, timezone

import pytest
import tiny
from harness import CASES, Refused
from test_cleaning import saved, zipped

import corpus
from errors import UserError
from reading.sources import find
from tokenizing import tokens
from tokenizing.rules_2 import SecondCorpus

# The talk goes on past midnight, and begins anew after the night. None stands for a picture.
TALK = [
    (datetime(2026, 1, 31, 23, 50), "Ann Lee", "Dinner: when?"),
    (datetime(2026, 1, 31, 23, 51), "Ann Lee", None),
    (datetime(2026, 2, 1, 0, 5), "たろう", '七時に\n"駅"で'),
    (datetime(2026, 2, 1, 0, 6), "たろう", "A & B"),
    (datetime(2026, 2, 1, 12, 30), "Ann Lee", "Thanks"),
    (datetime(2026, 2, 1, 13, 0), "たろう", "ほな"),
]
EXPECTED = [["Dinner: when?", '七時に\n"駅"で\nA & B'], ["Thanks", "ほな"]]


def read(path, *speaker, **options):
    read.corpus = corpus.Corpus(find([str(path)])[0], speaker=speaker, **options)
    found = [getattr(document, "messages", None) or "".join(document) for _, document in read.corpus.documents()]
    assert all(re.fullmatch("(ua)+", "".join(m["role"][0] for m in each)) for each in found if isinstance(each, list))
    return [[message["content"] for message in each] if isinstance(each, list) else each for each in found]


def line(title, day, time, picture, call, quotes):
    text, today = f"{title}\n", None
    for when, name, said in TALK:
        text += f"\n{when:{day}}\n" * (today != (today := when.date()))
        said = '"{}"'.format(said.replace('"', '""')) if quotes and "\n" in (said or "") else said
        clock = f"{when:{time}}".replace("[AM]", "午前").replace("[PM]", "午後")
        text += f"{clock}\t{name}\t{said or picture}\n"
    return f"{text}{clock}\tたろう\t{call}\n{clock}\t\tAnn Lee left the group.\n"


def whatsapp(stamp, picture, call, notice):
    lines = [f"{TALK[0][0]:{stamp}}{notice}", *(f"{w:{stamp}}{name}: {said or picture}" for w, name, said in TALK)]
    return "\n".join([*lines, f"{TALK[-1][0]:{stamp}}たろう: {call}"]) + "\n"


def slack():
    def message(when, name, said):
        text = (said or "").replace("&", "&amp;")
        second = f"{when.replace(tzinfo=timezone.utc).timestamp():.6f}"
        return {"type": "message", "user": f"U{len(name)}", "ts": second, "text": text}

    talk = [message(*each) for each in TALK]
    for number in (0, 2):  # not every message has it
        talk[number]["user_profile"] = {"real_name": TALK[number][1], "display_name": ""}
    return json.dumps([talk[0] | {"subtype": "channel_join", "text": "<@U7> has joined"}, *talk])


def discord(exporter):
    def message(when, name, said):
        author = {"id": "1", "name": "x", "nickname": name} if exporter else {"username": "x", "global_name": name}
        return {
            "type": "Default" if exporter else 0,
            "timestamp": when.isoformat(),
            "content": said or "",
            "author": author,
        }

    talk = [message(*each) for each in TALK]
    talk.append(talk[-1] | {"type": "Call" if exporter else 3, "content": "Started a call."})
    return json.dumps({"guild": {}, "channel": {}, "messages": talk} if exporter else talk[::-1], indent=2)


def table(header, row):
    cells = ((when, name, '"{}"'.format((said or "").replace('"', '""'))) for when, name, said in TALK)
    return "\n".join([header, *(row.format(*each) for each in cells)])


LOCK = "Messages and calls are end-to-end encrypted."
EXPORTS = {
    "line-ios-ja.txt": line(
        "[LINE] Annとのトーク履歴\n保存日時：2026/12/01 21:04",
        "%Y/%m/%d(日)",
        "%H:%M",
        "[スタンプ]",
        "☎ 通話時間 2:31",
        True,
    ),
    "line-android-ja.txt": line(
        "[LINE] Annとのトーク履歴", "%Y/%-m/%-d(日)", "[%p]%-I:%M", "[写真]", "☎ 不在着信", False
    ),
    "line-ios-en.txt": line(
        "[LINE] Chat history with Ann\nSaved on: 12/01/2026",
        "%a, %m/%d/%Y",
        "%-I:%M%p",
        "[Sticker]",
        "☎ Call time 2:31",
        True,
    ),
    "line-android-en.txt": line("", "%a, %d/%m/%Y", "%H:%M", "[Photo]", "☎ Missed call", False),
    "whatsapp-android-us.txt": whatsapp("%-m/%-d/%y, %-I:%M\u202f%p - ", "<Media omitted>", "Missed voice call", LOCK),
    "whatsapp-android-ja.txt": whatsapp(
        "%Y/%m/%d %-H:%M - ", "<メディアなし>", "音声通話の不在着信", "暗号化されます。"
    ),
    "whatsapp-ios-uk.txt": whatsapp(
        "[%d/%m/%Y, %H:%M:%S] ", "\u200eimage omitted", "\u200eVoice call, 2 min", f"Ann Lee: \u200e{LOCK}"
    ),
    "whatsapp-ios-ja.txt": whatsapp(
        "[%Y/%m/%d %H:%M:%S] ", "\u200e<添付ファイル: 1.jpg>", "\u200e音声通話", "Ann Lee: \u200e暗号化"
    ),
    "slack.json": slack(),
    "discord.json": discord(exporter=True),
    "discord-api.json": discord(exporter=False),
    "discord.csv": table(
        "AuthorID,Author,Date,Content,Attachments,Reactions", "1,{1},{0:%Y-%m-%dT%H:%M:%S}.0+09:00,{2},,"
    ),
    "table.csv": table("日付,時刻,話者,発言", "{0:%Y年%m月%d日},{0:%H:%M},{1},{2}"),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_every_export_gives_the_same_conversations(tmp_path, name):
    path = saved(tmp_path / name, EXPORTS[name])
    assert read(path, "たろう") == EXPECTED
    assert read.corpus.notes["stamps, pictures and files"] == 1
    assert read.corpus.notes["calls"] == (name.endswith(".txt") or name.startswith("discord") and "json" in name)
    assert read(saved(path, EXPORTS[name].replace("\n", "\r\n").encode("utf-16")), "たろう") == EXPECTED
    if name.endswith(".txt"):  # after a round through an editor or a mail
        edited = EXPORTS[name].replace(" - ", "\xa0–\xa0").replace("\n", " \n")
        assert read(saved(tmp_path / "edited.txt", edited), "たろう") == EXPECTED
    assert read(path, "none") == [
        'Ann Lee: Dinner: when?\nたろう: 七時に\n"駅"で\nたろう: A & B\n',
        "Ann Lee: Thanks\nたろう: ほな\n",
    ]
    for speaker, problem in (((), "is a chat log"), (("Ann",), "has no answer by 'Ann'")):
        with pytest.raises(UserError, match=rf"{name} {problem}.*--speaker none.*'Ann Lee' \(2\)") as refusal:
            read(path, *speaker)
        assert "'たろう' (3)" in str(refusal.value)


def test_a_conversation_begins_with_another_speaker_and_ends_with_the_chosen_one(tmp_path):
    rows = "Me,a\nAnn,b\nBob,c\nＭＥ ,d\nAnn,e\n"
    assert read(saved(tmp_path / "a.csv", f"name,message\n{rows}"), "me") == [["b\nc", "d"]]
    assert sorted((+read.corpus.notes).values()) == [1, 1]
    assert read(saved(tmp_path / "a.csv", f"who,what\n{rows}"), "me", text_field="who,what") == [["b\nc", "d"]]
    assert read(tmp_path / "a.csv", "ann", "bob", text_field="who,what") == [["a", "b\nc", "d", "e"]]


def test_the_flags_that_are_advised_for_a_table_read_it_as_a_log(tmp_path):
    path = saved(tmp_path / "a.csv", "who,said\nBob,hi\nAnn,yo\nBob,how\nAnn,fine\n")
    for speaker in ((), ("Ann",)):
        with pytest.raises(UserError, match="--text-field SPEAKER,TEXT with --speaker"):
            read(path, *speaker)
    assert read(path, "Ann", text_field="who,said") == [["hi", "yo", "how", "fine"]]
    assert read(path, "none", text_field="who,said") == (plain := ["Bob: hi\nAnn: yo\nBob: how\nAnn: fine\n"])
    assert read(saved(path, path.read_text().replace("who,said", "name,text")), "none") == plain
    assert read(saved(path, "author,text\nSoseki,Botchan\nOgai,Maihime\n"), "none") == ["Botchan", "Maihime"]
    assert read(saved(path, "q,a\nWhy?,So.\nHow?,Thus.\n"), "none", text_field="q,a") == [
        ["Why?", "So."],
        ["How?", "Thus."],
    ]


@pytest.mark.parametrize(
    ("message", "caption"),
    [
        ("IMG-20260131-WA0001.jpg (file attached)\nlook at\nmy cat", "look at\nmy cat"),
        ("\u200ereport.pdf (file attached)\nreport.pdf", ""),
        ("<Media omitted>\nmy cat", "my cat"),
        ("report.pdf • \u200e3 pages \u200edocument omitted", ""),
        ("report.pdf • 3 pages document omitted", ""),
        ("my report.pdf • \u200e1 page \u200e<attached: 00000012-my report.pdf>", ""),
        ("plan.xlsx \u200edocument omitted", ""),
        ("from example.com \u200eimage omitted", "from example.com"),
        ("見て \u200e画像は含まれていません", "見て"),
        ("a.pdf • \u200e3ページ \u200eドキュメントは含まれていません", ""),
        ("POLL:\nWhere?\nOPTION: A (1 vote)\nOPTION: B (0 votes)\n", ""),
        *((text, "") for text in ("<Video note omitted>", "<View once voice message omitted>", "sticker omitted")),
        *((text, "") for text in ("Waiting for this message", "Waiting for this message. This may take a while.")),
    ],
)
def test_whatsapps_placeholders_are_counted_and_captions_stay(tmp_path, message, caption):
    typed = ["That was omitted", "この本に画像は含まれていません", "POLL: who is in?", "see report.pdf"]
    talk = ["Bob: hi", *(f"Ann: {text}" for text in (*typed, message))]
    path = saved(tmp_path / "a.txt", "".join(f"2026/01/31 19:02 - {each}\n" for each in talk))
    assert read(path, "Ann") == [["hi", "\n".join([*typed, caption]).strip()]]
    assert read.corpus.notes.total() == 1


def test_the_notices_in_discords_csv_file_are_counted(tmp_path):
    said = ["Started a call that lasted 5 minutes.", "Pinned a message.", "Added Cy to the group."]
    rows = "".join(f"2,ann,{text}\n" for text in (*said, "https://tenor.com/view/cat-1", "Pinned a message. See?"))
    path = saved(tmp_path / "a.csv", f"AuthorID,Author,Content\n1,bob,hi\n{rows}")
    assert read(path, "ann") == [["hi", "Pinned a message. See?"]]
    assert +read.corpus.notes == {"calls": 1, "notices": 2, "stamps, pictures and files": 1}


def test_chatgpts_speech_and_names_stay_and_its_citations_go(tmp_path):
    answer = 'Sunny【12†source】【4:0†a.pdf】 in \ue200entity\ue202["city","Kyoto",0]\ue201. 【注】'
    turns = {"user": {"content_type": "audio_transcription", "text": "Weather?"}, "assistant": answer}
    mapping = {
        role: {"message": {"author": {"role": role}, "content": {"content_type": "multimodal_text", "parts": [part]}}}
        for role, part in turns.items()
    }
    mapping["assistant"]["parent"] = "user"
    path = saved(tmp_path / "a.json", json.dumps([{"mapping": mapping, "current_node": "assistant"}]))
    assert read(path, "assistant") == [["Weather?", "Sunny in Kyoto. 【注】"]]


def test_a_channel_of_slack_is_one_log_with_the_names_of_all_users(tmp_path):
    def said(user, hour, text, **more):
        return {"type": "message", "user": user, "ts": f"{1769900000 + 3600 * hour}.0001", "text": text, **more}

    files = {
        "users.json": [{"id": "U1", "real_name": "Ann"}, {"id": "U3", "profile": {"real_name": "Cy"}}],
        "channels.json": [{"id": "C"}],
        "a/2026-01-31.json": [said("U2", 0, "Launch?", thread_ts="1"), said("U2", 1, "Key?")],
        "a/2026-02-01.json": [said("U1", 2, "Ask <@U3>"), said("U1", 20, "Friday", thread_ts="1")],
        "b/2026-02-01.json": [said("U1", 2, "Elsewhere")],
    }
    archive = saved(tmp_path / "s.zip", zipped({f"s/{name}": json.dumps(each) for name, each in files.items()}))
    shutil.unpack_archive(archive, tmp_path)
    for path in (archive, tmp_path / "s", tmp_path / "s/a"):
        assert read(path, "Ann") == [["Launch?", "Friday"], ["Key?", "Ask @Cy"]]
    digest = read.corpus.digest
    saved(tmp_path / "s/users.json", json.dumps(files["users.json"][:1]))
    assert read(tmp_path / "s/a", "Ann")[1] == ["Key?", "Ask @U3"] and read.corpus.digest != digest
    as_released = SecondCorpus(find([str(tmp_path / "s/a")])[0])
    assert ["".join(text) for _, text in as_released.documents()] == ["Launch?", "Key?", "Ask <@U3>", "Friday"]


def test_other_files_are_not_taken_for_logs(tmp_path):
    assert read(saved(tmp_path / "a.csv", "author,text\nSoseki,Botchan\nOgai,Maihime\n")) == ["Botchan", "Maihime"]
    for text in ("2026/01/02 10:00:01 - INFO: up\n" * 3, "2026/01/02\n10:00\tDentist\n", "[LINE] is an app.\n"):
        assert read(saved(tmp_path / "a.txt", text)) == [text]


def test_an_export_of_chatgpt_is_the_branch_on_the_screen(tmp_path):
    def node(parent, role, text, kind="text"):
        return {
            "parent": parent,
            "message": {"author": {"role": role}, "content": {"content_type": kind, "parts": text}},
        }

    mapping = {"root": {"parent": None, "message": None}, "s": node("root", "system", [""])}
    mapping |= {"q": node("s", "user", [{"asset_pointer": "x"}, "Why?"], "multimodal_text")}
    mapping |= {"old": node("q", "assistant", ["No."]), "tool": node("q", "tool", ["results"])}
    mapping |= {"new": node("tool", "assistant", ["Because. \ue200cite\ue202turn0\ue201"])}
    files = {"conversations.json": json.dumps([{"title": "t", "mapping": mapping, "current_node": "new"}] * 2)}
    path = saved(tmp_path / "export.zip", zipped(files | {"user.json": '{"id": "u"}', "chat.html": "<p>Why?"}))
    assert read(path, "assistant") == [["Why?", "Because."]] * 2
    with pytest.raises(UserError, match=r"export.zip, conversations.json is a chat log.*user \(2\), assistant \(2\)"):
        read(path)


def test_an_export_of_slack_counts_its_speakers_over_all_days_and_keeps_threads_apart(tmp_path):
    def said(user, second, text, **more):
        return {"type": "message", "user": user, "ts": f"17000000{second}.0001", "text": text, **more}

    day = [said("A", 10, "See <https://example.com|this>", thread_ts="1"), said("A", 11, "Lunch, <@B>?")]
    day += [said("B", 12, "Seen.", thread_ts="1"), said("B", 13, "Yes.", user_profile={"real_name": "Bob"})]
    files = {"users.json": '[{"id": "A"}]', "channels.json": '[{"id": "C"}]', "a/1.json": json.dumps(day[:1])}
    path = saved(tmp_path / "slack.zip", zipped(files | {"a/2.json": json.dumps(day)}))
    assert read(path, "Bob") == [["See this", "Seen."], ["Lunch, @Bob?", "Yes."]]
    with pytest.raises(UserError, match=r"A \(3\), Bob \(2\)"):
        read(path)


def test_a_long_conversation_is_cut_into_rows_that_have_every_answer(tmp_path):
    answers = [f"answer {n}" for n in range(50)] + ["\n".join(f"more {n}" for n in range(30))]
    rows = [{"speaker": "Ann", "text": "chatter"}] * 40
    rows += [{"speaker": who, "text": text} for each in answers for who, text in (("Ann", "So?"), ("Me", each))]
    log = corpus.Corpus(find([str(saved(tmp_path / "a.json", json.dumps(rows)))])[0], speaker=("Me",))
    found = tokens.load_tokens(log, coder := tiny.byte_tokenizer(), 120)
    assert found.info["truncated"] == found.info["without_target"] == 0 and found.chats["size"].max() <= 121
    assert re.findall(r"\w+ \d+", coder.decode(found.ids[found.is_target].tolist())) == "\n".join(answers).split("\n")
    assert len(tokens.load_tokens(log, coder, 9000, apart=True).chats) == 1  # privacy protects each row by itself


def test_a_speaker_that_no_log_has_met_is_refused(pool, job, tmp_path):
    with pytest.raises(Refused, match="text.txt is no chat log of a known app"):
        pool(1).train(tmp_path, *job, "--dry-run --speaker Ann")


def test_a_run_on_an_export_masks_and_keeps_its_speaker(pool, job, text, tmp_path):
    flags = (*job, "--val-fraction 0 --seq-len 128 --max-steps 2 --data", CASES / "line_export.txt", text)
    with pytest.raises(Refused, match=r"line_export.txt is a chat log.*'自分' \(6\), '相手' \(4\)"):
        pool(2).train(tmp_path, *flags)
    pool(2).train(tmp_path, *flags, "--speaker 自分 --dry-run --show-rows 2")
    assert "stamps, pictures and files: 4; calls: 2" in pool(2).output
    assert "電話は[masked phone]ね" in pool(2).output and not re.search("090|19:", pool(2).output)
    pool(2).train(tmp_path, *flags, "--speaker 自分 --stop-after 1")
    with pytest.raises(Refused, match=r"--speaker \(自分, now none\)"):
        pool(2).train(tmp_path, *flags, "--speaker none")
    pool(2).train(tmp_path, "--eval-only")
    assert "at step 1" in pool(2).output
