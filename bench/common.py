"""The benchmarks' harness: starting runs, letting them take turns, reading what they leave, and printing tables."""

import json
import os
import platform
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from statistics import median
from typing import Any, TypeVar

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))
TRAIN = ROOT / "train_ddp.py"
ENV = os.environ | {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
# The usual five minutes between saves would also pass while a run waits for its turn.
NO_SAVES = "--save-every 1000000"
# This is nanoGPT's published recipe for a CPU, which validates on the last tenth of the text.
RECIPE = (
    "--from-scratch --tokenizer char --layers 4 --heads 4 --width 128 --seq-len 64 --batch-size 12 "
    "--max-steps 2000 --lr 1e-3 --min-lr 1e-4 --warmup-steps 100 --betas 0.9 0.99 --weight-decay 0.1 "
    "--val-fraction 0.1 --device cpu"
)
LORA_RANK, DPO_BETA, DPO_LR = 16, 0.1, 1e-5
REPLIES, REWARD_LR, EXAMPLE_REWARDS = 8, 3e-4, ROOT / "examples" / "rewards.py"
T = TypeVar("T")
Result = dict[str, Any]  # `speed` in targets a second, a rank's `peak` in MiB, and the first steps' `losses`


@dataclass(frozen=True)
class Options:
    """What was typed after bench/run.py, and a temporary folder to work in."""

    work: Path
    cases: Sequence[str] = ()
    data: Path = Path()
    toy: bool = False
    flags: str = ""
    rounds: int | None = None
    sides: Sequence[str] | None = None
    checkout: Path | None = None
    faults: int = 0
    seed: int = 0

    def pick(self, known: dict[str, T]) -> dict[str, T]:
        if unknown := set(self.cases) - set(known):
            sys.exit(f"error: there is no case {min(unknown)}; the cases are {', '.join(known)}")
        return {name: known[name] for name in self.cases or known}

    def repeats(self, usual: int) -> int:
        return self.rounds or (1 if self.toy else usual)

    def file(self, name: str) -> Path:
        if not (self.data / name).is_file():
            sys.exit(f"error: {self.data / name} is missing; give its folder as --data (see docs/benchmarks.md)")
        return self.data / name

    def other(self, script: str) -> Path:
        if not (self.checkout and (self.checkout / script).is_file()):
            sys.exit("error: this needs --checkout, with a folder such as `git worktree add ../old COMMIT` makes")
        return self.checkout / script

    def train(self, name: str, *flags: object, ranks: int = 1) -> Path:
        """Train as a user would, and return the run's folder."""
        run(self.command(name, *flags, ranks=ranks))
        return self.work / name

    def command(self, name: str, *flags: object, ranks: int = 1) -> list[str]:
        start = torchrun(ranks) if ranks > 1 else python()
        in_epochs = "--epochs" in words(*flags) and "auto" not in words(*flags)
        short = f"--warmup-steps 0 {'--epochs 0.002' if in_epochs else '--max-steps 2'}" if self.toy else ""
        return [*start, *words(TRAIN, *flags, short, self.flags, "--overwrite --out", self.work / name)]


@dataclass(frozen=True)
class Case:
    """One side of a timed comparison. It travels to that side's process as JSON."""

    side: str = "hometrain"
    job: str = ""
    model: str = ""
    data: str = ""  # the peers read its tokens from DATA.rows
    out: str = ""
    ranks: int = 1
    micro: int = 8
    accumulate: int = 1
    steps: int = 3
    warm_up: int = 0  # steps that are not timed
    seq_len: int = 1024
    device: str = "cpu"
    precision: str = "fp32"
    lora: bool = False
    qlora: bool = False
    recompute: bool = False
    dpo: bool = False
    reward: str = ""  # FILE:NAME; `micro` and `batch` then count replies
    reply_tokens: int = 0
    cap: int = 0  # GB of memory within which hometrain chooses its own micro-batch size
    flags: str = ""  # more for hometrain

    @property
    def batch(self) -> int:
        return self.ranks * self.micro * self.accumulate

    def our_flags(self) -> list[str]:
        switches = {
            f"--micro-batch-size {self.micro}": not (self.cap or self.dpo or self.reward),
            f"--lora {LORA_RANK}": self.lora,
            "--quantize 4bit": self.qlora,
            "--activation-checkpointing": self.recompute,
            "--keep 0": self.side != "release",  # the peers rehearse nothing, and an old checkout has no such flag
            "--compile": self.side.endswith("-compiled"),
            f"--dpo {DPO_BETA} --lr {DPO_LR} --min-lr {DPO_LR} --warmup-steps 0": self.dpo,
            f"--reply-tokens {self.reply_tokens} --lr {REWARD_LR} --min-lr {REWARD_LR} --warmup-steps 0": self.reward,
        }
        paths = "--model", Path(self.model), "--data", Path(self.data), "--out", Path(self.out)
        reward, rows = (["--reward", Path(self.reward)], self.batch // REPLIES) if self.reward else ([], self.batch)
        sizes = f"--seq-len {self.seq_len} --batch-size {rows} --max-steps {self.steps} --val-fraction 0"
        hardware = f"--device {self.device} --precision {self.precision} --samples 0 {NO_SAVES}"
        return words(*paths, *reward, sizes, hardware, *filter(switches.get, switches), self.flags)

    def report(self, result: Result) -> None:
        """Write the result under another name first, since a process is waiting to read it."""
        write_json(Path(self.out, "result.partial"), result).rename(Path(self.out, "result.json"))


def words(*parts: object) -> list[str]:
    """Strings are split at spaces; paths and numbers stay whole."""
    return [word for part in parts for word in (part.split() if isinstance(part, str) else [str(part)])]


def python(*parts: object) -> list[str]:
    return [sys.executable, *words(*parts)]


def torchrun(ranks: int, *parts: object) -> list[str]:
    where = "--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
    return python(f"-m torch.distributed.run --nproc-per-node={ranks}", where, *parts)


def run(command: Sequence[str]) -> str:
    done = subprocess.run(command, env=ENV, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    if done.returncode:
        sys.exit(f"{done.stdout[-6000:]}\nfailed: {' '.join(command)}")
    return done.stdout


class Background:
    """A command that runs beside this process, with its output in a file. It is killed at the end of a `with`."""

    def __init__(self, command: Sequence[str], log: Path, env: dict[str, str] | None = None, cwd: Any = None) -> None:
        self.command, self.log = command, log
        with open(log, "w") as file:
            self.process = subprocess.Popen(command, env=ENV | (env or {}), cwd=cwd, stdout=file, stderr=file)

    def __enter__(self: T) -> T:
        return self

    def __exit__(self, *_: object) -> None:
        self.signal(signal.SIGKILL)
        self.process.wait()

    @property
    def running(self) -> bool:
        return self.process.poll() is None

    def signal(self, number: int) -> None:
        """Signal its descendants too. SIGSTOP spares the launcher, or torchrun would miss its own heartbeats."""
        family = [self.process.pid] if self.running else []
        for pid in family:
            with suppress(OSError):
                for task in Path(f"/proc/{pid}/task").glob("*/children"):
                    family += map(int, task.read_text().split())
        for pid in family[1:] if number == signal.SIGSTOP else family:
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def fail(self) -> None:
        sys.exit(f"{self.log.read_text(errors='replace')[-6000:]}\nfailed: {' '.join(self.command)}")

    def finish(self) -> None:
        self.signal(signal.SIGCONT)
        if self.process.wait():
            self.fail()

    def steps(self, out: Path) -> Iterator[int]:
        """Yield each step as the run logs it, and fail if the run ends while another is awaited."""
        while not (out / "metrics.jsonl").exists() and self.running:
            time.sleep(0.1)
        with suppress(FileNotFoundError), open(out / "metrics.jsonl") as file:
            while (line := file.readline()) or self.running:
                if not line:
                    time.sleep(0.02)
                elif "loss" in (row := json.loads(line)):
                    yield row["step"]
        self.fail()


class Suspended(Background):
    """A run that takes steps only when it is its turn, so that the runs being compared meet the same noise."""

    def __init__(self, command: Sequence[str], out: Path, warm_up: int = 2) -> None:
        super().__init__(command, out.with_name(f"{out.name}.log"))
        self.out, self.logged = out, self.steps(out)
        self.run_to(warm_up)

    def run_to(self, last: int) -> None:
        next(step for step in self.logged if step >= last)
        self.signal(signal.SIGSTOP)

    def turn(self, steps: int) -> float:
        """Take that many steps, and return the targets a second."""
        done, began = metrics(self.out)[-1], time.monotonic()
        self.signal(signal.SIGCONT)
        self.run_to(done["step"] + steps)
        return float((metrics(self.out)[-1]["tokens"] - done["tokens"]) / (time.monotonic() - began))


def one_step_each(runs: Sequence[Suspended]) -> list[float]:
    """Time a step of each run. They run a second at a time, since a shared machine's speed drifts within a step."""
    seconds, unfinished = dict.fromkeys(runs, 0.0), {each: len(metrics(each.out)) for each in runs}
    while unfinished:
        for each, steps in list(unfinished.items()):
            if not each.running:
                each.fail()
            began = time.monotonic()
            each.signal(signal.SIGCONT)
            while not (done := len(metrics(each.out)) > steps) and time.monotonic() < began + 1:
                time.sleep(0.02)
            each.signal(signal.SIGSTOP)
            seconds[each] += time.monotonic() - began
            if done:
                del unfinished[each]
    return list(seconds.values())


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def write_json(path: Path, value: Any) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))
    return path


def read_lines(path: Path) -> list[Any]:
    """Read a JSONL file, without a last line that is still being written."""
    return list(map(json.loads, path.read_text(encoding="utf-8").split("\n")[:-1]))


def metrics(out: Path, key: str = "loss") -> list[dict[str, Any]]:
    return [row for row in read_lines(out / "metrics.jsonl") if key in row]


def summary(out: Path) -> Any:
    return read_json(out / "summary.json")


def measured(out: Path, warm_up: int) -> Result:
    """Read a finished run of hometrain. The speed leaves out its first steps."""
    rows = metrics(out)
    totals = [0, *(row["tokens"] for row in rows)]
    timed = [(row["tokens"] - before, row["tokens_per_s"]) for row, before in zip(rows, totals, strict=False)][warm_up:]
    speed = sum(count for count, _ in timed) / sum(count / rate for count, rate in timed)
    return {"speed": speed, "peak": max(summary(out)["peak_memory_mb"]), "losses": [row["loss"] for row in rows]}


def common_precision(cards: int) -> str:
    """Choose bf16 only if every card has it natively."""
    import torch

    return "bf16" if all(torch.cuda.get_device_capability(card)[0] >= 8 for card in range(cards)) else "fp16"


def ratio(ours: Sequence[float], theirs: Sequence[float]) -> str:
    """Divide round by round, and give the median with its range."""
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    return f"{median(ratios):.2f}" + (f" ({min(ratios):.2f} to {max(ratios):.2f})" if ratios[1:] else "")


def markdown(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Lay out a table. A short row is filled with empty cells."""
    filled = [[*row, *[""] * (len(header) - len(row))] for row in (header, ["---"] * len(header), *rows)]
    return "\n".join("| " + " | ".join(str(cell).replace("|", "/") for cell in row) + " |" for row in filled)


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    print(f"\n{markdown(header, rows)}", flush=True)


def machine() -> str:
    facts = [platform.machine(), f"{os.cpu_count()} cores", f"Python {platform.python_version()}"]
    for name in ("torch", "transformers", "peft", "accelerate", "bitsandbytes", "trl", "flash_attn"):
        with suppress(PackageNotFoundError):
            facts.append(f"{name} {version(name)}")
    return ", ".join(facts)
