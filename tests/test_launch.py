"""launch.sh, the link test, and two PCs."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import netns
import pytest
import torch
from harness import (
    LAUNCH,
    ROOT,
    TRAIN,
    assert_same_to_rounding,
    checkpoints,
    copy_of_the_checkout,
    free_port,
    metrics,
    python,
    summary,
    torchrun,
    words,
)

import config
import launch
from errors import UserError
from system import link

LONG = "--max-steps 100000 --warmup-steps 0"


@pytest.mark.parametrize("join", [["--join", "the-code"], ["--join=the-code"]])
def test_launch_sh_hides_the_code_before_it_installs_anything(tmp_path, join):
    """The stand-in for Python has an old asyncssh, and prints its own command and that of launch.sh."""
    shutil.copy(ROOT / "launch.sh", tmp_path)
    (stand_in := tmp_path / ".venv" / "bin" / "python").parent.mkdir(parents=True)
    for folder in (tmp_path, tmp_path / ".venv"):
        shutil.copy(ROOT / "requirements.txt", folder)
    stand_in.write_text(
        '#!/bin/sh\n[ "$1" = -c ] && exit 1\n[ "$1" = -m ] && cat /proc/$PPID/cmdline && echo "$@" && exit\n'
        'shift; printf "%s|" "$HOMETRAIN_JOIN" "$@"\n'
    )
    stand_in.chmod(0o755)
    done = subprocess.run(["bash", tmp_path / "launch.sh", "--out", "a b", *join, "--tensorboard"], capture_output=True)
    assert done.stdout == b"the-code|--out|a b|--tensorboard|"
    assert b"--tensorboard" in done.stderr and b"the-code" not in done.stderr
    assert re.search(rb'join = \["(.*)"\]', (ROOT / "pyproject.toml").read_bytes())[1] in done.stderr


@pytest.mark.parametrize(
    "flag", ["--master-addr a", "--master-port=1", "--max-restarts 1", "--nnodes 2", "--overwrite"]
)
def test_a_pc_that_joins_is_told_what_pc_0_decides(flag):
    with pytest.raises(UserError, match=f"PC 0 decides {re.split('[ =]', flag)[0]};"):
        launch.parse(words("--join code", flag))


def test_macos_is_told_to_use_a_tunnel(monkeypatch):
    parsed = launch.parse(["--join", "code"])
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(UserError, match="macOS.*--trusted-network"):
        launch.run_agent(*parsed)


@pytest.mark.long
def test_launch_sh_from_another_folder_with_spaces(start, job, text, tmp_path):
    """Its .venv is a stand-in that runs this interpreter, so that nothing is installed."""
    home = copy_of_the_checkout(tmp_path / "home train", "launch.sh", "requirements.txt")
    (home / ".venv" / "bin").mkdir(parents=True)
    shutil.copy(ROOT / "requirements.txt", home / ".venv")
    (home / ".venv" / "bin" / "python").write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    (home / ".venv" / "bin" / "python").chmod(0o755)
    shutil.copy(text, tmp_path / "my text.txt")
    command = ["bash", str(home / "launch.sh"), *words(*job), "--data", "my text.txt", "--out", "my run"]
    run = start([*command, *words(LONG)], start_new_session=True)
    run.until(lambda: metrics(tmp_path / "my run"))
    assert b"glibc.malloc.tcache_count=0" in Path(f"/proc/{run.workers()[1]}/environ").read_bytes()
    os.killpg(run.popen.pid, signal.SIGINT)  # as Ctrl-C does
    assert run.wait(25) == 130 and run.output.splitlines()[-1].startswith("stopped and saved")
    assert len(summary(tmp_path / "my run")["peak_memory_mb"]) == 2 and "Traceback" not in run.output
    mistake = start([*command, "--seq-len", "999"])
    assert mistake.wait() == 1 and mistake.output.splitlines() == mistake.errors and "--seq-len 999" in mistake.output


def test_a_killed_worker_is_explained_last(start, job, tmp_path):
    run = start(python(LAUNCH, *job, LONG, "--out out"))
    run.until(lambda: metrics(tmp_path / "out"))
    os.kill(run.workers()[1], signal.SIGKILL)
    assert run.wait(40) == 1 and "Traceback" not in run.output
    assert run.errors == run.output.splitlines()[-1:] and "rank 1 was killed" in run.errors[0]
    assert "out of memory" in run.errors[0]


def test_a_busy_port_is_named_and_the_users_own_is_respected(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        monkeypatch.setenv("MASTER_PORT", str(port))
        own, cfg, flags = launch.parse([])
        with pytest.raises(UserError, match=f"port {port}.*--master-port"):
            launch.run_ranks(own, cfg, 1, flags)


def test_a_rank_for_each_visible_gpu(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 3)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)  # a driver that is too old still lists its cards
    monkeypatch.setattr("system.graphics.maker", lambda: None)
    assert launch.count_ranks(config.Config(), None) == (2, 0)
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("system.hardware.refuse_unsupported_card", (checked := []).append)
    assert launch.count_ranks(config.Config(), None) == (3, 3) and checked == [0, 1, 2]
    assert launch.count_ranks(config.Config(device="cpu"), None) == (2, 0)


WITH_TWO_GPUS = """
import sys
sys.path.insert(0, sys.argv.pop(1))
import launch
from system import link
attempt = link.attempt
def board(command, ranks, variables, seconds):
    print("trying", command[-1], *variables)
    return attempt(command, ranks, variables, seconds) if command[-1] == "gloo" else "hangs"
