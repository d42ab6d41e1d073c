"""Start Python commands without the seconds that importing torch and transformers takes.

A server imports them once, and each command is a fork of it. So are the workers of a torchrun among the commands.
A fork is orphaned at once, and adopted by the process that asked for it, so signals, exit statuses and
parents are those of an ordinary start. Variables that are read at start-up or on import are the server's.
"""

import ctypes
import gc
import json
import os
import runpy
import socket
import subprocess
import sys
import time
from pathlib import Path

PR_SET_CHILD_SUBREAPER = 36
POOL_IMPORTS = "peft opacus bitsandbytes torch.distributed.fsdp torch.distributed.optim torch.distributed.pipelining"
SERVERS = {}


def adopt_orphans():
    assert ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0


class Forked(subprocess.Popen):
    """A Popen whose process comes from the server at the other end of `line`."""

    def __init__(self, line, command, env, cwd=".", log=None):
        self.line = line
        self.job = {"command": list(map(str, command)), "env": env, "cwd": str(cwd), "log": log and str(log)}
        super().__init__(command)

    def _execute_child(self, *_):
        self.line.sendall(f"{json.dumps(self.job)}\n".encode())
        self.pid, self._child_created = int(self.line.recv(32)), True


def with_forked_launchers(line):
    """For a lab, whose launcher starts another for each team."""

    class Popen(subprocess.Popen):
        def __new__(cls, command, *arguments, **options):
            if options.get("start_new_session") and str(command[1]).endswith("launch.py"):
                return Forked(line, command, dict(os.environ), os.getcwd())
            return super().__new__(cls)

    return Popen


def open_server(env):
    """A line to a server, which ends with this process. All who ask for the same variables share one."""
    key = frozenset(item for item in env.items() if item not in os.environ.items())
    if key not in SERVERS:
        adopt_orphans()
        SERVERS[key], theirs = socket.socketpair()
        with theirs:
            subprocess.Popen([sys.executable, "-u", __file__], stdin=theirs, stdout=subprocess.DEVNULL, env=env)
    return SERVERS[key].dup()


def server_for_pools():
    """It has imported the extras, and sees no card, since CUDA survives no fork."""
    return open_server(os.environ | {"WARM_IMPORTS": POOL_IMPORTS, "CUDA_VISIBLE_DEVICES": ""})


def serve(line):
    """Returns only in a fork, which has then taken on its job's surroundings."""
    with line, line.makefile() as requests:
        for request in requests:
            if os.fork():
                os.wait()
                continue
            middle = os.getpid()
            if os.fork():
                os._exit(0)
            while os.getppid() == middle:
                time.sleep(0.001)
            job = json.loads(request)
            enter(job)
            line.sendall(str(os.getpid()).encode())
            return job["command"]
    os._exit(0)


def enter(job):
    os.setsid()
    os.chdir(job["cwd"])
    os.environ.clear()
    os.environ.update(job["env"])
    if "RANK" in os.environ:
        Path("/proc/self/comm").write_text(f"RANK={os.environ['RANK']}")  # /proc/self/environ stays the server's
    if job["log"]:
        with open(job["log"], "w") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)


def main():
    import numpy
    import torch.distributed.run
    import transformers.conversion_mapping
    from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler

    for name in ("AutoTokenizer", "AutoModelForCausalLM", "GPT2LMHeadModel", "LlamaForCausalLM"):
        getattr(transformers, name)
    transformers.conversion_mapping.get_checkpoint_conversion_mapping("llama")  # it compiles every family's patterns
    for name in os.environ.get("WARM_IMPORTS", "").split():
        __import__(name)
    gc.freeze()  # or a fork's first gc.collect() would touch, and so copy, every page of these imports
    line = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    command = serve(line)

    # A second server, for this command's workers: torchrun itself will have threads, and cannot fork safely.
    while "RANK" not in os.environ:
        ours, theirs = socket.socketpair()
        if os.fork():
            theirs.close()
            adopt_orphans()
            SubprocessHandler._popen = lambda _, command, env: Forked(ours, command, env)  # noqa: B023
            subprocess.Popen = with_forked_launchers(ours)
            break
        ours.close()
        command = serve(theirs)

    if "TORCH_CPP_LOG_LEVEL" in os.environ:  # torch read it on import, and this makes it look again
        ctypes.CDLL(str(next(Path(torch.__file__).parent.glob("lib/libc10.*"))))._ZN3c1011initLoggingEv()
    torch.seed()  # or all ranks would draw the same numbers, even without a seed
    numpy.random.seed()
    sys.argv = command[2:] if command[1] in ("-u", "-m") else command[1:]
    if sys.argv[0] == "torch.distributed.run":
        torch.distributed.run.main()
    else:
        sys.path[0] = os.path.dirname(sys.argv[0])
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
