"""Whom the endpoint on the app's port answers, and what of the app's registry it shows them."""

import json

import pytest
from fastapi import FastAPI
from prometheus_client import REGISTRY, CollectorRegistry, Counter, make_asgi_app
from starlette.responses import PlainTextResponse
from uvicorn.middleware.proxy_headers import ProxyHeadersMiddleware

from stepwatch import StepwatchMiddleware, configure, instrument
from stepwatch.exporters import PrometheusExporter
from support import ROOT, call, fetch, free_port, require, scrape, serve, uvicorn

pytestmark = pytest.mark.anyio

PUBLIC = "203.0.113.9", 50000
OURS = b"stepwatch_requests_in_flight"
FORMATS = [
    "text/plain",
    "text/plain;exponential=1",
    "text/plain;version=1.0.0;escaping=dots",
    "application/openmetrics-text;version=1.0.0",
    "application/vnd.google.protobuf;proto=io.prometheus.client.MetricFamily;encoding=delimited",
]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def revenue():
    yield (counter := Counter("revenue", "Private."))
    REGISTRY.unregister(counter)


async def log_in(scope, receive, send):
    await PlainTextResponse("log in", 401)(scope, receive, send)


def with_route(path):
    app = FastAPI()
    app.get(path)(lambda: PlainTextResponse("log in", 401))
    return app


@pytest.mark.parametrize(
    "host",
    """127.0.0.1 127.8.8.8 10.0.0.1 172.16.0.1 172.31.255.255 192.168.1.1 169.254.1.1 100.64.0.1
    100.127.255.255 ::1 fd00::1 FE80::1 fe80::1%eth0 ::ffff:10.0.0.1 ::ffff:7f00:1 testclient
    /run/app.sock""".split(),
)
async def test_an_internal_client_is_answered(host):
    assert OURS in (await call(instrument(log_in), path="/metrics", client=(host, 1))).body


@pytest.mark.parametrize("client", [None, ("", 0), (None, None), ["10.0.0.1", 1]])
async def test_the_forms_in_which_servers_give_a_client(client):
    assert OURS in (await call(instrument(log_in), path="/metrics", client=client)).body


@pytest.mark.parametrize(
    "host",
    """11.0.0.1 172.15.255.255 172.32.0.1 100.63.255.255 100.128.0.1 192.0.2.1 198.51.100.1
    203.0.113.1 198.18.0.1 240.0.0.1 0.0.0.0 :: 2001:db8::1 2001:db8::1%eth0 2001::1 2002:a00:1::
    64:ff9b::10.0.0.1 ::10.0.0.1 ::ffff:203.0.113.1 203.0.113.1:443 [2001:db8::1]""".split(),
)
async def test_any_other_client_gets_the_app(host):
    assert (await call(instrument(log_in), path="/metrics", client=(host, 1))).body == b"log in"


@pytest.mark.parametrize("name", ["forwarded", "x-forwarded-for", "X-Real-IP"])
@pytest.mark.parametrize("value", ["127.0.0.1", "unknown", ""])
async def test_a_proxied_request_gets_the_app_whatever_address_it_claims(name, value):
    app = ProxyHeadersMiddleware(instrument(log_in), trusted_hosts="*")
    for client in (PUBLIC, ("127.0.0.1", 1), None):
        reply = await call(app, path="/metrics", headers={name: value}, client=client)
        assert reply.body == b"log in"


@pytest.mark.parametrize("as_middleware", [False, True])
async def test_a_refused_request_is_like_any_other_and_is_logged_once(as_middleware, caplog):
    app = FastAPI()
    if as_middleware:
        app.add_middleware(StepwatchMiddleware)
    else:
        app = instrument(app)
    paths, headers = ("/nothing", "/metrics", "/metrics/"), {"x-request-id": "a"}
    other, *refused = [await call(app, path=path, headers=headers, client=PUBLIC) for path in paths]
    assert refused == [other, other]
    assert (await scrape(app)).by("stepwatch_request_duration_seconds_count", "status")["404"] == 3
    [message] = caplog.messages
    assert "set metrics_token" in message


async def test_the_ways_to_allow_other_clients():
    afar = {"client": PUBLIC, "headers": {"x-real-ip": PUBLIC[0], "authorization": "Bearer t"}}
    recorder, own_route = configure(), FastAPI()
    own_route.add_route("/metrics", recorder.metrics_app)
    for app in (
        instrument(log_in, metrics_token="t"),
        instrument(log_in, recorder=configure(metrics_token="t")),
        instrument(own_route, recorder=recorder, metrics_path=None),
    ):
        assert OURS in (await call(app, path="/metrics", **afar)).body
    moved = instrument(log_in, metrics_path="/stats")
    assert (await call(moved, path="/stats", **afar)).body == b"log in"

    with configure(metrics_address=(address := f"127.0.0.1:{free_port()}")):
        reply = fetch(f"http://{address}/metrics", headers=afar["headers"])
    assert OURS in reply.content


