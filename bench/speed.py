"""Tokens a second and peak memory: hometrain against Hugging Face Trainer, TRL and a textbook DDP loop.

    python bench/speed.py                          GPT-2 124M on 2 CPU ranks, or on every GPU
    python bench/speed.py --random                 the same with random weights: needs no network
    python bench/speed.py --chat alpaca.json       SmolLM2-135M-Instruct on conversations
    python bench/speed.py --chat alpaca.json --lora    or --qlora: on one rank, against TRL (pip install trl)
    python bench/speed.py --interleave             for a noisy CPU: against Trainer, a second at a time (21 GB)

The sides run in turn, with the same weights, text, batch and precision, and no dropout. The side `sharded` is
hometrain with --shard optimizer, and `release` is the checkout that --release names.

Every side of TRL's has the conversations of hometrain's step. `trl` takes them one at a time, with no padding and no
mask. `trl-padding-free` joins a micro-batch into one row, as packing does. `trl-padded` sorts them by length and pads.
`trl-plain-loss` is `trl` with the model's own loss in place of TRL's fused one, which is written for GPUs.
"""

import argparse
import json
import math
import shutil
import sys
import tempfile
from contextlib import ExitStack, closing
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers
from common import (
    ENV,
    NO_SAVES,
    ROOT,
    Suspended,
    common_precision,
    machine,
    metrics,
    one_step_each,
    read_json,
    run,
    table,
    timed_speed,
    torchrun,
    with_range,
    words,
)
from peers import TRL_SIDES
from sft import RANK
from transformers.trainer_pt_utils import LengthGroupedSampler

sys.path.insert(0, str(ROOT))

import corpus  # noqa: E402
from reading.fields import Chat  # noqa: E402
from reading.sources import find  # noqa: E402
from tokenizing.chat import ChatEncoder  # noqa: E402
from tokenizing.tokenizer import from_json, train_tokenizer  # noqa: E402

SEQ_LEN = 1024
OURS = {"hometrain": "", "sharded": "--shard optimizer", "release": ""}
Result = tuple[float, float, float]  # targets a second, a rank's peak MiB, and the first step's loss


def text_job(args: Any, work: Path) -> tuple[Path, list[dict[str, Any]]]:
    data = args.data or work / "text.txt"
    if not args.data:
        data.write_text(corpus.demo_text() * (20 if args.device == "cuda" else 1), encoding="utf-8")
    quiet = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    if args.random:
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**quiet))
        tokenizer = from_json(train_tokenizer("bpe:4000", [corpus.Corpus(find([str(data)])[0])]))
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained("gpt2", **quiet)
        tokenizer = transformers.AutoTokenizer.from_pretrained("gpt2")
    model.save_pretrained(work / "model")
    tokenizer.save_pretrained(work / "model")
    ids = tokenizer.encode(data.read_text(encoding="utf-8"))
    rows = [ids[i : i + SEQ_LEN] for i in range(0, len(ids) - SEQ_LEN, SEQ_LEN)]
    return data, [{"input_ids": row, "labels": row} for row in rows]


