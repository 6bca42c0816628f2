"""A program written against 0.1.0. It made each release's files, and the tests run it today.

Its clock is fake and every duration is a whole number of 1/64 s, so all sums are exact.
"""

import asyncio
import logging
from contextlib import contextmanager, suppress

from starlette.applications import Starlette
from starlette.responses import PlainTextResponse, StreamingResponse
from starlette.routing import Route

import stepwatch
from stepwatch import step
from stepwatch.exporters import JsonLogExporter, LatencyLogExporter, TorchServeExporter
from stepwatch.testing import FakeClock, sequential_ids
from support import call

TICK = 1 / 64
OPENMETRICS = {"accept": "application/openmetrics-text; version=1.0.0"}
SCRAPE_HEADERS = {
    "scrape": {},
    "openmetrics": OPENMETRICS,
    "exponential": {"accept": "text/plain; exponential=1"},
}


class Program:
    """An app that uses every kind of metric. `send_traffic` makes six inference requests."""

    def __init__(self, exporters, *, prefix="req-", own_metrics=False):
        self.clock = FakeClock()
        self.own_metrics = own_metrics
        self.recorder = stepwatch.configure(
            name="app",
            exporters=exporters,
            clock=self.clock,
            new_id=sequential_ids(prefix),
            schema=stepwatch.DimensionSchema(
                hostname="host-1", constant={"region": "eu"}, per_request=["tenant"]
            ),
        )
        routes = [
            Route("/v1/models/{name}:predict", self.predict, methods=["POST"]),
            Route("/generate", self.generate, methods=["POST"]),
        ]
        self.app = stepwatch.instrument(Starlette(routes=routes), recorder=self.recorder)

    def run(self, name, ticks):
        with step(name):
            self.clock.advance(ticks * TICK)

    async def predict(self, request):
        stepwatch.set_labels(tenant="acme")
        self.clock.advance(TICK)
        self.run("preprocess", 2)
        ticket = stepwatch.enqueue()
        self.clock.advance(4 * TICK)
        with stepwatch.batch([ticket]), step("predict"):
            self.run("inference", 8)
            self.clock.advance(8 * TICK)
        with step("postprocess"):
            self.clock.advance(TICK)
            if "fail" in request.query_params:
                raise KeyError("label")
        return PlainTextResponse("setosa")

    async def generate(self, request):
        stepwatch.set_model("poet", 2)

        @stepwatch.timed_step("decode")
        async def words():
            for word in ("a", "rose", "is"):
                self.clock.advance(2 * TICK)
                stepwatch.report_tokens()
                yield word

        return StreamingResponse(words())

    async def _requests(self):
        for query in ("", "", "", "?fail"):
            with suppress(KeyError):
                await call(self.app, "POST", f"/v1/models/iris:predict{query}")
        await call(self.app, "POST", "/generate")
        await call(self.app, "GET", "/nowhere")

    def send_traffic(self):
        asyncio.run(self._requests())
        with stepwatch.request(model_name="nightly"):
            self.run("explain", 32)
            stepwatch.set_labels(undeclared="dropped, and counted")
        if self.own_metrics:
            self.recorder.counter("rows", "Rows.", labels=["kind"]).inc(5, kind="dense")
            self.recorder.histogram("score", "Scores.", buckets=[0.5, 1]).observe(0.75)
            for mode, value in {"sum": 3, "max": 4, "latest": 5}.items():
                self.recorder.gauge(f"level_{mode}", "A level.", mode=mode).set(value)

    def scrape(self, headers=()):
        return asyncio.run(call(self.app, "GET", "/metrics", headers=headers)).body.decode()


def worker(prefix):
    """Return the program as one worker of a server, with everything that the workers share."""
    prometheus = stepwatch.exporters.PrometheusExporter(registry=None, exemplars=True)
    exporters = [prometheus, TorchServeExporter(mode="prometheus")]
    return Program(exporters, prefix=prefix, own_metrics=True)


@contextmanager
def latency_lines_to(path):
    logger, handler = logging.getLogger("stepwatch.trace"), logging.FileHandler(path)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        handler.close()


def write_logs(folder, *more_exporters, rounds=1):
    """Write latency.log, requests.jsonl, ts_metrics.log and model_metrics.log."""
    exporters = [
        LatencyLogExporter(),
        JsonLogExporter(folder / "requests.jsonl"),
        TorchServeExporter(mode="log", log_dir=folder),
    ]
    program = Program([*exporters, *more_exporters])
    with latency_lines_to(folder / "latency.log"), program.recorder:
        for _ in range(rounds):
            program.send_traffic()
