"""The tables of libraries' functions whose time has a plain name, against the real libraries."""

import gzip
import io
import ssl
import sys
import threading
from collections import defaultdict
from contextlib import contextmanager

import anyio
import httpx
import joblib
import litestar.serialization
import pytest
import sqlalchemy
import starlette
from diagnosis.stage import ON_LINUX, hold
from fastapi import FastAPI, Request
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.responses import StreamingResponse

from stepwatch._diagnosis.frames import Locator
from stepwatch._diagnosis.libraries import OVERHEAD, WORK
from support import call

pytestmark = pytest.mark.anyio

# These are too large to install for one row each. Their rows were checked against their source.
NOT_INSTALLED = {"botocore", "onnxruntime", "sentence_transformers", "spacy", "transformers"}


@contextmanager
def activities():
    """Yield, by row, the activities that samples would find just as its function is entered."""
    found, locator, lock = defaultdict(set), Locator(), threading.Lock()

    def profile(frame, event, _):
        if event == "call":
            with lock:
                package, name = locator.function(frame.f_code).key
                for row in {(package, name), (package, name.partition(".")[0])} & {
                    *WORK,
                    *OVERHEAD,
                }:
                    stack = [(frame.f_code, frame.f_lineno)]
                    found[row].add(locator.locate(stack).activity)

    threading.setprofile(profile)
    sys.setprofile(profile)
    try:
        yield found
    finally:
        sys.setprofile(None)
        threading.setprofile(None)


async def serve_requests():
    app = FastAPI()
    app.add_middleware(GZipMiddleware, minimum_size=1)

    @app.middleware("http")
    async def pass_through(request, call_next):
        return await call_next(request)

    @app.post("/json")
    async def takes_json(numbers: list[int]):
        return {"numbers": numbers}

    @app.post("/form")
    async def takes_a_form(request: Request):
        return StreamingResponse(iter(await request.form()))

    part = b'--x\r\nContent-Disposition: form-data; name="a"\r\n\r\n1\r\n--x--\r\n'
    for path, content_type, body in [
        ("/json", "application/json", b"[1]"),
        ("/form", "application/x-www-form-urlencoded", b"a=1"),
        ("/form", "multipart/form-data; boundary=x", part),
    ]:
        headers = {"content-type": content_type, "accept-encoding": "gzip"}
        assert (await call(app, "POST", path, headers=headers, body=body)).status == 200


@pytest.mark.skipif(starlette.__version__.startswith("0."), reason="the rows have today's names")
async def test_ordinary_use_of_each_library_calls_the_functions_in_the_tables(tmp_path):
    joblib.dump([1], tmp_path / "model")
    with activities() as found:
        # anyio may reuse an earlier test's thread, and a later test may reuse this one.
        await anyio.to_thread.run_sync(sys.setprofile, sys.getprofile())
        await serve_requests()
        await anyio.to_thread.run_sync(sys.setprofile, None)
        gzip.compress(b"data")
        with gzip.open(io.BytesIO(), "wb") as file:
            file.write(b"data")
        litestar.serialization.decode_json(litestar.serialization.encode_json([1]))
        ssl.create_default_context()
        httpx.Client(verify=False).close()
        await httpx.AsyncClient(verify=False).aclose()
        sqlalchemy.create_engine("sqlite://")
        joblib.load(tmp_path / "model")
    rows = {**WORK, **OVERHEAD}
    assert found == {row: {rows[row]} for row in rows if row[0] not in {*NOT_INSTALLED, "torch"}}


def test_loading_with_torch_is_a_set_up():
    torch = pytest.importorskip("torch")
    torch.save([1], file := io.BytesIO())
    with activities() as found:
        torch.load(io.BytesIO(file.getvalue()))
    assert found == {("torch", "load"): {"setup"}}


@ON_LINUX
async def test_waiting_for_a_slow_upload_is_not_parsing(stage):
    async def endpoint(request: Request):
        await Request(request.scope, hold).json()

    stage.request(endpoint)
    await stage.shows({("awaiting", "endpoint"): 1})
    assert stage.blames_for("awaiting")[0].location.activity is None
