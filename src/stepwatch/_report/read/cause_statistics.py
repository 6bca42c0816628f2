"""Adds up the causes of one model's logged requests, in bounded memory."""

from array import array
from dataclasses import dataclass

from ..formatting import pluralize
from ..model.buckets import (
    BUCKETS_PER_BAR,
    MIN_REQUESTS_FOR_TAIL,
    SLOWEST,
    TYPICAL,
    bar_array,
    bucket_arrays,
    bucket_of,
    weighted_sum,
    weights_between,
    weights_of_bars,
)
from ..model.causes import BEFORE_APP, STALL_SECONDS, UNKNOWN, Blame, Evidence, Split
from ..model.request import Diagnosis
from .waits import WaitTotals

_MAX_PLACES, _MIN_PLACES = 400, 20  # In the code, for one model: with and without budget left.
_MAX_WORKERS = 200
_SAMPLE_SECONDS = 0.01  # A sampled request has at least one sample, and one for each such time.
_MIN_SAMPLES, _MIN_SAMPLED_REQUESTS = 20, 3

# A request has three stages. The length of each is exact, and its causes are scaled to fit.
_STAGES = (*BEFORE_APP, "app")


@dataclass
class PlaceBudget:
    """How many more places in the code may be kept, by all models together."""

    places: int = 10_000


class CauseStatistics:
    """One model's seconds by cause and by code, each also by how slow the request was."""

    def __init__(self, budget: PlaceBudget) -> None:
        self._budget = budget
        self._first_ends: dict[int | None, float] = {}  # When each worker's first request ended.
        self._warm_up_count = self._count = self._sampled_count = 0
        self._loop_held = self._samples = 0.0
        self._app_counts, self._app_sums, self._lag_sums = bucket_arrays(3)
        self._waits = WaitTotals()  # This and all below cover only diagnosed requests.
        self._counts, *self._stage_seconds = bucket_arrays(1 + len(_STAGES))
        self._by_cause: dict[tuple[str, str], memoryview[float]] = {}
        self._by_code: dict[tuple[str, Blame], array[float]] = {}  # By bar, to take less memory.

    def add(self, request: Diagnosis) -> None:
        if self._is_warm_up(request):
            self._warm_up_count += 1
            return
        self._count += 1
        bucket = bucket_of(request.app_seconds)
        self._app_counts[bucket] += 1.0
        self._app_sums[bucket] += request.app_seconds
        self._lag_sums[bucket] += min(request.loop_lag, request.app_seconds)
        if request.causes is None:
            return
        stages = *self._waits.add(request), request.app_seconds
        bucket = bucket_of(sum(stages))
        self._counts[bucket] += 1.0
        for sums, seconds in zip(self._stage_seconds, stages, strict=True):
            sums[bucket] += seconds
        if request.sample_weight:
            self._sampled_count += 1
            self._samples += max(request.app_seconds / _SAMPLE_SECONDS, 1.0)
            self._loop_held += request.loop_held * request.sample_weight
        for cause, seconds, blame, *_ in request.causes:
            if cause in BEFORE_APP:
                self._add_cause(cause, blame, bucket, seconds)
            else:
                self._add_cause("app", blame, bucket, seconds * request.sample_weight)

    def _is_warm_up(self, request: Diagnosis) -> bool:
        """Tell whether a request met a stall before its worker had finished serving any."""
        if request.worker not in self._first_ends and len(self._first_ends) < _MAX_WORKERS:
            self._first_ends[request.worker] = request.started_at + request.app_seconds
        server_queue = request.server_queue or 0.0
        arrived_at = request.started_at - server_queue
        first_end = self._first_ends.get(request.worker, 0.0)
        return request.loop_lag + server_queue >= STALL_SECONDS and arrived_at < first_end

    def _add_cause(self, stage: str, blame: Blame, bucket: int, seconds: float) -> None:
        if (stage, blame.cause) not in self._by_cause:
            (self._by_cause[stage, blame.cause],) = bucket_arrays(1)
        self._by_cause[stage, blame.cause][bucket] += seconds
        if (bars := self._by_code.get((stage, blame))) is None:
            if len(self._by_code) >= (_MAX_PLACES if self._budget.places > 0 else _MIN_PLACES):
                self._forget_lightest_code()
            self._budget.places -= 1
            bars = self._by_code[stage, blame] = bar_array()
        bars[bucket // BUCKETS_PER_BAR] += seconds

    def _forget_lightest_code(self) -> None:
        """Make room, so that a culprit late in a long log is still named. Causes lose nothing."""
        places = sorted(self._by_code, key=lambda place: sum(self._by_code[place]))
        for place in places[: len(places) // 2]:
            del self._by_code[place]
            self._budget.places += 1

    def evidence(self) -> Evidence:
        count = self._count or 1
        evidence = Evidence(self._count, sum(self._lag_sums) / count, sum(self._app_sums) / count)
        evidence.warm_up_requests = self._warm_up_count
        if self._count >= MIN_REQUESTS_FOR_TAIL:
            typical, slowest = (weights_between(self._app_counts, *q) for q in (TYPICAL, SLOWEST))
            evidence.tail_growth, evidence.tail_loop_lag = (
                weighted_sum(sums, slowest) - weighted_sum(sums, typical)
                for sums in (self._app_sums, self._lag_sums)
            )
        if not (diagnosed := int(self._waits.requests)):
            return evidence
        evidence.requests = diagnosed
        evidence.own_loop_hold = self._loop_held / diagnosed
        evidence.too_few_samples = (
            self._samples < _MIN_SAMPLES or self._sampled_count < _MIN_SAMPLED_REQUESTS
        )
        evidence.split = self._split((0.0, 1.0), use_samples=not evidence.too_few_samples)
        if diagnosed >= MIN_REQUESTS_FOR_TAIL:
            evidence.typical_and_slowest = self._split(TYPICAL), self._split(SLOWEST)
        return evidence

    def _split(self, quantiles: tuple[float, float], *, use_samples: bool = True) -> Split:
        """Return the causes of the mean request between two quantiles of the total."""
        weights = weights_between(self._counts, *quantiles)
        bar_weights = weights_of_bars(self._counts, weights)
        lengths = [weighted_sum(sums, weights) for sums in self._stage_seconds]

        split = Split()
        for stage, length in zip(_STAGES, lengths, strict=True):
            causes = {
                cause: weighted_sum(sums, weights)
                for (each, cause), sums in self._by_cause.items()
                if each == stage and (use_samples or stage != "app")
            }
            if not (found := sum(causes.values())):
                split.causes[UNKNOWN if stage == "app" else stage] += length
                continue
            for cause, seconds in causes.items():
                split.causes[cause] += seconds / found * length
            for (each, blame), bars in self._by_code.items():
                if each == stage:
                    split.code[blame] += weighted_sum(bars, bar_weights) / found * length
        return split

    def notes(self) -> list[str]:
        notes = []
        if self._warm_up_count:
            notes.append(
                f"The verdict leaves out {pluralize(self._warm_up_count, 'request')} that met a "
                "stall at the start of a worker's log, as when a model loads."
            )
        if 0 < self._waits.requests < self._count:
            diagnosed = pluralize(int(self._waits.requests), "request")
            notes.append(f"The causes are those of the {diagnosed} served with diagnosis on.")
        return notes
