"""nanoGPT's CPU recipe on tinyshakespeare.txt, and --size at no more parameters and tokens. Each run has one core."""

import argparse
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean

from common import RECIPE, alone, table
from safetensors.numpy import load_file

SIZED = "--from-scratch --size 810112 --tokenizer char --seq-len 64 --val-fraction 0.1"
RUNS = {"recipe": RECIPE, "size": f"{SIZED} --epochs 1.528", "tenth": f"{SIZED} --epochs 0.152"}


def trained(data: Path, flags: str, seed: int) -> tuple[int, int, float]:
    """The parameters, the tokens and the validation loss."""
    with tempfile.TemporaryDirectory() as out:
        summary = alone(Path(out), "--data", data, flags, "--eval-every 1000000 --samples 0 --seed", seed)
        parameters = sum(array.size for array in load_file(f"{out}/model/model.safetensors").values())
    return parameters, summary["tokens"], summary["val_loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--seeds", type=int, default=3)
    args, rows = parser.parse_args(), []
    with ThreadPoolExecutor(os.cpu_count()) as cores:
        runs = {
            name: [cores.submit(trained, args.data, RUNS[name], seed) for seed in range(args.seeds)]
            for name in args.runs
        }
    for name, seeds in runs.items():
        parameters, tokens, losses = zip(*(each.result() for each in seeds), strict=True)
        by_seed = ", ".join(f"{loss:.4f}" for loss in losses)
        rows.append([name, f"{max(parameters):,}", f"{max(tokens):,}", f"{mean(losses):.4f}", by_seed])
    table(["run", "parameters", "tokens", "validation loss", "by seed"], rows)


if __name__ == "__main__":
    main()
