"""A prefix that rows share is computed once, and the result is that of a trainer that takes each row alone."""

import json
import random
import re
from unittest import mock

import counts
import numpy as np
import pytest
import reference
import tiny
import torch
from harness import assert_follows, assert_identical, assert_same_to_rounding, column, summary, words
from simulated_card import record
from test_attention import WINDOWED
from test_models import chat_rows
from test_simulated_card import both_cards, cards  # noqa: F401
from worker import train

import train_ddp
from model import LanguageModel
from modeling import attention
from planning.records import Sharing
from tokenizing import prefixes

OPENINGS = [tiny.text(5, seed).strip() for seed in (1, 2)]


@pytest.fixture(scope="module")
def alike(tmp_path_factory):
    """Chats with one of two long openings. Some are copies, some go on from another, and one shares almost nothing."""
    chats = [chat["messages"][:2] for chat in tiny.chats(12)]
    for number, (asked, _) in enumerate(chats[1:]):
        asked["content"] = f"{OPENINGS[number % 2]} {asked['content']}"
    chats += [chats[1], chats[1], *(chats[2] + chat["messages"][:2] for chat in tiny.chats(2, seed=1))]
    path = tmp_path_factory.mktemp("data") / "alike.jsonl"
    path.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    return path


def flags(folder, data, *more):
    common = "--val-data", data.with_name("val.jsonl"), "--batch-size 12 --max-steps 3 --warmup-steps 1 --lr 1e-3"
    data.with_name("val.jsonl").write_text(data.read_text().replace(".", "!"))  # a copy would be refused
    return words("--model", folder, "--data", data, *common, "--shares equal --samples 0", *more)


def computed(ranks, flags):
    """Train, and count the tokens that went through the model with gradients, and those that they stood for."""
    found, forward = [0, 0], LanguageModel.forward

    def counting(self, micro, *rest):
        if torch.is_grad_enabled() and len(micro.targets):
            found[0] += micro.inputs.numel()
            found[1] += len(micro.shared.moved) if micro.shared else micro.inputs.numel()
        return forward(self, micro, *rest)

    with mock.patch.object(LanguageModel, "forward", counting):
        train(ranks, flags)
    return found


def unshared(ranks, flags):
    with mock.patch("planning.row_profile.shared", lambda *_: Sharing()):
        return computed(ranks, flags)


def saving(counts_by_rank):
    tokens, whole = np.sum(counts_by_rank, 0)
    return whole / tokens


@pytest.mark.parametrize(
    ("size", "family", "changes", "way"),
    [
        (1, "llama", {}, ""),
        (2, "gpt2", {}, "--shares 3,1"),
        (2, "qwen3", WINDOWED, "--activation-checkpointing"),
        (2, "qwen2", {}, "--pipeline 2 --micro-batch-size 4"),
        (2, "llama", {}, "--shard model --micro-batch-size 4 --shares 2,1"),
        (2, "mixtral", {"sliding_window": 8}, "--shard optimizer"),
        (3, "llama", {}, "--lora 4 --shares 1,0,1"),
        (2, "gpt_neox", {}, "--shard model"),
    ],
)
@pytest.mark.long(but_every=4)
def test_it_follows_a_trainer_that_takes_each_row_alone(pool, model, alike, tmp_path, size, family, changes, way):
    folder = model(family, **changes)
    assert saving(pool(size).call(computed, flags(folder, alike, way, "--out", tmp_path))) > 1.4
    lm, rows = reference.load(folder), chat_rows(folder, alike)
    lm = reference.with_adapters(lm, 4) if "lora" in way else lm
    assert_follows(tmp_path, *reference.run(lm, rows, 12, 3, 1e-3, 1))
    held = chat_rows(folder, alike.with_name("val.jsonl"))
    assert summary(tmp_path)["val_loss"] == pytest.approx(reference.mean_loss(lm, held).item(), rel=2e-5)


def test_the_banner_gives_what_an_epoch_saves(pool, model, alike, tmp_path):
    found = pool(2).call(computed, flags(model("llama"), alike, "--max-steps 2 --out", tmp_path))
    tokens, whole = map(int, re.search(r"(\d+) of a step's (\d+) tokens are computed", pool(2).output).groups())
    assert [tokens, whole] == pytest.approx(np.sum(found, 0) / 2, abs=0.5)


def test_a_resume_is_exact(pool, model, alike, tmp_path):
    command = flags(model("llama"), alike)
    pool(2).train(tmp_path / "paused", *command, "--stop-after 1")
    assert_identical(pool(2).train(tmp_path / "paused", *command), pool(2).train(tmp_path / "whole", *command))


