"""Route templates: the one that served a request, and whether an app has a path of its own.

No framework is imported here. One that the app uses is already loaded.
"""

import re
import sys
from collections.abc import Iterator
from typing import Any

from starlette.routing import compile_path
from starlette.types import Scope

UNMATCHED = "unmatched"

_MAX_DEPTH = 32
_Template = tuple[re.Pattern[str], str, bool]  # pattern, text, whether it is a mount's


class Templates:
    """Finds whole templates. A scope holds only the innermost part, if any."""

    def __init__(self, app: Any) -> None:
        self._app = app
        # By id, because endpoints need not be hashable. Holding each keeps its id its own.
        self._declared: dict[int, tuple[Any, list[_Template]]] = {}

    def find(self, scope: Scope, path: str, status: int | None) -> str:
        """Return the template for `path`, which has no root path, once the app has routed it."""
        if template := scope.get("path_template"):  # Litestar
            return str(template)
        endpoint = scope.get("endpoint")
        if endpoint is None:
            return _resolved(self._app, path, scope.get("method")) or UNMATCHED
        if id(endpoint) not in self._declared and len(self._declared) < 10_000:
            self._declared[id(endpoint)] = endpoint, list(_templates(scope.get("router"), endpoint))
        for pattern, text, is_mount in self._declared.get(id(endpoint), (None, ()))[1]:
            if pattern.match(path):
                return UNMATCHED if is_mount and status == 404 else text
        return _rebuilt(scope, path) or UNMATCHED


def serves(app: Any, path: str) -> bool:
    """Tell whether the app declares this very path. A catch-all route does not count."""
    declared = [template for template, _ in _walk(app)]
    declared += filter(None, [_resolved(app, path, "GET"), _resolved(app, path + "/", "GET")])
    return any(template.rstrip("/") == path.rstrip("/") for template in declared)


def _templates(router: Any, endpoint: Any) -> Iterator[_Template]:
    for template, route in _walk(router):
        is_mount = hasattr(route, "routes")
        if getattr(route, "app" if is_mount else "endpoint", None) is endpoint:
            parts = re.split(r"(\{[^{}]+\})", template + "/{path:path}" if is_mount else template)
            patterns = list(map(re.escape, parts))
            # One by one, because a mount and a route inside it may use one name twice.
            for at in range(1, len(parts), 2):
                for name, convertor in compile_path("/" + parts[at])[2].items():
                    parts[at], patterns[at] = f"{{{name}}}", f"(?:{convertor.regex})"
            yield re.compile("".join(patterns) + "$"), "".join(parts), is_mount


def _walk(app: Any, prefix: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Yield each declared route and mount with its whole template."""
    routes = next((layer.routes for layer in _layers(app) if hasattr(layer, "routes")), ())
    if not isinstance(routes, list | tuple) or depth > _MAX_DEPTH:
        return
    # FastAPI keeps included routers whole, and has this function to open them.
    opened = getattr(sys.modules.get("fastapi.routing"), "iter_route_contexts", iter)
    for entry in opened(routes):
        route = getattr(entry, "original_route", entry)
        path = getattr(entry, "path", None) or getattr(
            getattr(entry, "starlette_route", None), "path", ""
        )
        yield prefix + path, route
        if hasattr(route, "routes"):
            yield from _walk(getattr(route, "app", None), prefix + path, depth + 1)


def _layers(app: Any) -> Iterator[Any]:
    """Yield an app, and what it wraps if it is middleware."""
    for _ in range(_MAX_DEPTH):
        if app is None:
            return
        yield app
        # A framework's own `asgi_app` method stands for the framework.
        app = getattr(app, "app", None) or getattr(app, "__self__", None)


def _rebuilt(scope: Scope, path: str) -> str | None:
    """For routers that `_walk` cannot see into: put the parameters' names back into the path."""
    route = scope.get("route")
    tail = getattr(route, "path_format", None)
    if not isinstance(tail, str) or hasattr(route, "routes"):
        return None
    params = dict(scope.get("path_params", {}))
    inner = {name: params.pop(name, "") for name in re.findall(r"\{(\w+)\}", tail)}
    length = tail.count("/") + sum(str(value).count("/") for value in inner.values())
    head = path.split("/")[:-length]
    for name, value in params.items():
        if head.count(str(value)) != 1:
            return None
        head[head.index(str(value))] = f"{{{name}}}"
    return "/".join(head) + tail


def _resolved(app: Any, path: str, method: str | None) -> str | None:
    """Ask Quart or Django, which leave nothing in the scope."""
    django = sys.modules.get("django.core.handlers.asgi")
    for layer in _layers(app):
        if hasattr(layer, "url_map"):
            return _quart_rule(layer.url_map, path, method)
        if django and isinstance(layer, django.ASGIHandler):
            urls = sys.modules["django.urls"]
            try:
                return "/" + str(urls.resolve(path).route).removeprefix("^").removesuffix("$")
            except urls.Resolver404:
                return None
    return None


def _quart_rule(url_map: Any, path: str, method: str | None) -> str | None:
    errors = sys.modules["werkzeug.exceptions"]
    try:
        return str(url_map.bind("").match(path, method, return_rule=True)[0].rule)
    except errors.MethodNotAllowed as error:
        return _quart_rule(url_map, path, min(error.valid_methods))
    except errors.HTTPException:
        return None
