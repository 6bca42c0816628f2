"""--by, --since, --until, the timeline, and routes with no model."""

import re
import time
from datetime import datetime

import pytest

from report.diagnosed import cause, histogram, line, log, scrape
from stepwatch._cli import main

LATENCY = (
    "{} 7 stepwatch.trace requestId: a, preprocess_ms: 0, explain_ms: 0, predict_ms: 5.0, "
    "postprocess_ms: 0, total_ms: 5.0, before_steps_ms: 0.0, queue_ms: 0, model_name: m, "
    "model_version: 1, outcome: ok\n"
)


def labeled(ms, tenant, **keys):
    entry = line(ms=ms, steps={"predict": ms}, **keys)
    entry["labels"] |= {"hostname": "h", "tenant": tenant}
    return entry


@pytest.fixture
def mixed(save):
    lines = [labeled(10, "a")] * 3 + [labeled(70, "", route="/q", worker=8, status=500)]
    return save(log(*lines))


@pytest.mark.parametrize(
    ("key", "groups"),
    [
        ("route", {"/p": 3, "/q": 1}),
        (" Route", {"/p": 3, "/q": 1}),
        ("worker", {"7 on h": 3, "8 on h": 1}),
        ("status", {"(none)": 3, "500": 1}),
        ("tenant", {"a": 3, "(none)": 1}),
        ("hostname", {"h": 4}),
    ],
)
def test_groups(report, mixed, key, groups):
    models = report.json(mixed, "--by", key)["models"]
    assert {each["group"][key.strip()]: each["requests"] for each in models} == groups


def test_an_overview_leads_several_sections(report, mixed):
    text = report.text(mixed, "--by", "route")
    assert re.search(r"m, version 1, route /q +1 +70.0 +70.0 +70.0 +70.0 +70% +predict", text)


def test_an_overview_tells_a_log_from_a_scrape(report, traffic):
    traffic.serve(predict=5)
    text = report.text(traffic.json, traffic.scrape)
    assert re.findall(r"m, version 1 \((.*)\) +1 ", text) == ["JSON lines", "metrics"]


def unnamed(routes):
    """Return a log and a scrape of ten requests to each route, whose model has no name."""
    model = {"model_name": "unknown", "model_version": "default"}
    lines = [line(ms=ms, route=route, labels=model) for route, ms in routes.items()]
    series = (
        histogram("request_duration", [ms] * 10, **model, outcome="ok", route=route)
        for route, ms in routes.items()
    )
    return log(*lines * 10), "".join(series)


@pytest.mark.parametrize("source", unnamed({"/a": 10}), ids=["log", "scrape"])
def test_a_model_with_no_name_goes_by_its_route(report, save, source):
    assert report.text(save(source)).startswith("/a  10 requests")
    assert report.model(save(source))["model_name"] == "unknown"


@pytest.mark.parametrize("source", unnamed({"/a": 10, "/ping": 30}), ids=["log", "scrape"])
def test_a_model_with_no_name_lists_its_routes(report, save, source):
    assert report.text(save(source)).startswith("(model not named)  20 requests")
    shares = {each["route"]: each["share"] for each in report.model(save(source))["routes"]}
    assert shares == pytest.approx({"/ping": 0.75, "/a": 0.25})


def test_a_heading_leaves_out_the_default_version(report, save):
    labels = {"model_name": "m", "model_version": "default"}
    assert report.text(save(log(line(ms=5, labels=labels)))).startswith("m  1 request")


def test_latency_lines_say_that_they_hide_a_held_loop(report, traffic):
    traffic.serve(fetch=80, predict=20)
    caution = "do not show whether the event loop was held"
    assert caution in report.model(traffic.latency)["verdict"]["sentence"]
    assert caution not in report.text(traffic.json, traffic.scrape)


def test_a_key_that_nothing_has(report, mixed, save):
    assert "no request has 'tennant'" in (message := report.error(mixed, "--by", "tennant"))
    assert "route, status, tenant, worker." in message
    assert "needs Stepwatch's JSON" in report.error(save(LATENCY.format("")), "--by", "worker")


@pytest.mark.large
def test_groups_past_the_limit_are_counted_together(report, save):
    path = save(log(*(labeled(1, f"t{at}") for at in range(260))))
    models = report.json(path, "--by", "tenant")["models"]
    assert (len(models), models[0]["group"], models[0]["requests"]) == (
        251,
        {"tenant": "_other"},
        10,
    )


