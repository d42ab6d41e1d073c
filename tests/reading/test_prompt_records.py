"""Prompts for --reward and --teacher self, in the shapes that people have them in."""

import json

import pytest

from corpus import Corpus
from errors import UserError
from reading.prompt_records import PromptReader
from reading.sources import find

USER = {"role": "user", "content": "三 + 4?"}


def read(path, content, text_field=None, encoding="utf-8"):
    path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode(encoding))
    return [chat for _, chat in Corpus(find([str(path)])[0], text_field, prompts=PromptReader()).documents()]


@pytest.mark.parametrize(
    ("name", "content", "answer"),
    [
        ("a.jsonl", {"Question": "三 + 4?", "Answer": 7}, "7"),
        ("a.jsonl", {"problem": "三 + 4?", "solution": "long", "answer": 0}, "0"),
        ("a.jsonl", {"prompt": [USER], "ground_truth": {"sum": 7}}, '{"sum": 7}'),
        ("a.jsonl", {"prompt": "三 + 4?", "input": "a hidden test", "context": "hidden too"}, None),
        ("a.jsonl", {"messages": [USER, {"role": "assistant", "content": "7"}]}, "7"),
        ("a.jsonl", {"prompt": [USER], "completion": [{"role": "assistant", "content": "7"}]}, "7"),
        ("a.jsonl", [{"from": "human", "value": "三 + 4?"}], None),
        ("a.json", {"data": [{"question": "三 + 4?", "answer": "7"}]}, "7"),
        ("a.jsonl", {"prompt": USER, "answers": {"text": ["7", "seven"]}}, "7"),
        ("a.jsonl", {"messages": [USER, {"role": "assistant", "content": "<think>8?</think>\n\n7"}]}, "7"),
        ("a.json", ["三 + 4?", " "], None),
        ("a.csv", "\ufeff質問;正解\r\n三 + 4?;7\r\n\r\n", "7"),
        ("a.csv", "problem\n三 + 4?\n", None),
        ("a.txt", "\ufeff\r\n三 + 4?\r\n", None),
    ],
)
def test_each_shape_gives_the_prompt_and_its_answer(tmp_path, name, content, answer):
    (chat,) = read(tmp_path / name, content)
    assert [(m["role"], m["content"]) for m in chat.messages[:-1]] == [("user", "三 + 4?")]
    assert chat.answer == answer and chat.columns["prompt"] in ("三 + 4?", [USER])


def test_other_fields_are_named_and_the_columns_keep_their_spelling(tmp_path):
    record = {"Task": "Add.", "context": "3, 4", "Sum": 7, "system": "Be brief."}
    (chat,) = read(tmp_path / "a.jsonl", record, "task,sum")
    assert [m["content"] for m in chat.messages[:-1]] == ["Be brief.", "Add.\n\n3, 4"] and chat.answer == "7"
    assert chat.columns == record | {"prompt": "Add.\n\n3, 4", "answer": "7"}


def test_earlier_replies_are_only_context(tmp_path):
    (chat,) = read(tmp_path / "a.jsonl", {"instruction": "And times 3?", "history": [["2+2?", "4"]], "output": "12"})
    assert [m.get("weight") for m in chat.messages if m["role"] == "assistant"] == [0, None]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"task": "Add."}, "line 1: cannot tell which of task is the prompt; give --text-field PROMPT"),
        ({"messages": [{"role": "assistant", "content": "7"}]}, "line 1: this conversation has no message of the user"),
        ({"prompt": " "}, r"there is no prompt to learn from .*blank prompts: 1"),
    ],
)
def test_what_is_no_prompt_is_refused(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path / "a.jsonl", content)
