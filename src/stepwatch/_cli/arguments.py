"""The command line's options. Parsing them needs no extra."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import version

from .._report.model.limit import parse_limit, parse_target
from .._report.read.selection import parse_moment


def parse(argv: Sequence[str] | None) -> tuple[argparse.Namespace, list[str]]:
    """Return the options, and for `run`, the arguments that are the server's."""
    parser = _parser()
    given = list(sys.argv[1:] if argv is None else argv)
    # What follows `--` is the server's, even if it looks like an option of ours.
    end = given.index("--") if given[:1] == ["run"] and "--" in given else len(given)
    options, others = parser.parse_known_args(given[:end])
    if options.command == "compare" and not options.after and others and others[0][:1] != "-":
        options.after = others.pop(0)  # argparse gives up on AFTER if an option comes before it.
    if others and options.command != "run":
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    return options, others + given[end:]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="stepwatch", description="Find the step that is slow.")
    parser.add_argument("--version", action="version", version=f"stepwatch {version('stepwatch')}")
    commands = parser.add_subparsers(dest="command", required=True)
    _add_run(commands.add_parser)
    report = commands.add_parser(
        "report",
        help="say why each model is slow, from metrics or logs",
        description="Say why each model is slow, and in which step, from Stepwatch's, KServe's or "
        "TorchServe's metrics or logs.",
    )
    _add_compare(commands.add_parser)
    printed = {"dashboard": "a Grafana dashboard", "rules": "Prometheus recording and alert rules"}
    for name, what in printed.items():
        commands.add_parser(name, help=f"print {what}").add_argument(
            "--native",
            action="store_true",
            help="query native histograms, as PrometheusExporter(native_histograms=True) serves",
        )

    add = report.add_argument
    add(
        "sources",
        nargs="*",
        metavar="SOURCE",
        help="a /metrics URL, a saved scrape, a log or a directory of logs; files may be gzipped; "
        "- or no source reads standard input",
    )
    add("--json", action="store_true", help="print JSON instead of tables")
    add_exclusive = report.add_mutually_exclusive_group().add_argument
    add_exclusive("--html", metavar="FILE", help="also write the report as one self-contained page")
    add_exclusive("--request", metavar="ID", help="show one request's steps, from logs")
    add_exclusive(
        "--watch", action="store_true", help="keep showing the recent traffic at the URLs"
    )
    add(
        "--by",
        metavar="KEY",
        help="split each model's JSON lines by route, worker, method, status, outcome or a label",
    )
    add(
        "--target",
        type=parse_target,
        metavar="LATENCY",
        help="say what rate, and how many replicas, meet a target such as 'p95<200ms'",
    )
    add(
        "--window",
        type=_seconds,
        default=60,
        metavar="SECONDS",
        help="the period that --watch shows (default: 60)",
    )
    _add_shared_options(report, "'p95>200ms', 'errors>1%%' or 'capacity<100/s'")
    return parser


def _add_compare(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    compare = add_parser(
        "compare",
        help="say what has changed between two runs or versions, or at a deploy",
        description="Say whether requests have become slower or faster, by how much, and in which "
        "step, cause or function. Each side is any source that the report reads.",
    )
    compare.set_defaults(request=None, by=None)
    add = compare.add_argument
    add("before", metavar="BEFORE", help="a log, a directory of logs, a saved scrape or a URL")
    add(
        "after",
        nargs="?",
        metavar="AFTER",
        help="without it or --split, compare two versions in BEFORE",
    )
    add(
        "--split",
        type=parse_moment,
        metavar="TIME",
        help="compare the logged requests of one source before and after this time, which is "
        "written as for --since",
    )
    add("--versions", nargs=2, metavar=("OLD", "NEW"), help="the model versions to compare")
    add("--json", action="store_true", help="print JSON instead of tables")
    add("--html", metavar="FILE", help="also write the comparison as one self-contained page")
    _add_shared_options(
        compare, "'p95>+5%%', 'predict.mean>+2ms', 'errors>1%%' or 'capacity<-10%%'"
    )


def _add_shared_options(command: argparse.ArgumentParser, example_limits: str) -> None:
    """Add the options that `report` and `compare` both have."""
    add = command.add_argument
    add(
        "--since",
        type=parse_moment,
        metavar="TIME",
        help="take only logged requests from this time on: an age such as 15m, a time of today "
        "such as 14:30, or a date and time such as 2026-01-05T14:30:00Z",
    )
    add("--until", type=parse_moment, metavar="TIME", help="take only those before this time")
    add(
        "--fail-if",
        action="append",
        default=[],
        type=parse_limit,
        metavar="LIMIT",
        help=f"exit with 3 if the data show that a limit such as {example_limits} is passed; "
        "repeatable",
    )
    add(
        "--timeout",
        type=_seconds,
        default=10,
        metavar="SECONDS",
        help="how long each URL may take (default: 10)",
    )
    add(
        "--token",
        default=os.environ.get("STEPWATCH_METRICS_TOKEN"),
        help="a bearer token for the URLs (default: $STEPWATCH_METRICS_TOKEN)",
    )


def _add_run(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    add = add_parser(
        "run",
        help="serve an app with no edit to it, and say why it was slow when it stops",
        usage="stepwatch run [OPTIONS] APP [uvicorn's arguments]\n"
        "       stepwatch run [OPTIONS] -- COMMAND [its arguments]",
        description="Serve an ASGI app, such as main:app, with request ids, metrics and diagnosis, "
        "and print the report when it stops. Or do so for any command that serves one under "
        "uvicorn, hypercorn or gunicorn, such as: stepwatch run -- python serve.py",
        epilog="With APP, every other argument goes to uvicorn, such as --port 8001, --workers 4, "
        "--reload or --factory.",
        allow_abbrev=False,
    ).add_argument
    add(
        "--step",
        action="append",
        default=[],
        help="time a function or method of the app or of a library, such as main:Model.encode",
    )
    add("--log", metavar="FILE", help="also keep a line of JSON for each request in this file")
    add("--model-name", metavar="NAME", help="the model's name in the metrics and the report")


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) <= 3600:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"give seconds, above 0 and at most 3600, not {text!r}")
