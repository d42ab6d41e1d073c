"""Which PCs are here? Each keeps a link to every PC of a lower number that it can reach, and sends its status over it.

A new PC knows only PC 0's address, and learns the others from PC 0's status. So the last PC never listens, and the rest
can find each other without PC 0. The links live in a thread of their own, which runs asyncio.
"""

import asyncio
import secrets
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from errno import EADDRNOTAVAIL
from typing import Any, TypeVar

from errors import UserError, first_line
from joining import ssh
from joining.code import Code
from system import console, network

LOOK, RETRY = 0.1, 1.0  # seconds between two looks at our status, and between two calls to an absent PC
T = TypeVar("T")


def token() -> str:
    return secrets.token_hex(8)


@dataclass(frozen=True)
class Team:
    """The PCs that start together. The one with the lowest number names it, and keeps its store."""

    address: str  # of the store
    port: int
    turns: dict[int, str]  # each member's, by its number
    launchers: list[str]

    @property
    def members(self) -> list[int]:
        return sorted(self.turns)

    @classmethod
    def read(cls, told: dict[str, Any]) -> "Team":
        turns = {int(pc): str(turn) for pc, turn in dict(told["turns"]).items()}
        return cls(str(told["address"]), int(told["port"]), turns, list(map(str, told["launchers"])))


@dataclass(frozen=True)
class Status:
    born: str = field(default_factory=token)  # names the launcher
    turn: str = ""  # names its present wait, and the start that ends it; empty until the PC is ready
    offer: str = ""  # the hash of the flags and models that it is ready for
    has_checkpoint: bool = False
    team: Team | None = None  # the one that it trains with
    leader: int = 0  # the lowest number that it has a link with, or its own
    address: str = ""  # where it listens, if it does
    addresses: dict[str, str] = field(default_factory=dict)  # where the other PCs listened when it last heard them

    @classmethod
    def read(cls, told: dict[str, Any]) -> "Status":
        return replace(cls(**told), team=Team.read(told["team"]) if told["team"] else None)


@dataclass
class Link:
    connection: ssh.Connection
    identity: str  # of the PC that called
    status: Status = field(default_factory=Status)


