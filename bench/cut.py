"""A pipeline's cut by measured speed against the cut for equal cards, on two CPU ranks. Load slows one to a third."""

import argparse
import os
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

from balance import competing_load, start
from common import table, with_range

MODEL = "--layers 16 --width 256 --heads 4 --batch-size 32 --micro-batch-size 2 --pipeline 2"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds, cores = parser.parse_args().rounds, sorted(os.sched_getaffinity(0))[:2]
    with tempfile.TemporaryDirectory() as folder, competing_load(cores[1]), ExitStack() as stack:
        measured, equal = (
            stack.enter_context(closing(start(cores, Path(folder, shares), f"{MODEL} --shares {shares}")))
            for shares in ("auto", "equal")
        )
        ratios = [measured.turn(2) / equal.turn(2) for _ in range(rounds)]
    table(["tokens/s", "ratio"], [["cut by speed / equal cut", with_range(ratios)]])


if __name__ == "__main__":
    main()
