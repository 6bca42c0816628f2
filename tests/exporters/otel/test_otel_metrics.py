"""The instruments, and their agreement with every other exporter."""

import io
import json
import logging
import random
import re
from collections import Counter
from contextlib import nullcontext, suppress

import pytest
from opentelemetry.sdk.metrics import AlwaysOnExemplarFilter, MeterProvider
from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio
from opentelemetry.trace import NoOpTracerProvider

from stepwatch import (
    DimensionSchema,
    batch,
    configure,
    enqueue,
    instrument,
    report_tokens,
    request,
    set_labels,
    set_model,
    step,
    timed_step,
)
from stepwatch._core import catalog
from stepwatch._core.warnings import flush_warnings
from stepwatch.exporters import (
    JsonLogExporter,
    LatencyLogExporter,
    OpenTelemetryExporter,
    PrometheusExporter,
    TorchServeExporter,
)
from support import ROOT, Scrape, answer, call, eventually, run_script, scrape

pytestmark = pytest.mark.anyio


async def stream(send, chunks):
    await send({"type": "http.response.start", "status": 200, "headers": []})
    for chunk in chunks:
        await send({"type": "http.response.body", "body": chunk, "more_body": True})
    await send({"type": "http.response.body"})


def test_steps_of_20_and_800_ms_fall_in_different_buckets_with_no_views(sdk, clock):
    sdk.configure(clock=clock)
    for seconds in (0.02, 0.8):
        with step("predict"):
            clock.advance(seconds)
    (metric,) = sdk.metrics("stepwatch.step.duration")
    (point,) = metric.data.data_points
    filled = [
        bound for bound, n in zip(point.explicit_bounds, point.bucket_counts, strict=False) if n
    ]
    assert (metric.unit, filled, point.sum) == ("s", [0.02, 1.0], pytest.approx(0.82))


async def test_one_chunk_or_5000_make_as_many_spans_and_lines(sdk, caplog):
    @timed_step
    def generate(count):
        for _ in range(count):
            report_tokens()
            yield b"x"

    async def app(scope, receive, send):
        await stream(send, generate(int(scope["path"][1:])))

    caplog.set_level(logging.INFO, "json")
    app = sdk.instrument(app, JsonLogExporter(logging.getLogger("json")))
    for done, count in enumerate((1, 5000), 1):
        assert len((await call(app, "GET", f"/{count}")).body) == count
        assert (len(sdk.spans), len(caplog.records)) == (2 * done, done)