link.attempt, launch.count_ranks = board, lambda cfg, asked: (2, 2)
launch.main()
"""


@pytest.mark.long
def test_the_launcher_on_two_gpus_tests_their_link_and_trains_on_what_works(start, job, tmp_path):
    """The cards are mocked, with a board on which NCCL hangs. The last probe and the run are real, on CPUs."""
    (tmp_path / "two.py").write_text(WITH_TWO_GPUS)
    output = start(python(tmp_path / "two.py", ROOT, *job, "--max-steps 2 --out out")).succeed()
    assert re.findall("trying (.*)", output) == [
        *("nccl", "nccl NCCL_P2P_DISABLE", "nccl NCCL_P2P_DISABLE NCCL_SHM_DISABLE", "gloo")
    ]
    facts = summary(tmp_path / "out")
    assert "gloo works" in output and facts["settings"]["backend"] == "gloo" and len(facts["shares"]) == 2


BOARD = """
import os, sys, time
sys.path.insert(0, sys.argv[1])
needs, backend = sys.argv[2], sys.argv[3]
if not (backend == needs or os.environ.get(needs) == "1"):
    time.sleep(600)
"""


@pytest.mark.parametrize(
    ("needs", "found"),
    [
        ("nccl", ({}, "nccl")),
        ("NCCL_P2P_DISABLE", ({"NCCL_P2P_DISABLE": "1"}, "nccl")),
        ("NCCL_SHM_DISABLE", ({"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1"}, "nccl")),
        ("gloo", ({}, "gloo")),
    ],
)
@pytest.mark.long(but_every=2)
def test_the_link_test_falls_back_past_a_hang(capsys, needs, found):
    assert link.find_working([sys.executable, "-c", BOARD, str(ROOT), needs], 2, 1) == found
    *failures, verdict = capsys.readouterr().out.splitlines()
    assert "works" in verdict and all("hangs" in line for line in failures) and bool(failures) == (needs != "nccl")


def test_the_link_test_leaves_the_users_variables_alone(monkeypatch):
    monkeypatch.setenv("NCCL_P2P_DISABLE", "0")
    with pytest.raises(UserError, match="cannot exchange data in any way"):
        link.find_working([sys.executable, "-c", BOARD, str(ROOT), "NCCL_P2P_DISABLE"], 2, 0.5)


CORRUPTING = """
import os, sys
sys.path.insert(0, sys.argv[1])
import torch.distributed as dist
from system import link
real = dist.all_reduce
def all_reduce(tensor, group):
    real(tensor)
    tensor[-1] += len(tensor) > 99 and "NCCL_P2P_DISABLE" not in os.environ
