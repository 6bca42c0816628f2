"""A `BaseHandler` subclass with a scripted model, unedited, against what TorchServe made of it."""

import inspect
import io
import json
import os
import re
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import pytest

from stepwatch.torchserve import RequestProcessor, TorchServeExporter
from support import ROOT, Scrape, eventually, fetch, free_port, uvicorn, whole_lines

if not (find_spec("torch") and find_spec("ts")) and not os.environ.get("CI"):
    pytest.skip("the test-torch extra is not installed", allow_module_level=True)

sys.path.insert(0, str(Path(__file__).with_name("torchserve_model")))
import archive

with warnings.catch_warnings(action="ignore"):  # It leaves a file open.
    import ts.context
    import ts.metrics.metric_cache_errors

pytestmark = pytest.mark.server

DOCS = (ROOT / "docs/torchserve.md").read_text()
APP = re.search(r"(?s)<!-- integration -->\n```python\n(.*?)```", DOCS)[1].replace(
    "mnist", "doubler"
)


@contextmanager
def served(folder, mode, *, diagnose=False, **config):
    """Yield the server, and a function that returns a scrape's text."""
    address = f"http://127.0.0.1:{free_port()}"
    archive.unpack(folder / "doubler", **config)
    (folder / "app.py").write_text(APP)
    (folder / "config.properties").write_text(
        f"metrics_mode={mode}\nmetrics_address={address}\nmodel_metrics_auto_detect=true\n"
    )
    env = {"STEPWATCH_DIAGNOSE": "1"} if diagnose else {}
    with uvicorn("app:app", cwd=folder, env=env, ready="/ping") as server:
        yield server, lambda: fetch(f"{address}/metrics").text


@pytest.mark.parametrize("mode", ["log", "prometheus", "legacy"])
def test_replies_and_metrics_are_those_of_torchserve(mode, tmp_path):
    recorded = json.loads(archive.RECORDED.read_text())
    expected = archive.with_our_differences({"replies": recorded["replies"], **recorded[mode]})
    with served(tmp_path, mode) as (server, scrape):
        archive.send(server.client, archive.REQUESTS["json"])  # The recording began with one too.
        assert archive.replies(server.client) == expected["replies"]
        if mode == "prometheus":
            eventually(lambda: Scrape(scrape()).series("MemoryUtilization"))
        assert archive.series(scrape()) == expected["series"]
        if mode != "prometheus":
            log = tmp_path / "logs/ts_metrics.log"
            eventually(lambda: any("MemoryUtilization" in line for line in whole_lines(log)))
    assert archive.line_counts(tmp_path / "logs") == expected["lines"]


def test_batches_under_load(tmp_path):
    import torch

    clients, size, pause = 12, 4, 0.2
    config = {"pause_seconds": pause, "batchSize": size, "maxBatchDelay": 60_000}

    with served(tmp_path, "legacy", diagnose=True, **config) as (server, scrape):

        def ask(number):
            began = time.perf_counter()
            action = "tensor" if number == 0 else "double"
            reply = archive.send(server.client, archive.do(action, json={"x": number}))
            return reply, time.perf_counter() - began

        with ThreadPoolExecutor(clients) as pool:
            replies, seconds = zip(*pool.map(ask, range(clients)), strict=True)
        server.client.get("/ping")  # The loop has now finished recording the last request.
        counters = Scrape(scrape())

    assert torch.load(io.BytesIO(replies[0].content)).tolist() == [0]
    assert [each.json() for each in replies[1:]] == [
        {"x": number, "doubled": 2 * number} for number in range(1, clients)
    ]
    log = (tmp_path / "logs/model_metrics.log").read_text()
    assert re.findall(r"BatchSize\.Count:([\d.]+)", log) == ["4.0"] * 3
    for name in ("HandlerTime", "PredictionTime", "ts_handler_inference", "ts_handler_postprocess"):
        ids = re.findall(rf" {name}\..*requestID:(.*),timestamp", log)
        assert sorted(",".join(ids).split(",")) == sorted(
            r.headers["x-request-id"] for r in replies
        )

    assert counters.total("ts_inference_requests_total") == clients
    # What is not queue time is the batch's own run, and the clients waited for both.
    latency = counters.total("ts_inference_latency_microseconds") / 1e6
    queue = counters.total("ts_queue_latency_microseconds") / 1e6
    in_handler = size * sum(map(float, re.findall(r"PredictionTime\.ms:([\d.]+)", log))) / 1e3
    assert clients * pause <= in_handler <= latency - queue < latency <= sum(seconds)
    assert queue > pause


def test_a_context_has_every_public_member_of_torchserves():
    pairs = [
        (ts.context.Context("m", ".", {}, 1, None, "0"), TorchServeExporter().context("m")),
        (ts.context.RequestProcessor({}), RequestProcessor({})),
    ]
    for theirs, ours in pairs:
        for name in (each for each in dir(theirs) if not each.startswith("_")):
            member = getattr(ours, name)
            if inspect.ismethod(getattr(theirs, name)):
                assert parameters(member) == parameters(getattr(theirs, name)), name


def parameters(method):
    return [(each.name, each.default) for each in inspect.signature(method).parameters.values()]


def test_a_handler_can_catch_torchserves_own_metric_errors():
    metrics = TorchServeExporter().context("m").metrics
    with pytest.raises(ts.metrics.metric_cache_errors.MetricsCacheKeyError):
        metrics.get_metric("Missing")
