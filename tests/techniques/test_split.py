"""Sharding and pipelines give the result of one process."""

import gc
import json
import math
import os
import re
import shutil
import signal
from pathlib import Path
from unittest import mock

import pytest
import reference
import tiny
import torch
import transformers
from harness import (
    TRAIN,
    Refused,
    assert_close_weights,
    assert_identical,
    assert_same_to_rounding,
    checkpoints,
    column,
    metrics,
    summary,
    torchrun,
    weights,
    words,
)
from safetensors.torch import load_file
from test_exact import assert_matches_reference, flags
from test_nccl_rules import collectives
from torch.distributed.tensor import DTensor
from worker import train

import checkpoint
import config
from errors import UserError
from modeling.derived import Derived
from modeling.loading import Pretrained
from modeling.parts import blocks
from planning import devices, search
from planning.model_profile import measure
from planning.records import MemoryBudget, Speeds, Team
from planning.technique_choice import technique_for
from techniques import split, stages

pytestmark = pytest.mark.slow
WAYS = [(2, "--shard optimizer"), (2, "--shard model"), (2, "--pipeline 2")]
# Each family meets each way, and both meet two ranks and more. The first three run without --all.
PAIRWISE = [
    ("gpt2", 2, "--pipeline 2"),
    ("llama", 3, "--shard model"),
    ("gpt_neox", 2, "--shard optimizer"),
    ("gpt2", 2, "--shard model"),
    ("gpt2", 3, "--shard optimizer"),
    ("gpt2", 4, "--pipeline 2"),
    ("llama", 2, "--shard optimizer"),
    ("llama", 3, "--pipeline 3"),
    ("llama", 4, "--pipeline 2"),
    ("gemma2", 2, "--pipeline 2"),
    ("gemma2", 2, "--shard model"),
    ("gemma2", 3, "--shard optimizer"),
    ("gpt_neox", 3, "--pipeline 3"),
    ("gpt_neox", 3, "--shard model"),
]


@pytest.fixture
def job(job):
    """Samples are a sixth of a small run, and test_simulated_card.py takes them under every technique."""
    return (*job, "--samples 0")


@pytest.fixture(scope="session")
def deep(model):
    return lambda family: model(family, **{"n_layer" if family in ("gpt2", "bloom") else "num_hidden_layers": 3})


@pytest.mark.parametrize(
    ("family", "size", "way"), [*PAIRWISE[:3], *(pytest.param(*case, marks=pytest.mark.long) for case in PAIRWISE[3:])]
)
def test_every_way_matches_the_reference(pool, deep, text, tmp_path, family, size, way):
    pool(size).train(tmp_path, *flags(deep(family), text)[1], "--micro-batch-size 4", way)
    assert_matches_reference(tmp_path, deep(family), text)


@pytest.mark.parametrize(
    ("size", "family", "way"),
    [
        (2, "gpt2", "--shard model --offload --activation-checkpointing --shares 3,1"),
        (1, "llama", "--shard model --offload"),
        (2, "gpt2", "--pipeline 2 --pipeline-layers 1 2 --activation-checkpointing"),
        (4, "qwen2", "--pipeline 2 --shares 0,1"),
        (2, "mixtral", "--pipeline 2"),
        (2, "mixtral", "--shard model"),
        (3, "bloom", "--pipeline 3"),
    ],
)
@pytest.mark.long(but_every=7)
def test_other_flags_and_families_match_the_reference(pool, deep, text, tmp_path, size, family, way):
    pool(size).train(tmp_path, *flags(deep(family), text)[1], "--micro-batch-size 4", way)
    assert_matches_reference(tmp_path, deep(family), text)