dist.all_reduce = all_reduce
os._exit(link.probe("gloo", int(sys.argv[3]), int(sys.argv[4]), sys.argv[5]))
"""


@pytest.mark.slow
@pytest.mark.long
def test_the_real_probe_catches_a_wrong_sum(capsys, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert link.find_working([sys.executable, "-c", CORRUPTING, str(ROOT)], 2, 60) == (
        {"NCCL_P2P_DISABLE": "1"},
        "nccl",
    )
    assert "NCCL returns a wrong sum" in capsys.readouterr().out


@pytest.fixture
def pcs(start, model, text, tmp_path):
    """Start PC 0 or 1 on a trusted network, each with a folder, a cache and copies of the files of its own."""
    port = free_port()
    for pc in (0, 1):
        shutil.copytree(model("gpt2"), tmp_path / f"pc{pc}" / f"model{pc}")
        shutil.copy(text, tmp_path / f"pc{pc}" / "text.txt")

    def run(pc, *flags, prefix=(), address="127.0.0.1"):
        where = f"--trusted-network --nnodes 2 --node-rank {pc} --master-port {port} --nproc-per-node 1"
        where += f" --master-addr {address}" if address else ""
        own = f"--model model{pc} --data text.txt --out out"
        command = [*prefix, *python(LAUNCH, *flags[:-1], where, own, flags[-1])]
        return start(command, cwd=tmp_path / f"pc{pc}", env={"HOMETRAIN_CACHE": "cache", "HIDDEN_PACKAGES": ""})

    return run


@pytest.mark.long
def test_two_pcs_with_unequal_ranks_resume_from_rank_0_and_stop_together(pcs, pool, job, tmp_path):
    out = pool(1).train(tmp_path / "pc0" / "out", *job, LONG, "--stop-after 3")
    first, second = pcs(0, *job, LONG, ""), pcs(1, *job, LONG, "--nproc-per-node 2")
    first.until(lambda: len(metrics(out)) > 5)
    second.popen.send_signal(signal.SIGINT)
    assert (first.wait(25), second.wait(25)) == (0, 130)
    assert "from step 3" in second.output and not (tmp_path / "pc1" / "out").exists()
    assert len(summary(out)["peak_memory_mb"]) == 3
    assert_same_to_rounding(out, pool(1).train(tmp_path / "alone", *job, LONG, "--stop-after", checkpoints(out)[-1]))


@pytest.mark.parametrize("what", ["--seed", "model and data"])
@pytest.mark.long(but_every=2)
def test_what_differs_between_pcs_is_named_on_both(pcs, job, model, tmp_path, what):
    if what != "--seed":
        (tmp_path / "pc1" / "text.txt").write_text("the cat " * 99)
        shutil.copy(model("gpt2", seed=1) / "model.safetensors", tmp_path / "pc1" / "model1")
    for run in (pcs(0, *job, ""), pcs(1, *job, "--seed 1" * (what == "--seed"))):
        assert run.wait(60) == 1 and run.errors == run.output.splitlines()[-1:] and what in run.errors[0]


@pytest.mark.parametrize(("pc", "message"), [(0, "waiting for PC 1"), (1, "waiting for PC 0: 127.0.0.1, port")])
@pytest.mark.long(but_every=2)
def test_a_pc_that_does_not_come_is_awaited_beyond_the_time_out(pcs, job, pc, message):
    run = pcs(pc, *job, "--timeout 1")
    run.until(lambda: message in run.output)
    run.popen.send_signal(signal.SIGINT)
    assert run.wait(10) == 130 and not run.errors


@pytest.mark.parametrize("script", ["launch.py", "train_ddp.py"])
def test_several_pcs_with_no_code_are_refused_unless_the_network_is_trusted(monkeypatch, script):
    if script == "train_ddp.py":
        monkeypatch.setenv("GROUP_WORLD_SIZE", "2")  # as torchrun sets it
    parse, flags = (launch.parse, "--nnodes 2 --node-rank 0") if script == "launch.py" else (config.parse, "")
    with pytest.raises(UserError, match="code that the other PCs join with.*add --trusted-network"):
        parse(words(flags))
    parse(words(flags, "--trusted-network"))


@pytest.mark.long
def test_on_one_pc_the_ranks_ignore_what_a_stranger_writes_in_torchruns_store(start, job, tmp_path):
    command = torchrun(2, TRAIN, *job, LONG, "--out out")
    run = start(command)
    run.until(lambda: metrics(tmp_path / "out"))
    port = int(re.search(r"--master-port=(\d+)", " ".join(command))[1])
    store = torch.distributed.TCPStore("127.0.0.1", port)
    keys = store.list_keys()
    assert keys and not any(word in key for key in keys for word in ("beat/", "gather/", "cpu/"))
    store.add("attempt-0.0/stop", 1), store.add("attempt-0.0/news", 1)
    time.sleep(2)
    steps = len(metrics(tmp_path / "out"))
    run.until(lambda: len(metrics(tmp_path / "out")) > steps)


@contextmanager
def namespaces(count):
    with ExitStack() as stack:
        try:
            made = stack.enter_context(netns.two_pcs(count))
        except (subprocess.CalledProcessError, FileNotFoundError):
            pytest.skip("needs the right to make network namespaces")
        yield made


@pytest.fixture
def cable():
    with namespaces(2) as made:
        yield made


@pytest.mark.long
def test_across_namespaces_a_pulled_cable_ends_both_and_one_pc_goes_on(pcs, cable, pool, job, tmp_path):
    """PC 0 is given no address, and nobody names an interface."""
    out, flags = tmp_path / "pc0" / "out", (*job, LONG, "--save-every 2", "--timeout 20")
    runs = [
        pcs(0, *flags, prefix=cable.on(0), address=None),
        pcs(1, *flags, prefix=cable.on(1), address=netns.ADDRESSES[0]),
    ]
    runs[0].until(lambda: checkpoints(out))
    cable.run(1, "ip link set wire1 down")
    for run in runs:
        assert run.wait(20 + 15) == 1 and "network is down" in run.output.splitlines()[-1]
    step = checkpoints(out)[-1] + 2
    pool(1).train(out, *flags, "--stop-after", step)
    assert_same_to_rounding(out, pool(1).train(tmp_path / "alone", *flags, "--stop-after", step))


def test_a_plan_for_named_cards_starts_no_rank(start, model, tmp_path):
    (tmp_path / "alone.py").write_text(
        f"import sys\nsys.path.insert(0, {str(ROOT)!r})\nimport launch\nlaunch.run_torchrun = None\nlaunch.main()"
    )
    command = python(tmp_path / "alone.py", "--cards 3090 --model", model("gpt2"))
    assert "RTX 3090" in start(command).succeed()
    mistake = start([*command, "--seq-len", "999"])
    assert mistake.wait(60) == 1 and mistake.output.splitlines() == mistake.errors and "--seq-len 999" in mistake.output
