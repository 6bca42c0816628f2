"""The keyword options of `configure`, `instrument` and `StepwatchMiddleware`."""

from collections.abc import Callable, Iterable, Mapping
from difflib import get_close_matches
from typing import TypedDict

from ._core.exporter import Exporter
from ._core.schema import DimensionSchema


class EndpointOptions(TypedDict, total=False):
    metrics_path: str | None
    metrics_address: str | tuple[str, int] | None
    metrics_token: str | None


class RecorderOptions(EndpointOptions, total=False):
    model_name: str | None
    model_version: str | int | None
    schema: DimensionSchema | None
    exporters: Iterable[Exporter] | None
    name: str | None
    enable_latency_logging: bool
    clock: Callable[[], float]
    new_id: Callable[[], object]


def check_keywords(function: str, options: Mapping[str, object], known: Iterable[str]) -> None:
    names = sorted(known)
    for option in options:
        if option not in names:
            close = get_close_matches(option, names, 1)
            fix = f"Did you mean {close[0]!r}?" if close else f"It takes: {', '.join(names)}."
            raise TypeError(f"{function} has no option {option!r}. {fix}")


def check_path(option: str, path: object) -> str:
    if not isinstance(path, str) or not path.startswith("/"):
        raise ValueError(f"{option}: {path!r} is not a path. Begin it with a slash.")
    return path
