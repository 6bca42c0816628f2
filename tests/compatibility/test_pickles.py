"""What was pickled with 0.1.0 or 0.2.0 loads, and stays timed."""

import asyncio
import inspect
import json
import logging
import pickle
import sys
from pathlib import Path

import cloudpickle
import pytest

import stepwatch
from compatibility.program import TICK
from stepwatch.exporters import JsonLogExporter, LatencyLogExporter, RequestRecord, StepRecord
from stepwatch.testing import capture
from support import Scrape, call

HERE = Path(__file__).parent
HANDLERS = sorted(HERE.glob("*/handlers/*"))
LABELS = {
    "model_name": "iris",
    "model_version": "default",
    "hostname": "host-1",
    "region": "eu",
    "tenant": "acme",
}


async def result_of(function, *arguments):
    """Call a function of any kind, and return its one result."""
    result = function(*arguments)
    if inspect.isasyncgen(result):
        [result] = [each async for each in result]
    elif inspect.isgenerator(result):
        [result] = result
    return await result if inspect.iscoroutine(result) else result


@pytest.fixture(params=HANDLERS, ids=lambda path: f"{path.parts[-3]}-{path.name}")
def handler(request):
    if request.param.suffix == ".cloudpickle" and sys.version_info[:2] != (3, 11):
        pytest.skip("cloudpickle's files hold the bytecode of Python 3.11")
    return pickle.loads(request.param.read_bytes())


def assert_timed(handler, clock):
    with capture(clock=clock) as seen, stepwatch.request("mine"):
        assert asyncio.run(result_of(handler.predict, clock, 21)) == 42
        with pytest.raises(TypeError):
            asyncio.run(result_of(handler.predict, clock, None))
    [request] = seen.requests
    assert [
        (step.name, step.duration, step.model_name, step.model_version, step.error_type)
        for step in request.steps
    ] == [("predict", 0.25, "iris", "3", None), ("predict", 0.25, "iris", "3", "TypeError")]


def test_a_handler_stays_timed(handler, clock):
    assert_timed(handler, clock)


def test_a_handler_can_be_pickled_again(handler, clock):
    assert_timed(pickle.loads(cloudpickle.dumps(handler)), clock)


def test_patching_a_handler_again_still_gives_one_sample(handler, clock):
    assert_timed(stepwatch.instrument_handler(handler), clock)


@pytest.fixture
def records(release, monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: "host-1")  # A schema takes it when loaded.
    return pickle.loads((release / "records.pickle").read_bytes())


def test_a_step_record(records):
    assert records["step"] == StepRecord(
        name="preprocess", duration=2 * TICK, labels=LABELS, start=TICK, request_id="req-1"
    )


def test_a_request_record(records):
    record = records["request"]
    expected = {
        "request_id": "req-4",
        "duration": 24 * TICK,
        "labels": LABELS,
        "model_name": "iris",
        "outcome": "error",
        "inference": True,
        "method": "POST",
        "route": "/v1/models/{name}:predict",
        "status": 500,
        "steps_span": 23 * TICK,
        "body_read": 0,
        "before_steps": TICK,
        "queue": 4 * TICK,
        **dict.fromkeys(["first_chunk", "tokens", "time_per_token", "trace_id"]),
    }
    assert isinstance(record, RequestRecord)
    assert {name: getattr(record, name) for name in expected} == expected
    assert record.step_totals == {step.name: step.duration for step in record.steps}
    assert [(s.name, s.duration / TICK, s.parent, s.batch, s.error_type) for s in record.steps] == [
        ("preprocess", 2, None, (), None),
        ("predict", 16, None, ("req-4",), None),
        ("inference", 8, "predict", ("req-4",), None),
        ("postprocess", 1, None, (), "KeyError"),
    ]
    assert pickle.loads(pickle.dumps(record)) == record


def test_a_record_with_unlisted_steps_can_be_logged(records, caplog):
    record = records["long"]
    assert (len(record.steps), record.step_totals) == (256, {"predict": 258 * TICK})
    caplog.set_level(logging.INFO)
    LatencyLogExporter().on_request(record)
    JsonLogExporter(logging.getLogger("requests")).on_request(record)
    latency_line, json_line = caplog.messages
    assert "predict_ms: 4031.25," in latency_line
    assert json.loads(json_line)["unlisted_seconds"] == {"predict": 2 * TICK}


def test_a_schema(records):
    assert records["schema"] == stepwatch.DimensionSchema(
        model_name="iris", hostname="host-1", per_request=["tenant"]
    )


def test_a_model_that_holds_a_recorder_and_its_metrics(clock):
    model = pickle.loads((HERE / "0.2.0/model_with_metrics.pickle").read_bytes())
    assert_timed(model, clock)
    with model.recorder:
        model.rows.inc(5, kind="dense"), model.score.observe(0.75), model.level.set(3)
        page = Scrape(model.recorder.exporters[0].render())
    assert page.by("rows_total", "kind", model_name="iris") == {"dense": 5}
    assert (page.total("score_sum"), page.total("level")) == (0.75, 3)


@pytest.mark.parametrize("kind", ["instrument", "shared", "middleware"])
def test_an_instrumented_app_keeps_its_options(kind):
    app = pickle.loads((HERE / "0.2.0/apps.pickle").read_bytes())[kind]
    with stepwatch.get_recorder(app) as recorder:
        assert asyncio.run(call(app, path="/metrics")).body == b"ok"
        with recorder.request():
            pass
        page = Scrape(asyncio.run(call(app, path="/stats")).body)
    assert page.total("stepwatch_request_duration_seconds_count", model_name="iris") == 1


def test_a_record_with_causes_is_logged_as_it_was_then(caplog):
    record = pickle.loads((HERE / "0.2.0/diagnosed_record.pickle").read_bytes())
    then = json.loads((HERE / "0.2.0/diagnosed.jsonl").read_text().splitlines()[-1])
    caplog.set_level(logging.INFO)
    JsonLogExporter(logging.getLogger("requests")).on_request(record)
    [now] = map(json.loads, caplog.messages)
    assert then["causes"]
    assert {key: now[key] for key in then} == then
