"""`handler_app`: TorchServe's inference API for one handler, as an instrumented Starlette app.

With `_jobs.py` and `_worker.py`, it is an example for a server of your own. It measures only
through public names: `instrument`, `set_model`, `enqueue`, `batch` and `instrument_handler`.
"""

import asyncio
import os
import sys
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from .. import instrument, set_model
from ._bodies import FORM_TYPES, Field, error_reply, json_reply, media_type, parse_form, parse_query
from ._context import Context
from ._cors import DefaultHeaders, cors_headers
from ._exporter import TorchServeExporter
from ._ids import logged_id
from ._inputs import require
from ._jobs import Job
from ._serving_options import ServingOptions, resolve_serving_options
from ._worker import Worker

# Waits for a reason to give up on a job, and then sends it a reply.
_Watcher = Callable[[Job], Coroutine[None, None, None]]
# Each watcher costs a task. A request that is answered sooner than this needs none.
_WATCH_AFTER_SECONDS = 0.01


def handler_app(
    handler: object,
    model_name: str,
    *,
    model_dir: str | os.PathLike[str] | None = None,
    exporter: TorchServeExporter | None = None,
    batch_size: int | None = None,
    max_batch_delay_ms: int | None = None,
    job_queue_size: int | None = None,
    max_request_bytes: int | None = None,
    response_timeout_seconds: int | None = None,
    startup_timeout_seconds: int | None = None,
    **options: Any,
) -> Starlette:
    """Return an instrumented ASGI app that serves one TorchServe handler, on asyncio.

    It has `/predictions/<model>[/<version>]`, the same under `/explanations`, `/invocations`,
    `/models/<model>/invoke`, `/<model>[/<version>]/predict` and `/ping`. The handler is initialized
    at start-up, and then called with one batch at a time on its own thread.
    A limit that is left out comes from the model's YAML, or else from the exporter's
    config.properties, or else is TorchServe's default.

    Args:
        handler: An object or class with `handle`, a function `handle(data, context)`, or a name as
            in a manifest, such as `"handler.py"`. None takes the manifest's.
        model_name: The model's name in URLs and metrics.
        model_dir: An unpacked model archive. It goes on the import path.
        exporter: By default `TorchServeExporter.from_properties()`, or that of `recorder`.
        batch_size: The most requests in one call of the handler. 1 by default.
        max_batch_delay_ms: How long a batch waits to fill. 100 by default.
        job_queue_size: The most requests that wait. Further ones get a 503. 100 by default.
        max_request_bytes: A larger body gets a 413. 6,553,500 by default.
        response_timeout_seconds: How long a batch may go without a result or a chunk. Its
            requests then get a 500, and `/ping` says Unhealthy until it returns. 120 by default.
        startup_timeout_seconds: How long the handler may take to load. 120 by default.
        **options: Those of `instrument`. Any `exporters` are added to `exporter`.
    """
    require("python_multipart")
    exporter = _choose_exporter(exporter, options)
    context = exporter.context(model_name, model_dir=model_dir)
    handler = context.manifest["model"].get("handler") if handler is None else handler
    if not (isinstance(handler, str) or callable(handler) or hasattr(handler, "handle")):
        raise TypeError(
            f"handler is {handler!r}. Pass an object with a `handle` method, a function or a "
            "file's name, or a model_dir whose manifest names one."
        )
    serving = resolve_serving_options(
        context,
        exporter._settings,
        batch_size=batch_size,
        max_batch_delay_ms=max_batch_delay_ms,
        job_queue_size=job_queue_size,
        max_request_bytes=max_request_bytes,
        response_timeout_seconds=response_timeout_seconds,
        startup_timeout_seconds=startup_timeout_seconds,
    )
    context.system_properties["batch_size"] = serving.batch_size
    if model_dir is not None:
        sys.path.insert(0, context.system_properties["model_dir"])

    api = _InferenceApi(Worker(handler, context, exporter, serving), context, serving)
    endpoints = {
        "/predictions/{model}": api.predict,
        "/predictions/{model}/{version:path}": api.predict,
        "/explanations/{model}": api.explain,
        "/explanations/{model}/{version:path}": api.explain,
        "/ping": api.ping,
        "/invocations": api.invoke,
        "/models/{model}/invoke": api.invoke,
        "/{model}/predict": api.invoke,
        "/{model}/{version}/predict": api.invoke,
    }
    methods = ["GET", "POST", "PUT", "OPTIONS"]
    app = Starlette(
        routes=[Route(path, endpoint, methods=methods) for path, endpoint in endpoints.items()],
        lifespan=api.lifespan,
        exception_handlers={404: _no_such_route},
    )
    if headers := cors_headers(exporter._settings):
        app.add_middleware(DefaultHeaders, headers=headers)
    return instrument(app, **options)


def _choose_exporter(
    exporter: TorchServeExporter | None, options: dict[str, Any]
) -> TorchServeExporter:
    """Return the app's exporter, and see that the options for `instrument` include it."""
    recorder = options.get("recorder")
    listed = list(recorder.exporters if recorder else options.get("exporters") or ())
    exporter = exporter or next((e for e in listed if isinstance(e, TorchServeExporter)), None)
    if recorder is None:
        exporter = exporter or TorchServeExporter.from_properties()
        options["exporters"] = listed if exporter in listed else [exporter, *listed]
    elif exporter is None or exporter not in listed:
        raise ValueError("With recorder=, give the TorchServeExporter to configure(exporters=).")
    return exporter


