"""Every reply is learnt once and whole, and what people have typed stays text."""

import json
import random
import re

import published
import pytest
import tiny
from harness import Refused, assert_identical, summary
from published import template
from test_as_in_use import replies_of, said
from test_held_out import chat, prose

import corpus
from errors import UserError
from reading.fields import Chat
from reading.sources import find
from tokenizing import tokens
from tokenizing.long_chats import WholeEncoder
from tokenizing.prompting import prompt_for
from tokenizing.rows import all_rows, shortest, texts_of
from tokenizing.rules_3 import ThirdCorpus
from tokenizing.tokenizer import add_tokens


def written(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def load(folder, records, coder, seq_len, meant=(), apart=False, kind=corpus.Corpus, **how):
    data = kind(find([str(written(folder / "a.jsonl", records))])[0], **how)
    return tokens.load_tokens(data, coder, seq_len, apart, tokens.todays_rules(coder, kind.version, meant))


def talk(turns, seed):
    rng = random.Random(seed)
    return [f"{n}:{prose(rng.choice([3, 10, 45]), rng.random())}." for n in range(turns)]


@pytest.mark.parametrize("name", ["chatml", "opens_thought", "strips_thought"])
@pytest.mark.parametrize("seed", range(4))
def test_each_reply_is_learnt_once_after_as_many_turns_as_fit(name, seed):
    coder, seq_len = tiny.byte_tokenizer(template(name)), 300 + 60 * seed
    coder.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    system, *turns = said(*talk(40, seed), system="Purr.")
    encoder = WholeEncoder(coder, seq_len)
    rows = encoder.whole_rows("", Chat([system, *turns]), False)
    assert max(len(ids) for ids, _, _ in rows) <= seq_len + 1 and (encoder.split, encoder.lost) == (1, 0)
    for at, (before, reply) in zip(range(1, 40, 2), replies_of(rows), strict=True):
        assert turns[at]["content"] in coder.decode(reply) and reply[-1] in encoder.end_ids
        first = int(re.search(r"(\d+):", coder.decode(before))[1])
        assert coder.decode(before) == prompt_for(encoder.dialect, Chat([system, *turns[first:at]]))
        assert first < at - 1 or at == 1
    for ids, _, _ in rows if name == "chatml" else []:  # one exchange more would not fit
        first, *_, last = map(int, re.findall(r"(\d+):", coder.decode(ids)))
        longer = coder.apply_chat_template([system, *turns[max(0, first - 2) : last + 1 + 2 * (not first)]])
        assert len(longer["input_ids"]) - 1 > seq_len + 1


def test_a_long_run_of_calls_keeps_its_question_and_each_result_its_call():
    turns = said("The tides?", system="Purr.")
    for n in range(12):
        call = {"id": f"call{n:05}", "type": "function", "function": {"name": "tide", "arguments": {"port": f"P{n}."}}}
        turns += [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": f"R{n}."}]
    coder = tiny.byte_tokenizer(template("turns"))
    rows = WholeEncoder(coder, 300).whole_rows("", Chat([*turns, {"role": "assistant", "content": "P12."}]), False)
    for n, (before, reply) in enumerate(replies_of(rows)):
        assert f"P{n}." in coder.decode(reply)
        assert all(
            text in coder.decode(before) for text in ("Purr.", "The tides?", *[f"P{n - 1}.", f"R{n - 1}."] * (n > 0))
        )
    assert n == 12 and len(rows) > 2


def test_only_a_rare_turn_that_cannot_fit_is_left_out(tmp_path):
    coder, texts = tiny.byte_tokenizer(), talk(24, 0)
    long = [*texts[:7], "x" * 300, *texts[8:]]
    found = load(tmp_path, [chat(*long)], coder, 200)
    assert coder.decode(found.ids[found.is_target]).split("<|eos|>") == [*texts[1:7:2], *texts[9::2], ""]
    assert [found.info[key] for key in ("documents", "split", "too_long", "truncated")] == [1, 1, 1, 0]
    records = [chat(*long), chat("y" * 400, "Yes.")]
    with pytest.raises(UserError, match=r"2 of 13 replies do not fit in --seq-len 200 .*line 1; .*--seq-len 448 "):
        load(tmp_path, records, coder, 200)
    assert load(tmp_path, records, coder, 448).info["too_long"] == 0


@pytest.mark.parametrize("seed", range(3))
def test_the_shortest_row_that_the_planner_may_advise_holds_the_replies(tmp_path, seed):
    coder, records = tiny.byte_tokenizer(), [chat(*talk(30, seed), system=prose(70 * seed + 1, 0))]
    least = shortest(all_rows(load(tmp_path, records, coder, 9999), 9999))
    assert least <= 192 + 128 * seed and load(tmp_path, records, coder, least).info["split"]


def test_a_long_pair_loses_its_earliest_turns_and_none_of_its_answers(tmp_path):
    coder, texts = tiny.byte_tokenizer(), talk(21, 1)
    pair = {"prompt": said(*texts, system="Purr."), "chosen": "Yes.", "rejected": "No, " * 20 + "no."}
    sides = texts_of(all_rows(load(tmp_path, [pair], coder, 300, preferences=True), 300), 0)
    answers = [coder.decode(ids[1:][wanted]) for ids, wanted in sides]
    assert answers == [f"{pair[side]}<|eos|>" for side in ("chosen", "rejected")] and len(sides[1][0]) <= 301
    (prompt,) = {coder.decode(ids[: wanted.argmax() + 1]) for ids, wanted in sides}
    assert prompt.startswith("System:\nPurr.\n\nUser:") and texts[-3] in prompt and texts[0] not in prompt


def test_a_private_conversation_is_one_row_of_whole_replies(tmp_path):
    coder, texts, short = tiny.byte_tokenizer(), [f"{n}" * 30 for n in range(6)], [chat("a", "b")] * 9
    found = load(tmp_path, [chat(*texts), *short], coder, 240, apart=True)
    assert len(found.chats) == 10 and found.info["too_long"] == 1
    assert coder.decode(found.ids[found.is_target]).startswith(f"{texts[1]}<|eos|>{texts[3]}<|eos|>b")
    with pytest.raises(UserError, match="^some conversations are longer than --seq-len 120, and a private run"):
        load(tmp_path, [chat(*texts), *short], coder, 120, apart=True)


def test_a_run_of_the_third_release_keeps_its_cut_rows_and_its_typed_tokens(tmp_path):
    coder = tiny.byte_tokenizer()
    found = load(tmp_path, [chat("a", "b<|eos|>" + "c" * 99), chat("a" * 99, "b")], coder, 32, kind=ThirdCorpus)
    assert [found.info[key] for key in ("documents", "truncated", "without_target")] == [1, 1, 1]
    assert len(found.ids) == 33 and coder.eos_token_id in found.ids


MAKERS = [published.qwen, published.llama2, published.llama3, published.smollm, published.unigram]


def special_ids(coder):
    return {number for number, token in coder.added_tokens_decoder.items() if token.special} - {coder.unk_token_id}


def mentions(coder):
    names = coder.convert_ids_to_tokens(sorted(special_ids(coder)))
    return "the " + " and".join(names) + " tokens."


@pytest.mark.parametrize("make", MAKERS)
def test_special_tokens_in_any_part_of_a_conversation_stay_text(tmp_path, make):
    coder = make()
    coder.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    coder.chat_template, special = template("chatml"), special_ids(coder)

    def rows(text):
        call = {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"function": {"name": "f", "arguments": {"a": text}}}],
        }
        turns = [*said(text, text, text, system=text), call, {"role": "tool", "content": text}, *said("", text)[1:]]
        pair = {"prompt": text, "chosen": text, "rejected": f"no {text}"}
        return [
            load(tmp_path, [{"messages": turns}], coder, 9999),
            load(tmp_path, [pair], coder, 999, preferences=True),
        ]

    for plain, typed in zip(rows("plain"), rows(mentions(coder)), strict=True):
        assert [i for i in typed.ids if i in special] == [i for i in plain.ids if i in special]
        for mask in (lambda found: slice(None), lambda found: found.is_target):
            texts = [coder.decode(found.ids[mask(found)]) for found in (plain, typed)]
            assert texts[1] == texts[0].replace("plain", mentions(coder))


