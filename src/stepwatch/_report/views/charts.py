"""The page's two plots: the timeline, and time against a value.

The shapes stretch to any width. The labels are HTML, so they keep their size.
"""

import html
from dataclasses import dataclass
from math import ceil, floor, log10

from ..findings.sizes import SizeEffect
from ..formatting import clock_time, date_and_time, duration, number, pluralize, printable
from ..model.timeline import Timeline

_WIDTH, _HEIGHT = 1000, 200  # In the SVG's own units.
_MAX_TICKS = 6
_DAY = 86400

Ticks = list[tuple[float, str]]  # Each has a place, as a fraction of its axis, and a label.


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

    def place(self, value: float) -> float:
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


def timeline(line: Timeline) -> str:
    """Draw each slot's slowest and mean request, and under them its number of requests."""
    if len(slots := line.slots()) < 2:
        return ""
    start, width = slots[0].start, line.slot_seconds
    span = slots[-1].start + width - start
    axis = _time_axis([seconds for slot in slots for seconds in (slot.mean, slot.slowest)])
    busiest = max(slot.requests for slot in slots)
    times, counts = [], []
    for slot in slots:
        title = (
            f"<title>{clock_time(slot.start)}: {pluralize(slot.requests, 'request')}, mean "
            f"{duration(slot.mean)}, slowest {duration(slot.slowest)}</title>"
        )
        left, right = (slot.start - start) / span, (slot.start + width - start) / span
        slowest = _column(left, right, axis.place(slot.slowest), "slowest")
        times.append(f"<g>{title}{slowest}{_column(left, right, axis.place(slot.mean), 'c0')}</g>")
        counts.append(_column(left, right, slot.requests / busiest, "requests"))
    label = clock_time if span < _DAY else lambda at: date_and_time(at)[:10]
    ticks = [(place, label(start + place * span)) for place in (0.1, 0.5, 0.9)]
    return (
        "<h3>Timeline</h3>"
        + _plot("".join(times), "time over time", [], _time_ticks(axis))
        + _plot("".join(counts), "requests", ticks, [(0.6, f"{number(busiest / width)}/s")], "low")
        + '<p class="note key"><span class="slowest"><i></i>slowest</span>'
        '<span class="c0"><i></i>mean</span><span class="requests"><i></i>requests</span>'
        f"In each {duration(width)} from {date_and_time(start)}, by arrival. "
        "--since and --until show a part.</p>"
    )


def time_against_value(effect: SizeEffect) -> str:
    """Draw a dot for each sampled request."""
    name = html.escape(printable(effect.name))
    values = [value for value, _, _ in effect.points]
    across, up = _Axis(min(values), max(values)), _time_axis([s for _, s, _ in effect.points])
    kinds = {"c0": "small", "queue": "small, and met a large one", "c1": "large"}
    dots: dict[str, dict[str, None]] = {css_class: {} for css_class in kinds}
    for value, seconds, waited in effect.points:
        css_class = "c1" if value >= effect.threshold else "queue" if waited else "c0"
        x, y = across.place(value) * _WIDTH, (1 - up.place(seconds)) * _HEIGHT
        dots[css_class][f"M{x:.0f} {y:.0f}h.01"] = None
    shapes = "".join(f'<path class="dots {key}" d="{"".join(dots[key])}"/>' for key in kinds)
    key = "".join(f'<span class="{k}"><i></i>{text}</span>' for k, text in kinds.items() if dots[k])
    ticks = [(across.place(tick), number(tick)) for tick in across.ticks()]
    return (
        f"<h3>Time against <code>{name}</code></h3>"
        + _plot(shapes, f"time against {name}", ticks, _time_ticks(up))
        + f'<p class="note key">{key}Each dot is a request. A long log is sampled, in favor of '
        "rare times.</p>"
    )


def _time_axis(seconds: list[float]) -> _Axis:
    return _Axis(max(min(seconds), 1e-6), max(*seconds, 1e-6))


def _time_ticks(axis: _Axis) -> Ticks:
    return [
        (axis.place(tick), f"{number(tick)} s" if tick >= 1 else f"{number(tick * 1000)} ms")
        for tick in axis.ticks()
    ]


def _column(left: float, right: float, height: float, css_class: str) -> str:
    return (
        f'<rect class="{css_class}" x="{left * _WIDTH:.1f}" width="{(right - left) * _WIDTH:.1f}" '
        f'y="{(1 - height) * _HEIGHT:.0f}" height="{_HEIGHT}"/>'
    )


def _plot(shapes: str, description: str, across: Ticks, up: Ticks, css_class: str = "") -> str:
    grid = "".join(f"M0 {(1 - place) * _HEIGHT:.1f}H{_WIDTH}" for place, _ in up if not css_class)
    labels = [f'<span class="y" style="bottom:{at:.1%}">{text}</span>' for at, text in up]
    labels += [f'<span class="x" style="left:{at:.1%}">{text}</span>' for at, text in across]
    return (
        f'<div class="plot {css_class}{" labeled" * bool(across)}">'
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" preserveAspectRatio="none" role="img" '
        f'aria-label="{description}"><path d="{grid}"/>{shapes}</svg>{"".join(labels)}</div>'
    )
