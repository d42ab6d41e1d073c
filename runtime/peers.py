"""A rank's line to the others for all that is rare: who is there, when to stop, and which error ended the run.

It is JSON in torchrun's key-value store, where a rank may wait for as long as the others are alive: a thread in
each rank keeps a heartbeat going. It never touches a GPU.
"""

import json
import math
import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn, cast

import torch.distributed as dist

from errors import RESUME
from runtime import console

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
BEAT = 0.25  # seconds
CHORES: list[Callable[[], None]] = []


@contextmanager
def at_the_end(chore: Callable[[], None]) -> Iterator[None]:
    """Like `finally`, but also if another thread calls leave()."""
    CHORES.append(chore)
    try:
        yield
    finally:
        CHORES.remove(chore)
        chore()


def leave(status: int) -> NoReturn:
    """Exit now. An ordinary exit would wait for collectives that a lost rank will never join."""
    for chore in list(CHORES):
        chore()
    sys.stdout.flush()
    os._exit(status)


class Peers:
    """This rank's line to the others, from before the process groups exist until the process ends."""

    def __init__(self, rank: int, local_rank: int, size: int, timeout: float) -> None:
        self.rank, self.local_rank, self.size, self.timeout = rank, local_rank, size, timeout
        self.node = int(os.environ.get("GROUP_RANK", "0"))
        self.stop = threading.Event()
        self.has_work_to_save = False  # until it has, a stop simply ends the process
        self.discreet = False  # a federated client's errors may quote its text or its file names
        self.gathers = 0
        self.parent = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        self.store = self.open_store()
        self.side_line = cast(Any, self.store).clone()  # a connection is busy for as long as torch waits on it
        self.heard = dict.fromkeys(range(size), time.monotonic())
        self.failing = threading.Lock()
        # Python runs a signal handler only when the main thread is between two bytecodes. This socket
        # tells the watcher at once, even in the middle of a long backward pass.
        self.signals, self.wakeup = socket.socketpair()
        self.wakeup.setblocking(False)
        signal.set_wakeup_fd(self.wakeup.fileno(), warn_on_full_buffer=False)
        for number in STOP_SIGNALS:
            # Under nohup, a lone process stays deaf to SIGHUP. torchrun passes it on regardless, then kills.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN or "RANK" in os.environ:
                signal.signal(number, lambda *_: self.stop.set())
        self.closed = threading.Event()
        self.threads = [threading.Thread(target=job, daemon=True) for job in (self.watch, self.listen)]
        for thread in self.threads:
            thread.start()

    def open_store(self) -> dist.Store:
        if "RANK" not in os.environ:
            return dist.HashStore()
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            try:
                socket.create_connection((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])), 60).close()
            except ConnectionRefusedError:
                leave(1)  # torchrun opens the store before it starts us, so it was killed during our imports
        store, _, _ = next(dist.rendezvous("env://", timeout=timedelta(seconds=max(self.timeout, 60))))
        # torchrun keeps its store across restarts, with the dead workers' addresses still in it.
        return dist.PrefixStore(f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}", store)

    def close(self) -> None:
        self.has_work_to_save = True  # a late signal must not be reported as an early one
        self.gather()
        self.closed.set()
        for thread in self.threads:
            thread.join(5)  # a thread that is inside torch while Python shuts down aborts the process

    def gather(self, value: Any = None) -> list[Any]:
        """Every rank's JSON value, by rank. Also a barrier, which waits for as long as the others live."""
        self.gathers += 1
        keys = [f"gather/{self.gathers}/{rank}" for rank in range(self.size)]
        self.store.set(keys[self.rank], json.dumps(value))
        began = time.monotonic()
        while not self.store.check(keys):
            time.sleep(min(0.1, 0.002 + (time.monotonic() - began) / 20))
        values = [json.loads(self.store.get(key)) for key in keys]
        self.store.delete_key(f"gather/{self.gathers - 1}/{self.rank}")  # all have come here, so all have read it
        return values

    def from_rank_0(self, work: Callable[[], Any]) -> Any:
        return self.gather(work() if self.rank == 0 else None)[0]

    @contextmanager
    def one_per_pc_first(self) -> Iterator[None]:
        """One rank on each PC runs the block and fills a cache; then the others run it and find it filled."""
        if self.local_rank != 0:
            self.gather()
        yield
        if self.local_rank == 0:
            self.gather()
        self.gather()

    def listen(self) -> None:
        """Send our heartbeat and stop request, and read the others'. Blocks if the network is gone."""
        beats = dict.fromkeys(range(self.size), 0)
        try:
            while not self.closed.is_set():
                for rank in beats:
                    count = self.side_line.add(f"beat/{rank}", int(rank == self.rank))
                    if count != beats[rank]:
                        beats[rank], self.heard[rank] = count, time.monotonic()
                if self.side_line.add("stop", int(self.stop.is_set())):
                    self.stop.set()
                if self.side_line.check(["error"]):
                    if self.discreet:  # we may be about to meet it too, and know more then
                        time.sleep(2 * BEAT)
                    self.fail("")
                if self.side_line.add("abandon", int(self.stop.is_set() and not self.has_work_to_save)):
                    console.say("stopped before training began")
                    time.sleep(2 * BEAT)  # the store may end with us, and the others must read this first
                    leave(0)
                self.closed.wait(BEAT)
        except RuntimeError:
            pass  # the store is gone, so the heartbeats stop and watch() or the main thread says so

    def watch(self) -> None:
        """Never talks to the network, so that nothing can keep it from ending the process."""
        launcher = os.environ.get("HOMETRAIN_LAUNCHER")
        if launcher:
            with suppress(OSError):
                Path(launcher, "started").touch()
        looked, interrupted = time.monotonic(), math.inf
        while not self.closed.is_set():
            signals = set(self.signals.recv(64)) if select.select([self.signals], [], [], BEAT)[0] else set()
            if signals & set(STOP_SIGNALS):
                self.stop.set()
            if signal.SIGINT in signals:
                if time.monotonic() > interrupted + 1:  # a second Ctrl-C, and not the first one passed on
                    leave(128 + signal.SIGINT)  # whatever was being written has no name yet
                interrupted = min(interrupted, time.monotonic())
            if launcher and Path(launcher, "stop").exists():
                self.stop.set()
            if self.parent is not None and os.getppid() != self.parent:
                leave(1)  # torchrun was killed, and an orphan would hold the GPU and the run's lock
            now = time.monotonic()
            if now - looked > 4 * BEAT:  # we were suspended, which says nothing about the others
                self.heard = dict.fromkeys(self.heard, now)
            looked = now
            silent = [rank for rank, when in self.heard.items() if now - when > self.timeout and rank != self.rank]
            if silent:
                self.fail(
                    f"rank {silent[0]} has been silent for {self.timeout:g} s (--timeout): it hangs, or its PC or "
                    f"the network is down; {RESUME}"
                )

    def fail(self, message: str, details: str = "", instead: str = "") -> NoReturn:
        """End every rank, with the first error that any of them met printed once on each PC.

        If `instead` is given, the others are told that, and not the message.
        """
        self.failing.acquire()  # never released: a second failing thread waits here for the exit
        verdict = {"message": message, "print": self.local_rank == 0}

        def agree() -> None:
            with suppress(RuntimeError):
                verdict["print"] = self.side_line.add(f"printer/{self.node}", 1) == 1
                first = self.side_line.compare_set("error", "", instead or message).decode()
                verdict["message"] = message if instead else first

        asking = threading.Thread(target=agree, daemon=True)
        asking.start()
        asking.join(1)
        if verdict["message"] == message:
            sys.stderr.write(console.printable(details, keep="\n"))
        if verdict["print"]:
            console.show_error(str(verdict["message"]))
        if self.size > 1:
            time.sleep(3 * BEAT)  # let the others read the cause before our exit breaks their connections
        leave(1)
