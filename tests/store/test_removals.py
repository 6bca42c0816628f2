"""`remove_model`. Recorders of one name stand for a server's workers, each with its own file."""

import errno
import gc
import random
from collections import Counter

import pytest

from stepwatch import DimensionSchema, configure, instrument, step
from stepwatch._store import files, store
from stepwatch.exporters import PrometheusExporter, TorchServeExporter
from stepwatch.testing import CapturingExporter, FakeClock
from support import Scrape, answer, call

REQUESTS = "stepwatch_request_duration_seconds_count"


@pytest.fixture(autouse=True)
def _directory(tmp_path, monkeypatch, no_maintenance):
    """No maintenance thread runs, so a test decides when each worker catches up."""
    monkeypatch.setenv("STEPWATCH_DIR", str(tmp_path))
    monkeypatch.setenv("TS_DISABLE_SYSTEM_METRICS", "true")
    monkeypatch.setattr(store, "_SECONDS_BETWEEN_FRUITLESS_CHECKS", 0)


class Worker:
    def __init__(self, *exporters, **schema):
        self.clock = FakeClock()
        self.recorder = configure(
            name="app",
            clock=self.clock,
            schema=DimensionSchema(**schema),
            exporters=[PrometheusExporter(registry=None, exemplars=True), *exporters],
        )
        self.store = self.recorder._pipeline.store
        self.store.open()
        self.remove = self.recorder.remove_model

    def serve(self, name, version=None):
        with self.recorder.request(model_name=name, model_version=version), step("predict"):
            self.clock.advance(0.125)

    def tick(self):
        self.store._maintain()

    def die(self):
        self.store._writer._lock.release()

    def scrape(self):
        return Scrape(self.recorder.exporters[0].render())

    def counts(self):
        return self.scrape().by(REQUESTS, "model_name")


@pytest.mark.anyio
async def test_every_kind_of_series_goes_and_other_models_stay():
    worker = Worker(TorchServeExporter(mode="prometheus"), per_request=["tenant"])
    recorder = worker.recorder
    own = recorder.counter("hits").inc, recorder.gauge("bytes").set, recorder.histogram("h").observe

    async def lines():
        text = (await call(recorder.metrics_app)).body.decode()
        return [line for line in text.splitlines() if '"kept"' in line], '"gone"' in text

    for name in ("gone", "kept"):
        worker.serve(name)
        for update in own:
            update(1, model_name=name)
    kept, is_shown = await lines()
    assert is_shown
    assert any(line.startswith("HandlerTime") for line in kept)
    worker.remove("gone")
    assert await lines() == (kept, False)
    assert "gone" not in repr(worker.store.read(pages=True))


def test_only_the_named_version_goes():
    worker = Worker()
    for version in (None, 1, 2):
        worker.serve("m", version)
    worker.remove("m", 1)
    assert worker.scrape().by(REQUESTS, "model_version") == {"default": 1, "2": 1}
    worker.remove("m")
    worker.remove("never served")
    assert worker.scrape().by(REQUESTS, "model_version") == {"2": 1}


def test_a_missing_name_is_counted_and_does_not_raise():
    worker = Worker()
    worker.remove(None), worker.remove("")
    assert worker.scrape().by("stepwatch_dropped_total", "reason")["bad_value"] == 2


def test_it_leaves_at_once_and_stays_away_whatever_the_workers_do():
    first, slow, dead, dying = (Worker() for _ in range(4))
    for worker in (first, slow, dead, dying):
        worker.serve("m")
    dead.die()
    assert first.counts() == {"m": 4}
    first.remove("m")
    assert (first.counts(), slow.counts()) == ({}, {})
    first.serve("m")
    dying.die()
    new = Worker()
    new.serve("m")
    new.die()
    assert slow.counts() == {"m": 2}
    slow.tick(), slow.serve("m")
    assert [slow.counts(), first.counts()] == [{"m": 3}] * 2


def test_a_full_worker_looks_for_removals_before_it_folds():
    first, second = Worker(max_label_sets=1), Worker(max_label_sets=1)
    for n in range(5):
        first.serve(f"m{n}"), second.serve(f"m{n}")
        assert first.counts() == {f"m{n}": 2}
        first.remove(f"m{n}")


