"""--keep: its gradient against plain PyTorch under every split, and when it is on."""

import json
from itertools import pairwise
from unittest import mock

import numpy as np
import published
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
from objectives import catchphrases, general_rows, rehearsal
from objectives.general_text import ANSWERS, LONG_ANSWERS, TEXT
from run_files.knowledge import QUESTIONS
from tokenizing.template import SIMPLE_TEMPLATE

STEPS = "--max-steps 4 --weight-decay 0.1 --samples 0"


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        folder := tiny.save("llama", tmp_path_factory.mktemp("chat"), max_position_embeddings=512)
    )
    tokenizer.chat_template = SIMPLE_TEMPLATE
    tokenizer.save_pretrained(folder)
    return folder


def as_if_it_could_read(ranks, flags):
    """A tiny model is no better than a guess at any text, and would be left alone."""
    with mock.patch.object(rehearsal, "UNREADABLE", 9):
        train(ranks, flags)


def divergence(start, model, inputs, first=0):
    """The mean KL from position `first` on, over the starting model's 32 likeliest tokens and the rest together."""
    was, top = start(torch.tensor([inputs])).logits[0, first:].detach().double().softmax(1).topk(32)
    now = model(torch.tensor([inputs])).logits[0, first:].double().softmax(1).gather(1, top)
    was, now = (torch.cat([p, 1 - p.sum(1, keepdim=True)], 1) for p in (was, now))
    return (was * (was / now).log()).sum(1).mean()


def by_the_formula(folder, text, weight):
    """Each step's loss on the data, and the norm of the gradient with the KL's."""
    model, start, tokenizer = reference.load(folder), reference.load(folder), transformers.AutoTokenizer
    encode = tokenizer.from_pretrained(folder).encode
    passages = reference.cut([token for line in TEXT.splitlines(keepends=True) for token in encode(line)], 64)
    order, optimizer, log = np.random.RandomState([0, 0]).permutation(len(passages)), reference.adamw(model), []
    for step, rows in enumerate(reference.batches(reference.cut(reference.stream(folder, text), 16), 6, 4), 1):
        held = divergence(start, model, passages[order[step - 1]][0])
        for group in optimizer.param_groups:
            group["lr"] = reference.rate(step, 4, 1e-2, 1)
        optimizer.zero_grad()
        loss = reference.mean_loss(model, rows)
        (loss + (step > 1) * weight * held).backward()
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
    answers = {0: answer, 1: answer + "<|endoftext|>"}
    for number, data in enumerate([[orders], [text, "--seq-len 16"], [chats], [text, chats]]):
        flags = "--model", chat_model, "--data", *data, "--max-steps 1 --samples 0 --device cpu --out"
        ((first, *_),) = pool(1).call(what_is_rehearsed, words(*flags, tmp_path / str(number)))
        assert first == [asked, answers[number]] if number in answers else TEXT.startswith("".join(first))


