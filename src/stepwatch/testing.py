"""For tests of your own steps: an exporter that keeps records, a clock and ids that you control."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ._capture.runs import make_newest
from ._core.ids import as_text
from ._core.records import RequestRecord, StepRecord
from ._recorder import Recorder

__all__ = ["CapturingExporter", "FakeClock", "capture", "sequential_ids"]


class FakeClock:
    """A clock for `clock=` that moves only when told to."""

    def __init__(self) -> None:
        self._now = 0.0

    def __call__(self) -> float:
        return self._now

    def advance(self, seconds: float) -> None:
        if not seconds >= 0:
            raise ValueError(f"The clock only moves forward, not by {seconds!r}.")
        self._now += seconds


def sequential_ids(prefix: str = "req-") -> Callable[[], str]:
    """Return a source for `new_id=` that gives `req-1`, `req-2` and so on."""
    numbers = itertools.count(1)
    return lambda: f"{prefix}{next(numbers)}"


class CapturingExporter:
    """Keeps every record.

    Attributes:
        requests: The finished requests.
        steps: Each run of a step, once, whether or not it is in a request's record.
    """

    def __init__(self) -> None:
        self.requests: list[RequestRecord] = []
        self.steps: list[StepRecord] = []

    def on_request(self, record: RequestRecord, /) -> None:
        self.requests.append(record)
        self.steps += [step for step in record.steps if not step.shared]

    def on_step(self, record: StepRecord, /) -> None:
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
        target: The result of `instrument`, or a recorder. Its exporters go on working. With none,
            a new recorder takes the steps and `request()` blocks that have no app.
        clock: Used in place of the recorder's.
        new_id: Used in place of the recorder's.
    """
    recorder: Any = getattr(getattr(target, "_self_watch", None), "recorder", target)
    if not (recorder is None or isinstance(recorder, Recorder)):
        raise TypeError(
            "capture() takes the result of instrument() or configure(). With StepwatchMiddleware, "
            "give it recorder=configure(), and capture that recorder."
        )
    newest = make_newest(None)
    pipeline, captured = (recorder or Recorder(exporters=[]))._pipeline, CapturingExporter()
    exporters, real_clock, real_ids = pipeline.exporters, pipeline.clock, pipeline.new_id
    pipeline.connect([*exporters, captured])
    pipeline.clock = pipeline.idle.clock = clock or real_clock
    pipeline.new_id = as_text(new_id) if new_id else real_ids
    make_newest(pipeline.idle)
    try:
        yield captured
    finally:
        pipeline.connect(exporters)
        pipeline.clock = pipeline.idle.clock = real_clock
        pipeline.new_id = real_ids
        make_newest(newest)
