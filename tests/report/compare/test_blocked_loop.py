"""Moving inference off a blocked loop never reads as a regression, and the reverse not as a gain.

Eight clients share a model that takes 20 ms, so each sees 160 ms, whichever way it is served.
"""

import itertools
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pytest
from pytest import approx  # noqa: PT013

from report.diagnosed import FORWARD, cause, line, log, scrape
from support import eventually, uvicorn

LIMITS = [f"--fail-if={each}>+5%" for each in ("mean", "predict.mean", "p50", "p95")]


def diagnosed(is_blocked, ms=20):
    wait = cause("server_queue" if is_blocked else "thread_pool", 7 * ms)
    steps, held = {"predict": ms if is_blocked else 8 * ms}, ms * is_blocked
    causes = wait, cause("running", ms, **FORWARD)
    return log(
        *(line(*causes, steps=steps, at=n * ms / 1e3, lag=held, held=held) for n in range(99))
    )


def undiagnosed(is_blocked):
    ms, lag = (20, 20) if is_blocked else (160, 0)
    return log(*(line(ms=ms, steps={"predict": ms}, at=n / 50, lag=lag) for n in range(99)))


def metrics(is_blocked):
    times = [20 if is_blocked else 160] * 99
    return scrape(times, {"predict": times}, lag=20 * 99 * is_blocked, ticks=[20] * 99 * is_blocked)


def kserve_lines(is_blocked, ms=20, workers=1):
    """They have no lag, but their times show whether a worker's requests overlap."""
    return "".join(
        f"{datetime.fromtimestamp(1e9 + n * ms / 1000)} {worker} kserve.trace requestId: {n}, "
        f"preprocess_ms: 0, explain_ms: 0, predict_ms: {ms if is_blocked else 8 * ms}, "
        "postprocess_ms: 0\n"
        for n, worker in itertools.product(range(99), range(workers))
    )


def four_workers(is_blocked):
    return kserve_lines(is_blocked, workers=4)


SOURCES = [diagnosed, undiagnosed, metrics, kserve_lines, four_workers]


@pytest.mark.parametrize(("first", "second"), list(itertools.product(SOURCES, repeat=2)))
def test_a_wait_that_moves_is_no_change(compare, save, first, second):
    blocked, freed = save(first(is_blocked=True), "blocked"), save(second(is_blocked=False))
    expected = "no_clear_change" if first is second is diagnosed else "cannot_tell"
    # Against KServe's lines only steps are compared, and a scrape has no percentiles of their sum.
    has_only_means = metrics in (first, second) and {first, second} & {kserve_lines, four_workers}
    model = compare.model(blocked, freed, *LIMITS[: 2 if has_only_means else None])
    assert (model["verdict"]["result"], model["blocked_loop"]) == (expected, "before")
    model = compare.model(freed, blocked)
    assert (model["verdict"]["result"], model["blocked_loop"]) == (expected, "after")


def on_the_loop(ms, wait, lag, workers=1):
    causes = cause("server_queue", wait, root="event_loop"), cause("running", ms, **FORWARD)
    return log(
        *(line(*causes, at=n * ms / 1e3, lag=lag, held=ms, worker=n % workers) for n in range(99))
    )


@pytest.mark.parametrize(
    "after",
    [
        pytest.param(on_the_loop(17.7, 5, lag=17, workers=2), id="a worker for each client"),
        pytest.param(on_the_loop(17.7, 53, lag=17, workers=2), id="two workers"),
        pytest.param(on_the_loop(17.6, 124, lag=6), id="less lag was seen"),
    ],
)
def test_a_loop_that_is_still_blocked_is_not_said_to_have_changed(compare, save, after):
    sides = save(on_the_loop(17.7, 124, lag=17), "before"), save(after)
    for model in (compare.model(*sides), compare.model(*reversed(sides))):
        assert model["blocked_loop"] is None
        assert "blocked" not in " ".join([model["verdict"]["sentence"], *model["notes"]])


def test_a_loop_that_was_freed_is_said_to_be(compare, save):
    sides = save(diagnosed(is_blocked=True), "before"), save(diagnosed(is_blocked=False))
    assert "is no longer blocked" in compare.run(*sides)[1]
    assert "is now blocked" in compare.run(*reversed(sides))[1]


@pytest.mark.parametrize("write", [diagnosed, kserve_lines])
@pytest.mark.parametrize("is_blocked", [True, False])
def test_a_slower_model_is_still_a_regression(compare, save, write, is_blocked):
    sides = save(write(is_blocked=True), "before"), save(write(is_blocked, ms=30))
    assert compare.limit("mean>+5%", *sides) == (3, "failed")


@pytest.mark.server
def test_real_servers(compare, tmp_path):
    """Diagnosis is on. Without it, the time in the app would rise fourfold."""
    (tmp_path / "main.py").write_text(APP)
    with (
        uvicorn("main:app", cwd=tmp_path, ready="/metrics") as server,
        ThreadPoolExecutor(4) as clients,
    ):
        for path in ("/blocked", "/freed"):
            list(clients.map(server.client.get, [path] * 40))
        eventually(lambda: (tmp_path / "log").read_text().count('"predict"') >= 80)
        lines = (tmp_path / "log").read_text().splitlines(keepends=True)
        for name in ("blocked", "freed"):
            (tmp_path / name).write_text("".join(each for each in lines if f'"/{name}"' in each))
        live = compare.model(f"{server.url}/metrics", f"{server.url}/metrics")
    assert (live["after"]["requests"], live["verdict"]["result"]) == (80, "no_clear_change")
    model = compare.model(tmp_path / "blocked", tmp_path / "freed", "--fail-if", "mean>+100%")
    assert model["blocked_loop"] == "before"
    assert model["parts"]["(server queue)"]["per_request"]["change"] == approx(-1, abs=0.5)
    assert model["parts"]["predict"]["mean"]["change"] > 0.5
    assert model["parts"]["predict"]["mean"]["result"] != "slower"


APP = """
import threading, time
from fastapi import FastAPI
from stepwatch import instrument, timed_step

api, device = FastAPI(), threading.Lock()

@timed_step
def predict():
    with device:
        time.sleep(0.04)

@api.get("/blocked")
async def blocked():
    predict()

@api.get("/freed")
def freed():
    predict()

app = instrument(api, model_name="m", diagnose=True, log_file="log")
"""
