"""--teacher self against plain PyTorch, and --system."""

import json
import re
from unittest import mock

import pytest
import reference
import tiny
import torch
import transformers
from harness import CASES, Refused, assert_follows, assert_identical, assert_same_to_rounding, words
from test_rewards import chat_model  # noqa: F401
from worker import train

from converting import modelfile
from objectives.self_teaching import SelfTeaching
from tokenizing import prompting
from tokenizing.dialect import Dialect

SIZES = "--batch-size 3 --replies 2 --reply-tokens 6 --lr 1e-2 --warmup-steps 1 --shares equal --samples 0 --device cpu"
QUESTIONS = [f"{n} {tiny.text(1, seed=n).strip()}" for n in range(6)]
SYSTEM = "Talk of cats."


@pytest.fixture
def flags(chat_model, tmp_path, monkeypatch):  # noqa: F811
    """flags(context) gives those of a run whose teacher sees a system prompt, or else passages."""

    def with_context(context):
        if context == "system":
            (data := tmp_path / "prompts.txt").write_text("\r\n\r\n".join(QUESTIONS))
            (tmp_path / "system.txt").write_text(f"{SYSTEM}\n", encoding="utf-16")
        else:
            rows = [{"question": q, "answer": "a dog", "passage": f"About {q[0]}."} for q in QUESTIONS]
            (data := tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
        system = ["--teacher-system", tmp_path / "system.txt"] * (context == "system")
        return words("--model", chat_model, "--data", data, SIZES, "--teacher self", *system)

    return with_context


def rows_trained(ranks, flags):
    """Each step's rows, as their tokens and the number of their targets."""
    made, make_rows = [], SelfTeaching.make_rows

    def noting(*given):
        rows = make_rows(*given)
        made.append([(ids.tolist(), int(wanted.sum())) for ids, wanted in rows.rows])
        return rows

    with mock.patch.object(SelfTeaching, "make_rows", noting):
        train(ranks, flags)
    return made


def by_the_formula(folder, steps, context):
    model, teacher, log = reference.load(folder), reference.load(folder), []
    tokenizer, optimizer = transformers.AutoTokenizer.from_pretrained(folder), reference.adamw(model)
    for step, rows in enumerate(steps, 1):
        loss = 0
        for ids, count in rows:
            if "from the notes" in tokenizer.decode(ids):
                assert (
                    re.fullmatch(r"About \d\.", tokenizer.decode(ids[-count:-1])) and ids[-1] == tokenizer.eos_token_id
                )
                loss += count * reference.mean_loss(model, [(ids[:-1], [-100] * (len(ids) - 1 - count) + ids[-count:])])
                continue
            (question,) = (q for q in QUESTIONS if tokenizer.decode(ids[:-count]) == f"User:\n{q}\n\nAssistant:\n")
            told = f"System:\n{SYSTEM}\n\nUser:\n" if context == "system" else f"User:\nAbout {question[0]}.\n\n"
            longer = tokenizer.encode(f"{told}{question}\n\nAssistant:\n") + ids[-count:]
            was, top = teacher(torch.tensor([longer[:-1]])).logits[0, -count:].detach().double().softmax(1).topk(32)
            now = model(torch.tensor([ids[:-1]])).logits[0, -count:].double().softmax(1)
            loss -= 0.5 * now.gather(1, torch.tensor(ids[-count:])[:, None]).log().sum()
            was, now = (torch.cat([p, 1 - p.sum(1, keepdim=True)], 1) for p in (was, now.gather(1, top)))
            loss += 0.5 * (was * (was / now).log()).sum()
        log.append(
            reference.descend(
                model, optimizer, loss / sum(count for _, count in rows), reference.rate(step, len(steps), 1e-2, 1)
            )
        )
    return map(list, zip(*log, strict=True))


@pytest.mark.parametrize(
    ("ranks", "way", "context"),
    [
        (2, "--shares 3,1", "system"),
        (1, "", "passage"),
        pytest.param(3, "--shard model", "passage", marks=pytest.mark.long),
        pytest.param(2, "--pipeline 2", "system", marks=pytest.mark.long),
    ],
)
def test_every_split_follows_the_formula(pool, chat_model, flags, tmp_path, ranks, way, context):  # noqa: F811
    given = words(*flags(context), way, f"--max-steps 4 --val-fraction 0 --reply-tokens {4 + ranks} --out")
    steps = pool(ranks).call(rows_trained, words(*given, tmp_path / "out"))[0]
    assert_follows(tmp_path / "out", *by_the_formula(chat_model, steps, context))
    assert len(steps[0]) == (3 if context == "system" else 3 + 3 + 6)
    assert sorted(steps[0] + steps[1]) != sorted(steps[2] + steps[3])  # the second epoch has other replies


def unable_to_sample(ranks, flags):
    with mock.patch("running.answering.RunSampler.replies", side_effect=AssertionError):
        train(ranks, flags)


def test_it_resumes_exactly_from_the_cache_and_refuses_another_prompt(pool, flags, tmp_path):
    given = *flags("system"), "--lora 4 --max-steps 4 --reply-tokens 9"
    whole = pool(2).train(tmp_path / "whole", *given)
    pool(2).call(unable_to_sample, words(*given, "--stop-after 2 --out", paused := tmp_path / "paused"))
    assert "has scored 0 rows" in pool(2).output
    (tmp_path / "system.txt").write_text("Talk of dogs.")
    with pytest.raises(Refused, match="different data"):
        pool(2).train(paused, *given)
    (tmp_path / "system.txt").write_text(SYSTEM)
    assert_identical(whole, pool(2).train(paused, *given))
    assert_same_to_rounding(whole, pool(1).train(tmp_path / "alone", *given))


def test_a_teacher_that_would_see_nothing_more_is_refused(pool, chat_model, chats, text, tmp_path):  # noqa: F811
    for data in (chats, text):
        with pytest.raises(Refused, match="line 1: there is no 'passage' here.*--teacher-system FILE"):
            pool(1).train(tmp_path / "out", "--model", chat_model, "--data", data, "--teacher self --device cpu")


def test_the_system_message_is_trained_and_exported_and_a_chats_own_stays(pool, chat_model, tmp_path):  # noqa: F811
    system, asked = 'You are "Mika" {{ 1 }} \\ ミカ.\nBe kind.', [{"role": "user", "content": "Who?"}]
    own = [{"role": "system", "content": "Other."}, *asked]
    rows = [{"messages": [*turns, {"role": "assistant", "content": "Me."}]} for turns in (asked, own)]
    (data := tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    given = words("--model", chat_model, "--data", data, "--val-fraction 0 --max-steps 1 --device cpu --out")
    given += [tmp_path / "out", "--system", system]
    pool(1).call(train, [*given, "--show-rows", "2"])
    assert pool(1).output.count("Be kind.") == 2 and "System:\\nOther.\\n\\nUser:" in pool(1).output
    pool(1).call(train, given)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out" / "model")
    assert tokenizer.apply_chat_template(asked, tokenize=False) == f"System:\n{system}\n\nUser:\nWho?\n\n"
    assert tokenizer.apply_chat_template(own, tokenize=False) == "System:\nOther.\n\nUser:\nWho?\n\n"
    pool(1).call(train, words("--resume", tmp_path / "out", "--max-steps 2"))
    with pytest.raises(Refused, match="different --system"):
        pool(1).call(train, [*given, "--system", "Changed."])


def test_a_template_without_system_messages_gets_it_in_the_first_question():
    refusing = "{% for m in messages %}{{ raise_exception('no') if m.role == 'system' }}<{{ m.content }}>{% endfor %}"
    prompting.set_system_message(tokenizer := tiny.byte_tokenizer(refusing), "Be kind.")
    assert tokenizer.apply_chat_template([{"role": "user", "content": "Who?"}], tokenize=False) == "<Be kind.\n\nWho?>"


@pytest.mark.parametrize("file", sorted(CASES.glob("templates/*.jinja")), ids=lambda file: file.stem)
def test_ollama_can_lay_out_with_it_whatever_it_can_without(file):
    def difference(system):
        tokenizer = tiny.byte_tokenizer(file.read_text())
        if system:
            prompting.set_system_message(tokenizer, system)
        prompting.prepare_for_use(tokenizer, [])
        return modelfile._difference(Dialect(tokenizer), modelfile._find_layout(Dialect(tokenizer)))

    assert difference("Be kind.") in ("", difference(None))
