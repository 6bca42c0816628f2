"""`context.metrics`, with which a handler emits metrics of its own, and its metric objects."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum
from functools import cached_property
from math import nan
from numbers import Integral
from typing import Any, Protocol

from .._core.schema import label_value
from .._core.warnings import warn
from .._store import Values
from ._catalog import MAX_METRICS, Declaration
from ._ids import logged_id
from ._router import Update
from ._types import (
    MetricsCacheKeyError,
    MetricsCacheTypeError,
    MetricsCacheValueError,
    MetricTypes,
    metrics_error,
)

_UNITS = {
    "ms": "Milliseconds",
    "s": "Seconds",
    "percent": "Percent",
    "count": "Count",
    "MB": "Megabytes",
    "GB": "Gigabytes",
    "kB": "Kilobytes",
    "B": "Bytes",
    "": "unit",
}
_TYPES = {each.value: each for each in MetricTypes}

# A dimension is any object with a `name` and a `value`, so that TorchServe's class works too.
Dimensions = Sequence[Any] | None


class Metric:
    """One metric, from `get_metric` or `add_metric_to_cache`.

    Unlike the `add_*` methods of `context.metrics`, it adds no dimensions and no request id.
    """

    def __init__(
        self,
        cache: "MetricCache",
        name: str,
        unit: str,
        dimension_names: Iterable[str],
        kind: MetricTypes,
    ) -> None:
        self.metric_name = name
        self.unit = _UNITS.get(unit, unit)
        self.metric_type = kind
        self._cache = cache
        self._name_dimensions(dimension_names)

    def _name_dimensions(self, names: Iterable[str]) -> None:
        self.dimension_names = list(names)
        self._declaration = Declaration(
            label_value(self.metric_name),
            self.metric_type.value,
            label_value(self.unit),
            (*map(label_value, self.dimension_names), "Hostname"),
        )

    def add_or_update(
        self,
        value: Any,
        dimension_values: Sequence[object] | None = (),
        request_id: str | None = "",
    ) -> None:
        """Emit a value. A bad one, or a wrong number of dimensions, is dropped and counted."""
        ids = (label_value(request_id),) if request_id else ()
        self._emit(value, _checked_list("dimension_values", dimension_values), ids)

    def update(self, value: Any, request_id: str | None = "", dimensions: Dimensions = ()) -> None:
        """The old form of `add_or_update`. It renames the metric's dimensions."""
        names, values = _names_and_values(dimensions)
        self._cache.warn("%r: update() renames its dimensions. Use add_or_update().", self)
        self._name_dimensions(names)
        self.add_or_update(value, values, request_id)

    def _emit(self, value: Any, values: Iterable[object], ids: Values) -> None:
        if isinstance(value, str | bytes) and self.metric_type is MetricTypes.COUNTER:
            raise TypeError(f"The counter {self.metric_name!r} takes a number, not text.")
        try:
            number = nan if isinstance(value, bool) else float(value)
        except Exception:  # A tensor of several numbers raises RuntimeError.
            number = nan
        texts = tuple(map(label_value, values))
        ids = tuple(map(logged_id, ids))
        self._cache.emit(Update(time.time(), self._declaration, number, texts, ids))


class MetricCache:
    """The metric objects that the contexts of one exporter share."""

    def __init__(self, declared: Mapping[str, Declaration], emit: Callable[[Update], None]) -> None:
        self.emit = emit
        self._declared = declared
        self._metrics: dict[tuple[str, MetricTypes], Metric] = {}
        self._warned: set[tuple[str, str]] = set()

    def find(self, name: str, kind: MetricTypes) -> Metric | None:
        """Return the object of a metric that is cached or declared."""
        if metric := self._metrics.get((name, kind)):
            return metric
        if (known := self._declared.get(name)) and known.type == kind.value:
            return self.add(name, known.unit, known.labels[:-1], kind)
        return None

    def by_type(self) -> dict[MetricTypes, dict[str, Metric]]:
        """Return the objects of the metrics that are cached or declared, by type and name."""
        for name, declaration in self._declared.items():
            self.find(name, _TYPES[declaration.type])
        found: dict[MetricTypes, dict[str, Metric]] = {}
        for (name, kind), metric in list(self._metrics.items()):
            found.setdefault(kind, {})[name] = metric
        return found

    def add(self, name: str, unit: str, names: Iterable[str], kind: MetricTypes) -> Metric:
        """Make a metric object, and keep it unless the cache is full."""
        metric = Metric(self, name, unit, names, kind)
        if replaces := (name, kind) in self._metrics:
            self.warn("%r was already in the cache, and is replaced.", metric)
        # There is room for the declared metrics, and for as many again that are not declared.
        if replaces or len(self._metrics) < 2 * MAX_METRICS:
            self._metrics[name, kind] = metric
        return metric

    def warn(self, message: str, metric: Metric) -> None:
        """Warn once for each message and metric. The `%r` in `message` is the metric's name."""
        key = message, metric.metric_name
        if key not in self._warned and len(self._warned) < MAX_METRICS:
            self._warned.add(key)
            warn(message % metric.metric_name)


class _MetricSubject(Protocol):
    """The part of a `Context` that its metrics are labelled with."""

    model_name: str

    @property
    def request_ids(self) -> dict[int, str]: ...


