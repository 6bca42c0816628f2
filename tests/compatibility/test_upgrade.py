"""A running server is reloaded between today's release and 0.2.0, whose files have format 1."""

import signal
import subprocess
from contextlib import contextmanager

import psutil
import pytest

from compatibility.make_files import COMMITS
from support import ROOT, eventually, require, serve

pytestmark = pytest.mark.server

GUNICORN = "-m gunicorn upgraded_app:app -b 127.0.0.1:{port} -k uvicorn_worker.UvicornWorker"


@pytest.fixture
def old_release(tmp_path):
    archive = [
        require("git"),
        "archive",
        "--output",
        tmp_path / "release.zip",
        COMMITS["0.2.0"],
        "src",
    ]
    if subprocess.run(archive, cwd=ROOT, capture_output=True).returncode:
        pytest.skip("the git history does not reach release 0.2.0")
    return f"{tmp_path}/release.zip/src"


@pytest.mark.parametrize(
    ("direction", "directory"), [("upgrade", "default"), ("downgrade", "configured")]
)
def test_each_format_keeps_its_own_exact_counts(direction, directory, old_release, tmp_path):
    first, second = (old_release, "") if direction == "upgrade" else ("", old_release)
    (release := tmp_path / "release").write_text(first)
    env = {"RELEASE": str(release), "TMPDIR": str(tmp_path)}
    if directory == "configured":
        env["STEPWATCH_DIR"] = str(tmp_path / "configured")
    started = 1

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

    def count_after_one_request(worker):
        with only(worker):
            assert server.client.post("/v1/models/m:predict").text == str(worker.pid)
            page = server.scrape()
        count = page.total("stepwatch_step_duration_seconds_count")
        assert page.total("stepwatch_step_duration_seconds_sum") == count * 0.125
        dropped = page.by("stepwatch_dropped_total", "reason")
        assert {reason for reason in dropped if dropped[reason]} <= {"bad_file"}
        return count

    with serve(*GUNICORN.split(), env=env) as server:
        assert [count_after_one_request(*workers()) for _ in range(3)] == [1, 2, 3]

        release.write_text(second)
        signal_master(signal.SIGTTIN, 1, 2)
        assert [count_after_one_request(each) for each in workers() * 2] == [4, 1, 5, 2]

        signal_master(signal.SIGHUP, 1, 1)
        assert count_after_one_request(*workers()) == 3
        assert "Traceback" not in server.log
