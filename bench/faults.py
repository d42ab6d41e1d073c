"""Kill runs at random moments and damage their files, under every strategy, and compare them with unbroken runs.

Half of the faults hit a run itself. The others hit the bases, teachers and data that the last run of a chain stands on.
A command must give what it gives without faults, bit for bit, or one error line that names something that was hit.
That thing is then put back, or pointed at as the error advises, and the command is given again.
Two or three ranks train a tiny model through launch.py, forked by the tests' server so that a start takes seconds.
"""

import math
import os
import random
import re
import shutil
import signal
import sys
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from common import ENV, ROOT, TRAIN, Options, metrics, python, read_json, summary, table
from inputs import write_lines
from safetensors.torch import load_file, save_file

sys.path.append(str(ROOT / "tests"))

import tiny  # noqa: E402
import warm  # noqa: E402
from harness import LAUNCH, Process, alive, wait_until  # noqa: E402

EVERY, LIFE = 4, 12  # steps between checkpoints, and in one command at the most
FLAGS = (
    f"--seq-len 32 --batch-size 6 --micro-batch-size 2 --lr 1e-2 --max-steps 5000 --warmup-steps 0 --log-every 1 "
    f"--save-every {EVERY} --eval-every {EVERY} --shares equal --device cpu --nproc-per-node 2"
)
PRIVATE = "--noise-multiplier 4 --eval-every 1000 --lora 2"
WAYS = {
    "ddp": "--dropout 0.1",
    "lora": "--lora 2 --dropout 0.1",
    "qlora": "--lora 2 --quantize 4bit",
    "lean": "--lean",
    "shard-optimizer": "--shard optimizer",
    "shard-model": "--shard model",
    "pipeline": "--pipeline 2",
    "dpo": "--dpo 0.1 --lora 2 --data pairs.jsonl --val-data pairs-val.jsonl",
    "distillation": "--teacher teacher --teacher-top 4",
    "balance-loss": "--balance-loss 0.01 --model experts",
    "mixed-data": "--data site0.jsonl site1.jsonl --data-weights 3 1",
    "bf16": "--compress bf16",
    "local-steps": "--local-steps 2",
    "2-bit": "--local-steps 2 --outer-bits 2 --outer-optimizer muon",
    "powersgd": "--compress powersgd --powersgd-rank 2",
    "federated": "--federated --local-steps 2",
    "secure-sum": "--federated --local-steps 2 --secure-sum --nproc-per-node 3",
    "private": PRIVATE,
    "private-federated": f"{PRIVATE} --federated --local-steps 2",
}
RESETS = ("powersgd",)  # a resume changes its result, so it is compared with a run that paused there
DAMAGES = ("flip", "cut", "delete")
UPSTREAM = "--data site2.jsonl --seq-len 32 --lr 1e-2 --max-steps 2 --val-fraction 0 --samples 0 --device cpu"
EXPORTS = ("model", "adapter", "best", "best-adapter", "client-1/model")
ON_A_RUN = ("change", "change and vouch", "move", "delete", "extend", "overwrite")
ON_DATA = ("change", "grow", "move", "delete")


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


def refusal(process: Process) -> str:
    """Give the one error line that a command has ended with, or nothing if it said anything else."""
    return process.errors[0] if len(process.errors) == 1 and "Traceback" not in process.output else ""


def outcome(out: Path) -> tuple[Any, ...]:
    """Read a run's exported weights and its losses."""
    exported = [file for file in files(*(out / name for name in EXPORTS)) if file.suffix == ".safetensors"]
    losses = [(row["step"], row.get("loss"), row.get("val_loss")) for row in metrics(out, "step")]
    assert exported and losses
    return {file.relative_to(out): file.read_bytes() for file in exported}, losses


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
        line = refusal(process)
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
                kind = path.relative_to(self.out).parts[0] if self.out in path.parents else ""
                kinds.setdefault(kind, []).append(path)
        path = rng.choice(kinds[rng.choice(sorted(kinds))])
        self.backups[path] = path.read_bytes()
        damage(path, how := rng.choice(DAMAGES), rng)
        print(f"{self.way}: {how} {path.relative_to(self.home)}", file=sys.stderr, flush=True)
        return ["damages", *["refused"] * self.run_to(self.step + EVERY)]

    def result(self) -> tuple[Any, ...]:
        return outcome(self.out), [summary(self.out)[key] for key in ("steps", "tokens", "val_loss", "best_step")]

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
        return math.isclose(summary(self.out)["epsilon"], max(spent), rel_tol=1e-12)


