"""Imports an app, and only then the rest of Stepwatch, to instrument it. Tells how that went."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from . import channel, settings
from .channel import Status
from .names import SetUpError, find_app, is_factory, make_app

# With this status, gunicorn and uvicorn stop. With another, they start a new worker.
_FAILED_TO_START = 3

# Under `stepwatch run -- uvicorn stepwatch.auto:app`, say, `measure` gets its own result.
_measured_apps: list[Any] = []


def load_from_variables() -> Any:
    """Return the instrumented app that STEPWATCH_APP names."""
    with exiting_on_mistakes():
        if not (name := settings.variable("APP")):
            raise SetUpError("set STEPWATCH_APP to the app to serve, as in STEPWATCH_APP=main:app.")
        # A model may take minutes to load, so check first what can be checked without it.
        settings.steps()
        settings.set_additions()
        return measure(make_app(find_app(name), name))


def import_for_uvicorn(name: str) -> Any:
    """Return the app of `stepwatch run APP`, or a factory, which uvicorn calls in its loop."""

    def factory() -> Any:
        with _reporting_the_apps_error(), exiting_on_mistakes():
            return make_app(found, name)

    with _reporting_the_apps_error(), exiting_on_mistakes():
        found = find_app(name)
    return factory if is_factory(found, name) else factory()


def measure(app: Any) -> Any:
    """Return what to serve in place of an app that has been imported."""
    if any(app is each for each in _measured_apps):
        return app
    from .._core.warnings import warn
    from .steps import time_steps
    from .wrapping import measured

    for warning in settings.misspellings():
        warn(warning)
    with exiting_on_mistakes():
        settings.set_additions()  # The app may have set variables, or read a .env file.
        time_steps(steps := settings.steps())
        try:
            app, sentence = measured(app, settings.instrument_options())
        except ValueError as error:
            raise SetUpError(error) from None
    if steps:
        sentence += f" Its steps: {', '.join(steps.values())}."
    if not channel.send(Status(True, f"The app {sentence}")) and channel.options():
        warn("This worker is in no report, because it is not run by the user of `stepwatch run`.")
    _measured_apps.append(app)
    return app


@contextmanager
def exiting_on_mistakes() -> Iterator[None]:
    """End the process with one line if the user has asked for something that cannot be."""
    try:
        yield
    except SetUpError as error:
        if not channel.send(Status(False, str(error))):
            print(f"stepwatch: {error}", file=sys.stderr)
        raise SystemExit(_FAILED_TO_START) from None


@contextmanager
def _reporting_the_apps_error() -> Iterator[None]:
    """Have the command show the error once and stop, where uvicorn would try worker on worker."""
    try:
        yield
    except Exception as error:
        if not channel.send(Status(False, "the app could not be loaded.", _app_traceback(error))):
            raise
        raise SystemExit(_FAILED_TO_START) from None


def _app_traceback(error: Exception) -> str:
    """Format an error without the frames that lead up to the app's code."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(
        ("stepwatch.", "importlib", "contextlib")
    ):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))
