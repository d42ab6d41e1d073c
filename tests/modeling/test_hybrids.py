"""Hybrids take padded lines in few micro-batches, get adapters without a flag, and give a plain trainer's result."""

import importlib
import json
import random
import re
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import reference
import tiny
import torch
from harness import assert_follows, column, words
from test_models import chat_rows
from test_simulated_card import cards  # noqa: F401
from transformers.integrations.hub_kernels import use_kernel_func_from_hub_with_fallback
from worker import train

from config import Config
from data import Loader
from model import build_model
from modeling import architecture, hybrids
from modeling.derived import Derived
from planning import model_profile
from tokenizing import packing

pytest.importorskip("peft")
CPU = torch.device("cpu")
FLAGS = "--seq-len 128 --batch-size 8 --val-fraction 0 --max-steps 3 --warmup-steps 1 --lr 1e-2 --shares equal"


def with_usual_adapters(folder, family):
    lm = reference.load(folder)
    names = [name for name, module in lm.named_modules() if isinstance(module, torch.nn.Linear) and name != "lm_head"]
    refused = ".out_proj" if family in ("nemotron_h", "falcon_h1") else "nothing"
    return reference.with_adapters(lm, 2, target_modules=[name for name in names if not name.endswith(refused)])


@pytest.mark.parametrize("family", tiny.HYBRIDS)
@pytest.mark.long(but_every=5)
def test_lora_on_chats_gives_the_result_of_one_row_at_a_time(pool, model, chats, tmp_path, family):
    base = model(family)
    pool(2).train(tmp_path, "--model", base, "--data", chats, FLAGS, "--device cpu --lora 2")
    theirs, rows = with_usual_adapters(base, family), chat_rows(base, chats)
    assert_follows(tmp_path, *reference.run(theirs, rows, 8, 3, 1e-2, 1))
    merged = reference.mean_loss(reference.load(tmp_path / "model"), rows[:4])
    assert merged.item() == pytest.approx(reference.mean_loss(theirs, rows[:4]).item(), rel=1e-4)


def micro_batches_of_each_step(ranks, flags):
    shapes, load = [], Loader.load

    def noting(*arguments):
        batch = load(*arguments)
        shapes.append([list(micro.inputs.shape) for micro in batch.micros])
        return batch

    with mock.patch.object(Loader, "load", noting):
        train(ranks, flags)
    return shapes


@pytest.fixture(scope="module")
def long_and_short(tmp_path_factory):
    """Chats of 30 to 900 tokens after a common opening, which a hybrid cannot share."""
    rng, path = random.Random(0), tmp_path_factory.mktemp("data") / "chats.jsonl"
    with path.open("w") as file:
        for number in range(24):
            turns = {"user": tiny.text(3) + tiny.text(1, number), "assistant": tiny.text(int(100 ** rng.random()), 1)}
            print(json.dumps({"messages": [{"role": k, "content": v.strip()} for k, v in turns.items()]}), file=file)
    return path


@pytest.mark.slow
@pytest.mark.parametrize("family", tiny.HYBRIDS)
@pytest.mark.long
def test_on_a_card_8_chats_take_2_micro_batches_at_most_as_the_plan_says(
    cards,  # noqa: F811
    pool,
    model,
    long_and_short,
    tmp_path,
    family,
):
    base = model(family, max_position_embeddings=1024)
    flags = words("--model", base, "--data", long_and_short, FLAGS, "--seq-len 1024 --lora 2 --samples 0")
    (steps,) = cards(1).call(micro_batches_of_each_step, words(*flags, "--precision fp32 --out", tmp_path / "card"))
    assert all(len(step) <= 2 and sum(lines for lines, _ in step) == 8 for step in steps) and max(map(len, steps)) == 2
    assert "prefixes" not in cards(1).output

    one_by_one = pool(1).train(tmp_path / "cpu", *flags, "--device cpu --micro-batch-size 1")
    assert_follows(tmp_path / "card", column(one_by_one, "loss"), column(one_by_one, "grad_norm"))

    computed = sum(lines * width for step in steps for lines, width in step)
    wasted = 1 - sum(len(ids) for ids, _ in chat_rows(base, long_and_short, 1024)) / computed
    pool(1).call("worker.train", words(*flags, "--cards 3090"))
    assert f"take {sum(map(len, steps)) / 3:.1f} micro-batches on average, with {wasted:.0%} padding" in pool(1).output
    assert re.search("kernels .* pip install .*causal-conv1d", pool(1).output)


