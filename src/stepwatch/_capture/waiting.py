"""Declared waits, and batches that do the work of several requests at once."""

import copy
import os
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, suppress
from typing import TypeVar

from .._core.pipeline import Pipeline
from .call import MAX_HELD, Call, Run, batch_labels, current, current_call, error_type
from .runs import idle_call

_T = TypeVar("_T")


class _Wait:
    """One request's wait. The gauge counts a request once, however many waits it has open."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._began = call.clock()
        pipeline = call.pipeline
        # Outside a request, or after its reply, a wait shows in the gauge and nowhere else.
        self._open = set() if call.done else call.extras().waits
        if not call.done:
            if call.before_steps is None:
                call.before_steps = self._began - call.began - call.body_read
                call.inference = True
            if pipeline.tracer:
                pipeline.guard(pipeline.tracer.wait_began, call)
        with pipeline.store.lock:
            self._gauge = pipeline.host.waiting[pipeline.fixed]
            self._gauge[0] += not self._open
            self._open.add(self)
        self._pid = os.getpid()

    def end(self, now: float | None = None) -> None:
        call = self._call
        with call.pipeline.store.lock:
            if self in self._open and self._pid == os.getpid():  # Not a forked child's to end.
                self._open.remove(self)
                self._gauge[0] -= not self._open
                if now is not None or not call.done:
                    call.queue = (call.queue or 0.0) + (now or call.clock()) - self._began


class Ticket:
    """A request's place in a queue, from `enqueue()`.

    The wait ends when the ticket is given to `batch()`, at `close()`, or with the request.
    """

    def __init__(self) -> None:
        self._waits: list[_Wait] = []
        call = current_call()
        self._members = call.members() if call else ()
        for each in self._members or filter(None, [idle_call(call)]):
            self._waits.append(_Wait(each))

    def close(self) -> None:
        """End the wait. Later calls do nothing."""
        for wait in self._waits:
            wait.end()

    def __del__(self) -> None:
        self.close()


def enqueue() -> Ticket:
    """Start a wait of the current request. Put the ticket in the queue, beside the work."""
    return Ticket()


@asynccontextmanager
async def queued(lock_or_semaphore: AbstractAsyncContextManager[_T]) -> AsyncIterator[_T]:
    """Hold a lock, semaphore or limiter for the block, and count the wait for it as queue time."""
    ticket = enqueue()
    try:
        async with lock_or_semaphore as held:
            ticket.close()
            yield held
    finally:
        ticket.close()


class Batch(Call):
    """Stands in for its requests, and hands each of them a copy of every step."""

    def __init__(self, pipeline: Pipeline, requests: tuple[Call, ...]) -> None:
        super().__init__(pipeline, None)
        self.requests, self.room = requests, 0

    def members(self) -> tuple[Call, ...]:
        return () if self.closed else self.requests

    def take(self, run: Run) -> None:
        self.pipeline.protect(self._hand_out, run)

    def _hand_out(self, run: Run) -> None:
        run.batch = self.requests
        waiting = [call for call in self.requests if not call.done]
        if not waiting:
            run.labels = self.labels_of(run)
            self.pipeline.emit_step(run)
        for call in waiting:
            part = copy.copy(run)
            part.call, part.shared = call, call is not waiting[0]
            call.step_model, call.unusual = call.step_model or run.step.model, True
            call.take(part)

    def record_size(self, size: int) -> None:
        if not self.requests:
            self.pipeline.emit_batch(self.labels_now(), size)
            return
        lead = self.requests[0]
        with self.pipeline.store.lock:
            # Like a step, it waits for a reply, which may be what admits the model's name.
            unsettled = lead.claimed and lead.claimed not in self.pipeline.labeler.trusted
            if unsettled and not lead.done and len(lead.extras().batches) < MAX_HELD:
                lead.extras().batches.append((self.requests, size))
                return
        self.pipeline.emit_batch(batch_labels(self.requests), size)


@contextmanager
def batch(tickets: Iterable[Ticket]) -> Iterator[None]:
    """Do the block's work for the tickets' requests, in any task or thread. Their waits end here.

    A step inside is one sample in the step histogram, and appears in each request's record.
    """
    given = list(tickets)
    for ticket in given:
        ticket.close()
    requests = tuple(dict.fromkeys(call for ticket in given for call in ticket._members))
    idle = idle_call(requests[0] if requests else current_call())
    if idle is None:
        yield
        return
    pipeline = idle.pipeline
    frame = Batch(pipeline, requests)
    if tracer := pipeline.tracer:
        pipeline.guard(tracer.batch_began, frame)
    token = current.set(frame)
    error = None
    try:
        if given:
            pipeline.protect(frame.record_size, len(given))
        yield
    except BaseException as raised:
        error = error_type(raised)
        raise
    finally:
        frame.close()
        with suppress(ValueError):  # A generator can end the block in another context.
            current.reset(token)
        if tracer:
            pipeline.guard(tracer.batch_ended, frame, error)
