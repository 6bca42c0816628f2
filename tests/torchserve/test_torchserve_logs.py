"""The log files: their times, rotation, bad disks, and several workers."""

import fcntl
import gzip
import os
import re
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path

import pytest

from stepwatch.torchserve import _logs
from support import Scrape, call, eventually, free_port, run_script, uvicorn, whole_lines

LINE = re.compile(
    r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d,\d{3} - (\w+)\.\w+:([\d.E-]+)\|#[\w:,]*\|#hostname:[^,|]+"
    r"(?:,requestID:([\w-]+))?,timestamp:\d{10}\n"
)


def everything(name):
    """Return the name, value and id of each line of a log and its archives."""
    lines = []
    for path in Path("logs").glob(f"{name}_metrics.*"):
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
            lines += [LINE.fullmatch(line).groups() for line in file]
    return lines


@pytest.mark.server
def test_the_time_is_local_and_that_of_the_update(tmp_path):
    source = """
        import time
        from stepwatch import configure
        from stepwatch.exporters import TorchServeExporter

        exporter = TorchServeExporter(auto_detect=True)
        print(time.time())
        exporter.context("m").metrics.add_counter("A", 1)
        print(time.time())
        time.sleep(0.01)
        configure(exporters=[exporter]).close()
    """
    before, after = map(float, run_script(tmp_path, source, env={"TZ": "EET-2"}).stdout.split())
    line = Path("logs/model_metrics.log").read_text()
    written = datetime.fromisoformat(line.split()[0] + "+02:00").timestamp()
    assert before - 0.001 <= written <= after
    assert line.endswith(f",timestamp:{int(written)}\n")


def test_a_new_day_rotates_under_torchserves_name(rig, monkeypatch):
    made = rig(auto_detect=True)
    made.metrics.add_counter("Today", 1)
    made.recorder.close()
    day, now = datetime.fromisoformat(Path("logs/model_metrics.log").read_text()[:10]), time.time
    monkeypatch.setattr(time, "time", lambda: now() + 25 * 3600)
    made.metrics.add_counter("Tomorrow", 1)
    assert [line.split(".")[0] for line in made.lines()] == ["Tomorrow"]
    archive = Path(f"logs/model_metrics.{day:%d-%b}.log.gz")
    assert b" - Today.Count:1.0|" in gzip.decompress(archive.read_bytes())


