"""Aggregates any number of logged requests, in bounded memory."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import log

from ..._core.labels import UNKNOWN_MODEL
from ..findings.sizes import find_size_effect
from ..model.buckets import (
    BUCKETS_PER_BAR,
    MIN_REQUESTS_FOR_TAIL,
    MIN_SECONDS,
    OFFSET,
    SCALE,
    SLOWEST,
    TYPICAL,
    bucket_of,
    weighted_sum,
    weights_between,
    weights_of_bars,
)
from ..model.causes import Evidence
from ..model.history import History, HistoryBudget
from ..model.parts import PROXY_QUEUE, SERVER_QUEUE, Part, is_step
from ..model.request import Diagnosis, LoggedRequest, Model, SecondsByPart
from ..model.sample import Neighbors, RequestSample, SampleBudget
from ..model.timeline import Timeline
from ..model.traffic import QUEUE_IN_STEPS_NOTE, Summary, Tail
from .cause_statistics import CauseStatistics, PlaceBudget
from .histogram import Histogram
from .output_statistics import OutputStatistics
from .waits import WaitTotals

OTHER = "_other"  # The name under which models and steps past a limit are counted.

_MAX_MODELS = 250  # In each log format.
_MAX_ROUTES = 250  # Of requests that have no model.
_MAX_GROUPS = 250  # That --by makes, in all models together.
_MAX_STEPS = 200  # In each model.
_MAX_FOUND = 20  # Requests that --request shows.
_SLOWEST_COUNT = 10
_ID_SAMPLE_SIZE = 10_000
_PARTS_OF_SHORTENED_REQUEST = 5


@dataclass
class MemoryBudget(PlaceBudget, SampleBudget):
    """How much more may be kept, by all models of all log formats together."""

    fine_histograms: int = 3000
    """Those of further steps count in bars."""
    step_histograms: int = 40_000
    route_histograms: int = 250
    slow_request_size: int = 100_000
    """In the units of `LoggedRequest.size`."""
    history: HistoryBudget | None = None
    """None unless a comparison needs each model's `History`."""


class LogStatistics:
    """The statistics of every model in one log format.

    Args:
        source: The format's name in the report.
        budget: Shared with the other formats.
        wanted_id: Requests with this id are kept whole, in `found`.
        is_stepwatch: Whether Stepwatch writes the format, so that diagnosis could be turned on.
    """

    def __init__(
        self,
        source: str,
        budget: MemoryBudget,
        wanted_id: str | None = None,
        *,
        is_stepwatch: bool = False,
    ) -> None:
        self.source = source
        self._is_stepwatch = is_stepwatch
        self._routes: dict[str, ModelStatistics] = {}  # For the requests that have no model.
        self._loop_holds: dict[str, list[float]] = {}  # By route, the seconds and the requests.
        self.models: dict[Model, ModelStatistics] = {}
        self._groups: dict[tuple[Model, str], ModelStatistics] = {}  # Used instead, with --by.
        self._neighbors = Neighbors()
        self.found: list[LoggedRequest] = []
        self.first_ids: set[str] = set()  # Enough to tell if two formats log the same requests.
        self._budget = budget
        self._wanted_id = wanted_id

    def add(self, request: LoggedRequest) -> None:
        diagnosis = request.diagnosis
        if diagnosis and not diagnosis.inference:
            statistics = self._for_route(diagnosis.route)
        else:
            statistics = self.models.get(request.model) or self.for_model(request.model)
            if request.group is not None:
                statistics = self._for_group(statistics.model, request.group)
        statistics.add(request, self._neighbors)
        if diagnosis and diagnosis.causes is not None:
            self._add_loop_hold(diagnosis)
        if len(self.first_ids) < _ID_SAMPLE_SIZE:
            self.first_ids.add(request.id)
        if request.id == self._wanted_id and len(self.found) < _MAX_FOUND:
            self.found.append(request)

    def _add_loop_hold(self, diagnosis: Diagnosis) -> None:
        if diagnosis.route in self._loop_holds or len(self._loop_holds) < 4 * _MAX_ROUTES:
            sums = self._loop_holds.setdefault(diagnosis.route, [0.0, 0.0])
            sums[0] += diagnosis.loop_held * diagnosis.sample_weight
            sums[1] += 1

    def _for_route(self, route: str) -> "ModelStatistics":
        if route not in self._routes and len(self._routes) >= _MAX_ROUTES:
            route = OTHER
        if route not in self._routes:
            self._routes[route] = ModelStatistics(("", ""), self._budget)
        return self._routes[route]

    def _for_group(self, model: Model, group: str) -> "ModelStatistics":
        if (model, group) not in self._groups and len(self._groups) >= _MAX_GROUPS:
            group = OTHER
        if (model, group) not in self._groups:
            self._groups[model, group] = ModelStatistics(model, self._budget, group)
        return self._groups[model, group]

    def for_model(self, model: Model) -> "ModelStatistics":
        """Return a model's statistics, creating them if need be. Past the limit, `_other`'s."""
        if model not in self.models and len(self.models) >= _MAX_MODELS:
            model = OTHER, OTHER
        if model not in self.models:
            self.models[model] = ModelStatistics(model, self._budget)
        return self.models[model]

    def summaries(self, name: str, total_name: str = "total") -> list[Summary]:
        """Summarize each version of a model. `total_name` names the row of the whole request."""
        every = self._groups.values() if self._groups else self.models.values()
        return [self._summary(each, total_name) for each in every if each.model[0] == name]

    def route_summaries(self) -> list[Summary]:
        """Summarize the requests that have no model, by route."""
        summaries = []
        for route, statistics in sorted(self._routes.items()):
            summaries.append(summary := self._summary(statistics, "total"))
            summary.inference, summary.route = False, route
        return summaries

    def _summary(self, statistics: "ModelStatistics", total_name: str) -> Summary:
        self._neighbors.flush()
        summary = statistics.summary(self.source, total_name)
        if self._is_stepwatch:
            summary.evidence = summary.evidence or Evidence(statistics.count, has_lag=False)
            summary.evidence.hold_by_route = self._hold_by_route
        return summary

    @cached_property
    def _hold_by_route(self) -> dict[str, float]:
        holds = self._loop_holds.items()
        return {route: seconds / count for route, (seconds, count) in holds if route}

    def request_count(self) -> int:
        return sum(statistics.count for statistics in (self._groups or self.models).values())


