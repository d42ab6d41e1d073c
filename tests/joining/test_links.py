"""The code, and the links between PCs. The PCs here are objects of this process, on loopback."""

import asyncio
import json
import os
import random
import socket
import threading
from dataclasses import asdict
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from harness import free_port, wait_until
from torch.distributed import distributed_c10d

import config
import control
from errors import UserError
from joining import rendezvous, ssh
from joining.agent import Agent, Task
from joining.code import SECRET_BYTES, Code
from joining.rendezvous import Rendezvous, Status, Team
from joining.tunnel import Tunnel
from system import hardware, launcher, network


@pytest.mark.parametrize(
    "address", ["192.168.1.10", "100.101.102.103", "2001:db8::1", "home.example.org", "nas", "desk"]
)
def test_a_code_is_read_as_people_type_it(address):
    code = Code(address, 29500, random.Random(address).randbytes(SECRET_BYTES))
    word = code.word()
    for typed in (word, word.upper(), word.replace("-", ""), f" {word}\n", word.replace("0", "O").replace("1", "l")):
        assert Code.read(typed) == code
    assert code.secret.hex() not in repr(code) + code.name and (len(word) == 39) == address[-1].isdigit() * (
        "." in address
    )


def test_every_slip_in_a_code_is_named():
    word = Code("192.168.1.10", 29500, bytes(range(SECRET_BYTES))).word().replace("-", "")
    slips = {word[:at] + letter + word[at + 1 :] for at in range(len(word)) for letter in ("", "7", "k", "u", "猫")}
    slips |= {word[:at] + word[at + 1] + word[at] + word[at + 2 :] for at in range(len(word) - 1)}
    for slip in slips - {word} | {"", "CODE"}:
        with pytest.raises(UserError, match="typing mistake"):
            Code.read(slip)


@pytest.fixture
def pc(monkeypatch):
    """pc(1) is that PC's end of the links, once it has begun to call the others."""
    monkeypatch.setattr(rendezvous, "RETRY", 0.05)
    port, made = free_port(), []

    def make(number, identity=None, secret=b"twelve bytes", listens=True):
        made.append(me := Rendezvous(Code("127.0.0.1", port, secret), number, identity or f"PC {number}", 3, 10))
        me.tell(turn="ready")
        if not number:
            me.listen_as_pc_0("127.0.0.1")
            return me
        me.start(me.keep_calling(0))
        if listens:
            me.find_the_others()
        return me

    yield make
    for me in made:
        leave(me)


def leave(me):
    async def end():
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        await asyncio.sleep(0.01)

    if me.loop.is_running():
        me.do(end())
        me.loop.call_soon_threadsafe(me.loop.stop)
        wait_until(lambda: not me.loop.is_running())


def test_a_wrong_code_garbage_and_silence_get_nothing_and_disturb_nobody(pc):
    first = pc(0)
    first.offer = {"flags": "secret"}
    silent = [socket.create_connection(("127.0.0.1", first.code.port)) for _ in range(5)]
    second = pc(1)
    wait_until(lambda: 1 in first.here(), 10)
    link = first.links[1]
    for garbage in (b"GET / HTTP/1.1\r\n\r\n", random.Random(0).randbytes(9999), b"SSH-2.0-x\r\n" + b"\xff" * 99):
        with socket.create_connection(("127.0.0.1", first.code.port), 5) as line, line.makefile("rb") as reader:
            line.sendall(garbage)
            assert b"secret" not in reader.read()
    stranger = pc(2, secret=b"other twelve")
    wait_until(lambda: stranger.is_refused, 10)
    # One that does not care who PC 0 is gets no further.
    stranger.endpoint.listeners_key = first.endpoint.listeners_key
    with pytest.raises(ssh.asyncssh.PermissionDenied):
        stranger.do(stranger.endpoint.call("127.0.0.1", first.code.port))
    assert stranger.offer is None and second.offer["flags"] == "secret" and first.links == {1: link}
    for line in silent:
        line.close()


def test_a_member_reaches_only_the_ports_of_the_ranks_and_gets_no_shell(pc, tmp_path):
    first, second = pc(0), pc(1)
    wait_until(lambda: 1 in first.here() and 0 in second.here(), 10)
    with socket.create_server(("127.0.0.1", 0)) as store, socket.create_server(("127.0.0.1", 0)) as other:
        first.do(Tunnel(first).open(0, store.getsockname()[1], str(tmp_path / "socket")))
        Tunnel(second)

        async def answer(asker, pc, server):
            reader, _ = await ssh.ask(asker.links[pc].connection, want="port", pc=pc, port=server.getsockname()[1])
            return await reader.read(5)

        threading.Thread(target=lambda: store.accept()[0].sendall(b"hello"), daemon=True).start()
        assert second.do(answer(second, 0, store)) == b"hello"
        assert second.do(answer(second, 0, other)) == first.do(answer(first, 1, other)) == b""
        other.setblocking(False)
        with pytest.raises(BlockingIOError):
            other.accept()
    with pytest.raises(ssh.asyncssh.ChannelOpenError):
        second.do(second.links[0].connection.run("true"))


