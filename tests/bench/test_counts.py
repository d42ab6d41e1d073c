"""The counts that stand in for a GPU's speed: host reads, masks, graphs, operations and bytes moved."""

import math
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import counts
import numpy as np
import pytest
import torch
import transformers
from counts import aten, fresh_compiler, train
from harness import words
from inputs import demo_text, demo_tokenizer, random_model, write_lines
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

import config
import loss
import model
import train_ddp
from control import Ranks
from data import collate
from modeling.derived import Derived
from optimizers.lean import LeanAdamW

pytestmark = pytest.mark.slow
SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 1024}
GROUPED = SMALL | {"intermediate_size": 128, "num_key_value_heads": 2, "head_dim": 16}
FAMILIES = {"gpt2": SMALL, "llama": GROUPED, "qwen3": GROUPED}


def fullness(ranks: Ranks, flags: list[str]) -> float:
    """A micro-batch's tokens over what the plan allows. A step's last has only what is left, and does not count."""
    shares: list[float] = []

    def gradients(job: Any, ddp: Any, batch: Any, scaler: Any) -> torch.Tensor:
        allowed = job.micro_batch_size * int(max(job.train.lengths.max(), job.val.lengths.max(initial=0)))
        shares.extend(micro.inputs.numel() / allowed for micro in batch.micros[:-1])
        return train_ddp.gradients(job, ddp, batch, scaler)

    train(ranks, flags, gradients=gradients)
    assert max(shares) <= 1
    return sum(shares) / len(shares)


class Operations(TorchDispatchMode):
    """Those that do some work, which on a GPU is a kernel to launch."""

    count = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += not function.is_view and function.overloadpacket is not aten._unsafe_view
        return function(*args, **kwargs or {})


@contextmanager
def rms_norm_as_on_a_gpu() -> Iterator[None]:
    """CUDA has a kernel for F.rms_norm and one for its backward, where a CPU spells them out. These compute nothing."""

    def forward(x: torch.Tensor, *rest: Any) -> tuple[torch.Tensor, torch.Tensor]:
        return x.clone(), torch.ones(*x.shape[:-1], 1)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_fused_rms_norm", forward, "CPU")
        library.impl("_fused_rms_norm_backward", lambda grad, *rest: (grad.clone(), None), "CPU")
        yield


def qlora_step(folder: Path, layers: int, **flags: Any) -> Callable[[], None]:
    """A forward and a backward of a Qwen3 with so many blocks, in a card's number types. The first has been run."""
    settings = transformers.AutoConfig.for_model("qwen3", vocab_size=100, **GROUPED | {"num_hidden_layers": layers})
    transformers.AutoModelForCausalLM.from_config(settings).save_pretrained(folder / f"qwen3-{layers}")
    cfg = config.Config(model=str(folder / f"qwen3-{layers}"), lora=4, quantize="4bit", seq_len=16, **flags)
    with mock.patch("modeling.building.weight_dtype", lambda *_: torch.bfloat16):
        ours = model.build_model(cfg, settings, torch.device("cpu"), torch.bfloat16, Derived())

    def step() -> None:
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
            summed = ours(collate([[(np.arange(17), np.ones(16, dtype=bool))]]))
        summed.backward()

    step()  # so that the next adds to its gradients, as most micro-batches do
    return step


def operations_a_block(folder: Path, fused_norm: bool = True) -> int:
    """Forward, recomputation and backward under QLoRA with checkpointing: what a third block adds to two."""
    found = []
    for layers in (2, 3):
        step = qlora_step(folder, layers, activation_checkpointing=True)
        with rms_norm_as_on_a_gpu() if fused_norm else nullcontext(), Operations() as operations:
            step()
        found.append(operations.count)
    return found[1] - found[0]


def compiled_calls_a_block(folder: Path, layers: int = 3) -> tuple[float, int]:
    """The calls of compiled code in the forward of one QLoRA block, and the graphs that all blocks have together."""
    calls: list[Any] = []

    def backend(graph: Any, inputs: list[Any]) -> Any:
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        def counted(*given: Any) -> Any:
            calls.append(graph)
            return compiled(*given)

        return counted

    with fresh_compiler(backend=backend), mock.patch.object(loss, "compiled_tile", lambda: loss.score_tile):
        step = qlora_step(folder, layers, compile=True)
        calls.clear()
        step()
    return len(calls) / layers, len(set(calls))


