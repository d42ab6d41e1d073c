"""The planner chooses a way that keeps the result, and its refusals are true."""

import json
import re
import shlex
from contextlib import ExitStack
from dataclasses import replace
from unittest import mock

import pytest
import reference
from harness import (
    LAUNCH,
    ROOT,
    TRAIN,
    Refused,
    assert_close_weights,
    assert_follows,
    copy_of_the_checkout,
    python,
    summary,
    torchrun,
    weights,
    words,
)

import config
import train_ddp
from planning import advice, own_functions
from planning.records import Speeds
from system import launcher

LAYERS = 6
RELEASED = ROOT / "tests" / "release3" / "train_ddp.py.txt"
ALIKE = Speeds(products=1e9, memory=1e10, bus=1e10, link=1e9)


def row(output, label):
    found = re.search(f"^{label} +(.*)", output, re.MULTILINE)
    return found[1] if found else ""


def with_budget(ranks, flags, megabytes, link=1e9, changed=()):
    """Train in so many MiB beyond the process's own, at speeds that do not depend on this machine's load."""
    own = {name: lambda *args, name=name: getattr(train_ddp.PLAIN_DDP, name)(*args) for name in changed}
    budgets, seen = ",".join(str(each / 1024) for each in megabytes), []

    def after_step(outcome):
        seen.append(outcome.step)
        return outcome

    with ExitStack() as stack:
        stack.enter_context(mock.patch("planning.devices.memory_in_use", lambda device: 0))
        stack.enter_context(mock.patch.dict("planning.devices.LIBRARIES", cpu=0, cuda=0))
        stack.enter_context(mock.patch("planning.devices.measured_speeds", lambda *_: replace(ALIKE, link=link)))
        strategy = replace(train_ddp.PLAIN_DDP, after_step=after_step, **own)
        train_ddp.train(config.parse([*flags, "--memory-gb", budgets]), ranks, strategy)
    return seen


@pytest.fixture(scope="module")
def deep(model):
    return model("llama", num_hidden_layers=LAYERS)


@pytest.fixture(scope="module")
def flags(deep, text):
    shape = "--seq-len 64 --batch-size 4 --lr 1e-2 --max-steps 3 --warmup-steps 1 --val-fraction 0 --samples 0"
    return lambda *more: words("--model", deep, "--data", text, shape, "--device cpu --shares equal", *more)


@pytest.fixture(scope="module")
def expected(deep, text):
    return reference.train(deep, reference.cut(reference.stream(deep, text), 64), 4, 3, 1e-2, 1)


def assert_as_one_process(out, expected):
    trained, losses, norms = expected
    assert_follows(out, losses, norms)
    assert_close_weights(weights(out), trained.state_dict(), atol=1e-3)


@pytest.mark.parametrize(
    ("given", "megabytes", "link", "chosen"),
    [
        ("", (9, 9), 1e9, "^$"),
        ("--shard none", (9, 2.4), 1e6, r"^recomputing 0 \+ [1-5] blocks"),
        ("", (2.4, 2.4), 1e9, "^--shard optimizer:"),
        ("", (2.4, 2.4), 1e6, "^--pipeline 2:"),
        ("", (1.3, 1.3), 1e6, "^--pipeline 2, recomputing"),
        ("--shard model", (1.7, 1.7), 1e6, "^--shard model, recomputing"),
    ],
)
@pytest.mark.long(but_every=3)
def test_the_way_that_it_chooses_gives_the_result_of_one_process(
    pool, flags, expected, tmp_path, given, megabytes, link, chosen
):
    pool(2).call(with_budget, flags(given, "--out", tmp_path), megabytes, link, seconds=60)
    assert re.search(chosen, row(pool(2).output, "chosen")), pool(2).output
    assert_as_one_process(tmp_path, expected)
    assert all(
        1.1 * planned <= most for planned, most in zip(summary(tmp_path)["planned_memory_mb"], megabytes, strict=True)
    )


