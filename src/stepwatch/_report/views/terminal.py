"""The report as tables in a terminal.

All text from a source goes through `_text`, so that it is never taken for markup or escape codes.
"""

import io
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import box
from rich.bar import Bar
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from ..formatting import duration, milliseconds, number, percent, printable
from ..model.causes import BEFORE_APP, Verdict
from ..model.parts import is_step
from ..model.request import LoggedRequest, shown_model
from ..model.traffic import (
    CAUSES_NOTE,
    COLUMNS,
    ESTIMATES_NOTE,
    OVERVIEW_COLUMNS,
    CauseRow,
    Summary,
    common_notes,
    overview,
)
from ..read.sources import ProgressCallback

_SHARE_BAR_WIDTH = 12  # In characters.
_UUID_LENGTH = 36


def show(view: RenderableType) -> None:
    """Print a view to standard output."""
    console = _console()
    # Rich would exit by itself on a closed pipe. With `print`, the error reaches `main`.
    with console.capture() as captured:
        console.print(view)
    print("\n".join(line.rstrip(" ") for line in captured.get().splitlines()), flush=True)


@contextmanager
def live() -> Iterator[Callable[[RenderableType], None]]:
    """Yield a function that redraws the view in a terminal, and prints it again elsewhere."""
    console = _console()
    if not console.is_interactive:
        yield show
        return
    with Live(console=console, auto_refresh=False) as screen:
        yield lambda view: screen.update(view, refresh=True)


@contextmanager
def progress(name: str) -> Iterator[ProgressCallback]:
    """Show a progress bar for a file on standard error, if that is a terminal."""
    console = Console(stderr=True)
    if not console.is_interactive:
        yield lambda lines, done: None
        return
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("", total=None)
        yield lambda lines, done: bar.update(
            task,
            description=f"{printable(name)}: {lines:,} lines",
            completed=done,
            total=None if done is None else 1,
        )


def tables(summaries: list[Summary], warnings: list[str], heading: str = "") -> Group:
    """Return the main view: for each model, its verdicts, its tables and its slowest requests."""
    blocks: list[RenderableType] = [_text(heading, "dim")] if heading else []
    if len(summaries) > 1:
        blocks += [_overview_table(summaries), ""]
    common = common_notes(summaries)
    for summary in summaries:
        blocks.append(_text(summary.title(), "bold cyan") + _text(f"  {summary.subtitle()}"))
        blocks.append(_verdict(summary.verdict))
        if summary.tail and summary.tail.verdict:
            blocks.append(_verdict(summary.tail.verdict))
        if causes := summary.causes():
            blocks.append(_causes_table(causes, summary.verdict))
        if summary.rows or summary.total:
            blocks.append(_parts_table(summary))
        if summary.bottleneck_sentence() not in summary.verdict.sentence:
            blocks.append(_text(summary.bottleneck_sentence()))
        if outputs := summary.outputs.sentences():
            blocks.append(outputs)
        blocks += [*(_text(note, "dim") for note in summary.notes if note not in common), ""]
        if summary.slowest:
            blocks += [_slowest_table(summary.slowest[:5], summary.explaining_value), ""]
    blocks += [_text(note, "dim") for note in common]
    if any(summary.evidence and summary.evidence.split for summary in summaries):
        blocks.append(_text(CAUSES_NOTE, "dim"))
    if any(row.estimated for summary in summaries for row in summary.rows):
        blocks.append(_text(ESTIMATES_NOTE, "dim"))
    return Group(*blocks, *(_text(warning, "yellow") for warning in warnings))


def waterfalls(requests: list[LoggedRequest], warnings: list[str]) -> Group:
    """Return the view for --request: a waterfall chart of each request."""
    blocks: list[RenderableType] = []
    for request in requests:
        facts = filter(
            None, [*shown_model(request.model), request.outcome, duration(request.total)]
        )
        table = _empty_table("", "start ms", "ms")
        table.add_column(width=30)
        for part, seconds, start, depth in request.spans():
            # If the log has no starts, all bars begin at the left and show only lengths. If it has
            # some, a bar at the left would seem to come first, so one with no start is left out.
            has_bar = request.runs is None or start is not None
            end = (start or 0.0) + max(seconds, request.total / 200)
            bar = Bar(request.total or 1, start or 0.0, end, color="cyan") if has_bar else ""
            label = _text("  " * depth + str(part), "" if is_step(part) else "dim")
            table.add_row(label, milliseconds(start), milliseconds(seconds), bar)
        blocks += [_text(request.id, "bold cyan") + _text(f"  {', '.join(facts)}"), table]
        if values := request.values:
            blocks.append(_text(", ".join(f"{name} {number(values[name])}" for name in values)))
        if request.causes:
            blocks += [_request_causes_table(request), _text(CAUSES_NOTE, "dim")]
    return Group(*blocks, *(_text(warning, "yellow") for warning in warnings))


