"""Plants faults one at a time in a real server, and checks the cause that the report names.

python benchmarks/diagnosis.py [WORD]...

With words, it runs only the cases that have one of them in their title. The cases with torch, a
real model or nginx are skipped, and said to be, where those are not installed.
"""

# ruff: noqa: E501

import asyncio
import json
import os
import random
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

from servers import nginx, serve, upstream

SECONDS = 3


@dataclass
class Case:
    title: str
    path: str
    cause: str | None  # None is any, for a cost that is named by `words`.
    function: str | None = None
    fault: str = ""
    clients: int = 8
    healthy: bool = False
    server: str = "uvicorn"
    pause: float = 0.0  # The mean time that a client waits between its requests.
    rival_path: str | None = None  # Other clients call this meanwhile.
    busy_processes: int = 0
    keep_alive: bool = True
    behind_nginx: bool = False
    needs: str | None = None
    words: str = ""  # The verdict's sentence must have these.
    body: str = ""
    is_stopped: bool = False  # The server gets SIGSTOP for two seconds.
    checks_mean: bool = True
    seconds: float = SECONDS
    env: dict = field(default_factory=dict)


MIDDLEWARE = {"HTTP_MIDDLEWARE": "1"}
CASES = [
    Case("Sync inference in async def", "/blocking", "event_loop", "compute"),
    Case("  with a real model", "/real_model", "event_loop", "encode", "real_model", needs="transformers"),
    Case("  on asyncio's own loop", "/blocking", "event_loop", "compute", server="uvicorn-asyncio"),
    Case("  under hypercorn", "/blocking", "event_loop", "compute", server="hypercorn"),
    Case("  under hypercorn, new connections", "/blocking", "event_loop", "compute", server="hypercorn", keep_alive=False),
    Case("  under granian", "/blocking", "event_loop", "compute", server="granian"),
    Case("  under gunicorn", "/blocking", "event_loop", "compute", server="gunicorn"),
    Case("  with new connections", "/blocking", "event_loop", "compute", keep_alive=False),
    Case("  of only 3 ms", "/short_blocking", "event_loop", "compute"),
    Case("  with no step at all", "/no_steps", "event_loop", "forward"),
    Case("  in C code that keeps the GIL", "/c_call", "event_loop", "validate"),
    Case("  in a stream", "/stream", "event_loop", "forward"),
    Case("  behind BaseHTTPMiddleware", "/blocking", "event_loop", "compute", env=MIDDLEWARE),
    Case("A quick await, then a blocking step", "/fetch_then_block", "event_loop", "fetch_then_block"),
    Case("Another route blocks the loop", "/quick", "event_loop", "forward", rival_path="/no_steps"),
    Case("A background task blocks the loop", "/quick", "event_loop", "refresh_cache", "background_task", pause=0.05),
    Case("FastAPI serialises a large reply", "/large_reply", "event_loop", "jsonable_encoder"),
    Case("anyio's pool is full", "/anyio_pool", "thread_pool", "forward", "anyio_pool", 12),
    Case("The default executor is full", "/executor", "thread_pool", "forward", "executor", 12),
    Case("A declared queue", "/queue", "queue", "wait_for_the_gpu"),
    Case("Full collections", "/gc", "gc", None, "gc", 4),
    Case("  of about 2 s", "/gc", "gc", None, "gc", 2, seconds=12, env={"OBJECTS": "25000000"}),
    Case("Threads hog the GIL", "/many_short_calls", "gil", "hog", "gil", 2),
    Case("  against an async endpoint", "/quick", "gil", "hog", "gil", 2),
    Case("Requests' threads share the GIL", "/in_thread", "gil", "compute"),
    Case("Too many torch threads", "/torch_threads", "cpu_wait", None, "torch_threads", 2, needs="torch"),
    Case("Other processes take the cores", "/in_thread", "cpu_wait", clients=1, busy_processes=4 * os.cpu_count()),
    Case("Waiting in nginx", "/slow_call", "proxy_queue", behind_nginx=True),
    Case("A slow socket, and a loop that is half held", "/slow_socket", "awaiting", "read_from_the_database", "slow_socket"),
    Case("A semaphore of 2", "/semaphore", "contention", "lookup", words="semaphore of 2"),
    Case("  with 150 clients", "/semaphore", "contention", "lookup", clients=150, words="semaphore of 2"),
    Case("A lock", "/lock", "contention", "forward", words="`behind_a_lock`"),
    Case("httpx's pool of 2", "/upstream", "contention", "call_upstream", "upstream", words="pool of 2", env={"CONNECTIONS": "2"}),
    Case("An undeclared batcher", "/undeclared_batch", "queue", "forward", "undeclared_batch", words="batcher"),
    Case("Another route fills the executor", "/short_job", "thread_pool", "forward", "executor", rival_path="/long_jobs", words="`/long_jobs`"),
    Case("Four layers of middleware", "/empty", None, clients=16, words='middleware("http")', env={"HTTP_MIDDLEWARE": "4"}),
    Case("Compression", "/mask", None, fault="gzip", words="compression"),
    Case("A reply by line, from a thread", "/by_line", None, words="a hop to a thread"),
    Case("A large body", "/large_body", None, words="parsing", body=json.dumps([{"score": 0.5}] * 20_000)),
    Case("No TCP_NODELAY", "/quick", "awaiting", "lookup", "nagle", server="uvicorn-asyncio", words="TCP_NODELAY", checks_mean=False),
    Case("SIGSTOP", "/quick", "cpu_wait", words="paused", is_stopped=True, seconds=4),
    Case("Healthy: its own code, in a thread", "/in_thread", "running", "compute", clients=1, healthy=True),
    Case("  of only 3 ms, now and then", "/short_in_thread", "running", "compute", clients=1, healthy=True, pause=0.005),
    Case("  of only 3 ms, with 3 clients", "/short_in_thread", "running", "compute", clients=3, healthy=True, pause=0.03),
    Case("  a random forest", "/forest", "running", "ask_the_forest", "forest", clients=1, healthy=True, needs="sklearn"),
    Case("Healthy: sync I/O in a thread", "/sync_io", "blocked", "forward", healthy=True),
    Case("Healthy: a slow awaited call", "/slow_call", "awaiting", "lookup", healthy=True),
    Case("  behind BaseHTTPMiddleware", "/slow_call", "awaiting", "lookup", healthy=True, env=MIDDLEWARE),
    Case("  in child tasks", "/children", "awaiting", "lookup", healthy=True),
    Case("Healthy: a batch in a thread", "/batch", "blocked", "forward", "batch", healthy=True),
    Case("Healthy: a slow upstream, a large pool", "/upstream", "awaiting", "call_upstream", "upstream", healthy=True, env={"CONNECTIONS": "100"}),
    Case("Healthy: a semaphore that is not full", "/semaphore", "awaiting", "lookup", clients=2, healthy=True),
    Case("Healthy: a C function in anyio's pool", "/c_function", "running", "derive_a_key", clients=1, healthy=True),
    Case("Healthy: a library's function, handed over", "/library_function", "running", "hand_over", clients=1, healthy=True),
    Case("Healthy: a stream from a plain thread", "/own_thread", "blocked", "forward", healthy=True),
]  # fmt: skip


