"""LoRA on a real model between two PCs at 10 Mbit/s: DDP against local steps in few bits. Needs root and iproute2."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import netns
from common import ENV, fetch_and_go_offline, metrics, read_json, table

FLAGS = "--model HuggingFaceTB/SmolLM2-135M-Instruct --lora 16 --seq-len 64 --batch-size 2 --shares equal --lr 1e-3"


def run(data: Path, flags: str, rate: str | None) -> list[str]:
    with netns.two_pcs() as cable, tempfile.TemporaryDirectory() as folder:
        cable.shape(rate)
        commands = [cable.launch(pc, 2, FLAGS, flags, "--data", data, "--out", Path(folder, str(pc))) for pc in (0, 1)]
        pcs = [subprocess.Popen(command, env=ENV, stdout=subprocess.DEVNULL) for command in commands]
        if sum(abs(pc.wait()) for pc in pcs):
            sys.exit(f"failed: {flags}")
        summary, before = read_json(Path(folder, "0", "summary.json")), metrics(Path(folder, "0"), "val_loss")[0]
        speed = f"{summary['tokens_per_s']:.0f} at {rate or 'no limit'}"
        return [f"{cable.sent() / 2e6:,.2f}", speed, f"{before['val_loss']:.3f} to {summary['val_loss']:.3f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--round", type=int, default=25)
    parser.add_argument("--bits", type=int, nargs="+", default=[16, 1])
    args = parser.parse_args()
    fetch_and_go_offline(FLAGS, "--skip-merge --data", args.data)
    common = f"--max-steps {args.steps} --eval-every {args.steps} --val-fraction 0.005 --skip-merge"
    rows = [["DDP", *run(args.data, common, None)]]  # at 10 Mbit/s, each of its steps would take 16 s
    for bits in args.bits:
        flags = f"--local-steps {args.round} --outer-bits {bits}"
        rows.append([f"`{flags}`", *run(args.data, f"{common} --save-every {args.round} {flags}", "10mbit")])
    table(["", "MB that a PC sends, in all", "tokens/s", "validation loss"], rows)


if __name__ == "__main__":
    main()
