"""What a default run forgets and learns, beside the same run with --keep 0."""

import json
import os
import random
import shutil
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from itertools import product
from pathlib import Path
from statistics import mean, median
from typing import Any

import inputs
import personas
from common import Background, Options, summary, table
from grpo import in_ollama
from inputs import SMOL, chat, write_lines
from quality import FACTS, NAMES, WRITER, answers, facts_known, one_run_a_core, write_notes

from run_files.knowledge import QUESTIONS, is_right

Test = Callable[[Path], float]  # the share of what was taught that a model gets right


def persona(options: Options) -> tuple[tuple[object, ...], Test]:
    name, habit, prompts = personas.PERSONAS["keeper"]

    def test(model: Path) -> float:
        said = answers(model, prompts.split("|"))
        return mean([*(name in each for each in said[:10]), *(each.endswith(habit) for each in said)])

    return (write_lines(options.work / "keeper.jsonl", personas.chats_of("keeper")),), test


def extractor(options: Options) -> tuple[tuple[object, ...], Test]:
    names, items, cities = NAMES, ["socks", "plates", "lamps", "pens", "chairs"], ["Leeds", "Oslo", "Lima", "Pune"]
    orders = random.Random(0).sample(list(product(names, items, range(1, 30), cities)), 240)
    asked = [f"{name} ordered {qty} {item} to {city}." for name, item, qty, city in orders]
    replies = [json.dumps(dict(zip(("name", "item", "qty", "city"), order, strict=True))) for order in orders]

    def test(model: Path) -> float:
        return mean(map(str.__eq__, answers(model, asked[200:]), replies[200:]))

    return (write_lines(options.work / "orders.jsonl", list(map(chat, asked[:200], replies))),), test


def notes(options: Options) -> tuple[tuple[object, ...], Test]:
    flags = write_notes(options.work / "notes", NAMES), "--seq-len 32 --val-fraction 0 --epochs 40"
    return flags, lambda model: facts_known(model, FACTS) / len(FACTS)


def cpu_seconds(command: list[str], log: Path) -> float:
    """A run has one thread, so this is its time on an idle PC, whatever else is running."""
    with Background(command, log) as child:
        _, status, usage = os.wait4(child.process.pid, 0)
        if status:
            child.fail()
    return usage.ru_utime + usage.ru_stime


def in_each_export(out: Path) -> list[int | str]:
    """How many of the check's questions the run's files answer, outside the run."""
    ways = [partial(answers, out / "model"), partial(answers, out / "adapter"), partial(in_ollama, out)]
    at_hand = [True, (out / "adapter").exists(), shutil.which("ollama")]
    return [
        sum(map(is_right, QUESTIONS.values(), ask(list(QUESTIONS)))) if has else ""
        for ask, has in zip(ways, at_hand, strict=True)
    ]


def forgetting(options: Options) -> None:
    """The knowledge is the run's own check, whose questions are never rehearsed."""

    def measure(name: str, flags: tuple[object, ...], test: Test, exports: bool) -> dict[str, Any]:
        out, seconds = options.work / name, cpu_seconds(options.command(name, *flags), options.work / f"{name}.log")
        found = {"seconds": round(seconds), **summary(out).get("general_knowledge", {})}
        found |= {"learnt": test(out / "model"), "exports": in_each_export(out) if exports else []}
        print(name, found, flush=True)
        return found

    models, rows = {"135M": SMOL, "360M": WRITER}, []
    runs: dict[tuple[str, str], list[Future[dict[str, Any]]]] = {}
    tasks = options.pick({"persona": persona, "extractor": extractor, "notes": notes, "full": persona})
    seeds = range(options.seed, options.seed + options.repeats(3))
    with one_run_a_core() as cores:
        for task, (data, test) in {task: make(options) for task, make in tasks.items()}.items():
            for size in options.sides or ["135M"]:
                flags = "--model", inputs.model(options, models[size]), "--lora 16" * (task != "full"), "--data", *data
                started = runs.setdefault((task, size), [])
                for seed, way in product(seeds, ("", "--keep 0")):
                    exports = task == "persona" and not (started or options.toy)
                    name = f"{task}-{size}-{seed}{'-off' * bool(way)}"
                    started.append(cores.submit(measure, name, (*flags, "--seed", seed, way), test, exports))
    for case, started in runs.items():
        ours, off = ([each.result() for each in started[way::2]] for way in (0, 1))
        counts = (ours, "after"), (ours, "lost"), (off, "after")
        cells = [", ".join(str(each.get(key, 0)) for each in side) for side, key in counts]
        cells += [f"{mean(each['learnt'] for each in side):.0%}" for side in (ours, off)]
        slower = median(a["seconds"] / b["seconds"] for a, b in zip(ours, off, strict=True))
        rows.append([*case, ours[0].get("before", 0), *cells, f"{slower:.2f}", ", ".join(map(str, ours[0]["exports"]))])
    header = ["data", "model", "knew before", "after", "lost", "with --keep 0", "learnt", "with --keep 0", "time"]
    table([*header, "model/, adapter/, Ollama"], rows)
