"""A burst of events that are the first of their series, in a classic and a native Prometheus."""

import asyncio
import time
from contextlib import suppress
from functools import partial

import pytest
import yaml

from monitoring.board import board, moment, options_of, printed, shown
from stepwatch import configure, instrument, queued, report_tokens, step
from stepwatch._diagnosis.loops import TICK_SECONDS
from stepwatch.exporters import PrometheusExporter
from stepwatch.testing import FakeClock
from support import answer, call, free_port, prometheus

pytestmark = pytest.mark.server
BOTH = pytest.mark.parametrize("native", [False, True], ids=["classic", "native"])


def traffic(recorder, clock):
    """Load a model twice, and send 60 requests that succeed and 20 that get a 503."""

    async def app(scope, receive, send):
        fails = scope["query_string"] == b"fail"
        async with queued(asyncio.Lock()):
            clock.advance(0.01)
        with suppress(TimeoutError), step("predict"):
            report_tokens(1), clock.advance(0.11), report_tokens(1)
            if fails:
                raise TimeoutError
        await answer(send, 503 if fails else 200)

    async def send_all(app):
        for query in [""] * 60 + ["fail"] * 20:
            await call(app, "POST", f"/v1/models/m:predict?{query}")
        await asyncio.sleep(2 * TICK_SECONDS)  # The loop's timer reads the thread pools.

    for seconds in (4, 6):
        with step("load", model_name="m"):
            clock.advance(seconds)
    asyncio.run(send_all(instrument(app, recorder=recorder)))


class Watched:
    """A classic and a native Prometheus, and a window from before the traffic to after it."""

    def __init__(self, queries):
        self.queries = queries

    def after_a_scrape(self):
        """Return a time by which both have finished a scrape that begins after this call."""
        return moment(self.queries, f"timestamp(stepwatch_dropped_total) > {time.time()}")

    def panel(self, native, title, start=None, end=None):
        start, end = start or self.start, end or self.end
        return shown(partial(self.queries[native], time=end), title, native, window=end - start)


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    address, clock = f"127.0.0.1:{free_port()}", FakeClock()
    exporters = [PrometheusExporter(native_histograms=True, registry=None)]
    folder, url = partial(tmp_path_factory.mktemp, "prometheus"), f"http://{address}"
    with (
        configure(exporters=exporters, clock=clock, metrics_address=address) as recorder,
        prometheus(folder(), url) as classic,
        prometheus(folder(), url, flags=["--enable-feature=native-histograms"]) as native,
    ):
        watched = Watched([classic, native])
        watched.start = moment(watched.queries, "up == 1")
        # A series that is older than the window has a rate only if the window holds two scrapes.
        watched.after_a_scrape()
        traffic(recorder, clock)
        watched.end = watched.after_a_scrape()
        yield watched


@BOTH
def test_the_first_errors_and_steps_count(watched, native):
    def counts(title):
        window = watched.end - watched.start
        return {line: round(rate * window) for line, rate in watched.panel(native, title).items()}

    assert watched.panel(native, "Error ratio") == {"m:default": pytest.approx(0.25)}
    assert counts("Steps that raised") == {"m:default predict TimeoutError": 20}
    assert counts("Requests by outcome") == {"m:default ok": 60, "m:default error": 20}
    p99 = pytest.approx({"m:default load": 6, "m:default predict": 0.11}, 0.022 if native else 0.5)
    assert watched.panel(native, "Step duration, p99") == p99


@BOTH
def test_they_count_for_one_window_only(watched, native):
    later = moment(watched.queries, f"timestamp(up) > {watched.end + 0.6}")
    rates = watched.panel(native, "Requests by outcome", watched.end, later)
    assert not any(rates.values())


@pytest.mark.parametrize("title", board()[0])
def test_a_native_panel_agrees_with_the_classic_one(watched, title):
    classic, native = (watched.panel(native, title) for native in (False, True))
    if title in ("Thread pools", "Dropped, folded or failed"):
        assert classic
    # The collector goes on pausing between the two servers' scrapes. The lag has too few samples
    # for a classic quantile to come near.
    if title not in ("Event loop lag", "Time paused by the garbage collector"):
        has_quantiles = "histogram_quantile" in board()[0][title]["targets"][0]["expr"]
        assert native == pytest.approx(classic, rel=0.5 * has_quantiles, abs=1e-3, nan_ok=True)


@BOTH
def test_variables_and_rules_see_the_traffic(watched, native):
    query = partial(watched.queries[native], time=watched.end)
    assert options_of(watched.queries[native], "model", native) == ["m"]
    [group] = yaml.safe_load(printed("rules", *["--native"] * native))["groups"]
    found = {}
    for rule in group["rules"]:
        offset = f"offset {round(1000 * (watched.end - watched.start))}ms"
        results = query(rule["expr"].replace("offset 5m", offset))
        values = {each["metric"].get("step"): float(each["value"][1]) for each in results}
        found[rule.get("record")] = values
    assert found["model:stepwatch_requests:rate5m"] == {None: pytest.approx(80 / 300)}
    means = found["step:stepwatch_step_duration_seconds:mean5m"]
    assert means == pytest.approx({"load": 5, "predict": 0.11})
    p99 = found["model:stepwatch_request_duration_seconds:p99_5m"]
    assert p99 == {None: pytest.approx(0.12, 0.022 if native else 0.5)}
