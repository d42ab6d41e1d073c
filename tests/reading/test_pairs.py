"""Every published shape of a preference pair gives the same two conversations."""

import csv
import json

import pytest
import tiny

import corpus
from errors import UserError
from reading.sources import find
from tokenizing import tokens


def user(text):
    return {"role": "user", "content": text}


def bot(text):
    return {"role": "assistant", "content": text}


def read(path, *records, **options):
    if records:
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return corpus.Corpus(find([str(path)])[0], preferences=True, **options)


def sides(source):
    """Each message's speaker and text, and whether it is learnt."""
    return [
        [(m["role"], m["content"].strip(), m["role"] == "assistant" and m.get("weight") != 0) for m in side.messages]
        for _, chat in source.documents()
        for side in (chat, chat.rejected)
    ]


ONE = {"prompt": "The sky is", "chosen": "blue.", "rejected": "black."}
BEFORE = [user("Hi"), bot("Hello"), user("The sky is")]
SHAREGPT = [
    {"from": "human", "value": "Hi"},
    {"from": "gpt", "value": "Hello"},
    {"from": "human", "value": "The sky is"},
]
HH = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: The sky is\n\nAssistant: "


def wanted(*earlier):
    return [[*earlier, ("user", "The sky is", False), ("assistant", text, True)] for text in ("blue.", "black.")]


@pytest.mark.parametrize(
    "record",
    [
        ONE,
        {"chosen": "The sky is blue.", "rejected": "The sky is black."},
        {"prompt": [user("The sky is")], "chosen": [bot("blue.")], "rejected": [bot("black.")]},
        ONE | {"chosen": [user("The sky is"), bot("blue.")], "rejected": [user("The sky is"), bot("black.")]},
        {"instruction": "The sky is", "input": "", "chosen": "blue.", "rejected": "black."},
        {"instruction": "The sky is", "input": "", "output": ["blue.", "black."]},
        {"system": "", "Question": "The sky is", "Chosen": "blue.", "Rejected": "black."},
    ],
)
def test_one_turn(tmp_path, record):
    assert sides(read(tmp_path / "a.jsonl", record)) == wanted()


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": BEFORE, "chosen": [bot("blue.")], "rejected": [bot("black.")]},
        {"chosen": [*BEFORE, bot("blue.")], "rejected": [*BEFORE, bot("black.")]},
        {"conversations": SHAREGPT} | {side: {"from": "gpt", "value": ONE[side]} for side in ("chosen", "rejected")},
        {"messages": BEFORE, "chosen": bot("blue."), "rejected": bot("black.")},
        {"instruction": "The sky is", "history": [["Hi", "Hello"]], "chosen": "blue.", "rejected": "black."},
        {"chosen": HH + "blue.", "rejected": HH + "black."},
    ],
)
def test_earlier_turns_are_only_context(tmp_path, record):
    assert sides(read(tmp_path / "a.jsonl", record)) == wanted(("user", "Hi", False), ("assistant", "Hello", False))


def test_a_table_with_names_of_its_own(tmp_path):
    with open(tmp_path / "a.csv", "w", newline="") as file:
        csv.writer(file, delimiter=";").writerows([["Ask", "Good", "Bad"], ONE.values()])
    assert sides(read(tmp_path / "a.csv", text_field="ask,good,bad")) == wanted()


def test_pairs_that_say_nothing_are_counted(tmp_path):
    apart = {"chosen": [user("a"), bot("b")], "rejected": [user("c"), bot("d")]}
    late = {"prompt": "a", "chosen": tiny.text(20) + "b", "rejected": tiny.text(20) + "c"}
    source = read(tmp_path / "a.jsonl", ONE, ONE | {"rejected": " "}, ONE | {"rejected": "blue."}, apart, late)
    info = tokens.load_tokens(source, tiny.tokenizer(), 480).info
    assert (info["documents"], info["without_target"], list(info["left_out"].values())) == (2, 0, [1, 1, 1])


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": BEFORE}, "line 2: this record has messages, but --dpo needs"),
        ({"chosen": "Yes", "rejected": "No"}, "line 2: there is no prompt"),
        ({"chosen": [bot("Yes")], "rejected": [bot("No")]}, "line 2: there is no prompt"),
        (ONE | {"chosen": [*BEFORE, bot("blue.")]}, "line 2: only one of"),
        (ONE | {"rejected": "\ud83d"}, "line 2: half of a surrogate"),
        (ONE | {"rejected": [3]}, "line 2: a message needs role"),
    ],
)
def test_what_is_no_pair_is_refused_with_its_line(tmp_path, record, message):
    with pytest.raises(UserError, match=message):
        sides(read(tmp_path / "a.jsonl", ONE, record))


def test_plain_text_is_refused(text):
    with pytest.raises(UserError, match="is plain text, but --dpo"):
        sides(read(text))
