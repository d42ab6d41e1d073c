"""How long help, a mistake and a plan take: medians of wall and CPU seconds.

python bench/startup.py                  this checkout
python bench/startup.py ../other         and another, in turn with it
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from common import ENV, ROOT

# Each command, with the status that it must end with.
COMMANDS = {
    "launch.py --help": 0,
    "launch.py --lr x": 1,
    "launch.py --data broken.jsonl": 1,
    "launch.py --cards 3090": 0,
    "generate.py --help": 0,
    "generate.py run --seed x": 1,
    "generate.py nowhere": 1,
    "compare.py --help": 0,
    "compare.py run --colour": 1,
    "compare.py nowhere": 1,
}


def timed(checkout: Path, command: str, folder: str) -> tuple[float, float]:
    script, *flags = command.split()
    began, before = time.perf_counter(), os.times()
    done = subprocess.run([sys.executable, checkout / script, *flags], cwd=folder, env=ENV, capture_output=True)
    seconds, after = time.perf_counter() - began, os.times()
    if done.returncode != COMMANDS[command]:
        sys.exit(f"{done.stderr.decode()}\n{command} ended with status {done.returncode} in {checkout}")
    return seconds, after.children_user + after.children_system - before.children_user - before.children_system


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", nargs="?", type=Path, help="another checkout")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    checkouts = [ROOT, *([args.other.resolve()] if args.other else [])]
    print("| command |", " | ".join(f"{each.name}: wall | CPU" for each in checkouts), "|")
    print("|---" * (1 + 2 * len(checkouts)) + "|")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "broken.jsonl").write_text('{"text": "The first line is whole."}\n{"text": \n')
        for command in COMMANDS:
            rounds = [
                [part for each in checkouts for part in timed(each, command, folder)] for _ in range(args.repeats)
            ]
            medians = (f"{median(column):.2f}" for column in zip(*rounds, strict=True))
            print(f"| `{command}` |", " | ".join(medians), "|", flush=True)


if __name__ == "__main__":
    main()
