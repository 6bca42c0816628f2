"""The thread that owns a handler. It loads it, and then calls it with one batch at a time."""

import asyncio
import inspect
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from starlette.responses import Response

from .. import batch, instrument_handler, timed_step
from .._core.warnings import warn
from .._runtime import Thread, start_thread
from ._archive import import_handler
from ._bodies import decode, encode, header_text, read_stream_message
from ._context import Context
from ._exporter import TorchServeExporter
from ._ids import logged_id
from ._jobs import Job, JobQueue
from ._protections import hide_variables
from ._serving_options import ServingOptions
from ._types import PredictionException

_STEPS = ("preprocess", "inference", "postprocess", "explain_handle")
_STOP_SECONDS = 5


@dataclass
class _HandlerCall:
    """A call into the handler's code that has not returned yet."""

    jobs: list[Job]  # Empty while the handler loads.
    timeout_seconds: int
    last_progress: float  # When it began, or last sent a chunk of a stream.
    was_reported: bool = False


class Worker:
    """Runs all of a handler's code on one thread.

    Handlers keep a call's state on `self`, and torch keeps the device and the gradient mode for
    each thread. So neither concurrent calls nor a pool of threads would do.

    TorchServe kills a worker that is past its timeout. A thread cannot be killed, so here the
    worker is unhealthy and serves nobody for as long as that call lasts.

    The public methods are for the event loop.
    """

    def __init__(
        self, handler: Any, context: Context, exporter: TorchServeExporter, options: ServingOptions
    ) -> None:
        self._handler, self._context = handler, context
        self._exporter, self._options = exporter, options
        delay_seconds = options.max_batch_delay_ms / 1000
        self._queue = JobQueue(options.batch_size, delay_seconds)
        self._thread: Thread | None = None
        self._call: _HandlerCall | None = None
        self._loaded: Future[None] = Future()  # Done once `initialize` has returned or raised.

    def start(self) -> None:
        """Start the thread, unless it runs."""
        if not (self._thread and self._thread.is_alive()):
            self._queue.set_closed(False)
            hide_variables(self._options.hidden_variables)
            self._loaded = Future()
            self._loaded.set_running_or_notify_cancel()
            self._call = _HandlerCall([], self._options.startup_timeout_seconds, time.monotonic())
            self._thread = start_thread("handler", self._run)

    async def wait_until_loaded(self) -> None:
        """Raise if the handler fails to load, or takes too long to."""
        seconds = self._options.startup_timeout_seconds
        try:
            await asyncio.wait_for(asyncio.wrap_future(self._loaded), seconds)
        except TimeoutError:
            raise RuntimeError(
                f"The handler did not load within {seconds} s. If it needs longer, raise "
                "startup_timeout_seconds, or startupTimeout in the model's YAML."
            ) from None

    def is_healthy(self) -> bool:
        """Tell whether the handler has loaded, and is not past its timeout."""
        return self._seconds_left() > 0 and self._loaded.done() and not self._loaded.exception()

    def submit(self, job: Job) -> None:
        """Queue a job, or refuse it if the queue is full."""
        self.start()  # A server may send no lifespan events.
        # The batch that is filling takes up no room in the queue.
        filling = 0 if self._call else self._options.batch_size
        if not self._queue.put(job, self._options.job_queue_size + filling):
            name, size = self._context.model_name, self._options.job_queue_size
            job.refuse(f'The queue of model "{name}" is full, at {size}.')

    def withdraw(self, job: Job) -> None:
        """See that a job is not run, unless its batch has begun."""
        self._queue.withdraw(job)

    async def fail_if_hung(self, job: Job) -> None:
        """Wait until a call of the handler is overdue, and then send the job an error."""
        while (seconds := self._seconds_left()) > 0:
            await asyncio.sleep(seconds)
        if self._queue.withdraw(job):
            job.refuse("The handler is not responding.")
        else:
            job.fail(500, "The handler did not respond in time.")

    async def stop(self) -> None:
        """End the thread after the queued jobs. A handler that hangs is left behind."""
        self._queue.set_closed(True)
        if self._thread and self._seconds_left() > 0:
            await asyncio.to_thread(self._thread.join, _STOP_SECONDS)

    def _seconds_left(self) -> float:
        """Return the time until a call could next be overdue. Report one that is, once."""
        if (call := self._call) is None:
            return self._options.response_timeout_seconds
        seconds = call.last_progress + call.timeout_seconds - time.monotonic()
        if seconds <= 0 and not call.was_reported:
            call.was_reported = True
            purpose = f"answer {_named(call.jobs)}" if call.jobs else "load"
            warn(
                f"The model {self._context.model_name!r} did not {purpose} within "
                f"{call.timeout_seconds} s. Until that call returns, requests are refused and "
                "/ping says Unhealthy. Restart the server, or raise the timeout."
            )
        # Loading may have the longer timeout. If it ends now, a batch could be overdue sooner.
        return min(seconds, self._options.response_timeout_seconds)

    def _run(self) -> None:
        try:
            with self._reporting_thread_time():
                self._handle = self._load()
        except BaseException as error:
            self._call = None
            warn(f"The model {self._context.model_name!r} failed to load.", error)
            self._loaded.set_exception(RuntimeError(f"The handler failed to load: {error!r}"))
        else:
            self._call = None
            self._loaded.set_result(None)
        while jobs := self._queue.take_batch():
            if admitted := [job for job in jobs if self._admit(job)]:
                self._serve(admitted)

    def _admit(self, job: Job) -> bool:
        """Tell whether a job is to be run, and answer it if not."""
        if self._loaded.exception():
            job.fail(503, "The model failed to load.")
        elif time.monotonic() - job.queued_at > self._options.max_queue_seconds:
            job.refuse("The request waited for longer than clientTimeoutInMills.")
        return not job.failed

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
                instrument_handler(handler, steps)  # After `initialize`, whose warm-up is no step.
        if inspect.iscoroutinefunction(handle):
            raise TypeError("handler: make `handle` a plain def. It is not awaited.")
        version = context.manifest["model"].get("modelVersion", "1.0")
        # Dashboards know this name: 9000 is the port of TorchServe's first worker.
        name = f"W-9000-{context.model_name}_{version}"
        self._handler_seconds = time.perf_counter() - began
        self._exporter.report_worker_load_time(name, self._handler_seconds)
        # A handler with none of the usual steps is timed as one step.
        return handle if steps else timed_step("handle")(lambda *arguments: handle(*arguments))

    def _serve(self, jobs: list[Job]) -> None:
        """Run a batch, and answer each of its jobs."""
        self._call = call = _HandlerCall(
            jobs, self._options.response_timeout_seconds, time.monotonic()
        )
        try:
            with self._reporting_thread_time(), batch(job.ticket for job in jobs):
                replies = self._predict(jobs, call)
        except BaseException as error:  # Even `sys.exit()` must not leave the queue unserved.
            self._call = None
            warn(f"The model {self._context.model_name!r} failed for {_named(jobs)}.", error)
            _fail(jobs, error)
        else:
            self._call = None  # Before the replies, since a client may send its next at once.
            for job, reply in zip(jobs, replies, strict=True):
                job.send(reply)

    @contextmanager
    def _reporting_thread_time(self) -> Iterator[None]:
        """Emit `WorkerThreadTime`. The block stores the handler's share in `_handler_seconds`."""
        began, self._handler_seconds = time.perf_counter(), 0.0
        try:
            yield
        finally:
            own_seconds = time.perf_counter() - began - self._handler_seconds
            self._exporter.report_worker_thread_time(own_seconds)

    def _predict(self, jobs: list[Job], call: _HandlerCall) -> list[Response]:
        context = self._context

        def send_chunks(message: bytes) -> None:
            call.last_progress = time.monotonic()
            status, text, chunks = read_stream_message(message)
            if status != 200:  # As in TorchServe, the whole batch fails, and the handler goes on.
                _fail(jobs, PredictionException(text, status))
                return
            for job in jobs:
                if job.id in chunks:
                    job.send(self._reply(job, chunks[job.id]), more=True)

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
        return [self._reply(job, body) for job, body in zip(jobs, bodies, strict=True)]

    def _reply(self, job: Job, body: bytes) -> Response:
        """Return a reply with the status and the headers that the handler has set."""
        if len(body) > self._options.max_response_bytes:
            raise PredictionException("The response is larger than max_response_size.", 500)
        status = _checked_status(job.processor.get_response_status_code())
        given = job.processor.get_response_headers()
        headers = {header_text(name).lower(): header_text(text) for name, text in given.items()}
        headers.pop("content-length", None)  # Starlette writes the true one.
        return Response(b"" if status in (204, 304) else body, status, headers)


def _gpu_id(config: dict[str, Any]) -> int | None:
    """Return the first GPU that the model's YAML allows, if the handler's torch has any."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_available() and str(config.get("deviceType")).lower() != "cpu":
        return int((config.get("deviceIds") or [0])[0])
    return None


def _named(jobs: list[Job]) -> str:
    return f"the requests {', '.join(logged_id(job.id) for job in jobs)}"


def _fail(jobs: list[Job], error: BaseException) -> None:
    status, message = _status_and_message(error)
    for job in jobs:
        job.fail(status, message)


def _status_and_message(error: Any) -> tuple[int, str]:
    """Return what TorchServe tells the clients of a batch whose handler raised."""
    # A handler may raise the class of that name from the `ts` package.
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
