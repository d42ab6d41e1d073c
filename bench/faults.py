"""Kill runs at random moments and damage their files, under every strategy, and compare them with unbroken runs.

A damaged file may also end a command with one error line that names it. It is then put back, as from a backup.
Half of the faults are those of chains.py, which hit what a run stands on.
Two or three ranks train a tiny model through launch.py, forked by the tests' server so that a start takes seconds.
"""

import argparse
import json
import math
import os
import random
import re
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from common import ENV, ROOT, machine, metrics, read_json, table

sys.path[:0] = [str(ROOT), str(ROOT / "tests")]

import chains  # noqa: E402
import tiny  # noqa: E402
import warm  # noqa: E402
from harness import LAUNCH, Process, alive, python, wait_until  # noqa: E402

EVERY, LIFE = 4, 12  # steps between checkpoints, and in one command at the most
FLAGS = (
    f"--seq-len 32 --batch-size 6 --micro-batch-size 2 --lr 1e-2 --max-steps 5000 --warmup-steps 0 --log-every 1 "
    f"--save-every {EVERY} --eval-every {EVERY} --shares equal --device cpu --nproc-per-node 2"
)
PRIVATE = "--noise-multiplier 4 --eval-every 1000 --lora 2"
WAYS = {
    "DDP": "--dropout 0.1",
    "LoRA": "--lora 2 --dropout 0.1",
    "4 bits": "--lora 2 --quantize 4bit",
    "lean": "--lean",
    "sharded optimizer": "--shard optimizer",
    "sharded model": "--shard model",
    "pipeline": "--pipeline 2",
    "DPO": "--dpo 0.1 --lora 2 --data pairs.jsonl --val-data pairs-val.jsonl",
    "distillation": "--teacher teacher --teacher-top 4",
    "experts' balance": "--balance-loss 0.01 --model experts",
    "mixed data": "--data site0.jsonl site1.jsonl --data-weights 3 1",
    "bf16 compression": "--compress bf16",
    "local steps": "--local-steps 2",
    "local steps in 2 bits": "--local-steps 2 --outer-bits 2 --outer-optimizer muon",
    "PowerSGD": "--compress powersgd --powersgd-rank 2",
    "federated": "--federated --local-steps 2",
    "secure sum": "--federated --local-steps 2 --secure-sum --nproc-per-node 3",
    "private": PRIVATE,
    "private federated": f"{PRIVATE} --federated --local-steps 2",
}
RESETS = ("PowerSGD",)  # a resume changes its result, so it is compared with a run that paused there
DAMAGES = ("flip", "cut", "delete")


def flags_of(way: str) -> str:
    data = "site{client}.jsonl" if "--federated" in WAYS[way] else "site0.jsonl"
    inputs = "" if "--dpo" in WAYS[way] else "--val-data val.jsonl"
    inputs += "" if "--data" in WAYS[way] else f" --data {data}"
    return f"{FLAGS} --model base {WAYS[way]} {inputs}"


def damage(path: Path, how: str, rng: random.Random) -> None:
    content = bytearray(path.read_bytes())
    if how == "delete":
        return path.unlink()
    if how == "flip" and content:
        content[rng.randrange(len(content))] ^= 1 << rng.randrange(8)
    path.write_bytes(content if how == "flip" else content[: rng.randrange(len(content) or 1)])


def files(*folders: Path) -> list[Path]:
    return sorted(path for folder in folders for path in folder.rglob("*") if path.is_file())


