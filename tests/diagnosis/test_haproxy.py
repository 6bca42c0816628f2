"""The manual's line for HAProxy, in a real one."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import pytest

from support import ROOT, eventually, json_lines, require, serve, uvicorn

pytestmark = [pytest.mark.server, pytest.mark.realtime]

CONFIG = """
defaults
  mode http
  timeout connect 30s
  timeout client 30s
  timeout server 30s
listen app
  bind "127.0.0.1:$PORT"
  {recipe}
  server app {address} maxconn 1
"""
IDLE_SECONDS = 0.5


@pytest.fixture
def proxied(tmp_path):
    """Yield a function that connects to HAProxy, and one that returns the app's log lines."""
    haproxy, log = require("haproxy"), tmp_path / "requests.jsonl"
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    [recipe] = re.findall(r"\| HAProxy \| `(.*?)`", manual)

    def logged(count):
        lines = [line for line in json_lines(log) if line["route"] == "/infer"]
        return len(lines) == count and lines

    with uvicorn("blocking_app:app", env={"LOG_FILE": str(log)}) as server:
        config = CONFIG.format(recipe=recipe, address=server.url.removeprefix("http://"))
        (tmp_path / "haproxy.cfg").write_text(config)
        command = f"PORT={{port}} exec {haproxy} -db -f haproxy.cfg"
        with serve("-c", command, program="sh", cwd=tmp_path) as proxy:
            yield (
                lambda: closing(HTTPConnection(proxy.url.removeprefix("http://"), timeout=30)),
                lambda count: eventually(lambda: logged(count)),
            )


def latency(connection):
    began = time.perf_counter()
    connection.request("GET", "/infer")
    reply = connection.getresponse()
    assert (reply.status, reply.read()) == (200, b"")
    return time.perf_counter() - began


def test_a_connections_idle_time_is_no_wait(proxied):
    connect, logged = proxied
    with connect() as connection:
        latency(connection)
        time.sleep(IDLE_SECONDS)
        seconds = latency(connection)
    line = logged(2)[1]
    assert line["proxy_queue_seconds"] + line["total_seconds"] == pytest.approx(
        seconds, abs=IDLE_SECONDS / 5
    )


def test_a_wait_in_haproxys_queue_is_the_proxys(proxied):
    connect, logged = proxied

    def send(_):
        with connect() as connection:
            return latency(connection)

    with ThreadPoolExecutor(4) as pool:
        client_seconds = sum(pool.map(send, range(4)))
    lines = logged(4)
    keys = "proxy_queue_seconds", "server_queue_seconds", "total_seconds"
    at_proxy, at_server, in_app = (sum(line[key] for line in lines) for key in keys)
    assert at_proxy + at_server + in_app == pytest.approx(client_seconds, rel=0.2)
    assert at_proxy > at_server + in_app