async def client(port, path, case, deadline, times):
    """Send requests one after another, or with no deadline just one, and note their times."""
    closing = "" if case.keep_alive else "Connection: close\r\n"
    request = f"POST {path} HTTP/1.1\r\nHost: x\r\nAccept-Encoding: gzip\r\nContent-Type: application/json\r\nContent-Length: {len(case.body)}\r\n{closing}\r\n{case.body}".encode()
    writer, chance = None, random.Random(len(times) + id(asyncio.current_task()))
    is_first = True
    while is_first or (deadline and time.perf_counter() < deadline):
        is_first = False
        began = time.perf_counter()
        if writer is None:
            reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=2**22)
        writer.write(request)
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        assert b" 200 " in head[:14], head
        if b"chunked" in head:
            await reader.readuntil(b"0\r\n\r\n")
        else:
            await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
        times.append(time.perf_counter() - began)
        if not case.keep_alive:
            writer = writer.close()
        if case.pause:
            await asyncio.sleep(chance.expovariate(1 / case.pause))
    if writer:
        writer.close()


async def load(port, case, seconds):
    """Return the latencies of the case's own clients."""
    deadline, times = time.perf_counter() + seconds, []
    clients = [client(port, case.path, case, deadline, times) for _ in range(case.clients)]
    rivals = [
        client(port, case.rival_path, case, deadline, []) for _ in range(2) if case.rival_path
    ]
    await asyncio.wait_for(asyncio.gather(*clients, *rivals), seconds + 60)
    return times


