"""An ordinary file reads like its clean twin, and an ambiguous one is refused with its place and a flag."""

import csv
import gzip
import io
import json
import random
import re

import pytest
from harness import CASES

import corpus
from errors import UserError
from reading import decoding, records
from reading.fields import Chat
from reading.sources import find

JAPANESE = "髙橋さんは第Ⅲ章を読んだ。\nとても面白かったそうです。\n"
WESTERN = "It’s a “naïve” café – 5 €, déjà vu.\nÜber alles: ½ mile.\n"
HELLO = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


@pytest.fixture
def read(tmp_path):
    def documents(name, content, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        documents.corpus = corpus.Corpus(find([str(tmp_path / name)])[0], **options)
        return [d.messages if isinstance(d, Chat) else "".join(d) for _, d in documents.corpus.documents()]

    return documents


def jsonl(*values):
    return "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in values)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *((JAPANESE, name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp932")),
        *((JAPANESE.replace("髙", "高").replace("Ⅲ", "三"), name) for name in ("euc_jp", "iso2022_jp")),
        (WESTERN, "cp1252"),
        ("It’s fine.\n", "cp1252"),  # also valid CP932, as "It痴"
    ],
)
def test_encodings_and_line_ends(read, text, encoding, newline):
    data = text.replace("\n", newline).encode(encoding)
    assert read("a.txt", data) == read("a.txt.gz", gzip.compress(data)) == [text]


def test_euc_jp_as_windows_writes_it(read):
    assert read("a.txt", b"\xfc\xe2" + "橋さんの".encode("euc_jp") + b"\xad\xb7") == ["髙橋さんのⅢ"]


def test_the_encoding_may_show_only_late_in_a_file(read):
    text = "plain\n" * 400_000 + JAPANESE
    assert read("a.txt", text.encode("cp932")) == [text]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("東京\n大阪\n", "cp932"),
        ("Привет, как дела", "cp1251"),
        ("今天天气很好", "gbk"),
        ("안녕하세요", "euc_kr"),
        ("Proszę pana, to jest już koniec tej długiej drogi.", "cp1250"),
        ((JAPANESE.replace("\n", "") * 20 + "\n") * 9, "utf-16-le"),
        ("\x1b[31mred" + "plain\n" * 400_000 + "Привет, мир", "utf-8"),
        ("a ~{ab~} c +AOk- \x1b[1mbold", "ascii"),
        ("plain words, " * 999 + JAPANESE[:12] + "plain words, " * 999, "cp932"),
    ],
    ids=lambda value: value[:12],
)
def test_other_languages_are_detected(read, text, encoding):
    assert read("a.txt", text.encode(encoding)) == read("a.txt", text.encode(encoding), encoding=encoding) == [text]