async def test_all_exporters_agree(sdk, clock, seen, caplog, complaints, tmp_path):
    rng = random.Random(6)

    def work(name):
        with step(name):
            clock.advance(rng.choice([0.0003, 0.02, 0.8, 90]))
            if rng.random() < 0.1:
                raise rng.choice([KeyError, OSError])

    def tokens():
        for _ in range(3):
            clock.advance(0.05)
            report_tokens()
            yield b"x"

    async def app(scope, receive, send):
        if scope["method"] == "GET":
            return await answer(send)
        work("preprocess")
        set_model(f"model-{rng.randrange(5)}")
        set_labels(tenant=rng.choice("ab"))
        with batch([enqueue()]):
            work("predict")
        await (
            stream(send, tokens()) if rng.random() < 0.3 else answer(send, rng.choice([200, 422]))
        )
        work("audit")

    prometheus, lines = PrometheusExporter(registry=None, kserve_names=False), io.StringIO()
    torchserve = TorchServeExporter(mode="prometheus", log_dir=tmp_path)
    schema = DimensionSchema(constant={"region": "eu"}, per_request=["tenant"], max_label_sets=6)
    others = prometheus, JsonLogExporter(lines), LatencyLogExporter(), torchserve, seen
    caplog.set_level(logging.INFO, "stepwatch.trace")
    with sdk.configure(*others, schema=schema, clock=clock) as recorder:
        app = instrument(app, recorder=recorder, metrics_path=None)
        for number in range(240):
            with suppress(KeyError, OSError):
                await call(app, "POST" if number % 6 else "GET", "/run")
        merged = await scrape(recorder.metrics_app)

    assert "max_label_sets" in complaints.pop()
    page = Scrape(prometheus.render())
    counts = page.series("stepwatch_request_duration_seconds_count")
    started_at_zero = [labels.items() for labels, count in counts if not count]
    assert as_prometheus(sdk) == {
        (name, frozenset(labels.items())): pytest.approx(value)
        for name, labels, value in page.samples
        if name.startswith("stepwatch_") and not any(z <= labels.items() for z in started_at_zero)
    }
    signals = ("gc.pause", "lag", "thread_pool.busy", "thread_pool.waiting")  # They come in time.
    assert {metric.name for metric in sdk.metrics() if not metric.name.endswith(signals)} == {
        f"stepwatch.{name}"
        for name in "step.duration step.errors request.duration requests.in_flight "
        "requests.waiting queue.duration time_to_first_chunk time_per_output_token output_tokens "
        "batch.size dropped step.excluded time_to_first_token reply.bytes "
        "requests.oldest_open".split()
    }
    assert sdk.count("stepwatch.request.duration", model_name="_other") > 0

    logged = [json.loads(line) for line in lines.getvalue().splitlines()]
    traced = [r.getMessage() for r in caplog.records if r.name == "stepwatch.trace"]
    outcomes = Counter(record.outcome for record in seen.requests if record.inference)
    assert (outcomes.total(), len(outcomes)) == (200, 3)
    assert Counter(line["outcome"] for line in logged) == outcomes
    assert Counter(line.rpartition(" ")[2] for line in traced) == outcomes
    assert Counter(span.attributes["outcome"] for span in sdk.servers) == outcomes
    for outcome, count in outcomes.items():
        assert sdk.count("stepwatch.request.duration", method="POST", outcome=outcome) == count
    assert page.total("ts_inference_requests_total") == 200
    assert merged.total("ts_inference_requests_total") == 200  # TorchServe's own family wins.
    assert sum(merged.total(f"Requests{digit}XX") for digit in "245") == len(seen.requests) == 240
    for name, count in Counter(each.name for each in seen.steps).items():
        assert len(sdk.named(name)) == sdk.count("stepwatch.step.duration", step=name) == count


def test_the_docs_list_every_metric():
    page = (ROOT / "docs" / "reference" / "metrics.md").read_text()
    for metric in (*catalog.RECORD_METRICS, *catalog.PROCESS_METRICS):
        row = f"`{metric.prometheus_name}` | `{metric.name}` `{metric.unit}` | {metric.kind} |"
        assert row in page


def as_prometheus(sdk):
    """Return the SDK's points under the names that the specification's mapping gives them."""
    samples = {}
    for metric in sdk.metrics():
        name = metric.name.replace(".", "_") + "_seconds" * (metric.unit == "s")
        for point in metric.data.data_points:
            labels = frozenset(point.attributes.items())
            if hasattr(point, "value"):
                is_counter = getattr(metric.data, "is_monotonic", False)  # A gauge does not say.
                samples[name + "_total" * is_counter, labels] = point.value
                continue
            samples[f"{name}_count", labels], samples[f"{name}_sum", labels] = (
                point.count,
                point.sum,
            )
            for at, bound in enumerate([*point.explicit_bounds, "+Inf"]):
                bucket = labels | {("le", str(bound))}
                samples[f"{name}_bucket", bucket] = sum(point.bucket_counts[: at + 1])
    return samples


