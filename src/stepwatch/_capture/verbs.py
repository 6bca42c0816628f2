"""What an app can say about the request that it is serving, and requests with no ASGI."""

import logging
import operator
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from .._core import ids
from .._core.schema import DEFAULT_VERSION, checked_model, label_value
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
        if name is None or name == "":
            call.pipeline.faults.report("bad_value", "set_model() was given no name.")
            continue
        text = DEFAULT_VERSION if version is None else label_value(version)
        call.model = label_value(name), text or DEFAULT_VERSION
        call.inference = call.unusual = True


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


@contextmanager
def request(
    id: str | None = None,
    *,
    model_name: str | None = None,
    model_version: str | int | None = None,
) -> Iterator[str]:
    """Record a block as one inference request of the newest recorder, and give its id.

    For work that does not come through ASGI. An `id` that is missing or not valid is replaced.
    """
    model = checked_model(model_name or None, model_version if model_name else None)
    given = "" if id is None else str(id)
    kept = given if given.isascii() and ids.is_valid(given.encode()) else None
    idle = idle_call(None)
    if idle is None:
        yield kept or ids.new_uuid()
        return
    request_id = kept or idle.pipeline.new_id()
    call = Call(idle.pipeline, request_id)
    call.model, call.inference = model, True
    with idle.pipeline.store.lock:
        call.in_flight = idle.pipeline.in_flight[idle.pipeline.fixed]
        call.in_flight[0] += 1.0
    token = current.set(call)
    error = None
    try:
        yield request_id
    except BaseException as raised:
        error = error_type(raised) or ""
        raise
    finally:
        if not call.done:
            outcome = "ok" if error is None else "error" if error else "cancelled"
            call.pipeline.protect(call.finish, outcome)
        call.close()
        with suppress(ValueError):  # A generator can end the block in another context.
            current.reset(token)
