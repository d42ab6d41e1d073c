"""What the benchmarks share: starting runs, reading what they leave, and printing tables."""

import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
TRAIN = ROOT / "train_ddp.py"
ENV = os.environ | {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
# For a run of ours that is timed in turns. The usual five minutes between saves pass while it is suspended, too.
NO_SAVES = "--save-every 1000000"
# nanoGPT's published recipe for a CPU, with its validation split: the last tenth.
RECIPE = (
    "--from-scratch --tokenizer char --layers 4 --heads 4 --width 128 --seq-len 64 --batch-size 12 "
    "--max-steps 2000 --lr 1e-3 --min-lr 1e-4 --warmup-steps 100 --betas 0.9 0.99 --weight-decay 0.1 "
    "--val-fraction 0.1 --device cpu"
)


def words(*parts: object) -> list[str]:
    """Strings are split at spaces; paths and numbers stay whole."""
    return [word for part in parts for word in (part.split() if isinstance(part, str) else [str(part)])]


def torchrun(ranks: int, *parts: object) -> list[str]:
    where = "--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
    return [sys.executable, "-m", "torch.distributed.run", *words(f"--nproc-per-node={ranks}", where, *parts)]


def run(command: Sequence[str]) -> str:
    done = subprocess.run(command, env=ENV, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    if done.returncode:
        sys.exit(f"{done.stdout[-6000:]}\nfailed: {' '.join(command)}")
    return done.stdout


def fetch_and_go_offline(*flags: object) -> None:
    """A namespace cannot reach the Hub, so a run of one step fills the cache beforehand."""
    with tempfile.TemporaryDirectory() as out:
        run([sys.executable, *words(TRAIN, *flags, "--stop-after 1 --val-fraction 0 --out", Path(out))])
    ENV["HF_HUB_OFFLINE"] = "1"


def children(pid: int) -> list[int]:
    return [int(child) for task in Path(f"/proc/{pid}/task").glob("*/children") for child in task.read_text().split()]


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def metrics(out: Path, key: str = "loss") -> list[dict[str, Any]]:
    rows = map(json.loads, (out / "metrics.jsonl").read_text().split("\n")[:-1])
    return [row for row in rows if key in row]


def timed_speed(out: Path, warm_up: int) -> float:
    """A hometrain run's targets a second, after its first steps."""
    rows = metrics(out)
    counts = [row["tokens"] - before for row, before in zip(rows, [0] + [row["tokens"] for row in rows], strict=False)]
    timed = list(zip(counts, rows, strict=True))[warm_up:]
    return float(sum(count for count, _ in timed) / sum(count / row["tokens_per_s"] for count, row in timed))


def common_precision(cards: int) -> str:
    """bf16 only if every card has it natively."""
    import torch

    return "bf16" if all(torch.cuda.get_device_capability(card)[0] >= 8 for card in range(cards)) else "fp16"


def follow(log: Path, process: "subprocess.Popen[bytes]") -> Iterator[int]:
    """Each step as it is logged."""
    while not log.exists() and process.poll() is None:
        time.sleep(0.1)
    with open(log) as file:
        while (line := file.readline()) or process.poll() is None:
            if not line:
                time.sleep(0.02)
            elif "loss" in (row := json.loads(line)):
                yield row["step"]


class Suspended:
    """A run that takes steps only when it is its turn, so that the runs being compared meet the same noise."""

    def __init__(self, command: list[str], out: Path, warm_up: int = 2) -> None:
        quiet = subprocess.DEVNULL
        self.process = subprocess.Popen([*command, "--out", str(out)], env=ENV, stdout=quiet, stderr=quiet)
        self.out, self.steps = out, follow(out / "metrics.jsonl", self.process)
        self.run_to(warm_up)

    def signal(self, number: int) -> None:
        for worker in children(self.process.pid):
            os.kill(worker, number)

    def run_to(self, last: int) -> None:
        next(step for step in self.steps if step >= last)
        self.signal(signal.SIGSTOP)

    def turn(self, steps: int) -> float:
        """Tokens a second, from the end of one step to the end of another."""
        done, began = metrics(self.out)[-1], time.monotonic()
        self.signal(signal.SIGCONT)
        self.run_to(done["step"] + steps)
        return float((metrics(self.out)[-1]["tokens"] - done["tokens"]) / (time.monotonic() - began))

    def finish(self) -> None:
        self.signal(signal.SIGCONT)
        if self.process.wait():
            sys.exit(f"failed: {self.process.args!r}")

    def close(self) -> None:
        self.signal(signal.SIGKILL)
        self.process.wait()


def one_step_each(runs: list[Suspended]) -> list[float]:
    """The seconds that each takes. They run a second at a time, since a shared machine's speed drifts within a step."""
    seconds, unfinished = dict.fromkeys(runs, 0.0), {run: len(metrics(run.out)) for run in runs}
    while unfinished:
        for run, steps in list(unfinished.items()):
            if run.process.poll() is not None:
                sys.exit(f"failed: {run.process.args!r}")
            began = time.monotonic()
            run.signal(signal.SIGCONT)
            while not (done := len(metrics(run.out)) > steps) and time.monotonic() < began + 1:
                time.sleep(0.02)
            run.signal(signal.SIGSTOP)
            seconds[run] += time.monotonic() - began
            if done:
                del unfinished[run]
    return list(seconds.values())


def write_texts(path: Path, texts: list[str]) -> None:
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def train(ranks: int, out: Path, *flags: object) -> Any:
    """Run the product as a user would, and return its summary."""
    run(torchrun(ranks, TRAIN, *flags, "--overwrite --out", out))
    return read_json(out / "summary.json")


def alone(out: Path, *flags: object) -> Any:
    """`train`, as one process with one thread, so that each core can take a run."""
    run(["env", "OMP_NUM_THREADS=1", sys.executable, *words(TRAIN, *flags, "--device cpu --overwrite --out", out)])
    return read_json(out / "summary.json")


def with_range(ratios: Sequence[float]) -> str:
    return f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def markdown(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    cells = [[str(cell).replace("|", "/") for cell in row] for row in (header, ["---"] * len(header), *rows)]
    return "\n".join("| " + " | ".join(row) + " |" for row in cells)


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    print(markdown(header, rows), flush=True)


def machine() -> str:
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers"))
    return f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}, {libraries}"