def run(case, folder):
    """Return the report of the case's model, and the latencies that the clients saw."""
    log = Path(folder, "requests.jsonl")
    env = {"FAULT": case.fault, "LOG_FILE": str(log), "STEPWATCH_DIAGNOSE": "1", **case.env}
    with ExitStack() as stack:
        if case.fault == "upstream":
            env["UPSTREAM"] = stack.enter_context(upstream(0.04))
        server, port = stack.enter_context(serve(case.server, "faults:app", env=env))
        if case.behind_nginx:
            port = stack.enter_context(nginx(folder, port, requests_a_second=10))
        asyncio.run(load(port, case, 0.3))  # This warms the server up, and is then forgotten.
        time.sleep(0.3)
        log.unlink(missing_ok=True)
        spin = f"import time\nwhile time.monotonic() < {time.monotonic() + case.seconds}: pass"
        for _ in range(case.busy_processes):
            stack.enter_context(subprocess.Popen([sys.executable, "-c", spin]))
        for delay, sent in ((1, signal.SIGSTOP), (3, signal.SIGCONT)) if case.is_stopped else ():
            threading.Timer(delay, server.send_signal, [sent]).start()
        times = asyncio.run(load(port, case, case.seconds))
    command = [sys.executable, "-m", "stepwatch", "report", "--json", log]
    models = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["models"]
    return next(each for each in models if each["model_name"] or each["route"] == case.path), times


def check(case):
    """Print one line, and return whether the case met its targets."""
    if (case.needs and not find_spec(case.needs)) or (
        case.behind_nginx and not shutil.which("nginx")
    ):
        print(f"{case.title:44}skipped: it needs {case.needs or 'nginx'}")
        return True
    with tempfile.TemporaryDirectory() as folder:
        model, times = run(case, folder)
    verdict, ours, theirs = model["verdict"], model["total"]["mean_seconds"], statistics.mean(times)
    misses = {
        "cause": case.cause and verdict["cause"] != case.cause,
        "words": case.words not in verdict["sentence"],
        "function": case.function and verdict["function"] != case.function,
        "alarm": case.healthy and verdict["alarm"],
        "mean": case.checks_mean and abs(ours / theirs - 1) > 0.1,
    }
    missed = ", ".join(name for name, is_missed in misses.items() if is_missed)
    print(
        f"{case.title:44}{case.cause or 'any':12}{verdict['cause']!s:12}{verdict['share'] or 0:4.0%} "
        f"{verdict['function'] or '':23}{ours * 1000:7.1f}{theirs * 1000:8.1f}",
        f"MISSED: {missed}. {verdict['sentence']}" if missed else "",
        flush=True,
    )
    return not missed


def main(*words):
    print(f"{'':44}{'planted':12}{'named':17}{'in':23}{'our ms':>7}{'client':>8}")
    chosen = [case for case in CASES if not words or any(word in case.title for word in words)]
    return all([check(case) for case in chosen])  # noqa: C419


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
