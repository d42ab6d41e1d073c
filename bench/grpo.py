"""Learning from rewards: what a model learns, the speed beside TRL's GRPOTrainer, and the gain from a second PC."""

import json
import random
import shutil
import socket
import time
import urllib.request
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import mean

import inputs
import netns
import speed
from between_pcs import invite_and_join, start_on
from common import (
    EXAMPLE_REWARDS,
    NO_SAVES,
    ROOT,
    Background,
    Case,
    Options,
    Suspended,
    metrics,
    one_step_each,
    python,
    ratio,
    run,
    summary,
    table,
)
from inputs import SMOL, write_lines
from quality import answers, one_run_a_core

from objectives.built_in_rewards import BUILT_IN

NAMES = ["Ann", "Ben", "Cleo", "Dan", "Eve", "Finn", "Gus", "Hana", "Ivo", "Jo"]
CITIES, THINGS = ["Oslo", "Lima", "Pune", "Leeds", "Kyoto", "Cairo"], ["cups", "pens", "hats", "books", "eggs", "lamps"]
TRAINED, TESTED, REPLY_TOKENS = 200, 50, 48
# hometrain has malloc do this too. Without it, TRL spends half of its time on page faults.
KEEPS_FREED_MEMORY = "GLIBC_TUNABLES=glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=17179869184"
Task = Callable[[random.Random], tuple[str, object]]


def person(draw: random.Random) -> tuple[str, object]:
    name, age, city = draw.choice(NAMES), draw.randrange(18, 80), draw.choice(CITIES)
    prompt = f"{name} is {age} and lives in {city}. Give the name, age and city in JSON."
    return prompt, {"name": name, "age": age, "city": city}


def count(draw: random.Random) -> tuple[str, object]:
    name, things, count, year = (
        draw.choice(NAMES),
        draw.choice(THINGS),
        draw.randrange(2, 60),
        draw.randrange(1950, 2024),
    )
    bought = f"{name} bought {count} {things} for ${draw.randrange(61, 99)} in {year}."
    return f"{bought} Say how many {things} in one sentence.", count


def write_task(path: Path, task: Task) -> dict[str, str]:
    """Write the training prompts, and return others with their answers."""
    draw = random.Random(0)
    every = list(dict(task(draw) for _ in range(2 * (TRAINED + TESTED))).items())
    write_lines(path, [{"prompt": [{"role": "user", "content": q}], "answer": a} for q, a in every[:TRAINED]])
    return {prompt: json.dumps(answer) for prompt, answer in every[TRAINED : TRAINED + TESTED]}


def in_ollama(run_folder: Path, prompts: list[str]) -> list[str]:
    run(python(ROOT / "to_gguf.py", run_folder))
    with socket.create_server(("127.0.0.1", 0)) as free:
        host = f"127.0.0.1:{free.getsockname()[1]}"
    home = run_folder.with_name(f"{run_folder.name}-ollama")
    env = {"HOME": str(home), "OLLAMA_MODELS": str(home), "OLLAMA_HOST": host, "OLLAMA_NO_CLOUD": "1"}

    def ask(prompt: str) -> str:
        options = {"temperature": 0, "num_thread": 1, "num_predict": 64}
        body = {"model": "tuned", "stream": False, "options": options, "prompt": prompt}
        with urllib.request.urlopen(f"http://{host}/api/generate", json.dumps(body).encode()) as reply:
            return str(json.load(reply)["response"])

    with Background(["ollama", "serve"], home.with_suffix(".log"), env):
        time.sleep(3)
        create = ["ollama", "create", "tuned", "-f", str(next(run_folder.rglob("Modelfile")))]
        Background(create, home.with_suffix(".made"), env).finish()
        return list(map(ask, prompts))


