"""For tests of your own steps: an exporter that keeps records, a clock and ids that you control."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ._capture.runs import set_default_pipeline
from ._core.records import RequestRecord, StepRecord
from ._diagnosis.sampler import sampler
from ._diagnosis.stalls import Stall
from ._middleware import get_recorder
from ._recorder import Recorder

__all__ = ["CapturingExporter", "FakeClock", "capture", "forbid_blocking", "sequential_ids"]


class FakeClock:
    """A clock for `clock=` that starts at zero, and moves only when told to."""

    def __init__(self) -> None:
        self._now = 0.0

    def __call__(self) -> float:
        return self._now

    def advance(self, seconds: float) -> None:
        """Move the clock forward."""
        if not seconds >= 0:
            raise ValueError(f"The clock only moves forward, not by {seconds!r}.")
        self._now += seconds


def sequential_ids(prefix: str = "req-") -> Callable[[], str]:
    """Return a source for `new_id=` that gives `req-1`, `req-2` and so on."""
    numbers = itertools.count(1)
    return lambda: f"{prefix}{next(numbers)}"


class CapturingExporter:
    """An exporter that keeps every record.

    Attributes:
        requests: The finished requests.
        steps: Each run of a step, once, whether or not it is in a request's record.
    """

    def __init__(self) -> None:
        self.requests: list[RequestRecord] = []
        self.steps: list[StepRecord] = []

    def on_request(self, record: RequestRecord, /) -> None:
        """Keep a request and its steps."""
        self.requests.append(record)
        for step in record.steps:
            if not step.shared:
                self.steps.append(step)

    def on_step(self, record: StepRecord, /) -> None:
        """Keep a step that no request's record counts."""
        self.steps.append(record)


@contextmanager
def capture(
    target: object = None,
    *,
    clock: Callable[[], float] | None = None,
    new_id: Callable[[], object] | None = None,
) -> Iterator[CapturingExporter]:
    """Keep the records that are made during the block.

    Args:
        target: An instrumented app, or a recorder. Its exporters go on working. With none, a new
            recorder takes the steps and `request()` blocks that have no app.
        clock: Used in place of the recorder's.
        new_id: Used in place of the recorder's.
    """
    recorder = _recorder_of(target)
    default_before = set_default_pipeline(None)
    pipeline, captured = (recorder or Recorder(exporters=[]))._pipeline, CapturingExporter()
    exporters, sources = pipeline.exporters, (pipeline.clock, pipeline.new_id)
    pipeline.set_exporters([*exporters, captured])
    pipeline.set_sources(clock, new_id)
    set_default_pipeline(pipeline)
    try:
        yield captured
    finally:
        pipeline.set_exporters(exporters)
        pipeline.clock, pipeline.new_id = sources
        set_default_pipeline(default_before)


@contextmanager
def forbid_blocking(target: object, *, max_seconds: float = 0.05) -> Iterator[None]:
    """Fail the test if a request in the block holds the event loop for too long at a time.

    It turns diagnosis on for the block, and works with any test client that runs on asyncio. Holds
    are sampled every 10 ms or so, which makes a limit under 30 ms unreliable. On a busy machine,
    it can miss a hold by one call that never releases the GIL.

    Args:
        target: An instrumented app, or a recorder.
        max_seconds: The longest hold that is allowed.

    Raises:
        AssertionError: At the end of the block. It names the function and the line.
        RuntimeError: The requests could not be watched, as on trio or free-threaded Python.
    """
    recorder = _recorder_of(target)
    if recorder is None or not max_seconds > 0:
        raise ValueError("Write forbid_blocking(app), with max_seconds above zero if you give it.")
    stalls: set[Stall] = set()
    pipeline = recorder._pipeline

    def keep(stall: Stall) -> None:
        if stall.seconds > max_seconds and stall.pipeline is pipeline:
            stall.was_logged = True
            stalls.add(stall)

    diagnoser = recorder._diagnoser
    was_sampling, unsampled_before = diagnoser.sampling, diagnoser.unsampled_requests
    diagnoser.set_sampling(True)
    sampler.stalls.listeners.append(keep)
    try:
        yield
    finally:
        sampler.stalls.listeners.remove(keep)
        diagnoser.set_sampling(was_sampling)
    if stalls:
        longest = max(stalls, key=lambda stall: stall.seconds)
        longest.is_over = True
        raise AssertionError(f"{longest.describe()}\nThe limit is {max_seconds * 1000:g} ms.")
    if diagnoser.unsampled_requests > unsampled_before:
        raise RuntimeError("forbid_blocking() needs asyncio, and a Python that has the GIL.")


def _recorder_of(target: object) -> Recorder | None:
    if target is None or isinstance(target, Recorder):
        return target
    try:
        return get_recorder(target)
    except LookupError:
        raise TypeError(
            "Pass the result of instrument() or configure(). With StepwatchMiddleware, give it "
            "recorder=configure(), and pass that recorder."
        ) from None
