"""`context.metrics`, as handlers call it."""

import enum
import inspect
import re
import uuid
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from stepwatch import configure, request
from stepwatch.torchserve import (
    Dimension,
    MetricsCacheKeyError,
    MetricsCacheTypeError,
    MetricsCacheValueError,
    MetricTypes,
    TorchServeExporter,
    _exporter,
    _router,
)
from support import call, run_script

MODEL = "|#ModelName:m,Level:Model|#hostname:h,requestID:"
YAML = """
model_metrics:
  counter:
    - {name: Hits, unit: hits, dimensions: []}
    - {name: Calls, unit: count, dimensions: [ModelName, Level]}
  gauge:
    - {name: Size, unit: kB, dimensions: [Kind, ModelName, Level]}
"""


def test_the_parameters_have_torchserves_names_and_order():
    metrics = TorchServeExporter().context("m").metrics
    metric = metrics.add_metric_to_cache("A", "ms")
    expected = {
        metrics.add_metric: "name value unit idx dimensions metric_type",
        metrics.add_counter: "name value idx dimensions",
        metrics.add_time: "name value idx unit dimensions metric_type",
        metrics.add_size: "name value idx unit dimensions metric_type",
        metrics.add_percent: "name value idx dimensions metric_type",
        metrics.add_error: "name value dimensions",
        metrics.add_metric_to_cache: "metric_name unit dimension_names metric_type",
        metrics.get_metric: "metric_name metric_type",
        metric.add_or_update: "value dimension_values request_id",
        metric.update: "value request_id dimensions",
    }
    assert {each: " ".join(inspect.signature(each).parameters) for each in expected} == expected
    assert str(Dimension(name="a", value=1)) == "a:1"
    assert Dimension("a", 1).to_dict() == {"Name": "a", "Value": 1}


def test_detected_metrics_get_expanded_units_and_default_dimensions(rig):
    made = rig(auto_detect=True)
    metrics, own = made.metrics, [Dimension("Level", "Batch")]
    with request("x"):
        metrics.add_error("Failed", 1)
        metrics.add_time("T", 1)
        metrics.add_time("S", "2.5", unit="s")
        metrics.add_size("Z", np.float32(0.5))
        metrics.add_percent("P", 150)
        metrics.add_metric("R", 1e16, "req/s")
        metrics.add_counter("C", np.int64(3), dimensions=own)
        metrics.add_size("Z", 1, unit="GB")
    assert made.lines()[:-1] == [
        "Failed.unit:1.0|#Level:Error|#hostname:h,requestID:null",
        f"T.Milliseconds:1.0{MODEL}x",
        f"S.Seconds:2.5{MODEL}x",
        f"Z.Megabytes:0.5{MODEL}x",
        f"P.Percent:150.0{MODEL}x",
        f"R.req/s:1.0E16{MODEL}x",
        "C.Count:3.0|#Level:Batch,ModelName:m|#hostname:h,requestID:x",
        f"Z.Megabytes:1.0{MODEL}x",
    ]
    assert own == [Dimension("Level", "Batch")]


def test_metric_objects(rig, caplog):
    made = rig(yaml=YAML)
    metrics = made.metrics
    metrics.get_metric("Hits").add_or_update(1)
    size = metrics.get_metric("Size", MetricTypes.GAUGE)
    size.add_or_update(2, ["png", "n", "Model"], request_id="x")
    assert not caplog.messages
    calls = metrics.add_metric_to_cache("Calls", "ms", ["A"])
    assert metrics.get_metric("Calls") is calls
    calls.update(3, "y", [Dimension("B", "m"), Dimension("C", "Model")])
    assert calls.dimension_names == ["B", "C"]
    assert metrics.add_metric_to_cache("Calls", "ms") is metrics.get_metric("Calls") is not calls
    assert made.lines() == [
        "Hits.hits:1.0|#|#hostname:h,requestID:null",
        "Size.kB:2.0|#Kind:png,ModelName:n,Level:Model|#hostname:h,requestID:x",
        f"Calls.count:3.0{MODEL}y",
    ]
    assert ["update()" in caplog.messages[0], "replaced" in caplog.messages[1]] == [True, True]


def test_torchserves_own_classes_work_too(rig):
    their_types = enum.Enum("MetricTypes", {"GAUGE": "gauge"})
    made = rig(mode="prometheus", auto_detect=True)
    dimensions = [SimpleNamespace(name="Lang", value="en")]
    for _ in range(2):
        made.metrics.add_metric("A", 4, "B", dimensions=dimensions, metric_type=their_types.GAUGE)
    assert (
        "# HELP A Torchserve prometheus gauge metric with unit: Bytes\n# TYPE A gauge\n"
        'A{Lang="en",ModelName="m",Level="Model",Hostname="h",} 4.0\n'
    ) in made.scrape().text


