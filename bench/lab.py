"""Three PCs under --nnodes 1:3, of which one at a time leaves and comes back. Needs root and iproute2.

Each is a network namespace with its own --out. At the end the weights are compared with an unbroken run's.
"""

import argparse
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import median

import netns
from common import ENV, RECIPE, children, fetch_and_go_offline, machine, metrics, table, train, words
from safetensors.torch import load_file

FLAGS = f"{RECIPE} --layers 2 --batch-size 48 --max-steps 100000 --lr 1e-4 --val-fraction 0.002 --log-every 1"
WAYS = ("Ctrl-C", "crash", "power cut", "sleep", "lost link", "lost address")


def family(pid: int) -> list[int]:
    with suppress(OSError):
        return [pid, *(member for child in children(pid) for member in family(child))]
    return []


class PC:
    def __init__(self, number: int, cable: netns.Cable, home: Path, flags: list[str]) -> None:
        self.number, self.cable, self.out, self.log = number, cable, home / f"pc{number}", home / f"pc{number}.log"
        self.command = [*cable.launch(number, "1:3", "--out", self.out), *flags]
        self.last_byte = number + 1  # of its address
        self.start()

    def start(self) -> None:
        with open(self.log, "a") as log:
            self.process = subprocess.Popen(self.command, env=ENV, stdout=log, stderr=log)

    def signal(self, number: int) -> None:
        for pid in family(self.process.pid) if self.process.poll() is None else ():
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def leave(self, way: str) -> None:
        if way == "Ctrl-C":
            return self.process.send_signal(signal.SIGINT)
        if way == "lost address":
            self.cable.run(self.number, f"ip address flush dev wire{self.number}")
            return
        self.cable.plug(self.number, way == "crash")
        if way != "lost link":
            self.signal(signal.SIGSTOP if way == "sleep" else signal.SIGKILL)

    def come_back(self, way: str) -> None:
        self.cable.plug(self.number, True)
        if way == "lost address":  # only PC 0's must stay
            self.last_byte += 10 if self.number else 0
            self.cable.run(self.number, f"ip address add 10.77.0.{self.last_byte}/24 dev wire{self.number}")
            return
        if way in ("sleep", "lost link"):
            return self.signal(signal.SIGCONT)
        self.process.wait()
        self.start()

    def latest(self) -> tuple[int, str, list[int], int]:
        """Its number of starts, the last one's team and steps, and the last step before that."""
        *before, now = self.log.read_text().split("starting with ")
        steps = [[int(step) for step in re.findall(r"(?m)^step (\d+)/", text)] for text in ("".join(before), now)]
        return len(before), now.partition("\n")[0], steps[1], max(steps[0], default=0)


def regrouped(pcs: list[PC], change: Callable[[], None]) -> tuple[float, int]:
    """The seconds until those PCs take a step together, and the whole steps that they take a second time."""
    starts, began = pcs[0].latest()[0], time.monotonic()
    change()
    while time.monotonic() < began + 240:
        count, team, steps, _ = pcs[0].latest()
        if count > starts and steps and team == ", ".join(f"PC {pc.number}" for pc in pcs):
            return time.monotonic() - began, max(0, pcs[0].latest()[3] + 1 - steps[0])
        time.sleep(0.2)
    sys.exit("\n".join(f"PC {pc.number}:\n{pc.log.read_text()[-3000:]}" for pc in pcs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--departures", type=int, default=20)
    parser.add_argument("--timeout", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="a folder for the runs and their screens")
    args = parser.parse_args()
    rng, flags = random.Random(args.seed), words(FLAGS, "--data", args.data, "--timeout", args.timeout)
    found: dict[str, list[tuple[int, float, float, int]]] = {way: [] for way in WAYS}
    fetch_and_go_offline(*flags)
    with ExitStack() as stack:
        home, cable = args.keep or Path(stack.enter_context(tempfile.TemporaryDirectory())), netns.two_pcs(3)
        wires = stack.enter_context(cable)
        pcs = [PC(number, wires, home, flags) for number in range(3)]
        for pc in pcs:
            stack.callback(pc.signal, signal.SIGKILL)
        regrouped(pcs, lambda: None)
        for way in rng.sample((WAYS * args.departures)[: args.departures], args.departures):
            time.sleep(rng.uniform(0, 2))
            pc = rng.choice(pcs)
            away, lost = regrouped([other for other in pcs if other is not pc], lambda: pc.leave(way))  # noqa: B023
            back, more = regrouped(pcs, lambda: pc.come_back(way))  # noqa: B023
            found[way].append((pc.number, away, back, lost + more))
            print(way, found[way][-1], file=sys.stderr, flush=True)
        for pc in pcs:
            pc.process.send_signal(signal.SIGINT)
        for pc in pcs:
            pc.process.wait()
        rows = metrics(pcs[0].out)
        train(2, home / "unbroken", *flags, "--stop-after", rows[-1]["step"])
        losses = {row["step"]: row["loss"] for row in metrics(home / "unbroken")}
        ours, theirs = (load_file(out / "model" / "model.safetensors") for out in (pcs[0].out, home / "unbroken"))

    def spread(seconds: Sequence[float]) -> str:
        return f"{median(seconds):.0f} (at most {max(seconds):.0f})"

    lines = []
    for way, events in found.items():
        if events:
            who, without, returns, redone = zip(*events, strict=True)
            lines.append([way, f"{len(events)} ({who.count(0)})", spread(without), spread(returns), sum(redone)])
    print(machine())
    table(["", "times (PC 0)", "seconds to go on without it", "to take it back", "whole steps lost"], lines)
    apart = max((ours[name] - theirs[name]).abs().max() for name in ours)
    loss = max(abs(row["loss"] - losses[row["step"]]) for row in rows)
    print(f"{rows[-1]['step']} steps, of which PC 0's log has {len(rows)}")
    print(f"at most {loss:.1e} from the unbroken run in any loss, and {apart:.1e} in any weight")


if __name__ == "__main__":
    main()