@pytest.mark.parametrize("way", ["--teacher TEACHER", "--local-steps 2 --max-steps 4"])
@pytest.mark.long(but_every=2)
def test_other_ways_give_what_they_give_without_sharing(pool, model, alike, tmp_path, way):
    command = flags(model("llama"), alike, way.replace("TEACHER", str(model("llama", seed=1))), "--out")
    assert saving(pool(2).call(computed, [*command, tmp_path / "shared"])) > 1.3
    assert saving(pool(2).call(unshared, [*command, tmp_path / "whole"])) == 1
    assert_same_to_rounding(tmp_path / "shared", tmp_path / "whole")


def test_a_pair_computes_its_prompt_once(pool, model, tmp_path):
    """test_dpo.py compares the result with a plain trainer's."""
    pairs = [{"prompt": tiny.text(5, n), "chosen": tiny.text(1, -n), "rejected": "No."} for n in range(1, 7)]
    (tmp_path / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    command = flags(model("llama"), tmp_path / "pairs.jsonl", "--dpo 0.1 --micro-batch-size 1 --out", tmp_path / "out")
    assert saving(pool(2).call(computed, command)) > 1.6


@pytest.mark.parametrize(
    ("family", "way"),
    [("llama", "--dropout 0.1"), ("mixtral", "--balance-loss 0.01"), ("llama", "--noise-multiplier 1 --lora 2")],
)
def test_it_is_off_where_it_would_change_the_result(pool, model, alike, tmp_path, family, way):
    assert saving(pool(1).call(computed, flags(model(family), alike, way, "--max-steps 1 --out", tmp_path))) == 1
    assert "prefixes" not in pool(1).output


def with_own_gradients(ranks, flags):
    merged = []

    def gradients(job, ddp, batch, scaler):
        merged.extend(bool(micro.shared) for micro in batch.micros)
        return train_ddp.gradients(job, ddp, batch, scaler)

    train(ranks, flags, gradients=gradients)
    return merged


def test_a_scripts_own_function_gets_whole_rows_and_is_told_why(pool, model, alike, tmp_path):
    (merged,) = pool(1).call(with_own_gradients, flags(model("llama"), alike, "--out", tmp_path))
    assert merged and not any(merged)
    assert "since this script has its own gradients" in pool(1).output


def with_a_token_shift(ranks, flags):
    """Each token takes in the one before it in its own text, as after a short convolution."""
    from transformers.models.llama.modeling_llama import LlamaDecoderLayer

    forward = LlamaDecoderLayer.forward

    def shifted(self, hidden, **named):
        return forward(self, hidden + hidden.roll(1, 1) * (named["position_ids"] > 0)[..., None], **named)

    with mock.patch.object(LlamaDecoderLayer, "forward", shifted):
        return computed(ranks, flags)


def test_a_model_that_packs_but_goes_by_the_order_in_the_line_fails_the_probe(pool, model, alike, tmp_path):
    ((tokens, whole),) = pool(1).call(with_a_token_shift, flags(model("llama"), alike, "--out", tmp_path))
    assert tokens == whole == sum(len(ids) for batch in batches_of(model("llama"), alike) for ids, _ in batch)
    assert "fails the check for sharing" in pool(1).output


def batches_of(folder, data):
    return reference.batches(chat_rows(folder, data), 12, 3)


def on_a_card(ranks, flags):
    masked, plain = [], torch.nn.functional.scaled_dot_product_attention
    with mock.patch("modeling.sdpa.F", wraps=torch.nn.functional) as functional:
        functional.scaled_dot_product_attention = lambda *x, **named: masked.append(x[0].shape[2]) or plain(*x, **named)
        return computed(ranks, flags), len(record.max_q), max(masked, default=0)


@both_cards
@pytest.mark.long(but_every=2)
def test_a_card_shares_too_and_keeps_to_its_kernel(cards, pool, model, alike, tmp_path, card):  # noqa: F811
    command = flags(model("qwen3", **WINDOWED), alike, "--out")
    seen = cards().call(on_a_card, [*command, tmp_path / "card"], card=card)
    assert saving([found for found, _, _ in seen]) > 1.4
    for _, flash_calls, longest_without_flash in seen:
        assert bool(flash_calls) == (longest_without_flash <= 16)  # the probes have no more tokens
    pool(2).train(tmp_path / "cpu", *command[:-1])
    assert column(tmp_path / "card", "loss") == pytest.approx(column(tmp_path / "cpu", "loss"), rel=0.01)
    assert column(tmp_path / "card", "grad_norm") == pytest.approx(column(tmp_path / "cpu", "grad_norm"), rel=0.05)


def counted(ranks, name, flags):
    """bench/counts.py brings functions of its own, which only watch."""
    with mock.patch("planning.prepare.own_functions", lambda *_: []):
        return getattr(counts, name)(ranks, flags)


def test_a_micro_batch_reads_nothing_back(pool, model, alike, tmp_path):
    ((reads, _),) = pool(1).call(counted, "reads_and_masks", flags(model("llama"), alike, "--out", tmp_path))
    assert reads == 0 and "tokens are computed" in pool(1).output


@pytest.mark.long
def test_compiled_blocks_have_one_graph_whether_a_micro_batch_shares_or_not(pool, model, alike, tmp_path):
    command = flags(model("llama"), alike, "--batch-size 5 --micro-batch-size 2 --max-steps 8 --out")
    found = pool(1).call(counted, "graphs", [*command, tmp_path / "compiled"])
    assert found == [{"static": 1, "dynamic": 1, "eager": 0}] and "tokens are computed" in pool(1).output
    pool(1).call(unshared, [*command, tmp_path / "eager"])
    assert_same_to_rounding(tmp_path / "compiled", tmp_path / "eager")


def compiled_on_a_card(ranks, flags):
    return computed(ranks, flags), len(record.graphs)


@pytest.mark.long
def test_a_card_compiles_no_more_graphs(cards, model, alike, tmp_path):  # noqa: F811
    command = flags(model("llama"), alike, "--batch-size 5 --micro-batch-size 2 --max-steps 8 --compile --out")
    ((found, graphs),) = cards(1).call(compiled_on_a_card, [*command, tmp_path])
    assert saving([found]) > 1.1 and graphs == 3  # the trial's at start-up, the blocks', and the loss's


@pytest.mark.parametrize(
    ("prefix", "rows", "own", "kept"), [(30, 2, 20, True), (30, 8, 4, False), (900, 2, 200, False)]
)
def test_backward_keeps_the_copies_of_a_prefix_only_if_they_are_few(prefix, rows, own, kept):
    line = np.concatenate([[*range(prefix), *[-row] * own] for row in range(1, rows + 1)])
    merged = prefixes.merge(line, range(0, len(line) + 1, prefix + own))
    layout = attention.shared_layout(merged, torch.device("cpu"), varlen=False)
    inputs = [torch.randn(1, 2, len(merged.kept), 8, requires_grad=True) for _ in range(3)]
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        out, _ = attention.attend(None, *inputs, layout)
    floats = sum(x.numel() for x in saved if x.is_floating_point())
    assert (floats > 3 * inputs[0].numel()) == kept  # computing again needs only the queries, keys and values

    whole = [x[0, :, merged.moved].unflatten(1, (rows, -1)) for x in inputs]
    plain = torch.nn.functional.scaled_dot_product_attention(*whole, is_causal=True).flatten(1, 2)
    expected, grad = plain[:, merged.kept].transpose(0, 1)[None], torch.randn_like(out)
    torch.testing.assert_close(*([x, *torch.autograd.grad(x, inputs, grad)] for x in (out, expected)))


class Texts:
    """Rows of two letters, which share much."""

    def __init__(self, rng, count):
        self.texts = [np.array(rng.choices([7, 300], [5, 1], k=rng.randint(2, 30))) for _ in range(count)]
        self.targets = np.array([rng.randint(1, len(text) - 1) for text in self.texts])

    def __getitem__(self, number):
        return self.texts[number], None

    def distinct(self, numbers):
        return len({tuple(self.texts[n][:end]) for n in numbers for end in range(1, len(self.texts[n]))})


@pytest.mark.parametrize("seed", range(20))
def test_every_row_goes_once_and_no_micro_batch_is_above_its_room(seed):
    rng = random.Random(seed)
    rows = Texts(rng, rng.randint(1, 40))
    overlaps = prefixes.Overlaps(rows, everyone := list(range(len(rows.texts))))
    weights, tokens = [rng.choice([0, 1, 3.7]), rng.random(), rng.choice([0, 1])], rng.randint(29, 99)
    shares, micros = overlaps.by_rank(weights), overlaps.by_micro_batch(tokens, 1)
    for parts in (shares, micros):
        assert sorted(sum(overlaps.numbered(parts), [])) == everyone
        assert list(map(overlaps.distinct, parts)) == list(map(rows.distinct, overlaps.numbered(parts)))
    assert all(weight or not share for weight, share in zip(weights, shares, strict=True))
    assert max(map(overlaps.room, micros)) <= tokens

    line = np.concatenate([text[:-1] for text in rows.texts])
    merged = prefixes.merge(line, np.cumsum([0, *(len(text) - 1 for text in rows.texts)]))
    assert len(merged.kept) == rows.distinct(everyone) and np.array_equal(line[merged.kept][merged.moved], line)


def test_rows_with_one_prefix_go_to_one_rank():
    rows = Texts(random.Random(0), 8)
    rows.texts = [np.array([number % 2] * 100 + [2 + number] * 5) for number in range(8)]
    overlaps = prefixes.Overlaps(rows, range(8))
    assert overlaps.numbered(overlaps.by_rank([1, 1])) == [[0, 2, 4, 6], [1, 3, 5, 7]]
