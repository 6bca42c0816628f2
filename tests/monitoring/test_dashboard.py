"""The dashboard's queries and the rules, in a real Prometheus that scrapes the examples."""

import json
import math
import re
import socket
import time
from functools import partial
from pathlib import Path

import pytest
import yaml

from monitoring.board import filled, moment, options_of, printed, shown
from support import EXAMPLES, eventually, prometheus, uvicorn

BOARD = json.loads(printed("dashboard"))
PANELS = {panel["title"]: panel for panel in BOARD["panels"] if panel["type"] != "row"}
VARIABLES = {each["name"]: each for each in BOARD["templating"]["list"] if each["type"] == "query"}
MAY_BE_IDLE = ("Thread pools", "Time paused by the garbage collector")
UTILIZATION = ("Utilisation by resource", "Each host's fullest resource")
FOR_ALL_MODELS = (
    "Requests now",
    "What holds the loop",
    "Event loop lag",
    *MAY_BE_IDLE,
    *UTILIZATION,
)
SOME_LINES_MAY_BE_ZERO = (
    "Requests by outcome",
    "Each step's share of request time",
    "Each cause's share of request time",
    "Mean wait before the app",
    "Request time with the loop held",
    "What holds the loop",
    "Utilisation by resource",
)


@pytest.fixture(scope="module")
def query(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prometheus")
    (folder / "rules.yml").write_text(printed("rules"))
    with (
        uvicorn("digits:app", cwd=EXAMPLES) as digits,
        uvicorn("batching:app", cwd=EXAMPLES) as batching,
        uvicorn("blocking:app", cwd=Path(__file__).parent) as blocking,
        prometheus(
            folder, digits.url, batching.url, blocking.url, rule_files=["rules.yml"]
        ) as query,
    ):
        # A rate needs a scrape before the traffic that it shows, and one after.
        for rounds in (1, 2, 3):
            for pixels in (64, 1):
                digits.client.post("/v1/models/digits:predict", json={"instances": [[0] * pixels]})
            batching.client.post("/v2/models/counter/infer", json={"text": "a b"})
            batching.client.post("/v1/completions", json={"prompt": "a b c", "model": "echo"})
            started = {"x-request-start": f"t={time.time() - 0.1:.3f}"}
            blocking.client.post("/blocking", headers=started).raise_for_status()
            eventually(lambda n=5 * rounds: query(f"sum(ts_inference_requests_total) == {n}"))
        # On a busy machine a later scrape may time out, which makes its target's series stale.
        complete = (
            "sum(ts_inference_requests_total) == 15 and count(stepwatch_gc_pause_seconds_sum)"
        )
        yield partial(query, time=moment([query], complete))


@pytest.mark.server
@pytest.mark.parametrize("title", PANELS)
def test_every_query_of_a_panel_returns_numbers(query, title):
    assert all(query(filled(target["expr"])) for target in PANELS[title]["targets"])
    values = shown(query, title).values()
    assert all(math.isfinite(value) and value >= 0 for value in values)
    if title not in ("Error ratio", "Requests now", "Dropped, folded or failed", *MAY_BE_IDLE):
        assert (max if title in SOME_LINES_MAY_BE_ZERO else min)(values) > 0


@pytest.mark.server
@pytest.mark.parametrize("title", [title for title in PANELS if "Dropped" not in title])
def test_a_panel_follows_the_variables(query, title):
    for name in ["host"] if title in FOR_ALL_MODELS else ["model", "version", "host"]:
        lines = shown(query, title, **{name: "another"})
        assert [line for line in lines if name == "host" or not line.startswith(": ")] == []


@pytest.mark.server
def test_variables_offer_what_was_served(query):
    options = partial(options_of, query)
    assert options("model") == ["blocking", "counter", "digits", "echo"]
    assert options("version") == ["1", "default"]
    assert options("version", model="digits") == ["1"]
    assert options("host") == [socket.gethostname()]
    assert options("route", model="blocking") == ["/blocking"]


@pytest.mark.server
@pytest.mark.parametrize("title", ["Request duration", "Requests by outcome", "Error ratio"])
def test_requests_can_be_filtered_by_route(query, title):
    lines = shown(query, title, route="/v1/completions")
    assert {line.split(":")[0] for line in lines} == {"echo"}


@pytest.mark.server
def test_panels_show_the_traffic_that_was_sent(query):
    shares = shown(query, "Each step's share of request time", model="(counter|echo)")
    steps = {"counter:default preprocess", "counter:default predict", "echo:default generate"}
    assert shares.keys() == steps | {f"{m}:default (outside steps)" for m in ("counter", "echo")}
    assert shares["counter:default preprocess"] < shares["counter:default predict"] < 1
    errors = shown(query, "Error ratio", model="(counter|digits|echo)")
    assert errors == {"counter:default": 0, "digits:1": 0, "echo:default": 0}
    outcomes = shown(query, "Requests by outcome", model="digits")
    assert outcomes.pop("digits:1 error") == 0
    assert outcomes.keys() == {"digits:1 ok", "digits:1 client_error"}
    assert shown(query, "Mean batch size") == {"counter:default": pytest.approx(1)}


@pytest.mark.server
def test_panels_show_a_blocked_loop_and_count_a_nested_step_once(query):
    shares = shown(query, "Each step's share of request time", model="blocking")
    assert shares["blocking:default handle"] < shares["blocking:default predict"]
    assert sum(shares.values()) == pytest.approx(1, abs=0.01)
    assert shown(query, "Request time with the loop held")["blocking:default"] > 0.3
    assert shown(query, "What holds the loop")["/blocking predict"] > 0
    assert shown(query, "Each cause's share of request time")["blocking:default blocked"] > 0.1


@pytest.mark.server
def test_a_blocked_loop_is_the_fullest_resource(query):
    resources, hosts = (shown(query, title) for title in UTILIZATION)
    assert resources.keys() == {"event_loop ", "gil ", "cpu "}
    assert resources["event_loop "] > resources["cpu "]
    assert hosts == {socket.gethostname(): pytest.approx(max(resources.values()))}


@pytest.mark.server
def test_every_metric_that_the_rules_read_or_record_has_data(query):
    [group] = yaml.safe_load(printed("rules"))["groups"]
    text = " ".join(f"{rule.get('record', '')} {rule['expr']}" for rule in group["rules"])
    names = set(re.findall(r"[\w:]*stepwatch_[\w:]+", text))
    assert {"stepwatch_dropped_total", "model:stepwatch_requests:rate5m"} <= names
    for name in names:
        eventually(lambda name=name: query(f"{name} >= 0", time=time.time()))


def test_panels_use_the_chosen_data_source_and_do_not_overlap():
    source = BOARD["templating"]["list"][0]
    assert (source["type"], source["query"]) == ("datasource", "prometheus")
    for each in [*PANELS.values(), *VARIABLES.values()]:
        assert each["datasource"] == {"type": "prometheus", "uid": f"${{{source['name']}}}"}
    assert len({panel["id"] for panel in BOARD["panels"]}) == len(BOARD["panels"])
    cells = [
        (box["x"] + x, box["y"] + y)
        for box in (panel["gridPos"] for panel in BOARD["panels"])
        for x in range(box["w"])
        for y in range(box["h"])
    ]
    assert sorted(cells) == [(x, y) for x in range(24) for y in range(len(cells) // 24)]


def test_panels_have_the_options_that_grafanas_schema_requires():
    for panel in PANELS.values():
        assert panel["options"]["legend"].keys() >= {
            "showLegend",
            "displayMode",
            "placement",
            "calcs",
        }
        assert panel["options"]["tooltip"].keys() >= {"mode", "sort"}
