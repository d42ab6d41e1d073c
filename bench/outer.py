"""The outer optimizer's settings on a short run: a quarter of nanoGPT's CPU recipe, as two workers."""

import argparse
import tempfile
from pathlib import Path

from common import RECIPE, table, train

SETTINGS = [(1.0, 0.0), (1.0, 0.6), (0.7, 0.9), (1.0, 0.8)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--steps", type=int, default=500)
    args, rows = parser.parse_args(), []
    length = f"--max-steps {args.steps} --warmup-steps {args.steps // 20} --eval-every {args.steps} --shares equal"
    for flags in ["", *(f"--local-steps 50 --outer-lr {lr} --outer-momentum {momentum}" for lr, momentum in SETTINGS)]:
        with tempfile.TemporaryDirectory() as out:
            loss = train(2, Path(out), "--data", args.data, RECIPE, length, flags)["val_loss"]
        rows.append([f"`{flags}`" if flags else "DDP", f"{loss:.3f}"])
    table(["", "validation loss"], rows)


if __name__ == "__main__":
    main()
