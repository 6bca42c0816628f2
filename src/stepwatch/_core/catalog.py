"""Every metric that Stepwatch keeps. Prometheus's and OpenTelemetry's names both come from here."""

from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import Literal

from .records import RequestRecord

# KServe's 14 bounds are all among the default ones, so that its histograms can be a view of ours.
KSERVE_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0)
# The default for the app's own histograms.
COARSE_BUCKETS = (
    *(0.0001, 0.00025, 0.0005, 0.001, 0.0025),
    *KSERVE_BUCKETS,
    *(15.0, 30.0, 60.0, 120.0, 300.0, 600.0),
)
# The default for durations. From 10 ms to 10 s, no bound is over 1.5 times the one before it.
DEFAULT_BUCKETS = tuple(
    sorted((*COARSE_BUCKETS, 0.015, 0.02, 0.035, 0.15, 0.2, 0.35, 1.5, 2.0, 3.5))
)

KSERVE_STEPS = {
    **{name: name for name in ("preprocess", "explain", "predict", "postprocess")},
    "decode_request": "preprocess",
    "inference": "predict",
    "explain_handle": "explain",
    "encode_response": "postprocess",
}
"""The steps that count in KServe's four histograms, each with KServe's name for it."""


@dataclass(frozen=True, eq=False)
class MetricDefinition:
    """A metric's meaning, apart from any exporter.

    Attributes:
        name: OpenTelemetry's name for it.
        unit: In OpenTelemetry's notation.
        labels: Those that follow the schema's.
        per_model: False for a metric of the process, which has only the host's and the constant
            labels from the schema.
        inference_only: Whether requests that are no inference requests are left out of it.
        takes_largest: True for a gauge whose value for a server is its workers' largest, and not
            their sum.
        buckets: A histogram's upper bounds. Durations leave this out, and get the exporter's.
    """

    name: str
    kind: Literal["histogram", "counter", "gauge"]
    unit: str
    help: str
    labels: tuple[str, ...] = ()
    per_model: bool = True
    inference_only: bool = True
    takes_largest: bool = False
    buckets: tuple[float, ...] = ()

    @property
    def prometheus_name(self) -> str:
        """The name that OpenTelemetry's own mapping to Prometheus would give it."""
        name = self.name.replace(".", "_") + ("_seconds" if self.unit == "s" else "")
        return name + ("_total" if self.kind == "counter" else "")


STEP_DURATION = MetricDefinition(
    "stepwatch.step.duration", "histogram", "s", "Duration of each run of a step.", ("step",)
)
STEP_SHARED = MetricDefinition(
    "stepwatch.step.shared",
    "counter",
    "s",
    "Time of requests in a step that its samples lack, as for the other requests of a batch.",
    ("step",),
)
STEP_EXCLUDED = MetricDefinition(
    "stepwatch.step.excluded",
    "counter",
    "s",
    "Time in a step's samples that belongs to other steps, to a wait or to no request.",
    ("step",),
)
STEP_ERRORS = MetricDefinition(
    "stepwatch.step.errors", "counter", "{error}", "Steps that raised.", ("step", "error_type")
)
REQUEST_DURATION = MetricDefinition(
    "stepwatch.request.duration",
    "histogram",
    "s",
    "Time from a request's arrival to the last byte of its reply.",
    ("method", "route", "status", "outcome"),
)
REQUEST_BYTES = MetricDefinition(
    "stepwatch.request.bytes",
    "counter",
    "By",
    "Bytes read from request bodies.",
    ("route",),
)
REPLY_BYTES = MetricDefinition(
    "stepwatch.reply.bytes", "counter", "By", "Bytes sent in reply bodies.", ("route",)
)
REQUEST_LOOP_LAG = MetricDefinition(
    "stepwatch.request.loop_lag",
    "counter",
    "s",
    "Time of requests in which the event loop was held, by any code.",
)
BATCH_SIZE = MetricDefinition(
    "stepwatch.batch.size",
    "histogram",
    "{request}",
    "Requests in each batch.",
    buckets=tuple(2.0**power for power in range(11)),
)
REQUESTS_IN_FLIGHT = MetricDefinition(
    "stepwatch.requests.in_flight",
    "gauge",
    "{request}",
    "Requests being served now.",
    per_model=False,
)
REQUESTS_WAITING = MetricDefinition(
    "stepwatch.requests.waiting",
    "gauge",
    "{request}",
    "Requests in a declared wait now.",
    per_model=False,
)
OLDEST_OPEN = MetricDefinition(
    "stepwatch.requests.oldest_open",
    "gauge",
    "s",
    "Age of the oldest open request. That of a stream counts from when it last sent anything.",
    per_model=False,
    takes_largest=True,
)
EVENT_LOOP_LAG = MetricDefinition(
    "stepwatch.event_loop.lag",
    "histogram",
    "s",
    "How late the event loop ran a timer.",
    per_model=False,
)
EVENT_LOOP_HELD = MetricDefinition(
    "stepwatch.event_loop.held",
    "counter",
    "s",
    "Estimated time for which each route and step held the event loop.",
    ("route", "step"),
    per_model=False,
)
GC_PAUSE = MetricDefinition(
    "stepwatch.gc.pause",
    "histogram",
    "s",
    "Duration of each run of the garbage collector.",
    ("generation",),
    per_model=False,
)
THREAD_POOL_BUSY = MetricDefinition(
    "stepwatch.thread_pool.busy",
    "gauge",
    "{thread}",
    "Threads of a pool that are working now.",
    ("pool",),
    per_model=False,
)
THREAD_POOL_WAITING = MetricDefinition(
    "stepwatch.thread_pool.waiting",
    "gauge",
    "{call}",
    "Calls that wait for a thread of a pool now.",
    ("pool",),
    per_model=False,
)
RESOURCE_BUSY = MetricDefinition(
    "stepwatch.resource.busy",
    "counter",
    "s",
    "Estimated time for which each resource's slots were occupied, added up over its slots.",
    ("resource", "pool"),
    per_model=False,
)
RESOURCE_SLOTS = MetricDefinition(
    "stepwatch.resource.slots",
    "gauge",
    "{slot}",
    "How many requests can use each resource at once.",
    ("resource", "pool"),
    per_model=False,
)
CAUSE_TIME = MetricDefinition(
    "stepwatch.cause",
    "counter",
    "s",
    "Estimated time of requests, by its cause and the step behind that.",
    ("step", "cause"),
)

