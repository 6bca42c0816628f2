"""`instrument`, `StepwatchMiddleware` and `get_recorder`: the ways to put Stepwatch in an app."""

import copy
import hashlib
import weakref
from contextlib import suppress
from types import FunctionType
from typing import Any, TypeVar, Unpack, cast

import wrapt
from starlette.types import ASGIApp, Receive, Scope, Send

from ._asgi.lifespan import fail_start_up
from ._dispatch import Dispatcher, InstrumentKeywords
from ._recorder import Recorder

_App = TypeVar("_App")
_MAX_MIDDLEWARE_DEPTH = 100

# For `get_recorder(request.app)`: inside a request, frameworks give the app that we wrapped.
_recorders: "weakref.WeakKeyDictionary[Any, Recorder]" = weakref.WeakKeyDictionary()


def instrument(app: _App, **options: Unpack[InstrumentKeywords]) -> _App:
    """Wrap an ASGI app, to give it request ids, metrics and a metrics endpoint.

    The result forwards attributes to `app`, so routes can still be added to it. A copy of it shares
    its recorder, and it can be pickled if `app` can. A bad option raises here.

    Args:
        app: Any ASGI app.
        model_name: The model that the app serves. Leave it out to take it from each request.
        model_version: Its version, which is `default` if left out.
        schema: Further labels, and the limits on them.
        exporters: Where records go. It replaces the default, which is one `PrometheusExporter`.
        enable_latency_logging: Also log KServe's latency line for each inference request.
        log_file: Also write a line of JSON for each inference request to this file.
        diagnose: Sample what requests wait for, down to the line. It is meant for production. By
            default it is on if the variable STEPWATCH_DIAGNOSE is 1.
        name: Recorders with one name add up across processes. Workers agree on one by default.
        clock: Returns the time in seconds. `time.perf_counter` by default.
        new_id: Returns a new request id. A UUID4 by default.
        metrics_path: Where the metrics are served: `/metrics` by default, or nowhere for None.
        metrics_address: Serve them at this `host:port` or `unix:/path`, and not on the app's port.
        metrics_token: A bearer token that scrapes must send. Without one, `metrics_path` answers
            only direct scrapes from a private network.
        recorder: One from `configure()`, which then takes `model_name` to `new_id` instead.
        request_id_header: The header that brings a request's id, and that returns it in the reply.
            `x-request-id` by default.
        request_start_header: The header in which your proxy says when it got a request, such as
            `x-request-start`. The wait there is then measured.
        server_timing: Add a `Server-Timing` header with the steps that ended before the reply.
        exclude: Paths that are not measured and get no id. A final `*` matches any ending.
    """
    dispatcher = Dispatcher("instrument()", app, **options)
    return cast("_App", _proxy(app, dispatcher))


def _proxy(app: Any, dispatcher: Dispatcher) -> Any:
    # Each app gets a class of its own, so that a call goes straight to the instrumented function.
    class Instrumented(wrapt.ObjectProxy):  # type: ignore[misc,type-arg,unused-ignore]
        __call__ = staticmethod(dispatcher.wrap(app))
        _stepwatch_recorder = dispatcher.recorder

        def __copy__(self) -> Any:
            return _proxy(copy.copy(app), dispatcher)

        def __deepcopy__(self, memo: dict[int, Any]) -> Any:
            return _proxy(copy.deepcopy(app, memo), dispatcher)

        def __reduce_ex__(self, protocol: object) -> Any:
            return _proxy, (app, dispatcher)

        if isinstance(app, FunctionType):  # cloudpickle would copy the function, and not us.
            __class__: Any = property(type)

    with suppress(TypeError):  # Not every app can be hashed, or referred to weakly.
        _recorders[app] = dispatcher.recorder
    return Instrumented(app)


class StepwatchMiddleware:
    """Stepwatch for `app.add_middleware`. Its options are those of `instrument`.

    It sits inside the framework's error handler, so an unhandled 500 lacks the request id.
    Starlette builds middleware late, and servers swallow what that raises. So a bad option fails
    the lifespan's start-up, or every request if there is no lifespan.
    """

    def __init__(self, app: ASGIApp, **options: Unpack[InstrumentKeywords]) -> None:
        self.app = app
        self._error: Exception | None = None
        self._awaits_first_call = options.get("recorder") is None
        try:
            self._dispatcher = dispatcher = Dispatcher("StepwatchMiddleware", app, **options)
            self._stepwatch_recorder = dispatcher.recorder
            self._instrumented = dispatcher.wrap(app)
        except Exception as error:
            self._error = error

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_instrumented"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if not self._error:
            self._instrumented = self._dispatcher.wrap(self.app)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._error:
            if scope["type"] == "lifespan":
                await fail_start_up(self._error, receive, send)
            raise self._error.with_traceback(None)
        if self._awaits_first_call:
            self._awaits_first_call = False
            self._name_the_recorder_if_mounted(scope)
        await self._instrumented(scope, receive, send)

    def _name_the_recorder_if_mounted(self, scope: Scope) -> None:
        """Give a mounted app's recorder a name that is the same in every worker.

        Default names follow the order in which recorders are made. But a mounted app builds its
        middleware at its first request, so that order differs from worker to worker.
        """
        metrics = self._stepwatch_recorder._pipeline.metrics
        if metrics.identity and "app_root_path" in scope:
            paths = [getattr(r, "path", "") for r in getattr(scope.get("app"), "routes", ())]
            mount = None if scope.get("path_params") else scope.get("root_path")
            description = repr((metrics.labeler.model, mount, paths)).encode()
            metrics.identity.serves_app(f"m-{hashlib.sha256(description).hexdigest()[:12]}")


def get_recorder(app: object) -> Recorder:
    """Return the recorder of an instrumented app, to declare metrics or make requests in.

    Args:
        app: The result of `instrument`, or the app that it was given, such as `request.app`. An
            app that has a `StepwatchMiddleware` works too, once it has started.

    Raises:
        LookupError: The app is not instrumented, or has not built its middleware yet.
    """
    layer = app
    for _ in range(_MAX_MIDDLEWARE_DEPTH):
        recorder = getattr(layer, "_stepwatch_recorder", None)
        with suppress(TypeError):
            recorder = recorder or _recorders.get(layer)
        if isinstance(recorder, Recorder):
            return recorder
        layer = getattr(layer, "middleware_stack", None) or getattr(layer, "app", None)
    raise LookupError(
        f"{app!r} has no recorder. Pass it to instrument() first. A StepwatchMiddleware is only "
        "built when the app starts: to have its recorder sooner, give it recorder=configure()."
    )
