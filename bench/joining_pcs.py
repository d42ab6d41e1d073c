"""What the join code costs and protects. PC 1 is behind NAT, and each PC has one core."""

import re
import shutil
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import netns
from between_pcs import invite_and_join, start_on
from common import ENV, NO_SAVES, ROOT, Background, Options, metrics, ratio, table
from safetensors.torch import load_file

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL = "--from-scratch --tokenizer char --layers 2 --heads 2 --width 64 --seq-len 64 --val-fraction 0.01 --device cpu"
WAYS = {"with a code": "", "--trusted-network": "--trusted-network"}
# This takes the place of train_ddp.py in a copy of the checkout.
ALL_REDUCE = """
import loop
from system import link

def train(cfg, ranks, strategy):
    for _ in range(5):
        ranks.peers.gather()
        print("seconds", link.timed_sum(25_000_000, ranks.device, ranks.gradients), flush=True)

loop.train = train
loop.main()
"""
Rows = list[list[str]]


def all_reduce(options: Options) -> Rows:
    copy, seconds = options.work / "copy", {way: list[float]() for way in WAYS}
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "tests", "runs", "docs"))
    (copy / "train_ddp.py").rename(copy / "loop.py")
    (copy / "train_ddp.py").write_text(ALL_REDUCE)
    for turn in range(options.repeats(3)):
        for number, (way, flag) in enumerate(WAYS.items()):
            with netns.two_pcs(nat=not flag, root=copy) as cable, ExitStack() as stack:  # direct traffic crosses no NAT
                cable.shape("1gbit")
                pcs = invite_and_join(
                    cable, stack, options.work / f"sum-{turn}-{number}", "--from-scratch --size 1M", flag
                )
                for pc in pcs:
                    pc.finish()
            seconds[way].append(median(map(float, re.findall(r"seconds (\S+)", pcs[0].log.read_text()))))
    ours, direct = seconds.values()
    return [["all-reduce of 100 MB at 1 Gbit/s", f"{median(ours):.2f} s; {ratio(direct, ours)} of the direct speed"]]


def apart(one: Path, other: Path, file: str) -> float:
    a, b = (load_file(out / file) for out in (one, other))
    return max(float((a[name] - b[name]).abs().max()) for name in a)


def lora(options: Options) -> Rows:
    size = "--seq-len 16" if options.toy else "--seq-len 512"
    flags = f"--model {SMOL} --lora 16 {size} --max-steps 4 --val-fraction 0 --samples 0 --skip-merge {NO_SAVES}"
    flags += " --keep 0"
    data, one, two = options.file("tinyshakespeare.txt"), options.work / "one", options.work / "two"
    options.train("fetch", flags, "--data", data, "--seq-len 16 --stop-after 1")  # a namespace cannot reach the Hub
    with netns.two_pcs(nat=True) as cable, ExitStack() as stack:
        cable.shape("100mbit")
        start_on(cable, stack, 0, one, flags, "--data", data).finish()
        pcs = invite_and_join(cable, stack, two, flags, "--data", data)
        for pc in pcs:
            pc.finish()
    alone, together = ([row["tokens_per_s"] for row in metrics(out)[1:]] for out in (one, two))
    losses = max(abs(a["loss"] - b["loss"]) for a, b in zip(metrics(one), metrics(two), strict=True))
    return [
        ["LoRA on SmolLM2 at 100 Mbit/s, against one PC", f"{ratio(together, alone)} times"],
        ["the banner", *re.findall("speed-up +(.*)", pcs[0].log.read_text())],
        [
            "largest difference",
            f"{apart(one, two, 'adapter/adapter_model.safetensors'):.1e} in a weight, {losses:.1e} in a loss",
        ],
    ]