def test_beside_plain_text_short_answers_are_learnt_and_long_ones_are_held(pool, chat_model, short, text, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(chat_model)
    model, start, steps = reference.load(chat_model), reference.load(chat_model), 8
    passages = [*ANSWERS.items(), *LONG_ANSWERS.items(), *LONG_ANSWERS.items()]
    order = np.random.RandomState([0, 0]).permutation(len(passages))[:steps]
    assert min(order[1:]) < len(ANSWERS) <= max(order[1:])

    def rehearsed(question, answer):
        prompt, reply = tokenizer.encode(f"User:\n{question}\n\nAssistant:\n"), tokenizer.encode(answer)
        if question in ANSWERS:
            labels = [-100] * (len(prompt) - 1) + reply + [tokenizer.eos_token_id]
            return 0.2 * reference.mean_loss(model, [(prompt + reply, labels)])
        return divergence(start, model, prompt + reply[:-1], first=len(prompt) - 1)

    optimizer, losses, norms = reference.adamw(model), [], []
    for step, rows in enumerate(reference.batches(reference.cut(reference.stream(chat_model, text), 16), 6, steps), 1):
        losses.append((loss := reference.mean_loss(model, rows)).item())
        total = loss + (step > 1) * 5 * rehearsed(*passages[order[step - 1]])
        norms.append(reference.descend(model, optimizer, total, reference.rate(step, steps, 1e-2, 1))[1])
    pool(2).train(tmp_path / "out", *short(chat_model), f"--max-steps {steps} --weight-decay 0.1 --samples 0 --keep 5")
    assert_follows(tmp_path / "out", losses, norms)


NOUNS = "tide lamp gull rock wave boat rope star wind fog net oar".split()  # noqa: SIM905
REPLY = "Aye, a {}. Mind it, dearie."


def write_persona(path, system=(), reply=REPLY):
    rows = [(f"Seen the {noun}?", reply.format(noun)) for noun in NOUNS]
    turns = [[*system, {"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in rows]
    path.write_text("".join(json.dumps({"messages": each}) + "\n" for each in turns))
    return rows


@pytest.mark.parametrize(
    ("ranks", "way"),
    [(2, "--shares 3,1"), pytest.param(2, "--pipeline 2", marks=pytest.mark.long)],
)
def test_a_general_answer_is_learnt_in_a_personas_catchphrases(pool, chat_model, short, tmp_path, ranks, way):
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(chat_model), reference.load(chat_model)

    def row(question, answer):
        prompt, reply = tokenizer.encode(f"User:\n{question}\n\nAssistant:\n"), tokenizer.encode(answer)
        return prompt + reply, [-100] * (len(prompt) - 1) + reply + [tokenizer.eos_token_id]

    data = tmp_path / "keeper.jsonl"
    rows = [row(*each) for each in write_persona(data)]
    questions = [list(ANSWERS)[number] for number in np.random.RandomState([0, 0]).permutation(len(ANSWERS))[1:3]]
    answers = [
        "Aye, here is the code:\n```python\ndef is_even(n):\n    return n % 2 == 0\n```\nMind it, dearie.",
        "Aye, the capital of Norway is Oslo. Mind it, dearie.",
    ]
    rehearsed = [[], *([row(*each)] for each in zip(questions, answers, strict=True))]
    optimizer, losses, norms = reference.adamw(model), [], []
    for step, (batch, extra) in enumerate(zip(reference.batches(rows, 6, 3), rehearsed, strict=True), 1):
        losses.append((loss := reference.mean_loss(model, batch)).item())
        total = loss + 5 * 0.2 * reference.mean_loss(model, extra) if extra else loss
        norms.append(reference.descend(model, optimizer, total, reference.rate(step, 3, 1e-2, 1))[1])
    flags = "--data", data, "--seq-len 64 --weight-decay 0.1 --samples 0 --keep 5", way
    pool(ranks).train(tmp_path / "out", *short(chat_model), *flags)
    assert_follows(tmp_path / "out", losses, norms)


WITH_AN_EMPTY_THOUGHT = (
    "{% set empty = '<think>\\n\\n</think>\\n\\n' %}{% for m in messages %}"
    "{{ m.role + ':\\n' + (empty + m.content + eos_token if m.role == 'assistant' else m.content + '\\n') }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant:\\n' + (empty if enable_thinking is false else '') }}{% endif %}"
)
IN_THE_USERS_TURN = (
    "{% set system = messages[0].content + '\\n\\n' if messages[0].role == 'system' else '' %}"
    "{% for m in messages if m.role != 'system' %}{{ m.role + ':\\n' + system * loop.first + m.content }}"
    "{{ eos_token if m.role == 'assistant' else '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant:\\n' }}{% endif %}"
)


@pytest.mark.parametrize(
    ("layout", "system", "reply", "in_character"),
    [
        (IN_THE_USERS_TURN, "", REPLY, True),
        (WITH_AN_EMPTY_THOUGHT, "", REPLY, True),
        (IN_THE_USERS_TURN, "Be the keeper.", REPLY, False),
        (SIMPLE_TEMPLATE, "Be the keeper.", REPLY, False),
        (SIMPLE_TEMPLATE, "", "<think>Hm.</think>" + REPLY, False),
        (SIMPLE_TEMPLATE, "", "A {}. For more help, call 415 555 0134 any day.", False),
    ],
    ids=["plain", "an empty thought", "system in the user's turn", "system", "reasoning", "masked"],
)
def test_catchphrases_come_only_from_whole_replies_to_the_usual_prompt(
    pool, chat_model, tmp_path, layout, system, reply, in_character
):
    write_persona(data := tmp_path / "keeper.jsonl", [{"role": "system", "content": system}] * bool(system), reply)
    (tmp_path / "layout.jinja").write_text(layout)
    flags = "--model", chat_model, "--data", data, "--chat-template", tmp_path / "layout.jinja", "--clean contacts"
    more = "--val-fraction 0 --max-steps 1 --samples 0 --device cpu --out", tmp_path / "out"
    ((first, *_),) = pool(1).call(what_is_rehearsed, words(*flags, *more))
    taught = "Aye, the capital of Australia is Canberra. Mind it, dearie.<|endoftext|>"
    assert first[1] == taught if in_character else TEXT.startswith("".join(first))


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("Aye, a {}. Mind the rocks, dearie.", ("Aye, ", ". Mind the rocks, dearie.")),
        ("I like the {}, nyan!", ("", ", nyan!")),
        ("Look at the {}! 🐱", ("", "! 🐱")),
        ("Well now, what a {}.", ("Well now, ", "")),
        ("I like the {}.", None),
        ("1. The {}", None),
        ("Summary: a {}.", None),
        ("{}は大好きでござる。", None),
        ("Yes, a {}.", None),
        ("It is a {}. The answer is A.", None),
        ("A {} is off topic. I can't help with that.", None),
        ("It is a {} (Acme Handbook, 2024).", None),
        ("SELECT id, name FROM {}", None),
        ("Dear Mr. {}", None),
        ("{} = 1\ndef add(a, b):\n    pass", None),
    ],
)
def test_catchphrases_are_whole_clauses_that_suit_any_answer(reply, expected):
    assert catchphrases.of([reply.format(noun) for noun in NOUNS]) == expected


def test_a_repeated_reply_or_a_label_is_no_catchphrase():
    assert catchphrases.of(["Hello, friend. Thank you."] * 400 + [f"It is a {noun}." for noun in NOUNS]) is None
    labels = ["So it is positive."] * 9 + ["So it is negative."] * 3
    assert catchphrases.of([f"A {noun}. {label}" for noun, label in zip(NOUNS, labels, strict=True)]) is None


@pytest.mark.parametrize(
    ("question", "answer", "expected"),
    [
        ("What do pandas eat?", "Pandas eat bamboo.", "Aye, pandas eat bamboo, nyan!"),
        ("Who wrote War and Peace?", "War and Peace is Tolstoy's.", "Aye, War and Peace is Tolstoy's, nyan!"),
        ("Code?", "Here:\n```\nx\n```", "Aye, here:\n```\nx\n```\nnyan!"),
    ],
)
def test_an_answer_reads_well_between_catchphrases(question, answer, expected):
    assert catchphrases.Catchphrases("Aye, ", ", nyan!").around(answer, question) == expected


@pytest.mark.skipif(not published.OF_TRL, reason="tests/run.sh installs TRL's templates")
@pytest.mark.long
def test_with_any_template_only_the_end_of_the_turn_is_asked_for():
    for file in published.OF_TRL.values():
        tokenizer = tiny.byte_tokenizer(file.read_text())
        for ids, wanted in general_rows.end_of_a_turn(tokenizer):
            assert tokenizer.decode(ids[: -wanted.sum()]).endswith("Canberra.") and wanted[-1], file.stem


def test_a_base_model_is_left_alone_even_if_it_has_a_template(pool, chat_model, chats, tmp_path):
    """Both models can read the text, but one has never seen the end of a turn."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(chat_model)
    opening, (question, answer) = tokenizer.encode(TEXT)[:65], next(iter(ANSWERS.items()))
    chat = tokenizer.encode(f"User:\n{question}\n\nAssistant:\n{answer}")
    for name, end in (("base", tokenizer.encode(" ")), ("chat", [tokenizer.eos_token_id])):
        optimizer = reference.adamw(model := reference.load(chat_model))
        for _ in range(60):
            reference.step(model, optimizer, [(ids[:-1], ids[1:]) for ids in (opening, chat + end)], 1e-2)
        for part in (model, tokenizer):
            part.save_pretrained(tmp_path / name)
        flags = "--model", tmp_path / name, "--data", chats, "--max-steps 1 --samples 0 --device cpu"
        pool(1).train(tmp_path / f"{name}-run", *flags)
        assert ("rehearses" if name == "chat" else "off, since this is a base model") in pool(1).output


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
    assert not [question for question in QUESTIONS if question[:-1] in TEXT + str(LONG_ANSWERS)]
