"""What a transport, such as ASGI or gRPC, gives to the `Request` that it makes."""

from collections.abc import Callable
from typing import Any, Protocol

GRPC_METHOD = "GRPC"
"""The `method` of a gRPC call. Its `status` is the HTTP status that stands for its code."""

Routing = tuple[Callable[[dict[str, Any], int], str], dict[str, Any]]
"""A function that finds the route from a scope and a status, and the request's scope."""

ROUTING_KEYS = (
    *("type", "method", "path", "root_path", "app_root_path", "headers", "path_template"),
    *("app", "router", "endpoint", "litestar_app", "route_handler"),
)
"""The part of a scope that the function needs. None of these values belongs to one request."""


class Carrier(Protocol):
    """What a transport can tell observers about a request that it brought.

    Attributes:
        request_start: The value of the header in which a proxy says when it got the request.
    """

    request_start: bytes | None

    @property
    def routing(self) -> Routing:
        """It must run no Python code: the sampler reads it so as never to hold the scope."""

    def id_header_name(self) -> str:
        """Return the name of the header that holds the request's id."""

    def connection(self) -> tuple[object, Any, Any]:
        """Return the ASGI `receive`, which may lead to the socket, and the two ends' addresses."""

    def trace_headers(self) -> dict[str, list[str]]:
        """Return the request's headers by lower-case name, to find the caller's trace in."""

    def span_attributes(self) -> dict[str, str]:
        """Return what OpenTelemetry's conventions ask of this transport's server span."""
