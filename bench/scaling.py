"""Two ranks against one, and whether time and memory stay flat at ten times the corpus and the steps."""

import argparse
import os
import tempfile
from pathlib import Path
from statistics import median

from common import ENV, metrics, table, train

FLAGS = (
    "--from-scratch --tokenizer char --layers 2 --heads 2 --width 128 --seq-len 64 --batch-size 24 "
    "--val-fraction 0 --device cpu"
)
STEPS = 150


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a UTF-8 text, which is repeated")
    parser.add_argument("--rounds", type=int, default=3)
    args, cores = parser.parse_args(), sorted(os.sched_getaffinity(0))
    ENV["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        out, tenfold = Path(folder, "out"), Path(folder, "tenfold.txt")
        tenfold.write_bytes(10 * args.data.read_bytes())

        def run(ranks: int, data: Path, steps: int) -> tuple[list[float], float]:
            os.sched_setaffinity(0, cores[:ranks])  # a core for each rank
            summary = train(ranks, out, FLAGS, "--data", data, f"--max-steps {steps}")
            return [row["tokens_per_s"] for row in metrics(out)], max(summary["peak_memory_mb"])

        pairs = [(run(1, args.data, STEPS), run(2, args.data, STEPS)) for _ in range(args.rounds)]
        speeds, peak = run(2, tenfold, 10 * STEPS)
    ratios = [median(two) / median(one) for (one, _), (two, _) in pairs]
    print(f"two ranks / one: {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")
    usual = [median(median(two) for _, (two, _) in pairs), median(memory for _, (_, memory) in pairs)]
    table(
        ["run", "tokens/s", "peak MiB"],
        [
            [f"{STEPS} steps", f"{usual[0]:,.0f}", f"{usual[1]:.0f}"],
            ["ten times: its first tenth", f"{median(speeds[:STEPS]):,.0f}", ""],
            ["ten times: its last tenth", f"{median(speeds[-STEPS:]):,.0f}", f"{peak:.0f}"],
        ],
    )


if __name__ == "__main__":
    main()
