"""`stepwatch.auto:app` around apps that have never heard of Stepwatch, and some that have."""

import json
import sys
import time

import pytest
from prometheus_client import REGISTRY, Counter
from prometheus_client.values import MultiProcessValue

from stepwatch import Recorder, get_recorder
from support import Scrape, call, eventually, scrape, serve

pytestmark = pytest.mark.anyio

REQUESTS = "stepwatch_request_duration_seconds_count"

PLAIN = """
from fastapi import FastAPI

app = api = FastAPI()

@app.post("/score")
async def score():
    return 1

@app.get("/items/{id}")
async def item(id: int):
    return id

@app.get("/api/healthz")
async def health():
    return "ok"

@app.post("/docs")
async def add_a_document():
    return 1

def make():
    return api

port = 8000
"""
OWN_OPTIONS = "model_name='own', request_id_header='x-trace', diagnose=False, log_file='own.jsonl'"


@pytest.fixture
def anyio_backend():
    return "asyncio"


def counts(found, label="route"):
    return {value: count for value, count in found.by(REQUESTS, label).items() if count}


async def test_every_route_counts_but_health_checks_and_docs(auto, logged):
    app = auto(PLAIN)
    reply = await call(app, "POST", "/score")
    await call(app, "POST", "/docs")
    for path in ("/items/1", "/items/2", "/api/healthz", "/docs", "/redoc", "/openapi.json"):
        assert (await call(app, "GET", path)).status == 200
    found = await scrape(app)
    assert counts(found) == {"/score": 1, "/docs": 1, "/items/{id}": 2}
    assert found.total("ts_inference_requests_total") == 4
    lines = logged()
    assert [line["route"] for line in lines] == ["/score", "/docs", "/items/{id}", "/items/{id}"]
    assert [lines[0]["request_id"]] == reply.header("x-request-id")
    assert all(line["causes"] is not None for line in lines)


async def test_the_variables(auto, logged):
    app = auto(PLAIN, MODEL_NAME=" m ", DIAGNOSE="Off", METRICS_PATH="/m", METRICS_TOKEN="secret")
    await call(app, "POST", "/score")
    assert (await call(app, "GET", "/m")).status == 401
    reply = await call(app, "GET", "/m", headers={"authorization": "Bearer secret"})
    assert counts(Scrape(reply.body), "model_name") == {"m": 1}
    assert [line["causes"] for line in logged()] == [None]


async def test_a_hyphen_logs_to_the_standard_output(auto, capfd):
    await call(auto(PLAIN, LOG="-"), "POST", "/score")
    Recorder._newest.close()  # `capfd` loses what is written while it reads.
    assert '"route":"/score"' in capfd.readouterr().out


async def test_a_proxys_wait_is_added(auto, logged):
    app = auto(PLAIN, REQUEST_START_HEADER="X-Request-Start")
    await call(app, "POST", "/score", headers={"x-request-start": f"t={time.time() - 5:.3f}"})
    assert logged()[0]["proxy_queue_seconds"] > 4


def test_a_misspelled_variable_is_named(auto, caplog):
    auto(PLAIN, STEP="main:score", LOG_FILE="other.jsonl", SERVICE_HOST="127.0.0.1")
    assert caplog.messages == [
        "STEPWATCH_STEP is ignored. Did you mean STEPWATCH_STEPS?",
        "STEPWATCH_LOG_FILE is ignored. Did you mean STEPWATCH_LOG?",
    ]


async def test_a_token_guards_a_recorder_of_the_apps_own(auto):
    app = auto(PLAIN + "import stepwatch\nstepwatch.configure()", METRICS_TOKEN="secret")
    assert (await call(app, "GET", "/metrics")).status == 401


def test_a_token_that_cannot_guard_an_instrumented_app_is_named(auto, caplog):
    auto(PLAIN + "import stepwatch\napp = stepwatch.instrument(app)", METRICS_TOKEN="secret")
    assert "STEPWATCH_METRICS_TOKEN is ignored" in caplog.text


async def test_a_model_in_the_url_is_kept(auto, logged):
    route = "@app.post('/v1/models/{name}:predict')\nasync def predict(): pass"
    await call(auto(PLAIN + route), "POST", "/v1/models/bert:predict")
    assert [line["labels"]["model_name"] for line in logged()] == ["bert"]