class _InferenceApi:
    """The routes. They run on the event loop, and leave all of the handler's work to the worker."""

    def __init__(self, worker: Worker, context: Context, options: ServingOptions) -> None:
        self._worker, self._options = worker, options
        self._name = context.model_name
        self._version = str(context.manifest["model"].get("modelVersion", "1.0"))

    @asynccontextmanager
    async def lifespan(self, app: Starlette) -> AsyncIterator[None]:
        self._worker.start()
        try:
            await self._worker.wait_until_loaded()
            yield
        finally:
            await self._worker.stop()

    async def ping(self, request: Request) -> Response:
        self._worker.start()
        if self._worker.is_healthy():
            return json_reply(200, status="Healthy")
        return json_reply(500, status="Unhealthy")

    async def explain(self, request: Request) -> Response:
        return await self.predict(request, explain=True)

    async def predict(self, request: Request, explain: bool = False) -> Response:
        version, _, url_path = request.path_params.get("version", "").partition("/")
        headers = {"explain": str(explain), "url_path": url_path.rstrip("/")}
        return await self._infer(request, request.path_params["model"], version or None, headers)

    async def invoke(self, request: Request) -> Response:
        """Serve SageMaker's routes and the legacy ones. Only these give a handler the query."""
        in_path = request.path_params
        name = in_path.get("model") or request.query_params.get("model_name") or self._name
        query = request.scope["query_string"]
        return await self._infer(request, name, in_path.get("version"), {}, query)

    async def _infer(
        self,
        request: Request,
        name: str,
        version: str | None,
        added_headers: dict[str, str],
        query: bytes = b"",
    ) -> Response:
        if name != self._name:
            return error_reply(404, "ModelNotFoundException", f"Model not found: {name}")
        if version not in (None, self._version):
            message = f"Model version: {version} does not exist for model: {name}"
            return error_reply(404, "ModelVersionNotFoundException", message)
        if request.method == "OPTIONS":  # A browser asks this before a cross-origin request.
            return json_reply(200)
        set_model(name, version)

        headers = dict(request.headers.items())
        try:
            fields = await self._read_fields(request, headers.get("content-type", ""), query)
        except ClientDisconnect:
            return _reply_to_nobody()
        except ValueError as error:
            return error_reply(400, "BadRequestException", f"The form cannot be read. {error}")
        if fields is None:
            return Response(status_code=413)

        job = Job(fields, headers | added_headers)
        self._worker.submit(job)
        try:
            first, more = await _next_reply(
                job, self._worker.fail_if_hung, partial(_end_if_left, request)
            )
        finally:
            self._worker.withdraw(job)  # It is still queued if the client or the server gave up.
        if logged_id(job.id) != job.id:
            first.headers["x-handler-request-id"] = job.id
        if not more:
            return first
        del first.headers["content-length"]
        return StreamingResponse(self._stream(first, job), first.status_code, first.headers)

    async def _stream(self, first: Response, job: Job) -> AsyncIterator[bytes]:
        """Yield the chunks that a handler sends while it runs, and then its result."""
        chunk, more = first, True
        while more:
            yield bytes(chunk.body)
            chunk, more = await _next_reply(job, self._worker.fail_if_hung)
        if job.failed:  # The status has been sent, so only a broken connection can tell the client.
            raise RuntimeError("The handler failed in the middle of a stream.")
        yield bytes(chunk.body)

    async def _read_fields(
        self, request: Request, content_type: str, query: bytes
    ) -> dict[str, Field] | None:
        """Return the fields of the query and of a form, or None if the body is too large.

        A body that is no form is the field `body`.
        """
        fields, body = parse_query(query), bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > self._options.max_request_bytes:
                return None
        if (kind := media_type(content_type)).lower() in FORM_TYPES:
            return fields | await asyncio.to_thread(parse_form, content_type, bytes(body))
        return fields | {"body": Field(kind, body)}


async def _next_reply(job: Job, *watchers: _Watcher) -> tuple[Response, bool]:
    """Return a job's next reply, and whether more follows. The reply may be a watcher's."""
    tasks: list[asyncio.Task[None]] = []
    timer = asyncio.get_running_loop().call_later(
        _WATCH_AFTER_SECONDS, lambda: tasks.extend(asyncio.create_task(w(job)) for w in watchers)
    )
    try:
        return await job.next_reply()
    finally:
        timer.cancel()
        for task in tasks:
            task.cancel()


async def _end_if_left(request: Request, job: Job) -> None:
    """Give a job its reply when its client leaves. The request's body has been read."""
    while (await request.receive())["type"] != "http.disconnect":
        pass
    job.send(_reply_to_nobody())


def _reply_to_nobody() -> Response:
    """Return a reply for a client that has left. The request is recorded as cancelled."""
    return Response(status_code=499)


async def _no_such_route(request: Request, error: Exception) -> Response:
    message = "There is no such route. Use /predictions/<model>, /explanations/<model> or /ping."
    return error_reply(404, "ResourceNotFoundException", message)
