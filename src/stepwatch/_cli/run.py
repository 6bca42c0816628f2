"""`stepwatch run`: runs a server with its app instrumented, and prints the report when it stops.

`_auto/startup/sitecustomize.py` does the instrumenting. An app's name stands for uvicorn's command.
"""

import errno
import os
import shutil
import signal
import socket
import sys
import tempfile
import time
from argparse import Namespace
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import click
import uvicorn

from .._auto import channel
from .._auto.names import SetUpError, step_names
from .._auto.settings import variable, writable_log
from .._report.errors import CommandError
from .._report.findings import examine
from .._report.formatting import printable
from .._report.read.reader import LineReader
from .._report.views import terminal
from .._report.views.report import report_document
from .inbox import Inbox
from .server import ServerProcess

# How long workers get to stop if they outlive the command. It is gunicorn's default too.
_GRACE_SECONDS = 30


def run(options: Namespace, arguments: list[str]) -> None:
    """Run the command. `arguments` are uvicorn's with the app's name, or `--` and a command."""
    if os.name != "posix":
        raise CommandError("run needs Linux or macOS. Here, serve stepwatch.auto:app instead.")
    options.step = ",".join(options.step) or variable("STEPS") or ""
    options.log = options.log or variable("LOG")
    variables = _variables(options)
    command, app = (arguments[1:], None) if _is_a_command(arguments) else _uvicorn(arguments)
    server, reader = ServerProcess(), LineReader()
    # Signals are ours until the report is out, so that one Ctrl-C too many does not lose it.
    with server.taking_signals(), tempfile.TemporaryDirectory(prefix="stepwatch-run-") as directory:
        pipe = Path(directory, "pipe")
        with (
            closing(Inbox(pipe, partial(reader.read, "the log"))) as inbox,
            server.running(command, channel.environment(pipe, variables, app), pipe.parent),
        ):
            status = _follow(server, inbox)
        if status and not status.loaded:
            print(status.details, end="", file=sys.stderr)
            raise CommandError(status.message)
        has_report = _report(reader, options)
    if server.process.returncode and not server.stop_signals:
        raise CommandError(f"the server failed, with exit status {server.process.returncode}.")
    if not (status or app):
        raise CommandError(
            f"{command[0]} served no ASGI app that could be measured. That takes uvicorn, "
            "hypercorn or gunicorn's ASGI worker, in a Python that has Stepwatch and reads "
            "PYTHONPATH. For another server, serve stepwatch.auto:app."
        )
    if not has_report:
        _say("No request finished, so there is no report. Health checks and docs do not count.")


def _variables(options: Namespace) -> dict[str, str]:
    """Check our options, and name each as the STEPWATCH_ variable that it takes the place of."""
    try:
        step_names(options.step)
        log = str(writable_log(options.log)) if options.log else ""
    except SetUpError as error:
        raise CommandError(str(error)) from None
    if options.log and os.path.isfile(options.log) and os.path.getsize(options.log):
        _say(f"{options.log} is not empty. This run is added to it, and is reported alone.")
    model_name = options.model_name or ""
    return {"DIAGNOSE": "1", "STEPS": options.step, "LOG": log, "MODEL_NAME": model_name}


def _is_a_command(arguments: list[str]) -> bool:
    """Tell `-- python serve.py` from `-- main:app --port 80`, which are uvicorn's arguments."""
    if len(arguments) < 2 or arguments[0] != "--":
        return False
    first = arguments[1]
    is_uvicorns = first.startswith("-") or ":" in first or os.path.isfile(f"{first}.py")
    return bool(shutil.which(first)) or not (is_uvicorns or first.endswith(".py"))


def _uvicorn(arguments: list[str]) -> tuple[list[str], str]:
    """Return uvicorn's command, and the app's name in it."""
    arguments = [each for each in arguments if each != "--"]
    settings = _uvicorn_settings(arguments)
    _check_port(settings)
    factory = ["--factory"] if settings["app"].endswith("()") else []
    # With -P, the current directory is on the path just as it is for the `uvicorn` script.
    return [sys.executable, "-P", "-m", "uvicorn", *arguments, *factory], settings["app"]


def _follow(server: ServerProcess, inbox: Inbox) -> channel.Status | None:
    """Wait until the command and its workers have stopped, and return the first status.

    The later ones decide nothing, so that a bad edit under `--reload` does not end the run.
    """
    first, deadline = None, None
    while inbox.has_writers and (deadline is None or time.monotonic() < deadline):
        if deadline is None and server.process.poll() is not None:
            deadline = time.monotonic() + _GRACE_SECONDS
            if inbox.has_other_writers():  # As when a shell is stopped, and passes no signal on.
                server.signal_all(signal.SIGTERM)
        for status in inbox.receive():
            if first is None:
                first = status
                _announce(server, status)
            elif first.loaded and not status.loaded:
                print(status.details, end="", file=sys.stderr)
                _say(status.message)
    return first


def _announce(server: ServerProcess, status: channel.Status) -> None:
    if status.loaded:
        _say(status.message)
        _say("Send it some requests, and then press Ctrl-C to see where their time went.")
    else:
        server.signal_all(signal.SIGTERM)


def _report(reader: LineReader, options: Namespace) -> bool:
    """Print the report, and tell whether there was any."""
    if not (traffic := reader.traffic()):
        return False
    print()
    terminal.show(report_document(list(map(examine, traffic)), reader.warnings()))
    timed = {each.part for section in traffic for each in section.parts}
    for name in step_names(options.step).values():
        if name not in timed:
            _say(
                f"No request has the step {name}. If the app stored it during its import, as in "
                "Depends, name a function that calls it. If it runs on a thread that the app "
                "started itself, its times are in the metrics only."
            )
    if not options.step:
        _say("To time a function or method by itself, name it, as in --step main:Model.encode")
    if options.log and os.path.isfile(options.log):
        _say(f"For a page with a flame graph: stepwatch report {options.log} --html report.html")
    else:
        _say("To keep the requests, for a page or a comparison, add --log requests.jsonl")
    return True


def _uvicorn_settings(arguments: list[str]) -> dict[str, Any]:
    """Have uvicorn's own parser check its arguments, and find the app's name among them."""
    try:
        return uvicorn.main.make_context("uvicorn", list(arguments)).params
    except click.MissingParameter:
        raise CommandError(
            "name the app to serve, as in `stepwatch run main:app`, or a command, as in "
            "`stepwatch run -- python serve.py`."
        ) from None
    except click.ClickException as error:
        message = error.format_message().rstrip(".")
        hint = "" if isinstance(error, click.BadParameter) else " A command needs -- before it."
        raise CommandError(f"{message}.{hint} See stepwatch run --help.") from None
    except click.exceptions.Exit as error:  # It has printed its version.
        raise SystemExit(error.exit_code) from None


def _check_port(settings: dict[str, Any]) -> None:
    """Fail at once. uvicorn would first load the app, whose model may take minutes."""
    if settings["uds"] or settings["fd"] is not None:
        return
    host, port = settings["host"], settings["port"]
    if not 0 <= port <= 65535:
        raise CommandError(f"--port must be from 0 to 65535, not {port}.")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        if error.errno == errno.EADDRINUSE:  # uvicorn explains any other error.
            raise CommandError(
                f"port {port} is in use. Stop the server there, or add --port {port + 1}"
            ) from None


def _say(message: str) -> None:
    print(f"stepwatch: {printable(message)}", file=sys.stderr, flush=True)
