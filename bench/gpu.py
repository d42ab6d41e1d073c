"""What bench/gpu.sh runs: the CUDA tests, speed beside the peers and the memory plan, as one Markdown report.

A part that fails or hangs is noted, and the next goes on. What the time does not allow is marked "not reached".
"""

import argparse
import math
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import asdict, replace
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
from common import (
    ENV,
    EXAMPLE_REWARDS,
    ROOT,
    Background,
    Case,
    Result,
    common_precision,
    machine,
    markdown,
    python,
    read_json,
    read_lines,
    run,
    torchrun,
    words,
    write_json,
)
from shapes import ROWS, SHAPES

from errors import UserError
from system import console, link

Results = dict[Case, Result | None]  # None until it is reached; a `note` says why it was skipped or has failed
GPT2, LLAMA, CHATS = JOBS = ("GPT-2 124M on text", "Llama 1B on text", "LoRA on chats")  # the last on that Llama
SIDES = ("hometrain", "trainer", "hometrain-compiled", "textbook-compiled")
ADAPTER_JOBS = ("QLoRA, one card", "LoRA, one card")  # on that Llama and those chats
REWARDS = "LoRA from rewards, one card"  # on that Llama
TRL_SIDES = ("trl-padding-free", "trl-padded")
# Under each heading, a side of ours is compared with the fastest of some others.
Peers = dict[str, dict[str, tuple[str, ...]]]
ADAPTER_PEERS: Peers = {"TRL": dict.fromkeys(SIDES[::2], TRL_SIDES), "Unsloth": dict.fromkeys(SIDES[::2], ("unsloth",))}
NEXT_ROW: Peers = {"next row": {"hometrain": ("trainer",), "hometrain-compiled": ("textbook-compiled",)}}
PACKAGES = {  # and what is skipped without each
    "chardet": "nothing, since the data here is ASCII",
    "pytest": "the CUDA tests",
    "peft": "every row and test with LoRA or QLoRA",
    "bitsandbytes": "every row and test with QLoRA or --lean, and so all the large models",
    "accelerate": "the rows of Trainer and TRL, and every row and test with LoRA or QLoRA",
    "opacus": "the test of privacy",
    "trl": "TRL's rows",
    "datasets": "TRL's rows",
    "unsloth": "Unsloth's rows",
}
WHOLE_LLAMA_GB = 20  # weights, gradients and AdamW's state, and a row
LARGE_GB = 11  # for four layers of the large models
SHARED_LEAN_GB = 15  # for both stages of the row with --lean on one card
SHARDS_4_BITS = torch.__version__ >= "2.12"
TESTS_SHARE, CASE_SECONDS = 0.35, 120
TOY_TESTS = "link or 4_bit_weights or bf16_gradients"


def missing_packages(args: Any) -> list[str]:
    """Look for them without importing them, since Unsloth would patch this process."""
    missing = [name for name in PACKAGES if name != "unsloth" and not find_spec(name)]
    look = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('unsloth'))"
    return missing + ["unsloth"] * bool(subprocess.run([args.unsloth_python, "-c", look]).returncode)


def install_command(name: str) -> str:
    if name == "unsloth":  # It pins torch, transformers and TRL, and would replace the versions that are measured.
        return "`pip install unsloth` in an environment of its own, then --unsloth-python with that one's python"
    return f"`{console.command(console.python(), '-m', 'pip', 'install', name)}`"


def reason_to_skip(case: Case, args: Any, card_gb: float, missing: Collection[str]) -> str:
    lora = case.lora or "--lora" in case.flags
    needs = {
        "trl": case.side.startswith("trl"),
        "datasets": case.side.startswith("trl"),
        "peft": lora,
        "accelerate": lora or case.side == "trainer",
        "bitsandbytes": case.qlora or "--quantize" in case.flags or "--lean" in case.flags,
    }
    packages = ["unsloth"] if case.side == "unsloth" else filter(needs.get, needs)
    if lacks := [name for name in packages if name in missing]:
        return f"it needs {' and '.join(map(install_command, lacks))}"
    if case.side == "unsloth" and args.device != "cuda":
        return "it needs a GPU"
    if "--quantize" in case.flags and "--shard model" in case.flags and not SHARDS_4_BITS:
        return "it needs torch 2.12"
    if case.cap > card_gb + 1:  # A card has a little less than its name says.
        return "the card is smaller"
    if case.job == LLAMA and min(card_gb, case.cap or card_gb) < WHOLE_LLAMA_GB:
        return f"it needs {WHOLE_LLAMA_GB} GB"
    if "--lean" in case.flags and case.ranks > args.ranks and card_gb < SHARED_LEAN_GB:
        return f"it needs two cards, or {SHARED_LEAN_GB} GB"
    if case.job in SHAPES and args.device == "cuda" and (card_gb < LARGE_GB or args.precision != "bf16"):
        return f"it needs {LARGE_GB} GB and bf16"
    return ""


