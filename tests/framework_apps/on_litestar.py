from pathlib import Path

import model
from litestar import Litestar, Router, asgi, get, post
from litestar.params import FromPath
from litestar.response import Stream
from starlette.responses import PlainTextResponse

from stepwatch import instrument


@post("/sync", status_code=200, sync_to_thread=True)
def in_thread() -> str:
    return model.blocking()


@post("/async", status_code=200)
async def on_loop() -> str:
    return await model.awaited()


@post("/stream", status_code=200)
async def stream() -> Stream:
    return Stream(model.generate())


@post("/fail")
async def fail() -> None:
    model.broken()


@get("/items/{item:int}")
async def item(item: FromPath[int]) -> str:
    return "ok"


@get("/items/new")
async def new() -> str:
    return "ok"


@get("/files/{rest:path}")
async def file(rest: FromPath[Path]) -> str:
    return "ok"


@asgi("/mounted", is_mount=True, copy_scope=True)
async def mounted(scope: object, receive: object, send: object) -> None:
    await PlainTextResponse("ok")(scope, receive, send)


teams = Router("/teams", route_handlers=[Router("/{team:str}", route_handlers=[item])])
second = Router("/v2", route_handlers=[item, new, mounted])
app = Litestar([in_thread, on_loop, stream, fail, file, teams, second])

app = instrument(app, model_name="m")
