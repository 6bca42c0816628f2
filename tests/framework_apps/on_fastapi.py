import model
from fastapi import APIRouter, FastAPI
from fastapi.responses import PlainTextResponse, StreamingResponse

from stepwatch import instrument

app = FastAPI(default_response_class=PlainTextResponse)


@app.post("/sync")
def in_thread():
    return model.blocking()


@app.post("/async")
async def on_loop():
    return await model.awaited()


@app.post("/stream")
async def stream():
    return StreamingResponse(model.generate())


@app.post("/fail")
def fail():
    model.broken()


items, teams, child = APIRouter(prefix="/items"), APIRouter(), FastAPI()


@items.get("/{item}")
async def item(item: int):
    return "ok"


teams.include_router(items, prefix="/{team}")
app.include_router(teams, prefix="/teams")
app.include_router(items, prefix="/v2")
child.include_router(items)
app.mount("/org/{org}", child)

app = instrument(app, model_name="m")
