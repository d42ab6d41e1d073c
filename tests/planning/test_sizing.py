"""--from-scratch --size: what it chooses, that the user's flags win, and that a run keeps what it began with."""

import math
import re
import shlex
from unittest import mock

import pytest
import reference
import tiny
import torch
from harness import ROOT, Refused, assert_identical, assert_same_to_rounding, column, python, summary, weights, words
from worker import train

import checkpoint
import config
import optim
from errors import UserError


@pytest.fixture(scope="module")
def book(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "book.txt"
    path.write_text(tiny.text(400))
    return path


@pytest.fixture
def sized(book):
    return "--from-scratch --size 60K --shares equal --samples 0 --data", book


def chosen(output):
    return shlex.split(re.search(r"as if by (.*); give any", output)[1])


def optimizer_for(cfg, groups):
    with mock.patch.object(optim, "parameter_groups", return_value=groups):
        return optim.make_optimizer(cfg, None)


def parameters(out):
    return sum(tensor.numel() for tensor in weights(out).values())


def test_the_flags_that_it_prints_give_the_same_run(pool, sized, book, tmp_path):
    out = pool(2).train(tmp_path / "sized", *sized, "--stop-after 3")
    typed = *chosen(pool(2).output), "--from-scratch --shares equal --stop-after 3 --data", book
    assert_identical(out, pool(2).train(tmp_path / "typed", *typed))


@pytest.mark.long
def test_the_model_learns(pool, sized, tmp_path):
    (book := tmp_path / "book.txt").write_text(tiny.text(1600))  # with much less, the seed would decide the test
    out = pool(2).train(tmp_path / "sized", *sized, "--data", book)
    assert 54_000 < parameters(out) <= 60_000 and summary(out)["val_loss"] < 0.4 * column(out, "val_loss")[0]
    assert reference.load(out / "model").config.model_type == "qwen3"


@pytest.mark.parametrize("size", ["50K", "810,112", "10m", "124M", "1.5B"])
@pytest.mark.parametrize("more", ["", "--layers 3", "--tokenizer char --heads 3", "--model GPT2"])
@pytest.mark.long(but_every=5)
def test_any_size_is_met_from_below(pool, sized, model, tmp_path, size, more):
    pool(1).train(tmp_path, *sized, "--size", size, more.replace("GPT2", str(model("gpt2"))), "--show-rows 1")
    count, unit = re.search(r"([\d.]+)([MB]) parameters", pool(1).output).groups()
    millions = float(count) * (1000 if unit == "B" else 1)
    wanted = config.parse(["--from-scratch", "--size", size]).size / 1e6
    assert 0.9 * wanted - 0.005 <= millions <= wanted + 0.005


def test_a_typed_flag_wins_even_with_its_usual_value_and_in_a_repeat(pool, sized, tmp_path):
    first = pool(1).train(
        tmp_path / "first", *sized, "--batch-size 8 --optimizer adamw --schedule cosine --max-steps 3"
    )
    settings = summary(first)["settings"]
    assert (settings["batch_size"], settings["optimizer"], settings["schedule"]) == (8, "adamw", "cosine")
    assert_identical(first, pool(1).train(tmp_path / "again", f"@{first}/flags.txt"))


def by_other_rules(ranks, flags):
    with mock.patch.multiple("planning.sizing", ASPECT=2, TUNED_BATCH=99, TUNED_LR=1.0, MOST_EPOCHS=1, TABLES=0.01):
        train(ranks, flags)


@pytest.mark.long
def test_a_paused_run_goes_on_as_it_began_under_later_rules(pool, sized, tmp_path):
    paused = pool(2).train(tmp_path / "paused", *sized, "--stop-after 3")
    pool(2).call(by_other_rules, words("--resume", paused, "--stop-after 6"))
    assert_identical(paused, pool(2).train(tmp_path / "whole", *sized, "--stop-after 6"))
    pool(2).call("worker.train", words("--resume", paused, "--eval-only"))
    assert "loss" in pool(2).output


@pytest.mark.parametrize("split", ["--pipeline 2", "--shard model"])
@pytest.mark.long(but_every=2)
def test_a_split_model_begins_from_the_same_weights(pool, sized, tmp_path, split):
    flags = *sized, "--optimizer adamw --layers 2 --max-steps 3 --batch-size 4"
    assert_same_to_rounding(pool(2).train(tmp_path / "split", *flags, split), pool(1).train(tmp_path / "one", *flags))


def test_a_text_of_many_letters_gets_a_token_for_each(pool, sized, tmp_path):
    (tmp_path / "ja.txt").write_text("".join(chr(0x4E00 + number * 7 % 600) for number in range(9000)))
    for size, expected in (("1M", "char"), ("50K", "bpe:320")):  # the smaller has no room for them
        pool(1).train(tmp_path / "out", *sized, "--data", tmp_path / "ja.txt", "--size", size, "--show-rows 1")
        assert f"--tokenizer {expected} " in pool(1).output


def test_conversations_are_not_cut_off(pool, sized, chats, tmp_path):
    pool(1).train(tmp_path, *sized, "--data", chats, "--show-rows 1")
    assert "--seq-len 1024" in pool(1).output and "truncated" not in pool(1).output


def test_cards_are_planned_for_the_same_model(pool, sized, tmp_path):
    pool(1).train(tmp_path, *sized, "--show-rows 1")
    flags = chosen(pool(1).output)
    pool(1).train(tmp_path, *sized, "--cards 12")
    assert chosen(pool(1).output) == flags


def test_it_converts_and_answers_from_a_checkpoint(pool, start, sized, tmp_path):
    pytest.importorskip("gguf")
    out = pool(1).train(tmp_path / "out", *sized, "--max-steps 4")
    start(python(ROOT / "to_gguf.py", out), env={"HIDDEN_PACKAGES": ""}).succeed()
    assert list(out.rglob("*.gguf"))
    start(python(ROOT / "generate.py", out / "checkpoints" / "step-4", "--prompt the")).succeed()


def test_a_model_that_muon_keeps_from_fitting_is_given_a_command_with_adamw(pool, sized, tmp_path):
    pool(1).train(tmp_path, *sized, "--size 1B --cards 12")
    assert "it would fit with --optimizer adamw" in pool(1).output
    assert re.search(r"--size 1000000000 .*--optimizer adamw", pool(1).output)


def test_flags_that_make_it_larger_than_its_size_are_named(pool, sized, tmp_path):
    pool(1).train(tmp_path, *sized, "--size 1M --layers 24 --width 200 --show-rows 1")
    assert "more than --size" in pool(1).output


def test_grown_data_goes_on_from_the_model_with_the_chosen_training(pool, sized, book, tmp_path):
    (grown := tmp_path / "grown.txt").write_text(book.read_text())
    out = pool(1).train(tmp_path / "out", *sized, "--data", grown, "--momentum 0.9 --max-steps 4 --stop-after 2")
    grown.write_text(book.read_text() + tiny.text(9, seed=1))
    with pytest.raises(Refused, match="go on from its model") as refusal:
        pool(1).call("worker.train", words("--resume", out))
    command = shlex.split(str(refusal.value).rpartition("as it is now: ")[2])
    pool(1).call("worker.train", command[command.index("--model") :])
    before, after = (summary(run)["settings"] for run in (out, tmp_path / "out-2"))
    assert all(before[name] == after[name] for name in ("optimizer", "momentum", "lr", "batch_size", "schedule"))


def test_a_vocabulary_that_leaves_no_room_is_refused(pool, sized, tmp_path):
    with pytest.raises(Refused, match="leaves no room for a layer"):
        pool(1).train(tmp_path, *sized, "--width 128")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--size 10M", "add --from-scratch"),
        ("--from-scratch --size 10", "from 50K up"),
        ("--from-scratch --size 10GB", "such as 10M"),
        ("--from-scratch --size 1M --epsilon 8 --data x", "would tell of it"),
        ("--from-scratch --size 1M --cards 24", "add --data"),
        ("--model builtin:qwen3", "has no weights"),
        ("--momentum 0.9", "belong to Muon"),
        ("--muon-beta2 0.9", "belong to Muon"),
    ],
)
def test_a_mistake_is_named(flags, message):
    with pytest.raises(UserError, match=message):
        config.parse(flags.split())


