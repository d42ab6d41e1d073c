"""Peak memory, speed and traffic of each strategy, on GPT-2 medium's shape (355M) with short rows. Needs 20 GB."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

from common import ENV, TRAIN, follow, metrics, read_json, table, torchrun, words

FLAGS = (
    "--from-scratch --layers 24 --heads 16 --width 1024 --seq-len 64 --batch-size 8 --val-fraction 0 "
    "--shares equal --device cpu"
)
ONE_CORE, TWO_STAGES = (1, "--micro-batch-size 1"), (2, "--pipeline 2 --micro-batch-size 1")
DDP = (2, "--micro-batch-size 2")
WAYS = [
    (4, "--shard model --micro-batch-size 2"),
    (4, "--pipeline 4 --micro-batch-size 1"),
    (4, "--pipeline 2 --micro-batch-size 1"),
    (4, "--shard optimizer --micro-batch-size 2"),
    DDP,
]


def loopback_bytes() -> int:
    return int(Path("/sys/class/net/lo/statistics/tx_bytes").read_text())


def run(ranks: int, flags: str, steps: int) -> dict[str, Any]:
    """The whole command, so the peaks include loading, the checkpoint and the export."""
    with tempfile.TemporaryDirectory() as folder:
        out, pin = Path(folder), ["taskset", "-c", str(min(os.sched_getaffinity(0)))] * (ranks == 1)
        command = [*pin, *torchrun(ranks, TRAIN, FLAGS, f"--max-steps {steps}", flags, "--out", out)]
        process = subprocess.Popen(command, env=ENV | {"OMP_NUM_THREADS": "1"}, stdout=subprocess.DEVNULL)
        counted = {step: loopback_bytes() for step in follow(out / "metrics.jsonl", process)}
        if process.wait():
            sys.exit(f"failed: {' '.join(words(flags))}")
        speed = median(row["tokens_per_s"] for row in metrics(out)[1:])
        result = read_json(out / "summary.json") | {"speed": speed, "sent": (counted[2] - counted[1]) / ranks}
    print(
        ranks, flags, {key: result[key] for key in ("speed", "sent", "peak_memory_mb", "planned_memory_mb")}, flush=True
    )
    return dict(result)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3, help="the first is not timed")
    parser.add_argument("--rounds", type=int, default=3, help="of one core against two stages")
    args = parser.parse_args()
    results = {way: run(*way, args.steps) for way in WAYS}
    pairs = [{way: run(*way, args.steps) for way in (ONE_CORE, TWO_STAGES)} for _ in range(args.rounds)]
    ddp = max(results[DDP]["peak_memory_mb"])
    rows = [
        [
            ranks,
            f"`{flags}`",
            " ".join(f"{peak:.0f}" for peak in result["peak_memory_mb"]),
            f"{max(result['peak_memory_mb']) / ddp:.2f}",
            f"{max(result['planned_memory_mb']):.0f}",
            f"{result['speed']:.1f}",
            f"{result['sent'] / 1e6:.0f} ({result['bytes_per_step'] / 1e6:.0f})",
        ]
        for (ranks, flags), result in (results | (pairs[0] if pairs else {})).items()
    ]
    table(
        ["ranks", "flags", "peak MiB by rank", "of DDP's", "planned", "tokens/s", "MB a rank and step (planned)"], rows
    )
    if ratios := [pair[TWO_STAGES]["speed"] / pair[ONE_CORE]["speed"] for pair in pairs]:
        print(f"two stages / one core: {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