class Trial:
    """One run, and the commands that take it on."""

    def __init__(self, way: str, home: Path, name: str, server: Any) -> None:
        self.way, self.home, self.server = way, home, server
        self.out, self.cache = home / name, home / f"{name} cache"
        self.step = 0  # of the newest checkpoint
        self.resumed: list[int] = []  # the steps at which the run as it stands was taken up
        self.taken = 0  # steps that were logged, lost ones too
        self.backups: dict[Path, bytes] = {}

    def start(self, until: int) -> Process:
        flags = (flags_of(self.way), "--stop-after", until)
        env = {"HOMETRAIN_CACHE": str(self.cache), "TMPDIR": str(self.home)}
        return Process(python(LAUNCH, *flags, "--out", self.out), self.home / "log", ENV | env, self.server)

    def note(self, output: str) -> None:
        if found := re.search(r"resuming +from step (\d+)", output):
            self.resumed = [step for step in self.resumed if step < int(found[1])] + [int(found[1])]
        self.taken += len(re.findall(r"(?m)^step \d+/", output)) * (2 if "--federated" in WAYS[self.way] else 1)
        self.step = max((int(path.name[5:]) for path in self.out.glob("checkpoints/step-*[0-9]")), default=0)

    def run_to(self, step: int) -> int:
        """Returns how often it refused, naming a damaged file."""
        process = self.start(step)
        status = process.wait(600)
        self.note(process.output)
        if not status and "Traceback" not in process.output:
            return 0
        line = process.errors[0] if len(process.errors) == 1 and "Traceback" not in process.output else ""
        named = [path for path in self.backups if path.name in line and path.parent.name in line]
        if not named:
            sys.exit(f"{process.output}\n{self.way}: that names none of {list(map(str, self.backups))}")
        for path in named:
            path.write_bytes(self.backups.pop(path))
        return 1 + self.run_to(step)

    def kill(self, rng: random.Random) -> list[str]:
        """Returns what to count. Nothing, if the command ended first."""
        process = self.start(self.step + LIFE)
        moment = rng.choices(["start-up", "step", "save", "export"], [1, 4, 3, 2])[0]
        target = self.step + rng.randint(1, LIFE - 2)
        sign = {"save": "checkpoints/.*.partial", "export": ".[mab]*[lrt].partial"}.get(moment, "*")

        def reached() -> bool:
            late = any(int(step) >= target for step in re.findall(r"(?m)^step (\d+)/", process.output))
            return moment == "start-up" or (late and any(self.out.glob(sign)))

        wait_until(lambda: "precision" in process.output or process.popen.poll() is not None, 300)
        victims = [process.popen.pid, *process.workers()]
        while not reached() and process.popen.poll() is None:
            time.sleep(0.002)
        time.sleep(rng.uniform(0, 0.05) if moment in ("start-up", "step") else 0)
        chosen = victims[::-1] if moment in ("save", "export") or rng.random() < 0.25 else [rng.choice(victims)]
        hit = len(victims) >= 3 and all(map(alive, victims))
        for pid in chosen if hit else ():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        status = process.wait(120)
        wait_until(lambda: not any(map(alive, victims)), 60)
        self.note(process.output)
        if not hit and status:  # an earlier damage has come to light
            return ["refused"] * self.run_to(self.step + EVERY)
        return ["kills", *["half written"] * any(self.out.rglob(".*.partial"))] if hit else []

    def spoil(self, rng: random.Random) -> list[str]:
        kinds: dict[str, list[Path]] = {}  # or the many small files of the exports would take most of the damage
        for path in files(self.out, self.cache):
            if not re.search(r"\.(lock|partial|damaged|old)\b", str(path.relative_to(self.home))):
                kinds.setdefault(path.relative_to(self.out).parts[0] if self.out in path.parents else "", []).append(
                    path
                )
        path = rng.choice(kinds[rng.choice(sorted(kinds))])
        self.backups[path] = path.read_bytes()
        damage(path, how := rng.choice(DAMAGES), rng)
        print(f"{self.way}: {how} {path.relative_to(self.home)}", file=sys.stderr, flush=True)
        return ["damages", *["refused"] * self.run_to(self.step + EVERY)]

    def result(self) -> tuple[Any, ...]:
        folders = [self.out / name for name in ("model", "adapter", "best", "best-adapter", "client-1/model")]
        weights = {path.relative_to(self.out): path.read_bytes() for path in files(*folders) if "safet" in path.suffix}
        losses = [(row["step"], row.get("loss"), row.get("val_loss")) for row in metrics(self.out, "step")]
        summary = read_json(self.out / "summary.json")
        assert weights and losses
        return weights, losses, [summary[key] for key in ("steps", "tokens", "val_loss", "best_step")]

    def has_counted_every_step(self) -> bool:
        """Its noise is never the same twice, so a private run is judged by its ledgers."""
        from opacus.accountants import PRVAccountant

        spent = []
        for ledger in self.out.rglob("privacy.json"):
            accountant = PRVAccountant()
            ((noise, rate, steps),) = accountant.history = read_json(ledger)["history"]
            if (noise, rate) != (4, 6 / 30) or steps < self.taken:
                print(f"{ledger} has {accountant.history}, after {self.taken} steps", file=sys.stderr)
                return False
            spent.append(accountant.get_epsilon(1e-5))
        # The accountant's last digits depend on the number of threads.
        return math.isclose(read_json(self.out / "summary.json")["epsilon"], max(spent), rel_tol=1e-12)


