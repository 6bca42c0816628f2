"""The context that a handler is given: gRPC's own, with the id kept in its trailing metadata."""

import inspect
from collections.abc import Awaitable, Iterable
from typing import Any, NamedTuple

import grpc
import wrapt

from .._capture.errors import FAILED, STATUS_ATTRIBUTE

_CODES = {code.value[0]: code for code in grpc.StatusCode}

HTTP_STATUSES = {
    grpc.StatusCode[name]: status
    for status, names in {
        200: "OK",
        400: "INVALID_ARGUMENT FAILED_PRECONDITION OUT_OF_RANGE",
        401: "UNAUTHENTICATED",
        403: "PERMISSION_DENIED",
        404: "NOT_FOUND",
        409: "ALREADY_EXISTS ABORTED",
        429: "RESOURCE_EXHAUSTED",
        499: "CANCELLED",
        500: "UNKNOWN INTERNAL DATA_LOSS",
        501: "UNIMPLEMENTED",
        503: "UNAVAILABLE",
        504: "DEADLINE_EXCEEDED",
    }.items()
    for name in names.split()
}
"""The HTTP status that stands for each code, as in google/rpc/code.proto."""


class Metadatum(NamedTuple):
    """It has the attributes of inbound metadata, because KServe reads both kinds alike."""

    key: str
    value: str


class WatchedContext(wrapt.ObjectProxy):  # type: ignore[misc,type-arg,unused-ignore]
    """Notes the status code that a handler sets, which not every kind of context can tell.

    The id is not initial metadata: that can be sent only once, and stops a client's retries.
    """

    def __init__(self, context: Any, id_metadata: tuple[Metadatum, ...]) -> None:
        super().__init__(context)
        self._self_id_metadata = id_metadata  # wrapt keeps names with this prefix on the proxy.
        self._self_code: Any = None
        self._self_has_aborted = False
        self._self_read: Any = None  # Stands in for the `read` of an async handler's context.
        self.set_trailing_metadata(getattr(context, "trailing_metadata", tuple)())

    @property
    def read(self) -> Any:
        return self._self_read or self.__wrapped__.read

    def _with_the_id(self, metadata: Iterable[Any] | None) -> tuple[Any, ...]:
        given = tuple(metadata or ())
        keys = {key for key, _ in given}
        return (*given, *(each for each in self._self_id_metadata if each.key not in keys))

    def set_trailing_metadata(self, trailing_metadata: Iterable[Any] | None) -> None:
        self.__wrapped__.set_trailing_metadata(self._with_the_id(trailing_metadata))

    def set_code(self, code: Any) -> None:
        self.__wrapped__.set_code(code)
        self._note(code)

    def _note(self, code: Any) -> None:
        self._self_code = code if code in HTTP_STATUSES else _CODES.get(code)

    def abort_with_status(self, status: Any) -> Any:
        self.set_trailing_metadata(status.trailing_metadata)
        return self.abort(status.code, status.details)

    def abort(self, code: Any, *arguments: Any, **keywords: Any) -> Any:
        # Under asyncio it takes trailing metadata, which replaces what was set before.
        if keywords.get("trailing_metadata"):
            keywords["trailing_metadata"] = self._with_the_id(keywords["trailing_metadata"])
        if arguments[1:] and arguments[1]:
            arguments = arguments[0], self._with_the_id(arguments[1]), *arguments[2:]
        self._note(code)
        self._self_has_aborted = True
        try:
            result = self.__wrapped__.abort(code, *arguments, **keywords)
        except Exception as error:
            self._mark(error)
            raise
        return self._await_abort(result) if inspect.isawaitable(result) else result

    async def _await_abort(self, aborting: Awaitable[None]) -> None:
        try:
            await aborting
        except grpc.aio.AbortError as error:
            self._mark(error)
            raise

    def _mark(self, error: Exception) -> None:
        """Tell the steps that the exception passes through whether it is an error of theirs."""
        if self._self_code is not grpc.StatusCode.OK:
            setattr(error, STATUS_ATTRIBUTE, HTTP_STATUSES.get(self._self_code, FAILED))
