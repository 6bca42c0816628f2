"""The rules, under promtool, on made-up series with one sample a minute."""

import io
import json
import re
import subprocess
from contextlib import redirect_stdout
from pathlib import Path

import pytest
import yaml

from stepwatch._cli import main
from support import require

MODEL = {"job": "app", "model_name": "resnet", "model_version": "3"}
REQUESTS = "stepwatch_request_duration_seconds"
STEPS = "stepwatch_step_duration_seconds"


def rules(*options):
    with redirect_stdout(io.StringIO()) as output:
        assert main(["rules", *options]) == 0
    return output.getvalue()


def selector(name, labels):
    return name + "{" + ",".join(f'{key}="{value}"' for key, value in labels.items()) + "}"


def series(name, values, **labels):
    return {"series": selector(name, {**MODEL, **labels}), "values": values}


def counter(name, rise, then=None, **labels):
    """Rises by so much a minute for two hours, and by `then` for one more."""
    then = rise if then is None else then
    return series(name, f"0+{rise}x119 {rise * 120}+{then}x60", **labels)


def failing(ok, errors, outcome="error", **labels):
    return [
        counter(f"{REQUESTS}_count", ok + errors, ok, outcome="ok", **labels),
        counter(f"{REQUESTS}_count", 0, errors, outcome=outcome, **labels),
    ]


def slowing(before, after, requests=60):
    """Requests take 600 seconds a minute, of which predict takes `before` and then `after`."""
    return [
        counter(f"{REQUESTS}_count", requests),
        counter(f"{REQUESTS}_sum", 600),
        counter(f"{STEPS}_count", requests, step="predict"),
        counter(f"{STEPS}_sum", before, after, step="predict"),
        counter(f"{STEPS}_count", requests, step="preprocess"),
        counter(f"{STEPS}_sum", 200, step="preprocess"),
    ]


def queueing(seconds, requests=60):
    return [
        counter(f"{REQUESTS}_count", requests),
        counter(f"{REQUESTS}_sum", 600),
        counter("stepwatch_queue_duration_seconds_sum", 6, seconds),
    ]


def taking(before, after=None, requests=60, outcome="ok", **labels):
    """Requests take `before` seconds each, and then `after`."""
    seconds = (each * requests for each in (before, after or before))
    return [
        counter(f"{REQUESTS}_count", requests, outcome=outcome, **labels),
        counter(f"{REQUESTS}_sum", *seconds, outcome=outcome, **labels),
    ]


def beside(seconds, **options):
    """Version 3 takes 3 seconds, and version 2 takes `seconds`."""
    return taking(3) + taking(seconds, model_version="2", **options)


def with_a_tail(requests):
    """The p99 goes from 1 s to 4 s, as a fiftieth of the requests move to between 3 s and 5 s."""
    quick = (requests, requests * 0.98)
    counts = {"0.9999": (0,), "1.0": quick, "3.0": quick, "5.0": (requests,), "+Inf": (requests,)}
    buckets = [counter(f"{REQUESTS}_bucket", *rises, le=le) for le, rises in counts.items()]
    return taking(1, 1.06, requests) + buckets


HOST = {"job": "app", "hostname": "h"}


def lagging(seconds, ticks):
    name = "stepwatch_event_loop_lag_seconds"
    return [
        {"series": selector(f"{name}_sum", HOST), "values": seconds},
        {"series": selector(f"{name}_count", HOST), "values": f"0+{ticks}x60"},
    ]


def resource(busy, slots="2x60", hostname="h", resource="event_loop", **pool):
    """`busy` is the counter's values, or the mean number of busy slots."""
    labels = {**HOST, "hostname": hostname, "resource": resource, **pool}
    values = busy if isinstance(busy, str) else f"0+{60 * busy}x60"
    return [
        {"series": selector("stepwatch_resource_busy_seconds_total", labels), "values": values},
        {"series": selector("stepwatch_resource_slots", labels), "values": slots},
    ]


def open_for(seconds):
    return [{"series": selector("stepwatch_requests_oldest_open_seconds", HOST), "values": seconds}]


HANG = open_for("0x9 0+60x20")
DROP = {"instance": "a:80", "reason": "log_queue_full"}


def dropping(values):
    return [{"series": selector("stepwatch_dropped_total", DROP), "values": values}]


