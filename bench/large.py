"""The plan for large models against the peak of a real run, at their published shapes but with few layers.

On CUDA the peak is the allocator's. On a CPU it is the most bytes that live tensors hold, with a card's number
types and chunks, and with the matrix products left out. That cannot show what a GPU's kernels take for themselves.
"""

import argparse
import os
import sys
import tempfile
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from common import ROOT, run, table, torchrun, words
from shapes import ONE_CARD, QLORA, ROWS, write_config
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

sys.path.insert(0, str(ROOT))

import config  # noqa: E402
import control  # noqa: E402
import corpus  # noqa: E402
import loss  # noqa: E402
import train_ddp  # noqa: E402
from planning import (
    cards,  # noqa: E402
    memory_plan,  # noqa: E402
    peak_memory,  # noqa: E402
)
from planning.records import SAVERS  # noqa: E402
from planning.technique_choice import technique_for  # noqa: E402
from reading.sources import DEMO  # noqa: E402
from running import weight_files  # noqa: E402
from tokenizing.tokenizer import from_json, train_tokenizer  # noqa: E402

ALL_ROWS = [*ROWS, *((name, f"{QLORA} --seq-len 2048") for name in ONE_CARD)]
PRODUCTS = {"mm", "addmm", "addmm_", "bmm", "_grouped_mm"}
PRODUCTS |= {f"_scaled_dot_product_flash_attention_for_cpu{end}" for end in ("", "_backward")}


class LiveBytes(TorchDispatchMode):
    def __init__(self, computes: bool = False) -> None:
        super().__init__()
        self.computes = computes
        self.live: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.training, self.peak = False, 0

    def count(self) -> None:
        if self.training:
            self.peak = max(self.peak, sum(storage.nbytes() for storage in list(self.live.values())))

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # it comes again, as plain tensors
        name, options = function.overloadpacket.__name__, kwargs or {}
        if not self.computes and (name.endswith("quantize_4bit") or (self.training and name in PRODUCTS)):
            result = zeros_for(function, args, options)
        else:
            result = function(*args, **options)
        for tensor in tree_leaves(result):
            if type(tensor) is torch.Tensor and not tensor.is_meta:
                self.live[id(tensor.untyped_storage())] = tensor.untyped_storage()
        self.count()
        return result


def zeros_for(function: Any, args: Any, options: Any) -> Any:
    if "out" in options or function.overloadpacket.__name__.endswith("_"):
        return options.get("out", args[0]).zero_()
    zeros = partial(torch.zeros_like, device=args[0].device)
    args, options = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), (args, options))
    return tree_map_only(torch.Tensor, zeros, function(*args, **options))


def write_zeros(folder: Path) -> None:
    """A file with holes, which takes no disk and no time."""
    with torch.device("meta"):
        lm = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    shapes, file = dict(lm.bfloat16().named_parameters()), folder / "model.safetensors"
    os.truncate(file, min(weight_files.begin(file, shapes).values()) + sum(p.nbytes for p in shapes.values()))
    from_json(train_tokenizer("bpe:257", [corpus.Corpus([corpus.Source(DEMO, "demo")])])).save_pretrained(folder)


def savers_at_full_depth(name: str, flags: str, work: Path, gpu: bool) -> dict[str, Any]:
    """What the plan chooses for the whole model on its card. Four layers would fit with none of them."""
    whole = words("--model", write_config(name, work / "whole"), flags, "--activation-checkpointing --cards 1")
    cfg, _, needs = cards.facts(config.parse(whole))
    chosen = memory_plan.with_savers(
        technique_for(cfg), needs, 1, cards.rooms_for((ONE_CARD[name],), 2**35), [0]
    ).derived
    # On a CPU, the inputs that wait on the host could not be told from the card's tensors.
    return {saver: getattr(chosen, saver) for saver in SAVERS} | ({} if gpu else {"inputs_on_host": False})


def only_steps(before_a_step: Callable[[Any], None]) -> dict[str, Any]:
    """The patches for a run on zeros that hashes, saves and exports nothing."""
    real_fit = train_ddp.fit

    def fit(job: Any, strategy: Any) -> None:
        def gradients(*arguments: Any) -> Any:
            before_a_step(job)
            return strategy.gradients(*arguments)

        real_fit(job, replace(strategy, gradients=gradients, state=lambda *_: (), export=lambda *_: None))

    return {
        "train_ddp.fit": fit,
        "running.disk_space.check": lambda *_: None,
        "running.run.Run.show_sample": lambda *_: None,
        "modeling.architecture.fingerprint": lambda cfg: "",
        "modeling.fingerprint.of": lambda *_: "zeros",
        "modeling.vocabulary.untrained": lambda *_: set(),  # all are, among zeros
    }


