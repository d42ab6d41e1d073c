"""Kill a run at random moments, again and again, and compare its final weights with an unbroken run's."""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from common import ENV, TRAIN, children, metrics, torchrun, train, words

FLAGS = (
    "--from-scratch --tokenizer char --layers 2 --heads 2 --width 64 --seq-len 32 --batch-size 6 --dropout 0.1 "
    "--micro-batch-size 2 --shares equal --device cpu --save-every 3 --eval-every 40 --val-fraction 0.002"
)


def kill_once(command: list[str], out: Path, rng: random.Random) -> tuple[str, bool]:
    """Returns who was killed, and whether a save was under way."""
    process = subprocess.Popen(command, env=ENV, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
    assert process.stdout
    trigger = "precision" if rng.random() < 0.1 else "step "  # some kills fall in the start-up
    if not any(line.startswith(trigger) for line in process.stdout):
        sys.exit("the run ended before it could be killed")
    victims = dict(zip(("torchrun", "rank 0", "rank 1"), [process.pid, *children(process.pid)], strict=True))
    name = rng.choice([*victims, "all"])
    time.sleep(rng.uniform(0, 0.3))
    if trigger == "step " and rng.random() < 0.4:
        name = "all"
        while not any(out.glob("checkpoints/.*.partial")) and process.poll() is None:
            pass
    for pid in reversed(victims.values()) if name == "all" else [victims[name]]:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    process.communicate(timeout=60)  # the pipe closes when the last worker is gone
    return name, any(out.glob("checkpoints/.*.partial"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng, flags = random.Random(args.seed), f"{FLAGS} --max-steps {30 * args.kills}"
    with tempfile.TemporaryDirectory() as folder:
        broken, unbroken = Path(folder, "broken"), Path(folder, "unbroken")
        command = torchrun(2, TRAIN, *words(flags), "--out", broken)
        kills = [kill_once(command, broken, rng) for _ in range(args.kills)]
        reached = len(metrics(broken))
        subprocess.run(command, env=ENV, check=True, capture_output=True)
        train(2, unbroken, flags)
        weights = [(out / "model" / "model.safetensors").read_bytes() for out in (broken, unbroken)]
        logs = [
            [(row["step"], row.get("loss", row.get("val_loss"))) for row in metrics(out, "step")]
            for out in (broken, unbroken)
        ]
    print(f"{len(kills)} SIGKILLs over the first {reached} steps: {dict(Counter(name for name, _ in kills))}")
    print(f"{sum(saving for _, saving in kills)} left a save half done")
    print(f"identical weights: {weights[0] == weights[1]}; identical losses, each step once: {logs[0] == logs[1]}")
    sys.exit(weights[0] != weights[1] or logs[0] != logs[1])


if __name__ == "__main__":
    main()
