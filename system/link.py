"""Do the GPUs really reach each other? On many consumer boards NCCL hangs, or returns wrong sums.

Every run calls test(). Before that, launch.py calls find_working(), which tries other ways in processes of
their own: as a script, this is one rank of such a trial.
"""

import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parent.parent)  # the root, from which the next lines import

from errors import LOST_CONTACT, UserError
from system import console, launcher
from system.peers import SUSPECT, Peers

SECONDS = 60  # that an all-reduce of the test may take
LARGE = 2**23  # numbers; NCCL moves small and large messages in different ways
WRONG_SUM = 3  # the probe's exit status
WAYS = [
    ("NCCL", "nccl", {}),
    ("NCCL without P2P", "nccl", {"NCCL_P2P_DISABLE": "1"}),
    ("NCCL without P2P or shared memory", "nccl", {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1"}),
    ("gloo", "gloo", {}),
]


def attempt(command: list[str], ranks: int, variables: dict[str, str], seconds: float) -> str | None:
    """Run the probe on every rank. Returns what went wrong, or None."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback} | os.environ | variables
    with tempfile.TemporaryDirectory() as folder, open(Path(folder) / "log", "w+", errors="replace") as log:
        probes = [
            subprocess.Popen([*command, str(rank), str(ranks), f"{folder}/store"], env=env, stdout=log, stderr=log)
            for rank in range(ranks)
        ]
        try:
            deadline = time.monotonic() + seconds
            while None in (codes := [probe.poll() for probe in probes]) and not any(codes):
                if time.monotonic() > deadline:
                    return f"hangs for {seconds:g} s"
                time.sleep(0.05)
        finally:
            for probe in probes:
                probe.kill()
                probe.wait()
        if WRONG_SUM in codes:
            return "returns a wrong sum"
        log.seek(0)
        return f"fails ({(log.read().strip().splitlines() or ['no message'])[-1][:200]})" if any(codes) else None


def find_working(command: list[str], ranks: int, seconds: float) -> tuple[dict[str, str], str]:
    """Try each way until one works, and return its variables and its backend. What the user has set stays."""
    tried = []
    for name, backend, wanted in WAYS:
        variables = {key: value for key, value in wanted.items() if key not in os.environ}
        if (backend, variables) in tried:
            continue
        tried.append((backend, variables))
        if os.environ.get("NCCL_P2P_DISABLE") == "0":
            name = name.replace("P2P or ", "")
        if problem := attempt([*command, backend], ranks, variables, seconds):
            console.row("link", f"{name} {problem}")
            continue
        shortcut = " ".join(f"{key}={value}" for key, value in variables.items()) or "--backend gloo"
        console.row("link", f"{name} works" + (f"; next time, {shortcut} starts sooner" if len(tried) > 1 else ""))
        return variables, backend
    raise UserError("the GPUs cannot exchange data in any way; check the driver, or use one with --nproc-per-node 1")


def timed_sum(length: int, device: torch.device, group: Any = None) -> float | None:
    """Time one all-reduce in seconds. Return None if its sum is wrong."""
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    pattern = torch.arange(251.0, device=device)  # whole numbers, so the sum is exact
    total, expected = ((pattern * n).repeat(length // 251 + 1)[:length] for n in (rank + 1, size * (size + 1) // 2))
    expected[0].item()  # a GPU runs behind the host, and this waits for it
    began = time.perf_counter()
    dist.all_reduce(total, group=group)
    total[0].item()
    seconds = time.perf_counter() - began
    return seconds if torch.equal(total, expected) else None


def test(group: Any, device: torch.device, peers: Peers, thrifty: bool = False) -> float:
    """Check the run's own group, in a PC or between PCs. Returns the bytes a second that a rank can send.

    `thrifty` is for a run with low bandwidth: no large message goes between PCs.
    """
    if peers.size == 1:
        return 0.0
    advice = "set NCCL_P2P_DISABLE=1 or give --backend gloo (launch.sh tries both), and between PCs check the firewalls"
    deadline, length, latency = min(SECONDS, peers.timeout), 16, 0.0
    largest = LARGE // 16 if thrifty and not launcher.one_pc() else LARGE

    def give_up() -> None:
        if peers.longest_silence() > SUSPECT:
            peers.lose(f"{LOST_CONTACT} (it has gone silent): its PC or the network is down")
        else:
            peers.fail(f"an all-reduce hangs for {deadline:g} s; {advice}")

    while True:
        peers.gather()  # so that the deadline is for the link, not for a rank that is late
        alarm = threading.Timer(deadline, give_up)
        alarm.daemon = True
        alarm.start()
        try:
            timings = [timed_sum(length, device, group) for _ in range(2)]  # the first also pays for setting up
        finally:
            alarm.cancel()
        if None in timings:
            raise UserError(f"an all-reduce returns a wrong sum; {advice}")
        seconds = min(peers.gather(timings[1]))  # the last rank to start has waited for nobody
        seconds, latency = max(seconds - latency, seconds / 4), latency or seconds  # the first message is next to empty
        if length >= largest or (length > 16 and seconds > 0.05):  # a slow link is spared the large messages
            return 2 * (peers.size - 1) / peers.size * 4 * length / seconds
        length = max(2**15, 16 * length)


def probe(backend: str, rank: int, size: int, store: str) -> int:
    device = torch.device("cuda", rank) if torch.cuda.is_available() else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group(backend, store=dist.FileStore(store, size), rank=rank, world_size=size)
    if any(timed_sum(length, device) is None for length in (16, LARGE)):
        return WRONG_SUM
    dist.destroy_process_group()
    return 0


if __name__ == "__main__":
    os._exit(probe(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]))
