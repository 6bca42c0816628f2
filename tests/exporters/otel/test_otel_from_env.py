"""`from_env()`, in fresh processes, over real OTLP to a receiver on loopback."""

import gzip
import json
import re
import sys
import textwrap
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec
from pathlib import Path

import grpc
import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.metrics.v1.metrics_pb2 import AGGREGATION_TEMPORALITY_DELTA
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from stepwatch.exporters import OpenTelemetryExporter
from support import ROOT, eventually, free_port, run_script, serve

APPS = Path(__file__).parent / "apps"
PRELUDE = """
import json, os, sys, threading, time
from stepwatch import configure, request, step
from stepwatch.exporters import OpenTelemetryExporter, PrometheusExporter

def serve(name="predict"):
    with request(model_name="resnet"), step(name):
        pass
"""


def plain(attributes):
    return {each.key: each.value.ListFields()[0][1] for each in attributes}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        collector = self.server
        body = self.rfile.read(int(self.headers["content-length"]))
        if not collector.answering.is_set():
            self.close_connection = collector.answering.wait(60)
            return
        body = gzip.decompress(body) if self.headers["content-encoding"] == "gzip" else body
        collector.posts.append((self.path, self.headers))
        (collector.add_spans if self.path.endswith("traces") else collector.add_metrics)(body)
        self.send_response(collector.status)
        self.send_header("content-length", "0")
        self.end_headers()

    def log_message(self, *args):
        pass


class Collector(ThreadingHTTPServer):
    status = 200

    def __init__(self):
        # Some tests close it early, and no other test's server may then get its port.
        super().__init__(("127.0.0.1", free_port()), Handler)
        self.posts, self.spans, self.metrics = [], [], []
        self.answering = threading.Event()
        self.answering.set()
        self.url = f"http://127.0.0.1:{self.server_port}"

    def add_spans(self, body, _=None):
        for part in ExportTraceServiceRequest.FromString(body).resource_spans:
            resource = plain(part.resource.attributes)
            self.spans += [(resource, span) for each in part.scope_spans for span in each.spans]
        return b""

    def add_metrics(self, body, _=None):
        for part in ExportMetricsServiceRequest.FromString(body).resource_metrics:
            resource = plain(part.resource.attributes)
            self.metrics += [(resource, m) for each in part.scope_metrics for m in each.metrics]
        return b""

    def named(self, name):
        return [span for _, span in self.spans if span.name == name]

    def totals(self, name, **labels):
        """Return the last cumulative count that each instance sent."""
        totals = {}
        for resource, metric in self.metrics:
            if metric.name == name:
                points = [*metric.histogram.data_points, *metric.sum.data_points]
                totals[resource["service.instance.id"]] = sum(
                    point.count if hasattr(point, "count") else point.as_int
                    for point in points
                    if labels.items() <= plain(point.attributes).items()
                )
        return totals


@pytest.fixture(autouse=True)
def collector(_isolated, monkeypatch):
    with Collector() as server:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", server.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield server
        server.answering.set()
        server.shutdown()
        thread.join()


@pytest.fixture
def over_grpc(collector, monkeypatch):
    """Have the collector listen for gRPC too, and send there."""
    services = {"trace.v1.Trace": collector.add_spans, "metrics.v1.Metrics": collector.add_metrics}
    handlers = [
        grpc.method_handlers_generic_handler(
            f"opentelemetry.proto.collector.{name}Service",
            {"Export": grpc.unary_unary_rpc_method_handler(add)},
        )
        for name, add in services.items()
    ]
    with ThreadPoolExecutor(1) as pool:
        server = grpc.server(pool, handlers)
        port = server.add_insecure_port("127.0.0.1:0")
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{port}")
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
        server.start()
        yield
        server.stop(None).wait()


@pytest.fixture
def run(tmp_path):
    return lambda source, **env: run_script(tmp_path, PRELUDE + textwrap.dedent(source), env=env)