def _verdict(verdict: Verdict) -> Text:
    return _text(verdict.sentence, "bold red" if verdict.alarm else "bold")


def _overview_table(summaries: list[Summary]) -> Table:
    table = _empty_table("times in ms", *OVERVIEW_COLUMNS[:-1])
    table.add_column(OVERVIEW_COLUMNS[-1], overflow="fold")
    for summary, (title, *cells, mostly) in zip(summaries, overview(summaries), strict=True):
        style = "red" if summary.verdict.alarm else ""
        table.add_row(_text(title, "cyan"), *cells, _text(mostly, style))
    return table


def _causes_table(rows: list[CauseRow], verdict: Verdict) -> Table:
    table = _empty_table("cause", "mean ms", "share")
    table.add_column("mostly", overflow="fold")
    for row in rows:
        if row.share >= 0.005:
            style = "bold" if row.blame.cause == verdict.cause else ""
            table.add_row(row.blame.cause, *row.cells(), _text(row.blame.describe()), style=style)
    return table


def _request_causes_table(request: LoggedRequest) -> Table:
    table = _empty_table("cause", "ms")
    table.add_column("during", overflow="fold")
    table.add_column("code behind it", overflow="fold")
    for entry in request.causes:
        time = "~" * (entry.cause not in BEFORE_APP) + milliseconds(entry.seconds)
        table.add_row(entry.label(), time, _text(entry.during or ""), _text(entry.blame.describe()))
    return table


def _parts_table(summary: Summary) -> Table:
    table = _empty_table("times in ms", *COLUMNS, "share")
    table.add_column(width=_SHARE_BAR_WIDTH)
    bottleneck = summary.bottleneck
    for row in summary.rows:
        color = "red" if row is bottleneck else "cyan"
        # Draw a complete bar that is as wide as the share. The empty track of a partial bar would
        # look like a bar in some color themes.
        width = round((row.share or 0) * _SHARE_BAR_WIDTH)
        bar = ProgressBar(1, 1, width, finished_style=color) if width else ""
        style = "bold" if row is bottleneck else "" if is_step(row.part) else "dim"
        table.add_row(_text(row.name), *row.cells(), percent(row.share), bar, style=style)
    if summary.total:
        table.add_section()
        table.add_row(summary.total.name, *summary.total.cells())
    table.add_section()
    for row in summary.rows_below_total():
        table.add_row(_text(row.name), *row.cells(), percent(row.share))
    return table


def _slowest_table(requests: list[LoggedRequest], value_name: str | None) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    # An id that is folded cannot be copied into --request.
    ids_fit = all(len(request.id) <= _UUID_LENGTH for request in requests)
    table.add_column("slowest requests", overflow="fold", no_wrap=ids_fit)
    table.add_column("took", justify="right", no_wrap=True)
    if value_name is not None:
        table.add_column(_text(value_name), justify="right", overflow="fold")
    table.add_column("largest part", overflow="fold")
    diagnosed = any(request.causes for request in requests)
    if diagnosed:
        table.add_column("largest cause", overflow="fold")
    for request in requests:
        part = max(request.self_times, key=request.self_times.__getitem__, default=None)
        largest = "" if part is None else f"{part}, {duration(request.self_times[part])}"
        failed = "" if request.outcome in (None, "ok") else f"; {request.outcome}"
        cells = [request.id, duration(request.total), largest + failed]
        if value_name is not None:
            value = (request.values or {}).get(value_name)
            cells.insert(2, "" if value is None else number(value))
        if cause := max(request.causes, key=lambda entry: entry.seconds, default=None):
            cells.append(", ".join(filter(None, [cause.blame.cause, cause.blame.function])))
        table.add_row(*map(_text, cells))
    return table


def _empty_table(name_column: str, *number_columns: str) -> Table:
    table = Table(box=box.HORIZONTALS, padding=(0, 1, 0, 0), header_style="dim", border_style="dim")
    table.add_column(name_column, overflow="fold")
    for name in number_columns:
        table.add_column(name, justify="right", no_wrap=True)
    return table


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def _console() -> Console:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    # In a file or a pipe, use a width at which a sentence stays on one line.
    return Console(highlight=False, width=None if sys.stdout.isatty() else 200)
