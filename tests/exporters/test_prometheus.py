"""What a scrape says, in code."""

import http.server
import threading
from itertools import pairwise
from math import inf

import pytest
from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    generate_latest,
    push_to_gateway,
    write_to_textfile,
)
from prometheus_client.openmetrics.parser import text_string_to_metric_families as parse_openmetrics

from stepwatch import DimensionSchema, configure, instrument, request, set_labels, step
from stepwatch.exporters import PrometheusExporter
from support import Scrape, answer, call, scrape

KSERVE = "0.005 0.01 0.025 0.05 0.075 0.1 0.25 0.5 0.75 1.0 2.5 5.0 7.5 10.0 +Inf".split()


@pytest.fixture
def served(clock):
    """Return an exporter that has seen one request for each of these durations of predict."""

    def serve(*durations, name="predict", **options):
        exporter = PrometheusExporter(**{"registry": None, **options})
        configure(exporters=[exporter], clock=clock, schema=DimensionSchema(hostname="h"))
        for seconds in durations:
            with request(f"id-{seconds}", model_name="m"), step(name):
                clock.advance(seconds)
        return exporter

    return serve


def test_the_exact_lines(served):
    wanted = [
        "request_predict_seconds_bucket",
        "request_predict_seconds_sum",
        "ts_inference_requests_total",
    ]
    text = served(2, buckets=[1, 5]).render([*wanted, "ts_inference_latency_microseconds"])
    labels = 'model_name="m",model_version="default",hostname="h"'
    assert text.decode().splitlines() == [
        "# HELP request_predict_seconds predict request latency",
        "# TYPE request_predict_seconds histogram",
        f'request_predict_seconds_bucket{{{labels},le="1.0"}} 0.0',
        f'request_predict_seconds_bucket{{{labels},le="5.0"}} 1.0',
        f'request_predict_seconds_bucket{{{labels},le="+Inf"}} 1.0',
        f"request_predict_seconds_sum{{{labels}}} 2.0",
        "# HELP ts_inference_requests_total Inference requests.",
        "# TYPE ts_inference_requests_total counter",
        f"ts_inference_requests_total{{{labels}}} 1.0",
        "# HELP ts_inference_latency_microseconds "
        "Total latency of ok requests, queue time included.",
        "# TYPE ts_inference_latency_microseconds counter",
        f"ts_inference_latency_microseconds{{{labels}}} 2000000.0",
    ]


def test_default_buckets_tell_fast_and_slow_steps_apart(served):
    page = Scrape(served(0.0003, 0.005, 0.05, 90, 400).render())
    buckets = page.by("stepwatch_step_duration_seconds_bucket", "le")
    del buckets["+Inf"]
    assert set(buckets.values()) == {0, 1, 2, 3, 4, 5}
    kserve = page.by("request_predict_seconds_bucket", "le")
    assert list(kserve) == KSERVE
    assert kserve == {**{le: buckets[le] for le in KSERVE[:-1]}, "+Inf": 5}


def test_given_buckets_are_exactly_those(served):
    page = Scrape(served(2, buckets=[1, 2, 5, 10, inf]).render())
    for name in ("stepwatch_step_duration", "stepwatch_request_duration", "request_predict"):
        assert page.by(f"{name}_seconds_bucket", "le") == {
            "1.0": 0,
            "2.0": 1,
            "5.0": 1,
            "10.0": 1,
            "+Inf": 1,
        }


@pytest.mark.parametrize(
    ("name", "kserve"),
    [
        ("decode_request", "preprocess"),
        ("inference", "predict"),
        ("explain_handle", "explain"),
        ("encode_response", "postprocess"),
    ],
)
def test_other_servers_steps_show_under_kserves_names(served, name, kserve):
    assert Scrape(served(2, name=name).render()).total(f"request_{kserve}_seconds_sum") == 2


def test_the_compatible_names_can_be_left_out(served):
    names = {
        sample[0]
        for sample in Scrape(served(1, kserve_names=False, legacy_counters=False).render()).samples
    }
    assert {name.split("_")[0] for name in names} == {"stepwatch"}


@pytest.mark.usefixtures("no_maintenance")
def test_push_and_textfile_have_the_same_samples(served, tmp_path):
    exporter, registry, pushed = served(0.5, 3), CollectorRegistry(), []
    registry.register(exporter)
    write_to_textfile(str(tmp_path / "out.prom"), registry)

    class Gateway(http.server.BaseHTTPRequestHandler):
        def do_PUT(self):
            pushed.append(self.rfile.read(int(self.headers["content-length"])))
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Gateway) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        push_to_gateway(f"127.0.0.1:{server.server_port}", "job", exporter)
    expected = Scrape(exporter.render()).samples
    assert Scrape((tmp_path / "out.prom").read_text()).samples == expected
    assert Scrape(pushed[0]).samples == expected


