"""A document of headings, sentences, tables and charts. `terminal` and `page` only draw it.

All its text is plain, and may come from a source. Each of the two keeps it from being markup.
Positions and lengths are fractions of the space that a view gives them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

Tone = Literal["", "strong", "muted", "alarm", "bad", "good", "caution"]

Color = str
"""A class of page.css: a cause's name, "c0" to "c6" for steps, or "" for gray."""


class Paragraph(NamedTuple):
    """Sentences, in which backticks enclose code."""

    text: str
    role: Literal["text", "verdict", "tail-verdict", "note", "limit"] = "text"
    tone: Tone = ""


class Link(NamedTuple):
    text: str
    section: int
    """The index of a section among the document's blocks."""


class ShareBar(NamedTuple):
    share: float


class SpanBar(NamedTuple):
    """A stretch of time. A start of None is unknown."""

    start: float | None
    length: float
    color: Color = ""
    title: str = ""


class IntervalBar(NamedTuple):
    """A change and its interval, on an axis whose middle is no change."""

    interval: SpanBar
    estimate: float | None


class ChartBar(NamedTuple):
    """An upright bar of a histogram or a plot."""

    left: float
    width: float
    height: float
    color: Color = ""
    title: str = ""


Ticks = Sequence[tuple[float, str]]
"""Each has a position on its axis, and a label."""


class DistributionChart(NamedTuple):
    bars: Sequence[ChartBar]
    grid: Sequence[float]


Cell = str | Link | ShareBar | SpanBar | IntervalBar | DistributionChart


class TableColumn(NamedTuple):
    title: str = ""
    kind: Literal["text", "id", "number", "chart"] = "number"
    """Text may be folded over several lines, but an id is kept on one, so that it can be copied."""
    characters: int | None = None
    """A chart's width in a terminal. Without one, only the page has it."""
    ticks: Ticks = ()


class TableRow(NamedTuple):
    """It may have fewer cells than the table has columns."""

    cells: Sequence[Cell]
    tone: Tone = ""
    color: Color | None = None
    """That of its charts and of its mark in the page. With None, it has no mark."""


class TextTable(NamedTuple):
    columns: Sequence[TableColumn]
    groups: Sequence[Sequence[TableRow]]
    heading: str = ""
    """The page shows this and the caption, which explain what only it has room for."""
    caption: str = ""
    has_rules: bool = True


class BarLine(NamedTuple):
    label: str
    bars: Sequence[SpanBar]
    figure: str
    depth: int = 0


class BarChart(NamedTuple):
    lines: Sequence[BarLine]


class RequestCard(NamedTuple):
    """One request's waterfall chart. Each of its causes has a color, a description and code."""

    id: str
    facts: str
    chart: BarChart
    note: str
    causes: Sequence[tuple[Color, str, str]]


class RequestCards(NamedTuple):
    cards: Sequence[RequestCard]


class Plot(NamedTuple):
    description: str
    across: Ticks
    up: Ticks
    bars: Sequence[ChartBar] = ()
    dots: Sequence[tuple[Color, Sequence[tuple[float, float]]]] = ()
    is_low: bool = False


class FlameBox(NamedTuple):
    label: str
    depth: int
    span: SpanBar


class FlameGraph(NamedTuple):
    boxes: Sequence[FlameBox]


Chart = BarChart | RequestCards | Plot | FlameGraph | TextTable


class Figure(NamedTuple):
    """Charts that only the page can draw. A terminal shows `instead`, if there is one."""

    heading: str
    charts: Sequence[Chart]
    caption: str = ""
    legend: Sequence[tuple[Color, str]] = ()
    instead: TextTable | None = None


class Section(NamedTuple):
    title: str
    subtitle: str
    blocks: Sequence[Paragraph | TextTable | Figure]


@dataclass(frozen=True)
class Document:
    """`warnings` and `limits` go where a view's reader looks first."""

    title: str
    blocks: Sequence[Section | Paragraph]
    warnings: Sequence[str] = ()
    limits: Sequence[Paragraph] = ()
