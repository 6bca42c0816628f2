"""Runs at the start of each Python process of the command that `stepwatch run` was given.

This folder is first on their PYTHONPATH. The file only waits for a server to be imported, and
patches the place where that has an app and is about to serve it. Stepwatch is not imported until
then. The process may be an older Python, or in an environment that lacks Stepwatch.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # This spares the import of `typing`.
if TYPE_CHECKING:
    from typing import Any

_FOLDER = os.path.dirname(__file__)
_UVICORN_MIDDLEWARE = "ProxyHeadersMiddleware", "MessageLoggerMiddleware"


def _measure(app: Any) -> Any:
    try:
        from stepwatch._auto import loading
    except ImportError:
        message = f"stepwatch: the app is not measured. Install Stepwatch for {sys.executable}."
        print(message, file=sys.stderr)
        return app
    return loading.measure(app)


def _python_path_without_us() -> list[str]:
    entries = os.environ.get("PYTHONPATH", _FOLDER).split(os.pathsep)
    return [each for each in entries if each != _FOLDER]


def _leave_children_alone() -> None:
    """Put PYTHONPATH back, in a process that serves. What the app starts is not ours to measure."""
    if entries := _python_path_without_us():
        os.environ["PYTHONPATH"] = os.pathsep.join(entries)
    else:
        os.environ.pop("PYTHONPATH", None)


def _patch_uvicorn(module: Any) -> None:
    """Each process that serves calls `Config.load`, gunicorn's uvicorn workers included."""
    load, load_app = module.Config.load, getattr(module.Config, "load_app", None)
    import_from_string = module.import_from_string

    def load_and_measure(config: Any) -> None:
        _leave_children_alone()
        load(config)
        # We go inside uvicorn's own middleware, where an app that calls `instrument` has us.
        owner, name = config, "loaded_app"
        while type(getattr(owner, name)).__name__ in _UVICORN_MIDDLEWARE:
            owner, name = getattr(owner, name), "app"
        setattr(owner, name, _measure(getattr(owner, name)))

    def load_app_early(config: Any) -> Any:  # Newer releases import the app before `load`.
        if config.workers == 1 and not config.reload:
            _leave_children_alone()
        return load_app(config)  # type: ignore[misc]

    def import_by_our_rules(name: Any) -> Any:
        if name != named_app:
            return import_from_string(name)
        from stepwatch._auto import loading

        return loading.import_for_uvicorn(name)

    module.Config.load = load_and_measure
    if load_app:
        module.Config.load_app = load_app_early
    if named_app := os.environ.get("_STEPWATCH_RUN_APP"):
        module.import_from_string = import_by_our_rules


def _patch_hypercorn(module: Any) -> None:
    """Both its command and its `serve` end in `worker_serve`, with the app in a wrapper."""
    worker_serve = module.worker_serve

    async def measure_and_serve(app: Any, *args: Any, **kwargs: Any) -> Any:
        if type(app).__name__ == "ASGIWrapper":
            _leave_children_alone()
            app.app = _measure(app.app)
        return await worker_serve(app, *args, **kwargs)

    module.worker_serve = measure_and_serve


def _patch_gunicorn(module: Any) -> None:
    """This is gunicorn's own ASGI worker, `-k asgi`."""
    load = module.ASGIWorker.load_wsgi

    def load_and_measure(worker: Any) -> None:
        _leave_children_alone()
        load(worker)
        worker.asgi = _measure(worker.asgi)

    module.ASGIWorker.load_wsgi = load_and_measure


def _patch_opentelemetry_instrument(module: Any) -> None:
    """It puts its own sitecustomize first, and that runs no other. Ours does, so it goes first."""
    execl = module.execl

    def execl_with_us_first(*args: Any) -> None:
        os.environ["PYTHONPATH"] = os.pathsep.join([_FOLDER, *_python_path_without_us()])
        execl(*args)

    module.execl = execl_with_us_first


def _set_additions(module: Any) -> None:
    """The app uses Stepwatch itself, and may make a recorder before any server has it."""
    try:
        from stepwatch._auto import loading, settings
    except ImportError:  # This environment has an older Stepwatch.
        return
    with loading.exiting_on_mistakes():
        settings.set_additions()


_PATCHES = {
    "uvicorn.config": _patch_uvicorn,
    "hypercorn.asyncio.run": _patch_hypercorn,
    "hypercorn.trio.run": _patch_hypercorn,
    "gunicorn.workers.gasgi": _patch_gunicorn,
    "opentelemetry.instrumentation.auto_instrumentation": _patch_opentelemetry_instrument,
    "stepwatch._options": _set_additions,
}


class _PatchingFinder:
    """Lets the other finders find a module, and has it patched as soon as it has run."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name in _PATCHES:
            for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
                if spec := finder.find_spec(name, path, target):
                    spec.loader = _PatchingLoader(spec.loader)  # type: ignore[assignment]
                    return spec
        return None


class _PatchingLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _PATCHES[module.__name__](module)


sys.meta_path.insert(0, _PatchingFinder())

# Step aside, and import the sitecustomize that ours hid. If there is none, `site` ignores the
# ImportError, as it would have without us.
sys.path.remove(_FOLDER)
del sys.modules["sitecustomize"]
__import__("sitecustomize")
