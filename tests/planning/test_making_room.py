"""A rank that runs out of memory makes room, and the run ends as an unbroken one does."""

import re

import pytest
import reference
import tiny
from harness import (
    LAUNCH,
    ROOT,
    assert_close_weights,
    assert_follows,
    checkpoints,
    column,
    metrics,
    python,
    summary,
    torchrun,
    weights,
    words,
)

from system import restart

SCRIPT = ROOT / "tests" / "short_of_memory.py"
STEPS = 6


@pytest.fixture(scope="module")
def deep(model):
    return model("llama", num_hidden_layers=4)


@pytest.fixture
def flags(deep, text, tmp_path):
    shape = "--seq-len 32 --batch-size 8 --lr 1e-2 --warmup-steps 1 --eval-every 2 --samples 0 --shares equal"
    (tmp_path / "val.txt").write_text(tiny.text(10, seed=1))
    return words("--model", deep, "--data", text, "--val-data val.txt", shape, "--max-steps", STEPS, "--out out")


@pytest.fixture(scope="module")
def expected(deep, text):
    return reference.train(deep, reference.cut(reference.stream(deep, text), 32), 8, STEPS, 1e-2, 1)


def plant(folder, *faults, content=""):
    for fault in faults:
        (folder / f"oom-{fault}").write_text(content)


def assert_unbroken(folder, output, expected):
    trained, losses, norms = expected
    assert not list(folder.glob("oom-*")) and "Traceback" not in output and "nothing was trained" not in output
    assert_follows(folder / "out", losses, norms)
    assert_close_weights(weights(folder / "out"), trained.state_dict(), atol=1e-3)
    assert [row["step"] for row in metrics(folder / "out", "val_loss")] == [0, 2, 4, 6]
    assert output.splitlines()[-1].startswith("finished at step 6")


@pytest.mark.long
@pytest.mark.parametrize("way", ["--shard none", "--shard optimizer", "--shard model", "--pipeline 2"])
def test_in_every_part_of_a_step_and_under_every_split(start, flags, expected, tmp_path, way):
    plant(tmp_path, "forward-1-2", "backward-0-3", "optimizer-0-5", "evaluation-1-6")
    output = start(torchrun(2, SCRIPT, *flags, way, "--save-every 2 --overwrite"), cold=True).succeed(400)
    assert_unbroken(tmp_path, output, expected)
    assert re.findall(r"warning: rank (\d) ran out of memory", output) == ["1", "0", "0", "1"]
    assert "goes on with a plan that needs less" in output
    # Plain DDP saves the last whole step, unless the weights of its rank 0 were changing. A split has its checkpoints.
    resumed = list(map(int, re.findall(r"resuming +from step (\d)", output)))
    assert resumed == ([1, 2, 4, 6] if way == "--shard none" else [2, 4, 4])


@pytest.mark.long
def test_a_lone_process_makes_room_and_loses_no_step(start, flags, expected, tmp_path):
    plant(tmp_path, "backward-0-4")
    output = start(python(SCRIPT, *flags, "--overwrite"), cold=True).succeed(200)
    assert_unbroken(tmp_path, output, expected)
    before, after = map(int, re.findall(r"micro-batches \d+ of (\d+)", output))
    assert after <= before // 2 and summary(tmp_path / "out")["micro_batch_size"] == [after]
    assert "resuming   from step 3" in output and "ran out of memory" in (tmp_path / "out" / "report.html").read_text()


@pytest.mark.long
def test_an_overwrite_that_had_not_begun_still_happens(start, pool, flags, expected, tmp_path):
    pool(1).train(tmp_path / "out", *flags, "--val-data", tmp_path / "val.txt", "--lr 0.5 --stop-after 1")
    plant(tmp_path, "loading-0-0")
    output = start(python(SCRIPT, *flags, "--overwrite"), cold=True).succeed(200)
    assert_unbroken(tmp_path, output, expected)


@pytest.mark.long
def test_it_gives_up_in_one_line_once_no_plan_needs_less(start, flags, tmp_path):
    plant(tmp_path, "forward-0-3", content="always")
    run = start(python(SCRIPT, *flags, "--micro-batch-size 1 --activation-checkpointing"), cold=True)
    assert run.wait(200) and "Traceback" not in run.output and run.output.count("no plan needs less") == 1
    assert len(run.errors) == 1 and "can save no more" in run.errors[0]
    assert checkpoints(tmp_path / "out") == [2] and len(column(tmp_path / "out", "loss")) == 2


@pytest.mark.long
def test_it_stays_at_its_least_and_does_not_go_back_to_a_plan_that_has_failed(start, flags, tmp_path):
    plant(tmp_path, "forward-0-3", "backward-0-3")
    output = start(python(SCRIPT, *flags, "--batch-size 2 --activation-checkpointing"), cold=True).succeed(200)
    assert re.findall(r"micro-batches \d+ of (\d+)", output) == ["2", "1", "1"]


def test_restarts_end_once_they_get_no_further(monkeypatch):
    def after(rank, is_at_its_least, step=None):
        steps = step and (lambda: (0, step))
        note = restart.Recovery([9, 9], 4, True, is_at_its_least, steps).next_note(rank)
        monkeypatch.setenv(restart.VARIABLE, note.as_json() if note else "{}")
        return note

    assert after(0, False, 2) and after(0, False).step == 2  # the second time, while it loads
    assert after(1, True, 2) and not after(0, True, 2)  # rank 1 could still make room
    assert after(0, False, 2) and after(0, True, 3) and not after(0, True)


@pytest.mark.long
def test_a_real_shortage_under_the_launcher(start, deep, text, tmp_path):
    """The plan is told of far more memory than the limit leaves, so its first micro-batch cannot be had."""
    shape = "--from-scratch --tokenizer char --layers 64 --width 128 --seq-len 2560 --batch-size 1 --max-steps 1"
    (book := tmp_path / "book.txt").write_text(text.read_text() * 8)
    command = python(LAUNCH, "--nproc-per-node 1 --model", deep, "--data", book, shape)
    command += words("--val-fraction 0 --samples 0 --memory-gb 20")
    output = start(["prlimit", f"--data={1500 * 2**20}", *command, "--out", "out"]).succeed(300)
    assert "ran out of memory" in output and "recomputing" in output and summary(tmp_path / "out")["steps"] == 1
