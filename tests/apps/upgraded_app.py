"""An app whose workers import Stepwatch from the path in the file $RELEASE, if it holds one."""

import os
import sys
from pathlib import Path

from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route

if release := Path(os.environ["RELEASE"]).read_text():
    sys.path.insert(0, release)

import stepwatch
from stepwatch.testing import FakeClock

clock = FakeClock()


async def predict(request):
    with stepwatch.step("predict"):
        clock.advance(0.125)
    return PlainTextResponse(str(os.getpid()))


routes = [Route("/v1/models/{name}:predict", predict, methods=["POST"])]
app = stepwatch.instrument(Starlette(routes=routes), clock=clock)
