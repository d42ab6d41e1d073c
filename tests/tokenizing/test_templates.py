"""Every token that the model must write is a target, and no other, whatever the template's habits."""

import json
import re
import shutil
from datetime import datetime
from unittest import mock

import numpy as np
import pytest
import reference
import tiny
import transformers
from harness import CASES, ROOT, Refused, column, python

import corpus
import generate
from planning.banner import stretches
from reading.fields import Chat
from reading.sources import find
from tokenizing import template, tokens
from tokenizing.chat import ChatEncoder
from tokenizing.rows import TextRows, all_rows

TOOLS = "<the tools>"
CALL = '{"name": "tide", "arguments": {"port": "Kobe"}}'
U, A, C = "<|open|>user:", "<|open|>assistant:", "<|close|>"
HIGH = f"{A}[[It is high.{C}]]"


def source(name):
    return (CASES / "templates" / f"{name}.jinja").read_text()


def shown(coder, ids, wanted):
    text = "".join(f"[[{text}]]" if is_target else text for is_target, text in stretches(coder, ids, wanted))
    return re.sub(r'(Tools: |tools:)\[\{"type": "function".*?\]\}\}\}\]', TOOLS, text)


def rows_of(coder, file, seq_len=999):
    found = tokens.load_tokens(corpus.Corpus(find([str(file)])[0]), coder, seq_len)
    rows = all_rows(found, seq_len)
    return [shown(coder, *rows[number]) for number in range(len(rows))], found.info


@pytest.mark.parametrize(
    ("name", "file", "expected"),
    [
        ("channels", "tool_round", f"<|open|>system:{TOOLS}<|pause|>{U}Tide at Kobe?<|pause|><|open|>bot[[ asks:{CALL}<|eos|>]]<|open|>tool:1.4 m<|pause|><|open|>bot[[ says:It is high.<|eos|>]]"),
        ("channels", "thinking_key", f"{U}Tide?<|pause|><|open|>bot[[ notes:See the table.<|pause|><|open|>bot says:High.<|eos|>]]"),
        ("channels", "think_tags", f"{U}Six eggs, two break. Left?<|pause|><|open|>bot[[ notes:Six less two is four.<|pause|><|open|>bot says:Four.<|eos|>]]"),
        ("string_arguments", "tool_round", f'<|open|>system:{TOOLS}{C}{U}Tide at Kobe?{C}{A}[[tide {{"port": "Kobe"}}{C}]]<|open|>tool:1.4 m{C}{HIGH}'),
        ("two_speakers", "tool_round", f"{U}{TOOLS}\\n\\nTide at Kobe?{C}{A}[[{CALL}{C}]]{U}1.4 m{C}{HIGH}"),
        ("wrapped_tools", "bare_tools", f"<|open|>tool tide{C}{U}Tide at Kobe?{C}{A}[[Which day?{C}]]"),
        ("strips_thought", "think_tags", f"{U}Six eggs, two break. Left?{C}{A}<think>[[Six less two is four.</think>Four.{C}]]"),
        ("strips_thought", "thinking_key", f"{U}Tide?{C}{A}<think>[[\\nSee the table.\\n</think>\\n\\nHigh.{C}]]"),
        ("strips_thought", "tool_round", f'<|open|>system:{TOOLS}{C}{U}Tide at Kobe?{C}{A}<think>[[\\n</think>\\n\\n[{{"id": "call00001", "type": "function", "function": {CALL}}}]{C}]]'),
        ("forgets", "system", f"{U}Answer in French. Good morning{C}{A}[[Bonjour{C}]]"),
        ("forgets", "tool_round", f"{U}{TOOLS} Tide at Kobe?{C}{A}[[{CALL}{C}]]{U}1.4 m{C}{HIGH}"),
        ("inline_result", "tool_round", f"<|open|>system:{TOOLS}{C}{U}Tide at Kobe?{C}{A}[[{CALL}<|result|>]]"),
        ("turns", "sharegpt_call", f"{U}Tide at Kobe?{C}{A}[[<call>{CALL}</call>{C}]]<|open|>tool:1.4 m{C}{HIGH}"),
        ("turns", "value_parts", f"{U}Tide?{C}{A}[[High.{C}]]"),
        ("turns", "kto", f"{U}Two and two?{C}{A}[[Four.{C}]]"),
        ("turns", "dpo", f"{U}Hello{C}{A}Hi.{C}{U}Two and two?{C}{A}[[Four.{C}]]"),
        ("turns", "question_and_answer_ja", f"{U}1番の港はどこにありますか。{C}{A}[[瀬戸内海の東にあります。{C}]]"),
        ("turns", "article_in_text", f"{U}sum up\\n\\nTHE ARTICLE{C}{A}[[short{C}]]"),
        ("turns", "message_rows", f"{U}hi{C}{A}[[yo{C}]]"),
    ],
    ids=lambda value: value if len(value) < 30 else "",
)  # fmt: skip
def test_each_habit_with_its_data(name, file, expected):
    rows, info = rows_of(tiny.byte_tokenizer(source(name)), *CASES.glob(f"{file}.*"))
    assert rows[0] == expected and not [note for note in info["template"] if note.startswith("dropped")]


