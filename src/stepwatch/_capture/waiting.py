"""Declared waits, and batches that do the work of several requests at once."""

import copy
import os
from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any, Generic, TypeVar

from .._core.pipeline import Pipeline
from .call import MAX_HELD, Call, Rare, Run, batch_labels, current, current_call, error_type
from .runs import idle_call

_T = TypeVar("_T")


class _Wait:
    """One request's wait. While it has several open, the gauge and the time count it once."""

    def __init__(self, call: Call) -> None:
        self._call = call
        pipeline, now = call.pipeline, call.clock()
        # Outside a request, or after its reply, a wait shows in the gauge and nowhere else.
        self._rare = rare = Rare() if call.done else call.extras()
        if not call.done:
            if call.before_steps is None:
                call.before_steps = now - call.began - call.body_read
                call.inference = True
            if pipeline.tracer:
                pipeline.guard(pipeline.tracer.wait_began, call)
        with pipeline.store.lock:
            self._gauge = pipeline.host.waiting[pipeline.fixed]
            if not rare.waits:
                self._gauge[0] += 1.0
                rare.waiting_since = now
            self._pid = os.getpid()
            rare.waits.add(self)

    def end(self, now: float | None = None) -> None:
        call, rare = self._call, self._rare
        with call.pipeline.store.lock:
            if self not in rare.waits or self._pid != os.getpid():  # Not a forked child's to end.
                return
            rare.waits.remove(self)
            if not rare.waits:
                self._gauge[0] -= 1.0
                if now is not None or not call.done:
                    call.queue = (call.queue or 0.0) + (now or call.clock()) - rare.waiting_since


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


class queued(Generic[_T]):
    """Hold a lock, semaphore or limiter for the block, and count the wait for it as queue time."""

    def __init__(self, lock_or_semaphore: AbstractAsyncContextManager[_T]) -> None:
        self._lock = lock_or_semaphore

    async def __aenter__(self) -> _T:
        ticket = enqueue()
        try:
            return await self._lock.__aenter__()
        finally:
            ticket.close()

    async def __aexit__(self, *exception: Any) -> None:
        return await self._lock.__aexit__(*exception)  # type: ignore[return-value]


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


class batch:
    """Do the block's work for the tickets' requests, in any task or thread. Their waits end here.

    A step inside is one sample in the step histogram, and appears in each request's record.
    """

    def __init__(self, tickets: Iterable[Ticket]) -> None:
        self._tickets = list(tickets)
        self._frame: Batch | None = None

    def __enter__(self) -> None:
        for ticket in self._tickets:
            ticket.close()
        requests = tuple(dict.fromkeys(call for each in self._tickets for call in each._members))
        if idle := idle_call(requests[0] if requests else current_call()):
            self._frame = frame = Batch(idle.pipeline, requests)
            self._tracer = idle.pipeline.tracer
            if self._tracer:
                idle.pipeline.guard(self._tracer.batch_began, frame)
            self._token = current.set(frame)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if (frame := self._frame) is None:
            return
        if self._tickets:  # Only now, because the block may have named the model.
            frame.pipeline.protect(frame.record_size, len(self._tickets))
        frame.close()
        with suppress(ValueError):  # A generator can end the block in another context.
            current.reset(self._token)
        if self._tracer:
            failure = None if error is None else error_type(error)
            frame.pipeline.guard(self._tracer.batch_ended, frame, failure)