def chat_job(args: Any, work: Path, batch: int) -> tuple[Path, list[dict[str, Any]]]:
    """hometrain and Trainer get one epoch of the file's first conversations, so both see the same ones.

    Grouping so few would be unfair to grouping. That side gets steps from Trainer's own grouping of the
    whole file, spread evenly from the shortest to the longest.
    """
    name = args.chat_model
    transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).save_pretrained(work / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.save_pretrained(work / "model")
    encoder, rows = ChatEncoder(tokenizer, SEQ_LEN), []
    for _, chat in corpus.Corpus(find([str(args.chat)])[0]).documents():
        assert isinstance(chat, Chat)
        ids, is_target, _ = encoder.encode(chat)
        rows.append({"input_ids": ids.tolist(), "labels": (ids * is_target - 100 * ~is_target).tolist()})
    lengths = [len(row["input_ids"]) for row in rows]
    order = list(LengthGroupedSampler(args.micro * args.accumulate, lengths=lengths, generator=torch.manual_seed(0)))
    steps = [order[i : i + batch] for i in range(0, len(order) - batch + 1, batch)]
    steps.sort(key=lambda step: sum(lengths[i] for i in step))
    chosen = [steps[int((k + 0.5) * len(steps) / args.steps)] for k in range(args.steps)]
    (work / "grouped.json").write_text(json.dumps([rows[i] for step in chosen for i in step]))
    (work / "chats.json").write_text(json.dumps(read_json(args.chat)[: args.steps * batch]))
    return work / "chats.json", rows[: args.steps * batch]


def command(args: Any, work: Path, side: str, data: Path) -> list[str]:
    """All but its --out."""
    common = "--model", work / "model", f"--precision {args.precision}", "--compile" if args.compile else ""
    recompute = "--activation-checkpointing" if args.activation_checkpointing else ""
    if side not in OURS:
        rows = work / ("grouped.json" if side == "grouped" else "rows.json")
        micro = 1 if side in ("trl", "trl-plain-loss") else args.trl_micro if side in TRL_SIDES else args.micro
        sizes = f"--micro {micro} --accumulate {args.batch // args.ranks // micro}"
        sizes += f" --steps {args.steps} --warm-up {args.warm_up} {recompute} {'--qlora' if args.qlora else ''}"
        return torchrun(args.ranks, ROOT / "bench" / "peers.py", side, *common, "--rows", rows, sizes)
    adapters = words(f"--lora {RANK}" if args.lora else "", "--quantize 4bit" if args.qlora else "", recompute)
    where = f"--nproc-per-node {args.ranks} --device {args.device} --timeout 3600"
    sizes = f"--seq-len {SEQ_LEN} --batch-size {args.batch} --micro-batch-size {args.micro} --max-steps {args.steps}"
    flags = words(*common, where, sizes, NO_SAVES, "--val-fraction 0 --data", data, *adapters, OURS[side], args.flags)
    return [sys.executable, str((args.release if side == "release" else ROOT) / "launch.py"), *flags]


def result(args: Any, side: str, out: Path) -> Result:
    if side not in OURS:
        ranks = [read_json(out / f"rank-{rank}.json") for rank in range(args.ranks)]
        speed, peak = sum(rank["tokens_per_s"] for rank in ranks), max(rank["peak_mb"] for rank in ranks)
        return speed, peak, ranks[0]["first_loss"]
    peak = max(read_json(out / "summary.json")["peak_memory_mb"])
    return timed_speed(out, args.warm_up), peak, metrics(out)[0]["loss"]


def whole_runs(args: Any, commands: dict[str, list[str]], work: Path) -> dict[str, list[Result]]:
    results: dict[str, list[Result]] = {side: [] for side in commands}
    for _ in range(args.rounds):
        for side, runs in results.items():
            run([*commands[side], "--out", str(work / side)])
            runs.append(result(args, side, work / side))
            shutil.rmtree(work / side)
            print(f"{side}: {runs[-1][0]:.1f} tokens/s, {runs[-1][1]:.0f} MiB", flush=True)
    return results


def interleaved(args: Any, commands: dict[str, list[str]], work: Path) -> dict[str, list[Result]]:
    """A round is one step of each side. All sides are in memory at once."""
    with ExitStack() as stack:
        runs = [stack.enter_context(closing(Suspended(commands[side], work / side))) for side in commands]
        rounds = []
        for _ in range(args.rounds):
            rounds.append(one_step_each(runs))
            print(", ".join(f"{side}: {took:.1f} s" for side, took in zip(commands, rounds[-1], strict=True)))
        for each in runs:
            each.finish()
    peaks = [result(args, side, work / side)[1] for side in commands]
    return {
        side: [(args.batch * SEQ_LEN / seconds[i], peaks[i], math.nan) for seconds in rounds]
        for i, side in enumerate(commands)
    }


def settle_lora(args: Any, parser: argparse.ArgumentParser) -> None:
    """One rank, since TRL's ranks wait for each other in every micro-batch, to gather its metrics."""
    gpu = args.device == "cuda"
    args.against = ["trl-padding-free" if gpu else "trl"] if args.against is None else args.against
    args.ranks, args.micro = args.ranks or 1, args.micro or (8 if gpu else 4)
    args.steps, args.warm_up = args.steps or (30 if gpu else 3), args.warm_up or (5 if gpu else 1)
    args.trl_micro = args.trl_micro or args.micro
    if not args.chat or not set(args.against) <= {*TRL_SIDES, *OURS}:
        parser.error(f"--lora and --qlora need --chat, and run --against {', '.join(TRL_SIDES)}")
    if args.compile:
        parser.error("TRL's sides are not compiled; for hometrain alone, use --flags=--compile")
    if args.micro * args.accumulate % args.trl_micro:
        parser.error("--trl-micro must divide --micro times --accumulate")
    if args.steps <= args.warm_up:
        parser.error("--steps must be more than --warm-up")
    if set(args.against) & set(TRL_SIDES) and not find_spec("trl"):
        parser.error(f"TRL is not installed; install it with: {sys.executable} -m pip install trl")


def parse() -> Any:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, help="a UTF-8 text (default: the demo's)")
    parser.add_argument("--chat", type=Path, help="a JSON array of Alpaca records")
    parser.add_argument("--chat-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--lora", action="store_true", help=f"with --chat: rank {RANK} on every linear layer")
    parser.add_argument("--qlora", action="store_true", help="--lora on NF4 weights, with double quantization")
    parser.add_argument("--activation-checkpointing", action="store_true", help="with --lora or --qlora, on every side")
    parser.add_argument("--trl-micro", type=int, help="conversations that TRL joins or pads (default: --micro)")
    parser.add_argument("--random", action="store_true")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--interleave", action="store_true")
    parser.add_argument("--ours", default="hometrain", choices=OURS)
    parser.add_argument("--release", type=Path, help="a checkout of an earlier release, for --against release")
    parser.add_argument("--flags", default="", help="more flags for hometrain")
    parser.add_argument("--against", nargs="*", choices=["trainer", "grouped", "textbook", *TRL_SIDES, *OURS])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=["cpu", "cuda"])
    parser.add_argument("--accumulate", type=int, default=1, help="micro-batches in a rank's step")
    parser.add_argument("--ranks", type=int, help="(default: every GPU, or 2 on a CPU)")
    for name in ("rounds", "micro", "steps", "warm-up"):
        parser.add_argument(f"--{name}", type=int)
    args = parser.parse_args()
    gpu = args.device == "cuda"
    if args.interleave and (gpu or args.chat or args.steps or args.warm_up):
        parser.error("--interleave is for plain text on CPUs, and takes its steps from --rounds")
    if "release" in (args.ours, *(args.against or ())) and not args.release:
        parser.error("the side `release` needs --release")
    args.lora |= args.qlora
    if args.lora:
        settle_lora(args, parser)
    elif args.activation_checkpointing or set(args.against or ()) & set(TRL_SIDES):
        parser.error("TRL's sides and --activation-checkpointing need --lora or --qlora")
    args.rounds = args.rounds or (5 if args.interleave else 3)
    args.ranks = args.ranks or (torch.cuda.device_count() if gpu else 2)
    roomy = gpu and all(torch.cuda.get_device_properties(i).total_memory > 20 * 2**30 for i in range(args.ranks))
    args.micro = args.micro or (8 if args.chat or roomy else 2)
    args.batch = args.ranks * args.micro * args.accumulate
    args.steps = args.steps or (30 if gpu else 3 if args.chat else 2 + args.rounds if args.interleave else 4)
    # The first step makes the optimizer's state, so memory is still growing in the second.
    args.warm_up = args.warm_up or (5 if gpu else 0 if args.chat else 2)
    args.precision = common_precision(args.ranks) if gpu else "fp32"
    if args.against is None:
        args.against = ["trainer"] if args.interleave else ["trainer", "grouped" if args.chat else "textbook"]
    return args


