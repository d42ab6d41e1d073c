"""The tokens and the prompts of training are those of use, for any tokenizer's files and any template."""

import copy
import json
import re
import sys

import numpy as np
import published
import pytest
import tiny
import transformers
from harness import CASES
from published import ENGLISH, JAPANESE, template
from tokenizers import Tokenizer

import corpus
from config import Config
from errors import UserError
from reading.fields import Chat
from reading.sources import find
from tokenizing import prompting, rows, tokens
from tokenizing import published as files
from tokenizing.dialect import Dialect
from tokenizing.markers import Thoughts, has_reasoning
from tokenizing.replies import ReplyEncoder
from tokenizing.tokenizer import add_tokens, load_tokenizer

OF_TRL = sorted(published.OF_TRL.values())
MARKER = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
TEXT = ENGLISH + JAPANESE


def said(*texts, system=None, reasons=False):
    turns = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
    turns = [
        m | {"reasoning_content": "Hmm " + m["content"].lower()} if reasons and i % 2 else m
        for i, m in enumerate(turns)
    ]
    return [{"role": "system", "content": system}] * bool(system) + turns


def replies_of(rows):
    """Each stretch of targets, with all the ids before it."""
    for ids, is_target, _ in rows:
        edges = np.flatnonzero(np.diff([False, *is_target, False]))
        yield from ((ids[:start].tolist(), ids[start:end].tolist()) for start, end in edges.reshape(-1, 2))


def faults(coder):
    """The saved template is rendered by transformers alone, as any other program would render it."""
    talk = ["Who?", "A cat.", "Name?", "Tama.", "Age?", "Two."]
    chats = [said(*talk[:2]), said(*talk), said(*talk, system="Purr."), said(*talk, reasons=True)]
    for messages in chats:
        saved = copy.copy(coder)
        if "reasoning_content" in messages[-1] and Thoughts(Dialect(saved)).off_by_default:
            prompting.switch_thinking_on(saved)
        encoder = ReplyEncoder(copy.copy(saved), 9999)
        replies = list(replies_of(encoder.rows(Chat(messages))))
        prompting.prepare_for_use(saved, (), encoder.notes, encoder.has_reasoning)
        turns = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
        for at, (before, reply) in zip(turns, replies, strict=True):
            # Some templates read `thinking`, which transformers 5.17 does not fill in by itself.
            history = [m | {"thinking": m["reasoning_content"]} if "reasoning_content" in m else m for m in messages]
            prompt = saved.apply_chat_template(history[:at], add_generation_prompt=True, tokenize=False)
            if coder.encode(prompt, add_special_tokens=False) != before:
                yield f"use has {prompt!r} and training {coder.decode(before)!r}"
            if prompt != prompting.prompt_for(Dialect(saved), Chat(messages[:at])):
                yield f"generate.py has another prompt than {prompt!r}"
            if messages[0]["content"] not in prompt:
                yield f"the first message is not in {prompt!r}"
            _, answer = encoder.thoughts.split(coder.decode(reply), encoder.thoughts.is_open(prompt))
            if encoder.endings.added.sub("", answer).strip() != messages[at]["content"]:
                yield f"a user would read {answer!r}"
            if reply[-1] not in encoder.end_ids | {coder.eos_token_id}:
                yield f"{coder.decode(reply)!r} does not stop"


@pytest.mark.skipif(not OF_TRL, reason="tests/run.sh installs TRL's templates")
@pytest.mark.parametrize("has_markers", [True, False])
@pytest.mark.parametrize("part", range(16))
@pytest.mark.long(but_every=32)
def test_with_each_of_trls_templates_every_reply_follows_its_prompt(part, has_markers):
    found = {}
    for file in OF_TRL[part::16]:
        coder = tiny.byte_tokenizer(file.read_text())
        if has_markers:
            text = Dialect(coder).ask(said("a", "b", "c", "d", reasons=True))[0]
            coder.add_tokens([marker for marker in re.findall(MARKER, text) if "think" not in marker], True)
        found[file.stem] = next(faults(coder), None)
    assert len(found) > 10 and {name: fault for name, fault in found.items() if fault} == {}


@pytest.mark.parametrize("make", [published.qwen, published.llama2, published.smollm, lambda: published.chatty("")])
@pytest.mark.parametrize("name", ["opens_thought", "chatml", "fixed_system", "strips_thought", "forgets", "dated"])
def test_the_same_holds_where_tokens_span_a_prompts_end(name, make):
    coder = make()
    coder.chat_template = template(name)
    found = [fault for fault in faults(coder) if name != "fixed_system" or "Name?" not in fault]
    assert found == []  # but after "A: ", an earlier reply keeps the tokens that the model wrote


def test_a_conversation_stays_one_row_unless_its_history_differs_from_its_prompts():
    chat = Chat(said("Who?", "A cat.", "Name?", "Tama."))
    assert len(ReplyEncoder(published.chatty(template("chatml")), 99).rows(chat)) == 1
    coder = published.chatty(template("opens_thought"))
    encoder = ReplyEncoder(coder, 99)
    assert [coder.decode(reply) for _, reply in replies_of(encoder.rows(chat))] == [
        f"\n</think>\n\n{answer}<|im_end|>" for answer in ("A cat.", "Tama.")
    ]
    assert encoder.encode(chat)[0].tolist() == encoder.rows(chat)[1][0].tolist()
    assert +encoder.notes == {
        "conversations made into a row for each reply": 2,
        "dropped: earlier replies, as targets": 1,
    }
    ((_, _, cut),) = ReplyEncoder(coder, len(encoder.rows(chat)[0][0])).rows(chat)
    assert cut


