"""--teacher against plain PyTorch with whole logits, under every split, and what becomes of its scores."""

import os
import shutil
import signal
import time
from pathlib import Path
from unittest import mock

import pytest
import reference
import tiny
import torch
import torch.nn.functional as F
from harness import TRAIN, Refused, assert_follows, assert_identical, column, python, words
from test_four_bits import rounded
from test_simulated_card import cards  # noqa: F401
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from worker import saving, train

import train_ddp
from planning import search
from techniques import pipeline, split

pytestmark = pytest.mark.slow


@pytest.fixture
def teacher(model):
    return model("llama", seed=1, hidden_size=64, num_hidden_layers=3)


def in_cache(ranks, flags, cache):
    with mock.patch.dict(os.environ, HOMETRAIN_CACHE=cache), mock.patch("objectives.distillation.PART_TARGETS", 64):
        train(ranks, flags)


@pytest.fixture
def taught(pool, short, model, teacher, tmp_path):
    """taught(2, "out", flags) trains with a cache that no other test has filled."""

    def run(size, name, *more, family="llama", function=in_cache):
        flags = words(*short(model(family)), "--teacher", teacher, *more, "--out", tmp_path / name)
        pool(size).call(function, flags, tmp_path / "cache")
        return tmp_path / name

    return run


def expected(student, teacher, folder, text, top=32, weight=0.5):
    def mean_loss(model, rows):
        total = 0
        for inputs, labels in rows:
            logits = model(torch.tensor([inputs])).logits[0].double()
            with torch.no_grad():
                p, ids = teacher(torch.tensor([inputs])).logits[0].double().softmax(1).topk(top)
            p, q = (torch.cat([x, 1 - x.sum(1, keepdim=True)], 1) for x in (p, logits.softmax(1).gather(1, ids)))
            total += (1 - weight) * F.cross_entropy(logits, torch.tensor(labels), reduction="sum")
            total += weight * (p * (p / q).log()).sum()
        return total / sum(len(labels) for _, labels in rows)

    with mock.patch.object(reference, "mean_loss", mean_loss):
        return reference.short_run(student, folder, text)


@pytest.mark.parametrize(
    ("size", "family", "way"),
    [
        (1, "llama", ""),
        (3, "gpt2", "--shares 2,0,1"),
        (2, "gemma2", "--shard optimizer"),
        (2, "granite", "--shard model"),
        (2, "phi", "--pipeline 2"),
        (2, "llama", "--lora 4"),
        (2, "llama", "--lora 4 --pipeline 2 --activation-checkpointing"),
    ],
)
@pytest.mark.long(but_every=4)
def test_it_equals_plain_pytorch(taught, model, teacher, text, size, family, way):
    student = reference.load(model(family))
    student = reference.with_adapters(student, 4) if "lora" in way else student
    out = taught(size, "out", way, family=family)
    assert_follows(out, *expected(student, reference.load(teacher), model(family), text))


def test_its_flags_and_a_teacher_in_4_bits(taught, model, teacher, text):
    out = taught(2, "out", "--teacher-top 5 --teacher-weight 0.9 --teacher-quantize 4bit")
    assert_follows(out, *expected(reference.load(model("llama")), rounded(teacher), model("llama"), text, 5, 0.9))


def test_conversations_get_their_own_scores_however_they_are_packed(taught, pool, short, model, chats, tmp_path):
    """A model that teaches itself has nothing to learn from it, but only if each target meets its own scores."""
    flags = "--data", chats, "--seq-len 128 --micro-batch-size auto --max-steps 1 --warmup-steps 0"
    out = taught(2, "out", *flags, "--teacher", model("llama"), "--teacher-weight 0.25")
    plain = pool(1).train(tmp_path / "plain", *short(model("llama")), *flags)
    assert column(out, "loss") == pytest.approx([0.75 * loss for loss in column(plain, "loss")], rel=1e-5)


def test_the_validation_loss_stays_the_cross_entropy(taught, pool, short, model, tmp_path):
    out = taught(2, "out", "--val-fraction 0.2")
    plain = pool(2).train(tmp_path / "plain", *short(model("llama")), "--val-fraction 0.2")
    assert column(out, "val_loss")[0] == column(plain, "val_loss")[0] and column(out, "loss") != column(plain, "loss")


