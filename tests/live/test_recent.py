"""The sample of recent requests, as the report reads it."""

import gc
import gzip
import json
import random
import weakref
from collections import Counter
from dataclasses import replace

import pytest

from stepwatch import configure
from stepwatch._core.records import (
    CauseRecord,
    Labels,
    NeedRecord,
    RequestRecord,
    ServerRecord,
    StepRecord,
)
from stepwatch._live.recent import RequestSample

LABELS = Labels({"model_name": "m", "model_version": "1", "hostname": "h"})
SERVER = ServerRecord(
    workers=1,
    cores=2.0,
    native_threads={},
    requests_per_second=None,
    cpu_rate=None,
    loop_cpu_rate=None,
    native_cpu_rate=0.0,
    throttled_share=0.0,
    lacks_nodelay=False,
    uses_gpu=False,
)


def record(at, seconds, **more):
    return RequestRecord(
        request_id=f"at-{at:.6f}",
        time=1.7e9 + at,
        duration=seconds,
        labels=LABELS,
        inference=True,
        worker=1,
        causes=(CauseRecord(cause="blocked", seconds=seconds, function="infer"),),
        sample_weight=1.0,
        needs=(NeedRecord(kind="thread_pool", name="anyio", slots=40, seconds=seconds),),
        server=SERVER,
        **{"outcome": "ok", "route": "/predict", **more},
    )


def arrivals(rate, start, end):
    chance, at = random.Random(start), start
    while (at := at + chance.expovariate(rate)) < end:
        outcome = "error" if chance.random() < 0.002 else "ok"
        yield record(at, chance.lognormvariate(-4.5, 0.7), outcome=outcome)


def lines_of(records):
    sample = RequestSample(random.Random(1))
    for each in records:
        sample.add(each)
    return [kept.line(weight) for kept, weight in sample.weighted()]


def test_light_traffic_is_kept_whole():
    records = list(arrivals(8, 0, 10))
    lines = list(map(json.loads, lines_of(records)))
    assert [(line["request_id"], line["weight"]) for line in lines] == [
        (each.request_id, 1) for each in records
    ]


def test_heavy_traffic_keeps_its_counts_rate_times_and_slowest(report, save):
    periods = [list(arrivals(500, start, start + 10)) for start in (0, 10, 20, 200)]
    lines = [line for period in periods for line in lines_of(period)]
    records = sorted((each for period in periods for each in period), key=lambda r: r.duration)
    model = report.model(save("".join(lines)))
    assert len(lines) <= 4 * 110
    assert model["outcomes"] == Counter(each.outcome for each in records)
    assert [each["request_id"] for each in model["slowest"]] == [
        each.request_id for each in records[:-11:-1]
    ]
    mean = sum(each.duration for each in records) / len(records)
    assert model["total"]["mean_seconds"] == pytest.approx(mean, rel=0.03)
    p99 = records[len(records) * 99 // 100].duration
    assert model["total"]["p99_seconds"] == pytest.approx(p99, rel=0.1)
    assert model["capacity"]["requests_per_second"] == pytest.approx(500, rel=0.05)
    assert model["capacity"]["max_requests_per_second"] == pytest.approx(40 / mean, rel=0.03)


def test_the_gaps_between_heavy_lines_are_not_taken_for_pauses(report, save):
    """A burst of varied requests takes most of the lines, and few are left for the steady ones."""
    steady = [record(at / 500, 0.001) for at in range(5000)]
    burst = [record(5 + at / 1000, 0.002 * 1.5 ** (at % 12)) for at in range(240)]
    lines = [
        line
        for start in range(0, 60, 10)
        for line in lines_of(replace(each, time=each.time + start) for each in steady + burst)
    ]
    rate = report.model(save("".join(lines)))["capacity"]["requests_per_second"]
    assert rate == pytest.approx(524, rel=0.06)


def test_an_unmeasured_wait_is_its_workers_latest(report, save):
    lines = lines_of(record(at, 0.01, _server_queue_estimate=0.25) for at in range(5))
    model = report.model(save("".join(lines)))
    assert model["total"]["mean_seconds"] == pytest.approx(0.26)


def test_many_routes_and_steps_keep_the_sample_small_and_its_counts_exact():
    steps = (StepRecord(name="token", duration=0.001, start=0.0, labels=LABELS),) * 256
    records = (record(at, 1.0, route=f"/{at % 500}", steps=steps) for at in range(1000))
    lines = list(map(json.loads, lines_of(records)))
    assert (len(lines), sum(line["weight"] for line in lines)) == (211, 1000)
    assert len(lines[0]["steps"]) == 64
    assert lines[0]["unlisted_seconds"] == {"token": pytest.approx(0.192)}


def test_no_span_is_kept_alive():
    class Span:
        pass

    span, step = Span(), StepRecord(name="predict", duration=0.1, start=0.0, labels=LABELS)
    request, sample = record(0, 0.1, steps=(step,)), RequestSample(random.Random(1))
    object.__setattr__(request, "_span", span)
    object.__setattr__(step, "_span", span)
    sample.add(request)
    reference = weakref.ref(span)
    del span, step, request
    gc.collect()
    assert (reference(), len(sample.weighted())) == (None, 1)


def test_a_flood_of_quick_requests_is_thinned_without_losing_the_others():
    with configure(diagnose=True) as recorder:
        publisher, slow, failed = (
            recorder._publisher,
            record(0, 0.5),
            record(0, 1e-4, outcome="error"),
        )
        quick = [replace(record(0, 1e-4, route=route), causes=()) for route in "ab"]
        for each in [*quick * 50_000, slow, replace(failed, causes=())]:
            publisher.request_finished(None, each)
        lines = list(map(json.loads, gzip.decompress(publisher.gather(60)).splitlines()[1:]))
    counts = Counter()
    for line in lines:
        counts[line["route"]] += line["weight"]
    assert counts["/predict"] == 2
    assert counts["a"] + counts["b"] == 100_000
    assert counts["a"] == pytest.approx(50_000, rel=0.35)  # Six standard deviations.
