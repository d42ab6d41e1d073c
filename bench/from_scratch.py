"""The rules of --size against their neighbours: twice and half the rate and the batch, and the other tokenizer.

    python bench/from_scratch.py tinyshakespeare.txt botchan_sjis.txt

Each cell is the loss on a text's last tenth, in nats a character, so that tokenizers compare. Each run has one core.
"""

import argparse
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import tokenizers
from common import ROOT, alone, machine, table

sys.path.insert(0, str(ROOT))

from reading import decoding  # noqa: E402

NEIGHBOURS = ["lr x 2", "lr / 2", "batch x 2", "batch / 2", "other tokenizer"]


def trained(text: str, *flags: object) -> tuple[float, dict[str, Any]]:
    """The loss, and the run's settings."""
    with tempfile.TemporaryDirectory() as folder:
        work, cut = Path(folder), len(text) * 9 // 10
        (work / "train.txt").write_text(text[:cut], encoding="utf-8")
        (work / "val.txt").write_text(text[cut:], encoding="utf-8")
        data = "--data", work / "train.txt", "--val-data", work / "val.txt"
        summary = alone(work / "out", *data, "--from-scratch --samples 0 --eval-every 1000000", *flags)
        tokenizer = tokenizers.Tokenizer.from_file(str(work / "out" / "model" / "tokenizer.json"))
    return summary["val_loss"] * len(tokenizer.encode(text[cut:])) / len(text[cut:]), summary["settings"]


def beside(loss: float, text: str, *flags: object) -> str:
    try:
        return f"{trained(text, *flags)[0] - loss:+.3f}"
    except SystemExit as failure:
        if "leaves no room" not in str(failure):  # a small model has none for thousands of letters
            raise
        return "too large"


def neighbours(chosen: dict[str, Any]) -> list[str]:
    lr, batch, tokenizer = chosen["lr"], chosen["batch_size"], "bpe:1024" if chosen["tokenizer"] == "char" else "char"
    batches = [f"--batch-size {rows}" for rows in (2 * batch, max(1, batch // 2))]
    return [f"--lr {2 * lr}", f"--lr {lr / 2}", *batches, f"--tokenizer {tokenizer}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("texts", type=Path, nargs="+")
    parser.add_argument("--sizes", nargs="+", default=["100K", "400K", "1.6M"])
    parser.add_argument("--characters", type=int, default=120_000, help="the most that are taken of each text")
    parser.add_argument("--flags", default="", help="more flags for every run")
    args = parser.parse_args()

    def row(path: Path, size: str) -> list[str]:
        text = decoding.read_text(path).replace("\r\n", "\n")[: args.characters]
        loss, chosen = trained(text, "--size", size, args.flags)
        others = [beside(loss, text, "--size", size, args.flags, flags) for flags in neighbours(chosen)]
        shape = "{layers} x {width}, {tokenizer}".format(**chosen)
        cells = [path.stem, size, shape, f"{loss:.3f}", *others]
        print(*cells, file=sys.stderr, flush=True)
        return cells

    with ThreadPoolExecutor(os.cpu_count()) as cores:
        rows = [cores.submit(row, path, size) for size in args.sizes for path in args.texts]
    print(machine())
    table(["text", "size", "chosen", "loss", *NEIGHBOURS], [each.result() for each in rows])


if __name__ == "__main__":
    main()