async def test_one_trace_id_is_in_the_json_line_and_in_both_kinds_of_exemplar(sdk):
    async def app(scope, receive, send):
        with step("predict"):
            pass
        await answer(send)

    prometheus, lines = PrometheusExporter(exemplars=True), io.StringIO()
    with sdk.configure(prometheus, JsonLogExporter(lines)) as recorder:
        await call(instrument(app, recorder=recorder), headers={"x-request-id": "abc"})
    trace_id = f"{sdk.servers[0].context.trace_id:032x}"
    assert json.loads(lines.getvalue())["trace_id"] == trace_id
    page = prometheus.render(openmetrics=True).decode().splitlines()
    marked = {line.partition("{")[0] for line in page if f'trace_id="{trace_id}"' in line}
    assert marked >= {f"stepwatch_{kind}_duration_seconds_bucket" for kind in ("step", "request")}
    metrics = {metric.name: metric.data.data_points[0] for metric in sdk.metrics()}
    for kind, span in (("step", sdk.span("predict")), ("request", sdk.servers[0])):
        (exemplar,) = metrics[f"stepwatch.{kind}.duration"].exemplars
        assert exemplar.span_id == span.context.span_id


@pytest.mark.parametrize("tracing", ["ours", "the app's", "both"])
def test_exemplars_link_only_to_traces_that_were_kept(make_sdk, clock, seen, tracing):
    sdk = make_sdk(AlwaysOnExemplarFilter(), sampler=ParentBasedTraceIdRatio(0.4))
    tracers = NoOpTracerProvider() if tracing == "the app's" else sdk.tracers
    exporter = OpenTelemetryExporter(tracer_provider=tracers, meter_provider=sdk.meters)
    prometheus = PrometheusExporter(exemplars=True, buckets=range(1, 60))
    configure(exporters=[exporter, prometheus, seen], clock=clock)
    for number in range(50):
        own_span = nullcontext() if tracing == "ours" else sdk.tracer.start_as_current_span("app")
        with own_span, request(), step(f"step-{number}"):
            clock.advance(number + 0.5)

    kept = {f"{span.context.trace_id:032x}" for span in sdk.spans}
    assert set() < kept < {record.trace_id for record in seen.requests}
    assert all(record.trace_id for record in seen.requests)
    page = prometheus.render(openmetrics=True).decode()
    for kind in ("step", "request"):
        lines = "\n".join(re.findall(rf"(?m)^stepwatch_{kind}_duration.* # .*", page))
        assert lines.count("request_id=") == 50
        assert set(re.findall(r'trace_id="(\w+)"', lines)) == kept
    exemplars = [
        each for point in sdk.points("stepwatch.step.duration") for each in point.exemplars
    ]
    assert {f"{each.trace_id:032x}" for each in exemplars if each.trace_id} == kept


def test_a_provider_that_fails_is_tried_once_and_reported_once(complaints, seen):
    class Broken(MeterProvider):
        def get_meter(self, *args, **kwargs):
            tries.append(1)
            raise RuntimeError("broken")

    tries = []
    configure(
        exporters=[OpenTelemetryExporter(meter_provider=Broken(shutdown_on_exit=False)), seen]
    )
    for _ in range(50):
        with request(), step("predict"):
            pass
    assert (len(tries), len(seen.requests)) == (1, 50)
    assert "could not start: broken" in eventually(lambda: complaints and complaints.pop())


def test_gauges_add_up_over_the_recorders_of_one_provider_only(sdk, make_sdk):
    elsewhere = make_sdk()
    first = sdk.configure()
    with request():
        second = sdk.configure()
        with request():
            ticket = enqueue()
            third = elsewhere.configure()
            with request():
                assert sdk.value("stepwatch.requests.in_flight") == 2
                assert sdk.value("stepwatch.requests.waiting") == 1
                assert elsewhere.value("stepwatch.requests.in_flight") == 1
    assert [point.value for point in sdk.points("stepwatch.requests.in_flight")] == [0]
    for each in (ticket, first, second, third):
        each.close()


