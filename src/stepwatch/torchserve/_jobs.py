"""A request on its way from the event loop to the handler's thread, and the queue between them."""

import asyncio
import threading
import time
from collections import deque
from contextlib import suppress

from starlette.responses import Response

from .. import enqueue
from .._core.ids import new_uuid
from ._bodies import Field, error_reply
from ._context import RequestProcessor
from ._ids import current_handler_ids


class Job:
    """One request on its way through the worker. Making it starts the request's queue time.

    Attributes:
        id: The request's id as the handler knows it.
        failed: Whether the last reply is an error of the server's, and not the handler's result.
    """

    def __init__(self, fields: dict[str, Field], headers: dict[str, str]) -> None:
        self.fields = fields
        types = {name: {"content-type": field.content_type} for name, field in fields.items()}
        self.processor = RequestProcessor({**types, **headers})
        [self.id] = current_handler_ids() or [new_uuid()]  # An excluded path has no request.
        self.ticket = enqueue()
        self.queued_at = time.monotonic()
        self.failed = False
        self._loop = asyncio.get_running_loop()
        self._replies: deque[tuple[Response, bool]] = deque()
        self._has_reply = asyncio.Event()  # An `asyncio.Queue` costs more to make.

    async def next_reply(self) -> tuple[Response, bool]:
        """Wait for a reply, and return it with whether more follows, as in a stream."""
        while not self._replies:
            self._has_reply.clear()
            await self._has_reply.wait()
        return self._replies.popleft()

    def send(self, reply: Response, more: bool = False) -> None:
        """Pass a reply to the request's task, from any thread."""
        self._replies.append((reply, more))
        with suppress(RuntimeError):  # The server has stopped, and its loop is closed.
            self._loop.call_soon_threadsafe(self._has_reply.set)

    def fail(self, status: int, message: str, kind: str = "InternalServerException") -> None:
        """Send an error as the reply."""
        self.failed = True
        self.send(error_reply(status, kind, message))

    def refuse(self, message: str) -> None:
        """Send a 503 for a request that the handler never saw, so the client may try elsewhere."""
        self.ticket.close()
        self.fail(503, message, "ServiceUnavailableException")


class JobQueue:
    """The jobs that wait. Each stays until its batch begins, so it can be withdrawn until then."""

    def __init__(self, batch_size: int, batch_delay_seconds: float) -> None:
        self._batch_size, self._delay = batch_size, batch_delay_seconds
        self._jobs: list[Job] = []
        self._lock = threading.Lock()  # Taking it directly costs less than through the condition.
        self._changed = threading.Condition(self._lock)
        self._is_closed = False

    def put(self, job: Job, limit: int) -> bool:
        """Add a job unless `limit` jobs wait already, and tell whether it was added."""
        with self._lock:
            if len(self._jobs) >= limit:
                return False
            self._jobs.append(job)
            self._changed.notify()
            return True

    def withdraw(self, job: Job) -> bool:
        """Take a job out, and tell whether it was still waiting."""
        with self._lock:
            if is_waiting := job in self._jobs:
                self._jobs.remove(job)
            return is_waiting

    def take_batch(self) -> list[Job]:
        """Wait for a job, and then for more, until the batch is full or the delay has passed.

        It returns no jobs only once the queue is closed and empty.
        """
        with self._lock:
            while not self._is_full_or_closed():
                if not self._jobs:
                    self._changed.wait()
                    continue
                self._changed.wait_for(self._is_full_or_closed, self._delay)
                if self._jobs:  # Otherwise, all were withdrawn meanwhile.
                    break
            jobs, self._jobs = self._jobs[: self._batch_size], self._jobs[self._batch_size :]
            return jobs

    def _is_full_or_closed(self) -> bool:
        return len(self._jobs) >= self._batch_size or self._is_closed

    def set_closed(self, is_closed: bool) -> None:
        """Close the queue, which ends the waits in `take_batch`, or open it again."""
        with self._lock:
            self._is_closed = is_closed
            self._changed.notify()
