"""Interleaved rounds, in-process requests, and verdicts."""

import asyncio
import random
import statistics
import time

HEADERS = [
    (b"host", b"localhost:8000"),
    (b"user-agent", b"python-httpx/0.28"),
    (b"accept", b"*/*"),
    (b"accept-encoding", b"gzip, deflate"),
    (b"content-type", b"application/json"),
    (b"content-length", b"2"),
]


async def post(app, path):
    """Call an app as a server would, with a fresh scope."""
    statuses = []

    async def receive():
        return {"type": "http.request", "body": b"{}", "more_body": False}

    async def send(message):
        statuses.append(message.get("status"))

    scope = {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.3"},
        "http_version": "1.1",
        "method": "POST",
        "scheme": "http",
        "path": path,
        "raw_path": path.encode(),
        "root_path": "",
        "query_string": b"",
        "headers": list(HEADERS),
        "client": ("127.0.0.1", 50000),
        "server": ("127.0.0.1", 8000),
        "state": {},
    }
    await app(scope, receive, send)
    assert statuses[0] == 200, statuses


def interleaved(jobs, *, rounds=60, calls=500, clock=time.perf_counter):
    """Return each async job's seconds per call in each round. Each round shuffles the order."""

    async def run():
        times = {name: [] for name in jobs}
        order = random.Random(0)
        for _ in range(rounds + 1):
            for name in order.sample(list(jobs), len(jobs)):
                job, start = jobs[name], clock()
                for _ in range(calls):
                    await job()
                times[name].append((clock() - start) / calls)
        return {name: each[1:] for name, each in times.items()}  # The first round warms up.

    return asyncio.run(run())


def added(times, name, base="bare"):
    """Return the median, over rounds, of what `name` takes beyond `base`."""
    return statistics.median(a - b for a, b in zip(times[name], times[base], strict=True))


def verdict(what, ratio, limit):
    """Print a ratio beside its limit, and return whether it holds."""
    print(f"{what}: {ratio:.3f} (limit {limit}): {'met' if ratio <= limit else 'MISSED'}")
    return ratio <= limit
