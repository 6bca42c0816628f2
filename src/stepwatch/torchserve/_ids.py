"""The ids that a handler sees.

TorchServe makes every id itself, so handlers name files after them and key their state by them. A
request whose id came from outside therefore has a second one, for the handler alone. Logs and the
reply keep the first.
"""

from weakref import WeakKeyDictionary, WeakValueDictionary

from .._capture.current import current_requests
from .._capture.request import Request
from .._core.ids import new_uuid

_handler_ids: WeakKeyDictionary[Request, str] = WeakKeyDictionary()
_requests: WeakValueDictionary[str, Request] = WeakValueDictionary()  # By their handler's id.


def current_handler_ids() -> list[str]:
    """Return the handler's id of each request that is being served."""
    return [_handler_id(request) for request in current_requests()]


def logged_id(handler_id: str) -> str:
    """Return the id that logs have for the request that a handler knows by this one."""
    request = _requests.get(handler_id)
    return request.request_id if request else handler_id


def _handler_id(request: Request) -> str:
    if request.has_new_id:
        return request.request_id
    handler_id = _handler_ids.setdefault(request, new_uuid())
    _requests[handler_id] = request
    return handler_id
