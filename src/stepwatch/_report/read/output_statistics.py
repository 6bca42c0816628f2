"""Adds up how one model's logged requests were streamed and batched."""

from ..model.request import LoggedRequest
from ..model.traffic import OUTPUT_TIMES, Outputs
from .histogram import Histogram


class OutputStatistics:
    """The times of first chunks and tokens, and the counts of tokens and batches."""

    def __init__(self) -> None:
        self._times: dict[str, Histogram] = {}
        self._tokens = self._batches = self._batched_requests = 0.0

    def add(self, request: LoggedRequest) -> None:
        if request.output:
            *times, tokens = request.output
            self._tokens += tokens or 0.0
            for name, seconds in zip(OUTPUT_TIMES, times, strict=True):
                if seconds is not None:
                    histogram = self._times.get(name) or self._times.setdefault(name, Histogram())
                    histogram.add(seconds)
        if request.batch_size:
            self._batched_requests += 1
            self._batches += 1 / request.batch_size  # Its other requests add the rest.

    def outputs(self) -> Outputs:
        rows = [self._times[name].row(name) for name in OUTPUT_TIMES if name in self._times]
        return Outputs(rows, self._tokens, self._batches, self._batched_requests)