@pytest.mark.parametrize("name", ["two_speakers", "forgets", "chatml"])
def test_the_saved_template_rewrites_tools_as_training_did(name):
    coder = tiny.byte_tokenizer(template(name))
    record = json.loads((CASES / "tool_round.jsonl").read_text().splitlines()[0])
    chat, encoder = Chat(record["messages"][:-1], record["tools"]), ReplyEncoder(coder, 999)
    chat.messages[1]["content"] = ""
    expected = prompting.prompt_for(encoder.dialect, chat)
    encoder.rows(chat)
    prompting.prepare_for_use(coder, (), encoder.notes)
    assert "1.4 m" in expected and "Tools:" in expected
    assert coder.apply_chat_template(chat.messages, chat.tools, add_generation_prompt=True, tokenize=False) == expected


def test_replies_far_past_the_row_are_not_laid_out_one_by_one():
    encoder = ReplyEncoder(tiny.byte_tokenizer(template("strips_thought")), 300)
    # An exchange is 31 tokens, so nine of the hundred replies begin within the row. The tenth shows that it is full.
    assert len(encoder._parts(Chat(said(*["はい"] * 200)))) == 10


def test_a_long_thought_costs_only_its_own_reply_and_a_mention_is_no_thought():
    coder = tiny.byte_tokenizer(template("strips_thought"))
    chat = Chat(said("a", f"<think>{'x' * 300}</think>b", "c", "<think>Hm</think>d"))
    first, second = ReplyEncoder(coder, 200).rows(chat)
    assert coder.decode(second[0][second[1]]) == "Hm</think>d<|close|>" and (first[2], second[2]) == (False, True)
    assert not has_reasoning({"role": "assistant", "content": "Close it with </think> at the end."})


def test_a_conversations_rows_count_once_and_are_held_out_together(tmp_path):
    chats = [said("Hi", "Hello", *(f"{number} {turn}" for turn in range(6))) for number in range(40)]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    coder = published.chatty(template("opens_thought"))
    found = tokens.load_tokens(corpus.Corpus(find([str(tmp_path)])[0]), coder, 999)
    sides = rows.split_rows(found, None, 999, 0.2)
    train, val = (
        {n for i in range(len(side)) for n in re.findall(r"(\d+) \d", coder.decode(side[i][0]))} for side in sides
    )
    assert (found.info["documents"], len(found.chats)) == (40, 160) and 4 < len(val) < 12 and not train & val


def test_a_saved_template_for_lists_of_parts_keeps_every_message_of_the_next_run():
    parts = "{% for m in messages %}<|open|>{% for part in m.content %}{{ part.text }}{% endfor %}<|close|>{% endfor %}"
    coder = tiny.byte_tokenizer(parts)
    chat = Chat([message | {"weight": 1} for message in said("a", "b", "c", "d")])
    first = ReplyEncoder(coder, 99).spans(chat)
    prompting.prepare_for_use(coder, ())
    assert coder.chat_template != parts and ReplyEncoder(coder, 99).spans(chat) == first


def exported(tokenizer, folder, family="llama"):
    files.save(tokenizer, folder)
    transformers.AutoConfig.for_model(family).save_pretrained(folder)
    return transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("label", ["LlamaTokenizer", "GemmaTokenizer", "GPT2Tokenizer", "Qwen2Tokenizer"])
@pytest.mark.parametrize("make", [published.unigram, published.llama3, published.smollm])
def test_the_ids_are_those_of_tokenizer_json_whatever_the_label(make, label, tmp_path):
    make().save_pretrained(tmp_path)
    file = tmp_path / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"tokenizer_class": label}))
    expected = Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(TEXT).ids
    tokenizer = load_tokenizer(Config(tokenizer=str(tmp_path)))
    assert tokenizer.encode(TEXT) == exported(tokenizer, tmp_path / "out").encode(TEXT) == expected


@pytest.mark.parametrize("options", [{}, {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}])
@pytest.mark.parametrize("kind", ["unigram", "bpe"])
def test_with_only_a_tokenizer_model_they_are_those_of_sentencepiece(kind, options, tmp_path, monkeypatch):
    expected = published.sentencepiece_file(tmp_path, kind, **options).encode(TEXT)
    tokenizer = load_tokenizer(Config(tokenizer=str(tmp_path)))
    for each in (tokenizer, exported(tokenizer, tmp_path / "out")):
        assert each.encode(TEXT, add_special_tokens=False) == expected
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    with pytest.raises(UserError, match="pip install sentencepiece"):
        load_tokenizer(Config(tokenizer=str(tmp_path)))


@pytest.mark.parametrize("make", [published.qwen, published.llama3, published.llama2])
def test_added_tokens_survive_a_round_trip(make, tmp_path):
    make().save_pretrained(tmp_path)
    tokenizer, words = load_tokenizer(Config(tokenizer=str(tmp_path))), ["Café", "naïve", "猫又", "(ß)+", "Ġa"]
    add_tokens(tokenizer, words[:-1])
    text = "The Café, so naïve: 猫又(ß)+ é"
    for each in (tokenizer, exported(tokenizer, tmp_path / "out", "qwen3")):
        ids = each.encode(text, add_special_tokens=False)
        assert each.decode(ids) == text and set(each.convert_tokens_to_ids(words[:-1])) < set(ids)
    assert not files.is_misread(tokenizer, tmp_path / "out")


def test_a_family_whose_class_cannot_be_overridden_is_noticed(tmp_path):
    exported(published.llama3(), tmp_path, "qwen2")
    assert files.is_misread(published.llama3(), tmp_path)