def try_way(way: str, faults: int, home: Path, server: Any, rng: random.Random) -> tuple[Counter[str], bool]:
    broken, unbroken = (Trial(way, home, name + re.sub(r"\W+", "-", way), server) for name in ("broken-", "unbroken-"))
    counts: Counter[str] = Counter()
    while (done := counts["kills"] + counts["damages"]) < faults:
        counts.update(broken.spoil(rng) if broken.step and done % 2 else broken.kill(rng))
    counts["refused"] += broken.run_to(last := broken.step + EVERY)
    counts["steps"] = last
    if "private" in way:
        return counts, broken.has_counted_every_step()
    for step in [*broken.resumed, last] if way in RESETS else [last]:
        unbroken.run_to(step)
    return counts, broken.result() == unbroken.result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", "--kills", type=int, default=1000, help="over all the strategies together")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    imports = "peft opacus.accountants bitsandbytes torch.distributed.fsdp torch.distributed.pipelining"
    ENV.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1", PYTHONPATH=str(ROOT / "tests" / "startup"))
    server = warm.open_server(ENV | {"WARM_IMPORTS": imports, "TORCH_CPP_LOG_LEVEL": "ERROR"})
    columns = ["kills", "half written", "damages", "refused", "chain of", "between", "during", "chain refused"]
    rows, began = [], time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder)
        for seed, (name, family) in enumerate({"base": "gpt2", "teacher": "gpt2", "experts": "mixtral"}.items()):
            tiny.save(family, home / name, seed)
        for seed, name in enumerate(("site0", "site1", "val", "site2")):
            texts = [tiny.text(1, 100 * seed + number) for number in range(6 if name == "val" else 30)]
            (home / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        for name, numbers in (("pairs", range(30)), ("pairs-val", range(30, 36))):
            pairs = [{"prompt": f"Say {n}.", "chosen": f"It is {n}.", "rejected": f"Not {n + 1}!"} for n in numbers]
            (home / f"{name}.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
        for number, way in enumerate(args.ways):
            faults = len(range(number, args.faults, len(args.ways)))
            counts, right = try_way(way, faults - faults // 2, home, server, random.Random(f"{args.seed} {way}"))
            counts += chains.try_way(flags_of(way), faults // 2, home, server, random.Random(f"{args.seed} {way}"))
            rows.append([way, *(counts[name] for name in columns), "yes" if right else "NO"])
            print(*rows[-1], file=sys.stderr, flush=True)
    print(f"{machine()}; {(time.monotonic() - began) / 60:.0f} minutes")
    table(["strategy", *columns, "right"], rows)
    sys.exit(any(row[-1] != "yes" for row in rows))


if __name__ == "__main__":
    main()