def main() -> None:
    args = parse()
    ENV["BENCH_DEVICE"] = args.device
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        ENV["HOMETRAIN_CACHE"] = str(work / "cache")
        data, rows = chat_job(args, work, args.batch) if args.chat else text_job(args, work)
        if args.lora and len(rows) < args.steps * args.batch:
            sys.exit(f"error: {args.chat} has too few conversations for {args.steps} steps of {args.batch}")
        (work / "rows.json").write_text(json.dumps(rows))
        commands = {side: command(args, work, side, data) for side in (args.ours, *args.against)}
        results = (interleaved if args.interleave else whole_runs)(args, commands, work)

    def ratio(side: str, column: int) -> str:
        ratios = [mine[column] / other[column] for mine, other in zip(results[args.ours], results[side], strict=True)]
        return "" if side == args.ours else with_range(ratios)

    print(f"\n{torch.cuda.get_device_name() if args.device == 'cuda' else 'CPU'}, {machine()}")
    print(f"{args.ranks} ranks x {args.accumulate} x {args.micro} rows, {args.precision}, medians of {args.rounds}")
    table(
        ["", "targets/s", "peak MiB a rank", "our speed / this", "our memory / this"],
        [
            [side, *(f"{median(each[i] for each in runs):.0f}" for i in (0, 1)), ratio(side, 0), ratio(side, 1)]
            for side, runs in results.items()
        ],
    )
    if args.lora:
        print("first loss:", ", ".join(f"{side} {runs[0][2]:.5f}" for side, runs in results.items()))
        print(", ".join(f"{name} {version(name)}" for name in ("trl", "peft", "bitsandbytes") if find_spec(name)))


if __name__ == "__main__":
    main()
