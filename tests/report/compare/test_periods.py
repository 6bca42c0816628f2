"""The report finds the periods of a log that stand out, and says what differed in each."""

import random
from datetime import datetime

import numpy as np
import pytest
from pytest import approx  # noqa: PT013

from report.diagnosed import cause, line, log, scrape
from report.workloads import NO_VALUE_EXPLAINS, SMALL_ONES_WAIT, served
from stepwatch._report.compare.periods import find_periods
from stepwatch._report.model.table import CELL, ROW, RequestTable


def night(*changes, seconds=300):
    """Return 4 requests a second. A change has a start, an end, and what differs meanwhile."""
    chance, now, lines = random.Random(1), 0.0, []
    while now < seconds:
        state = {"lookup": 5, "rate": 4, "errors": 0.005, "words": 100}
        for start, end, differences in changes:
            state |= differences if start <= now < end else {}
        steps = {"lookup": state["lookup"], "model": 50}
        steps = {name: ms * chance.lognormvariate(0, 0.1) for name, ms in steps.items()}
        causes = [cause("blocked", t, function=n, file="app.py", line=3) for n, t in steps.items()]
        outcome = "error" if chance.random() < state["errors"] else "ok"
        values = {"words": state["words"] * chance.uniform(0.5, 1.5)}
        lines.append(line(*causes, steps=steps, at=now, outcome=outcome, values=values))
        now += chance.expovariate(state["rate"])
    return log(*lines)


def times(period):
    return [datetime.fromisoformat(period[key]).timestamp() - 1e9 for key in ("since", "until")]


def test_a_slow_period_has_its_times_and_what_differed(report, save):
    path = save(night((100, 130, {"lookup": 45})))
    (period,) = report.model(path)["periods"]
    assert times(period) == approx([100, 130], abs=2)
    assert period["mean_seconds"] == approx({"during": 0.095, "usual": 0.055}, rel=0.03)
    assert (period["part"]["name"], period["cause"]["function"]) == ("lookup", "lookup")
    assert [period[key] for key in ("failure_share", "requests_per_second", "value")] == [None] * 3
    assert period["sentence"] in " ".join(report.text(path).split())
    alone = report.model(path, "--since", period["since"], "--until", period["until"])
    assert (alone["requests"], alone["periods"]) == (approx(period["requests"], abs=10), [])


def test_each_period_has_its_own_reason(report, save):
    changes = (
        (40, 60, {"errors": 0.5}),
        (120, 135, {"lookup": 100, "rate": 20}),
        (200, 220, {"lookup": 100, "words": 900}),
    )
    failing, busy, large = report.model(save(night(*changes)))["periods"]
    assert times(failing) == approx([40, 60], abs=4)
    assert (failing["failure_share"]["during"], failing["part"]) == (approx(0.5, abs=0.15), None)
    assert busy["requests_per_second"] == approx({"during": 20, "usual": 4}, rel=0.15)
    assert large["value"]["name"] == "words"
    assert (busy["value"], large["requests_per_second"]) == (None, None)


def test_a_small_change_that_lasts_to_the_end(report, save):
    (period,) = report.model(save(night((150, 300, {"lookup": 20}))))["periods"]
    assert times(period) == approx([150, 300], abs=3)


def test_a_few_requests_that_hang(report, save):
    usual = [line(ms=50, at=number / 10) for number in range(600) if not 200 <= number < 400]
    hung = [line(ms=20_000, at=19.95 + number / 1000) for number in range(8)]
    (period,) = report.model(save(log(*usual, *hung)))["periods"]
    assert (period["requests"], times(period)) == (8, approx([20, 40], abs=1))


def test_of_many_periods_the_worst_are_shown(report, save):
    path = save(night(*((at, at + 8, {"lookup": 200 + at}) for at in range(20, 300, 40))))
    assert len(report.model(path)["periods"]) == 7
    text = " ".join(report.text(path).split())
    assert (text.count("otherwise."), "2 smaller periods" in text) == (5, True)


def test_a_source_with_no_times_has_none(report, save):
    assert report.model(save(scrape([20] * 200)))["periods"] == []


STEADY = NO_VALUE_EXPLAINS | SMALL_ONES_WAIT


@pytest.mark.parametrize("name", STEADY)
def test_steady_traffic_shows_none(report, save, name):
    assert report.model(save(log(*served(1, 1500, **STEADY[name]))))["periods"] == []


def table_of(seconds):
    rows = np.zeros(len(seconds), ROW)
    rows["total"], rows["weight"], rows["arrived_at"] = seconds, 1, np.arange(len(seconds))
    return RequestTable(rows, np.zeros(0, CELL), [])


def test_a_queue_that_builds_up_by_chance_is_seldom_a_period():
    def four_workers_at_load_80(seed):
        chance, now, free_at = random.Random(seed), 0.0, [0.0] * 4
        for _ in range(200):
            now += chance.expovariate(0.8 * 4)
            end = max(now, free_at[0]) + chance.uniform(0.6, 1.4)
            free_at = sorted([end, *free_at[1:]])
            yield end - now

    logs = (table_of(list(four_workers_at_load_80(seed))) for seed in range(200))
    assert sum(bool(find_periods(each)) for each in logs) <= 2


def test_latency_that_climbs_steadily_is_a_period():
    seconds = np.random.default_rng(1).lognormal(-3, 0.25, 500)
    seconds[250:350] *= np.linspace(1, 20, 100)
    (period,) = find_periods(table_of(seconds))
    assert (period.start, period.last_arrival) == approx((250, 350), abs=20)


def test_a_slow_drift_does_not_hide_a_short_period():
    drift = 0.1 * np.sin(np.linspace(0, 7, 50_000))
    seconds = 0.05 * np.exp(np.random.default_rng(1).normal(drift, 0.25))
    seconds[30_000:30_400] *= 2.5
    table = table_of(seconds)
    (period,) = find_periods(table)
    assert np.flatnonzero(period.mask(table))[[0, -1]] == approx([30_000, 30_400], abs=20)
