"""Find the network interface that leads to the other PCs, and listen on no other.

Left alone, gloo listens on whatever the host name resolves to, often 127.0.0.1 or nothing at all,
and NCCL may pick a VPN or a container bridge. Then one PC fails and the other hangs.
"""

import fcntl
import ipaddress
import os
import socket
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from errno import EADDRNOTAVAIL
from typing import Any

from errors import UserError
from system import console

SIOCGIFADDR = 0x8915  # Linux's request for an interface's IPv4 address


def address_towards(host: str) -> str | None:
    """Find our own address on the route to `host`. Connecting a UDP socket sends nothing."""
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))
        return str(probe.getsockname()[0])
    return None


def interface_with(address: str | None) -> str | None:
    if address and address.startswith("127."):
        return "lo0" if sys.platform == "darwin" else "lo"
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                reply = fcntl.ioctl(probe, SIOCGIFADDR, struct.pack("256s", name.encode()))
                if socket.inet_ntoa(reply[20:24]) == address:
                    return name
    return None


def knock(address: str, port: int) -> bool | None:
    """Is somebody listening there? None if the PC does not even say no."""
    try:
        socket.create_connection((address, port), 1).close()
    except ConnectionRefusedError:
        return False
    except OSError:
        return None
    return True


def resolved(host: str) -> str:
    try:
        return socket.gethostbyname(host)
    except (OSError, UnicodeError):
        raise UserError(f"--master-addr {host} does not resolve; give PC 0's IPv4 address") from None


def first_visited(port: int, seconds: float) -> str | None:
    """Wait for another PC to connect, to learn by which of our addresses it knows us. It is sent nothing."""
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    with suppress(TimeoutError), socket.create_server(("", port), family=family, dualstack_ipv6=both) as listener:
        listener.settimeout(seconds)
        with listener.accept()[0] as visitor:
            return str(visitor.getsockname()[0].removeprefix("::ffff:"))
    return None


def store_on(address: str, port: int, shared: bool = True) -> Any:
    """Open a TCPStore on one address only, unlike torch's own. If `shared`, torchrun finds it by its port."""
    from torch.distributed import TCPStore

    try:
        listener = socket.create_server((address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    except OSError as error:
        fix = "give PC 0's own address as --master-addr" if error.errno == EADDRNOTAVAIL else "change --master-port"
        raise UserError(f"cannot use port {port} of {address} ({os.strerror(error.errno or 0)}); {fix}") from None
    return TCPStore(address, port, is_master=True, multi_tenant=shared, master_listen_fd=listener.detach())


def warn_if_public(*addresses: str | None) -> None:
    for address in dict.fromkeys(filter(None, addresses)):
        with suppress(ValueError):
            if ipaddress.ip_address(address).is_global:
                return console.warn(
                    f"{address} is a public address, and the PCs' traffic is neither encrypted nor authenticated: "
                    "whoever reaches these ports can read it or run code here; use WireGuard or Tailscale "
                    "(docs/two-pcs.md)"
                )


def choose_interface(node: int, gather: Callable[[Any], list[Any]]) -> None:
    """Point gloo and NCCL at the right interface, unless the user has. All ranks call this together."""
    address = address_towards(os.environ["MASTER_ADDR"]) if node else None
    guests = [guest for guest in gather([node, address]) if guest[0]]
    if not guests:
        address = "127.0.0.1"
    elif node == 0 and guests[0][1]:
        # The first PC may know itself only as localhost, so it looks at the route back to a guest.
        address = address_towards(guests[0][1])
    if guests:
        warn_if_public(address, os.environ.get("MASTER_ADDR"), *(guest[1] for guest in guests))
    if name := interface_with(address):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")  # without "=", NCCL matches a prefix
