"""--shares auto against equal, on two CPU ranks pinned to a core each, with and without load on one of them."""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from common import TRAIN, metrics, run, table, torchrun

FLAGS = (
    "--from-scratch --tokenizer char --layers 2 --heads 2 --width 128 --seq-len 128 --batch-size 48 "
    "--micro-batch-size 4 --val-fraction 0 --device cpu --max-steps 20"
)
SETTLING = 10  # steps that are not timed
# Pins a rank to its core before Python starts. torchrun gives each worker a session of its own, and
# Linux may share a core between sessions, so the competing load gets sessions too.
PINNED = 'cores=($0); exec taskset -c "${cores[$LOCAL_RANK]}" "$@"'


@contextmanager
def competing_load(core: int) -> Iterator[None]:
    """Two busy loops leave a rank on that core a third of it."""
    spin = [
        "taskset",
        "-c",
        str(core),
        sys.executable,
        "-c",
        "import time\nend = time.time() + 600\nwhile time.time() < end: pass",
    ]
    loops = [subprocess.Popen(spin, start_new_session=True) for _ in range(2)]
    try:
        yield
    finally:
        for loop in loops:
            loop.kill()
            loop.wait()


def speed(cores: list[int], flags: str) -> float:
    with tempfile.TemporaryDirectory() as out:
        pin = ["--no-python", "bash", "-c", PINNED, " ".join(map(str, cores)), sys.executable, str(TRAIN)]
        run([*torchrun(len(cores)), *pin, *f"{FLAGS} {flags}".split(), "--out", out])
        rates = [row["tokens_per_s"] for row in metrics(Path(out))]
    timed = rates[SETTLING if len(cores) > 1 else 2 :]
    return len(timed) / sum(1 / rate for rate in timed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    fast, slow = sorted(os.sched_getaffinity(0))[:2]
    rounds = []
    for _ in range(parser.parse_args().rounds):
        with competing_load(slow):
            now = {f"{name} alone": speed([core], "--max-steps 8") for name, core in (("fast", fast), ("slow", slow))}
            now |= {f"{shares}, loaded": speed([fast, slow], f"--shares {shares}") for shares in ("equal", "auto")}
        now |= {shares: speed([fast, slow], f"--shares {shares} --max-steps 40") for shares in ("equal", "auto")}
        print({name: round(rate) for name, rate in now.items()}, flush=True)
        rounds.append(now)
    ratios = {
        "slow alone / fast alone": [r["slow alone"] / r["fast alone"] for r in rounds],
        "auto / the sum of both alone": [r["auto, loaded"] / (r["fast alone"] + r["slow alone"]) for r in rounds],
        "auto / equal, one rank slowed": [r["auto, loaded"] / r["equal, loaded"] for r in rounds],
        "auto / equal, equal ranks": [r["auto"] / r["equal"] for r in rounds],
    }
    table(
        ["tokens/s", "median", "range"],
        [[k, f"{median(v):.2f}", f"{min(v):.2f} to {max(v):.2f}"] for k, v in ratios.items()],
    )


if __name__ == "__main__":
    main()
