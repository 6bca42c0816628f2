"""The app's own counters, gauges and histograms, with the schema's labels, across workers."""

import re
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from ._capture.call import batch_labels
from ._capture.verbs import current_requests
from ._core.checks import RESERVED_LABELS, as_tuple, check_label_names
from ._core.pipeline import Pipeline
from ._core.schema import label_value, named_model
from ._store import LARGEST, Cap, Limit, Spec, Values

_OURS = r"stepwatch_|ts_(inference|queue)_|request_((pre|post)process|predict|explain)_seconds"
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
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name)):
        raise ValueError(f"{name!r} is not a metric name. Use letters, digits and underscores.")
    if re.match(_OURS, name):
        raise ValueError(f"The metric name {name!r} is Stepwatch's. Use your app's own prefix.")
    labeler, own = pipeline.labeler, as_tuple("labels", labels)
    check_label_names("labels", own, [*(RESERVED_LABELS - _FREE_LABELS), *labeler.names])
    limits = (labeler.limit, Limit(own, labeler.limit.most)) if own else (labeler.limit,)
    name = name.removesuffix("_total") + "_total" if kind == "counter" else name
    return Spec(name, kind, str(help), (*labeler.names, *own), bounds, limits, "app")


class _Metric:
    """Bad values are counted and logged, and never raise."""

    _follows_request = True

    def __init__(self, pipeline: Pipeline, spec: Spec) -> None:
        self._pipeline = pipeline
        self._spec = spec
        self._table = pipeline.store.table(spec)
        self._own = spec.labels[len(pipeline.labeler.names) :]
        self._cap = Cap(spec.limits[-1])

    def _update(self, how: str, value: Any, labels: dict[str, object]) -> None:
        pipeline, number = self._pipeline, LARGEST
        with suppress(TypeError, ValueError, OverflowError):
            number = float(value)
        if not abs(number) < LARGEST or (number < 0 and self._spec.kind == "counter"):
            message = f"{self._spec.name} ignored a value that is negative or no finite number."
            return pipeline.faults.report("bad_value", message)
        if how != "set" and self._spec.kind == "latest":  # Each worker would add to its own value.
            message = f"{self._spec.name} ignored inc() or dec(). With mode='latest', use set()."
            return pipeline.faults.report("bad_value", message)
        try:
            if not pipeline.started:
                pipeline.start()
            key = self._key(labels)
            with pipeline.store.lock:
                if how == "observe":
                    return self._table.observe(key, number)
                cells = self._table[key]
                change = -number if how == "subtract" else number
                cells[-1] = number if how == "set" else cells[-1] + change
                if self._spec.kind == "latest":
                    cells[0] = time.time()
        except Exception as error:
            pipeline.faults.report("bad_value", f"{self._spec.name} was not updated.", error)

    def _key(self, labels: dict[str, object]) -> tuple[Any, ...]:
        pipeline = self._pipeline
        model = named_model(labels.pop("model_name", None), labels.pop("model_version", None))
        calls = current_requests() if self._follows_request else ()
        if calls and calls[0].pipeline.host is pipeline.host:
            shared = calls[0].labels_now(model) if len(calls) == 1 else batch_labels(calls, model)
        else:
            shared = pipeline.idle.labels_now(model)
        given: Values = tuple(label_value(labels.pop(name, "")) for name in self._own)
        if labels:
            message = f"{self._spec.name} ignored a label that is not in its labels=[...]."
            pipeline.faults.report("undeclared_label", message)
        with pipeline.store.lock:
            own = self._cap.admit(given) if given else given
        if own != given:
            pipeline.faults.count("label_set_folded")
        return shared.key, *own


class Counter(_Metric):
    def inc(self, amount: float = 1, /, **labels: object) -> None:
        self._update("add", amount, labels)


class Histogram(_Metric):
    def observe(self, value: float, /, **labels: object) -> None:
        self._update("observe", value, labels)


class Gauge(_Metric):
    # A request's labels can change between a rise and its fall, which would strand the rise.
    _follows_request = False

    def set(self, value: float, /, **labels: object) -> None:
        self._update("set", value, labels)

    def inc(self, amount: float = 1, /, **labels: object) -> None:
        self._update("add", amount, labels)

    def dec(self, amount: float = 1, /, **labels: object) -> None:
        self._update("subtract", amount, labels)