@pytest.mark.long
def test_one_run_goes_through_every_strategy(pool, deep, text, tmp_path):
    ways = [(2, ""), (3, "--shard model"), (2, "--shard optimizer"), (3, "--pipeline 3"), (2, "--shard model"), (1, "")]
    for step, (size, way) in enumerate(ways, 1):
        pool(size).train(tmp_path, *flags(deep("gpt2"), text)[1], f"--samples 0 --stop-after {step}", way)
        assert checkpoints(tmp_path)[-1] == step
    rows = [row for row in metrics(tmp_path, "step") if "loss" in row or row["step"] in (0, 6)]
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))  # each pause evaluates
    assert_matches_reference(tmp_path, deep("gpt2"), text)


@pytest.mark.parametrize(("size", "way"), WAYS)
@pytest.mark.parametrize("kind", ["packed chats with LoRA", "from scratch"])
@pytest.mark.long(but_every=5)
def test_the_same_as_one_process(pool, job, deep, chats, tmp_path, size, way, kind):
    extra = ("--from-scratch",) if kind == "from scratch" else ("--data", chats, "--seq-len 128 --lora 2")
    both = (*job, "--model", deep("llama"), "--max-steps 3 --micro-batch-size 3", *extra)
    ours, alone = pool(size).train(tmp_path / "split", *both, way), pool(1).train(tmp_path / "alone", *both)
    assert_same_to_rounding(ours, alone)
    assert column(ours, "val_loss") == pytest.approx(column(alone, "val_loss"), rel=1e-5)
    assert sorted(path.name for path in ours.glob("*/*")) == sorted(path.name for path in alone.glob("*/*"))


@pytest.mark.parametrize("way", ["--shard optimizer", "--pipeline 2"])
@pytest.mark.parametrize("beta2", [0, 0.97])
@pytest.mark.long(but_every=3)
def test_muon(pool, job, deep, tmp_path, way, beta2):
    both = (*job, "--model", deep("llama"), "--max-steps 3 --optimizer muon --micro-batch-size 1 --muon-beta2", beta2)
    pool(2).train(tmp_path / "split", *both, way, "--stop-after 1")
    ours, alone = pool(2).train(tmp_path / "split", *both, way), pool(1).train(tmp_path / "alone", *both)
    assert_close_weights(weights(ours), weights(alone), 2e-4)  # it iterates in bf16


@pytest.mark.parametrize(("size", "way"), WAYS)
@pytest.mark.long(but_every=3)
def test_resuming_is_bit_identical(pool, job, tmp_path, size, way):
    both = (*job, "--max-steps 4 --dropout 0.1 --precision bf16", way)
    pool(size).train(tmp_path / "paused", *both, "--stop-after 2")
    assert_identical(pool(size).train(tmp_path / "paused", *both), pool(size).train(tmp_path / "unbroken", *both))
    exact = pool(1).train(tmp_path / "fp32", *job, "--max-steps 4")
    assert column(tmp_path / "unbroken", "val_loss") == pytest.approx(column(exact, "val_loss"), rel=5e-3)
    pool(size).train(tmp_path / "paused", *both, "--eval-only")
    assert summary(tmp_path / "paused")["val_loss"] == summary(tmp_path / "unbroken")["val_loss"]


def overflow_in_one_place(ranks, flags):
    """In step 2, one number of rank 1's gradient becomes inf."""
    scales, share = [], split.share_overflow

    def poisoned(model, scaler, ranks):
        scales.append(scaler.get_scale())
        if len(scales) == 2 and ranks.rank == 1:
            [p for p in model.parameters() if p.requires_grad][-1].grad.view(-1)[0] = math.inf
        share(model, scaler, ranks)

    with mock.patch.object(split, "share_overflow", poisoned):
        train(ranks, flags)
    return scales


@pytest.mark.parametrize("way", ["--shard model", "--pipeline 2"])
@pytest.mark.long(but_every=2)
def test_an_fp16_overflow_on_one_rank_skips_the_step_on_all(pool, job, tmp_path, way):
    flags = words(*job, "--max-steps 3 --save-every 1 --precision fp16", way)
    first, second = pool(2).call(overflow_in_one_place, [*flags, "--out", tmp_path])
    assert first == second == [2**16, 2**16, 2**15]
    assert [row.get("skipped", False) for row in metrics(tmp_path)] == [False, True, False]
    steps = {float(t) for name, t in checkpoint.read(tmp_path / "checkpoints/step-3") if name.endswith("/step")}
    assert steps == {2.0}