# Each alert's labels and summary when it fires.
FIRED = {
    "RequestsFailing": ({**MODEL, "severity": "critical"}, "10% of requests to resnet:3 fail."),
    "StepSlowedDown": (
        {**MODEL, "step": "predict", "severity": "warning"},
        "predict of resnet:3 takes 3.0 times as long as it did.",
    ),
    "RequestsSlowedDown": (
        {**MODEL, "severity": "warning"},
        "The mean or the p99 of requests to resnet:3 is 4.0 times what it was.",
    ),
    "VersionSlowerThanSibling": (
        {**MODEL, "severity": "warning"},
        "Requests to resnet:3 take 10.0 times as long as those to its fastest version.",
    ),
    "RequestsQueueing": (
        {**MODEL, "severity": "warning"},
        "Requests to resnet:3 spend 75% of their time in a queue.",
    ),
    "EventLoopBlocked": (
        {**HOST, "severity": "warning"},
        "The event loop on h runs 40ms late on average. With diagnose=True, `stepwatch report` "
        "names the code that blocks it.",
    ),
    "ResourceNearlyFull": (
        {**HOST, "resource": "event_loop", "severity": "warning"},
        "The event_loop on h is 90% busy. Add replicas, or see what `stepwatch report` advises.",
    ),
    "RequestStuck": (
        {**HOST, "severity": "warning"},
        "A request on h has made no progress for 5m 0s. With diagnose=True, `stepwatch report` "
        "names its line.",
    ),
    "DataDropped": (
        {**DROP, "severity": "warning"},
        "Stepwatch on a:80 dropped, folded or failed at something: log_queue_full.",
    ),
}
CASES = {
    "a tenth fail": ("RequestsFailing", failing(90, 10), 140, True),
    "a tenth have just begun to fail": ("RequestsFailing", failing(90, 10), 128, False),
    "a few fail": ("RequestsFailing", failing(96, 4), 140, False),
    "clients are at fault": ("RequestsFailing", failing(50, 50, "client_error"), 140, False),
    "one of two fails": ("RequestsFailing", failing(1, 1), 140, False),
    "health checks fail": ("RequestsFailing", failing(0, 60, model_name=""), 140, False),
    "a large step triples": ("StepSlowedDown", slowing(100, 300), 140, True),
    "a large step has just tripled": ("StepSlowedDown", slowing(100, 300), 128, False),
    "a large step grows by half": ("StepSlowedDown", slowing(200, 300), 140, False),
    "a small step triples": ("StepSlowedDown", slowing(10, 30), 140, False),
    "a rare step triples": ("StepSlowedDown", slowing(100, 300, requests=2), 140, False),
    "requests slow down": ("RequestsSlowedDown", taking(1, 4), 140, True),
    "requests have just slowed down": ("RequestsSlowedDown", taking(1, 4), 128, False),
    "requests slow down by half": ("RequestsSlowedDown", taking(2, 3), 140, False),
    "rare requests slow down": ("RequestsSlowedDown", taking(1, 4, requests=2), 140, False),
    "a tail grows": ("RequestsSlowedDown", with_a_tail(100), 140, True),
    "a tail of few requests grows": ("RequestsSlowedDown", with_a_tail(50), 140, False),
    "a version is ten times slower": ("VersionSlowerThanSibling", beside(0.3), 20, True),
    "a version is twice as slow": ("VersionSlowerThanSibling", beside(1.5), 20, False),
    "a sibling is rare": ("VersionSlowerThanSibling", beside(0.3, requests=2), 20, False),
    "a sibling fails fast": ("VersionSlowerThanSibling", beside(0.3, outcome="error"), 20, False),
    "another model is faster": ("VersionSlowerThanSibling", beside(0.3, model_name="b"), 20, False),
    "most time is queue": ("RequestsQueueing", queueing(450), 140, True),
    "a queue has just formed": ("RequestsQueueing", queueing(450), 128, False),
    "some time is queue": ("RequestsQueueing", queueing(240), 140, False),
    "rare requests queue": ("RequestsQueueing", queueing(450, requests=2), 140, False),
    "the loop is blocked": ("EventLoopBlocked", lagging("0+48x60", 1200), 20, True),
    "the loop was just blocked": ("EventLoopBlocked", lagging("0+48x60", 1200), 8, False),
    "many workers are a little late": ("EventLoopBlocked", lagging("0+48x60", 48000), 20, False),
    "a model loaded": ("EventLoopBlocked", lagging("0 55x60", 240), 12, False),
    "the loops are nearly full": ("ResourceNearlyFull", resource(1.8), 20, True),
    "the loops have just filled": ("ResourceNearlyFull", resource(1.8), 8, False),
    "the loops have room": ("ResourceNearlyFull", resource(1.6), 20, False),
    "a request hangs": ("RequestStuck", HANG + taking(1), 15, True),
    "the first request hangs": ("RequestStuck", HANG, 15, True),
    "a request has just begun to hang": ("RequestStuck", HANG + taking(1), 13, False),
    "requests always take minutes": ("RequestStuck", HANG + taking(120), 15, False),
    "streams pause now and then": ("RequestStuck", open_for("15x30"), 15, False),
    "more is dropped": ("DataDropped", dropping("1x30 2x30"), 35, True),
    "the first drop": ("DataDropped", dropping("_x30 1x30"), 35, True),
    "an old drop": ("DataDropped", dropping("_x30 1x30"), 50, False),
    "an old drop and a failed scrape": ("DataDropped", dropping("1x29 stale 1x30"), 45, False),
    "a new series at zero": ("DataDropped", dropping("_x30 0x30"), 35, False),
}


