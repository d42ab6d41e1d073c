"""The planner compiles a long run on a card, and goes on without the compiler if that is missing or fails."""

import json
import os
import re
import threading
from functools import partial
from unittest import mock

import pytest
import shapes
import tiny
import torch
from harness import ROOT, Refused, assert_close_weights, checkpoints, column, python, summary, torchrun, weights, words
from simulated_card import record
from test_simulated_card import cards  # noqa: F401
from worker import train

from errors import Cause
from system import restart
from system.failures import errors_end_all_ranks

pytestmark = pytest.mark.slow
pytest.importorskip("peft")
LONG = "--max-steps 1000000 --stop-after 2"


@pytest.fixture
def flags(model, chats):
    common = "--seq-len 128 --batch-size 4 --warmup-steps 1 --lr 1e-2 --shares equal --samples 0"
    return words("--model", model("llama"), "--data", chats, common)


def graphs(ranks, flags, broken_on=None):
    """Train as a script does whose ranks can start again."""

    def no_compiler(graph, inputs):
        raise RuntimeError("Failed to find C compiler")

    compile = partial(torch.compile, backend=no_compiler) if ranks.rank == broken_on else torch.compile
    with mock.patch.object(ranks.peers, "may_restart", True), mock.patch("torch.compile", compile):
        train(ranks, flags)
    ranks.peers.recovery = None
    return len(record.graphs)


@pytest.mark.parametrize(
    ("more", "compiles"),
    [
        (LONG, True),
        ("--max-steps 2", False),
        (f"{LONG} --no-compile", False),
        pytest.param(f"{LONG} --lora 2 --noise-multiplier 1", False, marks=pytest.mark.long),
        pytest.param("--epochs auto --stop-after 2", False, marks=pytest.mark.long),
    ],
)
@pytest.mark.long(but_every=5)
def test_a_card_compiles_where_that_pays(cards, flags, tmp_path, more, compiles):  # noqa: F811
    assert (cards(1).call(graphs, words(*flags, more, "--out", tmp_path))[0] > 2) == compiles
    assert summary(tmp_path)["settings"]["compiled"] == compiles == ("compile    torch.compile" in cards(1).output)
    assert "--compile" not in (tmp_path / "flags.txt").read_text()  # so that other cards choose afresh


def test_what_cannot_be_compiled_is_not(cards, flags, model, tmp_path):  # noqa: F811
    command = words(*flags, LONG, "--model", model("mixtral"), "--balance-loss 0.1 --out", tmp_path)
    assert cards(1).call(graphs, command) == [0]


def test_a_cpu_never_compiles_unasked(pool, flags, tmp_path):
    pool(1).call(graphs, words(*flags, LONG, "--device cpu --out", tmp_path))
    assert not summary(tmp_path)["settings"]["compiled"]


@pytest.mark.long
def test_if_one_rank_has_no_compiler_none_compiles_and_the_run_says_so(cards, flags, tmp_path):  # noqa: F811
    assert cards(2).call(graphs, words(*flags, LONG, "--lean --out", tmp_path), 1) == [1, 0]  # only the trial's
    assert re.search("warning: torch.compile failed .* goes on without it.*python3-dev", cards(2).output)
    assert "Failed to find C compiler" in cards(2).output and checkpoints(tmp_path) == [2]


def test_a_compiler_that_was_asked_for_must_work(cards, flags, tmp_path):  # noqa: F811
    with pytest.raises(Refused, match="--compile failed .*C compiler.*drop the flag"):
        cards(1).call(graphs, words(*flags, "--compile --out", tmp_path), 0)