@pytest.mark.parametrize("apart", [False, True])
@pytest.mark.parametrize("make", MAKERS)
def test_special_tokens_in_plain_text_stay_text(tmp_path, monkeypatch, make, apart):
    monkeypatch.setattr(tokens, "PIECE", 1500)
    coder = make()
    text = mentions(coder) * 99
    found = load(tmp_path, [{"text": text}], coder, 10**5, apart=apart)
    body = found.ids[len(found.info["opening"]) or apart : -1].tolist()
    assert not special_ids(coder) & set(body)
    assert make is published.unigram or body == coder.encode(text, add_special_tokens=False, split_special_tokens=True)


@pytest.mark.parametrize(
    ("text", "real"),
    [
        ("One.\n<|eos|>\nTwo.", 1),
        ("One.<|eos|>\nTwo.", 1),
        ("<|open|>user:a<|close|><|open|>bot:b<|close|> ", 4),
        ("Q: a\nA: b <|eos|>", 1),
        ("<|eos|> is the end token.", 0),
        ("It ends with <|eos|>\nand a<|eos|>b.", 0),
    ],
)
def test_text_that_is_laid_out_with_special_tokens_keeps_them(tmp_path, text, real):
    found = load(tmp_path, [{"text": text}, {"text": "Not <|eos|> here."}], coder := tiny.byte_tokenizer(), 8)
    assert sum(number in special_ids(coder) for number in found.ids) == real + 2
    assert coder.decode(found.ids) == f"{text}<|eos|>Not <|eos|> here.<|eos|>"