@pytest.mark.parametrize("openmetrics", [False, True])
def test_the_apps_metrics_are_merged_by_name(served, openmetrics):
    registry = CollectorRegistry()
    Counter("own", "The app's.", registry=registry).inc(3)
    theirs = Histogram("request_predict_seconds", "KServe's.", ["model_name"], registry=registry)
    for name in ("m", "m", "untimed"):
        theirs.labels(name).observe(1)
    before = generate_latest(registry)
    exporter = served(2, registry=registry)
    page = Scrape(exporter.render(openmetrics=openmetrics))
    assert page.by("request_predict_seconds_sum", "model_name") == {"m": 2, "untimed": 1}
    assert page.total("own_total") == 3
    assert page.text.count("# TYPE request_predict_seconds") == 1
    assert generate_latest(registry) == before

    registry.unregister(theirs)
    registry.register(exporter)
    page = Scrape(exporter.render(openmetrics=openmetrics))
    assert page.total("ts_inference_latency_microseconds") == 2e6
    assert page.total("stepwatch_dropped_total") == 0
    types = [line for line in page.text.splitlines() if line.startswith("# TYPE")]
    assert len(types) == len({line.split()[2] for line in types})


def test_a_collector_that_fails_leaves_our_numbers(served):
    class Broken:
        def collect(self):
            raise RuntimeError

    exporter = served(1, registry=Broken())
    assert Scrape(exporter.render()).total("ts_inference_requests_total") == 1
    assert Scrape(exporter.render()).total("stepwatch_dropped_total", reason="registry_error") == 1


def test_exemplars_carry_the_latest_id_of_each_bucket(served, clock):
    exporter = served(0.0625, 4.5, 4, exemplars=True)
    with request("x" * 128, model_name="m"), step("predict"):
        clock.advance(100)
    families = {f.name: f for f in parse_openmetrics(exporter.render(openmetrics=True).decode())}
    for name in ("stepwatch_step_duration_seconds", "stepwatch_request_duration_seconds"):
        found = {
            sample.labels["le"]: (sample.exemplar.labels["request_id"], sample.exemplar.value)
            for sample in families[name].samples
            if sample.exemplar
        }
        assert found == {
            "0.075": ("id-0.0625", 0.0625),
            "5.0": ("id-4", 4),
            "120.0": ("x" * 118, 100),
        }
    assert families["ts_inference_latency_microseconds"].type == "unknown"
    assert b"request_id" not in exporter.render()


def test_the_apps_own_metrics_get_the_schemas_labels():
    schema = DimensionSchema(
        model_name="base", hostname="h", per_request=["tenant"], max_label_sets=2
    )
    recorder = configure(schema=schema)
    hits = recorder.counter("cache_hits", "Hits.", labels=["tier"])
    loaded = recorder.gauge("loaded")
    scores = recorder.histogram("score", buckets=[0.5])
    assert recorder.counter("cache_hits_total", "Hits.", labels=["tier"]) is hits
    with request(model_name="m"):
        set_labels(tenant="t")
        for tier in "aabcd":
            hits.inc(tier=tier)
        loaded.inc(3)
        scores.observe(-0.25)
        for bad in (-1, float("nan"), inf, "many", None):
            hits.inc(bad, tier="a")
    loaded.dec()
    loaded.set(5, model_name="other")
    page = Scrape(recorder.exporters[0].render())
    labels = {"model_name": "m", "model_version": "default", "hostname": "h", "tenant": "t"}
    assert page.by("cache_hits_total", "tier", **labels) == {"a": 2, "b": 1, "_other": 2}
    assert page.by("loaded", "model_name") == {"base": 2, "other": 5}
    assert page.series("score_sum") == [(labels, -0.25)]
    assert page.total("stepwatch_dropped_total", reason="bad_value") == 5


def test_a_subclass_gets_whole_records_once():
    calls = []

    class Mine(PrometheusExporter):
        def on_request(self, record):
            calls.append(record.step_totals)
            super().on_request(record)

        def on_step(self, record):
            calls.append(record)

    configure(exporters=[exporter := Mine()], clock=float)
    with request(), step("predict"):
        pass
    assert calls == [{"predict": 0}]
    assert Scrape(exporter.render()).total("request_predict_seconds_count") == 1


def test_a_latest_gauge_takes_only_set():
    recorder = configure()
    gauge = recorder.gauge("level", mode="latest")
    gauge.set(5), gauge.inc(), gauge.dec("no number")
    page = Scrape(recorder.exporters[0].render())
    assert (page.total("level"), page.total("stepwatch_dropped_total")) == (5, 2)


def test_default_buckets_are_narrow_from_10_ms_to_10_s(served):
    page = Scrape(served(1).render())
    bounds = [*map(float, page.by("stepwatch_step_duration_seconds_bucket", "le"))]
    assert max(high / low for low, high in pairwise(bounds) if 0.01 <= low < 10) <= 1.5


def test_series_that_can_be_known_start_at_zero():
    schema = DimensionSchema(model_name="m", models=[("other", 2)])
    recorder = configure(schema=schema)
    recorder.counter("hits"), recorder.counter("misses", labels=["tier"])
    page = Scrape(recorder.exporters[0].render())
    assert page.by("ts_inference_requests_total", "model_name") == {"m": 0, "other": 0}
    assert page.by("hits_total", "model_name") == {"m": 0}
    assert page.series("misses_total") == []


@pytest.mark.anyio
async def test_errors_start_at_zero_on_the_routes_where_a_model_has_succeeded():
    async def app(scope, receive, send):
        await answer(send, 404 if "made-up" in scope["path"] else 200)

    app = instrument(app)
    for path in ("/v1/models/m:predict", "/v1/models/made-up:predict", "/health"):
        await call(app, "POST", path)
    errors = (await scrape(app)).series("stepwatch_request_duration_seconds_count", outcome="error")
    assert [(each["model_name"], each["status"], count) for each, count in errors] == [
        ("m", "500", 0)
    ]