def test_a_run_keeps_the_users_flags_and_is_planned_afresh_on_other_cards(pool, flags, expected, tmp_path):
    pool(2).call(with_budget, flags("--stop-after 1 --out", tmp_path), (1.3, 1.3), 1e6, seconds=60)
    saved = json.loads((tmp_path / "checkpoints" / "step-1" / "state.json").read_text())["settings"]
    for settings in (saved, summary(tmp_path)["settings"]):
        assert settings["chosen"] == ["--pipeline 2"] and not (
            settings["pipeline"] or settings["activation_checkpointing"]
        )
    pool(2).call(with_budget, flags("--out", tmp_path), (9, 9), seconds=60)
    assert not row(pool(2).output, "(?:chosen|changed|pipeline)") and row(pool(2).output, "resuming")
    assert_as_one_process(tmp_path, expected)


def blocks_run_again(ranks, flags, megabytes):
    calls = []

    def build(job, real=train_ddp.build):
        model = real(job)
        for number, block in enumerate(model.lm.model.layers):
            block.input_layernorm.register_forward_hook(lambda *_, number=number: calls.append(number))
        return model

    with mock.patch.object(train_ddp, "PLAIN_DDP", replace(train_ddp.PLAIN_DDP, build=build)):
        with_budget(ranks, flags, megabytes)
    return [calls.count(number) > calls.count(LAYERS - 1) for number in range(LAYERS)].count(True)


def test_it_recomputes_only_as_many_blocks_as_the_memory_demands(pool, flags, tmp_path):
    counts = []
    for megabytes in (2.55, 2.35, 2.15):
        command = flags("--micro-batch-size 1 --max-steps 1 --overwrite --out", tmp_path)
        (count,) = pool(1).call(blocks_run_again, command, [megabytes], seconds=60)
        assert row(pool(1).output, "chosen").startswith(f"recomputing {count} block")
        counts.append(count)
    assert 0 < counts[0] < counts[1] < counts[2] < LAYERS


def test_a_script_with_its_own_functions_is_told_and_not_split(pool, flags, expected, tmp_path):
    command = flags("--out", tmp_path)
    with pytest.raises(Refused, match="--pipeline 2.*would fit: a split would replace this script's own clip"):
        pool(2).call(with_budget, command, (1.3, 1.3), 1e6, ["clip"], seconds=60)
    assert pool(2).call(with_budget, command, (2.4, 2.4), 1e6, ["clip"], seconds=60) == [[1, 2, 3]] * 2
    assert "own clip, so it is not split; give --pipeline 2" in row(pool(2).output, "not chosen")
    assert "pipeline" not in row(pool(2).output, "chosen")
    assert_as_one_process(tmp_path, expected)


def test_the_digests_are_those_of_the_functions_as_shipped():
    now = {name: own_functions.digest(getattr(train_ddp.PLAIN_DDP, name)) for name in own_functions.AS_SHIPPED}
    assert now == own_functions.AS_SHIPPED and not own_functions.own_functions(train_ddp.PLAIN_DDP, train_ddp.fit)


@pytest.mark.parametrize(
    ("old", "new", "own"),
    [
        ("# not .item(), which", "# another comment, which", []),
        ("run.log(done)", "run.log(done); print(done)", []),
        ("total += loss.detach()", "total += 2 * loss.detach()", ["gradients"]),
        ("**hardware.amp(job.dtype))", "enabled=False)", ["gradients", "val_loss"]),
        ("strategy.clip(cfg, model)", "nn.utils.clip_grad_norm_(model.parameters(), 1)", ["clip"]),
    ],
)
def test_an_edited_copy_is_told_from_an_unchanged_one(tmp_path, old, new, own):
    assert TRAIN.read_text().count(old) == 1
    (copy := tmp_path / "mine.py").write_text(source := TRAIN.read_text().replace(old, new))
    exec(compile(source, copy, "exec"), scope := {"__name__": "mine"})
    assert own_functions.own_functions(scope["PLAIN_DDP"], scope["fit"]) == own