def list_cases(args: Any, work: Path, card_gb: float, missing: Collection[str] = ()) -> Results:
    """List the most telling first. Every side gets the same micro-batches, or their memory could not be compared."""
    gpu, short = args.device == "cuda", dict[str, Any](warm_up=1, steps=2)
    usual = Case(ranks=args.ranks, device=args.device, precision=args.precision, seq_len=args.seq_len, warm_up=2)
    text = replace(usual, data=str(work / "text.txt"), model=str(work / "llama"), steps=8 if gpu else 3)
    gpt2, llama = replace(text, job=GPT2, model=str(work / "gpt2")), replace(text, job=LLAMA, steps=4 if gpu else 3)
    chats = replace(text, job=CHATS, data=str(work / "chats.jsonl"), lora=True)

    def speed(rows: int) -> list[Case]:
        cases, each = [], math.ceil(rows / args.ranks)
        for job, most in ((gpt2, 8 if card_gb > 20 else 2), (llama, 4 if card_gb > 40 else 1), (chats, 4)):
            micro = max(size for size in range(1, most + 1) if each % size == 0)
            cases += [replace(job, side=side, micro=micro, accumulate=each // micro) for side in SIDES]
        return cases

    def large(name: str, flags: str) -> Case:
        """Two stages take two ranks, which share a lone card over gloo."""
        flags = flags if gpu else f"{flags.replace('--offload ', '')} --seq-len 16"  # On a CPU the host is the card.
        case = replace(text, job=name, model=str(work / name), flags=f"{flags} --shares equal", micro=1, **short)
        case = replace(case, precision="bf16", recompute=True)
        return replace(case, ranks=2, accumulate=2) if "--pipeline" in flags else case

    one_card = replace(chats, ranks=1, micro=8, accumulate=2, steps=12 if gpu else 3, recompute=True)  # as Unsloth
    sides = ("hometrain", *TRL_SIDES, "unsloth", "hometrain-compiled")
    cases = [replace(one_card, job=job, qlora="QLoRA" in job, side=side) for job in ADAPTER_JOBS for side in sides]
    rewarded = replace(one_card, job=REWARDS, data=str(work / "prompts.jsonl"), recompute=False, warm_up=1, steps=3)
    rewarded = replace(rewarded, reward=f"{EXAMPLE_REWARDS}:reward", reply_tokens=64 if gpu else 4, accumulate=8)
    cases += [replace(rewarded, side=side) for side in ("hometrain", "trl")]
    cases += speed(8)
    full = ((gpt2, 16), (llama, 16), (chats, 96))  # These rows of a rank fill the micro-batch that is planned.
    cases += [replace(job, cap=cap, micro=rows, **short) for cap in (12, 24) for job, rows in full]
    cases += sorted((large(*row) for row in ROWS), key=lambda case: case.ranks != args.ranks)  # It saves a start.
    cases = [replace(case, out=str(work / f"case-{number}")) for number, case in enumerate(cases + speed(32))]
    reasons = {case: reason_to_skip(case, args, card_gb, missing) for case in cases}
    return {case: {"note": f"skipped: {reason}"} if reason else None for case, reason in reasons.items()}


def next_group(waiting: list[Case]) -> list[Case]:
    """Take the first cases, as far as the same processes can run them. Unsloth has a process to itself."""
    return [*takewhile(lambda case: case.ranks == waiting[0].ranks and case.side != "unsloth", waiting)] or waiting[:1]


def start(args: Any, group: list[Case], folder: Path) -> Background:
    listed, first = write_json(folder / "cases.json", [asdict(case) for case in group]), group[0]
    if first.side != "unsloth":
        backend = "--backend gloo" if args.backend == "gloo" else ""
        return Background(torchrun(first.ranks, ROOT / "bench" / "ours.py", listed, backend), folder / "log")
    env = {
        "CUDA_VISIBLE_DEVICES": ENV.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
        "UNSLOTH_DISABLE_STATISTICS": "1",
    }
    command = [args.unsloth_python, *words(ROOT / "bench" / "peers.py", listed, "--unsloth")]
    return Background(command, folder / "log", env, cwd=folder.parent)  # It writes a cache where it runs.


def run_cases(args: Any, results: Results, work: Path, deadline: float, only_qlora: bool = False) -> None:
    """Run the cases that have no result yet. After a failure, new processes take the rest."""
    while time.monotonic() < deadline:
        waiting = [case for case, result in results.items() if result is None and (case.qlora or not only_qlora)]
        if not waiting:
            return
        with start(args, group := next_group(waiting), Path(tempfile.mkdtemp(dir=work))) as workers:
            for case in group:
                path, limit = Path(case.out, "result.json"), min(deadline, time.monotonic() + CASE_SECONDS)
                while not path.exists() and workers.running and time.monotonic() < limit:
                    time.sleep(0.1)
                if not path.exists() and time.monotonic() >= deadline:
                    shutil.rmtree(case.out, ignore_errors=True)  # It may get another turn.
                    return
                results[case] = result = read_json(path) if path.exists() else {"note": f"failed: {cause(workers)}"}
                print(f"{case.job}, batch {case.batch}, {case.side}: {result}", flush=True)
                if "note" in result:
                    break


def cause(workers: Background) -> str:
    said = re.findall(r"(?m)^error: (.*)", workers.log.read_text(errors="replace"))
    return said[0][:300] if said else f"it took over {CASE_SECONDS} s" if workers.running else "it crashed"


def run_tests(args: Any, work: Path, seconds: float) -> list[list[str]]:
    if not find_spec("pytest"):
        return [["pytest", f"skipped: it needs {install_command('pytest')}"]]
    command = python("-m pytest -vv --tb=short -p no:cacheprovider tests/test_cuda.py --basetemp", work / "pytest")
    command += ["-k", TOY_TESTS] if args.device == "cpu" else []
    listed = Path(tempfile.mkdtemp(dir=work), "tests.jsonl")
    env = {"HOMETRAIN_TEST_DEVICE": args.device, "PYTEST_TIMEOUT": "90", "HOMETRAIN_TEST_LIST": str(listed)}
    with Background(command, listed.with_name("log"), env, ROOT) as tests, suppress(subprocess.TimeoutExpired):
        tests.process.wait(seconds)
    if not listed.exists():
        said = tests.log.read_text(errors="replace").strip().splitlines()
        return [["pytest", f"failed: {said[-1] if said else 'it did not start in time'}"]]
    return [[f"`{name}`", result] for name, result in dict(read_lines(listed)).items()]  # A later line wins.


def speed_table(results: Results, jobs: tuple[str, ...], peers: Peers) -> str:
    rows, found = [], {case: result or {} for case, result in results.items() if case.job in jobs and not case.cap}
    for case in sorted(found, key=lambda case: (jobs.index(case.job), case.batch)):
        result, cells = found[case], [found[case].get("note", "not reached")]
        if "speed" in result:
            first_loss = f"{result['losses'][0]:.4f}" if result["losses"] else ""
            cells = [f"{result['speed']:,.0f}", f"{result['peak']:,.0f}", first_loss]
            for rivals in (each.get(case.side, ()) for each in peers.values()):
                same = [found[x] for x in found if (x.job, x.batch) == (case.job, case.batch) and x.side in rivals]
                peer = max(same, key=lambda each: each.get("speed", 0), default={})
                cells += [f"{result[key] / peer[key]:.2f}" if key in peer else "" for key in ("speed", "peak")]
        rows.append([case.job, case.batch, case.side, *cells])
    ratios = [f"{what} / {name}" for name in peers for what in ("speed", "memory")]
    return markdown(["job", "batch", "side", "targets/s", "peak MiB", "first loss", *ratios], rows)


def plan_table(results: Results, cases: list[Case]) -> str:
    rows = []
    for case in cases:
        result = results[case] or {}
        cells = [result.get("note", "not reached")]
        if "plan" in result:
            _, planned, peak, _ = result["plan"]
            cells = [*(f"{figure:,.0f}" for figure in result["plan"]), f"{planned / peak - 1:+.0%}"]
        rows.append([case.job, f"`{f'--memory-gb {case.cap}' if case.cap else case.flags}`", *cells])
    return markdown(["job", "flags", "rows chosen", "planned MiB", "peak MiB", "reserved MiB", "error"], rows)


def parse() -> Any:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"], help="cpu runs it at toy size")
    parser.add_argument("--minutes", type=float, default=10, help="when it must have ended (default: 10)")
    parser.add_argument("--report", type=Path, default=Path(os.environ.get("OUT", "."), "gpu-report.md"))
    parser.add_argument("--unsloth-python", default=sys.executable, help="that of an environment with Unsloth")
    args = parser.parse_args()
    if not (found := shutil.which(args.unsloth_python)):
        parser.error(f"--unsloth-python: {args.unsloth_python} is not a program")
    gpu, args.unsloth_python = args.device == "cuda", os.path.abspath(found)
    args.seq_len = 1024 if gpu else 32
    if gpu and not torch.cuda.is_available():
        sys.exit(f"error: {sys.executable} sees no CUDA GPU; check nvidia-smi, or name another interpreter in PYTHON")
    args.ranks, args.backend = (torch.cuda.device_count(), "nccl") if gpu else (2, "gloo")
    args.precision = common_precision(args.ranks) if gpu else "fp32"
    return args


def main() -> None:
    began, args = time.monotonic(), parse()
    seconds = 60 * args.minutes - 20  # Starting and cleaning up take 20 s.
    args.report.write_text("")  # A report that cannot be written is better found now.
    missing = missing_packages(args)
    notes = [f"{name} is missing, which skips {PACKAGES[name]}; to get it: {install_command(name)}" for name in missing]
    print(*notes, sep="\n", flush=True)
    cards = [torch.cuda.get_device_properties(card) for card in range(args.ranks if args.device == "cuda" else 0)]
    if len(cards) > 1:
        try:
            variables, args.backend = link.find_working([sys.executable, link.__file__], args.ranks, 30)
            ENV.update(variables)
            notes += [f"{name}={value} was needed" for name, value in variables.items()]
        except UserError as error:
            notes.append(f"failed: {error}")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        work, ENV["HOMETRAIN_CACHE"] = Path(folder), f"{folder}/cache"
        results = list_cases(args, work, min((card.total_memory / 2**30 for card in cards), default=24), missing)
        try:  # Another process draws the weights, so that this one holds no memory on a card that is measured.
            run(python(ROOT / "bench" / "inputs.py", work, args.device, args.seq_len))
        except SystemExit as failure:  # The CUDA tests can run without them.
            print(failure)
            results = dict.fromkeys(results, {"note": "failed: the models and the data could not be made"})
        run_cases(args, results, work, began + (1 - TESTS_SHARE) * seconds, only_qlora=True)
        print("running the CUDA tests", flush=True)
        tests = run_tests(args, work, TESTS_SHARE * seconds)
        run_cases(args, results, work, began + seconds)
        args.report.with_suffix(".log").write_bytes(b"\n".join(path.read_bytes() for path in work.glob("*/log")))
    facts = [f"{card.name}, sm_{card.major}{card.minor}, {card.total_memory / 2**30:.1f} GiB" for card in cards]
    facts = facts or [f"{args.ranks} CPU ranks at toy size: this shows that the script runs, and measures nothing"]
    facts += [f"{machine()}, CUDA {torch.version.cuda}", f"{args.precision}, over {args.backend}", *notes]
    parts = [
        "# hometrain on this machine",
        "\n".join(f"- {line}" for line in [*facts, f"{time.monotonic() - began:.0f} s in all"]),
        "## QLoRA and LoRA beside TRL and Unsloth",
        "A random Llama 1B on the same chats, with activation checkpointing, one run a side. The ratios are to TRL's "
        "faster side. The goals: QLoRA at 1.5 times TRL's speed, and level with Unsloth.",
        speed_table(results, ADAPTER_JOBS, ADAPTER_PEERS),
        "## Rewards beside TRL's GRPOTrainer",
        "That Llama writes 8 replies to each of 8 prompts, and a target is a token of a reply. The goals: twice TRL's "
        "speed, in 0.6 of its memory.",
        speed_table(results, (REWARDS,), {"TRL": {"hometrain": ("trl",)}}),
        "## CUDA tests",
        markdown(["test", "result"], tests),
        "## Speed and memory",
        "Random weights, one run a side. The goals: 1.3 times Trainer's speed at 0.6 of its memory, and with "
        "`--compile` the textbook loop's speed.",
        speed_table(results, JOBS, NEXT_ROW),
        "## The memory plan",
        "The goal is an error within 10%, on the rank where it is largest. NCCL's buffers are in neither the plan nor "
        "the peak here.",
        plan_table(results, [case for case in results if case.cap]),
        "## Large models",
        "Their published shapes with four layers, and `--activation-checkpointing`. The goal is the same. "
        "`--pipeline 2` runs on two ranks, which share the card over gloo if there is only one.",
        plan_table(results, [case for case in results if case.job in SHAPES]),
    ]
    report = "\n\n".join(parts) + "\n"
    args.report.write_text(report, encoding="utf-8")
    print(f"\n{report}\nwritten to {args.report}, with the full output in {args.report.with_suffix('.log')}")
    sys.exit(bool(re.search(r"[|-] (failed|not reached)", report)))


if __name__ == "__main__":
    main()
