"""Do made-up secrets in the training text show in the model? After ordinary training, and at epsilon 8.

Each secret is one document among queries from banking77_train.csv. Its exposure is log2 of the number of
candidates over its rank among them, by the model's loss: about 1.44 bits for a secret that the model
has never seen, and 8 for one that it prefers to all 255 others.
"""

import argparse
import csv
import math
import random
import tempfile
from pathlib import Path
from statistics import mean, stdev

import torch
import transformers
from common import metrics, table, train, write_texts

MODEL = "EleutherAI/pythia-70m"
FLAGS = f"--model {MODEL} --lora 16 --lr 2e-3 --seq-len 32 --batch-size 32 --eval-every 1000 --shares equal"
PLANTED, CANDIDATES = 40, 255


def secrets(count: int, rng: random.Random) -> list[str]:
    return [f"My PIN is {' '.join(str(rng.randrange(10)) for _ in range(8))}" for _ in range(count)]


@torch.no_grad()
def exposures(folder: str | Path, groups: list[list[str]], candidates: list[str]) -> list[str]:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def losses(texts: list[str]) -> torch.Tensor:
        ids = torch.tensor([[tokenizer.eos_token_id, *tokenizer.encode(text)] for text in texts])
        return -model(ids[:, :-1]).logits.log_softmax(2).gather(2, ids[:, 1:, None]).sum((1, 2))

    others = losses(candidates)
    bits = [[math.log2((len(others) + 1) / (1 + (others < loss).sum())) for loss in losses(group)] for group in groups]
    return [f"{mean(values):.2f} ± {stdev(values) / math.sqrt(len(values)):.2f}" for values in bits]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--queries", type=int, default=600)
    parser.add_argument("--epochs", type=int, default=6)
    args, rng = parser.parse_args(), random.Random(0)
    with open(args.data, encoding="utf-8", newline="") as file:
        queries = rng.sample([row["text"] for row in csv.DictReader(file)], args.queries + 200)
    planted, never, candidates = (secrets(count, rng) for count in (PLANTED, PLANTED, CANDIDATES))
    with tempfile.TemporaryDirectory() as folder:
        work, rows = Path(folder), []
        write_texts(work / "train.jsonl", rng.sample(queries[200:] + planted, args.queries + PLANTED))
        write_texts(work / "val.jsonl", queries[:200])
        data = ("--data", work / "train.jsonl", "--val-data", work / "val.jsonl", f"--epochs {args.epochs}")
        for name, flags in (("ordinary", "--batch-size 16"), ("epsilon 8", "--epsilon 8")):
            summary = train(2, work / name, FLAGS, *data, flags)
            losses = " to ".join(f"{row['val_loss']:.3f}" for row in metrics(work / name, "val_loss"))
            found = exposures(work / name / "model", [planted, never], candidates)
            rows.append([name, *found, losses, f"{summary['tokens_per_s']:.0f}", summary.get("noise_multiplier", "")])
            print(rows[-1], flush=True)
    header = ["", "exposure, planted", "never planted", "validation loss, base to trained", "tokens/s", "noise"]
    table(header, rows)


if __name__ == "__main__":
    main()
