"""A provider is the user's code, so it may wait for another thread that is using Stepwatch."""

import threading

import pytest
from opentelemetry.sdk.trace import SpanProcessor

from stepwatch import configure, step
from stepwatch.exporters import OpenTelemetryExporter


class Waiter:
    """Has `work` done on another thread the first time that it is called, and waits for that."""

    finished = None

    def __init__(self, work):
        self._work = work

    def __call__(self, *ignored, **also_ignored):
        if self.finished is None:
            self.finished = False
            (thread := threading.Thread(target=self._work, daemon=True)).start()
            thread.join(30)
            self.finished = not thread.is_alive()


def serve(recorder):
    with recorder.request(), step("predict"):
        pass


@pytest.mark.parametrize("action", ["start", "close"])
def test_a_meter_provider_is_called_under_no_lock(sdk, action):
    class Provider:
        def get_meter(self, name):
            wait()
            return sdk.meters.get_meter(name)

    recorder = configure(exporters=[OpenTelemetryExporter(meter_provider=Provider())])
    wait = Waiter(getattr(recorder, action))
    recorder.start()
    assert wait.finished
    serve(recorder)
    assert sdk.count("stepwatch.step.duration") == 1


def test_a_span_processor_is_called_under_no_lock(sdk):
    recorder, processor = sdk.configure(), SpanProcessor()
    processor.on_start = wait = Waiter(lambda: serve(recorder))
    sdk.tracers.add_span_processor(processor)
    serve(recorder)
    assert wait.finished
    assert [sdk.ancestors(span) for span in sdk.named("predict")] == [["request"]] * 2