def test_the_refusal_has_a_command_that_runs_with_the_plan_that_it_showed(pool, flags, tmp_path):
    pytest.importorskip("peft")
    out = tmp_path / "two words"
    with pytest.raises(Refused, match="would fit with --lora 16.*changes the result") as refusal:
        pool(1).call(with_budget, flags("--out", out), [1.7], seconds=60)
    promised, way = row(pool(1).output, "rank 0"), row(pool(1).output, "instead")
    pasted = shlex.split(str(refusal.value).partition("the command that fits is: ")[2])
    pool(1).call(with_budget, pasted[pasted.index("--model") :], [1.7], seconds=60)
    assert summary(out)["steps"] == 3 and row(pool(1).output, "chosen").partition(":")[0] in way
    assert promised.startswith(f"{summary(out)['planned_memory_mb'][0]:.2f} MiB of")


@pytest.mark.parametrize(
    "typed",
    [
        "--data a.txt 'b c.txt' --data-weights 3 0.1234567 --betas 0.8 0.9 --lr 1e-5 --epochs auto --shard none",
        "--memory-gb 22,10.5 --pipeline 2 --pipeline-layers 3 4 --lora 4 --lora-targets q_proj --skip-merge",
        "--cards 3090,4060ti:16,11.5 --from-scratch",
    ],
)
def test_a_command_is_written_as_it_was_read(typed, monkeypatch):
    monkeypatch.setenv(launcher.OWN_FLAGS, "")
    monkeypatch.delenv(launcher.OWN_FLAGS)
    launcher.note_own_flags(["--nnodes", "2", "--seed", "1", "--node_rank=1"])
    cfg = config.parse(shlex.split(typed))
    bash, script, *pasted = shlex.split(advice.command(cfg.typed_flags))
    assert (bash, script[-9:], pasted[:3]) == ("bash", "launch.sh", ["--nnodes", "2", "--node_rank=1"])
    again = config.parse(pasted[3:])
    assert again == cfg and list(map(str, again.cards)) == list(map(str, cfg.cards))


@pytest.mark.long
@pytest.mark.parametrize("by_the_launcher", [False, True])
def test_a_card_that_would_only_slow_the_run_is_left_out(start, flags, expected, tmp_path, by_the_launcher):
    """Rank 0 has room for nothing, so rank 1 becomes the only rank, and writes the run."""
    program = python(LAUNCH) if by_the_launcher else torchrun(2, TRAIN)
    output = start([*program, *flags("--memory-gb 0.01,8 --out out")], cold=True).succeed(240)
    assert row(output, "chosen").startswith("leaving out rank 0") and "finished at step 3" in output
    assert len(summary(tmp_path / "out")["peak_memory_mb"]) == 1
    assert_as_one_process(tmp_path / "out", expected)


# Measured speeds would decide the split: where the cores are slow beside the loopback, --shard model is the faster.
OVER_A_SLOW_LINK = """
import runpy
from unittest import mock

from planning.records import Speeds

with mock.patch("planning.devices.measured_speeds", return_value=Speeds(1e11, 1e10, 1e10, link=1e8)):
    runpy.run_module("mine", run_name="__main__", alter_sys=True)
"""


@pytest.mark.long
def test_a_script_that_does_not_name_its_changes_is_not_split_behind_its_back(start, job, large, tmp_path):
    copy = copy_of_the_checkout(tmp_path / "copy", "techniques")
    (copy / "mine.py").write_text(RELEASED.read_text().replace("technique, own)", "technique)"))
    (copy / "slow_link.py").write_text(OVER_A_SLOW_LINK)
    output = start(torchrun(2, copy / "slow_link.py", *job, *large, "--dry-run --memory-gb 13.5")).succeed()
    assert "so it is not split; give --pipeline 2" in row(output, "too large") and not row(output, "chosen")
