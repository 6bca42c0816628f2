"""A server with dynamic batching and a streaming route. Sleeps stand in for the model.

uvicorn batching:app --app-dir docs/examples
"""

import asyncio
import json
import time
from contextlib import asynccontextmanager

from fastapi import FastAPI
from fastapi.responses import StreamingResponse

from stepwatch import batch, enqueue, instrument, queued, report_tokens, timed_step

MAX_BATCH = 8
waiting = asyncio.Queue()
generation_slots = asyncio.Semaphore(2)


@timed_step
def preprocess(text):
    return text.split()


@timed_step
def predict(rows):
    time.sleep(0.02)
    return [len(row) for row in rows]


async def run_batches():
    while True:
        jobs = [await waiting.get()]
        await asyncio.sleep(0.01)  # Let a batch gather.
        while len(jobs) < MAX_BATCH and not waiting.empty():
            jobs.append(waiting.get_nowait())
        tickets, rows, futures = zip(*jobs, strict=True)
        try:
            with batch(tickets):
                results = await asyncio.to_thread(predict, rows)
        except Exception as error:
            results = [error] * len(jobs)
        for future, result in zip(futures, results, strict=True):
            if not future.done():
                (future.set_exception if isinstance(result, Exception) else future.set_result)(
                    result
                )


@asynccontextmanager
async def lifespan(app):
    batcher = asyncio.create_task(run_batches())
    yield
    batcher.cancel()


app = FastAPI(lifespan=lifespan)


@app.post("/v2/models/counter/infer")
async def infer(body: dict[str, str]):
    row = preprocess(body["text"])
    future = asyncio.get_running_loop().create_future()
    waiting.put_nowait((enqueue(), row, future))
    return {"words": await future}


@timed_step
async def generate(prompt):
    for word in prompt.split():
        await asyncio.sleep(0.01)
        yield word


@app.post("/v1/completions")
async def complete(body: dict[str, str]):
    """The model's name is in the body, as OpenAI's clients send it."""

    async def events():
        async with queued(generation_slots):
            async for word in generate(body["prompt"]):
                report_tokens(1)
                yield f"data: {json.dumps({'choices': [{'text': word}]})}\n\n"

    return StreamingResponse(events(), media_type="text/event-stream")


app = instrument(app, enable_latency_logging=True)
