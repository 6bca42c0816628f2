"""The metrics endpoint on the app's own port: its path, whom it answers, and what it shows."""

import re
from contextlib import suppress
from functools import partial
from typing import Any

from starlette.types import ASGIApp, Scope

from ._asgi.routes import declared_paths, serves
from ._core.faults import Faults
from ._core.warnings import warn
from ._scrape.access import why_not_direct
from ._scrape.endpoint import Endpoint
from ._scrape.page import Contents

_SPARE_PATH = "/stepwatch/metrics"

# A path with a parameter, such as /models/{name}/metrics, is about something else.
_looks_like_a_metrics_page = re.compile(r"(?i)[^{<(]*(?:metrics|prometheus|/prom)z?/?\??").fullmatch


class MetricsRoute:
    """Picks the scrapes out of an app's requests.

    Attributes:
        path: Where the metrics are served, if anywhere.
        spellings: That path with and without a final slash.
    """

    def __init__(
        self,
        app: Any,
        endpoint: Endpoint,
        faults: Faults,
        path: str | None,
        *,
        is_default_path: bool,
        automatic: bool,
        has_own_recorder: bool,
    ) -> None:
        """`automatic` is for an app that cannot be edited, so that no clash with it is an error."""
        self._app, self._endpoint, self._faults = app, endpoint, faults
        self._automatic = automatic
        self._token_option = "STEPWATCH_METRICS_TOKEN" if automatic else "metrics_token"
        # Such an app may serve that very recorder behind its authentication.
        self._may_guard_our_metrics = automatic and has_own_recorder
        self._may_hide_a_route = is_default_path
        self._replaces_apps_page = path == "/metrics" and not is_default_path
        self._contents: Contents | None = None  # Chosen at the first scrape, if not before.
        self._has_logged_a_refusal = False
        self._move_to(path)
        self.check()

    def scrape_app(self, scope: Scope, path: str) -> ASGIApp | None:
        """Return what answers a request to one of the spellings, or None if the app does."""
        if not self._is_ours(scope, path):
            return None
        if not self._endpoint.needs_token and (reason := why_not_direct(scope)):
            self._log_refusal(reason)
            return None
        self._contents = self._contents or self._choose_contents(scope)
        return partial(self._endpoint.answer, self._contents)

    def check(self, *, warn_if_unknown: bool = False) -> None:
        """Raise ValueError if our default path would hide one of the app's own.

        An app can add routes until it has started, and may have no lifespan. So this is checked
        when the app is wrapped, during its start-up, and at the first scrape.
        """
        if not (self._may_hide_a_route and self.path):
            return
        taken = None
        with suppress(Exception):
            taken = serves(self._app, self.path)
        if taken is None and warn_if_unknown:
            warn(
                "The app's routes cannot be read. If it has its own /metrics, ours hides it. "
                "Pass metrics_path to say which path is ours."
            )
        if self._may_guard_our_metrics and (page := _own_metrics_page(self._app)):
            self._move_to(None)
            warn(
                f"The app has a recorder and its own {page}, so Stepwatch adds no metrics "
                "endpoint. To have one, set STEPWATCH_METRICS_PATH."
            )
        elif taken and self._automatic:
            self._move_to(_SPARE_PATH)
            self._may_hide_a_route, self._contents = False, Contents.OURS_ONLY
            warn(f"The app has its own /metrics, so Stepwatch's are at {self.path}.")
        elif taken:
            raise ValueError(
                "The app has its own /metrics. Pass metrics_path='/metrics' to replace it, another "
                "metrics_path or a metrics_address to keep both, or metrics_path=None to serve "
                "none and mount recorder.metrics_app yourself."
            )

    def _move_to(self, path: str | None) -> None:
        bare = (path or "").rstrip("/")
        self.path, self.spellings = path, {bare, bare + "/"} if path else set()

    def _is_ours(self, scope: Scope, path: str) -> bool:
        if scope.get("method") not in ("GET", "HEAD"):
            return False
        try:
            self.check(warn_if_unknown=not self._automatic)
        except ValueError as error:
            self._move_to(None)
            self._faults.report("start_error", f"Metrics are not served. {error}")
        self._may_hide_a_route = False
        if path == self.path:
            return True
        return path in self.spellings and not serves(self._app, path, exactly=True)

    def _choose_contents(self, scope: Scope) -> Contents:
        """Leave the global registry out wherever the app may publish it behind a guard."""
        if self._endpoint.needs_token or self._replaces_apps_page:
            return Contents.WITH_GLOBAL_REGISTRY
        # The scope has a router already if the app is mounted in another.
        if page := _own_metrics_page(self._app) or _own_metrics_page(scope.get("router")):
            warn(
                f"The app has its own {page}, which it may guard, so {self.path} leaves out "
                f"prometheus-client's registry. To include that, set {self._token_option}."
            )
            return Contents.OURS_ONLY
        # An app that never asked for this endpoint publishes its registry in some other way, such
        # as a middleware or a port of its own, or not at all.
        return Contents.WITH_PROCESS_METRICS if self._automatic else Contents.WITH_GLOBAL_REGISTRY

    def _log_refusal(self, reason: str) -> None:
        if not self._has_logged_a_refusal:
            self._has_logged_a_refusal = True
            warn(
                f"A request for {self.path} was passed to the app, because {reason}. By default "
                "only direct scrapes from a private network get the metrics. To allow others, set "
                f"{self._token_option}, and have the scraper send it as a bearer token."
            )


def _own_metrics_page(app: Any) -> str | None:
    """Return a path at which the app seems to serve Prometheus metrics itself."""
    with suppress(Exception):  # Reading Django's routes runs the app's code.
        return next(filter(_looks_like_a_metrics_page, declared_paths(app)), None)
    return None
