"""CPU tensors that behave as if some of them were on a card. simulated_card.py builds the rest of CUDA on them.

The numbers are real, and all in host memory. A storage carries a tag that says where it is meant to be, Python's
`tensor.device` follows the tag, and a dispatch mode refuses the operations that CUDA would refuse.
"""

import threading
import traceback
import warnings
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

# torch's C++ makes tensors beside others, such as DDP's buckets, and asks for the CPU since that is where the others
# really are. Such a tensor is UNDECIDED until it is written together with one whose place is known.
CARD, HOST, UNDECIDED = "card", "host", "undecided"
Real = torch._C.TensorBase  # has the methods of a tensor as they were before install()

KERNEL_LIBRARIES = {"aten", "prims", "profiler", "bitsandbytes"}  # any other operator is Python, and is looked into
COLLECTIVE_LIBRARIES = {"c10d", "_c10d_functional"}
POINT_TO_POINT = {"send", "recv_", "recv_any_source_"}
TAKE_ANY_TENSORS = {"_has_compatible_shallow_copy_type", "is_same_size", "set_"}
TAKE_HOST_INDICES = {"index", "index_put", "index_put_", "_index_put_impl_"}
TAKE_HOST_SCALARS = {"fill_", "masked_fill_", "floor_divide", *TAKE_HOST_INDICES}  # as every pointwise operator does
WAIT_FOR_THE_CARD = {"equal", "nonzero", "masked_select", "_unique2", "unique_consecutive", "bincount"}
SPEED_TEST = 2048  # a matrix of this side times itself is only there to be timed, and would take a CPU too long


class Mismatch(AssertionError):
    """A real card, or NCCL, would have refused this."""


@dataclass
class Record:
    """What this rank did with its card, in any thread."""

    copied: Counter = field(default_factory=Counter)  # bytes, under "to card" and "to host"
    events: list = field(default_factory=list)  # in order, such as ("sync", "stream") and ("read", "tolist")
    collectives: list = field(default_factory=list)  # in order, such as ("nccl", "allreduce_")
    max_q: list = field(default_factory=list)  # of each call of varlen_attn
    speed_tests: list = field(default_factory=list)  # the side and the type of each product
    graphs: list = field(default_factory=list)  # that torch.compile made
    allocator_settings: list = field(default_factory=list)
    mismatches: list = field(default_factory=list)

    def wait(self, kind, name):
        self.events.append((kind, name))
        if this_thread.sync_debug_mode:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=2)

    def clear(self):
        for entries in vars(self).values():
            entries.clear()


class Thread(threading.local):
    in_kernel = False  # a kernel that is written in Python must see where its tensors really are
    sync_debug_mode = 0


record, this_thread = Record(), Thread()
backends = {}  # the one that was asked for, by the name of the process group


def refuse(what):
    """It is recorded too, since the exception may be caught, or may end a thread that nobody waits for."""
    record.mismatches.append(f"{what}, at\n{''.join(traceback.format_stack(limit=25)[:-1])}")
    raise Mismatch(what)


def storage_of(tensor):
    """None for a tensor without numbers, such as one on the meta device."""
    tensor = getattr(tensor, "_local_tensor", tensor)  # of a DTensor
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__  # and not one of the compiler's fakes
    return Real.untyped_storage(tensor) if plain and Real.is_cpu.__get__(tensor) else None


def place_of(tensor):
    storage = storage_of(tensor)
    return None if storage is None else getattr(storage, "place", HOST)


def put(tensor, place):
    if (storage := storage_of(tensor)) is not None:
        storage.place = place
    return tensor


def is_on_card(tensor):
    return place_of(tensor) == CARD


