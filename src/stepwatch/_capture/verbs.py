"""What an app can say about the request that it is serving, and requests with no ASGI."""

import logging
import operator
from contextlib import suppress

from .._core import ids
from .._core.schema import label_value, named_model
from .._store import LARGEST
from .call import Call, current, current_call, error_type
from .runs import idle_call


def current_requests() -> tuple[Call, ...]:
    """Return the request being served, or a batch's requests."""
    call = current_call()
    return call.members() if call else ()


def current_request_id() -> str | None:
    """Return the id of the request being served. None outside a request, and in a batch."""
    call = current_call()
    return call.request_id if call and not call.closed else None


class RequestIdFilter(logging.Filter):
    """Gives each log record a `request_id`: the current one, or `default`. Add it to a handler."""

    def __init__(self, name: str = "", *, default: str = "-") -> None:
        super().__init__(name)
        self._default = default

    def filter(self, record: logging.LogRecord) -> bool:
        # A record that has been through a queue already has the id of the thread that made it.
        if not hasattr(record, "request_id"):
            record.request_id = current_request_id() or self._default
        return True


def set_model(name: str, version: str | int | None = None) -> None:
    """Name the current request's model. Steps that have already run get it too."""
    for call in current_requests():
        if model := named_model(name, version):
            call.model = model
            call.inference = call.unusual = True
        else:
            call.pipeline.faults.report("bad_value", "set_model() was given no name.")


def set_labels(**values: object) -> None:
    """Give values to labels that the schema lists in `per_request`."""
    for call in current_requests():
        names = call.pipeline.labeler.per_request
        for name, value in values.items():
            if name in names:
                at, text = names.index(name), "" if value is None else label_value(value)
                with call.pipeline.store.lock:
                    extra = call.extra or call.pipeline.labeler.unset
                    call.extra, call.unusual = (*extra[:at], text, *extra[at + 1 :]), True
            else:
                call.pipeline.faults.report(
                    "undeclared_label",
                    f"set_labels() ignored {name[:100]!r}. List it in "
                    "DimensionSchema(per_request=[...]).",
                )


def mark_failed() -> None:
    """Count the current request as an error, whatever its status: a stream that sent one, say."""
    for call in current_requests():
        call.extras().failed = True


def report_tokens(n: int = 1) -> None:
    """Add `n` output tokens to the current request: as they are made, or all at a stream's end."""
    count = -1
    with suppress(TypeError):
        count = operator.index(n)
    for call in current_requests():
        if not 0 <= count < LARGEST:
            call.pipeline.faults.report("bad_value", "report_tokens() takes a count of 0 or more.")
        elif call.done:
            call.pipeline.faults.count("late_tokens")
        elif count:
            rare = call.rare or call.extras()
            with call.pipeline.store.lock:
                rare.last_tokens = call.clock(), count + (rare.last_tokens or (0, 0))[1]
                rare.first_tokens = rare.first_tokens or rare.last_tokens
            call.inference = True


class request:
    """Record a block as one inference request of the newest recorder, and give its id.

    For work that does not come through ASGI. An `id` that is missing or not valid is replaced.
    """

    # Not `contextmanager`, which replaces an exception that is a frozen dataclass.

    def __init__(
        self,
        id: str | None = None,
        *,
        model_name: str | None = None,
        model_version: str | int | None = None,
    ) -> None:
        given = "" if id is None else str(id)
        self._id = given if given.isascii() and ids.is_valid(given.encode()) else None
        self._model = named_model(model_name, model_version)
        self._call: Call | None = None

    def __enter__(self) -> str:
        if self._call:
            raise RuntimeError("This request() is open. Call request() for each block.")
        if (idle := idle_call(None)) is None:
            return self._id or ids.new_uuid()
        pipeline = idle.pipeline
        if not pipeline.serving:
            pipeline.start(serving=True)
        request_id = self._id or pipeline.new_id()
        self._call = call = Call(pipeline, request_id)
        call.model, call.inference = self._model, True
        with pipeline.store.lock:
            call.in_flight = pipeline.in_flight[pipeline.fixed]
            call.in_flight[0] += 1.0
        self._token = current.set(call)
        return request_id

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        call, self._call = self._call, None
        if call is None:
            return
        if not call.done:
            outcome = "ok" if error is None else "error" if error_type(error) else "cancelled"
            call.pipeline.protect(call.finish, outcome)
        call.close()
        with suppress(ValueError):  # A generator can end the block in another context.
            current.reset(self._token)
