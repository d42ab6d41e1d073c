"""From an exception on any rank to one `error:` line, and the end of all ranks."""

import os
import re
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

import errors
from errors import LOST_CONTACT, NCCL_FAILED, RESUME, Cause, Diverged, UserError, compiler_reason, first_line
from system import console, hub, memory, restart
from system.peers import Peers, leave

NO_DEVICE_MEMORY = "out of memory|_STATUS_ALLOC_FAILED"  # the second is cuBLAS's way to say it
NO_MEMORY = f"{NO_DEVICE_MEMORY}|can't allocate mem|could not create a primitive$"  # and the last is oneDNN's


def _is_out_of_memory(error: BaseException, host_too: bool = True) -> bool:
    if isinstance(error, torch.OutOfMemoryError) or (host_too and isinstance(error, MemoryError)):
        return True
    if isinstance(error, UserError):  # it may quote anything
        return False
    if error.__cause__ and _is_out_of_memory(error.__cause__, host_too):  # torch's pipeline wraps what a stage raises
        return True
    return bool(re.search(NO_MEMORY if host_too else NO_DEVICE_MEMORY, str(error)))


def diagnose(error: BaseException) -> tuple[str | None, Cause]:
    """Return the error line for a failure, or None if it is a bug, and its cause.

    Our own errors have types. torch raises RuntimeError for most of its own, so this one place has to read them.
    """
    text = str(error)
    if line := hub.fault_behind(error) or errors.missing_package(error):
        return str(line), Cause.ERROR
    if isinstance(error, UserError):
        return text, Cause.DIVERGED if isinstance(error, Diverged) else Cause.ERROR
    if _is_out_of_memory(error):
        fix = "lower --micro-batch-size, or add --activation-checkpointing"
        if restart.note().ran_out is not None:
            fix = "the planner can save no more with these flags, so close other programs"
        return f"rank {os.environ.get('RANK', '0')} ran out of memory; {fix}, and {RESUME}", Cause.ERROR
    if isinstance(error, torch._dynamo.exc.ShortenTraceback):  # what the compiler's back end raises
        fix = "it needs g++ and python3-dev, so install them, or give --no-compile in place of any --compile"
        return f"--compile failed ({compiler_reason(error)}); {fix}", Cause.ERROR
    if "NCCL" in text and isinstance(error, RuntimeError):
        fix = "if no PC is down, try launch.sh, which tests the link, or --backend gloo"
        return f"{NCCL_FAILED} ({text.strip().splitlines()[-1][:300]}); {fix}", Cause.LOST
    if re.search("No space left on device|Disk quota exceeded", text):
        return f"the disk is full ({first_line(error)}); free some space, and {RESUME}", Cause.ERROR
    if "File too large" in text:
        fix = "raise `ulimit -f`, or use a disk that is not FAT32, which allows 4 GiB a file"
        return f"a file is larger than this PC allows ({first_line(error)}); {fix}, and {RESUME}", Cause.ERROR
    if isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo" in text.lower()):
        detail = re.sub(r"\[[^]]*\.(cc|cpp|h):\d+\] ", "", first_line(error)).split(". ")[0]
        return f"{LOST_CONTACT} ({detail}): it died, or its PC or the network is down; {RESUME}", Cause.LOST
    if isinstance(error, OSError) and error.filename:
        return f"cannot use {error.filename}: {error.strerror}; check the path and its permissions", Cause.ERROR
    return None, Cause.CRASHED if isinstance(error, RuntimeError) and "CUDA error" in text else Cause.ERROR


def explain(error: BaseException) -> str | None:
    """Return the error line for a failure, or None if it is a bug."""
    return diagnose(error)[0]


def _start_again_if_out_of_memory(error: BaseException, peers: Peers) -> None:
    # A card's plan makes room at the host's cost, so it is no cure for a lack of host memory.
    recovery = None if peers.stop.is_set() else peers.recovery
    if not (recovery and _is_out_of_memory(error, recovery.computes_on_host)):
        return
    link: BaseException | None = error
    while link:  # the frames hold the step's activations, and even a new thread needs memory
        traceback.clear_frames(link.__traceback__)
        link = link.__cause__
    memory.give_back_host_memory()
    if note := recovery.next_note(peers.rank):
        peers.fail(note.as_json(), cause=Cause.RESTART)
    if recovery.may_stop_compiling:  # the plan can only guess what compiled code keeps
        peers.fail(recovery.note_without_compiler("it ran out of memory").as_json(), cause=Cause.RESTART)


def _is_from_compiled_code(error: BaseException) -> bool:
    """Tell by the traceback whether a compiled kernel failed. Triton and gcc raise exceptions of any type."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    if re.search("(CUDA|HIP) error", str(error)):  # a faulty kernel shows only when the host next waits for the card
        return True
    if any(re.search(r"/(torch/(_dynamo|_inductor|_functorch)|triton)/", file) for file in files):
        return True
    return bool(error.__cause__ and _is_from_compiled_code(error.__cause__))


def _start_again_if_the_compiler_failed(error: BaseException, peers: Peers) -> None:
    recovery = None if peers.stop.is_set() else peers.recovery
    if not (recovery and recovery.may_stop_compiling and _is_from_compiled_code(error)):
        return
    if isinstance(error, torch._dynamo.exc.TorchDynamoException) or not explain(error):  # else it has a known cause
        note = recovery.note_without_compiler(compiler_reason(error))
        peers.fail(note.as_json(), cause=Cause.RESTART)


@contextmanager
def errors_end_all_ranks(peers: Peers) -> Iterator[None]:
    try:
        yield
        peers.close()
    except Exception as error:
        _start_again_if_out_of_memory(error, peers)
        _start_again_if_the_compiler_failed(error, peers)
        message, cause = diagnose(error)
        details = traceback.format_exc() if message is None or os.environ.get("HOMETRAIN_TRACEBACK") else ""
        message = message or f"rank {peers.rank} failed with {type(error).__name__}: {first_line(error)}"
        vague = f"rank {peers.rank} has ended with an error, which its own screen shows"
        peers.fail(message, details, vague if peers.discreet and cause != Cause.LOST else "", cause)


@contextmanager
def ranks_may_restart(peers: Peers) -> Iterator[None]:
    """Let the ranks start the script again from inside this block: without a slow card, or in less memory."""
    peers.may_restart = restart.is_possible()
    try:
        yield
    except restart.LeaveOut as wish:
        peers.part()
        restart.with_only(peers.rank, peers.size, wish)


@contextmanager
def flag_errors_printed_once() -> Iterator[None]:
    """Print a mistake in the flags only once, though every rank finds it before it can talk to the others."""
    console.make_safe()
    if not console.speaks() and {"-h", "--help", "--help-all"} & set(sys.argv):
        leave(0)
    try:
        yield
    except UserError as error:
        if console.speaks():
            console.show_error(str(error))
        else:
            time.sleep(20)  # our exit would make torchrun kill the speaker; its exit ends this sleep
        leave(2)
