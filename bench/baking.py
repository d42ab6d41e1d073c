"""--teacher self: whether a model obeys a system prompt that it no longer sees."""

import json
import random
import re
from collections.abc import Callable
from pathlib import Path

import inputs
from common import Options, read_json, summary, table
from inputs import SMOL
from quality import WRITER, answers, one_run_a_core

TRAINED, TESTED = 100, 40
# Each has a system prompt, and the rule that tells whether an answer obeys it.
RULES: dict[str, tuple[str, Callable[[str], object]]] = {
    "pirate": (
        "You are a pirate. Always talk like a pirate, and begin every answer with 'Arr, matey!'",
        lambda answer: re.search(r"\b(arr+|matey|ahoy|ye|aye)\b", answer.lower()),
    ),
    "list": (
        "Always answer as a numbered list. Begin your answer with '1.'",
        lambda answer: re.search(r"(?m)^1\.", answer),
    ),
}


def baking(options: Options) -> None:
    """The prompts are Alpaca's short instructions, without their answers."""
    records = read_json(options.file("alpaca_en_demo.json"))
    short = {row["instruction"] for row in records if not row["input"] and re.fullmatch(".{,80}", row["instruction"])}
    prompts = random.Random(0).sample(sorted(short), 12 if options.toy else TRAINED + TESTED)
    tests, data = prompts[: len(prompts) * TESTED // (TRAINED + TESTED)], options.work / "prompts.jsonl"
    data.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts[len(tests) :]))
    base = inputs.model(options, WRITER if options.sides == ["360M"] else SMOL)

    def row(name: str, system: str, obeys: Callable[[str], object]) -> list[object]:
        def obeyed(model: Path, *flags: str) -> int:
            return sum(bool(obeys(answer)) for answer in answers(model, tests, *flags))

        (file := options.work / f"{name}.txt").write_text(system)
        flags = "--lora 16 --reply-tokens 48 --teacher self --teacher-system", file
        out = options.train(name, "--model", base, "--data", data, *flags)
        return [name, summary(out)["steps"], obeyed(base), obeyed(base, "--system", system), obeyed(out / "model")]

    with one_run_a_core() as cores:
        rows = [cores.submit(row, name, *rule) for name, rule in options.pick(RULES).items()]
    header = ["prompt", "steps", f"obeyed, of {len(tests)}: the base", "with the prompt", "baked in"]
    table(header, [each.result() for each in rows])
