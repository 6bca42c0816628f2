"""A gateway that calls a ranker, and that gives a job to a worker process."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import asynccontextmanager

import httpx
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

import stepwatch


async def ready(request):
    return JSONResponse(None)


def service(endpoint, lifespan=None):
    routes = [Route("/ready", ready), Route("/", endpoint, methods=["POST"])]
    app = Starlette(routes=routes, lifespan=lifespan)
    return stepwatch.instrument(app, model_name=endpoint.__name__, log_file=os.environ["LOG"])


def start_worker():
    stepwatch.configure(model_name="archive", log_file=os.environ["LOG"])


def archive(job):
    with stepwatch.request(id=job["headers"].get("x-request-id")):
        pass


@asynccontextmanager
async def with_a_client_and_a_worker(app):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), start_worker) as jobs:
        ranker = os.environ["RANKER"]
        async with httpx.AsyncClient(base_url=ranker, timeout=30, trust_env=False) as client:
            yield {"jobs": jobs, "client": client}


@stepwatch.timed_step
async def gate(request):
    reply = await request.state.client.post("/", headers=stepwatch.request_id_headers())
    request.state.jobs.submit(archive, {"headers": stepwatch.request_id_headers()})
    return JSONResponse(reply.headers["x-request-id"])


@stepwatch.timed_step
async def rank(request):
    return JSONResponse(None)


def gateway():
    return service(gate, with_a_client_and_a_worker)


def ranker():
    return service(rank)
