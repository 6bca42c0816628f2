"""What `--watch` shows above the report: rates, latency and utilization."""

from collections.abc import Mapping, Sequence

from ..findings import Findings
from ..formatting import milliseconds, number
from ..model.needs import Resource
from ..model.times import QUANTILES, Times
from ..model.traffic import Traffic
from ..wording import open_requests as wording
from ..wording import terms
from .document import Paragraph, Section, TableColumn, TableRow, TextTable

_COLUMNS = [
    TableColumn("times in ms", "text"),
    *map(TableColumn, ("requests/s", "errors/s", "mean", *QUANTILES)),
]


def vital_signs(
    heading: str, models: Sequence[Findings], seconds: float, shares: Mapping[Resource, float]
) -> Section:
    """`seconds` is the length of the period, and `shares` are the resources' utilization in it."""
    blocks: list[Paragraph | TextTable] = []
    if seconds and models:
        rows = [
            TableRow(_cells(each.traffic, seconds), "bad" if each.verdict.alarm else "")
            for each in models
            if not each.traffic.source.lists_requests  # Those are also in a scrape's section.
        ]
        blocks.append(TextTable(_COLUMNS, [rows]))
    if shares:
        blocks.append(Paragraph(wording.utilization(shares)))
    return Section(heading, "", blocks)


def _cells(traffic: Traffic, seconds: float) -> list[str]:
    counts = traffic.requests, traffic.outcomes and traffic.outcomes.get("error", 0)
    rates = [number(each / seconds) if isinstance(each, int) else "" for each in counts]
    mean = milliseconds(traffic.total.mean if traffic.total else None)
    # A scrape has no percentiles where requests wait long before the app, but a sample has.
    quantiles = _quantiles(traffic.total, "") or _quantiles(traffic.recent_total, "~")
    return [terms.title(traffic), *rates, mean, *quantiles]


def _quantiles(times: Times | None, mark: str) -> list[str]:
    if times is None or times.quantile(0.5) is None:
        return []
    mark = "~" if times.estimated else mark
    return [mark + milliseconds(times.quantile(each)) for each in QUANTILES.values()]
