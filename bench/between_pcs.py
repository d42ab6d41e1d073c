"""What the techniques that send less cost and gain: on a slow link, with each outer optimizer, and in a federation."""

import os
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import inputs
import netns
from common import ENV, RECIPE, Background, Options, metrics, summary, table

ROUNDS = [(start + 100, start + 350) for start in (0, 800, 1600)]
# A method has its flags, its link's rate, and the stretches of steps that are timed. None has an evaluation in it.
METHODS = {
    "ddp": ("", "100mbit", [(30, 50)]),
    "bf16": ("--compress bf16", "100mbit", [(30, 50)]),
    "powersgd": ("--compress powersgd", "100mbit", [(30, 90)]),
    "local-steps": ("--local-steps 50", "100mbit", ROUNDS),
    "2-bit": ("--local-steps 50 --outer-bits 2", "10mbit", ROUNDS),
    "1-bit": ("--local-steps 50 --outer-bits 1", "10mbit", ROUNDS),
}
EVAL_EVERY = 400
OUTER = {"ddp": ""} | {
    f"{lr}-{momentum}": f"--local-steps 50 --outer-lr {lr} --outer-momentum {momentum}"
    for lr, momentum in [(1, 0), (1, 0.6), (0.7, 0.9), (1, 0.8)]
}
CLIENT = "--from-scratch --layers 2 --heads 2 --width 128 --seq-len 64 --max-steps 400 --lr 2e-3 --eval-every 400"
CATEGORIES, CLIENT_BATCH = (42, 24, 11), 6  # Each client takes so many of Banking77's, in the file's order.


def invite_and_join(cable: netns.Cable, stack: ExitStack, out: Path, *flags: object) -> list[Background]:
    """Start PC 0 with these flags, and PC 1 with its code. Each has a core and a cache of its own."""
    first = start_on(cable, stack, 0, out, "--nnodes 2", *flags)
    while not (code := netns.code_in(first.log.read_text())):
        time.sleep(0.1) if first.running else first.fail()
    consent = "--trusted-network" * ("--trusted-network" in first.command)
    return [first, start_on(cable, stack, 1, out.with_name(f"{out.name}-guest"), "--join", code, consent)]


def start_on(cable: netns.Cable, stack: ExitStack, pc: int, out: Path, *flags: object) -> Background:
    command = [
        "taskset",
        "--cpu-list",
        str(sorted(os.sched_getaffinity(0))[pc]),
        *cable.launch(pc, *flags, "--out", out),
    ]
    own = {"HOMETRAIN_CACHE": f"{ENV['HOMETRAIN_CACHE']}-{pc}", "HF_HUB_OFFLINE": "1"}
    return stack.enter_context(Background(command, Path(f"{out}.log"), own))


def on_a_cable(options: Options, name: str, flags: str, rate: str, stretches: list[tuple[int, int]]) -> list[str]:
    """Limit the link only in the timed stretches, since it changes the speed and never the result."""
    out, counted, end = options.work / f"{name}-0", {}, 750 if options.toy else 1950
    small = "--layers 1 --width 32 --max-steps 800 --val-fraction 0.01" if options.toy else ""
    recipe = f"{RECIPE} --shares equal --log-every 10 --eval-every {EVAL_EVERY} --save-every {EVAL_EVERY} {flags}"
    shared = recipe, small, options.flags, "--data", options.file("tinyshakespeare.txt")
    lead = 50 if "local" in flags else 10  # The link changes one row of the log before the timing starts.
    with netns.two_pcs() as cable, ExitStack() as stack:
        cable.shape(None)
        pcs = invite_and_join(cable, stack, out, *shared)
        for step in pcs[0].steps(out):
            if step in (stretches[0][0], end):  # The bytes include the evaluations and saves between steps.
                counted[step] = cable.sent()
            if any(step == first - lead for first, _ in stretches):
                cable.shape(rate)
            elif any(step == last for _, last in stretches):
                cable.shape(None)
            if step == end:
                break
        for pc in pcs:
            pc.finish()

    def speed(first: int, last: int, later: int = 0) -> float:
        return float(median(row["tokens_per_s"] for row in metrics(out) if first < row["step"] - later <= last))

    kept = median(speed(*each) / speed(*each, EVAL_EVERY if each[1] < 1600 else -EVAL_EVERY) for each in stretches)
    (first, before), (last, after) = counted.items()
    one_way = (after - before) / (last - first) / 2
    return [name, rate, f"{kept:.0%}", f"{one_way:,.0f}", f"{summary(out)['val_loss']:.3f}"]


def slow_link(options: Options) -> None:
    # A namespace cannot reach the Hub, so a run of one step fills the cache beforehand.
    options.train("fetch", RECIPE, "--data", options.file("tinyshakespeare.txt"), "--stop-after 1 --val-fraction 0")
    rows = [
        on_a_cable(options, name, flags, rate, stretches[:1] if options.toy else stretches)
        for name, (flags, rate, stretches) in options.pick(METHODS).items()
    ]
    table(["method", "link", "of its speed on an unlimited link", "bytes a step", "validation loss"], rows)


def outer(options: Options) -> None:
    """Train two workers on a quarter of nanoGPT's recipe."""
    shared = RECIPE, "--max-steps 500 --warmup-steps 25 --eval-every 500 --shares equal"
    data, rows = options.file("tinyshakespeare.txt"), []
    for name, flags in options.pick(OUTER).items():
        loss = summary(options.train("out", *shared, "--data", data, flags, ranks=2))["val_loss"]
        rows.append([name, f"{loss:.3f}"])
    table(["outer rate and momentum", "validation loss"], rows)


def federated(options: Options) -> None:
    """Train the same new model for the same steps in every way, and score it on a tenth of all clients' queries."""
    work, queries, rows = options.work, inputs.banking(options), []
    ENV["OMP_NUM_THREADS"] = "1"  # torchrun sets it only for several ranks.
    owners = [client for client, count in enumerate(CATEGORIES) for _ in range(count)]
    owner = dict(zip(dict.fromkeys(category for _, category in queries), owners, strict=True))
    inputs.write_lines(work / "val.jsonl", [{"text": text} for text, _ in queries[::10]])
    for client in range(3):
        own = [{"text": text} for number, (text, kind) in enumerate(queries) if number % 10 and owner[kind] == client]
        inputs.write_lines(work / f"client-{client}.jsonl", own)
    inputs.demo_tokenizer(2000).save_pretrained(work / "tokenizer")
    shared = CLIENT, "--tokenizer", work / "tokenizer", "--val-data", work / "val.jsonl", "--batch-size", CLIENT_BATCH

    def loss(ranks: int, data: str, flags: str) -> float:
        return float(summary(options.train("out", *shared, "--data", work / data, flags, ranks=ranks))["val_loss"])

    for seed in range(options.repeats(3)):
        alone = min(loss(1, f"client-{client}.jsonl", f"--seed {seed}") for client in range(3))
        pooled = loss(2, "client-*.jsonl", f"--seed {seed} --batch-size {3 * CLIENT_BATCH}")
        together = f"--seed {seed} --federated --local-steps 20 --save-every 400 --outer-optimizer"
        found = [loss(3, "client-{client}.jsonl", f"{together} {way}") for way in ("sgd", "muon")]
        closed = [f"{each:.3f} ({(alone - each) / (alone - pooled):.0%})" for each in found]
        rows.append([seed, f"{alone:.3f}", f"{pooled:.3f}", *closed])
    table(["seed", "the best client alone", "pooled", "sgd (of the gap)", "muon (of the gap)"], rows)
