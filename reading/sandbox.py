"""Run a converter in a process of its own, under one limit on memory and time, whatever the format and the library.

The process serves one file after another, since starting it takes as long as a hundred small files do.
"""

import os
import pkgutil
import resource
import sys
import time
from functools import cache, lru_cache
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from subprocess import DEVNULL, Popen

from errors import first_line

MIB = 2**20


def limits(size: int) -> tuple[int, int]:
    """The MiB of memory and the seconds of CPU time that a file of this size may take."""
    return min(256 + 2000 * size // MIB, 4096), min(10 + 120 * size // MIB, 1800)


@cache
def _server(parent: int) -> tuple[Popen[bytes], Connection]:
    """Start the converter's process, once for each parent. It has its own session, so Ctrl-C does not reach it."""
    ours, theirs = Pipe()
    command, root = [sys.executable, "-m", __name__], Path(__file__).parents[1]
    return Popen(command, cwd=root, stdin=theirs.fileno(), stderr=DEVNULL, start_new_session=True), ours


@lru_cache(1)  # the first file is read once to learn its kind, and again for its tokens
def call(converter: str, content: bytes) -> str:
    """Return what `module:function` gives. Raise ValueError if it fails, and EOFError at a limit or a crash."""
    (process, pipe), reply = _server(os.getpid()), b""
    try:
        pipe.send_bytes(converter.encode())
        pipe.send_bytes(content)
        reply = pipe.recv_bytes()
    finally:
        if not reply or len(content) + len(reply) > MIB:  # after a large file it would keep memory that training needs
            process.kill()
            process.wait()
            _server.cache_clear()
    if reply.startswith(b"-"):
        raise ValueError(reply[1:].decode())
    return reply[1:].decode()


def _limit(kind: int, value: int) -> None:
    hard = resource.getrlimit(kind)[1]
    resource.setrlimit(kind, (value if hard == resource.RLIM_INFINITY else min(value, hard), hard))


def _serve(pipe: Connection) -> None:
    """Convert one file after another, until time or memory runs out or the parent has gone."""
    _limit(resource.RLIMIT_CORE, 0)
    while True:
        _limit(resource.RLIMIT_DATA, sys.maxsize)
        converter, content = pipe.recv_bytes().decode(), pipe.recv_bytes()
        memory, seconds = limits(len(content))
        in_use = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
        _limit(resource.RLIMIT_DATA, in_use + memory * MIB)
        _limit(resource.RLIMIT_CPU, int(time.process_time()) + 1 + seconds)
        try:
            pipe.send_bytes(f"+{pkgutil.resolve_name(converter)(content)}".encode(errors="ignore"))
        except MemoryError:
            raise
        except Exception as error:  # each library has kinds of its own
            pipe.send_bytes(f"-{type(error).__name__}: {first_line(error)}".encode(errors="ignore"))


if __name__ == "__main__":
    _serve(Connection(0))
