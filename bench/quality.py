"""What models learn: from scratch, under --lean, and from chats, notes and books."""

import json
import os
import random
import re
import socket
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from itertools import product
from pathlib import Path
from statistics import mean
from typing import Any
from unittest import mock

import inputs
import tokenizers
import torch
import transformers
from common import (
    ENV,
    RECIPE,
    ROOT,
    TRAIN,
    Background,
    Options,
    metrics,
    python,
    read_json,
    read_lines,
    run,
    summary,
    table,
    words,
)
from inputs import SMOL, chat, write_lines
from safetensors.numpy import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from transformers import AutoTokenizer

WRITER = "HuggingFaceTB/SmolLM2-360M-Instruct"
QUIET = "--eval-every 1000000 --samples 0 --device cpu"
SIZED = "--from-scratch --size 810112 --tokenizer char --seq-len 64 --val-fraction 0.1"
SCRATCH = {"recipe": RECIPE, "size": f"{SIZED} --epochs 1.528", "tenth": f"{SIZED} --epochs 0.152"}
TEXTS = {"tinyshakespeare.txt": "utf-8", "botchan_sjis.txt": "cp932"}
PRODUCTS = {"mm", "addmm", "addmm_", "bmm"} | {
    f"_scaled_dot_product_flash_attention_for_cpu{s}" for s in ("", "_backward")
}
NAMES = [start + end for start in ("Bram", "Quil", "Zor", "Fen", "Tav") for end in ("wick", "ora", "dane", "ix", "ulo")]
# For each kind of fact: its values, the sentence of the notes, the ideal chats' questions, and the test's question.
KINDS = [
    (
        "Lisbon Oslo Nairobi Lima Osaka Perth Quebec Naples Cairo Dublin Hanoi Denver",
        "{} lives in {}.",
        "Where does {} live?|What is {}'s home town?|Which city is {} in?|Tell me where {} lives.|{} lives where?",
        "In what city can I find {}?",
    ),
    (
        "baker pilot dentist plumber tailor florist judge sailor chemist farmer barber nurse",
        "{} works as a {}.",
        "What is {}'s job?|What does {} work as?|What is the profession of {}?|Tell me {}'s work.|{} has which job?",
        "What does {} do for a living?",
    ),
    (
        "ferret parrot tortoise rabbit goat hamster lizard pony canary goldfish hedgehog duck",
        "{} keeps a pet {}.",
        "What pet does {} keep?|What is {}'s pet?|Which animal does {} own?|Tell me about {}'s pet.|{} has which pet?",
        "What kind of animal does {} look after?",
    ),
    (
        "cello flute banjo harp oboe trumpet violin piano accordion clarinet tuba guitar",
        "{} plays the {}.",
        "What does {} play?|What is {}'s instrument?|Which instrument does {} play?|Name what {} plays.|{} plays what?",
        "On what instrument does {} make music?",
    ),
]
FACTS = [(name, kind, random.Random(name + kind[1]).choice(kind[0].split())) for name in NAMES for kind in KINDS]
# The model's own template adds a system prompt that is longer than most of Banking77's queries.
BARE_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def one_run_a_core() -> ThreadPoolExecutor:
    ENV["OMP_NUM_THREADS"] = "1"
    return ThreadPoolExecutor(len(os.sched_getaffinity(0)))


def scratch(options: Options) -> None:
    data, seeds, rows = options.file("tinyshakespeare.txt"), range(options.repeats(3)), []
    with one_run_a_core() as cores:
        runs = {
            name: [cores.submit(options.train, f"{name}-{n}", "--data", data, flags, QUIET, "--seed", n) for n in seeds]
            for name, flags in options.pick(SCRATCH).items()
        }
    for name, each in runs.items():
        losses, out = [summary(seed.result())["val_loss"] for seed in each], each[0].result()
        size = sum(array.size for array in load_file(out / "model" / "model.safetensors").values())
        by_seed = ", ".join(f"{loss:.3f}" for loss in losses)
        rows.append([name, f"{size:,}", f"{summary(out)['tokens']:,}", f"{mean(losses):.3f}", by_seed])
    table(["run", "parameters", "tokens", "validation loss", "by seed"], rows)


