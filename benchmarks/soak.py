"""Four workers under wrk with every exporter on, killed at random and scraped throughout.

A cleaner removes their files at random, and one log goes to a pipe that nobody reads.

python benchmarks/soak.py [SECONDS]

The workers inherit the environment, so STEPWATCH_DIAGNOSE=1 turns diagnosis on.
"""

import http.server
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from servers import uvicorn, wrk
from stepwatch import exporters, instrument, step

WORKERS, CONNECTIONS = 4, 16
OURS = ("stepwatch_", "request_", "ts_")
SCRIPT = r"""
local threads, n = {}, 0
local ids = {"ok-id", string.rep("a", 5000), "a b\",c|#", "\255\254"}
replies = 0
function setup(thread) table.insert(threads, thread) end
function request()
  n = n + 1
  local paths = {"/predictions/fake" .. n, "/predictions/any" .. n .. "/%0A%22" .. n,
                 "/predictions/any" .. n, "/" .. n .. "/%ff%00", "/" .. string.rep("x", 3000) .. n}
  local path = paths[n % 20] or "/predictions/real"
  return wrk.format("POST", path, {["x-request-id"] = ids[n % 7]}, "{}")
end
function response(status, headers)
  if headers["x-request-id"] then replies = replies + 1 end
end
function done(summary) print(threads[1]:get("replies"), summary.requests) end
"""


def app():
    async def infer(request):
        for name in ("preprocess", "predict", "postprocess"):
            with step(name):
                await request.body()
        return Response(status_code=404 if request.path_params["name"].startswith("fake") else 200)

    folder = os.environ["TMPDIR"]
    return instrument(
        Starlette(routes=[Route("/predictions/{name:path}", infer, methods=["POST"])]),
        enable_latency_logging=True,
        exporters=[
            exporters.PrometheusExporter(exemplars=True),
            exporters.JsonLogExporter(Path(folder, "requests.jsonl")),
            exporters.JsonLogExporter(),  # to the pipe
            exporters.OpenTelemetryExporter.from_env(),
            exporters.TorchServeExporter(mode="log", log_dir=folder, auto_detect=True),
        ],
    )


class Collector(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        self.send_response(200)
        self.send_header("content-length", "0")
        self.end_headers()

    def log_message(self, *args):
        pass


def scrape(url):
    """Return our samples, without the gauges, which may fall."""
    lines = httpx.get(f"{url}/metrics", timeout=30, trust_env=False).raise_for_status().text
    gauges = set(re.findall(r"^# TYPE (\w+) gauge$", lines, re.MULTILINE))
    pairs = (line.rsplit(" ", 1) for line in lines.split("\n") if line.startswith(OURS))
    return {
        series: float(value) for series, value in pairs if series.partition("{")[0] not in gauges
    }


def totals(samples):
    """Add up each count over its labels. A series may fold into _other, but no total may fall."""
    found = Counter()
    for series, value in samples.items():
        if (name := series.partition("{")[0]).endswith(("_count", "_total")):
            found[name] += value
    return found


def clean(folder, chance):
    """Remove the server's directory or one file in it, as a cleaner of temporary files would."""
    for directory in Path(folder).glob("stepwatch-*/*/"):
        if chance.random() < 0.5:
            shutil.rmtree(directory, ignore_errors=True)
        elif files := sorted(directory.glob("*")):
            chance.choice(files).unlink(missing_ok=True)


def stops(server):
    """Tell whether SIGTERM stops the server in time. If not, kill it."""
    processes = [psutil.Process(server.pid), *psutil.Process(server.pid).children()]
    server.terminate()
    try:
        server.wait(30)
    except subprocess.TimeoutExpired:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        return False
    return True


def watch(server, url, load, folder):
    """Scrape each second, and now and then kill or clean. Returns kills, cleanings and falls."""
    chance, last, kills, falls, began, shown = random.Random(0), {}, 0, [], time.monotonic(), 0
    cleanings, calm_until = 0, 0
    while load.poll() is None:
        time.sleep(1)
        try:
            children = psutil.Process(server.pid).children()
            workers = [each for each in children if "spawn_main" in " ".join(each.cmdline())]
            now = scrape(url)
        except (httpx.TransportError, psutil.NoSuchProcess):
            continue
        falls += [series for series, value in last.items() if now.get(series, value) < value]
        falls += totals(last) - totals(now)
        last = now
        if (elapsed := time.monotonic() - began) >= shown:
            shown += 30
            sizes = [worker.memory_info().rss / 2**20 for worker in workers]
            files = list(Path(folder).glob("stepwatch-*/*/*"))
            kib = sum(file.stat().st_size for file in files if file.exists()) // 1024
            print(
                f"{elapsed:4.0f} s: largest worker {max(sizes):.0f} MiB, {len(files)} files of "
                f"{kib} KiB, {len(now)} samples, {kills} kills, {cleanings} cleanings",
                flush=True,
            )
        if time.monotonic() >= calm_until and chance.random() < 0.5:
            if kills < cleanings:
                chance.choice(workers).kill()
                kills += 1
            else:
                clean(folder, chance)
                cleanings += 1
            # A worker that is killed before it has put its file back loses its numbers.
            calm_until = time.monotonic() + 3
    return kills, cleanings, falls


def main(seconds=300):
    with (
        tempfile.TemporaryDirectory() as folder,
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), Collector) as collector,
        Path(folder, "server.log").open("w+") as log,
    ):
        collector.handle_error = lambda *args: None  # A killed worker's connection breaks.
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        env = {"TMPDIR": folder}
        env["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://127.0.0.1:{collector.server_port}"
        options = {"env": env, "log": log, "stdout": subprocess.PIPE}
        with uvicorn("soak:app", "--workers", str(WORKERS), **options) as (server, url):
            with wrk(url, SCRIPT, int(seconds), CONNECTIONS) as load:
                kills, cleanings, falls = watch(server, url, load, folder)
                replies, all_replies = map(int, load.stdout.read().split()[-2:])
            time.sleep(5)
            final = scrape(url)
            stopped = stops(server)
        collector.shutdown()
        log.seek(0)
        tracebacks = sum(line.startswith("Traceback") for line in log)

    recorded = sum(
        v for s, v in final.items() if s.startswith("stepwatch_request_duration_seconds_count")
    )
    allowed = CONNECTIONS * (kills + 1)  # in flight at a kill, or when wrk stopped
    print(f"Replies: {all_replies}, of which with an id: {replies}. Recorded: {recorded:.0f}.")
    print(
        f"Difference: {recorded - replies:+.0f}, with {kills} kills (at most {allowed} in flight)."
    )
    pipe_blocked = any("log_queue_full" in series for series in final)
    print(f"Cleanings: {cleanings}. The pipe's queue filled: {pipe_blocked}. Stopped: {stopped}.")
    print(f"Counters that fell: {len(falls)} {falls[:3]}. Tracebacks in the log: {tracebacks}.")
    print(
        *(f"{s} {v:.0f}" for s, v in final.items() if s.startswith("stepwatch_dropped")), sep="\n"
    )
    return abs(recorded - replies) <= allowed and not falls and not tracebacks and stopped


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