def place_named(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type == "cuda" and device.index not in (None, torch.cuda.current_device()):
        refuse(f"the rank of cuda:{torch.cuda.current_device()} uses {device}")
    return {"cuda": CARD, "cpu": HOST}.get(device.type)


def tensors_in(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def count_copy(source, destination, size, non_blocking, name):
    if {source, destination} == {CARD, HOST}:
        record.copied[f"to {destination}"] += size
        if destination == HOST and not non_blocking:
            record.wait("read", name)


def written_by(operator, args, kwargs):
    if not operator._schema.is_mutable:
        return []
    parameters = operator._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    return list(tensors_in(given.get(each.name) for each in parameters if each.alias_info and each.alias_info.is_write))


def check_mixture(operator, args, kwargs):
    """Of an operation that has tensors both on the card and on the host."""
    name, written = operator._opname, written_by(operator, args, kwargs)
    if name in TAKE_HOST_INDICES and is_on_card(args[0]):
        args = args[2:]
    scalars = torch.Tag.pointwise in operator.tags or name in TAKE_HOST_SCALARS or name.startswith("_foreach")
    for tensor in tensors_in([*args, *kwargs.values()]):
        is_a_number = scalars and tensor.ndim == 0 and not any(tensor is each for each in written)
        if place_of(tensor) == HOST and not is_a_number:
            refuse(f"{operator} has a {list(tensor.shape)} tensor on the host, and another on the card")


def check_collective(operator, args):
    name, places = operator._opname, set(map(place_of, tensors_in(args)))
    for arg in args:
        is_group = isinstance(arg, torch.ScriptObject) and arg._type().name() == "ProcessGroup"
        group = dist.ProcessGroup.unbox(arg).group_name if is_group else arg
        if isinstance(group, str) and group in backends:
            record.collectives.append((backends[group], name))
            if backends[group] == "nccl" and HOST in places and name != "barrier":
                refuse(f"{operator} gives NCCL a tensor on the host")
            if backends[group] == "gloo" and CARD in places and name in POINT_TO_POINT:
                refuse(f"{operator} gives gloo a tensor on the card")


def run_kernel(operator, args, kwargs):
    before, this_thread.in_kernel = this_thread.in_kernel, True
    try:
        if operator is torch.ops.aten.mm.default and args[0] is args[1] and len(args[0]) >= SPEED_TEST:
            record.speed_tests.append((len(args[0]), args[0].dtype))
            return args[0].new_zeros(()).expand(len(args[0]), args[1].shape[1])
        if operator is torch.ops.aten.histc.default and is_on_card(args[0]):  # only CUDA's takes integers
            return operator(args[0].double(), *args[1:], **kwargs).to(args[0].dtype)
        return operator(*args, **kwargs)
    finally:
        this_thread.in_kernel = before


def copy(operator, args, kwargs):
    non_blocking = args[2] if args[2:] else kwargs.get("non_blocking")
    for destination, source in zip(tensors_in(args[:1]), tensors_in(args[1:2]), strict=True):
        if place_of(destination) == UNDECIDED:
            put(destination, place_of(source))
        count_copy(place_of(source), place_of(destination), destination.nbytes, non_blocking, "copy_")
    return run_kernel(operator, args, kwargs)


def compute(operator, args, kwargs):
    """Check an operation, run it on the CPU, and tag what it made."""
    name, inputs = operator._opname, list(tensors_in([*args, *kwargs.values()]))
    places = [place_of(tensor) for tensor in inputs]
    if CARD in places:
        place = CARD
        if HOST in places:
            check_mixture(operator, args, kwargs)
        masks = name == "index" and any(tensor.dtype == torch.bool and is_on_card(tensor) for tensor in inputs[1:])
        if name == "_local_scalar_dense":
            count_copy(CARD, HOST, args[0].itemsize, False, "item")
        elif name in WAIT_FOR_THE_CARD or masks:
            record.wait("read", name)
    else:
        # A scalar of the host may go with tensors of the card, so it decides nothing for the undecided.
        decided = any(each == HOST and tensor.ndim for tensor, each in zip(inputs, places, strict=True))
        place = HOST if decided or set(places) == {HOST} else UNDECIDED
    if UNDECIDED in places:
        for tensor in written_by(operator, args, kwargs):
            if place_of(tensor) == UNDECIDED:
                put(tensor, place)

    if (device := kwargs.get("device")) is not None:
        # Python's factories always give pin_memory, and those of C++ do not. Only Python's CPU means the host.
        if device.type != "cpu" or ("pin_memory" in kwargs and name != "_to_copy"):
            place = place_named(device)
        if device.type == "cuda":
            kwargs = kwargs | {"device": torch.device("cpu")}
    if pinned := kwargs.get("pin_memory"):
        if place == CARD:
            refuse(f"{operator} pins a tensor on the card")
        kwargs = kwargs | {"pin_memory": False}
    if place == CARD and kwargs.get("generator") is not None:
        refuse(f"{operator} draws on the card from a generator of the host")

    result = run_kernel(operator, args, kwargs)
    old_storages = [storage_of(tensor) for tensor in inputs]
    for tensor in tensors_in([result]):
        if storage_of(tensor) not in old_storages:  # a view stays where its base is
            put(tensor, place)
    if pinned and place_of(result):
        storage_of(result).pinned = True
    return result


class Checks(TorchDispatchMode):
    """It sees every operation of its thread, in backward too."""

    @classmethod
    def ignore_compile_internals(cls):
        return True  # or torch.compile would compile nothing under this mode

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented  # we then see what it does with its local tensors
        if operator.namespace in COLLECTIVE_LIBRARIES:
            check_collective(operator, args)
            return run_kernel(operator, args, kwargs)
        if operator.namespace not in KERNEL_LIBRARIES and any(map(is_on_card, tensors_in(args))):
            # Its body runs as it would without a mode around it, which torch.func needs.
            with torch.overrides.enable_reentrant_dispatch(), torch._C._AutoDispatchBelowAutograd(), self:
                return operator.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)
        if operator._opname in ("copy_", "_foreach_copy_"):
            return copy(operator, args, kwargs)
        if operator._opname in TAKE_ANY_TENSORS:
            return run_kernel(operator, args, kwargs)
        return compute(operator, args, kwargs)


class Graph(TorchDispatchMode):
    """A CUDA graph. It repeats the operations that it has seen on the same memory, and none of the Python between."""

    def __init__(self):
        super().__init__()
        self.operations, self.overwritten = [], []

    def __exit__(self, *error):
        super().__exit__(*error)
        while self.overwritten:  # a real capture runs nothing
            Tensor.copy_(*self.overwritten.pop())

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.overwritten += [(tensor, tensor.clone()) for tensor in written_by(operator, args, kwargs or {})]
        waits, result = len(record.events), operator(*args, **kwargs or {})
        if record.events[waits:]:
            refuse(f"{operator} waits for the card while a graph is captured")
        self.operations.append((operator, args, kwargs or {}, list(tensors_in([result]))))
        return result

    def replay(self):
        with torch.autocast("cpu", enabled=False):
            for operator, args, kwargs, results in self.operations:
                for old, new in zip(results, tensors_in([operator(*args, **kwargs)]), strict=True):
                    if storage_of(old) is not storage_of(new):
                        old.copy_(new)


class Move(torch.autograd.Function):
    """A copy between the host and the card. Its gradient goes back the other way."""

    @staticmethod
    def forward(ctx, tensor, place, non_blocking, options):
        ctx.device, ctx.dtype = tensor.device, tensor.dtype
        moved = put(Real.to(tensor, "cpu", copy=True, **options), place)
        count_copy(place_of(tensor), place, moved.nbytes, non_blocking, "cpu")
        return moved

    @staticmethod
    def backward(ctx, gradient):
        return gradient.to(ctx.device, ctx.dtype), None, None, None


def to(tensor, *args, **kwargs):
    if this_thread.in_kernel or place_of(tensor) is None:
        return Real.to(tensor, *args, **kwargs)
    if args and isinstance(args[0], Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    always_copy = kwargs.pop("copy", False)
    device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
    options = {"dtype": dtype, "memory_format": layout or torch.preserve_format}
    place = place_of(tensor) if device is None else place_named(device)
    if place not in (None, place_of(tensor)):
        return Move.apply(tensor, place, non_blocking, options)
    return Real.to(tensor, None if place else device, copy=always_copy, **options)


def from_data(factory):
    """torch.tensor and its like fill a tensor out of the dispatch mode's sight."""

    def make(data, *args, device=None, pin_memory=False, **kwargs):
        if device is None or place_named(device) is None:
            made = factory(data, *args, device=device, **kwargs)
        else:
            made = factory(data, *args, device="cpu", **kwargs).to(device)
        made = made.pin_memory() if pin_memory else made
        return made.detach().requires_grad_() if kwargs.get("requires_grad") else made

    return make


def seems_on_card(tensor):
    return not this_thread.in_kernel and is_on_card(tensor)


def device_of(tensor):
    return torch.device("cuda", torch.cuda.current_device()) if seems_on_card(tensor) else Real.device.__get__(tensor)


def tolist(tensor):
    if seems_on_card(tensor):
        count_copy(CARD, HOST, tensor.nbytes, False, "tolist")
    return Real.tolist(tensor)


def numpy(tensor, force=False):
    if seems_on_card(tensor) and not force:
        refuse("numpy() of a tensor on the card")
    return Real.numpy(tensor.cpu(), force=force)


def is_pinned(tensor):
    return getattr(storage_of(tensor), "pinned", False)


def pin_memory(tensor):
    """FSDP counts on a tensor that is pinned already staying where it is."""
    if is_on_card(tensor):
        refuse("pin_memory() of a tensor on the card")
    pinned = tensor if is_pinned(tensor) else tensor.clone()
    storage_of(pinned).pinned = True
    return pinned


def set_grad(tensor, gradient):
    if gradient is not None and {place_of(tensor), place_of(gradient)} == {CARD, HOST}:
        refuse(f"a tensor on the {place_of(tensor)} gets a gradient on the {place_of(gradient)}")
    Real.grad.__set__(tensor, gradient)


def clone_storage(storage):
    """copy.deepcopy of a tensor comes here."""
    clone = torch.UntypedStorage(storage.nbytes(), device=storage.device)
    clone.place = getattr(storage, "place", HOST)
    return clone.copy_(storage)


def with_checks(function):
    def checked(*args):
        checked_already = any(isinstance(mode, Checks) for mode in _get_current_dispatch_mode_stack())
        with nullcontext() if checked_already else Checks():
            return function(*args)

    return checked


def grouped_by_device(lists, with_indices=False, real=torch._C._group_tensors_by_device_and_dtype):
    """torch's own grouping is in C++, where every tensor is on the CPU. Clipping would copy its factor there."""
    return {(group[0][0][0].device, dtype): group for (_, dtype), group in real(lists, with_indices).items()}


def install():
    """For the rest of this process, in this thread and in all that start later."""
    torch._C._group_tensors_by_device_and_dtype = grouped_by_device
    Tensor.device = property(device_of)
    Tensor.is_cuda = property(lambda tensor: tensor.device.type == "cuda")
    Tensor.is_cpu = property(lambda tensor: tensor.device.type == "cpu")
    Tensor.grad = property(Real.grad.__get__, set_grad, Real.grad.__delete__)
    Tensor.get_device = lambda tensor: tensor.device.index if tensor.is_cuda else -1
    Tensor.to, Tensor.tolist = to, tolist
    Tensor.cpu = lambda tensor: tensor.to("cpu")
    Tensor.cuda = lambda tensor, device="cuda", **options: tensor.to(device, **options)
    Tensor.type_as = lambda tensor, other: tensor.to(other)
    Tensor.numpy, Tensor.pin_memory, Tensor.is_pinned = numpy, pin_memory, is_pinned
    Tensor.record_stream = lambda tensor, stream: None
    Tensor.new_tensor = lambda like, data, **options: torch.tensor(
        data, **{"dtype": like.dtype, "device": like.device} | options
    )
    _device_constructors()  # `with torch.device(...)` caches this list, which must have the real torch.tensor
    torch.tensor, torch.as_tensor = from_data(torch.tensor), from_data(torch.as_tensor)
    torch.UntypedStorage.clone = clone_storage

    # A mode belongs to one thread. The callbacks of a collective's future run in gloo's, which Python did not start.
    threading.Thread._bootstrap_inner = with_checks(threading.Thread._bootstrap_inner)
    then, add_done_callback = torch.Future.then, torch.Future.add_done_callback
    torch.Future.then = lambda future, callback: then(future, with_checks(callback))
    torch.Future.add_done_callback = lambda future, callback: add_done_callback(future, with_checks(callback))
    Checks().__enter__()
