"""What diagnosis knows of other libraries, as data. tests/diagnosis checks it against each of them.

A function is named by its top-level package and its qualified name.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

from .._core.records import Activity


def _smallest_limit(*limits: int | None) -> int | None:
    return min(filter(None, limits), default=None)


class Acquire(NamedTuple):
    """A function in which code waits for a slot of a lock, a semaphore or a connection pool.

    Attributes:
        waits_in: If the function also waits for other things, the names of the functions that it
            calls directly to wait for a slot.
        size_from: The function on the stack that has the resource in a variable, if it is another.
        size_paths: A variable of that function and its attributes, for each argument of `size`.
            They must be plain attributes, and no properties. If a semaphore has none of them, its
            holders are counted.
    """

    kind: Literal["lock", "semaphore", "connection_pool"]
    waits_in: tuple[str, ...] = ()
    size_from: str | None = None
    size_paths: tuple[str, ...] = ()
    size: Callable[..., int | None] = _smallest_limit


def _sqlalchemy_size(pool_size: int | None, max_overflow: int | None) -> int | None:
    return pool_size + max_overflow if pool_size and max_overflow is not None else None


ACQUIRES = {
    ("asyncio", "Lock.acquire"): Acquire("lock"),
    ("asyncio", "Semaphore.acquire"): Acquire("semaphore", size_paths=("self._bound_value",)),
    ("threading", "Semaphore.acquire"): Acquire("semaphore", size_paths=("self._initial_value",)),
    ("anyio", "Lock.acquire"): Acquire("lock"),
    ("anyio", "Semaphore.acquire"): Acquire("semaphore"),
    ("anyio", "CapacityLimiter.acquire_on_behalf_of"): Acquire(
        "semaphore", size_paths=("self._total_tokens",)
    ),
    ("httpcore", "AsyncPoolRequest.wait_for_connection"): Acquire(
        "connection_pool",
        size_from="AsyncConnectionPool.handle_async_request",
        size_paths=("self._max_connections",),
    ),
    ("httpcore", "PoolRequest.wait_for_connection"): Acquire(
        "connection_pool",
        size_from="ConnectionPool.handle_request",
        size_paths=("self._max_connections",),
    ),
    ("aiohttp", "BaseConnector._wait_for_available_connection"): Acquire(
        "connection_pool", size_paths=("self._limit_per_host", "self._limit")
    ),
    ("urllib3", "HTTPConnectionPool._get_conn"): Acquire(
        "connection_pool", waits_in=("get",), size_paths=("self.pool.maxsize",)
    ),
    ("sqlalchemy", "QueuePool._do_get"): Acquire(
        "connection_pool",
        waits_in=("get",),
        size_paths=("self._pool.maxsize", "self._max_overflow"),
        size=_sqlalchemy_size,
    ),
    ("asyncpg", "Pool._acquire.<locals>._acquire_impl"): Acquire(
        "connection_pool", waits_in=("get",), size_paths=("self._maxsize",)
    ),
    ("redis", "BlockingConnectionPool.get_connection"): Acquire(
        "connection_pool", waits_in=("get", "wait_for"), size_paths=("self.max_connections",)
    ),
}

THREADS_WAIT_IN = "threading", "Condition.wait"
"""The innermost function of a thread that waits in any of those, and is not passing through."""

HAND_OVERS = {
    ("queue", "Queue.get"),
    ("asyncio", "Queue.get"),
    ("threading", "Event.wait"),
    ("asyncio", "Event.wait"),
    ("threading", "Thread.join"),
    ("concurrent", "Future.result"),
}
"""Methods that wait until other code in this process has done something with their `self`."""

THREAD_CALLS = {
    ("asyncio", "to_thread"),
    ("anyio", "AsyncIOBackend.run_sync_in_worker_thread"),
    ("anyio", "run_sync_in_worker_thread"),
    ("asgiref", "SyncToAsync.__call__"),
}
"""Coroutines that give a job to a thread, and await nothing but its result."""

DEPENDENCY_IN_THREAD = "contextmanager_in_threadpool"
"""FastAPI's coroutine. It ends each dependency under a new limiter of one, which limits nothing."""

PLUMBING = {
    *("starlette", "fastapi", "litestar", "quart", "django", "asgiref", "anyio"),
    *("uvicorn", "hypercorn", "granian", "gunicorn", "uvicorn_worker", "h11", "h2", "uvloop"),
}
"""Frameworks and servers. They carry a request to the app's code, and its reply back."""

WORK: dict[tuple[str, str], Activity] = {
    ("gzip", "GzipFile.write"): "compression",
    ("gzip", "GzipFile.close"): "compression",
    ("gzip", "compress"): "compression",
    ("starlette", "GZipResponder"): "compression",
    ("fastapi", "jsonable_encoder"): "encoding",
    ("fastapi", "serialize_response"): "encoding",
    ("starlette", "JSONResponse.render"): "encoding",
    ("litestar", "encode_json"): "encoding",
    ("starlette", "Request.json"): "parsing",
    ("starlette", "MultiPartParser"): "parsing",
    ("starlette", "FormParser"): "parsing",
    ("fastapi", "request_body_to_args"): "parsing",
    ("litestar", "decode_json"): "parsing",
    ("ssl", "create_default_context"): "setup",
    ("httpx", "Client.__init__"): "setup",
    ("httpx", "AsyncClient.__init__"): "setup",
    ("botocore", "Session.create_client"): "setup",
    ("sqlalchemy", "create_engine"): "setup",
    ("joblib", "load"): "setup",
    ("torch", "load"): "setup",
    ("spacy", "load"): "setup",
    ("onnxruntime", "InferenceSession.__init__"): "setup",
    ("sentence_transformers", "SentenceTransformer.__init__"): "setup",
    ("transformers", "pipeline"): "setup",
    ("transformers", "PreTrainedModel.from_pretrained"): "setup",
    ("transformers", "AutoTokenizer.from_pretrained"): "setup",
}
"""Functions, or whole classes, whose time has a plain name, whatever library they call."""

RECEIVES_BODY = "starlette", "Request.stream"
"""The parsers call this to wait for the client, and that time is not parsing."""

OVERHEAD: dict[tuple[str, str], Activity] = {
    ("starlette", "BaseHTTPMiddleware"): "http_middleware",
    ("starlette", "_CachedRequest"): "http_middleware",
    ("starlette", "_StreamingResponse"): "http_middleware",
    ("starlette", "iterate_in_threadpool"): "thread_hops",
    ("starlette", "_next"): "thread_hops",
    ("starlette", "StreamingResponse.stream_response"): "chunks",
}
"""The same for functions that call the app's code, so only time in plumbing counts as theirs."""
