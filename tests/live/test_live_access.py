"""Who gets lines of code and request ids."""

import gzip

import httpx
import pytest

from stepwatch import configure, instrument, request
from support import answer, call, free_port, require, serve

pytestmark = pytest.mark.anyio

LOCAL = {"host": "localhost:8000", "keep-alive": "timeout=1"}


async def predict(scope, receive, send):
    await answer(send)


async def ask(headers, token=None, diagnose=True, **scope):
    """Return what a scrape offers, and the reply to the question."""
    with configure(model_name="m", diagnose=diagnose, metrics_token=token) as recorder:
        app = instrument(predict, recorder=recorder, metrics_path=None)
        await call(app, "POST", "/predict", headers={"x-request-id": "private-id"})
        scrape = await call(recorder.metrics_app, headers=headers, **scope)
        reply = await call(recorder.metrics_app, path="/?live=60", headers=headers, **scope)
    assert b"private-id" not in scrape.body
    return scrape.header("stepwatch-live"), reply


@pytest.mark.parametrize(
    ("host", "client"),
    [("localhost:80", "127.0.0.1"), ("[::1]:80", "::1"), ("0.0.0.0", "::ffff:127.0.0.1")],
)
async def test_a_direct_client_on_loopback_is_answered(host, client):
    offer, reply = await ask({**LOCAL, "host": host}, client=(client, 1))
    assert offer == ["available"]
    assert b"private-id" in gzip.decompress(reply.body)


@pytest.mark.parametrize(
    ("headers", "scope"),
    [
        (LOCAL, {"client": ("10.0.0.5", 1)}),
        (LOCAL, {"client": None}),
        (LOCAL, {"client": ("", 0)}),
        (LOCAL, {"http_version": "1.0"}),
        ({**LOCAL, "x-forwarded-for": "127.0.0.1"}, {}),
        ({**LOCAL, "X-Forwarded-Proto": "https"}, {}),
        ({**LOCAL, "via": "1.1 proxy"}, {}),
        ({"host": "localhost:8000"}, {}),
        ({**LOCAL, "host": "model.example"}, {}),
        ({**LOCAL, "host": "[::1"}, {}),
        ({"keep-alive": "timeout=1"}, {}),
    ],
)
async def test_any_other_client_needs_the_token(headers, scope):
    offer, reply = await ask(headers, **scope)
    assert (offer, reply.status) == (["token"], 403)
    offer, reply = await ask({**headers, "authorization": "Bearer secret"}, "secret", **scope)
    assert (offer, reply.status) == (["available"], 200)


async def test_a_token_is_needed_on_loopback_too_once_there_is_one():
    assert (await ask(LOCAL, "secret"))[1].status == 401


async def test_without_diagnosis_there_is_nothing_to_give():
    offer, reply = await ask(LOCAL, diagnose=False)
    assert (offer, reply.status) == (["diagnosis"], 404)


def test_the_listener_follows_the_same_rule(report):
    address = f"127.0.0.1:{free_port()}"
    url = f"http://{address}/metrics"
    with configure(diagnose=True, metrics_address=address), httpx.Client(trust_env=False) as client:
        with request(id="wanted", model_name="m"):
            pass
        assert len(report.json(url, "--request", "wanted")["requests"]) == 1
        assert report.model(url, "--since", "1m")["source"] == "recent requests"
        assert client.get(f"{url}?live=60").status_code == 403
        assert client.get(f"{url}?live=soon", headers=LOCAL).status_code == 400


@pytest.mark.server
def test_a_proxy_that_adds_no_header_gets_only_the_scrape(report, tmp_path, monkeypatch):
    """This is a bare `proxy_pass` since nginx 1.29.7. It comes from loopback, and asks for that."""
    monkeypatch.setenv("no_proxy", "*")
    address = f"127.0.0.1:{free_port()}"
    folders = " ".join(f"{n}_temp_path .;" for n in "client_body proxy fastcgi uwsgi scgi".split())
    (tmp_path / "nginx.template").write_text(f"""
        daemon off; master_process off; pid nginx.pid; events {{}}
        http {{
          access_log off; {folders}
          server {{
            listen 127.0.0.1:PORT;
            location / {{ proxy_pass http://{address}; proxy_http_version 1.1; }}
          }}
        }}""")
    nginx = f"exec {require('nginx')} -p . -c nginx.conf -e stderr"
    command = "sed s/PORT/{port}/ nginx.template > nginx.conf && " + nginx
    with configure(diagnose=True, metrics_address=address), request(id="open-1", model_name="m"):
        with serve("-c", command, program="sh", cwd=tmp_path) as proxy:
            assert proxy.client.get("/metrics?live=60", headers=LOCAL).status_code == 403
            text = report.text(f"{proxy.url}/metrics")
        assert "open-1" in report.text(f"http://{address}/metrics")
    assert "open-1" not in text
    assert "give the server a metrics_token" in text
