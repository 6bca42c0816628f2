"""Which format a scraper gets, and that each is valid whatever the metrics are named."""

from importlib.metadata import version

import pytest
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.exposition import choose_encoder
from prometheus_client.openmetrics.parser import text_string_to_metric_families as parse_openmetrics

from stepwatch import configure
from stepwatch.exporters import PrometheusExporter
from support import Scrape, call

pytestmark = pytest.mark.anyio

TEXT, OPENMETRICS = "text/plain", "application/openmetrics-text"
PROMETHEUS_2 = (
    f"{OPENMETRICS};version=1.0.0,{OPENMETRICS};version=0.0.1;q=0.75,"
    f"{TEXT};version=0.0.4;q=0.5,*/*;q=0.1"
)
PROMETHEUS_3 = (
    f"{OPENMETRICS};version=1.0.0;escaping=allow-utf-8;q=0.6,{OPENMETRICS};version=0.0.1;q=0.5,"
    f"{TEXT};version=1.0.0;escaping=allow-utf-8;q=0.4,{TEXT};version=0.0.4;q=0.3,*/*;q=0.2"
)
PROTOBUF = (
    "application/vnd.google.protobuf;proto=io.prometheus.client.MetricFamily;encoding=delimited"
)
ESCAPES = tuple(map(int, version("prometheus-client").split(".")[:2])) >= (0, 23)
needs_escaping = pytest.mark.skipif(
    not ESCAPES, reason="this prometheus-client does not negotiate escaping"
)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def registry():
    return CollectorRegistry()


@pytest.fixture
def recorder(registry):
    return configure(exporters=[PrometheusExporter(registry=registry, exemplars=True)])


async def get(recorder, accept, path="/"):
    reply = await call(recorder.metrics_app, path=path, headers={"accept": accept})
    return reply.header("content-type")[0], reply.body.decode()


@pytest.mark.parametrize(
    ("accept", "expected"),
    [
        (PROMETHEUS_2, OPENMETRICS),
        (PROMETHEUS_3, OPENMETRICS),
        (f"{OPENMETRICS};q=0.2,{TEXT};q=0.9", TEXT),
        (f"{TEXT};q=0.2, {OPENMETRICS.upper()} ; Q=0.9", OPENMETRICS),
        (f'{OPENMETRICS}; version="1.0.0"', OPENMETRICS),
        (f"{OPENMETRICS};version=0.0.1", OPENMETRICS),
        (f"{OPENMETRICS};version=2.0.0,{TEXT};q=0.5", TEXT),
        (f"{OPENMETRICS};q=0.5,*/*", TEXT),
        (f"{OPENMETRICS};q=0", TEXT),
        (f"{OPENMETRICS};q=nan,{OPENMETRICS};q=x,;;=,", TEXT),
        ("text/html", TEXT),
    ],
)
async def test_the_clients_best_choice_wins(recorder, accept, expected):
    content_type, text = await get(recorder, accept)
    assert content_type.partition(";")[0] == expected
    assert text.endswith("# EOF\n") == (expected == OPENMETRICS)


@needs_escaping
@pytest.mark.parametrize("escaping", ["allow-utf-8", "underscores", "dots", "values"])
@pytest.mark.parametrize("media_type", [TEXT, OPENMETRICS])
async def test_the_apps_names_are_as_its_library_serves_them(
    recorder, registry, media_type, escaping
):
    Counter("gen_ai.tokens", "Tokens.", ["gen_ai.system"], registry=registry).labels("x").inc()
    accept = f"{media_type};version=1.0.0;escaping={escaping}"
    encoder, expected_type = choose_encoder(accept)
    content_type, text = await get(recorder, accept)
    assert content_type == expected_type
    assert text.endswith(encoder(registry).decode())
    ours = "stepwatch_requests_waiting".replace("_", "__" if escaping == "dots" else "_")
    assert f"\n{ours}{{" in text


@needs_escaping
async def test_prometheus_3_gets_dotted_names_with_no_exemplars_too(registry):
    Counter("gen_ai.tokens", "Tokens.", registry=registry).inc()
    recorder = configure(exporters=[PrometheusExporter(registry=registry)])
    content_type, text = await get(recorder, PROMETHEUS_3, "/?name[]=gen_ai.tokens_total")
    assert content_type == "text/plain; version=1.0.0; charset=utf-8; escaping=allow-utf-8"
    assert text.splitlines()[2:] == ['{"gen_ai.tokens_total"} 1.0']


@needs_escaping
@pytest.mark.parametrize("accept", [TEXT, OPENMETRICS])
async def test_names_that_are_equal_once_escaped_are_printed_once(recorder, registry, accept):
    recorder.gauge("a_b").set(1)
    recorder.histogram("c").observe(1)
    for value, name in enumerate(["a.b", "c.count", "d.e", "d-e"], start=2):
        Gauge(name, "", registry=registry).set(value)
    page = Scrape((await get(recorder, accept))[1])
    found = [(name, value) for name, _, value in page.samples if name in ("a_b", "c_count", "d_e")]
    assert found == [("a_b", 1), ("c_count", 1), ("d_e", 4)]
    _, text = await get(recorder, PROMETHEUS_3)
    families = {family.name: family for family in parse_openmetrics(text)}
    assert {"a_b", "a.b", "c.count", "d.e", "d-e"} <= families.keys()
    dropped = {each.labels["reason"]: each.value for each in families["stepwatch_dropped"].samples}
    assert dropped["name_clash"] == 3


