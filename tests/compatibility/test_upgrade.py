"""A running server goes from release 0.1.0, taken from the git history, to today's and back."""

import signal
import subprocess
from contextlib import contextmanager

import psutil
import pytest

from compatibility.make_files import COMMITS
from support import ROOT, eventually, require, serve

pytestmark = pytest.mark.server

GUNICORN = "-m gunicorn upgraded_app:app -b 127.0.0.1:{port} -k uvicorn_worker.UvicornWorker"
STEPS = "stepwatch_step_duration_seconds"
COUNTS = f"{STEPS}_count", "request_predict_seconds_count", "ts_inference_requests_total"
OLD_BOUNDS, NEW_BOUNDS = 25, 34


@pytest.fixture
def old_release(tmp_path):
    archive = [
        require("git"),
        "archive",
        "--output",
        tmp_path / "release.zip",
        COMMITS["0.1.0"],
        "src",
    ]
    if subprocess.run(archive, cwd=ROOT, capture_output=True).returncode:
        pytest.skip("the git history does not reach release 0.1.0")
    return f"{tmp_path}/release.zip/src"


def test_old_and_new_workers_add_up_through_reloads(old_release, tmp_path):
    (release := tmp_path / "release").write_text(old_release)
    started, sent, last = 1, 0, {}

    def workers():
        return sorted(psutil.Process(server.process.pid).children(), key=psutil.Process.create_time)

    def signal_master(number, new_workers, all_workers):
        nonlocal started
        started += new_workers
        server.process.send_signal(number)
        eventually(lambda: server.log.count("Application startup complete") == started, 60)
        eventually(lambda: len(workers()) == all_workers, 60)

    @contextmanager
    def only(chosen):
        others = [each for each in workers() if each != chosen]
        for each in others:
            each.suspend()
        try:
            yield
        finally:
            for each in others:
                each.resume()

    def serve_and_scrape(worker, bounds):
        nonlocal sent
        with only(worker):
            for _ in range(3):
                assert server.client.post("/v1/models/m:predict").text == str(worker.pid)
            page, sent = server.scrape(), sent + 3
        assert [page.total(name, model_name="m") for name in COUNTS] == [sent] * 3
        assert page.total(f"{STEPS}_sum", model_name="m") == sent * 0.125
        assert page.total("stepwatch_dropped_total") == 0
        buckets = page.by(f"{STEPS}_bucket", "le", model_name="m")
        assert (len(buckets) - 1, buckets["0.1"], buckets["0.25"]) == (bounds, 0, sent)
        assert [le for le in buckets if buckets[le] < last.get(le, 0)] == []
        last.update(buckets)
        return page

    with serve(*GUNICORN.split(), env={"RELEASE": str(release)}) as server:
        serve_and_scrape(*workers(), OLD_BOUNDS)
        server.client.post("/v1/models/unloaded:predict").raise_for_status()

        release.write_text("")
        signal_master(signal.SIGTTIN, 1, 2)
        old, new = workers()
        for _ in range(2):
            serve_and_scrape(new, NEW_BOUNDS), serve_and_scrape(old, OLD_BOUNDS)
        with only(new):
            server.client.post("/v1/models/unloaded:predict").raise_for_status()
            server.client.post("/unload/unloaded").raise_for_status()
        assert "unloaded" not in serve_and_scrape(new, NEW_BOUNDS).text
        new.kill()  # The old worker may be the one that merges its file.
        signal_master(0, 1, 2)
        serve_and_scrape(old, OLD_BOUNDS)

        signal_master(signal.SIGHUP, 1, 1)
        page = serve_and_scrape(*workers(), NEW_BOUNDS)
        assert "unloaded" not in page.text
        assert page.total(f"{STEPS}_bucket", le="0.15") == 12  # Those that new workers served.

        release.write_text(old_release)
        signal_master(signal.SIGHUP, 1, 1)
        serve_and_scrape(*workers(), OLD_BOUNDS)
        assert "Traceback" not in server.log