def teacher_fits(rule):
    """Have the teacher fit under the techniques that `rule` allows, and under no other."""

    def fullness(technique, team, rank, load, real=search.fullness):
        return real(technique, team, rank, load) if load.profile.trains or rule(technique) else 2.0

    return mock.patch.object(search, "fullness", fullness)


def too_large_unless(flag, ranks, flags, cache):
    with teacher_fits(lambda technique: flag in technique.cfg.exclusive_flags and not technique.whole_model):
        in_cache(ranks, flags, cache)


def needing_a_pipeline(*arguments):
    too_large_unless("--pipeline", *arguments)


def needing_shards(*arguments):
    too_large_unless("--shard", *arguments)


@pytest.mark.parametrize(
    ("function", "said"), [(needing_a_pipeline, "--pipeline 2"), (needing_shards, "--shard model")]
)
@pytest.mark.long(but_every=2)
def test_a_teacher_that_fits_on_no_rank_is_split(taught, pool, model, teacher, text, function, said):
    if said == "--shard model" and torch.__version__ < "2.12":
        pytest.skip("this torch cannot shard 4-bit weights")
    out = taught(2, "out", "--teacher-quantize 4bit", function=function)
    assert f"parameters, {said}" in pool(2).output
    assert_follows(out, *expected(reference.load(model("llama")), rounded(teacher), model("llama"), text))


@pytest.mark.long
def test_a_resume_is_exact_and_scores_again_only_the_damaged_rows_that_are_to_come(taught, pool, tmp_path):
    taught(2, "paused", "--stop-after 1")
    assert "has scored 18 rows; 0 were" in pool(2).output
    unbroken = taught(2, "unbroken")
    assert "has scored 0 rows" in pool(2).output and "loading" not in pool(2).output
    for part in tmp_path.glob("cache/teacher-*/*.safetensors"):
        part.write_bytes(part.read_bytes()[:-9] + bytes(9))
    assert_identical(taught(2, "paused"), unbroken)
    assert "is damaged" in pool(2).output and "has scored 12 rows; 0 were" in pool(2).output


@pytest.mark.long
def test_the_pass_goes_on_after_a_kill(start, short, model, teacher, text, tmp_path):
    (script := tmp_path / "slow.py").write_text(
        f"import sys, time; sys.path.insert(0, {str(TRAIN.parent)!r})\n"
        "import train_ddp; from objectives import distillation as it\n"
        "it.PART_TARGETS, it._Scores.index = 64, lambda *_: (print('written', flush=True), time.sleep(99))\n"
        "train_ddp.main()\n"
    )
    flags, env = (
        (*short(model("llama")), "--teacher", teacher, "--out out"),
        {"HOMETRAIN_CACHE": str(tmp_path / "cache")},
    )
    run = start(python(script, *flags), env)
    run.until(lambda: "written" in run.output)
    run.signal_all(signal.SIGKILL)
    run.wait()
    assert "has scored 14 rows; 4 were" in start(python(TRAIN, *flags), env).succeed()
    student = reference.load(model("llama"))
    assert_follows(tmp_path / "out", *expected(student, reference.load(teacher), model("llama"), text))


def test_a_resume_knows_its_teacher_by_content(taught, pool, short, model, teacher, tmp_path):
    taught(1, "out", "--stop-after 1")
    with pytest.raises(Refused, match="different teacher"):
        taught(1, "out", "--teacher", model("llama", seed=2))
    with pytest.raises(Refused, match="different --teacher-top"):
        taught(1, "out", "--teacher-top 4")
    assert "scoring" not in pool(1).output  # it was refused before the teacher's pass
    with pytest.raises(Refused, match="different --teacher .*now unset"):
        pool(1).train(tmp_path / "out", *short(model("llama")))
    assert len(column(taught(1, "out", "--teacher", shutil.copytree(teacher, tmp_path / "moved")), "loss")) == 3


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--dpo 0.1", "each say what is learnt"),
        ("--epsilon 8", "would give private or federated texts away"),
        ("--teacher-weight 1.5", "from 0 to 1"),
        ("--teacher nowhere", "cannot load the model 'nowhere'"),
        ("--add-tokens <new>", "another vocabulary"),
        ("--from-scratch --seq-len 200", "beyond the context of the teacher"),
    ],
)
def test_what_cannot_work_is_refused(taught, flags, said):
    with pytest.raises(Refused, match=said):
        taught(1, "out", flags)