def test_by_route_shows_cheap_routes_too(report, save):
    others = [line(cause("running", 1), model="", route=route) for route in ("/list", "/health")]
    path = save(log(line(cause("running", 500)), *others))
    assert [each["route"] for each in report.json(path)["models"]] == [None]
    routes = [each["route"] for each in report.json(path, "--by", "route")["models"]]
    assert routes == [None, "/list"]


def test_a_scrape_names_the_routes_with_no_model(report, save):
    def route(name, times, outcome="ok"):
        return histogram("request_duration", times, model_name="", route=name, outcome=outcome)

    text = scrape([100] * 50) + route("/export", [400] * 845) + route("/health", [1] * 900)
    assert "/export  845 requests" in report.text(save(text))
    _, group = report.json(save(text + route("/a b", [1] * 5, "error")))["models"]
    assert (group["requests"], group["errors"]) == (850, 5)
    shares = {each["route"]: each["share"] for each in group["routes"]}
    assert shares == pytest.approx({"/export": 1, "/a b": 0}, abs=1e-3)


@pytest.mark.parametrize(
    ("options", "count"),
    [
        (["--since", "2001-09-09T01:47:40Z"], 4),
        (["--since", " 2001-09-09 01:47:40 utc"], 4),
        (["--until", "2001-09-09T03:47:40+02:00"], 1),
        (["--since", "2001-09-09T01:47Z", "--until", "2001-09-09T01:49Z"], 2),
        (["--since", str(datetime.fromtimestamp(1e9 + 120))], 3),
        (["--since", "15m"], 1),
        (["--until", "2 H ago"], 4),
        (["--until", "0:00"], 4),
    ],
)
def test_a_period(report, save, options, count):
    times = [0, 60, 120, 180, time.time() - 1e9]
    assert (
        report.model(save(log(*(line(ms=1, at=at) for at in times))), *options)["requests"] == count
    )


def test_a_period_takes_the_time_in_front_of_other_lines(report, save, recorded):
    times = ["2026-01-05 09:30:01.042", "pod-1 2026-01-05T09:45:00,5", "no time"]
    result = report.json(save("".join(map(LATENCY.format, times))), "--since", "2026-01-05 09:40")
    assert result["models"][0]["requests"] == 1
    assert result["warnings"][0].startswith("Left out: 1 line with no time")
    frontend = recorded / "ts_metrics.log"
    assert report.json(frontend, "--since", "2001-01-01") == report.json(frontend)
    assert "no request is in that period" in report.error(frontend, "--until", "2001-01-01")


def test_a_period_that_cannot_be_met(report, save, capsys):
    path = save(log(line(ms=1)))
    start = re.search(r"run from (\S+)", report.error(path, "--since", "1h"))[1]
    assert datetime.fromisoformat(start).timestamp() == 1e9
    assert "must be earlier" in report.error(path, "--since", "1h", "--until", "2h")
    assert "a scrape has no times" in report.error(save(scrape([1])), "--since", "1h")
    assert "cannot place the 1 line" in report.error(save(LATENCY.format("")), "--since", "1h")
    for text in ("01/02/2026", "15", "25:00", ""):
        with pytest.raises(SystemExit):
            main(["report", str(path), "--since", text])
        assert "give an age such as 15m" in capsys.readouterr().err


def test_the_timeline_shows_warm_up_and_pauses_from_lines_in_any_order(report, save, tmp_path):
    lines = [
        line(ms=900 if at < 8 else 300 if at % 200 == 0 else 10, at=at / 4) for at in range(800)
    ]
    report.text(save(log(*lines[400:], *lines[:400])), "--html", tmp_path / "page.html")
    slots = re.findall(
        r": (\d+) requests, mean .*? slowest (\S+)", (tmp_path / "page.html").read_text()
    )
    assert [count for count, _ in slots] == ["4"] * 200
    slow = {at: ms for at, (_, ms) in enumerate(slots) if ms != "10.0"}
    assert slow == {0: "900", 1: "900", 50: "300", 100: "300", 150: "300"}


@pytest.mark.parametrize("source", ["years apart", "latency lines"])
def test_other_timelines(report, save, tmp_path, source):
    text = log(line(ms=5), line(ms=5, at=1e9))
    if source == "latency lines":
        text = "".join(LATENCY.format(f"2026-01-05 09:3{minute}:00") for minute in (0, 1))
    report.text(save(text), "--html", tmp_path / "page.html")
    assert (tmp_path / "page.html").read_text().count("1 request, mean 5.00 ms") == 2
