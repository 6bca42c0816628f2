"""Its requests hang for as long as the file that $HANG names exists."""

import asyncio
import os

from fastapi import FastAPI

from stepwatch import instrument

api = FastAPI()


async def feature_store():
    while os.path.exists(os.environ["HANG"]):
        await asyncio.sleep(0.5)


@api.post("/predict")
async def predict():
    await feature_store()
    await asyncio.sleep(0.02)
    return os.getpid()


app = instrument(api, model_name="m", diagnose=True)
