import asyncio
import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from stepwatch import configure, get_recorder, instrument, request, step
from stepwatch.exporters import OpenTelemetryExporter, PrometheusExporter
from support import Scrape, answer, call, scrape

pytestmark = [pytest.mark.anyio, pytest.mark.realtime]


async def blocks(scope, receive, send):
    with step("predict"):
        time.sleep(0.2)
    await answer(send)


async def test_a_held_loop_shows_with_diagnosis_off(seen):
    app = instrument(blocks, exporters=[PrometheusExporter(), seen], model_name="m")
    await call(app)
    await asyncio.sleep(0.02)
    page, [record] = await scrape(app), seen.requests
    assert 0.18 < record.loop_lag <= record.duration
    assert record.causes is None
    assert page.total("stepwatch_request_loop_lag_seconds_total", model_name="m") == record.loop_lag
    assert page.total("stepwatch_event_loop_lag_seconds_sum") > 0.18


async def test_a_hold_before_a_request_is_not_its_own(seen):
    with configure(exporters=[seen]):
        time.sleep(0.5)
        await asyncio.sleep(0.02)
        with request():
            pass
    assert (seen.requests[0].loop_lag or 0) <= seen.requests[0].duration + 0.05


async def test_a_request_inside_one_hold_lags_for_exactly_its_duration(seen):
    with configure(exporters=[seen]):
        with request():
            await asyncio.sleep(0)
        time.sleep(0.5)
        with request():
            time.sleep(0.01)
    assert seen.requests[1].loop_lag == seen.requests[1].duration


def test_collections_are_counted_by_generation():
    with configure() as recorder:
        gc.collect()
        gc.collect()
    page = Scrape(recorder.exporters[0].render())
    assert page.total("stepwatch_gc_pause_seconds_count", generation="2") >= 2
    assert page.total("stepwatch_gc_pause_seconds_sum", generation="2") > 0


async def test_the_pools_gauges_rise_and_fall():
    async def gauges_reach(expected):
        with anyio.fail_after(20):
            while True:
                page = Scrape(recorder.exporters[0].render())
                found = [page.by(f"stepwatch_thread_pool_{n}", "pool") for n in ("busy", "waiting")]
                if found == expected:
                    return
                await asyncio.sleep(0.05)

    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
    anyio.to_thread.current_default_thread_limiter().total_tokens = 2
    release = threading.Event()
    with configure() as recorder:
        calls = [anyio.to_thread.run_sync(release.wait, 30) for _ in range(5)]
        calls = asyncio.gather(*calls, *(asyncio.to_thread(release.wait, 30) for _ in range(5)))
        try:
            await gauges_reach([{"anyio": 2, "asyncio": 1}, {"anyio": 3, "asyncio": 4}])
        finally:
            release.set()
            await calls
        await gauges_reach([{"anyio": 0, "asyncio": 0}] * 2)


async def test_opentelemetry_gets_the_same(diagnosed):
    reader = InMemoryMetricReader()
    exporter = OpenTelemetryExporter(meter_provider=MeterProvider([reader]))
    app = diagnosed(blocks, exporter, request_start_header="x-start")
    await call(app, headers={"x-start": f"{time.time() - 100:.3f}"})
    gc.collect()
    await asyncio.sleep(0.02)
    get_recorder(app).close()
    [scope] = reader.get_metrics_data().resource_metrics[0].scope_metrics
    points = {metric.name: metric.data.data_points for metric in scope.metrics}
    assert points["stepwatch.proxy_queue"][0].sum > 99
    assert points["stepwatch.event_loop.lag"][0].sum > 0.18
    assert "2" in {point.attributes["generation"] for point in points["stepwatch.gc.pause"]}
    assert points["stepwatch.thread_pool.busy"][0].attributes["pool"] == "anyio"
    for name in ("stepwatch.cause", "stepwatch.event_loop.held"):
        assert sum(p.value for p in points[name] if p.attributes["step"] == "predict") > 0.05
