"""Carries torch's own connections over the links, so that torch listens only on loopback.

Each PC's ranks listen on a loopback address of that PC's own, such as 127.83.5.2. Every other PC listens on the same
address and port in their place (a mirror), and passes on what arrives. So gloo needs no address translated. Two PCs
that have no link with each other go by way of their team's leader.
"""

import asyncio
from contextlib import suppress
from typing import Any

from joining import ssh
from joining.rendezvous import LOOK, Rendezvous
from system.network import LOOPBACK


class Tunnel:
    def __init__(self, rendezvous: Rendezvous) -> None:
        self.rendezvous, self.leader = rendezvous, 0
        self.exposed: dict[int, str] = {}  # the address of each port here that other PCs may reach; there is no other
        self.listeners: list[asyncio.AbstractServer] = []
        self.writers: set[Any] = set()  # both ends of each connection that is being carried
        rendezvous.services["port"] = self.serve

    async def open(self, leader: int, store: int, socket_path: str) -> int:
        """Begin to carry a team's traffic. Returns the port at which this PC reaches the leader's store."""
        self.leader = leader
        self.listeners.append(await asyncio.start_unix_server(self.serve_a_rank, socket_path))
        if leader != self.rendezvous.pc:
            return await self.mirror(leader, store, LOOPBACK, 0)
        self.exposed[store] = LOOPBACK
        return store

    async def close(self) -> None:
        self.exposed.clear()
        while self.listeners:
            self.listeners.pop().close()
        while self.writers:
            self.writers.pop().close()

    async def splice(self, one: ssh.Stream, other: ssh.Stream) -> None:
        """Join two streams, for no longer than the team lasts."""
        self.writers |= (ends := {one[1], other[1]})
        if not self.listeners:  # it has ended while we were connecting
            return await self.close()
        try:
            await ssh.splice(one, other)
        finally:
            self.writers -= ends

    async def serve_a_rank(self, *stream: Any) -> None:
        """One of our ranks says where it listens, and where all ranks do. See system/network.py."""
        port, everyone = await ssh.receive(stream)
        address_of, own = self.rendezvous.code.loopback, self.rendezvous.pc or 0
        self.exposed[port] = address_of(own)
        for pc, theirs in everyone:
            if pc != own:
                with suppress(OSError):  # it is mirrored already, or that PC is this very machine
                    await self.mirror(pc, theirs, address_of(int(pc)), int(theirs))
        stream[1].close()

    async def mirror(self, pc: int, port: int, address: str, at: int) -> int:
        async def pass_on(*stream: Any) -> None:
            with suppress(*ssh.BROKEN, KeyError):
                await self.pass_on(stream, pc if pc in self.rendezvous.links else self.leader, pc, port)
            stream[1].close()

        self.listeners.append(listener := await asyncio.start_server(pass_on, address, at, limit=ssh.CHUNK))
        return int(listener.sockets[0].getsockname()[1])

    async def pass_on(self, stream: ssh.Stream, by_way_of: int, pc: int, port: int) -> None:
        connection = self.rendezvous.links[by_way_of].connection
        await self.splice(stream, await ssh.ask(connection, want="port", pc=pc, port=port))

    async def serve(self, request: dict[str, Any], stream: ssh.Stream) -> None:
        pc, port = request["pc"], request["port"]
        if pc != self.rendezvous.pc:
            if self.leader == self.rendezvous.pc:
                await self.pass_on(stream, pc, pc, port)
            return None
        while port in self.exposed:  # any other port gets no answer
            try:
                return await self.splice(
                    stream, await asyncio.open_connection(self.exposed[port], port, limit=ssh.CHUNK)
                )
            except ConnectionRefusedError:
                if self.exposed.get(port) != LOOPBACK:
                    raise
                await asyncio.sleep(LOOK)  # our launcher has yet to open the store
