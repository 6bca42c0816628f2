"""Checks a recorder's options, and resolves them into one frozen value before anything is built."""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from enum import Enum
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ._core.checks import as_tuple, check_flag, check_path
from ._core.exporters import Exporter, attachments_of
from ._core.metrics import check_name
from ._core.schema import DimensionSchema
from ._core.warnings import warn
from ._scrape.source import ScrapeSource, scrape_sources
from .exporters import JsonLogExporter, LatencyLogExporter, PrometheusExporter


class Default(Enum):
    """The default of an option for which None means "turn it off"."""

    DEFAULT = "default"

    def __repr__(self) -> str:
        return "<default>"


DEFAULT = Default.DEFAULT
Address = str | tuple[str, int]


@dataclass(frozen=True)
class EndpointOptions:
    """Where metrics are served, and to whom."""

    metrics_path: str | Default | None = DEFAULT
    metrics_address: Address | Default | None = DEFAULT
    metrics_token: str | Default | None = DEFAULT

    def __post_init__(self) -> None:
        if self.metrics_path not in (DEFAULT, None):
            check_path("metrics_path", self.metrics_path)

    def given(self) -> dict[str, Any]:
        """Return the options that the user gave, by name."""
        return {name: value for name, value in vars(self).items() if value is not DEFAULT}


@dataclass(frozen=True)
class RecorderOptions:
    schema: DimensionSchema
    exporters: tuple[Exporter, ...]
    diagnose: bool
    name: str | None
    clock: Callable[[], float] | None
    new_id: Callable[[], object] | None
    endpoint: EndpointOptions


@dataclass
class Additions:
    """What `stepwatch.auto` gives to every recorder of its process, the app's own included."""

    diagnose: bool = False
    model_name: str | None = None  # For a recorder that names no model.
    log_files: list[Path] = field(default_factory=list)


additions = Additions()


def resolve_recorder_options(keywords: Mapping[str, Any]) -> RecorderOptions:
    """Take every keyword of `configure`, and raise an error that names a bad one."""
    given = SimpleNamespace(**keywords)
    for option in ("clock", "new_id"):
        if not ((function := keywords[option]) is None or callable(function)):
            raise TypeError(f"{option} must be a function with no arguments, not {function!r}.")
    exporters = _checked_exporters(given.exporters)
    logs_latency = check_flag("enable_latency_logging", given.enable_latency_logging)
    if logs_latency and not any(isinstance(each, LatencyLogExporter) for each in exporters):
        exporters.append(LatencyLogExporter())
    if given.log_file is not None:
        exporters.append(_json_log(given.log_file))
    own_logs = [each._sink for each in exporters if isinstance(each, JsonLogExporter)]
    exporters += [JsonLogExporter(path) for path in additions.log_files if path not in own_logs]
    if (address := given.metrics_address) is DEFAULT:  # TorchServe's configuration can name one.
        addresses = (each.address for each in scrape_sources(exporters))
        address = next(filter(None, addresses), None)
    model = {"model_name": given.model_name, "model_version": given.model_version}
    return RecorderOptions(
        schema=_schema_with_model(given.schema, **model),
        exporters=tuple(exporters),
        diagnose=_diagnose(given.diagnose) or additions.diagnose,
        name=check_name(given.name),
        clock=given.clock,
        new_id=given.new_id,
        endpoint=EndpointOptions(given.metrics_path, address, given.metrics_token),
    )


def keywords_of(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keyword arguments among a function's `locals()`, the misspelled ones included."""
    keywords = {**arguments, **arguments["misspelled"]}
    return {k: v for k, v in keywords.items() if k not in ("self", "app", "misspelled")}


def refuse_unknown(function: str, given: Iterable[str], known: Iterable[str]) -> None:
    """Raise TypeError for an option that does not exist, and suggest the nearest that does."""
    names = sorted(known)
    for option in given:
        if option not in names:
            close = get_close_matches(option, names, 1)
            fix = f"Did you mean {close[0]!r}?" if close else f"It takes: {', '.join(names)}."
            raise TypeError(f"{function} has no option {option!r}. {fix}")


def _diagnose(given: object) -> bool:
    if given is None:
        return flag_from_variable("STEPWATCH_DIAGNOSE", default=False)
    return check_flag("diagnose", given)


def flag_from_variable(name: str, *, default: bool) -> bool:
    text = os.environ.get(name, "").strip().lower()
    if text not in ("1", "true", "yes", "on", "", "0", "false", "no", "off"):
        raise ValueError(f"{name} is {text!r}. Set it to 1 or 0.")
    return text in ("1", "true", "yes", "on") if text else default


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
