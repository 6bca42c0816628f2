"""Which model a request has, and how the number of series stays bounded."""

import enum
import json
import re
import threading
from functools import partial

import anyio
import pytest
from fastapi import FastAPI
from starlette.applications import Starlette
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.routing import Route

from stepwatch import (
    DimensionSchema,
    configure,
    instrument,
    request,
    set_labels,
    set_model,
    step,
    timed_step,
)
from stepwatch.exporters import PrometheusExporter
from support import Scrape, answer, call, scrape

pytestmark = pytest.mark.anyio

REQUESTS = "ts_inference_requests_total"
UNKNOWN = ("unknown", "default")


async def app(scope, receive, send):
    """Reads the body, and answers with the status that the client asks for."""
    body, more = b"", True
    while more:
        message = await receive()
        body, more = body + message["body"], message["more_body"]
    await answer(send, int(dict(scope["headers"]).get(b"status", 200)), body)


def models(seen):
    return [(record.model_name, record.model_version) for record in seen.requests]


@pytest.mark.parametrize(
    ("path", "model"),
    [
        ("/v1/models/a:predict", ("a", "default")),
        ("/any/prefix/v1/models/a.b:explain", ("a.b", "default")),
        ("/v2/models/a/infer", ("a", "default")),
        ("/v2/models/a/versions/3/generate_stream", ("a", "3")),
        ("/predictions/a/1.0/anything", ("a", "1.0")),
        ("/explanations/a", ("a", "default")),
        ("/models/a/invoke", ("a", "default")),
        ("/invocations?model_name=a", ("a", "default")),
        ("/invocations", UNKNOWN),
        ("/openai/v1/chat/completions", UNKNOWN),
        (f"/predictions/{'a' * 201}", UNKNOWN),
        ("/predictions/a\nb", UNKNOWN),
        ("/a/predict", ("", "")),
        ("/v2/repository/models/a/load", ("", "")),
    ],
)
async def test_the_model_in_a_url(path, model, seen):
    await call(instrument(app, exporters=[seen]), "POST", path)
    assert models(seen) == [model]


async def test_model_routes_replace_the_known_ones(seen):
    routes = [
        "/score/{model_name}/v{model_version}",
        "/rank",
        re.compile(r"^/x/(?P<model_name>\w+)"),
    ]
    watched = instrument(app, exporters=[seen], schema=DimensionSchema(model_routes=routes))
    for path in ("/api/score/a/v2", "/rank", "/x/b", "/predictions/c"):
        await call(watched, "PUT", path)
    assert models(seen) == [("a", "2"), UNKNOWN, ("b", "default"), ("", "")]


async def test_a_clients_model_is_admitted_by_its_first_2xx(seen):
    watched = instrument(app, exporters=[seen], schema=DimensionSchema(models=["d", ("e", 2)]))
    for target, status in [
        *[("a/1", 500), ("a/1", 200), ("a/1", 500), ("a/junk", 404), ("a", 500)],
        *[("d", 500), ("d/junk", 404), ("e/2", 500)],
    ]:
        await call(watched, "POST", f"/predictions/{target}", headers={"status": str(status)})
    assert models(seen) == [
        *[UNKNOWN, ("a", "1"), ("a", "1"), ("a", "unknown"), ("a", "default")],
        *[("d", "default"), ("d", "unknown"), ("e", "2")],
    ]


async def test_made_up_models_leave_room_for_a_real_one():
    watched = instrument(app)
    for n in range(5000):
        await call(watched, "POST", f"/v1/models/fake{n}:predict", headers={"status": "404"})
    await call(watched, "POST", "/v1/models/real:predict")
    page = await scrape(watched)
    counts = page.by("stepwatch_request_duration_seconds_count", "model_name")
    assert counts == {"unknown": 5000, "real": 1}
    assert page.by(REQUESTS, "model_name") == {"real": 1}


async def test_a_cors_preflight_admits_no_model(seen):
    watched = instrument(CORSMiddleware(app, ["*"], ["*"]), exporters=[seen])
    headers = {"origin": "http://a", "access-control-request-method": "POST"}
    assert (await call(watched, "OPTIONS", "/v1/models/x:predict", headers=headers)).status == 200
    await call(watched, "POST", "/v1/models/x:predict", headers={"status": "500"})
    assert models(seen) == [("", ""), UNKNOWN]
    assert not seen.requests[0].inference


async def test_the_order_of_sources(seen):
    async def stepping(scope, receive, send):
        with step("own", model_name="step"), step("inner"):
            if scope["query_string"]:
                set_model("set", 2)
        await answer(send)

    bare = instrument(stepping, exporters=[seen])
    named = instrument(stepping, exporters=[seen], model_name="schema")
    await call(named, "POST", "/predictions/client/9?set")
    await call(named, "POST", "/predictions/client/9")
    await call(bare, "POST", "/predictions/client/9")
    await call(bare, "GET", "/elsewhere")
    expected = [("set", "2"), ("schema", "default"), ("client", "9"), ("step", "default")]
    assert models(seen) == expected
    steps = [[each.model_name for each in record.steps] for record in seen.requests]
    assert steps == [["step", name] for name, _ in expected]


async def test_concurrent_sync_handlers_label_their_own_requests(seen):
    api, both = FastAPI(), threading.Barrier(2, timeout=30)

    @api.post("/score")
    def score(name: str):
        with step("preprocess"):
            both.wait()
        set_model(name)
        set_labels(tenant=name.upper())
        both.wait()

    schema = DimensionSchema(hostname="h", constant={"region": "eu"}, per_request=["tenant"])
    watched = instrument(api, exporters=[seen], schema=schema)

    async def post(name):
        await call(watched, "POST", f"/score?name={name}", headers={"x-request-id": name})

    async with anyio.create_task_group() as group:
        group.start_soon(post, "a")
        group.start_soon(post, "b")
    assert len(seen.requests) == 2
    for record in seen.requests:
        name = record.request_id
        assert (
            record.labels
            == record.steps[0].labels
            == {
                "model_name": name,
                "model_version": "default",
                "hostname": "h",
                "region": "eu",
                "tenant": name.upper(),
            }
        )