def test_another_tokenizer_and_too_little_memory_are_refused(taught, teacher, tmp_path):
    tiny.byte_tokenizer().save_pretrained(other := shutil.copytree(teacher, tmp_path / "other"))
    with pytest.raises(Refused, match="another vocabulary"):
        taught(1, "out", "--teacher", other)
    with pytest.raises(Refused, match="does not fit .* add --teacher-quantize 4bit"):
        taught(1, "out", "--memory-gb 0.01")


@pytest.mark.long
def test_a_teacher_may_be_an_adapter_with_tokens_of_its_own(taught, pool, short, model, text, tmp_path):
    first = pool(1).train(tmp_path / "first", *short(model("llama")), "--lora 2 --add-tokens <x>")
    out = taught(1, "out", "--model", first / "model", "--teacher", first / "adapter")
    assert_follows(out, *expected(*(reference.load(first / "model") for _ in range(2)), first / "model", text))


def with_a_slow_disk(ranks, flags, cache):
    """Every exchange of the teacher's pass, which has a time-out, must find both ranks loaded."""
    build, val_loss, loaded = pipeline.Pipeline.build, split.val_loss, Path(cache).with_name("loaded")

    def slow(self, job):
        model = build(self, job)
        if ranks.rank:
            time.sleep(1)
            loaded.touch()
        return model

    def checking(*arguments):
        assert loaded.exists()
        return val_loss(*arguments)

    with mock.patch.object(pipeline.Pipeline, "build", slow), mock.patch.object(split, "val_loss", checking):
        needing_a_pipeline(ranks, flags, cache)


def fitting_on_rank_0_alone(ranks, flags, cache):
    with teacher_fits(lambda technique: not ranks.rank or technique.stages > 1):
        in_cache(ranks, flags, cache)


@pytest.mark.long(but_every=2)
@pytest.mark.parametrize("function", [with_a_slow_disk, fitting_on_rank_0_alone])
def test_unlike_ranks_load_the_teacher_together(taught, pool, function):
    assert len(column(taught(2, "out", function=function), "loss")) == 3 and "--pipeline 2" in pool(2).output


def with_no_room_for_the_teachers_blocks(ranks, flags, cache):
    def fullness(technique, team, rank, load, real=search.fullness):
        return real(technique, team, rank, load) if load.profile.trains or load.profile.derived.streamed else 2.0

    with mock.patch.object(search, "fullness", fullness), mock.patch("planning.devices.timed", lambda team, *_: team):
        in_cache(ranks, flags, cache)


def test_a_teacher_that_is_too_large_for_the_card_is_streamed(cards, short, model, tmp_path):  # noqa: F811
    teacher = model("llama", seed=1, num_hidden_layers=4)
    flags = words(*short(model("llama")), "--device cuda --precision fp32 --teacher", teacher, "--out")
    cards(1).call(in_cache, [*flags, str(tmp_path / "whole")], tmp_path / "cache")
    cards(1).call(with_no_room_for_the_teachers_blocks, [*flags, str(tmp_path / "streamed")], tmp_path / "other")
    assert "parameters, streaming 3 blocks" in cards(1).output
    assert_identical(tmp_path / "streamed", tmp_path / "whole")


def most_rows_of_logits(ranks, flags):
    class Logits(TorchDispatchMode):
        most = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            for x in tree_leaves(result) if function.overloadpacket.__name__ in ("_log_softmax", "new_empty") else ():
                self.most = max(self.most, x.numel() // 333 * (x.shape[-1] == 333))
            return result

    def gradients(*arguments):
        with logits:
            return train_ddp.gradients(*arguments)

    logits = Logits()
    with saving(loss_rows=5):
        train(ranks, flags, gradients=gradients)
    return logits.most


def test_only_a_chunk_of_the_logits_is_held(pool, short, model, teacher, text, tmp_path):
    flags = words(*short(model("llama")), "--teacher", teacher, "--out", tmp_path)
    assert pool(1).call(most_rows_of_logits, flags) == [5]
    assert_follows(tmp_path, *expected(reference.load(model("llama")), reference.load(teacher), model("llama"), text))
