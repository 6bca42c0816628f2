import gc
import os
import signal
import time

import pytest

from stepwatch._capture.runs import set_default_pipeline
from stepwatch._core.pipeline import Pipeline, _started_pipelines
from stepwatch._core.warnings import flush_warnings
from stepwatch._diagnosis.sampler import sampler
from stepwatch._runtime import periodic
from stepwatch.testing import CapturingExporter, FakeClock
from support import eventually


def pytest_configure():
    """Logs rotate at midnight, so a run that could reach it moves to a zone three hours behind."""
    if (now := time.localtime()).tm_hour == 23:
        os.environ["TZ"] = f"BEHIND{3 - now.tm_gmtoff // 3600}"
        time.tzset()


@pytest.fixture(autouse=True, scope="session")
def _interruptible():
    """A shell's background job ignores Ctrl-C, and so would the programs that tests interrupt."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture(autouse=True, scope="module")
def _small_heap():
    """With torch and the frameworks loaded, each collection would take most of a second."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call():
    """A thread logs our warnings. None may cross into, or out of, a test's own `caplog`."""
    try:
        return (yield)
    finally:
        flush_warnings(30)


pytest_runtest_setup = pytest_runtest_teardown = pytest_runtest_call


@pytest.fixture
def caplog(caplog, monkeypatch):
    """pytest's `caplog`, which first waits for the warnings that we have queued."""

    def handler(self):
        flush_warnings(30)
        return original.fget(self)

    original = type(caplog).handler  # `records`, `text`, `messages` and `clear` all go through it.
    monkeypatch.setattr(type(caplog), "handler", property(handler))
    return caplog


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture(autouse=True)
def _frequent_samples(monkeypatch):
    """A test of one request needs many samples, so the cost of earlier tests must not thin them."""
    monkeypatch.setattr("stepwatch._diagnosis.pacing.MAX_INTERVAL_SECONDS", 0.01)


@pytest.fixture
def seen():
    return CapturingExporter()


@pytest.fixture(autouse=True)
def _isolated(monkeypatch):
    """No test inherits a recorder, or the developer's own settings."""
    for name in list(os.environ):
        if name.startswith(("STEPWATCH_", "OTEL_", "TS_", "PROMETHEUS_", "METRICS_LOCATION")):
            monkeypatch.delenv(name)
    set_default_pipeline(None)


@pytest.fixture(autouse=True)
def internal_errors(monkeypatch):
    """Faults of ours never raise, so they would pass unseen. A test that wants one clears this."""
    faults = []
    report = Pipeline.internal_error

    def remember(pipeline, fault):
        faults.append(fault)
        report(pipeline, fault)

    monkeypatch.setattr(Pipeline, "internal_error", remember)
    yield faults
    if faults:
        raise faults[0]


@pytest.fixture(autouse=True)
def _no_work_left_behind(internal_errors):
    """Close the recorders that a test started, and end their work on Stepwatch's threads.

    That work would go on in later tests, where it would allocate memory and log warnings.
    """
    pipelines, jobs = set(_started_pipelines), periodic._jobs.copy()  # Of wider fixtures.
    yield
    for pipeline in set(_started_pipelines) - pipelines:
        pipeline.close()
    periodic._jobs.intersection_update(jobs)
    eventually(lambda: sampler.pipelines or not sampler.is_awake)


@pytest.fixture
def no_maintenance(monkeypatch):
    """Skip the jobs that run each second, which could otherwise come between any two lines.

    They record the collector's pauses, merge and restore files, and hold objects while they run.
    """
    monkeypatch.setattr(periodic, "_call", lambda job: None)