@pytest.mark.server
def test_the_standard_variables_apply_and_exit_flushes(collector, run):
    result = run(
        """
        configure(exporters=[OpenTelemetryExporter.from_env()])
        assert threading.active_count() == 1
        serve()
        """,
        OTEL_SERVICE_NAME="ranker",
        OTEL_RESOURCE_ATTRIBUTES="deployment.environment.name=prod,service.instance.id=pod-7",
        OTEL_EXPORTER_OTLP_ENDPOINT=f" {collector.url}/base/\r",
        OTEL_EXPORTER_OTLP_METRICS_ENDPOINT=f"{collector.url}/exact",
        OTEL_EXPORTER_OTLP_HEADERS="x-team=ml",
        OTEL_EXPORTER_OTLP_COMPRESSION="gzip",
        OTEL_EXPORTER_OTLP_PROTOCOL="HTTP/protobuf ",
        OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE="delta",
        OTEL_TRACES_EXPORTER="",
    )
    assert result.stderr == ""
    assert {(path, h["x-team"], h["content-encoding"]) for path, h in collector.posts} == {
        ("/base/v1/traces", "ml", "gzip"),
        ("/exact", "ml", "gzip"),
    }
    (resource,) = {frozenset(each.items()) for each, _ in collector.spans + collector.metrics}
    resource = dict(resource)
    assert (resource["service.name"], resource["deployment.environment.name"]) == ("ranker", "prod")
    assert resource["service.instance.id"] == f"pod-7-{resource['process.pid']}"
    (server,), (predict,) = collector.named("request"), collector.named("predict")
    assert predict.parent_span_id == server.span_id
    assert plain(predict.attributes)["model_name"] == "resnet"
    (steps,) = [m for _, m in collector.metrics if m.name == "stepwatch.step.duration"]
    assert (steps.unit, steps.histogram.data_points[0].explicit_bounds[0]) == ("s", 0.0001)
    assert steps.histogram.aggregation_temporality == AGGREGATION_TEMPORALITY_DELTA


UVICORN = "-m uvicorn otlp_app:app --port {port} --workers 2 --no-access-log"
GUNICORN = "-m gunicorn otlp_app:app -b 127.0.0.1:{port} -w 2 -k uvicorn_worker.UvicornWorker"


@pytest.mark.server
@pytest.mark.parametrize(
    ("command", "env"),
    [
        (UVICORN, {"FASTAPI_OTEL_AUTO_CONFIGURE": "true"}),
        (f"{GUNICORN} --preload", {}),
        (f"{GUNICORN} --preload", {"WARM_UP": "1"}),
        (f"{GUNICORN} --preload", {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}),
    ],
    ids=["uvicorn beside FastAPI's own set-up", "gunicorn", "gunicorn after a warm-up", "gRPC"],
)
def test_each_worker_sends_its_own_share_once(collector, command, env, request):
    if "grpc" in env.values():
        request.getfixturevalue("over_grpc")
    served = Counter()
    with serve(*command.split(), cwd=APPS, env=env) as server, ThreadPoolExecutor(4) as pool:

        def both_have_served():
            served.update(pool.map(lambda _: server.client.post("/run").json(), range(12)))
            return len(served) == 2

        eventually(both_have_served)
        server.stop()
        assert "Traceback" not in server.log

    steps = [(resource, span) for resource, span in collector.spans if span.name == "predict"]
    assert Counter(resource["process.pid"] for resource, _ in steps) == served
    shares = Counter(resource["service.instance.id"] for resource, _ in steps)
    assert sorted(shares.values()) == sorted(served.values())
    assert +Counter(collector.totals("stepwatch.step.duration", step="predict")) == shares
    assert collector.totals("app.queries") == shares
    warm_ups = collector.totals("stepwatch.step.duration", step="warm_up")
    assert sum(warm_ups.values()) == len(collector.named("warm_up")) == ("WARM_UP" in env)

    servers = [span for span in collector.named("POST /run") if span.kind == Span.SPAN_KIND_SERVER]
    assert sorted(span.trace_id for span in servers) == sorted(span.trace_id for _, span in steps)
    assert {span.parent_span_id for span in collector.named("query")} == {
        span.span_id for _, span in steps
    }
    http = [m for _, m in collector.metrics if m.name == "http.server.request.duration"]
    points = [point for metric in http for point in metric.histogram.data_points]
    posts = sum(p.count for p in points if plain(p.attributes)["http.request.method"] == "POST")
    assert posts == (served.total() if find_spec("fastapi.telemetry") else 0)


