"""What follows from a request's method and path alone, cached for the next request to them."""

import re
from collections.abc import Iterable
from typing import Any

from starlette.types import Scope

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
        has_served_inference: Whether its route is known to be an inference route.
    """

    __slots__ = (
        *("method", "path", "inference", "model", "names_a_model", "model_source"),
        *("excluded", "has_served_inference", "_paths", "_last_route"),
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
        self.has_served_inference = self.inference
        self._paths = paths
        self._last_route: tuple[object, int | None, str] = None, 0, UNMATCHED_ROUTE

    def route(self, scope: Scope, status: int | None) -> str:
        """Return the route's template, once the app has routed the request."""
        endpoint, last_status, template = self._last_route
        if status != last_status or scope.get("endpoint") is not endpoint:
            template = self._paths.templates.find(scope, self.path, status)
            self._last_route = scope.get("endpoint"), status, template
        return template

    def checked_model(self, scope: Scope) -> Model | None:
        """Return `model`, less what the route's template shows to be something else."""
        if self._paths.has_own_model_routes:
            return self.model
        return model_in(self.path, self._paths.templates.find(scope, self.path, None))

    def note_inference(self, route: str) -> None:
        """Remember that the route has served inference. Its later requests count as such."""
        self.has_served_inference = True
        if len(known := self._paths.inference_routes) < MAX_CACHED_PATHS:
            known.add(self._route_key(route))

    def is_on_an_inference_route(self, route: str) -> bool:
        return self._route_key(route) in self._paths.inference_routes

    def _route_key(self, route: str) -> tuple[str, str]:
        # With no router to read, or under a catch-all, only the path tells endpoints apart.
        return self.method, self.path[: models.MAX_PATH_LENGTH] if is_catch_all(route) else route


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
        self.inference_routes: set[tuple[str, str]] = set()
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


def _without_root(path: str, root_path: str) -> str:
    root = root_path.rstrip("/")
    return path[len(root) :] or "/" if f"{path}/".startswith(f"{root}/") else path
