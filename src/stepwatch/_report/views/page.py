"""The report as one HTML page, with no script and nothing to fetch.

All text from a source goes through `_text`, which escapes it.
"""

import html
import re
from importlib.resources import files
from math import ceil, floor, log10

from ..formatting import duration, number, percent, pluralize, printable
from ..model.causes import BEFORE_APP, Verdict
from ..model.parts import PROXY_QUEUE, QUEUE, SERVER_QUEUE, Part, is_step
from ..model.request import LoggedRequest
from ..model.traffic import (
    CAUSES_NOTE,
    COLUMNS,
    ESTIMATES_NOTE,
    OVERVIEW_COLUMNS,
    CauseRow,
    Row,
    Summary,
    Tail,
    overview,
)
from . import charts as plots
from . import flame_graph

_MAX_SPANS = 24
_MAX_CAUSES_OF_REQUEST = 4
_COLOR_COUNT = 7  # page.css has the classes c0 to c6.

Colors = dict[Part, str]  # The CSS class of each part that is not gray.


def render(summaries: list[Summary], warnings: list[str]) -> str:
    """Return the page's HTML."""
    sections = "".join(map(_section, summaries, range(len(summaries))))
    return document("Stepwatch report", _overview(summaries) + sections, warnings)


def document(title: str, sections: str, warnings: list[str], more_style: str = "") -> str:
    """Put sections of HTML into a page of our style."""
    style = files(__package__).joinpath("page.css").read_text("utf-8") + more_style
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>{style}</style>
<h1>{title}</h1>
{"".join(f'<p class="warning">{_text(warning)}</p>' for warning in warnings)}
{sections}
</html>
"""


def _overview(summaries: list[Summary]) -> str:
    if len(summaries) < 2:
        return ""
    lines = ["<tr><th>times in ms" + "".join(f"<th>{name}" for name in OVERVIEW_COLUMNS)]
    for place, (title, *cells) in enumerate(overview(summaries)):
        link = f'<a href="#part-{place}">{_text(title)}</a>'
        opening = '<tr class="alarm">' if summaries[place].verdict.alarm else "<tr>"
        lines.append(f"{opening}<td>{link}" + "".join(f"<td>{_text(cell)}" for cell in cells))
    return f'<nav class="overview"><div class="wide"><table>{"".join(lines)}</table></div></nav>\n'


def _section(summary: Summary, place: int) -> str:
    steps = [row.part for row in summary.rows if is_step(row.part)]
    colors = {step: f"c{index % _COLOR_COUNT}" for index, step in enumerate(steps)}
    colors |= {phase: phase.kind for phase in (QUEUE, PROXY_QUEUE, SERVER_QUEUE)}
    blocks = [
        f"<h2>{_text(summary.title())} <small>{_text(summary.subtitle())}</small></h2>",
        _verdict(summary.verdict, "verdict"),
    ]
    if summary.tail and summary.tail.verdict:
        blocks.append(_verdict(summary.tail.verdict, "tail-verdict"))
    if causes := summary.causes():
        blocks += ["<h3>Causes</h3>", _causes(causes), "<h3>Steps</h3>"]
    blocks.append(_table(summary, colors))
    if summary.bottleneck_sentence() not in summary.verdict.sentence:
        blocks.append(f"<p>{_text(summary.bottleneck_sentence())}</p>")
    if outputs := summary.outputs.sentences():
        blocks.append(f"<p>{outputs}</p>")
    if summary.tail:
        blocks.append(_tail(summary.tail, colors))
        if summary.tail.cause and (added := summary.tail_causes()):
            blocks += ["<p>What the slowest 1% have more of:</p>", _causes(added)]
        if summary.tail.size:
            blocks.append(plots.time_against_value(summary.tail.size))
    if summary.timeline:
        blocks.append(plots.timeline(summary.timeline))
    blocks.append(_flame_graph(summary.slowest))
    if summary.slowest:
        name = summary.explaining_value
        charts = "".join(_waterfall(request, colors, name) for request in summary.slowest[:6])
        blocks.append(f'<h3>The slowest requests</h3><div class="waterfalls">{charts}</div>')
        blocks.append('<p class="note">A hatched bar has a length, but no known start.</p>')
    notes = summary.notes + [ESTIMATES_NOTE] * any(row.estimated for row in summary.rows)
    notes += [CAUSES_NOTE] * bool(causes)
    blocks += [f'<p class="note">{_text(note)}</p>' for note in notes]
    return f'<section id="part-{place}">\n' + "\n".join(blocks) + "\n</section>\n"


def _verdict(verdict: Verdict, css_class: str) -> str:
    sentence = re.sub("`([^`]*)`", r"<code>\1</code>", _text(verdict.sentence))
    return f'<p class="{css_class}{" alarm" * verdict.alarm}">{sentence}</p>'


def _causes(rows: list[CauseRow]) -> str:
    lines = []
    for row in rows:
        if row.share >= 0.005:
            time, share = row.cells()
            lines.append(
                f"<span>{row.blame.cause}</span><div>{_bar(0, row.share, row.blame.cause)}</div>"
                f"<span>{share}</span><span>{time} ms</span>"
                f"<code>{_text(row.blame.describe())}</code>"
            )
    return f'<div class="chart causes">{"".join(lines)}</div>'


def _flame_graph(requests: list[LoggedRequest]) -> str:
    """Draw the requests' stacks, with callers above the functions that they call."""
    boxes = flame_graph.boxes([cause for request in requests for cause in request.causes])
    if not (depth := max((box.depth for box in boxes), default=0)):
        return ""
    shapes = []
    for box in boxes:
        label = f"{box.name} ({box.place})" if box.place else box.name
        shapes.append(
            f'<span class="{box.cause}" title="{_text(label)}: about {duration(box.seconds)}" '
            f'style="left:{box.left:.2%};width:{box.width:.2%};--depth:{box.depth}">'
            f"{_text(label)}</span>"
        )
    return (
        f"<h3>The stacks of the {pluralize(len(requests), 'slowest request')}</h3>"
        f'<div class="flame" style="--depth:{depth + 1}">{"".join(shapes)}</div>'
        '<p class="note">Width is time, and callers are above what they call. Under a wait for the '
        "loop, a thread or the interpreter lock is the code that held it.</p>"
    )


