"""The report as tables. All text goes through `_text`, so none is taken for markup or escapes."""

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

from .request import Request, position
from .summary import COLUMNS, ESTIMATES, Summary
from .text import duration, milliseconds, percent, printable

_BAR = 12  # characters


def show(view: RenderableType) -> None:
    console = _console()
    with console.capture() as captured:  # So that a closed pipe is ours to handle.
        console.print(view)
    print("\n".join(line.rstrip(" ") for line in captured.get().splitlines()), flush=True)


@contextmanager
def live() -> Iterator[Callable[[RenderableType], None]]:
    """Give a function that replaces the view, or prints below the last one if that cannot be."""
    console = _console()
    if not console.is_interactive:
        yield show
        return
    with Live(console=console, auto_refresh=False) as screen:
        yield lambda view: screen.update(view, refresh=True)


@contextmanager
def progress(name: str) -> Iterator[Callable[[int, float | None], None]]:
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
    parts: list[RenderableType] = [_text(heading, "dim")] if heading else []
    for summary in summaries:
        parts.append(_text(summary.title(), "bold cyan") + _text(f"  {summary.traffic()}"))
        if summary.rows or summary.total:
            parts.append(_table(summary))
        parts.append(_text(summary.verdict(), "bold"))
        if summary.tail:
            parts.append(_text(summary.tail.sentence(), "bold"))
        parts += [*(_text(note, "dim") for note in summary.notes), ""]
        if summary.slowest:
            parts += [_slowest(summary.slowest[:5]), ""]
    if any(row.estimated for summary in summaries for row in summary.rows):
        parts.append(_text(ESTIMATES, "dim"))
    return Group(*parts, *(_text(warning, "yellow") for warning in warnings))


def waterfalls(requests: list[Request], warnings: list[str]) -> Group:
    parts: list[RenderableType] = []
    for request in requests:
        facts = filter(None, [*request.model, request.outcome, duration(request.total)])
        table = _columns("", "start ms", "ms")
        table.add_column(width=30)
        for name, seconds, start, depth in request.spans():
            # Without starts, bars only compare lengths. Among starts, one would mislead.
            placed = request.runs is None or start is not None
            end = (start or 0.0) + max(seconds, request.total / 200)
            bar = Bar(request.total or 1, start or 0.0, end, color="cyan") if placed else ""
            label = _text("  " * depth + name, "dim" if position(name) else "")
            table.add_row(label, milliseconds(start), milliseconds(seconds), bar)
        parts += [_text(request.id, "bold cyan") + _text(f"  {', '.join(facts)}"), table]
    return Group(*parts, *(_text(warning, "yellow") for warning in warnings))


def _table(summary: Summary) -> Table:
    table = _columns("times in ms", *COLUMNS, "share")
    table.add_column(width=_BAR)
    for row in summary.rows:
        worst = row is summary.bottleneck
        # A full bar of the share's width: a track behind it would look like a bar on some themes.
        width = round((row.share or 0) * _BAR)
        bar = ProgressBar(1, 1, width, finished_style="red" if worst else "cyan") if width else ""
        style = "bold" if worst else "dim" if position(row.name) else ""
        table.add_row(_text(row.name), *row.cells(), percent(row.share), bar, style=style)
    if summary.total:
        table.add_section()
        table.add_row(summary.total.name, *summary.total.cells())
    return table


def _slowest(requests: list[Request]) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    table.add_column("slowest requests", overflow="fold")
    table.add_column("took", justify="right", no_wrap=True)
    table.add_column("largest part", overflow="fold")
    for request in requests:
        name = max(request.own, key=request.own.__getitem__, default=None)
        largest = "" if name is None else f"{name}, {duration(request.own[name])}"
        failed = "" if request.outcome in (None, "ok") else f"; {request.outcome}"
        table.add_row(_text(request.id[:200]), duration(request.total), _text(largest + failed))
    return table


def _columns(first: str, *figures: str) -> Table:
    table = Table(box=box.HORIZONTALS, padding=(0, 1, 0, 0), header_style="dim", border_style="dim")
    table.add_column(first, overflow="fold")
    for name in figures:
        table.add_column(name, justify="right", no_wrap=True)
    return table


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def _console() -> Console:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    # A file or a pipe has no edge to wrap at, so a sentence stays on one line.
    return Console(highlight=False, width=None if sys.stdout.isatty() else 200)
