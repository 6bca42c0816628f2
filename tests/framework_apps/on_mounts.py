"""The other frameworks' apps, mounted in one of Starlette's."""

import on_django
import on_litestar
import on_quart
from starlette.applications import Starlette
from starlette.routing import Mount

from stepwatch import instrument

mounts = [
    Mount("/django/{site}", on_django.app),
    Mount("/litestar", on_litestar.app),
    Mount("/quart", on_quart.app),
]
app = instrument(Starlette(routes=mounts))
