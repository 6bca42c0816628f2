"""An app with diagnosis on, whose only route blocks the event loop."""

import gc
import time
from contextlib import suppress

from fastapi import FastAPI

from stepwatch import instrument, step

api = FastAPI()


@api.post("/blocking")
async def blocking():
    gc.collect(0)
    with step("handle"), step("predict"):
        time.sleep(0.2)
    with suppress(TimeoutError), step("embed", model_name="embedder"):
        time.sleep(0.001)
        raise TimeoutError


app = instrument(api, model_name="blocking", diagnose=True, request_start_header="x-request-start")
