"""docs/two-pcs.md's WireGuard recipe, between two network namespaces. Needs root, iproute2, wireguard-go, wg and nft.

The switch between them records every packet, and each PC tries the other's listening ports outside the tunnel.
"""

import argparse
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import netns
from common import ENV, RECIPE, ROOT, TRAIN, fetch_and_go_offline, metrics, table, words

TUNNEL, PORT = ("10.78.0.1", "10.78.0.2"), 51820
FLAGS = f"{RECIPE} --max-steps 150 --warmup-steps 10 --val-fraction 0.01"
LAUNCH, TORCHRUN = words(ROOT / "launch.py"), words("-m torch.distributed.run")
WAYS = {  # before and after the flags that place a PC, and whether the manual's firewall rule is on
    "launch.sh --nnodes 2": ([*LAUNCH, "--nnodes", "2"], [], False),
    "launch.sh --nnodes 2:3": ([*LAUNCH, "--nnodes", "2:3"], [], False),
    "torchrun": ([*TORCHRUN, "--nnodes", "2"], [str(TRAIN)], False),
    "torchrun, with the rule": ([*TORCHRUN, "--nnodes", "2"], [str(TRAIN)], True),
}


def record() -> None:
    """On the switch: counts the packets of PC 0's port by kind, until its input is closed."""
    kinds: Counter[str] = Counter()
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3)) as tap:
        tap.setsockopt(socket.SOL_SOCKET, 33, 2**28)  # SO_RCVBUFFORCE, so that none is dropped
        tap.bind(("port0", 0))
        tap.settimeout(0.2)
        os.set_blocking(0, False)
        while True:
            try:
                frame = tap.recv(64)
            except TimeoutError:
                with suppress(BlockingIOError):
                    if not os.read(0, 1):
                        break
                continue
            ip, udp = frame[12:14] == b"\x08\x00", frame[23] == 17 and int.from_bytes(frame[36:38], "big") == PORT
            housekeeping = frame[12:14] == b"\x08\x06" or frame[0] & 1  # ARP, and the kernels' multicast
            kinds["tunnel" if ip and udp else "housekeeping" if housekeeping else "other"] += 1
    print(json.dumps(kinds))


def dig(cable: netns.Cable, home: Path, stack: ExitStack) -> list[str]:
    """What wg-quick does with the manual's two files. Returns the interfaces."""
    names = [f"wg{os.getpid()}-{pc}" for pc in (0, 1)]
    secret = [subprocess.check_output(["wg", "genkey"], text=True).strip() for _ in names]
    public = [subprocess.check_output(["wg", "pubkey"], input=key, text=True).strip() for key in secret]
    for pc, name in enumerate(names):
        daemon = subprocess.Popen([*cable.on(pc), "wireguard-go", "-f", name], stderr=subprocess.DEVNULL)
        stack.callback(daemon.wait)
        stack.callback(daemon.terminate)
        while not Path(f"/var/run/wireguard/{name}.sock").exists() and daemon.poll() is None:
            time.sleep(0.1)
        (home / name).write_text(
            f"[Interface]\nPrivateKey = {secret[pc]}\nListenPort = {PORT}\n"
            f"[Peer]\nPublicKey = {public[1 - pc]}\nAllowedIPs = {TUNNEL[1 - pc]}/32\n"
            + (f"Endpoint = {netns.ADDRESSES[0]}:{PORT}\nPersistentKeepalive = 25\n" if pc else "")
        )
        for command in (f"wg setconf {name} {home / name}", f"ip address add {TUNNEL[pc]}/24 dev {name}"):
            cable.run(pc, command)
        cable.run(pc, f"ip link set {name} up")
    return names


def listeners(cable: netns.Cable, pc: int) -> set[tuple[str, int]]:
    found = (line.split()[3].rpartition(":") for line in cable.run(pc, "ss -Hltn").splitlines())
    return {(address, int(port)) for address, _, port in found}


def answers(cable: netns.Cable, pc: int, port: int) -> bool:
    """To the other PC, outside the tunnel."""
    knock = f"import socket; socket.create_connection(('{netns.ADDRESSES[pc]}', {port}), 1)"
    return not subprocess.run([*cable.on(1 - pc), sys.executable, "-c", knock], capture_output=True).returncode


def attempt(way: str, data: Path) -> list[object]:
    before, after, firewall = WAYS[way]
    with ExitStack() as stack:
        cable, home = stack.enter_context(netns.two_pcs()), Path(stack.enter_context(tempfile.TemporaryDirectory()))
        names = dig(cable, home, stack)
        if firewall:
            (rule,) = re.findall(r"sudo nft '(.*)'", (ROOT / "docs" / "two-pcs.md").read_text())
            subprocess.run([*cable.on(0), "nft", rule.replace("wg0", names[0])], check=True)
        pipe = subprocess.PIPE
        tap = subprocess.Popen([*cable.on(-1), sys.executable, __file__, "--record", "-"], stdin=pipe, stdout=pipe)
        pcs = []
        for pc in (0, 1):
            where = f"--node-rank {pc} --nproc-per-node 1 --master-addr {TUNNEL[0]}"
            own = words(where, *map(Path, after), FLAGS, "--data", data, "--out", home / f"pc{pc}")
            command, env = [*cable.on(pc), sys.executable, *before, *own], ENV | {"OMP_NUM_THREADS": "1"}
            pcs.append(subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL))
            stack.callback(pcs[-1].terminate)
        seen: set[tuple[int, str, int]] = set()
        while not (home / "pc0" / "metrics.jsonl").exists() or len(metrics(home / "pc0")) < 100:
            if any(process.poll() is not None for process in pcs):
                sys.exit(f"failed: {way}")
            seen |= {(pc, *listener) for pc in (0, 1) for listener in listeners(cable, pc)}
            time.sleep(0.5)
        for pc in (0, 1):  # the run waits, so that the knocks come after the recording and find the ports open
            cable.run(pc, f"ip link set {names[pc]} down")
        packets = json.loads(tap.communicate()[0])
        reached = sorted(port for pc, _, port in seen if answers(cable, pc, port))
        for pc in (0, 1):
            cable.run(pc, f"ip link set {names[pc]} up")
        if any([process.wait() for process in pcs]):  # noqa: C419
            sys.exit(f"failed: {way}")
    wider = sorted(port for pc, address, port in seen if address.partition("%")[0] != TUNNEL[pc])
    counts = f"{packets['tunnel']:,}", packets.get("other", 0)
    return [way, *counts, len(seen), *(" ".join(map(str, ports)) or "none" for ports in (wider, reached))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--record", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.record:
        return record()
    fetch_and_go_offline(FLAGS, "--data", args.data)
    header = [
        "",
        "WireGuard packets",
        "others",
        "listening ports",
        "not on the tunnel's address",
        "reached from outside",
    ]
    table(header, [attempt(way, args.data) for way in WAYS])


if __name__ == "__main__":
    main()
