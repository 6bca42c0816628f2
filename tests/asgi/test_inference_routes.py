"""Requests that fail before their first step, and the other spelling of the metrics' path."""

import pytest
from fastapi import Depends, FastAPI, HTTPException

from stepwatch import instrument, timed_step
from support import answer, call

pytestmark = pytest.mark.anyio


@timed_step(model_name="own")
async def predict():
    pass


async def is_healthy():
    return True


async def flaky(fail: int = 0):
    if fail:
        raise HTTPException(fail)


def serving(template, seen, **options):
    app = FastAPI()
    app.post(template, dependencies=[Depends(flaky)])(predict)
    app.get(template, dependencies=[Depends(flaky)])(is_healthy)
    return instrument(app, exporters=[seen], **options)


def models(seen):
    return [record.model_name for record in seen.requests]


async def test_a_route_is_a_method_and_a_template(seen):
    app = serving("/{job}/predict", seen)
    for line in (
        *("POST /1/predict", "GET /1/predict"),
        *("POST /2/predict?fail=503", "GET /2/predict?fail=503", "PUT /2/predict", "POST /nothing"),
    ):
        await call(app, *line.split())
    assert models(seen) == ["own", "", "own", "", "", ""]


@pytest.mark.parametrize(
    ("path", "status", "model"),
    [
        ("/score", 503, "m"),
        ("/score", 401, ""),
        ("/score", 501, ""),
        ("/ready", 503, ""),
        ("/v2/health/live", 503, ""),
        ("/v1/models/m", 503, ""),
    ],
)
async def test_a_first_failure_is_the_models_unless_it_is_a_health_checks(
    seen, path, status, model
):
    await call(serving(path, seen, model_name="m"), "GET", f"{path}?fail={status}")
    assert models(seen) == [model]


async def test_a_made_up_model_is_not_taken_for_the_routes(seen):
    app = serving("/predictions/{model}", seen)
    for target in ("real", "made-up?fail=404"):
        await call(app, "POST", f"/predictions/{target}")
    assert models(seen) == ["real", "unknown"]


async def test_a_template_may_take_inference_and_other_work(seen):
    app = FastAPI()
    app.post("/v2/models/{name}/{action}")(is_healthy)
    watched = instrument(app, exporters=[seen])
    for action in ("infer", "load"):
        await call(watched, "POST", f"/v2/models/m/{action}")
    assert models(seen) == ["m", ""]


async def test_with_no_router_each_path_is_a_route(seen):
    async def app(scope, receive, send):
        if scope["query_string"]:
            await predict()
        await answer(send)

    watched = instrument(app, exporters=[seen])
    for path in ("/a?step", "/a", "/health"):
        await call(watched, "POST", path)
    assert [record.inference for record in seen.requests] == [True, True, False]


@pytest.mark.parametrize(
    ("declared", "is_scrape"), [("/other", True), ("/metrics", True), ("/metrics/", False)]
)
async def test_a_final_slash_gives_the_scrape_unless_the_app_has_that_route(declared, is_scrape):
    app = FastAPI()
    app.get(declared)(is_healthy)
    reply = await call(instrument(app, metrics_path="/metrics"), "GET", "/metrics/")
    assert (reply.status, b"# TYPE" in reply.body) == (200, is_scrape)