@pytest.mark.parametrize("seed", range(30))
def test_padded_micro_batches_hold_each_row_once_within_the_plan(seed):
    rng = random.Random(seed)
    lengths = sorted((int(1024 ** rng.random()) for _ in range(rng.choice([1, 8, 8, 50]))), reverse=True)
    rows, on_card, width = rng.randint(1, 8), rng.random() < 0.7, rng.choice([0, 0, 1024])
    tokens = rng.choice([0, rows * 1024])
    found = packing.micro_batches(lengths, rows, tokens, on_card, width)
    assert sorted(row for lines in found for line in lines for row in line) == list(range(len(lengths)))
    for lines in found:
        widest = max(sum(lengths[row] for row in line) for line in lines)
        assert len(lines) * widest <= rows * 1024 and (tokens or sum(map(len, lines)) <= rows)
        assert width or all(len(line) == 1 for line in lines)
    assert len(packing.micro_batches(lengths[:8], 8, 8 * 1024, True, width)) <= 2


def test_short_lines_are_counted_in_the_whole_chunks_that_a_mixer_pads_them_to():
    assert list(map(len, packing.micro_batches([20] * 40, 4, 4 * 1024, True))) == [16, 16, 8]


@pytest.mark.parametrize("family", [*tiny.HYBRIDS, "llama", "gpt2", "gpt_neox", "gemma2", "bloom", "mixtral"])
def test_the_plan_foresees_what_the_probes_find(model, family):
    cfg, sharing = Config(model=str(model(family)), seq_len=16), Derived(shares_prefixes=True)
    config = architecture.load_config(cfg)
    needs = model_profile.measure(cfg, config, CPU, torch.float32, 16, True, sharing)
    traits = build_model(cfg, config, CPU, torch.float32, sharing).traits
    assert (needs.pads, needs.derived.shares_prefixes) == (not traits.packs, traits.shares_prefixes)


def installed(family, name, package, kernel):
    """The family's function `name` as transformers makes it when the package with its kernel is there."""
    home = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    with (
        mock.patch("transformers.integrations.hub_kernels.resolve_internal_import", lambda *_: kernel),
        mock.patch.dict(sys.modules, {package: SimpleNamespace()}),
    ):
        return mock.patch.object(home, name, use_kernel_func_from_hub_with_fallback(name, package)(PLAIN[name]))


def plain_convolution(hidden_states, weight, bias=None, activation=None, **ignored):
    out = torch.nn.functional.conv1d(hidden_states, weight[:, None], bias, 1, weight.shape[1] - 1, 1, len(weight))
    return out[..., : hidden_states.shape[2]]


PLAIN = {"causal_conv1d_fn": plain_convolution, "mamba2_split_conv1d_scan_combined": lambda *args, **kwargs: None}


def plan_beside_a_kernel(ranks, folder):
    calls, cfg = [], Config(model=folder, seq_len=16)
    config = architecture.load_config(cfg)

    def kernel(x, *rest):
        calls.append(type(x).__name__)
        return x

    with installed("lfm2", "causal_conv1d_fn", "causal_conv1d", kernel):
        needs = model_profile.measure(cfg, config, ranks.device, torch.bfloat16, 16, False, Derived())
        on_fakes = list(calls)
        build_model(cfg, config, ranks.device, torch.bfloat16, Derived())
    return on_fakes, needs.saved_once > 0, len(calls) > 0


@pytest.mark.slow
def test_the_plan_hands_no_kernel_a_fake_tensor(cards, model):  # noqa: F811
    """The pass still gives its count, and the real model still gets the kernel."""
    assert cards(1).call(plan_beside_a_kernel, model("lfm2")) == [[[], True, True]]


def train_beside_a_fused_kernel(ranks, flags):
    calls = []
    name = "mamba2_split_conv1d_scan_combined"
    with installed("granitemoehybrid", name, "mamba_ssm", lambda *args, **kwargs: calls.append(1)):
        train(ranks, flags)
    return bool(calls)


@pytest.mark.slow
@pytest.mark.parametrize(("way", "fused"), [("--lora 2", False), ("", True), ("--lora 2 --quantize 4bit", False)])
@pytest.mark.long(but_every=3)
def test_no_kernel_reads_the_weight_of_a_layer_with_an_adapter(cards, model, text, tmp_path, way, fused):  # noqa: F811
    flags = words("--model", model("granitemoehybrid"), "--data", text, FLAGS, "--seq-len 16", way, "--out", tmp_path)
    assert cards(1).call(train_beside_a_fused_kernel, flags) == [fused]


def test_only_missing_kernels_are_named(model):
    lm = reference.load(model("qwen3_5_text"))
    assert hybrids.missing_kernels(lm) == ("causal-conv1d", "flash-linear-attention")
    assert hybrids.missing_kernels(reference.load(model("llama"))) == ()


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
@pytest.mark.long(but_every=2)
def test_a_mixtures_experts_and_routers_get_no_adapters_by_default(pool, short, model, text, tmp_path, family):
    base = model(family)
    pool(1).train(tmp_path, *short(base), "--lora 2")
    theirs = reference.with_adapters(reference.load(base), 2, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"])
    assert_follows(tmp_path, *reference.short_run(theirs, base, text))
