"""What an exception means for the step or the request that it ends, as an HTTP status."""

CANCELLED = 499  # The client left, or the work was cancelled. The number is nginx's.
FAILED = 500
TIMED_OUT = 504  # The client's deadline passed.

STATUS_ATTRIBUTE = "_stepwatch_status"
"""A transport sets this on an exception whose class does not tell what it means."""

_FAILURES = (Exception, SystemExit, KeyboardInterrupt)

# Frameworks are not imported, so their exceptions are known by package and name. Having a status is
# not enough: an HTTP client's exception has the status of a reply that it got, and is a failure.
_HTTP_EXCEPTIONS = {
    ("starlette", "HTTPException"): "status_code",
    ("litestar", "HTTPException"): "status_code",
    ("werkzeug", "HTTPException"): "code",
}
_STATUSES = {
    ("starlette", "ClientDisconnect"): CANCELLED,
    ("starlette", "WebSocketDisconnect"): CANCELLED,
    ("litestar", "WebSocketDisconnect"): CANCELLED,
    ("django", "RequestAborted"): CANCELLED,
    ("grpc", "ExecuteBatchError"): CANCELLED,
    ("starlette", "WebSocketException"): 400,
    ("fastapi", "RequestValidationError"): 422,
    ("django", "Http404"): 404,
    ("django", "BadRequest"): 400,
    ("django", "PermissionDenied"): 403,
}


def is_failure(error: BaseException) -> bool:
    """Tell an exception from a cancellation or the closing of a generator."""
    if isinstance(error, BaseExceptionGroup):
        return error.subgroup(_FAILURES) is not None
    return isinstance(error, _FAILURES)


def status_of(error: BaseException | None) -> int:
    """Return the status that stands for work that raised this. Only a 5xx is an error."""
    if error is None:
        return 200
    if not is_failure(error):
        return CANCELLED
    error = _unwrapped(error)
    if marked := vars(error).get(STATUS_ATTRIBUTE):
        return int(marked)
    for kind in type(error).__mro__:
        name = str(kind.__module__).partition(".")[0], kind.__name__
        if name == ("grpc", "RpcError") and kind is type(error):
            return CANCELLED  # The client has left. A stub raises subclasses, which are failures.
        if name in _STATUSES:
            return _STATUSES[name]
        if name in _HTTP_EXCEPTIONS:
            status = getattr(error, _HTTP_EXCEPTIONS[name], None)
            return status if isinstance(status, int) else FAILED
    return FAILED


def error_type(error: BaseException | None) -> str | None:
    """Return the name of the class that the code raised, or None if that was no error."""
    if error is None or status_of(error) < FAILED:
        return None
    return type(_unwrapped(error)).__name__


def _unwrapped(error: BaseException) -> BaseException:
    """Return the exception that a task group has wrapped, if its failures are all of one class."""
    if type(error) not in (ExceptionGroup, BaseExceptionGroup):
        return error
    assert isinstance(error, BaseExceptionGroup)
    failures = [_unwrapped(each) for each in error.exceptions if is_failure(each)]
    return failures[0] if len({*map(type, failures)}) == 1 else error