@pytest.mark.parametrize(
    ("use", "error", "base"),
    [
        (lambda m: m.add_time("A", 1, unit="us"), MetricsCacheValueError, ValueError),
        (lambda m: m.add_size("A", 1, unit="KB"), ValueError, ValueError),
        (lambda m: m.add_counter(5, 1), MetricsCacheTypeError, TypeError),
        (lambda m: m.add_metric("A", 1, None), MetricsCacheTypeError, TypeError),
        (lambda m: m.add_metric("A", 1, "", metric_type="gauge"), MetricsCacheTypeError, TypeError),
        (lambda m: m.add_metric_to_cache("A", "", "Lang"), MetricsCacheTypeError, TypeError),
        (lambda m: m.add_counter("A", 1, dimensions=["en"]), MetricsCacheTypeError, TypeError),
        (lambda m: m.add_counter("A", "1"), TypeError, TypeError),
        (lambda m: m.get_metric("A"), MetricsCacheKeyError, KeyError),
        (lambda m: m.get_metric("HandlerTime"), MetricsCacheKeyError, KeyError),
    ],
)
def test_what_raises(use, error, base):
    with pytest.raises(base) as raised:
        use(TorchServeExporter().context("m").metrics)
    assert type(raised.value) is error


@pytest.mark.parametrize("mode", ["log", "prometheus"])
def test_bad_updates_are_dropped_and_counted(rig, mode):
    made = rig(mode=mode, yaml=YAML, auto_detect=True)
    metrics = made.metrics
    bad = [-1, float("nan"), float("inf"), 1e300, 10**400, True, None, np.zeros(2)]
    for value in bad:
        metrics.add_counter("Calls", value)
    metrics.add_time("Calls", -1)  # The file's type decides.
    metrics.add_counter("Calls", 1, dimensions=[Dimension("One", "more")])
    metrics.add_metric_to_cache("New", "", ["A"]).add_or_update(1)
    metrics.add_counter("Seen", 1)
    metrics.add_counter("Seen", 1, dimensions=[Dimension("One", "more")])
    metrics.add_counter("a-b", 1)
    metrics.add_counter("Calls", 5)
    assert made.dropped() == {"bad_value": len(bad) + 1, "wrong_dimensions": 3, "bad_metric": 1}
    if mode == "log":
        assert [line.split("|")[0] for line in made.lines()] == [
            "Seen.Count:1.0",
            "Calls.count:5.0",
        ]
    else:
        assert [made.scrape().total(name) for name in ("Seen", "Calls", "New")] == [1, 5, 0]


def test_an_undeclared_metric_gets_one_warning_that_names_the_fix(rig, caplog):
    made = rig()
    metric = made.metrics.add_metric_to_cache("Rows", "count")
    for _ in range(3):
        metric.add_or_update(1)
    assert made.lines() == []
    assert made.dropped() == {"undeclared_metric": 3}
    [warning] = caplog.messages
    assert all(word in warning for word in ("'Rows'", "model_metrics", "auto_detect"))


def test_text_cannot_forge_a_field_or_a_line(rig):
    made = rig(
        auto_detect=True,
        yaml='model_metrics: {counter: [{name: "a.b|c", unit: "x:y", dimensions: ["k,"]}]}',
    )
    made.metrics.get_metric("a.b|c").add_or_update(1, ["v|#\r\n\u2028\ud800"], "i,timestamp:1")
    made.metrics.add_counter("a\nb", 1)
    with request("timestamp:1", model_name="m:,"):
        made.exporter.context("m|").metrics.add_metric("A", 1, "u\n")
    assert made.lines() == [
        "a%2Eb%7Cc.x%3Ay:1.0|#k%2C:v%7C#%0D%0A%E2%80%A8?|#hostname:h,requestID:i%2Ctimestamp%3A1",
        "A.u%0A:1.0|#ModelName:m%7C,Level:Model|#hostname:h,requestID:timestamp%3A1",
    ]


def test_text_cannot_spoil_a_scrape(rig):
    made = rig(mode="prometheus", auto_detect=True)
    metrics = made.metrics
    metrics.add_metric("A", 1, "u\n\\", dimensions=[Dimension("K", 'x"\n\\')])
    metrics.add_metric("H", 1, "", metric_type=MetricTypes.HISTOGRAM)
    for name in ("9a", "a b", "H_count", "QueueTime", "stepwatch_dropped_total"):
        metrics.add_counter(name, 1)
    for labels in (["a-b"], ["Hostname"], ["K", "K"], [f"k{n}" for n in range(40)]):
        metrics.add_metric_to_cache("B", "", labels).add_or_update(1, labels)
    metrics.add_metric("L", 1, "", None, [Dimension("le", 1)], MetricTypes.HISTOGRAM)
    assert made.dropped() == {"bad_metric": 10}
    assert 'unit: u\\n\\\\\n# TYPE A counter\nA{K="x\\"\\n\\\\",ModelName' in made.scrape().text


