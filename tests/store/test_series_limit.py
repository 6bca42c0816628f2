"""`max_series`. Recorders of one name stand for a server's workers, each with its own file."""

import random
from collections import Counter
from contextlib import suppress

import pytest

from stepwatch import DimensionSchema, configure, instrument, step
from stepwatch._store import store
from stepwatch.exporters import CauseRecord, PrometheusExporter, RequestRecord, TorchServeExporter
from stepwatch.testing import FakeClock
from stepwatch.torchserve import Dimension
from support import Scrape, answer, call, eventually

STEPS = "stepwatch_step_duration_seconds_count"
REQUESTS = "stepwatch_request_duration_seconds_count"


@pytest.fixture(autouse=True)
def _directory(tmp_path, monkeypatch, no_maintenance):
    monkeypatch.setenv("STEPWATCH_DIR", str(tmp_path))
    monkeypatch.setenv("TS_DISABLE_SYSTEM_METRICS", "true")
    monkeypatch.setattr(store, "_SECONDS_BETWEEN_FRUITLESS_CHECKS", 0)
    monkeypatch.setattr(store, "_warned", set())


class Worker:
    def __init__(self, *exporters, **schema):
        self.clock, self.exporter = FakeClock(), PrometheusExporter(registry=None)
        self.recorder = configure(
            name="app",
            clock=self.clock,
            schema=DimensionSchema(**schema),
            exporters=[self.exporter, *exporters],
        )
        self.store = self.recorder._pipeline.store
        self.store.open()

    def serve(self, model, *steps):
        with self.recorder.request(model_name=model):
            for name in steps:
                with step(name):
                    self.clock.advance(0.125)

    def die(self):
        self.store._writer._lock.release()

    def scrape(self):
        return Scrape(self.exporter.render())


def counts(page, name, *labels):
    """Return a metric's series that are not zero, by their values for these labels."""
    found = Counter()
    for pairs, value in page.series(name):
        found[tuple(pairs[label] for label in labels)] += value
    return +found


def drops(page):
    return counts(page, "stepwatch_dropped_total", "reason")


def scrape_of(worker, *names):
    return Scrape(worker.exporter.render([*names, "stepwatch_dropped_total"]))


def test_by_default_200_models_have_room_for_10_steps_each(caplog):
    worker = Worker()
    for model in range(200):
        worker.serve(f"m{model}", *(f"s{n}" for n in range(10)))
    page = scrape_of(worker, STEPS)
    assert (len(page.series(STEPS)), drops(page)) == (2000, {})

    for _ in range(3):
        worker.serve("m7", "one too many", "s0")
    page = scrape_of(worker, STEPS)
    steps = page.by(STEPS, "step", model_name="m7")
    assert (steps["_other"], steps["s0"], drops(page)) == (3, 4, {("series_folded",): 3})
    eventually(lambda: "raise max_series" in caplog.text)


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({"max_label_sets": 3}, 2000),
        ({"max_label_sets": 1000}, 10_000),
        ({"models": [f"m{n}" for n in range(100)]}, 3000),
        ({"max_label_sets": 1000, "max_series": 7}, 7),
    ],
)
def test_the_default_grows_with_the_room_for_models(schema, expected):
    assert Worker(**schema).recorder._pipeline.labeler.max_series == expected


@pytest.mark.parametrize("seed", range(3))
def test_the_limit_holds_over_workers_and_restarts_and_no_count_is_lost_or_moves(seed):
    chance, sent, last = random.Random(seed), Counter(), {}
    workers = [Worker(max_series=6) for _ in range(3)]
    for _ in range(120):
        worker, model = chance.choice(workers), chance.choice("abc")
        worker.serve(model, f"s{chance.randrange(10)}", "predict")
        sent[model] += 1
        if chance.random() < 0.1:
            worker.die()
            workers[workers.index(worker)] = Worker(max_series=6)
        if chance.random() < 0.3:
            page = scrape_of(chance.choice(workers), STEPS, "request_predict_seconds_count")
            now = counts(page, STEPS, "model_name", "step")
            assert [key for key in last if now[key] < last[key]] == []
            assert page.by(STEPS, "model_name") == sent + sent
            assert page.by("request_predict_seconds_count", "model_name") == sent
            last = now
    assert len([name for _, name in last if name not in ("predict", "_other")]) == 6
    assert drops(page).keys() == {("series_folded",), ("merged_series_folded",)}


