"""--shares auto against equal, on two CPU ranks pinned to a core each. Halfway through, load slows one core."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import harmonic_mean, median

from common import ENV, TRAIN, metrics, table, torchrun

FLAGS = (
    "--from-scratch --tokenizer char --layers 2 --heads 2 --width 128 --seq-len 128 --batch-size 48 "
    "--micro-batch-size 4 --val-fraction 0 --device cpu"
)
QUIET, SETTLING, LOADED = 26, 14, 14  # steps
PINNED = 'cores=($0); exec taskset -c "${cores[$LOCAL_RANK]}" "$@"'
SPIN = "import time\nend = time.time() + 300\nwhile time.time() < end: pass"


@contextmanager
def competing_load(core: int) -> Iterator[None]:
    """Two busy loops leave a rank a third of its core. Linux may share by session, so each has its own."""
    command = ["taskset", "-c", str(core), sys.executable, "-c", SPIN]
    loops = [subprocess.Popen(command, start_new_session=True) for _ in range(2)]
    try:
        yield
    finally:
        for loop in loops:
            loop.kill()
            loop.wait()


def start(cores: list[int], out: Path, flags: str) -> "subprocess.Popen[bytes]":
    pin = ["--no-python", "bash", "-c", PINNED, " ".join(map(str, cores)), sys.executable, str(TRAIN)]
    command = [*torchrun(len(cores)), *pin, *f"{FLAGS} {flags}".split(), "--out", str(out)]
    return subprocess.Popen(command, env=ENV, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def wait_for_step(process: "subprocess.Popen[bytes]", out: Path, step: int) -> None:
    while not ((out / "metrics.jsonl").exists() and len(metrics(out)) >= step):
        if process.poll():
            sys.exit(f"failed: {process.args!r}")
        time.sleep(0.1)


def speed(out: Path, first: int, last: int) -> float:
    return harmonic_mean([row["tokens_per_s"] for row in metrics(out)[first:last]])


def one_round(work: Path, fast: int, slow: int, order: list[str]) -> dict[str, float]:
    rates = {}
    # Each core alone, both at once, so that they share the caches as two ranks do.
    solos = [start([core], work / str(core), f"--max-steps {steps}") for core, steps in ((fast, 30), (slow, 9))]
    wait_for_step(solos[1], work / str(slow), 1)
    with competing_load(slow):
        for process in solos:
            process.wait()
    rates["fast"], rates["slow"] = speed(work / str(fast), 4, 30), speed(work / str(slow), 3, 9)
    for shares in order:
        out, steps = work / shares, QUIET + (SETTLING if shares == "auto" else 2) + LOADED
        process = start([fast, slow], out, f"--shares {shares} --max-steps {steps}")
        wait_for_step(process, out, QUIET)
        with competing_load(slow):
            wait_for_step(process, out, steps)
        process.wait()
        rates[shares], rates[f"{shares}, loaded"] = speed(out, 2, QUIET), speed(out, steps - LOADED, steps)
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    fast, slow = sorted(os.sched_getaffinity(0))[:2]
    rounds = []
    for number in range(parser.parse_args().rounds):
        with tempfile.TemporaryDirectory() as folder:
            rounds.append(one_round(Path(folder), fast, slow, sorted(["auto", "equal"], reverse=number % 2 == 1)))
        print({name: round(rate) for name, rate in rounds[-1].items()}, flush=True)
    ratios = {
        "slow alone / fast alone": [r["slow"] / r["fast"] for r in rounds],
        "auto / the sum of both alone": [r["auto, loaded"] / (r["fast"] + r["slow"]) for r in rounds],
        "auto / equal, one rank slowed": [r["auto, loaded"] / r["equal, loaded"] for r in rounds],
        "auto / equal, equal ranks": [r["auto"] / r["equal"] for r in rounds],
    }
    rows = [
        [name, f"{median(values):.2f}", f"{min(values):.2f} to {max(values):.2f}"] for name, values in ratios.items()
    ]
    table(["tokens/s", "median", "range"], rows)


if __name__ == "__main__":
    main()