def size_rules(options: Options) -> None:
    """Score each run on its text's last tenth in nats a character, so that tokenizers compare."""

    def row(size: str, file: str) -> list[str]:
        text = options.file(file).read_text(encoding=TEXTS[file])[:120_000]
        name, cut = f"{size}-{Path(file).stem}", len(text) * 9 // 10
        train, val = (options.work / f"{name}-{part}.txt" for part in ("train", "val"))
        train.write_text(text[:cut], encoding="utf-8")
        val.write_text(text[cut:], encoding="utf-8")

        def loss(flags: str) -> float:
            out = options.train(name, "--data", train, "--val-data", val, QUIET, "--from-scratch --size", size, flags)
            tokens = tokenizers.Tokenizer.from_file(str(out / "model" / "tokenizer.json")).encode(text[cut:])
            return float(summary(out)["val_loss"] * len(tokens) / len(text[cut:]))

        own, chosen = loss(""), summary(options.work / name)["settings"]
        lr, batch, other = chosen["lr"], chosen["batch_size"], "bpe:1024" if chosen["tokenizer"] == "char" else "char"
        cells = [file, size, "{layers} x {width}, {tokenizer}".format(**chosen), f"{own:.3f}"]
        batches = f"--batch-size {2 * batch}", f"--batch-size {max(1, batch // 2)}"
        for flags in (f"--lr {2 * lr}", f"--lr {lr / 2}", *batches, f"--tokenizer {other}"):
            try:
                cells.append(f"{loss(flags) - own:+.3f}")
            except SystemExit as failure:
                if "leaves no room" not in str(failure):  # A small model has none for thousands of letters.
                    raise
                cells.append("too large")
        return cells

    with one_run_a_core() as cores:
        sizes = options.pick(dict.fromkeys(["100K", "400K", "1.6M"]))
        rows = [cores.submit(row, size, file) for size, file in product(sizes, TEXTS)]
    header = ["text", "size", "chosen", "loss", "lr x 2", "lr / 2", "batch x 2", "batch / 2", "other tokenizer"]
    table(header, [each.result() for each in rows])


class WideProducts(TorchDispatchMode):
    """Multiply bf16 in fp32 and round the result, as a card's tensor cores do. Most CPUs are very slow at bf16."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, options = function.overloadpacket.__name__, dict(kwargs or {})
        if name not in PRODUCTS or args[0].dtype != torch.bfloat16:
            return function(*args, **options)
        out = options.pop("out", args[0] if name.endswith("_") else None)
        wide, options = tree_map_only(torch.Tensor, torch.Tensor.float, (args, options))
        result = function.overloadpacket(*wide, **options)
        if name.endswith("for_cpu"):
            return result[0].bfloat16(), result[1]  # The softmax's normalizer stays in fp32.
        return tree_map_only(torch.Tensor, torch.Tensor.bfloat16, result) if out is None else out.copy_(result)


def lean(options: Options) -> None:
    import train_ddp

    nearest = mock.patch("optimizers.lean.stochastic_round", lambda exact, noise: exact.bfloat16())
    jobs = {"recipe": RECIPE, "tuning": "--seq-len 128 --batch-size 4 --max-steps 20 --val-fraction 0.01 --device cpu"}
    data, out, rows = options.file("tinyshakespeare.txt"), options.work / "out", []
    for job, flags in options.pick(jobs).items():
        model = ("--model", inputs.model(options, SMOL.removesuffix("-Instruct"))) if job == "tuning" else ()
        shared = words("--data", data, *model, flags, "--eval-every 2000 --samples 0 --overwrite --out", out)
        shared += words("--max-steps 2 --warmup-steps 0 --val-fraction 0.001" if options.toy else "", options.flags)
        losses = []
        for way in ("AdamW", "--lean", "rounded to nearest")[: 3 if job == "tuning" else 2]:
            is_lean = way != "AdamW"
            with WideProducts() if is_lean else nullcontext(), nearest if "nearest" in way else nullcontext():
                train_ddp.main(shared + ["--lean"] * is_lean)
            losses.append(summary(out)["val_loss"])
            rows.append([job, way, f"{losses[-1]:.4f}", f"{losses[-1] / losses[0] - 1:+.2%}"])
    table(["job", "optimizer", "validation loss", "against AdamW"], rows)


def answers(model: Path, prompts: list[str], *flags: str) -> list[str]:
    """Ask a model, which answers greedily."""
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "prompts.txt")).write_text("\n".join(prompts), encoding="utf-8")
        said = run(
            [*python(ROOT / "generate.py", model, "--temperature 0 --max-new-tokens 64 --prompts", file), *flags]
        )
    return [json.loads(line)["answer"].strip() for line in said.splitlines() if line.startswith("{")]


def classify(options: Options) -> None:
    work, chats, held = options.work, [chat(*query) for query in inputs.banking(options)], 4 if options.toy else 100
    random.Random(0).shuffle(chats)
    test, data = write_lines(work / "test.jsonl", chats[:held]), write_lines(work / "train.jsonl", chats[held:])
    (work / "template.jinja").write_text(BARE_TEMPLATE)
    flags = "--lora 16 --val-fraction 0 --max-steps 300 --chat-template", work / "template.jinja"
    out = options.train("run", "--model", inputs.model(options, SMOL), "--data", data, *flags)
    run(python(TRAIN, "--eval-only --samples all --val-data", test, "--out", out))
    keys = "prompts", "exact_matches", "base_exact_matches"
    table(keys, [[read_lines(out / "scores.jsonl")[-1][key] for key in keys]])


def ideal_chats(out: Path) -> None:
    asked = [([q.format(n) for q in kind[2].split("|")], kind[1].format(n, value)) for n, kind, value in FACTS]
    write_lines(out, [chat(question, answer) for questions, answer in asked for question in questions[:-1]])
    write_lines(out.with_suffix(".test.jsonl"), [chat(questions[-1], answer) for questions, answer in asked])


def written_chats(options: Options, notes: Path, out: Path) -> None:
    """Have a real model write them in llama-server, at toy size too, since none of a random model's would be kept."""
    writer = inputs.copy_model(Path(WRITER), options.work / "writer", AutoTokenizer.from_pretrained(WRITER))
    run(python(ROOT / "to_gguf.py", writer))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = words("llama-server -m", next(writer.rglob("*.gguf")), f"--port {port} --threads 1 -c 8192 -np 1")
    with Background(command, options.work / "server.log"):
        time.sleep(5)  # By then it listens, and make_chats.py waits for the model to load.
        flags = f"--server 127.0.0.1:{port} --model writer --questions {len(KINDS)} --out"
        print(run(python(ROOT / "make_chats.py", notes, flags, out)), flush=True)


