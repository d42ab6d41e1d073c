"""What gloo forgives and NCCL does not."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from harness import SOURCES, words
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from worker import train

import train_ddp
from data import collate
from model import LanguageModel
from modeling.probes import Traits


def collectives(ranks, flags):
    """From the flight recorder, which also sees what DDP sends from C++."""

    def entries():
        return json.loads(torch._C._distributed_c10d._dump_fr_trace_json()).get("entries", [])

    before = max((entry["record_id"] for entry in entries()), default=-1)
    train(ranks, flags)
    names = {ranks.gradients.group_name: "gradients", ranks.control.group_name: "control"}
    return [
        [names[entry["process_group"][0]], entry["profiling_name"], entry["input_sizes"], entry["input_dtypes"]]
        for entry in entries()
        if entry["record_id"] > before
    ]


@pytest.mark.parametrize("extra", ["", "--precision fp16", "--lora 2"])
@pytest.mark.long(but_every=3)
def test_every_rank_issues_the_same_collectives_and_one_all_reduce_a_step(pool, job, model, tmp_path, extra):
    def record(steps):
        flags = ("--model", model("llama"), f"--micro-batch-size 1 --shares 4,1,0 --max-steps {steps}", extra)
        first, *others = pool(3).call(collectives, words(*job, *flags, "--out", tmp_path / str(steps)))
        assert first and all(other == first for other in others)
        return [[entry for entry in first if entry[0] == group] for group in ("gradients", "control")]

    (gradients, control), (more_gradients, more_control) = record(2), record(5)
    # Three more steps add three all-reduces of the whole gradient, and nothing else enters that group.
    saved = tmp_path / "5" / "checkpoints" / "step-5"
    size = sum(t.numel() for name, t in train_ddp.checkpoint.read(saved) if name.startswith("model/"))
    assert more_gradients == gradients + 3 * [["gradients", "gloo:all_reduce", [[size]], ["Float"]]]
    assert len(more_control) == len(control) + 3
    assert all(np.prod(sizes) <= 32 for _, _, sizes, _ in more_control)


class Reads(TorchFunctionMode):
    """Counts the calls that would make the host wait for a GPU."""

    NAMES = {"item", "tolist", "cpu", "__bool__", "__float__", "__int__", "nonzero", "masked_select", "__format__"}

    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, caller = getattr(function, "__name__", ""), Path(sys._getframe(1).f_code.co_filename)
        by_mask = name == "__getitem__" and getattr(args[1], "dtype", None) == torch.bool
        self.count += (name in self.NAMES or by_mask) and "optim" not in caller.parts
        return function(*args, **kwargs or {})


def host_reads(ranks, flags):
    reads, counts = Reads(), []

    def gradients(*arguments):
        counts.append(reads.count)
        loss = train_ddp.gradients(*arguments)
        counts.append(reads.count)
        return loss

    with reads:
        train(ranks, flags, gradients=gradients)
    return np.diff(counts).tolist()


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.long(but_every=2)
def test_a_step_reads_from_the_device_once_and_never_between_micro_batches(pool, job, tmp_path, precision):
    flags = words(*job, f"--micro-batch-size 1 --max-steps 3 --precision {precision} --out", tmp_path)
    assert pool(2).call(host_reads, flags) == 2 * [[0, 1, 0, 1, 0]]


class OnlyMeta(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        assert all(t.is_meta or t.ndim == 0 for t in (*args, result) if isinstance(t, torch.Tensor)), function
        return result


class Bigram(torch.nn.Module):
    """Stands in for a Hugging Face model, whose own forward reads a scalar."""

    def __init__(self):
        super().__init__()
        self.table, self.head = torch.nn.Embedding(333, 8), torch.nn.Linear(8, 333)

    def get_output_embeddings(self):
        return self.head

    def forward(self, input_ids, **options):
        return type("Output", (), {"logits": self.head(self.table(input_ids))})


@pytest.mark.parametrize("traits", [Traits(), Traits(logit_rule=(0.5, 30.0)), Traits(plain_head=False)])
def test_the_loss_runs_on_the_meta_device(traits):
    """So it has no stray CPU tensor, no .item() and no boolean mask."""
    model = LanguageModel(Bigram().to("meta"), traits)
    micro = collate([2 * [(np.arange(9), np.arange(8) > 3)]]).to(torch.device("meta"))
    with OnlyMeta():
        model(micro).backward()
    assert all(p.grad.is_meta for p in model.parameters())


def backends(ranks):
    return [ranks.gradients is not ranks.control, dist.get_backend(ranks.control)]


def test_there_are_two_groups_on_cpus_too(pool):
    assert pool(2).call(backends) == 2 * [[True, "gloo"]]


def test_our_code_uses_no_pickle():
    for path in (path for path in SOURCES if path.name != "unpickling.py"):  # that one restricts torch's
        # torch's collectives that pickle have _object in their names. PDFium's get_objects is none of them.
        words = r"import pickle|torch\.load\(|torch\.save\(|(?<!tokenizer)(?<!\.get)_object(?!ive)"
        assert not re.search(words, path.read_text()), path
