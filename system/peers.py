"""Infrequent messages between the ranks: who is alive, when to stop, and which error ended the run.

It is JSON in torch's key-value store, where a rank may wait for as long as the others are alive: a thread in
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

from errors import LOST_CONTACT, RESUME, SILENT, Cause, first_line
from system import console, launcher, network, restart, storage
from system.launcher import Mark
from system.state_lock import StateLock

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
BEAT = 0.25  # seconds
SUSPECT, IMPATIENT = 3, 6  # seconds of silence: before we give up a rank whose PC has left, and before a stop does
CHORES: list[Callable[[], None]] = []


@contextmanager
def at_the_end(chore: Callable[[], None]) -> Iterator[None]:
    """Run `chore` when the block ends, like `finally`, but also if another thread calls leave()."""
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
    """This rank's channel to the others, from before the process groups exist until the process ends."""

    owns_process = True  # whether it may end the process, which a notebook's run may not

    def __init__(self, rank: int, local_rank: int, size: int, timeout: float) -> None:
        self.rank, self.local_rank, self.size, self.timeout = rank, local_rank, size, timeout
        self.node = int(os.environ.get("GROUP_RANK", "0"))
        self.stop = threading.Event()
        self.has_work_to_save = False  # until it has, a stop simply ends the process
        self.discreet = False  # a federated client's errors may quote its text or its file names
        self.may_restart = False  # whether the script lets its ranks start afresh: see restart.py
        self.recovery: restart.Recovery | None = None  # once there is a plan, if all of them may
        self.gathers = 0
        self.parent = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        self.store = self.open_store()
        self.side_line = cast(Any, self.store).clone()  # a connection is busy for as long as torch waits on it
        self.heard = dict.fromkeys(range(size), time.monotonic())
        self.failing = threading.Lock()
        self.state_lock = StateLock()
        self.last_resort: Callable[[], None] | None = None  # saves the run without the others
        self.on_failure: Callable[[], None] = lambda: None  # records in the run's folder that it has failed
        self.closed = threading.Event()
        self.watch_over_the_process()

    def watch_over_the_process(self) -> None:
        # Python runs a signal handler only when the main thread is between two bytecodes. This socket
        # tells the watcher at once, even in the middle of a long backward pass.
        self.signals, self.wakeup = socket.socketpair()
        self.wakeup.setblocking(False)
        signal.set_wakeup_fd(self.wakeup.fileno(), warn_on_full_buffer=False)
        for number in STOP_SIGNALS:
            # Under nohup, a lone process stays deaf to SIGHUP. torchrun passes it on regardless, then kills.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN or "RANK" in os.environ:
                signal.signal(number, lambda *_: self.stop.set())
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
        if folder := self.folder_of_plain_torchrun():
            return self.own_store(folder / f"store-{restart.note().count}")
        store, _, _ = next(dist.rendezvous("env://", timeout=timedelta(seconds=max(self.timeout, 60))))
        # torchrun keeps its store across restarts, with the dead workers' addresses still in it.
        attempt = f"{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}.{restart.note().count}"
        return dist.PrefixStore(f"attempt-{attempt}", store)

    def folder_of_plain_torchrun(self) -> Path | None:
        """On one PC, torchrun's private folder for this attempt. launch.py needs none, since its store is closed."""
        named = os.environ.get("TORCHELASTIC_ERROR_FILE")  # ATTEMPT/LOCAL_RANK/error.json
        return Path(named).parent.parent if named and launcher.one_pc() and launcher.FOLDER not in os.environ else None

    def own_store(self, note: Path) -> dist.Store:
        """Anybody on the network can write in torchrun's store. So rank 0 opens one on loopback, and notes its port."""
        timeout = timedelta(seconds=max(self.timeout, 60))
        if self.rank == 0:
            store: dist.TCPStore = network.store_on(network.LOOPBACK, 0)
            store.set_timeout(timeout)
            storage.write_text(note, str(store.port))
            return store
        while not note.exists():
            if os.getppid() != self.parent:
                leave(1)
            time.sleep(0.02)
        return dist.TCPStore(network.LOOPBACK, int(note.read_text()), timeout=timeout)

    def part(self) -> None:
        """Meet the others a last time. The store may end with rank 0, so that one waits until all are done with it."""
        self.gather()
        self.closed.set()
        with suppress(RuntimeError):
            self.store.set(f"parted/{self.rank}", "")
            if self.rank == 0:
                self.store.wait([f"parted/{rank}" for rank in range(self.size)])

    def close(self) -> None:
        self.has_work_to_save = True  # a late signal must not be reported as an early one
        self.part()
        launcher.mark(Mark.ENDED)
        for thread in self.threads:
            thread.join(5)  # a thread that is inside torch while Python shuts down aborts the process

    def gather(self, value: Any = None) -> list[Any]:
        """Collect every rank's JSON value, by rank. It is also a barrier, which waits as long as the others live."""
        self.gathers += 1
        keys = [f"gather/{self.gathers}/{rank}" for rank in range(self.size)]
        self.store.set(keys[self.rank], mine := json.dumps(value))
        self.store.wait(keys, timedelta(days=20))  # asking again and again would outweigh a round of --outer-bits 1
        values = list(map(json.loads, self.store.multi_get(keys)))
        values[self.rank] = json.loads(mine)  # any PC can write in the store, and a rank trusts its own value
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
        beats, due = dict.fromkeys(range(self.size), 0), 0.0
        try:
            while not self.closed.is_set():
                if time.monotonic() >= due:
                    due = time.monotonic() + min(1, self.timeout / 8)
                    for rank in beats:
                        count = self.side_line.add(f"beat/{rank}", int(rank == self.rank))
                        if count != beats[rank]:
                            beats[rank], self.heard[rank] = count, time.monotonic()
                if self.side_line.add("news", int(self.stop.is_set())):
                    self.read_news()
                self.closed.wait(BEAT)
        except RuntimeError:
            if not self.closed.wait(4 * BEAT):  # the main thread may know more
                self.lose(f"{LOST_CONTACT} (the first PC has gone): it died, or the network is down")

    def longest_silence(self) -> float:
        return time.monotonic() - min(self.heard.values())

    def read_news(self) -> None:
        if self.side_line.add("stop", int(self.stop.is_set())):
            self.stop.set()
        if self.side_line.check(["error"]):
            if self.discreet:  # we may be about to meet it too, and know more then
                time.sleep(2 * BEAT)
            message, cause = json.loads(self.side_line.get("error"))
            self.fail(message, cause=Cause(cause))
        if self.side_line.add("abandon", int(self.stop.is_set() and not self.has_work_to_save)):
            console.say("stopped before training began")
            time.sleep(3 * BEAT)  # the store may end with us, and the others must read this first
            leave(0)

    def watch(self) -> None:
        """Watch for signals and silent ranks. This thread never uses the network, so it can always end the process."""
        launcher.mark(Mark.STARTED)
        looked, interrupted = time.monotonic(), math.inf
        while not self.closed.is_set():
            signals = set(self.signals.recv(64)) if select.select([self.signals], [], [], BEAT)[0] else set()
            if signals & set(STOP_SIGNALS):
                self.stop.set()
            if signal.SIGINT in signals:
                if time.monotonic() > interrupted + 1:  # a second Ctrl-C, and not the first one passed on
                    leave(128 + signal.SIGINT)  # whatever was being written has no name yet
                interrupted = min(interrupted, time.monotonic())
            if launcher.marked(Mark.STOP):
                self.stop.set()
            if self.parent is not None and os.getppid() != self.parent:
                leave(1)  # torchrun was killed, and an orphan would hold the GPU and the run's lock
            now = time.monotonic()
            if now - looked > 4 * BEAT:  # we were suspended, which says nothing about the others
                self.heard = dict.fromkeys(self.heard, now)
            looked = now
            hurried = self.stop.is_set() and self.last_resort and self.timeout > IMPATIENT
            limit, flag = (IMPATIENT, "") if hurried else (self.timeout, " (--timeout)")
            silent = [rank for rank, when in self.heard.items() if now - when > limit and rank != self.rank]
            message = (
                silent and f"rank {silent[0]} {SILENT} {limit:g} s{flag}: it hangs, or its PC or the network is down"
            )
            if not message and self.longest_silence() > SUSPECT and launcher.marked(Mark.BROKEN_UP):
                message = f"{LOST_CONTACT} (its PC has left): it died, or the network is down"
            if message and not self.failing.locked():
                threading.Thread(target=self.lose, args=[message], daemon=True).start()

    def lose(self, what: str) -> NoReturn:
        """End every rank, since one of them or the link to it has gone."""
        self.fail(f"{what}; {RESUME}", cause=Cause.LOST)

    def fail(self, message: str, details: str = "", instead: str = "", cause: Cause = Cause.ERROR) -> NoReturn:
        """End every rank, with the first error that any of them met printed once on each PC.

        If `instead` is given, the others are told that, and neither the message nor its cause.
        """
        self.state_lock.give_up()
        self.failing.acquire()  # never released: a second failing thread waits here for the exit
        first, prints = (message, cause), self.local_rank == 0

        def agree() -> None:
            nonlocal first, prints
            with suppress(RuntimeError):
                prints = self.side_line.add(f"printer/{self.node}", 1) == 1
                told = json.dumps([instead, Cause.ERROR] if instead else first)
                words, why = json.loads(self.side_line.compare_set("error", "", told))
                self.side_line.add("news", 1)
                first = first if instead else (words, Cause(why))

        asking = threading.Thread(target=agree, daemon=True)
        asking.start()
        asking.join(1)
        verdict, cause = first
        if cause == Cause.RESTART:
            self.start_again(restart.Note(**json.loads(verdict)), prints)
        if (save := self.last_resort) and cause != Cause.DIVERGED:
            self.save_alone(save)
        with suppress(OSError):  # the failure may be a full disk
            self.on_failure()
        if verdict == message:
            sys.stderr.write(console.printable(details, keep="\n"))
        if prints:
            console.show_error(verdict)
        launcher.mark(Mark.LOST, cause == Cause.LOST)
        launcher.mark(Mark.CRASHED if cause == Cause.CRASHED else Mark.ERROR, cause != Cause.LOST)
        launcher.mark(Mark.ENDED)  # torchrun may hang on a link that is gone
        if self.size > 1:
            time.sleep(3 * BEAT)  # let the others read the cause before our exit breaks their connections
        leave(1)

    def start_again(self, note: restart.Note, prints: bool) -> NoReturn:
        """Save and restart this process. All ranks do, since any may be stuck in a collective with the failed one."""
        if prints:
            is_the_compiler = note.compile_failure != restart.note().compile_failure
            what = "torch.compile has failed" if is_the_compiler else f"rank {note.ran_out} has run out of memory"
            console.aside(f"{what}; all ranks drop this step and start again")
        if save := self.last_resort or (self.recovery and self.recovery.save):
            self.save_alone(save)
        with suppress(RuntimeError):  # the next start will find that the first PC has gone
            self.side_line.add("restarting", 1)
            deadline = time.monotonic() + self.timeout
            while self.side_line.add("restarting", 0) < self.size and time.monotonic() < deadline:
                time.sleep(BEAT)
        for chore in list(CHORES):
            chore()
        restart.again(note)

    def save_alone(self, save: Callable[[], None]) -> None:
        with launcher.saving(self.local_rank):
            time.sleep(4 * BEAT if self.local_rank else 0)  # the PC's first rank saves, if it can
            try:
                if self.state_lock.hold_for_good():
                    save()
            except Exception as error:  # only this thread can end the process now
                console.warn(f"this PC could not save ({first_line(error)})")
