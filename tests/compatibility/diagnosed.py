"""The program behind the stored files that have causes. It runs on the real clock."""

import asyncio
import time

from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route

import stepwatch
from stepwatch.exporters import PrometheusExporter
from stepwatch.testing import CapturingExporter, sequential_ids
from support import call


async def predict(request):
    stepwatch.set_values(words=12)
    with stepwatch.step("fetch_features"):
        await asyncio.sleep(0.03)
    with stepwatch.step("predict"):
        time.sleep(0.04)  # This holds the event loop, for the others to wait.
    return PlainTextResponse("ranked")


def run(log_file):
    """Serve three clients, and return a scrape and the last request's record."""
    seen = CapturingExporter()
    app = stepwatch.instrument(
        Starlette(routes=[Route("/v1/models/{name}:predict", predict, methods=["POST"])]),
        exporters=[PrometheusExporter(registry=None), seen],
        name="diagnosed",
        diagnose=True,
        log_file=log_file,
        new_id=sequential_ids(),
        request_start_header="x-request-start",
    )

    async def client():
        for _ in range(10):
            headers = {"x-request-start": f"t={time.time() - 0.005:.3f}"}
            await call(app, "POST", "/v1/models/ranker:predict", headers=headers)

    async def serve():
        await asyncio.gather(client(), client(), client())
        return await call(app, "GET", "/metrics", headers={"accept": "text/plain; exponential=1"})

    with stepwatch.get_recorder(app):
        return asyncio.run(serve()).body.decode(), seen.requests[-1]
