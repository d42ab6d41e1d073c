"""Real signals to real processes."""

import os
import pty
import signal
import termios
import time
from contextlib import suppress

import pytest
from harness import (
    ROOT,
    TRAIN,
    Refused,
    alive,
    assert_identical,
    checkpoints,
    metrics,
    python,
    summary,
    torchrun,
    wait_until,
)

SLOW = ROOT / "tests" / "slow.py"
LONG = "--max-steps 100000 --warmup-steps 0 --dropout 0.1 --micro-batch-size 1"


def assert_goes_on_exactly(pool, flags, out, size=2):
    """From the checkpoint at the last logged step, to the weights of a run that nobody disturbed."""
    step = checkpoints(out)[-1]
    assert step == metrics(out)[-1]["step"] == summary(out)["steps"]
    pool(size).train(out, *flags, "--stop-after", step + 2)
    assert f"from step {step} " in pool(size).output
    assert_identical(out, pool(size).train(out.with_name("unbroken"), *flags, "--stop-after", step + 2))


@pytest.mark.parametrize("target", ["torchrun", pytest.param("one worker", marks=pytest.mark.long)])
def test_a_stop_signal_saves_and_exits(start, pool, job, tmp_path, target):
    run, out = start(torchrun(2, TRAIN, *job, LONG, "--out out")), tmp_path / "out"
    run.until(lambda: len(metrics(out)) > 2)
    with pytest.raises(Refused, match="another run is using"):
        pool(1).train(out, *job, LONG, "--overwrite")
    os.kill(*((run.popen.pid, signal.SIGINT) if target == "torchrun" else (run.workers()[1], signal.SIGTERM)))
    assert run.wait(25) == 0 or target == "torchrun"  # which exits 1 after any signal of its own
    assert "stopped and saved" in run.output and not run.errors
    assert_goes_on_exactly(pool, (*job, LONG), out)


@pytest.mark.long
def test_closing_the_terminal_saves(start, pool, job, tmp_path):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 120))
    os.set_blocking(screen, False)
    run = start(torchrun(2, TRAIN, *job, LONG, "--out out"), stdout=terminal, stderr=terminal, cold=True)
    os.close(terminal)
    shown = bytearray()

    def has_a_bar():
        with suppress(BlockingIOError):
            shown.extend(os.read(screen, 2**16))
        return b"tokens/s" in shown

    run.until(has_a_bar)
    assert b"\r  0%|" in shown and b"left" in shown
    os.close(screen)  # from here on, every write fails
    run.popen.send_signal(signal.SIGHUP)
    run.wait(25)
    assert_goes_on_exactly(pool, (*job, LONG), tmp_path / "out")


@pytest.mark.long
def test_one_process_stops_on_ctrl_c(start, job, tmp_path):
    run = start(python(TRAIN, *job, LONG, "--out out"), env={"OMP_NUM_THREADS": "1"})
    run.until(lambda: metrics(tmp_path / "out"))
    run.popen.send_signal(signal.SIGINT)
    assert "Traceback" not in run.succeed(25)
    assert checkpoints(tmp_path / "out") == [metrics(tmp_path / "out")[-1]["step"]]


@pytest.mark.parametrize("part", [pytest.param("step", marks=pytest.mark.long), "micro-batch", "evaluation"])
@pytest.mark.long
def test_a_signal_does_not_wait_for_a_long_step_or_evaluation(start, pool, job, tmp_path, part):
    """Each would take 40 s or more, and torchrun allows 30."""
    flags = (
        *job,
        LONG,
        "--seq-len 4 --batch-size 40 --val-fraction 0.5 --eval-every",
        3 if part == "evaluation" else 9999,
    )
    run, out = start(torchrun(2, SLOW, part, *flags, "--out out")), tmp_path / "out"
    run.until(lambda: metrics(out))
    (tmp_path / "slow").touch()
    run.until((tmp_path / "reached").exists)
    run.popen.send_signal(signal.SIGTERM)
    run.wait(25)
    assert "stopped and saved" in run.output
    assert_goes_on_exactly(pool, flags, out)
    assert metrics(out, "val_loss") == metrics(tmp_path / "unbroken", "val_loss")  # one that was cut off is made up


@pytest.mark.long
def test_tokenizing_stops_at_a_signal_and_outlasts_any_time_out(start, job, tmp_path):
    (tmp_path / "slow").touch()
    command, env = (SLOW, "tokenizing", *job, "--max-steps 1 --timeout 10 --out out"), {"HOMETRAIN_CACHE": "cache"}
    run = start(torchrun(2, *command), env=env)
    run.until((tmp_path / "reached").exists)
    os.kill(run.workers()[1], signal.SIGTERM)
    assert "stopped before training began" in run.succeed(25)
    assert not list(tmp_path.glob("cache/[0-9a-f]*/ids.bin"))
    assert "finished" in start(torchrun(2, *command), env=env).succeed()  # 14 s of tokenizing


@pytest.mark.long
def test_a_kill_during_a_save_leaves_the_checkpoint_before_and_no_orphan(start, pool, job, tmp_path):
    flags, out = (*job, LONG, "--save-every 2"), tmp_path / "out"
    run = start(torchrun(2, SLOW, "save", *flags, "--out out"))
    run.until(lambda: checkpoints(out))
    (tmp_path / "slow").touch()
    run.until((tmp_path / "reached").exists)
    workers, step = run.workers(), checkpoints(out)[-1]
    run.popen.kill()
    wait_until(lambda: not any(map(alive, workers)), 10)
    assert len(workers) == 2 and list(out.glob("checkpoints/.*.partial"))
    pool(2).train(out, *flags, "--stop-after", step + 3)  # so the dead run's lock blocks nobody
    assert f"from step {step} " in pool(2).output and not list(out.glob("checkpoints/.*"))
    assert_identical(out, pool(2).train(tmp_path / "unbroken", *flags, "--stop-after", step + 3))


@pytest.mark.long
def test_no_worker_outlives_a_torchrun_killed_while_they_start(start, job):
    run = start(torchrun(2, TRAIN, *job, LONG), cold=True)
    run.until(lambda: len(run.workers()) == 2)
    workers = run.workers()
    run.popen.kill()
    wait_until(lambda: not any(map(alive, workers)), 60)
    assert "devices" not in run.output


@pytest.mark.long
def test_max_restarts_goes_on_after_each_rank_has_died(start, pool, job, tmp_path):
    flags, out = (*job, LONG, "--save-every 5"), tmp_path / "out"
    run = start(torchrun(2, "--max-restarts=2", TRAIN, *flags, "--overwrite --out out"))
    for rank in (1, 0):
        before = max(checkpoints(out), default=0)
        run.until(lambda: max(checkpoints(out), default=0) > before + 5)  # noqa: B023
        workers = run.workers()
        os.kill(workers[rank], signal.SIGKILL)
        wait_until(lambda: not any(map(alive, workers)), 25)  # noqa: B023
    run.until(lambda: run.output.count("resuming") == 2)
    time.sleep(1)
    os.kill(run.workers()[0], signal.SIGTERM)
    run.succeed(25)
    assert_goes_on_exactly(pool, flags, out)
