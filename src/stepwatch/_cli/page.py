"""The report as one page, with no script and nothing to fetch. All text goes through `_text`."""

import html
from importlib.resources import files
from math import ceil, floor, log10

from .request import QUEUE, Request, position
from .summary import COLUMNS, ESTIMATES, Row, Summary, Tail
from .text import counted, duration, percent, printable

_MAX_SPANS = 24
_COLORS = 7  # .c0 to .c6 in page.css
Colors = dict[str, str]


def render(summaries: list[Summary], warnings: list[str]) -> str:
    style = files(__package__).joinpath("page.css").read_text("utf-8")
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Stepwatch report</title>
<style>{style}</style>
<h1>Stepwatch report</h1>
{"".join(f'<p class="warning">{_text(warning)}</p>' for warning in warnings)}
{"".join(map(_section, summaries))}
</html>
"""


def _section(summary: Summary) -> str:
    steps = [row.name for row in summary.rows if not position(row.name)]
    colors = {name: f"c{at % _COLORS}" for at, name in enumerate(steps)} | {QUEUE: "queue"}
    parts = [
        f"<h2>{_text(summary.title())} <small>{_text(summary.traffic())}</small></h2>",
        f'<p class="verdict">{_text(summary.verdict())}</p>',
        _table(summary, colors),
    ]
    if summary.tail:
        parts.append(_tail(summary.tail, colors))
    if summary.slowest:
        charts = "".join(_waterfall(request, colors) for request in summary.slowest[:6])
        parts.append(f'<h3>The slowest requests</h3><div class="waterfalls">{charts}</div>')
        parts.append('<p class="note">A hatched bar has a length, but no known start.</p>')
    notes = summary.notes + [ESTIMATES] * any(row.estimated for row in summary.rows)
    parts += [f'<p class="note">{_text(note)}</p>' for note in notes]
    return "<section>\n" + "\n".join(parts) + "\n</section>\n"


def _table(summary: Summary, colors: Colors) -> str:
    rows = [*summary.rows, *filter(None, [summary.total])]
    edges = [edge for row in rows for bar in row.histogram for edge in bar[:2] if edge >= 1e-6]
    low, high = floor(log10(min(edges, default=1))), ceil(log10(max(edges, default=1)))
    ticks = "".join(
        f'<span style="left:{(power - low) / (high - low):.1%}">{_power(power)}</span>'
        for power in range(low + 1, high, 1 + (high - low) // 8)
    )
    head = "".join(f"<th>{name}" for name in COLUMNS)
    lines = [f'<tr><th>times in ms{head}<th colspan="2">share of the time<th class="axis">{ticks}']
    for row in rows:
        kind = "total" if row is summary.total else "worst" if row is summary.bottleneck else ""
        lines.append(
            f'<tr class="{kind} {colors.get(row.name, "")}"><td><i></i>{_text(row.name)}'
            + "".join(f"<td>{cell}" for cell in [*row.cells(), _text(percent(row.share))])
            + f'<td class="share">{_bar(0, row.share) if row.share else ""}'
            + f"<td>{_distribution(row, low, max(high, low + 1))}"
        )
    return '<div class="wide"><table>' + "\n".join(lines) + "</table></div>"


def _distribution(row: Row, low: int, high: int) -> str:
    """Draw counts on a log axis of time. Heights are square roots, so that a rare mode shows."""
    tallest = max((count for *_, count in row.histogram), default=0)
    shapes = [f'<path d="M{power} 0V1"/>' for power in range(low + 1, high)]
    for start, end, count in row.histogram:
        height = max((count / tallest) ** 0.5, 0.06) * 0.9
        shapes.append(
            f'<rect x="{max(log10(start), low):.3f}" y="{1 - height:.3f}" height="{height:.3f}" '
            f'width="{log10(end / start) * 0.9:.3f}">'
            f"<title>{duration(start)} to {duration(end)}: {count:,.0f}</title></rect>"
        )
    box = f'viewBox="{low} 0 {high - low} 1" preserveAspectRatio="none"'
    return f'<svg {box} role="img" aria-label="distribution">{"".join(shapes)}</svg>'


def _tail(tail: Tail, colors: Colors) -> str:
    scale = max(sum(times[1] for times in tail.parts.values()), tail.slowest) or 1
    lines = []
    for at, (label, total) in enumerate([("median", tail.median), ("slowest 1%", tail.slowest)]):
        bars, start = [], 0.0
        for name, times in tail.parts.items():
            title = f"{name}: {duration(times[at])}"
            bars.append(_bar(start / scale, times[at] / scale, colors.get(name, ""), title))
            start += times[at]
        lines.append(_line(label, "".join(bars), total))
    return (
        f"<h3>The tail</h3><p>{_text(tail.sentence())}</p>"
        f'<div class="chart tail">{"".join(lines)}</div>'
    )


def _waterfall(request: Request, colors: Colors) -> str:
    spans, scale = request.spans(), request.total or 1
    lines = []
    for name, seconds, start, depth in spans[:_MAX_SPANS]:
        kind = colors.get(name, "") + " unplaced" * (start is None)
        bar = _bar((start or 0) / scale, seconds / scale, kind)
        lines.append(_line(name, bar, seconds, depth))
    more = counted(len(spans) - _MAX_SPANS, "more bar") + ": see --request"
    facts = duration(request.total) + f", {request.outcome}" * (request.outcome not in (None, "ok"))
    return (
        f"<figure><figcaption><code>{_text(request.id[:200])}</code><strong>{facts}</strong>"
        f'</figcaption><div class="chart">{"".join(lines)}</div>'
        + f'<p class="note">{more}</p>' * (len(spans) > _MAX_SPANS)
        + "</figure>"
    )


def _line(label: str, bars: str, seconds: float, depth: int = 0) -> str:
    indent = f'style="padding-left:{min(depth, 6) * 0.8:.1f}em"'
    return f"<span {indent}>{_text(label)}</span><div>{bars}</div><span>{duration(seconds)}</span>"


def _bar(left: float, width: float, kind: str = "", title: str = "") -> str:
    place = f"left:{min(left, 1):.2%};width:{max(min(width, 1 - left), 0):.2%}"
    return f'<b class="{kind}" style="{place}" title="{_text(title)}"></b>'


def _power(power: int) -> str:
    unit = min(max(power // 3, -2), 0)
    return f"{10 ** (power - 3 * unit):,g} {('s', 'ms', 'µs')[-unit]}"


def _text(text: str) -> str:
    return html.escape(printable(text))
