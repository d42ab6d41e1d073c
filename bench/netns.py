"""PCs on one Linux machine: network namespaces on a switch. Needs root and iproute2, and for NAT nftables."""

import json
import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from common import ROOT, python

ADDRESSES = ("10.77.0.1", "10.77.0.2", "10.77.0.3")  # they exist only inside the namespaces


@dataclass(frozen=True)
class Cable:
    count: int  # of PCs
    names: tuple[str, ...]  # theirs, then a router's, then the switch's
    root: Path  # the checkout that they run

    def on(self, pc: int) -> list[str]:
        """The prefix that runs a command on that PC."""
        return ["ip", "netns", "exec", self.names[pc]]

    def launch(self, pc: int, *flags: object) -> list[str]:
        """The command that starts one rank on that PC."""
        return [
            *self.on(pc),
            "env",
            "OMP_NUM_THREADS=1",
            *python(self.root / "launch.py", "--nproc-per-node 1", *flags),
        ]

    def run(self, pc: int, command: str) -> str:
        return subprocess.run([*self.on(pc), *command.split()], check=True, capture_output=True, text=True).stdout

    def shape(self, rate: str | None) -> None:
        """None is as fast as the kernel can go. The queue stays, so that no packet is lost in the change."""
        limit = f"rate {rate} burst 64kb" if rate else "rate 30gbit burst 4mb"
        for pc in range(self.count):
            self.run(pc, f"tc qdisc replace dev wire{pc} root handle 1: tbf {limit} limit 8mb")

    def sent(self) -> int:
        """Bytes, both ways together, as the interface counted them."""
        counters = json.loads(self.run(0, "ip -json -statistics link show wire0"))[0]["stats64"]
        return int(counters["tx"]["bytes"] + counters["rx"]["bytes"])


def code_in(output: str) -> str | None:
    """The join code that PC 0 has printed, if it has."""
    return found[1] if (found := re.search(r"--join (\S+).*\n", output)) else None


@contextmanager
def two_pcs(count: int = 2, nat: bool = False, root: Path = ROOT) -> Iterator[Cable]:
    """Or three. With `nat`, PC 1 is behind a router, so it can call the others and cannot be called."""
    cable = Cable(count, tuple(f"hometrain-{os.getpid()}-{number}" for number in range(count + 2)), root)

    def plug(into: int, port: str, pc: int, wire: str, address: str) -> None:
        cable.run(into, f"ip link add {port} type veth peer name {wire} netns {cable.names[pc]}")
        for command in (f"address add {address}/24 dev {wire}", f"link set {wire} up", "link set lo up"):
            cable.run(pc, f"ip {command}")

    try:
        for name in cable.names:
            subprocess.run(["ip", "netns", "add", name], check=True, capture_output=True)
        cable.run(-1, "ip link add switch up type bridge")
        for pc, address in enumerate(ADDRESSES[:count]):
            plug(-1, f"port{pc} up master switch", -2 if nat and pc == 1 else pc, f"wire{pc}", address)
        if nat:
            plug(-2, "home up", 1, "wire1", "10.78.0.2")
            cable.run(-2, "ip address add 10.78.0.1/24 dev home")
            cable.run(1, "ip route add default via 10.78.0.1")
            cable.run(-2, "sysctl net.ipv4.ip_forward=1")
            cable.run(-2, "nft add table nat ; add chain nat out { type nat hook postrouting priority 100 ; }")
            cable.run(-2, "nft add rule nat out oifname wire1 masquerade")
        yield cable
    finally:
        for name in cable.names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)
