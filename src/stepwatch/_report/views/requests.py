"""Single requests in a document: the slowest of a model, and those that --request asks for."""

from collections.abc import Mapping, Sequence

from ..formatting import duration, milliseconds, number, pluralize
from ..model.causes import BEFORE_APP, LoggedCause
from ..model.parts import Part, is_step
from ..model.request import LoggedRequest, shown_model
from ..wording import notes, terms
from .document import (
    BarChart,
    BarLine,
    Color,
    Document,
    Figure,
    Paragraph,
    RequestCard,
    RequestCards,
    Section,
    SpanBar,
    TableColumn,
    TableRow,
    TextTable,
)

_LISTED, _CARDS = 5, 6  # Of the slowest requests, in a terminal and on the page.
_MAX_BARS_ON_CARD, _MAX_CAUSES_ON_CARD = 24, 4
_UUID_LENGTH = 36


def requests_document(requests: list[LoggedRequest], warnings: list[str]) -> Document:
    """Return a waterfall chart of each request, with its values and causes."""
    return Document("Stepwatch requests", list(map(_request_section, requests)), warnings)


def _request_section(request: LoggedRequest) -> Section:
    rows, scale = [], request.total or 1
    for part, seconds, start, depth in request.waterfall():
        # If the log has no starts, all bars begin at the left and show only lengths. If it has
        # some, a bar at the left would seem to come first, so one with no start is left out.
        has_bar = request.runs is None or start is not None
        bar = SpanBar(start and start / scale, seconds / scale) if has_bar else ""
        cells = "  " * depth + str(part), milliseconds(start), milliseconds(seconds), bar
        rows.append(TableRow(cells, "" if is_step(part) else "muted"))
    columns = TableColumn("", "text"), TableColumn("start ms"), TableColumn("ms")
    blocks: list[Paragraph | TextTable] = [
        TextTable([*columns, TableColumn(kind="chart", characters=30)], [rows])
    ]
    if values := request.values:
        blocks.append(Paragraph(", ".join(f"{name} {number(values[name])}" for name in values)))
    if request.causes:
        blocks += [_causes_table(request.causes), Paragraph(notes.SAMPLED_CAUSES, "note")]
    facts = *shown_model(request.model), request.outcome, duration(request.total)
    return Section(request.id, ", ".join(filter(None, facts)), blocks)


def _causes_table(causes: list[LoggedCause]) -> TextTable:
    rows = []
    for entry in causes:
        time = _estimate_mark(entry) + milliseconds(entry.seconds)
        cells = terms.cause_and_root(entry), time, entry.during or "", terms.code(entry.site)
        rows.append(TableRow(cells))
    code = TableColumn("during", "text"), TableColumn("code behind it", "text")
    return TextTable([TableColumn("cause", "text"), TableColumn("ms"), *code], [rows])


def slowest(
    requests: Sequence[LoggedRequest], colors: Mapping[Part, Color], value_name: str | None
) -> Figure:
    """Show the slowest requests, with the value that explains them, if one does."""
    cards = RequestCards([_card(request, colors, value_name) for request in requests[:_CARDS]])
    table = _slowest_table(requests[:_LISTED], value_name)
    return Figure("The slowest requests", [cards], notes.WATERFALLS, instead=table)


def _slowest_table(requests: Sequence[LoggedRequest], value_name: str | None) -> TextTable:
    ids_fit = all(len(request.id) <= _UUID_LENGTH for request in requests)
    columns = [TableColumn("slowest requests", "id" if ids_fit else "text"), TableColumn("took")]
    if value_name is not None:
        columns.append(TableColumn(value_name))
    columns.append(TableColumn("largest part", "text"))
    if any(request.causes for request in requests):
        columns.append(TableColumn("largest cause", "text"))
    rows = []
    for request in requests:
        cells = [request.id, duration(request.total)]
        if value_name is not None:
            value = (request.values or {}).get(value_name)
            cells.append("" if value is None else number(value))
        part = max(request.self_times, key=request.self_times.__getitem__, default=None)
        largest = "" if part is None else f"{part}, {duration(request.self_times[part])}"
        cells.append(
            largest if request.outcome in (None, "ok") else f"{largest}; {request.outcome}"
        )
        if cause := max(request.causes or (), key=lambda entry: entry.seconds, default=None):
            cells.append(", ".join(filter(None, [cause.site.cause, cause.site.function])))
        rows.append(TableRow(cells))
    return TextTable(columns, [rows], has_rules=False)


def _card(
    request: LoggedRequest, colors: Mapping[Part, Color], value_name: str | None
) -> RequestCard:
    bars, scale, lines = request.waterfall(), request.total or 1, []
    for part, seconds, start, depth in bars[:_MAX_BARS_ON_CARD]:
        bar = SpanBar(start and start / scale, seconds / scale, colors.get(part, ""))
        lines.append(BarLine(str(part), [bar], duration(seconds), depth))
    left_out = len(bars) - len(lines)
    note = f"{pluralize(left_out, 'more bar')}: see --request" if left_out else ""

    facts = [duration(request.total)]
    if request.values and value_name in request.values:
        facts.insert(0, f"{value_name} {number(request.values[value_name])}")
    if request.outcome and request.outcome != "ok":
        facts.append(request.outcome)

    causes = []
    for entry in sorted(request.causes or (), key=lambda each: -each.seconds)[:_MAX_CAUSES_ON_CARD]:
        text = f"{_estimate_mark(entry)}{duration(entry.seconds)} {terms.cause_and_root(entry)}"
        during = f" during {entry.during}" if entry.during else ""
        causes.append((entry.site.cause, text + during, terms.code(entry.site)))
    return RequestCard(request.id, ", ".join(facts), BarChart(lines), note, causes)


def _estimate_mark(entry: LoggedCause) -> str:
    return "" if entry.cause in BEFORE_APP else "~"