def test_a_connection_ends_with_its_team(pc, tmp_path):
    first, second = pc(0), pc(1)
    wait_until(lambda: 0 in second.here(), 10)
    with socket.create_server(("127.0.0.1", 0)) as store:
        first.do((tunnel := Tunnel(first)).open(0, port := store.getsockname()[1], str(tmp_path / "socket")))
        reader, writer = second.do(ssh.ask(second.links[0].connection, want="port", pc=0, port=port))
        with store.accept()[0] as line:
            line.settimeout(5)
            line.sendall(b"hello")
            assert second.do(reader.read(5)) == b"hello"
            first.do(tunnel.close())
            assert line.recv(1) == b"" == second.do(asyncio.wait_for(reader.read(1), 5))


def test_no_other_pc_chooses_the_port_that_this_one_opens():
    """The first member of a team lets the others reach the team's port."""
    agent = Agent(me := Rendezvous(Code("127.0.0.1", 0, b""), 1, "", 3, 10), list)
    me.tell(turn="ours")

    def accepts(turns):
        told = json.loads(json.dumps(asdict(Status(turn="ready", team=Team("", 11434, turns, [])))))
        return bool(agent.team_named_for_us({0: Status.read(told), 1: me.mine}))

    assert accepts({0: "ready", 1: "ours"})
    assert not any(map(accepts, [{1: "ours", 2: "ready"}, {1: "ours"}, {0: "ready", 1: "an earlier one"}, {}]))


def test_all_gloo_groups_share_one_port_on_loopback_however_torch_makes_them(monkeypatch, tmp_path):
    monkeypatch.setattr(distributed_c10d, "ProcessGroupGloo", dist.ProcessGroupGloo)  # so that it is put back
    monkeypatch.setattr(distributed_c10d, "_unpickler", distributed_c10d._unpickler)
    variables = {launcher.ADDRESS: "127.9.8.7", launcher.FOLDER: str(tmp_path), "GLOO_SOCKET_IFNAME": "eth0"}
    with mock.patch.dict(os.environ, variables), socket.socket(socket.AF_UNIX) as agent:
        agent.bind(str(tmp_path / launcher.TUNNEL))
        agent.listen()
        threading.Thread(target=lambda: agent.accept()[0].makefile().readline(), daemon=True).start()
        network.choose_interface(0, lambda value: [value])
        assert os.environ["GLOO_SOCKET_IFNAME"] == "lo"  # for a group that does not come from our class
    devices = []
    for more in ({}, {"enable_reconfigure": False}):  # as before torch 2.14, and since
        group = distributed_c10d.ProcessGroupGloo(dist.HashStore(), 0, 1, timeout=timedelta(seconds=5), **more)
        group.allreduce([torch.ones(1)]).wait()
        devices += group.options._devices
    assert len(devices) == 2 and devices[0] is devices[1] and network._port_at("127.9.8.7")


def test_behind_the_tunnel_only_a_workers_own_cards_use_nccl(monkeypatch):
    """The cards are mocked. Ranks 0 to 3 are on two PCs, and the third PC has been told to use gloo."""
    card = {"type": "cuda", "own_gpu": True}
    monkeypatch.setattr(hardware, "describe", lambda device: card)
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
    monkeypatch.setattr(dist, "new_group", lambda members, timeout, backend: backend)
    assert hardware.can_use_nccl(["auto"], [card])
    monkeypatch.setenv(launcher.ADDRESS, "127.9.8.7")
    assert not hardware.can_use_nccl(["auto"], [card])
    peers = mock.Mock(node=0, gather=lambda own: [own, own, 1, 1, None, None])
    ranks, teams = control.Ranks(0, 6, torch.device("cpu"), None, None, peers), [[0, 1], [2, 3], [4, 5], [0, 2]]
    for flags, backends in [({}, ["nccl", "nccl", None, None]), ({"backend": "gloo"}, [None, "nccl", None, None])]:
        assert [ranks.subgroup(team, config.Config(local_steps=2, **flags)) for team in teams] == backends


def test_the_others_stay_linked_without_pc_0_and_a_rival_waits_for_its_number(pc):
    pcs = [pc(number) for number in range(3)]
    wait_until(lambda: all(len(me.here()) == 3 for me in pcs), 10)
    rival = pc(2, "another")
    wait_until(lambda: "has a PC 2 already" in rival.trouble, 10)
    leave(rival)
    leave(pcs[0])
    wait_until(lambda: all(me.here().keys() == {1, 2} and me.status().leader == 1 for me in pcs[1:]), 10)


def test_a_pc_that_reaches_only_a_follower_waits_and_stops_nobody():
    """PC 1 has a link with both others, and they have none with each other."""
    statuses = {pc: Status(turn="ready", has_checkpoint=True, leader=max(0, pc - 1)) for pc in range(3)}

    def agent(pc):
        return Agent(Rendezvous(Code("127.0.0.1", 0, b""), pc, "", 3, 10), list)

    task = Task([], 1, False, False, bool)
    assert agent(0).can_lead(statuses[1]) and not agent(0).can_lead(statuses[2])
    assert "waiting for a link to PC 0" in agent(2).missing(task, {pc: statuses[pc] for pc in (1, 2)}, {})
