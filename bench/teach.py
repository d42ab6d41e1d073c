"""The journey of docs/teaching.md: a Japanese book with and without a share of chats, and then a preference.

python bench/teach.py botchan_sjis.txt alpaca_en_demo.json sharegpt_dummy_conversation.json
"""

import argparse
import json
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

from common import TRAIN, machine, metrics, read_json, run, table, words

BOOK = "--clean aozora --seq-len 256 --batch-size 4 --val-fraction 0.02"


def train(out: Path, *flags: object) -> Path:
    print(run([sys.executable, *words(TRAIN, *flags, "--out", out)]), file=sys.stderr)
    return out


def write(path: Path, records: list[Any]) -> Path:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def book(args: argparse.Namespace, folder: Path) -> Path:
    """Both runs read the same rows of the book. The other chats are of a kind that neither trains on."""
    others = write(folder / "others.jsonl", read_json(args.other_chats)[::20])
    rows: list[list[Any]] = []

    def on_others(model: Path) -> float:
        out = train(folder / "scores", "--eval-only --seq-len 256 --model", model, "--val-data", others)
        return float(json.loads((out / "scores.jsonl").read_text().splitlines()[-1])["loss"])

    for name, weights, steps in (("book alone", "1 0", args.steps * 3 // 4), ("3 to 1", "3 1", args.steps)):
        data = "--data", args.book, args.chats, "--data-weights", weights, "--lr", args.lr
        out = train(folder / name.replace(" ", "-"), "--model", Path(args.model), *data, BOOK, "--max-steps", steps)
        first, *_, last = ([row[f"val_loss_source_{n}"] for n in (1, 2)] for row in metrics(out, "val_loss"))
        rows += [] if rows else [["before", *first, on_others(Path(args.model))]]
        rows.append([name, *last, on_others(out / "model")])
    table(["", "Japanese", "chats", "other chats"], [[name, *(f"{x:.3f}" for x in losses)] for name, *losses in rows])
    return out / "model"


def preference(args: argparse.Namespace, folder: Path, model: Path) -> None:
    """Calm over excited: the same sentence, with a full stop or an exclamation mark. So length tells nothing."""
    starts = [(row, re.match(r"[^\n.!?]{30,160}(?=\.)", row["output"])) for row in read_json(args.chats)]
    pairs = [
        {"prompt": row["instruction"], "chosen": f"{start[0]}.", "rejected": f"{start[0]}!"}
        for row, start in starts
        if start and not row["input"]
    ]
    data = (
        "--data",
        write(folder / "pairs.jsonl", pairs[50:][:96]),
        "--val-data",
        write(folder / "val.jsonl", pairs[:50]),
    )
    out = train(folder / "dpo", "--model", model, *data, "--dpo 0.1 --lora 16")
    keys = "step", "val_loss", "val_reward_accuracy", "val_reward_margin"
    table(keys, [[f"{row[key]:.3g}" for key in keys] for row in metrics(out, "val_loss")])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("book", "chats", "other_chats"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=96)
    parser.add_argument("--lr", type=float, default=3e-4, help="for the book")
    parser.add_argument("--out", type=Path, help="keep the runs here, so that the same command goes on")
    args = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as temporary:
        (folder := args.out or Path(temporary)).mkdir(exist_ok=True)
        preference(args, folder, book(args, folder))


if __name__ == "__main__":
    main()
