"""Peak memory, speed and traffic of each strategy, on GPT-2 medium's shape (355M) with short rows. Needs 20 GB."""

import argparse
import os
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any

from common import ENV, NO_SAVES, TRAIN, Suspended, follow, metrics, read_json, table, torchrun, with_range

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
    ONE_CORE,
    TWO_STAGES,
]


def loopback_bytes() -> int:
    return int(Path("/sys/class/net/lo/statistics/tx_bytes").read_text())


def command(ranks: int, flags: str, steps: int) -> list[str]:
    pin = ["taskset", "-c", str(min(os.sched_getaffinity(0)))] if ranks == 1 else []
    return [*pin, *torchrun(ranks, TRAIN, FLAGS, NO_SAVES, f"--max-steps {steps}", flags)]


def measure(ranks: int, flags: str) -> dict[str, Any]:
    """The whole command, so the peaks include loading, the checkpoint and the export. Its second step is timed."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder)
        process = subprocess.Popen([*command(ranks, flags, 2), "--out", out], env=ENV, stdout=subprocess.DEVNULL)
        counted = {step: loopback_bytes() for step in follow(out / "metrics.jsonl", process)}
        if process.wait():
            sys.exit(f"failed: {flags}")
        step = {"speed": metrics(out)[1]["tokens_per_s"], "sent": (counted[2] - counted[1]) / ranks}
        return dict(read_json(out / "summary.json") | step)


def show_strategies() -> None:
    results = {way: measure(*way) for way in WAYS}
    rows = [
        [
            ranks,
            f"`{flags}`",
            " ".join(f"{peak:.0f}" for peak in result["peak_memory_mb"]),
            f"{max(result['peak_memory_mb']) / max(results[DDP]['peak_memory_mb']):.2f}",
            f"{max(result['planned_memory_mb']):.0f}",
            f"{result['speed']:.1f}",
            f"{result['sent'] / 1e6:.0f} ({result['bytes_per_step'] / 1e6:.0f})",
        ]
        for (ranks, flags), result in results.items()
    ]
    table(["ranks", "flags", "peak MiB by rank", "of DDP's", "planned", "tokens/s", "MB sent (planned)"], rows)


def show_speed_up(rounds: int) -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Suspended(command(*ONE_CORE, 99), Path(folder, "one"))) as one,
        closing(Suspended(command(*TWO_STAGES, 99), Path(folder, "two"))) as two,
    ):
        ratios = [two.turn(1) / one.turn(1) for _ in range(rounds)]
    print(f"two stages / one core: {with_range(ratios)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["table", "speed-up"])
    parser.add_argument("--rounds", type=int, default=5, help="steps of one core and of two stages, in turn")
    args = parser.parse_args()
    ENV["OMP_NUM_THREADS"] = "1"
    if args.only != "speed-up":
        show_strategies()
    if args.only != "table":
        show_speed_up(args.rounds)


if __name__ == "__main__":
    main()