@pytest.mark.parametrize("accept", FORMATS)
async def test_a_registry_that_the_app_guards_is_in_no_format(accept, revenue, caplog):
    exporter = PrometheusExporter(exemplars=True, native_histograms=True)
    app = instrument(with_route("/metrics"), metrics_path="/stats", exporters=[exporter])
    for query in ("", "?name[]=revenue_total&name[]=stepwatch_requests_in_flight"):
        page = (await call(app, path="/stats" + query, headers={"accept": accept})).body
        assert b"stepwatch" in page
        assert [word for word in (b"revenue", b"python", b"resident") if word in page] == []
    [message] = caplog.messages
    assert "/stats leaves out prometheus-client's registry" in message


@pytest.mark.parametrize(
    ("path", "shown"),
    [
        ("/internal/metrics", False),
        ("/_Metrics/", False),
        ("/actuator/prometheus", False),
        ("/models/{name}/metrics", True),
        ("/metrics/accuracy", True),
        ("/prompt", True),
    ],
)
async def test_the_apps_page_may_be_at_another_path(path, shown, revenue):
    outer, around = FastAPI(), with_route(path)
    outer.mount("/api", with_route(path))
    around.mount("/inner", instrument(FastAPI()))
    for app, ours in [
        (instrument(with_route(path)), "/metrics"),
        (instrument(outer), "/metrics"),
        (around, "/inner/metrics"),
    ]:
        page = (await call(app, path=ours)).body
        assert (OURS in page, b"revenue" in page) == (True, shown)


@pytest.mark.server
@pytest.mark.parametrize(("pattern", "shown"), [("^admin/metrics/?$", False), ("^admin/$", True)])
def test_djangos_page_is_found(pattern, shown):
    apps = ROOT / "tests" / "framework_apps"
    with uvicorn("on_django:app", cwd=apps, env={"ONE_MORE_ROUTE": pattern}) as server:
        assert ("python_info" in server.scrape().text) == shown


async def test_a_mounted_page_counts_as_the_apps_own(revenue):
    app = instrument(FastAPI())
    app.mount("/admin/metrics", make_asgi_app())
    assert "revenue" not in (await scrape(app)).text


async def test_the_ways_to_include_the_registry_all_the_same(revenue):
    Counter("revenue", "Private.", registry=(own := CollectorRegistry()))
    for options in (
        {"metrics_token": "t"},
        {"metrics_path": "/metrics"},
        {"exporters": [PrometheusExporter(registry=own)]},
    ):
        app = instrument(with_route("/admin/metrics"), **options)
        reply = await call(app, path="/metrics", headers={"authorization": "Bearer t"})
        assert b"revenue_total" in reply.body


@pytest.mark.server
def test_behind_nginx(tmp_path):
    (tmp_path / "main.py").write_text("import fastapi\napp = fastapi.FastAPI()")
    locations = {
        "bare": "proxy_http_version 1.0;",  # The default, until nginx 1.29.7.
        "for": "proxy_http_version 1.1; proxy_set_header X-Forwarded-For $remote_addr;",
        "real": "proxy_http_version 1.1; proxy_set_header X-Real-IP $remote_addr;",
    }
    with uvicorn("stepwatch.auto:app", cwd=tmp_path, env={"STEPWATCH_APP": "main:app"}) as server:
        temporary = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
        (tmp_path / "nginx.template").write_text(
            "daemon off; master_process off; pid nginx.pid; events {} http { access_log off;"
            + "".join(f"{kind}_temp_path {kind};" for kind in temporary)
            + "server { listen 127.0.0.1:PORT;"
            + "".join(
                f"location /{name}/ {{ proxy_pass {server.url}/; {settings} }}"
                for name, settings in locations.items()
            )
            + "} }"
        )
        nginx = f"exec {require('nginx')} -p . -c nginx.conf -e stderr"
        command = "sed s/PORT/{port}/ nginx.template > nginx.conf && " + nginx
        with serve("-c", command, program="sh", cwd=tmp_path) as proxy:
            replies = [proxy.client.get(f"/{name}/metrics").text for name in locations]
        assert list(map(json.loads, replies)) == [{"detail": "Not Found"}] * 3
        assert OURS.decode() in server.scrape().text
