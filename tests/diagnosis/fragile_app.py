"""A program that relies on when and where CPython ends objects, while snapshots are taken nonstop.

python fragile_app.py SEED SNAPSHOTS

It prints counts as JSON. The switch interval is tiny, so the GIL changes hands between almost any
two statements, and a reader that holds something of the app's is soon caught with it.
"""

import asyncio
import gc
import json
import queue
import random
import sys
import threading
import weakref
from collections import Counter
from contextlib import suppress
from time import perf_counter

import anyio

from stepwatch import get_recorder, instrument, step
from stepwatch._diagnosis.camera import Camera
from stepwatch._diagnosis.classify import classify
from stepwatch._diagnosis.sampler import sampler
from stepwatch._diagnosis.snapshot import SampleInterval

counts = Counter()
chance = random.Random(int(sys.argv[1]))
slots, one_at_a_time, jobs = asyncio.Semaphore(2), threading.Lock(), asyncio.Queue()


class Tensor:
    def __init__(self, kind):
        self.kind = kind

    def __del__(self):
        if threading.current_thread().name == "camera":
            counts[f"{self.kind} ended on our thread"] += 1


def spin():
    for _ in range(chance.randrange(200)):
        pass


def check(kind, references):
    counts[f"{kind} outlived" if references[0]() else "ended in time"] += 1


def use_a_local(references):
    references.append(weakref.ref(_tensor := Tensor("local")))
    spin()


def hold_a_lock_in_a_generator(lock):
    with lock:
        spin()
        yield


def take_the_first(lock):
    generator = hold_a_lock_in_a_generator(lock)
    next(generator)
    spin()


def in_a_thread():
    use_a_local(references := [])
    check("local", references)
    take_the_first(lock := threading.Lock())
    counts["generator outlived" if lock.locked() else "ended in time"] += 1


def fail(_tensor):
    spin()
    raise ValueError


async def await_with_a_local(references):
    references.append(weakref.ref(_tensor := Tensor("coroutine's local")))
    await asyncio.sleep(chance.choice([0, 1e-4]))
    spin()


async def stream_with_a_local(references):
    references.append(weakref.ref(_tensor := Tensor("stream's local")))
    await asyncio.sleep(1e-4)
    yield


async def result():
    await asyncio.sleep(0)
    return Tensor("task's result")


class Model:
    def __call__(self, count):
        return sum(number * number for number in range(count))


async def run_code_that_is_being_specialized():
    """Reading `cr_await` of a running coroutine takes an inline cache for an instruction."""
    exec("async def one(count):\n    return model(count)", names := {"model": Model()})
    for _ in range(69 if sys.version_info < (3, 12) else 125):
        await names["one"](0)
    await asyncio.gather(names["one"](2000))


async def wait_for_the_batcher():
    jobs.put_nowait((Tensor("batch's input"), reply := asyncio.Future()))
    await reply


async def run_batches():
    while True:
        batch = [await jobs.get()]
        await asyncio.sleep(1e-4)
        batch.pop()[1].set_result(Tensor("batch's result"))


def wait_for_a_thread():
    tokens = queue.Queue()
    threading.Thread(target=tokens.put, args=[Tensor("thread's token")]).start()
    with one_at_a_time:
        tokens.get()


async def app(scope, receive, send):
    with step("predict"):
        in_a_thread()
        await await_with_a_local(references := [])
        check("coroutine's local", references)
        async for _ in stream_with_a_local(references := []):
            pass
        check("stream's local", references)
        await asyncio.create_task(result())
        await chance.choice([asyncio.to_thread, anyio.to_thread.run_sync])(in_a_thread)
        with suppress(ValueError):
            await asyncio.to_thread(fail, Tensor("job's argument"))
        await run_code_that_is_being_specialized()
        async with slots:
            await wait_for_the_batcher()
        await anyio.to_thread.run_sync(wait_for_a_thread)
    await send({"type": "http.response.start", "status": 200, "headers": []})
    await send({"type": "http.response.body"})


def take_snapshots(camera):
    for _ in range(int(sys.argv[2])):
        charges = classify(camera.take(SampleInterval(perf_counter(), 0.01, 0.01))).charges
        counts["requests seen"] += len(charges)


async def main():
    async def client():
        while thread.is_alive():
            state = {"session": Tensor("request's state")}
            scope = {"type": "http", "method": "POST", "path": "/", "headers": [], "state": state}
            del state
            await instrumented(scope, None, lambda message: asyncio.sleep(0))

    # Diagnosis is off and collections are rare, so only this camera and reference counts act.
    instrumented = instrument(app, exporters=[])
    camera = Camera(sampler.thread_work, {get_recorder(instrumented)._pipeline})
    thread = threading.Thread(target=take_snapshots, args=[camera], name="camera")
    thread.start()
    batcher = asyncio.create_task(run_batches())
    await asyncio.gather(*(client() for _ in range(4)))
    batcher.cancel()


if __name__ == "__main__":
    gc.set_threshold(10**6)
    sys.setswitchinterval(1e-6)
    asyncio.run(main())
    print(json.dumps(counts))
