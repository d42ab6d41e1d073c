"""--cards: plans for cards that are not here."""

import re
from dataclasses import replace
from unittest import mock

import pytest
import shapes
import torch
from harness import TRAIN, Refused, python, words

import config
from modeling import architecture
from modeling.derived import Derived
from planning import cards, devices, model_profile, search
from planning.technique_choice import technique_for

pytest.importorskip("peft")
QLORA = "--lora 16 --quantize 4bit"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "host", "flags"),
    [
        ("Qwen3-32B", 32, f"--cards 24,12 {QLORA} --pipeline 2 --seq-len 2048"),
        pytest.param(
            "Qwen3-30B-A3B",
            32,
            f"--cards 24,12 {QLORA} --pipeline 2 --seq-len 2048 --lora-targets attention",
            marks=pytest.mark.long,
        ),
        ("Llama-3-70B", 32, "--cards 24,24 --lora 8 --quantize 4bit --pipeline 2 --seq-len 512"),
        pytest.param(
            "Llama-3-70B", 64, f"--cards 24 {QLORA} --shard model --offload --seq-len 1024", marks=pytest.mark.long
        ),
        ("Llama-3-8B", 32, f"--cards 12 {QLORA} --seq-len 8192"),
        ("Llama-3-8B", 32, f"--cards 8 {QLORA} --seq-len 2048"),
        ("Qwen3-14B", 32, f"--cards 12 {QLORA} --seq-len 2048"),
        ("Qwen3-32B", 32, f"--cards 24 {QLORA} --seq-len 2048"),
        ("Qwen3-4B", 32, "--cards 24,12 --lean --pipeline 2 --seq-len 1024"),
    ],
)
@pytest.mark.long(but_every=9)
def test_large_models_fit_small_cards(tmp_path, name, host, flags):
    cfg = config.parse(words("--model", shapes.write_config(name, tmp_path), flags, "--activation-checkpointing"))
    cfg, _, _, profiler = cards.resolved(cfg)
    whole = profiler.measure(cfg)

    def planned(sizes=cfg.cards, host=host, profile=whole):
        """With no saver that costs time."""
        team = devices.team_of_cards(replace(cfg, cards=sizes), profile, host * 2**30)
        plan = search.as_flagged(technique_for(cfg), profile, team)
        return plan if plan.fits_the_devices and not plan.host_shortfall else None

    assert planned() and planned(profile=whole.at_length(128))
    assert not planned(tuple(card / (4 if cfg.offload else 3) for card in cfg.cards))
    if host > 32:
        assert not planned(host=32)
    if name == "Llama-3-8B":
        assert planned().loads[0].profile.derived != whole.derived == planned((24,)).loads[0].profile.derived


@pytest.mark.long
def test_its_advice_and_its_longest_length_hold(pool, tmp_path):
    folder = shapes.write_config("Qwen3-14B", tmp_path, num_hidden_layers=6)

    def asked(*flags):
        pool(1).train(tmp_path / "out", "--model", folder, "--dry-run --cards 6,5", *flags)
        return pool(1).output

    advice = re.search("^too large .*would fit with (.*), which", asked(), re.MULTILINE)[1]
    length = int(re.search(r"^longest +--seq-len (\d+)", output := asked(advice), re.MULTILINE)[1])
    assert "too large" not in output and all(f"\n{row} " in output for row in ("rank 1", "host", "disk", "traffic"))
    assert "too large" not in asked(advice, "--seq-len", length)
    assert "too large" in asked(advice, "--seq-len", length + cards.LENGTH_STEP)
    assert not (tmp_path / "out").exists()


def test_it_needs_only_a_config_and_no_extra(start, tmp_path):
    folder = shapes.write_config("Qwen3-0.6B", tmp_path, num_hidden_layers=2)
    assert "planned and not measured" in start(python(TRAIN, "--model", folder, "--dry-run --cards 24")).succeed()


def test_memory_gb_takes_a_number_for_each_rank_and_a_cpu_says_that_it_is_one(pool, job, tmp_path):
    pool(2).train(tmp_path, *job, "--dry-run --memory-gb 7,3")
    assert re.findall(r"^rank \d .* of (\S+) GiB:", pool(2).output, re.MULTILINE) == ["7.00", "3.00"]
    assert "differ from this plan for a CPU" in pool(2).output
    with pytest.raises(Refused, match="has 3 numbers"):
        pool(2).train(tmp_path, *job, "--dry-run --memory-gb 7,3,1")


def plan_for(pool, folder, flags):
    pool(1).call("worker.train", words("--model", folder, flags))
    return pool(1).output


@pytest.mark.long
def test_a_plan_says_the_least_memory_that_would_do_and_that_is_true(pool, tmp_path):
    folder, flags = shapes.write_config("Llama-3-8B", tmp_path), f"{QLORA} --shard none --cards"
    roomy = plan_for(pool, folder, f"{flags} 3090")
    held, streamed = map(float, re.search(r"at least .* in ([\d.]+) GiB .*, or ([\d.]+) GiB", roomy).groups())
    assert streamed < held < 8 < float(re.search(r"rank 0 +([\d.]+) GiB", roomy)[1])

    def with_free(gib):
        return plan_for(pool, folder, f"--micro-batch-size 1 {flags} {(gib + devices.CONTEXT) / devices.USABLE}")

    assert "streaming" not in with_free(held + 0.01) and "streaming" in with_free(held - 0.1)
    assert "too large" not in with_free(streamed + 0.01) and "too large" in with_free(streamed - 0.1)


def test_a_mixtures_default_adapters_suit_a_home_card(pool, tmp_path):
    plan = plan_for(pool, shapes.write_config("Qwen3-30B-A3B", tmp_path), f"{QLORA} --cards 24")
    by_hand = 48 * 16 * (2 * (2048 + 4096) + 2 * (2048 + 512))
    assert f"LoRA trains {by_hand / 1e6:.2f}M" in plan and re.search(r"a checkpoint is 15\d.\d MiB", plan)
    assert "too large" not in plan


@pytest.mark.long(but_every=4)
@pytest.mark.parametrize("family", ["gpt2", "gemma2", "qwen3_5_text", "mixtral"])
@pytest.mark.parametrize("lora", [None, 2])
def test_skipping_repeated_blocks_changes_no_count(model, family, lora):
    kinds = {"gemma2": ["sliding_attention", "full_attention"], "qwen3_5_text": ["linear_attention", "full_attention"]}
    changes = {"n_layer" if family == "gpt2" else "num_hidden_layers": 8}
    cfg = config.Config(model=str(model(family)), lora=lora, seq_len=16)
    deep = architecture.load_config(cfg)
    deep.update(changes | ({"layer_types": 4 * kinds[family]} if family in kinds else {}))
    counted = model_profile.measure(cfg, deep, torch.device("cpu"), torch.float32, 16, False, Derived())
    with mock.patch.object(model_profile, "_skip_repeated_blocks", lambda *_: []):
        assert model_profile.measure(cfg, deep, torch.device("cpu"), torch.float32, 16, False, Derived()) == counted
    assert counted.saved_per_row != 8 * 16 * 32 * 24 * 4  # the guess for a model that cannot run on fakes
