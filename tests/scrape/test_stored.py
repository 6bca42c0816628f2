"""Recorders with one name that declare a metric differently."""

import gc
import random

import pytest

from stepwatch import configure
from support import Scrape


@pytest.fixture(autouse=True)
def _own_directory(tmp_path, monkeypatch, no_maintenance):
    monkeypatch.setenv("STEPWATCH_DIR", str(tmp_path))


def scrape(recorder):
    return Scrape(recorder.exporters[0].render())


def conflicts(recorder):
    return scrape(recorder).total("stepwatch_dropped_total", reason="conflicting_family")


@pytest.mark.parametrize("seed", range(10))
def test_other_buckets_keep_the_count_and_sum_and_put_nothing_in_too_low_a_bucket(seed):
    chance, observed = random.Random(seed), []
    recorders = [configure(name="app") for _ in range(3)]
    for recorder in recorders:
        bounds = sorted(chance.sample(range(1, 10), 4))
        histogram = recorder.histogram("size", buckets=bounds)
        for value in chance.choices(range(12), k=30):
            histogram.observe(value)
            observed.append((value, min((b for b in bounds if b >= value), default=float("inf"))))
    pages = [scrape(recorder) for recorder in recorders]
    for page in pages:
        buckets = page.by("size_bucket", "le")
        assert buckets == pages[0].by("size_bucket", "le")
        assert buckets == {le: sum(bound <= float(le) for _, bound in observed) for le in buckets}
        assert page.total("size_count") == 90
        assert page.total("size_sum") == sum(value for value, _ in observed)


def test_a_type_that_only_a_dead_process_had_gives_way_and_is_no_conflict():
    old, new = configure(name="app"), configure(name="app")
    old.gauge("depth", mode="latest").set(7)
    new.gauge("depth", mode="sum").set(2)
    assert conflicts(new) < conflicts(new)
    del old
    gc.collect()
    assert conflicts(new) == conflicts(new)
    assert scrape(new).total("depth") == 2
