"""The waits before the app is called, against what clients of real servers see."""

import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import pytest

from stepwatch import instrument
from stepwatch.exporters import PrometheusExporter
from support import answer, call, eventually, json_lines, require, scrape, serve

pytestmark = [
    pytest.mark.realtime,
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux keeps the figure"),
]
SERVERS = {
    "uvicorn": "uvicorn blocking_app:app --port {port}",
    "hypercorn": "hypercorn blocking_app:app --bind 127.0.0.1:{port}",
    "granian": "granian blocking_app:app --interface asgi --port {port}",
    "gunicorn": "gunicorn blocking_app:app -b 127.0.0.1:{port} --preload "
    "-k uvicorn_worker.UvicornWorker",
}


def send_at_once(url, log, count=5):
    """Return the log's lines, and the sum of the latencies that the clients saw."""

    def send(_):
        with closing(HTTPConnection(url.removeprefix("http://"), timeout=30)) as connection:
            began = time.perf_counter()
            connection.request("GET", "/infer", headers={"connection": "close"})
            assert connection.getresponse().status == 200
            return time.perf_counter() - began

    def logged():
        lines = [line for line in json_lines(log) if line["route"] == "/infer"]
        return len(lines) == count and lines

    with ThreadPoolExecutor(count) as pool:
        seconds = sum(pool.map(send, range(count)))
    return eventually(logged), seconds


@pytest.mark.server
@pytest.mark.parametrize("name", SERVERS)
def test_the_kernels_wait_makes_up_what_the_client_saw(name, tmp_path):
    log = tmp_path / "requests.jsonl"
    with serve("-m", *SERVERS[name].split(), env={"LOG_FILE": str(log)}) as server:
        lines, client_seconds = send_at_once(server.url, log)
        page = server.scrape()
    waited = sum(line["server_queue_seconds"] for line in lines)
    assert waited + sum(line["total_seconds"] for line in lines) == pytest.approx(
        client_seconds, rel=0.2
    )
    assert page.total("stepwatch_server_queue_seconds_sum", model_name="m") == pytest.approx(waited)
    causes = [
        each for line in lines for each in line["causes"] if each.get("function") == "predict"
    ]
    for_the_loop = [each for each in causes if each.get("root", each["cause"]) == "event_loop"]
    assert sum(each["seconds"] for each in for_the_loop) > 0.4 * client_seconds
    assert "blocked" in {each["cause"] for each in causes}  # Also in a forked worker.


@pytest.mark.server
def test_a_wait_in_nginx_is_the_proxys(tmp_path):
    log, config = tmp_path / "requests.jsonl", tmp_path / "nginx.template"
    folders = " ".join(f"{n}_temp_path .;" for n in "client_body proxy fastcgi uwsgi scgi".split())
    with serve("-m", *SERVERS["uvicorn"].split(), env={"LOG_FILE": str(log)}) as server:
        config.write_text(f"""
            daemon off; master_process off; pid nginx.pid; events {{}}
            http {{
              access_log off; {folders}
              limit_req_zone $server_port zone=all:1m rate=2r/s;
              server {{
                listen 127.0.0.1:PORT;
                location /infer {{
                  set $arrived $msec;
                  limit_req zone=all burst=10;
                  proxy_set_header X-Request-Start "t=$arrived";
                  proxy_set_header X-Forwarded-For 203.0.113.7;
                  proxy_pass {server.url};
                }}
              }}
            }}""")
        run = f"exec {require('nginx')} -p . -c nginx.conf -e stderr"
        command = f"sed s/PORT/{{port}}/ nginx.template > nginx.conf && {run}"
        with serve("-c", command, program="sh", cwd=tmp_path) as proxy:
            lines, client_seconds = send_at_once(proxy.url, log, 4)
    keys = "proxy_queue_seconds", "server_queue_seconds", "total_seconds"
    at_proxy, at_server, in_app = (sum(line[key] for line in lines) for key in keys)
    assert at_proxy + at_server + in_app == pytest.approx(client_seconds, rel=0.2)
    assert at_proxy > 2 * (at_server + in_app)


async def plain(scope, receive, send):
    await answer(send)


@pytest.mark.anyio
@pytest.mark.parametrize(
    "form", ["t={s:.3f}", "{s:.3f}", "t={ms}", "{ms}", "t={us}", "{ns}", " T={ms} ", "t={ms}, t=1"]
)
async def test_each_proxys_form_is_read_even_with_diagnosis_off(seen, form):
    app = instrument(plain, exporters=[seen], request_start_header="X-Request-Start")
    then = time.time() - 100
    value = form.format(s=then, ms=int(then * 1e3), us=int(then * 1e6), ns=int(then * 1e9))
    await call(app, headers={"x-request-start": value})
    assert 99.99 < seen.requests[0].proxy_queue < time.time() - then + 0.01


@pytest.mark.anyio
async def test_a_senseless_value_is_ignored_and_counted(seen):
    app = instrument(plain, exporters=[PrometheusExporter(), seen], request_start_header="x-start")
    now = time.time()
    values = ["soon", "t=", "0", "-5", "nan", "9" * 5000, f"{now + 600}", f"{now - 7200}", b"\xff"]
    for value in values:
        assert (await call(app, headers={"x-start": value})).status == 200
    await call(app)
    assert {record.proxy_queue for record in seen.requests} == {None}
    page = await scrape(app)
    assert page.total("stepwatch_dropped_total", reason="bad_request_start") == len(values)


@pytest.mark.anyio
async def test_only_the_requests_own_connection_gives_a_wait(diagnosed, seen):
    app = diagnosed(plain)
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(address := listener.getsockname()) as client,
    ):
        client.sendall(b"GET")
        time.sleep(0.1)
        await call(app, server=address, client=client.getsockname())
        for other in [("127.0.0.1", 0), ("127.0.0.1", 9), ("testclient", 1), None]:
            await call(app, server=address, client=other)
        await call(app, server=("/run/app.sock", None), client=None)
    waits = [record.server_queue for record in seen.requests]
    assert waits[0] > 0.08
    assert waits[1:] == [None] * 5