class Metrics:
    """`context.metrics`: emits a handler's own metrics.

    Where a method takes `idx`, that is a request's position in the batch, and the log line gets
    that request's id. Without it, the line gets all of the batch's ids.
    """

    def __init__(self, context: _MetricSubject, cache: MetricCache) -> None:
        self._context = context
        self._cache = cache

    @property
    def model_name(self) -> str:
        """The context's model, which is the value of the `ModelName` dimension."""
        return self._context.model_name

    @property
    def request_ids(self) -> dict[int, str]:
        """The context's request ids, by position in the batch."""
        return self._context.request_ids

    @property
    def cache(self) -> dict[MetricTypes, dict[str, Metric]]:
        """What `get_metric` can return, by type and then by name. It is a copy."""
        return self._cache.by_type()

    @cached_property
    def store(self) -> list[Any]:
        """An empty list, as in TorchServe, where each value is also emitted at once."""
        return []

    def add_metric(
        self,
        name: str,
        value: Any,
        unit: str,
        idx: object = None,
        dimensions: Dimensions = (),
        metric_type: Enum = MetricTypes.COUNTER,
    ) -> None:
        """Emit a value, with `ModelName` and `Level` after the given dimensions."""
        ids = tuple(self.request_ids.values())
        if isinstance(idx, Integral) and 0 <= int(idx) < len(ids):
            ids = (ids[int(idx)],)
        defaults = {"ModelName": self.model_name, "Level": "Model"}
        self._add(name, value, unit, dimensions, metric_type, defaults, ids)

    def add_counter(
        self, name: str, value: Any, idx: object = None, dimensions: Dimensions = ()
    ) -> None:
        """Add `value`, which cannot be negative, to a counter."""
        self.add_metric(name, value, "count", idx, dimensions)

    def add_time(
        self,
        name: str,
        value: Any,
        idx: object = None,
        unit: str = "ms",
        dimensions: Dimensions = (),
        metric_type: Enum = MetricTypes.GAUGE,
    ) -> None:
        """Emit a duration in `ms` or `s`. Another unit raises `MetricsCacheValueError`."""
        if unit not in ("ms", "s"):
            raise metrics_error(
                MetricsCacheValueError, f"add_time() takes the unit ms or s, not {unit!r}."
            )
        self.add_metric(name, value, unit, idx, dimensions, metric_type)

    def add_size(
        self,
        name: str,
        value: Any,
        idx: object = None,
        unit: str = "MB",
        dimensions: Dimensions = (),
        metric_type: Enum = MetricTypes.GAUGE,
    ) -> None:
        """Emit a size in `MB`, `kB`, `GB` or `B`. Another unit raises `ValueError`."""
        if unit not in ("MB", "kB", "GB", "B"):
            raise ValueError(f"add_size() takes the unit MB, kB, GB or B, not {unit!r}.")
        self.add_metric(name, value, unit, idx, dimensions, metric_type)

    def add_percent(
        self,
        name: str,
        value: Any,
        idx: object = None,
        dimensions: Dimensions = (),
        metric_type: Enum = MetricTypes.GAUGE,
    ) -> None:
        """Emit a percentage. Its range is not checked."""
        self.add_metric(name, value, "percent", idx, dimensions, metric_type)

    def add_error(self, name: str, value: Any, dimensions: Dimensions = ()) -> None:
        """Emit to a counter with `Level:Error`, no model and no request id."""
        self._add(name, value, "", dimensions, MetricTypes.COUNTER, {"Level": "Error"}, ())

    def add_metric_to_cache(
        self,
        metric_name: str,
        unit: str,
        dimension_names: Sequence[str] | None = (),
        metric_type: Enum = MetricTypes.COUNTER,
    ) -> Metric:
        """Make or replace a metric object. This emits nothing, and does not declare it."""
        names = _checked_list("dimension_names", dimension_names)
        return self._cache.add(
            _checked_text("name", metric_name),
            _checked_text("unit", unit),
            names,
            _checked_type(metric_type),
        )

    def get_metric(self, metric_name: str, metric_type: Enum = MetricTypes.COUNTER) -> Metric:
        """Return the object of a metric that is declared, cached or already used.

        Raises:
            MetricsCacheKeyError: There is none of that name and type.
        """
        kind = _checked_type(metric_type)
        if metric := self._cache.find(_checked_text("name", metric_name), kind):
            return metric
        raise metrics_error(
            MetricsCacheKeyError, f"There is no {kind.value} named {metric_name!r}."
        )

    def _add(
        self,
        name: str,
        value: Any,
        unit: str,
        dimensions: Dimensions,
        metric_type: Enum,
        defaults: dict[str, str],
        ids: Values,
    ) -> None:
        name, unit, kind = (
            _checked_text("name", name),
            _checked_text("unit", unit),
            _checked_type(metric_type),
        )
        names, values = _names_and_values(dimensions)
        for default, text in defaults.items():
            if default not in names:
                names.append(default)
                values.append(text)
        metric = self._cache.find(name, kind) or self._cache.add(name, unit, names, kind)
        metric._emit(value, values, ids)


def _checked_text(what: str, text: object) -> str:
    if not isinstance(text, str):
        raise metrics_error(
            MetricsCacheTypeError, f"A metric's {what} must be a string, not {text!r}."
        )
    return text


def _checked_type(metric_type: object) -> MetricTypes:
    if isinstance(metric_type, Enum) and (kind := _TYPES.get(metric_type.value)):
        return kind
    raise metrics_error(
        MetricsCacheTypeError, f"metric_type must be one of MetricTypes, not {metric_type!r}."
    )


def _checked_list(what: str, items: object) -> Sequence[Any]:
    if not isinstance(items, list | tuple | None):
        raise metrics_error(MetricsCacheTypeError, f"{what} must be a list, not {items!r}.")
    return items or ()


def _names_and_values(dimensions: Dimensions) -> tuple[list[str], list[object]]:
    given = _checked_list("dimensions", dimensions)
    try:
        return [each.name for each in given], [each.value for each in given]
    except AttributeError:
        raise metrics_error(
            MetricsCacheTypeError, "dimensions must hold Dimension objects."
        ) from None