@pytest.mark.anyio
async def test_a_stalled_log_stalls_no_request_and_counts_its_overflow(rig, monkeypatch):
    monkeypatch.setattr(_logs, "MAX_QUEUED_BYTES", 20_000)
    made = rig()
    app = made.app()
    Path("logs").mkdir()
    with open("logs/.__ts_metrics.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # As a worker would whose disk hangs.
        for _ in range(300):
            assert (await call(app, "GET", "/ping")).status == 200
        dropped = made.dropped()["log_queue_full"]
    assert dropped >= 100
    assert len(made.lines("ts")) + dropped == 300


@pytest.mark.parametrize(("max_archives", "kept"), [(None, "01234"), (2, "234")])
def test_only_the_newest_archives_are_kept(rig, monkeypatch, max_archives, kept):
    monkeypatch.setattr(_logs, "ROTATE_BYTES", 10)
    made = rig(auto_detect=True, max_archives=max_archives)
    for number in range(5):
        made.metrics.add_counter("A", number)
        made.recorder.close()
        for path in Path("logs").glob("*.gz"):  # These rotations are too quick for distinct mtimes.
            os.utime(path, (0, path.stat().st_mtime - 10))
    assert sorted(value[0] for _, value, _ in everything("model")) == list(kept)


@pytest.mark.server
def test_a_full_disk_is_counted_and_later_lines_are_whole(tmp_path):
    source = """
        import resource
        from stepwatch import configure
        from stepwatch.exporters import PrometheusExporter, TorchServeExporter

        exporter, prometheus = TorchServeExporter(auto_detect=True), PrometheusExporter()
        recorder = configure(exporters=[exporter, prometheus])
        metric = exporter.context("m").metrics.add_metric_to_cache("A", "count")
        for limit, values in ((20_001, range(1000)), (resource.RLIM_INFINITY, [5000])):
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
            for value in values:
                metric.add_or_update(value)
            recorder.close()
        print(prometheus.render().decode())
    """
    result = run_script(tmp_path, source, env={"PYTHONWARNINGS": "error"})
    assert "A log could not be written" in result.stderr
    assert "ResourceWarning" not in result.stderr
    *lines, _cut, last = Path("logs/model_metrics.log").read_text().splitlines(keepends=True)
    values = [float(LINE.fullmatch(line)[2]) for line in [*lines, last]]
    assert values == [*range(len(lines)), 5000]
    dropped = Scrape(result.stdout).total("stepwatch_dropped_total", reason="log_write_error")
    assert 1000 - len(lines) <= dropped <= 1000


def test_a_removed_folder_comes_back(rig):
    made = rig(auto_detect=True)
    made.metrics.add_counter("A", 1)
    made.recorder.close()
    Path("logs").rename("old")
    made.metrics.add_counter("B", 1)
    assert [line[0] for line in made.lines()] == ["B"]


APP = """
import os

from stepwatch import instrument, step
from stepwatch.torchserve import MetricTypes, TorchServeExporter, _logs, _writers
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

_logs.ROTATE_BYTES = 20_000
exporter = TorchServeExporter.from_properties()
metrics = exporter.context("m").metrics
metrics.add_counter("Loads", 1)
metrics.add_counter(f"Worker{os.getpid()}", 1)
update = _writers.MetricWriter.update


def note_the_sampler(writer, *arguments):
    if writer.declaration.name == "CPUUtilization":
        with open("samplers", "a") as file:
            print(os.getpid(), file=file)
    update(writer, *arguments)


_writers.MetricWriter.update = note_the_sampler


async def predict(request):
    with step("inference"):
        metrics.add_metric("Score", 0.5, "ratio", metric_type=MetricTypes.HISTOGRAM)
    return Response()


app = Starlette(routes=[Route("/predictions/m", predict, methods=["POST"])])
app = instrument(app, exporters=[exporter])
"""


def four_workers(mode):
    address = f"http://127.0.0.1:{free_port()}"
    Path("main.py").write_text(APP)
    Path("config.properties").write_text(
        f"metrics_mode={mode}\nmetrics_address={address}\nmodel_metrics_auto_detect=true\n"
        "metric_time_interval=1\n"
    )
    return uvicorn("main:app", "--workers", "4", cwd=Path.cwd()), f"{address}/metrics"


def load(server, requests):
    eventually(lambda: server.log.count("startup complete") == 4, 90)
    with ThreadPoolExecutor(8) as pool:
        replies = pool.map(lambda _: server.client.post("/predictions/m"), range(requests))
        return [reply.raise_for_status().headers["x-request-id"] for reply in replies]


@pytest.mark.server
def test_four_workers_lose_tear_and_double_no_line_through_rotation():
    serving, url = four_workers("legacy")
    with serving as server:
        ids = load(server, 800)
        eventually(
            lambda: Scrape(server.client.get(url).text).total("ts_inference_requests_total") == 800
        )
        ids += load(server, 40)  # These are still queued at shutdown.
    model, ts = everything("model"), Counter(name for name, _, _ in everything("ts"))
    for name in ("Score", "ts_handler_inference", "HandlerTime", "PredictionTime"):
        assert sorted(id for each, _, id in model if each == name) == sorted(ids)
    assert len(model) == 4 * len(ids) + 8
    assert ts["Requests2XX"] == ts["QueueTime"] == len(ids)
    assert len(list(Path("logs").glob("model_metrics.*.gz"))) > 3


@pytest.mark.server
def test_four_workers_add_up_and_one_samples_the_system():
    def samplers():
        return whole_lines("samplers")

    serving, url = four_workers("prometheus")
    with serving as server:
        load(server, 100)
        eventually(lambda: len(samplers()) >= 3)
        [first] = set(samplers())
        eventually(lambda: Scrape(server.client.get(url).text).total("Requests2XX") == 100)
        scrape = Scrape(server.client.get(url).text)
        assert len(re.findall(r"(?m)^Worker\d+\{", scrape.text)) == scrape.total("Loads") == 4
        assert scrape.total("Score_count") == scrape.total("Requests2XX") == 100
        assert len(scrape.series("MemoryUsed")) == 1

        os.kill(int(first), signal.SIGKILL)
        eventually(lambda: samplers()[-1] != first)
        scrape = eventually(lambda: Scrape(server.client.get(url).text))
        assert scrape.total("Score_sum") == 50
        assert scrape.total(f"Worker{first}") == 1
