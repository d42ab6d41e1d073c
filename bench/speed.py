"""Speed and peak memory on CPUs: hometrain beside its peers, beside another checkout, and with unequal ranks."""

import math
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import asdict, replace
from itertools import count, islice
from pathlib import Path
from statistics import median
from typing import Any

import inputs
import torch
import transformers
from common import (
    NO_SAVES,
    ROOT,
    TRAIN,
    Background,
    Case,
    Options,
    Result,
    Suspended,
    T,
    measured,
    metrics,
    one_step_each,
    python,
    ratio,
    read_json,
    run,
    table,
    torchrun,
    words,
    write_json,
)
from peers import our_steps
from safetensors.torch import load_file
from transformers.trainer_pt_utils import LengthGroupedSampler

TRL = "hometrain trl-padding-free trl-plain-loss"
# Each job has its sizes, its usual sides and its rounds. The first step makes the optimizer's state, so memory still
# grows in the second.
JOBS = {
    "gpt2": (Case(data="text", micro=2, warm_up=2), "hometrain trainer", 5),
    "textbook": (Case(data="text", ranks=2, micro=2, steps=4, warm_up=2), "hometrain textbook", 3),
    "chats": (Case(data="alpaca", ranks=2), "hometrain trainer trainer-grouped", 3),
    "lora": (Case(data="alpaca", micro=4, warm_up=1, lora=True), TRL, 3),
    "qlora": (Case(data="alpaca", micro=4, warm_up=1, lora=True, qlora=True), TRL, 3),
    "dpo": (Case(data="pairs", micro=1, accumulate=4, steps=2, seq_len=512, lora=True, dpo=True), "hometrain trl", 2),
    "prompt-8": (Case(data="prompt"), "hometrain trainer", 2),
    "prompt-32": (Case(data="prompt", accumulate=4, steps=1, flags="--micro-batch-size 32"), "hometrain trainer", 1),
}
OURS = ("hometrain", "hometrain-compiled", "release")
PEERS = ("trainer", "trainer-grouped", "textbook", "textbook-compiled")
PEERS_FOR_LORA = ("trl", "trl-plain-loss", "trl-padding-free", "trl-padded")
RELEASE = {
    "text": "",
    "chats": "--data CHATS",
    "lora": "--data CHATS --lora 8",
    "qlora": "--data CHATS --lora 8 --quantize 4bit",
    "dpo": "--data PAIRS --lora 8 --dpo 0.1",
    "lean": "--lean",
    "muon": "--optimizer muon",
    "shard-optimizer": "--shard optimizer",
    "shard-model": "--shard model",
    "pipeline": "--pipeline 2",
    "local-steps": "--local-steps 2",
}
ROUNDING = 1e-4  # the most that a loss or a weight may differ between checkouts
SMALL = "--from-scratch --tokenizer char --seq-len 128 --val-fraction 0 --device cpu --max-steps 9999"
BALANCED = {  # Each has its flags, the steps of a turn and its rounds.
    "ddp": ("--layers 2 --heads 2 --width 128 --batch-size 128 --micro-batch-size 4", 3, 9),
    "pipeline": ("--layers 16 --heads 4 --width 256 --batch-size 32 --micro-batch-size 2 --pipeline 2", 2, 3),
}


def with_system_prompt(options: Options, tokenizer: Any) -> list[Any]:
    """Give each of ShareGPT's chats the same 200 tokens first. Neighbours are much alike, so they are spread out."""
    system = {"role": "system", "content": tokenizer.decode(tokenizer.encode(inputs.demo_text()[:5000])[:200])}
    chats = [inputs.messages(chat["conversations"]) for chat in read_json(options.file("dummy_conversation.json"))]
    return [{"messages": [system, *chat]} for start in range(31) for chat in chats[start::31]]


def write_grouped(path: Path, case: Case, rows: list[inputs.Row]) -> None:
    """Take steps from Trainer's grouping of the whole file, evenly from the shortest to the longest.

    Grouping only the few rows that are timed would be unfair to grouping.
    """
    lengths = [len(row["input_ids"]) for row in rows]
    order = list(LengthGroupedSampler(case.micro * case.accumulate, lengths=lengths, generator=torch.manual_seed(0)))
    steps = [order[i : i + case.batch] for i in range(0, len(order) - case.batch + 1, case.batch)]
    steps.sort(key=lambda step: sum(lengths[i] for i in step))
    chosen = [steps[int((k + 0.5) * len(steps) / case.steps)] for k in range(case.steps)]
    write_json(path, [rows[i] for step in chosen for i in step])