def measure(ranks: control.Ranks, row: int, work: Path, toy: bool = False, layers: int = 4) -> dict[str, float]:
    """Planned and measured MiB, on the rank where they differ the most."""
    name, flags = ALL_ROWS[row]
    small = {"vocab_size": 300, "hidden_size": 64, "intermediate_size": 64, "head_dim": 8} if toy else {}
    small |= {"num_experts": 8, "moe_intermediate_size": 32} if toy and "A3B" in name else {}
    ranks.peers.from_rank_0(lambda: write_zeros(write_config(name, work, num_hidden_layers=layers, **small)))
    gpu, counter, found = ranks.device.type == "cuda", LiveBytes(), {}
    flags = flags if gpu else flags.replace("--offload", "")  # on a CPU the host is the card
    shared = words("--model", work / name, flags, "--activation-checkpointing --micro-batch-size 1")
    shared += words("--batch-size", 2 * ranks.size if "--pipeline" in flags else ranks.size)
    shared += words("--seq-len 16" if toy else "", "--precision bf16 --shares equal --max-steps 2 --val-fraction 0")
    _, _, needs = cards.facts(config.parse([*shared, "--cards", "24"]))

    def before_a_step(job: Any) -> None:
        stage = ranks.rank * len(job.layers) // ranks.size
        room, own = peak_memory.MemoryBudget("cuda", 1, 0, 0, ranks.size), job.layers[stage] if job.layers else 0
        planned = peak_memory.memory(job.technique, replace(needs, derived=job.derived), 1, room, stage, own)
        found["planned"], counter.training = sum(planned.values()) / 2**20, True

    patches = only_steps(before_a_step)
    savers = savers_at_full_depth(name, flags, work, gpu) if row >= len(ROWS) else {}
    if savers:
        patches["planning.memory_plan.with_savers"] = lambda technique, needs, *_: needs.saving(**savers)
    if not gpu:
        rows = loss.chunk_rows(cards.CUDA, needs.vocab)
        patches |= {"modeling.building.weight_dtype": lambda *_: torch.bfloat16, "loss.chunk_rows": lambda *_: rows}
        patches["system.memory.tune_allocator"] = lambda keep: None  # a kept heap has gaps the size of a card's chunks
        patches["optimizers.lean.LeanAdamW.update"] = lambda self, p, group: self.state[p].update(
            self.state[p] or self.new_state(p)
        )
    with ExitStack() as stack:
        for target, value in patches.items():
            stack.enter_context(mock.patch(target, value))
        if not gpu:
            stack.enter_context(counter)
        train_ddp.train(config.parse([*shared, "--samples", "0", "--overwrite", "--out", str(work / "out")]), ranks)
    table_bytes = 2 * needs.frozen_embedding if savers.get("embedding_on_host") else 0
    found["peak"] = (torch.cuda.max_memory_allocated() if gpu else counter.peak - table_bytes) / 2**20
    worst: dict[str, float] = max(ranks.peers.gather(found), key=lambda each: abs(each["planned"] / each["peak"] - 1))
    return worst


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=range(len(ALL_ROWS)), help="which, counted from 0")
    parser.add_argument("--layers", type=int, default=4)
    args = parser.parse_args()
    if "RANK" in os.environ:
        rank = int(os.environ["RANK"])
        line = control.Peers(rank, rank, int(os.environ["WORLD_SIZE"]), 600)
        with control.errors_end_all_ranks(line):
            found = measure(train_ddp.connect(config.Config(), line), args.rows[0], Path.cwd(), layers=args.layers)
        return print("RESULT", found["planned"], found["peak"])
    lines, script = [], Path(__file__).resolve()
    for row in args.rows:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            output = run(
                torchrun(2 if "--pipeline" in ALL_ROWS[row][1] else 1, script, "--rows", row, "--layers", args.layers)
            )
        planned, measured = map(float, output.split("RESULT")[1].split()[:2])
        lines.append([*ALL_ROWS[row], f"{planned:,.0f}", f"{measured:,.0f}", f"{planned / measured - 1:+.0%}"])
    table(["model", "flags", "planned MiB", "peak MiB", "error"], lines)


if __name__ == "__main__":
    main()
