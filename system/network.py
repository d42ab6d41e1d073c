"""Where the ranks listen: on loopback, with the agent's tunnel between PCs, or on the interface of a trusted network.

Left alone, gloo listens on whatever the host name resolves to, often 127.0.0.1 or nothing at all,
and NCCL may pick a VPN or a container bridge. Then one PC fails and the other hangs.
"""

import fcntl
import ipaddress
import json
import os
import re
import socket
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from errno import EADDRNOTAVAIL
from pathlib import Path
from typing import Any

from errors import UserError
from system import launcher

LOOPBACK = "127.0.0.1"
SIOCGIFADDR = 0x8915  # Linux's request for an interface's IPv4 address


def address_towards(host: str) -> str | None:
    """Find our own address on the route to `host`. Connecting a UDP socket sends nothing."""
    with suppress(OSError, UnicodeError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))
        return str(probe.getsockname()[0])
    return None


def addresses() -> dict[str, str]:
    """This PC's IPv4 addresses, by interface."""
    found = {}
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                found[name] = socket.inet_ntoa(
                    fcntl.ioctl(probe, SIOCGIFADDR, struct.pack("256s", name.encode()))[20:24]
                )
    return found


def own_address() -> str:
    """The address by which other PCs most likely reach this one: that of its default route."""
    found = {name: address for name, address in addresses().items() if not address.startswith("127.")}
    if not found:
        raise UserError("this PC has no network address to put into the code; connect it, or give --master-addr")
    routes = re.findall(r"(?m)^(\S+)\t0{8}\t", Path("/proc/net/route").read_text())
    return next(found[name] for name in (*routes, *found) if name in found)


def literal(host: str) -> str:
    """That address, or nothing if it is a name. Debian resolves a PC's own name to a loopback address."""
    with suppress(ValueError):
        return str(ipaddress.ip_address(LOOPBACK if host == "localhost" else host))
    return ""


def interface_with(address: str | None) -> str | None:
    if address and address.startswith("127."):
        return "lo0" if sys.platform == "darwin" else "lo"
    return next((name for name, own in addresses().items() if own == address), None)


def _listen(address: str, port: int) -> socket.socket:
    return socket.create_server((address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET)


def free_port(address: str) -> int:
    with _listen(address, 0) as free:
        return int(free.getsockname()[1])


def store_on(address: str, port: int) -> Any:
    """Open a TCPStore on one address only, unlike torch's own. torchrun in this process finds it by its port."""
    from torch.distributed import TCPStore

    try:
        listener = _listen(address, port)
    except OSError as error:
        fix = "give PC 0's own address as --master-addr" if error.errno == EADDRNOTAVAIL else "change --master-port"
        raise UserError(f"cannot use port {port} of {address} ({os.strerror(error.errno or 0)}); {fix}") from None
    port = listener.getsockname()[1]
    return TCPStore(address, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())


def choose_interface(node: int, gather: Callable[[Any], list[Any]]) -> None:
    """Point gloo and NCCL at the right interface, unless the user has. All ranks call this together."""
    if not launcher.one_pc():
        from system import unpickling  # it imports torch

        unpickling.restrict()
    if launcher.tunnelled():
        return _use_the_tunnel(os.environ[launcher.ADDRESS], gather)
    address = address_towards(os.environ["MASTER_ADDR"]) if node else None
    guests = [guest for guest in gather([node, address]) if guest[0]]
    if not guests:
        address = LOOPBACK
    elif node == 0 and guests[0][1]:
        # The first PC may know itself only as localhost, so it looks at the route back to a guest.
        address = address_towards(guests[0][1])
    if name := interface_with(address):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")  # without "=", NCCL matches a prefix


def _use_the_tunnel(address: str, gather: Callable[[Any], list[Any]]) -> None:
    """Give all of this rank's gloo groups one port at that address, and have the agents mirror it before it is used.

    torch's functions let us choose only an interface, and open a port for each group. So they get a class of ours.
    """
    from torch.distributed import distributed_c10d

    # NCCL stays inside this PC, and so does any group that a later torch makes without our class.
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="=lo")
    gloo: Any = distributed_c10d.ProcessGroupGloo
    device = gloo.create_device(hostname=address)

    class OnOnePort(gloo):
        def __init__(self, store: Any, rank: int, size: int, timeout: timedelta, **more: Any) -> None:
            options = gloo._Options()
            options._devices, options._timeout = [device], timeout
            for name, value in more.items():  # such as enable_reconfigure, since torch 2.14
                if value:
                    setattr(options, name, value)
            super().__init__(store, rank, size, options)

    vars(distributed_c10d)["ProcessGroupGloo"] = OnOnePort
    port = _port_at(address)
    everyone = gather([launcher.pc(), port])
    with socket.socket(socket.AF_UNIX) as agent:
        agent.connect(os.path.join(os.environ[launcher.FOLDER], launcher.TUNNEL))
        agent.sendall(json.dumps([port, everyone]).encode() + b"\n")
        agent.recv(1)  # it hangs up once the mirrors are open
    gather(None)


def _port_at(address: str) -> int:
    """The port on which this process listens at that address. gloo does not tell."""
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError), socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as copy:
            if copy.getsockname()[:1] == (address,):
                return int(copy.getsockname()[1])
    raise RuntimeError(f"gloo has opened no port at {address}")