def test_closing_leaves_the_providers_running_and_use_goes_on(sdk):
    recorder = sdk.configure()
    for count in (1, 2):
        with request(), step("predict"):
            pass
        recorder.close()
        assert sdk.count("stepwatch.step.duration") == len(sdk.named("predict")) == count


def test_a_no_op_tracer_provider_leaves_only_metrics(sdk):
    exporter = OpenTelemetryExporter(
        tracer_provider=NoOpTracerProvider(), meter_provider=sdk.meters
    )
    configure(exporters=[exporter])
    with sdk.tracer.start_as_current_span("own"), request(), step("predict"):
        sdk.tracer.start_span("inside").end()
    assert sdk.ancestors(sdk.span("inside")) == ["own"]
    assert (len(sdk.spans), sdk.count("stepwatch.step.duration")) == (2, 1)


def test_a_wrong_provider_is_refused(sdk):
    with pytest.raises(TypeError, match="tracer_provider must be a TracerProvider"):
        OpenTelemetryExporter(tracer_provider=sdk.tracer)
    with pytest.raises(TypeError, match="meter_provider must be a MeterProvider object"):
        OpenTelemetryExporter(meter_provider=MeterProvider)


@pytest.mark.server
def test_global_providers_may_be_set_after_first_use(tmp_path):
    result = run_script(
        tmp_path,
        """
        import sys
        from stepwatch import configure, request, step

        def serve():
            with request(), step("predict"):
                pass

        configure()
        serve()
        assert not [name for name in sys.modules if name.startswith("opentelemetry")]

        from stepwatch.exporters import OpenTelemetryExporter
        configure(exporters=[OpenTelemetryExporter()])
        serve()
        assert "opentelemetry.sdk" not in sys.modules

        from opentelemetry import metrics, trace
        from opentelemetry.sdk.metrics import MeterProvider
        from opentelemetry.sdk.metrics.export import InMemoryMetricReader
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

        metrics.set_meter_provider(MeterProvider([reader := InMemoryMetricReader()]))
        trace.set_tracer_provider(tracers := TracerProvider())
        console = ConsoleSpanExporter(formatter=lambda span: span.name + " ")
        tracers.add_span_processor(SimpleSpanProcessor(console))
        serve()
        (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
        points = {metric.name: metric.data.data_points[0] for metric in scope.metrics}
        steps = points["stepwatch.step.duration"]
        print(steps.count, steps.explicit_bounds[0], points["stepwatch.requests.in_flight"].value)
        """,
    )
    assert (result.stdout, result.stderr) == ("predict request 1 0.0001 0\n", "")


def test_max_series_folds_what_a_scrape_folds_and_a_removal_frees_room(sdk, complaints):
    prometheus = PrometheusExporter(registry=None)
    recorder = sdk.configure(prometheus, schema=DimensionSchema(max_series=2))

    def serve(model):
        with recorder.request(model_name=model):
            for name in "abcd":
                with step(name):
                    pass
        points = sdk.points("stepwatch.step.duration", model_name=model)
        return {each.attributes["step"]: each.count for each in points}

    assert serve("old") == {"a": 1, "b": 1, "_other": 2}
    assert serve("old") == Scrape(prometheus.render()).by(
        "stepwatch_step_duration_seconds_count", "step"
    )
    assert serve("crowded out") == {"_other": 4}
    recorder.remove_model("old")
    assert serve("new") == {"a": 1, "b": 1, "_other": 2}
    flush_warnings(30)
    complaints[:] = [each for each in complaints if "raise max_series" not in each]


def test_schemas_with_the_same_values_keep_their_own_label_names(sdk):
    exporter = sdk.exporter()
    for name in ("zone", "rack"):
        configure(exporters=[exporter], schema=DimensionSchema(constant={name: "a"}))
        with step("load"):
            pass
    counts = [sdk.count("stepwatch.step.duration", **{name: "a"}) for name in ("zone", "rack")]
    assert counts == [1, 1]
