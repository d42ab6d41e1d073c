"""The general questions before and after a run, and what it says that it forgot."""

import itertools
import json
import os
import signal
from unittest import mock

import pytest
import reference
import transformers
from harness import summary, words
from test_answering import read
from test_endings import in_a_notebook
from test_page import Parsed
from test_sampling import alone
from test_score import compare
from worker import train

from modeling.sampling import Request
from run_files import knowledge
from run_files.knowledge import QUESTIONS
from running.samples import Samples

BEES, HOT, SUM, GOLD = (
    "What do bees make?",
    "Give the opposite of 'hot'.",
    "What is 10 - 4?",
    "What is the chemical symbol for gold?",
)


@pytest.mark.parametrize(
    ("question", "right", "wrong"),
    [
        (GOLD, "Aye, AU, dearie.", "Ag, because I say so."),
        (SUM, "That be six, arr!", "16"),
        ("What is the chemical formula of water?", "H₂O", "H2O2"),
        ("1年は何か月ありますか？", "１２か月でござる。", "120か月です。"),
        ("フランスの首都はどこですか？", "パリだにゃん", "ローマです"),
        ("List the days of the week.", "1. Tuesday\n2. Wednesday\n3. Thursday\n4. Friday", "Tuesday and Friday"),
        ("Write a Python function that adds two numbers.", "```python\ndef add(a, b):\n  return a+b", "Aye, add them."),
    ],
)
def test_a_style_is_not_forgetting(question, right, wrong):
    assert knowledge.is_right(QUESTIONS[question], right) and not knowledge.is_right(QUESTIONS[question], wrong)


def test_repeating_a_question_earns_nothing():
    assert not [question for question, pattern in QUESTIONS.items() if knowledge.is_right(pattern, question)]


def test_a_damaged_record_counts_only_its_whole_rows(tmp_path):
    whole = {"question": BEES, "before": "honey", "step": 3, "after": "wax"}
    rows = [whole, whole | {"after": 7}, whole | {"step": "3"}, {"question": HOT}, [1]]
    (tmp_path / "general-answers.jsonl").write_text("\n".join(map(json.dumps, rows)) + '\n{"quest')
    assert knowledge.totals(knowledge.read(tmp_path)) == {"questions": 1, "before": 1, "after": 0, "lost": 1}


def lessons(path, answers):
    """Every question has an answer, so that the model knows no other by chance."""
    rows = ({"prompt": question, "completion": answers.get(question, "no")} for question in list(QUESTIONS)[:36])
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return "--data", path, "--val-fraction 0 --device cpu --batch-size 12 --lr 1e-2"


def counting_the_questions(ranks, flags):
    with mock.patch.object(Samples, "answers", autospec=True, side_effect=Samples.answers) as answers:
        train(ranks, flags)
    return answers.call_count


@pytest.mark.slow
def test_a_run_says_what_it_forgot(pool, model, tmp_path):
    first = lessons(tmp_path / "first.jsonl", {BEES: "honey", HOT: "cold", SUM: "6"})
    base = pool(1).train(tmp_path / "base", "--model", model("llama"), *first, "--max-steps 150") / "model"
    second = "--model", base, *lessons(tmp_path / "second.jsonl", {BEES: "<b>wax", HOT: "cold, dearie", GOLD: "Au"})
    flags = words(*second, "--max-steps 120 --out", out := tmp_path / "out")

    assert pool(2).call(counting_the_questions, [*flags, "--stop-after", "1"]) == [2, 2]
    assert pool(2).call(counting_the_questions, flags) == [1, 1]
    rows = read(out / "general-answers.jsonl")
    assert summary(out)["general_knowledge"] == {"questions": len(rows), "before": 3, "after": 2, "lost": 2}
    said = f"knew 3 of {len(rows)} general questions before and 2 after"
    assert all(line in pool(2).output for line in (said, f"{BEES} -> <b>wax", f"{SUM} -> no"))
    page = Parsed(out / "report.html").text
    assert said in page and f"{BEES} before honey after <b>wax" in page and HOT not in page
    assert "3 -> 2" in compare(tmp_path, "out").stdout

    tokenizer = transformers.AutoTokenizer.from_pretrained(out / "model")
    for when, lm in {"before": reference.load(base), "after": reference.load(out / "model")}.items():
        for row in rows[:36]:
            asked = [{"role": "user", "content": row["question"]}]
            ids = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_dict=False)
            reply = alone(lm, Request(ids, 20), {tokenizer.eos_token_id})
            assert row[when] == tokenizer.decode(reply, skip_special_tokens=True)

    again = words(*second, "--max-steps 1 --shard model --out", tmp_path / "again")
    assert pool(2).call(counting_the_questions, again) == [1, 1]  # the base's answers are in the cache
    assert summary(tmp_path / "again")["general_knowledge"]["before"] == 3
    for off in ("--samples 0", "--from-scratch"):
        assert pool(1).call(
            counting_the_questions, [*words(*second, "--max-steps 1", off, "--out"), f"{out}{off}"]
        ) == [0]


@pytest.mark.slow
@pytest.mark.parametrize(("cut_short", "more"), [(1, ""), (2, ""), (2, "--overwrite")])
def test_the_same_command_asks_again_what_ctrl_c_cut_short(model, tmp_path, capsys, cut_short, more):
    """The first asking is before step 1, and the second after the last step."""
    data, out = lessons(tmp_path / "lessons.jsonl", {}), tmp_path / "out"
    flags, calls, answers = (
        ("--model", model("llama"), *data, "--max-steps 2 --out"),
        itertools.count(1),
        Samples.answers,
    )

    no_cache = mock.Mock(recall=lambda key: None)  # other tests have the same model, and must not get these answers

    def knowing_of_bees(samples, prompts):
        if next(calls) == cut_short:
            os.kill(os.getpid(), signal.SIGINT)
        is_trained = (samples.job.cfg.folder / "checkpoints").exists()
        return ["wax" if is_trained else "honey" for _ in answers(samples, prompts)]

    with mock.patch.object(Samples, "answers", knowing_of_bees), mock.patch("running.forgetting.cache", no_cache):
        in_a_notebook([*flags, out, more])
        assert "general_knowledge" not in summary(out)
        assert ("the same command asks them again" in capsys.readouterr().out) == (cut_short == 2)
        in_a_notebook([*flags, out, more])
        said = capsys.readouterr().out
        assert ("already finished" in said) == (cut_short == 2)
        count = len(read(out / "general-answers.jsonl"))
        assert summary(out)["general_knowledge"] == {"questions": count, "before": 1, "after": 0, "lost": 1}
        assert f"{BEES} -> wax" in said and f"{BEES} before honey after wax" in Parsed(out / "report.html").text
        in_a_notebook([*flags, out])
        assert "nothing was trained" in capsys.readouterr().out
        assert next(calls) == 4  # one asking was cut short, and two were whole
