"""Puts Stepwatch around an app, or around as much of it as does not have Stepwatch already."""

import os
from collections.abc import Iterator
from typing import Any

from starlette.routing import Match
from starlette.types import ASGIApp, Receive, Scope, Send

from .._capture.request import Request
from .._capture.runs import current_owner, set_default_pipeline
from .._core.warnings import warn
from .._dispatch import Dispatcher
from .._middleware import StepwatchMiddleware
from .._recorder import Recorder
from ..exporters import PrometheusExporter

_MAX_MIDDLEWARE_DEPTH = 100


class _AutomaticDispatcher(Dispatcher):
    _automatic = True


def measured(app: Any, options: dict[str, Any]) -> tuple[ASGIApp, str]:
    """Return the app to serve, and the rest of a sentence about it for the user.

    Args:
        options: Keywords for `instrument`, from the variables of the same names.
    """
    if _measures_itself(app):
        for option in options:
            warn(f"STEPWATCH_{option.upper()} is ignored. Set {option}= in the app's own code.")
        return app, "has Stepwatch already, and keeps its own options."
    recorder = Recorder._newest  # One that the app has made, if any.
    mounts = [route for route in _routes(app) if _measures_itself(getattr(route, "app", None))]
    if recorder and not mounts:
        options = options | {"recorder": recorder}
        recorder._pipeline.add_observer(_BlocksCountInstead())
    elif os.environ.get("TS_METRICS_MODE", "").strip():
        from ..torchserve import TorchServeExporter

        options = options | {"exporters": [TorchServeExporter(), PrometheusExporter()]}
    dispatcher = _AutomaticDispatcher("stepwatch.auto", app, **options)
    if recorder:  # It goes on getting the steps that run outside requests.
        set_default_pipeline(recorder._pipeline)
    wrapped = dispatcher.wrap(app)
    where = options.get("metrics_address") or dispatcher.metrics_route.path
    sentence = f"has request ids{f', and metrics at {where}' if where else ''}."
    return _around_mounts(app, wrapped, mounts) if mounts else wrapped, sentence


def _layers(app: Any) -> Iterator[Any]:
    """Yield an app and those inside its middleware. Quart keeps middleware in `asgi_app`."""
    for _ in range(_MAX_MIDDLEWARE_DEPTH):
        if app is None:
            return
        yield app
        app = getattr(app, "asgi_app", None) or getattr(app, "app", None)


def _measures_itself(app: Any) -> bool:
    return any(
        hasattr(layer, "_stepwatch_recorder")
        or isinstance(layer, StepwatchMiddleware)
        # Starlette builds its middleware only when it starts.
        or any(each.cls is StepwatchMiddleware for each in getattr(layer, "user_middleware", ()))
        for layer in _layers(app)
    )


def _routes(app: Any) -> list[Any]:
    """Return the routes and mounts of a Starlette or FastAPI app."""
    starlette = next((layer for layer in _layers(app) if hasattr(layer, "user_middleware")), None)
    return list(starlette.routes) if starlette else []


def _around_mounts(app: ASGIApp, wrapped: ASGIApp, mounts: list[Any]) -> ASGIApp:
    """Leave to each mounted app that measures itself the requests that are routed to it."""
    routes = _routes(app)

    async def choose(scope: Scope, receive: Receive, send: Send) -> None:
        is_request = scope["type"] in ("http", "websocket")
        matching = (each for each in routes if is_request and each.matches(scope)[0] is Match.FULL)
        await (app if next(matching, None) in mounts else wrapped)(scope, receive, send)

    return choose


class _BlocksCountInstead:
    """An observer. An endpoint that has a `request()` block is counted by that block alone."""

    def request_started(self, request: Request) -> None:
        outer = current_owner()
        if request.carrier is None and isinstance(outer, Request) and outer.carrier:
            outer.discard()