def with_inputs(options: Options, case: Case, folder: Path) -> Case:
    """Write the model and the data. Conversations and pairs make exactly one epoch, so every side sees the same."""
    source = inputs.model(options, "gpt2" if case.data == "text" else inputs.SMOL)
    # TRL encodes the pairs itself, and AutoTokenizer may apply its class's rules in place of tokenizer.json's.
    tokenizer = (transformers.PreTrainedTokenizerFast if case.dpo else transformers.AutoTokenizer).from_pretrained(
        source
    )
    model, path, size = inputs.copy_model(source, folder / "model", tokenizer), folder / "data.jsonl", case.batch
    if case.data == "text":
        path = inputs.write_text(folder / "data.txt", inputs.demo_text(), tokenizer, case.seq_len)
    elif case.data == "pairs":
        inputs.write_lines(path, islice(whole_pairs(options, tokenizer, case.seq_len), case.steps * size))
        # TRL also scores what a template writes after the last end token, which a model never does, so that goes.
        trimmed = "{% endset %}{{ all if add_generation_prompt else all | trim }}"
        (model / "chat_template.jinja").write_text("{% set all %}" + tokenizer.chat_template + trimmed)
    else:
        is_alpaca = case.data == "alpaca"
        chats = read_json(options.file("alpaca_en_demo.json")) if is_alpaca else with_system_prompt(options, tokenizer)
        every = inputs.chat_rows(inputs.write_lines(path, chats), tokenizer, case.seq_len)
        write_grouped(folder / "grouped.rows", case, every)
        inputs.write_chats(path, chats[: case.steps * size], tokenizer, case.seq_len)
    return replace(case, model=str(model), data=str(path))


def whole_pairs(options: Options, tokenizer: Any, seq_len: int) -> Iterator[Any]:
    """Yield, in TRL's layout, the pairs that are not cut short."""
    for row in read_json(options.file("dpo_en_demo.json")):
        prompt, chosen, rejected = map(inputs.messages, (row["conversations"], [row["chosen"]], [row["rejected"]]))
        texts = (tokenizer.apply_chat_template(prompt + answer, tokenize=False) for answer in (chosen, rejected))
        if all(len(tokenizer.encode(text)) <= seq_len for text in texts):
            yield {"prompt": prompt, "chosen": chosen, "rejected": rejected}


def command(options: Options, case: Case) -> list[str]:
    if case.side in OURS and not case.dpo:
        launcher = options.other("launch.py") if case.side == "release" else ROOT / "launch.py"
        return [*python(launcher, f"--nproc-per-node {case.ranks} --timeout 3600"), *case.our_flags()]
    if case.side == "trainer-grouped":
        case = replace(case, data=str(Path(case.data).with_name("grouped")))
    script = ROOT / "bench" / ("ours.py" if case.side in OURS else "peers.py")
    arguments = script, write_json(Path(f"{case.out}.json"), [asdict(case)])
    return python(*arguments) if case.dpo or case.reward else torchrun(case.ranks, *arguments)


def result(case: Case) -> Result:
    reported = Path(case.out, "result.json")
    return dict(read_json(reported)) if reported.exists() else measured(Path(case.out), case.warm_up)


def in_turns(sides: list[T], rounds: int, once: Callable[[T], Result]) -> list[list[Result]]:
    """Run each side to its end in every round, and return the results by side."""
    return [list(runs) for runs in zip(*([once(side) for side in sides] for _ in range(rounds)), strict=True)]


def interleaved(options: Options, cases: list[Case], rounds: int) -> list[list[Result]]:
    """Keep all sides in memory at once. A round is one step of each."""
    with ExitStack() as stack:
        runs = [stack.enter_context(Suspended(command(options, case), Path(case.out), case.warm_up)) for case in cases]
        seconds = zip(*(one_step_each(runs) for _ in range(rounds)), strict=True)
        for each in runs:
            each.finish()
    return [
        [result(case) | {"speed": case.batch * case.seq_len / took} for took in own]
        for case, own in zip(cases, seconds, strict=True)
    ]


def ratios(ours: list[Result], theirs: list[Result]) -> list[str]:
    return [ratio(*([each[key] for each in runs] for runs in (ours, theirs))) for key in ("speed", "peak")]


