"""An app with one fault planted in it, which the variable FAULT names. `diagnosis.py` serves it."""

import asyncio
import gc
import hashlib
import io
import os
import queue
import random
import re
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import anyio
from fastapi import FastAPI
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import Response, StreamingResponse
from starlette.middleware.gzip import GZipMiddleware

from stepwatch import batch, enqueue, instrument, queued, step, timed_step

FAULT = os.environ.get("FAULT", "")
api = FastAPI(lifespan=lambda app: lifespan())
at_start_up = {}


def on_start_up(fault):
    """Run a coroutine function as a background task, if this is the planted fault."""
    return lambda function: at_start_up.setdefault(fault, function)


@asynccontextmanager
async def lifespan():
    task = asyncio.create_task(at_start_up[FAULT]()) if FAULT in at_start_up else None
    yield
    if task:
        task.cancel()


def compute(seconds):
    """Keep a core, and the GIL, for this much CPU time."""
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        sum(range(500))


def forward(seconds):
    time.sleep(seconds)


async def lookup(seconds):
    await asyncio.sleep(seconds)


@timed_step
def predict(seconds):
    compute(seconds)


@api.get("/health")
async def health():
    pass


@api.post("/blocking")
async def blocking():
    predict(0.03)


@api.post("/short_blocking")
async def short_blocking():
    predict(0.003)


@api.post("/no_steps")
async def no_steps():
    forward(0.03)


@api.post("/fetch_then_block")
async def fetch_then_block():
    with step("fetch"):
        await asyncio.sleep(0.001)
    with step("predict"):
        time.sleep(0.02)


@api.post("/quick")
async def quick():
    with step("lookup"):
        await lookup(0.005)


@api.post("/real_model")
async def real_model():
    encode(["Which step of which model is slow, for which request, and why?"] * 16)


@timed_step
def encode(texts):
    import torch

    with torch.inference_mode():
        return api.state.model(**api.state.tokenizer(texts, return_tensors="pt"))


@on_start_up("real_model")
async def load_model():
    import torch
    from transformers import AutoModel, AutoTokenizer

    torch.set_num_threads(1)
    name = "sentence-transformers/all-MiniLM-L6-v2"
    api.state.tokenizer = AutoTokenizer.from_pretrained(name)
    api.state.model = AutoModel.from_pretrained(name)


BACKTRACKING = re.compile(r"(a+)+b")


@timed_step
def validate(text):
    return BACKTRACKING.match(text)


@api.post("/c_call")
async def c_call():
    validate("a" * 20)


@api.post("/stream")
async def stream():
    @timed_step
    async def generate():
        for _ in range(10):
            await asyncio.sleep(0)
            forward(0.005)
            yield "token\n"

    return StreamingResponse(generate())


@api.post("/children")
async def children():
    with step("gather"):
        await asyncio.gather(lookup(0.1), asyncio.sleep(0.002))


@on_start_up("background_task")
async def refresh_cache():
    while True:
        await asyncio.sleep(0.02)
        time.sleep(0.1)


@on_start_up("anyio_pool")
async def shrink_the_pool():
    anyio.to_thread.current_default_thread_limiter().total_tokens = 2


@api.post("/anyio_pool")
async def anyio_pool():
    await run_in_threadpool(timed_step("predict")(forward), 0.03)


@on_start_up("executor")
async def shrink_the_executor():
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(2))


@api.post("/executor")
async def executor():
    with step("predict"):
        await asyncio.get_running_loop().run_in_executor(None, forward, 0.03)


ROWS = [{"label": n, "scores": [0.1] * 10} for n in range(1500)]


@api.post("/large_reply")
async def large_reply():
    with step("predict"):
        return ROWS


gpu = asyncio.Semaphore(1)


@api.post("/queue")
async def wait_for_the_gpu():
    async with queued(gpu):
        await lookup(0.02)


jobs = asyncio.Queue()


@on_start_up("batch")
async def run_batches():
    while True:
        waiting = [await jobs.get()]
        await asyncio.sleep(0.005)
        waiting += [jobs.get_nowait() for _ in range(jobs.qsize())]
        with batch(ticket for ticket, _ in waiting), step("predict"):
            await asyncio.to_thread(forward, 0.08)
        for _, result in waiting:
            result.set_result(None)


@api.post("/batch")
async def submit():
    result = asyncio.get_running_loop().create_future()
    jobs.put_nowait((enqueue(), result))
    await result


@on_start_up("gc")
async def fill_the_heap():
    gc.disable()
    api.state.heap = [[] for _ in range(int(os.environ.get("OBJECTS", 3_000_000)))]
    gc.enable()


@api.post("/gc")
async def collect():
    gc.collect()
    predict(0.002)


def hog():
    while True:
        sum(range(500))


@on_start_up("gil")
async def start_the_hog():
    for _ in range(2):
        threading.Thread(target=hog, daemon=True).start()


@api.post("/in_thread")
def in_thread():
    predict(0.02)


