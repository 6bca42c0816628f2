"""Totals across the processes of real servers."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from pathlib import Path

import httpx
import pytest

from support import Scrape, eventually, fetch, free_port, prometheus, serve, uvicorn

pytestmark = pytest.mark.server

PREDICT = "/v1/models/m:predict"
REQUESTS = "ts_inference_requests_total"
STEPS = "stepwatch_step_duration_seconds_count"
APP = "worker_app:app"
GUNICORN = f"-m gunicorn {APP} -b 127.0.0.1:{{port}} -k uvicorn_worker.UvicornWorker"

SERVERS = {
    "uvicorn": f"-m uvicorn {APP} --port {{port}} --workers 4 --no-access-log",
    "uvicorn with no lifespan": f"-m uvicorn {APP} --port {{port}} --workers 2 --lifespan off",
    "python main.py": "worker_app.py {port} 2",
    "gunicorn": f"{GUNICORN} -w 4",
    "gunicorn --preload": f"{GUNICORN} -w 4 --preload",
    "hypercorn": f"-m hypercorn {APP} -b 127.0.0.1:{{port}} -w 4",
    "granian": f"-m granian {APP} --interface asgi --port {{port}} --workers 4",
}


@pytest.fixture(autouse=True)
def base(tmp_path, monkeypatch):
    """Where the servers' directories go."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    return tmp_path / f"stepwatch-{os.geteuid()}"


def post(server, count, path=PREDICT):
    """Send requests, and return the pids that answered."""

    def send(_):  # httpx would take several times the CPU time that the server does.
        with closing(HTTPConnection("127.0.0.1", server.client.base_url.port, 30)) as connection:
            connection.request("POST", path, headers={"connection": "close"})
            reply = connection.getresponse()
            assert reply.status == 200
            return int(reply.read())

    with ThreadPoolExecutor(8) as pool:
        return set(pool.map(send, range(count)))


def several_workers(server):
    pids = set()
    return eventually(lambda: pids.update(post(server, 16, "/pid")) or (len(pids) > 1 and pids), 60)


def settles_at(server, count):
    """A worker records a request just after it sends the reply's last byte."""
    eventually(lambda: server.scrape().total(REQUESTS, model_name="m") == count)


@pytest.mark.parametrize("name", SERVERS)
def test_every_scrape_has_the_total(name):
    with serve(*SERVERS[name].split()) as server:
        several_workers(server)
        assert len(post(server, 1000)) > 1
        settles_at(server, 1000)
        with ThreadPoolExecutor(4) as pool:
            pages = list(pool.map(lambda _: server.scrape(), range(20)))
        for metric in (REQUESTS, "request_predict_seconds_count"):
            assert [page.total(metric, model_name="m") for page in pages] == [1000] * 20
        assert pages[-1].total("stepwatch_dropped_total") == 0


@pytest.mark.parametrize("name", ["uvicorn with no lifespan", "gunicorn", "gunicorn --preload"])
def test_children_of_a_worker_count(name):
    with serve(*SERVERS[name].split()) as server:
        server.client.post("/children").raise_for_status()
        assert server.scrape().by(STEPS, "step") == {"in_fork": 1, "in_spawn": 1}


@pytest.mark.parametrize("workers", [1, 2])
def test_the_master_a_sibling_and_warm_ups_at_import_count(workers):
    # The master, the sibling and each worker import the script, and a server imports it again.
    imports = {1: 3, 2: 6}[workers]
    with serve("worker_app.py", "{port}", workers, env={"WARM_UP": "1"}) as server:
        eventually(lambda: server.scrape().by(STEPS, "step") == {"warm_up": imports, "in_spawn": 1})
        assert server.scrape().by(REQUESTS, "model_name") == {"grpc": 1}


def test_a_warm_up_in_a_preloading_master_counts_once():
    with serve(*SERVERS["gunicorn --preload"].split(), env={"WARM_UP": "1"}) as server:
        several_workers(server)
        assert {server.scrape().total(STEPS, step="warm_up") for _ in range(10)} == {1}


@pytest.mark.parametrize("workers", [1, 4])
def test_recycled_workers(workers, base):
    options = f"{GUNICORN} -w {workers} --preload --max-requests 1".split()
    pids, sent, last = set(), 0, {}
    with serve(*options) as server:
        while len(pids) < 20 + 5 * workers:
            try:
                pids |= post(server, 1)
                sent += 1
                page = server.scrape()
            except (httpx.TransportError, ConnectionError):
                continue  # A leaving worker closes connections that it has not read.
            now = {(name, *labels.values()): value for name, labels, value in page.samples}
            ours = [key for key in last if key[0].startswith(("ts_", "request_", "stepwatch_step"))]
            assert [key for key in ours if now[key] < last[key]] == []
            assert len(list(base.glob("*/*"))) <= 4 + 2 * workers
            last = now
        settles_at(server, sent)


def test_a_killed_workers_counters_stay_and_its_gauges_go():
    with uvicorn(APP, "--workers", "2") as server, ExitStack() as streams:
        several_workers(server)
        post(server, 100)
        open_on = {}
        while max(map(len, open_on.values()), default=0) < 3:
            lines = streams.enter_context(server.client.stream("POST", "/stream")).iter_lines()
            open_on.setdefault(int(next(lines)), []).append(lines)
        victim = max(open_on, key=lambda pid: len(open_on[pid]))
        others = sum(map(len, open_on.values())) - 3

        def gauges():
            page = server.scrape()
            return [page.total(f"stepwatch_requests_{name}") for name in ("in_flight", "waiting")]

        eventually(lambda: gauges() == [3 + others, 2 + max(others - 1, 0)])
        os.kill(victim, signal.SIGKILL)
        eventually(lambda: gauges() == [others, max(others - 1, 0)])
        assert server.scrape().total(REQUESTS, model_name="m") == 100


