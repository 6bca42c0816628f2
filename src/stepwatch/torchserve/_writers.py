"""Where one metric's updates go: to lines in a log file, or to series in the store."""

from dataclasses import replace

from .._core.catalog import KSERVE_BUCKETS
from .._core.metrics import RecorderMetrics
from .._store import LARGEST, LabelLimiter, Limit, Spec, Values
from ._catalog import MODEL_DIMENSIONS, TS_COUNTERS, Declaration
from ._formats import help_text, name_and_unit
from ._logs import LogFile

GROUP = "torchserve"


class MetricWriter:
    """Checks the updates of one metric, and writes the good ones where its subclass says."""

    def __init__(self, declaration: Declaration, metrics: RecorderMetrics) -> None:
        self.declaration = declaration
        self._metrics = metrics
        self._hostname = str(metrics.schema.hostname)
        self._dimension_count = len(declaration.labels) - 1
        self._lowest = 0.0 if declaration.type == "counter" else -LARGEST

    def update(self, when: float, value: float, values: Values, ids: Values | None = None) -> None:
        """Write an update, or drop and count it. `values` has each dimension but the host."""
        if len(values) != self._dimension_count:
            self._metrics.faults.report(
                "wrong_dimensions",
                f"{self.declaration.name!r} ignored an update whose dimensions do not match "
                f"{list(self.declaration.labels[:-1])} in number. Correct the call or its "
                "declaration.",
            )
        elif not self._lowest <= value < LARGEST:
            report_bad_value(self._metrics, self.declaration.name)
        else:
            self._write(when, value, (*values, self._hostname), ids)

    def _write(self, when: float, value: float, values: Values, ids: Values | None) -> None:
        raise NotImplementedError


def report_bad_value(metrics: RecorderMetrics, name: str) -> None:
    """Count, and warn of, a value that the metric cannot take."""
    metrics.faults.report(
        "bad_value", f"{name!r} ignored a value that is no finite number, or negative in a counter."
    )


class LogWriter(MetricWriter):
    """Writes each update as a line of a log file."""

    def __init__(self, declaration: Declaration, metrics: RecorderMetrics, file: LogFile) -> None:
        super().__init__(declaration, metrics)
        self._put = file.put
        self._name_and_unit = name_and_unit(declaration)

    def _write(self, when: float, value: float, values: Values, ids: Values | None) -> None:
        self._put((when, self._name_and_unit, value, self.declaration.labels, values, ids))


class StoreWriter(MetricWriter):
    """Adds each update to the numbers that the server's workers share, for a scrape to show."""

    def __init__(self, declaration: Declaration, metrics: RecorderMetrics) -> None:
        super().__init__(declaration, metrics)
        labels = declaration.labels
        limits = _limits(declaration, metrics)
        kind = declaration.type
        self.spec = Spec(
            declaration.name,
            "counter" if kind == "counter" else "latest" if kind == "gauge" else "histogram",
            help_text(declaration),
            labels,
            KSERVE_BUCKETS if kind == "histogram" else (),
            limits + _series_limit(declaration, metrics),
            GROUP,
        )
        self._table = metrics.store.table(self.spec)
        self._limiter = limiter = LabelLimiter(labels, *limits)
        metrics.store.on_removal.append(lambda removal: limiter.forget(removal.select))

    def _write(self, when: float, value: float, values: Values, ids: Values | None) -> None:
        table, kind = self._table, self.spec.kind
        with self._metrics.store.lock:
            if values not in table.series:
                values = self._fold(values)
            if kind == "counter":
                table[values][0] += value
            elif kind == "latest":
                table.set(values, value)
            else:
                table.observe(values, value)

    def _fold(self, values: Values) -> Values:
        if (folded := self._limiter.fold(values)) != values:
            self._metrics.faults.report(
                "label_set_folded",
                f"{self.spec.name} has more label sets than max_label_sets, so new ones count as "
                "_other.",
            )
        return folded


def _series_limit(declaration: Declaration, metrics: RecorderMetrics) -> tuple[Limit, ...]:
    """Limit the combinations of models with a handler's own dimensions, which multiply."""
    labels = declaration.labels
    own = tuple(name for name in labels[:-1] if name not in MODEL_DIMENSIONS)
    kept = tuple(name for name in labels if name not in own)
    if not own or declaration.name in TS_COUNTERS:
        return ()
    return (metrics.labeler.series_limit(own, kept),)


def _limits(declaration: Declaration, metrics: RecorderMetrics) -> tuple[Limit, ...]:
    """Return the limits on a metric's label sets.

    The handler's own dimensions have a limit apart from `ModelName` and `Level`. When they overflow
    into `_other`, the series keeps its model, and so each model's total stays true.
    """
    labels, models = declaration.labels[:-1], metrics.labeler.model_limit
    if declaration.name in TS_COUNTERS and len(labels) == 2:
        return (replace(models, labels=labels),)
    usual = tuple(name for name in labels if name in MODEL_DIMENSIONS)
    own = tuple(name for name in labels if name not in MODEL_DIMENSIONS)
    max_sets = models.max_combinations
    limits = Limit(usual, max_sets + len(models.reserved)), Limit(own, max_sets)
    return tuple(limit for limit in limits if limit.labels)
