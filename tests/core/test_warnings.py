"""Log handlers and exporters are the user's code: they run under no lock of ours, and may block."""

import logging
import threading

import pytest

from stepwatch import configure, request, set_model
from stepwatch._core.warnings import warn
from stepwatch.exporters import PrometheusExporter
from support import Scrape, run_script


@pytest.fixture
def on_warning(monkeypatch):
    """Returns a decorator that makes a function a handler of the `stepwatch` logger."""

    def install(function):
        handler = logging.Handler()
        handler.emit = function
        monkeypatch.setattr(logging.getLogger("stepwatch"), "handlers", [handler])

    return install


def finishes(function):
    """Tell whether a function can run to its end on another thread."""
    thread = threading.Thread(target=function, daemon=True)
    thread.start()
    thread.join(30)
    return not thread.is_alive()


def test_a_handler_may_wait_for_a_thread_that_uses_a_metric(on_warning, caplog):
    recorder, results = configure(), []
    counter = recorder.counter("log_lines")
    on_warning(lambda record: results.append(finishes(counter.inc)))
    with request(), recorder._pipeline.store.lock:  # as when the store finds that it is full
        set_model("")
    assert (len(caplog.records), results) == (1, [True])


def test_a_blocked_handler_stalls_no_request_and_lost_warnings_are_counted(on_warning, caplog):
    entered, unblocked = threading.Event(), threading.Event()
    on_warning(lambda record: (entered.set(), unblocked.wait(60)))
    configure()

    def serve():
        with request():
            set_model("")

    try:
        assert finishes(serve)
        assert entered.wait(30)
        for number in range(1005):
            warn(f"Number {number}.")
    finally:
        unblocked.set()
    assert caplog.messages[-2:] == [
        "Number 999.",
        "5 more warnings were dropped, because the log was slow.",
    ]


def test_an_exporters_close_may_wait_for_a_thread_that_uses_a_metric():
    class Flushing:
        def on_request(self, record): ...

        def close(self):
            if not results:
                results.append(finishes(counter.inc))

    results = []
    with configure(exporters=[PrometheusExporter(), Flushing()]) as recorder:
        counter = recorder.counter("flushes")
    recorder.close()
    assert results == [True]


def test_a_collector_may_wait_for_a_thread_that_uses_a_metric():
    class Collector:
        def collect(self):
            results.append(finishes(counter.inc))
            return []

    results, exporter = [], PrometheusExporter(registry=Collector())
    counter = configure(exporters=[exporter]).counter("collections")
    exporter.render()
    assert results == [True]
    assert Scrape(exporter.render()).total("collections_total") == 1


@pytest.mark.server
def test_warnings_are_flushed_at_exit_by_a_process_and_its_child(tmp_path):
    source = """
        import logging, multiprocessing, time, stepwatch

        def warn():
            stepwatch.configure()
            with stepwatch.request():
                stepwatch.set_model("")

        logging.getLogger("stepwatch").addFilter(lambda record: time.sleep(0.1) or True)
        multiprocessing.get_context("fork").Process(target=warn).start()
        warn()
    """
    assert run_script(tmp_path, source).stderr.count("was given no name") == 2


@pytest.mark.server
@pytest.mark.parametrize(
    "set_up",
    [
        "logging.getLogger().addHandler(Stuck())",
        "fill_standard_error()",
        "fill_standard_error(); logging.basicConfig()",
    ],
)
def test_a_process_exits_though_its_warning_cannot_be_written(tmp_path, set_up):
    source = f"""
        import contextlib, logging, os, time, stepwatch

        class Stuck(logging.Handler):
            def emit(self, record):
                time.sleep(600)

        def fill_standard_error():
            os.dup2(os.pipe()[1], 2)
            os.set_blocking(2, False)
            with contextlib.suppress(BlockingIOError):
                while True:
                    os.write(2, bytes(4096))
            os.set_blocking(2, True)

        {set_up}
        stepwatch.configure()
        with stepwatch.request():
            stepwatch.set_model("")
        print("served")
    """
    assert run_script(tmp_path, source).stdout == "served\n"
