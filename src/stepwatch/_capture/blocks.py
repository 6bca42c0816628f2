"""`request`: a block of code as a request, for work that does not come through ASGI."""

import copy
import functools
import inspect
import weakref
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, Self, TypeVar, cast

from .._core import ids
from .._core.pipeline import Pipeline
from .._core.schema import named_model
from .context import reset_current, set_current
from .errors import status_of
from .methods import decorate_function
from .outcome import RouteHistory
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

    _history: RouteHistory | None = None  # A decorated function has one, as a route does.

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
        if self._request:
            self._finish(error)
            with suppress(ValueError):  # A generator can end the block in another context.
                reset_current(self._token)

    def _finish(self, error: BaseException | None) -> None:
        started, self._request = self._request, None
        if started:
            started.finish(status_of(error), history=self._history)
            started.close()

    async def __aenter__(self) -> str:
        return self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.__exit__(kind, error, traceback)

    def __call__(self, function: _F) -> _F:
        """Make each call of a function a request. One that gives a coroutine ends with it."""
        return cast("_F", decorate_function(function, self._decorate))

    def _decorate(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(
                f"@request() cannot decorate the generator {function!r}. Put `with request():` "
                "around the loop that consumes it."
            )
        template = copy.copy(self)
        template._history = RouteHistory()

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            with (block := copy.copy(template)):
                result = function(*args, **kwargs)
                return block._hand_over_to(result) if inspect.iscoroutine(result) else result

        async def async_wrapper(*args: Any, **kwargs: Any) -> Any:
            with copy.copy(template):
                return await function(*args, **kwargs)

        chosen = async_wrapper if inspect.iscoroutinefunction(function) else wrapper
        return functools.wraps(function)(chosen)

    def _hand_over_to(self, coroutine: Coroutine[Any, Any, Any]) -> Coroutine[Any, Any, Any]:
        """Leave the open block without ending its request, which the result goes on with."""
        if self._request is None:
            return coroutine
        rest_of_block, self._request = copy.copy(self), None
        reset_current(self._token)

        async def rest() -> Any:
            if_never_started.detach()
            rest_of_block._token = set_current(rest_of_block._request)
            try:
                result = await coroutine
            except BaseException as error:
                rest_of_block.__exit__(None, error, None)
                raise
            rest_of_block.__exit__(None, None, None)
            return result

        def abandon() -> None:
            coroutine.close()
            rest_of_block._finish(GeneratorExit())

        # A coroutine that is cancelled or dropped before its start runs none of its code.
        continuation = rest()
        if_never_started = weakref.finalize(continuation, abandon)
        return continuation
