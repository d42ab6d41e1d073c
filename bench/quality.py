"""nanoGPT's CPU recipe on tinyshakespeare.txt over 2 ranks, and our best recipe at no more parameters."""

import argparse
import tempfile
from pathlib import Path

from common import RECIPE, table, train
from safetensors.numpy import load_file

BEST = "--model HuggingFaceTB/SmolLM2-135M-Instruct --width 128 --optimizer muon --lr 5e-3 --min-lr 0"
RUNS = {
    "nanoGPT's recipe (GPT-2, AdamW)": "",
    "Llama, Muon": BEST,
    "Llama, Muon, a quarter of the tokens": f"{BEST} --max-steps 500 --warmup-steps 25",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data, rows = parser.parse_args().data, []
    for name, flags in RUNS.items():
        with tempfile.TemporaryDirectory() as out:
            summary = train(2, Path(out), "--data", data, RECIPE, "--eval-every 2000", flags)
            parameters = sum(array.size for array in load_file(f"{out}/model/model.safetensors").values())
        rows.append([name, f"{parameters:,}", f"{summary['tokens']:,}", f"{summary['val_loss']:.3f}"])
    table(["recipe", "parameters", "tokens", "validation loss"], rows)


if __name__ == "__main__":
    main()
