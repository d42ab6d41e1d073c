"""The rendezvous: which PCs are here? Each launcher keeps a store, and writes its status into the others' each second.

So no PC is needed by the rest. A new one knows only PC 0's address, and learns the others from PC 0's status.
Writing to a PC that has gone can block for minutes, so each has a thread. We read only our own store, and in a
thread too: it is out of reach once this PC has lost its address.
"""

import json
import math
import secrets
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import timedelta
from typing import Any

from torch.distributed import TCPStore

from errors import UserError
from system import network

MOST = 16  # PCs. Each listens on --master-port plus its number
EVERY, GONE = 1.0, 5.0  # seconds between two statuses, and without one before a PC counts as absent


def clock() -> float:
    """Read a clock that goes on while the PC sleeps, which Linux's monotonic clock does not."""
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


def token() -> str:
    return secrets.token_hex(4)


@dataclass(frozen=True)
class Status:
    pc: int
    address: str
    born: str = field(default_factory=token)  # names the launcher
    turn: str = field(default_factory=token)  # names its present wait, and the start that ends it
    has_checkpoint: bool = False
    team: dict[str, Any] | None = None  # the one that it trains with
    hears: dict[str, str] = field(default_factory=dict)  # addresses, by PC
    count: int = 0

    def reaches(self, others: Iterable["Status"]) -> bool:
        """Tell whether this PC has a link with each of the others, as every two PCs of a team must."""
        return all(str(other.pc) in self.hears and str(self.pc) in other.hears for other in others)


class Rendezvous:
    def __init__(self, pc: int, address: str, pc_0: str, port: int) -> None:
        self.mine, self.port = Status(pc, address), port
        self.addresses, self.past_addresses = {0: pc_0}, set[str]()
        self.inbox: dict[int, Status] = {}
        self.heard: dict[int, tuple[Status, float]] = {}
        self.here: dict[int, Status] = {}
        self.looked = self.changed = clock()
        self.rival = ""  # the address of another PC that has our number
        self.move(address)
        self.look()
        for other in range(MOST):
            threading.Thread(target=self.keep_in_touch, args=[other], daemon=True).start()

    def tell(self, **news: Any) -> None:
        self.mine = replace(self.mine, **news)

    def move(self, address: str) -> None:
        """Listen at a new address, as after a sleep or once the tunnel is up."""
        self.store = network.store_on(address, self.port + self.mine.pc, shared=False)
        self.past_addresses.add(address)
        self.addresses[self.mine.pc] = address
        self.tell(address=address)

    def look(self) -> dict[int, Status]:
        """Return this PC and those that we hear and that hear us. Call it several times a second."""
        if self.rival:
            raise UserError(f"the PC at {self.rival} has --node-rank {self.mine.pc} already; give this one another")
        now, own = clock(), self.mine.pc
        for pc, status in self.inbox.copy().items():
            if pc not in self.heard or status != self.heard[pc][0]:
                self.heard[pc] = status, now
                self.addresses[pc] = status.address
                for other, address in status.hears.items():  # two PCs that have both moved need a third to tell them
                    if int(other) not in (0, own) and self.silence(int(other)) > GONE:
                        self.addresses[int(other)] = address
        recent = {pc: status for pc, (status, when) in self.heard.items() if now - when < GONE}
        self.tell(hears={str(pc): status.address for pc, status in recent.items()}, count=self.mine.count + 1)
        here = {pc: status for pc, status in recent.items() if str(own) in status.hears} | {own: self.mine}
        if here.keys() != self.here.keys() or now - self.looked > GONE:  # or we have slept, and know nothing yet
            self.changed = now
        self.here, self.looked = here, now
        return here

    def silence(self, pc: int) -> float:
        return clock() - self.heard[pc][1] if pc in self.heard else math.inf

    def keep_in_touch(self, pc: int) -> None:
        """Keep writing our status to one PC. After a failure, connect anew, since TCP may take minutes to retry."""
        writer, wrote, was_down, ends = None, [0.0], False, ("", "")
        while True:
            if pc in self.addresses and clock() - wrote[0] > 2 * EVERY:
                address = self.addresses[pc]
                was_down, ends = was_down or ends != (self.mine.address, address), (self.mine.address, address)
                if not network.knock(address, self.port + pc):
                    was_down = True
                elif was_down or not (writer and writer.is_alive()):
                    wrote[:], was_down = [], False  # the old writer ends if it ever wakes
                    wrote = [clock()]
                    job = self.read if pc == self.mine.pc else self.write
                    writer = threading.Thread(target=job, args=[address, pc, wrote], daemon=True)
                    writer.start()
            time.sleep(EVERY / 2)

    def read(self, address: str, pc: int, wrote: list[float]) -> None:
        with suppress(RuntimeError, IndexError):
            line = TCPStore(address, self.port + pc, timeout=timedelta(seconds=GONE))
            while wrote:
                line.set("own", json.dumps(asdict(self.mine)))
                for other in range(MOST):
                    if line.check([str(other)]):
                        self.inbox[other] = Status(**json.loads(line.get(str(other))))
                wrote[0] = clock()
                time.sleep(EVERY / 5)

    def known_as(self, line: TCPStore) -> str:
        """The address that the other PC has for our number."""
        return str(json.loads(line.get("own"))["hears"].get(str(self.mine.pc), self.mine.address))

    def write(self, address: str, pc: int, wrote: list[float]) -> None:
        with suppress(RuntimeError, IndexError):
            line = TCPStore(address, self.port + pc, timeout=timedelta(seconds=GONE))
            deadline = clock() + GONE + 3 * EVERY  # by then it has forgotten a launcher that was here before us
            while (listed := self.known_as(line)) not in self.past_addresses:
                if clock() > deadline:
                    self.rival = listed
                    return
                time.sleep(EVERY)
            while wrote:
                line.set(str(self.mine.pc), json.dumps(asdict(self.mine)))
                line.check(["own"])  # `set` awaits no answer
                wrote[0] = clock()
                time.sleep(EVERY)