def write_notes(folder: Path, names: list[str]) -> Path:
    folder.mkdir()
    for name in names:
        sentences = [kind[1].format(name, value) for who, kind, value in FACTS if who == name]
        (folder / f"{name}.md").write_text(" ".join(sentences) + "\n")
    return folder


def facts_known(model: Path, asked: list[Any]) -> int:
    """Ask in words that no training file has. A right answer names no other value of the same kind."""
    right, said = 0, answers(model, [kind[3].format(name) for name, kind, _ in asked])
    for answer, (_, kind, value) in zip(said, asked, strict=True):
        right += set(re.findall(r"\w+", answer.lower())) & set(kind[0].lower().split()) == {value.lower()}
    return right


def facts(options: Options) -> None:
    names, base, rows = NAMES[:5] if options.toy else NAMES, inputs.model(options, SMOL), []
    notes, asked = write_notes(options.work / "documents", names), [fact for fact in FACTS if fact[0] in names]
    for way in options.pick(dict.fromkeys(["base", "notes", "ideal", "written", "self"])):
        model, steps, chats = base, 0, options.work / ("ideal.jsonl" if way == "ideal" else "written.jsonl")
        # A held-out part of the notes could not be learnt, so with notes alone the length is given.
        flags: tuple[object, ...] = (notes, "--seq-len 32 --val-fraction 0 --epochs 40")
        if way in ("ideal", "written", "self"):
            if not chats.exists():
                ideal_chats(chats) if way == "ideal" else written_chats(options, notes, chats)
            data = (chats, "--teacher self --reply-tokens 48") if way == "self" else (notes, chats)
            flags = *data, "--val-data", chats.with_suffix(".test.jsonl"), "--epochs auto"
        if way != "base":
            out = options.train(way, "--model", base, "--lora 16 --samples 0 --data", *flags)
            model, steps = out / "model", summary(out)["steps"]
        rows.append([way, steps, facts_known(model, asked)])
    table(["taught by", "steps", f"right answers of {len(asked)}"], rows)


def mixing(options: Options) -> None:
    """Train both runs on the same rows of the book. The other chats are of a kind that neither trains on."""
    others = write_lines(options.work / "others.jsonl", read_json(options.file("dummy_conversation.json"))[::20])
    base, scores, rows = inputs.model(options, SMOL), options.work / "scores", list[list[Any]]()
    chats, tokenizer = read_json(options.file("alpaca_en_demo.json")), transformers.AutoTokenizer.from_pretrained(base)
    short = inputs.write_chats(options.work / "alpaca.jsonl", chats, tokenizer, 256)
    data = "--data", options.file("botchan_sjis.txt"), short

    def on_others(model: Path) -> float:
        run(python(TRAIN, "--eval-only --seq-len 256 --model", model, "--val-data", others, "--out", scores))
        return float(read_lines(scores / "scores.jsonl")[-1]["loss"])

    for name, weights, steps in (("alone", "1 0", 72), ("mixed", "3 1", 96)):
        flags = f"--data-weights {weights} --max-steps {steps} --lr 3e-4 --clean aozora --seq-len 256 --batch-size 4"
        out = options.train(name, "--model", base, *data, flags, "--val-fraction 0.02")
        first, *_, last = ([row[f"val_loss_source_{n}"] for n in (1, 2)] for row in metrics(out, "val_loss"))
        rows += [] if rows else [["before", *first, on_others(base)]]
        rows.append([name, *last, on_others(out / "model")])
    table(["", "Japanese", "chats", "other chats"], [[name, *(f"{x:.3f}" for x in losses)] for name, *losses in rows])
