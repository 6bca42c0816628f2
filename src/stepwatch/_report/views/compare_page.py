"""A comparison as one HTML page, in the report's style. Text from a source goes through `_text`."""

from importlib.resources import files
from math import isfinite

from ..compare.comparison import FALL, RISE, Change, Comparison
from ..compare.limits import Check
from ..model import causes
from ..wording import compare as wording
from .page import _bar, _text, _verdict, document

_CLASSES = {RISE: "slower", FALL: "faster", 0: ""}


def render(comparisons: list[Comparison], checks: list[Check], warnings: list[str]) -> str:
    """Return the page's HTML."""
    blocks = [f'<p class="limit {each.result}">{_text(each.sentence())}</p>' for each in checks]
    blocks += map(_section, comparisons)
    blocks += map(_note, wording.general_notes(comparisons))
    style = files(__package__).joinpath("compare.css").read_text("utf-8")
    return document("Stepwatch comparison", "\n".join(blocks), warnings, style)


def _section(comparison: Comparison) -> str:
    verdict = wording.verdict(comparison)
    before, after = (_text(side.summary.subtitle()) for side in comparison.sides)
    blocks = [
        f"<h2>{_text(comparison.title())}</h2>",
        f'<p class="note">Before: {before}. After: {after}.</p>',
        _verdict(causes.Verdict(verdict.sentence), f"verdict {verdict.result}"),
        *(_table(heading, rows) for heading, rows in wording.sections(comparison)),
        _note(
            "A dot is the change in ms, and its bar the interval. The upright line is no change."
        ),
        *map(_note, comparison.notes()),
    ]
    return "<section>\n" + "\n".join(blocks) + "\n</section>\n"


def _table(heading: str, rows: list[tuple[str, Change]]) -> str:
    # One axis for all rows. An interval that reaches far past every estimate is cut off.
    largest = max(abs(change.seconds or 0.0) for _, change in rows)
    ends = [abs(end) for _, change in rows for end in change.interval[:2] if isfinite(end)]
    reach = 1.05 * max(largest, min(max(ends, default=0.0), 3 * largest or 1e9)) or 1.0
    head = "".join(f"<span>{name}</span>" for name in ("times in ms", *wording.COLUMNS))
    lines = [f'<div class="change head">{head}<div></div></div>']
    for name, change in rows:
        cells = "".join(f"<span>{_text(cell)}</span>" for cell in (name, *wording.cells(change)))
        css_class = _CLASSES[change.direction]
        lines.append(f'<div class="change {css_class}">{cells}{_plot(change, reach)}</div>')
    return f"<h3>{heading}</h3>" + "\n".join(lines)


def _plot(change: Change, reach: float) -> str:
    """Draw a change and its interval, on an axis from -reach to +reach seconds."""

    def place(seconds: float) -> float:
        return min(max(0.5 + seconds / reach / 2, 0.0), 1.0)

    low, high = map(place, change.interval[:2])
    dot = "" if change.seconds is None else f'<i style="left:{place(change.seconds):.2%}"></i>'
    return f"<div>{_bar(low, high - low, title=wording.span(change))}{dot}</div>"


def _note(text: str) -> str:
    return f'<p class="note">{_text(text)}</p>'