def parameter_bytes():
    """Of all the parameters that anything keeps, in the model or not. A mapped file is not the rank's memory."""
    params = [getattr(p, "_local_tensor", p) for p in gc.get_objects() if type(p) in (torch.nn.Parameter, DTensor)]
    storages = [p.untyped_storage() for p in params if not p.is_meta]
    maps = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    shared = [range(*(int(end, 16) for end in span.split("-"))) for span, mode, *_ in maps if mode.endswith("s")]
    return sum({s.data_ptr(): s.nbytes() for s in storages if not any(s.data_ptr() in r for r in shared)}.values())


def held(ranks, flags):
    """Bytes of weights and of optimizer state after a step, and the most bytes of weights held while loading."""
    sizes, loading, fill = [], [], Pretrained.fill

    def filled(*arguments):
        fill(*arguments)
        loading.append(parameter_bytes())

    def count(tensors):
        return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values())

    def state(model, optimizer):
        sizes.append([count(model.parameters()), count(t for s in optimizer.state.values() for t in s.values())])
        return checkpoint.state(model, optimizer)

    gc.collect()
    before = parameter_bytes()
    with mock.patch.object(Pretrained, "fill", filled), mock.patch("modeling.building.WHOLE_IN_RAM", 0):
        train(ranks, flags, state=state)
    return [*sizes[0], max(loading) - before]


@pytest.mark.long
def test_each_rank_holds_only_its_part(pool, job, deep, tmp_path):
    def measured(size, way):
        flags = words(*job, "--model", deep("llama"), "--max-steps 1 --overwrite --out", tmp_path, way)
        return list(zip(*pool(size).call(held, flags), strict=True))

    (whole,), (slots,), (loaded,) = measured(1, "")  # FSDP pads 32 rows to 33
    assert loaded == pytest.approx(whole, rel=0.01)
    for way in ("--shard optimizer", "--shard model", "--pipeline 3"):
        weights, optimizer, loaded = measured(3, way)
        assert sum(optimizer) == pytest.approx(slots, rel=0.04) and max(optimizer) < 0.45 * slots
        if way != "--shard optimizer":
            assert sum(weights) == pytest.approx(whole, rel=0.04) and max(weights) < 0.45 * whole
            # Sharding reads the embedding and the head whole before it slices them, and they are 43% of this model.
            assert min(loaded) > 0 and max(loaded) < (0.65 if way == "--shard model" else 0.45) * whole


def held_after_loading(ranks, flags):
    gc.collect()
    sizes, close = [parameter_bytes()], split.Source.close
    with mock.patch.object(split.Source, "close", lambda source: (sizes.append(parameter_bytes()), close(source))):
        train(ranks, flags)
    return sizes[1] - sizes[0]


@pytest.mark.parametrize("way", ["--shard model", "--pipeline 3"])
@pytest.mark.parametrize("kind", ["", "--from-scratch", "--lora 1", "--lora 1 --quantize 4bit"])
@pytest.mark.long(but_every=8)
def test_a_rank_keeps_only_its_part_of_what_it_loads(pool, job, deep, tmp_path, way, kind):
    flags = words(*job, "--model", deep("llama"), "--max-steps 1 --out", tmp_path, way, kind)
    whole = sum(p.nbytes for p in reference.load(deep("llama")).parameters())
    sizes = pool(3).call(held_after_loading, flags)
    assert 0 < max(sizes) < 0.45 * whole


def in_small_parts(ranks, flags):
    with mock.patch.object(checkpoint, "PART_BYTES", 30_000):
        train(ranks, flags)


