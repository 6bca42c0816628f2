"""Holds OpenTelemetry's series to `max_series`, since older SDKs keep any number of them."""

from ..._core.catalog import MetricDefinition
from ..._core.metrics import RecorderMetrics
from ..._core.records import Labels
from ..._store import LabelLimiter, Values


class SeriesAttributes:
    """Gives each series its attributes. `recorders` may grow afterwards.

    It uses the room that the store keeps for each metric, so it folds the series that a scrape
    folds, and `remove_model` frees room for both.
    """

    def __init__(self, recorders: list[RecorderMetrics]) -> None:
        self._recorders = recorders
        self._limiters: dict[tuple[RecorderMetrics, MetricDefinition], LabelLimiter] = {}
        self._admitted: dict[object, tuple[Labels, dict[str, str]]] = {}

    def attributes(self, metric: MetricDefinition, labels: Labels, own: Values) -> dict[str, str]:
        """Return `labels` and the metric's own, whose values are `own`, or what they fold into."""
        key = metric, labels.key, own
        known = self._admitted.get(key)
        if known and known[0] is labels:  # Another schema may give the same values other names.
            return known[1]
        values = labels.key + own
        admitted = self._admit(metric, tuple(labels), values)
        attributes = dict(zip((*labels, *metric.labels), admitted, strict=True))
        if admitted == values:
            self._admitted[key] = labels, attributes
        return attributes

    def _admit(self, metric: MetricDefinition, names: Values, values: Values) -> Values:
        recorder = next((each for each in self._recorders if each.labeler.names == names), None)
        if recorder is None:  # The app has made the record itself.
            return values
        store, family = recorder.store, metric.prometheus_name
        with store.lock:
            if (limiter := self._limiters.get((recorder, metric))) is None:
                limits = recorder.labeler.limits_of(metric)
                limiter = self._limiters[recorder, metric] = LabelLimiter(
                    names + metric.labels, *limits, admissions=store.admissions, family=family
                )
            return store.admit(limiter, family, values)