@pytest.mark.server
def test_data_goes_at_the_interval_also_after_close(collector, run, tmp_path):
    source = """
        recorder = configure(exporters=[OpenTelemetryExporter.from_env()])
        serve()
        recorder.close()
        serve()
        while not os.path.exists("received"):
            time.sleep(0.02)
    """
    with ThreadPoolExecutor() as pool:
        script = pool.submit(
            run, source, OTEL_METRIC_EXPORT_INTERVAL="100", OTEL_BSP_SCHEDULE_DELAY="100"
        )
        try:
            eventually(lambda: [*collector.totals("stepwatch.step.duration").values()] == [2])
            eventually(lambda: len(collector.named("predict")) == 2)
        finally:
            (tmp_path / "received").touch()
    assert script.result().stderr == ""


@pytest.mark.server
def test_the_example_in_the_docs(collector, run):
    page = (ROOT / "docs" / "opentelemetry.md").read_text()
    (example,) = re.findall(r"(?s)<!-- integration -->\n```python\n(.*?)```", page)
    post = "asyncio.run(call(app, 'POST', '/predict'))"
    path = f"sys.path.append({str(ROOT / 'tests')!r})"
    run(f"{example}import asyncio\n{path}\nfrom support import call\n{post}")
    assert len(collector.named("predict")) == len(collector.named("POST /predict")) == 1


@pytest.mark.server
def test_global_providers_that_are_already_set_are_left_alone(collector, run):
    result = run(
        """
        from opentelemetry import metrics, trace
        from opentelemetry.sdk.metrics import MeterProvider
        from opentelemetry.sdk.trace import TracerProvider

        trace.set_tracer_provider(tracers := TracerProvider())
        metrics.set_meter_provider(meters := MeterProvider())
        for _ in range(2):
            with configure(exporters=[OpenTelemetryExporter.from_env()]):
                serve()
        assert (trace.get_tracer_provider(), metrics.get_meter_provider()) == (tracers, meters)
        """
    )
    assert result.stderr == ""
    assert [*collector.totals("stepwatch.step.duration").values()] == [2]
    assert len(collector.named("predict")) == 2


@pytest.mark.server
@pytest.mark.parametrize(
    ("env", "paths"),
    [
        ({"OTEL_SDK_DISABLED": " True"}, set()),
        ({"OTEL_TRACES_EXPORTER": "None"}, {"/v1/metrics"}),
        ({"OTEL_METRICS_EXPORTER": "none"}, {"/v1/traces"}),
        ({"OTEL_TRACES_EXPORTER": "none", "OTEL_METRICS_EXPORTER": "none"}, set()),
        ({"OTEL_TRACES_SAMPLER": "always_off"}, {"/v1/metrics"}),
    ],
)
def test_what_is_turned_off_is_not_sent(collector, run, env, paths):
    source = "configure(exporters=[OpenTelemetryExporter.from_env()]); serve()"
    result = run(f"{source}; print('otlp' in str(threading.enumerate()))", **env)
    assert (result.stdout, result.stderr) == (f"{bool(paths)}\n", "")
    assert {path for path, _ in collector.posts} == paths


@pytest.mark.server
def test_what_cannot_be_followed_gets_a_warning_and_the_rest_is_sent(collector, run):
    warned = {
        "OTEL_TRACES_EXPORTER": ("Console, otlp,", "'console'.*traces over OTLP"),
        "OTEL_METRICS_EXPORTER": ("otlp,prometheus", r"add PrometheusExporter\(\)"),
        "OTEL_METRICS_EXEMPLAR_FILTER": ("never", "trace_based or always_on or always_off"),
        "OTEL_EXPORTER_OTLP_METRICS_PROTOCOL": ("http/json", "http/protobuf or grpc"),
        "OTEL_METRIC_EXPORT_INTERVAL": ("10s", "60000 is used.*whole number"),
        "OTEL_BSP_MAX_QUEUE_SIZE": ("0", "2048 is used.*whole number"),
        "OTEL_CONFIG_FILE": ("otel.yaml", "is ignored"),
    }
    env = {name: value for name, (value, _) in warned.items()}
    result = run("configure(exporters=[OpenTelemetryExporter.from_env()]); serve()", **env)
    assert {path for path, _ in collector.posts} == {"/v1/traces", "/v1/metrics"}
    assert len(result.stderr.splitlines()) == len(warned)
    for name, (_, message) in warned.items():
        assert re.search(f"{name} .*{message}", result.stderr)


