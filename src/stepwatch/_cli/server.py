"""The process that `stepwatch run` starts: uvicorn, with `stepwatch.auto` in place of the app.

Its arguments are the descriptor of a pipe that the command holds open, and then uvicorn's.
"""

import os
import shutil
import signal
import sys

import uvicorn

from .._auto import channel
from .._runtime import start_thread


def _stop_with_the_command(pipe: int) -> None:
    """If the command is killed, leave neither a server nor a log behind."""
    os.read(pipe, 1)
    shutil.rmtree(os.environ[channel.VARIABLE], ignore_errors=True)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":  # Each of uvicorn's workers imports this module too.
    start_thread("command", _stop_with_the_command, int(sys.argv[1]))
    context = uvicorn.main.make_context("uvicorn", sys.argv[2:])
    # uvicorn calls a factory while the event loop is running, and the app's may need that.
    is_factory = context.params["factory"]
    context.params["app"] = "stepwatch._auto:load_or_exit" if is_factory else "stepwatch.auto:app"
    try:
        uvicorn.main.invoke(context)
    except KeyboardInterrupt:  # The app was still being imported.
        sys.exit(130)