def test_an_answer_after_a_result_follows_the_prompt_that_it_gets_in_use():
    rows, _ = rows_of(tiny.byte_tokenizer(source("inline_result")), CASES / "tool_round.jsonl")
    assert rows[1].endswith(f"{A}{CALL}<|result|>1.4 m<|resume|>{HIGH}")
    rows, _ = rows_of(tiny.byte_tokenizer(source("strips_thought")), CASES / "tool_round.jsonl")
    assert rows[1].endswith(f"<|open|>tool:1.4 m{C}{A}<think>[[\\n</think>\\n\\nIt is high.{C}]]")


def test_parquets_null_padding_is_not_trained():
    pytest.importorskip("datasets")
    padded, plain = (
        rows_of(tiny.byte_tokenizer(source("turns")), CASES / f"two_tools.{kind}")[0] for kind in ("parquet", "jsonl")
    )
    assert padded == plain and "null" not in "".join(plain)


def lay_out(jinja, *messages):
    coder = tiny.byte_tokenizer(jinja)
    encoder = ChatEncoder(coder, 999)
    turns = [turn if isinstance(turn, dict) else {"role": turn[0], "content": turn[1]} for turn in messages]
    ids, is_target, _ = encoder.encode(Chat(turns))
    return shown(coder, ids, is_target[1:]), +encoder.notes, coder.convert_ids_to_tokens(sorted(encoder.end_ids))


def calls(*ports, **more):
    each = [{"id": f"id-{port}", "function": {"name": "tide", "arguments": {"port": port}}} for port in ports]
    return {"role": "assistant", "content": "", "tool_calls": each} | more


def result(port, text):
    return {"role": "tool", "content": text, "tool_call_id": f"id-{port}"}


TALK = [("user", "a"), ("assistant", "b"), ("user", "c"), ("assistant", "d")]
LOOP = "{%% for m in messages %%}%s{%% endfor %%}{%% if add_generation_prompt %%}%s{%% endif %%}"