def learning(options: Options) -> None:
    """An answer is right if its reward is 1. The first seed's model is asked in Ollama too, if that is installed."""
    base, seeds = inputs.model(options, SMOL), range(options.seed, options.seed + options.repeats(3))
    tasks = options.pick({"json": person, "number": count})
    tests = {name: write_task(options.work / f"{name}.jsonl", task) for name, task in tasks.items()}

    def right(reward: str, said: list[str]) -> str:
        pairs = zip(said, tests[reward].values(), strict=True)
        return f"{mean(BUILT_IN[reward](reply, answer) == 1 for reply, answer in pairs):.0%}"

    def row(reward: str, seed: int) -> list[object]:
        flags = f"--lora 16 --reward {reward} --reply-tokens {REPLY_TOKENS} --seed {seed}"
        out = options.train(f"{reward}-{seed}", "--model", base, "--data", options.work / f"{reward}.jsonl", flags)
        prompts, knew = list(tests[reward]), summary(out).get("general_knowledge", {})
        cells = [reward, seed, summary(out)["steps"], right(reward, answers(out / "model", prompts))]
        has_ollama = seed == seeds[0] and shutil.which("ollama") and not options.toy
        cells += [
            f"{knew.get('after')} of {knew.get('before')}",
            right(reward, in_ollama(out, prompts)) if has_ollama else "",
        ]
        print(*cells, flush=True)
        return cells

    with one_run_a_core() as cores:
        rows = [cores.submit(row, reward, seed) for seed in seeds for reward in tasks]
    before = [[reward, "the base", 0, right(reward, answers(base, list(tests[reward])))] for reward in tasks]
    table(["reward", "seed", "steps", "right", "still knows", "in Ollama"], before + [each.result() for each in rows])


def against_trl(options: Options) -> None:
    """Both sides have the same prompts in a step. They take turns of a second, and a round is one step of each."""
    write_task(data := options.work / "prompts.jsonl", count)
    steps = 1 + options.repeats(14)
    job = Case(
        model=str(inputs.model(options, SMOL)), data=str(data), micro=16, accumulate=4, steps=steps + 1, lora=True
    )
    job = replace(job, reward=f"{EXAMPLE_REWARDS}:reward", reply_tokens=REPLY_TOKENS, warm_up=1, flags=options.flags)
    cases = [replace(job, side=side, out=str(options.work / side)) for side in ("hometrain", "trl")]
    ours, theirs = (speed.command(options, case) for case in cases)
    with ExitStack() as stack:
        commands = zip((ours, ["env", KEEPS_FREED_MEMORY, *theirs]), cases, strict=True)
        runs = [stack.enter_context(Suspended(command, Path(case.out), 1)) for command, case in commands]
        seconds = list(zip(*(one_step_each(runs) for _ in range(steps - 1)), strict=True))
        for each in runs:
            each.finish()
    peaks, rows = [speed.result(case)["peak"] for case in cases], []
    for case, own, peak in zip(cases, seconds, peaks, strict=True):
        rewards = [row["reward"] for row in metrics(Path(case.out))]
        by_four = ", ".join(f"{mean(rewards[at : at + 4]):.2f}" for at in range(0, len(rewards) - 3, 4))
        rows.append([case.side, f"{mean(own):.2f}", f"{peak:,.0f}", by_four])
    table(["side", "seconds a step", "peak MiB", "the reward, four steps at a time"], rows)
    print(f"\nsteps a second: {ratio(seconds[1], seconds[0])} times; memory: {peaks[0] / peaks[1]:.2f} times")


def on_two_pcs(options: Options) -> None:
    write_task(data := options.work / "prompts.jsonl", count)
    one, two = options.work / "one", options.work / "two"
    flags = (
        f"--model {SMOL} --lora 16 --reward number --reply-tokens {4 if options.toy else REPLY_TOKENS} --max-steps 5"
    )
    flags += f" --val-fraction 0 --samples 0 --skip-merge {NO_SAVES} {options.flags}"
    options.train("fetch", flags, "--data", data, "--reply-tokens 1 --stop-after 1")  # a namespace cannot reach the Hub
    with netns.two_pcs() as cable, ExitStack() as stack:
        cable.shape("100mbit")
        start_on(cable, stack, 0, one, flags, "--data", data).finish()
        for pc in invite_and_join(cable, stack, two, flags, "--data", data):
            pc.finish()
    alone, together = ([row["tokens_per_s"] for row in metrics(out)[1:]] for out in (one, two))
    same = [row["reward"] for row in metrics(one)] == [row["reward"] for row in metrics(two)]
    table(["two PCs against one", "the same rewards"], [[ratio(together, alone), same]])
