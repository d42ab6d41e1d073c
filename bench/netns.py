"""PCs on one Linux machine: network namespaces on a switch. Needs root and iproute2."""

import json
import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from common import ROOT, python

ADDRESSES = ("10.77.0.1", "10.77.0.2", "10.77.0.3")  # they exist only inside the namespaces


@dataclass(frozen=True)
class Cable:
    names: tuple[str, ...]  # the last is the switch's

    def on(self, pc: int) -> list[str]:
        """The prefix that runs a command on that PC."""
        return ["ip", "netns", "exec", self.names[pc]]

    def launch(self, pc: int, nnodes: object, *flags: object) -> list[str]:
        """The command that starts one rank on that PC."""
        where = f"--nnodes {nnodes} --node-rank {pc} --nproc-per-node 1 --master-addr {ADDRESSES[0]}"
        return [*self.on(pc), "env", "OMP_NUM_THREADS=1", *python(ROOT / "launch.py", where, *flags)]

    def run(self, pc: int, command: str) -> str:
        return subprocess.run([*self.on(pc), *command.split()], check=True, capture_output=True, text=True).stdout

    def shape(self, rate: str | None) -> None:
        """None is as fast as the kernel can go. The queue stays, so that no packet is lost in the change."""
        limit = f"rate {rate} burst 64kb" if rate else "rate 30gbit burst 4mb"
        for pc in range(len(self.names) - 1):
            self.run(pc, f"tc qdisc replace dev wire{pc} root handle 1: tbf {limit} limit 8mb")

    def sent(self) -> int:
        """Bytes, both ways together, as the interface counted them."""
        counters = json.loads(self.run(0, "ip -json -statistics link show wire0"))[0]["stats64"]
        return int(counters["tx"]["bytes"] + counters["rx"]["bytes"])


@contextmanager
def two_pcs(count: int = 2) -> Iterator[Cable]:
    """Or three."""
    cable = Cable(tuple(f"hometrain-{os.getpid()}-{number}" for number in range(count + 1)))
    try:
        for name in cable.names:
            subprocess.run(["ip", "netns", "add", name], check=True, capture_output=True)
        cable.run(-1, "ip link add switch up type bridge")
        for pc, address in enumerate(ADDRESSES[:count]):
            cable.run(-1, f"ip link add port{pc} up master switch type veth peer name wire{pc} netns {cable.names[pc]}")
            for command in (f"address add {address}/24 dev wire{pc}", f"link set wire{pc} up", "link set lo up"):
                cable.run(pc, f"ip {command}")
        yield cable
    finally:
        for name in cable.names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)
