"""Tells a direct scrape from a request that may have come from the internet."""

from ipaddress import ip_address, ip_network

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


def _is_internal(host: str) -> bool:
    try:
        address = ip_address(host)
    except ValueError:
        # A Unix socket or a test client has no address. With a colon, it is one in an odd form.
        return ":" not in host
    address = getattr(address, "ipv4_mapped", None) or address  # As a dual-stack socket gives it.
    return any(address in network for network in _INTERNAL_NETWORKS)
