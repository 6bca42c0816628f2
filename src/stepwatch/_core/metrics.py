"""Where one recorder's numbers are kept, and under which labels."""

from collections.abc import Callable
from urllib.parse import quote

from .._store import Spec, Store, Table, Values, identify
from . import catalog
from .faults import Faults
from .labels import Labeler
from .schema import DimensionSchema
from .warnings import warn

HistogramListener = Callable[[catalog.MetricDefinition, dict[str, str], float], None]


class RecorderMetrics:
    """A recorder's store, with its label limits and its count of faults.

    Args:
        name: Recorders with one name add up across processes. None picks a default name.
        shared: Whether the store is in files that the server's other processes read.
    """

    def __init__(self, schema: DimensionSchema, name: str | None, *, shared: bool) -> None:
        self.schema, self.name = schema, name
        self.identity = identify(name) if shared else None
        self.store = Store(self.identity, warn)
        self.faults = Faults(self.store)
        self.labeler = Labeler(schema, self.store, self.faults)
        self.process_tables = {metric: self.table(metric) for metric in catalog.PROCESS_METRICS}
        self.in_flight = self.process_tables[catalog.REQUESTS_IN_FLIGHT]
        self.waiting = self.process_tables[catalog.REQUESTS_WAITING]
        # OpenTelemetry can read counters and gauges from the store, but must be told each sample.
        self.histogram_listeners: dict[object, HistogramListener] = {}

    def observe(self, metric: catalog.MetricDefinition, labels: Values, value: float) -> None:
        """Add a sample to one of the process's histograms. `labels` are the metric's own."""
        host_labels = self.labeler.host_labels
        with self.store.lock:
            self.process_tables[metric].observe((host_labels.key, *labels), value)
        for listener in list(self.histogram_listeners.values()):
            listener(
                metric, {**host_labels, **dict(zip(metric.labels, labels, strict=True))}, value
            )

    def add(self, metric: catalog.MetricDefinition, labels: Values, amount: float) -> None:
        """Add to one of the process's counters."""
        with self.store.lock:
            self.process_tables[metric][self.labeler.host_labels.key, *labels][0] += amount

    def set(self, metric: catalog.MetricDefinition, labels: Values, value: float) -> None:
        """Set one of the process's gauges."""
        with self.store.lock:
            self.process_tables[metric].set((self.labeler.host_labels.key, *labels), value)

    def table(
        self,
        metric: catalog.MetricDefinition,
        buckets: tuple[float, ...] | None = None,
        group: str = "",
    ) -> Table:
        """Return the table of one of the catalog's metrics, under this schema's labels.

        `buckets` are a duration's classic bounds, if they are not the default ones.
        """
        labeler = self.labeler
        is_duration = metric.kind == "histogram" and metric.unit == "s"
        bounds = metric.buckets or ((buckets or catalog.DEFAULT_BUCKETS) if is_duration else ())
        spec = Spec(
            metric.prometheus_name,
            ("max" if metric.takes_largest else "sum") if metric.kind == "gauge" else metric.kind,
            metric.help,
            (*(labeler.names if metric.per_model else labeler.host_labels), *metric.labels),
            bounds,
            labeler.limits_of(metric),
            group,
            exponential=is_duration,
        )
        return self.store.table(spec)


def check_name(name: object) -> str | None:
    """Return a recorder's name if it is short enough for a file's name."""
    if name is None or (isinstance(name, str) and 1 <= len(quote(name)) <= 60):
        return name
    raise ValueError(f"name must be a string of 1 to 60 ASCII characters, not {name!r}.")
