"""How long a request waited before the server called the app: at this host, and at a proxy."""

import ctypes
import re
import socket
import struct
from typing import Any

from .libc import AVAILABLE, libc

MAX_PROXY_WAIT_SECONDS = 3600.0
MAX_CLOCK_SKEW_SECONDS = 1.0

# From Linux's `tcp_info`: the milliseconds since the socket last received data, and the path's MTU.
_INFO = struct.Struct("=52xI4xI")
_TCP_INFO = 11

# From linux/netlink.h, linux/sock_diag.h and linux/inet_diag.h.
_AF_NETLINK, _NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 16, 4, 20, 1
_INET_DIAG_INFO = 2
_HEADER = struct.Struct("=IHHII")  # size, type, flags, sequence number, sender
_QUERY = struct.Struct(
    "=BBBxI36sIII"
)  # family, protocol, extras, states, addresses, device, cookie
_ANY = 0xFFFFFFFF
_PORTS_IN_REPLY, _ATTRIBUTES_IN_REPLY = _HEADER.size + 4, _HEADER.size + 72


def server_wait(descriptor: int | None, server: Any, client: Any) -> float | None:
    """Return the seconds since a connection last received data, or None if that is unknown.

    The kernel counts in its own ticks, of 1 to 10 ms. If a request's data kept coming, as a large
    body's does, the result is a lower bound.

    Args:
        descriptor: The connection's socket, if the server shows it.
        server, client: The addresses from the ASGI scope, by which the kernel can find it too.
    """
    if not AVAILABLE:
        return None
    try:
        info = _info_by_address(server, client) if descriptor is None else _info(descriptor)
        return idle_seconds(info)
    except (OSError, TypeError, ValueError, struct.error):  # Not TCP, or not a real address.
        return None


def idle_seconds(info: bytes) -> float | None:
    milliseconds, mtu = _INFO.unpack_from(info)
    # Linux always knows the MTU. gVisor fills in only a few fields, and leaves these two at zero.
    return milliseconds / 1000 if mtu else None


def lacks_nodelay(descriptor: int) -> bool:
    """Tell whether Nagle's algorithm is on. A reply's body then waits for the client's ACK."""
    value, size = ctypes.c_int(1), ctypes.c_uint32(4)
    option = socket.IPPROTO_TCP, socket.TCP_NODELAY
    if AVAILABLE:  # For a Unix socket the call fails, and leaves the value as it is.
        libc().getsockopt(descriptor, *option, ctypes.byref(value), ctypes.byref(size))
    return not value.value


def _info(descriptor: int) -> bytes:
    info = ctypes.create_string_buffer(_INFO.size)
    size = ctypes.c_uint32(len(info))
    failed = libc().getsockopt(descriptor, socket.IPPROTO_TCP, _TCP_INFO, info, ctypes.byref(size))
    return b"" if failed else info.raw[: size.value]


def _info_by_address(server: Any, client: Any) -> bytes:
    """Ask the kernel about the one connection that has exactly these two addresses."""
    if not int(client[1]):  # Middleware has put in a forwarded address, with no port.
        return b""
    family = socket.AF_INET6 if ":" in server[0] else socket.AF_INET
    ports = struct.pack("!HH", int(server[1]), int(client[1]))  # granian gives them as text.
    hosts = [socket.inet_pton(family, host).ljust(16, b"\0") for host in (server[0], client[0])]
    extras = 1 << (_INET_DIAG_INFO - 1)
    query = _QUERY.pack(
        family, socket.IPPROTO_TCP, extras, _ANY, ports + b"".join(hosts), 0, _ANY, _ANY
    )
    size = _HEADER.size + len(query)
    reply = _ask_the_kernel(_HEADER.pack(size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0) + query)
    # If there is no such connection, the kernel answers with an error or with the listening socket.
    if _HEADER.unpack_from(reply)[1] != _SOCK_DIAG_BY_FAMILY:
        return b""
    at = _ATTRIBUTES_IN_REPLY if reply[_PORTS_IN_REPLY:].startswith(ports) else len(reply)
    while at < len(reply):
        size, kind = struct.unpack_from("=HH", reply, at)
        if kind == _INET_DIAG_INFO:
            return reply[at + 4 : at + size]
        at += max((size + 3) // 4 * 4, 4)
    return b""


def _ask_the_kernel(message: bytes) -> bytes:
    kind = socket.SOCK_DGRAM | socket.SOCK_CLOEXEC | socket.SOCK_NONBLOCK
    if (descriptor := libc().socket(_AF_NETLINK, kind, _NETLINK_SOCK_DIAG)) < 0:
        raise OSError("netlink is not available")
    reply = ctypes.create_string_buffer(1024)
    try:
        # The kernel has answered by the time that `send` returns, so nothing waits.
        libc().send(descriptor, message, ctypes.c_size_t(len(message)), 0)
        size = libc().recv(descriptor, reply, ctypes.c_size_t(len(reply)), 0)
    finally:
        libc().close(descriptor)
    return reply.raw[: max(size, 0)]


def proxy_wait(header: bytes, now: float) -> float | None:
    """Return the seconds since the time in a header such as X-Request-Start. None if senseless.

    nginx writes `t=` and seconds, and Heroku milliseconds. HAProxy and Apache are set up to write
    milliseconds or microseconds. Only one unit gives a time near `now`, which is in Unix time.
    """
    if found := re.fullmatch(rb"\s*(?:[tT]=)?([0-9]{1,20}(?:\.[0-9]{1,9})?)\s*(?:,.*)?", header):
        for per_second in (1, 1e3, 1e6, 1e9):
            seconds = now - float(found[1]) / per_second
            if -MAX_CLOCK_SKEW_SECONDS <= seconds <= MAX_PROXY_WAIT_SECONDS:
                return max(seconds, 0.0)
    return None
