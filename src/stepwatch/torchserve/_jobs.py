"""A request on its way from the event loop to the handler's thread, and the queue between them."""

import asyncio
import threading
import time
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
        replies: What the worker sends back, each with whether more follows, as in a stream.
        failed: Whether the last reply is an error of the server's, and not the handler's result.
    """

    def __init__(self, fields: dict[str, Field], headers: dict[str, str]) -> None:
        self.fields = fields
        types = {name: {"content-type": field.content_type} for name, field in fields.items()}
        self.processor = RequestProcessor({**types, **headers})
        [self.id] = current_handler_ids() or [new_uuid()]  # An excluded path has no request.
        self.ticket = enqueue()
        self.queued_at = time.monotonic()
        self.replies: asyncio.Queue[tuple[Response, bool]] = asyncio.Queue()
        self.failed = False
        self._loop = asyncio.get_running_loop()

    def send(self, reply: Response, more: bool = False) -> None:
        """Pass a reply to the request's task, from any thread."""
        with suppress(RuntimeError):  # The server has stopped, and its loop is closed.
            self._loop.call_soon_threadsafe(self.replies.put_nowait, (reply, more))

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
        self._changed = threading.Condition()
        self._is_closed = False

    def put(self, job: Job, limit: int) -> bool:
        """Add a job unless `limit` jobs wait already, and tell whether it was added."""
        with self._changed:
            if len(self._jobs) >= limit:
                return False
            self._jobs.append(job)
            self._changed.notify()
            return True

    def withdraw(self, job: Job) -> bool:
        """Take a job out, and tell whether it was still waiting."""
        with self._changed:
            if is_waiting := job in self._jobs:
                self._jobs.remove(job)
            return is_waiting

    def take_batch(self) -> list[Job]:
        """Wait for a job, and then for more, until the batch is full or the delay has passed.

        It returns no jobs only once the queue is closed and empty.
        """
        with self._changed:
            while self._changed.wait_for(lambda: self._jobs or self._is_closed):
                self._changed.wait_for(
                    lambda: len(self._jobs) >= self._batch_size or self._is_closed, self._delay
                )
                if self._jobs or self._is_closed:  # Otherwise, all were withdrawn meanwhile.
                    break
            jobs, self._jobs = self._jobs[: self._batch_size], self._jobs[self._batch_size :]
            return jobs

    def set_closed(self, is_closed: bool) -> None:
        """Close the queue, which ends the waits in `take_batch`, or open it again."""
        with self._changed:
            self._is_closed = is_closed
            self._changed.notify()
