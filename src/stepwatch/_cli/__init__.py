"""The `stepwatch` command. Nothing else in the package imports it."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version
from importlib.util import find_spec

from .text import Refusal, printable


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    options = _parser().parse_args(argv)
    try:
        if options.command != "report":
            from . import monitoring

            print(getattr(monitoring, options.command)().rstrip("\n"))
        elif find_spec("rich"):
            from .report import report

            report(options)
        else:
            raise Refusal("the report needs the cli extra: pip install 'stepwatch[cli]'")
        sys.stdout.flush()
    except Refusal as refusal:
        print(f"stepwatch: {printable(str(refusal))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except OSError as error:
        # Python flushes once more as it exits, and would complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return 141
        print(f"stepwatch: {error}", file=sys.stderr)
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="stepwatch", description="Find the step that is slow.")
    parser.add_argument("--version", action="version", version=f"stepwatch {version('stepwatch')}")
    commands = parser.add_subparsers(dest="command", required=True)
    report = commands.add_parser(
        "report",
        help="name each model's bottleneck, from metrics or logs",
        description="Name each model's bottleneck, from Stepwatch's, KServe's or TorchServe's "
        "metrics or logs.",
    )
    commands.add_parser("dashboard", help="print a Grafana dashboard")
    commands.add_parser("rules", help="print Prometheus recording and alert rules")

    add = report.add_argument
    add(
        "sources",
        nargs="*",
        metavar="SOURCE",
        help="a /metrics URL, a saved scrape or a log, gzipped or not; - or none: standard input",
    )
    add("--json", action="store_true", help="print JSON instead of tables")
    view = report.add_mutually_exclusive_group().add_argument
    view("--html", metavar="FILE", help="also write the report as one self-contained page")
    view("--request", metavar="ID", help="show one request's steps, from logs")
    view("--watch", action="store_true", help="keep showing the recent traffic at the URLs")
    add("--window", type=_seconds, default=60, metavar="SECONDS", help="what is recent (60)")
    add("--timeout", type=_seconds, default=10, metavar="SECONDS", help="for each URL (10)")
    add(
        "--token",
        default=os.environ.get("STEPWATCH_METRICS_TOKEN"),
        help="a bearer token for the URLs ($STEPWATCH_METRICS_TOKEN)",
    )
    return parser


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) <= 3600:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"give seconds, above 0 and at most 3600, not {text!r}")
