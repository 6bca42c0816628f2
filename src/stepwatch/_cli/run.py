"""`stepwatch run`: serves an app under uvicorn, and prints the report when that stops."""

import errno
import os
import signal
import socket
import subprocess
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import click
import uvicorn

from .._auto import channel
from .._report.errors import CommandError
from .._report.findings import examine
from .._report.formatting import printable
from .._report.read.reader import LineReader
from .._report.read.sources import file_lines
from .._report.views import terminal
from .._report.views.report import report_document

MAX_LOG_BYTES = 16 * 2**20
_POLL_SECONDS = 0.1


def run(options: Namespace, uvicorn_arguments: list[str]) -> None:
    """Run the command. `uvicorn_arguments` include the app's name."""
    if os.name != "posix":
        raise CommandError("run needs Linux or macOS. Here, serve stepwatch.auto:app instead.")
    arguments = [each for each in uvicorn_arguments if each != "--"]
    settings = _uvicorn_settings(arguments)
    _check_port(settings)
    variables = {
        "STEPWATCH_APP": settings["app"].removesuffix("()") + "()" * settings["factory"],
        "STEPWATCH_DIAGNOSE": "1",
        "STEPWATCH_STEPS": ",".join(options.step),
        "STEPWATCH_LOG": options.log,
        "STEPWATCH_MODEL_NAME": options.model_name,
    }
    if options.log and os.path.isfile(options.log) and os.path.getsize(options.log):
        _say(f"{options.log} is not empty. This run is added to it, and is reported alone.")
    server = _UvicornProcess()
    # Signals are ours until the report is out, so that one Ctrl-C too many does not lose it.
    with server.taking_signals():
        with tempfile.TemporaryDirectory(prefix="stepwatch-run-") as directory:
            log = _TemporaryLog(Path(directory, channel.LOG))
            given = {key: value for key, value in variables.items() if value}
            with server.running(arguments, given | {channel.VARIABLE: directory}):
                status = _follow(server, Path(directory), log)
            log.read_the_rest()
        if status and not status.loaded:
            print(status.details, end="", file=sys.stderr)
            raise CommandError(status.message)
        failed = not server.stop_signals and server.process.returncode != 0
        if not _report(log.reader, options) and not failed:
            _say("No request finished, so there is no report. Health checks and docs do not count.")
    if failed:
        raise CommandError(f"the server failed, with exit status {server.process.returncode}.")


def _report(reader: LineReader, options: Namespace) -> bool:
    """Print the report, and tell whether there was any."""
    if not (traffic := reader.traffic()):
        return False
    print()
    terminal.show(report_document(list(map(examine, traffic)), reader.warnings()))
    if not options.step:
        _say("To time a function or method by itself, name it, as in --step main:Model.encode")
    if options.log:
        _say(f"For a page with a flame graph: stepwatch report {options.log} --html report.html")
    else:
        _say("To keep the requests, for a page or a comparison, add --log requests.jsonl")
    return True


def _uvicorn_settings(arguments: list[str]) -> dict[str, Any]:
    """Have uvicorn's own parser check its arguments, and find the app's name among them."""
    try:
        return uvicorn.main.make_context("uvicorn", list(arguments)).params
    except click.MissingParameter:
        raise CommandError("name the app to serve, as in: stepwatch run main:app") from None
    except click.ClickException as error:
        raise CommandError(
            f"{error.format_message().rstrip('.')}. See stepwatch run --help."
        ) from None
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


class _UvicornProcess:
    """uvicorn's process. It has a session of its own, so that it gets each Ctrl-C once, from us."""

    process: subprocess.Popen[bytes]
    stop_signals = 0
    _is_running = False

    @contextmanager
    def running(self, arguments: list[str], variables: dict[str, str]) -> Iterator[None]:
        their_end, our_end = os.pipe()
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.server", str(their_end), *arguments],
            env=os.environ | variables,
            pass_fds=[their_end],
            start_new_session=True,
        )
        os.close(their_end)
        self._is_running = True
        try:
            yield
        finally:
            self.process.terminate()
            self.process.wait()
            self._is_running = False
            os.close(our_end)

    @contextmanager
    def taking_signals(self) -> Iterator[None]:
        numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGQUIT]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
            numbers.append(signal.SIGHUP)
        handlers = {number: signal.signal(number, self._stop) for number in numbers}
        try:
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def _stop(self, number: int, frame: object) -> None:
        """Stop it gracefully at first. uvicorn hurries at a second Ctrl-C, and a third kills it."""
        if not self._is_running:
            return
        self.stop_signals += 1
        with suppress(OSError):  # It has just ended.
            if self.stop_signals >= 3:
                os.killpg(self.process.pid, signal.SIGKILL)
            elif number == signal.SIGINT:
                os.killpg(self.process.pid, number)  # As a terminal does.
            else:
                self.process.terminate()


def _follow(
    server: _UvicornProcess, directory: Path, log: "_TemporaryLog"
) -> channel.Status | None:
    """Wait until the server has stopped, or has failed to load the app."""
    status, is_running = None, True
    while is_running and (status is None or status.loaded):
        with suppress(subprocess.TimeoutExpired):
            server.process.wait(_POLL_SECONDS)
            is_running = False
        if not status and (status := channel.receive(directory)) and status.loaded and is_running:
            _say(status.message)
            _say("Send it some requests, and then press Ctrl-C to see where their time went.")
        log.keep_small()
    return status


class _TemporaryLog:
    """The workers' log. Old pieces are added up and then deleted, so that it stays small."""

    def __init__(self, path: Path) -> None:
        self.reader = LineReader()
        self._current, self._previous = path, path.with_suffix(".previous")

    def keep_small(self) -> None:
        with suppress(FileNotFoundError):
            if self._current.stat().st_size > MAX_LOG_BYTES:
                # A worker may be about to write to the piece that is renamed, so it is read later.
                self._read(self._previous)
                self._current.rename(self._previous)

    def read_the_rest(self) -> None:
        self._read(self._previous)
        self._read(self._current)

    def _read(self, piece: Path) -> None:
        if piece.exists():
            self.reader.read("the log", file_lines(str(piece), [], lambda lines, done: None))
            piece.unlink()


def _say(message: str) -> None:
    print(f"stepwatch: {printable(message)}", file=sys.stderr, flush=True)
