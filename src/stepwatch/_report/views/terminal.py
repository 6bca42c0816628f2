"""Draws a document in a terminal.

All its text goes through `_text`, so that it is never taken for markup or escape codes.
"""

import io
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import compress

from rich import box
from rich.bar import Bar
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from ..formatting import printable
from ..read.sources import ProgressCallback
from .document import (
    Cell,
    Document,
    Figure,
    Link,
    Paragraph,
    Section,
    ShareBar,
    SpanBar,
    TableRow,
    TextTable,
)

_TONES = {
    "strong": "bold",
    "muted": "dim",
    "alarm": "bold red",
    "bad": "red",
    "good": "green",
    "caution": "yellow",
}
_ROLES = {"verdict": "bold", "note": "dim"}
_MIN_SPAN = 0.005  # Anything shorter would not show.


def show(document: Document) -> None:
    """Print a document to standard output."""
    console = _console()
    # Rich would exit by itself on a closed pipe. With `print`, the error reaches `main`.
    with console.capture() as captured:
        console.print(draw(document))
    print("\n".join(line.rstrip(" ") for line in captured.get().splitlines()), flush=True)


@contextmanager
def live() -> Iterator[Callable[[Document], None]]:
    """Yield a function that redraws a document in a terminal, and prints it again elsewhere."""
    console = _console()
    if not console.is_interactive:
        yield show
        return
    with Live(console=console, auto_refresh=False) as screen:
        yield lambda document: screen.update(draw(document), refresh=True)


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


def draw(document: Document) -> Group:
    """Return the blocks, and then the warnings and the limits, next to the shell's prompt."""
    lines = [line for block in document.blocks for line in _block(block)]
    lines += [_text(warning, "yellow") for warning in document.warnings]
    if document.limits and lines[-1] != "":
        lines.append("")
    return Group(*lines, *map(_paragraph, document.limits))


def _block(block: Section | Paragraph | TextTable | Figure) -> list[RenderableType]:
    if isinstance(block, Paragraph):
        return [_paragraph(block)]
    if isinstance(block, TextTable):
        return [_table(block)]
    if isinstance(block, Figure):
        return ["", _table(block.instead)] if block.instead else []
    heading = _text(block.title, "bold cyan") + _text(f"  {block.subtitle}")
    lines = [line for each in block.blocks for line in _block(each)]
    return [heading, *lines, ""] if block.title or block.subtitle else [*lines, ""]


def _paragraph(paragraph: Paragraph) -> Text:
    styles = _ROLES.get(paragraph.role, ""), _TONES.get(paragraph.tone, "")
    return _text(paragraph.text, " ".join(styles).strip())


def _table(content: TextTable) -> Table:
    if content.has_rules:
        table = Table(box=box.HORIZONTALS, padding=(0, 1, 0, 0), border_style="dim")
    else:
        table = Table(box=None, pad_edge=False)
    table.header_style = "dim"
    is_shown = [column.kind != "chart" or column.characters for column in content.columns]
    for column in compress(content.columns, is_shown):
        table.add_column(
            _text(column.title),
            justify="right" if column.kind == "number" else "left",
            no_wrap=column.kind in ("number", "id"),
            overflow="fold" if column.kind in ("text", "id") else "ellipsis",
            width=column.characters,
        )
    for group in content.groups:
        table.add_section()
        for row in group:
            cells = compress(zip(row.cells, content.columns, strict=False), is_shown)
            drawn = (_cell(cell, row, column.characters or 0) for cell, column in cells)
            table.add_row(*drawn, style=_TONES.get(row.tone))
    return table


def _cell(cell: Cell, row: TableRow, characters: int) -> RenderableType:
    if isinstance(cell, ShareBar) and (width := round(cell.share * characters)):
        # Draw a complete bar that is as wide as the share. The empty track of a partial bar would
        # look like a bar in some color themes.
        return ProgressBar(1, 1, width, finished_style="red" if row.tone == "strong" else "cyan")
    if isinstance(cell, SpanBar):
        start = cell.start or 0.0
        return Bar(1.0, start, start + max(cell.length, _MIN_SPAN), color="cyan")
    if isinstance(cell, Link):
        return _text(cell.text, "cyan")
    return _text(cell) if isinstance(cell, str) else ""


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def _console() -> Console:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    # In a file or a pipe, use a width at which a sentence stays on one line.
    return Console(highlight=False, width=None if sys.stdout.isatty() else 200)
