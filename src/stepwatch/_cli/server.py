"""The server's processes, as `stepwatch run` starts, signals and stops them."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .._report.errors import CommandError

# If we are killed, this process sees the end of its input, and leaves no server or pipe behind.
# A thread in the server could do that too, but an app that forks or patches threads would notice.
_WATCHDOG = """
import os, shutil, signal, sys
sys.stdin.read()
shutil.rmtree(sys.argv[2], ignore_errors=True)
os.killpg(int(sys.argv[1]), signal.SIGTERM)
"""

# Servers reload, reopen their logs and change their number of workers at these. They are names
# because Windows, where the other commands work, has no such signals.
_PASSED_ON = "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGTTIN", "SIGTTOU", "SIGWINCH"


class ServerProcess:
    """The command that serves. It has a session of its own, so it gets each Ctrl-C once."""

    process: subprocess.Popen[bytes]
    stop_signals = 0
    _is_running = False

    @contextmanager
    def running(
        self, command: list[str], environment: dict[str, str], directory: Path
    ) -> Iterator[None]:
        try:
            # It gets the descriptors that we were given, for uvicorn's --fd. Ours close on exec.
            self.process = subprocess.Popen(
                command, env=environment, close_fds=False, start_new_session=True
            )
        except OSError as error:
            raise CommandError(f"cannot run {command[0]}: {error.strerror}.") from None
        self._is_running = True
        # Only now, so that the command inherits a signal that we ignore, as SIGHUP under nohup.
        for name in _PASSED_ON:
            signal.signal(signal.Signals[name], lambda number, _: self.process.send_signal(number))
        watch = [sys.executable, "-I", "-S", "-c", _WATCHDOG, str(self.process.pid), str(directory)]
        with subprocess.Popen(watch, stdin=subprocess.PIPE, start_new_session=True) as watchdog:
            yield  # After an exception, the watchdog stops the server.
            self._is_running = False
            watchdog.kill()

    @contextmanager
    def taking_signals(self) -> Iterator[None]:
        numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGQUIT]
        handlers = {number: signal.signal(number, self._stop) for number in numbers}
        for name in _PASSED_ON:  # `running` replaces their handlers.
            handlers[signal.Signals[name]] = signal.getsignal(signal.Signals[name])
        try:
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def signal_all(self, number: int) -> None:
        """Signal the command and its children, as a terminal does."""
        with suppress(OSError):  # All have just ended.
            os.killpg(self.process.pid, number)

    def _stop(self, number: int, frame: object) -> None:
        """Stop it gracefully at first. uvicorn hurries at a second Ctrl-C, and a third kills it."""
        if not self._is_running:
            return
        self.stop_signals += 1
        if self.stop_signals >= 3:
            self.signal_all(signal.SIGKILL)
        elif number == signal.SIGINT:
            self.signal_all(number)
        else:
            self.process.send_signal(number)
