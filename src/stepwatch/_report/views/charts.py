"""Lays out the charts: distributions, the tail, the timeline, and time against a value."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import ceil, floor, log10

import numpy as np

from ..findings.capacity import Capacity
from ..findings.queue_simulation import QueueModel, latency_curve
from ..findings.sizes import SizeEffect
from ..findings.timeline import TimeSlot
from ..formatting import clock_time, date_and_time, duration, number, pluralize
from ..model.parts import Part
from ..model.table import Quantity, RequestTable
from ..model.times import Times
from ..model.traffic import Tail
from ..wording import capacity as capacity_wording
from ..wording import notes
from .document import (
    BarChart,
    BarLine,
    ChartBar,
    Color,
    DistributionChart,
    Figure,
    Plot,
    SpanBar,
    Ticks,
)

_MAX_TICKS = 6
_DAY = 86400
_MICROSECOND = 1e-6  # No axis of times starts lower.
_DOT_GRID = 400, 80  # Dots closer than this grid, across and up, are drawn as one.


class DistributionAxis:
    """A logarithmic axis that several distributions share, from 10**low to 10**high seconds."""

    def __init__(self, every: Sequence[Times | None]) -> None:
        bars = [bar for times in every if times for bar in times.histogram()]
        edges = [edge for bar in bars for edge in bar[:2] if edge >= _MICROSECOND]
        self._low = floor(log10(min(edges, default=1)))
        self._high = max(ceil(log10(max(edges, default=1))), self._low + 1)
        powers = range(self._low + 1, self._high)
        self._grid = list(map(self._position, powers))
        labeled = powers[:: 1 + (self._high - self._low) // 8]
        self.ticks = [(self._position(power), _power_of_ten(power)) for power in labeled]

    def _position(self, power: float) -> float:
        return (power - self._low) / (self._high - self._low)

    def chart(self, times: Times | None) -> DistributionChart:
        """Heights are square roots of counts, so that rare times show too."""
        histogram = times.histogram() if times else []
        tallest = max((count for *_, count in histogram), default=0)
        bars = [
            ChartBar(
                left=max(self._position(log10(start)), 0.0),
                width=0.9 * log10(end / start) / (self._high - self._low),
                height=0.9 * max((count / tallest) ** 0.5, 0.06),
                title=f"{duration(start)} to {duration(end)}: {count:,.0f}",
            )
            for start, end, count in histogram
        ]
        return DistributionChart(bars, self._grid)


def _power_of_ten(power: int) -> str:
    """Return the label for 10**power seconds, such as "100 ms"."""
    unit = min(max(power // 3, -2), 0)
    return f"{10 ** (power - 3 * unit):,g} {('s', 'ms', 'µs')[-unit]}"


def tail_bars(tail: Tail, colors: Mapping[Part, Color]) -> BarChart:
    """Show the median request and the slowest 1% as two stacked bars."""
    scale = max(sum(slowest for _, slowest in tail.parts.values()), tail.slowest) or 1
    lines = []
    groups = {"median": tail.typical, "slowest 1%": tail.slowest}
    for index, (label, total) in enumerate(groups.items()):
        bars, start = [], 0.0
        for part, times in tail.parts.items():
            title = f"{part}: {duration(times[index])}"
            bars.append(SpanBar(start / scale, times[index] / scale, colors.get(part, ""), title))
            start += times[index]
        lines.append(BarLine(label, bars, duration(total)))
    return BarChart(lines)


@dataclass
class _Axis:
    """A scale that covers some numbers: logarithmic if all are positive, else linear."""

    low: float
    high: float

    def __post_init__(self) -> None:
        self._is_logarithmic = self.low > 0
        if self._is_logarithmic:
            self.low, self.high = self.low / 1.2, self.high * 1.2
        else:
            margin = (self.high - self.low) / 30 or 1.0
            self.low, self.high = self.low - margin, self.high + margin

    def position(self, value: float) -> float:
        if self._is_logarithmic:
            low, high = log10(self.low), log10(self.high)
            return (log10(max(value, self.low)) - low) / (high - low)
        return (value - self.low) / (self.high - self.low)

    def ticks(self) -> list[float]:
        """Return round numbers on the scale."""
        if self.high < 5 * self.low or not self._is_logarithmic:
            power = 10.0 ** floor(log10((self.high - self.low) / _MAX_TICKS))
            step = power * next(
                n for n in (1, 2, 5, 10) if self.high - self.low <= n * power * _MAX_TICKS
            )
            return [n * step for n in range(ceil(self.low / step), floor(self.high / step) + 1)]
        powers = range(floor(log10(self.low)), floor(log10(self.high)) + 1)
        for digits in ((1, 2, 5), (1, 3), (1,)):
            ticks = [n * 10.0**p for p in powers for n in digits]
            if len(ticks := [t for t in ticks if self.low <= t <= self.high]) <= _MAX_TICKS:
                break
        return ticks[:: ceil(len(ticks) / _MAX_TICKS) or 1]


def timeline(slots: list[TimeSlot]) -> Figure:
    """Show each slot's slowest and mean request, and under them its number of requests."""
    start, slot_seconds = slots[0].start, slots[0].seconds
    span = slots[-1].start + slot_seconds - start
    axis = _time_axis(min(slot.mean for slot in slots), max(slot.slowest for slot in slots))
    busiest = max(slot.requests for slot in slots)
    times, counts = [], []
    for slot in slots:
        title = (
            f"{clock_time(slot.start)}: {pluralize(slot.requests, 'request')}, mean "
            f"{duration(slot.mean)}, slowest {duration(slot.slowest)}"
        )
        left, width = (slot.start - start) / span, slot_seconds / span
        times.append(ChartBar(left, width, axis.position(slot.slowest), "slowest", title))
        times.append(ChartBar(left, width, axis.position(slot.mean), "mean"))
        counts.append(ChartBar(left, width, slot.requests / busiest, "requests"))
    label = clock_time if span < _DAY else lambda at: date_and_time(at)[:10]
    ticks = [(position, label(start + position * span)) for position in (0.1, 0.5, 0.9)]
    peak_rate = [(0.6, f"{number(busiest / slot_seconds)}/s")]
    return Figure(
        "Timeline",
        [
            Plot("time over time", [], _time_ticks(axis), times),
            Plot("requests", ticks, peak_rate, counts, is_low=True),
        ],
        notes.timeline(start, slot_seconds),
        legend=[(name, name) for name in ("slowest", "mean", "requests")],
    )


