"""A client's stream of messages, and telling its end from the call's cancellation.

To a handler that is waiting for a message, a cancellation looks like the end of the stream. gRPC
delivers the cancellation itself as its next event, when the handler has often returned already.
One more read after the end is answered at once, but only after that event. So the handler runs in
the block of one of these context managers, which makes that read as it ends.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

import grpc


class Messages:
    """Passes on a request iterator's messages to a plain handler, and notes its end."""

    def __init__(self, iterator: Any) -> None:
        self._iterator, self._has_ended = iterator, False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            return next(self._iterator)
        except StopIteration:
            self._has_ended = True
            raise

    next = __next__  # A threaded server's own iterator has this name too.

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._has_ended and isinstance(error, Exception | None):
            with suppress(grpc.RpcError):  # It was cancelled, and `is_active()` now says so.
                next(self._iterator, None)


class AsyncMessages:
    """The same for an async handler, which may call `context.read()` instead."""

    def __init__(self, iterator: Any, context: Any, on_cancel: Callable[[], None]) -> None:
        self._iterator, self._context, self._has_ended = iterator, context, False
        self._on_cancel = on_cancel

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        try:
            return await anext(self._iterator)
        except StopAsyncIteration:
            self._has_ended = True
            raise

    async def read(self) -> Any:
        message = await self._context.read()
        self._has_ended = message is grpc.aio.EOF
        return message

    async def __aenter__(self) -> None:
        pass

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._has_ended and isinstance(error, Exception | None):
            try:
                with suppress(grpc.aio.BaseError):  # The call was aborted, or the server stopped.
                    await self._context.read()
            except asyncio.CancelledError:
                self._on_cancel()
                if error is None:  # Otherwise gRPC must still get the handler's own exception.
                    raise