def apart(ours: Any, theirs: Any) -> float:
    """Give the largest difference between two lists of numbers. It is infinite if they cannot be compared."""
    a, b = (torch.as_tensor(each, dtype=torch.float64) for each in (ours, theirs))
    return float((a - b).abs().nan_to_num(math.inf).max()) if a.shape == b.shape and len(a) else math.inf


def against_peers(options: Options) -> None:
    def once(case: Case) -> Result:
        shutil.rmtree(case.out, ignore_errors=True)
        run(command(options, case))
        return result(case)

    for name, (job, usual, rounds) in options.pick(JOBS).items():
        sides, rounds, folder = options.sides or usual.split(), options.repeats(rounds), options.work / f"job-{name}"
        allowed = usual.split() if job.dpo else [*OURS, *PEERS_FOR_LORA] if job.lora else [*OURS, *PEERS]
        if not set(sides) <= set(allowed):
            sys.exit(f"error: the sides of {name} are {', '.join(allowed)}")
        steps = job.warm_up + (rounds if name == "gpt2" else 1 if options.toy else job.steps - job.warm_up)
        job = with_inputs(options, replace(job, steps=steps, flags=f"{job.flags} {options.flags}"), folder)
        cases = [replace(job, side=side, out=str(folder / side)) for side in sides]
        results = interleaved(options, cases, rounds) if name == "gpt2" else in_turns(cases, rounds, once)
        rows = []
        for side, runs in zip(sides, results, strict=True):
            rows.append([side, *(f"{median(each[key] for each in runs):,.2f}" for key in ("speed", "peak"))])
            if side != sides[0]:  # TRL logs only its first loss in fine-tuning, and the other peers log none.
                known = runs[0]["losses"]
                gap = f"{apart(results[0][0]['losses'][: len(known)], known):.0e}" if known else ""
                rows[-1] += [*ratios(results[0], runs), gap]
        unit = "pairs a CPU second" if job.dpo else "targets/s"
        table([name, unit, "peak MiB", "first's speed / this", "first's memory / this", "losses apart"], rows)
        shutil.rmtree(folder)


def weights(folder: Path) -> torch.Tensor:
    named = {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}
    return torch.cat([named[name].flatten() for name in sorted(named)])


def against_release(options: Options) -> None:
    """Give both checkouts the same command. The status is 1 if any result differs by more than rounding."""
    work, launchers, rows = options.work, [ROOT / "launch.py", options.other("launch.py")], []
    sizes = inputs.TOY_LLAMA | ({} if options.toy else {"hidden_size": 512, "intermediate_size": 2048, "head_dim": 256})
    config = transformers.AutoConfig.for_model("llama", vocab_size=2000, **sizes)
    model, text = inputs.random_model(work / "model", config, inputs.demo_tokenizer(2000)), inputs.ascii_demo()
    (work / "text.txt").write_text(text)
    chats = inputs.chats_cut_from(text, 256, 128)
    turns = [chat["messages"] for chat in chats]
    pairs = [{"prompt": a[:1], "chosen": a[1:], "rejected": b[1:]} for a, b in zip(turns, turns[1:], strict=False)]
    files = {"CHATS": inputs.write_lines(work / "chats.jsonl", chats)}
    files["PAIRS"] = inputs.write_lines(work / "pairs.jsonl", pairs)
    shared = words("--model", model, "--data", work / "text.txt", "--seq-len 256 --lr 1e-3 --shares equal --samples 0")
    shared += words("--max-steps", 4 if options.toy else 12, "--val-fraction 0.02 --overwrite --out", work / "out")
    for name, own in options.pick(RELEASE).items():
        flags = [*shared, *(str(files.get(word, word)) for word in words(own, options.flags))]

        def once(launcher: Path, flags: list[str] = flags) -> Result:
            shutil.rmtree(work / "out", ignore_errors=True)
            cache = f"HOMETRAIN_CACHE={work / f'cache-{launchers.index(launcher)}'}"  # Each makes its own tokens.
            run(["env", cache, *python(launcher), *flags])
            found = measured(work / "out", 1)
            found["losses"] += [row["val_loss"] for row in metrics(work / "out", "val_loss")]
            return found | {"weights": weights(work / "out" / "model")}

        now, then = in_turns(launchers, options.repeats(3), once)
        gaps = [apart(now[0][key], then[0][key]) for key in ("losses", "weights")]
        verdict = "bit for bit" if not any(gaps) else "to rounding" if max(gaps) <= ROUNDING else "DIFFERENT"
        rows.append([name, *ratios(now, then), *(f"{gap:.0e}" for gap in gaps), verdict])
        print(*rows[-1], file=sys.stderr, flush=True)
    table(["case", "our speed / its", "our memory / its", "losses apart", "weights apart", "result"], rows)
    if any(row[-1] == "DIFFERENT" for row in rows):
        sys.exit(1)


