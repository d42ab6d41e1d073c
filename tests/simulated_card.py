"""A CUDA card for each rank, simulated on the CPU, so that the CUDA branches run where there is no GPU.

    python tests/simulated_card.py train_ddp.py --model gpt2    any script, as on an RTX 30xx
    CardPool(2, folder).call(function, card=RTX_20XX)           function(ranks) on each rank, in a test

The cards are an RTX 30xx, an RTX 20xx, a GTX 1660 and two Radeons, for which torch passes as a ROCm build.

Only torch is patched. simulated_tensors.py keeps track of what is on the card, and this file adds torch.cuda, autocast,
NCCL (played by gloo), variable-length flash attention, CUDA graphs and torch.compile. Whatever a card would refuse
raises Mismatch, and fails the call even if it is caught. Inside a call, is_on_card() and `record` tell what the rank
has done so far.

It does not cover:
- CUDA's and ROCm's own kernels. The arithmetic and autocast's lists of operations are the CPU's.
- What --compile does after dynamo has traced for the card: AOTAutograd, Inductor and Triton.
- Time and order. Every operation is done when it returns, so a missing wait for a stream does no harm here.
- Memory. The card is always empty, and pinning is only a copy.
- What NCCL does beyond refusing tensors on the host, and launch.py's test of the link.
"""

import ctypes
import functools
import importlib
import inspect
import itertools
import os
import runpy
import sys
import time
from contextlib import nullcontext, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import harness
import simulated_tensors
import torch
import torch.distributed as dist
import torch.nn.functional as F
import warm
from simulated_tensors import Mismatch, Real, backends, is_on_card, record, refuse, this_thread
from torch._subclasses.fake_tensor import is_fake
from torch.nn.attention import varlen


class Model(NamedTuple):
    """The rates are rough ones of large products, in TFLOPS."""

    major: int
    minor: int
    flash: bool = False
    fp32: float = 1
    fp16: float = 1
    bf16: float = 1
    amd_chip: str = ""


RTX_30XX, RTX_20XX = Model(8, 6, True, 35, 70, 70), Model(7, 5, False, 10, 40, 6)
GTX_1660 = Model(7, 5, False, 4, 0.5, 2)  # an RTX 20xx by its number, but without tensor cores
RX_7900, RX_6800 = Model(11, 0, True, 25, 90, 90, "gfx1100"), Model(10, 3, False, 14, 24, 7.5, "gfx1030")
MEMORY = 24 * 2**30
# On import, these would load CUDA's libraries, or give our patches to TorchScript.
IMPORTED_FIRST = warm.POOL_IMPORTS

this_card = SimpleNamespace(model=RTX_30XX, index=0)


class Event:
    def __init__(self, *args, **kwargs):
        self.time = None

    def record(self, stream=None):
        self.time, self.speed_tests = time.perf_counter(), len(record.speed_tests)

    def elapsed_time(self, later):
        """A speed test takes exactly as long as the card's rates say, and anything else as long as it took here."""
        model = this_card.model
        rates = {torch.float32: model.fp32, torch.float16: model.fp16, torch.bfloat16: model.bf16}
        tests = record.speed_tests[self.speed_tests : later.speed_tests]
        return 1000 * (sum(2 * side**3 / rates[dtype] / 1e12 for side, dtype in tests) or later.time - self.time)

    def synchronize(self):
        record.wait("sync", "event")

    def query(self):
        return True

    def wait(self, stream=None):
        pass


class Stream:
    stream_id, device_index, device_type = 0, 0, 1

    def __init__(self, *args, **kwargs):
        pass

    def record_event(self, event=None):
        event = event or Event()
        event.record()
        return event

    def synchronize(self):
        record.wait("sync", "stream")

    def is_capturing(self):
        return False

    def wait_event(self, event):
        pass

    def wait_stream(self, stream):
        pass


def returning(value):
    return lambda *args, **kwargs: value


def set_device(device):
    this_card.index = device if isinstance(device, int) else torch.device(device).index


def properties(device=None):
    major, minor, chip = this_card.model.major, this_card.model.minor, this_card.model.amd_chip
    name = f"Simulated {chip or f'sm_{major}{minor}'}"
    memory = {"total_memory": MEMORY, "memory_clock_rate": 9_751_000, "memory_bus_width": 384}
    return SimpleNamespace(name=name, major=major, minor=minor, gcnArchName=chip or name, **memory)


def is_bf16_supported(including_emulation=True):
    return including_emulation or bool(torch.version.hip) or this_card.model.major >= 8  # as torch answers


def can_use_flash_attention(call, debug=False):
    if is_fake(call.query):
        refuse("torch is asked about flash attention for a fake tensor")
    return this_card.model.flash and is_on_card(call.query) and call.query.dtype.itemsize == 2


