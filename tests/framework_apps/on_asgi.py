import asyncio

import model

from stepwatch import instrument


async def app(scope, receive, send):
    assert scope["type"] == "http"  # Like many small apps, it has no lifespan.
    status, body = 200, ""
    match scope["path"].removeprefix(scope["root_path"]):
        case "/sync":
            body = await asyncio.to_thread(model.blocking)
        case "/async":
            body = await model.awaited()
        case "/fail":
            model.broken()
        case "/stream":
            body = None
        case _:
            status = 404
    await send({"type": "http.response.start", "status": status})
    if body is None:
        await receive()
        left = asyncio.ensure_future(receive())
        async for line in model.generate():
            if left.done():
                return
            await send({"type": "http.response.body", "body": line.encode(), "more_body": True})
    await send({"type": "http.response.body", "body": (body or "").encode()})


app = instrument(app, model_name="m")