@dataclass(frozen=True)
class Fault:
    target: str  # a run that the last one stands on, or a file of its data
    how: str


class Chain:
    """Two or three runs, each built on the one before. The last is paused, and every trial begins from there."""

    def __init__(self, flags: str, home: Path, server: Any, rng: random.Random) -> None:
        self.flags, self.server, self.rng, self.log = flags, server, rng, home / "log"
        self.folder, self.pristine, self.cache = home / "chain", home / "pristine chain", home / "chain cache"
        for old in (self.folder, self.pristine):
            shutil.rmtree(old, ignore_errors=True)
        tiny.save("mixtral" if "--balance" in flags else "llama", self.folder / "base")
        for file in home.glob("*.jsonl"):
            shutil.copy(file, self.folder)
        lora = "--lora" in flags or ("--lean" not in flags and rng.random() < 0.6)
        self.runs = {"first": "--model base"}
        self.runs |= {"second": "--model first/model --lora 2"} if rng.random() < 0.5 else {}
        self.length, start = len(self.runs) + 1, f"{[*self.runs][-1]}/model"
        if "second" in self.runs and lora and rng.random() < 0.7:
            start = "second/adapter"
        more = f"--model {start} {'--lora 2' * lora} --samples 0"
        if "--teacher" in flags:
            self.runs["tutor"], more = "--model base --seed 1", f"{more} --teacher tutor/model"
        for name, own in self.runs.items():
            self.must(python(TRAIN, UPSTREAM, own, "--out", name))
        self.must(python(LAUNCH, flags, more, "--stop-after 4 --out last"))
        shutil.copytree(self.folder, self.pristine)
        self.start, self.lora, self.expected = start, lora, dict[str, Any]()
        named = re.findall(r"\S+\.jsonl", flags.replace("{client}", "0"))
        self.data = list(dict.fromkeys(named))

    def begin(self, command: list[str], cwd: Path | None = None, log: Path | None = None) -> Process:
        env = ENV | {"HOMETRAIN_CACHE": str(self.cache), "TMPDIR": str(self.log.parent)}
        return Process(command, log or self.log, env, self.server, cwd=cwd or self.folder)

    def must(self, command: list[str]) -> None:
        self.begin(command, log=self.log.with_name("other log")).succeed(600)

    def command(self, use: str, more: list[Any]) -> list[str]:
        """It is given in another folder than the one where the chain was made."""
        last = self.folder / "last"
        newest = last / "adapter" if self.lora else last / "checkpoints" / "step-4"
        if use == "go on":
            ranks = re.findall(r"--nproc-per-node \d", self.flags)[-1]
            return python(LAUNCH, "--resume", last, ranks, "--stop-after 8", *more)
        if use == "score":
            what = ("--model", newest, "--out", self.folder / "scores") if self.lora else ("--out", last)
            scoring = "--eval-only --device cpu --samples 0 --val-data", self.folder / "site1.jsonl"
            return python(TRAIN, *scoring, *what, *more)
        if use == "talk":
            return python(ROOT / "generate.py", newest, "--prompt the --temperature 0 --max-new-tokens 20", *more)
        return python(ROOT / "to_gguf.py", last, "--adapter", *more)

    def result(self, use: str, output: str) -> Any:
        last = self.folder / "last"
        if use == "score":
            return re.findall(r"loss \d\S+.*over", output.splitlines()[-1])[0]
        if use == "talk":
            return re.sub(r"(?m)^(loaded|warning|note)\b.*\n", "", output)
        if use == "convert":
            return next(last.glob("gguf/adapter/*.gguf")).read_bytes()
        if "--noise" in self.flags:  # its noise is never the same twice, but what it merges into must be
            return self.is_merged_into_its_base()
        return outcome(last)

    def is_merged_into_its_base(self) -> bool:
        base = self.pristine / ("first/model" if self.start.endswith("adapter") else self.start)
        wanted = load_file(base / "model.safetensors")
        adapter = load_file(self.folder / "last" / "adapter" / "adapter_model.safetensors")
        for key in (key for key in adapter if "lora_A" in key):
            name = key.removeprefix("base_model.model.").replace(".lora_A", "")
            wanted[name] += 2 * adapter[key.replace("lora_A", "lora_B")] @ adapter[key]
        torch.testing.assert_close(load_file(self.folder / "last" / "model" / "model.safetensors"), wanted)
        return True

    def put_back(self, name: str = "") -> None:
        place, original = self.folder / name, self.pristine / name
        if original.is_dir():
            shutil.rmtree(place, ignore_errors=True)
        (shutil.copytree if original.is_dir() else shutil.copy)(original, place)

    def draw(self, most: int) -> list[Fault]:
        targets = self.rng.sample([*self.runs, *self.data], min(most, self.rng.randint(1, 3), len(self.runs) + 1))
        # A federated client may bring other data by design, and is then announced as a new one.
        on_data = ON_DATA[2:] if "--federated" in self.flags else ON_DATA
        return [Fault(target, self.rng.choice(ON_A_RUN if target in self.runs else on_data)) for target in targets]

    def make(self, fault: Fault) -> None:
        place = self.folder / fault.target
        if fault.how == "move":
            place.rename(place.with_name(f"moved-{place.name}"))
        elif fault.how == "delete":
            shutil.rmtree(place) if place.is_dir() else place.unlink()
        elif fault.how in ("extend", "overwrite"):
            more = "--max-steps 3" if fault.how == "extend" else "--overwrite --seed 7"
            # It is refused if an earlier fault has hit what it stands on itself.
            process = self.begin(python(TRAIN, "--resume", place, more), log=self.log.with_name("other log"))
            if process.wait(600) and not refusal(process):
                sys.exit(process.output)
        elif place.is_file():
            lines = place.read_text().splitlines(keepends=True)
            place.write_text("".join(lines + lines[:2] if fault.how == "grow" else lines[::-1]))
        else:
            for file in place.glob("[ma]*/*model.safetensors"):
                save_file({key: value * 0.9 for key, value in load_file(file).items()}, file, {"format": "pt"})
                if fault.how == "change and vouch":  # as the error about a changed export advises
                    file.with_name(".sha256sums").unlink()

    def during(self, process: Process, faults: list[Fault]) -> None:
        """The command is held still meanwhile, since its steps take less time than a fault does."""
        sign = self.rng.choice(["precision", "precision", "resuming", "step 5/", "step 8  validation"])
        wait_until(lambda: sign in process.output or process.popen.poll() is not None, 300)
        time.sleep(self.rng.uniform(0, 0.6 if sign == "precision" else 0.1))
        process.signal_all(signal.SIGSTOP)
        try:
            for fault in faults:
                self.make(fault)
        finally:
            process.signal_all(signal.SIGCONT)

    def mend(self, fault: Fault, line: str) -> list[Any]:
        """Returns the flags to add."""
        moved = self.folder / f"moved-{fault.target}" / "model"
        if fault.how == "move" and "--base-model" in line and moved.exists() and self.rng.random() < 0.7:
            return ["--base-model", moved]
        self.put_back(fault.target)
        return []

    def trial(self, most: int) -> Counter[str]:
        """Make up to three faults between or during commands, and end the program if a result is wrong."""
        converts = self.lora and "--balance" not in self.flags
        use = self.rng.choices(["go on", "score", "talk", "convert"], [5, 1, 1, converts])[0]
        if use not in self.expected:
            self.put_back()
            self.expected[use] = self.result(use, self.begin(self.command(use, [])).succeed(600))
        self.put_back()
        faults, is_during = self.draw(most), use == "go on" and self.rng.random() < 0.6
        counts, more = Counter({"during" if is_during else "between": len(faults)}), list[Any]()
        story = f"{self.flags}: from {self.start}, {use}, {'during' if is_during else 'after'} {faults}"
        for fault in [] if is_during else faults:
            self.make(fault)
        process = self.begin(self.command(use, more), self.log.parent)
        if is_during:
            self.during(process, faults)
        mended: list[Fault] = []
        while process.wait(600):
            line = refusal(process)
            named = [fault for fault in faults if re.search(rf"(?<![\w-]){fault.target}(?=/|\b)", _paths_in(line))]
            if not named or counts["chain refused"] > 2 * len(faults):
                sys.exit(f"{process.output}\n{story}: that names nothing that was hit")
            counts["chain refused"] += 1
            if "run the command again" not in line:  # else that is all that it takes, or the next error says more
                fault = min(named, key=mended.count)  # an error may name an adapter and its base, and both were hit
                more += self.mend(fault, line)
                mended.append(fault)
            process = self.begin(self.command(use, more), self.log.parent)
        if "Traceback" in process.output or self.result(use, process.output) != self.expected[use]:
            sys.exit(f"{process.output}\n{story}: the result is WRONG")
        return counts


