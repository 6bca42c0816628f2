"""The logs and scrapes that 0.1.0 and 0.2.0 wrote open whole."""

import gzip
import json
from pathlib import Path

import pytest

from compatibility import program
from compatibility.interface import command
from compatibility.program import TICK

SECOND_RELEASE = Path(__file__).with_name("0.2.0")
STEPS = {"preprocess": 2, "predict": 16, "postprocess": 1}
REPORTS = {  # iris's requests and errors, and the mean ticks of its parts
    "latency.log": (4, 1, {**STEPS, "(before steps)": 1, "(queue)": 4}),
    "requests.jsonl": (4, 1, {**STEPS, "(before steps)": 1, "(queue)": 4, "inference": 8}),
    "scrape.txt.gz": (8, 2, {**STEPS, "(queue)": 4, "inference": 8}),
    "openmetrics.txt.gz": (8, 2, {**STEPS, "(queue)": 4, "inference": 8}),
    "ts_metrics.log": (4, 1, {"(queue)": 5, "(in the worker)": 19}),
    "model_metrics.log": (3, None, {**STEPS, "inference": 8}),
}


@pytest.mark.parametrize("name", REPORTS)
def test_the_report_reads(name, release):
    requests, errors, ticks = REPORTS[name]
    report = json.loads(command("report", release / name, "--json"))
    assert (report["stepwatch_report"], report["lines"]["unreadable"]) == (1, 0)
    models = {model["model_name"]: model for model in report["models"]}
    assert models.keys() == {"iris", "poet", "nightly"}
    assert (models["iris"]["requests"], models["iris"]["errors"]) == (requests, errors)
    means = {part["name"]: part["mean_seconds"] for part in models["iris"]["parts"]}
    assert {part: means[part] / TICK for part in ticks} == pytest.approx(ticks)
    assert models["poet"]["total"]["mean_seconds"] == pytest.approx(6 * TICK)
    assert models["nightly"]["total"]["mean_seconds"] == pytest.approx(32 * TICK)


@pytest.mark.parametrize("name", ["latency.log", "requests.jsonl"])
def test_the_report_finds_a_request(name, release):
    report = json.loads(command("report", release / name, "--request", "req-4", "--json"))
    [request] = report["requests"]
    assert (request["outcome"], request["total_seconds"]) == ("error", 24 * TICK)
    ticks = {part["name"]: part["duration_seconds"] / TICK for part in request["parts"]}
    assert STEPS.items() <= ticks.items()


def report_on(path):
    report = json.loads(command("report", path, "--json"))
    assert report["lines"]["unreadable"] == 0
    return {model["model_name"]: model for model in report["models"]}


def test_exponential_buckets_give_close_percentiles():
    iris = report_on(SECOND_RELEASE / "exponential.txt.gz")["iris"]
    assert (iris["requests"], iris["errors"]) == (8, 2)
    assert iris["total"]["p50_seconds"] == pytest.approx(24 * TICK, rel=0.022)


@pytest.mark.parametrize("name", ["diagnosed.jsonl", "diagnosed.txt.gz"])
def test_causes_are_reported_as_they_were_then(name):
    def means(model):
        causes = {(each["cause"], each["step"]): each["mean_seconds"] for each in model["causes"]}
        return {**causes, "total": model["total"]["mean_seconds"], "requests": model["requests"]}

    [then] = json.loads((SECOND_RELEASE / f"{name}.report.json").read_text())["models"]
    now = report_on(SECOND_RELEASE / name)["ranker"]
    assert {"event_loop", "blocked", "awaiting"} <= {each["cause"] for each in then["causes"]}
    assert means(now) == pytest.approx(means(then), abs=1e-6)
    for field in ("cause", "step", "function", "file", "line"):
        assert now["verdict"][field] == then["verdict"][field]


def test_a_logged_request_keeps_its_causes_and_values():
    path = SECOND_RELEASE / "diagnosed.jsonl"
    line = json.loads(path.read_text().splitlines()[-1])
    [request] = json.loads(command("report", path, "--request", line["request_id"], "--json"))[
        "requests"
    ]
    assert request["values"]["words"] == 12
    assert sorted((each["cause"], each["seconds"]) for each in request["causes"]) == sorted(
        (each["cause"], each["seconds"]) for each in line["causes"]
    )


@pytest.mark.parametrize("name", ["scrape", "exponential"])
def test_the_same_traffic_gives_the_same_samples_and_buckets_as_in_0_2_0(name):
    def lines(text):
        """Leave out the help texts, and the metrics that follow the real clock."""
        varying = "# HELP", "stepwatch_gc_", "_loop_lag_", "stepwatch_thread_pool_"
        return {line for line in text.splitlines() if not any(each in line for each in varying)}

    then = gzip.decompress((SECOND_RELEASE / f"{name}.txt.gz").read_bytes()).decode()
    worker = program.worker("req-")
    with worker.recorder:
        worker.send_traffic()
        worker.send_traffic()
        now = worker.scrape(program.SCRAPE_HEADERS[name])
    assert lines(then) - lines(now) == set()
