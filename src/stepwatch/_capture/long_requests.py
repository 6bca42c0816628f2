"""Records the steps of requests that stay open for long, without waiting for their end."""

from weakref import WeakKeyDictionary

from .._core.pipeline import Pipeline
from .._runtime import every_second
from .request import Request

_SECONDS_TO_WAIT = 5


class LongRequests:
    """A service that looks at a recorder's open requests once a second.

    It counts its own looks and reads no clock, so a test's fake clock never sets it off.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        # Weak, or a finished request and all that it refers to would live until the next look.
        self._times_seen: WeakKeyDictionary[Request, int] = WeakKeyDictionary()

    def start(self) -> None:
        every_second(self._look)

    def close(self) -> None:
        self._times_seen = WeakKeyDictionary()

    def _look(self) -> None:
        for request in self._pipeline.open_requests.copy():
            self._times_seen[request] = times = self._times_seen.get(request, 0) + 1
            if times > _SECONDS_TO_WAIT and not request.model_awaits_trust():
                self._pipeline.guard(request.export_steps_so_far)