async def test_torchserves_mode_is_honoured(auto, monkeypatch):
    monkeypatch.setenv("TS_METRICS_MODE", "prometheus")
    monkeypatch.setenv("TS_DISABLE_SYSTEM_METRICS", "true")
    app = auto(PLAIN)
    await call(app, "POST", "/score")
    found = await scrape(app)
    assert found.total("Requests2XX") == found.total(REQUESTS) == 1


@pytest.mark.parametrize("name", ["main", "main.py", "./main.py:api", "main:make()", " main:make "])
async def test_ways_to_name_an_app(auto, name):
    assert (await call(auto(PLAIN, APP=name), "POST", "/score")).body == b"1"


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"APP": ""}, "set STEPWATCH_APP"),
        ({"APP": "mian:app"}, "there is no module mian. Did you mean main"),
        ({"APP": "zzqq:app"}, "Run this in the directory that holds it"),
        ({"APP": "main.app"}, "Did you mean main:app?"),
        ({"APP": "main:server"}, "main has no server. Did you mean main:app or main:api?"),
        ({"APP": "main:port"}, "not an ASGI app: its type is int. Did you mean main:app"),
        ({"APP": "main:score"}, "not an ASGI app"),
        ({"APP": "main:FastAPI.get"}, "not an ASGI app"),
        ({"APP": "main:app()"}, "a factory is a function that takes no arguments"),
        ({"APP": "/srv/main.py:app"}, "does not start with a module's name"),
        ({"LOG": "missing/run.jsonl"}, "cannot write the log missing/run.jsonl: No such file"),
        ({"DIAGNOSE": "maybe"}, "STEPWATCH_DIAGNOSE is 'maybe'"),
        ({"METRICS_PATH": "metrics"}, "metrics_path"),
    ],
)
def test_a_mistake_is_one_line(refusal, variables, message):
    assert message in refusal(PLAIN, **variables)


def test_a_wsgi_app_is_told_apart(refusal):
    assert "A WSGI app" in refusal("def app(environ, start_response): pass")


def test_what_the_app_raises_is_not_taken_for_a_wrong_name(auto):
    with pytest.raises(ModuleNotFoundError, match="not_installed"):
        auto("import not_installed")


@pytest.mark.parametrize(
    "ending",
    [
        f"app = instrument(app, {OWN_OPTIONS})",
        f"app = GZipMiddleware(instrument(app, {OWN_OPTIONS}))",
        f"app.add_middleware(StepwatchMiddleware, {OWN_OPTIONS})",
        f"app = lambda: instrument(api, {OWN_OPTIONS})",
    ],
    ids=["instrument", "inside middleware", "add_middleware", "factory"],
)
async def test_an_instrumented_app_keeps_its_options(auto, logged, ending):
    imports = """
from starlette.middleware.gzip import GZipMiddleware
from stepwatch import StepwatchMiddleware, instrument
"""
    app = auto(PLAIN + imports + ending, MODEL_NAME="ignored")
    reply = await call(app, "POST", "/score")
    assert (len(reply.header("x-trace")), reply.header("x-request-id")) == (1, [])
    assert counts(await scrape(app)) == {"/score": 1}
    [line] = logged()
    assert line["causes"] is not None
    assert logged(name="own.jsonl") == [line]
    assert get_recorder(app)._options.schema.model_name == "own"


async def test_a_log_that_the_app_has_too_gets_each_line_once(auto, logged):
    app = auto(PLAIN + "import stepwatch\napp = stepwatch.instrument(app, log_file='run.jsonl')")
    await call(app, "POST", "/score")
    assert len(logged()) == 1


async def test_an_app_with_a_recorder_keeps_its_metrics_and_its_blocks(auto, logged):
    ending = """
from stepwatch import configure, request

rows = configure(model_name="own").counter("rows")

@app.post("/block")
async def block():
    with request("mine"):
        rows.inc(5)
"""
    app = auto(PLAIN + ending)
    await call(app, "POST", "/score")
    await call(app, "POST", "/block")
    found = await scrape(app)
    assert counts(found, "model_name") == {"own": 2}
    assert (found.total("rows_total"), found.total("stepwatch_requests_in_flight")) == (5, 0)
    assert [line["request_id"] == "mine" for line in logged()] == [False, True]