def test_no_count_leaves_other_when_there_is_room_again():
    first, second = Worker(max_label_sets=1), Worker(max_label_sets=1)
    first.serve("a"), first.counts(), second.serve("b")
    assert first.counts() == {"a": 1, "_other": 1}
    first.remove("a")
    assert first.counts() == {"_other": 1}
    first.remove("b")
    for action in (first.tick, second.tick, second.tick, second.die):
        action()
        assert first.counts() == {"_other": 1}
    first.serve("b")
    assert first.counts() == {"b": 1, "_other": 1}
    totals = first.store.read(pages=True)
    [pages] = [totals[s] for s in totals if s.kind == "pages" and "request_dur" in s.name]
    assert {key[0]: sum(cells) for key, cells in pages.items()} == {"b": 1, "_other": 1}


@pytest.mark.anyio
@pytest.mark.parametrize("version", ["", "/versions/3"])
async def test_clients_cannot_bring_a_removed_model_back(version):
    async def app(scope, receive, send):
        await answer(send, status)

    worker = Worker(models=["declared"])
    served = instrument(app, recorder=worker.recorder)
    for name in ("m", "declared"):
        status = 200
        await call(served, "POST", f"/v2/models/{name}{version}/infer")
        status = 404
        await call(served, "POST", f"/v2/models/{name}/versions/junk/infer")
        worker.remove(name, version[-1:])
        await call(served, "POST", f"/v2/models/{name}{version}/infer")
    assert worker.counts() == {"unknown": 1, "declared": 1}


def test_a_recorder_that_shares_nothing_frees_its_labels_too():
    seen = CapturingExporter()
    recorder = configure(exporters=[seen], schema=DimensionSchema(max_label_sets=1))
    for name in "abc":
        with recorder.request(model_name=name):
            pass
        recorder.remove_model(name)
    assert [record.model_name for record in seen.requests] == ["a", "b", "c"]


def test_on_a_full_disk_it_happens_once_there_is_space(monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "full")

    first, second = Worker(), Worker()
    first.serve("m"), second.serve("m")
    with monkeypatch.context() as disk:
        disk.setattr(files, "write", full)
        first.remove("m")
        assert first.counts() == {"m": 2}
    first.tick()
    with monkeypatch.context() as disk:
        disk.setattr(files.Writer, "_append", full)
        second.tick()
        assert first.counts() == {}
    second.tick(), second.serve("m")
    assert first.counts() == {"m": 1}


def test_files_and_memory_do_not_grow_even_if_nobody_scrapes(tmp_path):
    workers, sizes = [Worker(max_label_sets=3) for _ in range(2)], []
    for n in range(240):
        for worker in workers:
            worker.serve("kept"), worker.serve(f"m{n:03}", 1), worker.tick()
        workers[n % 2].remove(f"m{n:03}", 1)
        if n in (79, 239):
            gc.collect()
            sizes.append((sum(f.stat().st_size for f in tmp_path.iterdir()), len(gc.get_objects())))
    assert workers[0].counts() == {"kept": 480}
    assert sizes[1][0] < 1.5 * sizes[0][0]
    assert sizes[1][1] < sizes[0][1] + 2000
    assert len(workers[0].recorder._pipeline.labeler.trusted_models) < 5


@pytest.mark.parametrize("seed", range(3))
def test_totals_match_a_plain_model(seed, monkeypatch):
    monkeypatch.setattr(store, "_REMOVALS_BETWEEN_REWRITES", 2)
    chance, expected = random.Random(seed), Counter()
    workers = [Worker() for _ in range(3)]
    for _ in range(200):
        worker, name, action = chance.choice(workers), chance.choice("abcd"), chance.random()
        if action < 0.5:
            worker.tick(), worker.serve(name)
            expected[name] += 1
        elif action < 0.7:
            worker.remove(name)
            del expected[name]
        elif action < 0.75:
            worker.die()
            workers[workers.index(worker)] = Worker()
        else:
            assert worker.counts() == expected
