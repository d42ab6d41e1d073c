"""PCs that come and go. Each is a launcher with an --out and a cache, and they meet on loopback by a code."""

import re
import shutil
import signal

import netns
import pytest
from harness import (
    LAUNCH,
    Refused,
    assert_identical,
    assert_same_to_rounding,
    checkpoints,
    copy_of_the_checkout,
    free_port,
    metrics,
    python,
    summary,
    words,
)
from test_rounds import as_pcs

import launch
from errors import UserError

# So low a rate keeps rounding from growing over the hundreds of steps that pass while a PC starts.
LONG = "--max-steps 100000 --warmup-steps 0 --lr 1e-5 --val-fraction 0.1 --eval-every 20"


@pytest.fixture
def pc(start, job, model):
    """pc(0, "1:3") starts PC 0, and then pc(1) one that joins. With `on`, they are namespaces and not on loopback."""
    port, codes = free_port(), []

    def run(number, nnodes=None, *flags, script=LAUNCH, on=None, usual=(*job, LONG)):
        env = {"HIDDEN_PACKAGES": "", "HOMETRAIN_CACHE": f"cache{number}"}
        program = [*(on.on(number) if on else ()), *python(script, f"--nproc-per-node 1 --out pc{number}")]
        if number:
            return start([*program, *words("--device cpu", *flags)], env | {launch.CODE: codes[0]})
        where = f"--nnodes {nnodes} --master-port {port}", "" if on else "--master-addr 127.0.0.1"
        first = start([*program, *words(*usual, "--model", model("llama"), *where, *flags)], env)
        first.until(lambda: netns.code_in(first.output))
        codes.append(netns.code_in(first.output))
        assert codes[-1] == codes[0]
        return first

    return run


def only_on_loopback(*runs):
    return all(address.endswith("7F") for run in runs for address in run.listening())


@pytest.fixture
def assert_unbroken(pool, job, model, tmp_path):
    def check(out):
        step = checkpoints(out)[-1]
        alone = pool(1).train(tmp_path / "alone", *job, "--model", model("llama"), LONG, "--stop-after", step)
        assert_same_to_rounding(out, alone)
        assert [row["step"] for row in metrics(out)] == list(range(1, step + 1))

    return check


def last(out):
    return max((row["step"] for row in metrics(out)), default=0)


def steps_on(run, out):
    goal = last(out) + 3
    run.until(lambda: last(out) >= goal)


@pytest.mark.long
def test_with_fixed_pcs_a_survivor_saves_and_waits_and_its_checkpoint_is_used(
    pc, pool, job, model, assert_unbroken, tmp_path
):
    out = tmp_path / "pc0"
    first, second = pc(0, 2), pc(1)
    steps_on(first, out)
    assert only_on_loopback(first, second)
    first.kill()
    second.until(lambda: re.search("lost contact.*\n.*waiting for PC 0", second.output), 30)
    (saved,) = checkpoints(tmp_path / "pc1")
    assert abs(saved - last(out)) <= 1 and not checkpoints(out)

    first = pc(0, 2)
    first.until(lambda: last(out) > saved + 3)
    assert re.search(f"PC 1 has.*step {saved}\n(.*\n)*resuming", first.output)
    assert second.output.count("fetching the") == 2 and "Traceback" not in second.output  # the model and the tokens
    second.signal_all(signal.SIGSTOP)
    first.popen.send_signal(signal.SIGINT)
    assert first.wait(30) == 1 and "rank 1 has been silent" in first.errors[0]
    assert f"has saved step {last(out)} " in first.output and checkpoints(out)[-1] == last(out)
    second.kill()
    pool(1).train(out, *job, "--model", model("llama"), LONG, "--stop-after", last(out) + 1)
    assert_unbroken(out)


@pytest.mark.long
def test_pcs_come_and_go(pc, assert_unbroken, tmp_path):
    out, other = tmp_path / "pc0", tmp_path / "pc1"
    first, second = pc(0, "1:3"), pc(1)
    first.until(lambda: re.search(r"starting with PC 0, PC 1\n(.*\n)*step \d+/", first.output))
    steps_on(first, out)
    assert only_on_loopback(first, second)

    first.popen.send_signal(signal.SIGINT)  # only this PC leaves
    assert first.wait(30) == 130 and summary(out)["steps"] == last(out)
    second.until(lambda: last(other) > last(out))
    assert f"from step {last(out)} " in second.output

    first = pc(0, "1:3")
    first.until(lambda: re.search("fetching(.*\n)*resuming", first.output))
    steps_on(first, out)
    starts = first.output.count("resuming")
    assert "fetching" in first.output and "to take in PC 0" in second.output

    stranger = pc(2, None, "--seed 1")
    assert stranger.wait() == 1 and "--seed" in stranger.errors[0]
    first.until(lambda: first.output.count("resuming") == starts + 1)
    steps_on(first, out)

    second.kill()
    first.until(lambda: first.output.count("resuming") == starts + 2, 60)
    first.popen.send_signal(signal.SIGTERM)
    assert first.wait(30) == 143 and not first.errors and "Traceback" not in first.output + second.output
    assert_unbroken(out)


