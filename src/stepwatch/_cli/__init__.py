"""The `stepwatch` command. Nothing else in the package imports it."""

import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from importlib.util import find_spec

from .._report.errors import CommandError
from .._report.formatting import printable
from .arguments import parse


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    options, others = parse(argv)
    try:
        status = _run_command(options, others)
        sys.stdout.flush()
    except CommandError as error:
        print(f"stepwatch: {printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130  # As a shell reports SIGINT.
    except OSError as error:
        # Standard output is closed or full. Python flushes it again at exit, which would print a
        # second error, so send what is left to /dev/null.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return 141  # As a shell reports SIGPIPE.
        print(f"stepwatch: {error}", file=sys.stderr)
        return 1
    return status


def _run_command(options: Namespace, server_arguments: list[str]) -> int:
    """Each command is imported only here, so that the others need none of its packages."""
    if options.command in ("dashboard", "rules"):
        from .. import _monitoring

        print(getattr(_monitoring, options.command)(native=options.native).rstrip("\n"))
        return 0
    if options.command == "run":
        _require_extra("run", "rich", "numpy", "click", "uvicorn")
        from .run import run

        run(options, server_arguments)
        return 0
    _require_extra("the report", "rich", "numpy", "jinja2")
    from .compare import compare
    from .report import report

    return (report if options.command == "report" else compare)(options)


def _require_extra(what: str, *packages: str) -> None:
    if not all(map(find_spec, packages)):
        raise CommandError(
            f'{what} needs the cli extra. In a clone of Stepwatch, run: pip install ".[cli]"'
        )
