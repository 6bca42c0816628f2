"""An app with one limit on its capacity, which the variable CASE names. `advice.py` serves it.

FIX is the action of the fix to apply, and COUNT the number that the advice gave with it.
"""

import asyncio
import hashlib
import os
import queue
import threading
import time
from contextlib import asynccontextmanager
from functools import partial

import anyio
import httpx
from fastapi import FastAPI
from fastapi.responses import StreamingResponse

from stepwatch import instrument

CASE, FIX = os.environ["CASE"], os.environ.get("FIX")
SLOTS = int(os.environ["COUNT"]) if FIX == "raise_limit" else 2
SIZE = 0.5 if FIX == "do_less" else 1.0  # Less work is a model of half the size.
NEW_CLIENT = partial(httpx.AsyncClient, trust_env=False)

client = NEW_CLIENT(limits=httpx.Limits(max_connections=SLOTS if CASE == "httpx_pool" else 100))
semaphore, lock, jobs = asyncio.Semaphore(SLOTS), threading.Lock(), asyncio.Queue()


def wait_for_the_device():
    time.sleep(0.02)


def count_words():
    return len({f"word {number % 1000}" for number in range(150_000)})


def hash_a_password():
    hashlib.pbkdf2_hmac("sha256", b"password", b"salt", 70_000)


def load_the_model():
    """Return the function that the case calls for each request."""
    if CASE.startswith("forest"):
        from sklearn.datasets import load_digits
        from sklearn.ensemble import RandomForestClassifier

        images, labels = load_digits(return_X_y=True)
        forest = RandomForestClassifier(int(300 * SIZE), random_state=0)
        forest.fit(images[:300], labels[:300])
        return lambda: forest.predict(images[:1])
    if CASE == "torch":
        import torch

        torch.set_num_threads(1)
        layers = [torch.nn.Linear(1024, 1024) for _ in range(int(6 * SIZE))]
        return partial(torch.nn.Sequential(*layers), torch.rand(96, 1024))
    if CASE.startswith("minilm"):
        import torch
        from sentence_transformers import SentenceTransformer

        if CASE == "minilm" or FIX == "fewer_threads":
            torch.set_num_threads(1)
        encoder = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
        layers = encoder[0].auto_model.encoder.layer
        del layers[int(len(layers) * SIZE) :]
        return lambda: encoder.encode(
            ["How much traffic can one replica of this model take? " * 4] * 4
        )
    return {"sleep": wait_for_the_device, "python": count_words, "native": hash_a_password}.get(
        CASE
    )


def use_the_device_alone():
    with lock:
        wait_for_the_device()


def write_tokens(tokens):
    for token in "abcde":
        wait_for_the_device()
        tokens.put(token)
    tokens.put(None)


async def run_batches():
    while True:
        results = [await jobs.get()]
        results += [jobs.get_nowait() for _ in range(jobs.qsize() if FIX == "do_less" else 0)]
        await asyncio.to_thread(wait_for_the_device)
        for result in results:
            result.set_result(None)


@asynccontextmanager
async def lifespan(app):
    if CASE == "thread_pool":
        anyio.to_thread.current_default_thread_limiter().total_tokens = SLOTS
    batcher = asyncio.create_task(run_batches())
    yield
    batcher.cancel()


api, model = FastAPI(lifespan=lifespan), load_the_model()


@api.post("/predict")
async def predict():
    match CASE:
        case "semaphore":
            async with semaphore:
                await asyncio.sleep(0.03)
        case "lock":
            await anyio.to_thread.run_sync(use_the_device_alone)
        case "thread_pool":
            await anyio.to_thread.run_sync(wait_for_the_device)
        case "new_client" if FIX != "do_less":
            async with NEW_CLIENT() as own_client:
                await own_client.get(os.environ["UPSTREAM"])
        case "httpx_pool" | "slow_upstream" | "new_client":
            await client.get(os.environ["UPSTREAM"])
        case "c_function":
            arguments = "sha256", b"password", b"salt", int(70_000 * SIZE)
            await anyio.to_thread.run_sync(hashlib.pbkdf2_hmac, *arguments)
        case "batcher":
            jobs.put_nowait(result := asyncio.get_running_loop().create_future())
            await result
        case "own_thread":
            threading.Thread(target=write_tokens, args=[tokens := queue.Queue()]).start()
            return StreamingResponse(iter(tokens.get, None))
        case _ if CASE in ("torch", "forest_in_threads") or FIX == "use_thread":
            await asyncio.to_thread(model)
        case _:
            model()


app = instrument(api, model_name="m", diagnose=True, log_file=os.environ["LOG_FILE"])
