"""The app that the tests run under each server."""

import asyncio
import multiprocessing
import os
import threading

from starlette.applications import Starlette
from starlette.responses import PlainTextResponse, StreamingResponse
from starlette.routing import Route

from stepwatch import configure, instrument, queued, request, step, timed_step
from stepwatch.exporters import PrometheusExporter

slot = asyncio.Semaphore(1)


@timed_step
async def predict():
    return str(os.getpid())


async def infer(request):
    return PlainTextResponse(await predict())


async def pid(request):
    return PlainTextResponse(str(os.getpid()))


async def slow(request):
    with step("slow"):
        await asyncio.sleep(0.3)
    return PlainTextResponse(str(os.getpid()))


async def stream(request):
    """Sends its pid, and then a chunk now and then, to one client at a time."""

    @timed_step
    async def generate():
        yield f"{os.getpid()}\n"
        async with queued(slot):
            for _ in range(1200):
                await asyncio.sleep(0.05)
                yield "more\n"

    return StreamingResponse(generate())


def work_in_child(method):
    if method == "spawn":
        configure()
    with step(f"in_{method}"):
        pass


def children(request):
    for method in ("fork", "spawn"):
        child = multiprocessing.get_context(method).Process(target=work_in_child, args=(method,))
        child.start()
        child.join()
    return PlainTextResponse("done")


def work_in_master():
    with request(model_name="grpc"):
        pass


handlers = {"/v1/models/m:predict": infer}
handlers |= {f"/{each.__name__}": each for each in (pid, slow, stream, children)}
app = instrument(
    Starlette(routes=[Route(path, each, methods=["POST"]) for path, each in handlers.items()]),
    exporters=[PrometheusExporter(exemplars=True)] if os.environ.get("EXEMPLARS") else None,
    metrics_address=os.environ.get("ADDRESS"),
)

if os.environ.get("WARM_UP"):
    with step("warm_up"):
        pass

if __name__ == "__main__":
    import sys

    import uvicorn

    threading.Thread(target=work_in_master).start()
    multiprocessing.get_context("spawn").Process(target=work_in_child, args=["spawn"]).start()
    # uvicorn would replace a worker that takes 5 s to import this, and its warm-up would repeat.
    options = {"access_log": False, "timeout_worker_healthcheck": 90}
    uvicorn.run("worker_app:app", port=int(sys.argv[1]), workers=int(sys.argv[2]), **options)
