"""DDP, compression and local steps between two PCs on a 100 Mbit/s link. Needs root and iproute2.

The link changes the speed and never the result. So each method trains nanoGPT's whole CPU recipe on an
unshaped link, which gives its losses, and a stretch of it on the shaped link, which gives its speed
and bytes. --whole runs all of it on the shaped link instead.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import netns
from common import ENV, RECIPE, ROOT, metrics, read_json, table, words

METHODS = {  # the flags, and the steps of a timed stretch
    "DDP": ("", 50),
    "fp16": ("--compress fp16", 80),
    "bf16": ("--compress bf16", 80),
    "PowerSGD": ("--compress powersgd", 150),
    "local steps": ("--local-steps 50", 350),
}


def run(data: Path, flags: str, rate: str | None) -> dict[str, Any]:
    with netns.two_pcs() as cable, tempfile.TemporaryDirectory() as folder:
        if rate:
            cable.shape(rate)
        out, pcs = Path(folder, "out"), []
        for pc in (0, 1):
            where = f"--nnodes 2 --node-rank {pc} --nproc-per-node 1 --master-addr {netns.ADDRESSES[0]}"
            command = words(ROOT / "launch.py", where, "--data", data, RECIPE, "--shares equal", flags, "--out", out)
            env = ENV | {"OMP_NUM_THREADS": "1"}
            pcs.append(subprocess.Popen([*cable.on(pc), sys.executable, *command], env=env, stdout=subprocess.DEVNULL))
        # The counters are read as two log rows appear, which leaves out start-up and the checkpoint.
        last = int(flags.rpartition("--stop-after ")[2]) if "--stop-after" in flags else 0
        marks = [
            mark(out, step, cable, pcs[0])
            for step in ((last // 7 // 10 * 10 or 10, last - last // 70 * 10) if last else ())
        ]
        if sum(abs(pc.wait()) for pc in pcs):
            sys.exit(f"failed: {flags}")
        result = {"rows": metrics(out), "val": metrics(out, "val_loss"), "summary": read_json(out / "summary.json")}
        if marks:
            (first, before), (second, after) = marks
            result["bytes"] = (after - before) / (second - first) / 2
            result["other bytes"] = cable.sent() - 2 * result["bytes"] * last
        return result


def mark(out: Path, step: int, cable: netns.Cable, process: "subprocess.Popen[bytes]") -> tuple[int, int]:
    log, size = out / "metrics.jsonl", 0
    while process.poll() is None:
        if log.exists() and log.stat().st_size > size:
            size = log.stat().st_size
            if (rows := metrics(out)) and rows[-1]["step"] >= step:
                return rows[-1]["step"], cable.sent()
        time.sleep(0.01)
    sys.exit("the run ended early")


def speed(result: dict[str, Any]) -> float:
    return float(median(row["tokens_per_s"] for row in result["rows"][1:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rate", default="100mbit")
    parser.add_argument("--whole", action="store_true")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    args, rows = parser.parse_args(), []
    for name in args.methods:
        flags, steps = METHODS[name]
        stretch = f"{flags} --log-every 10 --val-fraction 0 --stop-after {steps}"
        shaped = run(args.data, stretch, args.rate)
        kept = ""
        if "local" in flags:  # in turn, three times
            pairs = [
                (shaped if not i else run(args.data, stretch, args.rate), run(args.data, stretch, None))
                for i in range(3)
            ]
            kept = f"{median(speed(slow) / speed(free) for slow, free in pairs):.0%}"
        whole = run(args.data, f"{flags} --eval-every 250 --log-every 10", args.rate if args.whole else None)
        reached = step_at(whole["val"], 2.0)
        seconds = (
            f"{reached * 12 * 64 / speed(whole if args.whole else shaped):.0f} (step {reached:.0f})"
            if reached
            else "never"
        )
        traffic = [shaped["bytes"], shaped["summary"]["bytes_per_step"]]
        rows.append([name, f"{speed(shaped):,.0f}", kept, *(f"{count:,.0f}" for count in traffic),
                     f"{shaped['other bytes'] / 1e6:.0f}", f"{whole['summary']['val_loss']:.4f}", seconds])  # fmt: skip
        print(rows[-1], flush=True)
    header = ["", "tokens/s", "of unshaped", "bytes a step, counted", "in the summary", "other MB", "validation loss"]
    table([*header, "seconds to 2.0"], rows)


def step_at(evaluations: list[dict[str, Any]], loss: float) -> float | None:
    """Between the two evaluations on either side of it."""
    for a, b in zip(evaluations, evaluations[1:], strict=False):
        if b["val_loss"] <= loss:
            return float(a["step"] + (b["step"] - a["step"]) * (a["val_loss"] - loss) / (a["val_loss"] - b["val_loss"]))
    return None


if __name__ == "__main__":
    main()
