"""`request`: a block of code as a request, for work that does not come through ASGI."""

import copy
import functools
import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self, TypeVar, cast

from .._core import ids
from .._core.pipeline import Pipeline
from .._core.schema import named_model
from .context import reset_current, set_current
from .errors import outcome_of
from .request import Request
from .runs import current_owner, is_unrecorded, owner_outside_requests

_F = TypeVar("_F", bound=Callable[..., Any])


class request:
    """Record a block, or each call of a function, as one inference request.

    Use it as `with request() as request_id:`, with `async with`, or as `@request()`. It records in
    the newest recorder. `recorder.request()` names another.

    Args:
        id: The request's id. One that is missing or not valid is replaced.
        model_name: The request's model, as with `set_model`.
        model_version: That model's version.
    """

    # Not written with `contextmanager`, which replaces an exception that is a frozen dataclass.

    def __init__(
        self,
        id: str | None = None,
        *,
        model_name: str | None = None,
        model_version: str | int | None = None,
    ) -> None:
        if callable(id):
            raise TypeError("As a decorator, request needs brackets. Write @request().")
        self._id = None if id is None else ids.valid_or_none(str(id))
        self._model = named_model(model_name, model_version)
        self._pipeline: Pipeline | None = None
        self._request: Request | None = None

    def _recorded_in(self, pipeline: Pipeline) -> Self:
        self._pipeline = pipeline
        return self

    def __enter__(self) -> str:
        if self._request:
            raise RuntimeError("This request() is open. Call request() for each block.")
        pipeline = None
        if not is_unrecorded(current_owner()):
            default = None if self._pipeline else owner_outside_requests()
            pipeline = default.pipeline if default else self._pipeline
        if pipeline is None:
            return self._id or ids.new_uuid()
        self._request = started = Request(pipeline, self._id or pipeline.new_id())
        started.model, started.inference = self._model, True
        started.has_new_id = self._id is None
        self._token = set_current(started)
        return started.request_id

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        started, self._request = self._request, None
        if started is None:
            return
        started.finish(outcome_of(error))
        started.close()
        with suppress(ValueError):  # A generator can end the block in another context.
            reset_current(self._token)

    async def __aenter__(self) -> str:
        return self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.__exit__(kind, error, traceback)

    def __call__(self, function: _F) -> _F:
        """Make each call of a function or a coroutine function a request of its own."""
        if isinstance(function, classmethod | staticmethod):
            return cast("_F", type(function)(self(function.__func__)))
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(
                f"@request() cannot decorate the generator {function!r}. Put `with request():` "
                "around the loop that consumes it."
            )

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            with copy.copy(self):
                return function(*args, **kwargs)

        async def async_wrapper(*args: Any, **kwargs: Any) -> Any:
            with copy.copy(self):
                return await function(*args, **kwargs)

        chosen = async_wrapper if inspect.iscoroutinefunction(function) else wrapper
        return cast("_F", functools.wraps(function)(chosen))
