"""--keep: its gradient against plain PyTorch under every split, and when it is on."""

import json
from itertools import pairwise
from unittest import mock

import numpy as np
import pytest
import reference
import tiny
import torch
import transformers
from harness import assert_follows, assert_identical, summary, words
from test_answering import write_orders
from worker import train

import config
import train_ddp
from errors import UserError
from objectives import rehearsal
from objectives.general_text import TEXT
from run_files.knowledge import QUESTIONS
from tokenizing.template import SIMPLE_TEMPLATE

STEPS = "--max-steps 4 --weight-decay 0.1 --samples 0"


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        folder := tiny.save("llama", tmp_path_factory.mktemp("chat"))
    )
    tokenizer.chat_template = SIMPLE_TEMPLATE
    tokenizer.save_pretrained(folder)
    return folder


def as_if_it_could_read(ranks, flags):
    """A tiny model is no better than a guess at any text, and would be left alone."""
    with mock.patch.object(rehearsal, "UNREADABLE", 9):
        train(ranks, flags)


def by_the_formula(folder, text, weight):
    """Each step's loss on the data, and the norm of the gradient with the KL's."""
    model, start, tokenizer = reference.load(folder), reference.load(folder), transformers.AutoTokenizer
    encode = tokenizer.from_pretrained(folder).encode
    passages = reference.cut([token for line in TEXT.splitlines(keepends=True) for token in encode(line)], 64)
    order, optimizer, log = np.random.RandomState([0, 0]).permutation(len(passages)), reference.adamw(model), []
    for step, rows in enumerate(reference.batches(reference.cut(reference.stream(folder, text), 16), 6, 4), 1):
        inputs = torch.tensor([passages[order[step - 1]][0]])
        was, top = start(inputs).logits[0].detach().double().softmax(1).topk(32)
        now = model(inputs).logits[0].double().softmax(1).gather(1, top)
        was, now = (torch.cat([p, 1 - p.sum(1, keepdim=True)], 1) for p in (was, now))
        for group in optimizer.param_groups:
            group["lr"] = reference.rate(step, 4, 1e-2, 1)
        optimizer.zero_grad()
        loss = reference.mean_loss(model, rows)
        (loss + (step > 1) * weight * (was * (was / now).log()).sum(1).mean()).backward()
        log.append((loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()))
        optimizer.step()
    return zip(*log, strict=True)


@pytest.mark.parametrize(
    ("ranks", "way"),
    [
        (2, "--shares 3,1"),
        pytest.param(1, "", marks=pytest.mark.long),
        pytest.param(2, "--shard optimizer", marks=pytest.mark.long),
        pytest.param(3, "--shard model", marks=pytest.mark.long),
        pytest.param(4, "--pipeline 2", marks=pytest.mark.long),
    ],
)
def test_every_split_follows_the_formula(pool, model, short, text, tmp_path, ranks, way):
    folder = model("llama")
    pool(ranks).train(tmp_path / "out", *short(folder), STEPS, "--keep 20", way)
    losses, norms = by_the_formula(folder, text, 20)
    assert_follows(tmp_path / "out", losses, norms)
    assert norms[-1] != pytest.approx([*by_the_formula(folder, text, 0)][1][-1], rel=0.02)


@pytest.mark.parametrize("way", ["--lora 4", pytest.param("--local-steps 2", marks=pytest.mark.long)])
def test_it_is_on_for_a_chat_model_and_resumes_exactly(pool, chat_model, chats, tmp_path, way):
    flags = "--model", chat_model, "--data", chats, STEPS, way, "--lr 1e-2 --shares equal --device cpu --out"
    pool(2).call(as_if_it_could_read, words(*flags, tmp_path / "whole"))
    assert "rehearses" in pool(2).output and summary(tmp_path / "whole")["settings"]["keep"] == config.KEEP
    for more in ("--stop-after 2", ""):
        pool(2).call(as_if_it_could_read, words(*flags, tmp_path / "paused", more))
    assert_identical(tmp_path / "whole", tmp_path / "paused")

    # A model that cannot read the text is trained as with --keep 0, and a run that began without it stays so.
    pool(2).call(as_if_it_could_read, words(*flags, tmp_path / "off", "--keep 0 --stop-after 2"))
    pool(2).call(as_if_it_could_read, words(*flags, tmp_path / "off"))
    pool(2).call(train, words(*flags, tmp_path / "unread"))
    assert_identical(tmp_path / "off", tmp_path / "unread")
    with pytest.raises(AssertionError):
        assert_identical(tmp_path / "off", tmp_path / "whole")


def what_is_rehearsed(ranks, flags):
    """Each passage's prompt and its targets, as text."""
    with mock.patch.object(rehearsal.Rehearsal, "score", autospec=True) as score:
        train(ranks, flags)
    made = score.call_args.args[0]
    decode, rows = made.course.tokenizer.decode, made.passages.rows
    return [[decode(ids[: 1 + wanted.argmax()]), decode(ids[1:][wanted])] for ids, wanted in rows]


def test_only_beside_talk_is_the_text_no_chat(pool, chat_model, chats, text, tmp_path):
    rows = write_orders(orders := tmp_path / "orders.jsonl", 30, seed=0)
    turns = [
        [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["completion"]}]
        for row in rows
    ]
    orders.write_text("".join(json.dumps({"messages": a + b}) + "\n" for a, b in pairwise(turns)))
    question, answer = TEXT.splitlines()[:2]
    asked = transformers.AutoTokenizer.from_pretrained(chat_model).apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, tokenize=False
    )
    for number, (data, is_talk) in enumerate(
        [([orders], 0), ([text, "--seq-len 16"], 0), ([chats], 1), ([text, chats], 1)]
    ):
        flags = "--model", chat_model, "--data", *data, "--max-steps 1 --samples 0 --device cpu --out"
        ((first, *_),) = pool(1).call(what_is_rehearsed, words(*flags, tmp_path / str(number)))
        assert TEXT.startswith("".join(first)) if is_talk else first == [asked, answer]


def with_its_own_step(ranks, flags):
    with mock.patch.object(rehearsal, "UNREADABLE", 9):
        train(ranks, flags, gradients=lambda *given: train_ddp.gradients(*given))


@pytest.mark.parametrize("more", ["base", "own step", "--from-scratch", "--noise-multiplier 1"])
def test_it_is_off_for_a_base_model_from_scratch_and_in_private(pool, model, chat_model, chats, tmp_path, more):
    flags = "--model", model("llama") if more == "base" else chat_model, "--data", chats, more * more.startswith("--")
    script = with_its_own_step if more == "own step" else as_if_it_could_read
    pool(1).call(script, words(*flags, "--max-steps 1 --samples 0 --device cpu --out", tmp_path / "out"))
    assert summary(tmp_path / "out")["settings"]["keep"] is None


@pytest.mark.parametrize("flags", ["--from-scratch", "--epsilon 8", "--dpo 0.1", "--federated --local-steps 2"])
def test_it_is_refused_where_it_cannot_hold(flags):
    with pytest.raises(UserError, match="^--keep .*drop it"):
        config.parse(words("--data a --keep 1", flags))


def test_the_check_asks_nothing_that_is_rehearsed():
    assert not [question for question in QUESTIONS if question[:-1] in TEXT]
