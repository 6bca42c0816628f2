"""A handler that never returns, under a real server with real signals and timeouts."""

import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support import eventually, free_port, uvicorn

pytestmark = pytest.mark.server

APP = """
import os, pathlib, threading
from stepwatch.torchserve import handler_app

def handle(data, context):
    if data or "HANG_IN_LOADING" in os.environ:
        pathlib.Path("hanging").touch()
        threading.Event().wait()

app = handler_app(handle, "m")
"""
URL = "/predictions/m"


@pytest.fixture(autouse=True)
def _app(_in_a_folder_of_its_own, monkeypatch):
    Path("app.py").write_text(APP)
    monkeypatch.setenv("TS_ENABLE_METRICS_API", "false")


def test_after_the_timeout_all_are_answered_and_sigterm_ends_the_server(tmp_path):
    env = {"TS_DEFAULT_RESPONSE_TIMEOUT": "1"}
    with uvicorn("app:app", cwd=tmp_path, env=env) as server, ThreadPoolExecutor() as pool:
        hung = pool.submit(server.client.post, URL, headers={"x-request-id": "abc"})
        eventually(Path("hanging").exists)
        behind = server.client.post(URL)
        assert (hung.result().status_code, behind.status_code) == (500, 503)
        ping = server.client.get("/ping")
        assert (ping.status_code, ping.json()) == (500, {"status": "Unhealthy"})
        server.process.send_signal(signal.SIGTERM)
        server.process.wait(20)
        assert server.log.count("did not answer the requests abc within 1 s") == 1
        assert "Application shutdown complete" in server.log


def test_sigterm_does_not_wait_out_the_timeout_for_a_client_that_has_left(tmp_path):
    with uvicorn("app:app", cwd=tmp_path) as server:
        with socket.create_connection(("127.0.0.1", server.client.base_url.port)) as client:
            client.sendall(f"GET {URL} HTTP/1.1\r\nHost: h\r\n\r\n".encode())
            eventually(Path("hanging").exists)
        server.process.send_signal(signal.SIGTERM)
        server.process.wait(30)
        assert "Application shutdown complete" in server.log


def test_a_load_that_hangs_ends_the_start_up(monkeypatch):
    monkeypatch.setenv("TS_DEFAULT_STARTUP_TIMEOUT", "1")
    monkeypatch.setenv("HANG_IN_LOADING", "1")
    command = [sys.executable, "-m", "uvicorn", "app:app", "--port", str(free_port())]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode != 0
    assert "did not load within 1 s. If it needs longer, raise startup_timeout" in result.stderr
