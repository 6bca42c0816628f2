"""`stepwatch report`: reads the sources, and writes the output that the options ask for.

The data flows one way. `sources` yields lines, and `reader` hands each to its format's parser.
Logged requests are added up in `statistics`, and samples in `scrape`. Either way the result is a
`Summary` for each model, which `terminal`, `page` or `json_output` shows.
"""

import json
import os
import sys
import time
from argparse import Namespace
from collections import deque
from pathlib import Path
from typing import Any, NoReturn

from .._report.compare import limits
from .._report.errors import CommandError
from .._report.formatting import pluralize
from .._report.model.traffic import Summary
from .._report.read.reader import Reader
from .._report.read.scrape import Scrape
from .._report.read.scrape_traffic import summarize_scrape
from .._report.read.selection import Selection
from .._report.read.sources import display_name, file_lines, files_of, is_url, url_lines
from .._report.views import page, terminal
from .._report.views import report_json as json_output
from .._report.views.compare_json import check_json
from .._report.views.compare_terminal import check_lines

_RUN = "To measure an app with no edit to it, serve it with `stepwatch run main:app`."


def report(options: Namespace) -> int:
    """Run the command and return its status. Raises CommandError if it has nothing to show."""
    if not options.sources and sys.stdin.isatty():
        raise CommandError(f"name a /metrics URL, a saved scrape or a log, or pipe one in. {_RUN}")
    check_page_name(options.html)
    if options.fail_if and (options.watch or options.request is not None):
        raise CommandError("--fail-if does not go with --watch or --request.")
    sources = options.sources or ["-"]
    if options.watch:
        _watch(sources, options)
    reader, warnings = read_sources(sources, options, keep_history=bool(options.fail_if))
    summaries = reader.summaries()
    if not summaries and not reader.found_requests():
        raise CommandError(" ".join([explain_empty_report(reader, sources), *warnings]))
    if options.request is not None:
        _show_requests(reader, warnings, options)
        return 0
    checks = limits.check_summaries(options.fail_if, summaries)
    if options.html:
        write_page(options.html, page.render(summaries, warnings))
    if options.json:
        models = list(map(json_output.model_json, summaries))
        results = {"limits": list(map(check_json, checks))} if checks else {}
        _print_json(reader, warnings, models=models, **results)
    else:
        terminal.show(terminal.tables(summaries, warnings))
        if checks:
            terminal.show(check_lines(checks))
    return limits.exit_status(checks)


def check_page_name(path: str | None) -> None:
    # Otherwise `--html *.log` would overwrite the first log.
    if path is not None and not path.lower().endswith((".html", ".htm")):
        raise CommandError(f"--html writes a file, whose name must end in .html, not {path}.")


def write_page(path: str, html: str) -> None:
    try:
        Path(path).write_text(html, "utf-8")
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}.") from None


def _show_requests(reader: Reader, warnings: list[str], options: Namespace) -> None:
    requests = reader.found_requests()
    if not requests:
        raise CommandError(f"no request has the id {options.request}. Only logs hold ids.")
    if options.json:
        _print_json(reader, warnings, requests=list(map(json_output.request_json, requests)))
    else:
        terminal.show(terminal.waterfalls(requests, warnings))


def read_sources(
    sources: list[str], options: Namespace, *, keep_history: bool = False
) -> tuple[Reader, list[str]]:
    """Read each file or URL once, however often it is named. Return the result, and warnings."""
    wants_times = keep_history or bool(options.html)
    selection = Selection(options.by, options.since, options.until, for_timeline=wants_times)
    reader = Reader(options.request, selection=selection, keep_history=keep_history)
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
                reader.read(name, url_lines(location, options.token, options.timeout))
            else:
                with terminal.progress(name) as progress:
                    reader.read(name, file_lines(location, warnings, progress))
        was_read = len(already_read) > read_before
        if len(sources) > 1 and was_read and reader.recognized_count == recognized_before:
            warnings.append(f"{display_name(source)} holds no requests.")
    if reader.recognized_count:
        warnings += selection.check(has_scrape=bool(reader.scrape.series))
    return reader, warnings + reader.warnings()


def explain_empty_report(reader: Reader, sources: list[str]) -> str:
    """Say why there is nothing to show, and what to do next."""
    names = ", ".join(map(display_name, sources))
    if not reader.line_count:
        return f"nothing to read in {names}: empty. If a server writes it, send a request. {_RUN}"
    if reader.recognized_count == reader.unreadable_count > 0:
        return f"no request could be read from {names}."  # The warnings say why.
    if reader.recognized_count:
        return (
            f"no finished inference request in {names}. Send the server some requests other than "
            f"health checks, and try again. {_RUN}"
        )
    return (
        f"no known format in the {pluralize(reader.line_count, 'line')} of {names}. Expected "
        "Stepwatch's, KServe's or TorchServe's metrics or log lines, in UTF-8, one record a line. "
        f"An app with Stepwatch serves /metrics, and writes such a log if given log_file=. {_RUN}"
    )


def _print_json(reader: Reader, warnings: list[str], **content: Any) -> None:
    document = {
        "stepwatch_report": json_output.VERSION,
        **content,
        "lines": {
            "read": reader.line_count,
            "skipped": reader.skipped_count,
            "unreadable": reader.unreadable_count,
        },
        "warnings": warnings,
    }
    json.dump(document, sys.stdout, indent=2)
    print()


def _watch(urls: list[str], options: Namespace) -> NoReturn:
    """Scrape the URLs until interrupted, and show what was added within the window."""
    if options.json or not all(map(is_url, urls)):
        raise CommandError("--watch takes only /metrics URLs, and no --json.")
    reader, _ = read_sources(urls, options)
    if not reader.recognized_count:
        raise CommandError(explain_empty_report(reader, urls))
    history = deque([(time.monotonic(), reader.scrape)])
    with terminal.live() as update:
        update(terminal.tables(summarize_scrape(reader.scrape), [], "Since the server started:"))
        while True:
            time.sleep(max(options.window / 30, 0.5))
            try:
                reader, warnings = read_sources(urls, options)
                summaries, heading = _summarize_window(history, reader.scrape, options.window)
            except CommandError as error:  # The server may only be restarting.
                summaries, warnings, heading = [], [str(error)], "Trying again."
            update(terminal.tables(summaries, warnings, heading))


def _summarize_window(
    history: deque[tuple[float, Scrape]], scrape: Scrape, window: float
) -> tuple[list[Summary], str]:
    """Add a scrape to `history`. Return the summaries of the last `window` seconds, and a title."""
    now = time.monotonic()
    if scrape.restarted_since(history[-1][1]):
        history.clear()
        history.append((now, scrape))
        return [], "The counts went down: the server restarted, or another worker answered."
    history.append((now, scrape))
    while len(history) > 2 and history[0][0] < now - window:
        history.popleft()
    oldest_time, oldest = history[0]
    summaries = summarize_scrape(scrape.minus(oldest))
    period = f"last {now - oldest_time:.0f} s"
    return summaries, f"The {period}:" if summaries else f"No requests in the {period}."
