"""What follows from a request's method and path alone, cached for the next request to them."""

import re
from collections.abc import Iterable
from typing import Any

from starlette.types import Scope

from .._capture.outcome import RouteHistory
from .._core.labels import UNMATCHED_ROUTE
from .._core.schema import Model
from .._store import OTHER
from . import models
from .parameters import model_in
from .routes import Templates, is_catch_all

MAX_CACHED_PATHS = 2048

_METHODS = frozenset("GET HEAD POST PUT PATCH DELETE OPTIONS TRACE CONNECT QUERY".split())

is_health_check = re.compile(
    r"(?i)(?:^|[/_-])(?:health(?:z|check)?|ready|readyz|readiness|live|livez|liveness|ping)/?$"
).search
"""Tells whether a route has one of the usual names for a health check."""

_is_docs_or_metrics = re.compile(
    r"(?:^/schema(?:/(?:swagger|elements|rapidoc))?|/oauth2-redirect|/favicon\.ico"
    r"|/(?:docs|redoc|scalar|metrics|openapi\.(?:json|ya?ml)))/?$"
).search

_is_model_status = re.compile(r"/v1/models/[^/:]+/?$").search  # KServe's readiness check

_RouteAndHistory = tuple[str, RouteHistory | None]
_NOT_ROUTED = None, 0, (UNMATCHED_ROUTE, None)


class PathInfo:
    """Facts about one method and path of one app.

    Attributes:
        method: As a label's value.
        path: Without the root path.
        inference: Whether this is a POST or PUT on an inference route, or every route counts.
        model: The model that the path seems to name. `checked_model` asks the app's routes too.
        names_a_model: False where that name may be something else, as a job's id is in
            `GET /predictions/<id>`. It is then used only if such a model is already known.
        model_source: Where else a client may name the model: "body", "query" or "".
    """

    __slots__ = (
        *("method", "path", "inference", "model", "names_a_model", "model_source"),
        *("excluded", "_paths", "_last_route", "_own_history"),
    )

    def __init__(self, paths: "Paths", method: str, path: str) -> None:
        self.method = method if method in _METHODS else OTHER
        self.path = path
        self.excluded = path in paths.excluded or path.startswith(paths.excluded_prefixes)
        on_model_route, self.model, source = models.match(paths.model_routes, path)
        self.inference = on_model_route and method in ("POST", "PUT")
        self.names_a_model = self.inference or (method == "GET" and paths.has_own_model_routes)
        self.model_source = source if self.inference else ""
        if paths.every_route and not self.inference:
            self.inference = True
            if method in ("GET", "HEAD") and len(path) <= models.MAX_PATH_LENGTH:
                self.excluded = bool(is_health_check(path) or _is_docs_or_metrics(path))
        self._paths = paths
        # The endpoint and the status of its latest request, and the route that was found for them.
        self._last_route: tuple[object, int | None, _RouteAndHistory] = _NOT_ROUTED
        self._own_history: RouteHistory | None = None

    def route(self, scope: Scope, status: int | None) -> str:
        """Return the route's template, once the app has routed the request."""
        return self.route_and_history(scope, status)[0]

    def route_and_history(self, scope: Scope, status: int | None) -> _RouteAndHistory:
        """Return the template and its history, which is None if no endpoint took the request."""
        endpoint, last_status, route = self._last_route
        if status != last_status or scope.get("endpoint") is not endpoint:
            template = self._paths.templates.find(scope, self.path, status)
            has_no_endpoint = status == 405 or (status == 404 and template == UNMATCHED_ROUTE)
            route = template, None if has_no_endpoint else self._history(template)
            self._last_route = scope.get("endpoint"), status, route
        return route

    def _history(self, template: str) -> RouteHistory:
        # One template may also take paths of both kinds, as `/v2/models/{name}/{action}` does.
        key, histories = (self.method, template, self.inference), self._paths.histories
        if history := histories.get(key):
            return history
        if is_catch_all(template):  # Only the path tells the endpoints behind it apart.
            self._own_history = self._own_history or _new_history(self.path)
            return self._own_history
        return histories.setdefault(key, _new_history(template))

    def checked_model(self, scope: Scope) -> Model | None:
        """Return `model`, less what the route's template shows to be something else."""
        if self._paths.has_own_model_routes:
            return self.model
        return model_in(self.path, self._paths.templates.find(scope, self.path, None))


class Paths(dict[tuple[str, str, str | None], PathInfo]):
    """One app's `PathInfo`, by method, path and root path. A missing one is made on demand."""

    def __init__(
        self,
        app: Any,
        model_routes: Iterable[re.Pattern[str]] | None,
        exclude: tuple[str, ...],
        *,
        every_route: bool,
    ) -> None:
        """With `every_route`, all are inference routes, but health checks and docs are excluded."""
        self.every_route = every_route
        self.histories: dict[tuple[str, str, bool], RouteHistory] = {}
        self.templates = Templates(app)
        self.has_own_model_routes = model_routes is not None
        self.model_routes = models.KNOWN_ROUTES if model_routes is None else model_routes
        self.excluded = frozenset(exclude)
        self.excluded_prefixes = tuple(path[:-1] for path in exclude if path.endswith("*"))

    def __missing__(self, key: tuple[str, str, str | None]) -> PathInfo:
        method, path, root_path = key
        info = PathInfo(self, method, _without_root(path, root_path) if root_path else path)
        if len(method) + len(path) <= models.MAX_PATH_LENGTH:
            if len(self) >= MAX_CACHED_PATHS:
                self.clear()
            self[key] = info
        return info


def _new_history(route: str) -> RouteHistory:
    """A readiness check often fails until the model has loaded, which is no failure of a model."""
    route = route[-models.MAX_PATH_LENGTH :]
    is_probe = is_health_check(route) or _is_model_status(route) or _is_docs_or_metrics(route)
    return RouteHistory(serves_inference=False if is_probe else None)


def _without_root(path: str, root_path: str) -> str:
    root = root_path.rstrip("/")
    return path[len(root) :] or "/" if f"{path}/".startswith(f"{root}/") else path
