"""The sampler on real ranks, under each split and on simulated cards, and the marks that a run gives its answers."""

import json
import random
import re
from unittest import mock

import pytest
import reference
import tiny
import torch
import transformers
from harness import summary, words
from simulated_tensors import record
from test_page import Parsed
from test_sampling import ENDS, alone, mixed_requests
from test_score import compare, scores
from test_simulated_card import cards  # noqa: F401
from worker import train

from modeling import sampling
from modeling.drawing import Drawing
from run_files import marking
from running.samples import Samples

QLORA = "--lora 4 --quantize 4bit"


def at_the_end_of_a_run(ranks, flags, work):
    """Train, and give the run's sampler to `work` in place of the held-out score."""
    found = []
    with mock.patch.object(Samples, "score_held_out", lambda samples, step: found.append(work(samples.sampler))):
        train(ranks, flags)
    return found[0]


def cold_and_warm(ranks, flags):
    def work(sampler):
        sampler.ends = ENDS
        before = [p.clone() for p in sampler.model.parameters()]
        with mock.patch.object(sampling, "MOST_ROWS_ON_A_CPU", 3 + ranks.rank):  # stages must agree on the least
            replies = [sampler.replies(mixed_requests(), Drawing(temperature)) for temperature in (0, 1)]
        torch.testing.assert_close(list(sampler.model.parameters()), before, rtol=0, atol=0, equal_nan=True)
        return replies

    return at_the_end_of_a_run(ranks, flags, work)


@pytest.mark.parametrize(
    ("family", "lora", "way", "ranks"),
    [
        ("llama", QLORA, "--pipeline 2", 2),
        ("llama", QLORA, "--shard model --shares 3,1", 2),
        ("llama", QLORA, "--shares 1,0,2", 3),
        ("gemma2", "", "--pipeline 2 --shares 1,3", 4),
        ("gpt_oss", "", "--shard model", 2),
        ("qwen3_5_text", "--lora 4", "--pipeline 2", 2),
        ("lfm2", "", "--shard model", 2),
        ("falcon_h1", "", "--pipeline 2", 2),
    ],
)
@pytest.mark.long(but_every=8)
def test_every_split_gives_the_greedy_replies_of_generate_and_the_draws_of_one_rank(
    pool, short, model, tmp_path, family, lora, way, ranks
):
    flags = *short(model(family)), lora, "--samples 0 --out"
    by_rank = pool(ranks).call(cold_and_warm, words(*flags, tmp_path / "split", way))
    if "4bit" in lora:
        from test_four_bits import rounded

        theirs = pytest.importorskip("peft").PeftModel.from_pretrained(
            rounded(model(family)), tmp_path / "split/adapter"
        )
    else:
        theirs = reference.load(tmp_path / "split" / "model")
    cold, warm = by_rank[0]
    assert warm != cold == [alone(theirs.eval(), request) for request in mixed_requests()]
    assert by_rank == ranks * pool(1).call(cold_and_warm, words(*flags, tmp_path / "alone"))


def waits_by_length(ranks, flags):
    def work(sampler):
        sampler.ends, counts, share = set(), [], sampler.share_of(mixed_requests(8))
        sampler.share_of = lambda requests: share  # or it would change with the limit
        for limit in (9, 5, 37):  # the first is for the trials that a sampler makes once
            record.events.clear()
            requests = [sampling.Request(each.ids, limit, each.key) for each in mixed_requests(8)]
            assert {len(reply) for reply in sampler.replies(requests, Drawing(1.0, top_k=50))} == {limit}
            counts.append([kind for kind, _ in record.events if kind != "collective"])
        return [counts[2].count(kind) - counts[1].count(kind) for kind in ("sync", "read")]

    return at_the_end_of_a_run(ranks, flags, work)


