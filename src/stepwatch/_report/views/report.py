"""The report as a document."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import cycle

from ..compare.limits import LimitCheck
from ..findings import Findings
from ..findings.bottleneck import BottleneckKind
from ..findings.capacity import Capacity
from ..findings.open_requests import OpenFindings
from ..findings.timeline import find_timeline
from ..findings.verdict import VerdictKind
from ..formatting import milliseconds, percent
from ..model.causes import CauseShare
from ..model.parts import QUEUE, WAITS_BEFORE_APP, Part, is_step
from ..model.times import QUANTILES, Times
from ..model.traffic import PartTimes, Traffic
from ..wording import capacity as capacity_wording
from ..wording import notes, terms
from ..wording import report as wording
from . import charts, requests
from .compare import limit_paragraph
from .document import (
    Cell,
    Color,
    Document,
    Figure,
    Link,
    Paragraph,
    Section,
    ShareBar,
    TableColumn,
    TableRow,
    TextTable,
    Tone,
)
from .flame_graph import flame_graph
from .incidents import incident_paragraphs
from .open_requests import how_to_see_more, open_section

_TIME_COLUMNS = [TableColumn(name) for name in ("mean", *QUANTILES)]
_STEP_COLORS = [f"c{index}" for index in range(7)]
_MIN_CAUSE_SHARE = 0.005


def report_document(
    models: list[Findings],
    warnings: Sequence[str] = (),
    checks: Sequence[LimitCheck] = (),
    now: OpenFindings | None = None,
    top: Section | None = None,
) -> Document:
    """Return an overview if there are several models, and then a section for each.

    `top` and the open requests come before those.
    """
    blocks: list[Section | Paragraph] = [top] if top else []
    if now and now.is_known:
        blocks.insert(0 if now.alarm else len(blocks), open_section(now))
    own_notes = [list(map(notes.sentence, each.traffic.notes)) for each in models]
    shared_notes = []  # What every section would say is said once.
    if len(models) > 1:
        blocks.append(Section("", "", [_overview(models, first_section=len(blocks) + 1)]))
        shared_notes = [note for note in own_notes[0] if all(note in each for each in own_notes)]
    for findings, texts in zip(models, own_notes, strict=True):
        traffic = findings.traffic
        content = _section(findings, [text for text in texts if text not in shared_notes])
        blocks.append(Section(terms.title(traffic), terms.subtitle(traffic), list(content)))
    if any(each.traffic.causes for each in models):
        shared_notes.append(notes.SAMPLED_CAUSES)
    if any(p.times and p.times.estimated for each in models for p in each.traffic.parts):
        shared_notes.append(notes.ESTIMATED_PERCENTILES)
    blocks += [Paragraph(text, "note") for text in shared_notes]
    blocks += how_to_see_more(now) if now else []
    return Document("Stepwatch report", blocks, warnings, list(map(limit_paragraph, checks)))


def _overview(models: list[Findings], first_section: int) -> TextTable:
    """Return a row for each model. Its share is of the time of all requests in its source."""
    seconds_by_source: defaultdict[str, float] = defaultdict(float)
    for findings in models:
        seconds_by_source[findings.traffic.source.name] += findings.traffic.seconds
    rows = []
    for section, findings in enumerate(models, first_section):
        traffic, source = findings.traffic, findings.traffic.source.name
        title = terms.title(traffic) + (f" ({source})" if len(seconds_by_source) > 1 else "")
        count = "" if traffic.requests is None else f"{traffic.requests:,}"
        share = percent(traffic.seconds / seconds_by_source[source]) if traffic.seconds else ""
        mostly = str(findings.verdict.cause or findings.bottleneck.part or "")
        cells: list[Cell] = [
            Link(title, section),
            count,
            *_time_cells(traffic.total),
            share,
            mostly,
        ]
        rows.append(TableRow(cells, "bad" if findings.verdict.alarm else ""))
    columns = TableColumn("times in ms", "text"), TableColumn("requests"), *_TIME_COLUMNS
    return TextTable([*columns, TableColumn("share"), TableColumn("mostly", "text")], [rows])


def _section(findings: Findings, own_notes: list[str]) -> Iterator[Paragraph | TextTable | Figure]:
    traffic, verdict, tail = findings.traffic, findings.verdict, findings.tail
    colors = _colors(traffic)
    verdicts = wording.verdict(findings)
    yield Paragraph(verdicts, "verdict", "alarm" if verdict.alarm else "strong")
    if tail:
        text = wording.tail_verdict(tail, findings)
        verdicts += text
        yield Paragraph(text, "tail-verdict", "alarm" if tail.alarm else "strong")
    yield from incident_paragraphs(traffic)
    if findings.capacity:
        yield from _capacity(findings, findings.capacity, verdicts)
    if traffic.causes and (causes := traffic.causes.mean.shares()):
        yield _causes_table(causes, verdict.cause)._replace(heading="Causes")
    if traffic.parts or traffic.total:
        yield _parts_table(findings, colors)._replace(heading="Steps" if traffic.causes else "")
    is_in_verdict = verdict.kind is VerdictKind.ONLY_BOTTLENECK
    if not is_in_verdict and findings.bottleneck.kind is not BottleneckKind.NO_STEPS:
        yield Paragraph(wording.bottleneck(findings))
    if outputs := wording.outputs(traffic.outputs):
        yield Paragraph(outputs)
    yield from (Paragraph(text, "note") for text in own_notes)

    if traffic.tail and tail:
        yield Figure("The tail", [charts.tail_bars(traffic.tail, colors)])
        if tail.part is not None and tail.causes:
            yield Figure("What the slowest 1% have more of", [_causes_table(tail.causes, None)])
    if findings.capacity and (model := findings.capacity.queue_model):
        yield charts.latency_against_rate(findings.capacity, model)
    size = tail and tail.size
    if traffic.table and size:
        yield charts.time_against_value(traffic.table, size)
    if traffic.table and len(slots := find_timeline(traffic.table)) > 1:
        yield charts.timeline(slots)
    if stacks := flame_graph(traffic.slowest):
        yield stacks
    if traffic.slowest:
        yield requests.slowest(traffic.slowest, colors, size.name if size else None)


def _capacity(findings: Findings, capacity: Capacity, verdicts: str) -> Iterator[Paragraph]:
    """Say what the server can take, and give the fixes that the verdicts have not."""
    yield Paragraph(
        capacity_wording.capacity(capacity), tone="alarm" if capacity.overloaded else ""
    )
    if capacity.target:
        yield Paragraph(capacity_wording.target(capacity.target, capacity), tone="strong")
    for rank, fix in enumerate(findings.fixes, 1):
        if (text := capacity_wording.fix(fix, capacity)) not in verdicts:
            yield Paragraph(capacity_wording.ranked(rank, text))


def _colors(traffic: Traffic) -> dict[Part, Color]:
    """Return the color of each part that is not gray."""
    steps = [each.part for each in traffic.parts if is_step(each.part)]
    colors = dict(zip(steps, cycle(_STEP_COLORS)))
    return colors | {phase: phase.kind for phase in (QUEUE, *WAITS_BEFORE_APP)}


def _causes_table(causes: Sequence[CauseShare], main_cause: str | None) -> TextTable:
    rows = []
    for each in causes:
        if each.share >= _MIN_CAUSE_SHARE:
            cause, mark = each.site.cause, "~" if each.estimated else ""
            figures = mark + milliseconds(each.seconds), mark + percent(each.share)
            cells = cause, *figures, ShareBar(each.share), terms.code(each.site)
            rows.append(TableRow(cells, "strong" if cause == main_cause else "", color=cause))
    columns = TableColumn("cause", "text"), TableColumn("mean ms"), TableColumn("share")
    return TextTable([*columns, TableColumn(kind="chart"), TableColumn("mostly", "text")], [rows])


def _parts_table(findings: Findings, colors: dict[Part, Color]) -> TextTable:
    """Return the parts, then the total, and then the times that are no parts of it."""
    traffic = findings.traffic
    total = [PartTimes(traffic.source.extent.value, traffic.total)] if traffic.total else []
    others = [PartTimes(name, times) for name, times in traffic.outputs.times.items()]
    if len(traffic.routes) > 1:
        others += [each._replace(part=terms.route_name(each.part)) for each in traffic.routes]
    axis = charts.DistributionAxis([each.times for each in (*traffic.parts, *total, *others)])

    def row(figures: PartTimes, tone: Tone = "", color: Color | None = None) -> TableRow:
        part, times, _, share = figures
        count = f"{figures.runs:,}" if figures.runs else ""
        bar = ShareBar(share) if share and color is not None else ""
        cells = str(part), count, *_time_cells(times), percent(share), bar, axis.chart(times)
        return TableRow(cells, tone, color)

    def tone(part: Part) -> Tone:
        return "strong" if part == findings.bottleneck.part else "" if is_step(part) else "muted"

    parts = [row(each, tone(each.part), colors.get(each.part, "")) for each in traffic.parts]
    columns = [
        TableColumn("times in ms", "text"),
        TableColumn("count"),
        *_TIME_COLUMNS,
        TableColumn("share"),
        TableColumn(kind="chart", characters=12),
        TableColumn(kind="chart", ticks=axis.ticks),
    ]
    return TextTable(columns, [parts, list(map(row, total)), list(map(row, others))])


def _time_cells(times: Times | None) -> list[str]:
    """Return the text for each of `_TIME_COLUMNS`."""
    if times is None:
        return [""] * len(_TIME_COLUMNS)
    mark = "~" if times.estimated else ""
    quantiles = map(times.quantile, QUANTILES.values())
    cells = ["" if each is None else mark + milliseconds(each) for each in quantiles]
    return [milliseconds(times.mean), *cells]