@pytest.mark.server
def test_another_exporter_alone_does_not_fall_back_to_otlp(collector, run):
    source = "configure(exporters=[OpenTelemetryExporter.from_env()]); serve()"
    result = run(source, OTEL_METRICS_EXPORTER="prometheus")
    assert {path for path, _ in collector.posts} == {"/v1/traces"}
    assert "It sends no metrics." in result.stderr


OUTAGE = """
    import gc, logging
    from opentelemetry.sdk.trace import ReadableSpan

    logging.disable()
    prometheus = PrometheusExporter(registry=None)
    recorder = configure(exporters=[OpenTelemetryExporter.from_env(), prometheus])
    for _ in range(1000):
        serve()
    gc.collect()
    kept = sum(isinstance(each, ReadableSpan) for each in gc.get_objects())
    began = time.monotonic()
    recorder.close()
    (dropped,) = [each for each in prometheus.collect() if each.name == "stepwatch_dropped"]
    counts = {sample.labels["reason"]: sample.value for sample in dropped.samples}
    print(json.dumps([kept, time.monotonic() - began, counts]))
"""


@pytest.mark.server
@pytest.mark.parametrize("state", ["hung", "down"])
def test_a_lost_collector_holds_up_no_request_no_memory_and_no_shutdown(collector, run, state):
    collector.answering.clear()
    if state == "down":
        collector.shutdown()
        collector.server_close()
    # A request that waited for the collector would outlast the script's time limit.
    result = run(OUTAGE, OTEL_BSP_MAX_QUEUE_SIZE="100", OTEL_EXPORTER_OTLP_TIMEOUT="600")
    kept, closing_seconds, dropped = json.loads(result.stdout)
    assert kept <= 200  # Of 2,000: the queue, and the batch in flight.
    assert closing_seconds < 15
    assert dropped["span_queue_full"] + dropped.get("span_export_error", 0) >= 1800
    assert dropped.get("otlp_stalled") or dropped["metric_export_error"]


@pytest.mark.server
def test_what_a_collector_refuses_is_counted(collector, run):
    collector.status = 400
    patient = "import stepwatch.exporters._otel.exporter as e; e._FLUSH_SECONDS = 60"
    dropped = json.loads(run(f"{patient}\n{textwrap.dedent(OUTAGE)}").stdout)[2]
    assert (dropped["span_export_error"], dropped["metric_export_error"]) == (2000, 1)


FORK_AND_JOIN = """
    import logging, multiprocessing
    from opentelemetry import metrics

    def work():
        with step("child"):
            queries.add(1)

    logging.disable()
    gauge = lambda options: [metrics.Observation(os.getpid())]
    metrics.get_meter("app").create_observable_counter("app.pid", [gauge])
    queries = metrics.get_meter("app").create_counter("app.queries")
    configure(exporters=[OpenTelemetryExporter.from_env()])
    with request():
        queries.add(10)
        metrics.get_meter_provider().force_flush(200)
        child = multiprocessing.get_context("fork").Process(target=work)
        began = time.monotonic()
        child.start(), child.join()
        print(json.dumps([time.monotonic() - began, os.getpid(), child.pid]), flush=True)
    os._exit(0)
"""


@pytest.mark.server
@pytest.mark.parametrize("state", ["hung", "down"])
@pytest.mark.realtime
def test_a_lost_collector_does_not_hold_up_a_child_that_a_request_joins(collector, run, state):
    collector.answering.clear()
    if state == "down":
        collector.shutdown()
        collector.server_close()
    assert json.loads(run(FORK_AND_JOIN).stdout)[0] < 4  # A full flush takes 5 seconds.


@pytest.mark.server
def test_a_forked_child_sends_its_own_counts_and_none_of_its_parents(collector, run):
    patient = "import stepwatch.exporters._otel.exporter as e; e._CHILD_FLUSH_SECONDS = 20"
    source = f"{patient}\n{textwrap.dedent(FORK_AND_JOIN)}".replace("(200)", "(20_000)")
    _, *pids = json.loads(run(source).stdout)
    assert len(collector.named("child")) == 1
    assert sorted(collector.totals("app.queries").values()) == [1, 10]
    assert sorted(collector.totals("app.pid").values()) == sorted(pids)


