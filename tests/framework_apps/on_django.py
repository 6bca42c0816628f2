import os

import model
from django.conf import settings
from django.core.asgi import get_asgi_application
from django.http import HttpResponse, StreamingHttpResponse
from django.urls import include, path, re_path
from django.views.decorators.http import require_GET

from stepwatch import instrument


def in_thread(request):
    return HttpResponse(model.blocking())


async def on_loop(request):
    return HttpResponse(await model.awaited())


async def stream(request):
    return StreamingHttpResponse(model.generate())


@require_GET
def item(request, **parameters):
    return HttpResponse("ok")


items = [path("items/<int:item>", item), re_path(r"^years/(?P<year>[0-9]{4})$", item)]
urlpatterns = [
    path("sync", in_thread),
    path("async", on_loop),
    path("stream", stream),
    path("fail", lambda request: model.broken()),
    path("teams/", include([path("<team>/", include(items))])),
    re_path("^v2/", include(items)),
]
if pattern := os.environ.get("ONE_MORE_ROUTE"):
    urlpatterns.append(re_path(pattern, item))

settings.configure(
    ROOT_URLCONF=__name__,
    ALLOWED_HOSTS=["127.0.0.1"],
    MIDDLEWARE=["django.middleware.common.CommonMiddleware"],
)
app = instrument(get_asgi_application(), model_name="m")
