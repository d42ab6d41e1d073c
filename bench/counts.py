"""What decides the speed on a GPU and can be counted without one. Needs no network.

Real runs of tiny random models in this process, on the CPU, and the loss alone at GPT-2's size.
"""

import io
import json
import math
import random
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers
from common import ROOT, table, words
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

sys.path.insert(0, str(ROOT))

import config  # noqa: E402
import corpus  # noqa: E402
import loss  # noqa: E402
import model  # noqa: E402
import train_ddp  # noqa: E402
from control import Peers, Ranks  # noqa: E402
from data import collate  # noqa: E402
from modeling.derived import Derived  # noqa: E402
from optimizers.lean import LeanAdamW  # noqa: E402
from reading.sources import DEMO  # noqa: E402
from tokenizing.tokenizer import from_json, train_tokenizer  # noqa: E402

aten = torch.ops.aten
SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 1024}
GROUPED = SMALL | {"intermediate_size": 128, "num_key_value_heads": 2, "head_dim": 16}
FAMILIES = {"gpt2": SMALL, "llama": GROUPED, "qwen3": GROUPED}


def train(ranks: Ranks, flags: list[str], **entries: Any) -> None:
    train_ddp.train(config.parse(flags), ranks, replace(train_ddp.PLAIN_DDP, **entries))


class Reads(TorchDispatchMode):
    """Operators that make the host wait for a GPU, whoever calls them, and attention that is given a mask."""

    WAITING = (aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten.is_nonzero)
    reads = masks = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        indices = args[1] if function.overloadpacket in (aten.index, aten.index_put, aten.index_put_) else []
        by_mask = any(index is not None and index.dtype == torch.bool for index in indices)
        self.reads += function.overloadpacket in self.WAITING or by_mask
        self.masks += (kwargs or {}).get("attn_mask") is not None
        return function(*args, **kwargs or {})


class Lists(TorchFunctionMode):
    """The two reads that reach no operator on a CPU."""

    reads = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.reads += function in (torch.Tensor.tolist, torch.Tensor.cpu)
        return function(*args, **kwargs or {})


def reads_and_masks(ranks: Ranks, flags: list[str]) -> list[float]:
    """Each for a micro-batch, forward and backward."""
    operators, lists, micros = Reads(), Lists(), []

    def gradients(job: Any, ddp: Any, batch: Any, scaler: Any) -> torch.Tensor:
        micros.append(len(batch.micros))
        with operators, lists:
            return train_ddp.gradients(job, ddp, batch, scaler)

    train(ranks, flags, gradients=gradients)
    return [(operators.reads + lists.reads) / sum(micros), operators.masks / sum(micros)]


def graphs(ranks: Ranks, flags: list[str]) -> dict[str, int]:
    """The graphs that --compile builds, and how often a block of a real micro-batch ran outside one."""
    counts, training = {"static": 0, "dynamic": 0, "eager": 0}, [False]

    def backend(graph: Any, inputs: list[Any]) -> Any:
        counts["dynamic" if any(isinstance(x, torch.SymInt) for x in inputs) else "static"] += 1
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def note(module: Any, args: Any) -> None:
        if not torch.compiler.is_compiling() and training[0] and args[0].shape[1] > 2:
            counts["eager"] += 1

    def gradients(job: Any, ddp: Any, batch: Any, scaler: Any) -> torch.Tensor:
        training[0] = True
        result = train_ddp.gradients(job, ddp, batch, scaler)
        training[0] = False
        return result

    def build(job: Any) -> Any:
        built = train_ddp.build(job)
        for name, module in built.named_modules():
            if name.endswith(".mlp"):
                module.register_forward_pre_hook(note)
        return built

    with fresh_compiler(backend=backend):
        train(ranks, [*flags, "--compile"], build=build, gradients=gradients)
    return counts


@contextmanager
def fresh_compiler(**options: Any) -> Iterator[None]:
    torch.compiler.reset()
    loss.compiled_tile.cache_clear()
    with mock.patch("torch.compile", partial(torch.compile, **options)):
        yield
    loss.compiled_tile.cache_clear()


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
    """The demo's text, and conversations cut from it whose lengths are as skewed as people's."""
    text, rng = corpus.demo_text(), random.Random(0)
    (work / "text.txt").write_text(text[:60_000], encoding="utf-8")
    with open(work / "chats.jsonl", "w", encoding="utf-8") as file:
        for _ in range(1000):
            start, length = rng.randrange(len(text) - 9000), 20 + int(rng.expovariate(1 / 500))
            reply = text[start + 80 : start + 80 + length]
            print(json.dumps({"prompt": text[start : start + 80], "completion": reply}), file=file)
    tokenizer = from_json(train_tokenizer("bpe:1000", [corpus.Corpus([corpus.Source(DEMO, "demo")])]))
    for family, sizes in FAMILIES.items():
        settings = transformers.AutoConfig.for_model(family, vocab_size=1000, **sizes)
        transformers.AutoModelForCausalLM.from_config(settings).save_pretrained(work / family)
        tokenizer.save_pretrained(work / family)


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    ranks, rows = train_ddp.connect(config.parse(["--device", "cpu"]), Peers(0, 0, 1, 300)), []
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        work = Path(folder)
        write_inputs(work)
        for family in FAMILIES:
            for data, length in (("text.txt", 128), ("chats.jsonl", 1024)):
                flags = words("--model", work / family, "--data", work / data, "--overwrite --out", work / "out")
                flags += words(f"--seq-len {length} --max-steps 30 --eval-every 10")
                reads, masks = reads_and_masks(ranks, flags)
                built = "{static} static, {dynamic} dynamic".format(**(counts := graphs(ranks, flags)))
                full = f"{fullness(ranks, [*flags, '--batch-size', '32']):.0%}" if "chats" in data else ""
                rows.append([family, Path(data).stem, f"{reads:g}", f"{masks:g}", built, counts["eager"], full])
        calls, operations = compiled_calls_a_block(work), [operations_a_block(work, fused) for fused in (True, False)]
    table(["model", "data", "host reads", "masks", "graphs", "eager blocks", "of the tokens allowed"], rows)
    print(f"\nQLoRA, a block: {calls[0]:g} compiled calls, of {calls[1]} graphs; {operations[0]} operations", end="")
    print(f" without --compile ({operations[1]} with a CPU's RMSNorm)")
    print(f"--lean, bytes a parameter: {lean_bytes_a_parameter(False):.0f}, and", end="")
    print(f" {lean_bytes_a_parameter(True):.1f} with --compile")
    print(f"bytes a logit: {bytes_a_logit(False):.1f}, and {bytes_a_logit(True):.1f} with --compile", flush=True)
    ranks.peers.close()


if __name__ == "__main__":
    main()