@pytest.mark.parametrize("name", ["uvicorn with no lifespan", "gunicorn"])
def test_two_servers_never_mix_and_a_restart_starts_from_zero(name, base):
    command = SERVERS[name].split()
    with serve(*command) as first, serve(*command) as second:
        post(first, 3), post(second, 5)
        settles_at(first, 3), settles_at(second, 5)
        os.killpg(first.process.pid, signal.SIGKILL)
    with serve(*command) as third:
        assert third.scrape().total(REQUESTS) == 0
        assert len(list(base.iterdir())) == 1


def test_stepwatch_dir_joins_servers_and_is_emptied_once_all_have_stopped(tmp_path):
    shared = tmp_path / "shared" / "metrics"
    env = {"STEPWATCH_DIR": str(shared)}
    with uvicorn(APP, env=env) as first, uvicorn(APP, env=env) as second:
        post(first, 3), post(second, 5)
        second.stop()
        settles_at(first, 8)
    (shared / "notes.txt").write_text("mine")
    with uvicorn(APP, env=env) as again:
        assert again.scrape().total(REQUESTS) == 0
    assert (shared / "notes.txt").read_text() == "mine"
    assert shared.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("name", ["uvicorn", "gunicorn --preload"])
def test_the_metrics_address_outlives_the_worker_that_opened_it(name):
    import psutil

    port = free_port()
    # psutil 6 renamed it.
    connections = getattr(psutil.Process, "net_connections", None) or psutil.Process.connections

    def listeners():
        processes = psutil.Process(server.process.pid).children()
        return [
            process
            for process in processes
            if process.status() != "zombie"
            for each in connections(process)
            if (each.status, each.laddr.port) == ("LISTEN", port)
        ]

    def total():
        reply = fetch(f"http://127.0.0.1:{port}/metrics")
        return Scrape(reply.text).total(REQUESTS)

    with serve(*SERVERS[name].split(), env={"ADDRESS": f"127.0.0.1:{port}"}) as server:
        several_workers(server)
        post(server, 50)
        assert server.client.get("/metrics").status_code == 404
        for end in (signal.SIGKILL, signal.SIGTERM):
            eventually(lambda: total() == 50)
            [holder] = listeners()
            holder.send_signal(end)
            eventually(lambda holder=holder: not holder.is_running())
        eventually(lambda: total() == 50)


def test_five_streams_closed_after_one_chunk():
    with uvicorn(APP) as server:
        for _ in range(5):
            with server.client.stream("POST", "/stream") as reply:
                next(reply.iter_lines())
        count = "stepwatch_request_duration_seconds_count"
        eventually(
            lambda: server.scrape().by(count, "outcome", route="/stream") == {"cancelled": 5}
        )
        eventually(lambda: server.scrape().by(STEPS, "step") == {"generate": 5})
        page = server.scrape()
        for name in (
            "requests_in_flight",
            "requests_waiting",
            "step_errors_total",
            "dropped_total",
        ):
            assert page.total(f"stepwatch_{name}") == 0
        assert "Traceback" not in server.log


def test_an_exemplar_reaches_prometheus_from_any_worker(tmp_path):
    flags = ["--enable-feature=exemplar-storage"]
    with uvicorn(APP, "--workers", "2", env={"EXEMPLARS": "1"}) as server:
        several_workers(server)
        server.client.post(PREDICT, headers={"x-request-id": "x" * 128})
        server.client.post("/slow", headers={"x-request-id": "the-slow-one"})
        with prometheus(tmp_path, server.url, flags=flags) as query:
            for series in (
                'step_duration_seconds_bucket{step="slow"}',
                'request_duration_seconds_bucket{route="/slow"}',
            ):
                [found] = eventually(lambda s=series: query(f"stepwatch_{s}", "query_exemplars"))
                assert found["exemplars"][0]["labels"] == {"request_id": "the-slow-one"}
                assert (
                    0.29
                    < float(found["exemplars"][0]["value"])
                    <= float(found["seriesLabels"]["le"])
                )
            assert query("ts_inference_latency_microseconds")

        def scrape(_):
            return server.client.get("/metrics", headers={"accept": "application/openmetrics-text"})

        with ThreadPoolExecutor(8) as pool:
            assert all("the-slow-one" in reply.text for reply in pool.map(scrape, range(24)))


def test_gunicorns_reload_keeps_the_counts_and_its_upgrade_takes_the_metrics_address():
    import psutil

    port = free_port()

    def total():
        reply = fetch(f"http://127.0.0.1:{port}/metrics")
        return Scrape(reply.text).total(REQUESTS)

    def new_worker(known):
        return eventually(lambda: post(server, 4, "/pid") - known, 60)

    # An upgrade runs the command again, which `python -m` would not survive.
    program = Path(sys.executable).with_name("gunicorn")
    env = {"ADDRESS": f"127.0.0.1:{port}"}
    with serve(*GUNICORN.split()[2:], program=program, env=env) as server:
        first = post(server, 5)
        server.process.send_signal(signal.SIGHUP)
        second = new_worker(first)
        eventually(lambda: not psutil.pid_exists(*first) and total() == 5)

        server.process.send_signal(signal.SIGUSR2)
        new_worker(first | second)
        server.process.terminate(), server.process.wait(30)
        post(server, 3)
        eventually(lambda: total() == 3)
