"""The two interceptors, and the wrappers that they put around each kind of handler."""

import asyncio
import functools
import inspect
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any

import grpc

from .._asgi.options import checked_header_name
from .._capture.context import set_current
from .._recorder import Recorder
from ._call import Call, ServerState
from ._messages import AsyncMessages, Messages

_KINDS = {  # By whether the requests and the replies are streams.
    (False, False): "unary_unary",
    (False, True): "unary_stream",
    (True, False): "stream_unary",
    (True, True): "stream_stream",
}


class ServerInterceptor(grpc.ServerInterceptor):  # type: ignore[misc]
    """Records the calls of a `grpc.server`. Put it first in `interceptors`.

    Args:
        recorder: From `configure()`, or from `get_recorder(app)`.
        request_id_header: The metadata key that brings a call's id, and that returns it.
    """

    def __init__(self, recorder: Recorder, *, request_id_header: str = "x-request-id") -> None:
        self._server = _server_state(recorder, request_id_header, is_threaded=True)

    def intercept_service(self, continuation: Callable[[Any], Any], details: Any) -> Any:
        """Return the method's handler, wrapped. gRPC calls this as each call arrives."""
        call = Call(self._server, details)
        try:
            handler = continuation(details)
        except Exception as error:
            call.end(error)
            raise
        if handler is None:
            return call.end_as_unknown_method()
        if getattr(_function_of(handler), "experimental_non_blocking", False):
            return handler  # It replies through a callback, after it has returned.
        handler = _wrapped(handler, call)
        # If a call ends while it waits for a thread, the only sign is that gRPC drops its handler.
        weakref.finalize(_function_of(handler), call.abandon).atexit = False
        return handler


class AioServerInterceptor(grpc.aio.ServerInterceptor):  # type: ignore[misc]
    """Records the calls of a `grpc.aio.server`. Its options are those of `ServerInterceptor`."""

    def __init__(self, recorder: Recorder, *, request_id_header: str = "x-request-id") -> None:
        self._server = _server_state(recorder, request_id_header, is_threaded=False)

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], details: Any
    ) -> Any:
        """Return the method's handler, wrapped. gRPC calls this as each call arrives."""
        call = Call(self._server, details)
        # Each call has a task of its own, which goes on to read the message and run the handler.
        set_current(call.start())
        if task := asyncio.current_task():
            task.add_done_callback(call.end_with_its_task)
        try:
            handler = await continuation(details)
        except Exception as error:
            call.end(error)
            raise
        if handler is None:
            return call.end_as_unknown_method()
        return _wrapped(handler, call)


def _server_state(recorder: object, id_key: str, *, is_threaded: bool) -> ServerState:
    if not isinstance(recorder, Recorder):
        raise TypeError(f"recorder must come from configure() or get_recorder(), not {recorder!r}.")
    key = checked_header_name("request_id_header", id_key, "x-request-id").decode()
    if key.endswith("-bin"):
        raise ValueError(f"request_id_header must name text, but gRPC takes {key!r} for bytes.")
    return ServerState(recorder._pipeline, key, is_threaded, recorder._options.diagnose)


def _function_of(handler: Any) -> Any:
    return getattr(handler, _KINDS[handler.request_streaming, handler.response_streaming])


def _wrapped(handler: Any, call: Call) -> Any:
    call.handler = handler
    call.routing[1]["endpoint"] = function = _function_of(handler)
    kind = _KINDS[handler.request_streaming, handler.response_streaming]
    make_handler = getattr(grpc, f"{kind}_rpc_method_handler")
    return make_handler(_wrapper(function, call), call.deserialize, call.serialize)


def _wrapper(function: Any, call: Call) -> Any:
    """Return a function of the same kind, since gRPC decides by that how to run it."""
    # `RequestIdFilter` finds the variable `_request` in the tracebacks that gRPC logs.
    reads_a_stream, writes_a_stream = (
        call.handler.request_streaming,
        call.handler.response_streaming,
    )

    def plain(argument: Any, context: Any) -> Any:
        messages = Messages(argument)
        with call as _request, messages:
            result = function(messages if reads_a_stream else argument, call.watch(context))
            call.has_more_to_do = writes_a_stream
        return replies(result, messages) if writes_a_stream else result

    def replies(iterator: Iterator[Any], messages: Messages) -> Iterator[Any]:
        with call as _request, messages:  # Under asyncio, this is on another thread than `plain`.
            yield from iterator

    def start(argument: Any, context: Any, messages: AsyncMessages) -> Any:
        watched = call.watch(context)
        watched._self_read = messages.read
        return function(messages if reads_a_stream else argument, watched)

    async def coroutine(argument: Any, context: Any) -> Any:
        with call as _request:
            async with (messages := AsyncMessages(argument, context, call.abandon)):
                return await start(argument, context, messages)

    async def generator(argument: Any, context: Any) -> AsyncIterator[Any]:
        with call as _request:
            async with (messages := AsyncMessages(argument, context, call.abandon)):
                async for reply in start(argument, context, messages):
                    yield reply

    chosen: Any = plain
    if inspect.iscoroutinefunction(function):
        chosen = coroutine
    elif inspect.isasyncgenfunction(function):
        chosen = generator
    call.streams_from_a_thread = chosen is plain and writes_a_stream
    return functools.wraps(function)(chosen)  # It may have an `experimental_thread_pool`.