def test_encoding_settles_a_file_and_leaves_its_utf8_neighbours_alone(read):
    assert read("a.txt", "ｶﾀｶﾅ".encode("cp932"), encoding="shift_jis") == ["ｶﾀｶﾅ"]
    assert (
        read("a.txt", JAPANESE, encoding="cp932")
        == read("a.txt", JAPANESE.encode("utf-16"), encoding="cp932")
        == [JAPANESE]
    )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", JAPANESE.encode() + b"\xff", "line 3: bytes that are not valid utf-8.*--encoding"),
        ("a.txt", b"one\nPK\0\0\0\x01\x02", "line 2: this is not text"),
        ("a.txt", b"An English line.\n" * 39 + b"with a\0 NUL in it.\n", "line 40: this is not text"),
        ("a.txt", (CASES / "utf8_then_utf16.txt").read_bytes(), "partly UTF-8 and partly utf-16"),
        (
            "a.txt",
            "It’s what he’d said of the matter. ".encode() * 9 + b"It\x92s so.",
            "(partly UTF-8|not valid utf-8)",
        ),
        ("a.txt", (JAPANESE * 9 + "\0" + JAPANESE * 9).encode(), "line 19: this is not text"),
        ("a.txt", (JAPANESE.replace("\n", "\0\n") * 10).encode(), "zero bytes"),
        ("a.jsonl", jsonl(*101 * HELLO), "nothing tells where one conversation ends"),
        ("a.csv", "prompt,completion,label\n" + "a,b,0\n" * 100 + "a,b,2\n", "line 102: label is 2.*--text-field"),
        ("a.xlsx", "not a workbook", "as an Excel workbook"),
        ("a.jsonl", jsonl({"text": "Why?", "reply": "So."}), "line 1: 'text' stands beside 'reply'.*--text-field"),
        ("a.csv", "question,text,answer\nWhy?,An article.,So.\n", "line 2: .*--text-field PROMPT,REPLY"),
        ("a.csv", "speaker,text\nRomeo,Hi\nJuliet,Yo\n", "--speaker NAME.*--speaker none.*Romeo .1., Juliet .1."),
        ("a.jsonl", jsonl({"chosen": "Human: a", "rejected": "Human: b"}), "line 1: there is no prompt.*--text-field"),
        ("a.csv", "parent_id,role,text\n,prompter,Hi\n1,assistant,Yo\n", "line 2: .*tree"),
        ("a.jsonl", jsonl({"prompt": "a", "completion": "b", "label": False}), "labelled false"),
        ("a.txt.gz", gzip.compress(b"hello" * 99, mtime=0)[:-9], "damaged gzip"),
        ("a.jsonl", '{"text": "a"}\n{"text": oops}\n', "line 2: not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"text": "cut', "line 2: not valid JSON"),
        ("a.json", '[{"text": "a"},\n{"text": "b"}', "line 2: not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"text": "\\ud83d"}\n', "line 2: half of a surrogate"),
        ("a.jsonl", jsonl({"title": "A b", "review": "C d"}), "line 1: .*title, review.*--text-field"),
        ("a.jsonl", jsonl({"text": "A b", "content": "C d"}), "line 1: .*--text-field"),
        ("a.jsonl", jsonl({"id": 1, "prompt": "only a prompt"}), "line 1: .*--text-field"),
        ("a.jsonl", jsonl({"text": "a"}, {"story": "b c"}), "line 2: this record has no 'text'"),
        ("a.jsonl", jsonl({"text": "a"}, {"text": 5}), "line 2: 'text' holds int"),
        ("a.jsonl", jsonl({"text": "a"}, {"messages": HELLO}), "line 2 is a conversation but .*line 1 is plain"),
        ("a.jsonl", jsonl({"messages": [{"role": "narrator", "content": "x"}]}), "line 1: unknown speaker"),
        ("a.jsonl", jsonl({"messages": [{"role": "user", "content": [{"type": "image"}]}]}), "line 1: .*not text"),
        ("a.jsonl", '{"text": "a"}\n{"x": ' + "[" * 70 + "]" * 70 + "}", "line 2: nested over 64"),
        ("a.json", "[" * 200_000, "line 1: nested over 64"),
        ("a.csv", "query,reply\nWhy so?,Just so.\n", "line 2: .*--text-field PROMPT,REPLY"),
        ("a.csv", "text,label\nfine,1\none, two,1\n", "line 3: 3 cells under a header of 2"),
        ("a.csv", 'text,label\n"open,1\nmore,2\n', "line 2: broken quoting"),
        ("a.jsonl", jsonl({"question": "Six times seven?", "target": "42"}), "line 1: .*--text-field"),
        ("a.jsonl", jsonl({"title": "A title", "paragraphs": ["One.", "Two."]}), "line 1: .*--text-field"),
        ("a.csv", "source,target\nGood day,Guten Tag\n", "line 2: .*--text-field"),
        ("a.tsv", 'id\ttext\n1\t"So it began\n2\tand ended"\n', "line 2: a quote opens"),
        ("a.csv", "1,hello there\n2,general\n", "line 1: no header row"),
        ("a.csv", "Text,text\na,b\n", "line 1: two columns"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_names_its_place(read, name, content, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read(name, content)


@pytest.mark.parametrize(("name", "start"), [("a.jsonl", '{"text": "a"}\n{"text": "'), ("a.csv", 'text\n"')])
def test_a_record_over_the_limit_is_refused(read, monkeypatch, name, start):
    monkeypatch.setattr(records, "MAX_RECORD", 100_000)
    with pytest.raises(UserError, match="line 2: one record has over 100,000"):
        read(name, start + "x" * 3_000_000)


TEXTS = ["One, two; three.", 'She said "no"\u2028twice.']


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", jsonl(*({"id": f"doc-{i}", "text": text} for i, text in enumerate(TEXTS)))),
        ("a.jsonl", jsonl(*({"id": f"doc-{i}", "Review": text, "stars": "5"} for i, text in enumerate(TEXTS)))),
        ("a.jsonl", jsonl(*TEXTS)),
        ("a.json", jsonl(*({"text": text} for text in TEXTS))),
        ("a.jsonl", json.dumps([{"TEXT": text} for text in TEXTS], indent=2)),
        ("a.json", json.dumps({"version": "one", "data": [{"text": text} for text in TEXTS]})),
        ("a.csv", 'id;Text\n1;"One, two; three."\n2;"She said ""no""\u2028twice."\n'),
        ("a.csv", 'sep=;\nMy export;\n;\n TEXT ;id\n"One, two; three.";1\n\n"She said ""no""\u2028twice.";2'),
        ("a.csv", 'Text\n\nid,text\n1,"One, two; three."\nid,text\n2,"She said ""no""\u2028twice."\n'),
        ("a.csv", 'text\nOne, two; three.\n"She said ""no""\u2028twice."\n'),
        ("a.csv", ',review\n0,"One, two; three."\n1,"She said ""no""\u2028twice."\n'),
        ("a.tsv", f"label\ttext\na\t{TEXTS[0]}\nb\t{TEXTS[1]}\n"),
    ],
    ids=lambda value: value[:30],
)
def test_shapes_of_records(read, name, content):
    assert read(name, content) == TEXTS


def test_quotes_in_a_tsv_and_a_long_cell(read):
    assert read("a.tsv", 'id\ttext\n1\t"No," he said.\n2\tplain\n') == ['"No," he said.', "plain"]
    assert read("a.csv", f"id,text\n1,{'long ' * 40_000}\n") == ["long " * 40_000]


def test_what_is_left_out_is_counted(read):
    assert read("a.jsonl", '{"text": null}\n\n\n{"text": " "}\n{"text": "a"}\n{"id": 4}\n') == ["a"]
    assert +read.corpus.notes == {"blank lines": 2, "null or blank texts": 3}


def test_text_field_settles_it(read):
    table = "Question,Answer\nHi,Hello\n"
    assert read("a.csv", table, text_field="answer") == ["Hello"]
    assert read("a.csv", table, text_field="Question,Answer") == [HELLO]
    with pytest.raises(UserError, match="no field 'reply', only question, answer"):
        read("a.csv", table, text_field="reply")


@pytest.mark.parametrize(
    "record",
    [
        {"id": 1, "messages": HELLO},
        HELLO,
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "H"}, {"text": "i"}]}, HELLO[1]]},
        {"id": "x", "conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]},
        {"instruction": "Hi", "input": "", "output": "Hello"},
        {"prompt": "Hi", "completion": "Hello"},
    ],
)
def test_shapes_of_chats(read, record):
    assert read("a.jsonl", jsonl(record, record)) == read("a.json", json.dumps([record, record])) == [HELLO, HELLO]


