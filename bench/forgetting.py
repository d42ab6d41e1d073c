"""What a default run forgets and learns, beside the same run with --keep 0."""

import json
import random
import time
from collections.abc import Callable
from itertools import product
from pathlib import Path
from statistics import mean, median

import inputs
import personas
from common import Options, summary, table
from inputs import SMOL, chat, write_lines
from quality import FACTS, NAMES, WRITER, answers, facts_known, one_run_a_core, write_notes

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


def forgetting(options: Options) -> None:
    """The knowledge is the run's own check, whose questions are neither rehearsed nor were used to choose --keep."""

    def measure(name: str, flags: tuple[object, ...], test: Test) -> tuple[float, float, float, float]:
        started, out = time.monotonic(), options.train(name, *flags)
        seconds, knew = time.monotonic() - started, summary(out).get("general_knowledge", {})
        return knew.get("before", 0), knew.get("after", 0), test(out / "model"), seconds

    models, runs, rows = {"135M": SMOL, "360M": WRITER}, {}, []
    tasks = options.pick({"persona": persona, "extractor": extractor, "notes": notes})
    seeds = range(options.seed, options.seed + options.repeats(3))
    with one_run_a_core() as cores:
        for task, (data, test) in {task: make(options) for task, make in tasks.items()}.items():
            for size in options.sides or ["135M"]:
                flags = "--model", inputs.model(options, models[size]), "--lora 16 --data", *data, "--seed"
                runs[task, size] = [
                    cores.submit(measure, f"{task}-{size}-{seed}-{len(way)}", (*flags, seed, way), test)
                    for seed, way in product(seeds, ("", "--keep 0"))
                ]
    for case, started in runs.items():
        before, knew, learnt, seconds = zip(*(each.result() for each in started), strict=True)
        slower = median(ours / theirs for ours, theirs in zip(seconds[::2], seconds[1::2], strict=True))
        cells = [", ".join(map(str, knew[way::2])) for way in (0, 1)]
        cells += [f"{mean(learnt[way::2]):.0%}" for way in (0, 1)]
        rows.append([*case, before[0], *cells, f"{slower:.2f}"])
    table(["data", "model", "knew before", "after", "with --keep 0", "learnt", "with --keep 0", "time"], rows)
