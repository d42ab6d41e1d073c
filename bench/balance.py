"""--shares auto against equal, on two CPU ranks pinned to a core each. Halfway through, load slows one core.

All the runs are started once and then take short turns, suspended in between, so that they meet the same noise.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from common import NO_SAVES, TRAIN, Suspended, table, torchrun, with_range

FLAGS = (
    "--from-scratch --tokenizer char --layers 2 --heads 2 --width 128 --seq-len 128 --batch-size 128 "
    "--micro-batch-size 4 --val-fraction 0 --device cpu --max-steps 9999"
)
SETTLING, TURN = 12, 3  # steps
PINNED = 'cores=($0); exec taskset -c "${cores[$LOCAL_RANK]}" "$@"'
SPIN = "import time\nend = time.time() + 900\nwhile time.time() < end: pass"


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


def start(cores: list[int], out: Path, flags: str) -> Suspended:
    pin = ["--no-python", "bash", "-c", PINNED, " ".join(map(str, cores)), sys.executable, str(TRAIN)]
    return Suspended([*torchrun(len(cores)), *pin, *f"{FLAGS} {NO_SAVES} {flags}".split()], out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=9)
    rounds, cores = parser.parse_args().rounds, sorted(os.sched_getaffinity(0))[:2]
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        ways = {
            "auto": (cores, ""),
            "equal": (cores, "--shares equal"),
            "fast": (cores[:1], ""),
            "slow": (cores[1:], ""),
        }
        auto, equal, fast, slow = (
            stack.enter_context(closing(start(pinned, Path(folder, name), flags)))
            for name, (pinned, flags) in ways.items()
        )
        quiet = [auto.turn(TURN) / equal.turn(TURN) for _ in range(2 * rounds + 1)]
        with competing_load(cores[1]), ThreadPoolExecutor(2) as both:  # alone, but at once, as two ranks would be
            auto.turn(SETTLING)
            loaded = [
                (auto.turn(TURN), equal.turn(2), *both.map(Suspended.turn, (fast, slow), (4, 1))) for _ in range(rounds)
            ]
    ratios = {
        "slow alone / fast alone": [slow / fast for _, _, fast, slow in loaded],
        "auto / the sum of both alone": [auto / (fast + slow) for auto, _, fast, slow in loaded],
        "auto / equal, one rank slowed": [auto / equal for auto, equal, _, _ in loaded],
        "auto / equal, equal ranks": quiet,
    }
    table(["tokens/s", "ratio"], [[name, with_range(each)] for name, each in ratios.items()])


if __name__ == "__main__":
    main()
