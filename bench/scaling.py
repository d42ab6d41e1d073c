"""Two ranks against one, and whether time and memory stay flat at ten times the corpus and the steps.

The long run first goes to its last tenth. Then all three take short turns, so that they meet the same noise.
"""

import argparse
import os
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median

from common import ENV, NO_SAVES, TRAIN, Suspended, read_json, run, table, torchrun, with_range

FLAGS = (
    "--from-scratch --tokenizer char --layers 2 --heads 2 --width 128 --seq-len 64 --batch-size 24 "
    "--val-fraction 0 --device cpu"
)
STEPS, TURN, ROUNDS = 250, 20, 11


def command(ranks: int, data: Path, steps: int) -> list[str]:
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:ranks]))  # one for each rank
    return ["taskset", "-c", cores, *torchrun(ranks, TRAIN, FLAGS, NO_SAVES, "--data", data, f"--max-steps {steps}")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="a UTF-8 text, which is repeated")
    data = parser.parse_args().data
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        ENV.update(OMP_NUM_THREADS="1", HOMETRAIN_CACHE=f"{folder}/cache")
        tenfold = Path(folder, "tenfold.txt")
        tenfold.write_bytes(10 * data.read_bytes())
        for text in (data, tenfold):  # tokenizing has a peak of its own: see preparation.py
            run([*command(1, text, 1), "--dry-run", "--out", f"{folder}/none"])
        ways = {"one rank": (1, data, STEPS), "two ranks": (2, data, STEPS), "tenfold": (2, tenfold, 10 * STEPS)}
        runs = [stack.enter_context(closing(Suspended(command(*way), Path(folder, n)))) for n, way in ways.items()]
        runs[-1].turn(9 * STEPS)
        speeds = list(zip(*([each.turn(TURN) for each in runs] for _ in range(ROUNDS)), strict=True))
        for each in runs:
            each.finish()
        peaks = [max(read_json(each.out / "summary.json")["peak_memory_mb"]) for each in runs]
    rows = []
    for name, own, above, peak in zip(ways, speeds, [speeds[0], *speeds], peaks, strict=False):
        ratios = [a / b for a, b in zip(own, above, strict=True)]
        ratio = "" if own is above else with_range(ratios)
        rows.append([name, f"{median(own):,.0f}", ratio, f"{peak:.0f}"])
    table(["run", "tokens/s", "of the row above", "peak MiB"], rows)


if __name__ == "__main__":
    main()