def insert(model):
    """Change the card, and with it the build of torch. What the product has found out about the last one is void."""
    this_card.model, torch.version.hip = model, "7.2" if model.amd_chip else None
    torch.compiler.reset()
    importlib.import_module("system.hardware")._is_slow.cache_clear()
    importlib.import_module("modeling.sdpa")._torch_offers_flash.cache_clear()


def install_cuda():
    cards = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    without_effect = """_lazy_init empty_cache manual_seed manual_seed_all seed_all set_rng_state set_stream
        set_per_process_memory_fraction reset_peak_memory_stats"""
    in_use = "memory_allocated memory_reserved max_memory_allocated max_memory_reserved"
    cuda = {
        "is_available": returning(True),
        "device_count": returning(cards),
        "current_device": lambda: this_card.index,
        "set_device": set_device,
        "get_device_properties": properties,
        "get_device_name": lambda device=None: properties().name,
        "get_device_capability": lambda device=None: this_card.model[:2],
        "get_arch_list": lambda: ["gfx1030", "gfx1100"] if torch.version.hip else ["sm_75", "sm_86"],
        "is_bf16_supported": is_bf16_supported,
        "_exchange_device": lambda index: this_card.index,
        "_maybe_exchange_device": lambda index: this_card.index,
        "mem_get_info": returning((MEMORY, MEMORY)),
        "get_rng_state": returning(torch.zeros(16, dtype=torch.uint8)),
        "CUDAGraph": simulated_tensors.Graph,
        "graph": lambda graph, **options: graph,
        "get_sync_debug_mode": lambda: this_thread.sync_debug_mode,
        "set_sync_debug_mode": functools.partial(setattr, this_thread, "sync_debug_mode"),
        "Event": Event,
        "Stream": Stream,
        "current_stream": returning(Stream()),
        "stream": returning(nullcontext()),
        "is_current_stream_capturing": returning(False),
        "synchronize": lambda device=None: record.wait("sync", "device"),
    }
    cuda |= {name: returning(None) for name in without_effect.split()} | {name: returning(1) for name in in_use.split()}
    vars(torch.cuda).update(cuda)
    torch.backends.cuda.can_use_flash_attention = can_use_flash_attention
    for name in ("device_count", "current_stream", "synchronize"):
        setattr(torch.accelerator, name, functools.partial(cuda[name]))  # dynamo wants an object for each name
    torch._C._accelerator_setAllocatorSettings = record.allocator_settings.append
    torch.cuda.memory._set_allocator_settings = record.allocator_settings.append
    torch.accelerator.current_accelerator = returning(torch.device("cuda"))
    torch.accelerator.current_device_index = lambda: this_card.index

    # C++ selects a device through a guard, which for CUDA is missing or needs a driver. The CPU's does nothing.
    c10 = ctypes.CDLL(str(next(Path(torch.__file__).parent.glob("lib/libc10.*"))))
    guards = (ctypes.c_void_p * 2).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")  # the CPU's, then CUDA's
    guards[1] = guards[0]


def install_autocast():
    """The CPU's autocast does the work of CUDA's, so whatever is set for one is set for both."""

    def set_for_both(setter, kind, value):
        for each in ("cpu", "cuda") if kind in ("cpu", "cuda") else [kind]:
            setter(each, value)

    torch.set_autocast_dtype("cpu", torch.get_autocast_dtype("cuda"))
    for name in ("set_autocast_enabled", "set_autocast_dtype"):
        setattr(torch, name, functools.partial(set_for_both, getattr(torch, name)))


def install_nccl():
    """Every group is really gloo's, and `backends` has the one that it stands for."""
    init_process_group, new_group = dist.init_process_group, dist.new_group

    def init_on_gloo(backend, **options):
        init_process_group("gloo", **options)
        backends[dist.group.WORLD.group_name] = backend

    def new_group_on_gloo(ranks=None, timeout=None, backend=None, **options):
        group = new_group(ranks, timeout, "gloo", **options)
        if isinstance(group, dist.ProcessGroup):  # a rank outside the group gets a number
            backends[group.group_name] = backend or get_backend()
        return group

    def get_backend(group=None):
        return backends[(group or dist.group.WORLD).group_name]

    def device_for_objects(group=None):
        return "cuda" if get_backend(group) == "nccl" else "cpu"

    dist.is_nccl_available = returning(True)
    dist.init_process_group, dist.new_group, dist.get_backend = init_on_gloo, new_group_on_gloo, get_backend
    dist.distributed_c10d._get_object_coll_device = device_for_objects


