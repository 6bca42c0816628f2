"""The app's own counters, gauges and histograms, with the schema's labels, across workers."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, Literal

from ._capture.runs import StepOwner, current_owner
from ._core.checks import RESERVED_LABELS, as_tuple, check_label_names
from ._core.pipeline import Pipeline
from ._core.schema import label_value, named_model
from ._scrape.family import Family
from ._store import LARGEST, LabelLimiter, Limit, Spec, Values

_OUR_NAMES = r"stepwatch_|ts_(inference|queue)_|request_((pre|post)process|predict|explain)_seconds"
# These mean nothing to a metric of the app's, so it may use them.
_FREE_LABELS = {"step", "error_type", "method", "route", "status", "outcome"}


def declare(
    pipeline: Pipeline,
    kind: Any,
    name: str,
    help: str,
    labels: Iterable[str],
    bounds: tuple[float, ...] = (),
) -> Spec:
    """Check the declaration of an app's metric, and return how the store is to keep it."""
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name)):
        raise ValueError(f"{name!r} is not a metric name. Use letters, digits and underscores.")
    if re.match(_OUR_NAMES, name):
        raise ValueError(f"The metric name {name!r} is Stepwatch's. Use your app's own prefix.")
    labeler, own_labels = pipeline.labeler, as_tuple("labels", labels)
    check_label_names("labels", own_labels, [*(RESERVED_LABELS - _FREE_LABELS), *labeler.names])
    limits: tuple[Limit, ...] = (labeler.label_set_limit,)
    if own_labels:
        limits += (
            Limit(own_labels, pipeline.metrics.schema.max_label_sets),
            labeler.series_limit(own_labels, kept=labeler.names),
        )
    name = name.removesuffix("_total") + "_total" if kind == "counter" else name
    return Spec(name, kind, str(help), (*labeler.names, *own_labels), bounds, limits, "app")


def check_no_clash(spec: Spec, declared: Iterable[Spec]) -> None:
    """Refuse a metric that would print a name of another's, as `a_count` and a histogram `a` do."""
    names = Family.of(spec).names()
    for other in declared:
        if other.name != spec.name and (both := names & Family.of(other).names()):
            raise ValueError(
                f"{spec.name} and {other.name} would both print {min(both)}. Rename one of them."
            )


class _AppMetric:
    _has_request_labels = True

    def __init__(self, pipeline: Pipeline, spec: Spec, declared: Callable[..., Any]) -> None:
        """`declared` is the recorder's method that gives the metric of a class and a spec."""
        self._pipeline = pipeline
        self._declared = declared
        self._spec = spec
        self._table = pipeline.store.table(spec)
        self._own_labels = spec.labels[len(pipeline.labeler.names) :]
        self._limiter = LabelLimiter(self._own_labels, *spec.limits[1:2])

    def __reduce__(self) -> tuple[Any, ...]:
        return self._declared, (type(self), self._spec)

    def _update(
        self,
        operation: Literal["add", "subtract", "set", "observe"],
        value: Any,
        labels: dict[str, object],
    ) -> None:
        pipeline, number = self._pipeline, LARGEST
        with suppress(TypeError, ValueError, OverflowError):
            number = float(value)
        if not abs(number) < LARGEST or (number < 0 and self._spec.kind == "counter"):
            message = f"{self._spec.name} ignored a value that is negative or no finite number."
            return pipeline.faults.report("bad_value", message)
        if operation != "set" and self._spec.kind == "latest":
            # Each worker would add to its own value, and not to the one that a scrape shows.
            message = f"{self._spec.name} ignored inc() or dec(). With mode='latest', use set()."
            return pipeline.faults.report("bad_value", message)
        try:
            if not pipeline.started:
                pipeline.start()
            key = self._key(labels)
            with pipeline.store.lock:
                if operation == "observe":
                    self._table.observe(key, number)
                elif operation == "set":
                    self._table.set(key, number)
                else:
                    self._table[key][0] += number if operation == "add" else -number
        except Exception as error:
            pipeline.faults.report("bad_value", f"{self._spec.name} was not updated.", error)

    def _key(self, labels: dict[str, object]) -> tuple[Any, ...]:
        pipeline = self._pipeline
        model = named_model(labels.pop("model_name", None), labels.pop("model_version", None))
        owner = current_owner() if self._has_request_labels else None
        if owner is None or owner.closed or owner.pipeline.metrics is not pipeline.metrics:
            owner = StepOwner(pipeline)
        given: Values = tuple(label_value(labels.pop(name, "")) for name in self._own_labels)
        if labels:
            message = f"{self._spec.name} ignored a label that is not in its labels=[...]."
            pipeline.faults.report("undeclared_label", message)
        with pipeline.store.lock:
            admitted = self._limiter.fold(given)
        if admitted != given:
            pipeline.faults.count("label_set_folded")
        return owner.labels(model).key, *admitted


class Counter(_AppMetric):
    """A total that only rises, over all of a server's processes. `recorder.counter` makes one.

    It has the current request's labels. A bad value is ignored and logged, and never raises.
    """

    def inc(self, amount: float = 1, /, **labels: object) -> None:
        """Add to the total. `labels` are its own, and may include the model's two."""
        self._update("add", amount, labels)


class Histogram(_AppMetric):
    """A distribution over all of a server's processes. `recorder.histogram` makes one.

    It has the current request's labels. A bad value is ignored and logged, and never raises.
    """

    def observe(self, value: float, /, **labels: object) -> None:
        """Add a value. `labels` are its own, and may include the model's two."""
        self._update("observe", value, labels)


class Gauge(_AppMetric):
    """A value that rises and falls, over all of a server's processes. `recorder.gauge` makes one.

    It has the schema's model, unless it is given `model_name` among its labels. A bad value is
    ignored and logged, and never raises.
    """

    # A request's labels can change between a rise and its fall, which would then never meet.
    _has_request_labels = False

    def set(self, value: float, /, **labels: object) -> None:
        """Set this process's value."""
        self._update("set", value, labels)

    def inc(self, amount: float = 1, /, **labels: object) -> None:
        """Add to this process's value."""
        self._update("add", amount, labels)

    def dec(self, amount: float = 1, /, **labels: object) -> None:
        """Subtract from this process's value."""
        self._update("subtract", amount, labels)
