"""Three clients with different subjects: each alone, federated, and with their texts pooled.

The queries of banking77_train.csv are split by category. Every run trains the same small new model for
the same number of steps, and is measured on a tenth of all clients' queries.
"""

import argparse
import csv
import random
import sys
import tempfile
from pathlib import Path

from common import ENV, ROOT, table, train, write_texts

sys.path.insert(0, str(ROOT))

import corpus  # noqa: E402
from reading.sources import DEMO  # noqa: E402
from tokenizing.tokenizer import from_json, train_tokenizer  # noqa: E402

FLAGS = "--from-scratch --layers 2 --heads 2 --width 128 --seq-len 64 --max-steps 400 --lr 2e-3 --eval-every 400"
SPLITS = {"unequal": (42, 24, 11), "shuffled": (26, 26, 25)}  # categories of each client; the first in the file's order
WAYS = {"sgd": "", "momentum": "--outer-momentum 0.6", "muon": "--outer-optimizer muon"}
BATCH = 6


def deal(queries: list[dict[str, str]], split: str, work: Path) -> None:
    categories = list(dict.fromkeys(query["category"] for query in queries))
    if split == "shuffled":
        random.Random(0).shuffle(categories)
    owners = [client for client, count in enumerate(SPLITS[split]) for _ in range(count)]
    owner = dict(zip(categories, owners, strict=True))
    write_texts(work / "val.jsonl", [query["text"] for query in queries[::10]])
    for client in range(3):
        own = [query for number, query in enumerate(queries) if number % 10 and owner[query["category"]] == client]
        write_texts(work / f"client-{client}.jsonl", [query["text"] for query in own])


def compare(work: Path, seed: int, ways: list[str]) -> list[str]:
    def loss(ranks: int, data: str, flags: str) -> float:
        shared = ("--tokenizer", work / "tokenizer", "--val-data", work / "val.jsonl", "--seed", seed)
        return float(train(ranks, work / "out", FLAGS, *shared, "--data", work / data, flags)["val_loss"])

    alone = min(loss(1, f"client-{client}.jsonl", f"--batch-size {BATCH}") for client in range(3))
    pooled = loss(2, "client-*.jsonl", f"--batch-size {3 * BATCH}")
    federated = f"--batch-size {BATCH} --federated --local-steps 20 --save-every 400"
    found = [loss(3, "client-{client}.jsonl", f"{federated} {WAYS[way]}") for way in ways]
    return [f"{alone:.3f}", f"{pooled:.3f}", *(f"{x:.3f} ({(alone - x) / (alone - pooled):.0%})" for x in found)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--split", choices=SPLITS, default="unequal")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=["sgd", "muon"])
    args, rows = parser.parse_args(), []
    ENV["OMP_NUM_THREADS"] = "1"  # torchrun sets it only for several ranks
    with tempfile.TemporaryDirectory() as folder, open(args.data, encoding="utf-8", newline="") as file:
        deal(list(csv.DictReader(file)), args.split, work := Path(folder))
        public = corpus.Corpus([corpus.Source(DEMO, "demo")])  # a tokenizer that owes nothing to the clients
        from_json(train_tokenizer("bpe:2000", [public])).save_pretrained(work / "tokenizer")
        for seed in args.seeds:
            rows.append([str(seed), *compare(work, seed, args.ways)])
            print(*rows[-1], file=sys.stderr, flush=True)
    table(["seed", "the best client alone", "pooled", *(f"{way} (of the gap)" for way in args.ways)], rows)


if __name__ == "__main__":
    main()
