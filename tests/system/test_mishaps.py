"""What befalls a PC at home: a lost or new address, a full disk, a card that did not wake."""

import sys
import threading
from unittest import mock

import pytest
import torch
from harness import (
    ROOT,
    wait_until,
)
from safetensors import SafetensorError
from test_launch import cable  # noqa: F401

import checkpoint
from errors import Cause, UserError
from system import launcher, link, peers

MOVING = """
import subprocess, sys, time
sys.path.insert(0, sys.argv[1])
from joining.code import Code
from joining.rendezvous import Rendezvous
pc = int(sys.argv[2])
me = Rendezvous(Code("10.77.0.1", 29500, b"a secret word"), pc, f"PC {pc}", 3, 1.5)
me.tell(turn="ready")
if pc:
    me.start(me.keep_calling(0))
    me.find_the_others()
else:
    me.listen_as_pc_0("10.77.0.1")

def address(change, last):
    subprocess.run(f"ip address {change} 10.77.0.{last}/24 dev wire1".split(), check=True)

def until(condition):
    while not condition(me.here()):
        time.sleep(0.05)

until(lambda here: pc and 0 in here)  # PC 0 stays in this loop
for old, new, gap in ((2, 7, True), (7, 7, True), (7, 9, False)):
    address("del", old)
    until(lambda here: 0 not in here or not gap)
    address("add", new)
    until(lambda here: 0 in here and here[0].addresses.get("1") == f"10.77.0.{new}")
print("it listens at", subprocess.check_output("ss -Htln".split(), text=True).split()[3::5], flush=True)
"""


@pytest.mark.long
def test_a_pc_that_loses_its_address_is_found_again_at_that_or_another(start, cable):  # noqa: F811
    commands = ([*cable.on(pc), sys.executable, "-c", MOVING, str(ROOT), str(pc)] for pc in (0, 1))
    _, moving = (start(command, {"HIDDEN_PACKAGES": ""}) for command in commands)
    moving.until(lambda: "listens at" in moving.output)
    assert "['10.77.0.9:29501']" in moving.output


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
    rank.on_failure = mock.Mock()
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
