"""Tells a direct scrape from a request that may have come from the internet."""

from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from urllib.parse import urlsplit

from starlette.types import Scope

# `ipaddress.is_private` will not do: it has the documentation ranges and Teredo, lacks the shared
# address space, and differs between patch releases of Python.
_INTERNAL_NETWORKS = [
    ip_network(network)
    for network in (
        *("127.0.0.0/8", "::1/128"),  # Loopback.
        *("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "fc00::/7"),  # Private.
        *("169.254.0.0/16", "fe80::/10"),  # Link-local.
        "100.64.0.0/10",  # The shared address space, in which many Kubernetes clusters put pods.
    )
]
_PROXY_HEADERS = b"forwarded", b"x-forwarded-for", b"x-real-ip"
_MORE_PROXY_HEADERS = b"via", b"x-forwarded-", b"x-envoy-"  # By how their names start.

HOP_HEADER = "keep-alive"
"""A header that proxies must not pass on (RFC 9110, 7.6.1), and that a web page cannot set."""


def why_not_direct(scope: Scope) -> str | None:
    """Return the reason why a request is no direct scrape, or None if it is one."""
    # A server may have taken the client's address from such a header, so no address outweighs it.
    for name, _ in scope["headers"]:
        if name.lower() in _PROXY_HEADERS:
            return f"it has a proxy's {name.lower().decode()} header"
    # A bare `proxy_pass` adds no header. Before nginx 1.29.7 it speaks HTTP/1.0, which scrapers do
    # not. Granian calls that version "1".
    if scope.get("http_version") in ("1.0", "1"):
        return "it uses HTTP/1.0, as nginx does when it is a proxy"
    host, _ = scope.get("client") or (None, None)
    return None if _is_internal(host or "") else "its client's address is not private"


def is_local(scope: Scope) -> bool:
    """Tell whether a request is a direct one from a program on this machine.

    Loopback is not enough: a proxy on this machine comes from there and may add no header, and so
    does an app that fetches a URL for its client. Neither sends `HOP_HEADER`. A TCP proxy passes
    every header on, but its clients usually ask for another host than this one.
    """
    headers = {name.lower(): value for name, value in scope["headers"]}
    has_proxy_header = any(name.startswith(_MORE_PROXY_HEADERS) for name in headers)
    if why_not_direct(scope) or has_proxy_header or HOP_HEADER.encode() not in headers:
        return False
    client = _address((scope.get("client") or [""])[0] or "")
    try:
        host = urlsplit("//" + headers.get(b"host", b"").decode("latin-1")).hostname or ""
    except ValueError:
        return False
    # Servers print 0.0.0.0 as their address, and a client that asks for it reaches loopback.
    asked = _address("127.0.0.1" if host in ("localhost", "0.0.0.0", "::") else host)
    return bool(client and client.is_loopback and asked and asked.is_loopback)


def _is_internal(host: str) -> bool:
    if (address := _address(host)) is None:
        # A Unix socket or a test client has no address. With a colon, it is one in an odd form.
        return ":" not in host
    return any(address in network for network in _INTERNAL_NETWORKS)


def _address(host: str) -> IPv4Address | IPv6Address | None:
    try:
        address = ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address  # As a dual-stack socket gives it.
