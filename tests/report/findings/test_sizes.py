"""The value that explains a tail, and the values that do not."""

import re

import pytest

from report.diagnosed import FORWARD, cause, line, log
from report.workloads import NO_VALUE_EXPLAINS, NOBODY_WAITS, SMALL_ONES_WAIT, by_size, served
from stepwatch import request, set_values


@pytest.fixture
def tail(report, save):
    return lambda lines: report.model(save(log(*lines)))["tail"]


def test_the_value_is_named_from_real_lines(traffic, report):
    for number in range(300):
        words = 1200 if number % 50 == 0 else 100
        with request(model_name="m"):
            set_values(user=number % 7, words=words)
            traffic.steps(predict=words / 10)
    text = report.text(traffic.json)
    assert "The slowest 1% have 12 times the `words` (1,200 against 100), and take 120 ms" in text
    assert re.search(r"req-1 +120 ms +1,200 +predict", text)
    assert "user 0, words 1,200" in report.text(traffic.json, "--request", "req-1")


@pytest.mark.server
@pytest.mark.parametrize("name", NO_VALUE_EXPLAINS)
def test_a_tail_with_another_cause_names_no_value(tail, name):
    for seed in range(6):
        assert tail(served(seed, 400, **NO_VALUE_EXPLAINS[name]))["value"] is None


@pytest.mark.server
@pytest.mark.parametrize(
    ("workload", "waits"),
    [
        *((each, False) for each in NOBODY_WAITS.values()),
        *((each, True) for each in SMALL_ONES_WAIT.values()),
    ],
)
def test_small_requests_are_said_to_wait_only_if_they_do(tail, workload, waits):
    for seed in range(2):
        found = tail(served(seed, 1100, **workload))
        assert found["value"]["name"] == "words"
        assert ("Small requests wait behind large" in found["verdict"]["sentence"]) == waits


def test_a_large_request_on_another_worker_holds_nobody_up(tail):
    lines = served(0, 500, by_size)
    for each in lines:
        each["worker"] = 1 if each["values"]["words"] > 1000 else 2
    assert "behind" not in tail(lines)["verdict"]["sentence"]


def test_bytes_explain_a_tail_with_no_call(tail):
    lines = [each | {"values": {}} for each in served(0, 400, by_size, threads=64)]
    assert tail(lines)["value"]["name"] == "request_bytes"


def test_a_value_that_is_usually_zero(tail):
    retries = [3 * (at % 40 == 0) for at in range(400)]
    lines = [line(ms=10 + 50 * n, at=at, values={"retries": n}) for at, n in enumerate(retries)]
    assert "have more `retries` (3 against 0)" in tail(lines)["sentence"]


def test_the_advice_on_sizes_replaces_that_on_the_queue(tail):
    lines = served(0, 500, by_size)
    for each in lines:
        running = cause("running", each["steps"][0]["duration_seconds"] * 1000, **FORWARD)
        each["causes"] = [running, cause("queue", each["queue_seconds"] * 1000)]
    sentence = tail(lines)["verdict"]["sentence"]
    assert "wait behind large ones" in sentence
    assert "Add capacity" not in sentence


def test_the_page_plots_time_against_the_value(report, save, tmp_path):
    name = "<script>\x1b"
    lines = served(0, 500, by_size)
    for each in lines:
        each["values"] = {name: each["values"]["words"]}
    text = report.text(save(log(*lines)), "--html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "Time against <code>&lt;script&gt;\\x1b</code>" in page
    assert "<script" not in page
    assert "\x1b" not in page + text
    large = re.search('class="dots c1" d="([^"]*)', page)[1].count("M")
    assert large == sum(each["values"][name] > 1000 for each in lines)


@pytest.mark.parametrize(
    "damage",
    [
        {"values": [1]},
        {"values": {"a": "1"}},
        {"values": {"a": float("nan")}},
        {"values": {"a": 10**400}},
        {"values": dict.fromkeys("abcdefghijklmnopq", 1)},
        {"request_bytes": "1", "reply_bytes": 1},
        {"tokens": 1, "first_token_seconds": -1},
        {"time": "0001-01-01T00:00:00+00:00"},
    ],
)
def test_a_damaged_value_makes_its_line_unreadable(report, save, damage):
    assert report.json(save(log(line(ms=1), line(ms=1) | damage)))["lines"]["unreadable"] == 1
