import model
from quart import Blueprint, Quart

from stepwatch import instrument

app = Quart(__name__)


@app.post("/sync")
def in_thread():
    return model.blocking()


@app.post("/async")
async def on_loop():
    return await model.awaited()


@app.post("/stream")
async def stream():
    return model.generate()


@app.post("/fail")
def fail():
    model.broken()


items, teams = Blueprint("items", __name__), Blueprint("teams", __name__)


@items.get("/items/<int:item>")
@items.get("/files/<path:rest>")
@items.get("/folder/")
async def item(**parameters):
    return "ok"


teams.register_blueprint(items, url_prefix="/<team>")
app.register_blueprint(teams, url_prefix="/teams")
app.register_blueprint(items, url_prefix="/v2", name="second")

app = instrument(app, model_name="m")
