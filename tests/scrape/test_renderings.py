"""Many scrapes at once, and clients that leave or do not read."""

import gc
import gzip
import re
import threading
from concurrent.futures import Future

import anyio
import pytest

from stepwatch import configure
from stepwatch._scrape import endpoint, renderings
from stepwatch.exporters import PrometheusExporter
from support import Scrape, call, data_kept_by, fetch, free_port, http_scope

pytestmark = pytest.mark.anyio


class Gate:
    """A collector that holds up the first rendering, after our numbers have been read."""

    def __init__(self):
        self.calls, self.entered, self.opened = 0, threading.Event(), threading.Event()

    def collect(self):
        self.calls += 1
        if self.calls == 1:
            self.entered.set()
            self.opened.wait(60)
        return []


async def test_waiting_scrapes_share_one_rendering_that_is_newer_than_they_are(monkeypatch):
    class Watched(Future):
        def result(self):
            followers.append(None)
            return super().result()

    followers = []
    monkeypatch.setattr(renderings, "Future", Watched)
    monkeypatch.setattr(renderings, "_PATIENCE_SECONDS", 60)
    recorder = configure(exporters=[PrometheusExporter(registry=(gate := Gate()))])
    hits, found = recorder.counter("hits"), {}

    async def scrape(number):
        found[number] = Scrape((await call(recorder.metrics_app)).body).total("hits_total")

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(scrape, 0)
        await anyio.to_thread.run_sync(gate.entered.wait, 60)
        hits.inc()
        for number in range(1, 31):
            tasks.start_soon(scrape, number)
        while len(followers) < 29:  # Of the 30, one will render and the others wait for it.
            await anyio.sleep(0.01)
        gate.opened.set()
    assert found == {0: 0} | dict.fromkeys(range(1, 31), 1)
    assert gate.calls == 2


async def test_a_collector_that_hangs_once_does_not_stop_later_scrapes(monkeypatch):
    monkeypatch.setattr(renderings, "_PATIENCE_SECONDS", 0.05)
    recorder = configure(exporters=[PrometheusExporter(registry=(gate := Gate()))])
    finished = []

    async def first_scrape():
        await call(recorder.metrics_app)
        finished.append("first")

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(first_scrape)
        await anyio.to_thread.run_sync(gate.entered.wait, 60)
        finished.append((await call(recorder.metrics_app)).status)
        gate.opened.set()
    assert finished == [200, "first"]


def with_a_large_page(**options):
    recorder = configure(exporters=[PrometheusExporter(registry=None)], **options)
    sizes = recorder.histogram("size", labels=["name"], buckets=range(50))
    for number in range(200):
        sizes.observe(1, name=f"{number:0100}")
    return recorder, recorder.exporters[0].render()


async def test_a_large_page_arrives_whole_each_way():
    address = f"127.0.0.1:{free_port()}"
    recorder, page = with_a_large_page(metrics_address=address)

    def without_signals(text):  # Collections and the loop's lag go on between scrapes.
        return re.sub(rb"(?m)^stepwatch_(gc|event_loop|thread_pool)_.*\n", b"", text)

    page = without_signals(page)
    with recorder:
        for encoding, decode in [("identity", bytes), ("gzip", gzip.decompress)]:
            headers = {"accept-encoding": encoding}
            reply = await call(recorder.metrics_app, headers=headers)
            assert reply.header("content-length") == [str(len(reply.body))]
            assert without_signals(decode(reply.body)) == page
            url = f"http://{address}/metrics"
            assert without_signals(fetch(url, headers=headers).content) == page


async def test_a_client_that_does_not_read_holds_a_small_part_of_the_page(monkeypatch):
    def scrape(*arguments):
        held.append(reply := original(*arguments))
        return reply

    async def client(task_status):
        async def send(message):
            if message.get("body"):
                held.append(message)
                task_status.started()
                await anyio.sleep_forever()

        await recorder.metrics_app(http_scope(), anyio.sleep_forever, send)

    held, original = [], endpoint.Endpoint.scrape
    monkeypatch.setattr(endpoint.Endpoint, "scrape", scrape)
    recorder, page = with_a_large_page()
    async with anyio.create_task_group() as tasks:
        await tasks.start(client)
        reply, message = held
        # `kept_by` follows no function, and the pieces come from a closure.
        closures = [each.__closure__ for each in gc.get_referents(reply.pieces) if callable(each)]
        assert 0 < data_kept_by(reply, closures) < len(page) / 6
        assert len(message["body"]) < len(page) / 6
        tasks.cancel_scope.cancel()


@pytest.mark.parametrize("leaves", [True, False])
async def test_sending_ends_when_the_client_leaves_or_takes_too_long(monkeypatch, leaves):
    monkeypatch.setattr(endpoint, "_SEND_SECONDS", 60 if leaves else 0.1)
    recorder, _ = with_a_large_page()

    async def receive():
        return {"type": "http.disconnect"} if leaves else await anyio.sleep_forever()

    async def send(message):
        await anyio.sleep_forever()

    with anyio.fail_after(30):
        await recorder.metrics_app(http_scope(), receive, send)
