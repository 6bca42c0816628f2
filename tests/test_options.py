"""Bad options raise at start-up, and name the fix."""

import inspect
import io
import re

import pytest
from starlette.applications import Starlette

from stepwatch import (
    DimensionSchema,
    configure,
    get_recorder,
    instrument,
    instrument_handler,
    timed_step,
)
from stepwatch._dispatch import InstrumentKeywords
from stepwatch.exporters import JsonLogExporter, PrometheusExporter


class Awaited:
    async def on_request(self, record): ...


class Slotted:
    __slots__ = ()

    def predict(self): ...


def app(**options):
    return instrument(Starlette(), **options)


def declare_twice():
    recorder = configure()
    recorder.gauge("size")
    recorder.counter("size")


def reuse_exporter():
    exporter = PrometheusExporter()
    app(exporters=[exporter], model_name="a")
    app(exporters=[exporter], model_name="b")


CASES = {
    "Did you mean 'metrics_path'": lambda: app(metric_path="/m"),
    "has no option 'exclude'": lambda: configure(exclude=["/"]),
    "takes an ASGI app": lambda: instrument("main:app"),
    "model_version needs model_name": lambda: app(model_version="1"),
    "model_name must be a non-empty": lambda: app(model_name=""),
    "both directly and in schema": lambda: app(
        model_name="a", schema=DimensionSchema(model_name="b")
    ),
    "give model_name to configure": lambda: app(recorder=configure(), model_name="a"),
    "give diagnose to configure": lambda: app(recorder=configure(), diagnose=False),
    "recorder must come from configure": lambda: app(recorder="main"),
    r"Write exclude=\['/health'\]": lambda: app(exclude="/health"),
    "metrics_path: 'metrics' is not a path": lambda: app(metrics_path="metrics"),
    "Write 'host:port'": lambda: app(metrics_address=9090),
    "For https": lambda: app(metrics_address="https://localhost:9090"),
    "metrics_token must be": lambda: app(metrics_token=""),
    "metrics_token would not guard": lambda: app(
        recorder=configure(metrics_address="127.0.0.1:9"), metrics_token="secret"
    ),
    "Add PrometheusExporter": lambda: app(exporters=[], metrics_path="/m"),
    "request_id_header must be": lambda: app(request_id_header="x id"),
    "server_timing must be True or False": lambda: app(server_timing="no"),
    "name must be a string": lambda: app(name=""),
    "clock must be a function": lambda: app(clock=0),
    r"Write PrometheusExporter\(\)": lambda: app(exporters=[PrometheusExporter]),
    "has no on_request": lambda: app(exporters=[object()]),
    "a plain def": lambda: app(exporters=[Awaited()]),
    "would count double": lambda: app(exporters=[PrometheusExporter(), PrometheusExporter()]),
    "share the recorder": reuse_exporter,
    "constant: 'my-label' is not a valid": lambda: DimensionSchema(constant={"my-label": "x"}),
    "per_request: the label name 'le' is reserved": lambda: DimensionSchema(per_request=["le"]),
    "'revision_name' is reserved": lambda: DimensionSchema(constant={"revision_name": "x"}),
    "'a' is reserved or already": lambda: DimensionSchema(constant={"a": "x"}, per_request=["a"]),
    "per_request must be a list": lambda: DimensionSchema(per_request="tenant"),
    "models: 3 is neither": lambda: DimensionSchema(models=[3]),
    "through re.compile": lambda: DimensionSchema(model_routes=[r"/(?P<model_name>\w+)"]),
    "max_series must be 1 or more": lambda: DimensionSchema(max_series=0),
    "max_label_sets must be 1 or more": lambda: DimensionSchema(max_label_sets=0),
    r"sorted .*\[1.0, 2.0\]": lambda: PrometheusExporter(buckets=[2, 1]),
    "finite numbers": lambda: PrometheusExporter(buckets=[1, float("nan")]),
    "buckets must be numbers": lambda: PrometheusExporter(buckets=["fast"]),
    "sink: cannot write": lambda: JsonLogExporter("/no/such/folder/log"),
    "text mode": lambda: JsonLogExporter(io.BytesIO()),
    "slower_than must be seconds": lambda: JsonLogExporter(slower_than="1s"),
    "For a class, use instrument_handler": lambda: timed_step(Slotted),
    "sync must be a plain function": lambda: timed_step(sync=True)(print),
    r"has none of: predikt. Name": lambda: instrument_handler(Slotted, ["predict", "predikt"]),
    "Pass its class": lambda: instrument_handler(Slotted()),
    "'a-b' is not a metric name": lambda: configure().counter("a-b"),
    "is Stepwatch's": lambda: configure().histogram("request_predict_seconds"),
    "'hostname' is reserved": lambda: configure().counter("hits", labels=["hostname"]),
    "mode must be": lambda: configure().gauge("size", mode="mean"),
    "already declared otherwise": declare_twice,
}


@pytest.mark.parametrize("message", CASES)
def test_a_bad_option(message):
    with pytest.raises((TypeError, ValueError), match=message):
        CASES[message]()


def test_instrument_describes_every_option():
    described = re.findall(r"(?m)^ {4}(\w+): ", inspect.getdoc(instrument))
    assert described == ["app", *InstrumentKeywords.__annotations__]


def test_options_can_be_passed_on_at_their_defaults_beside_a_recorder():
    recorder = configure()
    defaults = {"model_name": None, "diagnose": None, "enable_latency_logging": False}
    assert get_recorder(app(recorder=recorder, **defaults)) is recorder
