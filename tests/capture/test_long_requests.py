"""Steps show while their request is still open, and are counted once."""

import gc
import weakref

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from stepwatch import configure, request, step
from stepwatch._capture.long_requests import LongRequests
from stepwatch.exporters import OpenTelemetryExporter, PrometheusExporter
from support import Scrape, eventually

pytestmark = pytest.mark.server  # It takes seconds, so it is run only once.


def test_the_steps_of_an_open_request_show_within_seconds(seen, clock):
    (provider := TracerProvider()).add_span_processor(
        SimpleSpanProcessor(spans := InMemorySpanExporter())
    )
    prometheus, tracing = PrometheusExporter(), OpenTelemetryExporter(tracer_provider=provider)
    with (
        configure(exporters=[prometheus, seen, tracing], clock=clock),
        request("A", model_name="m"),
    ):
        with step("early"):
            clock.advance(1)
        eventually(lambda: seen.steps and spans.get_finished_spans())
        assert [(s.name, s.request_id, s.model_name) for s in seen.steps] == [("early", "A", "m")]
        with step("late"):
            clock.advance(2)
    assert seen.requests[0].step_totals == {"early": 1, "late": 2}
    assert [each.name for each in seen.steps] == ["early", "late"]
    assert [span.name for span in spans.get_finished_spans()] == ["early", "late", "request"]
    page = Scrape(prometheus.render())
    assert page.by("stepwatch_step_duration_seconds_sum", "step") == {"early": 1, "late": 2}
    assert page.total("stepwatch_step_shared_seconds_total") == page.total(
        "stepwatch_step_excluded_seconds_total"
    )


@pytest.mark.usefixtures("no_maintenance")
def test_a_request_that_was_looked_at_is_not_kept_after_its_end():
    pipeline = configure(exporters=[])._pipeline
    service = LongRequests(pipeline)
    with request():
        service._look()
        [reference] = map(weakref.ref, pipeline.open_requests)
    gc.collect()
    assert reference() is None