class Rendezvous:
    """`pc` is None until PC 0 gives this PC its number. `identity` tells a PC that returns from a new one."""

    def __init__(self, code: Code, pc: int | None, identity: str, most: int, timeout: float) -> None:
        self.code, self.pc, self.identity, self.most, self.timeout = code, pc, identity, most, timeout
        self.mine, self.changed = Status(), time.monotonic()
        self.links: dict[int, Link] = {}
        self.offer: dict[str, Any] | None = None  # what PC 0 gives to a PC that joins
        self.number_for: Callable[[str, set[int]], int | None] | None = None  # on PC 0, if it gives out the numbers
        self.services: dict[str, Callable[[dict[str, Any], ssh.Stream], Awaitable[None]]] = {}
        self.trouble = ""  # why there is no link to PC 0
        self.is_refused = False  # whether the PC at that address has another code
        self.endpoint, self.loop = ssh.Endpoint(code, self.serve), asyncio.new_event_loop()
        self.tasks: list[Any] = []  # asyncio keeps only weak references
        threading.Thread(target=self.loop.run_forever, daemon=True).start()

    def do(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self.loop).result()

    def start(self, work: Coroutine[Any, Any, None]) -> None:
        self.tasks.append(asyncio.run_coroutine_threadsafe(work, self.loop))

    def tell(self, **news: Any) -> None:
        self.mine = replace(self.mine, **news)

    def status(self) -> Status:
        return replace(self.mine, leader=min(self.here(), default=0))

    def here(self) -> dict[int, Status]:
        """This PC, and those that it has a link with and that are ready."""
        others = {pc: link.status for pc, link in self.links.copy().items() if link.status.turn}
        return others if self.pc is None else others | {self.pc: self.mine}

    def listen_as_pc_0(self, address: str) -> None:
        """Listen on that address. If it is not this PC's own, as a router's is not, listen on all of them."""
        try:
            self.do(self.endpoint.listen(address, self.code.port))
        except OSError as error:
            if address and error.errno in (EADDRNOTAVAIL, None):  # asyncio gives no number if no address will do
                return self.listen_as_pc_0("")
            reason = first_line(error).rpartition(": ")[2]
            raise UserError(f"cannot use port {self.code.port} ({reason}); choose another with --master-port") from None

    def find_the_others(self) -> None:
        """Start calling the PCs between 0 and ours, and listening for those above it."""
        assert self.pc
        for pc in range(1, self.pc):
            self.start(self.keep_calling(pc))
        if self.pc < self.most - 1:
            self.start(self.keep_listening(self.code.port + self.pc))

    async def keep_listening(self, port: int) -> None:
        """Listen on the address that leads to PC 0, which may change after a sleep."""
        listener = None
        while True:
            address = await asyncio.to_thread(network.address_towards, self.code.address)
            if address and address != self.mine.address:
                with suppress(OSError):  # if the port is taken, the others reach us by way of PC 0
                    old, listener = listener, await self.endpoint.listen(address, port)
                    self.tell(address=address)
                    if old:
                        old.close()
            await asyncio.sleep(RETRY)

    async def keep_calling(self, pc: int) -> None:
        while True:
            address = self.code.address if pc == 0 else self.mine.addresses.get(str(pc))
            if address:
                trouble = ""
                try:
                    async with await self.endpoint.call(address, self.code.port + pc) as connection:
                        trouble = await self.introduce(pc, connection)
                except (*ssh.BROKEN, ValueError, KeyError, TypeError) as error:
                    trouble = f"{address}, port {self.code.port}, does not answer"
                    if isinstance(error, ssh.NOT_THIS_RUN) and not pc:
                        trouble, self.is_refused = f"the run at {address} has another code", True
                if pc == 0:
                    self.trouble = trouble
            await asyncio.sleep(RETRY)

    async def introduce(self, pc: int, connection: ssh.Connection) -> str:
        """Say who we are, and keep the link for as long as it lasts. Returns the reason if that PC turns us away."""
        stream = await ssh.ask(connection, want="status", pc=self.pc, identity=self.identity)
        answer = await asyncio.wait_for(ssh.receive(stream), self.timeout)
        if "refusal" in answer:
            return str(answer["refusal"])
        if not pc:
            self.trouble, self.is_refused = "", False
            self.offer = answer["offer"] and answer["offer"] | {"pc": int(answer["pc"])}
        await self.keep(pc, Link(connection, ""), stream)
        return ""

    async def serve(self, connection: ssh.Connection, request: dict[str, Any], stream: ssh.Stream) -> None:
        if request["want"] != "status":
            return await self.services[request["want"]](request, stream)
        identity = str(request["identity"])
        taken = {pc for pc, link in self.links.items() if link.identity != identity}
        pc = self.number_for(identity, taken) if self.number_for else int(request["pc"])
        if pc is None or pc >= self.most:
            ssh.send(stream, {"refusal": f"its run has room for only {self.most} PCs (--nnodes)"})
        elif pc in taken or self.pc is None or pc <= self.pc:
            ssh.send(stream, {"refusal": f"it has a PC {pc} already"})
        else:
            ssh.send(stream, {"pc": pc, "offer": None if self.pc else self.offer})
            if not self.pc:
                console.row("PCs", f"PC {pc} has connected from {connection.get_extra_info('peername')[0]}")
            await self.keep(pc, Link(connection, identity), stream)

    async def keep(self, pc: int, link: Link, stream: ssh.Stream) -> None:
        """Exchange statuses until the link breaks, or has been silent for --timeout."""
        if stale := self.links.get(pc):  # that PC has started again, as after a power cut
            stale.connection.abort()
        self.links[pc] = link
        telling = asyncio.create_task(self.keep_telling(link, stream))
        try:
            while True:
                status = Status.read(await ssh.receive(stream))
                if bool(status.turn) != bool(link.status.turn):
                    self.changed = time.monotonic()
                link.status = status
                self.note_addresses(pc, status)
        finally:
            telling.cancel()
            link.connection.abort()
            if self.links.get(pc) is link:
                del self.links[pc]
                self.changed = time.monotonic()

    def note_addresses(self, pc: int, status: Status) -> None:
        """Each PC knows its own address best, and PC 0 knows the others' better than we do."""
        ours, theirs = self.mine.addresses, status.addresses
        known = ours | theirs if pc == 0 else theirs | ours
        if status.address:
            known[str(pc)] = status.address
        self.tell(addresses=known)

    async def keep_telling(self, link: Link, stream: ssh.Stream) -> None:
        told = None
        with suppress(*ssh.BROKEN):
            while True:
                if (now := (self.status(), self.timeout)) != told:
                    link.connection.set_keepalive(self.timeout / 4, 4)
                    ssh.send(stream, asdict((told := now)[0]))
                await asyncio.sleep(LOOK)
