"""Durations in exponential and classic buckets, against exact counts."""

import gc
import math
import random
import re
import shutil
from collections import Counter

import pytest

from stepwatch import DimensionSchema, configure, step
from stepwatch._core.catalog import DEFAULT_BUCKETS
from stepwatch._store import files
from stepwatch.exporters import PrometheusExporter
from support import Scrape, call

pytestmark = pytest.mark.anyio
STEPS = "stepwatch_step_duration_seconds"


@pytest.fixture(autouse=True)
def _own_directory(tmp_path, monkeypatch, no_maintenance):
    monkeypatch.setenv("STEPWATCH_DIR", str(tmp_path))


class Worker:
    """A recorder with a file of its own, whose steps take exactly the given times."""

    def __init__(self, **options):
        self.now = 0.0
        exporter = PrometheusExporter(registry=None, buckets=options.pop("buckets", None))
        self.recorder = configure(name="app", exporters=[exporter], clock=self.clock, **options)

    def clock(self):
        return self.now

    def run(self, *durations, model="m"):
        for seconds in durations:
            self.now = 0.0
            with self.recorder.request(model_name=model), step("predict"):
                self.now = seconds

    async def scrape(self):
        accept = {"accept": "text/plain; exponential=1"}
        return Scrape((await call(self.recorder.metrics_app, headers=accept)).body)


def exponential(page):
    """Return the step's exponential buckets, by model."""
    lines = re.findall(rf'# EXPONENTIAL 1 {STEPS}{{model_name="(\w+)".*}}(.*)', page.text)
    return {
        model: dict(map(int, pair.split(":")) for pair in pairs.split()) for model, pairs in lines
    }


def bucket(seconds):
    return max(math.ceil(32 * math.log2(seconds)), -640) if seconds else -640


@pytest.mark.parametrize("buckets", [None, [0.003, 0.5, 1, 7]])
async def test_both_kinds_of_bucket_are_exact_across_live_and_dead_workers(buckets):
    chance, sent, reader = random.Random(0), [], Worker(buckets=buckets)
    for _ in range(3):
        durations = [10 ** chance.uniform(-6.5, 3.7) for _ in range(500)]
        durations += [0.0, *DEFAULT_BUCKETS, *(2.0**power for power in range(-20, 13))]
        worker = Worker(buckets=buckets)
        worker.run(*durations)
        gc.collect()  # The worker before this one is now dead.
        sent += durations
        page = await reader.scrape()
        assert exponential(page) == {"m": Counter(map(bucket, sent))}
        assert page.total("stepwatch_dropped_total") == 0
        classic = page.by(f"{STEPS}_bucket", "le")
        assert [*map(float, classic)] == [*(buckets or DEFAULT_BUCKETS), math.inf]
        assert classic == {le: sum(each <= float(le) for each in sent) for le in classic}


async def test_a_file_grows_with_the_buckets_in_use(tmp_path):
    def pages():
        [path] = tmp_path.glob("*.worker")
        return sum(len(series) for spec, series in files.read(path).items() if spec.kind == "pages")

    worker = Worker()
    worker.run(*[0.11] * 100, 0.07)
    assert pages() == 2  # One for the step, and one for the request.
    worker.run(1e-6, 3600, 1e9)
    assert pages() == 8


async def test_buckets_follow_their_series_into_other():
    workers = [Worker(schema=DimensionSchema(max_label_sets=2)) for _ in range(2)]
    workers[0].run(0.001, model="a")
    workers[0].run(0.001, model="b")
    await workers[0].scrape()
    workers[1].run(0.11, model="c")
    workers[1].run(0.3, model="a")
    for _ in range(2):
        page = await workers[0].scrape()
        assert exponential(page) == {
            "a": {bucket(0.001): 1, bucket(0.3): 1},
            "b": {bucket(0.001): 1},
            "_other": {bucket(0.11): 1},
        }
        assert page.by(f"{STEPS}_bucket", "model_name", le="0.15") == {"a": 1, "b": 1, "_other": 1}
        del workers[1:]
        gc.collect()


async def test_buckets_move_to_a_file_that_is_put_back(tmp_path):
    worker = Worker()
    worker.run(0.11)
    shutil.rmtree(tmp_path)
    await worker.scrape()
    worker.run(0.11)
    page = await worker.scrape()
    assert exponential(page) == {"m": {bucket(0.11): 2}}
    assert page.total(f"{STEPS}_bucket", le="0.15") == 2