def test_the_linear_schedule_and_muons_momentum():
    cfg = config.Config(
        schedule="linear", lr=1.0, min_lr=0.2, warmup_steps=2, max_steps=6, optimizer="muon", momentum=0.5
    )
    assert [optim.lr_at(step, cfg) for step in range(1, 7)] == pytest.approx([0.5, 1, 0.8, 0.6, 0.4, 0.2])
    p = torch.nn.Parameter(torch.eye(2))
    optimizer, p.grad = optimizer_for(cfg, [{"params": [p], "muon": True}]), torch.eye(2)
    optimizer.step()
    optimizer.step()
    assert math.isclose(optimizer.state[p]["momentum_buffer"][0, 0], 0.75)


def test_the_adaptive_muon_is_torchs_between_its_two_scalings():
    torch.manual_seed(0)
    p = torch.nn.Parameter(torch.randn(24, 8))
    cfg = config.Config(optimizer="muon", lr=0.1, momentum=0.8, muon_beta2=0.9)
    optimizer = optimizer_for(cfg, [{"params": [p], "muon": True, "weight_decay": 0.5}])
    sizes, mean, squares, rows = 1e-4 + torch.rand(24, 8) ** 3 * torch.rand(24, 1), 0, 0, 0
    slow, drift = 0, torch.randn(24, 8)
    for step in range(200):  # the slow momentum takes long to matter, and remembers a drift that has ended
        before, p.grad = p.detach().clone(), sizes * (torch.randn(24, 8) + drift * (step < 150))
        optimizer.step()
        mean, squares = 0.8 * mean + 0.2 * p.grad, 0.9 * squares + 0.1 * p.grad**2
        slow, moved = 0.995 * slow + 0.005 * p.grad, torch.zeros(24, 8)
        moved.grad = (0.8 * mean + 0.2 * p.grad + 1.2 * slow) / squares.sqrt()
        # Or torch's would iterate in bf16. Its releases ask for that in two ways.
        with mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone), mock.patch("torch.bfloat16", torch.float):
            torch.optim.Muon([moved], lr=0.1, momentum=0, adjust_lr_fn="match_rms_adamw").step()
        rows = 0.9 * rows + 0.1 * (moved**2).mean(1, keepdim=True)
        expected = moved / rows.sqrt() * moved.norm() / (moved / rows.sqrt()).norm()
        assert (p - 0.95 * before - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("optimizer", ["--optimizer adamw", "--muon-beta2 0", ""])
def test_the_plan_counts_what_the_optimizer_keeps(pool, sized, tmp_path, optimizer):
    pool(1).train(tmp_path, *sized, "--size 400K --dry-run", optimizer)
    planned = float(re.search(r"optimizer ([\d.]+) MiB", pool(1).output)[1]) * 2**20
    out = pool(1).train(tmp_path, *sized, "--size 400K --stop-after 1", optimizer)
    saved = checkpoint.read(out / "checkpoints" / "step-1", lambda name: name.startswith("optimizer/"))
    assert planned == pytest.approx(sum(tensor.nbytes for _, tensor in saved), rel=0.02)


def test_the_adaptive_muon_leaves_a_matrix_with_no_gradient_alone():
    p = torch.nn.Parameter(torch.eye(3))
    cfg, p.grad = config.Config(optimizer="muon", lr=0.1, muon_beta2=0.9), torch.zeros(3, 3)
    optimizer_for(cfg, [{"params": [p], "muon": True, "weight_decay": 0.0}]).step()
    assert torch.equal(p, torch.eye(3))
