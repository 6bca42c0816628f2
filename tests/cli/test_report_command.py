"""The command as a process, its outputs, and URLs."""

import gzip
import json
import os
import pty
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from html.parser import HTMLParser
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import version

import pytest

from report.diagnosed import cause, line, log
from stepwatch import enqueue, request, step
from stepwatch._cli import main
from support import EXAMPLES, ROOT, eventually, run_script, uvicorn

COMMAND = [sys.executable, "-m", "stepwatch"]
HOSTILE = '<script>[bold red]"&:smile:[/]\x1b]0;x\x07\u202e'
SHOWN = '<script>[bold red]"&:smile:[/]\\x1b]0;x\\x07\\u202e'


@pytest.fixture(autouse=True)
def _plain(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("TERM", "xterm")
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE", "COLUMNS"):
        monkeypatch.delenv(name, raising=False)


@contextmanager
def http(answer):
    """Serve `answer(handler)`, which gives a status, headers and chunks."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, chunks = answer(self)
            self.send_response_only(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            with suppress(ConnectionError):
                for chunk in chunks:
                    self.wfile.write(chunk)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/metrics"
        finally:
            server.shutdown()


@contextmanager
def running(*arguments, **streams):
    with subprocess.Popen([*COMMAND, "report", *arguments], text=True, **streams) as process:
        limit = threading.Timer(60, process.kill)
        limit.start()
        try:
            yield process
        finally:
            limit.cancel()
            process.kill()


def test_the_table(traffic, report):
    traffic.serve(preprocess=2.5, predict=1500)
    rows = [line.split() for line in report.text(traffic.json).splitlines()]
    assert rows[0] == "m, version 1 1 request, 0 errors, from JSON lines".split()
    assert ["preprocess", "1", *["2.50"] * 4, "<1%"] in rows
    assert ["predict", "1", *["1,500"] * 4, "100%", "━" * 12] in rows
    assert "req-1 1.50 s predict, 1.50 s".split() in rows


def test_one_request(traffic, report):
    traffic.serve(predict=1)
    with request(id="wanted", model_name="m"):
        ticket = enqueue()
        traffic.spend(250)
        ticket.close()
        with step("predict"):
            traffic.spend(125)
            traffic.steps(embed=500)
    (found,) = report.json(traffic.latency, traffic.json, "--request", "wanted")["requests"]
    assert [
        (part["name"], part["start_seconds"], part["duration_seconds"], part["depth"])
        for part in found["parts"][1:]
    ] == [("(queue)", 0, 0.25, 0), ("predict", 0.25, 0.625, 0), ("embed", 0.375, 0.5, 1)]
    assert re.search(
        r"\n   embed +375 +500 +\S?█+", report.text(traffic.json, "--request", "wanted")
    )
    assert "no request has the id other" in report.error(traffic.json, "--request", "other")


def test_a_wait_is_placed_only_if_one_gap_can_hold_it(traffic, report):
    for idle in (0, 500):
        with request(id="wanted", model_name="m"):
            traffic.steps(preprocess=125)
            ticket = enqueue()
            traffic.spend(250)
            ticket.close()
            traffic.steps(predict=125)
            traffic.spend(idle)
            traffic.steps(postprocess=125)
    found = report.json(traffic.json, "--request", "wanted")["requests"]
    starts = [p["start_seconds"] for each in found for p in each["parts"] if p["kind"] == "queue"]
    assert starts == [0.125, None]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(dict(attributes))

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("source", ["json", "latency", "scrape"])
def test_text_stays_text_and_the_page_stands_alone(traffic, report, tmp_path, source):
    for at in range(100):
        traffic.serve(HOSTILE, **{HOSTILE: 1 + at})
    path = getattr(traffic, source)
    path.write_text(path.read_text().replace("req-100", "<img src=x>[red]"))
    text = report.text(path, "--html", tmp_path / "page.html")
    page = Page(tmp_path / "page.html")
    for shown in (text, page.text):
        assert f"The bottleneck is {SHOWN}:" in shown
        assert not set(shown) & set("\x1b\x07\u202e")
        assert ("<img src=x>[red]" in shown) == (source != "scrape")
    assert not {"script", "img", "link"} & set(page.tags)
    assert not {"src", "href"} & page.attributes
    assert "rect" in page.tags
    assert page.tags.count("figure") == (0 if source == "scrape" else 6)


def test_the_code_behind_a_cause_stays_text(report, save, tmp_path):
    code = dict.fromkeys(["step", "route", "function", "file", "during"], HOSTILE)
    entry = cause("event_loop", 50, stack=[[HOSTILE, HOSTILE, 1]], **code)
    path = save(log(*[line(entry, cause(HOSTILE, 1), model="", route=HOSTILE)] * 100))
    text = report.text(path, "--html", tmp_path / "page.html")
    page = Page(tmp_path / "page.html")
    for shown in (text, page.text, report.text(path, "--request", "id")):
        assert f"{SHOWN}, {SHOWN}" in shown
        assert not set(shown) & set("\x1b\x07\u202e")
    assert "script" not in page.tags
    assert page.attributes <= {
        *("lang", "charset", "http-equiv", "content", "name", "class", "style", "title", "colspan"),
        *("viewbox", "preserveaspectratio", "role", "aria-label", "d", "x", "y", "width", "height"),
        "id",
    }


def test_the_flame_graph_joins_common_callers(report, save, tmp_path):
    def running(ms, *functions):
        return cause("running", ms, stack=[[name, "app.py", 1] for name in functions])

    request = line(running(20, "serve", "decode"), running(60, "serve", "infer"), cause("gc", 20))
    report.text(save(log(request)), "--html", tmp_path / "page.html")
    pattern = r"left:(\d+).00%;width:(\d+).00%;--depth:(\d)\">(\w+)"
    assert re.findall(pattern, (tmp_path / "page.html").read_text()) == [
        ("0", "80", "0", "running"),
        ("0", "80", "1", "serve"),
        ("0", "60", "2", "infer"),
        ("60", "20", "2", "decode"),
        ("80", "20", "0", "gc"),
    ]


def test_the_page_never_replaces_a_log(traffic, report, tmp_path):
    traffic.serve(predict=1)
    assert "must end in .html" in report.error("--html", traffic.json, traffic.latency)
    assert report.model(traffic.json)["requests"] == 1
    assert "cannot write" in report.error(traffic.json, "--html", tmp_path / "no" / "page.html")


@pytest.mark.server
def test_a_real_server_by_url_and_by_log(report, tmp_path):
    with uvicorn("batching:app", cwd=EXAMPLES, ready="/metrics") as server:
        for _ in range(5):
            server.client.post("/v2/models/counter/infer", json={"text": "a b"}).raise_for_status()
        eventually(lambda: server.log.count("requestId") == 5)
        live, logged = report.model(f"{server.url}/metrics"), report.model(server.log_path)
    assert (live["model_name"], live["requests"], logged["requests"]) == ("counter", 5, 5)
    assert live["shares"]["predict"] == pytest.approx(logged["shares"]["predict"], abs=0.001)
    assert live["shares"]["(queue)"] == pytest.approx(logged["shares"]["(queue)"], abs=0.001)


def test_token_and_gzip(traffic, report, monkeypatch):
    traffic.serve(predict=1)

    def answer(handler):
        if handler.headers["Authorization"] != "Bearer secret":
            return 401, {}, []
        assert handler.headers["Accept-Encoding"] == "gzip"
        return 200, {"Content-Encoding": "gzip"}, [gzip.compress(traffic.metrics.render())]

    with http(answer) as url:
        assert "answered 401. Check --token" in report.error(url)
        assert report.model(url, "--token", "secret")["requests"] == 1
        assert "secret" not in report.error(url, "--token", "secret\nx")
        assert "secret" not in report.error(url.replace("//", "//me:secret@"))
        monkeypatch.setenv("STEPWATCH_METRICS_TOKEN", "secret\n")
        assert report.model(url)["requests"] == 1
        with http(lambda _: (302, {"Location": url}, [])) as redirect:
            assert "401" in report.error(redirect)  # The token did not follow.


def drip():
    for _ in range(100):
        time.sleep(0.05)
        yield b"#\n"


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ((404, {}, []), "answered 404. Is the path /metrics?"),
        ((200, {}, []), "empty"),
        ((200, {}, [b"<html>"]), "no known format"),
        ((200, {"Content-Length": "99"}, [b"#"]), "cut short"),
        ((200, {}, [b"#" * (2 << 20)]), "over 1 MiB"),
        ((200, {}, [gzip.compress(b"#" * (2 << 20))]), "over 1 MiB"),
        ((200, {}, drip()), "timed out"),
    ],
)
def test_bad_replies(report, monkeypatch, reply, cause):
    # A reply past the real limit would take too long to make.
    monkeypatch.setattr("stepwatch._report.read.sources.MAX_REPLY_BYTES", 1 << 20)
    with http(lambda _: reply) as url:
        assert cause in report.error(url, "--timeout", 0.3 if cause == "timed out" else 30)


def test_an_unreachable_url(report):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{ours.getsockname()[1]}/metrics"
        assert report.error(url) == f"stepwatch: cannot read {url}: Connection refused.\n"


@pytest.mark.server
def test_watch_shows_recent_traffic_through_a_restart(traffic):
    traffic.serve(preprocess=900, predict=1)
    old = traffic.metrics.render()
    traffic.serve(preprocess=1, predict=9)
    replies = [(200, old), (200, traffic.metrics.render()), (503, b""), (200, old)]

    def answer(_):
        status, body = replies.pop(0) if replies else (200, old)
        return status, {}, [body]

    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with http(answer) as url, running(url, "--watch", "--window", "5", **pipes) as process:
        for expected in [
            "bottleneck is preprocess",
            "bottleneck is predict: 90%",
            "answered 503",
            "counts went down",
            "No request has ended in the last",
        ]:
            assert any(expected in line for line in process.stdout), expected
        process.send_signal(signal.SIGINT)
        assert (process.communicate()[1], process.returncode) == ("", 130)


def test_watch_needs_a_url(traffic, report):
    assert "only /metrics URLs" in report.error(traffic.json, "--watch")


@pytest.mark.server
def test_standard_input_with_progress_on_a_terminal(traffic):
    traffic.serve(predict=1)
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as shown:
        done = subprocess.run(
            [*COMMAND, "report", "--json"],
            input=gzip.compress(traffic.latency.read_bytes() * 9000),
            stdout=subprocess.PIPE,
            stderr=terminal,
            timeout=60,
        )
        os.close(terminal)
        progress = b""
        with suppress(OSError):
            while chunk := shown.read(4096):
                progress += chunk
    assert b"standard input: 8,192 lines" in progress
    result = json.loads(done.stdout)
    assert (result["stepwatch_report"], result["models"][0]["requests"]) == (1, 9000)


@pytest.mark.server
@pytest.mark.parametrize("options", [[], ["--json"]])
def test_a_closed_pipe_ends_it_quietly(traffic, options):
    traffic.serve(predict=1)
    reading, writing = os.pipe()
    os.close(reading)
    with running(traffic.json, *options, stdout=writing, stderr=subprocess.PIPE) as process:
        os.close(writing)
        assert (process.stderr.read(), process.wait()) == ("", 141)


@pytest.mark.server
def test_an_ascii_terminal(traffic):
    traffic.serve("é", predict=1)
    env = {**os.environ, "PYTHONIOENCODING": "ascii"}
    done = subprocess.run([*COMMAND, "report", traffic.json], env=env, capture_output=True)
    assert b"The bottleneck is predict" in done.stdout


def test_the_version(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"stepwatch {version('stepwatch')}\n"


@pytest.mark.server
@pytest.mark.parametrize("missing", ["rich", "numpy", "jinja2"])
def test_only_the_report_needs_the_extra(tmp_path, missing):
    script = """
        import asyncio, sys
        import stepwatch, stepwatch.exporters

        async def app(scope, receive, send):
            await send({"type": "http.response.start", "status": 200, "headers": []})
            await send({"type": "http.response.body"})

        async def send(message):
            pass

        scope = {"type": "http", "method": "POST", "path": "/invocations", "headers": []}
        asyncio.run(stepwatch.instrument(app)(scope, None, send))
        assert not {"rich", "numpy", "jinja2", "click", "stepwatch._cli"} & set(sys.modules)

        sys.modules["MISSING"] = None
        from stepwatch._cli import main
        assert (main(["rules"]), main(["report", "-", "--fail-if", "p95>1s"])) == (0, 1)
    """
    [message] = run_script(tmp_path, script.replace("MISSING", missing)).stderr.splitlines()
    assert message.endswith('In a clone of Stepwatch, run: pip install ".[cli]"')


def test_the_manual_names_every_option(capsys):
    with pytest.raises(SystemExit):
        main(["report", "--help"])
    options = set(re.findall(r"--[\w-]+", capsys.readouterr().out)) - {"--help"}
    manual = (ROOT / "docs" / "reference" / "commands.md").read_text()
    assert options == set(re.findall(r"\| `(--[\w-]+)", manual))