async def test_a_mounted_app_goes_on_counting_its_own_requests(auto, logged):
    ending = f"""
from stepwatch import instrument

inner = instrument(FastAPI(), {OWN_OPTIONS})
inner.post("/predict")(score)
app.mount("/inner", inner)
"""
    app = auto(PLAIN + ending)
    await call(app, "POST", "/score")
    reply = await call(app, "POST", "/inner/predict")
    assert (len(reply.header("x-trace")), reply.header("x-request-id")) == (1, [])
    assert counts(await scrape(app)) == {"/score": 1}
    assert counts(Scrape((await call(app, "GET", "/inner/metrics")).body)) == {"/inner/predict": 1}
    lines = logged(get_recorder(sys.modules["main"].inner))
    assert sorted(line["route"] for line in lines) == ["/inner/predict", "/score"]


@pytest.mark.parametrize("added_late", [False, True])
async def test_the_apps_own_metrics_route_stays(auto, added_late):
    route = "app.get('/metrics')(lambda: 'theirs')"
    app = auto(PLAIN + ("" if added_late else route))
    if added_late:
        exec(route, vars(sys.modules["main"]))
    await call(app, "POST", "/score")
    assert json.loads((await call(app, "GET", "/metrics")).body) == "theirs"
    assert counts(Scrape((await call(app, "GET", "/stepwatch/metrics")).body)) == {"/score": 1}


@pytest.mark.parametrize("path", ["/metrics", "/admin/metrics"])
async def test_a_recorder_that_the_app_guards_is_not_served_beside_the_guard(auto, path):
    app = auto(PLAIN + f"import stepwatch\napp.mount({path!r}, stepwatch.configure().metrics_app)")
    for ours in {"/metrics", "/stepwatch/metrics"} - {path}:
        assert (await call(app, "GET", ours)).status == 404


@pytest.fixture
def revenue(tmp_path, monkeypatch):
    """A counter in the global registry, and another in the files of its multiprocess mode."""
    counter = Counter("revenue", "Private.")
    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path))
    value = MultiProcessValue()("counter", "profit", "profit_total", (), (), "Private.")
    value.inc(1)
    value._file.close()
    yield
    REGISTRY.unregister(counter)


@pytest.mark.parametrize("variables", [{}, {"METRICS_TOKEN": "t"}])
async def test_the_spare_page_holds_our_metrics_only(auto, revenue, variables):
    app = auto(PLAIN + "app.get('/metrics')(lambda: 'log in')", **variables)
    reply = await call(app, "GET", "/stepwatch/metrics", headers={"authorization": "Bearer t"})
    assert {name.partition("_")[0] for name, _, _ in Scrape(reply.body).samples} == {"stepwatch"}


@pytest.mark.parametrize(
    ("variables", "shown"),
    [({}, False), ({"METRICS_TOKEN": "t"}, True), ({"METRICS_PATH": "/metrics"}, True)],
)
async def test_the_apps_registry_is_shown_only_when_asked_for(auto, revenue, variables, shown):
    app = auto(PLAIN, **variables)
    page = (await call(app, "GET", "/metrics", headers={"authorization": "Bearer t"})).body
    assert (b"revenue_total" in page, b"profit_total" in page) == (shown, shown)
    assert b"process_start_time_seconds" in page


@pytest.mark.server
def test_gunicorns_workers_add_up(tmp_path):
    (tmp_path / "main.py").write_text(PLAIN)
    command = "-m gunicorn -k uvicorn_worker.UvicornWorker -w 2 --preload -b 127.0.0.1:{port}"
    env = {"STEPWATCH_APP": "main:app", "STEPWATCH_STEPS": "main:score", "HOME": str(tmp_path)}
    with serve(*command.split(), "stepwatch.auto:app", cwd=tmp_path, env=env) as server:
        assert all(server.client.post("/score").headers["x-request-id"] for _ in range(20))
        steps = "stepwatch_step_duration_seconds_count"
        eventually(lambda: server.scrape().by(steps, "step") == {"score": 20})
        assert counts(server.scrape()) == {"/score": 20}