@pytest.mark.long
def test_without_pc_0_the_others_go_on_together_and_take_in_one_that_returns(pc, assert_unbroken, tmp_path):
    out = tmp_path / "pc1"
    first, second = pc(0, "2:3"), pc(1)
    second.until(lambda: "this is PC 1" in second.output)
    third = pc(2)
    third.until(lambda: re.search(r"step \d+/", third.output), 150)
    first.kill()
    third.until(lambda: re.search(r"starting with PC 1, PC 2\n(.*\n)*step \d+/", third.output), 150)
    third.kill()
    third = pc(2)
    third.until(lambda: re.search(r"step \d+/", third.output), 150)
    steps_on(second, out)
    second.popen.send_signal(signal.SIGTERM)
    assert second.wait(30) == 143 and "fetching the" not in third.output
    assert_unbroken(out)


@pytest.mark.long
def test_a_split_model_goes_on_if_the_cards_hold_it_and_else_waits(pc, tmp_path):
    """PC 0 can hold the model alone only as long as it has the memory."""
    out, flags = tmp_path / "pc0", "--pipeline 2 --save-every 5"
    first, second = pc(0, "1:2", flags), pc(1)
    first.until(lambda: checkpoints(out))
    second.kill()
    first.until(lambda: "resuming" in first.output, 60)
    first.popen.send_signal(signal.SIGTERM)
    assert first.wait(30) == 143
    first = pc(0, "1:2", flags, "--memory-gb 0.01")
    first.until(lambda: "waiting for PC 1, since PC 0 cannot go on alone" in first.output)


@pytest.mark.long
def test_federated_pcs_name_their_own_data_and_a_range_that_finishes_ends_them_all(pc, text, tmp_path):
    (tmp_path / "own.txt").write_text(text.read_text()[::-1])
    first = pc(0, "2:3", "--federated --local-steps 2 --max-steps 4 --no-secure-sum")
    assert "no data will be sent" in first.output and "--data ITS_FILES --no-secure-sum" in first.output
    runs = [first, pc(1, None, "--data own.txt --no-secure-sum")]
    assert all("finished at step 4" in run.succeed() for run in runs)
    assert "val_loss_client_1" in summary(tmp_path / "pc0") and (tmp_path / "pc1" / "model").exists()
    assert "own.txt" not in first.output and "fetching the tokens" not in runs[1].output


@pytest.mark.long
def test_a_checkpoint_on_another_pc_is_fetched_with_its_log_and_best_step(pool, job, tmp_path):
    flags = words(*job, "--max-steps 8 --eval-every 1 --lr 0.6 --warmup-steps 8 --grad-clip 0")
    pool(2).call(as_pcs, flags, tmp_path / "unbroken")
    assert 0 < summary(tmp_path / "unbroken/pc0")["best_step"] < 6
    pool(2).call(as_pcs, [*flags, "--stop-after", "6"], tmp_path)
    (tmp_path / "pc0").rename(tmp_path / "pc1")
    with pytest.raises(Refused, match="PC 1 has the run's furthest checkpoint, of step 6; copy its --out"):
        pool(2).call(as_pcs, [*flags, "--eval-only"], tmp_path)
    pool(2).call(as_pcs, flags, tmp_path)
    assert "from step 6" in pool(2).output and "warning" not in pool(2).output
    assert_identical(tmp_path / "pc0", tmp_path / "unbroken/pc0")
    bests = [(tmp_path / out / "best/model.safetensors").read_bytes() for out in ("pc0", "unbroken/pc0")]
    assert bests[0] == bests[1]


