"""--dpo beside TRL's DPOTrainer: the same pairs in the same order, on a CPU. Needs `pip install trl`.

    python bench/dpo.py dpo_en_demo.json

The clock covers the reference's log-probabilities and the steps of one epoch, and not loading or saving.
"""

import argparse
import json
import os
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from common import ENV, ROOT, machine, metrics, read_json, run, table, with_range, words

BETA, RANK = 0.1, 16
ANSWERS, ROLES = ("chosen", "rejected"), {"system": "system", "human": "user", "gpt": "assistant"}
# What each side is given beside the common settings. TRL checkpoints activations unless told not to.
SIDES: dict[str, Any] = {
    "hometrain": "",
    "hometrain-one-pair": "--micro-batch-size 1",
    "hometrain-checkpointing": "--activation-checkpointing",
    "trl": {},
    "trl-no-checkpointing": {"gradient_checkpointing": False},
    "trl-tuned": {"gradient_checkpointing": False, "precompute_ref_log_probs": True, "per_device_train_batch_size": 1},
}


def read_pairs(path: Path) -> Iterator[dict[str, Any]]:
    """From LLaMA-Factory's layout to TRL's."""
    for row in read_json(path):
        turns = {"prompt": row["conversations"], **{side: [row[side]] for side in ANSWERS}}
        yield {key: [{"role": ROLES[x["from"]], "content": x["value"]} for x in said] for key, said in turns.items()}


def prepare(args: argparse.Namespace, folder: Path) -> None:
    """The file's first pairs that --seq-len does not cut."""
    import transformers

    def fits(pair: dict[str, Any]) -> bool:
        texts = (tokenizer.apply_chat_template(pair["prompt"] + pair[side], tokenize=False) for side in ANSWERS)
        return all(len(tokenizer.encode(text)) <= args.seq_len for text in texts)

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    pairs = islice(filter(fits, read_pairs(args.data)), args.steps * args.batch_size)
    (folder / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    # TRL also scores what a template writes after the last end token, which a model never does. So write nothing.
    template = tokenizer.chat_template
    trimmed = "{% set all %}" + template + "{% endset %}{{ all if add_generation_prompt else all | trim }}"
    (folder / "template.jinja").write_text(trimmed)


def clocks() -> np.ndarray:
    return np.array([time.process_time(), time.perf_counter()])


def hometrain(args: argparse.Namespace) -> tuple[Any, list[dict[str, Any]]]:
    sys.path.insert(0, str(ROOT))
    import train_ddp

    plain, marks, out = train_ddp.PLAIN_DDP, [], args.folder / "out"

    def before_first_step(*given: Any) -> None:
        marks.append(clocks())

    def after_step(outcome: Any) -> Any:
        marks.append(clocks())
        return outcome

    sys.argv[1:] = words(
        *("--model", Path(args.model), "--data", args.folder / "pairs.jsonl", "--overwrite --out", out),
        *("--chat-template", args.folder / "template.jinja", f"--dpo {BETA} --val-fraction 0 --device cpu"),
        f"--batch-size {args.batch_size} --seq-len {args.seq_len} --lr {args.lr} --min-lr {args.lr} --warmup-steps 0",
        f"--lora {RANK}" if args.lora else "",
        SIDES[args.worker],
    )
    unsaved = replace(plain, save=lambda *_: None, export=lambda *_: None)
    train_ddp.main(replace(unsaved, before_first_step=before_first_step, after_step=after_step))
    return marks[-1] - marks[0], metrics(out)


def trl(args: argparse.Namespace) -> tuple[Any, list[dict[str, Any]]]:
    import datasets
    import peft
    import torch
    import transformers
    from trl import DPOConfig, DPOTrainer

    spent = []

    class InOrder(DPOTrainer):
        def _get_train_sampler(self, *_: Any) -> Any:
            return torch.utils.data.SequentialSampler(self.train_dataset)

        def _precompute_ref_logps(self, *given: Any, **named: Any) -> Any:
            began = clocks()
            scored = super()._precompute_ref_logps(*given, **named)
            spent.append(clocks() - began)
            return scored

    pairs = list(map(json.loads, (args.folder / "pairs.jsonl").read_text().splitlines()))
    pairs = [pairs[number] for number in np.random.RandomState([0, 0]).permutation(len(pairs))]
    # AutoTokenizer may apply its class's rules in place of tokenizer.json's, and so give TRL other tokens.
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(args.model)
    tokenizer.chat_template = (args.folder / "template.jinja").read_text()
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    if args.lora:
        torch.manual_seed(0)
        adapters = peft.LoraConfig(task_type="CAUSAL_LM", r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
        model = peft.get_peft_model(model, adapters)
    own = {"per_device_train_batch_size": args.batch_size} | SIDES[args.worker]
    settings = DPOConfig(
        output_dir=str(args.folder / "trl"), use_cpu=True, bf16=False, save_strategy="no", report_to=[],
        logging_steps=1, num_train_epochs=1, beta=BETA, max_length=args.seq_len + 1, learning_rate=args.lr,
        lr_scheduler_type="constant", adam_beta2=0.95, weight_decay=0.1,
        gradient_accumulation_steps=args.batch_size // own["per_device_train_batch_size"], **own,
    )  # fmt: skip
    trainer = InOrder(model, args=settings, train_dataset=datasets.Dataset.from_list(pairs), processing_class=tokenizer)
    began = clocks()
    trainer.train()
    return sum(spent, clocks() - began), [row for row in trainer.state.log_history if "loss" in row]


def work(args: argparse.Namespace) -> None:
    (cpu, wall), log = (trl if args.worker.startswith("trl") else hometrain)(args)
    found = {"cpu": cpu, "wall": wall, "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024}
    found |= {key: [row[key] for row in log] for key in ("loss", "grad_norm")}
    (args.folder / "result.json").write_text(json.dumps(found))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--seq-len", type=int, default=512)
    parser.add_argument("--lr", type=float, default=1e-6)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES), help="compared with the first")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        return work(args)
    ENV["OMP_NUM_THREADS"] = str(args.threads)
    results: dict[str, list[Any]] = {side: [] for side in args.sides}
    with tempfile.TemporaryDirectory() as folder:
        prepare(args, Path(folder))
        for side in args.sides * args.rounds:  # in turns, so that all meet the same noise
            run([sys.executable, *sys.argv, "--worker", side, "--folder", folder])
            results[side].append(read_json(Path(folder, "result.json")))
            print(side, results[side][-1], file=sys.stderr, flush=True)
    first, rows = results[args.sides[0]], []
    for side, runs in results.items():
        ratios = [with_range([a[key] / b[key] for a, b in zip(runs, first, strict=True)]) for key in ("cpu", "wall")]
        loss, norm = (np.array([runs[0][key], first[0][key]]) for key in ("loss", "grad_norm"))
        apart = f"{abs(loss[0] - loss[1]).max():.1e}", f"{abs(norm[0] / norm[1] - 1).max():.1e}"
        cpu, peak = (np.median([each[key] for each in runs]) for key in ("cpu", "peak"))
        rows.append([side, f"{cpu:.0f}", *ratios, f"{peak:,.0f}", *apart])
    print(f"{machine()}, trl {version('trl')}, load {os.getloadavg()[0]:.1f}")
    table(["", "CPU s", "CPU time, ratio", "wall time, ratio", "peak MiB", "loss, apart", "norm, relative"], rows)


if __name__ == "__main__":
    main()
