"""A few rows of benchmarks/compare_errors.py, with fewer runs."""

import runpy
from types import SimpleNamespace

import pytest

from support import ROOT

simulation = SimpleNamespace(**runpy.run_path(str(ROOT / "benchmarks" / "compare_errors.py")))


@pytest.mark.parametrize(
    ("shape", "write", "limit"),
    [
        ("log-normal, sigma 0.25", simulation.as_log, "p50>+5%"),
        ("8 clients, 1 worker", simulation.as_scrape, "mean>+5%"),
        ("M/G/1, load 0.8", simulation.as_log, "predict.mean>+5%"),
    ],
)
@pytest.mark.large
def test_like_with_like_passes_and_a_slowdown_fails(shape, write, limit):
    usual = simulation.runs(shape, write, 1, 11)
    slow = simulation.runs(shape, write, simulation.SLOWDOWN, 4)
    like = simulation.compared(usual, usual, 10)
    assert sum(simulation.fails(each, "mean>+5%", "p95>+5%") for each in like) <= 1  # Of 110.
    slower = simulation.compared(usual, slow, 2)
    assert sum(simulation.fails(each, limit) for each in slower) >= 21  # Of 22.


def test_a_scrape_allows_for_swings_that_it_cannot_show():
    def margin(write):
        runs = simulation.runs("log-normal, sigma 0.25", write, 1, 1)
        [[comparison]] = simulation.compared(runs, runs, 1)
        return comparison.totals["mean"].interval.high

    assert margin(simulation.as_scrape) / margin(simulation.as_log) == pytest.approx(12**0.5, 0.2)
