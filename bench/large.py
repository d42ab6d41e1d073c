"""The memory plan: beside the peak of real runs, and for the largest models that it fits on common cards."""

import io
import weakref
from bisect import bisect
from contextlib import redirect_stdout
from functools import cache
from typing import Any
from unittest import mock

import torch
from common import Options, summary, table, words
from shapes import SHAPES, write_config
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import train_ddp

# These have their real vocabularies and widths, and few layers, so that a CPU gets through them.
MODELS = {
    "gpt2": "--model gpt2 --layers 3",
    "llama": "--model HuggingFaceTB/SmolLM2-135M-Instruct --layers 6",
    "gpt-neox": "--model EleutherAI/pythia-70m --layers 4",
}
CARDS = ["8", "12", "16", "24", "12,12", "24,12", "24,24", "32,32"]
QLORA = "--lora 8 --quantize 4bit"
COLUMNS = [("", 32), ("--lean", 32), ("--lora 16", 32), (QLORA, 32), (QLORA, 64)]  # with the host's GB


def memory(options: Options) -> None:
    """Let --memory-gb size the micro-batches."""
    rows = []
    for name, model in options.pick(MODELS).items():
        for length in (128,) if options.toy else (128, 512):
            shape = f"--seq-len {length} --batch-size {2 if options.toy else 2048 // length} --memory-gb 2"
            flags = "--from-scratch --max-steps 3 --val-fraction 0.002 --shares equal"
            facts = summary(options.train("out", model, shape, flags, ranks=2))
            planned, peak = max(facts["planned_memory_mb"]), max(facts["peak_memory_mb"])
            size = facts["micro_batch_size"][0]
            rows.append([name, length, size, f"{planned:.0f}", f"{peak:.0f}", f"{planned / peak - 1:+.0%}"])
    table(["family", "--seq-len", "rows chosen", "planned MiB", "peak MiB", "error"], rows)


def largest(options: Options) -> None:
    """Ask --cards about each size. A star means that the fastest way keeps a part of the model in host memory."""
    dense = [name for name in SHAPES if "num_experts" not in SHAPES[name]][: 1 if options.toy else None]

    @cache
    def plan(name: str, cards: str, flags: str, host: int) -> dict[str, str]:
        asked = words("--model", write_config(name, options.work), "--no-compile --cards", cards, flags, options.flags)
        # Otherwise the answer would depend on this PC's memory.
        with mock.patch("system.memory.free_host_memory", lambda: host * 2**30), redirect_stdout(io.StringIO()) as said:
            train_ddp.main(asked)
        return dict(line.partition("  ")[::2] for line in said.getvalue().splitlines())

    def cell(*setting: Any) -> str:
        if not (fitting := bisect(dense, False, key=lambda name: "too large" in plan(name, *setting))):
            return "none"
        chosen = plan(dense[fitting - 1], *setting).get("chosen", "").partition(":")[0]
        return dense[fitting - 1].rpartition("-")[2] + "\\*" * ("streaming" in chosen or "--offload" in chosen)

    rows = [[cards, *(cell(cards, *column) for column in COLUMNS)] for cards in options.pick(dict.fromkeys(CARDS))]
    table(["cards, GB", *(f"{flags or 'every weight'}, {host} GB" for flags, host in COLUMNS)], rows)


class LiveBytes(TorchDispatchMode):
    """The most bytes that live tensors have held while `training` was set. The tests measure a rank with it."""

    def __init__(self, computes: bool = True) -> None:
        super().__init__()
        assert computes, "every operator is computed"
        self.live: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.training, self.peak = False, 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # It comes again, as plain tensors.
        result = function(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if type(tensor) is torch.Tensor and not tensor.is_meta:
                self.live[id(tensor.untyped_storage())] = tensor.untyped_storage()
        if self.training:
            self.peak = max(self.peak, sum(storage.nbytes() for storage in list(self.live.values())))
        return result
