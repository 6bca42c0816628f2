"""The thread that owns a handler. It loads it, and then calls it with one batch at a time."""

import asyncio
import contextvars
import inspect
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import Any

from starlette.responses import Response

from .. import batch, enqueue, instrument_handler, timed_step
from .._core.ids import new_uuid
from .._core.warnings import warn
from ._archive import import_handler
from ._bodies import Field, decode, encode, error_reply, stream_chunks
from ._context import Context, RequestProcessor
from ._exporter import TorchServeExporter
from ._ids import current_handler_ids, logged_id
from ._serving_options import ServingOptions
from ._types import PredictionException

_STEPS = ("preprocess", "inference", "postprocess", "explain_handle")
_STOP_SECONDS = 5


class Job:
    """One request on its way through the worker. Making it starts the request's queue time.

    Attributes:
        id: The request's id as the handler knows it.
        replies: What the worker sends back, each with whether more follows, as in a stream.
        failed: Whether the handler raised, so that the reply is an error of the server's.
    """

    def __init__(self, fields: dict[str, Field], headers: dict[str, str]) -> None:
        self.fields = fields
        types = {name: {"content-type": field.content_type} for name, field in fields.items()}
        self.processor = RequestProcessor({**types, **headers})
        [self.id] = current_handler_ids() or [new_uuid()]  # An excluded path has no request.
        self.ticket = enqueue()
        self.replies: asyncio.Queue[tuple[Response, bool]] = asyncio.Queue()
        self.failed = False
        self._loop = asyncio.get_running_loop()

    def send(self, reply: Response, more: bool = False) -> None:
        """Pass a reply from the worker's thread to the request's task."""
        with suppress(RuntimeError):  # The server has stopped, and its loop is closed.
            self._loop.call_soon_threadsafe(self.replies.put_nowait, (reply, more))

    def fail(self, status: int, message: str) -> None:
        """Send an error as the reply."""
        self.failed = True
        self.send(error_reply(status, "InternalServerException", message))

    def reply(self, body: bytes) -> Response:
        """Return a reply with the status and the headers that the handler has set."""
        status = _checked_status(self.processor.get_response_status_code())
        headers = {k.lower(): v for k, v in self.processor.get_response_headers().items()}
        headers.pop("content-length", None)  # Starlette writes the true one.
        return Response(b"" if status in (204, 304) else body, status, headers)


