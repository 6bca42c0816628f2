"""The names and meanings of our metrics, for each exporter that records them."""

from dataclasses import replace

from .._core.checks import BATCH_BUCKETS
from .._core.labels import ERROR_LIMIT, ROUTE_LIMIT, STEP_LIMIT, Labeler
from .._store import Limit, Spec

LEGACY_HELP = {
    "ts_inference_requests_total": "Inference requests.",
    "ts_inference_latency_microseconds": "Total latency of ok requests, queue time included.",
    "ts_queue_latency_microseconds": "Total time of ok requests before steps and in queues.",
}


class Specs:
    def __init__(self, labeler: Labeler, bounds: tuple[float, ...]) -> None:
        def spec(name: str, text: str, *labels: str, limits: tuple[Limit, ...] = ()) -> Spec:
            names, limits = (*labeler.names, *labels), (labeler.limit, *limits)
            if name.endswith("_total"):
                return Spec(f"stepwatch_{name}", "counter", text, names, (), limits)
            return Spec(f"stepwatch_{name}", "histogram", text, names, bounds, limits)

        self.steps = spec(
            "step_duration_seconds", "Duration of each run of a step.", "step", limits=(STEP_LIMIT,)
        )
        # Shown as part of `steps`, but kept apart so that KServe's histograms can leave them out.
        self.inner_steps = replace(self.steps, group="inner")
        self.errors = spec(
            "step_errors_total",
            "Steps that raised.",
            *("step", "error_type"),
            limits=(STEP_LIMIT, ERROR_LIMIT),
        )
        self.requests = spec(
            "request_duration_seconds",
            "Time from a request's arrival to the last byte of its reply.",
            *("method", "route", "status", "outcome"),
            limits=(ROUTE_LIMIT,),
        )
        self.queue = spec("queue_duration_seconds", "The sum of a request's declared waits.")
        self.first_chunk = spec(
            "time_to_first_chunk_seconds", "Time from arrival to a stream's first chunk."
        )
        self.per_token = spec(
            "time_per_output_token_seconds", "A request's mean time between output tokens."
        )
        self.tokens = spec("output_tokens_total", "Output tokens that the app reported.")
        self.batches = replace(spec("batch_size", "Requests in each batch."), bounds=BATCH_BUCKETS)
        # The three ts_* counters in one row, so that a request looks them up once.
        self.legacy = Spec(
            "ts", "counter", "", labeler.names[:3], (), (labeler.model_limit,), "legacy", width=3
        )
