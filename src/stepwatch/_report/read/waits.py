"""The waits before the app, which are known for only some requests."""

from dataclasses import dataclass, field

from ..formatting import pluralize
from ..model.request import Diagnosis

_MAX_WORKERS = 200


@dataclass
class WaitTotals:
    """The number and the sum of the known waits in a proxy, and at the server."""

    requests: float = 0
    proxy_count: float = 0
    proxy_sum: float = 0.0
    server_count: float = 0
    server_sum: float = 0.0
    longest_server_wait: float = 0.0
    """A lower bound, which only a scrape sets."""
    _latest: dict[int | None, float] = field(default_factory=dict, init=False)
    """Each worker's latest wait at the server."""

    def add(self, request: Diagnosis) -> tuple[float, float]:
        """Add a logged request's waits, and return them with an estimate for an unknown one.

        A busy server measures only some waits, and more of them while they are long. So the
        estimate is the worker's latest wait, and not their mean.
        """
        proxy, server = request.proxy_queue, request.server_queue
        self.requests += 1
        if proxy is not None:
            self.proxy_count += 1
            self.proxy_sum += proxy
        if server is not None:
            self.server_count += 1
            self.server_sum += server
            if len(self._latest) > _MAX_WORKERS:
                self._latest.clear()
            self._latest[request.worker] = server
            return proxy or 0.0, server
        server = 0.0 if request.causes is None else self._latest.get(request.worker, 0.0)
        if proxy is None:
            return 0.0, server
        server = min(server, proxy)
        return proxy - server, server

    def means(self) -> tuple[float, float]:
        """Return the mean request's wait in a proxy, and at the server, for a scrape.

        The measured waits at the server stand for the rest. A request with no proxy's header may
        have passed no proxy, so other requests' headers say nothing of it.
        """
        server = self.server_sum / self.server_count if self.server_count else 0.0
        # Where the server's wait is unknown, the header's figure includes it.
        counted_twice = max(self.proxy_count - self.server_count, 0) * server
        return max(self.proxy_sum - counted_twice, 0.0) / (self.requests or 1), server

    def notes(self, *, diagnosed: bool) -> list[str]:
        """Return notes on what the total leaves out, or estimates."""
        notes = []
        requests = pluralize(int(self.requests), "request")
        if diagnosed and not self.server_count:
            notes.append(
                "The wait before the server calls the app is unknown, so clients may wait longer. "
                "It can be measured only on Linux, for TCP."
            )
        elif 0 < self.server_count < 0.9 * self.requests:
            notes.append(
                f"The wait at the server was measured for {self.server_count:,.0f} of {requests}, "
                "which stand for the rest."
            )
        if diagnosed and not self.proxy_count:
            notes.append("A proxy's wait is not included. To add it, set request_start_header=.")
        elif 0 < self.proxy_count < 0.9 * self.requests:
            notes.append(
                f"A proxy's wait is included for only {self.proxy_count:,.0f} of {requests}."
            )
        return notes
