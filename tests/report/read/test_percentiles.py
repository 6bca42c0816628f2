"""Percentiles and distributions from a URL, against the exact values."""

import math
import random
import re

import pytest

from stepwatch import configure, step
from stepwatch._report.read.reader import LineReader
from stepwatch._report.read.scrape_traffic import scrape_traffic
from stepwatch.exporters import PrometheusExporter
from support import fetch, free_port

SHAPES = {
    "constant": lambda chance: 0.11,
    "microseconds": lambda chance: 7e-6,
    "log-normal": lambda chance: chance.lognormvariate(-3, 1),
    "two humps": lambda chance: chance.gauss(*((3000, 99) if chance.random() < 0.03 else (1, 0.1))),
}


class Served:
    def __init__(self, clock):
        self.clock, address = clock, f"127.0.0.1:{free_port()}"
        self.url = f"http://{address}/metrics"
        exporters = [PrometheusExporter(registry=None)]
        self.recorder = configure(exporters=exporters, clock=clock, metrics_address=address)

    def run(self, durations, model="m"):
        for seconds in durations:
            with self.recorder.request(model_name=model), step("predict"):
                self.clock.advance(seconds)

    def text(self, accept="text/plain; exponential=1"):
        return fetch(self.url, headers={"accept": accept}).text


@pytest.fixture
def served(clock):
    server = Served(clock)
    with server.recorder:
        yield server


@pytest.mark.parametrize("shape", SHAPES)
def test_percentiles_need_no_option_and_are_within_half_a_bucket(served, report, shape):
    chance = random.Random(0)
    durations = sorted(SHAPES[shape](chance) for _ in range(401))
    served.run(durations)
    model = report.model(served.url)
    for row in (model["total"], model["parts"]["predict"]):
        assert not row["estimated"]
        for percent in (50, 95, 99):
            exact = durations[math.ceil(percent / 100 * len(durations)) - 1]
            assert row[f"p{percent}_seconds"] == pytest.approx(exact, rel=0.011)


def test_the_page_shows_two_humps_inside_one_classic_bucket(served, report, tmp_path):
    served.run([16] * 30 + [28] * 10)
    report.text(served.url, "--html", page := tmp_path / "report.html")
    bars = re.findall(r"<title>([\d.]+) s to ([\d.]+) s: (\d+)</title>", page.read_text())
    [(_, top, many), (bottom, _, few)] = bars[:2]
    assert (many, few) == ("30", "10")
    assert 16 <= float(top) < 20 < float(bottom) < 28


def test_a_saved_scrape_is_exact_only_with_all_its_exponential_buckets(served, report, save):
    served.run([0.11] * 10, model='a"} 1:1 \\\n')
    narrow, plain = save(served.text(), "narrow"), save(served.text("*/*"), "plain")
    assert "EXPONENTIAL" not in plain.read_text()
    assert report.model(narrow)["total"]["p99_seconds"] == pytest.approx(0.11, rel=0.011)
    for sources in ([plain], [narrow, plain]):
        total = report.model(*sources)["total"]
        assert (total["estimated"], total["p99_seconds"]) == (True, pytest.approx(0.1495))


@pytest.mark.parametrize(
    ("old", "new", "warns"), [("EXPONENTIAL 1", "EXPONENTIAL 2", False), (":10\n", ":x\n", True)]
)
def test_lines_that_are_newer_or_damaged_leave_the_classic_buckets(
    served, report, save, old, new, warns
):
    served.run([0.11] * 10)
    shown = report.json(save(served.text().replace(old, new)))
    assert shown["models"][0]["total"]["estimated"]
    assert bool(shown["warnings"]) == warns


def test_a_window_has_only_its_own_durations(served):
    scrapes = []
    for seconds in (0.24, 0.11):
        served.run([seconds] * 10)
        (reader := LineReader()).read("url", served.text().split("\n"))
        scrapes.append(reader.scrape)
    [traffic] = scrape_traffic(scrapes[1].minus(scrapes[0]))
    assert [traffic.total.quantile(each) for each in (0.5, 0.95, 0.99)] == pytest.approx(
        [0.11] * 3, rel=0.011
    )
