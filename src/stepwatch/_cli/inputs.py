"""Reads the sources that `report` and `compare` are given."""

import os
from argparse import Namespace
from collections.abc import Callable, Iterable
from functools import partial

from .._report.errors import CommandError
from .._report.formatting import pluralize
from .._report.read.reader import LineReader
from .._report.read.selection import Selection
from .._report.read.sources import display_name, file_lines, files_of, is_url, url_lines
from .._report.read.torchserve import FRONTEND_FILE
from .._report.views import terminal

HOW_TO_MEASURE = "To measure an app with no edit to it, serve it with `stepwatch run main:app`."


def read_sources(
    sources: list[str], options: Namespace, reader: LineReader | None = None
) -> tuple[LineReader, list[str]]:
    """Return a reader that has read the sources, and warnings."""
    reader = reader or selecting_reader(options)
    fetch = partial(url_lines, token=options.token, timeout=options.timeout)
    return reader, read_each(sources, reader, fetch) + check_reading(reader)


def selecting_reader(options: Namespace) -> LineReader:
    return LineReader(options.request, Selection(options.by, options.since, options.until))


def read_each(
    sources: list[str], reader: LineReader, fetch: Callable[[str], Iterable[str | None]]
) -> list[str]:
    """Read each file or URL once, however often it is named. Return warnings."""
    warnings: list[str] = []
    already_read: set[str] = set()
    for source in sources:
        recognized_before, read_before = reader.recognized_count, len(already_read)
        for location in files_of(source):
            identity = location if is_url(location) else os.path.realpath(location)
            if identity in already_read:
                continue
            already_read.add(identity)
            name = display_name(location)
            if is_url(location):
                reader.read(name, fetch(location))
            else:
                with terminal.progress(name) as progress:
                    reader.read(name, file_lines(location, warnings, progress))
        was_read = len(already_read) > read_before
        if len(sources) > 1 and was_read and reader.recognized_count == recognized_before:
            warnings.append(f"{display_name(source)} holds no requests.")
    return warnings


def check_reading(reader: LineReader) -> list[str]:
    """Raise CommandError if the options do not fit what was read. Else return warnings."""
    if not reader.recognized_count:
        return reader.warnings()
    return reader.selection.check(has_scrape=bool(reader.scrape.series)) + reader.warnings()


def nothing_to_show(reader: LineReader, sources: list[str], warnings: list[str]) -> CommandError:
    return CommandError(" ".join([_why_empty(reader, sources), *warnings]))


def _why_empty(reader: LineReader, sources: list[str]) -> str:
    """Say why there is nothing to show, and what to do next."""
    names = ", ".join(map(display_name, sources))
    if not reader.line_count and any(
        os.path.basename(path) == FRONTEND_FILE for source in sources for path in files_of(source)
    ):
        return (
            f"nothing to read in {names}: empty. With metrics_mode=prometheus the metrics are not "
            "logged, so give their URL, by default http://127.0.0.1:8082/metrics. In another mode, "
            "send a request."
        )
    if not reader.line_count:
        return (
            f"nothing to read in {names}: empty. If a server writes it, send a request. "
            + HOW_TO_MEASURE
        )
    if reader.recognized_count == reader.unreadable_count > 0:
        return f"no request could be read from {names}."  # The warnings say why.
    if reader.recognized_count:
        return (
            f"no finished inference request in {names}. Send the server some requests other than "
            f"health checks, and try again. {HOW_TO_MEASURE}"
        )
    return (
        f"no known format in the {pluralize(reader.line_count, 'line')} of {names}. Expected "
        "Stepwatch's, KServe's or TorchServe's metrics or log lines, in UTF-8, one record a line. "
        f"An app with Stepwatch serves /metrics, and writes such a log if given log_file=. "
        f"{HOW_TO_MEASURE}"
    )
