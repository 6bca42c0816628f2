"""A busy server measures the wait before the app for only some requests."""

import time

import pytest

from stepwatch import get_recorder
from stepwatch._diagnosis import arrival, diagnoser
from stepwatch.exporters import PrometheusExporter
from support import answer, call, scrape

WAITS = "stepwatch_server_queue_seconds"


async def plain(scope, receive, send):
    await answer(send)


@pytest.mark.anyio
async def test_each_other_request_counts_with_the_latest_wait(diagnosed, seen, monkeypatch):
    monkeypatch.setattr(arrival, "server_wait", lambda *connection: 0.25)
    for budget in ("_QUERY_BUDGET", "_QUERY_BUDGET_WHILE_HELD"):  # Only the first is measured.
        monkeypatch.setattr(diagnoser, budget, 1e-12)
    app = diagnosed(plain, PrometheusExporter(), request_start_header="x-start")
    for _ in range(4):
        await call(app)
    await call(app, headers={"x-start": str(time.time() - 100)})
    with get_recorder(app).request():  # It came through no server.
        pass

    assert [record.server_queue for record in seen.requests] == [0.25, *[None] * 5]
    page = await scrape(app)
    assert (page.total(f"{WAITS}_count"), page.total(f"{WAITS}_sum")) == (5, 1.25)
    from_header = seen.requests[4].proxy_queue
    assert page.total("stepwatch_proxy_queue_seconds_sum") == pytest.approx(from_header - 0.25)