@pytest.mark.parametrize("suffix", ["_count", "_sum", "_bucket"])
@pytest.mark.parametrize("kind", ["gauge", "histogram"])
def test_a_declaration_that_would_repeat_a_name_is_refused(recorder, kind, suffix):
    recorder.histogram("first")
    with pytest.raises(ValueError, match=f"would both print first{suffix}. Rename"):
        getattr(recorder, kind)(f"first{suffix}")
    getattr(recorder, kind)(f"second{suffix}")
    with pytest.raises(ValueError, match=f"would both print second{suffix}. Rename"):
        recorder.histogram("second")


async def test_counters_whose_names_clash_only_in_openmetrics_are_all_kept(recorder, registry):
    recorder.histogram("img").observe(1)
    value = 2.5  # No count of ours, such as that of the loop's ticks meanwhile, can equal it.
    for name in ("img_count", "jobs", "level"):
        recorder.counter(name).inc(value)
    recorder.gauge("jobs_created").set(value)
    Gauge("level", "", registry=registry).set(value)
    families = parse_openmetrics((await get(recorder, OPENMETRICS))[1])
    kept = {each.name for family in families for each in family.samples if each.value == value}
    assert kept == {"img_count_total", "jobs_total", "jobs_created", "level_total", "level"}


@pytest.mark.parametrize("accept", [TEXT, OPENMETRICS])
async def test_a_name_that_ends_in_created_costs_no_metric(recorder, registry, accept):
    Counter("a", "", registry=registry).inc(2, {"request_id": "r"})
    Histogram("b", "", registry=registry).observe(2)
    recorder.histogram("c").observe(2), recorder.histogram("d").observe(2)
    recorder.counter("e").inc(2), recorder.counter("e_created").inc(2)
    for name in "abc":
        recorder.gauge(f"{name}_created").set(2)
    for name in ("d", "request_predict_seconds"):
        Gauge(f"{name}_created", "", registry=registry).set(2)
    _, text = await get(recorder, accept)
    if accept == OPENMETRICS:
        assert list(parse_openmetrics(text))
    samples = [(name, value) for name, _, value in Scrape(text).samples]
    created = [f"{name}_created" for name in (*"abcd", "request_predict_seconds")]
    assert sorted(each for each in samples if each[0] in created) == [(n, 2) for n in created]
    others = "a_total", "b_sum", "c_sum", "d_sum", "e_total", "e_created_total"
    assert {(name, 2) for name in others} <= set(samples)
    assert "name_clash" not in (await get(recorder, accept))[1]


async def test_negative_bounds_and_sums_are_valid_in_openmetrics(recorder, registry):
    recorder.histogram("bound", buckets=[-1, 1]).observe(0.5)
    Histogram("theirs", "", buckets=[-1, 1], registry=registry).observe(0.5)
    value = recorder.histogram("value", buckets=[1], labels=["sign"])
    value.observe(-2, sign="minus")
    value.observe(2, sign="plus")
    _, text = await get(recorder, OPENMETRICS)
    assert {"bound", "theirs", "value"} <= {family.name for family in parse_openmetrics(text)}
    assert Scrape(text).total("bound_bucket", le="+Inf") == 1
    assert Scrape(text).by("value_sum", "sign") == {"plus": 2}
    classic = Scrape((await get(recorder, TEXT))[1])
    assert (classic.total("bound_sum"), classic.total("value_count")) == (0.5, 2)


@pytest.mark.parametrize("accept", [PROMETHEUS_2, PROMETHEUS_3, f"{PROTOBUF},{PROMETHEUS_3}"])
@pytest.mark.parametrize(
    ("knative", "host", "classic"),
    [(True, "localhost:8080", True), (True, "10.0.0.7:8080", False), (False, "localhost", False)],
    ids=["the sidecar", "straight to the pod", "no Knative"],
)
async def test_kserves_sidecar_gets_classic_text_whatever_it_passes_on(
    registry, monkeypatch, accept, knative, host, classic
):
    if knative:
        monkeypatch.setenv("K_REVISION", "ranker-predictor-00001")
    Gauge("own.tokens" if ESCAPES else "own_tokens", "", registry=registry)
    exporter = PrometheusExporter(registry=registry, exemplars=True, native_histograms=True)
    app = configure(exporters=[exporter]).metrics_app
    reply = await call(app, headers={"accept": accept, "host": host})
    assert reply.header("content-type")[0].startswith(f"{TEXT}; version=0.0.4") == classic
    if classic:
        assert Scrape(reply.body).series("own_tokens") == [({}, 0)]