def time_against_value(table: RequestTable, effect: SizeEffect) -> Figure:
    """Show a dot for each request that has the value."""
    values, seconds = table.column(Quantity.VALUE, effect.name), table.total
    known, large = ~np.isnan(values), values >= effect.threshold
    across = _Axis(values[known].min(), values[known].max())
    up = _time_axis(seconds[known].min(), seconds[known].max())
    kinds = [
        ("c0", "small", known & ~large & ~effect.waited),
        ("queue", "small, and met a large one", known & effect.waited),
        ("c1", "large", large),
    ]
    dots, (columns, lines) = [], _DOT_GRID
    for color, _, mask in kinds:
        points = zip(values[mask].tolist(), seconds[mask].tolist(), strict=True)
        positions = [(across.position(value), up.position(time)) for value, time in points]
        by_grid_cell = {(round(x * columns), round(y * lines)): (x, y) for x, y in positions}
        dots.append((color, list(by_grid_cell.values())))
    ticks = [(across.position(tick), number(tick)) for tick in across.ticks()]
    return Figure(
        f"Time against `{effect.name}`",
        [Plot(f"time against {effect.name}", ticks, _time_ticks(up), dots=dots)],
        notes.SCATTER_PLOT,
        legend=[(color, label) for color, label, mask in kinds if mask.any()],
    )


def latency_against_rate(capacity: Capacity, model: QueueModel) -> Figure:
    """Show the median and the target's quantile, as bars one inside the other."""
    target = capacity.target.target if capacity.target else None
    name, quantile = (target[:2] if target and target.quantile else None) or ("p95", 0.95)
    curve = latency_curve(model, quantile)
    up = _time_axis(min(min(each[1:]) for each in curve), max(max(each[1:]) for each in curve))
    width, bars = 0.8 / len(curve), []
    for rate, median, high in curve:
        left = rate / model.max_rate - width / 2
        times = f"median {duration(median)}, {name} {duration(high)}"
        title = f"{number(capacity.for_model(rate))}/s: {times}"
        color = "event_loop" if target and high > target.seconds else "slowest"
        bars.append(ChartBar(left, width, up.position(high), color, title))
        bars.append(ChartBar(left, width, up.position(median), "mean", title))
    ticks = [(x, f"{number(capacity.for_model(x * model.max_rate))}/s") for x in (0.25, 0.5, 0.75)]
    over = [("event_loop", f"{name} over the target")] if target else []
    return Figure(
        "Latency against rate",
        [Plot("latency against rate", ticks, _time_ticks(up), bars)],
        capacity_wording.plot_caption(capacity),
        legend=[("mean", "median"), ("slowest", name), *over],
    )


def _time_axis(shortest: float, longest: float) -> _Axis:
    return _Axis(max(shortest, _MICROSECOND), max(longest, _MICROSECOND))


def _time_ticks(axis: _Axis) -> Ticks:
    return [
        (axis.position(tick), f"{number(tick)} s" if tick >= 1 else f"{number(tick * 1000)} ms")
        for tick in axis.ticks()
    ]