def _table(summary: Summary, colors: Colors) -> str:
    below_total = summary.rows_below_total()
    rows = [*summary.rows, *filter(None, [summary.total]), *below_total]
    # All rows share one logarithmic axis, from 10**low to 10**high seconds.
    edges = [edge for row in rows for bar in row.histogram for edge in bar[:2] if edge >= 1e-6]
    low, high = floor(log10(min(edges, default=1))), ceil(log10(max(edges, default=1)))
    ticks = "".join(
        f'<span style="left:{(power - low) / (high - low):.1%}">{_tick_label(power)}</span>'
        for power in range(low + 1, high, 1 + (high - low) // 8)
    )
    head = "".join(f"<th>{name}" for name in COLUMNS)
    lines = [f'<tr><th>times in ms{head}<th colspan="2">share<th class="axis">{ticks}']
    bottleneck = summary.bottleneck
    for row in rows:
        css_class = "total" if row is summary.total else "worst" if row is bottleneck else ""
        color = "aside" if any(row is each for each in below_total) else colors.get(row.part, "")
        lines.append(
            f'<tr class="{css_class} {color}"><td><i></i>{_text(row.name)}'
            + "".join(f"<td>{cell}" for cell in [*row.cells(), _text(percent(row.share))])
            + f'<td class="share">{_bar(0, row.share) if row.share else ""}'
            + f"<td>{_distribution(row, low, max(high, low + 1))}"
        )
    return '<div class="wide steps"><table>' + "\n".join(lines) + "</table></div>"


def _distribution(row: Row, low: int, high: int) -> str:
    """Draw a row's histogram. Heights are square roots of counts, so that rare times show too."""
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
    """Draw the median request and the slowest 1% as two stacked bars."""
    scale = max(sum(times[1] for times in tail.parts.values()), tail.slowest) or 1
    lines = []
    groups = [("median", tail.median), ("slowest 1%", tail.slowest)]
    for index, (label, total) in enumerate(groups):
        bars, start = [], 0.0
        for part, times in tail.parts.items():
            title = f"{part}: {duration(times[index])}"
            bars.append(_bar(start / scale, times[index] / scale, colors.get(part, ""), title))
            start += times[index]
        lines.append(_chart_line(label, "".join(bars), total))
    return f'<h3>The tail</h3><div class="chart tail">{"".join(lines)}</div>'


def _waterfall(request: LoggedRequest, colors: Colors, value_name: str | None) -> str:
    spans, scale = request.spans(), request.total or 1
    lines = []
    for part, seconds, start, depth in spans[:_MAX_SPANS]:
        css_class = colors.get(part, "") + " unplaced" * (start is None)
        bar = _bar((start or 0) / scale, seconds / scale, css_class)
        lines.append(_chart_line(str(part), bar, seconds, depth))
    more = pluralize(len(spans) - _MAX_SPANS, "more bar") + ": see --request"
    facts = duration(request.total) + f", {request.outcome}" * (request.outcome not in (None, "ok"))
    if request.values and value_name in request.values:
        facts = f"{_text(value_name)} {number(request.values[value_name])}, {facts}"
    return (
        f"<figure><figcaption><code>{_text(request.id)}</code><strong>{facts}</strong>"
        f'</figcaption><div class="chart">{"".join(lines)}</div>'
        + f'<p class="note">{more}</p>' * (len(spans) > _MAX_SPANS)
        + f"{_request_causes(request)}</figure>"
    )


def _request_causes(request: LoggedRequest) -> str:
    largest = sorted(request.causes, key=lambda entry: -entry.seconds)[:_MAX_CAUSES_OF_REQUEST]
    items = []
    for entry in largest:
        time = "~" * (entry.cause not in BEFORE_APP) + duration(entry.seconds)
        during = f" during {entry.during}" if entry.during else ""
        items.append(
            f'<li class="{entry.blame.cause}"><i></i>{time} {_text(entry.label() + during)} '
            f"<code>{_text(entry.blame.describe())}</code>"
        )
    return f"<ul>{''.join(items)}</ul>" if items else ""


def _chart_line(label: str, bars: str, seconds: float, depth: int = 0) -> str:
    indent = f'style="padding-left:{min(depth, 6) * 0.8:.1f}em"'
    return f"<span {indent}>{_text(label)}</span><div>{bars}</div><span>{duration(seconds)}</span>"


def _bar(left: float, width: float, css_class: str = "", title: str = "") -> str:
    """Draw a bar. `left` and `width` are fractions of the space for it."""
    place = f"left:{min(left, 1):.2%};width:{max(min(width, 1 - left), 0):.2%}"
    return f'<b class="{css_class}" style="{place}" title="{_text(title)}"></b>'


def _tick_label(power: int) -> str:
    """Return the label for 10**power seconds, such as "100 ms"."""
    unit = min(max(power // 3, -2), 0)
    return f"{10 ** (power - 3 * unit):,g} {('s', 'ms', 'µs')[-unit]}"


def _text(text: str) -> str:
    return html.escape(printable(text))