@pytest.fixture
def promtool(tmp_path):
    (tmp_path / "rules.yml").write_text(rules())

    def run(*arguments, test=None):
        (tmp_path / "test.yml").write_text(
            json.dumps({"rule_files": ["rules.yml"], "tests": [{"interval": "1m", **(test or {})}]})
        )
        command = [require("promtool"), *arguments]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
        assert result.returncode == 0, result.stdout + result.stderr

    return run


@pytest.mark.server
def test_the_rules_are_valid(promtool):
    promtool("check", "rules", "--lint-fatal", "rules.yml")


@pytest.mark.server
@pytest.mark.parametrize(
    ("in_flight", "started", "counted"),
    [("0x20", 0, True), ("_x10 0x10", 590, True), ("_x10 0x10", 0, False)],
    ids=["a server that was scraped", "a new server", "an old server that was not"],
)
def test_a_first_value_counts_only_if_it_is_known_to_be_recent(
    promtool, in_flight, started, counted
):
    target = {"job": "app", "instance": "a:80"}
    inputs = [
        {"series": selector("stepwatch_requests_in_flight", target), "values": in_flight},
        {"series": selector("process_start_time_seconds", target), "values": f"_x10 {started}x10"},
        series(f"{REQUESTS}_count", "_x10 300x10", **target),
    ]
    checks = [
        {
            "expr": "sum(model:stepwatch_requests:rate5m)",
            "eval_time": f"{minute}m",
            "exp_samples": [{"labels": "{}", "value": rate}],
        }
        for minute, rate in {12: int(counted), 16: 0}.items()
    ]
    promtool("test", "rules", "test.yml", test={"input_series": inputs, "promql_expr_test": checks})


@pytest.mark.server
def test_a_scrape_that_is_up_but_lacks_our_series_makes_no_burst(promtool):
    target = {"job": "app", "instance": "a:80"}
    inputs = [
        {"series": selector("up", target), "values": "1x30"},
        {"series": selector("stepwatch_requests_in_flight", target), "values": "0x9 stale 0x20"},
        series(f"{REQUESTS}_count", "1000000+60x9 stale 1000660+60x20", **target),
    ]
    checks = [
        {
            "expr": "round(sum(model:stepwatch_requests:rate5m))",
            "eval_time": f"{minute}m",
            "exp_samples": [{"labels": "{}", "value": 1}],
        }
        for minute in range(9, 18)
    ]
    promtool("test", "rules", "test.yml", test={"input_series": inputs, "promql_expr_test": checks})


def test_every_alert_has_a_case_that_fires_and_one_that_does_not():
    [group] = yaml.safe_load(rules())["groups"]
    alerts = {rule["alert"] for rule in group["rules"] if "alert" in rule}
    covered = {(f"Stepwatch{alert}", fires) for alert, _, _, fires in CASES.values()}
    assert covered == {(alert, fires) for alert in alerts for fires in (True, False)}


@pytest.mark.server
@pytest.mark.parametrize(("alert", "inputs", "minute", "fires"), CASES.values(), ids=CASES)
def test_alert(promtool, alert, inputs, minute, fires):
    labels, summary = FIRED[alert]
    expected = [{"exp_labels": labels, "exp_annotations": {"summary": summary}}] if fires else []
    check = {"eval_time": f"{minute}m", "alertname": f"Stepwatch{alert}", "exp_alerts": expected}
    promtool("test", "rules", "test.yml", test={"input_series": inputs, "alert_rule_test": [check]})