def _paths_in(line: str) -> str:
    """Only these count, since a run's name may also be a word of the message. A command to paste names every file."""
    return " ".join(word for word in line.partition("; or go on from")[0].split() if os.sep in word or "." in word)


def try_way(way: str, faults: int, home: Path, server: Any, rng: random.Random) -> tuple[Counter[str], bool]:
    broken, unbroken = (Trial(way, home, f"{name}-{way}", server) for name in ("broken", "unbroken"))
    counts: Counter[str] = Counter()
    while (done := counts["kills"] + counts["damages"]) < faults:
        counts.update(broken.spoil(rng) if broken.step and done % 2 else broken.kill(rng))
    counts["refused"] += broken.run_to(last := broken.step + EVERY)
    if "private" in way:
        return counts, broken.has_counted_every_step()
    for step in [*broken.resumed, last] if way in RESETS else [last]:
        unbroken.run_to(step)
    return counts, broken.result() == unbroken.result()


def campaign(options: Options) -> None:
    imports = "peft opacus.accountants bitsandbytes torch.distributed.fsdp torch.distributed.pipelining"
    ENV.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1", PYTHONPATH=str(ROOT / "tests" / "startup"))
    ways, faults, home, rows = options.pick(WAYS), 4 if options.toy else options.faults, options.work, []
    server = warm.open_server(ENV | {"WARM_IMPORTS": imports, "TORCH_CPP_LOG_LEVEL": "ERROR"})
    columns = ["kills", "half written", "damages", "refused", "chain of", "between", "during", "chain refused"]
    for seed, (name, family) in enumerate({"base": "gpt2", "teacher": "gpt2", "experts": "mixtral"}.items()):
        tiny.save(family, home / name, seed)
    for seed, name in enumerate(("site0", "site1", "val", "site2")):
        numbers = range(6 if name == "val" else 30)
        write_lines(home / f"{name}.jsonl", [{"text": tiny.text(1, 100 * seed + number)} for number in numbers])
    for name, numbers in (("pairs", range(30)), ("pairs-val", range(30, 36))):
        pairs = [{"prompt": f"Say {n}.", "chosen": f"It is {n}.", "rejected": f"Not {n + 1}!"} for n in numbers]
        write_lines(home / f"{name}.jsonl", pairs)
    for way in ways:
        counts, right = try_way(way, faults - faults // 2, home, server, random.Random(f"{options.seed} {way}"))
        chain = Chain(flags_of(way), home, server, random.Random(f"{options.seed} {way}"))
        counts["chain of"] = chain.length
        while left := faults // 2 - counts["between"] - counts["during"]:
            counts += chain.trial(left)
        rows.append([way, *(counts[name] for name in columns), "yes" if right else "NO"])
        print(*rows[-1], file=sys.stderr, flush=True)
    table(["strategy", *columns, "right"], rows)
    if any(row[-1] != "yes" for row in rows):
        sys.exit(1)