def test_series_and_names_are_bounded_and_totals_stay_true(rig, monkeypatch):
    monkeypatch.setattr(_router, "MAX_METRICS", 5)
    made = rig(mode="prometheus", auto_detect=True, schema={"max_label_sets": 10})
    for n in range(100):
        made.metrics.add_counter("Rows", 1, dimensions=[Dimension("User", n)])
        made.metrics.add_counter(f"Name{n}", 1)
    by_user = made.scrape().by("Rows", "User", ModelName="m", Level="Model")
    assert by_user == {**{str(n): 1 for n in range(10)}, "_other": 90}
    assert made.dropped() == {"label_set_folded": 90, "bad_metric": 98}


def test_workers_that_detect_other_types_agree_on_one(caplog):
    exporters = [TorchServeExporter(mode="prometheus", auto_detect=True) for _ in range(2)]
    recorders = [configure(exporters=[each], name="disagreeing") for each in exporters]
    exporters[0].context("m").metrics.add_time("Mixed", 5)
    exporters[1].context("m").metrics.add_counter("Mixed", 1)
    for recorder in recorders:
        with recorder:
            text = recorder.metrics_app.scrape("", {}.get).body.decode()
        assert re.findall(r"(?m)^# TYPE Mixed (\w+)\n.* (.*)$", text) == [("counter", "1.0")]
    assert "Workers disagree about what Mixed is" in caplog.text


@pytest.mark.parametrize("mode", ["log", "prometheus"])
def test_initialize_before_instrument_loses_nothing_and_opens_nothing(rig, mode, monkeypatch):
    monkeypatch.setattr(_exporter, "MAX_EARLY", 3)
    monkeypatch.setenv("TS_DISABLE_SYSTEM_METRICS", "true")
    exporter = TorchServeExporter(mode=mode, auto_detect=True)
    context = exporter.context("m")
    for value in (1, -1, 2, 4):
        context.metrics.add_counter("Loads", value)
    made = rig(exporter)
    assert not Path("logs").exists()
    assert made.dropped() == {"bad_value": 1, "early_updates_full": 1}
    throwaway = uuid.UUID(context.get_request_id())
    if mode == "log":
        assert made.lines() == [f"Loads.Count:{n}.0{MODEL}{throwaway}" for n in (1, 2)]
    else:
        assert made.scrape().total("Loads", ModelName="m", Level="Model") == 3


@pytest.mark.server
def test_a_script_that_only_logs_is_flushed_at_exit(tmp_path):
    source = """
        from stepwatch import configure
        from stepwatch.exporters import TorchServeExporter

        exporter = TorchServeExporter(auto_detect=True)
        metrics = exporter.context("m").metrics
        metrics.add_counter("Before", 1)
        configure(exporters=[exporter])
        metrics.add_counter("After", 1)
    """
    assert run_script(tmp_path, source).stderr == ""
    lines = Path("logs/model_metrics.log").read_text().splitlines()
    assert [line.split()[2].split(".")[0] for line in lines] == ["Before", "After"]


@pytest.mark.anyio
async def test_in_an_app_of_your_own_a_context_never_has_an_id_from_outside(rig):
    made, ids = rig(auto_detect=True), []

    def work():
        ids.append(made.context.get_request_id())
        assert made.context.request_ids == {0: ids[-1]}
        made.metrics.add_counter("Calls", 1)

    for _ in range(2):
        await call(made.app(work), headers={"x-request-id": "../outside"})
    with made.recorder.request("../outside"):
        work()
    assert len({uuid.UUID(each) for each in ids}) == 3
    assert made.lines()[:3] == [f"Calls.Count:1.0{MODEL}../outside"] * 3


def test_the_cache_has_declared_and_used_metrics_under_either_enum(rig):
    metrics = rig(mode="prometheus", auto_detect=True).metrics
    metrics.add_counter("Hits", 1)
    theirs = enum.Enum("MetricTypes", {"COUNTER": "counter", "HISTOGRAM": "histogram"})
    assert metrics.cache[theirs.COUNTER] == {"Hits": metrics.get_metric("Hits")}
    assert metrics.cache[MetricTypes.GAUGE]["HandlerTime"].unit == "Milliseconds"
    assert theirs.HISTOGRAM not in metrics.cache
    assert metrics.store == []