def test_alpacas_input_and_tool_turns(read):
    (alpaca,) = read("a.json", jsonl({"system": "Be brief", "instruction": "Add", "input": "1 2", "output": 3}))
    assert [message["content"] for message in alpaca] == ["Be brief", "Add\n\n1 2", "3"]
    (pair,) = read("a.json", jsonl({"prompt": "Add", "input": "1 2", "completion": "3"}))
    assert pair == alpaca[1:]
    call = {"id": "c", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    turns = [HELLO[0], {"role": "assistant", "content": None, "tool_calls": [call]}, {"role": "tool", "content": "1"}]
    (chat,) = read("a.jsonl", jsonl({"messages": turns}))
    assert chat[1]["tool_calls"][0]["function"] == {"name": "add", "arguments": {"a": 1}} and chat[2]["role"] == "tool"


@pytest.mark.parametrize("seed", range(150))
def test_random_documents_survive_any_container(read, monkeypatch, seed):
    rng = random.Random(seed)
    encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp932", "euc_jp"])
    unicode = encoding.startswith("utf")
    if unicode:  # so that characters, CRLF and records straddle the blocks
        monkeypatch.setattr(decoding, "BLOCK", rng.choice([5, 64, 2**20]))
    bits = [*"ab ,;\t|\"'\n\\{}[]", "これは", "日本語の", "text"] + ["\u2028", "😀", "é", "\x85"] * unicode
    texts = ["あ" + "".join(rng.choices(bits, k=rng.randint(0, 30))) for _ in range(rng.randint(1, 12))]
    key = rng.choice(["text", "Text", "CONTENT"])
    rows = [dict(rng.sample([("id", i), (key, text), ("label", "x")], 3)) for i, text in enumerate(texts)]
    suffix = rng.choice(["jsonl", "json", "csv", "tsv"])
    if "json" in suffix:
        content = (
            jsonl(*rows) if suffix == "jsonl" else json.dumps(rows, ensure_ascii=False, indent=rng.choice([None, 1]))
        )
    else:
        file = io.StringIO()
        file.write(rng.choice(["", "A title\n\n"]))
        table = csv.DictWriter(file, rows[0], delimiter=rng.choice(",;\t"), lineterminator="\n")
        table.writeheader()
        table.writerows(rows)
        content = file.getvalue()
    data = content.replace("\n", rng.choice(["\n", "\r\n", "\r"])).encode(encoding)
    file = (f"a.{suffix}.gz", gzip.compress(data)) if rng.random() < 0.3 else (f"a.{suffix}", data)
    if seed == 94:  # EUC-JP with hiragana and no kanji, which chardet never names: it must be asked for, not misread
        with pytest.raises(UserError, match="line 2: .*--encoding"):
            read(*file)
    assert read(*file, encoding=encoding if seed == 94 else None) == texts


@pytest.mark.parametrize("seed", range(150))
def test_damaged_files_are_read_or_refused_but_never_crash(read, seed):
    rng = random.Random(seed)
    name, content = rng.choice(
        [
            ("a.jsonl", jsonl({"messages": HELLO}, {"prompt": "あ", "completion": "b"})),
            ("a.csv", 'id,text\n1,"あ, b"\n2,c\n'),
        ]
    )
    data = bytearray(content.encode())
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data))
        data[at : at + rng.randint(0, 6)] = rng.choice([b"", b"\xff", b'"', b"[", b"null", b"\n", b"1", b"{}", b","])
    try:
        assert "\ufffd" not in str(read(name, bytes(data)))
    except UserError as error:
        assert name in str(error)


