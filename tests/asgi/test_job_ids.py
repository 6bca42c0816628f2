"""A path that looks like a model's may hold a job's id, which must never become a label."""

import httpx
import pytest
from fastapi import FastAPI
from litestar import Litestar, post
from quart import Quart
from starlette.applications import Starlette
from starlette.responses import Response, StreamingResponse
from starlette.routing import Mount, Route

from stepwatch import DimensionSchema, StepwatchMiddleware, batch, enqueue, instrument, step
from stepwatch._asgi.parameters import model_in
from stepwatch.exporters import PrometheusExporter
from support import call, scrape

pytestmark = pytest.mark.anyio

NAME_ONLY, BOTH = ("a", "default"), ("a", "7")


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def reply(request):
    return Response()


def hiding(app):
    async def middleware(scope, receive, send):
        await app(scope, receive, send)

    return middleware


def models(seen):
    return [(record.model_name, record.model_version) for record in seen.requests]


@pytest.mark.parametrize("how", ["plain", "middleware", "hidden", "mounted"])
@pytest.mark.parametrize(
    ("template", "path", "model"),
    [
        ("/predictions/{id}", "/predictions/a", None),
        ("/predictions/{prediction_id}/", "/predictions/a/", None),
        ("/predictions/{id}/{version}", "/predictions/a/7", None),
        ("/predictions/{model_run_id}", "/predictions/a", None),
        ("/predictions/{model}-{job}", "/predictions/a-1", None),
        ("/explanations/{job}/retry", "/explanations/a/retry", None),
        ("/models/{model}/predictions/{id}", "/models/m/predictions/a", None),
        ("/predictions/{id}/{file_path:path}", "/predictions/a/out/1.png", None),
        ("/{kind}/{id}", "/predictions/a", None),
        ("/v1/models/{job_id}:predict", "/v1/models/a:predict", None),
        ("/v2/models/{sessionId}/infer", "/v2/models/a/infer", None),
        ("/models/{run_id}/invoke", "/models/a/invoke", None),
        ("/predictions/{model}/{job}", "/predictions/a/7", NAME_ONLY),
        ("/predictions/{model}/status", "/predictions/a/status", NAME_ONLY),
        ("/v2/models/{name}/versions/{run_id}/infer", "/v2/models/a/versions/7/infer", NAME_ONLY),
        ("/predictions/{name}", "/predictions/a", NAME_ONLY),
        ("/predictions/{modelId}", "/predictions/a", NAME_ONLY),
        ("/v1/models/{id}:predict", "/v1/models/a:predict", NAME_ONLY),
        ("/v1/models/{model_id}:{verb}", "/v1/models/a:predict", NAME_ONLY),
        ("/{verb}/{model}", "/predictions/a", NAME_ONLY),
        ("/predictions/a/7", "/predictions/a/7", BOTH),
        ("/predictions/{model_name}/{model_version}", "/predictions/a/7", BOTH),
        ("/predictions/{model}/{version:path}", "/predictions/a/7/more", BOTH),
        ("/v2/models/{m}/versions/{n}/infer", "/v2/models/a/versions/7/infer", BOTH),
        ("/v2/models/{rest:path}", "/v2/models/a/versions/7/infer", BOTH),
        ("/predictions/{path:path}", "/predictions/a/7", BOTH),
        ("/{rest:path}", "/predictions/a/7", BOTH),
    ],
)
async def test_only_a_part_that_stands_for_a_model_names_one(seen, how, template, path, model):
    app = Starlette(routes=[Route(template, reply, methods=["POST"])])
    if how == "middleware":
        app.add_middleware(StepwatchMiddleware, exporters=[seen])
    else:
        app = instrument(hiding(app) if how == "hidden" else app, exporters=[seen])
    if how == "mounted" and template != "/{rest:path}":
        app, path = Starlette(routes=[Mount("/org/{org}", app)]), f"/org/acme{path}"
    for _ in range(2):
        assert (await call(app, "POST", path)).status == 200
    assert models(seen) == [model or ("unknown", "default")] * 2


@pytest.mark.parametrize("hidden", [False, True])
async def test_cogs_jobs_leave_room_for_the_model(seen, hidden):
    api = FastAPI()

    @api.put("/predictions/{prediction_id}")
    async def predict():
        async def generate():
            with batch([enqueue()]), step("predict", model_name="real"):
                pass
            for _ in range(260):  # The last of them are exported while the reply is being sent.
                with step("token"):
                    yield b"word"

        return StreamingResponse(generate())

    @api.post("/predictions/{prediction_id}/cancel")
    async def cancel():
        pass

    options = {
        "exporters": [seen, PrometheusExporter()],
        "schema": DimensionSchema(max_label_sets=2),
    }
    app = instrument(hiding(api) if hidden else api, metrics_path="/metrics", **options)
    for number in range(5):
        await call(app, "PUT", f"/predictions/secret-{number}")
        await call(app, "POST", f"/predictions/secret-{number}/cancel")
    assert models(seen) == [("real", "default"), ("", "")] * 5
    assert {each.model_name for each in seen.steps} == {"real"}
    assert "secret" not in (await scrape(app)).text


async def test_the_apps_own_model_routes_are_taken_at_their_word(seen):
    app = Starlette(routes=[Route("/predictions/{id}", reply, methods=["POST"])])
    schema = DimensionSchema(model_routes=["/predictions/{model_name}"])
    await call(instrument(app, exporters=[seen], schema=schema), "POST", "/predictions/a")
    assert models(seen) == [NAME_ONLY]


def on_litestar():
    @post(["/predictions/{id:str}", "/explanations/{model:str}/{job:int}"])
    async def endpoint() -> None:
        pass

    return Litestar([endpoint])


def on_quart():
    app = Quart(__name__)

    @app.post("/predictions/<string:id>")
    @app.post("/explanations/<model>/<int:job>")
    async def endpoint(**parameters):
        return ""

    return app


@pytest.mark.parametrize("make_app", [on_litestar, on_quart])
async def test_other_frameworks(seen, make_app):
    app = instrument(make_app(), exporters=[seen])
    # Quart returns only once it has been told of a disconnect, which this client does.
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://x") as client:
        for path in ("/predictions/a", "/explanations/a/7"):
            assert (await client.post(path)).is_success
    assert models(seen) == [("unknown", "default"), NAME_ONLY]


@pytest.mark.parametrize(
    ("template", "model"),
    [
        ("/predictions/<uuid:id>/<version>", None),
        ("/predictions/(?P<id>[^/]+)/(?P<version>[^/]+)", None),
        ("/predictions/([^/]+)/7", None),
        ("/predictions/<slug:model>/<int:job>", NAME_ONLY),
        ("/predictions/(?P<model>[^/]+)/([0-9]+)", NAME_ONLY),
        ("/predictions/(?P<model>[a-z]{1})(?:/(?P<version>[^/]+))?/?", BOTH),
        ("/.*", BOTH),
    ],
)
def test_djangos_templates(template, model):
    assert model_in("/predictions/a/7", template) == model
