"""Starts and closes a recorder with its app. The app's own lifespan messages pass through."""

from collections.abc import Callable

import anyio
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ._core.pipeline import Pipeline


def _failure(error: Exception) -> Message:
    return {"type": "lifespan.startup.failed", "message": f"Stepwatch: {error}"}


async def fail_start_up(error: Exception, receive: Receive, send: Send) -> None:
    """Stop the server. It would take a bare exception for an app that has no lifespan."""
    await receive()
    await send(_failure(error))


class Lifespan:
    def __init__(self, app: ASGIApp, pipeline: Pipeline, check_app: Callable[[], None]) -> None:
        self._app = app
        self._pipeline = pipeline
        self._check_app = check_app
        self._ended = False
        self._refused = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        try:
            self._check_app()
            self._pipeline.lifespan_began()
        except Exception as error:
            await fail_start_up(error, receive, send)
            raise
        await self._app(scope, receive, self._watch)

    async def _watch(self, message: Message) -> None:
        if self._refused:
            return
        if message["type"] == "lifespan.startup.complete":
            try:
                self._check_app()  # It may have added routes while it started.
            except ValueError as error:
                await self._watch(_failure(error))
                self._refused = True
                raise
        elif not self._ended:
            # Before the server hears of it: uvicorn then re-raises its signal, which skips atexit.
            self._ended = True
            with anyio.CancelScope(shield=True):
                limiter = anyio.CapacityLimiter(1)
                await anyio.to_thread.run_sync(self._pipeline.lifespan_ended, limiter=limiter)
        await self._send(message)
