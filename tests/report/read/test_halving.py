"""A long log, whose table is halved. Here the limit is small, so that happens many times."""

import math
import random
from collections.abc import Sized

import pytest
from pytest import approx  # noqa: PT013

from report.diagnosed import FORWARD, cause, line, log
from stepwatch._report.read import request_log
from stepwatch._report.read.reader import LineReader
from stepwatch._report.read.sources import file_lines
from support import kept_by


def limit_cells(monkeypatch, cells):
    monkeypatch.setattr(request_log, "MAX_CELLS", cells)
    monkeypatch.setattr(request_log, "_CELLS_PER_CHUNK", cells // 10)


def served(count):
    """Return lines with a rare step, rare errors and a tail, and a small model among them."""
    chance, lines = random.Random(0), []
    for at in range(count):
        steps = {"fetch": chance.lognormvariate(1, 0.3), "predict": chance.lognormvariate(3, 0.3)}
        if chance.random() < 0.02:
            steps["retry"] = 200 * chance.uniform(1, 2)
        causes = [
            cause("running" if name == "predict" else "awaiting", ms, **FORWARD | {"step": name})
            for name, ms in steps.items()
        ]
        keys = {
            "model": "small" if at % 200 == 0 else "large",
            "outcome": "error" if chance.random() < 0.01 else "ok",
            "values": {"retries": len(steps) - 2},
        }
        lines.append(line(*causes, steps=steps, at=at, request_id=str(at), **keys))
    return lines


@pytest.fixture
def whole_and_halved(report, save, monkeypatch):
    path = save(log(*served(6000)))
    whole = report.json(path)["models"]
    limit_cells(monkeypatch, 15_000)  # The log has 85,000.
    return whole, report.json(path)["models"]


def test_counts_sums_and_the_slowest_stay_exact(whole_and_halved):
    (whole, small), (halved, small_after) = whole_and_halved
    assert any("rest on a sample" in note for note in halved["notes"])
    assert not any("rest on a sample" in note for note in whole["notes"])
    for key in ("requests", "outcomes", "slowest"):
        assert halved[key] == whole[key]
    for key in ("count", "mean_seconds", "share"):
        assert [each[key] for each in halved["parts"]] == approx(
            [each[key] for each in whole["parts"]]
        )
    assert halved["causes"] == [approx(each) for each in whole["causes"]]
    assert halved["tail"]["slowest_seconds"] == approx(whole["tail"]["slowest_seconds"], rel=0.01)
    assert small_after == small


def test_percentiles_and_findings_stay_close(whole_and_halved):
    (whole, _), (halved, _) = whole_and_halved
    for key in ("p50_seconds", "p95_seconds", "p99_seconds"):
        assert halved["total"][key] == approx(whole["total"][key], rel=0.02)
    # A step that hardly affects the total is sampled at random, here from about 500 rows.
    assert halved["parts"][0]["p50_seconds"] == approx(whole["parts"][0]["p50_seconds"], rel=0.06)
    assert halved["verdict"]["sentence"] == whole["verdict"]["sentence"]
    assert (halved["tail"]["cause"], halved["tail"]["value"]["name"]) == ("retry", "retries")


def test_the_sample_does_not_favor_any_part_of_the_log(report, save, monkeypatch):
    """The first half has a slow `a`, and the second a slow `b`. Their totals are alike."""
    chance, count = random.Random(1), 6000
    steps = ({"a": 9, "b": 1} if at < count / 2 else {"a": 1, "b": 9} for at in range(count))
    path = save(log(*(line(ms=10 + chance.random(), steps=each) for each in steps)))
    limit_cells(monkeypatch, 10_000)
    reader = LineReader()
    reader.read("log", path.read_text().splitlines())
    [traffic] = reader.traffic()
    values, weights = traffic.parts[0].times.in_order
    effective_rows = weights.sum() ** 2 / (weights**2).sum()
    assert (weights.sum(), 200 < effective_rows < 1000) == (count, True)
    margin = 3 * 0.5 / math.sqrt(effective_rows)
    assert weights[values > 0.005].sum() / count == approx(0.5, abs=margin)


def test_what_is_kept_does_not_grow_with_the_log(save, monkeypatch):
    limit_cells(monkeypatch, 10_000)
    monkeypatch.setattr(request_log, "_ID_SAMPLE_SIZE", 100)

    def items_beside_the_table(count):
        lines = (
            line(ms=10, at=at, request_id=str(at), values={"words": at, f"name {at}": 1})
            for at in range(count)
        )
        reader = LineReader()
        reader.read("log", file_lines(save(log(*lines)), [], lambda *progress: None))
        table = reader._log.table()
        assert table.rows["weight"].sum() == count
        assert len(table.rows) < len(table.cells) <= 10_000
        items = sum(len(each) for each in kept_by(reader) if isinstance(each, Sized))
        return items - len(table.rows) - len(table.cells)

    assert items_beside_the_table(6000) == items_beside_the_table(2000)


def test_a_file_is_read_as_its_lines_are_needed(save):
    path = save("first\n")
    lines = file_lines(path, [], lambda *progress: None)
    assert next(lines) == "first\n"
    with path.open("a") as file:
        file.write("later\n")
    assert list(lines) == ["later\n"]


def test_code_past_the_limit_still_counts_for_its_cause(report, save, monkeypatch):
    monkeypatch.setitem(request_log._MAX_NAMES, "site", (5, 5))
    lines = [line(cause("gil", 30, function=f"f{n}"), cause("running", 10)) for n in range(50)]
    causes = report.model(save(log(*lines)))["causes"]
    assert {each["cause"]: each["share"] for each in causes} == approx(
        {"gil": 0.75, "running": 0.25}
    )
