"""Route templates: the one that served a request, and whether an app has a path of its own.

No framework but Starlette is imported here. One that the app uses is already loaded.
"""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from starlette.routing import Host, Match, WebSocketRoute, compile_path
from starlette.types import Scope

from .._core.labels import UNMATCHED_ROUTE

_MAX_DEPTH = 32
_MAX_TABLES = 1000


@dataclass(slots=True)
class _Route:
    """A route or mount of Starlette, FastAPI or Litestar."""

    pattern: re.Pattern[str]
    template: str  # A mount's ends in /{path}.
    endpoint: Any = None  # For a mount, this is the mounted app.
    methods: Any = None
    is_mount: bool = False
    inner: Any = None  # The router inside a mount, if that can be read.
    host: Any = None


class Templates:
    """Finds a request's whole route template, such as `/v1/models/{name}`.

    A scope holds at most the part inside the innermost mount, and nothing if middleware copied
    the scope or answered first. So the path is followed through the app's mounts, to the endpoint
    if the scope names one.
    """

    def __init__(self, app: Any) -> None:
        self._app = app
        # Keyed by id, because routers need not be hashable. Each is kept so its id is not reused.
        self._tables: dict[int, tuple[Any, int, list[_Route]]] = {}

    def find(self, scope: Scope, path: str, status: int | None) -> str:
        """Return the template for `path`, which has no root path, once the app has routed it."""
        if "router" in scope and "path_template" not in scope:  # Litestar rewrites the path.
            # Starlette's outermost router, and the path that it saw. We may be mounted inside it.
            router, path = scope["router"], scope["path"]
            root = scope.get("app_root_path", scope.get("root_path")) or ""
            path = path[len(root) :] if f"{path}/".startswith(f"{root}/") else path
        elif (router := _router(self._app)) is None:
            router = scope.get("router", scope.get("litestar_app"))
        return (
            self._within(router, path, scope.get("endpoint"), scope, status, 0) or UNMATCHED_ROUTE
        )

    def _within(
        self, router: Any, path: str, endpoint: Any, scope: Scope, status: int | None, depth: int
    ) -> str | None:
        if router is None or depth > _MAX_DEPTH:
            return None
        if hasattr(router, "url_map"):
            return _quart_rule(router.url_map, path, scope.get("method"))
        if not hasattr(router, "routes"):
            return _django_route(path)
        if _is_litestar(router):
            handler = scope.get("route_handler") if scope.get("litestar_app") is router else None
            if handler is not None and not getattr(handler, "is_mount", False):
                return scope.get("path_template")
            if status == 404:
                return None

        route = _match(self._table(router), path, endpoint, scope)
        if route is None and endpoint is not None:  # An included router may have grown.
            route = _match(self._table(router, refresh=True), path, endpoint, scope)
        if route is None or not route.is_mount:
            return route.template if route else None
        inner, endpoint = route.inner, None if route.endpoint is endpoint else endpoint
        if inner is None and endpoint is not None:
            # Middleware hides the mounted app, but that has put itself in the scope.
            inner = getattr(scope.get("app"), "router", None)
            inner = None if inner is scope.get("router") else inner
        if inner is None:
            return None if status == 404 else route.template
        tail = self._within(inner, _rest(route, path), endpoint, scope, status, depth + 1)
        return tail and route.template.removesuffix("/{path}") + tail

    def _table(self, router: Any, *, refresh: bool = False) -> list[_Route]:
        entry = self._tables.get(id(router))
        if refresh or entry is None or entry[1] != len(router.routes):
            if len(self._tables) >= _MAX_TABLES:
                self._tables.clear()
            entry = self._tables[id(router)] = router, len(router.routes), list(_routes(router))
        return entry[2]


def is_catch_all(template: str) -> bool:
    """Tell whether a template says nothing of which endpoint serves a path."""
    return template == UNMATCHED_ROUTE or template.endswith("path}")


def serves(app: Any, path: str, *, exactly: bool = False) -> bool | None:
    """Tell whether the app declares this very path, or None if its routes cannot be read.

    A catch-all route does not count. A final slash makes no difference, unless `exactly`.
    """
    router, bare = _router(app), path.rstrip("/")
    spellings = (path,) if exactly else (bare, bare + "/")
    if router is None:
        return None
    if hasattr(router, "url_map"):
        return any(rule.rule in spellings for rule in router.url_map.iter_rules())
    if not hasattr(router, "routes"):
        # A route may be a regular expression. One that is for this path spells out its name.
        return any(bare.rpartition("/")[2] in (_django_route(each) or "") for each in spellings)
    for route in _routes(router):
        if (
            route.template.removesuffix("{path}") if route.is_mount else route.template
        ) in spellings:
            return True
        is_inside = route.is_mount and route.pattern.match(path)
        if is_inside and serves(route.inner, _rest(route, path), exactly=exactly):
            return True
    return False


