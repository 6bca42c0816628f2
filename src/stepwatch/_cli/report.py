"""`stepwatch report`: reads the sources, and writes the output that the options ask for."""

import sys
from argparse import Namespace
from typing import Any

from .._report.compare.limits import check_traffic
from .._report.errors import CommandError
from .._report.read.reader import LineReader
from .._report.views import report_json, terminal
from .._report.views.open_requests import open_json
from .._report.views.report import report_document
from .._report.views.requests import requests_document
from .._report.wording.terms import HOW_TO_DIAGNOSE
from .inputs import HOW_TO_MEASURE, nothing_to_show
from .live import read_live
from .outputs import check_page_name, exit_status, print_json, write_page
from .watch import watch


def report(options: Namespace) -> int:
    """Run the command and return its status. Raises CommandError if it has nothing to show."""
    if not options.sources and sys.stdin.isatty():
        raise CommandError(
            f"name a /metrics URL, a saved scrape or a log, or pipe one in. {HOW_TO_MEASURE}"
        )
    check_page_name(options.html)
    if options.fail_if and (options.watch or options.request is not None):
        raise CommandError("--fail-if does not go with --watch or --request.")
    sources = options.sources or ["-"]
    if options.watch:
        watch(sources, options)
    reading = read_live(sources, options)
    reader, warnings = reading.reader, reading.warnings
    models, now = reading.examine(reader.traffic(), options.target)
    if not (models or reader.found_requests() or now.count or now.alarm):
        raise nothing_to_show(reader, sources, warnings)
    if options.request is not None:
        _show_requests(reader, warnings, options)
        return 0

    traffic = [each.traffic for each in models]
    checks = check_traffic(options.fail_if, traffic)
    if options.target and not any(each.capacity for each in models):
        warnings.append(f"--target needs what diagnosis measures, so {HOW_TO_DIAGNOSE}.")
    if options.html or not options.json:
        document = report_document(models, warnings, checks, now)
    if options.html:
        write_page(options.html, document)
    if options.json:
        limits = {"limits": list(map(report_json.check_json, checks))} if checks else {}
        sections = [
            report_json.model_json(each)
            | {"open": open_json(now.of_section(each.traffic, traffic))}
            for each in models
        ]
        _print_json(reader, warnings, open=open_json(now), models=sections, **limits)
    else:
        terminal.show(document)
    return exit_status(checks)


def _show_requests(reader: LineReader, warnings: list[str], options: Namespace) -> None:
    requests = reader.found_requests()
    if not requests:
        raise CommandError(f"no request has the id {options.request}. Only logs hold every id.")
    if options.json:
        _print_json(reader, warnings, requests=list(map(report_json.request_json, requests)))
    else:
        terminal.show(requests_document(requests, warnings))


def _print_json(reader: LineReader, warnings: list[str], **content: Any) -> None:
    lines = {
        "read": reader.line_count,
        "skipped": reader.skipped_count,
        "unreadable": reader.unreadable_count,
    }
    version = report_json.VERSION
    print_json({"stepwatch_report": version, **content, "lines": lines, "warnings": warnings})
