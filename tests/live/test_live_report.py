"""`stepwatch report URL` on servers whose requests hang."""

import os
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from stepwatch import configure, request
from stepwatch._cli import main
from support import APPS, eventually, free_port, serve

GUNICORN = "-m gunicorn hanging_app:app -b 127.0.0.1:{port} -k uvicorn_worker.UvicornWorker".split()
REQUESTS = "stepwatch_request_duration_seconds_count"
OLDEST = "stepwatch_requests_oldest_open_seconds"
LINE = 1 + (APPS / "hanging_app.py").read_text().splitlines().index(
    "        await asyncio.sleep(0.5)"
)


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


@pytest.mark.server
@pytest.mark.realtime
def test_stuck_requests_and_a_stopped_worker(report, tmp_path):
    def both_have_published():
        return len(list(tmp_path.glob("*/*/*.status"))) == 2

    hang = tmp_path / "hang"
    env = {"HANG": str(hang), "TMPDIR": str(tmp_path)}
    with serve(*GUNICORN, "-w", "2", env=env) as server, ThreadPoolExecutor(4) as clients:
        url = f"{server.url}/metrics"
        eventually(both_have_published, 60)
        first, second = psutil.Process(server.process.pid).children()
        for chosen, other in ((first, second), (second, first)):
            other.suspend()
            assert {server.client.post("/predict").json() for _ in range(20)} == {chosen.pid}
            other.resume()

        hang.touch()
        replies = [clients.submit(server.client.post, "/predict") for _ in range(4)]
        try:
            eventually(lambda: "4 requests have been stuck" in report.text(url))
            found, text = report.json(url), report.text(url)
            assert server.scrape().total(OLDEST) > 3
            second.suspend()
            [silent] = eventually(lambda: report.json(url)["open"]["silent_workers"])
            assert server.scrape().total(REQUESTS, route="/predict") == 40
            first.suspend()
            assert "does not answer" in report.error(url, "--timeout", 0.5)
        finally:
            first.resume()
            second.resume()
            hang.unlink()
        assert [each.result().status_code for each in replies] == [200] * 4
        eventually(lambda: server.scrape().total(OLDEST) == 0)
        modes = {stat.S_IMODE(each.stat().st_mode) for each in tmp_path.glob("*/*/*.recent")}

        # The requests of workers that have been replaced stay in the sample.
        server.process.send_signal(signal.SIGHUP)
        eventually(lambda: not (first.is_running() or second.is_running()), 60)
        eventually(both_have_published, 60)
        sections = report.json(url, "--since", "5m")["models"]
        [after] = [each for each in sections if each["route"] == "/predict"]
        log = server.log

    assert f"awaiting in `feature_store` (hanging_app.py:{LINE})" in text.splitlines()[1]
    assert "Nothing else" not in text
    # With no steps, the scrape has one section for this route and for the first 404.
    scraped, model = found["models"][:2]
    assert (scraped["source"], scraped["requests"], model["route"]) == ("metrics", 41, "/predict")
    assert (found["open"]["count"], model["open"]["count"], model["requests"]) == (4, 4, 40)
    assert [(each["cause"], each["line"], each["stuck"]) for each in model["open"]["causes"]] == [
        ("awaiting", LINE, True)
    ]
    assert len(model["slowest"]) == 10
    assert silent["worker"].split()[0] == str(second.pid)
    assert log.count("has been stuck") in (1, 2)  # One for each worker that had any.
    assert f'File "hanging_app.py", line {LINE}, in feature_store' in log
    assert (after["requests"], after["open"]["silent_workers"], modes) == (44, [], {0o600})


@pytest.fixture
def address():
    return f"127.0.0.1:{free_port()}"


def test_without_diagnosis_the_gauge_still_shows_a_hang(report, clock, address):
    url = f"http://{address}/metrics"
    with configure(metrics_address=address, clock=clock), request(model_name="m"):
        clock.advance(42)
        eventually(lambda: report.json(url)["open"]["alarm"])
        text = report.text(url)
    assert "at least one has made no progress for 42 s" in text
    assert "To see where open requests are, and recent ones' lines of code, turn diagnosis" in text


def test_a_server_with_no_request_at_all_has_nothing_to_report(capsys, address):
    with configure(metrics_address=address, diagnose=True):
        assert main(["report", f"http://{address}/metrics"]) == 1
    assert "no finished inference request" in capsys.readouterr().err


def test_a_model_has_only_its_own_open_requests(report, address):
    with configure(metrics_address=address, diagnose=True):
        for name in "ab":
            with request(model_name=name):
                pass
        with request(model_name="b"):
            found = report.json(f"http://{address}/metrics")
    assert [each["open"]["count"] for each in (found, *found["models"])] == [1, 0, 1]


def test_old_samples_are_left_out_and_then_removed(report, address):
    url = f"http://{address}/metrics"
    with configure(metrics_address=address, diagnose=True) as recorder:
        with request(model_name="m"):
            pass
        assert len(report.model(url)["slowest"]) == 1
        store = recorder._pipeline.store
        [path] = store._directory.path.glob(f"{store._directory.name}~*.recent")
        os.utime(path, (0, 0))
        model = report.model(url)
        assert (model["requests"], model["slowest"]) == (1, [])
        recorder._publisher.close()  # A worker may be replaced before its first period is over.
        assert not path.exists()


def test_an_unchanged_status_stays_current_and_is_put_back_if_removed(report, address):
    url = f"http://{address}/metrics"
    with configure(metrics_address=address, diagnose=True) as recorder:
        with request(model_name="m"):
            pass
        report.json(url)
        path = recorder._pipeline.store._directory.own_file.with_suffix(".status")
        for damage in (lambda: os.utime(path, (0, 0)), path.unlink):
            damage()
            assert report.json(url)["open"]["sentence"] == "No request is open."


@pytest.mark.server
def test_watch_shows_the_rate_the_utilization_and_open_requests(address):
    command = [sys.executable, "-m", "stepwatch", "report", f"http://{address}/metrics", "--watch"]
    with configure(metrics_address=address, diagnose=True):
        with request(id="waiting", model_name="m"):
            process = subprocess.Popen(
                ["timeout", "60", *command, "--window", "15"], stdout=subprocess.PIPE, text=True
            )
            has_open_request = any("waiting" in line for line in process.stdout)
        with process:
            shown = [
                any(expected in line for line in process.stdout)
                for expected in ("requests/s", "Utilization: event loop", "No request is open.")
            ]
            process.terminate()
    assert [has_open_request, *shown] == [True] * 4


def test_a_stopped_servers_requests_are_not_taken_for_the_next_ones(tmp_path, monkeypatch):
    left = [tmp_path / f"app~v2.{'0' * 16}.{ending}" for ending in ("status", "recent")]
    for path in left:
        path.touch()
    monkeypatch.setenv("STEPWATCH_DIR", str(tmp_path))
    with configure():
        assert [path for path in left if path.exists()] == []


def test_a_client_that_is_refused_gets_the_scrape_and_a_hint(
    report, address, monkeypatch, tmp_path
):
    url, page = f"http://{address}/metrics", tmp_path / "page.html"
    with configure(metrics_address=address, diagnose=True), request(id="open-1", model_name="m"):
        report.text(url, "--html", page)
        monkeypatch.setattr("stepwatch._scrape.listener.is_local", lambda scope: False)
        text = report.text(url)
    assert "open-1" in page.read_text()
    assert "1 request is open" in text
    assert "open-1" not in text
    assert "give the server a metrics_token" in text
