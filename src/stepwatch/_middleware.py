"""`instrument` and `StepwatchMiddleware`: what each ASGI call is, and who answers it."""

import copy
import hashlib
import logging
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar, Unpack, cast

import wrapt
from starlette.types import ASGIApp, Receive, Scope, Send

from ._capture.call import reset_frame, set_frame
from ._capture.exchange import SCOPE_KEY, Exchange, Site, Socket, Target
from ._capture.models import MAX_PATH_LENGTH
from ._capture.routes import serves
from ._core.checks import as_tuple, check_flag
from ._lifespan import Lifespan, fail_start_up
from ._options import EndpointOptions, RecorderOptions, check_keywords, check_path
from ._recorder import Recorder

_App = TypeVar("_App")
_MAX_TARGETS = 2048


class Options(RecorderOptions, total=False):
    recorder: Recorder | None
    request_id_header: str
    server_timing: bool
    exclude: Iterable[str]


class _Watch:
    """Everything that was decided for one app."""

    def __init__(self, function: str, app: Any, options: Any) -> None:
        check_keywords(function, options, Options.__optional_keys__)
        if not callable(app):
            raise TypeError(f"{function} takes an ASGI app, not {app!r}.")
        header = options.get("request_id_header", "x-request-id")
        if not (isinstance(header, str) and re.fullmatch(r"[A-Za-z0-9_.-]+", header)):
            raise ValueError(
                f"request_id_header must be a name like 'x-request-id', not {header!r}."
            )
        server_timing = check_flag("server_timing", options.get("server_timing", False))
        exclude = [
            check_path("exclude", p) for p in as_tuple("exclude", options.get("exclude", ()))
        ]
        self._excluded = frozenset(exclude)
        self._excluded_prefixes = tuple(path[:-1] for path in exclude if path.endswith("*"))

        own = {key: options[key] for key in options.keys() & RecorderOptions.__optional_keys__}
        self.recorder: Recorder = options.get("recorder") or Recorder(**own)
        if options.get("recorder") is None:
            self._endpoint = self.recorder._endpoint
        elif not isinstance(self.recorder, Recorder):
            raise TypeError(f"recorder must come from configure(), not {self.recorder!r}.")
        elif misplaced := sorted(own.keys() - EndpointOptions.__optional_keys__):
            raise ValueError(f"With recorder=, give {', '.join(misplaced)} to configure() instead.")
        else:
            self._endpoint = self.recorder._add_endpoint(cast("EndpointOptions", own))
        self.pipeline = self.recorder._pipeline
        self.pipeline.standalone_in = None
        if name := self.pipeline.host.default_name:
            name.serves_app()

        settings = {**self.recorder._endpoint_options, **own}
        by_default = any(source._serves for source in self.recorder._sources)
        path = settings.get("metrics_path", "/metrics" if by_default else None)
        self._metrics_path = None if settings.get("metrics_address") else path
        unused = not (self._metrics_path or own.get("metrics_address"))
        bypassed = unused or self.recorder._endpoint_options.get("metrics_address")
        if options.get("recorder") and own.get("metrics_token") and bypassed:
            raise ValueError(
                "metrics_token would not guard the recorder's own metrics_address or metrics_app. "
                "Give it to configure() instead."
            )
        # Routes can be added until the app has started, so this is checked up to three times.
        self._unchecked = "metrics_path" not in settings
        self._app = app
        self._check_metrics_path()
        self._site = Site(app, self.pipeline, header, server_timing)

    def around(self, app: ASGIApp) -> ASGIApp:
        """Return `app`, watched."""
        site, cache = self._site, self.pipeline.cache

        async def watched(scope: Scope, receive: Receive, send: Send) -> None:
            try:
                key = site, scope.get("method"), scope.get("path"), scope.get("root_path")
                target = cache.get(key)
                if target is None or SCOPE_KEY in scope:
                    exchange = self._first_look(app, key, scope, receive, send)
                else:
                    exchange = Exchange(target, scope, receive, send)
            except Exception as fault:
                self.pipeline.internal_error(fault)
                exchange = app
            if not isinstance(exchange, Exchange):
                return await exchange(scope, receive, send)

            token = set_frame(exchange)
            try:
                await app(scope, exchange.receive, exchange.send)
            except BaseException as error:
                exchange.end(error)
                raise
            else:
                exchange.end(None)
            finally:
                try:
                    reset_frame(token)
                except ValueError:
                    pass  # The garbage collector is closing this coroutine, in another context.

        return watched

    def _first_look(
        self, app: ASGIApp, key: object, scope: Scope, receive: Receive, send: Send
    ) -> Exchange | ASGIApp:
        """Begin to watch a call, or return who is to answer it unwatched."""
        if scope["type"] == "lifespan":
            return Lifespan(app, self.pipeline, self._check_metrics_path)
        if scope["type"] not in ("http", "websocket"):
            return app
        path = _without_root(scope)
        if (instead := self._instead(app, scope, path)) is not None:
            return partial(_unwatched, instead)
        target = Target(self._site, scope.get("method", ""), path)
        if scope["type"] == "websocket":
            return Socket(target, scope, receive, send)
        has_gauge = self.pipeline.fixed in self.pipeline.in_flight  # Not if the disk is full.
        if has_gauge and len(scope["method"]) + len(scope["path"]) <= MAX_PATH_LENGTH:
            if len(self.pipeline.cache) >= _MAX_TARGETS:
                self.pipeline.cache.clear()
            self.pipeline.cache[key] = target
        return Exchange(target, scope, receive, send)

    def _instead(self, app: ASGIApp, scope: Scope, path: str) -> ASGIApp | None:
        """Return who answers, if this is no request of ours to count."""
        if path == self._metrics_path and self._is_scrape(scope):
            return self._endpoint
        excluded = path in self._excluded or path.startswith(self._excluded_prefixes)
        if outer := scope.get(SCOPE_KEY):
            # An instrumented app around this one counts the request, with this one's model.
            if model := self.pipeline.labeler.model:
                outer.model, outer.unusual = model, True
            if excluded:
                outer.forget()
        return app if excluded or SCOPE_KEY in scope else None

    def _is_scrape(self, scope: Scope) -> bool:
        if scope.get("method") not in ("GET", "HEAD"):
            return False
        try:
            self._check_metrics_path(last=True)  # Without a lifespan, this is the first chance.
        except ValueError as error:
            self._metrics_path = None
            self.pipeline.faults.report("start_error", f"Metrics are not served. {error}")
        self._unchecked = False
        return self._metrics_path is not None

    def _check_metrics_path(self, *, last: bool = False) -> None:
        if not (self._unchecked and self._metrics_path):
            return
        taken = None
        with suppress(Exception):
            taken = serves(self._app, self._metrics_path)
        if taken is None and last:
            logging.getLogger("stepwatch").warning(
                "The app's routes cannot be read. If it has its own /metrics, ours hides it. "
                "Pass metrics_path to say which path is ours."
            )
        if taken:
            raise ValueError(
                "The app has its own /metrics. Pass metrics_path='/metrics' to replace it, another "
                "metrics_path or a metrics_address to keep both, or metrics_path=None to serve "
                "none and mount recorder.metrics_app yourself."
            )