@pytest.mark.server
def test_recorded_values_add_up_over_hosts(promtool):
    inputs = []
    for host in "ab":
        inputs += [
            counter(f"{REQUESTS}_count", 60, outcome="ok", hostname=host),
            counter(f"{REQUESTS}_sum", 120, outcome="ok", hostname=host),
            counter("stepwatch_queue_duration_seconds_sum", 30, hostname=host),
            counter(f"{STEPS}_count", 120, step="predict", hostname=host),
            counter(f"{STEPS}_sum", 60, step="predict", hostname=host),
            counter("stepwatch_step_shared_seconds_total", 36, step="predict", hostname=host),
            counter("stepwatch_step_excluded_seconds_total", 12, step="predict", hostname=host),
        ]
        for bound in ("1.0", "2.0", "+Inf"):
            inputs += [
                counter(f"{REQUESTS}_bucket", 0 if bound == "1.0" else 60, le=bound, hostname=host),
                counter(f"{STEPS}_bucket", 120, le=bound, step="predict", hostname=host),
            ]
    expected = {
        "model:stepwatch_requests:rate5m": 2,
        "model:stepwatch_request_seconds:rate5m": 4,
        "model:stepwatch_request_errors:ratio_rate5m": 0,
        "model:stepwatch_request_duration_seconds:p99_5m": 1.99,
        "model:stepwatch_queue_share:ratio_rate5m": 0.25,
        "step:stepwatch_step_duration_seconds:mean5m": 0.5,
        "step:stepwatch_step_duration_seconds:p99_5m": 0.99,
        "step:stepwatch_step_share:ratio_rate5m": 0.7,
    }
    checks = []
    for name, value in expected.items():
        labels = {**MODEL, "step": "predict"} if name.startswith("step:") else MODEL
        sample = {"labels": selector("", labels), "value": round(value * 1000)}
        checks.append(
            {"expr": f"round({name} * 1000)", "eval_time": "20m", "exp_samples": [sample]}
        )
    promtool("test", "rules", "test.yml", test={"input_series": inputs, "promql_expr_test": checks})


SEMAPHORE = {"resource": "semaphore", "pool": "0a1b2c3d"}
# The series, and then the loops' utilisation over all hosts and the busy replicas, at minute 20.
LOADS = {
    "idle": (resource(0), 0, 0),
    "an estimate above the slots": (resource(2.2), 1, 1),
    "hosts of two sizes": (resource(1.5) + resource(1.5, "6x60", "b"), 0.375, 1),
    "each host has its own limit": (
        resource(1) + resource(0.2, hostname="b") + resource(3, "4x60", "b", **SEMAPHORE),
        0.3,
        1.25,
    ),
    "a worker has just died": (resource(1, "2x19 1"), 0.5, 0.5),
    "a host has been replaced": (
        resource("0+60x17 stale", "2x17 stale") + resource("_x18 0+60x9", "_x18 2x9", "b"),
        0.5,
        0.5,
    ),
    "a host has long gone": (resource(1) + resource("0+120x9 stale", "2x9 stale", "b"), 0.5, 0.5),
}


@pytest.mark.server
@pytest.mark.parametrize("options", [[], ["--native"]], ids=["classic", "native"])
@pytest.mark.parametrize(("inputs", "utilization", "replicas"), LOADS.values(), ids=LOADS)
def test_utilization_and_the_autoscalers_query(
    promtool, tmp_path, options, inputs, utilization, replicas
):
    (tmp_path / "rules.yml").write_text(rules(*options))
    manual = (Path(__file__).parents[2] / "docs/dashboard.md").read_text()
    [autoscaler] = re.findall(r"^ +query: (.*)", manual, re.MULTILINE)
    loops = 'job:stepwatch_resource_utilization:ratio_rate5m{resource="event_loop"}'
    checks = [
        {
            # `scalar` is NaN unless there is exactly one series, as an autoscaler needs.
            "expr": f"abs(scalar({query}) - vector({value})) < bool 0.06",
            "eval_time": "20m",
            "exp_samples": [{"labels": "{}", "value": 1}],
        }
        for query, value in [(loops, utilization), (autoscaler, replicas)]
    ]
    promtool("test", "rules", "test.yml", test={"input_series": inputs, "promql_expr_test": checks})
