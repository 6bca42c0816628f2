"""Native histograms, as a real Prometheus reads them from a server with two workers."""

import os
import signal
from io import BytesIO

import pytest

from stepwatch import configure
from stepwatch._scrape.family import Exponential, Family
from stepwatch._scrape.protobuf import our_family
from stepwatch.exporters import PrometheusExporter
from support import call, eventually, prometheus, uvicorn

STEPS = "stepwatch_step_duration_seconds"
PROTOBUF = (
    "application/vnd.google.protobuf;proto=io.prometheus.client.MetricFamily;encoding=delimited"
)
NATIVE = "--enable-feature=native-histograms,exemplar-storage"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with (
        uvicorn("native_app:app", "--workers", "2") as server,
        prometheus(tmp_path_factory.mktemp("native"), server.url, flags=[NATIVE]) as query,
    ):
        sent = []

        def send(model, *durations):
            """Return the last worker's pid, once Prometheus has counted the requests."""
            sent.extend(durations)
            for seconds in durations:
                params, headers = {"model": model, "seconds": seconds}, {"x-request-id": "the-id"}
                reply = server.client.post("/predict", params=params, headers=headers)
            eventually(lambda: query(f"sum(histogram_count({STEPS})) == {len(sent)}"))
            return int(reply.text)

        yield server, query, send


def number(result):
    [series] = result
    return float(series["value"][1])


@pytest.mark.server
def test_percentiles_are_within_a_bucket_and_labels_stay_text(served):
    _, query, send = served
    model = 'a"}\\ é\n'
    send(model, *[7e-6] * 10, *[0.11] * 8, 0, 3000)
    series = f'{STEPS}{{model_name=~"(?s)a.*"}}'
    assert query(series)[0]["metric"]["model_name"] == model
    for quantile, exact in {0.5: 7e-6, 0.9: 0.11, 0.99: 3000}.items():
        found = number(query(f"histogram_quantile({quantile}, {series})"))
        assert found == pytest.approx(exact, rel=0.022)
    assert number(query(f"histogram_sum({series})")) == pytest.approx(3000.88007)
    assert number(query(f"histogram_count({series})")) == 20
    assert query(f"{STEPS}_bucket") == []


@pytest.mark.server
def test_everything_else_is_as_in_the_text_format(served):
    server, query, send = served
    send("m", 0.11)
    names = "own_", "ts_", "request_predict", "stepwatch_requests_waiting", "python_info"
    stored = {}
    for series in query(f'{{__name__=~"({"|".join(names)}).*"}}'):
        labels = {k: v for k, v in series["metric"].items() if k not in ("job", "instance")}
        if not labels.get("model_name", "").startswith("a"):
            stored[labels.pop("__name__"), frozenset(labels.items())] = float(series["value"][1])
    text = {
        (name, frozenset(labels.items())): value
        for name, labels, value in server.scrape().samples
        if name.startswith(names) and not labels.get("model_name", "").startswith("a")
    }
    text.setdefault(("own_signed_sum", frozenset()), 0)  # Protobuf cannot leave a sum out.
    assert stored.keys() == text.keys()
    assert len(text) > 50
    assert stored == pytest.approx(text, rel=1e-6)  # Each worker has its own `_created` times.


@pytest.mark.server
def test_exemplars_arrive(served):
    _, query, send = served
    send("traced", 0.3)

    def ids(selector):
        found = query(selector, api="query_exemplars")
        return [each["labels"]["request_id"] for series in found for each in series["exemplars"]]

    assert eventually(lambda: ids(f'{STEPS}{{model_name="traced"}}')) == ["the-id"]
    assert ids("own_hits_total")[0] == "own"


@pytest.mark.server
def test_a_workers_death_is_no_reset(served):
    _, query, send = served
    for _ in range(2):
        os.kill(send("killed", 0.11, 0.2, 0.11), signal.SIGKILL)
        eventually(lambda: served[0].client.get("/ready"))
    send("killed", 5)
    series = f'{STEPS}{{model_name="killed"}}'
    [history] = query(f"{series}[5m]")
    counts = [int(histogram["count"]) for _, histogram in history["histograms"]]
    assert counts == sorted(counts)
    assert counts[-1] == 7
    # A reset would add the whole count again. The range fits the samples, so none is extrapolated.
    first, last = history["histograms"][0][0], history["histograms"][-1][0]
    span = round((last - first) * 1000) + 1
    rate = number(query(f"histogram_count(rate({series}[{span}ms]))", time=last))
    assert rate * span / 1000 == pytest.approx(7 - counts[0], rel=0.02)


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("native", "accept", "answer"),
    [
        (True, f"{PROTOBUF},text/plain;q=0.5", "application/vnd.google.protobuf"),
        (True, f"{PROTOBUF};q=0.2,text/plain;q=0.5", "text/plain"),
        (True, PROTOBUF.replace("delimited", "text"), "text/plain"),
        (True, "*/*", "text/plain"),
        (False, PROTOBUF, "text/plain"),
    ],
)
async def test_protobuf_is_served_only_if_it_is_on_and_preferred(native, accept, answer):
    recorder = configure(exporters=[PrometheusExporter(native_histograms=native)])
    reply = await call(recorder.metrics_app, headers={"accept": accept})
    assert reply.header("content-type")[0].startswith(answer)


def varint(stream):
    byte = stream.read(1)[0]
    return byte if byte < 128 else byte - 128 + 128 * varint(stream)


def fields(message, number):
    """Return each value of a message's field: an integer, or else bytes."""
    stream, found = BytesIO(message), []
    while stream.tell() < len(message):
        field, kind = divmod(varint(stream), 8)
        value = varint(stream) if kind == 0 else stream.read(8 if kind == 1 else varint(stream))
        found += [value] * (field == number)
    return found


@pytest.mark.parametrize(
    ("native_count", "buckets"),
    [(5, [2, 5, 5]), (4, [2, 4, 4]), (6, [2, 5, 6])],
    ids=["they agree", "the native buckets lag", "the classic buckets lag"],
)
def test_the_count_is_the_last_bucket_even_if_a_worker_was_counting(native_count, buckets):
    family, key = Family("a_seconds", "histogram", "", (1.0, 2.0)), ((), ())
    family.series[key] = [2.0, 3.0, 0.0, 8.0]
    family.exponential = {key: Exponential([(0, [2.0, native_count - 2.0])])}
    page = BytesIO(our_family(family, None, utf8_names=False))
    [series] = fields(page.read(varint(page)), 4)
    [histogram] = fields(series, 7)
    assert fields(histogram, 1) == [native_count]
    assert [fields(bucket, 1)[0] for bucket in fields(histogram, 3)] == buckets