def test_folders_and_globs_list_what_they_skip(tmp_path):
    for name in ("b.txt", "a.md", "sub/c.TXT.gz", "photo.png", ".hidden.txt", "run/run.json", "run/metrics.jsonl"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("x")
    (tmp_path / "empty.txt").touch()
    (tmp_path / "sub" / "loop").symlink_to(tmp_path)

    def listed(*names):
        sources, skipped = find([str(tmp_path / name) for name in names])
        return [[path.removeprefix(f"{tmp_path}/") for path in paths] for paths in ([s.name for s in sources], skipped)]

    assert listed("", "b.txt") == [
        ["a.md", "b.txt", "sub/c.TXT.gz"],
        [".hidden.txt", "empty.txt", "photo.png", "run/metrics.jsonl", "run/run.json", "sub/loop"],
    ]
    assert listed("a.md", "[br]*") == [["a.md", "b.txt"], ["run/metrics.jsonl", "run/run.json"]]
    assert listed("*.txt") == [["b.txt"], ["empty.txt"]]


def test_parquet_may_unpack_to_only_so_much(read, tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(decoding, "ANY_SIZE", 2**20)
    prose = [random.Random(seed).randbytes(2**12).hex() for seed in range(300)]
    for name, texts in (("prose", prose), ("bomb", ["a" * 2**14] * 999)):
        datasets.Dataset.from_dict({"text": texts}).to_parquet(tmp_path / name)
    assert read("a.parquet", (tmp_path / "prose").read_bytes()) == prose
    with pytest.raises(UserError, match="b.parquet unpacks to over 200 times its size.*JSON Lines"):
        read("b.parquet", (tmp_path / "bomb").read_bytes())


def test_parquet_and_hub_names_go_through_datasets(read, tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_dict({"id": ["x", "y"], "text": TEXTS})
    rows.to_parquet(tmp_path / "made")
    assert read("a.parquet", (tmp_path / "made").read_bytes()) == TEXTS
    with pytest.raises(UserError, match="cannot read .*b.parquet"):
        read("b.parquet", "not Parquet")
    # The library takes a local repository by the same kind of name as one on the Hub.
    (tmp_path / "owner" / "name").mkdir(parents=True)
    rows.to_parquet(tmp_path / "owner" / "name" / "train.parquet")
    monkeypatch.chdir(tmp_path)
    hub = corpus.Corpus(find(["hf:owner/name"])[0])
    assert ["".join(document) for _, document in hub.documents()] == TEXTS and hub.digest
    with pytest.raises(UserError, match="nobody/nothing is neither a file nor a Hub data set"):
        list(corpus.Corpus(find(["nobody/nothing"])[0]).documents())


def test_the_demo_text_repeats_no_paragraph():
    paragraphs = [" ".join(part.split()) for part in re.split(r"\n\s*\n", corpus.demo_text())]
    assert len(paragraphs) == len(set(paragraphs)) > 1000


def said(documents):
    return [
        [(m["role"][0], m["content"], *(["context"] if m.get("weight") == 0 else [])) for m in d] for d in documents
    ]


HI = [("u", "Hi"), ("a", "Hello")]
NO = [HELLO[0], {"role": "assistant", "content": "No"}]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.jsonl", jsonl({"prompt": "Hi", "chosen": "Hello", "rejected": "No"}), [HI]),
        ("a.csv", "question,chosen,rejected\nHi,Hello,No\n", [HI]),
        ("a.jsonl", jsonl({"chosen": HELLO, "rejected": NO}), [[("u", "Hi", "context"), HI[1]]]),
        (
            "a.jsonl",
            jsonl({"prompt": "Hi", "chosen": HELLO, "rejected": NO, "messages": NO}),
            [[("u", "Hi", "context"), HI[1]]],
        ),
        (
            "a.jsonl",
            jsonl({"prompt": HELLO[:1], "chosen": HELLO[1:], "rejected": NO[1:]}),
            [[("u", "Hi", "context"), HI[1]]],
        ),
        ("a.csv", "prompt,completion,label\nHi,No,FALSE\nHi,Hello,TRUE\n", [HI]),
        ("a.jsonl", jsonl({"messages": NO, "kto_tag": False}, {"messages": HELLO, "kto_tag": True}), [HI]),
        ("a.csv", "prompt,completion,label\nHi,Hello,0\nHi,Hello,2\n", [HI, HI]),  # categories
        ("a.csv", "id,role,text\n1,ｕｓｅｒ,Hi\n1,Assistant:,Hello\n", [HI]),
        ("a.csv", "prompt,completion,label\nHi,No,0.0\nHi,No,-1\nHi,Hello,1.0\n", [HI]),
        ("a.csv", "instruction,output,label\nHi,Hello,0\nHi,Hello,1\n", [HI, HI]),
        (
            "a.jsonl",
            jsonl({"instruction": "Hi", "output": "Hello", "text": "Hello", "chosen": None, "rejected": None}),
            [HI],
        ),
        ("a.jsonl", jsonl({"input": "Hi", "output": "Hello", "text": "# Hi # Hello"}), [HI]),
        (
            "a.jsonl",
            jsonl({"instruction": "Sum", "output": "x", "text": "Summer"}),
            [[("u", "Sum\n\nSummer"), ("a", "x")]],
        ),
        (
            "a.jsonl",
            jsonl({"prompt": "Hi", "messages": [*NO, NO[0]], "chosen": "Hello", "rejected": "No"}),
            [[(*turn, "context") for turn in (HI[0], ("a", "No"), HI[0])] + HI[1:]],
        ),
        (
            "a.csv",
            "ticket_id,role,text,train\n1,user,Hi,\n2,user,Hi,\n1,bot,Hello,true\n2,bot,No,false\n",
            [HI, [HI[0], ("a", "No", "context")]],
        ),
        ("a.csv", "本文,回答\nHi,Hello\n", [HI]),
        ("a.jsonl", jsonl({"instruction": "Hi", "output": "Hello", "text": "### Hi ### Hello"}), [HI]),
        (
            "a.csv",
            "chat_id,role,text\n1,user,Hi\n2,user,Hi\n2,assistant,No\n1,assistant,Hello\n",
            [HI, [HI[0], ("a", "No")]],
        ),
        ("a.csv", "id,turn,from,value\n7,2,gpt,Hello\n7,1,human,Hi\n", [HI]),
        ("a.jsonl", jsonl(*2 * [{"role": "system", "content": "S"}, *HELLO]), 2 * [[("s", "S"), *HI]]),
        ("a.jsonl", jsonl({"messages": [{"role": "narrator", "content": "N"}, *HELLO]}), [[("n", "N"), *HI]]),
        ("a.jsonl", jsonl({"messages": [HELLO[0], HELLO[1] | {"train": False}]}), [[HI[0], ("a", "Hello", "context")]]),
    ],
    ids=lambda value: str(value)[:40],
)
def test_published_shapes_of_chats(read, name, content, expected):
    assert said(read(name, content)) == expected


def test_a_label_drops_no_plain_text_and_unused_fields_are_named(read):
    assert read("a.csv", "title,text,label,note\nT,good,true,\nT,bad,false,\n") == ["good", "bad"]
    assert read.corpus.unused == {"title", "label"} and not +read.corpus.notes
    assert read("a.csv", "speaker,text\nRomeo,Hi\n", text_field="text") == ["Hi"]


@pytest.mark.parametrize("header", ["id, text", "id,text"])
def test_a_space_after_each_comma_is_not_text(read, header):
    assert read("a.csv", f'{header}\n1, "Hello, world"\n2, Bye\n') == ["Hello, world", "Bye"]
    assert read("a.csv", "id,text\n1,  indented\n2,not\n") == ["  indented", "not"]


@pytest.mark.long
def test_a_wrapped_list_may_be_larger_than_a_record(read, monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORD", 1000)
    texts = [f"text {number}" for number in range(200_000)]
    whole = {"version": 1, "tags": [], "data": [{"text": text} for text in texts], "end": {"a": 1}}
    assert read("a.json", json.dumps(whole, indent=1)) == texts
    with pytest.raises(UserError, match="one record has over 1,000"):
        read("a.json", json.dumps({"messages": 99 * HELLO}))


def test_a_workbook_reads_like_its_tables(read):
    book, file = pytest.importorskip("openpyxl").Workbook(), io.BytesIO()
    for row in (
        ["My notes"],
        [],
        ["ID", "Prompt", "Completion", "label"],
        [1, "Hi", "Hello", True],
        [2, "Hi", "No", False],
    ):
        book.active.append(row)
    book.create_sheet("empty")
    second = book.create_sheet("二")
    for row in (["prompt", "completion", "note"], ['a, "b";\n猫', 42]):
        second.append(row)
    book.save(file)
    assert said(read("a.xlsx", file.getvalue())) == [HI, [("u", 'a, "b";\n猫'), ("a", "42")]]


@pytest.mark.parametrize("key", ["parameters", "args"])
def test_a_calls_arguments_under_their_other_names(read, key):
    call = {"name": "f", key: {"city": "Oslo"}}
    for turn in ({"from": "function_call", "value": json.dumps(call)}, {"role": "assistant", "tool_calls": [call]}):
        ((_, reply),) = read("a.jsonl", jsonl({"messages": [HELLO[0], turn]}))
        assert reply["tool_calls"][0]["function"] == {"name": "f", "arguments": {"city": "Oslo"}}


def test_a_second_system_prompt_is_named_as_not_used(read):
    read("a.jsonl", jsonl({"system": "One", "messages": [{"role": "system", "content": "Two"}, *HELLO]}))
    assert read.corpus.unused == {"system (the messages have their own)"}
