"""What the tests share: in-process calls, scrapes, real servers and a real Prometheus."""

import gc
import json
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import FunctionType, ModuleType

import anyio
import httpx
import pytest

ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "docs" / "examples"
APPS = ROOT / "tests" / "apps"

_current_test = None


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """pytest calls this before each test, since pyproject.toml loads this module as a plugin."""
    global _current_test
    _current_test = item


def check_server_mark():
    """Fail a test that is about to start a process, unless it has the `server` mark."""
    if _current_test is not None and not _current_test.get_closest_marker("server"):
        pytest.fail("this test starts a process, so mark it with @pytest.mark.server")


@dataclass
class Reply:
    messages: list = field(default_factory=list)

    @property
    def status(self):
        return self.messages[0]["status"]

    @property
    def body(self):
        return b"".join(message.get("body", b"") for message in self.messages)

    def header(self, name):
        """Return every value of a header."""
        headers = self.messages[0]["headers"]
        return [value.decode() for key, value in headers if key.lower() == name.encode()]


def http_scope(method="GET", path="/", headers=(), **more):
    path, _, query = path.partition("?")
    pairs = headers.items() if isinstance(headers, dict) else headers
    return {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.3"},
        "http_version": "1.1",
        "method": method,
        "scheme": "http",
        "path": path,
        "raw_path": path.encode(),
        "root_path": "",
        "query_string": query.encode(),
        "headers": [tuple(p.encode() if isinstance(p, str) else p for p in pair) for pair in pairs],
        "client": ("127.0.0.1", 50000),
        "server": ("127.0.0.1", 80),
        **more,
    }


async def call(app, method="GET", path="/", *, headers=(), body=b"", reply=None, **scope):
    """Call an app as a server would. `body` may be a list of chunks. Exceptions propagate."""
    reply = Reply() if reply is None else reply
    chunks = list(body) if isinstance(body, list) else [body]

    async def receive():
        if not chunks:
            await anyio.sleep_forever()
        return {"type": "http.request", "body": chunks.pop(0), "more_body": bool(chunks)}

    async def send(message):
        reply.messages.append(message)

    await app(http_scope(method, path, headers, **scope), receive, send)
    return reply


async def answer(send, status=200, body=b"ok", headers=()):
    await send({"type": "http.response.start", "status": status, "headers": list(headers)})
    await send({"type": "http.response.body", "body": body})


class Scrape:
    """A scrape's samples under their names as printed. prometheus-client's parser renames some."""

    def __init__(self, text):
        self.text = text.decode() if isinstance(text, bytes) else text
        self.samples = []
        for line in self.text.split("\n"):
            if line and not line.startswith("#"):
                name, labels, value = re.match(
                    r"([\w:]+)(?:\{(.*?)\})? ([^ ]+)( .*)?$", line
                ).group(1, 2, 3)
                pairs = dict(re.findall(r'(\w+)="((?:[^"\\]|\\.)*)"', labels or ""))
                self.samples.append((name, pairs, float(value)))

    def series(self, name, /, **labels):
        return [
            (pairs, value)
            for each, pairs, value in self.samples
            if each == name and labels.items() <= pairs.items()
        ]

    def total(self, name, /, **labels):
        return sum(value for _, value in self.series(name, **labels))

    def by(self, name, label, /, **labels):
        """Return totals by one label's value."""
        totals = {}
        for pairs, value in self.series(name, **labels):
            totals[pairs[label]] = totals.get(pairs[label], 0) + value
        return totals


async def scrape(app):
    return Scrape((await call(app, "GET", "/metrics")).body)


def free_port():
    """Return a TCP port that nothing else will take, although tests run in several processes.

    It lies below the ports that the system hands out. This process claims it from the others by
    holding the UDP port of the same number until it exits.
    """
    for _ in range(1000):
        address = ("127.0.0.1", 20_000 + secrets.randbelow(12_000))
        with (
            suppress(OSError),
            socket.socket(type=socket.SOCK_DGRAM) as claim,
            socket.socket() as probe,
        ):
            claim.bind(address)
            probe.bind(address)
            claim.detach()
            return address[1]
    raise OSError("no port is free")


def eventually(check, seconds=30):
    """Return the first true result of `check`. A connection error counts as a false one."""
    deadline, pause = time.monotonic() + seconds, 0.005
    while True:
        with suppress(httpx.TransportError, ConnectionError):
            if result := check():
                return result
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(pause)
        pause = min(2 * pause, 0.05)


def whole_lines(path):
    """Return the finished lines of a file that another thread or process may still be writing."""
    try:
        *lines, _unfinished = Path(path).read_bytes().split(b"\n")
    except FileNotFoundError:
        return []
    return [line.decode(errors="replace") for line in lines]


def json_lines(path):
    return [json.loads(line) for line in whole_lines(path)]