@pytest.mark.server
@pytest.mark.parametrize("method", ["force_flush", "shutdown"])
def test_the_global_providers_can_be_flushed(collector, run, method):
    run(
        f"""
        from opentelemetry import metrics, trace

        configure(exporters=[OpenTelemetryExporter.from_env()])
        serve()
        for provider in (trace.get_tracer_provider(), metrics.get_meter_provider()):
            assert provider.{method}() is not False
            assert provider.resource.attributes["process.pid"] == os.getpid()
        os._exit(0)
        """
    )
    assert len(collector.named("predict")) == 1
    assert [*collector.totals("stepwatch.step.duration").values()] == [1]


@pytest.mark.server
@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_exponential_histograms_and_no_exemplars(collector, run, protocol, request):
    if protocol == "grpc":
        request.getfixturevalue("over_grpc")
    result = run(
        "configure(exporters=[OpenTelemetryExporter.from_env()]); serve()",
        OTEL_EXPORTER_OTLP_METRICS_DEFAULT_HISTOGRAM_AGGREGATION="base2_exponential_bucket_histogram",
        OTEL_METRICS_EXEMPLAR_FILTER="ALWAYS_OFF",
    )
    assert result.stderr == ""
    (steps,) = [m for _, m in collector.metrics if m.name == "stepwatch.step.duration"]
    (point,) = steps.exponential_histogram.data_points
    assert (point.count, len(point.exemplars), len(collector.named("predict"))) == (1, 0, 1)


@pytest.mark.server
def test_a_start_that_fails_late_leaves_no_thread_and_is_reported_once(collector, run):
    result = run(
        """
        from opentelemetry.sdk import metrics

        def broken(*args, **kwargs):
            raise RuntimeError("broken")

        metrics.MeterProvider = broken
        prometheus = PrometheusExporter(registry=None)
        recorder = configure(exporters=[OpenTelemetryExporter.from_env(), prometheus])
        for _ in range(50):
            serve()
        names = " ".join(each.name.lower() for each in threading.enumerate())
        assert "otel" not in names and "otlp" not in names
        (dropped,) = [each for each in prometheus.collect() if each.name == "stepwatch_dropped"]
        print({each.labels["reason"]: each.value for each in dropped.samples if each.value})
        try:
            recorder.start()
        except RuntimeError as error:
            print(error)
        """
    )
    assert result.stdout == "{'start_error': 1.0}\nbroken\n"
    assert result.stderr.count("could not start") == 1


@pytest.mark.server
def test_the_sdk_is_made_under_no_lock_and_only_one_is_kept(collector, run):
    result = run(
        """
        import logging

        class Handler(logging.Handler):
            def handle(self, record):  # It waits for a thread that is serving its first request.
                logging.getLogger("opentelemetry").removeHandler(self)
                (other := threading.Thread(target=serve, daemon=True)).start()
                other.join(20)
                print(other.is_alive())

        logging.getLogger("opentelemetry").addHandler(Handler())
        configure(exporters=[OpenTelemetryExporter.from_env()])
        serve()
        print(str(threading.enumerate()).count("stepwatch-otlp"))
        """,
        OTEL_RESOURCE_ATTRIBUTES="no pair",  # The SDK logs this as it starts.
    )
    assert result.stdout.split() == ["False", "2"]  # One thread for each signal.
    assert len(collector.named("predict")) == 2
    assert [*collector.totals("stepwatch.step.duration").values()] == [2]


@pytest.mark.parametrize(
    ("name", "value", "fix"),
    [
        ("OTEL_EXPORTER_OTLP_ENDPOINT", "127.0.0.1:1", "must be a URL"),
        ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "http://127.0.0.1:port", "must be a URL"),
        ("OTEL_SPAN_LINK_COUNT_LIMIT", "many", "integer"),
    ],
)
def test_a_bad_variable_is_named_with_its_fix(monkeypatch, name, value, fix):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=f"(?i){name}.*{fix}"):
        OpenTelemetryExporter.from_env()


@pytest.mark.parametrize(("protocol", "extra"), [("http/protobuf", "otlp"), ("grpc", "otlp-grpc")])
def test_the_missing_extra_is_named_unless_nothing_is_sent(monkeypatch, protocol, extra):
    package = f"opentelemetry.exporter.otlp.proto.{protocol[:4]}"
    monkeypatch.setitem(sys.modules, f"{package}.trace_exporter", None)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
    with pytest.raises(ImportError, match=rf'pip install "\.\[{extra}\]"'):
        OpenTelemetryExporter.from_env()
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    assert isinstance(OpenTelemetryExporter.from_env(), OpenTelemetryExporter)
