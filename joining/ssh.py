"""The link between two PCs: one SSH connection with keys made from the code, on which either end opens channels.

A channel begins with a request, as a line of JSON. There is no shell, no SFTP and no forwarding by asyncssh itself.
"""

import asyncio
import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import asyncssh
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from joining.code import Code

Connection = asyncssh.SSHClientConnection | asyncssh.SSHServerConnection
Stream = tuple[Any, Any]  # a reader and a writer, of a channel or of a socket
Serve = Callable[[Connection, dict[str, Any], Stream], Awaitable[None]]

BROKEN = (OSError, EOFError, asyncssh.Error, asyncio.TimeoutError)  # what a lost link raises
NOT_THIS_RUN = (asyncssh.HostKeyNotVerifiable, asyncssh.PermissionDenied)
HANDSHAKE_SECONDS = 15
CHUNK = 2**18
# Larger packets than SSH's usual ones cost less CPU time. A larger window would delay heartbeats on a slow link.
_SIZES: dict[str, Any] = {"window": 2**21, "max_pktsize": 2**17}
_END = "hometrain", 1  # SSH wants a host and a port for every channel


class Endpoint:
    """This PC's end of all its links. `serve` answers the requests of other PCs."""

    def __init__(self, code: Code, serve: Serve) -> None:
        self.serve = serve
        self.listeners_key, self.callers_key = map(_key, code.seeds)
        self.options: dict[str, Any] = {
            "config": None,  # the user's ~/.ssh has no say
            "gss_host": None,
            "x509_trusted_certs": None,
            "encryption_algs": ["aes256-gcm@openssh.com"],
            "compression_algs": None,
            "login_timeout": HANDSHAKE_SECONDS,
        }

    async def listen(self, address: str, port: int) -> asyncssh.SSHAcceptor:
        return await asyncssh.listen(
            address,
            port,
            server_factory=lambda: _Server(self),
            server_host_keys=[self.listeners_key],
            authorized_client_keys=asyncssh.import_authorized_keys(self.callers_key.export_public_key().decode()),
            agent_forwarding=False,
            **self.options,
        )

    async def call(self, address: str, port: int) -> Connection:
        connection = await asyncssh.connect(
            address,
            port,
            username=_END[0],
            known_hosts=([self.listeners_key.convert_to_public()], [], []),
            client_keys=[self.callers_key],
            agent_path=None,
            preferred_auth="publickey",
            connect_timeout=HANDSHAKE_SECONDS,
            **self.options,
        )
        accepting = connection.start_server(lambda *_: self.handler(connection), *_END, **_SIZES)
        await asyncio.wait_for(accepting, HANDSHAKE_SECONDS)
        return connection

    def handler(self, connection: Connection) -> Callable[[Any, Any], Awaitable[None]]:
        async def handle(reader: Any, writer: Any) -> None:
            with suppress(*BROKEN, ValueError, KeyError, TypeError):  # a request that makes no sense gets no answer
                await self.serve(connection, await receive((reader, writer)), (reader, writer))
            writer.close()

        return handle


class _Server(asyncssh.SSHServer):
    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint

    def connection_made(self, conn: asyncssh.SSHServerConnection) -> None:
        self.connection = conn

    def connection_requested(self, *_: Any) -> Any:
        return self.connection.create_tcp_channel(**_SIZES), self.endpoint.handler(self.connection)

    def server_requested(self, *_: Any) -> Any:
        return asyncssh.SSHListener()  # it opens no port, and only lets the caller accept channels from us


def _key(seed: bytes) -> asyncssh.SSHKey:
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    return asyncssh.import_private_key(Ed25519PrivateKey.from_private_bytes(seed).private_bytes(*form))


async def ask(connection: Connection, **request: Any) -> Stream:
    stream = await connection.open_connection(*_END, **_SIZES)
    send(stream, request)
    return stream


def send(stream: Stream, message: Any) -> None:
    stream[1].write(json.dumps(message).encode() + b"\n")


async def receive(stream: Stream) -> Any:
    return json.loads(await stream[0].readuntil(b"\n"))


async def splice(one: Stream, other: Stream) -> None:
    """Copy in both directions until both have ended."""

    async def copy(reader: Any, writer: Any) -> None:
        with suppress(*BROKEN):
            while data := await reader.read(CHUNK):
                writer.write(data)
                await writer.drain()
        with suppress(*BROKEN):
            writer.write_eof()

    try:
        await asyncio.gather(copy(one[0], other[1]), copy(other[0], one[1]))
    finally:
        one[1].close()
        other[1].close()
