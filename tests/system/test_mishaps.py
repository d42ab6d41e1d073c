"""What befalls a PC at home: a lost or new address, a late router, a full disk, a card that did not wake."""

import re
import sys
import threading
from unittest import mock

import pytest
import torch
from harness import (
    ROOT,
    free_port,
    wait_until,
)
from safetensors import SafetensorError
from test_launch import cable  # noqa: F401

import checkpoint
from errors import Cause, UserError
from system import launcher, link, network, peers
from system.elastic_agent import ElasticAgent

MOVING = """
import subprocess, sys, time
sys.path.insert(0, sys.argv[1])
from system import elastic_agent, network, rendezvous
rendezvous.EVERY, rendezvous.GONE, pc = 0.25, 1.5, int(sys.argv[2])
me = elastic_agent.ElasticAgent(pc, 1, 2, "10.77.0.1", 29500, 30, [], bool, False)
me.rendezvous = rendezvous.Rendezvous(pc, me.own_address(), me.pc_0, me.port)

def address(change, last):
    subprocess.run(f"ip address {change} 10.77.0.{last}/24 dev wire1".split(), check=True)

def until(condition):
    while not condition(me.look()):
        time.sleep(0.05)

until(lambda here: pc and 0 in here)  # PC 0 stays in this loop
for old, new, gap in ((2, 7, True), (7, 7, True), (7, 9, False)):
    address("del", old)
    until(lambda here: 0 not in here or not gap)
    address("add", new)
    until(lambda here: 0 in here and here[0].hears["1"] == f"10.77.0.{new}")
address("add", 2)
print("the first address answers:", network.knock("10.77.0.2", 29501), flush=True)
"""


@pytest.mark.long
def test_a_pc_that_loses_its_address_is_found_again_at_that_or_another(start, cable):  # noqa: F811
    _, moving = (start([*cable.on(pc), sys.executable, "-c", MOVING, str(ROOT), str(pc)]) for pc in (0, 1))
    moving.until(lambda: "answers" in moving.output)
    assert "answers: False" in moving.output


NEIGHBOURS = """
import sys, time
sys.path.insert(0, sys.argv[1])
from system import rendezvous
rendezvous.EVERY, rendezvous.GONE = 0.25, 1.5

def call(pc, last):
    return rendezvous.Rendezvous(pc, f"127.0.0.{last}", "127.0.0.1", int(sys.argv[2]))

def until_all_are_here(*calls, seconds=0):
    end = time.monotonic() + seconds
    while min(len(each.look()) for each in calls) < 3 or time.monotonic() < end:
        time.sleep(0.05)

calls = [call(pc, pc + 1) for pc in range(3)]
until_all_are_here(*calls)
calls[1].move("127.0.0.11"), calls[2].move("127.0.0.12")
until_all_are_here(*calls, seconds=3)
print("both have moved", flush=True)
vars(calls[2]).clear()  # which ends its threads, as a kill would
calls[2] = call(2, 22)
until_all_are_here(*calls, seconds=3)
print("one has started again", flush=True)
until_all_are_here(*calls, call(2, 32))
"""


@pytest.mark.long
def test_pcs_that_move_together_or_start_elsewhere_are_found_and_a_rival_is_refused(start):
    run = start([sys.executable, "-c", NEIGHBOURS, str(ROOT), str(free_port())], {"TORCH_CPP_LOG_LEVEL": "ERROR"}, True)
    run.until(lambda: re.search(r"UserError: .*\n", run.output))  # the traceback quotes `raise UserError(` before that
    assert "one has started again" in run.output and "127.0.0.22 has --node-rank 2 already" in run.output


def test_pc_0_waits_for_its_network(monkeypatch, capsys):
    monkeypatch.setattr(network, "address_towards", mock.Mock(side_effect=[None, None, "10.77.0.1"]))
    assert ElasticAgent(0, 1, 2, "10.77.0.1", 0, 30, [], bool, False).own_address() == "10.77.0.1"
    assert "waiting for a network" in capsys.readouterr().out


def test_a_full_disk_is_an_os_error(tmp_path, monkeypatch):
    """Which a PC that only keeps a copy gets over."""
    full = SafetensorError("I/O error: No space left on device (os error 28)")
    monkeypatch.setattr(checkpoint, "save_file", mock.Mock(side_effect=full))
    with pytest.raises(OSError, match="No space left"):
        checkpoint.write_to(tmp_path / "step-1", {}, [("a", torch.ones(1))])


@pytest.mark.parametrize(("cause", "marks"), [(Cause.CRASHED, {"crashed"}), (Cause.ERROR, {"error"})])
def test_a_last_save_that_fails_still_ends_the_rank(tmp_path, monkeypatch, capsys, cause, marks):
    monkeypatch.setenv(launcher.FOLDER, str(tmp_path))
    monkeypatch.setattr(peers, "leave", sys.exit)
    rank = peers.Peers.__new__(peers.Peers)
    vars(rank).update(local_rank=0, node=0, size=1, state_lock=peers.StateLock(), failing=threading.Lock())
    rank.side_line, rank.last_resort = torch.distributed.HashStore(), mock.Mock(side_effect=KeyError("no card"))
    with pytest.raises(SystemExit):
        rank.fail("something", cause=cause)
    assert "could not save" in capsys.readouterr().out
    assert {path.name for path in tmp_path.iterdir()} == {"errors", "ended", *marks}


@pytest.mark.parametrize("silence", [0, 9])
def test_a_pc_that_is_lost_in_the_link_test_is_no_fault_of_the_link(monkeypatch, silence):
    rank = mock.Mock(size=2, timeout=0.01, longest_silence=lambda: silence)
    monkeypatch.setattr(link, "timed_sum", lambda *_: wait_until(lambda: rank.fail.called or rank.lose.called) and None)
    with pytest.raises(UserError):
        link.test(None, None, rank)
    assert (rank.lose.called, rank.fail.called) == (bool(silence), not silence)
