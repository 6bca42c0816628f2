"""Real frameworks under uvicorn, and the recipes of docs/frameworks.md."""

import re
import subprocess
import sys
import uuid

import pytest
from litestar import Litestar, Router, get
from quart import Blueprint, Quart
from starlette.applications import Starlette
from starlette.middleware.gzip import GZipMiddleware
from starlette.routing import Mount

from stepwatch import instrument
from stepwatch._asgi.routes import declared_paths
from support import ROOT, answer, call, uvicorn

APPS = ROOT / "tests" / "framework_apps"
REQUESTS = "stepwatch_request_duration_seconds_count"
STEPS = "stepwatch_step_duration_seconds"
RECIPES = dict(
    re.findall(
        r"(?ms)^## (.*?)\n.*?^```python\n(.*?)^```", (ROOT / "docs/frameworks.md").read_text()
    )
)

ROUTES = {
    "fastapi": {
        "GET /teams/a/items/1": (200, "/teams/{team}/items/{item}"),
        "PUT /teams/a/items/1": (405, "/teams/{team}/items/{item}"),
        "GET /v2/items/1": (200, "/v2/items/{item}"),
        "GET /v2/items/x": (422, "/v2/items/{item}"),
        "GET /org/acme/items/1": (200, "/org/{org}/items/{item}"),
        "PUT /org/acme/items/1": (405, "/org/{org}/items/{item}"),
        "GET /org/acme/items/x": (422, "/org/{org}/items/{item}"),
        "GET /org/acme/nothing": (404, "unmatched"),
    },
    "litestar": {
        "GET /teams/a/items/1": (200, "/teams/{team}/items/{item}"),
        "PUT /teams/a/items/1": (405, "/teams/{team}/items/{item}"),
        "GET /v2/items/1/": (200, "/v2/items/{item}"),
        "PUT /v2/items/1/": (405, "/v2/items/{item}"),
        "PUT /v2/items/new": (405, "/v2/items/new"),
        "GET /v2/items/x": (404, "unmatched"),
        "GET /files/a/b": (200, "/files/{rest}"),
        "PUT /files/a/b": (405, "/files/{rest}"),
        "GET /v2/mounted": (200, "/v2/mounted/{path}"),
        "GET /v2/mounted/a/b": (200, "/v2/mounted/{path}"),
    },
    "quart": {
        "GET /teams/a/items/1": (200, "/teams/<team>/items/<int:item>"),
        "PUT /teams/a/items/1": (405, "/teams/<team>/items/<int:item>"),
        "GET /v2/items/1": (200, "/v2/items/<int:item>"),
        "GET /v2/items/x": (404, "unmatched"),
        "GET /v2/files/a/b": (200, "/v2/files/<path:rest>"),
        "GET /v2/folder": (308, "unmatched"),
    },
    "django": {
        "GET /teams/a/items/1": (200, "/teams/<team>/items/<int:item>"),
        "PUT /teams/a/items/1": (405, "/teams/<team>/items/<int:item>"),
        "GET /v2/items/1": (200, "/v2/items/<int:item>"),
        "GET /v2/items/x": (404, "unmatched"),
        "GET /v2/years/1999": (200, "/v2/years/(?P<year>[0-9]{4})"),
    },
    "asgi": {"POST /async": (200, "unmatched")},
}


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module", params=ROUTES)
def framework(request):
    return request.param


@pytest.fixture(scope="module")
def server(framework):
    with uvicorn(f"on_{framework}:app", cwd=APPS) as server:
        yield server
        assert server.scrape().total("stepwatch_dropped_total") == 0


def recorded(server, line, **options):
    """Send a request. Returns the reply, its labels, and by how much a metric has risen."""
    before = server.scrape_when_idle()
    reply = server.client.request(*line.split(), **options)
    after = server.scrape_when_idle()

    def rise(name, **labels):
        return after.total(name, **labels) - before.total(name, **labels)

    assert rise(REQUESTS) == 1
    [labels] = [labels for labels, _ in after.series(REQUESTS) if rise(REQUESTS, **labels)]
    assert labels["status"] == str(reply.status_code)
    return reply, labels, rise


def routes_of(server, lines, prefix=""):
    found = {line: recorded(server, line.replace(" ", f" {prefix}")) for line in lines}
    return {
        line: (reply.status_code, labels["route"]) for line, (reply, labels, _) in found.items()
    }


@pytest.mark.server
@pytest.mark.parametrize(("path", "step"), [("/sync", "blocking"), ("/async", "awaited")])
def test_a_step_sees_the_id_and_is_recorded_with_its_request(server, path, step):
    reply, labels, rise = recorded(server, f"POST {path}", headers={"X-Request-ID": "mine-1"})
    assert reply.headers.get_list("x-request-id") == ["mine-1"] == [reply.text]
    assert (labels["model_name"], labels["outcome"]) == ("m", "ok")
    assert rise(f"{STEPS}_count", step=step, model_name="m") == rise(f"{STEPS}_count") == 1
    assert rise("ts_inference_requests_total", model_name="m") == 1
    fresh = server.client.post(path)
    assert str(uuid.UUID(fresh.text)) == fresh.headers["x-request-id"]


@pytest.mark.server
def test_a_stream_is_timed_to_its_end(server):
    reply, labels, rise = recorded(server, "POST /stream")
    assert reply.text.split() == [reply.headers["x-request-id"]] * 3
    assert labels["outcome"] == "ok"
    assert rise(f"{STEPS}_count", step="generate") == 1
    first_chunk = rise("stepwatch_time_to_first_chunk_seconds_sum")
    duration = rise("stepwatch_request_duration_seconds_sum")
    assert 0.015 < first_chunk < duration - 0.03
    assert 0.05 < rise(f"{STEPS}_sum") < duration


