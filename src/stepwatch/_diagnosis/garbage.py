"""Times the garbage collector's pauses."""

from collections import deque
from time import perf_counter

from .._runtime import collector, in_forked_child

LONG_PAUSE_SECONDS = 0.025
_MAX_UNRECORDED = 100_000


class Collections:
    """The pauses of this process.

    A collection can begin while any lock is held, so its callback takes none and only notes times.

    Attributes:
        unrecorded: The generation and the seconds of each pause that no histogram has yet.
        overflowed: How many pauses did not fit there.
        last_long_pause: Its start and end by `perf_counter`, and its generation.
    """

    def __init__(self) -> None:
        self.unrecorded: deque[tuple[int, float]] = deque()
        self.overflowed = 0
        self.last_long_pause = 0.0, 0.0, 0
        self._seconds = [0.0, 0.0, 0.0]
        self._current: tuple[int, float] | None = None

    def watch(self) -> None:
        collector.watch(self._on_collection)

    def _on_collection(self, phase: str, info: dict[str, int]) -> None:
        if phase == "start":
            self._current = info["generation"], perf_counter()
        elif self._current:
            (generation, started_at), now = self._current, perf_counter()
            self._seconds[generation] += now - started_at
            self._current = None
            if now - started_at > LONG_PAUSE_SECONDS:
                self.last_long_pause = started_at, now, generation
            if len(self.unrecorded) < _MAX_UNRECORDED:
                self.unrecorded.append((generation, now - started_at))
            else:
                self.overflowed += 1

    def seconds(self, now: float) -> list[float]:
        """Return the time paused so far for each generation, with a collection that is running."""
        seconds = self._seconds.copy()
        if current := self._current:
            seconds[current[0]] += max(now - current[1], 0.0)
        return seconds


collections = Collections()
in_forked_child(collections.unrecorded.clear)