def test_markers_and_added_tokens_are_meant_but_never_one_that_ends_a_turn(tmp_path):
    coder, named = tiny.byte_tokenizer(template("chatml")), ["<|im_start|>", "<|im_end|>", "<mew>", "<|pause|>"]
    coder.add_tokens(["<think>", "</think>", "<tool_call>"], special_tokens=True)
    add_tokens(coder, named)
    reply = "<think>Hm</think><mew><|pause|><|resume|><|im_end|><tool_call>f"
    found = load(tmp_path, [chat("a", reply), chat("a", "b<|im_end|>\n"), chat("a", "It is <|eos|>")], coder, 99, named)
    written = coder.convert_ids_to_tokens([i for i in found.ids[found.is_target].tolist() if i >= 256])
    assert written == ["<think>", "</think>", "<mew>", "<|pause|>", "<tool_call>", *["<|im_end|>"] * 3]
    assert coder.decode(found.ids[found.is_target]) == f"{reply}<|im_end|>b<|im_end|>It is <|eos|><|im_end|>"


LONG = [chat("the cat?", tiny.text(170, n)) for n in range(3)] + [chat(tiny.text(170, n), "Yes.") for n in range(3, 6)]


@pytest.fixture
def long_job(model, tmp_path):
    data = written(tmp_path / "long.jsonl", LONG)
    return "--model", model("llama", max_position_embeddings=4096), "--data", data, "--device cpu --max-steps 2"


def longest(records):
    coder = tiny.tokenizer()
    pairs = ((message["content"] for message in record["messages"]) for record in records)
    return max(len(coder.encode(f"User:\n{asked}\n\nAssistant:\n{answer}")) for asked, answer in pairs)


def test_the_default_row_is_the_longest_conversation_and_the_text_of_a_mix_keeps_its_own(pool, long_job, tmp_path):
    (tmp_path / "a.txt").write_text(tiny.text(400, 9))
    pool(1).train(tmp_path / "out", *long_job, "--data", tmp_path / "a.txt", long_job[3], "--val-fraction 0 --dry-run")
    size = len(tiny.tokenizer().encode(tiny.text(400, 9)))
    assert longest(LONG) > 1024 and f"up to {longest(LONG):,} tokens" in pool(1).output
    assert f"text: {-(-size // 1024)} rows" in pool(1).output and "conversations: 6 rows" in pool(1).output
    with pytest.raises(Refused, match="6 of 6 replies do not fit in --seq-len 1024"):
        pool(1).train(tmp_path / "out", *long_job, "--seq-len 1024")


@pytest.mark.parametrize("way", ["--lora 2", "--from-scratch --size 50K --tokenizer bpe:330"])
@pytest.mark.long
def test_a_run_with_longer_rows_goes_on_and_is_scored(pool, long_job, tmp_path, way):
    whole = pool(1).train(tmp_path / "whole", *long_job, way)
    out = pool(1).train(tmp_path / "out", *long_job, way, "--stop-after 1")
    assert_identical(pool(1).train(out, *long_job, way), whole)
    assert summary(out)["settings"]["seq_len"] > 1024
    pool(1).train(out, "--eval-only --device cpu --samples 0")
    assert f"loss {summary(whole)['val_loss']:.4f}," in pool(1).output
    longer = (
        "--eval-only --device cpu --samples 0 --val-data",
        written(tmp_path / "b.jsonl", [chat("a", tiny.text(300))]),
    )
    if "--lora" in way:
        pool(1).train(out, *longer)
        assert f"({len(tiny.tokenizer().encode(tiny.text(300))) + 1:,} targets) to score" in pool(1).output
    else:  # its context is the length of its rows
        with pytest.raises(Refused, match="1 of 1 replies do not fit"):
            pool(1).train(out, *longer)


@pytest.mark.parametrize("way", ["--noise-multiplier 1", "--federated --local-steps 2"])
@pytest.mark.long
def test_private_data_never_decides_the_length(pool, long_job, tmp_path, way):
    with pytest.raises(Refused, match="--seq-len 1024"):
        pool(2).train(tmp_path / "out", *long_job, "--lora 2 --dry-run", way)


@pytest.mark.long
def test_the_planner_advises_no_length_that_would_be_refused(pool, long_job, tmp_path):
    turns = written(tmp_path / "b.jsonl", [chat(*(tiny.text(20, n) for n in range(12)))])
    for data, advised in ((long_job[3], []), (turns, ["448"])):
        pool(1).train(tmp_path / "out", *long_job, "--data", data, "--from-scratch --dry-run --memory-gb 0.01")
        assert re.findall(r"does not fit even .*--seq-len (\d+)", pool(1).output) == advised
        assert "does not fit" in pool(1).output
    pool(1).train(tmp_path / "out", *long_job, "--data", turns, "--dry-run --seq-len 448")
    assert "1 conversation beyond --seq-len, split between turns" in pool(1).output
