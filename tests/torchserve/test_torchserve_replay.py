"""The requests that a real TorchServe got, and what it wrote for them."""

import re
import subprocess
from pathlib import Path

import pytest
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from stepwatch import DimensionSchema, get_recorder, instrument
from stepwatch.exporters import PrometheusExporter, TorchServeExporter
from support import call, eventually, require, scrape, whole_lines

pytestmark = pytest.mark.anyio

RECORDED = Path(__file__).parent / "recorded"
CASES = {"log": ("log", False), "prometheus": ("prometheus", False)}
CASES["legacy-auto-detect"] = "legacy", True
MEASURED = r"(?:CPU|Disk|Memory)\w+|ts_\w+_microseconds|QueueTime|PredictionTime"
NUMBER = r"\d+\.\d+(?:E-?\d+)?"


@pytest.fixture
def anyio_backend():
    return "asyncio"


def recorded(case, name):
    path = RECORDED / case / name
    return path.read_text() if path.exists() else ""


def masked_log(text):
    text = re.sub(r"(?m)^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d,\d{3} ", "TIME ", text)
    text = re.sub(r"(?m)timestamp:\d{10}$", "timestamp:EPOCH", text)
    text = re.sub(rf"( - (?:{MEASURED})\.\w+:){NUMBER}", r"\1VALUE", text)
    ids = {}
    text = re.sub(r"[0-9a-f-]{36}", lambda found: f"ID{ids.setdefault(found[0], len(ids))}", text)
    lines = text.splitlines(keepends=True)
    # The system's lines come from a thread, so they may be anywhere among the others.
    return sorted(lines, key=lambda line: not re.match("TIME - (CPU|Disk|Memory)", line))


def masked_scrape(text):
    text = re.sub(rf"(?m)^((?:{MEASURED})\{{.*\}} ){NUMBER}$", r"\1VALUE", text)
    return sorted(re.split(r"(?m)^(?=# HELP)", text))  # Java's order of families is arbitrary.


async def replay(case, *beside):
    source, count = re.subn(
        r"from ts\.metrics\.\w+ import",
        "from stepwatch.torchserve import",
        (RECORDED / "handler.py.txt").read_text(),
    )
    assert count == 2
    exec(source, module := {})
    mode, auto_detect = CASES[case]
    exporter = TorchServeExporter(
        mode=mode, metrics_config=RECORDED / "metrics.yaml", auto_detect=auto_detect
    )
    handler, context = module["Handler"](), exporter.context("demo")
    handler.initialize(context)

    async def predict(request):
        try:
            return Response(handler.handle([{"body": await request.body()}], context)[0])
        except ValueError:
            return Response(status_code=503)

    routes = [
        Route("/predictions/demo", predict, methods=["POST"]),
        Route("/predictions/demo/1.0", predict, methods=["POST"]),
        Route("/ping", lambda request: Response()),
    ]
    schema = DimensionSchema(hostname="vm")
    app = instrument(Starlette(routes=routes), exporters=[exporter, *beside], schema=schema)
    replies = [
        await call(app, "POST", "/predictions/demo", body=b"hi"),
        await call(app, "POST", "/predictions/demo/1.0", body=b"hi"),
        await call(app, "POST", "/predictions/demo", body=b"fail"),
        await call(app, "POST", "/predictions/nope", body=b"hi"),
        await call(app, "GET", "/ping"),
    ]
    assert [reply.status for reply in replies] == [200, 200, 503, 404, 200]
    recorder = get_recorder(app)
    log = Path("logs/ts_metrics.log")
    eventually(
        lambda: (
            b"MemoryUtilization{" in recorder.metrics_app.scrape("", {}.get).body
            or any("MemoryUtilization" in line for line in whole_lines(log))
        )
    )
    scraped = await scrape(app)
    recorder.close()
    return scraped, [reply.header("x-request-id")[0] for reply in replies]


def assert_logs_are_as_recorded(case):
    without_the_scrape = recorded(case, "ts_metrics.log").splitlines(keepends=True)[:-1]
    ts, model = (Path(f"logs/{name}_metrics.log").read_text() for name in ("ts", "model"))
    assert masked_log(ts) == masked_log("".join(without_the_scrape))
    assert masked_log(model) == masked_log(recorded(case, "model_metrics.log"))


@pytest.mark.parametrize("case", CASES)
async def test_each_mode_gives_the_recorded_lines(case):
    scraped, ids = await replay(case)
    assert masked_scrape(scraped.text) == masked_scrape(recorded(case, "metrics.txt"))
    assert_logs_are_as_recorded(case)
    logged = re.findall(
        r"PredictionTime.*requestID:(.*),", Path("logs/model_metrics.log").read_text()
    )
    assert logged == ([] if case == "prometheus" else ids[:2])


@pytest.mark.parametrize("case", CASES)
async def test_beside_prometheus_nothing_is_printed_or_counted_twice(case):
    scraped, _ = await replay(case, PrometheusExporter())
    assert_logs_are_as_recorded(case)
    assert set(masked_scrape(recorded(case, "metrics.txt"))) <= set(masked_scrape(scraped.text))
    names = re.findall(r"(?m)^# TYPE (\S+)", scraped.text)
    assert len(names) == len(set(names))
    assert scraped.total("ts_inference_requests_total") == 3
    assert scraped.total("stepwatch_request_duration_seconds_count") == 5


@pytest.mark.server
async def test_promtool_parses_the_scrape():
    scraped, _ = await replay("prometheus", PrometheusExporter())
    command = [require("promtool"), "check", "metrics"]
    result = subprocess.run(command, input=scraped.text, capture_output=True, text=True)
    assert result.returncode == 3, result.stderr  # It parses, and TorchServe's names fail the lint.
    assert "camelCase" in result.stderr