@pytest.mark.parametrize(
    ("turn", "prompt", "expected", "stops"),
    [
        # The next speaker's token ends a turn, as in GLM.
        ("{{ '<|open|>' if m.role == 'user' else '<|resume|>' }}{{ m.content }}", "<|resume|>", "<|open|>a<|resume|>[[b<|open|>]]c<|resume|>[[d<|eos|>]]", ["<|eos|>", "<|open|>"]),
        # Two tokens end it, as in Command R7B.
        ("<|open|>{{ m.content }}{{ '<|pause|>' if m.role == 'assistant' }}<|close|>", "<|open|>", f"<|open|>a{C}<|open|>[[b<|pause|>{C}]]<|open|>c{C}<|open|>[[d<|pause|>{C}]]", [C]),
        # The tokenizer has no token for the template's end.
        ("<u>{{ m.content }}</u>", "<u>", "<u>a</u><u>[[b</u>]]<u>c</u><u>[[d</u><|eos|>]]", ["<|eos|>"]),
        # The question is laid out otherwise while it is the last.
        ("<|open|>{{ m.content }}{{ ' /think' if loop.last and m.role == 'user' }}<|close|>", "<|open|>", f"<|open|>a{C}<|open|>[[b{C}]]<|open|>c{C}<|open|>[[d{C}]]", [C]),
        # It looks at the text, so the marks mislead it.
        ("<|open|>{{ 'Q ' if m.content == 'c' }}{{ m.content }}<|close|>", "<|open|>", f"<|open|>a{C}<|open|>[[b{C}]]<|open|>Q c{C}<|open|>[[d{C}]]", [C]),
        # It reads only lists of parts.
        ("<|open|>{% for part in m.content %}{{ part.text }}{% endfor %}<|close|>", "<|open|>", f"<|open|>a{C}<|open|>[[b{C}]]<|open|>c{C}<|open|>[[d{C}]]", [C]),
    ],
    ids=range(6),
)  # fmt: skip
def test_other_ways_to_lay_out_a_turn(turn, prompt, expected, stops):
    assert lay_out(LOOP % (turn, prompt), *TALK) == (expected, {}, stops)


def test_parallel_calls_go_one_by_one_where_the_template_shows_one():
    row, notes, _ = lay_out(
        source("inline_result"), TALK[0], calls("A", "B"), result("B", "2"), result("A", "1"), TALK[1]
    )
    first, second = (CALL.replace("Kobe", port) for port in "AB")
    assert row == f"{U}a{C}{A}[[{first}<|result|>]]1<|resume|>[[{second}<|result|>]]2<|resume|>[[b{C}]]"
    assert notes == {"parallel calls made one after another": 2}


def test_an_empty_result_and_ids_that_the_template_refuses():
    check = "{% for c in m.tool_calls or [] if c.id | length != 9 %}{{ raise_exception('id') }}{% endfor %}"
    strict = source("turns").replace("<|open|>{{ m.role }}", check + "<|open|>{{ m.role }}")
    row, _, _ = lay_out(strict, TALK[0], calls("Kobe"), result("Kobe", ""), calls("Kobe"))
    assert row == f"{U}a{C}{A}[[<call>{CALL}</call>{C}]]<|open|>tool:{C}{A}[[<call>{CALL}</call>{C}]]"


def test_what_cannot_be_got_in_is_counted():
    earlier = {"role": "assistant", "content": "b", "reasoning": "hm", "mood": "calm"}
    _, notes, _ = lay_out(source("channels"), TALK[0], earlier, TALK[2], calls("A", content="Let me see."))
    assert notes == {
        "dropped: reasoning in earlier turns": 1,
        "dropped: texts beside a call": 1,
        "dropped: values of 'mood'": 1,
    }
    assert lay_out(source("forgets"), ("narrator", "n"), *TALK)[1] == {
        "dropped: narrator messages": 1,
        "messages of the unknown speaker 'narrator' taken as context": 1,
    }


def test_the_messages_rendered_grow_with_the_turns_and_not_with_their_square():
    def rendered(turns):
        encoder = ChatEncoder(tiny.byte_tokenizer(source("turns")), 10**6)
        messages = [{"role": role, "content": text} for role, text in TALK[:2]]
        messages += [calls("A"), result("A", "1")] * turns + messages * turns
        with mock.patch.object(template, "render", wraps=template.render) as render:
            assert len(encoder.spans(Chat(messages))[1]) == 2 * turns + 1
        return sum(len(call.args[1].messages) for call in render.call_args_list)

    assert rendered(200) < 10.5 * rendered(20)


