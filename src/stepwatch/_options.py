"""Lists a recorder's options, checks them, and resolves them before anything is built."""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from difflib import get_close_matches
from enum import Enum
from functools import cache
from typing import Any, TypedDict

from ._additions import additions, flag
from ._core.checks import as_tuple, check_flag
from ._core.exporters import Exporter, attachments_of
from ._core.metrics import check_name
from ._core.schema import DimensionSchema
from ._core.warnings import warn
from ._scrape.source import ScrapeSource, scrape_sources
from .exporters import JsonLogExporter, LatencyLogExporter, PrometheusExporter


class RecordingKeywords(TypedDict, total=False):
    """What is recorded, and where it goes. `instrument` describes each option."""

    model_name: str | None
    model_version: str | int | None
    schema: DimensionSchema | None
    exporters: Iterable[Exporter] | None
    enable_latency_logging: bool
    log_file: str | os.PathLike[str] | None
    diagnose: bool | None
    name: str | None
    clock: Callable[[], float] | None
    new_id: Callable[[], object] | None


class EndpointKeywords(TypedDict, total=False):
    """Where metrics are served, and to whom. Here None turns off, and is not the default."""

    metrics_path: str | None
    metrics_address: str | tuple[str, int] | None
    metrics_token: str | None


class RecorderKeywords(RecordingKeywords, EndpointKeywords, total=False):
    """The options of `configure` and `Recorder`."""


class Default(Enum):
    """What the pickles of 0.2.0 hold for a `metrics_*` option that was left out."""

    DEFAULT = "default"


def checked_keywords(function: str, given: Mapping[str, Any], known: type) -> dict[str, Any]:
    """Return the options that were given. One that `known` lacks raises, and names the nearest."""
    names = sorted(known.__annotations__)
    for option in given:
        if option not in names:
            close = get_close_matches(option, names, 1)
            fix = f"Did you mean {close[0]!r}?" if close else f"It takes: {', '.join(names)}."
            raise TypeError(f"{function} has no option {option!r}. {fix}")
    return {option: value for option, value in given.items() if value is not Default.DEFAULT}


def keywords_in(group: type, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of the given options that belong to a group, such as `EndpointKeywords`."""
    return {option: value for option, value in given.items() if option in group.__annotations__}


@dataclass(frozen=True)
class RecorderOptions:
    schema: DimensionSchema
    exporters: tuple[Exporter, ...]
    diagnose: bool
    name: str | None
    clock: Callable[[], float] | None
    new_id: Callable[[], object] | None
    endpoint: dict[str, Any]  # Those of the `EndpointKeywords` that were given.


def resolve_recorder_options(given: Mapping[str, Any]) -> RecorderOptions:
    """Take the keywords of `configure`, and raise an error that names a bad one."""
    for option in ("clock", "new_id"):
        if not ((function := given.get(option)) is None or callable(function)):
            raise TypeError(f"{option} must be a function with no arguments, not {function!r}.")
    exporters = _checked_exporters(given.get("exporters"))
    logs_latency = check_flag("enable_latency_logging", given.get("enable_latency_logging", False))
    if logs_latency and not any(isinstance(each, LatencyLogExporter) for each in exporters):
        exporters.append(LatencyLogExporter())
    if (log_file := given.get("log_file")) is not None:
        exporters.append(_json_log(log_file))
    own_logs = [each._sink for each in exporters if isinstance(each, JsonLogExporter)]
    exporters += [make(path) for path, make in additions.logs.items() if path not in own_logs]
    endpoint = keywords_in(EndpointKeywords, given)
    # TorchServe's configuration can name an address.
    addresses = (each.address for each in scrape_sources(exporters))
    endpoint.setdefault("metrics_address", next(filter(None, addresses), None))
    model = {option: given.get(option) for option in ("model_name", "model_version")}
    return RecorderOptions(
        schema=_schema_with_model(given.get("schema"), **model),
        exporters=tuple(exporters),
        diagnose=_diagnose(given.get("diagnose")) or additions.diagnose,
        name=check_name(given.get("name")),
        clock=given.get("clock"),
        new_id=given.get("new_id"),
        endpoint=endpoint,
    )


def _diagnose(given: object) -> bool:
    if given is None:
        return flag("STEPWATCH_DIAGNOSE", os.environ.get("STEPWATCH_DIAGNOSE", ""))
    return check_flag("diagnose", given)


def _schema_with_model(schema: DimensionSchema | None, **model: Any) -> DimensionSchema:
    schema = schema or DimensionSchema()
    if not isinstance(schema, DimensionSchema):
        raise TypeError(f"schema must be a DimensionSchema, not {schema!r}.")
    model = {option: value for option, value in model.items() if value is not None}
    for option, value in model.items():
        if getattr(schema, option) not in (None, value):
            raise ValueError(f"{option} is given both directly and in schema. Keep one.")
    model.setdefault("model_name", schema.model_name or additions.model_name)
    return replace(schema, **model)


def _checked_exporters(given: Iterable[Exporter] | None) -> list[Exporter]:
    if given is None:
        if mode := os.environ.get("TS_METRICS_MODE", "").strip():
            _warn_that_the_mode_is_ignored(mode)
        return [PrometheusExporter()]
    exporters = list(as_tuple("exporters", given))
    for each in exporters:
        if inspect.isclass(each):
            raise TypeError(f"exporters takes objects, not classes. Write {each.__name__}().")
        if not callable(getattr(each, "on_request", None)):
            raise TypeError(f"exporters: {each!r} has no on_request(record) method. Add one.")
        for method in ("on_request", "on_step", "on_batch", "close"):
            if inspect.iscoroutinefunction(getattr(each, method, None)):
                raise TypeError(
                    f"exporters: make {method} of {each!r} a plain def. It is not awaited."
                )
    # Two of one such class would write to the same cells, or make the same spans.
    classes = [
        type(each)
        for each in exporters
        for attachment in attachments_of([each])
        if isinstance(attachment, ScrapeSource) or attachment.observers
    ]
    if len({*classes}) < len(classes) or len({*map(id, exporters)}) < len(exporters):
        raise ValueError("exporters holds one exporter twice, which would count double. Keep one.")
    return exporters


@cache  # Once for each process.
def _warn_that_the_mode_is_ignored(mode: str) -> None:
    warn(
        f"TS_METRICS_MODE={mode!r} is ignored. To follow it, pass "
        "exporters=[TorchServeExporter()]. To keep the default and end this warning, pass "
        "exporters=[PrometheusExporter()]."
    )


def _json_log(path: object) -> JsonLogExporter:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"log_file must be a path, such as 'requests.jsonl', not {path!r}.")
    try:
        return JsonLogExporter(path)
    except ValueError as error:
        raise ValueError(str(error).replace("sink:", "log_file:", 1)) from None