FIELD_METRICS = {
    "queue": MetricDefinition(
        "stepwatch.queue.duration", "histogram", "s", "A request's time in declared waits."
    ),
    "first_chunk": MetricDefinition(
        "stepwatch.time_to_first_chunk",
        "histogram",
        "s",
        "Time from arrival to a stream's first chunk.",
    ),
    "first_token": MetricDefinition(
        "stepwatch.time_to_first_token",
        "histogram",
        "s",
        "Time from arrival to the first token that the app reported.",
    ),
    "time_per_token": MetricDefinition(
        "stepwatch.time_per_output_token",
        "histogram",
        "s",
        "A request's mean time between output tokens.",
    ),
    "tokens": MetricDefinition(
        "stepwatch.output_tokens", "counter", "{token}", "Output tokens that the app reported."
    ),
    "server_queue": MetricDefinition(
        "stepwatch.server_queue",
        "histogram",
        "s",
        "A request's wait at this host, before the server called the app.",
        inference_only=False,
    ),
    "proxy_queue": MetricDefinition(
        "stepwatch.proxy_queue",
        "histogram",
        "s",
        "A request's wait at a proxy, as its header says.",
        inference_only=False,
    ),
}
"""The metrics that take one field of a request's record, when it is not None."""

field_values = attrgetter(*FIELD_METRICS, "_server_queue_estimate")
NO_FIELD_VALUES = (None,) * (len(FIELD_METRICS) + 1)
_PROXY_WAIT_AT, _SERVER_WAIT_AT = map(list(FIELD_METRICS).index, ("proxy_queue", "server_queue"))


def optional_samples(
    record: RequestRecord,
) -> Iterator[tuple[MetricDefinition, tuple[str, ...], float]]:
    """Yield the metric, its own labels' values and the value, for what only some requests have.

    There is nothing if `field_values` gives `NO_FIELD_VALUES` and the record has no causes.
    """
    *values, estimate = field_values(record)
    if estimate is not None:
        # Long waits at the server are measured more often than short ones, so without the other
        # requests the histogram's mean would be too high. A proxy's figure includes such a wait.
        if record.proxy_queue is not None:
            estimate = min(estimate, record.proxy_queue)
            values[_PROXY_WAIT_AT] -= estimate
        values[_SERVER_WAIT_AT] = estimate
    for metric, value in zip(FIELD_METRICS.values(), values, strict=True):
        if value is not None and (record.inference or not metric.inference_only):
            yield metric, (), value
    for each in record.causes or ():
        weight = 1.0 if each.cause in ("proxy_queue", "server_queue") else record.sample_weight
        yield CAUSE_TIME, (each.step or "", each.cause), each.seconds * weight


RECORD_METRICS = (
    STEP_DURATION,
    STEP_SHARED,
    STEP_EXCLUDED,
    STEP_ERRORS,
    REQUEST_DURATION,
    REQUEST_BYTES,
    REPLY_BYTES,
    REQUEST_LOOP_LAG,
    *FIELD_METRICS.values(),
    BATCH_SIZE,
    CAUSE_TIME,
)
"""The metrics that an exporter works out from records."""

PROCESS_METRICS = (
    REQUESTS_IN_FLIGHT,
    REQUESTS_WAITING,
    OLDEST_OPEN,
    EVENT_LOOP_LAG,
    EVENT_LOOP_HELD,
    GC_PAUSE,
    THREAD_POOL_BUSY,
    THREAD_POOL_WAITING,
    RESOURCE_BUSY,
    RESOURCE_SLOTS,
)
"""The metrics that describe the process. They are kept in the store, whatever the exporters."""

LEGACY_COUNTERS = {
    "ts_inference_requests_total": "Inference requests.",
    "ts_inference_latency_microseconds": "Total latency of ok requests, queue time included.",
    "ts_queue_latency_microseconds": "Total time of ok requests before steps and in queues.",
}
"""TorchServe's three counters, with their help texts. They exist in Prometheus only."""
