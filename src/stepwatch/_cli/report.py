"""`stepwatch report`: read the sources, and choose the output."""

import json
import os
import sys
import time
from argparse import Namespace
from collections import deque
from pathlib import Path
from typing import Any

from . import page, terminal
from .reader import Reader
from .scrape import Scrape
from .sources import file_lines, is_url, url_lines
from .summary import Summary, request_json
from .text import Refusal, counted

_JSON_VERSION = 1


def report(options: Namespace) -> None:
    if not options.sources and sys.stdin.isatty():
        raise Refusal("name a /metrics URL, a saved scrape or a log, or pipe one in.")
    # A shell's glob after --html would otherwise overwrite the first log.
    if options.html is not None and not options.html.lower().endswith((".html", ".htm")):
        raise Refusal(f"--html writes a file, whose name must end in .html, not {options.html}.")
    given = options.sources or ["-"]
    sources = list({s if is_url(s) else os.path.realpath(s): s for s in given}.values())
    if options.watch:
        return _watch(sources, options)
    reader, warnings = _read(sources, options)
    summaries = reader.summaries()
    if not summaries:
        raise Refusal(" ".join([_why_nothing(reader, ", ".join(map(_name, sources))), *warnings]))
    if options.request is not None:
        requests = reader.found()
        if not requests:
            raise Refusal(f"no request has the id {options.request}. Only logs hold ids.")
        if options.json:
            return _print_json(reader, warnings, requests=list(map(request_json, requests)))
        return terminal.show(terminal.waterfalls(requests, warnings))
    if options.html:
        try:
            Path(options.html).write_text(page.render(summaries, warnings), "utf-8")
        except OSError as error:
            raise Refusal(f"cannot write {options.html}: {error.strerror}.") from None
    if options.json:
        return _print_json(reader, warnings, models=[each.json() for each in summaries])
    return terminal.show(terminal.tables(summaries, warnings))


def _read(sources: list[str], options: Namespace) -> tuple[Reader, list[str]]:
    reader = Reader(options.request)
    warnings: list[str] = []
    for source in sources:
        name, useful = _name(source), reader.lines - reader.skipped
        if is_url(source):
            reader.read(name, url_lines(source, options.token, options.timeout))
        else:
            with terminal.progress(name) as progress:
                reader.read(name, file_lines(source, warnings, progress))
        if len(sources) > 1 and reader.lines - reader.skipped == useful:
            warnings.append(f"{name} holds no requests.")
    if reader.unreadable:
        lines = counted(reader.unreadable, "line")
        warnings.append(f"{lines} could not be read, first {reader.first_unreadable}.")
    return reader, warnings


def _name(source: str) -> str:
    return "standard input" if source == "-" else source


def _why_nothing(reader: Reader, names: str) -> str:
    if not reader.lines:
        return f"nothing to read in {names}: empty."
    if reader.lines > reader.skipped:
        return f"no finished inference request in {names}."
    return (
        f"no known format in the {counted(reader.lines, 'line')} of {names}. Expected Stepwatch's, "
        "KServe's or TorchServe's metrics or log lines, in UTF-8, one record a line."
    )


def _print_json(reader: Reader, warnings: list[str], **body: Any) -> None:
    lines = {"read": reader.lines, "skipped": reader.skipped, "unreadable": reader.unreadable}
    document = {"stepwatch_report": _JSON_VERSION, **body, "lines": lines, "warnings": warnings}
    print(json.dumps(document, indent=2))


def _watch(urls: list[str], options: Namespace) -> None:
    if options.json or not all(map(is_url, urls)):
        raise Refusal("--watch takes only /metrics URLs, and no --json.")
    reader = _read(urls, options)[0]
    if reader.lines == reader.skipped:
        raise Refusal(_why_nothing(reader, ", ".join(urls)))
    history = deque([(time.monotonic(), reader.scrape)])
    with terminal.live() as update:
        update(terminal.tables(reader.scrape.summaries(), [], "Since the server started:"))
        while True:
            time.sleep(options.window / 30 if options.window > 15 else 0.5)
            try:
                reader, warnings = _read(urls, options)
                summaries, heading = _recent(history, reader.scrape, options.window)
            except Refusal as refusal:  # A server that restarts will be back.
                summaries, warnings, heading = [], [str(refusal)], "Trying again."
            update(terminal.tables(summaries, warnings, heading))


def _recent(
    history: deque[tuple[float, Scrape]], scrape: Scrape, window: float
) -> tuple[list[Summary], str]:
    now = time.monotonic()
    if scrape.since(history[-1][1]) is None:
        history.clear()
    history.append((now, scrape))
    while len(history) > 2 and history[0][0] < now - window:
        history.popleft()
    then, earlier = history[0]
    if earlier is scrape:
        return [], "The counts went down: the server restarted, or another worker answered."
    summaries = (scrape.since(earlier) or scrape).summaries()
    span = f"last {now - then:.0f} s"
    return summaries, f"The {span}:" if summaries else f"No requests in the {span}."
