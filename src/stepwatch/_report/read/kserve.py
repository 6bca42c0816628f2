"""Puts each request in KServe's log together from its latency line and its timing line.

The latency line has the id and the steps. The *timing line* follows when the HTTP reply is sent,
with the whole time and the status, but no id. A gRPC request has only the first, and one whose step
raised has only the second.
"""

import re
from collections import Counter
from dataclasses import replace

from ..model.notes import Caveat
from ..model.request import LoggedRequest
from ..model.traffic import Extent, Source, Traffic
from .request_log import RequestLog
from .selection import Selection

KSERVE_LOG = Source("KServe's log", lists_requests=True, extent=Extent.IN_STEPS)
TIMING_LINE_START = "kserve.io."

# So many latency lines wait for their timing lines. Only a request that ends at the same moment
# comes between the two.
_MAX_WAITING = 8
# The name is the endpoint's or the path's. Some releases, such as 0.13, log no tags.
_TIMING = re.compile(
    r"\S*[.:](?:predict|explain|infer):?\s+(\d[\d.e+-]*)"
    r"(?:,?\s+\['http_status:(\d{3})',\s+'http_method:POST',\s+'time:wall'\]|(?![\d.e+-]|,?\s+\[))"
)


class KServeLog:
    """Adds KServe's requests to a log. One with no timing line has its steps' time as its total."""

    def __init__(self, log: RequestLog, selection: Selection) -> None:
        self._log, self._selection = log, selection
        self._waiting: list[LoggedRequest] = []
        self._timed_count = 0
        self._failures: Counter[str] = Counter()  # By outcome.
        self._failures_without_steps = 0
        self._has_statuses = self._expects_wall_time = False

    def add_latency_line(self, request: LoggedRequest) -> None:
        self._waiting.append(request)
        self._expects_wall_time = True
        if len(self._waiting) > _MAX_WAITING:
            self._add(self._waiting.pop(0))

    def read_timing_line(self, text: str, worker: str | None, ended_at: float | None) -> bool:
        """Add the text after `TIMING_LINE_START`, and tell whether the report has a use for it."""
        timing = _TIMING.match(text)
        # Without tags, only the order tells the wall time from the CPU time that follows it.
        if not timing or not (timing[2] or self._expects_wall_time):
            return False
        self._expects_wall_time = False
        seconds, outcome = float(timing[1]), _outcome(int(timing[2])) if timing[2] else None
        self._has_statuses |= outcome is not None
        has_failed = outcome not in (None, "ok")
        if request := self._take_waiting(worker, seconds):
            request.arrived_at = ended_at and ended_at - seconds
            request.total, request.outcome = seconds, outcome
            request.self_times = dict(request.durations)
            request.add_phases()
            is_counted = self._add(request)
            self._timed_count += is_counted
        elif has_failed:  # Its time is left out, because it would all seem to be outside steps.
            is_counted = self._selection.takes(ended_at and ended_at - seconds)
            self._failures_without_steps += is_counted
        else:
            return False
        if outcome and has_failed and is_counted:
            self._failures[outcome] += 1
        return True

    def _take_waiting(self, worker: str | None, seconds: float) -> LoggedRequest | None:
        """Take the worker's request whose steps fill most of `seconds`, without exceeding it."""
        best, longest = None, 0.0
        for index, request in enumerate(self._waiting):
            if request.worker == worker and longest <= request.total <= seconds:
                best, longest = index, request.total
        return None if best is None else self._waiting.pop(best)

    def _add(self, request: LoggedRequest) -> bool:
        if is_wanted := self._selection.takes(request.arrived_at):
            self._log.add(KSERVE_LOG, request)
        return is_wanted

    def flush(self) -> None:
        """Add the requests whose timing line never came."""
        for request in self._waiting:
            self._add(request)
        self._waiting.clear()

    def completed(self, traffic: Traffic) -> Traffic:
        """Return the traffic of its requests, with what only the timing lines tell."""
        logged = traffic.requests or 0
        if not self._timed_count:
            traffic = traffic.with_notes(Caveat.KSERVE_ONLY_STEPS())
        else:
            traffic = replace(traffic, source=replace(traffic.source, extent=Extent.TOTAL))
            if untimed := logged - self._timed_count:
                traffic = traffic.with_notes(Caveat.KSERVE_PARTLY_TIMED(requests=untimed))
        if self._failures_without_steps:
            traffic = traffic.with_notes(Caveat.KSERVE_FAILURES())
        if not self._has_statuses:
            return traffic
        requests = logged + self._failures_without_steps
        outcomes = {"ok": requests - self._failures.total(), **self._failures}
        return replace(traffic, requests=requests, outcomes=outcomes)


def _outcome(status: int) -> str:
    return "error" if status >= 500 else "client_error" if status >= 400 else "ok"