@api.post("/short_in_thread")
def short_in_thread():
    predict(0.003)


@on_start_up("forest")
async def grow_a_forest():
    from sklearn.ensemble import RandomForestClassifier

    api.state.forest = RandomForestClassifier(200).fit([[0], [1]], [0, 1])


@api.post("/forest")
def ask_the_forest():
    api.state.forest.predict([[0]])  # It releases the GIL very often, and very briefly.


@api.post("/many_short_calls")
@timed_step("predict")
def many_short_calls():
    for _ in range(10):  # As in a model's layers, each call gives up the GIL and must win it back.
        hashlib.sha256(bytes(200_000))


@api.post("/sync_io")
@timed_step("predict")
def sync_io():
    forward(0.04)


@on_start_up("torch_threads")
async def use_too_many_threads():
    import torch

    api.state.matrix = torch.rand(256, 256)


@api.post("/torch_threads")
@timed_step("predict")
def multiply():
    import torch

    torch.set_num_threads(16 * os.cpu_count())
    for _ in range(40):
        api.state.matrix @ api.state.matrix


@api.post("/slow_call")
async def slow_call():
    with step("fetch"):
        await lookup(0.1)


@on_start_up("slow_socket")
async def serve_slow_replies():
    def answer(listener):
        while True:
            threading.Thread(target=reply_late, args=[listener.accept()[0]], daemon=True).start()

    def reply_late(connection):
        with connection:
            time.sleep(0.3)
            connection.sendall(b"\n")

    import socket

    listener = socket.create_server(("127.0.0.1", 0))
    api.state.port = listener.getsockname()[1]
    threading.Thread(target=answer, args=[listener], daemon=True).start()
    while True:  # The loop is held half of the time, which costs the slow calls little.
        await asyncio.sleep(0.02)
        forward(0.02)


@api.post("/slow_socket")
@timed_step("fetch")
async def read_from_the_database():
    reader, writer = await asyncio.open_connection("127.0.0.1", api.state.port)
    await reader.readline()
    writer.close()


two_at_a_time, one_at_a_time = asyncio.Semaphore(2), threading.Lock()


@api.post("/semaphore")
async def behind_a_semaphore():
    async with two_at_a_time:
        await lookup(0.02)


@api.post("/lock")
def behind_a_lock():
    with one_at_a_time:
        forward(0.02)


@on_start_up("upstream")
async def make_a_client():
    import httpx

    limits = httpx.Limits(max_connections=int(os.environ["CONNECTIONS"]))
    api.state.client = httpx.AsyncClient(limits=limits, trust_env=False)


@api.post("/upstream")
async def call_upstream():
    await api.state.client.get(os.environ["UPSTREAM"])


@api.post("/c_function")
async def derive_a_key():
    await anyio.to_thread.run_sync(hashlib.pbkdf2_hmac, "sha256", b"key", b"salt", 50_000)


@api.post("/library_function")
async def hand_over():
    await asyncio.to_thread(statistics.variance, range(30_000))


@api.post("/own_thread")
async def stream_from_a_thread():
    def produce():
        for token in ("a", "b", "c", None):
            forward(0.03)
            tokens.put(token)

    tokens = queue.Queue()
    threading.Thread(target=produce).start()
    return StreamingResponse(iter(tokens.get, None))


@on_start_up("undeclared_batch")
async def run_undeclared_batches():
    while True:
        results = [await jobs.get()]
        await asyncio.to_thread(forward, 0.02)
        results.pop().set_result(None)


@api.post("/undeclared_batch")
async def submit_undeclared():
    jobs.put_nowait(result := asyncio.get_running_loop().create_future())
    await result


@api.post("/long_jobs")
async def start_long_jobs():
    loop = asyncio.get_running_loop()
    await asyncio.gather(*(loop.run_in_executor(None, forward, 0.1) for _ in range(4)))


@api.post("/short_job")
async def short_job():
    await asyncio.to_thread(int)


@api.post("/empty")
async def empty():
    pass


@api.post("/mask")
async def mask():
    return Response(MASK)


@api.post("/by_line")
async def by_line():
    return StreamingResponse(io.BytesIO(b"a line\n" * 300))


@api.post("/large_body")
async def large_body(rows: list[dict[str, float]]):
    pass


async def pass_through(request, call_next):
    return await call_next(request)


MASK = bytes(random.Random(0).choices(b"0123,", k=40_000))
for _ in range(int(os.environ.get("HTTP_MIDDLEWARE", 0))):
    api.middleware("http")(pass_through)
if FAULT == "gzip":
    api.add_middleware(GZipMiddleware)
if FAULT == "nagle":  # Under `--loop asyncio`, this is all that turns Nagle's algorithm off.
    asyncio.base_events._set_nodelay = lambda connection: None


app = instrument(
    api,
    model_name="m",
    log_file=os.environ.get("LOG_FILE"),
    request_start_header="x-request-start",
)
