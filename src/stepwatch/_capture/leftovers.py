"""Steps that a request cannot simply list: those past its limit, and unfinished generators."""

import copy

from .._core.records import UnlistedSteps
from .runs import PausedRuns, StepRun


class UnlistedTotals:
    """The time of a request's steps past the first 256, which its record does not list."""

    def __init__(self) -> None:
        self._seconds: dict[tuple[str, tuple[str, ...]], float] = {}  # By name and parents.
        self.last_end = 0.0

    def add(self, runs: list[StepRun]) -> None:
        for run in runs:
            key = run.name, run.parents
            self._seconds[key] = self._seconds.get(key, 0.0) + run.duration
            self.last_end = max(self.last_end, run.ended_at)

    def add_to(self, totals: dict[str, float]) -> UnlistedSteps:
        """Add the time to totals by step name, and return it by name and parents."""
        unlisted = tuple((*key, seconds) for key, seconds in list(self._seconds.items()))
        for name, _, seconds in unlisted:
            totals[name] = totals.get(name, 0.0) + seconds
        return unlisted


def end_abandoned_generators(paused_runs: PausedRuns) -> None:
    """End paused runs now. Starlette leaves a broken stream's generator to the collector."""
    for run, (_, innermost) in reversed(list(paused_runs.items())):
        if run.resume(paused_runs):
            for each in run.with_open_blocks(innermost):
                each.end()


def time_so_far(paused_runs: PausedRuns) -> list[StepRun]:
    """Return unfinished generators' runs as they stand. Each is counted later, when it ends."""
    copies = []
    for run, (paused_at, innermost) in list(paused_runs.items()):
        for each in run.with_open_blocks(innermost):
            copies.append(so_far := copy.copy(each))
            so_far.ended_at = max(paused_at, each.started_at + each.paused_seconds)
            so_far.shared = True
    return copies