def check_flash(query, key, value, query_bounds, key_bounds, max_q, max_k, grouped):
    if not this_card.model.flash:
        refuse("this card has no flash attention")
    if not all(map(is_on_card, (query, key, value, query_bounds, key_bounds))):
        refuse("varlen_attn has a tensor on the host")
    if {query.dtype, key.dtype, value.dtype} not in ({torch.float16}, {torch.bfloat16}):
        refuse("varlen_attn needs one type of 16 bits")
    if query.shape[1] != key.shape[1] and not grouped:
        refuse("varlen_attn has grouped heads without enable_gqa")
    for bounds, most in ((query_bounds, max_q), (key_bounds, max_k)):
        if bounds.dtype != torch.int32:
            refuse(f"varlen_attn needs bounds of int32, not {bounds.dtype}")
        if most < (longest := max(Real.tolist(bounds.diff()))):  # not a read that the host makes
            refuse(f"varlen_attn is told of at most {most} tokens, and a sequence has {longest}")


def flash(query, key, value, query_bounds, key_bounds, scale, window):
    """A sequence at a time. A query sees the keys from window[0] before it to window[1] after it; -1 is no limit."""
    spans = [itertools.pairwise(Real.tolist(bounds)) for bounds in (query_bounds, key_bounds)]
    outputs = []
    for queries, keys in zip(*spans, strict=True):
        q, k, v = (x[slice(*span)].transpose(0, 1)[None] for x, span in ((query, queries), (key, keys), (value, keys)))
        seen, ahead = q.new_ones(q.shape[2], k.shape[2], dtype=torch.bool), k.shape[2] - q.shape[2]
        seen = seen if window[0] < 0 else seen.triu(ahead - window[0])
        seen = seen if window[1] < 0 else seen.tril(ahead + window[1])
        outputs.append(F.scaled_dot_product_attention(q, k, v, seen, scale=scale, enable_gqa=True)[0].transpose(0, 1))
    return torch.cat(outputs)


def install_flash():
    signature = inspect.signature(varlen.varlen_attn)

    @functools.wraps(varlen.varlen_attn)
    def varlen_attn(*args, **kwargs):
        given = signature.bind(*args, **kwargs)
        *tensors, max_q, max_k = given.args
        if is_fake(query := tensors[0]):  # the compiler is tracing
            return query.clone()
        check_flash(*tensors, max_q, max_k, given.kwargs.get("enable_gqa"))
        record.max_q.append(max_q)
        return flash(*tensors, given.kwargs.get("scale"), given.kwargs.get("window_size", (-1, -1)))

    varlen.varlen_attn = torch.compiler.allow_in_graph(varlen_attn)


def install_compiler():
    """Dynamo traces as for a card. Its graphs then run an operation at a time, and so are checked like any code."""

    def run_eagerly(graph, inputs):
        record.graphs.append(graph)
        return graph.forward

    torch._subclasses.fake_tensor.init_gpu_context = returning(None)  # torch 2.11 would wake the real driver
    torch.accelerator.is_available = returning(False)  # or dynamo would ask for a real stream
    torch.compile = functools.partial(torch.compile, backend=run_eagerly)


def install():
    """For the rest of this process. Call it before importing the product."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # a real card must stay out of it
    for name in IMPORTED_FIRST.split():
        with suppress(ImportError):
            importlib.import_module(name)
    install_cuda()
    install_autocast()
    install_nccl()
    install_flash()
    install_compiler()
    simulated_tensors.install()


def strictly(function, *arguments):
    """Call it with an empty record, and raise its first mismatch, whatever became of the exception."""
    record.clear()
    try:
        return function(*arguments)
    finally:
        if record.mismatches:
            first = record.mismatches[0]
            record.mismatches.clear()
            raise Mismatch(first)


def call_on_card(ranks, model, module, name, arguments):
    insert(Model(*model))
    return strictly(getattr(importlib.import_module(module), name), ranks, *arguments)


class CardPool(harness.Pool):
    """Ranks with a simulated card each, and NCCL between them. The kind of card may change from call to call."""

    def __init__(self, size, folder, flags="--device cuda", server=None):
        torchrun = harness.torchrun

        def through_this_file(size, *parts):
            script = next(number for number, part in enumerate(parts) if str(part).endswith(".py"))
            return torchrun(size, *parts[:script], Path(__file__), *parts[script:])

        with mock.patch("harness.torchrun", through_this_file):
            super().__init__(size, folder, flags, server or warm.server_for_pools())

    def call(self, function, *arguments, card=RTX_30XX, seconds=120):
        name = function.split(".") if isinstance(function, str) else [function.__module__, function.__name__]
        return super().call(call_on_card, card, *name, arguments, seconds=seconds)


def run_script(path, *arguments):
    with mock.patch("sys.argv", [path, *arguments]):
        runpy.run_path(path, run_name="__main__")


def main():
    install()
    sys.path.insert(0, os.path.dirname(os.path.abspath(sys.argv[1])))
    strictly(run_script, *sys.argv[1:])


if __name__ == "__main__":
    importlib.import_module("simulated_card").main()  # the copy that the tests import must be the one that is installed