@pytest.mark.server
def test_a_stream_that_the_client_leaves_is_cancelled(server):
    before = server.scrape_when_idle().by(REQUESTS, "outcome")
    with server.client.stream("POST", "/stream", headers={"x-request-id": "long"}) as reply:
        next(reply.iter_lines())
    after = server.scrape_when_idle().by(REQUESTS, "outcome")
    assert [outcome for outcome in after if after[outcome] != before.get(outcome)] == ["cancelled"]


@pytest.mark.server
def test_an_exception_is_an_error_of_its_step_and_request(server, framework):
    reply, labels, rise = recorded(server, "POST /fail", headers={"x-request-id": "mine-2"})
    assert (reply.status_code, labels["outcome"]) == (500, "error")
    assert rise("stepwatch_step_errors_total", step="broken", error_type="LookupError") == 1
    # A bare app sends nothing. The 500 is the server's own.
    assert reply.headers.get("x-request-id") == (None if framework == "asgi" else "mine-2")


@pytest.mark.server
def test_route_templates(server, framework):
    expected = {**ROUTES[framework], "GET /nothing": (404, "unmatched")}
    assert routes_of(server, expected) == expected


@pytest.mark.server
def test_route_templates_under_a_root_path(framework):
    with uvicorn(f"on_{framework}:app", "--root-path", "/api", cwd=APPS) as server:
        assert routes_of(server, ROUTES[framework]) == ROUTES[framework]


@pytest.mark.server
def test_route_templates_of_frameworks_mounted_in_starlette():
    mounts = {"django": "/django/{site}", "litestar": "/litestar", "quart": "/quart"}
    with uvicorn("on_mounts:app", cwd=APPS) as server:
        for framework, mount in mounts.items():
            assert routes_of(server, ROUTES[framework], mount.format(site="s")) == {
                line: (status, route if route == "unmatched" else mount + route)
                for line, (status, route) in ROUTES[framework].items()
            }


@pytest.mark.server
@pytest.mark.parametrize("heading", RECIPES)
def test_recipe(heading, tmp_path):
    (tmp_path / "main.py").write_text(RECIPES[heading])
    with uvicorn("main:app", cwd=tmp_path, ready="/metrics") as server:
        reply, labels, rise = recorded(server, "POST /predict/abc")
        assert "Warning" not in server.log
    assert reply.text.strip('"') == "ABC"
    assert uuid.UUID(reply.headers["x-request-id"])
    assert labels["route"] in ("/predict/{text}", "/predict/<text>") or heading == "Bare ASGI"
    assert rise("request_predict_seconds_count", model_name="upper") == 1


def test_every_framework_has_a_recipe():
    assert len(RECIPES) == len(ROUTES)


def litestar_with(path):
    @get("/")
    async def own() -> str:
        return "theirs"

    return Litestar([Router(path, route_handlers=[own])])


def quart_with(path):
    app, blueprint = Quart(__name__), Blueprint("own", __name__)
    blueprint.post("/")(lambda **parameters: "theirs")
    app.register_blueprint(blueprint, url_prefix=path.replace("{page:str}", "<page>"))
    return app


@pytest.mark.parametrize("make", [litestar_with, quart_with])
@pytest.mark.parametrize(
    "wrap",
    [lambda app: app, GZipMiddleware, lambda app: Starlette(routes=[Mount("/", app)])],
    ids=["alone", "in middleware", "mounted"],
)
def test_the_apps_own_metrics_path_is_refused(make, wrap):
    instrument(wrap(make("/{page:str}")))
    instrument(wrap(make("/admin/metrics")))
    paths = declared_paths(wrap(make("/admin/metrics")))
    assert "/admin/metrics" in [path.rstrip("/") for path in paths]
    with pytest.raises(ValueError, match="its own /metrics"):
        instrument(wrap(make("/metrics")))


@pytest.mark.server
def test_quart_does_not_start_with_a_metrics_route_that_came_later(tmp_path):
    source = RECIPES["Quart"] + "\napp.get('/metrics')(lambda: 'theirs')\n"
    (tmp_path / "main.py").write_text(source)
    command = [sys.executable, "-m", "uvicorn", "main:app", "--port", "0"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert result.returncode != 0
    assert "its own /metrics" in result.stderr


@pytest.mark.server
@pytest.mark.parametrize(
    ("pattern", "refused"),
    [("^metrics$", True), ("^metrics/$", True), ("^metrics/?$", True), ("^.*$", False)],
)
def test_djangos_own_metrics_path_is_refused(pattern, refused, monkeypatch):
    monkeypatch.setenv("ONE_MORE_ROUTE", pattern)
    command = [sys.executable, "-c", "import on_django"]
    result = subprocess.run(command, cwd=APPS, capture_output=True, text=True, timeout=120)
    assert (result.returncode, "its own /metrics" in result.stderr) == (int(refused), refused)


@pytest.mark.anyio
async def test_an_app_whose_routes_cannot_be_read_gets_a_warning(caplog):
    async def bare(scope, receive, send):
        await answer(send, body=b"theirs")

    await call(instrument(bare, metrics_path="/metrics"), "GET", "/metrics")
    assert not caplog.records
    await call(instrument(bare), "GET", "/metrics")
    assert len(caplog.records) == 1
    assert "/metrics" in caplog.text