def test_a_steps_metrics_fold_together_so_that_shares_stay_true():
    first, second = Worker(max_series=1), Worker(max_series=1)
    first.serve("m", "early"), first.scrape()
    for name in ("late", "later"):  # The server folds the first, and the worker the second.
        with suppress(KeyError), step(name, model_name="m"):
            second.clock.advance(0.125)
            raise KeyError
    page = first.scrape()
    assert page.by(STEPS, "step") == {"early": 1, "_other": 2}
    assert page.by("stepwatch_step_excluded_seconds_total", "step") == {"_other": 0.25}
    assert page.by("stepwatch_step_errors_total", "step") == {"_other": 2}


@pytest.mark.anyio
async def test_folded_requests_keep_their_model_and_outcome():
    async def app(scope, receive, send):
        await answer(send, status)

    worker = Worker(max_series=2)
    served = instrument(app, recorder=worker.recorder)
    for status in (200, 400, 201, 202, 401, 500, 503):  # noqa: B007
        await call(served, "POST", "/v1/models/m:predict")
    page = worker.scrape()
    assert counts(page, REQUESTS, "model_name", "status", "outcome") == {
        ("m", "200", "ok"): 1,
        ("m", "400", "client_error"): 1,
        ("m", "_other", "ok"): 2,
        ("m", "_other", "client_error"): 1,
        ("m", "_other", "error"): 2,
    }
    assert page.by(REQUESTS, "status", route="_other").keys() == {"_other"}


def test_error_types_fold_within_their_step():
    worker = Worker(max_series=2)
    for error in (KeyError, OSError, TypeError, ValueError):
        with pytest.raises(error), step("load", model_name="m"):
            raise error
    errors = worker.scrape().by("stepwatch_step_errors_total", "error_type", step="load")
    assert errors == {"KeyError": 1, "OSError": 1, "_other": 2}


def test_causes_keep_their_cause_and_take_no_room_from_steps():
    worker = Worker(max_series=1)
    worker.exporter.on_request(
        RequestRecord(
            request_id="a",
            time=0,
            duration=3,
            outcome="ok",
            inference=True,
            labels=worker.recorder._pipeline.labeler.labels(("m", "default"), ()),
            causes=[CauseRecord(cause="event_loop", step=name, seconds=1) for name in "xyz"],
            sample_weight=1,
        )
    )
    worker.serve("m", "own")
    page = worker.scrape()
    causes = page.by("stepwatch_cause_seconds_total", "step", cause="event_loop")
    assert (causes, page.by(STEPS, "step")) == ({"x": 1, "_other": 2}, {"own": 1})


@pytest.mark.anyio
async def test_the_apps_own_labels_and_a_handlers_dimensions_fold_within_their_model():
    torchserve = TorchServeExporter(mode="prometheus", auto_detect=True)
    worker = Worker(torchserve, max_series=3)
    hits = worker.recorder.counter("hits", labels=["tier"])
    for model in "ab":
        for tier in "xyz":
            hits.inc(model_name=model, tier=tier)
            torchserve.context(model).metrics.add_counter(
                "Hits", 1, dimensions=[Dimension("tier", tier)]
            )
    page = Scrape((await call(worker.recorder.metrics_app)).body)
    expected = {("a", "x"): 1, ("a", "y"): 1, ("a", "z"): 1, ("b", "_other"): 3}
    assert counts(page, "hits_total", "model_name", "tier") == expected
    assert counts(page, "Hits", "ModelName", "tier") == expected


def test_removing_a_model_frees_its_series_in_every_worker():
    first, second = Worker(max_series=2), Worker(max_series=2)
    for model in "abc":
        first.serve(model, "x", "y"), second.serve(model, "x", "y")
        page = first.scrape()
        assert counts(page, STEPS, "model_name", "step") == {(model, "x"): 2, (model, "y"): 2}
        first.recorder.remove_model(model)
    assert drops(page) == {}


def test_a_reload_can_change_the_limit_and_moves_nothing():
    old = Worker(max_series=2)
    old.serve("m", "a", "b", "c"), old.scrape()
    raised = Worker(max_series=3)
    raised.serve("m", "c", "d"), old.scrape()
    lowered = Worker(max_series=1)
    lowered.serve("m", "c")
    assert old.scrape().by(STEPS, "step") == {"a": 1, "b": 1, "c": 2, "_other": 2}
