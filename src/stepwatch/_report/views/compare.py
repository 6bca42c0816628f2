"""A comparison as a document."""

from collections.abc import Mapping
from math import inf, isfinite

from ..compare.comparison import CONFIDENCE, FALL, RISE, Change, Comparison, RateChange
from ..compare.limits import LimitCheck
from ..compare.verdict import find_change_verdict
from ..formatting import milliseconds, number
from ..model.parts import Part
from ..wording import compare as wording
from ..wording import notes, terms
from .document import (
    Document,
    Figure,
    IntervalBar,
    Paragraph,
    Section,
    SpanBar,
    TableColumn,
    TableRow,
    TextTable,
    Tone,
)
from .flame_graph import differential_flame_graph

_COLUMNS = [
    TableColumn("times in ms", "text"),
    *map(TableColumn, ("before", "after", "change", "%", f"{CONFIDENCE:.0%} interval", "")),
    TableColumn(kind="chart"),
]
_VERDICT_TONES: dict[str, Tone] = {"slower": "alarm", "faster": "good", "mixed": "caution"}
_LIMIT_TONES: dict[str, Tone] = {"failed": "alarm", "within": "good"}
_DIRECTIONS: dict[int, tuple[str, Tone]] = {RISE: ("slower", "bad"), FALL: ("faster", "good")}
_MIN_CAUSE_SHARE = 0.005


def compare_document(
    comparisons: list[Comparison], warnings: list[str], checks: list[LimitCheck]
) -> Document:
    blocks: list[Section | Paragraph] = list(map(_section, comparisons))
    blocks += [Paragraph(text, "note") for text in wording.general_notes(comparisons)]
    return Document("Stepwatch comparison", blocks, warnings, list(map(limit_paragraph, checks)))


def limit_paragraph(check: LimitCheck) -> Paragraph:
    return Paragraph(wording.check(check), "limit", _LIMIT_TONES.get(check.result, "caution"))


def _section(comparison: Comparison) -> Section:
    verdict = find_change_verdict(comparison)
    tone = _VERDICT_TONES.get(verdict.result, "strong")
    if tone == "good" and (shares := comparison.failure_shares()) and shares[1] > shares[0]:
        tone = "caution"  # Requests that fail are often fast.
    blocks: list[Paragraph | TextTable | Figure] = [
        Paragraph(f"before: {terms.subtitle(comparison.before.traffic)}", "note"),
        Paragraph(f"after:  {terms.subtitle(comparison.after.traffic)}", "note"),
        Paragraph(wording.verdict(comparison, verdict), "verdict", tone),
        _table(comparison),
        *(Paragraph(notes.sentence(note), "note") for note in comparison.notes()),
    ]
    if stacks := differential_flame_graph(comparison):
        blocks.append(stacks)
    return Section(wording.title(comparison), "", blocks)


def _table(comparison: Comparison) -> TextTable:
    smallest = _MIN_CAUSE_SHARE * max(comparison.whole.before.mean, comparison.whole.after.mean)
    causes = {
        name: change
        for name, change in comparison.causes.items()
        if max(change.before or 0.0, change.after or 0.0) >= smallest
    }
    functions = {
        wording.function_label(each): each.change
        for each in comparison.functions
        if each.change.direction or not each.key.wait
    }
    groups = [
        _group(comparison.extent.value, comparison.totals),
        _group("mean, by step", comparison.parts),
        _group("mean, by cause", causes),
        _group("mean, by function", functions),
        _per_second_group(comparison),
    ]
    return TextTable(_COLUMNS, groups, caption=notes.INTERVALS)


def _per_second_group(comparison: Comparison) -> list[TableRow]:
    rows = []
    rates = [side.requests_per_second for side in comparison.sides]
    if comparison.rate:
        rows.append(_rate_row(comparison.rate))
    elif any(rates):
        rows.append(TableRow(_per_second_cells("served", *rates)))
    if any(capacities := [side.max_requests_per_second for side in comparison.sides]):
        rows.append(TableRow(_per_second_cells("capacity, estimated", *capacities)))
    return [TableRow(["requests a second"], "muted"), *rows] if rows else []


def _rate_row(rate: RateChange) -> TableRow:
    word, tone = _DIRECTIONS.get(-rate.speed_direction, ("", ""))  # A rate that falls is slower.
    cells = _per_second_cells("served", rate.before, rate.after)
    return TableRow([*cells, wording.rate_interval(rate), word], tone)


def _per_second_cells(name: str, before: float | None, after: float | None) -> list[str]:
    cells = [f"  {name}", *(number(each) if each else "" for each in (before, after))]
    if before and after:
        change = ("-" if after < before else "+") + number(abs(after - before))
        cells += [change, wording.signed_percent(after / before - 1)]
    return cells


def _group(heading: str, changes: Mapping[str, Change] | Mapping[Part, Change]) -> list[TableRow]:
    if not changes:
        return []
    # One axis for the group. An interval that reaches far past every estimate is cut off.
    largest = max(abs(change.seconds or 0.0) for change in changes.values())
    ends = [abs(end) for change in changes.values() for end in change.interval[:2] if isfinite(end)]
    reach = 1.05 * max(largest, min(max(ends, default=0.0), 3 * largest or inf)) or 1.0
    rows = [_row(str(name), change, reach) for name, change in changes.items()]
    return [TableRow([heading], "muted"), *rows]


def _row(name: str, change: Change, reach: float) -> TableRow:
    """Draw the change on an axis from -reach to +reach seconds."""

    def position(seconds: float) -> float:
        return min(max(0.5 + seconds / reach / 2, 0.0), 1.0)

    seconds, interval = change.seconds, wording.interval(change)
    low, high = map(position, change.interval[:2])
    undecided = "wait moved?" if change.may_be_moved_wait else ""
    word, tone = _DIRECTIONS.get(change.direction, (undecided, ""))
    cells = (
        f"  {name}",
        milliseconds(change.before),
        milliseconds(change.after),
        "" if seconds is None else ("-" if seconds < 0 else "+") + milliseconds(abs(seconds)),
        wording.signed_percent(change.relative),
        interval,
        word,
        IntervalBar(
            SpanBar(low, high - low, title=interval), None if seconds is None else position(seconds)
        ),
    )
    return TableRow(cells, tone)
