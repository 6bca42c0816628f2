"""What a comparison needs of a log beyond the report's figures: the spread and order of its times.

Requests that follow each other share a queue, so their times are alike. How alike decides how much
a log can prove, and it shows only in their order.
"""

from array import array
from dataclasses import dataclass

from .buckets import bucket_arrays, bucket_of
from .causes import BEFORE_APP
from .parts import Part, is_step
from .request import MAX_SECONDS, Diagnosis, LoggedRequest

_MAX_BATCHES = 256
_MAX_WORKERS = 200


@dataclass
class HistoryBudget:
    """How many more parts and causes may have their `Times`, in all models together."""

    times: int = 1000


class Times:
    """A series of times, in bounded memory.

    Attributes:
        counts, sums: By bucket.
        batches: The sum of each `batch_size` consecutive times. The last may be incomplete.
        log_batches: The same for their buckets' numbers, which outliers do not dominate.
    """

    def __init__(self) -> None:
        self.count = 0
        self.squares = 0.0
        self.counts, self.sums = bucket_arrays(2)
        self.batch_size = 1
        self.batches, self.log_batches = array("d"), array("d")

    def add(self, seconds: float) -> None:
        if not self.count % self.batch_size:
            self._start_batch()
        bucket = bucket_of(seconds)
        self.count += 1
        self.squares += seconds * seconds
        self.counts[bucket] += 1.0
        self.sums[bucket] += seconds
        self.batches[-1] += seconds
        self.log_batches[-1] += bucket

    def _start_batch(self) -> None:
        is_full = len(self.batches) == _MAX_BATCHES
        self.batch_size *= 2 if is_full else 1
        for sums in (self.batches, self.log_batches):
            if is_full:
                sums[:] = array("d", map(float.__add__, sums[::2], sums[1::2]))
            sums.append(0.0)


class History:
    """The `Times` of one model's requests, and of their parts and causes."""

    def __init__(self, budget: HistoryBudget) -> None:
        self.total, self.in_app, self.in_steps = Times(), Times(), Times()
        self.parts: dict[Part, Times] = {}
        self.causes: dict[Part, Times] = {}
        self._budget = budget
        self.has_loop_lag = False
        self._last_ends: dict[str | None, float] = {}  # By worker.
        self._app_seconds = self._busy_seconds = 0.0
        self._back_to_back = 0  # Requests that started just as their worker's last one ended.

    def add(self, request: LoggedRequest, total: float) -> None:
        """Add a request. `total` has an estimate for a wait that was not measured."""
        diagnosis = request.diagnosis
        self.total.add(total)
        self.in_app.add(in_app := diagnosis.app_seconds if diagnosis else total)
        in_steps = sum(seconds for part, seconds in request.self_times.items() if is_step(part))
        self.in_steps.add(min(in_steps, total))
        self._add_each(self.parts, request.durations)
        if diagnosis:
            self._add_diagnosis(diagnosis)
        if request.arrived_at:
            self._add_overlap(request.worker, request.arrived_at + request.total, in_app)

    def _add_diagnosis(self, diagnosis: Diagnosis) -> None:
        self.has_loop_lag = True
        causes: dict[Part, float] = {}
        for cause, seconds, blame, *_ in diagnosis.causes or ():
            weight = 1.0 if cause in BEFORE_APP else diagnosis.sample_weight
            causes[blame.cause] = causes.get(blame.cause, 0.0) + seconds * weight
        self._add_each(self.causes, causes)

    def _add_overlap(self, worker: str | None, end: float, seconds: float) -> None:
        if worker in self._last_ends or len(self._last_ends) < _MAX_WORKERS:
            since_last = abs(end - self._last_ends.get(worker, 0.0))
            self._app_seconds += seconds
            self._busy_seconds += min(seconds, since_last)
            self._back_to_back += 0.9 * seconds < since_last < 1.25 * seconds
            self._last_ends[worker] = end

    def _add_each(self, series: dict[Part, Times], times: dict[Part, float]) -> None:
        for name, seconds in times.items():
            if name not in series and self._budget.times > 0:
                self._budget.times -= 1
                series[name] = Times()
            if name in series:
                series[name].add(min(seconds, MAX_SECONDS))

    @property
    def concurrency(self) -> float | None:
        """About how many of the requests a busy worker had in the app at once, if the log tells."""
        return self._app_seconds / self._busy_seconds if self._busy_seconds else None

    @property
    def is_back_to_back(self) -> bool:
        """Whether most requests followed each other with no gap, as if they had stood in line."""
        return self._back_to_back > self.total.count / 2
