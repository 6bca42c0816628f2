"""What diagnosis costs: the CPU time that it adds to four kinds of app, and the sampler's own.

python benchmarks/diagnosis_cost.py [added|sampler]
"""

import asyncio
import multiprocessing
import statistics
import sys
import threading
import time
from collections import Counter

from starlette.applications import Starlette
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from measure import post, verdict
from stepwatch import instrument

CLIENTS, ROUNDS, STREAMS = 8, 60, 10_000
finalized = Counter()


def tokenize():
    return sum(len(str(number)) for number in range(30_000))


class Cycle:
    def __init__(self):
        self.itself = self

    def __del__(self):
        finalized[threading.current_thread().name.startswith("stepwatch")] += 1


def in_threads(request):
    tokenize()
    return Response()


async def on_the_loop(request):
    tokenize()
    return Response()


async def garbage(request):
    for _ in range(2000):
        Cycle()
    return Response()


async def empty(request):
    return Response()


async def stream(request):
    """As under a server, each stream has two tasks: one sends, and one waits for a disconnect."""

    async def events():
        yield "first"
        await asyncio.Event().wait()

    async def respond(scope, receive, send):
        await StreamingResponse(events())(scope, asyncio.Event().wait, send)

    return respond


# Each with the requests that a client sends in a round, and the most CPU time that may be added.
WORKLOADS = {
    "Python in threads": (in_threads, 12, 0.07),
    "Python on the loop": (on_the_loop, 12, 0.07),
    "Cyclic garbage": (garbage, 25, 0.10),
    "An empty request": (empty, 600, 0.20),
}


def app_of(endpoint, diagnose):
    routes = [Route("/predict", endpoint, methods=["POST"])]
    return instrument(Starlette(routes=routes), model_name="m", diagnose=diagnose)


def serve_rounds(pipe, endpoint, requests, diagnose):
    """Run a round whenever asked, and answer with the CPU seconds of all threads."""

    async def client():
        for _ in range(requests):
            await post(app, "/predict")
            await asyncio.sleep(0)

    async def rounds():
        while await asyncio.to_thread(pipe.recv):
            began = time.process_time()
            await asyncio.gather(*(client() for _ in range(CLIENTS)))
            pipe.send(time.process_time() - began)
        pipe.send(finalized[True] / (finalized.total() or 1))

    app = app_of(endpoint, diagnose)
    asyncio.run(rounds())


def added_cpu(title, endpoint, requests, target):
    """Each side has its own process. They take turns, so that the machine's drift affects both."""
    pipes = []
    for diagnose in (False, True):
        ours, theirs = multiprocessing.Pipe()
        arguments = theirs, endpoint, requests, diagnose
        multiprocessing.Process(target=serve_rounds, args=arguments, daemon=True).start()
        pipes.append(ours)

    def ask(message):
        return [pipe.send(message) or pipe.recv() for pipe in pipes]

    pairs = [ask(True) for _ in range(ROUNDS + 2)][2:]  # The first rounds warm up.
    our_finalizers = ask(False)[1]
    added = statistics.median(on / off for off, on in pairs) - 1
    met = verdict(f"{title}, CPU time added", added, target)
    if endpoint is garbage:
        met &= verdict("  The share of finalizers on our threads", our_finalizers, 0.01)
    return met


async def sampler_share(seconds):
    """Return the share of a core that the sampler takes in the next seconds."""
    [thread] = [each for each in threading.enumerate() if each.name == "stepwatch-sampler"]
    clock = time.pthread_getcpuclockid(thread.ident)
    before, began = time.clock_gettime(clock), time.monotonic()
    await asyncio.sleep(seconds)
    return (time.clock_gettime(clock) - before) / (time.monotonic() - began)


async def sampler_cost():
    app = app_of(stream, diagnose=True)
    streams = [asyncio.create_task(post(app, "/predict")) for _ in range(STREAMS)]
    await asyncio.sleep(10)
    crowded = await sampler_share(15)
    for each in streams:
        each.cancel()
    await asyncio.wait(streams)
    await asyncio.sleep(6)
    return [
        verdict(f"The sampler's share of a core, with {STREAMS:,} open streams", crowded, 0.03),
        verdict("While idle", await sampler_share(1), 0),
    ]


def main(part=None):
    met = []
    if part != "sampler":
        met += [added_cpu(title, *workload) for title, workload in WORKLOADS.items()]
    if part != "added":
        met += asyncio.run(sampler_cost())
    return all(met)


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
