"""A mix: each source has its share of the rows, and the run follows one plain process however it is split."""

import json
import shutil
from collections import Counter
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest
import reference
import test_dpo
import tiny
from harness import Refused, assert_follows, assert_identical, column, metrics, summary, words

import config
from errors import UserError
from tokenizing.mixture import MixedRows


class Part(SimpleNamespace):
    def __len__(self):
        return len(self.lengths)


def mix(sizes, weights):
    parts = [Part(lengths=np.ones(size), targets=np.ones(size)) for size in sizes]
    return MixedRows(parts, range(len(sizes)), list(map(str, sizes)), weights)


@pytest.mark.parametrize(
    ("sizes", "weights"), [((10, 90), (3, 1)), ((50, 7, 43), (0.2, 0.3, 0.5)), ((60, 40), (1, 0)), ((30, 70), ())]
)
def test_every_step_has_the_shares_and_no_row_repeats_before_its_source_is_through(sizes, weights):
    rows, shares = mix(sizes, weights), np.array(weights or sizes) / sum(weights or sizes)
    order = np.concatenate([rows.order(5, epoch) for epoch in range(6)])
    sources = np.searchsorted(np.cumsum(sizes), order, "right")
    for step in sources.reshape(-1, 20):
        assert np.abs(np.bincount(step, minlength=len(sizes)) - 20 * shares).max() <= 1
    for source, size in enumerate(sizes):
        own = order[sources == source].tolist()
        assert all(len(set(own[at : at + size])) == len(own[at : at + size]) for at in range(0, len(own), size))
    assert rows.passes(12, 20) == pytest.approx(np.bincount(sources[:240], minlength=len(sizes)) / sizes)
    assert order[:100].tolist() != rows.order(6, 0).tolist()


CHATS = [{"messages": chat["messages"][:2]} for chat in tiny.chats(9)]


@pytest.fixture
def flags(model, text, tmp_path):
    chats = test_dpo.write(tmp_path / "a&b.jsonl", CHATS)
    steps = "--seq-len 96 --batch-size 4 --lr 1e-2 --max-steps 5 --warmup-steps 1 --shares equal --device cpu"
    return lambda family="llama": ("--model", model(family), "--data", text, chats, steps)


def chat_row(chat):
    asked, answer = (message["content"] for message in chat["messages"])
    prompt = f"User:\n{asked}\n\nAssistant:\n"
    start, ids = len(TOKENIZER.encode(prompt)), TOKENIZER.encode(f"{prompt}{answer}<|endoftext|>")
    return ids[:-1], [-100] * (start - 1) + ids[start:]


TOKENIZER = tiny.tokenizer()


def batches(sources, quotas, size, steps):
    """The manual's rule, a row at a time."""
    turns = sorted(((k + 0.5) / quota, source) for source, quota in enumerate(quotas) for k in range(quota))
    drawn, found = Counter(), []
    while len(found) < steps:
        epoch = []
        for _, source in turns:
            done, place = divmod(drawn[source], len(sources[source]))
            epoch.append(
                sources[source][np.random.RandomState([0, done, source]).permutation(len(sources[source]))[place]]
            )
            drawn[source] += 1
        found += [epoch[at : at + size] for at in range(0, len(epoch), size)]
    return found[:steps]


@pytest.mark.parametrize(
    ("size", "family", "way"),
    [
        (1, "gpt2", "--data-weights 3 1"),
        (2, "llama", "--shares 3,1"),
        (2, "bloom", "--data-weights 3 1"),
        (2, "llama", "--data-weights 3 1 --shard model --micro-batch-size 1"),
        (2, "llama", "--data-weights 3 1 --pipeline 2"),
    ],
)
@pytest.mark.long(but_every=5)
def test_it_follows_one_plain_process(pool, flags, model, text, tmp_path, size, family, way):
    (tmp_path / "val.txt").write_text(tiny.text(30, seed=1))
    others = [{"messages": chat["messages"][:2]} for chat in tiny.chats(5, seed=1)]
    val = "--val-data", tmp_path / "val.txt", test_dpo.write(tmp_path / "val.jsonl", others)
    out = pool(size).train(tmp_path / "out", *flags(family), way, *val)
    sources = reference.cut(reference.stream(model(family), text), 96), list(map(chat_row, CHATS))
    total, lm = sum(map(len, sources)), reference.load(model(family))
    quotas = [round(0.75 * total), total - round(0.75 * total)] if "weights" in way else list(map(len, sources))
    optimizer = reference.adamw(lm)
    log = [
        reference.step(lm, optimizer, rows, reference.rate(n, 5, 1e-2, 1))
        for n, rows in enumerate(batches(sources, quotas, 4, 5), 1)
    ]
    assert_follows(out, *map(list, zip(*log, strict=True)))
    held = reference.cut(reference.stream(model(family), val[1]), 96), list(map(chat_row, others))
    wanted = [reference.mean_loss(lm, rows).item() for rows in (*held, sum(held, []))]
    for found in (metrics(out, "val_loss")[-1], summary(out)):
        assert [found[f"val_loss{end}"] for end in ("_source_1", "_source_2", "")] == pytest.approx(wanted, rel=1e-4)


