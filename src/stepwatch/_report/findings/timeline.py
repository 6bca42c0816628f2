"""How long requests took as time went on."""

from typing import NamedTuple

import numpy as np

from ..model.table import RequestTable

_MAX_SLOTS = 240
_MIN_SLOT_SECONDS = 1 / 64


class TimeSlot(NamedTuple):
    """The requests that arrived in one stretch of time. `start` is in Unix time."""

    start: float
    seconds: float
    requests: int
    mean: float
    slowest: float


def find_timeline(table: RequestTable) -> list[TimeSlot]:
    """Return the slots that have requests, in order. With the empty ones, they fit a chart."""
    rows = table.rows[~np.isnan(table.rows["arrived_at"])]
    if not len(rows):
        return []
    arrivals, width = rows["arrived_at"], _MIN_SLOT_SECONDS
    while arrivals.max() // width - arrivals.min() // width >= _MAX_SLOTS:
        width *= 2
    slot_of_row, slots = arrivals // width, []
    for slot in np.unique(slot_of_row):
        totals, weights = (rows[field][slot_of_row == slot] for field in ("total", "weight"))
        mean, slowest = float(np.average(totals, weights=weights)), float(totals.max())
        slots.append(TimeSlot(float(slot * width), width, round(weights.sum()), mean, slowest))
    return slots