def declared_paths(app: Any, depth: int = 0) -> Iterator[str]:
    """Yield the template of each route and mount of an app, as far as its routes can be read."""
    if (router := _router(app)) is None or depth > _MAX_DEPTH:
        return
    if hasattr(router, "url_map"):
        yield from (rule.rule for rule in router.url_map.iter_rules())
    elif not hasattr(router, "routes"):
        yield from _django_paths(sys.modules["django.urls"].get_resolver(), "/")
    else:
        for route in _routes(router):
            yield (path := route.template.removesuffix("/{path}"))
            yield from (path + inner for inner in declared_paths(route.inner, depth + 1))


def _django_paths(resolver: Any, prefix: str) -> Iterator[str]:
    for entry in resolver.url_patterns:
        path = prefix + str(entry.pattern).removeprefix("^").removesuffix("$")
        yield from _django_paths(entry, path) if hasattr(entry, "url_patterns") else [path]


def _router(app: Any) -> Any:
    """Return the app, or the one inside its middleware, that has routes."""
    django = sys.modules.get("django.core.handlers.asgi")
    for _ in range(_MAX_DEPTH):
        if app is None or hasattr(app, "url_map") or isinstance(getattr(app, "routes", 0), list):
            return app
        if django and isinstance(app, django.ASGIHandler):
            return app
        # A framework's own `asgi_app` method stands for the framework.
        app = getattr(app, "app", getattr(app, "__self__", None))
    return None


def _match(routes: list[_Route], path: str, endpoint: Any, scope: Scope) -> _Route | None:
    """Choose as Starlette does: the first route that has the method, or else the first."""
    partial = None
    for route in routes:
        possible = endpoint is None or route.endpoint is endpoint or route.is_mount
        if possible and route.pattern.match(path):
            if route.host and route.host.matches(scope)[0] is Match.NONE:
                continue
            if not route.methods or scope.get("method") in route.methods:
                return route
            partial = partial or route
    return partial


def _rest(mount: _Route, path: str) -> str:
    match = mount.pattern.match(path)
    return "/" + (match["path"] if match else "")


@lru_cache(maxsize=4096)
def _compiled(path: str) -> tuple[re.Pattern[str], str]:
    return compile_path(path)[:2]


def _routes(router: Any) -> Iterator[_Route]:
    if _is_litestar(router):
        # Litestar prefers a literal segment to a parameter, whatever their order.
        routes = list(map(_litestar_route, router.routes))
        yield from sorted(routes, key=lambda r: ["{" in part for part in r.template.split("/")])
        return
    # FastAPI keeps included routers whole, and has this function to open them.
    opened = getattr(sys.modules.get("fastapi.routing"), "iter_route_contexts", iter)
    for entry in opened(router.routes):
        declared = getattr(entry, "original_route", entry)
        route = getattr(entry, "starlette_route", None) or entry
        path = getattr(route, "path", None) or ""
        if hasattr(route, "routes") and hasattr(route, "app"):
            inner = _router(route.app)
            inner = route if inner is None and route.routes else inner
            host = route if isinstance(declared, Host) else None
            yield _Route(*_compiled(path + "/{path:path}"), route.app, None, True, inner, host)
        elif path and not isinstance(declared, WebSocketRoute):
            endpoint, methods = getattr(route, "endpoint", None), getattr(route, "methods", None)
            yield _Route(*_compiled(path), endpoint, methods)


def _is_litestar(router: Any) -> bool:
    litestar = sys.modules.get("litestar.app")
    return litestar is not None and isinstance(router, litestar.Litestar)


def _litestar_route(route: Any) -> _Route:
    """For the replies that come with no template: those of mounts, and 405."""
    is_mount = getattr(getattr(route, "route_handler", None), "is_mount", False)
    parts = [
        "/" + (re.escape(part) if isinstance(part, str) else ".+" if part.type is Path else "[^/]+")
        for part in route.path_components
    ]
    pattern = re.compile("".join(parts) + ("(?:/|$)(?P<path>.*)" if is_mount else "/?$"))
    template = route.path_format.rstrip("/") + "/{path}" if is_mount else route.path_format
    return _Route(pattern, template, is_mount=is_mount)


def _django_route(path: str) -> str | None:
    urls = sys.modules["django.urls"]
    try:
        return "/" + str(urls.resolve(path).route).removeprefix("^").removesuffix("$")
    except urls.Resolver404:
        return None


def _quart_rule(url_map: Any, path: str, method: str | None) -> str | None:
    errors = sys.modules["werkzeug.exceptions"]
    try:
        return str(url_map.bind("").match(path, method, return_rule=True)[0].rule)
    except errors.MethodNotAllowed as error:
        return _quart_rule(url_map, path, min(error.valid_methods))
    except errors.HTTPException:
        return None
