"""Find the network interface that leads to the other PCs.

Left alone, gloo listens on whatever the host name resolves to, often 127.0.0.1 or nothing at all,
and NCCL may pick a VPN or a container bridge. Then one PC fails and the other hangs.
"""

import fcntl
import os
import socket
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

SIOCGIFADDR = 0x8915  # Linux's request for an interface's IPv4 address


def address_towards(host: str) -> str | None:
    """Our own address on the route to `host`. Connecting a UDP socket sends nothing."""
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


def choose_interface(node: int, gather: Callable[[Any], list[Any]]) -> None:
    """Point gloo and NCCL at the right interface, unless the user has. All ranks call this together."""
    address = address_towards(os.environ["MASTER_ADDR"]) if node else None
    guests = [guest for guest in gather([node, address]) if guest[0]]
    if not guests:
        address = "127.0.0.1"
    elif node == 0 and guests[0][1]:
        # The first PC may know itself only as localhost, so it looks at the route back to a guest.
        address = address_towards(guests[0][1])
    if name := interface_with(address):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")  # without "=", NCCL matches a prefix