class Worker:
    """Runs all of a handler's code on one thread.

    Handlers keep a call's state on `self`, and torch keeps the device and the gradient mode for
    each thread. So neither concurrent calls nor a pool of threads would do.

    Attributes:
        loaded: Done once `initialize` has returned or raised.
    """

    def __init__(
        self, handler: Any, context: Context, exporter: TorchServeExporter, options: ServingOptions
    ) -> None:
        self._handler, self._context = handler, context
        self._exporter, self._options = exporter, options
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()  # None ends the thread.
        self._thread: threading.Thread | None = None
        self.loaded: Future[None] = Future()

    def start(self) -> None:
        """Start the thread, unless it runs. Call it on the event loop, like the next two."""
        if self._thread is None:
            self.loaded = Future()
            self.loaded.set_running_or_notify_cancel()
            run = contextvars.Context().run  # The thread must not inherit a request.
            self._thread = threading.Thread(None, run, "handler", [self._run], daemon=True)
            self._thread.start()

    def submit(self, job: Job) -> bool:
        """Queue a job, and tell whether there was room for it."""
        self.start()  # A server may send no lifespan events.
        if self._jobs.qsize() >= self._options.job_queue_size:
            job.ticket.close()
            return False
        self._jobs.put(job)
        return True

    async def stop(self) -> None:
        """End the thread after the queued jobs. A handler that is stuck is left behind."""
        if thread := self._thread:
            self._jobs.put(None)
            await asyncio.to_thread(thread.join, _STOP_SECONDS)
            self._thread = thread if thread.is_alive() else None

    def _run(self) -> None:
        try:
            with self._reporting_thread_time():
                self._handle = self._load()
        except BaseException as error:
            warn(f"The model {self._context.model_name!r} failed to load.", error)
            self.loaded.set_exception(RuntimeError(f"The handler failed to load: {error!r}"))
            for job in iter(self._jobs.get, None):
                job.fail(503, "The model failed to load.")
        else:
            self.loaded.set_result(None)
            while jobs := self._next_batch():
                self._serve(jobs)

    def _load(self) -> Callable[..., Any]:
        """Import and initialize the handler, and return what to call for each batch."""
        began, handler, context = time.perf_counter(), self._handler, self._context
        if isinstance(handler, str):
            handler = import_handler(handler, context.system_properties["model_dir"])
        if inspect.isclass(handler):
            handler = handler()
        context.system_properties["gpu_id"] = _gpu_id(context.model_yaml_config)
        handle: Callable[..., Any] = getattr(handler, "handle", handler)
        steps = []
        if handle is handler or inspect.ismodule(handler):
            handle(None, context)  # This is how TorchServe initializes a function.
        else:
            if hasattr(handler, "initialize"):
                handler.initialize(context)
            if steps := [name for name in _STEPS if callable(getattr(handler, name, None))]:
                instrument_handler(handler, steps)  # Only now, so that a warm-up is not counted.
        if inspect.iscoroutinefunction(handle):
            raise TypeError("handler: make `handle` a plain def. It is not awaited.")
        version = context.manifest["model"].get("modelVersion", "1.0")
        # Dashboards know this name: 9000 is the port of TorchServe's first worker.
        name = f"W-9000-{context.model_name}_{version}"
        self._handler_seconds = time.perf_counter() - began
        self._exporter.report_worker_load_time(name, self._handler_seconds)
        return handle if steps else timed_step("handle")(lambda *arguments: handle(*arguments))

    def _next_batch(self) -> list[Job]:
        """Wait for a job, and then for more, until the batch is full or the delay has passed."""
        if (first := self._jobs.get()) is None:
            return []
        jobs, deadline = [first], time.monotonic() + self._options.max_batch_delay_ms / 1000
        with suppress(queue.Empty):
            while len(jobs) < self._options.batch_size:
                if (job := self._jobs.get(timeout=max(deadline - time.monotonic(), 0))) is None:
                    self._jobs.put(None)  # For the next call to find.
                    break
                jobs.append(job)
        return jobs

    def _serve(self, jobs: list[Job]) -> None:
        try:
            with self._reporting_thread_time(), batch(job.ticket for job in jobs):
                replies = self._predict(jobs)
        except BaseException as error:  # Even `sys.exit()` must not leave the queue unserved.
            ids = ", ".join(logged_id(job.id) for job in jobs)
            warn(f"The model {self._context.model_name!r} failed for the requests {ids}.", error)
            status, message = _status_and_message(error)
            for job in jobs:
                job.fail(status, message)
        else:
            for job, reply in zip(jobs, replies, strict=True):
                job.send(reply)

    @contextmanager
    def _reporting_thread_time(self) -> Iterator[None]:
        """Report the block's time, less the `_handler_seconds` that it sets."""
        began, self._handler_seconds = time.perf_counter(), 0.0
        try:
            yield
        finally:
            own_seconds = time.perf_counter() - began - self._handler_seconds
            self._exporter.report_worker_thread_time(own_seconds)

    def _predict(self, jobs: list[Job]) -> list[Response]:
        context, jobs_by_id = self._context, {job.id: job for job in jobs}

        def send_chunks(message: bytes) -> None:
            for request_id, chunk in stream_chunks(message).items():
                job = jobs_by_id[request_id]
                job.send(job.reply(chunk), more=True)

        context.request_ids = dict(enumerate(job.id for job in jobs))
        context.request_processor = [job.processor for job in jobs]
        context.cl_socket = SimpleNamespace(sendall=send_chunks)
        read = decode if self._options.decodes_input else lambda field: field.value
        data = [{name: read(field) for name, field in job.fields.items()} for job in jobs]

        began = time.perf_counter()
        try:
            results = self._handle(data, context)
        finally:
            self._handler_seconds = time.perf_counter() - began
        if not isinstance(results, list):
            raise PredictionException("Invalid model predict output", 503)
        if len(results) != len(jobs):
            raise PredictionException("number of batch response mismatched", 503)
        context.metrics.add_time("PredictionTime", round(self._handler_seconds * 1000, 2))
        try:
            bodies = [encode(result) for result in results]
        except TypeError as error:
            raise PredictionException("Unsupported model output data type.", 503) from error
        return [job.reply(body) for job, body in zip(jobs, bodies, strict=True)]


def _gpu_id(config: dict[str, Any]) -> int | None:
    """Return the first GPU that the model's YAML allows, if the handler's torch has any."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_available() and str(config.get("deviceType")).lower() != "cpu":
        return int((config.get("deviceIds") or [0])[0])
    return None


def _status_and_message(error: Any) -> tuple[int, str]:
    """Return what TorchServe tells the clients of a batch whose handler raised."""
    theirs = getattr(sys.modules.get("ts.utils.util"), "PredictionException", PredictionException)
    with suppress(Exception):  # An exception's own attributes and text may be broken too.
        if isinstance(error, PredictionException | theirs):
            status = _checked_status(error.error_code)
            return 507 if status == 413 else status, str(error.message)
        if isinstance(error, MemoryError) or "CUDA" in str(error):
            return 507, "Out of resources"
    return 503, "Prediction failed"


def _checked_status(status: int) -> int:
    if not 200 <= status <= 599:
        raise ValueError(f"The handler set the status {status}. Use one from 200 to 599.")
    return int(status)