@pytest.mark.long
def test_another_run_on_another_pc_is_left_alone(pool, job, tmp_path):
    flags = words(*job, "--max-steps 8")
    pool(1).train(tmp_path / "pc1", *flags)
    pool(1).train(tmp_path / "pc0", *flags, "--stop-after 2")
    pool(2).call(as_pcs, [*flags, "--stop-after", "4"], tmp_path)
    assert "from step 2" in pool(2).output and "PC 1's --out holds another run" in pool(2).output
    pool(2).call(as_pcs, [*flags, "--stop-after", "1", "--overwrite"], tmp_path)
    assert len(metrics(tmp_path / "pc0")) == 1 and checkpoints(tmp_path / "pc1") == [8]
    assert "PC 1's --out holds another run" in pool(2).output
    for name in ("checkpoints", "model"):  # as if PC 0 had died before its first checkpoint
        shutil.rmtree(tmp_path / "pc0" / name)
    (tmp_path / "pc0" / "summary.json").unlink()
    with pytest.raises(Refused, match="PC 1's --out holds another run"):
        pool(2).call(as_pcs, flags, tmp_path)


def test_a_flag_that_changes_the_start_up_is_named_if_only_one_pc_has_it(pool, job, tmp_path):
    with pytest.raises(Refused, match=r"differ in .*--federated \(False and True"):
        pool(2).call(as_pcs, words(*job, "--local-steps 2"), tmp_path, [[], ["--federated"]])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--nnodes 3:2", "MIN at most MAX"),
        ("--nnodes 0:2", "above 0"),
        ("--nnodes 1:99", "MAX from 2 to 16"),
        ("--node-rank 3", "below --nnodes 3"),
        ("--overwrite", "drop --overwrite"),
        ("--dry-run", "one number of PCs"),
        ("--shares 2,1", "--shares auto"),
        ("--federated --local-steps 2 --data a", "--max-steps"),
    ],
)
def test_what_a_range_refuses(flags, message):
    with pytest.raises(UserError, match=message):
        launch.parse(words("--nnodes 1:3", flags))


WAITS_IN_STEP_17 = """
import dataclasses, pathlib, time
import loop

def gradients(job, ddp, batch, scaler):
    if batch.step == 17:
        (waiting := pathlib.Path("waiting")).touch()
        while waiting.exists():
            time.sleep(0.02)
    return loop.gradients(job, ddp, batch, scaler)

loop.main(dataclasses.replace(loop.PLAIN_DDP, gradients=gradients))
"""


@pytest.mark.long
def test_with_local_steps_both_sides_of_a_cut_link_save_the_round_and_go_on_exactly(start, pool, job, model, tmp_path):
    """PC 1 is frozen in the middle of the third round, until PC 0 has given it up."""
    copy = copy_of_the_checkout(tmp_path / "copy", "techniques")
    (copy / "train_ddp.py").rename(copy / "loop.py")
    (copy / "train_ddp.py").write_text(WAITS_IN_STEP_17)
    flags, out = "--local-steps 7 --outer-bits 2 --timeout 8", tmp_path / "pc0"
    usual = *job, "--model", model("llama"), LONG, flags, "--trusted-network --nnodes 2 --nproc-per-node 1"
    where = f"--master-addr 127.0.0.1 --master-port {free_port()}"
    first, second = (
        start(python(script, *usual, where, f"--node-rank {n} --out pc{n}"), {"HIDDEN_PACKAGES": ""})
        for n, script in enumerate([LAUNCH, copy / "launch.py"])
    )
    second.until((tmp_path / "waiting").exists)
    second.signal_all(signal.SIGSTOP)
    assert first.wait(40) == 1 and checkpoints(out) == [last(out)] == [14]
    (tmp_path / "waiting").unlink()
    second.signal_all(signal.SIGCONT)
    assert second.wait(40) == 1 and "Traceback" not in first.output + second.output
    assert checkpoints(tmp_path / "pc1") == [14] and len(list(tmp_path.glob("pc*/checkpoints/worker-*/step-14"))) == 2
    for name in ("pc0", "pc1"):
        shutil.copytree(tmp_path / name, tmp_path / "behind" / name)

    goal = words(*job, "--model", model("llama"), LONG, flags, "--stop-after 21")
    pool(2).call(as_pcs, goal, tmp_path)
    assert "from step 14" in pool(2).output and "reset" not in pool(2).output
    pool(2).call(as_pcs, goal, tmp_path / "unbroken")
    assert_identical(out, tmp_path / "unbroken" / "pc0")

    # A cut in the middle of a round's message can leave one side without its state of that round.
    shutil.rmtree(next(tmp_path.glob("behind/pc1/checkpoints/worker-*/step-14")))
    pool(2).call(as_pcs, goal, tmp_path / "behind")
    assert "worker 1 has no optimizer state of that step" in pool(2).output and last(tmp_path / "behind/pc0") == 21