def fetch(url, **options):
    """GET a URL. httpx would otherwise give up after 5 seconds, and load every certificate."""
    return httpx.get(url, **{"timeout": 30, "verify": False, "trust_env": False, **options})


def kept_by(*roots):
    """Return the objects that these keep alive, without following classes, functions or modules.

    Unlike the figures of `tracemalloc`, this does not depend on what other threads are doing.
    """
    found, pending = {}, list(roots)
    while pending:
        each = pending.pop()
        if id(each) not in found and not issubclass(type(each), type | FunctionType | ModuleType):
            found[id(each)] = each
            pending += gc.get_referents(each)
            if issubclass(type(each), dict):
                pending += dict.keys(each)  # The collector skips keys that are strings.
    return list(found.values())


def data_kept_by(*roots):
    """Return the total length of the `bytes` and `bytearray` objects that these keep alive."""
    return sum(len(each) for each in kept_by(*roots) if type(each) in (bytes, bytearray))


@dataclass
class Server:
    process: subprocess.Popen
    url: str
    log_path: Path
    client: httpx.Client  # opens a connection for each request, so that workers share them

    @property
    def log(self):
        return "".join(f"{line}\n" for line in whole_lines(self.log_path))

    def scrape(self):
        return Scrape(self.client.get("/metrics").raise_for_status().text)

    def scrape_when_idle(self):
        """Return a scrape that has all of the earlier requests, from a server with one worker.

        A request is recorded after its reply, and it stops being in flight first.
        """
        eventually(lambda: self.scrape().total("stepwatch_requests_in_flight") == 0)
        return self.scrape()

    def stop(self):
        """Stop it as a user would, then kill whatever is left of its process group."""
        if self.process.poll() is None:
            self.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(60)
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


@contextmanager
def serve(*command, cwd=APPS, env=None, program=sys.executable, ready="/ready"):
    """Run `program *command` until the block ends. `{port}` in an argument is a free port.

    Waits for any reply to a GET of `ready`, which counts as a request unless it is a scrape. On
    a busy machine that request is slow enough to get a section of its own in a report.
    """
    check_server_mark()
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    arguments = [str(part).replace("{port}", str(port)) for part in command]
    options = {"headers": {"connection": "close"}, "verify": False, "trust_env": False}
    with (
        tempfile.NamedTemporaryFile() as log,
        httpx.Client(base_url=url, timeout=30, **options) as client,
    ):
        process = subprocess.Popen(
            [program, *arguments],
            cwd=cwd,
            env={**os.environ, "PYTHONUNBUFFERED": "1", **(env or {})},
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        server = Server(process, url, Path(log.name), client)
        try:
            eventually(lambda: process.poll() is not None or client.get(ready) is not None, 90)
            assert process.poll() is None, "the server did not start"
            yield server
        except BaseException:
            print(server.log_path.read_text(errors="replace"))
            raise
        finally:
            server.stop()


def uvicorn(app, *options, **keywords):
    return serve("-m", "uvicorn", app, "--port", "{port}", "--no-access-log", *options, **keywords)


def run_script(folder, source, *, env=None, check=True):
    """Run source code as a main script in a fresh interpreter."""
    check_server_mark()
    script = Path(folder, "script.py")
    script.write_text(textwrap.dedent(source))
    result = subprocess.run(
        [sys.executable, script],
        cwd=folder,
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def require(program):
    """Return a program's path. Without it, skip the test, or fail it in CI."""
    check_server_mark()
    if path := shutil.which(program):
        return path
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")


@contextmanager
def prometheus(folder, *targets, flags=(), **config):
    """Run a real Prometheus that scrapes these URLs. Yields `query(promql, api=, **params)`.

    A query's default time is that of the latest scrape that succeeded. On a busy machine a scrape
    can time out, and all of its target's series are then missing until the next one.
    """
    job = {"job_name": "app", "static_configs": [{"targets": [t.split("//")[1] for t in targets]}]}
    every = {"scrape_interval": "250ms", "evaluation_interval": "250ms"}
    path = Path(folder, "prometheus.yml")
    path.write_text(json.dumps({"global": every, "scrape_configs": [job], **config}))
    with serve(
        f"--config.file={path}",
        f"--storage.tsdb.path={folder}/data",
        "--web.listen-address=127.0.0.1:{port}",
        *flags,
        program=require("prometheus"),
    ) as server:
        eventually(lambda: server.client.get("/-/ready").is_success)

        def query(promql, api="query", **params):
            if api == "query" and "time" not in params:
                ups = query("up[5m]", time=time.time())
                times = (at for each in ups for at, is_up in each["values"] if is_up == "1")
                params["time"] = max(times, default=0)
            reply = server.client.get(f"/api/v1/{api}", params={"query": promql, **params})
            assert reply.is_success, reply.text
            data = reply.json()["data"]
            return data["result"] if isinstance(data, dict) else data

        eventually(lambda: len(query("up == 1")) == len(targets))
        yield query
