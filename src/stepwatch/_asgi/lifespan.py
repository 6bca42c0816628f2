"""Starts and closes a recorder with its app. The app's own lifespan messages pass through.

An app with no lifespan, such as Django's, gets one from us. It is our only notice of a shutdown
by signal, because servers then end the process without running atexit.
"""

from collections.abc import Callable

import anyio
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .._core.pipeline import Pipeline
from .._runtime import run_off_the_loop


def _failure(error: Exception) -> Message:
    return {"type": "lifespan.startup.failed", "message": f"Stepwatch: {error}"}


async def fail_start_up(error: Exception, receive: Receive, send: Send) -> None:
    """Stop the server. Raising would not: servers take that to mean that there is no lifespan."""
    await receive()
    await send(_failure(error))


class Lifespan:
    """One lifespan call. `check_app` raises ValueError if the app must not start."""

    def __init__(self, app: ASGIApp, pipeline: Pipeline, check_app: Callable[[], None]) -> None:
        self._app = app
        self._pipeline = pipeline
        self._check_app = check_app
        self._ended = False
        self._refused = False
        self._app_received = self._app_sent = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._receive, self._send = receive, send
        try:
            self._check_app()
            self._pipeline.app_started()
        except Exception as error:
            await fail_start_up(error, receive, send)
            raise
        try:
            await self._app(scope, self._on_receive, self._on_message)
        except Exception:
            # An app with no lifespan refuses the scope at once. Starlette and Litestar, which put
            # themselves in the scope, do have one, so what they raise is a real failure.
            if self._app_received or self._app_sent or "app" in scope:
                raise
        if not self._app_sent:
            await self._answer_for_the_app()

    async def _answer_for_the_app(self) -> None:
        if not self._app_received:
            await self._receive()
        await self._on_message({"type": "lifespan.startup.complete"})
        await self._receive()
        await self._on_message({"type": "lifespan.shutdown.complete"})

    async def _on_receive(self) -> Message:
        self._app_received = True
        return await self._receive()

    async def _on_message(self, message: Message) -> None:
        self._app_sent = True
        if self._refused:
            return
        if message["type"] == "lifespan.startup.complete":
            try:
                self._check_app()  # It may have added routes while it started.
            except ValueError as error:
                await self._on_message(_failure(error))
                self._refused = True
                raise
        elif not self._ended:
            # Close first: once told, uvicorn re-raises its signal, which skips atexit.
            self._ended = True
            with anyio.CancelScope(shield=True):
                await run_off_the_loop(anyio.CapacityLimiter(1), self._pipeline.app_stopped)
        await self._send(message)