def test_a_templates_date_is_the_same_on_every_day():
    class Tomorrow(datetime):
        now = classmethod(lambda cls: cls(2031, 5, 6))

    with mock.patch("transformers.utils.chat_template_utils.datetime", Tomorrow):
        assert lay_out(source("dated"), *TALK[:2])[0] == f"<|open|>date:2026-01-01{C}{U}a{C}{A}[[b{C}]]"
        assert lay_out("{{ strftime_now('%d %b %Y') }}" + source("turns"), *TALK[:2])[0].startswith("01 Jan 2026")


def test_bos_opens_every_document_every_row_and_a_base_models_chat(tmp_path):
    for name, text in (("a", "abcdefg"), ("b", "hi")):
        (tmp_path / f"{name}.txt").write_text(text)
    assert rows_of(tiny.byte_tokenizer(adds_bos=True), tmp_path, 6)[0] == [
        *("<|bos|>[[abcde]]", "<|bos|>e[[fg<|eos|>]]<|bos|>[[h]]", "<|bos|>h[[i<|eos|>]]")
    ]
    assert rows_of(tiny.byte_tokenizer(), tmp_path, 6)[0] == ["a[[bcdefg]]", "g[[<|eos|>hi<|eos|>]]"]
    coder = tiny.byte_tokenizer(adds_bos=True)
    assert (
        rows_of(coder, CASES / "plain_chat.jsonl")[0][0]
        == "<|bos|>User:\\nIs gate 0 open?\\n\\nAssistant:\\n[[Yes.<|eos|>]]"
    )
    assert coder.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False).startswith("<|bos|>User")
    apart = tokens.load_tokens(corpus.Corpus(find([str(tmp_path)])[0]), coder, 9, apart=True)
    assert shown(coder, *all_rows(apart, 9)[1]) == "<|bos|>[[hi<|eos|>]]"


@pytest.mark.parametrize("seq_len", [1, 2, 3, 7])
def test_with_bos_each_token_is_still_a_target_once(seq_len):
    stream = np.array([9, 1, 2, 0, 9, 3, 0, 9, 4, 5, 6, 7, 8, 0])
    rows = TextRows(stream, seq_len, [9], end=0)
    every = [rows[number] for number in range(len(rows))]
    assert np.concatenate([ids[1:][wanted] for ids, wanted in every]).tolist() == stream[stream != 9].tolist()
    assert [wanted.sum() for _, wanted in every] == rows.targets.tolist() and max(len(w) for _, w in every) <= seq_len


@pytest.fixture
def byte_model(model, tmp_path):
    def make(name=None, adds_bos=False):
        folder = tmp_path / f"model-{name}"
        shutil.copytree(model("llama", hidden_size=64, bos_token_id=256, eos_token_id=257), folder)
        tiny.byte_tokenizer(name and source(name), adds_bos).save_pretrained(folder)
        return folder

    return make


def test_training_with_bos_matches_the_reference_and_generate_writes_it(pool, byte_model, tmp_path, monkeypatch):
    folder, story = byte_model(adds_bos=True), CASES / "story.txt"
    flags = "--seq-len 64 --val-fraction 0 --max-steps 3 --batch-size 5 --lr 1e-3 --warmup-steps 1"
    out = pool(2).train(tmp_path / "out", "--model", folder, "--data", story, flags)
    first, *later = reference.cut(reference.stream(folder, story), 63)
    rows = [first, *(([256, *inputs], [-100, *labels]) for inputs, labels in later)]
    assert first[0][0] == 256
    assert column(out, "loss") == pytest.approx(reference.train(folder, rows, 5, 3, 1e-3, 1)[1], rel=1e-5)
    for prompt in ("The", "long " * 99):
        monkeypatch.setattr("sys.argv", ["generate.py", str(out), "--prompt", prompt])
        with (
            mock.patch.object(transformers.LlamaForCausalLM, "__call__", side_effect=KeyError) as asked,
            pytest.raises(KeyError),
        ):
            generate.main()
        assert (
            asked.call_args.kwargs["input_ids"][0].tolist().count(256) == 1
            and asked.call_args.kwargs["input_ids"][0, 0] == 256
        )


