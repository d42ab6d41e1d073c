"""Three clients with different subjects: each alone, federated, and with their texts pooled.

The queries of banking77_train.csv are split by category. Every run trains the same small new model for
the same number of steps, and is measured on a tenth of all clients' queries.
"""

import argparse
import csv
import sys
import tempfile
from pathlib import Path

from common import ROOT, table, train, write_texts

sys.path.insert(0, str(ROOT))

import corpus  # noqa: E402
from tokenizing.tokenizer import from_json, train_tokenizer  # noqa: E402

FLAGS = "--from-scratch --layers 2 --heads 2 --width 128 --seq-len 64 --max-steps 400 --lr 2e-3 --eval-every 400"
CATEGORIES = (42, 24, 11)  # of each client, in the file's order
BATCH = 6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    with open(parser.parse_args().data, encoding="utf-8", newline="") as file:
        queries = list(csv.DictReader(file))
    owners = [client for client, count in enumerate(CATEGORIES) for _ in range(count)]
    owner = dict(zip(dict.fromkeys(query["category"] for query in queries), owners, strict=True))
    training = [query for number, query in enumerate(queries) if number % 10]
    with tempfile.TemporaryDirectory() as folder:
        work, rows = Path(folder), []
        write_texts(work / "val.jsonl", [query["text"] for query in queries[::10]])
        public = corpus.Corpus([corpus.Source(corpus.DEMO, "demo")])  # a tokenizer that owes nothing to the clients
        from_json(train_tokenizer("bpe:2000", [public])).save_pretrained(work / "tokenizer")

        def measure(name: str, count: int, ranks: int, data: str, flags: str) -> None:
            shared = ("--tokenizer", work / "tokenizer", "--val-data", work / "val.jsonl")
            summary = train(ranks, work / name, FLAGS, *shared, "--data", work / data, flags)
            rows.append([name, f"{count:,}", f"{summary['val_loss']:.3f}"])

        for client in range(len(CATEGORIES)):
            texts = [query["text"] for query in training if owner[query["category"]] == client]
            write_texts(work / f"client-{client}.jsonl", texts)
            measure(f"client {client} alone", len(texts), 1, f"client-{client}.jsonl", f"--batch-size {BATCH}")
        federated = f"--batch-size {BATCH} --federated --local-steps 20"
        measure("federated", len(training), len(CATEGORIES), "client-{client}.jsonl", federated)
        measure("pooled", len(training), 2, "client-*.jsonl", f"--batch-size {BATCH * len(CATEGORIES)}")
    table(["", "queries", "pooled validation loss"], rows)


if __name__ == "__main__":
    main()
