"""Timing code that runs in stints: the clock and the context are the step's only during each."""

import sys
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from contextlib import suppress
from typing import Any

from .call import Run, Step, current
from .runs import UNTIMED, begin, sync_in_thread


def pause(run: Run) -> tuple[float, Any]:
    """Stop a run's clock and leave its context. Returns what `resume` needs, in any context."""
    if run is UNTIMED:
        return 0.0, None
    state = run.call.clock(), current.get()  # the run, or a block that is open inside it
    with suppress(ValueError):
        current.reset(run.token)
    if tracer := run.call.pipeline.tracer:
        run.call.pipeline.guard(tracer.step_paused, run)
    return state


def resume(run: Run, state: tuple[float, Any]) -> None:
    if run is not UNTIMED:
        if tracer := run.call.pipeline.tracer:
            run.call.pipeline.guard(tracer.step_resumed, run)
        run.token = current.set(state[1])
        away = run.call.clock() - state[0]
        run.began += away
        run.paused += away


def timed_generator(function: Callable[..., Any], step: Step) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        inner = function(*args, **kwargs)
        run = begin(step, args)
        advance, value = inner.send, None
        try:
            while True:
                try:
                    item, finished = advance(value), False
                except StopIteration as stop:
                    item, finished = stop.value, True
                if step.sync is not None:
                    step.sync()
                if finished:
                    break
                paused = pause(run)
                try:
                    advance, value = inner.send, (yield item)
                except BaseException as thrown:  # GeneratorExit too: that is how `close` works.
                    advance, value = inner.throw, thrown
                resume(run, paused)
        except BaseException as error:
            try:
                inner.close()  # Still open if `sync` raised.
            finally:
                value = None
                run.fail(error)
            raise
        run.end()
        return item

    return wrapper


def timed_async_generator(function: Callable[..., Any], step: Step) -> Callable[..., Any]:
    async def wrapper(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        inner = function(*args, **kwargs)
        run = begin(step, args)
        advance = first_advance(inner)
        try:
            while True:
                try:
                    item, finished = await advance, False
                except StopAsyncIteration:
                    item, finished = None, True
                if step.sync is not None:
                    await sync_in_thread(step.sync)
                if finished:
                    break
                paused = pause(run)
                try:
                    advance = inner.asend((yield item))
                except BaseException as thrown:
                    advance = inner.athrow(thrown)
                resume(run, paused)
        except BaseException as error:
            try:
                await inner.aclose()
            finally:
                del advance
                run.fail(error)
            raise
        run.end()

    return wrapper


def first_advance(inner: AsyncGenerator[Any, Any]) -> Awaitable[Any]:
    """Start `inner` unseen by the event loop, which would close it and its wrapper at once."""
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda generator: None)
    try:
        return inner.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)
