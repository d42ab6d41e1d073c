"""One rank of bench/gpu.py's measurements. It takes the cases in turn, and leaves a file with each one's result."""

import gc
import json
import os
import random
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import large
import peers
import sft
import torch
import transformers
from common import ROOT, metrics, read_json, timed_speed, words
from gpu import JOBS, TRL_SIDES, Case

sys.path.insert(0, str(ROOT))

import config  # noqa: E402
import control  # noqa: E402
import corpus  # noqa: E402
import train_ddp  # noqa: E402
from planning import memory_plan  # noqa: E402
from reading.fields import Chat  # noqa: E402
from reading.sources import DEMO  # noqa: E402
from system import hardware, memory, storage  # noqa: E402
from tokenizing.chat import ChatEncoder  # noqa: E402
from tokenizing.template import SIMPLE_TEMPLATE  # noqa: E402
from tokenizing.tokenizer import from_json, train_tokenizer  # noqa: E402

MODELS: dict[str, dict[str, Any]] = {
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "llama": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_key_value_heads": 8}
    | {"tie_word_embeddings": True},
}
TOY = {"vocab_size": 2000, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TOY_LLAMA = {"intermediate_size": 64, "num_key_value_heads": 1}


def write_inputs(work: Path, device: torch.device, seq_len: int) -> None:
    """Random models, the demo's text, and conversations cut from it in which a fifth is the prompt."""
    text, rng = corpus.demo_text().encode("ascii", "ignore").decode(), random.Random(0)  # ASCII needs no chardet
    tokenizer = from_json(train_tokenizer("bpe:2000", [corpus.Corpus([corpus.Source(DEMO, "demo")])]))
    tokenizer.chat_template = SIMPLE_TEMPLATE
    for family, sizes in MODELS.items():
        if device.type == "cpu":
            sizes = sizes | TOY | (TOY_LLAMA if family == "llama" else {})
        with device:  # a GPU draws a billion numbers at once
            model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **sizes))
        model.bfloat16().save_pretrained(work / family)
        tokenizer.save_pretrained(work / family)
    repeats = 4 if device.type == "cuda" else 1
    (work / "text.txt").write_text(repeats * text, encoding="utf-8")
    ids = repeats * tokenizer.encode(text)
    pieces = [ids[start : start + seq_len] for start in range(0, len(ids) - seq_len, seq_len)]
    chats, rows, encoder = [], [], ChatEncoder(tokenizer, seq_len)
    for _ in range(512):
        start, fifth = rng.randrange(len(text) - 20_000), 4 + min(seq_len // 2, int(rng.expovariate(6 / seq_len)))
        turns = ("user", "Q" + text[start : start + fifth]), ("assistant", "A" + text[start + fifth :][: 4 * fifth])
        chats.append([{"role": role, "content": content} for role, content in turns])
        tokens, is_target, _ = encoder.encode(Chat(chats[-1]))
        rows.append({"input_ids": tokens.tolist(), "labels": (tokens * is_target - 100 * ~is_target).tolist()})
    (work / "chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    by_file = {"text.txt": [{"input_ids": row, "labels": row} for row in pieces], "chats.jsonl": rows}
    storage.write_text(work / "rows.json", json.dumps(by_file))


def ours(ranks: control.Ranks, case: Case, args: Any) -> dict[str, float]:
    flags = words("--model", args.model, "--data", args.data, "--out", args.out, f"--seq-len {args.seq_len}")
    flags += words(f"--batch-size {case['batch']} --max-steps {args.steps} --precision {args.precision}")
    if "cap" in case:  # a card of just that size has a little less free
        flags += words("--memory-gb", min(case["cap"], memory.free_memory(ranks.device) / 2**30))
    else:
        flags += words("--micro-batch-size", case["micro"])
    flags += words("--val-fraction 0", f"--lora {sft.RANK}" if args.lora else "", "--compile" if args.compile else "")
    flags += words("--quantize 4bit" if case.get("qlora") else "")
    flags += words("--activation-checkpointing" if case.get("activation_checkpointing") else "")
    # Steps are what is measured, and a billion parameters take longer to hash and to save than to train.
    unsaved = replace(train_ddp.PLAIN_DDP, state=lambda *_: (), export=lambda *_: None)
    with (
        mock.patch("running.disk_space.check"),
        mock.patch("modeling.architecture.fingerprint", lambda cfg: ""),
        mock.patch("modeling.fingerprint.of", lambda *_: "unread"),
    ):
        train_ddp.train(config.parse(flags), ranks, unsaved)
    summary = read_json(args.out / "summary.json")
    fullest = max(range(ranks.size), key=summary["peak_memory_mb"].__getitem__)
    found = {key: summary[f"{key}_memory_mb"][fullest] for key in ("peak", "planned", "reserved")}
    found["planned"] -= memory_plan.LIBRARIES["cuda"] / 2**20 if ranks.device.type == "cuda" else 0
    found["first_loss"] = metrics(args.out)[0]["loss"]
    return found | {"speed": timed_speed(args.out, args.warm_up), "rows": summary["micro_batch_size"][fullest]}


def theirs(ranks: control.Ranks, case: Case, args: Any) -> dict[str, float]:
    frozen = hardware.DTYPES[args.precision] if args.lora else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=frozen, use_cache=False)
    if args.lora:
        import peft

        lora = peft.LoraConfig(r=sft.RANK, target_modules="all-linear", task_type=peft.TaskType.CAUSAL_LM)
        model = peft.get_peft_model(model, lora)
    meter, rows = peers.Meter(args.out, args.warm_up, args.steps), read_json(args.data.with_name("rows.json"))
    (peers.trainer if case["side"] == "Trainer" else peers.textbook)(args, model, rows[args.data.name], meter)
    every = ranks.peers.gather(meter.report())
    return {"speed": sum(rank["tokens_per_s"] for rank in every), "peak": max(rank["peak_mb"] for rank in every)}


def with_trl(ranks: control.Ranks, case: Case, args: Any) -> dict[str, float]:
    meter, rows = peers.Meter(args.out, args.warm_up, args.steps), read_json(args.data.with_name("rows.json"))
    sft.train(args, sft.adapted_model(args, ranks.device), rows[args.data.name], meter, case["side"] == TRL_SIDES[0])
    found = meter.report()
    return {"speed": found["tokens_per_s"], "peak": found["peak_mb"], "first_loss": found["first_loss"]}


def start_afresh(device: torch.device) -> None:
    torch.compiler.reset()
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(1.0)
        torch.cuda.reset_peak_memory_stats()


def main(work: Path, folder: Path) -> None:
    settings, cases = read_json(folder / "cases.json").values()
    gpu = settings["device"] == "cuda"
    seq_len = settings["seq_len"]
    if not gpu:
        torch.compiler.set_stance(force_backend="eager")  # the graphs are traced, but no C++ is built
    rank = int(os.environ["RANK"])
    line = control.Peers(rank, rank, int(os.environ["WORLD_SIZE"]), 120)
    with control.errors_end_all_ranks(line):
        backend = "gloo" if settings["backend"] == "gloo" else "auto"
        ranks = train_ddp.connect(config.Config(device=settings["device"], backend=backend), line)
        if ranks.rank == 0 and not (work / "rows.json").exists():
            write_inputs(work, ranks.device, seq_len)
        for number, case in enumerate(cases):
            line.gather()
            start_afresh(ranks.device)
            if "row" in case:
                result = large.measure(ranks, case["row"], work, toy=not gpu, layers=4 if gpu else 2)
                if ranks.rank == 0:
                    storage.write_text(folder / f"{number}.json", json.dumps(result))
                continue
            lora = case["job"] not in JOBS[:2]
            args = SimpleNamespace(
                model=work / ("gpt2" if case["job"] == JOBS[0] else "llama"),
                data=work / ("chats.jsonl" if lora else "text.txt"),
                out=folder / f"out-{number}",
                precision=settings["precision"],
                compile="compile" in case["side"],
                lora=lora,
                seq_len=seq_len,
                warm_up=1 if "cap" in case else 2,
                steps=2 if "cap" in case else 3 if not gpu else 4 if case["job"] == JOBS[1] else 8,
            )
            vars(args).update(case)
            side = ours if case["side"].startswith("hometrain") else with_trl if case["side"] in TRL_SIDES else theirs
            result = side(ranks, case, args)
            if ranks.rank == 0:
                storage.write_text(folder / f"{number}.json", json.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