class Traffic(TorchDispatchMode):
    """Bytes that each operator reads and writes. Matrix products are counted, but not computed."""

    moved = 0
    WRITE_ONLY = (aten.copy_, aten._foreach_copy_, aten.fill_, aten.zeros_like)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind, options = function.overloadpacket, dict(kwargs or {})
        if kind is aten.mm:
            result = options["out"].zero_() if "out" in options else args[0].new_zeros(len(args[0]), args[1].shape[1])
        else:
            result = function(*args, **options)
        if kind in (aten.gather, aten.scatter_add_):  # one number a row
            self.moved += 2 * args[2].nbytes
        elif not function.is_view and "empty" not in kind.__name__:
            tensors = tree_leaves((args[1:] if kind in self.WRITE_ONLY else args, result))
            self.moved += sum(x.nbytes for x in tensors if isinstance(x, torch.Tensor))
        if result is None:  # it has written into its arguments
            written = [given for given, its in zip(args, function._schema.arguments, strict=False) if its.is_write]
            self.moved += sum(x.nbytes for x in tree_leaves(written))
        return result


def bytes_a_logit(fused: bool, tokens: int = 4096, width: int = 768, vocab: int = 50257) -> float:
    """The whole loss, forward and backward, in bf16 with a GPU's chunks. The fused kernel is inductor's own count."""
    head, hidden = torch.nn.Linear(width, vocab, bias=False), torch.randn(tokens, width, requires_grad=True)
    targets, traffic, gpu = torch.randint(vocab, (tokens,)), Traffic(), torch.device("cuda")
    sizes = {"chunk_rows": loss.chunk_rows(gpu, vocab), "fused_rows": loss.fused_rows(gpu, vocab)}
    sizes["tile_rows"] = loss.tile_rows(gpu)
    one_tile = tile_traffic(sizes["tile_rows"], vocab) if fused else 0

    on_a_gpu: dict[str, Any] = {name: mock.Mock(return_value=rows) for name, rows in sizes.items()}

    def tile(logits: torch.Tensor, *rest: Any) -> torch.Tensor:
        traffic.moved += one_tile
        return torch.zeros(len(logits), 1)

    with (
        mock.patch.multiple(loss, **on_a_gpu),
        mock.patch.object(loss, "compiled_tile", lambda: tile),
        mock.patch.object(loss, "product", lambda x, head, out: torch.mm(x, head.T, out=out)),  # as on a GPU
        torch.autocast("cpu", torch.bfloat16),
        traffic,
    ):
        loss.chunked_cross_entropy(hidden, head, targets, fused=fused).backward()
    return traffic.moved / (tokens * vocab)


@contextmanager
def inductor_traffic() -> Iterator[Callable[[], int]]:
    """Gives a function for the bytes that the kernels compiled in here read and write, when each runs once."""
    from torch._inductor import metrics
    from torch._inductor.compile_fx import inductor_metrics_log

    metrics.reset()
    with (
        fresh_compiler(options={"fx_graph_cache": False}),
        mock.patch.object(inductor_metrics_log, "isEnabledFor", lambda level: True),  # it counts only for its log
    ):
        yield lambda: int(metrics.num_bytes_accessed)


def tile_traffic(rows: int, vocab: int) -> int:
    logits, targets = torch.zeros(rows, 64 * math.ceil(vocab / 64), dtype=torch.bfloat16), torch.zeros(rows, 1).long()
    with inductor_traffic() as moved:
        loss.compiled_tile()(logits, targets, torch.ones(()), vocab, 1.0, None)
    assert moved() >= 2 * logits.nbytes
    return moved()


def lean_bytes_a_parameter(compiles: bool, rows: int = 256, columns: int = 1024) -> float:
    """What a step of --lean reads and writes. The compiled part is inductor's own count."""
    p = torch.nn.Parameter(torch.randn(rows, columns).bfloat16())
    p.grad = torch.randn_like(p)
    with inductor_traffic() as compiled:
        optimizer = LeanAdamW([{"params": [p], "weight_decay": 0.1}], 1e-3, (0.9, 0.95), 0, compiles)
        optimizer.step()
    traffic = Traffic()

    def unseen(function: Any, *given: Any) -> Any:
        with _disable_current_modes():
            return function(*given)

    optimizer.passes = [partial(unseen, function) for function in optimizer.passes]
    with traffic:
        optimizer.step()
    return (traffic.moved + compiled()) / p.numel()


