"""Reads the STEPWATCH_* variables. The options of `stepwatch run` take precedence over them."""

import os
from collections.abc import Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING

from .._additions import additions, flag
from . import channel
from .names import SetUpError, step_names

if TYPE_CHECKING:
    from .._core.exporters import Exporter

_OPTIONS = "METRICS_PATH", "METRICS_ADDRESS", "METRICS_TOKEN", "REQUEST_START_HEADER"
_VARIABLES = "APP", "STEPS", "LOG", "MODEL_NAME", "DIAGNOSE", "DIR", *_OPTIONS


def variable(name: str) -> str | None:
    return channel.options().get(name) or os.environ.get(f"STEPWATCH_{name}", "").strip() or None


def steps() -> dict[str, str]:
    return step_names(variable("STEPS") or "")


def instrument_options() -> dict[str, str]:
    """Return keywords for `instrument`, from the variables of the same names."""
    return {option.lower(): value for option in _OPTIONS if (value := variable(option))}


def set_additions() -> None:
    try:
        additions.diagnose = flag("STEPWATCH_DIAGNOSE", variable("DIAGNOSE") or "1")
    except ValueError as error:
        raise SetUpError(error) from None
    additions.model_name = variable("MODEL_NAME")
    additions.logs = {}
    if pipe := channel.pipe():
        additions.logs[pipe] = _report_log
    if log := variable("LOG"):
        additions.logs[writable_log(log)] = _json_log


def writable_log(name: str) -> Path:
    """Return a log's absolute path, and make the file if it is new."""
    path = Path("/dev/stdout" if name == "-" else name).absolute()
    try:
        path.open("ab").close()
    except OSError as error:
        raise SetUpError(f"cannot write the log {name}: {error.strerror}.") from None
    return path


def misspellings() -> Iterator[str]:
    """Yield a warning for each variable whose name is nearly one of ours."""
    for given in os.environ:
        prefix, _, name = given.upper().partition("_")
        near = prefix == "STEPWATCH" and get_close_matches(name.removesuffix("_FILE"), _VARIABLES)
        if near and given != f"STEPWATCH_{near[0]}":
            yield f"{given} is ignored. Did you mean STEPWATCH_{near[0]}?"


def _json_log(path: Path) -> "Exporter":
    from ..exporters import JsonLogExporter

    return JsonLogExporter(path)


def _report_log(path: Path) -> "Exporter":
    from .report_log import ReportLog

    return ReportLog(path)
