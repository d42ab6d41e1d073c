"""Shared prefixes: the time of the same steps under an earlier release, which computes every row whole, and now.

    git worktree add ../release 286a8f6
    python bench/prefixes.py ../release --alpaca alpaca_en_demo.json --pairs dpo_en_demo.json \\
        --sharegpt dummy_conversation.json --banking banking77_train.csv

Each side is one rank that tunes every weight, 8 rows a step. They run in turns of a second, after a step to warm up.
--persona FILE writes the --sharegpt chats with a system prompt of 200 tokens, for `bench/speed.py --chat FILE`.
"""

import argparse
import csv
import json
import sys
import tempfile
from contextlib import ExitStack, closing
from itertools import count
from pathlib import Path
from typing import Any

import transformers
from common import NO_SAVES, ROOT, TRAIN, Suspended, machine, one_step_each, read_json, table, torchrun, with_range

sys.path.insert(0, str(ROOT))

import corpus  # noqa: E402
from data import epoch_order  # noqa: E402
from reading.sources import find  # noqa: E402
from tokenizing import tokens  # noqa: E402
from tokenizing.prefixes import Overlaps  # noqa: E402
from tokenizing.rows import Rows, all_rows  # noqa: E402

MODEL, BATCH, SEQ_LEN = "HuggingFaceTB/SmolLM2-135M-Instruct", 8, 1024


def write(path: Path, chats: list[list[tuple[str, str]]]) -> Path:
    records = [{"messages": [{"role": role, "content": text} for role, text in chat]} for chat in chats]
    path.write_text(json.dumps(records))
    return path


def with_categories(banking: Path, work: Path) -> Path:
    with open(banking, newline="", encoding="utf-8") as file:
        queries = list(csv.DictReader(file))
    system = "Answer with one of these categories: " + ", ".join(sorted({row["category"] for row in queries}))
    chats = [[("system", system), ("user", row["text"]), ("assistant", row["category"])] for row in queries]
    return write(work / "banking.json", chats)


def with_nothing_shared(alpaca: Path, work: Path) -> Path:
    """Each instruction is its chat's system prompt, in place of the template's own."""
    rows = [(row["instruction"], row["input"] or "Go on.", row["output"]) for row in read_json(alpaca)]
    return write(work / "apart.json", [list(zip(("system", "user", "assistant"), row, strict=True)) for row in rows])


def write_persona(sharegpt: Path, tokenizer: Any, path: Path) -> None:
    system = "system", tokenizer.decode(tokenizer.encode(corpus.demo_text()[:5000])[:200])
    roles = {"human": "user", "gpt": "assistant"}
    turns = [[(roles[turn["from"]], turn["value"]) for turn in chat["conversations"]] for chat in read_json(sharegpt)]
    write(path, [[system, *chat] for start in range(31) for chat in turns[start::31]])  # neighbours are much alike


def ratio(rows: Rows, seed: int, steps: range) -> float:
    """The tokens of these steps, over their distinct ones."""
    order = epoch_order(rows, seed, 0).tolist()
    found = [Overlaps(rows, order[BATCH * step : BATCH * (step + 1)]) for step in steps]
    return sum(sum(step.whole) for step in found) / sum(step.distinct(range(len(step.whole))) for step in found)


def compare(data: Path, pairs: bool, tokenizer: Any, args: argparse.Namespace, work: Path) -> list[str]:
    text = corpus.Corpus(find([str(data)])[0], preferences=pairs)
    rows, steps = all_rows(tokens.load_tokens(text, tokenizer, SEQ_LEN), SEQ_LEN), 1 if pairs else args.steps
    usual = ratio(rows, 0, range(len(rows) // BATCH))
    # So few steps stand for the file only if they share as much as it does.
    seed = next(seed for seed in count() if abs(ratio(rows, seed, range(1, steps + 1)) / usual - 1) < 0.01)
    flags = f"--model {MODEL} --batch-size {BATCH} --seq-len {SEQ_LEN} --max-steps {steps + 1} --seed {seed}"
    flags += f" --val-fraction 0 --device cpu --timeout 3600 {NO_SAVES}" + " --dpo 0.1" * pairs
    with ExitStack() as stack:
        runs = [
            stack.enter_context(closing(Suspended(torchrun(1, script, flags, "--data", data), work / name, 1)))
            for name, script in ((f"{data.stem}-then", args.release / TRAIN.name), (f"{data.stem}-now", TRAIN))
        ]
        seconds = [one_step_each(runs) for _ in range(steps)]
    then, now = map(sum, zip(*seconds, strict=True))
    by_step = with_range([a / b for a, b in seconds])
    return [f"{usual:.2f}", f"{then:.1f}, {now:.1f}", f"{then / now:.2f}", by_step]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("release", type=Path, help="a checkout of it")
    for name in ("alpaca", "pairs", "sharegpt", "banking"):
        parser.add_argument(f"--{name}", type=Path)
    parser.add_argument("--persona", type=Path, help="write the --sharegpt chats here, with a system prompt")
    parser.add_argument("--steps", type=int, default=3, help="that are timed; of pairs, which are long, only one")
    args, tokenizer, rows = parser.parse_args(), transformers.AutoTokenizer.from_pretrained(MODEL), []
    if args.persona:
        return write_persona(args.sharegpt, tokenizer, args.persona)
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        files = {
            "nothing shared": args.alpaca and with_nothing_shared(args.alpaca, work),
            "Alpaca": args.alpaca,
            "pairs": args.pairs,
            "ShareGPT": args.sharegpt,
            "Banking77": args.banking and with_categories(args.banking, work),
        }
        for name in filter(files.get, files):
            rows.append([name, *compare(files[name], name == "pairs", tokenizer, args, work)])
            print(*rows[-1], file=sys.stderr, flush=True)
    print(machine())
    table(["data", "tokens / distinct", "seconds then, now", "speed", "by step"], rows)


if __name__ == "__main__":
    main()