@pytest.mark.parametrize("error", [RuntimeError("CUDA error: an illegal memory access"), torch.OutOfMemoryError()])
@pytest.mark.parametrize("by_choice", [True, False])
def test_a_kernels_fault_and_a_lack_of_memory_end_only_the_compiling(error, by_choice, monkeypatch):
    monkeypatch.setenv(restart.VARIABLE, restart.Note(ran_out=0, at_their_least=[0]).as_json())
    recovery = restart.Recovery([9], 4, False, True, may_stop_compiling=by_choice)
    peers = mock.Mock(recovery=recovery, stop=threading.Event(), rank=0, discreet=False)
    peers.fail.side_effect = SystemExit
    with pytest.raises(SystemExit), errors_end_all_ranks(peers):
        raise error
    said, options = peers.fail.call_args
    assert (options.get("cause") == Cause.RESTART and bool(json.loads(said[0])["compile_failure"])) == by_choice


FAILS_IN_STEP_2 = """
import functools, sys, torch
sys.path.insert(0, {root!r})
import train_ddp

step, forward = 0, train_ddp.optim.set_lr


def backend(graph, inputs):
    def run(*arguments):
        if step == 2 and train_ddp.dist.get_rank() == 1:
            raise RuntimeError("out of resource: shared memory")
        return graph.forward(*arguments)

    return run


def counting(*arguments):
    global step
    step += 1
    forward(*arguments)


torch.compile = functools.partial(torch.compile, backend=backend)
train_ddp.optim.set_lr = counting
train_ddp.main()
"""


def on_simulated_cards(start, ranks, script, *flags):
    command = (torchrun(ranks) if ranks > 1 else python()) + words(ROOT / "tests/simulated_card.py", script, *flags)
    path = os.pathsep.join([str(ROOT / "tests"), os.environ["PYTHONPATH"]])
    return start(command, {"HIDDEN_PACKAGES": "", "PYTHONPATH": path}, cold=True).succeed(300)


@pytest.mark.long
def test_a_compiler_that_fails_in_a_later_step_loses_nothing(start, cards, flags, tmp_path):  # noqa: F811
    (tmp_path / "fails.py").write_text(FAILS_IN_STEP_2.format(root=str(ROOT)))
    command = words(*flags, LONG, "--stop-after 3 --precision fp32 --out")
    output = on_simulated_cards(start, 2, tmp_path / "fails.py", *command, "out")
    assert "torch.compile failed (out of resource" in output and "from step 1" in output
    cards(2).call(graphs, words(*command, tmp_path / "plain", "--no-compile"))
    assert column(tmp_path / "out", "loss") == pytest.approx(column(tmp_path / "plain", "loss"), rel=1e-5)
    assert_close_weights(weights(tmp_path / "out"), weights(tmp_path / "plain"))


def graphs_if_start_up_were_free(ranks, flags):
    with mock.patch("planning.fast_path.START_UP_SECONDS", 0):
        return graphs(ranks, flags)


@pytest.mark.long
def test_qlora_of_a_qwen_3_5_trains_pauses_resumes_and_exports_on_it(cards, pool, flags, tmp_path):  # noqa: F811
    base = tiny.save_with_tower("qwen3_5", tmp_path / "base")
    command = words(*flags, "--model", base, "--lora 4 --quantize 4bit --max-steps 6 --out")
    for pause in ("--stop-after 3", ""):
        (count,) = cards(1).call(graphs_if_start_up_were_free, words(*command, tmp_path / "card", pause))
        assert 2 < count < 16 and summary(tmp_path / "card")["settings"]["compiled"]
    exact = pool(1).train(tmp_path / "cpu", *command[:-1], "--device cpu")
    assert column(tmp_path / "card", "loss") == pytest.approx(column(exact, "loss"), rel=0.005)
    torch.testing.assert_close(weights(tmp_path / "card"), weights(exact), rtol=0, atol=0.1)


@pytest.mark.parametrize(("steps", "compiles"), [(5, False), (5000, True)])
def test_a_plan_for_other_cards_makes_the_same_choice(pool, tmp_path, steps, compiles):
    folder = shapes.write_config("Qwen3-1.7B", tmp_path)
    pool(1).call(train, words("--model", folder, "--cards 3090 --lora 8 --max-steps", steps))
    assert ("compile    torch.compile" in pool(1).output) == compiles