def repetition(steps: list[list[inputs.Row]]) -> float:
    """Divide these steps' input tokens by their distinct ones: a prefix that a step's rows share counts once."""
    whole = shared = 0
    for step in steps:
        rows: list[Any] = sorted(row["input_ids"][:-1] for row in step)
        whole += sum(map(len, rows))
        shared += sum(len(os.path.commonprefix(pair)) for pair in zip(rows, rows[1:], strict=False))
    return whole / (whole - shared)


def prefixes(options: Options) -> None:
    def with_categories() -> Path:
        queries = inputs.banking(options)[:: 50 if options.toy else 1]
        system = "Answer with one of these categories: " + ", ".join(sorted({category for _, category in queries}))
        return inputs.write_lines(options.work / "banking.jsonl", [inputs.chat(*query, system) for query in queries])

    files = {"alpaca": "alpaca_en_demo.json", "sharegpt": "dummy_conversation.json", "banking": ""}
    scripts, steps, lines = [options.other(TRAIN.name), TRAIN], options.repeats(2), []
    model = inputs.model(options, inputs.SMOL)
    for name, file in options.pick(files).items():
        data = options.file(file) if file else with_categories()
        rows = inputs.chat_rows(data, transformers.AutoTokenizer.from_pretrained(model), Case.seq_len)
        usual = repetition(our_steps(rows, 8))
        # So few steps stand for the file only if they share as much as it does.
        seed = next(n for n in count() if abs(repetition(our_steps(rows, 8, n)[1 : steps + 1]) / usual - 1) < 0.01)
        flags = f"--batch-size 8 --max-steps {steps + 1} --seed {seed} --seq-len {Case.seq_len} --val-fraction 0"
        shared = "--model", model, "--data", data, flags, "--device cpu --timeout 3600", NO_SAVES, options.flags
        with ExitStack() as stack:
            outs = {options.work / f"{name}-{number}": script for number, script in enumerate(scripts)}
            runs = [
                stack.enter_context(Suspended(torchrun(1, outs[out], *shared, "--out", out), out, 1)) for out in outs
            ]
            then, now = map(sum, zip(*(one_step_each(runs) for _ in range(steps)), strict=True))
        lines.append([name, f"{usual:.2f}", f"{then / now:.2f}"])
    table(["data", "tokens over distinct tokens", "speed-up"], lines)


def balance(options: Options) -> None:
    """Pin two ranks to a core each, and slow the second down."""
    cores, rows = [str(core) for core in sorted(os.sched_getaffinity(0))[:2]], []
    pin = ["bash", "-c", 'cores=($0); exec taskset -c "${cores[$LOCAL_RANK]}" "$@"', " ".join(cores)]
    # Linux may share a core by session, so each busy loop has its own.
    spin = "import os, time\nos.setsid()\nend = time.time() + 900\nwhile time.time() < end: pass"

    def start(stack: ExitStack, name: str, shares: str) -> Suspended:
        out, flags = options.work / f"{name}-{shares}", f"{SMALL} {BALANCED[name][0]} --shares {shares} {NO_SAVES}"
        script = python(TRAIN, flags, "--seq-len 16" * options.toy, options.flags, "--out", out)
        return stack.enter_context(Suspended([*torchrun(2, "--no-python"), *pin, *script], out))

    def slow_down(stack: ExitStack) -> None:
        for _ in range(2):
            stack.enter_context(Background(["taskset", "-c", cores[1], *python("-c"), spin], Path(os.devnull)))

    for name, (_, turn, rounds) in options.pick(BALANCED).items():
        with ExitStack() as stack:
            if name == "pipeline":  # It is cut once, at start-up.
                slow_down(stack)
            auto, equal = start(stack, name, "auto"), start(stack, name, "equal")
            if name == "ddp":  # Its shares follow a change in the middle of the run.
                slow_down(stack)
                auto.turn(12)
            speeds = [(auto.turn(turn), equal.turn(2)) for _ in range(options.repeats(rounds))]
        rows.append([name, ratio(*zip(*speeds, strict=True))])
    table(["case", "speed with --shares auto / equal"], rows)
