"""A student with and without --teacher, on the same rows for the same steps. The figure is the held-out loss.

python bench/distill.py tinyshakespeare.txt               from scratch, with a teacher that is trained first
python bench/distill.py c4_demo.jsonl --pretrained        SmolLM2 135M from 360M, in one pass over new text
python bench/distill.py c4_demo.jsonl --pretrained --documents 12        the same, in three passes over a small file
"""

import argparse
import tempfile
from pathlib import Path

from common import ENV, RECIPE, machine, metrics, table, train

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
FINE_TUNING = f"--model {SMALL} --seq-len 256 --batch-size 4 --max-steps 20 --lr 1e-4 --val-fraction 0.04 --device cpu"
SMALL_FILE = f"--model {SMALL} --seq-len 128 --batch-size 4 --epochs 3 --lr 1e-4 --device cpu"
LLAMA = f"--model {SMALL} --width 128 --optimizer muon --lr 5e-3 --min-lr 0"
STUDENT = "--layers 2 --heads 2 --width 64 --max-steps 500 --warmup-steps 25"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--pretrained", action="store_true")
    parser.add_argument("--documents", type=int, help="train on this many lines of a JSONL file, and score on as many")
    parser.add_argument("--seeds", type=int, default=1)
    args, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        data: tuple[object, ...] = ("--data", args.data, "--samples 0 --eval-every 10000")
        ENV["HOMETRAIN_CACHE"] = str(work / "cache")
        teacher, flags = Path(LARGE), FINE_TUNING
        if args.documents:
            lines = args.data.read_bytes().splitlines(keepends=True)
            (work / "train.jsonl").write_bytes(b"".join(lines[: args.documents]))
            (work / "val.jsonl").write_bytes(b"".join(lines[-args.documents :]))
            data = ("--data", work / "train.jsonl", "--val-data", work / "val.jsonl", "--samples 0 --eval-every 10")
            flags = SMALL_FILE
        if not args.pretrained:
            trained = train(2, work / "teacher", *data, RECIPE, LLAMA, "--max-steps 1000")
            teacher, flags = work / "teacher" / "model", f"{RECIPE} {LLAMA} {STUDENT}"
            print(f"the teacher's held-out loss: {trained['val_loss']:.3f}")
        for seed in range(args.seeds):
            for way in ((), ("--teacher", teacher)):
                train(2, work / "student", *data, flags, "--seed", seed, *way)
                losses = [row["val_loss"] for row in metrics(work / "student", "val_loss")]
                rows.append([seed, "yes" if way else "no", *(f"{x:.4f}" for x in (losses[0], min(losses), losses[-1]))])
    print(machine())
    table(["seed", "teacher", "before training", "lowest", "at the end"], rows)


if __name__ == "__main__":
    main()