def capture(options: Options) -> Rows:
    """Record all packets at PC 0. Each thing is looked for in several pieces, since a packet may end inside one."""
    data, rows = options.file("tinyshakespeare.txt"), []
    model = options.train("base", SMALL, "--max-steps 2 --data", data) / "model"
    weights = max(load_file(model / "model.safetensors").values(), key=lambda each: each.numel()).numpy().tobytes()
    for number, (way, flag) in enumerate(WAYS.items()):
        file, cache = options.work / f"{number}.pcap", Path(f"{ENV['HOMETRAIN_CACHE']}-1")
        shutil.rmtree(cache, ignore_errors=True)  # or the tokens would not be sent again
        with netns.two_pcs(nat=not flag) as cable, ExitStack() as stack:
            command = [*cable.on(0), *["tcpdump", "-i", "wire0", "-U", "-B", "65536", "-Z", "root", "-w"], str(file)]
            recorder = stack.enter_context(Background(command, file.with_suffix(".log")))
            flags = "--model", model, "--data", data, "--max-steps 20 --seed 424242 --val-fraction 0.01", flag
            for pc in invite_and_join(cable, stack, options.work / f"heard-{number}", *flags):
                pc.finish()
            recorder.signal(signal.SIGINT)
            recorder.finish()
        heard = file.read_bytes()
        tokens = next(cache.glob("*/ids")).read_bytes()
        pieces = {
            name: [whole[at : at + 64] for at in (0, 999, 9999)]
            for name, whole in [("data", tokens), ("tensors", weights)]
        }
        found = [
            name for name, each in (pieces | {"flags": [b"424242"]}).items() if any(piece in heard for piece in each)
        ]
        rows.append([f"found in a capture of {len(heard) / 1e6:.0f} MB, {way}", ", ".join(found) or "nothing"])
    return rows


def mishaps(options: Options) -> Rows:
    flags = SMALL, "--max-steps 100000 --warmup-steps 0 --lr 1e-5 --data", options.file("tinyshakespeare.txt")
    rows = []
    for number, nnodes in enumerate(("2", "1:2")):
        out = options.work / f"mishaps-{number}"
        with netns.two_pcs(nat=True) as cable, ExitStack() as stack:
            cable.shape("100mbit")
            first, second = invite_and_join(cable, stack, out, *flags, "--nnodes", nnodes)
            steps_together(first, second)
            starts = first.log.read_text().count("starting with")
            cable.run(-1, "ip link set port1 down")
            time.sleep(10)
            cable.run(-1, "ip link set port1 up")
            cut = steps_together(first, second)
            restarts = first.log.read_text().count("starting with") - starts
            second.signal(signal.SIGKILL)
            second.process.wait()
            killed = steps_together(
                first,
                start_on(
                    cable, stack, 1, out.with_name(f"{out.name}-guest"), "--join", netns.code_in(first.log.read_text())
                ),
            )
            first.process.send_signal(signal.SIGINT)
            first.process.wait()
        alone = options.train(f"alone-{number}", *flags, "--stop-after", metrics(out)[-1]["step"])
        verdict = f"goes on {cut:.0f} s after a cut of 10 s, with {restarts} restarts, and {killed:.0f} s after a kill"
        difference = apart(out, alone, "model/model.safetensors")
        rows.append([f"--nnodes {nnodes}", f"{verdict}; weights within {difference:.0e} of one PC's"])
    return rows


def steps_together(first: Background, second: Background) -> float:
    """Wait until PC 1 has shown a step and PC 0 has logged five more. Returns the seconds that it took."""
    began, out = time.monotonic(), first.log.with_suffix("")

    def wait_for(condition: Callable[[], object]) -> None:
        while not condition():
            if not (first.running and second.running) or time.monotonic() > began + 600:
                (first if second.running else second).fail()
            time.sleep(0.1)

    wait_for(lambda: re.search(r"step \d+/", second.log.read_text()))
    steps = len(metrics(out))
    wait_for(lambda: len(metrics(out)) >= steps + 5)
    return time.monotonic() - began


def join(options: Options) -> None:
    cases = options.pick({"all-reduce": all_reduce, "lora": lora, "capture": capture, "mishaps": mishaps})
    table(["", "result"], [row for case in cases.values() for row in case(options)])