@pytest.mark.parametrize(("family", "way"), [("gpt2", "--pipeline 2"), ("mixtral", "--shard model")])
@pytest.mark.long(but_every=2)
def test_a_large_model_is_exported_in_several_files(pool, deep, text, tmp_path, family, way):
    pool(2).call(in_small_parts, words(*flags(deep(family), text)[1], way, "--samples 0 --out", tmp_path))
    assert len(list(tmp_path.glob("model/model-000??-of-000??.safetensors"))) > 2
    assert weights(tmp_path).keys() == load_file(deep(family) / "model.safetensors").keys()
    assert_matches_reference(tmp_path, deep(family), text)


@pytest.mark.parametrize("way", ["--shard optimizer", "--shard model"])
@pytest.mark.long(but_every=2)
def test_every_rank_issues_the_same_collectives(pool, job, chats, tmp_path, way):
    flags = words(*job, "--data", chats, "--seq-len 128 --micro-batch-size 2 --shares 4,1,0 --max-steps 2", way)
    logs = pool(3).call(collectives, [*flags, "--samples", "4", "--out", tmp_path])
    first, *others = ([entry for entry in log if entry[0] == "gradients"] for log in logs)
    assert first and all(other == first for other in others)


@pytest.mark.parametrize("way", ["--shard model", "--pipeline 2"])
@pytest.mark.long
def test_a_signal_to_one_rank_saves_and_the_run_goes_on(start, pool, job, tmp_path, way):
    flags = (*job, "--max-steps 9999 --micro-batch-size 1 --eval-every 2", way)
    run = start(torchrun(2, TRAIN, *flags, "--out out"))
    run.until(lambda: len(metrics(tmp_path / "out")) > 2)
    os.kill(run.workers()[1], signal.SIGTERM)
    assert "stopped and saved" in run.succeed()
    until = f"--stop-after {checkpoints(tmp_path / 'out')[-1] + 1}"
    assert_identical(
        pool(2).train(tmp_path / "out", *flags, until), pool(2).train(tmp_path / "unbroken", *flags, until)
    )


@pytest.mark.parametrize("family", sorted(tiny.FAMILIES.keys() - {"bert"}))
def test_each_family_can_be_cut(deep, family):
    lm = reference.load(deep(family))
    names = stages.survey(family, lm, [1, 1, 1]).weights
    table = next(name for name, p in lm.named_parameters() if p is lm.get_input_embeddings().weight)
    assert [table in held for held in names] == [True, False, lm.config.tie_word_embeddings]
    assert len(names[1]) == len(list(blocks(lm)[1].parameters()))


@pytest.mark.parametrize("gate", [0.01, 0.0])
def test_a_model_whose_blocks_share_more_than_the_hidden_state_is_refused(deep, gate):
    """A shortcut from the first block to the last. With a gate of 0, only a gradient gives it away."""
    lm, kept = reference.load(deep("llama")), []
    lm.gate = torch.nn.Parameter(torch.tensor([gate]))
    blocks(lm)[0].mlp.register_forward_hook(lambda module, args, output: kept.append(output.detach()))
    blocks(lm)[2].mlp.register_forward_hook(lambda module, args, output: output + lm.gate * kept[-1])
    with pytest.raises(UserError, match="cannot be cut into a pipeline"):
        stages.survey("it", lm, [1, 2])


@pytest.mark.parametrize(
    ("size", "wrong", "message"),
    [
        (3, "--pipeline 2", "multiple of 2 ranks"),
        (3, "--pipeline 3", "has 2 layers, too few"),
        (2, "--pipeline 2 --pipeline-layers 1 2", "adds up to 3"),
        (1, "--pipeline 1", "2 stages or more"),
        (1, "--pipeline-layers 1 1", "add --pipeline 2"),
        (1, "--offload", "add --shard model"),
        (1, "--shard model --pipeline 2", "give one of them"),
        (1, "--shard optimizer --compress fp16", "give one of them"),
        (1, "--pipeline 2 --local-steps 5", "give one of them"),
        (1, "--shard model --optimizer muon", "Muon needs whole matrices"),
    ],
)
def test_refusals(pool, job, tmp_path, size, wrong, message):
    with pytest.raises(Refused, match=message):
        pool(size).train(tmp_path, *job, wrong)