async def _unwatched(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    if SCOPE_KEY in scope:
        return await app(scope, receive, send)
    scope[SCOPE_KEY] = None  # So that an instrumented app inside does not count it either.
    token = set_frame(None)
    try:
        await app(scope, receive, send)
    finally:
        scope.pop(SCOPE_KEY, None)
        with suppress(ValueError):
            reset_frame(token)


def _without_root(scope: Scope) -> str:
    path, root = str(scope["path"]), (scope.get("root_path") or "").rstrip("/")
    return path[len(root) :] or "/" if f"{path}/".startswith(f"{root}/") else path


class StepwatchMiddleware:
    """`instrument` for `app.add_middleware`, with the same options.

    It sits inside the framework's error handler, so an unhandled 500 lacks the request id.
    Starlette builds it lazily and servers swallow what that raises, so bad options fail the
    lifespan's start-up, or every request if there is no lifespan.
    """

    def __init__(self, app: ASGIApp, **options: Unpack[Options]) -> None:
        self.app = app
        self._called = False
        self._watch: _Watch | Exception
        try:
            self._watch = _Watch("StepwatchMiddleware", app, options)
            self._watched = self._watch.around(app)
        except Exception as error:
            self._watch = error
        self._own_recorder = options.get("recorder") is None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watch = self._watch
        if isinstance(watch, Exception):
            if scope["type"] == "lifespan":
                await fail_start_up(watch, receive, send)
            raise watch.with_traceback(None)
        if not self._called:
            self._called = True
            name = watch.pipeline.host.default_name
            if name and self._own_recorder and "app_root_path" in scope:
                # A mounted app builds us at its first request, in another order in each worker.
                paths = [getattr(r, "path", "") for r in getattr(scope.get("app"), "routes", ())]
                mount = None if scope.get("path_params") else scope.get("root_path")
                traits = repr((watch.pipeline.labeler.model, mount, paths)).encode()
                name.serves_app(f"m-{hashlib.sha256(traits).hexdigest()[:12]}")
        await self._watched(scope, receive, send)


def _proxy(app: Any, watch: _Watch) -> Any:
    # A class for each app, so that a call goes straight to its function.
    class Instrumented(wrapt.ObjectProxy):  # type: ignore[misc,type-arg,unused-ignore]
        __call__ = staticmethod(watch.around(app))
        _self_watch = watch

        def __copy__(self) -> Any:
            return _proxy(copy.copy(app), watch)

        def __deepcopy__(self, memo: dict[int, Any]) -> Any:
            return _proxy(copy.deepcopy(app, memo), watch)

    return Instrumented(app)


def instrument(app: _App, **options: Unpack[Options]) -> _App:
    """Wrap an ASGI app, to give it request ids, metrics and a metrics endpoint.

    The result forwards attributes to `app`. A copy of it shares its recorder. Bad options raise
    here. docs/guide.md lists them.
    """
    return cast("_App", _proxy(app, _Watch("instrument()", app, options)))