def write_inputs(work: Path) -> None:
    """Write tiny models, the demo's text, and conversations cut from it whose lengths are as skewed as people's."""
    text, rng, tokenizer = demo_text(), random.Random(0), demo_tokenizer(1000)
    (work / "text.txt").write_text(text[:60_000], encoding="utf-8")
    spans = [(rng.randrange(len(text) - 9000), 20 + int(rng.expovariate(1 / 500)) % 400) for _ in range(1000)]
    chats = [{"prompt": text[at : at + 80], "completion": text[at + 80 : at + 80 + length]} for at, length in spans]
    write_lines(work / "chats.jsonl", chats)
    for family, sizes in FAMILIES.items():
        random_model(work / family, transformers.AutoConfig.for_model(family, vocab_size=1000, **sizes), tokenizer)


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("counts")
    write_inputs(folder)
    return folder


@pytest.fixture
def flags(inputs, tmp_path):
    def of(family, kind, *more):
        data = (inputs / "text.txt", "--seq-len 64") if kind == "text" else (inputs / "chats.jsonl", "--seq-len 256")
        return words("--model", inputs / family, "--data", *data, "--val-fraction 0.005 --out", tmp_path, *more)

    return of


@pytest.mark.long(but_every=6)
@pytest.mark.parametrize("kind", ["text", "chats"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_micro_batch_reads_nothing_back_and_needs_no_mask(pool, flags, family, kind):
    assert pool(1).call(counts.reads_and_masks, flags(family, kind, "--max-steps 2")) == [[0, 0]]


@pytest.mark.long
def test_the_counts_see_what_transformers_does_by_itself(pool, flags, model):
    """Gemma 2 keeps its own attention, and with it transformers' look at the positions."""
    ((reads, _),) = pool(1).call(
        counts.reads_and_masks,
        flags(
            "gpt2",
            "chats",
            "--max-steps 1 --seq-len 512 --model",
            model("gemma2", vocab_size=1000, max_position_embeddings=512),
            "--tokenizer",
            flags("gpt2", "text")[1],
        ),
    )
    assert reads >= 1


@pytest.mark.parametrize(
    ("family", "kind", "extra", "expected"),
    [
        ("gpt2", "text", "--shares 3,0", {"static": 2, "dynamic": 0, "eager": 0}),  # a block, and the loss
        ("llama", "chats", "--lora 2 --batch-size 5", {"static": 1, "dynamic": 1, "eager": 0}),
        ("qwen3", "chats", "--activation-checkpointing --batch-size 3", {"static": 1, "dynamic": 1, "eager": 0}),
    ],
)
@pytest.mark.long
def test_compile_builds_few_graphs_in_30_steps_with_evaluation(pool, flags, family, kind, extra, expected):
    assert pool(2).call(counts.graphs, flags(family, kind, "--max-steps 30 --eval-every 10", extra))[0] == expected


@pytest.mark.long
def test_conversations_fill_the_planned_micro_batch(pool, flags):
    assert min(pool(2).call(fullness, flags("llama", "chats", "--max-steps 2 --batch-size 64"))) > 0.9


@pytest.mark.long
def test_the_fused_loss_moves_at_most_15_bytes_a_logit():
    assert bytes_a_logit(fused=True) <= 15


@pytest.mark.long
def test_a_qlora_block_is_one_compiled_call_of_one_graph(tmp_path):
    pytest.importorskip("bitsandbytes")
    assert compiled_calls_a_block(tmp_path) == (1, 1)


def test_a_qlora_block_takes_at_most_270_operations(tmp_path):
    pytest.importorskip("bitsandbytes")
    assert operations_a_block(tmp_path) <= 270


@pytest.mark.long
def test_compiled_lean_moves_at_most_30_bytes_a_parameter():
    pytest.importorskip("bitsandbytes")
    assert 10 <= lean_bytes_a_parameter(True) <= 30  # it cannot be done in fewer than 10