def test_past_the_limit_totals_stay_exact_and_declared_models_have_room():
    exporter = PrometheusExporter()
    schema = DimensionSchema(per_request=["tenant"], models=["big"], max_label_sets=2)
    configure(exporters=[exporter], schema=schema)
    for name, tenant in [("a", "1"), ("b", "1"), ("c", "1"), ("d", "1"), ("big", ""), ("big", "9")]:
        with request(model_name=name):
            set_labels(tenant=tenant, undeclared="x")
    page = Scrape(exporter.render())
    assert page.by(REQUESTS, "model_name") == {"a": 1, "b": 1, "_other": 2, "big": 2}
    tenants = page.by("stepwatch_request_duration_seconds_count", "tenant", model_name="big")
    assert tenants == {"": 1, "_other": 1}
    dropped = page.by("stepwatch_dropped_total", "reason")
    assert (dropped["label_set_folded"], dropped["undeclared_label"]) == (3, 6)


@pytest.mark.large
async def test_steps_error_types_and_routes_have_limits():
    async def varied(request):
        name = request.url.path
        with pytest.raises(KeyError), step(name):
            raise type(name, (KeyError,), {})
        return Response()

    watched = instrument(Starlette(routes=[Route(f"/{n}", partial(varied)) for n in range(600)]))
    for n in range(600):
        await call(watched, path=f"/{n}")
    page = await scrape(watched)
    for name, label, most in [
        ("stepwatch_step_duration_seconds_count", "step", 200),
        ("stepwatch_step_errors_total", "error_type", 50),
        ("stepwatch_request_duration_seconds_count", "route", 500),
    ]:
        counts = page.by(name, label)
        assert (len(counts), counts["_other"]) == (most + 1, 600 - most)


def test_label_values_stay_text():
    from prometheus_client.parser import text_string_to_metric_families

    exporter, odd = PrometheusExporter(), 'a"} 1\nforged{x="\\%s\0é'
    configure(exporters=[exporter])
    with request(model_name=odd + "\ud800"):
        timed_step(odd)(len)([])
    families = {
        each.name: each for each in text_string_to_metric_families(exporter.render().decode())
    }
    labels = families["stepwatch_step_duration_seconds"].samples[0].labels
    assert (labels["model_name"], labels["step"]) == (odd + "?", odd)
    assert "forged" not in families


LONG = [{"role": "user", "content": 'say "model": "no", ' * 5000}]


@pytest.mark.parametrize(
    ("body", "name"),
    [
        ({"model": "org/llama-3", "prompt": "hi"}, "org/llama-3"),
        ({"model": "first", "messages": LONG}, "first"),
        ({"messages": LONG, "model": "last", "stream": True}, "last"),
        ({"messages": LONG, "model": "middle", "tools": LONG}, "middle"),
        (
            {"a": {"model": "no"}, "model": "top", "messages": LONG, "z": {"b": 1, "model": "no"}},
            "top",
        ),
        ({"a": {"model": "no"}, "messages": LONG, "z": [{"b": 1, "model": "no"}]}, "unknown"),
        ({"model": 'quo"te', "messages": LONG}, 'quo"te'),
        ({"model": 7}, "unknown"),
        ({"model": "\ud800"}, "unknown"),
        (["model", "no"], "unknown"),
        (b'\xef\xbb\xbf {\r\n"model" : "bom"}\r\n', "bom"),
        (b'{"model": "cut", "prompt": "', "unknown"),
        (b'{"model": "cut", "prompt": "' + b"x" * 50_000, "unknown"),
        (b"\x1f\x8b\x08\x00compressed", "unknown"),
        (b"[" * 100_000, "unknown"),
        (b'{"model": "big", "prompt": "' + b"x" * 2**23 + b'"}', "big"),
        (b'{"image": "' + b"x" * 2**24 + b'", "model": "after"}', "after"),
    ],
    ids=lambda value: str(value)[:20],
)
async def test_the_model_in_a_body(body, name, seen):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    chunks = [data[:5], data[5:]]
    reply = await call(instrument(app, exporters=[seen]), "POST", "/v1/completions", body=chunks)
    assert reply.body == data
    assert models(seen) == [(name, "default")]


async def test_a_model_in_a_body_is_not_trusted(seen):
    watched = instrument(app, exporters=[seen])
    await call(watched, "POST", "/v1/embeddings", body=b'{"model": "x"}', headers={"status": "404"})
    assert models(seen) == [UNKNOWN]


async def test_a_get_of_a_jobs_result_admits_no_model(seen):
    async def poll(scope, receive, send):
        with step("lookup"):
            await answer(send)

    watched = instrument(poll, exporters=[seen])
    for method, name in [("GET", "job-1"), ("POST", "bert"), ("GET", "bert")]:
        await call(watched, method, f"/predictions/{name}")
    assert [name for name, _ in models(seen)] == ["unknown", "bert", "bert"]


def test_an_enums_value_is_its_label(seen):
    Name = enum.Enum("Name", {"BERT": "bert"}, type=str)
    configure(exporters=[seen], schema=DimensionSchema(per_request=["tier"]))
    with request():
        set_model(Name.BERT)
        set_labels(tier=Name.BERT)
    assert (seen.requests[0].model_name, seen.requests[0].labels["tier"]) == ("bert", "bert")