class ModelStatistics:
    """The counts, histograms and slowest requests of one version of a model."""

    def __init__(self, model: Model, budget: MemoryBudget, group: str | None = None) -> None:
        self.model = model
        self._group = group
        self.count = 0
        self._budget = budget
        self._outcomes: dict[str | None, int] = {}
        self._total = Histogram()
        self._parts: dict[Part, Histogram] = {}
        self._routes: dict[str, Histogram] = {}  # Only for a model with no name.
        self._step_count = 0
        # A heap. Of requests that took equally long, the negated count keeps the earlier ones.
        self._slowest: list[tuple[float, int, LoggedRequest]] = []
        self._shortened_a_request = False
        self._overlap = self._queue_in_steps = 0.0
        self._timeline = Timeline()
        self._outputs = OutputStatistics()
        self._sample = RequestSample(budget)
        self._waits = WaitTotals()
        self._causes: CauseStatistics | None = None
        self._history = History(budget.history) if budget.history else None

    def add(self, request: LoggedRequest, neighbors: Neighbors) -> None:
        total, durations, self_times = request.total, request.durations, request.self_times
        self.count += 1
        self._outcomes[request.outcome] = self._outcomes.get(request.outcome, 0) + 1
        self._overlap += request.overlap
        self._queue_in_steps += request.queue_in_steps
        if request.diagnosis:
            total, durations, self_times = self._add_diagnosis(request, request.diagnosis)
        if self._history:
            self._history.add(request, total)
        total_bucket = bucket_of(total)
        self._total.counts[total_bucket] += 1.0
        self._total.sums[total_bucket] += total
        for part, seconds in durations.items():
            histogram = self._parts.get(part) or self._new_histogram(part)
            # This is `bucket_of`, written out because it runs for each step of each line.
            bucket = int(log(seconds) * SCALE + OFFSET) if seconds > MIN_SECONDS else 0
            width = histogram.width
            histogram.counts[bucket // width] += 1.0
            histogram.sums[bucket // width] += seconds
            histogram.self_time_by_total[total_bucket // width] += self_times.get(part, 0.0)
        if request.diagnosis and self.model == UNKNOWN_MODEL:
            self._add_to_route(request.diagnosis.route, total)
        if request.arrived_at is not None:
            self._timeline.add(request.arrived_at, total)
        if request.output or request.batch_size:
            self._outputs.add(request)
        if request.values or self._sample.names:
            point = self._sample.add(total_bucket // BUCKETS_PER_BAR, total, request.values or {})
            neighbors.add(request, point, self._sample.names)
        if len(self._slowest) < _SLOWEST_COUNT or request.total > self._slowest[0][0]:
            self._keep_as_slow(request)

    def _add_diagnosis(
        self, request: LoggedRequest, diagnosis: Diagnosis
    ) -> tuple[float, SecondsByPart, SecondsByPart]:
        """Return the total, durations and self times, with an estimate for an unmeasured wait."""
        self._causes = self._causes or CauseStatistics(self._budget)
        self._causes.add(diagnosis)
        proxy, server = self._waits.add(diagnosis)
        was_skipped = diagnosis.server_queue is None and diagnosis.causes is not None
        if not (was_skipped and self._waits.server_count):
            return request.total, request.durations, request.self_times
        waits: SecondsByPart = {SERVER_QUEUE: server}
        if diagnosis.proxy_queue is not None:
            waits[PROXY_QUEUE] = proxy
        total = diagnosis.app_seconds + proxy + server
        return total, request.durations | waits, request.self_times | waits

    def _add_to_route(self, route: str, total: float) -> None:
        if route not in self._routes and self._budget.route_histograms <= 0:
            route = OTHER
        if route not in self._routes:
            self._budget.route_histograms -= 1
            self._routes[route] = Histogram()
        self._routes[route].add(total)

    def _new_histogram(self, part: Part) -> Histogram:
        """Create a part's histogram. A step past the limits gets that of `_other` instead."""
        width = 1
        if is_step(part):
            if self._step_count < _MAX_STEPS and self._budget.step_histograms > 0:
                self._step_count += 1
                self._budget.step_histograms -= 1
                self._budget.fine_histograms -= 1
                width = 1 if self._budget.fine_histograms >= 0 else BUCKETS_PER_BAR
            else:
                part = OTHER
        if part not in self._parts:
            self._parts[part] = Histogram(width)
        return self._parts[part]

    def _keep_as_slow(self, request: LoggedRequest) -> None:
        if len(self._slowest) == _SLOWEST_COUNT:
            *_, fastest = heapq.heappop(self._slowest)
            self._budget.slow_request_size += fastest.size()
        if request.size() > max(self._budget.slow_request_size, _PARTS_OF_SHORTENED_REQUEST):
            request = request.with_largest_parts(_PARTS_OF_SHORTENED_REQUEST)
            self._shortened_a_request = True
        self._budget.slow_request_size -= request.size()
        heapq.heappush(self._slowest, (request.total, -self.count, request))

    def summary(self, source: str, total_name: str) -> Summary:
        if not self.count:
            return Summary(self.model, source, requests=0)
        total = self._total.row(total_name)
        rows = [histogram.row(part) for part, histogram in self._parts.items()]
        for row in rows:
            row.self_time = max(sum(self._parts[row.part].self_time_by_total), 0.0) / self.count
            row.times = self._history.parts.get(row.part) if self._history else None
        outcomes = {name: count for name, count in self._outcomes.items() if name}
        summary = Summary(self.model, source, self.count, outcomes or None, total, rows)
        summary.compute_shares(total.mean or 0.0, self._overlap / self.count)
        summary.add_routes([histogram.row(route) for route, histogram in self._routes.items()])
        summary.history = self._history
        summary.slowest = [request for *_, request in sorted(self._slowest, reverse=True)]
        summary.group, summary.timeline = self._group, self._timeline
        summary.outputs = self._outputs.outputs()
        if self._causes:
            summary.evidence = evidence = self._causes.evidence()
            summary.notes += self._causes.notes()
            self._waits.requests = self.count
            summary.notes += self._waits.notes(diagnosed=evidence.split is not None)
        if self._queue_in_steps > 0.01 * sum(self._total.sums):
            summary.notes.append(QUEUE_IN_STEPS_NOTE)
        if self._group == OTHER:
            summary.notes.append("These are the groups past the limit on their number, together.")
        if OTHER in self._parts:
            summary.notes.append(f"Steps past the limit on names are counted as {OTHER}.")
        if self._shortened_a_request:
            summary.notes.append(
                "To save memory, some slow requests keep only their largest parts. "
                "--request shows a request whole."
            )
        if self.count >= MIN_REQUESTS_FOR_TAIL:
            summary.tail = self._tail([row.part for row in summary.rows])
        else:
            summary.notes.append(
                "The tail is not shown: it is the slowest 1%, which takes at least "
                f"{MIN_REQUESTS_FOR_TAIL} requests."
            )
        return summary

    def _tail(self, parts: list[Part]) -> Tail:
        """Compare the slowest 1% of requests with those around the median."""
        counts = self._total.counts
        fine = [weights_between(counts, *group) for group in (TYPICAL, SLOWEST)]
        weights = {1: fine, BUCKETS_PER_BAR: [weights_of_bars(counts, each) for each in fine]}

        def means(sums: Sequence[float], width: int) -> tuple[float, float]:
            return weighted_sum(sums, weights[width][0]), weighted_sum(sums, weights[width][1])

        self_times = {
            part: means(self._parts[part].self_time_by_total, self._parts[part].width)
            for part in parts
        }
        tail = Tail(*means(self._total.sums, 1), self_times)
        if tail.cause is not None and self._sample.names:
            tail.size = find_size_effect(self._sample.names, self._sample.points())
        return tail