@pytest.mark.parametrize(
    ("family", "way"),
    [("llama", QLORA), ("gpt2", "--pipeline 2"), ("gemma2", "--shard model"), ("qwen3_5_text", "")],
)
@pytest.mark.long(but_every=4)
def test_the_host_waits_for_a_card_only_at_every_fourth_token(cards, short, model, tmp_path, family, way):  # noqa: F811
    flags = words(*short(model(family)), way, "--device cuda --max-steps 1 --samples 0 --out", tmp_path)
    assert cards().call(waits_by_length, flags) == 2 * [[32 // 4, 32 // 4]]


def failing_on_rank_1(ranks, flags):
    forward = sampling.Sampler.forward
    with mock.patch.object(
        sampling.Sampler, "forward", mock.Mock(side_effect=KeyError("odd")) if ranks.rank else forward
    ):
        train(ranks, flags)


@pytest.mark.long
def test_a_model_that_fails_to_answer_on_one_rank_still_trains(pool, job, tmp_path):
    pool(2).call(failing_on_rank_1, words(*job, "--max-steps 2 --val-fraction 0.3 --out", tmp_path))
    assert summary(tmp_path)["steps"] == 2 and "could not be sampled" in pool(2).output


ORDER = '{"name": "Mo", "qty": 1, "to": {"city": null, "tags": ["a", 2]}}'


@pytest.mark.parametrize(
    ("answer", "right", "valid", "wrong_fields"),
    [
        (' {\n"to": {"tags": ["\\u0061", 2.0], "city": null}, "qty": 1e0, "name": "Mo"}\n', True, True, ""),
        (ORDER.replace("1", "true"), False, True, "qty"),
        (ORDER.replace("1", '"1"'), False, True, "qty"),
        (ORDER.replace('"city": null, ', ""), False, True, "to.city"),
        (ORDER.replace('"a", 2', '2, "a"'), False, True, "to.tags"),
        (ORDER.replace('"qty"', '"more": 0, "qty"'), False, True, ""),
        ('{"name": "Mo", "qty": 1, "to": "Oslo"}', False, True, "to.city to.tags"),
        ("[]", False, True, "name qty to.city to.tags"),
        *(
            (broken, False, False, "name qty to.city to.tags")
            for broken in (ORDER[:-1], f"```json\n{ORDER}\n```", ORDER.replace("1", "NaN"), "7", "", "[" * 1500)
        ),
    ],
)
def test_json_is_compared_as_json(answer, right, valid, wrong_fields):
    marks = marking.mark(answer, ORDER)
    wrong = " ".join(name for name, is_right in marks["fields"].items() if not is_right)
    assert (marks["right"], marks["valid"], wrong) == (right, valid, wrong_fields)


def test_a_code_block_is_right_where_the_data_has_one_and_text_is_compared_as_text():
    assert marking.mark('```\n{ "a": 1 }```', '```json\n{"a":1}\n```')["right"]
    assert [marking.mark(answer, "1.0") for answer in (" 1.0\n", "1")] == [{"right": True}, {"right": False}]


def test_labels_and_json_have_one_right_answer_and_talk_has_not():
    talk = [f"{opening}, number {n}" for n in range(10) for opening in ("ok", "はい")]
    for replies in ([ORDER] * 3, ["card lost", "肯定的"] * 5, [str(n) for n in range(20)]):
        assert marking.have_one_right_answer(replies)
    for replies in ([], talk, [f"{n}時に行きます" for n in range(20)], ["Aye. " * 20] * 9, talk + [ORDER] * 20):
        assert not marking.have_one_right_answer(replies)


def write_orders(path, count, seed, spoilt=0):
    """The first few replies have a colour that their question does not name."""
    rng, rows = random.Random(seed), []
    for number in range(count):
        colour, animal = rng.choice(["red", "old"]), rng.choice(["cat", "dog", "bird"])
        reply = {"a": animal, "c": "happy" if number < spoilt else colour}
        asked = f"{' '.join(rng.choices(['the', 'and', 'then', 'it', 'was'], k=4))} {colour} {animal}"
        rows.append({"prompt": asked, "completion": json.dumps(reply, separators=(",", ":" + " " * (seed % 2)))})
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.slow
def test_an_extractor_is_scored_as_it_trains_and_on_a_file_and_its_failures_are_shown(pool, model, tmp_path):
    write_orders(data := tmp_path / "orders.jsonl", 120, seed=0)
    flags = "--model", model("llama"), "--data", data, "--val-fraction 0.1 --seq-len 64 --lr 1e-2 --device cpu"
    out = pool(1).train(tmp_path / "out", *flags, "--batch-size 8 --max-steps 120")
    held_out, score = read(out / "held-out-answers.jsonl"), summary(out)["held_out_score"]
    count = len(held_out)
    assert count > 8 and all(row["answer"] == row["expected"] for row in held_out)
    assert (score["step"], score["exact_matches"], score["fields"]["c"]) == (120, count, {"right": count, "of": count})
    assert f"held out   exact matches: 100.0% ({count} of {count})" in pool(1).output

    asked = write_orders(test := tmp_path / "test.jsonl", 10, seed=1, spoilt=2)  # with other spaces
    pool(2).train(out, "--eval-only --samples all --device cpu --val-data", test)
    shares = ["exact matches: 80.0% (8 of 10)", "valid JSON: 100.0%", "field c: 80.0%", "field a: 100.0%"]
    assert all(share in pool(2).output for share in shares) and "the base model: 0.0% (0 of 10)" in pool(2).output
    rows, tokenizer = read(out / "scored-answers.jsonl"), transformers.AutoTokenizer.from_pretrained(out / "model")
    assert [(row["prompt"], row["expected"]) for row in rows] == [(row["prompt"], row["completion"]) for row in asked]
    assert [row["right"] for row in rows] == 2 * [False] + 8 * [True] and scores(out)[0]["valid_json"] == 10
    question = [{"role": "user", "content": rows[0]["prompt"]}]
    ids = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_dict=False)
    reply = alone(reference.load(out / "model"), sampling.Request(ids, 30), {tokenizer.eos_token_id})
    assert rows[0]["answer"] == tokenizer.decode(reply, skip_special_tokens=True)

    report = Parsed(out / "report.html")
    for row in rows:
        assert (f"{row['prompt']} wrong in c {row['answer']} expected {row['expected']}" in report.text) != row["right"]
    assert "Finished at step 120" in report.text and "Score on held-out rows" in report.text
    results, fields = (part.splitlines() for part in compare(tmp_path, "out").stdout.split("\n\n")[:2])
    assert "exact matches held out" in results[0] and re.split("  +", results[1])[-2] == "80.0% (8 of 10)"
    assert [line.split()[:4] for line in fields[3:]] == [
        ["c", "on", str(test), "80.0%"],
        ["a", "on", str(test), "100.0%"],
    ]


@pytest.mark.long
def test_talk_gets_no_score_and_a_model_that_is_no_run_gets_a_page(pool, model, chats, tmp_path):
    flags = "--model", model("llama"), "--data", chats, "--seq-len 128 --device cpu"
    out = pool(1).train(tmp_path / "run", *flags, "--max-steps 1 --val-fraction 0.2")
    assert "held_out_score" not in summary(out) and not (out / "held-out-answers.jsonl").exists()
    out = pool(1).train(tmp_path / "scored", *flags, "--eval-only --samples 6")
    assert len(read(out / "scored-answers.jsonl")) == len(Parsed(out / "report.html").all("article")) == 6


@pytest.mark.long
def test_a_default_run_of_60_chats_shows_answers_between_its_start_and_its_end(pool, model, tmp_path):
    (data := tmp_path / "chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in tiny.chats(60)))
    out = pool(1).train(tmp_path / "out", "--model", model("llama"), "--data", data, "--lr 1e-2 --device cpu")
    steps = sorted({row["step"] for row in read(out / "samples.jsonl")})
    assert steps[0] == 0 < steps[1] < steps[-1] == summary(out)["steps"]
