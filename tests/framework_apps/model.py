"""The steps that every framework's app runs."""

import asyncio

from stepwatch import current_request_id, timed_step


@timed_step
def blocking():
    return current_request_id()


@timed_step
async def awaited():
    await asyncio.sleep(0)
    return current_request_id()


@timed_step
async def generate():
    for _ in range(1000 if current_request_id() == "long" else 3):
        await asyncio.sleep(0.02)
        yield f"{current_request_id()}\n"


@timed_step
def broken():
    raise LookupError
