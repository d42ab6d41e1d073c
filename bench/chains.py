"""For faults.py: chains of two and three runs, whose bases, teachers and data change between and during commands.

Every trial begins from one paused chain. It makes up to three faults, and gives one command: go on, score, talk or
convert. That must give what it gives without faults, bit for bit, or one error line that names something that was
hit. That thing is then put back, or pointed at as the error advises, and the command is given again.
"""

import os
import random
import re
import shutil
import signal
import sys
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tiny
import torch
from common import ENV, ROOT, metrics
from harness import LAUNCH, TRAIN, Process, python, wait_until
from safetensors.torch import load_file, save_file

UPSTREAM = "--data site2.jsonl --seq-len 32 --lr 1e-2 --max-steps 2 --val-fraction 0 --samples 0 --device cpu"
EXPORTS = ("model", "adapter", "best", "best-adapter", "client-1/model")
ON_A_RUN = ("change", "change and vouch", "move", "delete", "extend", "overwrite")
ON_DATA = ("change", "grow", "move", "delete")


@dataclass(frozen=True)
class Fault:
    target: str  # a run that the last one stands on, or a file of its data
    how: str


class Chain:
    def __init__(self, flags: str, home: Path, server: Any, rng: random.Random) -> None:
        self.flags, self.server, self.rng, self.log = flags, server, rng, home / "log"
        self.folder, self.pristine, self.cache = home / "chain", home / "pristine chain", home / "chain cache"
        for old in (self.folder, self.pristine):
            shutil.rmtree(old, ignore_errors=True)
        tiny.save("mixtral" if "--balance" in flags else "llama", self.folder / "base")
        for file in home.glob("*.jsonl"):
            shutil.copy(file, self.folder)
        lora = "--lora" in flags or ("--lean" not in flags and rng.random() < 0.6)
        self.runs = {"first": "--model base"} | (
            {"second": "--model first/model --lora 2"} if rng.random() < 0.5 else {}
        )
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
            return python(
                TRAIN, "--eval-only --device cpu --samples 0 --val-data", self.folder / "site1.jsonl", *what, *more
            )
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
        files = sorted(file for name in EXPORTS for file in (last / name).glob("*.safetensors"))
        losses = [(row["step"], row.get("loss"), row.get("val_loss")) for row in metrics(last, "step")]
        return {file.relative_to(last): file.read_bytes() for file in files}, losses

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
            if process.wait(600) and (len(process.errors) != 1 or "Traceback" in process.output):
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
            line = process.errors[0] if len(process.errors) == 1 and "Traceback" not in process.output else ""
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


def try_way(flags: str, faults: int, home: Path, server: Any, rng: random.Random) -> Counter[str]:
    """Ends the program at the first wrong result."""
    chain = Chain(flags, home, server, rng)
    counts = Counter({"chain of": chain.length})
    while left := faults - counts["between"] - counts["during"]:
        counts += chain.trial(left)
    return counts