@pytest.mark.long
def test_a_resume_is_exact_and_the_banner_and_the_plot_show_each_source(pool, flags, tmp_path):
    given = (*flags(), "--data-weights 1 9 --max-steps 10")
    whole = pool(2).train(tmp_path / "whole", *given)
    assert "a&b.jsonl: 8 rows" in pool(2).output and "a&b.jsonl is repeated 4." in pool(2).output
    assert "text.txt is repeated" not in pool(2).output
    labels = [item.text for item in ElementTree.parse(whole / "loss.svg").iter()]
    assert any(str(label).endswith("a&b.jsonl") for label in labels)
    assert (whole / "loss.svg").read_text().count("<polyline") == 4
    out = pool(2).train(tmp_path / "out", *given, "--stop-after 4")
    with pytest.raises(Refused, match=r"--data-weights \(1.0 9.0, now 1.0 1.0\)"):
        pool(2).train(out, *given, "--data-weights 1 1")
    assert_identical(pool(2).train(out, *given), whole)
    pool(2).train(out, "--eval-only --device cpu")
    assert summary(out)["val_loss_source_2"] == pytest.approx(column(whole, "val_loss_source_2")[-1])


def test_a_folder_of_both_kinds_is_one_source_and_can_train_a_tokenizer(pool, flags, text, tmp_path):
    (tmp_path / "both").mkdir()
    for file in flags()[3:5]:
        shutil.copy(file, tmp_path / "both")
    (tmp_path / "both" / "blank.jsonl").write_text("\n")
    more = "--data-weights 1 0 --from-scratch --tokenizer char --val-fraction 0 --seq-len 256 --dry-run"
    pool(1).train(tmp_path / "out", *flags(), "--data", tmp_path / "both", text, more)
    rows = -(-len(text.read_text()) // 256)
    assert f"both: {rows + 9} rows" in pool(1).output and "0% of the rows, 0.00 passes" in pool(1).output


def test_preferences_mix_too(pool, model, tmp_path):
    sources = test_dpo.PAIRS[:4], test_dpo.PAIRS[4:], test_dpo.HELD_OUT[:1], test_dpo.HELD_OUT[1:]
    files = [test_dpo.write(tmp_path / f"{number}.jsonl", pairs) for number, pairs in enumerate(sources)]
    more = "--data-weights 2 1 --dpo 0.5 --batch-size 6 --lr 1e-3 --max-steps 4 --warmup-steps 1 --device cpu"
    out = pool(2).train(
        tmp_path / "out", "--model", model("llama"), "--data", *files[:2], "--val-data", *files[2:], more
    )
    expected = test_dpo.expected(reference.load(model("llama")), batches=batches(sources[:2], [10, 5], 6, 4))
    test_dpo.assert_follows(out, *expected)


def test_a_file_named_twice_is_said_to_count_once(pool, job, text, tmp_path):
    pool(1).train(tmp_path, *job, "--dry-run --data", text, text)
    assert f"counts once, however often it is named: {text}" in pool(1).output and "1 document" in pool(1).output


def test_mistakes_name_their_source(pool, flags, text, tmp_path):
    (one := tmp_path / "one.jsonl").write_text(json.dumps(CHATS[0]))
    for given, message in [
        (("--data", text, text, "--data-weights 1 1"), "every file of .*text.txt is named before"),
        (("--data-weights 1 1e-9",), "gives .*a&b.jsonl less than one row"),
        (("--data", text, one, "--val-data", shutil.copy(one, tmp_path / "2.jsonl")), "is a copy of .*one.jsonl"),
    ]:
        with pytest.raises(Refused, match=message):
            pool(1).train(tmp_path / "out", *flags(), *given)


@pytest.mark.parametrize("given", ["1", "0 0", "1 -1", "1 1 --epsilon 8", "1 1 --federated --local-steps 2"])
def test_weights_that_cannot_hold_are_refused(given):
    with pytest.raises(UserError, match="--data-weights"):
        config.parse(words("--data a b --data-weights", given))
