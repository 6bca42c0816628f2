"""A log that nobody reads stalls neither serving nor shutdown, and holds little memory."""

import gc
import io
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import weakref
from contextlib import contextmanager

import httpx
import pytest
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

from stepwatch import configure, request, step
from stepwatch._core import background
from stepwatch.exporters import JsonLogExporter, OpenTelemetryExporter, PrometheusExporter
from support import Scrape, check_server_mark, eventually, free_port

APP = """
import logging, stepwatch
from stepwatch._core import background
from stepwatch.exporters import JsonLogExporter, PrometheusExporter, _logging
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

_logging._MAX_QUEUED_BYTES, background._STALLED_SECONDS = 50_000, 0.5

async def many(_):
    for _ in range(200):
        with stepwatch.request(), stepwatch.step("predict"):
            pass
    return Response()

{set_up}
app = stepwatch.instrument(Starlette(routes=[Route("/", many)]), {options})
"""


class Stalled(io.StringIO):
    def __init__(self):
        super().__init__()
        self.unblocked = threading.Event()

    def write(self, text):
        self.unblocked.wait(60)
        return super().write(text)


def dropped(exporter, reason):
    return Scrape(exporter.render()).total("stepwatch_dropped_total", reason=reason)


def test_the_queue_is_bounded_by_size_and_its_losses_are_counted():
    stream, exporter, name = Stalled(), PrometheusExporter(), "s" * 60
    with configure(exporters=[JsonLogExporter(stream), exporter]):
        for _ in range(250):
            with request():
                for _ in range(256):
                    with step(name):
                        pass
        assert stream.getvalue() == ""
        stream.unblocked.set()
    assert 7 * 2**20 < len(stream.getvalue()) <= 8 * 2**20
    assert stream.getvalue().count("\n") + dropped(exporter, "log_queue_full") == 250


@pytest.mark.usefixtures("no_maintenance")
def test_queued_lines_keep_no_span_alive():
    class Remembering(SpanProcessor):
        def on_start(self, span, parent_context=None):
            spans.append(weakref.ref(span))

    spans, stream, provider = [], Stalled(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(Remembering())
    tracing = OpenTelemetryExporter(tracer_provider=provider)
    with configure(exporters=[JsonLogExporter(stream), tracing]):
        for _ in range(3):
            with request(), step("predict"):
                pass
        gc.collect()
        alive = [span() is not None for span in spans]
        stream.unblocked.set()
    assert alive == [False] * 6


def test_what_a_stalled_sink_has_not_taken_at_shutdown_is_counted_once(monkeypatch):
    monkeypatch.setattr(background, "_STALLED_SECONDS", 0.2)
    stream, exporter = Stalled(), PrometheusExporter()
    with configure(exporters=[JsonLogExporter(stream), exporter]) as recorder:
        for _ in range(7):
            with request():
                pass
    recorder.close()
    assert dropped(exporter, "log_stalled") == 7
    stream.unblocked.set()


@contextmanager
def with_unread_output(folder, *arguments, kind="pipe"):
    """Run Python with both its streams on one pipe or socket. Yields it, and the reading end."""
    check_server_mark()
    ends = os.pipe() if kind == "pipe" else [end.detach() for end in socket.socketpair()]
    with open(ends[0], "rb") as reader:
        process = subprocess.Popen(
            [sys.executable, *arguments], cwd=folder, stdout=ends[1], stderr=ends[1]
        )
        os.close(ends[1])
        try:
            yield process, reader
        finally:
            process.kill()
            process.wait()


JSON_LOG = "exporters=[PrometheusExporter(), JsonLogExporter()]"


@pytest.mark.server
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells how full a pipe is")
@pytest.mark.parametrize(
    ("set_up", "options", "kind", "stop"),
    [
        ("", "enable_latency_logging=True", "pipe", signal.SIGTERM),
        ("", JSON_LOG, "socket", signal.SIGTERM),
        ("logging.basicConfig()", JSON_LOG, "pipe", signal.SIGINT),  # This one runs atexit.
    ],
)
def test_a_server_whose_output_nobody_reads_serves_and_stops(tmp_path, set_up, options, kind, stop):
    (tmp_path / "main.py").write_text(APP.format(set_up=set_up, options=options))
    port = free_port()
    command = "-m", "uvicorn", "main:app", "--port", str(port), "--no-access-log"
    with (
        with_unread_output(tmp_path, *command, kind=kind) as (server, output),
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=30, trust_env=False) as client,
    ):
        eventually(lambda: client.get("/metrics"), 90)
        for _ in range(10):
            client.get("/").raise_for_status()
            page = Scrape(client.get("/metrics").text)
        assert page.total("stepwatch_dropped_total", reason="log_queue_full") > 1000
        server.send_signal(stop)
        assert server.wait(60) in (0, -stop)
        text = output.read().decode()
    assert "Finished server process" in text
    assert text.count("predict") > 10


@pytest.mark.server
def test_processes_that_share_a_pipe_write_whole_lines_and_lose_none(tmp_path):
    source = """if True:
        import multiprocessing, stepwatch

        def serve():
            for _ in range(1000):
                with stepwatch.request(): pass

        stepwatch.configure(exporters=[stepwatch.exporters.JsonLogExporter()])
        for _ in range(3):
            multiprocessing.get_context("fork").Process(target=serve).start()
    """
    with with_unread_output(tmp_path, "-c", source) as (_, output):
        assert len({json.loads(line)["request_id"] for line in output}) == 3000