def test_the_export_writes_its_notes_and_then_its_answer(pool, start, byte_model, tmp_path):
    flags = "--val-fraction 0 --max-steps 120 --lr 1e-2"
    out = pool(1).train(
        tmp_path / "out", "--model", byte_model("channels"), "--data", CASES / "notes_and_two_turns.jsonl", flags
    )
    assert transformers.GenerationConfig.from_pretrained(out / "model").eos_token_id == [257]
    said = start(python(ROOT / "generate.py", out, "--prompt Tide? --temperature 0 --device cpu")).succeed()
    assert said == f"loaded step 120 from {out / 'model'}\nSee the table.\n\nHigh.\n"


def test_show_rows_and_the_banner_with_another_template(pool, byte_model, tmp_path):
    folder = byte_model()
    (folder / "model.safetensors").unlink()
    turns = [
        {"role": "assistant", "content": "b", "thinking": "hm"},
        {"role": "user", "content": "c\x1b[2J", "mood": 1},
    ]
    records = [{"id": n, "messages": [{"role": "user", "content": f"{n}　猫"}, *turns, turns[0]]} for n in range(30)]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    (tmp_path / "windows.jinja").write_bytes(source("channels").replace("\n", "\r\n").encode("utf-8-sig"))
    flags = ("--model", folder, "--data", tmp_path / "a.jsonl", "--val-fraction 0.5 --show-rows 3 --chat-template")
    thought = "[[ notes:hm<|pause|><|open|>bot says:b<|eos|>]]"
    for name in (tmp_path / "windows.jinja", byte_model("channels")):
        pool(2).train(tmp_path / "out", *flags, name)
        assert re.findall(r"(?m)^row \d+ +(.*)", pool(2).output) == [
            f"{U}0　猫<|pause|><|open|>bot{thought}",
            f"{U}0　猫<|pause|><|open|>bot says:b<|pause|>{U}c\\x1b[2J<|pause|><|open|>bot{thought}",
            f"{U}1　猫<|pause|><|open|>bot{thought}",
        ]
    assert not (tmp_path / "out").exists() and "not used   the fields id; --text-field" in pool(2).output
    assert re.search("rewritten .*conversations made into a row for each reply: 30", pool(2).output)
    assert re.search("dropped .*values of 'mood': 30; another --chat-template", pool(2).output)
    (tmp_path / "bad.jinja").write_text("{% for m in messages %}")
    for name, message in (
        (tmp_path / "bad.jinja", "fails on a plain"),
        (folder, "has no chat template"),
        ("a.jinja", "cannot read"),
    ):
        with pytest.raises(Refused, match=message):
            pool(1).train(tmp_path / "out", *flags, name)


def test_tokens_that_are_only_mentioned_end_nothing():
    said = "Write </think> first."
    assert f"[[ says:{said}<|eos|>]]" in lay_out(source("channels"), TALK[0], ("assistant", said))[0]
    assert f"[[<call>{CALL.replace('Kobe', C)}</call>{C}]]" in lay_out(source("turns"), TALK[0], calls(C), *TALK[2:])[0]


def test_a_call_with_no_result_after_it_is_whole():
    assert f"{A}[[{CALL}]]{U}c" in lay_out(source("inline_result"), TALK[0], calls("Kobe"), *TALK[2:])[0]


def test_turns_far_past_the_row_are_not_rendered():
    encoder, turns = ChatEncoder(tiny.byte_tokenizer(source("turns")), 50), [{"role": r, "content": t} for r, t in TALK]
    with mock.patch.object(template, "render", wraps=template.render) as render:
        ids, is_target, cut = encoder.encode(Chat(turns * 1000))
    assert max(len(call.args[1].messages) for call in render.call_args_list) < 60 and cut
    assert [ids.tolist(), is_target.tolist()] == [each.tolist() for each in encoder.encode(Chat(turns * 3))[:2]]
