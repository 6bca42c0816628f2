"""TorchServe's `cors_allowed_*` settings.

It puts their text on every reply, whatever the request asked for. Starlette's CORSMiddleware would
check each request against lists instead, and so refuse some that TorchServe's clients make.
"""

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ._settings import ServerSettings


def cors_headers(settings: ServerSettings) -> dict[str, str]:
    """Return the headers that the settings ask for."""
    headers = {}
    for what in ("origin", "methods", "headers"):
        if text := settings.text(key := f"cors_allowed_{what}"):
            if not (text.isascii() and text.isprintable()):
                raise ValueError(f"{settings.origin(key)} is {text!r}. Write one line of ASCII.")
            headers[f"access-control-allow-{what}"] = text
    return headers


class DefaultHeaders:
    """ASGI middleware that adds each of some headers to the replies that lack it."""

    def __init__(self, app: ASGIApp, headers: dict[str, str]) -> None:
        self.app, self._headers = app, headers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                present = MutableHeaders(scope=message)
                for name, value in self._headers.items():
                    present.setdefault(name, value)
            await send(message)

        await self.app(scope, receive, send_with_headers)