def test_weights_that_belie_their_configs_tie_stay_apart(pool, short, model, tmp_path):
    folder = shutil.copytree(model("llama"), tmp_path / "llama")
    settings = json.loads((folder / "config.json").read_text()) | {"tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps(settings))
    ours = pool(2).train(tmp_path / "out", *short(folder), "--shard model")
    assert_same_to_rounding(ours, pool(1).train(tmp_path / "untied", *short(model("llama"))))


def test_the_cut_counts_the_head_and_each_cards_memory():
    cfg = config.parse(words("--from-scratch --pipeline 2 --seq-len 128"))
    gpt2 = transformers.GPT2Config()
    needs = measure(cfg, gpt2, torch.device("cpu"), torch.float32, 128, packed=False, derived=Derived())

    def cut(*gigabytes, speeds=(1, 1)):
        budgets = [MemoryBudget("cuda", int(gb * 2**30), 0, 0, 2) for gb in gigabytes]
        rates = [Speeds(*(speed * rate for rate in devices.USUAL_RATES["cuda"]), 1e10, 1e10) for speed in speeds]
        team = Team(devices.imagined_ranks(2), [0, 1], budgets, rates, [[0], [1]])
        return search.in_lockstep(technique_for(cfg), needs, team, 2, "none").layers

    assert cut(24, 24) == [8, 4]  # the head is some four blocks' work
    assert cut(1.5, 24)[0] < 6
    assert cut(32, 32, speeds=(1 / 3, 1)) == [4, 8]


def at_speeds(ranks, flags, speeds):
    with mock.patch("planning.devices.products_a_second", return_value=speeds[ranks.rank]):
        train(ranks, flags)


@pytest.mark.parametrize(("speeds", "layers"), [((3, 1), "14 + 4"), ((1, 0.9), "9 + 9")])
def test_the_cut_follows_the_measured_speeds(pool, job, large, tmp_path, speeds, layers):
    flags = words(*job, *large, "--dry-run --pipeline 2 --shares auto --memory-gb 99 --out", tmp_path)
    pool(2).call(at_speeds, flags, speeds)
    assert f"layers by stage {layers}" in pool(2).output


def over_a_slow_link(ranks, flags):
    """Which split is the fastest must not depend on this machine's load."""
    with mock.patch("planning.devices.measured_speeds", return_value=Speeds(1e11, 1e10, 1e10, link=1e8)):
        train(ranks, flags)


def test_dry_run_chooses_a_split_that_fits(pool, job, large, tmp_path):
    pool(2).call(over_a_slow_link, words(*job, *large, "--dry-run --memory-gb 13.5 --out", tmp_path / "out"))
    assert re.search("^chosen +--pipeline 2.* since plain DDP needs", pool(2).output, re.MULTILINE)
    assert "too large" not in pool(2).output and "layers by stage 9 + 9" in pool(2).output


def one_pc_counts_in_rows(ranks, flags):
    train(ranks, [*flags, *(["--micro-batch-size", "2"] if ranks.rank else [])])


@pytest.mark.long
def test_sharded_ranks_stay_in_step_when_only_one_is_given_a_micro_batch_size(pool, job, chats, tmp_path):
    flags = (*job, "--data", chats, "--seq-len 128 --batch-size 16 --max-steps 2")
    pool(2).call(one_pc_counts_in_rows, words(*flags, "--shard model --out", tmp_path / "split"), seconds=60)
    assert_same_to_rounding(tmp_path / "split", pool(1).train(tmp_path / "alone", *flags))
