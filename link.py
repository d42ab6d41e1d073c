"""Do the GPUs really reach each other? On many consumer boards NCCL hangs, or returns wrong sums.

As a script, this is one rank of the test. launch.py calls find_working().
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import console
from errors import UserError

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
    """The first way that works: the variables to set, and the backend. What the user has set stays."""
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
        console.row("link", f"{name} works" + (f"; next time, {shortcut} saves the wait" if len(tried) > 1 else ""))
        return variables, backend
    raise UserError("the GPUs cannot exchange data in any way; check nvidia-smi, or use one with --nproc-per-node 1")


def probe(backend: str, rank: int, size: int, store: str) -> int:
    import torch
    import torch.distributed as dist

    device = torch.device("cuda", rank) if torch.cuda.is_available() else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group(backend, store=dist.FileStore(store, size), rank=rank, world_size=size)
    for length in (16, 2**23):  # NCCL moves small and large messages in different ways
        pattern = (torch.arange(length, device=device) % 251).float()  # whole numbers, so the sum is exact
        total = pattern * (rank + 1)
        dist.all_reduce(total)
        if not torch.equal(total, pattern * (size * (size + 1) // 2)):
            return WRONG_SUM
    dist.destroy_process_group()
    return 0


if __name__ == "__main__":
    os._exit(probe(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]))
