"""A comparison as tables in a terminal."""

from collections.abc import Iterable

from rich.console import Group, RenderableType
from rich.table import Table

from ..compare.comparison import FALL, RISE, Change, Comparison
from ..compare.limits import Check
from ..wording import compare as wording
from .terminal import _empty_table, _text

_STYLES = {RISE: "red", FALL: "green", 0: ""}
_VERDICT_STYLES = {"slower": "bold red", "faster": "bold green", "mixed": "bold yellow"}
_CHECK_STYLES = {"failed": "bold red", "within": "green"}


def tables(comparisons: list[Comparison], checks: list[Check], warnings: list[str]) -> Group:
    """Return the view: for each model its verdict and its tables, and then the limits."""
    blocks: list[RenderableType] = []
    for comparison in comparisons:
        verdict = wording.verdict(comparison)
        blocks.append(_text(comparison.title(), "bold cyan"))
        for label, side in zip(("before:", "after: "), comparison.sides, strict=True):
            blocks.append(_text(f"{label} {side.summary.subtitle()}", "dim"))
        blocks.append(_text(verdict.sentence, _VERDICT_STYLES.get(verdict.result, "bold")))
        table = _empty_table("times in ms", *wording.COLUMNS)
        for heading, rows in wording.sections(comparison):
            _add_section(table, heading, rows)
        blocks += [table, *(_text(note, "dim") for note in comparison.notes()), ""]
    blocks += [_text(note, "dim") for note in wording.general_notes(comparisons)]
    blocks += [_text(warning, "yellow") for warning in warnings]
    return Group(*blocks, *([""] if checks else []), check_lines(checks))


def check_lines(checks: list[Check]) -> Group:
    """Return a line for each check of a limit."""
    return Group(*(_text(c.sentence(), _CHECK_STYLES.get(c.result, "yellow")) for c in checks))


def _add_section(table: Table, heading: str, rows: Iterable[tuple[str, Change]]) -> None:
    table.add_section()
    table.add_row(heading, style="dim")
    for name, change in rows:
        table.add_row(_text(f"  {name}"), *wording.cells(change), style=_STYLES[change.direction])
