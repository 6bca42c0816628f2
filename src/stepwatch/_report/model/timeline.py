"""How long requests took as time went on, in bounded memory and from lines in any order."""

from typing import NamedTuple

_MAX_SLOTS = 240


class Slot(NamedTuple):
    """The requests that arrived in one stretch of time. `start` is in Unix time."""

    start: float
    requests: int
    mean: float
    slowest: float


class Timeline:
    """Counts requests in slots of equal width, which doubles whenever there are too many."""

    def __init__(self) -> None:
        self.slot_seconds = 1 / 64
        self._slots: dict[int, list[float]] = {}  # Each has a count, a sum and a maximum.

    def add(self, arrived_at: float, seconds: float) -> None:
        index = int(arrived_at / self.slot_seconds)
        if slot := self._slots.get(index):
            slot[0] += 1.0
            slot[1] += seconds
            if seconds > slot[2]:
                slot[2] = seconds
        else:
            self._slots[index] = [1.0, seconds, seconds]
            while len(self._slots) > _MAX_SLOTS:
                self._widen()

    def _widen(self) -> None:
        wider: dict[int, list[float]] = {}
        for index, (count, total, slowest) in self._slots.items():
            other = wider.get(index // 2, (0.0, 0.0, 0.0))
            wider[index // 2] = [count + other[0], total + other[1], max(slowest, other[2])]
        self._slots = wider
        self.slot_seconds *= 2

    def slots(self) -> list[Slot]:
        """Return the slots that have requests, in order. With the empty ones, they fit a chart."""
        while self._slots and max(self._slots) - min(self._slots) >= _MAX_SLOTS:
            self._widen()
        return [
            Slot(index * self.slot_seconds, int(count), total / count, slowest)
            for index, (count, total, slowest) in sorted(self._slots.items())
        ]
