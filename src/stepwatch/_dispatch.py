"""Decides what each ASGI call to an instrumented app is: a request, a scrape, or neither."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from starlette.types import ASGIApp, Receive, Scope, Send

from ._asgi.exchange import SCOPE_KEY, HttpExchange, WebSocketExchange
from ._asgi.lifespan import Lifespan
from ._asgi.options import AppOptions, resolve_app_options
from ._asgi.paths import PathInfo, Paths
from ._capture.context import reset_current, set_current
from ._capture.unrecorded import unrecorded
from ._core.pickling import PickledAsItsOptions
from ._metrics_route import MetricsRoute
from ._options import (
    EndpointKeywords,
    RecorderKeywords,
    RecordingKeywords,
    checked_keywords,
    keywords_in,
)
from ._recorder import Recorder

_EXCHANGES = {"http": HttpExchange, "websocket": WebSocketExchange}


class InstrumentKeywords(RecorderKeywords, total=False):
    """The options of `instrument` and `StepwatchMiddleware`: a recorder's, and the app's own."""

    recorder: Recorder | None
    request_id_header: str
    request_start_header: str | None
    server_timing: bool
    exclude: Iterable[str]


class Dispatcher(PickledAsItsOptions):
    """Holds one app's recorder and options. `wrap` gives the ASGI app that uses them."""

    _automatic = False
    """For an app that cannot be edited: every route counts, and its own /metrics stays."""

    def __init__(self, function: str, app: Any, /, **keywords: Any) -> None:
        """`keywords` are those of `instrument`, and `function` is the name to show in errors."""
        given = checked_keywords(function, keywords, InstrumentKeywords)
        if not callable(app):
            raise TypeError(f"{function} takes an ASGI app, not {app!r}.")
        self._options = resolve_app_options(**keywords_in(AppOptions, given))
        own_endpoint = {}
        if (shared := given.get("recorder")) is None:
            self.recorder = recorder = Recorder(**keywords_in(RecorderKeywords, given))
            served = recorder._endpoint
        else:
            _check_shared_recorder(shared, given)
            self.recorder = recorder = shared
            served = recorder._add_endpoint(own_endpoint := keywords_in(EndpointKeywords, given))
        # Other objects in a pickle may refer to the recorder, so it is pickled as itself.
        pickled = keywords_in(AppOptions, given) | own_endpoint
        pickled.update(recorder=recorder, exclude=self._options.exclude)
        self._remake = partial(Dispatcher, function, app, **pickled)
        self._pipeline = recorder._pipeline
        self._pipeline.attach_to_app()
        if self._options.request_start_header:  # The waits are measured even with diagnosis off.
            recorder._diagnoser.set_sampling(recorder._options.diagnose)
        model_routes: Any = recorder._options.schema.model_routes
        self._paths = Paths(app, model_routes, self._options.exclude, every_route=self._automatic)

        endpoint = recorder._options.endpoint | own_endpoint
        default_path = "/metrics" if any(each.served for each in recorder._scraped) else None
        on_own_port = endpoint.get("metrics_address")
        self.metrics_route = MetricsRoute(
            app,
            served,
            self._pipeline.faults,
            None if on_own_port else endpoint.get("metrics_path", default_path),
            is_default_path="metrics_path" not in endpoint,
            automatic=self._automatic,
            has_own_recorder=shared is not None,
        )

    def wrap(self, app: ASGIApp) -> ASGIApp:
        """Return an ASGI app that measures each request to `app`."""
        pipeline, options, paths = self._pipeline, self._options, self._paths
        metrics_route = self.metrics_route

        async def instrumented(scope: Scope, receive: Receive, send: Send) -> None:
            unmeasured: ASGIApp | None = None
            try:
                if exchange_class := _EXCHANGES.get(scope["type"]):
                    path = paths[scope.get("method", ""), scope["path"], scope.get("root_path")]
                    if path.excluded or path.path in metrics_route.spellings or SCOPE_KEY in scope:
                        unmeasured = self._unmeasured_app(app, scope, path)
                    if unmeasured is None:
                        exchange = exchange_class(pipeline, options, path, scope, receive, send)
                elif scope["type"] == "lifespan":
                    unmeasured = Lifespan(app, pipeline, metrics_route.check)
                else:
                    unmeasured = app
            except Exception as error:
                pipeline.internal_error(error)
                unmeasured = app
            if unmeasured is not None:
                return await unmeasured(scope, receive, send)

            request = exchange.request  # `RequestIdFilter` finds it here, in a traceback.
            token = set_current(request)
            try:
                await app(scope, exchange.receive, exchange.send)
            except BaseException as error:
                exchange.end(error)
                raise
            else:
                exchange.end(None)
            finally:
                try:
                    reset_current(token)
                except ValueError:
                    pass  # The garbage collector is closing this coroutine, in another context.

        return instrumented

    def _unmeasured_app(self, app: ASGIApp, scope: Scope, path: PathInfo) -> ASGIApp | None:
        """Return who answers a call that is not ours to count, or None if it is after all."""
        route = self.metrics_route
        if path.path in route.spellings and (scrape := route.scrape_app(scope, path.path)):
            return partial(_call_uncounted, scrape)
        if outer_request := scope.get(SCOPE_KEY):
            # An instrumented app around this one counts the request, with this one's model.
            outer_request.model = self._pipeline.labeler.model or outer_request.model
            if path.excluded:
                outer_request.discard()
        if path.excluded:
            return partial(_call_uncounted, app)
        return app if SCOPE_KEY in scope else None


def _check_shared_recorder(recorder: object, given: dict[str, Any]) -> None:
    """Refuse the options that would have no effect beside `recorder=`."""
    if not isinstance(recorder, Recorder):
        raise TypeError(f"recorder must come from configure(), not {recorder!r}.")
    # An option may be passed on at its default, which is None for all but the one flag.
    misplaced = sorted(
        option
        for option, value in keywords_in(RecordingKeywords, given).items()
        if value is not (False if option == "enable_latency_logging" else None)
    )
    if misplaced:
        raise ValueError(f"With recorder=, give {', '.join(misplaced)} to configure() instead.")
    own = recorder._options.endpoint
    serves_metrics = given.get("metrics_address") or (own | given).get("metrics_path", "/metrics")
    if given.get("metrics_token") and (own.get("metrics_address") or not serves_metrics):
        raise ValueError(
            "metrics_token would not guard the recorder's own metrics_address or metrics_app. "
            "Give it to configure() instead."
        )


async def _call_uncounted(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """Call an app such that neither its steps nor an instrumented app inside it count anything."""
    is_outermost = SCOPE_KEY not in scope
    scope.setdefault(SCOPE_KEY, None)
    try:
        with unrecorded():
            await app(scope, receive, send)
    finally:
        if is_outermost:
            scope.pop(SCOPE_KEY, None)
