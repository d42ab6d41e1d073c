"""DDP, compression and local steps between two PCs on a slow link. Needs root and iproute2.

The link changes the speed and never the result. So each method trains nanoGPT's whole CPU recipe,
with the link shaped for one stretch of steps, which gives its speed and bytes there. Local steps get
several stretches, in turn with unshaped ones. --whole keeps the link shaped throughout. The bytes of a step
include those of the evaluations and saves between steps.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

import netns
from common import ENV, RECIPE, fetch_and_go_offline, follow, metrics, read_json, table

ROUNDS = [(start + 100, start + 350) for start in (0, 800, 1600)]
METHODS = {  # the flags, and the stretches of steps that are timed; none has an evaluation in it
    "DDP": ("", [(30, 50)]),
    "fp16": ("--compress fp16", [(30, 50)]),
    "bf16": ("--compress bf16", [(30, 50)]),
    "PowerSGD": ("--compress powersgd", [(30, 90)]),
    "local steps": ("--local-steps 50", ROUNDS),
    **{f"{bits}-bit": (f"--local-steps 50 --outer-bits {bits}", ROUNDS) for bits in (4, 2, 1)},
}
EVAL_EVERY, ROW_TOKENS = 400, 12 * 64


def run(data: Path, flags: str, stretches: list[tuple[int, int]], rate: str, whole: bool) -> dict[str, Any]:
    with netns.two_pcs() as cable, tempfile.TemporaryDirectory() as folder:
        out, pcs, counted = Path(folder, "out"), [], {}
        cable.shape(rate if whole else None)
        recipe = f"{RECIPE} --shares equal --log-every 10 --eval-every {EVAL_EVERY} --save-every {EVAL_EVERY} {flags}"
        for pc in (0, 1):
            command = cable.launch(pc, 2, recipe, "--data", data, "--out", Path(f"{out}{pc or ''}"))
            pcs.append(subprocess.Popen(command, env=ENV, stdout=subprocess.DEVNULL))
        lead = 50 if "local" in flags else 10  # the link changes one log row before the timing starts
        for step in follow(out / "metrics.jsonl", pcs[0]):
            if step == 1950 or any(step in stretch for stretch in stretches):
                counted[step] = cable.sent()
            if not whole and any(step == first - lead for first, _ in stretches):
                cable.shape(rate)
            elif not whole and any(step == last for _, last in stretches):
                cable.shape(None)
        if sum(abs(pc.wait()) for pc in pcs):
            sys.exit(f"failed: {flags}")
        first = stretches[0][0]
        each_step = (counted[1950] - counted[first]) / (1950 - first)
        return {
            "rows": metrics(out),
            "evaluations": metrics(out, "val_loss"),
            "summary": read_json(out / "summary.json"),
            "bytes": each_step / 2,  # the counters have both directions
            "other bytes": cable.sent() - 2000 * each_step,
        }


def speed(rows: list[dict[str, Any]], first: int, last: int) -> float:
    return float(median(row["tokens_per_s"] for row in rows if first < row["step"] <= last))


def step_at(evaluations: list[dict[str, Any]], loss: float) -> float | None:
    """Between the two evaluations on either side of it."""
    for a, b in zip(evaluations, evaluations[1:], strict=False):
        if b["val_loss"] <= loss:
            return float(a["step"] + (b["step"] - a["step"]) * (a["val_loss"] - loss) / (a["val_loss"] - b["val_loss"]))
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rate", default="100mbit")
    parser.add_argument("--whole", action="store_true")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--flags", default="", help="more flags for hometrain")
    args, lines = parser.parse_args(), []
    fetch_and_go_offline(RECIPE, "--data", args.data, args.flags)
    for name in args.methods:
        flags, stretches = METHODS[name]
        result = run(args.data, f"{flags} {args.flags}", stretches, args.rate, args.whole)
        rows, reached = result["rows"], step_at(result["evaluations"], 2.0)
        shaped = [speed(rows, *stretch) for stretch in stretches]
        unshaped = [speed(rows, first + EVAL_EVERY, last + EVAL_EVERY) for first, last in stretches if last < 1600]
        unshaped += [speed(rows, first - EVAL_EVERY, last - EVAL_EVERY) for first, last in stretches if last >= 1600]
        kept = median(a / b for a, b in zip(shaped, unshaped, strict=True))
        lines.append(
            [
                name,
                f"{median(shaped):,.0f}",
                "" if args.whole else f"{kept:.0%}",
                f"{result['bytes']:,.0f}",
                f"{result['summary']['bytes_per_step']:,}",
                f"{result['other bytes'] / 1e6:.1f}",
                f"{result['summary']['val_loss']:.4f}",
                f"{reached * ROW_TOKENS / median(shaped):.0f} (step {reached:.0f})" if reached else "never",
            ]
        )
        print(lines[-1], flush=True)
    header = ["", "tokens/s", "of unshaped", "bytes a step, counted", "in the summary", "other MB", "validation loss"]
    table([*header, "seconds to 2.0"], lines)


if __name__ == "__main__":
    main()
